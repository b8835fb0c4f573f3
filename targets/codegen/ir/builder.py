"""Collects kernels while operators are lowered, and holds the rules for when and how a tensor is stored."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from ilc.passes.ir import parameters, sizes
from ilc.passes.ir.estimates import Estimate, estimate
from ilc.passes.ir.graph import Array, Graph, Node, Tensor
from ilc.passes.ir.sizes import Atom, Dim, Shape
from ilc.passes.shapes.rules import replaced
from ilc.targets.codegen.choices import Choices
from ilc.targets.codegen.ir import scalars, views
from ilc.targets.codegen.ir.program import (
    TILES,
    Bind,
    Check,
    Guard,
    Kernel,
    LayerWork,
    Routine,
    Step,
    Store,
    looked_up,
    tile_offset,
)
from ilc.targets.codegen.ir.scalars import F32, F64, I64, Buffer, DType, Expr, Fault, Pieces
from ilc.targets.codegen.ir.views import View, view
from ilc.targets.codegen.isa import Isa

# Bounds the work of composing expressions, and the registers that one loop wants.
MAX_OPERATIONS = 96
# A longer float32 sum is added up in float64: its rounding error grows with its length.
_SHORT_SUM = 4096


LowerBody = Callable[["Builder", Graph, Sequence[View]], list[View]]


def is_cheap(x: View) -> bool:
    """Whether reading x twice costs no more than storing it."""
    return x.element.op in ("constant", "load", "size") or x.quantized is not None


def is_fixed(x: View) -> bool:
    """Whether x is the same in every call, so that it can be computed when the model is loaded."""
    parts, indices = list(scalars.walk(x.element)), scalars.indices_in(x.element)
    buffers = [*(part.detail for part in parts if part.op == "load"), *looked_up(indices)]
    extents = [
        *x.shape,
        *(scalars.extent(counter) for part in parts if part.op == "reduce" for counter in part.counters),
    ]
    return (
        all(buffer.is_constant for buffer in buffers)
        and all(isinstance(extent, int) for extent in extents)
        and x.element.leaves.issubset(views.counters_of(x.shape))
        and not any(part.op == "check" for part in parts)
    )


def _loop_order(x: View, order: Sequence[int]) -> Sequence[int]:
    """For storing x with its axes in `order`. A transposition goes through its source once, a line at a time."""
    axes, parts = [axis for axis in order if x.shape[axis] != 1], list(scalars.walk(x.element))
    if not axes or any(part.op in ("reduce", "running") for part in parts) or views.memory_order(x)[-1] == axes[-1]:
        return order
    return views.order_with_innermost(x, axes[-1])


class Builder:
    def __init__(
        self, isa: Isa, choices: Choices, typical: dict[str, int], limits: Mapping[Dim, Dim], lower_body: LowerBody
    ) -> None:
        self.isa, self.choices, self._typical, self.lower_body = isa, choices, typical, lower_body
        self._limits = limits
        self.steps: list[Step] = []
        self.setup: list[Kernel] = []  # they run once, when the model is loaded
        self.turn: Atom | None = None  # of the innermost loop that is being lowered
        self.node: Node  # the one being lowered
        self.sources: tuple[str, ...] = ()  # the nodes whose work is in the views at hand
        self.pending: dict[Expr, tuple[str, ...]] = {}  # the same for each earlier node's result
        self.redefined: dict[Tensor, View] = {}  # earlier tensors, of which the node has found a cheaper form
        self.passed_over: set[str] = set()  # the candidates that some node could have had
        self.caveats: set[str] = set()  # of those that were chosen
        self.layers: list[LayerWork] = []
        self._numbers = count()
        self._stored: ChainMap[object, View] = ChainMap()
        self._checked: ChainMap[object, None] = ChainMap()

    @property
    def shape(self) -> Shape:
        """Of the node's first output."""
        return parameters.shape_of(self.node.outputs[0])

    def estimate(self, value: Dim, otherwise: int | None = None) -> Estimate:
        """At the typical sizes. `otherwise` stands for a dimension that has none."""
        return estimate(sizes.at_limits(value, self._limits), self._typical, otherwise)

    def proven(self, value: Dim, subject: str) -> int:
        """The number that a size is in every call that reaches the node. If there is none, the node is refused."""
        return parameters.static([self._as_required(value)], subject)[0]

    def pinned(self, x: View, axis: int) -> View:
        """x with a number for the size of the axis, where one is proven: weights fix a depth that is a formula in x."""
        axis %= x.rank
        return views.with_sizes(x, replaced(x.shape, axis, self._as_required(x.shape[axis])))

    def _as_required(self, value: Dim) -> Dim:
        """The node's requirements are checked before its first kernel runs."""
        sides = ((need.left, need.right) for need in self.node.requirements if need.relation == "==")
        return next((side for pair in sides if value in pair for side in pair if isinstance(side, int)), value)

    def buffer(self, dtype: DType, elements: Dim, data: Array | Pieces | None = None) -> Buffer:
        return Buffer(next(self._numbers), dtype, elements, data)

    def buffer_for(self, x: View, elements: Dim) -> Buffer:
        """For a rearrangement of x, which nothing may write again."""
        return Buffer(next(self._numbers), x.dtype, elements, is_derived=is_fixed(x))

    def offer_to_others(self, kind: object, packing: Any) -> None:
        """Tells later variants how some of this node's weights are stored."""
        self.choices.packings.setdefault((self.node, kind), []).append((self.isa, packing))

    def stored_by_others(self, kind: object) -> list[Any]:
        offers = self.choices.packings.get((self.node, kind), [])
        return [packing for isa, packing in offers if isa != self.isa]

    def counter(self, extent: Dim) -> Atom:
        return sizes.index(f"counter{next(self._numbers)}", extent)

    def constant(self, value: Array, order: Sequence[int] | None = None) -> View:
        if value.size == 1:
            return View(value.shape, scalars.constant(value.item(), value.dtype), value)
        buffer = self.buffer(value.dtype, value.size, value if order is None else value.transpose(order))
        return replace(views.stored_in(buffer, value.shape, order), constant=value)

    def empty(self, dtype: DType, shape: Shape, order: Sequence[int] | None = None) -> View:
        return views.stored_in(self.buffer(dtype, sizes.product(shape)), shape, order)

    def write(self, target: View, x: View, order: Sequence[int] | None = None) -> None:
        """Add a kernel that copies x to `target`, a view of a buffer, looping over the axes in `order`."""
        counters = views.counters_of(x.shape)
        looped = [counters[axis] for axis in order or views.memory_order(target) if x.shape[axis] != 1]
        self.add(Store(tuple(looped), target.element.detail, target.element.indices[0], x.element))

    def add(self, store: Store, routine: Routine | None = None, in_order: bool = False) -> None:
        if 0 not in store.shape:
            nodes = (self.node.name,) if routine or in_order else self.pending.get(store.value) or self.sources
            steps = self.setup if store.buffer.is_derived else self.steps
            steps.append(Kernel(store, nodes, routine, in_order))

    def add_routine(self, routine: Routine, result: View, factors: View | None = None) -> None:
        """Add a kernel whose tiles go to `result`, a [batch, row, column] view of a buffer. Fusion adds the rest."""
        counters = tuple(map(self.counter, result.shape))
        target, tile = result[counters], scalars.load(TILES[result.dtype], tile_offset(*counters[1:]))
        self.add(
            Store(counters, target.detail, target.indices[0], tile * factors[counters] if factors else tile), routine
        )

    def add_writer(self, routine: Routine, buffer: Buffer) -> None:
        """Add a kernel whose routine writes the buffer by itself."""
        self.add(Store((), buffer, 0, scalars.constant(0, buffer.dtype)), routine)

    def dense(self, x: View) -> Buffer:
        """A buffer that holds x row-major, and nothing else."""
        if x.constant is not None:
            return self.buffer(x.dtype, x.constant.size, x.constant)
        buffer: Buffer = x.element.detail
        is_whole = x.element.op == "load" and buffer.count == sizes.product(x.shape)
        if is_whole and views.stored_in(buffer, x.shape).element is x.element:
            return buffer
        return self.store(x, range(x.rank)).element.detail if is_fixed(x) else self.copy(x)

    def copy(self, x: View) -> Buffer:
        target = self.empty(x.dtype, x.shape)
        self.write(target, x, _loop_order(x, range(x.rank)))
        return target.element.detail  # type: ignore[no-any-return]

    def unknown(self, low: int = 0, high: int = sizes.MAX_ELEMENTS) -> Atom:
        return sizes.unknown(f"own_{next(self._numbers)}", low, high)

    def bind(self, values: Iterable[tuple[Dim, Dim]]) -> None:
        """Gives the first of each pair the value of the second, unless they are the same."""
        changed = tuple((atom, value) for atom, value in values if isinstance(atom, Atom) and atom != value)
        if changed:
            self.steps.append(Bind(changed))

    def measure(self, value: Expr, atom: Dim | None = None) -> Dim:
        """A size that has the value of an expression from here on: the unknown `atom`, or a new one."""
        atom, value = self.unknown() if atom is None else atom, scalars.cast(value, I64)
        low, high = sizes.bounds(atom)
        fault = Fault(f"{self.node} got a size or a position that is out of range", ": %lld")
        stored = self.copy(View((), scalars.check(value, (value >= low) & (value <= high), fault)))
        self.bind([(atom, sizes.lookup(stored, 0, 2**62))])
        return atom

    def require(self, *guards: Guard) -> None:
        fresh = [guard for guard in guards if (guard.left, guard.relation, guard.right) not in self._checked]
        self._checked.update({(guard.left, guard.relation, guard.right): None for guard in fresh})
        if fresh:
            self.steps.append(Check(tuple(fresh)))

    @contextmanager
    def region(self, turn: Atom | None = None) -> Iterator[None]:
        """For steps that may not run, or may run again: what they store and check holds only there."""
        outside = self._stored, self._checked, self.node, self.sources, self.turn
        self.turn = turn or self.turn
        self._stored, self._checked = self._stored.new_child(), self._checked.new_child()
        try:
            yield
        finally:
            self._stored, self._checked, self.node, self.sources, self.turn = outside

    def store(self, x: View, order: Sequence[int] | None = None) -> View:
        """x in a new dense buffer. By default its axes lie as they do in what it reads."""
        order = views.memory_order(x) if order is None else order
        key = (x.shape, x.element, *order)
        if key not in self._stored:
            if x.constant is not None and x.constant.size > 1:
                self._stored[key] = self.constant(x.constant, order)
            else:
                self._stored[key] = views.stored_in(self.buffer_for(x, sizes.product(x.shape)), x.shape, order)
                self.write(self._stored[key], x, _loop_order(x, order))
        return self._stored[key]

    def evaluated(self, x: View) -> View:
        """x in a form that can be read many times."""
        return x if is_cheap(x) else self.store(x)

    def contiguous(self, x: View, axis: int) -> View:
        """x in a buffer in which neighbours along `axis` are adjacent."""
        counter = views.counters_of(x.shape)[axis]
        if x.element.op == "load" and (x.shape[axis] == 1 or sizes.stride(x.element.indices[0], counter) == 1):
            return x
        return self.store(x, views.order_with_innermost(x, axis))

    def broadcast(self, x: View, shape: Shape) -> View:
        repeats = sizes.product(x.shape) != sizes.product(shape)
        # What depends on no counter is computed outside all loops anyway.
        return views.expanded(self.evaluated(x) if repeats and set(x.shape) - {1} else x, shape)

    def elementwise(self, function: Callable[..., Expr], *inputs: View, shape: Shape | None = None) -> View:
        shape = self.shape if shape is None else shape
        return View(shape, function(*(self.broadcast(x, shape).element for x in inputs)))

    def reduce(self, op: str, x: View, axes: Sequence[int]) -> View:
        """x reduced over the axes, which stay with size 1. The caller must store it or what it makes of it."""
        counters = {axis: self.counter(x.shape[axis]) for axis in views.memory_order(x) if axis in axes}
        length = sizes.product(x.shape[axis] for axis in axes)
        wide = op == "add" and x.dtype == F32 and not sizes.at_most(length, _SHORT_SUM)

        def element(index: Shape) -> Expr:
            body = x[[counters.get(axis, place) if x.shape[axis] != 1 else 0 for axis, place in enumerate(index)]]
            looped = tuple(counter for counter in counters.values() if scalars.extent(counter) != 1)
            return scalars.cast(scalars.reduce(op, scalars.cast(body, F64) if wide else body, looped), x.dtype)

        return view([1 if axis in axes else size for axis, size in enumerate(x.shape)], element)

    def place(self, target: View, x: View, corner: Sequence[Dim]) -> None:
        """Copy x into the box of `target` that starts at `corner`."""
        region = view(x.shape, lambda i: target[[a + b for a, b in zip(i, corner, strict=True)]])
        self.write(region, x, views.memory_order(target))

    def padded(
        self, x: View, widths: Sequence[tuple[Dim, Dim]], fill: Expr, order: Sequence[int], spare: int = 0
    ) -> View:
        """x with `fill` around it. The widths must not be negative. The buffer has `spare` elements more."""
        shape = tuple(size + before + after for size, (before, after) in zip(x.shape, widths, strict=True))
        target = views.stored_in(replace(self.buffer(x.dtype, sizes.product(shape)), spare=spare), shape, order)
        if shape != x.shape:
            self.write(target, View(shape, fill), order)
        self.place(target, x, [before for before, _ in widths])
        return target

    def filled(self, length: int, value: Expr) -> Buffer:
        if value.op == "constant":
            return self.buffer(value.dtype, length, np.full(length, scalars.number(value), value.dtype))
        return self.store(View((length,), value)).element.detail  # type: ignore[no-any-return]
