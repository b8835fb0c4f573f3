"""Builds each model of the zoo for each target with no flags, and times `cpu` beside ONNX Runtime."""

import argparse
import math
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import numpy as np

import ilc
from ilc.measure.timing import race, ratio
from scripts.benchmarks.contenders import Feeds, model_path, open_ilc, open_onnx_runtime
from scripts.benchmarks.tables import print_heading, print_row
from scripts.benchmarks.zoo_models import ZOO

TARGETS = ("cpu", "cpu-int16", "cpu-int8", "wasm", "trt-fp8")
DOWNLOAD = ("model.mjs", "model.wasm", "weights.bin")


def build(source: Path, target: str, folder: Path) -> tuple[Path | None, str]:
    """The artifact, and the verdict of its check with its size beside the source's."""
    try:
        built = ilc.compile(source, target, folder / f"{target}.ilc")
    except ilc.Error as error:
        if target == "trt-fp8" and "already quantized" in str(error):
            path, cell = build(source, "trt", folder)
            return path, f"as `trt`: {cell}"
        if target == "cpu-int16" and "already quantized" in str(error):
            return None, "already quantized"
        print(f"{source.stem}, {target}: {error}", file=sys.stderr)
        return None, {ilc.MismatchError: "wrong", ilc.OptionError: "asks for a flag"}.get(type(error), "refused")
    share = built.path.stat().st_size / source.stat().st_size
    if target.startswith("wasm"):  # rounded up, so that 100% is no more than the source
        download = sum(built.manifest["entries"][name]["size"] for name in DOWNLOAD)
        share = math.ceil(100 * download / source.stat().st_size) / 100
    return built.path, f"{built.manifest['verification']['status']}, {share:.0%}"


def error_of(found: Any, wanted: Any) -> float:
    """The relative L2 error of floats, or the share of the labels that differ."""
    if isinstance(wanted, list):
        found, wanted = (np.array([[row[key] for key in wanted[0]] for row in side]) for side in (found, wanted))
    if found.shape != wanted.shape:
        return np.inf
    if wanted.dtype.kind != "f":
        return float(np.mean(found != wanted))
    return float(np.linalg.norm(found - wanted.astype(float)) / (np.linalg.norm(wanted) or 1))


def timed(
    artifacts: list[Path], source: Path, feeds: Feeds, threads: int, rounds: int
) -> tuple[float, list[float], float]:
    """The first artifact's seconds, the speed of each, and the first's largest error in any output."""
    ours, peer = [open_ilc(each, threads) for each in artifacts], open_onnx_runtime(source, threads)
    error = max(map(error_of, ours[0](feeds).values(), peer(feeds)))
    *own, theirs = race([*ours, peer], feeds, rounds, least=1)
    return median(own[0]), [ratio(theirs, each).median for each in own], error


def main() -> None:
    models = {name: (maker, call) for maker, made in ZOO.items() for name, call in made.items()}
    parser = argparse.ArgumentParser("scripts/zoo", description=__doc__)
    parser.add_argument("models", nargs="*", default=models, help=f"of {', '.join(models)}")
    parser.add_argument("--targets", nargs="+", default=TARGETS, help="the first is timed")
    parser.add_argument("--threads", type=int, nargs="*", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    speeds: dict[int, list[float]] = defaultdict(list)
    timings = ["ms", "Error", *(f"Speed, {n} thread{'s' * (n > 1)}" for n in options.threads)] * bool(options.threads)
    timings += ["Speed in int16"] * (bool(timings) and "cpu-int16" in options.targets[1:])
    print_heading("Model", "Written by", "Call", *(f"`{target}`" for target in options.targets), *timings)
    for name in options.models:
        (maker, call), source = models[name], model_path(name)
        with tempfile.TemporaryDirectory() as folder:
            paths, cells = zip(*(build(source, x, Path(folder)) for x in options.targets), strict=True)
            feeds, built = call.feeds(np.random.default_rng(0)), dict(zip(options.targets[1:], paths[1:], strict=True))
            contenders = [[paths[0], *filter(None, [built.get("cpu-int16")])], *[paths[:1]] * len(options.threads)]
            pairs = zip(options.threads, contenders, strict=False) if paths[0] else ()
            found = {n: timed(artifacts, source, feeds, n, options.rounds) for n, artifacts in pairs}
        for threads, (seconds, (speed, *_), error) in found.items():
            speeds[threads].append(speed)
            cells += (f"{seconds * 1e3:.3g}", f"{error:.0e}") * (threads == options.threads[0]) + (f"{speed:.2f}x",)
        print_row(name, maker, call.size, *cells, *(f"{x:.2f}x" for _, each, _ in found.values() for x in each[1:]))
    for threads, each in speeds.items():
        print(f"\nThreads: {threads}. The geometric mean of {len(each)} speeds is {geometric_mean(each):.2f}x.")


if __name__ == "__main__":
    main()
