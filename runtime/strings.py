"""Inputs that are strings. Generated code takes their positions in a vocabulary, and -1 for any other string."""

import re
import string
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import chain, repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import InputError
from .signature import Dimension, Feeds, Signature

# By input: its `vocabulary`. One whose texts are split has a `pattern` that finds tokens, the `shortest` of those, the
# `padding` after them, the `dimension` that counts them, and perhaps a `case` and a `locale`.
TextInputs = Mapping[str, Mapping[str, Any]]
Array = NDArray[Any]

_TOKENS = Dimension(0, None, 2**31 - 1)
_ASCII_CASES = {
    "lower": str.maketrans(string.ascii_uppercase, string.ascii_lowercase),
    "upper": str.maketrans(string.ascii_lowercase, string.ascii_uppercase),
}


def as_compiled(called: Signature, texts: TextInputs) -> Signature:
    """The signature of the generated code, from the one that callers see."""
    added = {name: [each["dimension"]] if "dimension" in each else [] for name, each in texts.items()}
    inputs = tuple(
        replace(spec, dtype="int64", shape=(*(spec.shape or ()), *added[spec.name])) if spec.name in texts else spec
        for spec in called.inputs
    )
    return Signature(inputs, called.outputs, {**called.dimensions, **dict.fromkeys(chain(*added.values()), _TOKENS)})


def encoder(texts: TextInputs) -> Callable[[Feeds], Feeds]:
    tables = {name: {word: n for n, word in enumerate(each["vocabulary"])} for name, each in texts.items()}
    return lambda feeds: {**feeds, **{name: _encoded(name, feeds[name], texts[name], tables[name]) for name in texts}}


def _encoded(name: str, given: Array, settings: Mapping[str, Any], numbers: dict[str, int]) -> Array:
    texts = given.ravel().tolist()
    if not all(issubclass(kind, str) for kind in set(map(type, texts))):
        strange = next(each for each in texts if not isinstance(each, str))
        raise InputError(f"input {name!r} holds {strange!r}, which is not a string. Fill in or convert such values.")
    if "pattern" not in settings:
        return np.fromiter(map(numbers.get, texts, repeat(-1)), np.int64, len(texts)).reshape(given.shape)
    if (case := settings.get("case")) in _ASCII_CASES:
        texts = [
            getattr(text, case)() if text.isascii() else _in_case(text, case, settings["locale"]) for text in texts
        ]
    rows = list(map(re.compile(settings["pattern"], re.ASCII).findall, texts))
    if settings["shortest"] > 1:
        rows = [[token for token in row if len(token) >= settings["shortest"]] for row in rows]
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    padded = np.full((len(rows), lengths.max(initial=0)), numbers.get(settings["padding"], -1), np.int64)
    found = np.fromiter(map(numbers.get, chain.from_iterable(rows), repeat(-1)), np.int64)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = found
    return padded.reshape(*given.shape, padded.shape[1])


def _in_case(text: str, case: str, locale: str) -> str:
    """A character at a time, as the C library does it."""
    if locale in ("C", "POSIX"):
        return text.translate(_ASCII_CASES[case])
    changed = (getattr(letter, case)() for letter in text)
    return "".join(new[0] if len(new) == 1 or case == "lower" else old for old, new in zip(text, changed, strict=True))
