"""What is measured: an artifact, or a plain ONNX file on ONNX Runtime at full optimization."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ilc.measure.meters import Meter, meter_of, of_stopwatch
from ilc.pipeline.options import PathLike
from ilc.runtime.errors import ModelError, OptionError
from ilc.runtime.manifest import Json
from ilc.runtime.model import Model, checked_threads, load, parts_of
from ilc.runtime.runners import Call
from ilc.runtime.signature import Dimension, Feeds, Signature, TensorSpec, read_signature

ONNX_FILE = "ONNX Runtime"

_TYPES = {"float": "float32", "double": "float64", "string": "object"}


@dataclass(frozen=True)
class Subject:
    path: Path
    target: str
    threads: int
    signature: Signature
    manifest: Json  # of a plain file, only `runtime`
    run: Call
    meter: Meter | None
    close: Callable[[], object]
    with_profiler: Callable[[str], "Subject"]  # another instance: see `LoadOptions.profile`
    model: Model | None = None
    inner: Callable[[Feeds], tuple[Signature, Feeds]] | None = None  # what the kernels are given, if not the feeds


def is_onnx_file(given: PathLike | Model) -> bool:
    return isinstance(given, str | os.PathLike) and Path(given).suffix.lower() == ".onnx"


def open_subject(given: PathLike | Model, threads: int | None, device: int | None = None) -> Subject:
    if isinstance(given, Model):
        if threads is not None or device is not None:
            raise OptionError("a loaded model has its threads and its device already; pass its path to choose others")
        return replace(_of_model(given), close=lambda: None)
    if is_onnx_file(given):
        return open_onnx(Path(given), checked_threads(threads))
    return _of_model(load(given, threads, device=device))


def _of_model(model: Model) -> Subject:
    archive, options, runner = parts_of(model)
    return Subject(
        archive.path,
        model.manifest["target"],
        1 if model.manifest["runtime"] == "wasmtime" else options.threads,
        read_signature(model.manifest),
        model.manifest,
        model.run,
        meter_of(archive, runner),
        model.close,
        lambda prefix: _of_model(Model(archive, replace(options, profile=prefix))),
        model,
    )


def open_onnx(path: Path, threads: int, prefix: str | None = None) -> Subject:
    import onnxruntime

    from ilc.runtime.runners import ort

    try:
        options = ort.with_profiler(ort.session_options(True, threads), prefix)
        session = onnxruntime.InferenceSession(path, options, [ort.CPU], enable_fallback=False)
    except Exception as error:
        raise ModelError(f"ONNX Runtime cannot load {path}: {error}") from error
    inputs, outputs = (tuple(map(_spec, side)) for side in (session.get_inputs(), session.get_outputs()))
    labels = (size for spec in inputs for size in spec.shape or () if isinstance(size, str))
    signature = Signature(inputs, outputs, dict.fromkeys(labels, Dimension(0, None, 2**31 - 1)))
    stopwatch, names = ort.Stopwatch(), [spec.name for spec in outputs]
    timed = stopwatch.around(session.run)

    def run(feeds: Any) -> dict[str, Any]:
        try:
            return dict(zip(names, timed(names, feeds), strict=False))
        except Exception as error:
            raise ort.refusal_of_inputs(error) from error

    return Subject(
        path,
        ONNX_FILE,
        threads,
        signature,
        {"runtime": "onnxruntime"},
        run,
        partial(of_stopwatch, stopwatch.timing),
        close=session.end_profiling,
        with_profiler=lambda prefix: open_onnx(path, threads, prefix),
    )


def _spec(info: Any) -> TensorSpec:
    kind, _, element = info.type.removesuffix(")").partition("(")
    if kind != "tensor":
        return TensorSpec(info.name, "sequence" if kind == "seq" else kind, None)
    # Labels here relate nothing, so one that an input repeats is on axes that need not be equal.
    shape = (
        size if isinstance(size, int) or (size and size not in info.shape[:axis]) else f"{info.name}_{axis}"
        for axis, size in enumerate(info.shape)
    )
    return TensorSpec(info.name, _TYPES.get(element, element), tuple(shape))
