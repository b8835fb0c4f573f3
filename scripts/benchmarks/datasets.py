"""The labelled data of docs/quantization.md, as model inputs and as scores."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image
from tokenizers import Tokenizer

from scripts.benchmarks.contenders import TEXT_INPUTS, Feeds

MEAN, DEVIATION = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


@dataclass(frozen=True)
class Task:
    calibration: Callable[[], Iterator[Feeds]]
    evaluation: list[Feeds]
    reduce: Callable[[Any], Any]  # from a model's first output to one vector
    scores: Callable[[Any, Any], tuple[float, float]]  # the quality of some vectors, and their likeness to float32's


def photos(data: Path, last_digits: str) -> Iterator[tuple[Feeds, int]]:
    for path in sorted(path for path in data.glob("imagenet/*.jpg") if path.name[2] in last_digits):
        pixels = (np.asarray(Image.open(path).convert("RGB"), np.float32) / 255 - MEAN) / DEVIATION
        yield {"pixel_values": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])}, int(path.name[:3])


def table_rows(path: Path) -> list[list[str]]:
    return [line.split("\t") for line in path.read_text(encoding="utf-8-sig").splitlines()[1:] if line]


@cache
def _tokenizer() -> Tokenizer:
    """MiniLM and DistilBERT have the same vocabulary."""
    return Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))


def _encode(model: str, sentence: str) -> Feeds:
    padded = _tokenizer().encode(sentence)
    ids = np.array([padded.ids[: sum(padded.attention_mask)]])
    return dict(zip(TEXT_INPUTS[model], (ids, np.ones_like(ids), np.zeros_like(ids)), strict=False))


def _classification(labels: Sequence[int]) -> Callable[[Any, Any], tuple[float, float]]:
    return lambda found, exact: (
        100 * np.mean(found.argmax(1) == labels),
        100 * np.mean(found.argmax(1) == exact.argmax(1)),
    )


def _cosines(a: Any, b: Any) -> Any:
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def _ranks(values: Any) -> Any:
    """Ties share their mean rank."""
    ordered = np.sort(values)
    return np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")


def load_task(model: str, data: Path) -> Task:
    if model not in TEXT_INPUTS:
        evaluation, labels = zip(*photos(data, "036"), strict=True)
        return Task(
            lambda: (feeds for feeds, _ in photos(data, "5")), list(evaluation), np.ravel, _classification(labels)
        )

    def calibration() -> Iterator[Feeds]:
        return (_encode(model, row[0]) for row in table_rows(data / "sst2_calib.tsv"))

    if model != "minilm":
        rows = table_rows(data / "sst2_dev.tsv")
        return Task(
            calibration,
            [_encode(model, row[0]) for row in rows],
            np.ravel,
            _classification([int(row[1]) for row in rows]),
        )
    pairs = table_rows(data / "stsb_test.tsv")[::2]

    def similarity(found: Any, exact: Any) -> tuple[float, float]:
        ranks = _ranks(_cosines(found[::2], found[1::2])), _ranks([float(pair[2]) for pair in pairs])
        return 100 * np.corrcoef(*ranks)[0, 1], _cosines(found, exact).mean()

    return Task(
        calibration, [_encode(model, text) for pair in pairs for text in pair[:2]], lambda y: y[0].mean(0), similarity
    )
