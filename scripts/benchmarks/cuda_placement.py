"""Whatever the cuda targets compile must load, and whatever the CUDA provider would take as it is must compile.

It puts ONNX's own node tests, or the given models, through the real onnxruntime-gpu over a mock of CUDA. No kernel runs
there, so the answers that are checked are those of the stored graph on the CPU. scripts/gpu-check checks a GPU's.
"""

import argparse
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

import ilc
from ilc.checking.compare import output_error
from ilc.checking.stored_graph import simulating
from ilc.passes.ir.match import RANDOM
from ilc.passes.onnx_io.session import open_session
from ilc.passes.onnx_io.source import graphs_in
from ilc.runtime import artifact
from ilc.runtime.errors import CompilerError
from ilc.runtime.gpu.ort import PROVIDER
from scripts.benchmarks.conformance import as_exported, cases
from tests.gpu import mock_cuda

FAULTS = ("does not load", "does not run", "no kernel, but would load", "wrong", "internal error")
_LIMITS = {"cuda": 2e-3, "cuda-fp16": 0.1}  # some of the tests are in float16
_ON_SHAPES = {"Add", "Concat", "Div", "Gather", "Mul", "Reshape", "Slice", "Squeeze", "Sub", "Unsqueeze"}

Model = onnx.ModelProto | Path
Outcome = tuple[str, str]  # and its message


def would_load(model: Model) -> bool:
    """As it is, with nothing on the CPU but the arithmetic on shapes that ONNX Runtime's own inlining brings."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.log_severity_level = 4
    source = onnx.load(model) if isinstance(model, Path) else model
    try:
        session = onnxruntime.InferenceSession(source.SerializeToString(), options, [PROVIDER], enable_fallback=False)
    except Exception:
        return False
    parts = (part for part in session.get_provider_graph_assignment_info() if part.ep_name != PROVIDER)
    allowed = _ON_SHAPES - {node.op_type for graph in graphs_in(source.graph) for node in graph.node}
    return all(node.op_type in allowed for part in parts for node in part.get_nodes())


def _refusal(model: Model, error: ilc.Error) -> Outcome:
    if isinstance(error, CompilerError):
        return "internal error", str(error)
    cause = "no kernel" if "cannot run the whole model" in str(error) else "refused for another reason"
    return cause + ", but would load" * would_load(model), str(error)


def _judge(model: onnx.ModelProto, path: Path, feeds: Any, expected: list[Any], limit: float, on_gpu: bool) -> Outcome:
    try:
        with ilc.load(path) if on_gpu else simulating(artifact.read(path)) as opened:
            found = list((opened.run if on_gpu else opened)(feeds).values())
    except ilc.Error as error:
        return "does not run" if on_gpu else "loads, but the CPU cannot run it", str(error)

    def error_from(wanted: Iterable[Any]) -> float:
        return max(map(output_error, found, wanted))

    if error_from(expected) <= limit:
        return "loads", ""
    with suppress(Exception):
        source = open_session(model.SerializeToString(), optimize=False, threads=1)(feeds).values()
        if error_from(source) <= limit:
            return "loads, but the CPU misses the answer with the source too", ""
    return "wrong", f"its error is {error_from(expected):.3g}"


def outcome(
    model: Model, target: str, feeds: Any = None, expected: list[Any] | None = None, on_gpu: bool = False
) -> Outcome:
    is_lossy = target == "cuda-fp16"  # then the error budget must see the feeds
    options = (
        {"calibration": [feeds]} if is_lossy and feeds and all(np.isfinite(x).all() for x in feeds.values()) else {}
    )
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder, "model.ilc")
        try:
            with nullcontext() if on_gpu else mock_cuda.setting("gpus", 0):
                ilc.compile(model, target, path, freeze_defaults=True, verify=is_lossy, cache=False, **options)
        except ilc.Error as error:
            return _refusal(model, error)
        try:
            ilc.load(path).close()
        except ilc.Error as error:
            return "does not load", str(error)
        return _judge(model, path, feeds, expected, _LIMITS[target], on_gpu) if expected else ("loads", "")


def case_outcome(name: str, target: str, symbolic: bool = False, on_gpu: bool = False) -> Outcome:
    """With `symbolic` sizes, the arithmetic on shapes is left for ONNX Runtime to place."""
    model, feeds, expected = as_exported(name)
    for x in (x for x in model.graph.input if symbolic and x.name in feeds and feeds[x.name].dtype.kind == "f"):
        for dim in (dim for dim in x.type.tensor_type.shape.dim if dim.dim_value > 1):
            dim.dim_param = f"size_{dim.dim_value}"
    is_random = any(node.op_type in RANDOM for node in model.graph.node) or "training_dropout" in name
    return outcome(model, target, feeds, None if is_random else expected, on_gpu)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/cuda-placement", description=__doc__)
    parser.add_argument("words", nargs="*", help="only the tests whose names hold one of these; or .onnx files")
    parser.add_argument("--target", default="cuda", choices=list(_LIMITS))
    parser.add_argument("--symbolic", action="store_true", help="make the sizes of the tests' float inputs dynamic")
    options, counts = parser.parse_args(), Counter[str]()
    onnxruntime.set_default_logger_severity(4)
    files = [word for word in options.words if word.endswith(".onnx")]
    for name in files or [name for name in cases() if any(word in name for word in options.words or [""])]:
        kind, message = (
            outcome(Path(name), options.target) if files else case_outcome(name, options.target, options.symbolic)
        )
        counts[kind] += 1
        if kind != "loads":
            print(f"{kind}: {name}: {' '.join(message.split())[:400]}", flush=True)
    print(*(f"{count:6,} {kind}" for kind, count in counts.most_common()), f"{counts.total():6,} in all", sep="\n")
    sys.exit(any(counts[kind] for kind in FAULTS))


if __name__ == "__main__":
    main()
