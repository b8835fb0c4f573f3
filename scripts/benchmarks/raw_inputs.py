"""From sentences to MiniLM's embeddings, and from samples to Whisper's log-mel spectrogram, beside their libraries."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnx

import ilc
from ilc.measure.timing import alternate, ratio, time_calls
from scripts.benchmarks.contenders import ROOT
from scripts.benchmarks.datasets import table_rows
from scripts.benchmarks.tables import print_heading, print_row

# Without these pins, pip searches for many minutes.
_REQUIREMENTS = ("torch==2.13.0", "sentence-transformers==5.7.*", "transformers==4.57.*", "nncf==3.4.*")
_REQUIREMENTS += ("optimum-onnx[onnxruntime]==0.1.*", "optimum-intel==1.27.*", "openvino==2026.4.*")
_SPECTROGRAMS = 20  # in a turn
_FEATURES_ALONE = """
    <ir_version: 8, opset_import: ["": 17]>
    echo (float[batch, 80, 3000] input_features) => (float[batch, 80, 3000] y) { y = Identity(input_features) }
"""

Turn = Callable[[], tuple[float, Any]]  # the seconds of a call, and its answer


def peers_python() -> Path:
    environment = ROOT / ".cache" / "environments" / "sentence-transformers"
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    python = environment / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", *_REQUIREMENTS], check=True, stdout=sys.stderr)
    return python


@contextmanager
def peers(
    python: Path, work: Path, threads: int
) -> Iterator[tuple[list[str], Callable[[str, int], tuple[float, Any]]]]:
    command = [python, "-m", "scripts.benchmarks.peer_inputs", work, str(threads)]
    environment = os.environ | {"RAYON_NUM_THREADS": str(threads)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as worker:

        def turn(name: str, count: int) -> tuple[float, Any]:
            print(json.dumps([name, count]), file=worker.stdin, flush=True)
            return float(worker.stdout.readline()), np.load(work / "answer.npy")

        yield json.loads(worker.stdout.readline()), turn


def own_turn(model: ilc.Model, feeds: dict[str, Any], count: int) -> tuple[float, Any]:
    answers = []
    return time_calls(lambda x: answers.append(model.run(x)), feeds, 0, count).mean(), next(iter(answers[0].values()))


def raced(turns: list[Turn], rounds: int) -> tuple[list[list[float]], list[Any]]:
    """The first round warms up."""
    results = alternate(turns, rounds + 1)
    return [[seconds for seconds, _ in each[1:]] for each in results], [each[0][1] for each in results]


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench-inputs", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that docs/quantization.md describes")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    options, python = parser.parse_args(), peers_python()
    texts = [text for row in table_rows(options.data / "stsb_test.tsv") for text in row[:2]]
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, 30 * 16000).astype(np.float32)
    with tempfile.TemporaryDirectory() as folder:
        np.save((work := Path(folder)) / "audio.npy", samples)
        (work / "sentences.txt").write_text("\n".join(texts))
        (lines := work / "calibration.txt").write_text(
            "\n".join(x[0] for x in table_rows(options.data / "sst2_calib.tsv"))
        )
        minilm = ilc.compile("hf://Xenova/all-MiniLM-L6-v2", "cpu-int8", work / "text.ilc", calibration=lines).path
        whisper = ilc.compile(
            onnx.parser.parse_model(_FEATURES_ALONE), "cpu", work / "a.ilc", audio={"features": "log-mel"}
        )
        print_heading("Threads", "Runtime", "Sentences a second", "ilc's speed", "Mean cosine", "Least cosine")
        spectrograms = []
        for threads in options.threads:
            with peers(python, work, threads) as (names, turn):
                ours = partial(own_turn, ilc.load(minilm, threads), {"text": texts}, 1)
                times, answers = raced([ours, *(partial(turn, name, 1) for name in names)], options.rounds)
                for name, each, answer in zip(["ilc, cpu-int8", *names], times, answers, strict=True):
                    cosines, speed = (answer * answers[1]).sum(1), ratio(each, times[0]) if each is not times[0] else ""
                    print_row(
                        threads,
                        name,
                        round(len(texts) / median(each)),
                        speed,
                        f"{cosines.mean():.4f}",
                        f"{cosines.min():.4f}",
                    )
                feeds = {"audio": samples, "sample_rate": 16000}
                ours = partial(own_turn, ilc.load(whisper.path, threads), feeds, _SPECTROGRAMS)
                (own, theirs), answers = raced([ours, partial(turn, "log-mel", _SPECTROGRAMS)], 3 * options.rounds)
                shown = (f"{median(each) * 1e3:.1f}" for each in (own, theirs))
                spectrograms.append(
                    [threads, *shown, ratio(theirs, own), f"{np.abs(answers[0] - answers[1]).max():.0e}"]
                )
    print_heading("Threads", "ilc (ms)", "WhisperFeatureExtractor (ms)", "Speed", "Largest difference")
    for row in spectrograms:
        print_row(*row)


if __name__ == "__main__":
    main()
