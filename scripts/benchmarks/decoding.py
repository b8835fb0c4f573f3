"""Text generation: answers and speed beside other runtimes, perplexity, batching, and the memory of the cache."""

import argparse
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import numpy as np

import ilc
from ilc.measure.timing import alternate, ratio
from ilc.runtime.generation.decoder import Asked
from ilc.runtime.generation.sampling import Sampling
from ilc.runtime.model import decoder_of
from scripts.benchmarks import generation
from scripts.benchmarks.datasets import table_rows
from scripts.benchmarks.generation import PAST, TOKENS, artifact
from scripts.benchmarks.peer_decoders import gguf, llama_perplexity
from scripts.benchmarks.tables import print_heading, print_row

TARGETS = ("cpu", "cpu-int8", "cpu-int4")
WINDOW, WINDOWS = 512, 16


def greedy(model: ilc.Model, prompt: Any, count: int) -> ilc.Generation:
    return decoder_of(model).generate(prompt, Asked(Sampling(0), count, ends=False))


def finished(stream: ilc.Generation) -> list[int]:
    "".join(stream)
    return stream.tokens


def perplexity(model: ilc.Model, text: Path) -> float:
    """Of the second half of each window, as llama.cpp takes it."""
    tokens, losses = np.array(decoder_of(model).tokenizer.encode(text.read_text("utf-8")).ids[: WINDOW * WINDOWS]), []
    for window in tokens.reshape(WINDOWS, WINDOW):
        logits, wanted = model.run({"input_ids": window})["logits"][WINDOW // 2 : -1], window[WINDOW // 2 + 1 :]
        logits -= logits.max(1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(wanted)), wanted])
    return float(np.exp(np.mean(losses)))


def print_perplexity(arguments: argparse.Namespace) -> None:
    reference = "\n".join(topics[key] for key in sorted(topics))
    texts = {"Python's reference": reference}
    if arguments.data:
        rows = table_rows(arguments.data / "stsb_test.tsv")
        texts["STS-B"] = " ".join(row[0] for row in rows[len(rows) // 2 :])
    print_heading("Runtime", "Weights", "Size (MB)", *texts)
    with tempfile.TemporaryDirectory() as folder:
        *files, calibration = (Path(folder, f"{n}.txt") for n in range(len(texts) + 1))
        for file, text in zip((*files, calibration), (*texts.values(), reference[len(reference) // 2 :]), strict=True):
            file.write_text(text, "utf-8")
        for name, target, *_ in generation.RACES:
            model = ilc.load(path := artifact(name, target))
            found = (f"{perplexity(model, file):.2f}" for file in files)
            print_row("ilc", f"{name}, {target}", f"{path.stat().st_size / 1e6:.0f}", *found)
        plain = ((kind, None) for kind in ("F32", "Q8_0", "Q4_0"))
        for kind, text in (*plain, ("Q4_0", calibration), ("IQ4_NL", calibration)):
            path = gguf(kind, text)
            found = (f"{llama_perplexity(path, file, WINDOW, WINDOWS):.2f}" for file in files)
            print_row(
                "llama.cpp", kind + ", importance matrix" * bool(text), f"{path.stat().st_size / 1e6:.0f}", *found
            )


def prompts(count: int) -> Any:
    return np.random.default_rng().integers(0, 10_000, (count, PAST))


def seconds_for(model: ilc.Model, waves: Sequence[Sequence[int]]) -> float:
    """Eight callers take a wave's requests, of these lengths. The next wave starts when all have ended."""
    start = time.perf_counter()
    with ThreadPoolExecutor(8) as callers:
        for wave in waves:
            list(callers.map(lambda prompt, count: finished(greedy(model, prompt, count)), prompts(len(wave)), wave))
    return time.perf_counter() - start


def print_batching(arguments: argparse.Namespace) -> None:
    lengths = np.exp(np.random.default_rng(0).uniform(np.log(4), np.log(256), 48)).astype(int).tolist()
    loads = [[[TOKENS]], [[TOKENS] * 8], np.reshape(lengths, (-1, 8)).tolist(), [lengths]]
    print_heading("Target", "One request", "Eight", "Gain", "Static batches", "Continuous", "Gain")
    for target in TARGETS:
        model = ilc.load(artifact("smollm2", target))
        found = alternate([partial(seconds_for, model, waves) for waves in loads], min(arguments.rounds, 3))
        rates = [(np.sum(waves) / np.array(each)).tolist() for waves, each in zip(loads, found, strict=True)]
        pairs = ((f"{median(a):.0f}", f"{median(b):.0f}", ratio(b, a)) for a, b in (rates[:2], rates[2:]))
        print_row(target, *(cell for pair in pairs for cell in pair))


def anonymous_megabytes() -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) * 1024 / 1e6


def cancelled_requests(model: ilc.Model, count: int) -> Iterator[str | None]:
    def request(seed: int) -> str | None:
        random = np.random.default_rng(seed)
        with model.generate(random.integers(0, 10_000, random.integers(1, 48)), max_tokens=12, seed=seed) as stream:
            for _ in range(random.integers(20)):
                next(stream, None)
        return stream.finish_reason

    with ThreadPoolExecutor(16) as callers:
        yield from callers.map(request, range(count))


def print_memory(arguments: argparse.Namespace) -> None:
    print_heading("After", "Cache (MB)", "Growth of the process (MB)")
    model = ilc.load(artifact("smollm2", "cpu-int4"))
    model.run({"input_ids": np.arange(200)})
    before, stream = anonymous_megabytes(), greedy(model, [1], 1000)

    def row(moment: str) -> None:
        print_row(moment, f"{model.kv_bytes / 1e6:.1f}", f"{anonymous_megabytes() - before:.1f}")

    for count in (100, 900):
        while len(stream.tokens) < count:
            next(stream)
        row(f"{count} tokens of a request for 1,000")
    stream.close()
    row("cancelling it")
    row(f"1,000 requests, of which {[*cancelled_requests(model, 1000)].count('cancelled')} were cancelled")


TABLES = generation.TABLES | {"perplexity": print_perplexity, "batching": print_batching, "memory": print_memory}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--data", type=Path, help="a folder with stsb_test.tsv, for a second text")
    arguments = parser.parse_args()
    for name in arguments.tables:
        TABLES[name](arguments)


if __name__ == "__main__":
    main()
