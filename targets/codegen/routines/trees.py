"""Tree ensembles. Every kind of branch becomes one or two comparisons of integers: see c/trees.h."""

from collections.abc import Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import NamedTuple

import numpy as np

from ilc.passes.ir import sizes
from ilc.passes.ir.graph import Array
from ilc.passes.ir.sizes import Dim
from ilc.targets.codegen.ir import scalars, views
from ilc.targets.codegen.ir.builder import Builder
from ilc.targets.codegen.ir.scalars import F32, F64, I32, I64, DType, Expr, apply, cast, equal, select, size
from ilc.targets.codegen.ir.views import View, view
from ilc.targets.codegen.routines import procedures

_WALKS, _SHARE = 8, 64  # as in c/trees.h
# In instructions: one step of a walk, and one comparison of a sweep for a vector of rows.
_STEP_COST, _FORK_COST = 6, 4
_SIGN = -(2**63)


class Branch(NamedTuple):
    """Where a row goes for each outcome. A negative child is the complement of a leaf's number."""

    feature: int
    threshold: float
    less: int
    equal: int
    greater: int
    missing: int


@dataclass(frozen=True)
class Forest:
    roots: Sequence[int]
    branches: Sequence[Branch]
    leaf_count: int
    # For each weight.
    leaves: Array
    targets: Array
    weights: Array

    def depths(self) -> list[int]:
        """Of each tree, in comparisons. It raises CycleError if a walk might not end."""
        below: dict[int, int] = {}
        for n in TopologicalSorter({n: each[2:] for n, each in enumerate(self.branches)}).static_order():
            if n >= 0:
                own = self.branches[n]
                below[n] = 1 + (own.equal not in (own.less, own.greater)) + max(below.get(x, 0) for x in own[2:])
        return [below.get(root, 0) for root in self.roots]


