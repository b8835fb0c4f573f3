"""Times every GPU target on this machine's GPU, beside a plain TensorRT FP16 build of the same model."""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median

import ilc
from ilc.measure.timing import race
from ilc.runtime import artifact
from ilc.runtime.gpu.cuda import find_gpu
from ilc.runtime.gpu.trt import ENGINE
from ilc.targets.registry import describe_target
from ilc.writing import rebuilt, write_artifact
from scripts.benchmarks.contenders import make_feeds, model_path, open_onnx_runtime, worst_error
from scripts.benchmarks.engines import MODELS, TARGETS, build_as_it_is, compile_for
from scripts.benchmarks.naive import in_plain_fp16
from scripts.benchmarks.tables import comparison, print_heading, print_row


def plain_fp16(name: str, folder: Path) -> ilc.Model:
    """Its engine goes into an artifact, so that both sides pay for the same runner and the same copies."""
    like = compile_for(name, "trt-fp16", folder, verify=False, self_check=False)
    entries = {ENGINE: build_as_it_is(in_plain_fp16(model_path(name)), like.manifest).plan}
    write_artifact(folder / "plain.ilc", rebuilt(artifact.read(like.path), entries))
    return ilc.load(folder / "plain.ilc")


def _runs_here(target: str) -> bool:
    described = describe_target(target)
    return not (described["problem"] or described["run_problem"])


def measure(name: str, options: argparse.Namespace, folder: Path) -> bool:
    peer = plain_fp16(name, folder) if _runs_here("trt-fp16") else None
    exact, passed = open_onnx_runtime(model_path(name), 2), True
    for target in options.targets:
        try:
            model = ilc.load(compile_for(name, target, folder).path)
        except ilc.Error as error:
            print_row(name, target, str(error).replace("\n", " "), "", "", "", "")
            passed = False
            continue
        for batch in options.batches:
            feeds = make_feeds(name, batch)
            times = race([each.run for each in (model, peer) if each], feeds, options.rounds)
            cells = comparison(*times) if peer else [f"{median(times[0]) * 1e3:.4g}", "", ""]
            print_row(name, target, batch, *cells, f"{worst_error(model.run(feeds), exact(feeds)):.2g}")
    return passed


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
    print_heading("Model", "Target", "Batch", "ilc (ms)", "Plain TensorRT FP16 (ms)", "Speed", "Error on random inputs")
    with tempfile.TemporaryDirectory() as folder:
        if failed := [name for name in options.models if not measure(name, options, Path(folder))]:
            sys.exit(f"some targets could not be timed for {', '.join(failed)}")


if __name__ == "__main__":
    main()
