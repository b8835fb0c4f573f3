"""Joins rows of different lengths into batches, and their outputs into arrays."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from ..runners import Call
from ..signature import Dimension, Feeds, Signature

Array = NDArray[Any]
Row = Mapping[str, Array]  # one text's or one recording's inputs, with no batch axis

# In one call, so that memory stays flat however many texts there are. A thread's activations should fit its L2 cache:
# MiniLM is 6% faster at this size than at 2,048, and 7% faster than at 96.
TOKENS_PER_THREAD, GPU_TOKENS = 384, 16384


def limits_of(signature: Signature, name: str, axis: int) -> Dimension:
    size = next(spec.shape or () for spec in signature.inputs if spec.name == name)[axis]
    return signature.dimensions[size] if isinstance(size, str) else Dimension(size or 0, size, size or 0)


def stacked(arrays: Sequence[Array], fill: Any = None, left: bool = False, least: Sequence[int] = ()) -> Array:
    """Each is padded to the largest, by default with zeros or empty strings."""
    shapes = {x.shape for x in arrays} | ({tuple(least)} if least else set())
    if len(shapes) == 1:
        return np.stack([x[...] for x in arrays])
    shape, dtype = np.max([*shapes], 0), arrays[0].dtype
    whole = np.full((len(arrays), *shape), fill or ("" if dtype.kind == "O" else 0), dtype)
    for place, x in zip(whole, arrays, strict=True):
        place[tuple(slice(n - own, n) if left else slice(own) for n, own in zip(shape, x.shape, strict=True))] = x
    return whole


@dataclass(frozen=True)
class Batching:
    signature: Signature
    padding: Mapping[str, Any]  # by input, where it is not zero
    pads_left: bool = False
    mixes_lengths: bool = False  # padding costs little, and changes no answer
    most_elements: float = TOKENS_PER_THREAD

    def batch(self, rows: Sequence[Row]) -> Feeds:
        """If the model needs more rows, the last is repeated."""

        def joined(name: str, rank: int) -> Array:
            count, *least = (limits_of(self.signature, name, axis).min for axis in range(1 + rank))
            arrays = [row[name] for row in rows] + [rows[-1][name]] * (count - len(rows))
            return stacked(arrays, self.padding.get(name), self.pads_left, least)

        return {name: joined(name, x.ndim) for name, x in rows[0].items()}

    def unpadded(self, rows: Sequence[Row]) -> Feeds:
        """Empty, unless they make one call as they are."""
        if len({*map(_length, rows)}) > 1 or (len(rows) > 1 and len(rows) * _length(rows[0]) > self.most_elements):
            return {}
        name, sizes = next(iter(rows[0])), (len(rows), _length(rows[0]))
        if all((x := limits_of(self.signature, name, axis)).min <= size <= x.max for axis, size in enumerate(sizes)):
            return {name: np.array([row[name] for row in rows]) for name in rows[0]}
        return {}

    def run(self, call: Call, rows: Sequence[Row]) -> dict[str, Any]:
        """As if each row ran alone. An output with an axis of tokens has zeros past the end of a shorter row."""
        lengths = {spec.shape[1] for spec in self.signature.inputs if spec.name in rows[0] and spec.shape}
        by_token = {y.name for y in self.signature.outputs if any(x in lengths for x in (y.shape or ())[1:2])}
        results: dict[str, list[Any]] = {spec.name: [None] * len(rows) for spec in self.signature.outputs}
        for numbers in self._groups(rows):
            feeds = self.batch([rows[n] for n in numbers])
            count, padded = next(iter(feeds.values())).shape[:2]
            for name, y in call(feeds).items():
                if np.shape(y)[:1] != (count,):
                    raise InputError(f"output {name!r} has no row for each input; give the model its own inputs")
                for place, n in enumerate(numbers):
                    length = _length(rows[n])
                    own = slice(padded - length, None) if self.pads_left else slice(length)
                    is_cut = name in by_token and all(isinstance(size, str) for size in lengths)
                    results[name][n] = y[place, own] if is_cut else y[place, ...]
        return {name: stacked(each, left=self.pads_left) for name, each in results.items()}

    def _groups(self, rows: Sequence[Row]) -> Iterator[list[int]]:
        """The longest go first, so that the memory for a call is taken once."""
        name, lengths = next(iter(rows[0])), list(map(_length, rows))
        most, least_length = limits_of(self.signature, name, 0).max, limits_of(self.signature, name, 1).min
        order = sorted(range(len(rows)), key=lengths.__getitem__, reverse=True)
        for _, group in groupby(order, lambda n: self.mixes_lengths or max(lengths[n], least_length)):
            numbers, start = list(group), 0
            while start < len(numbers):
                count = int(max(1, min(most, self.most_elements / max(rows[numbers[start]][name].size, 1))))
                yield numbers[start : start + count]
                start += count


def _length(row: Row) -> int:
    return len(next(iter(row.values())))
