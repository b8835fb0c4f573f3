"""Greedy decoding of a speech model that was trained with CTC."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any


def transcript(logits: Any, alphabet: Mapping[str, str]) -> str:
    """Of one recording's [frames, classes]. `alphabet` has what each class writes, by its number."""
    kept = (alphabet.get(str(n), "") for n, _ in groupby(logits.argmax(-1).tolist()))
    return " ".join("".join(kept).split())
