"""Compiles real models for the cpu targets, and compares them with ONNX Runtime and OpenVINO at their best settings."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import islice, product
from pathlib import Path
from statistics import median

import ilc
from ilc.measure.bench import cold_rows
from ilc.measure.subjects import open_subject
from ilc.measure.timing import race, ratio
from models.catalog import RECIPES
from scripts.benchmarks.contenders import (
    TEXT_INPUTS,
    Feeds,
    Run,
    make_feeds,
    model_path,
    open_ilc,
    open_onnx_runtime,
    open_openvino,
    worst_error,
)
from scripts.benchmarks.datasets import load_task
from scripts.benchmarks.peer_int8 import openvino_model, peer_models
from scripts.benchmarks.tables import print_heading, print_row

MODELS = ("resnet18", "resnet50", "mobilenetv2-random", "minilm", "distilbert-sst2", "vit", "digits-mlp")
TOLERANCE = 1e-4
SAMPLES = 32

Rows = Iterator[list[object]]


@dataclass(frozen=True)
class Entry:
    name: str
    source: Path
    folder: Path
    cpu: str | None

    def compile(self, target: str, **options: object) -> Path:
        return ilc.compile(self.source, target, self.folder / f"{self.name}.{target}.ilc", cpu=self.cpu, **options).path


def compiling(model: Entry, options: argparse.Namespace) -> Rows:
    flags = ["--no-cache", "-o", path := model.folder / "timed.ilc", *["--cpu", model.cpu] * bool(model.cpu)]
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "ilc", "compile", model.source, *flags], check=True, stdout=subprocess.DEVNULL
    )
    seconds, ours, peer = time.perf_counter() - start, open_ilc(path, 2), open_onnx_runtime(model.source, 2)
    sizes = product((1, 3), (1, 37, 128) if model.name in TEXT_INPUTS else (0,))
    error = max(worst_error(ours(feeds), peer(feeds)) for feeds in (make_feeds(model.name, *each) for each in sizes))
    yield [model.name, f"{seconds:.1f}", f"{path.stat().st_size / model.source.stat().st_size:.0%}", f"{error:.1e}"]
    if not error <= TOLERANCE:
        sys.exit(f"{model.name} is wrong: its error is over {TOLERANCE}")


@cache
def contest(model: Entry, data: Path | None) -> tuple[Path, list[Path], list[Path]]:
    """Our artifact, and the files for ONNX Runtime and for OpenVINO. With data, all are INT8."""
    if not data:
        return model.compile("cpu"), [model.source], [model.source] * (model.name != "digits-mlp")
    samples = list(islice(load_task(model.name, data).calibration(), SAMPLES))
    for_ort, for_openvino = (make(model.name, model.source, iter(samples)) for make in (peer_models, openvino_model))
    return model.compile("cpu-int8", calibration=samples), [*for_ort.values()], [for_openvino]


def share_of_ceiling(model: ilc.Model, feeds: Feeds) -> float:
    found = ilc.profile(model, feeds, seconds=0.3)
    return sum(kernel.ms * min(kernel.ceiling_share or 0, 1) for kernel in found.kernels) / found.call_ms


def latency(model: Entry, options: argparse.Namespace) -> Rows:
    lengths = options.lengths or {"minilm": [16, 128]}.get(model.name, [128])
    kinds = [None, *[options.data] * bool(options.data and model.name != "digits-mlp")]
    for data, length, threads in product(kinds, lengths if model.name in TEXT_INPUTS else [0], options.threads):
        (path, for_ort, for_openvino), feeds = contest(model, data), make_feeds(model.name, options.batch, length)
        ours = ilc.load(path, threads)
        peers: list[Run] = [open_onnx_runtime(each, threads) for each in for_ort]
        peers += [open_openvino(each, threads, feeds) for each in for_openvino]
        own, *theirs = race([ours.run, *peers], feeds, options.rounds, least=3 if options.batch == 1 else 1)
        best = [min(side, key=median, default=None) for side in (theirs[: len(for_ort)], theirs[len(for_ort) :])]
        yield [
            *(model.name + f", {length} tokens" * bool(length), "INT8" if data else "FP32", threads),
            *(f"{median(times) * 1e3:.4g}" if times else "" for times in (own, *best)),
            ratio(min(theirs, key=median), own),
            f"{share_of_ceiling(ours, feeds):.0%}" if options.batch == 1 else "",
        ]


def starting(model: Entry, options: argparse.Namespace) -> Rows:
    paths = contest(model, None)[0], model.source
    rows = cold_rows([open_subject(path, max(options.threads)) for path in paths], make_feeds(model.name))
    loads, peaks = ([row[key] for row in rows] for key in ("load_ms", "peak_mb"))
    yield [model.name, *(f"{x:.3g}" for x in loads), f"{loads[1] / loads[0]:.1f}x", *(f"{x:.0f}" for x in peaks)]


TABLES = {
    "compile": (compiling, "Model | Compile (s) | Size beside the source | Worst relative L2 error"),
    "latency": (
        latency,
        "Model | Precision | Threads | ilc (ms) | ONNX Runtime (ms) | OpenVINO (ms) | Speed | Ceiling",
    ),
    "start": (
        starting,
        "Model | ilc load (ms) | ONNX Runtime load (ms) | Speed | ilc peak (MB) | ONNX Runtime peak (MB)",
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help=f"of {', '.join(RECIPES)}")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--data", type=Path, help="the folder of scripts/accuracy; with it, INT8 is compared too")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--lengths", type=int, nargs="+", help="tokens, for the text models")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--cpu", help="the instruction set for ilc; the peers use the machine's best regardless")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        models = [Entry(name, model_path(name), Path(folder), options.cpu) for name in options.models]
        for measure, headings in map(TABLES.__getitem__, options.tables):
            print_heading(*headings.split(" | "))
            for row in (row for model in models for row in measure(model, options)):
                print_row(*row)


if __name__ == "__main__":
    main()
