"""Joins requests along a model's batch dimension, and splits its outputs."""

import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ..errors import UnsupportedError
from ..model import Model
from ..signature import Feeds

Outputs = dict[str, Any]

# The batches, by number, that are also run one request at a time.
_CHECKED = {0, *(4**power for power in range(16))}


@dataclass(frozen=True)
class Padding:
    """For a model that skips masked tokens, so that requests of different lengths lose nothing by joining."""

    axes: Mapping[str, int]  # of the tokens, in each input that has them
    output_axes: Mapping[str, int]
    masks: Sequence[str]

    def length_of(self, feeds: Feeds) -> int | None:
        """None for a request that cannot be padded. A query with no key to see would see the padding.

        So each mask must be ones and then zeros, which is the form that was tested.
        """

        def is_plain(name: str) -> bool:
            if (mask := feeds[name]).tobytes() == np.array(1, mask.dtype).tobytes() * mask.size:
                return True  # as most are, and the test below takes ten times as long
            mask = np.moveaxis(mask, self.axes[name], -1)
            return np.array_equal(mask, np.arange(mask.shape[-1]) < (mask != 0).sum(-1, keepdims=True).clip(1))

        lengths = {feeds[name].shape[axis] for name, axis in self.axes.items() if name in feeds}
        is_known = len(lengths) == 1 and all(name in feeds and is_plain(name) for name in self.masks)
        return lengths.pop() if is_known else None

    def cropped(self, outputs: Outputs, feeds: Feeds) -> Outputs:
        length = self.length_of(feeds) or 0
        return outputs | {name: outputs[name].take(range(length), axis) for name, axis in self.output_axes.items()}


@dataclass
class Joiner:
    model: Model
    inputs: frozenset[str]  # those whose first axis is the batch. Requests must agree on the others
    least: int  # rows in a call
    most: int
    tolerance: float  # of a row alone against the same in a batch, which a runtime may round differently
    padding: Padding | None = None
    batches: int = 0  # so far
    copies: int = 0

    def rows_of(self, feeds: Feeds) -> int | None:
        """None for a request that must run alone."""
        counts = {len(x) for name, x in feeds.items() if name in self.inputs}
        return counts.pop() or None if len(counts) == 1 else None

    def kind_of(self, feeds: Feeds) -> Hashable:
        """Equal for requests that can be joined."""
        free = self.padding.axes if self.padding and self.padding.length_of(feeds) else {}

        def row_shape(name: str) -> Hashable:
            shape, axis = feeds[name].shape, free.get(name)
            return shape[1:] if axis is None else (*shape[1:axis], None, *shape[axis + 1 :])

        return tuple((name, row_shape(name) if name in self.inputs else _contents(x)) for name, x in feeds.items())

    def run(self, requests: Sequence[Feeds]) -> list[Outputs]:
        """Made-up inputs cannot show every way in which rows meet, so some real batches are run both ways."""
        if len(requests) < 2 or self.most == 1:
            return list(map(self.model.run, requests))
        together = self.run_unchecked(requests)
        # Copies, as a warm-up or a load test sends, show little. So they are counted apart.
        if self.batches in _CHECKED and len({tuple(map(_contents, feeds.values())) for feeds in requests}) == 1:
            number, self.copies = self.copies, self.copies + 1
        else:
            number, self.batches = self.batches, self.batches + 1
        if number not in _CHECKED:
            return together
        alone = list(map(self.model.run, requests))
        if all(are_near(a[y], b[y], self.tolerance) for a, b in zip(together, alone, strict=True) for y in a):
            return alone
        if self._are_ragged(requests):
            self.padding, self.batches = None, 0
            warnings.warn("this model's answers change with padding, so only equal lengths are joined", stacklevel=1)
        else:
            self.most = 1
            warnings.warn("this model's answers change in a batch, so each request now runs alone", stacklevel=1)
        return alone

    def run_unchecked(self, requests: Sequence[Feeds]) -> list[Outputs]:
        cuts = list(accumulate((self.rows_of(feeds) or 0 for feeds in requests), initial=0))
        joined = {name: _joined([feeds[name] for feeds in requests], cuts) for name in self.inputs}
        outputs = self.model.run({**requests[0], **joined})
        for name, y in outputs.items():
            if not (isinstance(y, list) or np.ndim(y)) or len(y) != cuts[-1]:
                raise no_batch(f"its output {name!r} does not have a row for each row of the inputs")
        results = [{name: y[start:end].copy() for name, y in outputs.items()} for start, end in pairwise(cuts)]
        if self.padding and self.padding.output_axes and self._are_ragged(requests):
            return list(map(self.padding.cropped, results, requests))
        return results

    def _are_ragged(self, requests: Sequence[Feeds]) -> bool:
        return any(len({feeds[name].shape[1:] for feeds in requests}) > 1 for name in self.inputs)


def _joined(arrays: Sequence[Any], cuts: Sequence[int]) -> Any:
    """Shorter rows are padded with zeros."""
    if len(shapes := {x.shape[1:] for x in arrays}) == 1:
        return np.concatenate(arrays)
    whole = np.zeros((cuts[-1], *max(shapes)), arrays[0].dtype)
    for x, rows in zip(arrays, pairwise(cuts), strict=True):
        whole[slice(*rows), *map(slice, x.shape[1:])] = x
    return whole


def _contents(x: Any) -> Hashable:
    return x.shape, tuple(x.flat) if x.dtype == object else x.tobytes()


def no_batch(cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"the model has no independent batch dimension: {cause}. Call model.run from your threads, with no batcher."
    )


def are_near(found: Any, wanted: Any, tolerance: float) -> bool:
    found, wanted = (
        np.asarray([[*row.values()] for row in x] if isinstance(x, list) and x and isinstance(x[0], Mapping) else x)
        for x in (found, wanted)
    )
    if found.shape != wanted.shape or wanted.dtype.kind in "biuOU":
        return np.array_equal(found, wanted)
    found, wanted = found.astype(float), wanted.astype(float)
    peak = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    return np.allclose(found, wanted, rtol=0, atol=tolerance * peak, equal_nan=True)
