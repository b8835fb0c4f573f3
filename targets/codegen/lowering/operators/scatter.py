"""Operators that write elements to places which are data, or that add up overlapping windows."""

from collections.abc import Sequence
from typing import Any

from ilc.passes.ir import parameters, sizes
from ilc.passes.ir.sizes import Atom, Shape
from ilc.passes.shapes.rules import replaced
from ilc.targets.codegen.ir import scalars, views
from ilc.targets.codegen.ir.builder import Builder
from ilc.targets.codegen.ir.program import Store
from ilc.targets.codegen.ir.scalars import BOOL, F64, I64, Expr, apply, cast, constant, select, size
from ilc.targets.codegen.ir.views import View, view
from ilc.targets.codegen.lowering.operators.movement import position_at, positions, positions_by_axis
from ilc.targets.codegen.lowering.table import NotLowered, operator
from ilc.targets.codegen.routines.shared.windows import backward

_COMBINERS = {"none": None, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum", "mean": "add"}


def write_in_order(b: Builder, counters: Sequence[Atom], target: Expr, value: Expr) -> None:
    b.add(Store(tuple(counters), target.detail, target.indices[0], value), in_order=True)


def _updated(
    b: Builder,
    x: View,
    counters: Sequence[Atom],
    index: Shape,
    update: Expr,
    op: str | None = None,
    order: Sequence[int] | None = None,
) -> View:
    """`order` is that of the result's axes in memory, and of the loops."""
    b.write(result := b.empty(x.dtype, x.shape, order), x)
    counters = [counters[axis] for axis in order] if order else counters
    write_in_order(b, counters, result[index], apply(op, result[index], update) if op else update)
    return result


@operator("ScatterElements ScatterND")
def _scatter(b: Builder, x: View, indices: View, updates: View, axis: int = 0, reduction: str = "none") -> View:
    if reduction not in _COMBINERS or (reduction == "mean" and x.dtype == BOOL):
        raise NotLowered(f"its reduction is {reduction!r}")
    counters, op = tuple(map(b.counter, updates.shape)), _COMBINERS[reduction]
    if b.node.op == "ScatterElements":
        place = position_at(positions(b, indices, x.shape[axis]), counters, x.shape[axis])
        index = replaced(counters, axis % x.rank, place)
    else:
        outer, checked = indices.rank - 1, positions_by_axis(b, indices, x.shape)
        places = (position_at(part, counters[:outer], n) for part, n in zip(checked, x.shape, strict=False))
        index = (*places, *counters[outer:])
    updates = b.evaluated(updates)
    # Only the elements along one axis can collide, so the others may be taken in the order in which they lie.
    update, order = updates[counters], views.memory_order(updates) if b.node.op == "ScatterElements" else None
    if reduction != "mean":
        op = {"add": "maximum", "mul": "minimum"}.get(reduction, op) if x.dtype == BOOL else op
        return _updated(b, x, counters, index, update, op, order)
    wide = F64 if x.dtype.kind == "f" else I64
    one, start = constant(1, wide), View(x.shape, cast(x.element, wide))
    totals = _updated(b, start, counters, index, cast(update, wide), op).element
    counts = _updated(b, View(x.shape, one), counters, index, one, op).element
    if wide == F64:
        return View(x.shape, cast(totals / counts, x.dtype))
    floored = apply("quotient", select(totals < 0, totals - counts + 1, totals), counts)
    return View(x.shape, cast(floored, x.dtype))


@operator("TensorScatter")
def _tensor_scatter(
    b: Builder, x: View, updates: View, starts: View | None = None, axis: int = -2, mode: str = "linear"
) -> View:
    axis, counters = axis % x.rank, tuple(map(b.counter, updates.shape))
    places = view((x.shape[0], updates.shape[axis]), lambda i: size(i[1]) + (starts[i[:1]] if starts else 0))
    if mode == "circular":
        length = size(sizes.maximum(x.shape[axis], 1))
        places = View(places.shape, places.element - apply("quotient", places.element, length) * length)
    checked = positions(b, places, x.shape[axis], from_the_end=mode == "circular")
    index = replaced(counters, axis, position_at(checked, (counters[0], counters[axis]), x.shape[axis]))
    return _updated(b, x, counters, index, b.evaluated(updates)[counters])


@operator("MaxUnpool")
def _max_unpool(b: Builder, x: View, indices: View, shape: View | None = None, **_: Any) -> View:
    total, counters = sizes.product(b.shape), tuple(map(b.counter, x.shape))
    place = position_at(positions(b, indices, total, from_the_end=False), counters, total)
    zeros = View((total,), constant(0, x.dtype))
    return views.reshaped(_updated(b, zeros, counters, (place,), b.evaluated(x)[counters]), b.shape)


@operator("Col2Im")
def _col2im(b: Builder, x: View, image: View, block: View, **attrs: Any) -> View:
    windows = parameters.block_windows(b.shape[2:], kernel := parameters.dims(b.node.inputs[2]), attrs)
    taps, counts, x = tuple(map(b.counter, kernel)), [window.count for window in windows], b.evaluated(x)

    def element(i: Shape) -> Expr:
        source, inside = backward(windows, i[2:], taps)
        nearest = [sizes.clamp(place, 0, count - 1) for place, count in zip(source, counts, strict=True)]
        found = x[i[0], views.flatten((i[1], *taps), (b.shape[1], *kernel)), views.flatten(nearest, counts)]
        return scalars.reduce("add", select(scalars.not_negative(*inside), found, 0), taps)

    return b.store(view(b.shape, element))
