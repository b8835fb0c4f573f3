"""Generated loops, for the convolutions and MatMuls that no hand-written routine takes, and for pooling."""

import math
from collections.abc import Callable, Iterator
from functools import partial, reduce
from itertools import product

from ilc.passes.ir import parameters, sizes
from ilc.passes.ir.estimates import Estimate
from ilc.passes.ir.sizes import Dim, Shape
from ilc.targets.codegen.ir import scalars, views
from ilc.targets.codegen.ir.builder import Builder
from ilc.targets.codegen.ir.program import Rows, Store
from ilc.targets.codegen.ir.scalars import I32, Expr, apply, cast, select
from ilc.targets.codegen.ir.views import Index, View, view
from ilc.targets.codegen.routines.selector import Candidate, Convolution, MatMul, proposes
from ilc.targets.codegen.routines.shared.windows import Reach, forward, nhwc

# Windows up to this many taps are unrolled, which lifts their bounds tests out of the loop over channels.
_MAX_UNROLLED_TAPS = 27
# Nothing stays in registers, so each multiply-add comes with two loads.
_TERM_COST = 3


@proposes(MatMul)
def _for_matmul(b: Builder, problem: MatMul) -> Iterator[Candidate]:
    if not problem.format:
        yield Candidate("loops", _TERM_COST * b.estimate(problem.y.shape[-2]), partial(_matmul, b, problem))


def _matmul(b: Builder, problem: MatMul) -> View:
    x, y, (depth, columns) = problem.x, problem.y, problem.y.shape[-2:]
    full = (*problem.shape[:-1], depth, columns)
    left = b.broadcast(views.reshaped(x, (*x.shape[:-1], depth, 1)), full)
    right = b.broadcast(views.reshaped(y, (*y.shape[:-2], 1, depth, columns)), full)
    sums = b.reduce("add", View(full, left.element * right.element), [len(full) - 2])
    return views.reshaped(b.store(sums), problem.shape)


@proposes(Convolution)
def _for_convolution(b: Builder, problem: Convolution) -> Iterator[Candidate]:
    if problem.is_depthwise:
        cost = Estimate(_TERM_COST * math.prod(window.kernel for window in problem.windows))
        reach = partial(forward, problem.windows)
        yield Candidate("loops", cost, partial(depthwise_in_loops, b, problem.x, problem.w, reach, problem.padding))


def depthwise_in_loops(b: Builder, x: View, w: View, reach: Reach, padding: Expr) -> View:
    """w is [feature, 1, taps...], and each feature reads one channel."""
    w, per_channel_features = b.contiguous(w, 0), w.shape[0] // x.shape[1]

    def term(index: Shape, tap: Index, read: Callable[[Dim], Expr]) -> Expr:
        wide = x.dtype if x.dtype.kind == "f" else I32
        return cast(read(index[1] // per_channel_features), wide) * cast(w[(index[1], 0, *tap)], wide)

    return slide(b, b.contiguous(x, 1), w.shape[2:], reach, "add", padding, term)


def slide(
    b: Builder,
    x: View,
    taps: Shape,
    reach: Reach,
    op: str,
    padding: Expr,
    term: Callable[[Shape, Index, Callable[[Dim], Expr]], Expr],
) -> View:
    """Each output element is its window's terms, combined by `op`. `term(index, tap, read)` reads x at a channel."""

    def at(index: Shape, tap: Index) -> Expr:
        source, inside = reach(index[2:], tap)
        # Padding is read at the nearest element, and then masked.
        if inside:
            source = tuple(sizes.clamp(place, 0, n - 1) for place, n in zip(source, x.shape[2:], strict=True))
        return term(index, tap, lambda c: select(scalars.not_negative(*inside), x[(index[0], c, *source)], padding))

    def element(index: Shape) -> Expr:
        lengths = parameters.static(taps, "its kernel's shape")
        if math.prod(lengths) <= _MAX_UNROLLED_TAPS:
            return reduce(partial(apply, op), (at(index, tap) for tap in product(*map(range, lengths))))
        counters = tuple(map(b.counter, taps))
        return scalars.reduce(op, at(index, counters), counters)

    return b.store(view(b.shape, element), nhwc(x.rank))


def convolve_in_loops(b: Builder, rows: Rows, weights: View) -> View:
    (group, row, *tap), (groups, _, features) = rows.counters, weights.shape
    summed, feature = (*tap, b.counter(rows.length)), b.counter(features)
    x = scalars.load(rows.buffer, sizes.clamp(rows.offset + summed[-1], 0, rows.buffer.count - 1))
    w = b.evaluated(weights)[group, views.flatten(summed, [*map(scalars.extent, summed)]), feature]
    total = scalars.reduce("add", select(scalars.not_negative(*rows.inside), x, 0) * w, summed)
    result = b.empty(x.dtype, b.shape, nhwc(len(b.shape)))
    b.add(Store((row, group, feature), result.element.detail, (row * groups + group) * features + feature, total))
    return result
