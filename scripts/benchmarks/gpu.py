"""Times every GPU target on this machine's GPU, beside what its runtime does with the same model without ilc."""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import onnxruntime

import ilc
from ilc.measure.timing import race
from ilc.runtime import artifact
from ilc.runtime.gpu.cuda import find_gpu
from ilc.runtime.gpu.ort import PROVIDER
from ilc.runtime.gpu.trt import ENGINE
from ilc.targets.registry import describe_target
from ilc.writing import rebuilt, write_artifact
from scripts.benchmarks.contenders import Feeds, Run, make_feeds, model_path, open_onnx_runtime, worst_error
from scripts.benchmarks.engines import MODELS, TARGETS, build_as_it_is, compile_for
from scripts.benchmarks.naive import in_plain_fp16
from scripts.benchmarks.tables import comparison, print_heading, print_row


def plain_fp16(name: str, folder: Path) -> ilc.Model:
    """Its engine goes into an artifact, so that both sides pay for the same runner and the same copies."""
    like = compile_for(name, "trt-fp16", folder, verify=False, self_check=False)
    entries = {ENGINE: build_as_it_is(in_plain_fp16(model_path(name)), like.manifest).plan}
    write_artifact(folder / "plain.ilc", rebuilt(artifact.read(like.path), entries))
    return ilc.load(folder / "plain.ilc")


def plain_session(name: str, target: str, **settings: int) -> Run:
    path = model_path(name)
    source = in_plain_fp16(path).SerializeToString() if target == "cuda-fp16" else path
    return partial(onnxruntime.InferenceSession(source, providers=[(PROVIDER, settings)]).run, None)


def peers(name: str, target: str, folder: Path) -> dict[str, Run]:
    if target.startswith("trt"):
        return {"TensorRT, FP16": plain_fp16(name, folder).run}
    if target == "cuda-fp16":
        return {"ONNX Runtime, FP16": plain_session(name, target)}
    return {
        "ONNX Runtime, float32": plain_session(name, target, use_tf32=0),
        "ONNX Runtime, TF32 (its default)": plain_session(name, target),
    }


def _runs_here(target: str) -> bool:
    described = describe_target(target)
    return not (described["problem"] or described["run_problem"])


def measure(name: str, options: argparse.Namespace, folder: Path) -> bool:
    exact, passed = open_onnx_runtime(model_path(name), 2), True
    for target in options.targets:
        try:
            model = ilc.load(path := compile_for(name, target, folder).path)
        except ilc.Error as error:
            print_row(name, target, str(error).replace("\n", " "))
            passed = False
            continue
        others = peers(name, target, folder)
        for batch in options.batches:
            wanted = exact(feeds := make_feeds(name, batch))
            ours, *theirs = race([model.run, *others.values()], feeds, options.rounds)
            error, replayed = worst_error(model.run(feeds), wanted), _replayed(path, feeds, options.rounds)
            for (label, run), times in zip(others.items(), theirs, strict=True):
                found = run(feeds)
                errors = error, worst_error(found if isinstance(found, dict) else dict(enumerate(found)), wanted)
                print_row(name, target, batch, label, *comparison(ours, times), replayed, *(f"{x:.0e}" for x in errors))
    return passed


def _replayed(path: Path, feeds: Feeds, rounds: int) -> str:
    try:
        with ilc.load(path, cuda_graphs=True) as model:
            return f"{median(race([model.run], feeds, rounds)[0]) * 1e3:.4g}"
    except ilc.Error as error:
        return str(error)


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.benchmarks.gpu", description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help=f"by default all of {', '.join(MODELS)}")
    parser.add_argument("--targets", nargs="+", help="by default all that run here")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    if isinstance(gpu := find_gpu(0), str):
        sys.exit(f"This needs {gpu}. Nothing was timed.")
    options.targets = options.targets or list(filter(_runs_here, [*TARGETS, "cuda", "cuda-fp16"]))
    if not options.targets:
        print("No GPU target runs here, so nothing was timed.")
        return
    print(f"On {gpu}, from and to host arrays.")
    times = "ilc (ms)", "Peer (ms)", "Speed", "ilc with CUDA graphs (ms)"
    print_heading("Model", "Target", "Batch", "Peer", *times, "Error", "Peer's error")
    with tempfile.TemporaryDirectory() as folder:
        if failed := [name for name in options.models if not measure(name, options, Path(folder))]:
            sys.exit(f"some targets could not be timed for {', '.join(failed)}")


if __name__ == "__main__":
    main()