def walk_trees(b: Builder, x: View, forest: Forest, depths: list[int], targets: int, takes_peak: bool) -> View:
    """Of [row, feature], the sum or the largest of the weights that each row reaches, by target, in float64."""
    (rows, _), blank = x.shape, -np.inf if takes_peak else 0
    weights, firsts = _leaf_weights(forest, targets, blank)
    leaf_words = firsts + (np.arange(len(firsts)) * weights.shape[1] << 32)
    comparisons = _comparisons(forest.branches, x.dtype)
    columns = _columns_for(comparisons[:, 0], x.shape[1])
    comparisons[:, 0], columns = np.searchsorted(columns, comparisons[:, 0]) + 1, np.array([0, *columns], I64)

    # The forks for which a sweep of a whole share takes as long as its walks.
    most = _STEP_COST * sum(depths) * b.isa.lanes // _FORK_COST if x.dtype == F32 and not b.choices.compact else 0
    forks, leaves, starts = _forks(forest.roots, comparisons, most)
    fewest = -(-_SHARE * len(forks) // most) if len(forks) else _SHARE + 1
    tasks = sizes.ceil_divide(rows, _SHARE)
    room = b.empty(I32, (tasks, len(columns) * bool(len(forks)), _SHARE))
    procedures.reserve(b, room.element.detail)

    walked = _nodes(forest, comparisons, leaf_words), np.array([*depths, max(depths, default=0)], I32)
    tables = map(b.constant, (weights, *walked, forks, leaf_words[leaves], starts))
    numbers = rows, fewest, len(depths), len(columns), targets, weights.shape[1], int(takes_peak)
    result, work = b.empty(F64, (rows, targets)), _STEP_COST * rows * sum(depths)
    arguments = room, _keys(b, x, columns), *tables, *numbers
    return procedures.call(b, "walk_trees", result, tasks, work, *arguments, header="trees.h")


def _every_column(like: Array, features: Dim) -> Array | None:
    """If those all treat a missing value alike."""
    return 2 * np.arange(features) + like[0] % 2 if isinstance(features, int) and len({*like % 2}) == 1 else None


def _columns_for(compared: Array, features: Dim) -> Array:
    """If it compares most of them it takes all, so that the ensembles of a model can share one set of keys."""
    every = _every_column(used := np.unique(compared), features)
    return every if every is not None and len(every) <= 2 * len(used) else used


def _keys(b: Builder, x: View, columns: Array) -> View:
    """A column is twice a feature, plus 1 if a missing value counts as the greatest and not as the least."""
    x, features = b.evaluated(x), b.buffer(I64, len(columns), columns // 2)
    of_missing = views.stored_in(b.buffer(I64, len(columns), -(columns % 2)), columns.shape)
    is_whole = len(columns) - 1 == x.shape[1] and _every_column(columns[1:], x.shape[1]) is not None

    def key(i: sizes.Shape) -> Expr:
        value = x[i[0], sizes.maximum(i[1] - 1, 0) if is_whole else sizes.lookup(features, i[1], x.shape[1])]
        missing = scalars.constant(-int(columns[-1] % 2), I64) if is_whole else of_missing[i[1:]]
        if x.dtype == F32:  # a sweep reads only the high half
            ordered = apply("shift_left", cast(scalars.convert("order", value, I32), I64), 32)
        else:
            ordered = scalars.convert("order", value, I64)
        return select(size(i[1]) > 0, select(equal(value, value), apply("xor", ordered, _SIGN), missing), 0)

    return b.store(view((x.shape[0], len(columns)), key), [0, 1])


def _leaf_weights(forest: Forest, targets: int, blank: float) -> tuple[Array, Array]:
    """[leaf, span], and each leaf's first target. One more leaf, the last, has no weights."""
    firsts = np.full(forest.leaf_count + 1, targets)
    np.minimum.at(firsts, forest.leaves, forest.targets)
    span = 1 + (forest.targets - firsts[forest.leaves]).max(initial=0)
    firsts, table = np.minimum(firsts, targets - span), np.full((len(firsts), span), blank, F64)
    (np.maximum if blank else np.add).at(table, (forest.leaves, forest.targets - firsts[forest.leaves]), forest.weights)
    return table, firsts


def _threshold_keys(thresholds: Array, dtype: DType) -> tuple[Array, Array]:
    """As `_keys` gives them: of the greatest value that is less than each, and of the greatest that is no more."""
    with np.errstate(over="ignore"):
        rounded = thresholds.astype(dtype)
    raw, unit = rounded.view(f"i{dtype.itemsize}"), 1 << 64 - 8 * dtype.itemsize
    keys = np.where(raw < 0, -(raw & np.iinfo(raw.dtype).max), raw).astype(I64)
    return (keys - (rounded >= thresholds)) * unit ^ _SIGN, (keys - (rounded > thresholds)) * unit ^ _SIGN


def _comparisons(branches: Sequence[Branch], dtype: DType) -> Array:
    """Rows of a column, a key, and the two children. Each branch starts at the row of its own number."""
    table = np.array([(each.feature, *each[2:]) for each in branches], I64).reshape(-1, 5)
    feature, less, same, greater, missing = table.T
    below, key = _threshold_keys(np.array([each.threshold for each in branches], F64), dtype)
    twice = (same != less) & (same != greater)
    high = np.where(twice, len(table) + np.cumsum(twice) - 1, greater)
    first = np.stack([2 * feature + (missing != less), np.where(same != less, below, key), less, high], 1)
    return np.concatenate([first, np.stack([2 * feature + (missing != same), key, same, greater], 1)[twice]])


def _nodes(forest: Forest, comparisons: Array, leaf_words: Array) -> Array:
    """The words of c/trees.h. Each root has a pair, and then each comparison."""
    roots = [*forest.roots, *[~forest.leaf_count] * (-len(forest.roots) % _WALKS)]
    children = np.concatenate([np.array([roots, roots], I64).T, comparisons[:, 2:]])
    is_leaf, places = children < 0, 4 * np.arange(len(children))[:, None] + np.arange(2)
    keys, links, inner = np.empty_like(children), places << 32, children[children >= 0]
    keys[is_leaf], keys[~is_leaf] = leaf_words[~children[is_leaf]], comparisons[inner, 1]
    links[~is_leaf] = 4 * (len(roots) + inner) << 32 | comparisons[inner, 0]
    return np.hstack([keys, links])


def _forks(roots: Sequence[int], comparisons: Array, most: int) -> tuple[Array, Array, Array]:
    """The forks of c/trees.h, their leaves, and where each tree's forks start. They are empty if there are too many."""
    forks, leaves, starts = list[list[int]](), list[int](), [0]
    table = comparisons.tolist() if len(comparisons) <= most else []
    for root in roots if table else ():
        pending: list[tuple[int, list[int] | None]] = [(root, None)]
        while pending and len(forks) <= most:  # a subtree with two parents is written out twice
            node, parent = pending.pop()
            if parent:
                parent.append(len(leaves))
            if node < 0:
                leaves.append(~node)
            else:
                column, key, low, high = table[node]
                forks.append([column * _SHARE, (key ^ _SIGN) >> 32, len(leaves)])
                pending += [(high, forks[-1]), (low, None)]
        starts.append(len(forks))
    fits = len(forks) <= most
    return np.array(forks * fits, I32), np.array(leaves * fits, I64), np.array(starts * fits, I32)
