"""What `ilc run` prints for a text, a photo or a recording."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

import numpy as np

from ilc.display import Row
from ilc.processors.ctc import transcript
from ilc.runtime.manifest import Json

_LONGEST_SPAN = 30  # tokens in an extracted answer


def answer(outputs: Mapping[str, Any], processor: Json, tokens: Any, texts: Mapping[str, Any]) -> list[Row]:
    """`outputs` are those of one item, with their batch axis. `tokens` is its encoding, if it is text."""
    if tokens is not None and tokens.overflowing:
        cut = ("note", f"only {len(tokens)} tokens were read, and the rest was truncated")
        return [*_rows(outputs, processor, tokens, texts), cut]
    return _rows(outputs, processor, tokens, texts)


def _rows(outputs: Mapping[str, Any], processor: Json, tokens: Any, texts: Mapping[str, Any]) -> list[Row]:
    names, is_text = outputs.get("labels", outputs.get("classes")), "text" in processor
    if "boxes" in outputs and names is not None and "scores" in outputs:
        found = zip(names, outputs["scores"], outputs["boxes"].astype(float).round(1).tolist(), strict=True)
        return [(name, f"{score:.3f}  {box}") for name, score, box in found] or [("no boxes", "")]
    if names is not None and "scores" in outputs and names.ndim == 2:
        return [(name, f"{score:.4f}") for name, score in zip(names[0], outputs["scores"][0], strict=True)]
    if names is not None and "scores" in outputs and names.ndim == 3 and is_text:
        return _tags(names[0, :, 0], tokens, texts, processor["text"])
    if "ctc" in processor and "logits" in outputs:
        return [("text", transcript(outputs["logits"][0], processor["ctc"]))]
    if {"start_logits", "end_logits"} <= outputs.keys() and is_text and 1 in tokens.sequence_ids:
        return _span(outputs["start_logits"][0], outputs["end_logits"][0], tokens, texts["text_pair"])
    return [(name, _values(y)) for name, y in outputs.items()]


def _values(y: Any) -> str:
    if not isinstance(y, np.ndarray):
        return repr(y)
    shown = np.array2string(y.ravel(), 1000, 4, suppress_small=True, threshold=10)
    return shown[1:-1] if y.size == 1 else f"{shown}  {y.dtype}{list(y.shape[1:] if len(y) == 1 else y.shape)}"


def _tags(labels: Any, tokens: Any, texts: Mapping[str, Any], record: Json) -> list[Row]:
    """A word has the label of its first token."""
    labels = labels[-len(tokens) :] if record["pads_left"] else labels
    rows: list[Row] = []
    sides = texts.get("prompt", record["prompt"]) + texts["text"], texts.get("text_pair", "")
    for (side, word), places in groupby(range(len(tokens)), lambda n: (tokens.sequence_ids[n], tokens.word_ids[n])):
        if word is not None and (label := labels[next(places)]) != "O":
            rows.append((label, sides[side][slice(*tokens.word_to_chars(word, side))]))
    return rows or [("no tags", "")]


def _span(starts: Any, ends: Any, tokens: Any, context: str) -> list[Row]:
    places = np.flatnonzero(np.array(tokens.sequence_ids) == 1)
    lengths = places - places[:, None]
    scores = np.where((lengths >= 0) & (lengths < _LONGEST_SPAN), starts[places, None] + ends[places], -np.inf)
    first, last = places[list(np.unravel_index(scores.argmax(), scores.shape))]
    total = sum(np.logaddexp.reduce(each[places]) for each in (starts, ends))
    text, score = context[tokens.offsets[first][0] : tokens.offsets[last][1]], np.exp(scores.max() - total)
    return [("answer", text), ("score", f"{score:.4f}")]
