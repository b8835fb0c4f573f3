"""Everything that a user can get wrong. Each message names the cause and the way out, and fits on a screen.

The kinds in `ilc.__all__` keep their meanings for ever. The others may change.
"""

import math
import re
from collections.abc import Iterable
from itertools import accumulate
from numbers import Integral
from typing import Any

_COLUMNS, _ROWS = 80, 24
_LAST_LINES = 3  # which hold the way out
_LONGEST_WORD, _LONGEST_LINE, _LONGEST_LIST = 240, 720, 240


class Error(Exception):
    """The base of every error that ilc raises."""

    def __str__(self) -> str:
        return _fitted(super().__str__())


class OptionError(Error):
    """An argument, a flag or a setting is wrong, by itself or for this model."""


class ModelError(Error):
    """The source model or its weights cannot be read, or are not valid."""


class InputError(Error):
    """The data given to a model, to run, calibrate or check it, cannot be read or does not fit it."""


class UnsupportedError(Error):
    """The request is sound, but this target or this installation cannot carry it out."""


class MismatchError(Error):
    """An artifact was compared with its source model, and they disagree."""


class UnverifiedError(Error):
    """That comparison was required, and could not be made."""


class QueueFullError(Error):
    """A batcher has as many requests waiting as it may. The same request can be tried again later."""


class CompilerError(Error):
    """A step of the compiler failed on input that it should have handled."""


class ArtifactError(Error):
    """An artifact cannot be read, written or run on this machine."""


class MachineError(ArtifactError):
    """An artifact is whole, but this machine lacks what it needs."""

    def __init__(self, path: object, missing: str, way_out: str) -> None:
        super().__init__(path, missing, way_out)
        self.missing = missing

    def __str__(self) -> str:
        return _fitted("{} needs {}. {}".format(*self.args))


class DeviceError(Error):
    """A GPU, or the library that drives it, reports a failure."""


def some(items: Iterable[str], separator: str = ", ") -> str:
    """For a list that grows with the model: as many as a few lines hold, and the number of the rest."""
    every = list(items)
    shown = _fitting((len(item + separator) for item in every), _LONGEST_LIST)
    return separator.join(every[:shown]) + f" and {len(every) - shown} more" * (len(every) > shown)


def _fitting(sizes: Iterable[int], room: int) -> int:
    """How many of the first fit, or else one."""
    return max(1, sum(total <= room for total in accumulate(sizes)))


def _fitted(message: str) -> str:
    """Any name, value or other library's message may be of any length. The cause comes first and the way out last."""
    message = re.sub(r"\S+", lambda word: _abridged(word[0], _LONGEST_WORD), message)
    lines = [_abridged(line, _LONGEST_LINE) for line in message.split("\n")]
    rows = [len(line) // _COLUMNS + 1 for line in lines]
    if sum(rows) > _ROWS and len(lines) > _LAST_LINES + 2:
        kept = _fitting(rows, _ROWS - 1 - sum(rows[-_LAST_LINES:]))
        lines[kept:-_LAST_LINES] = [f"  ... {len(lines) - kept - _LAST_LINES} more lines"]
    return _abridged("\n".join(lines), _ROWS * _COLUMNS)


def _abridged(text: str, limit: int) -> str:
    half = (limit - len("...")) // 2
    return text if len(text) <= limit else f"{text[:half]}...{text[-half:]}"


def check_number(name: str, value: Any, kind: Any, low: float, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high or value == math.inf:
        span = f"{low:g} or more" if high == math.inf else f"from {low:g} to {high:g}"
        raise OptionError(f"{name} must be a {'whole ' * (kind is Integral)}number, {span}, not {value!r}")
