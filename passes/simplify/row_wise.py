"""What works row by row, and so can be computed for some rows alone. `unread_rows.py` and `padding.py` choose them.

Rows are numbered by one dimension or two, such as the batch and the token. A `Place` says where those lie in a tensor.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ilc.passes.ir import parameters, sizes
from ilc.passes.ir.graph import Node, Tensor
from ilc.passes.ir.match import RESHAPES
from ilc.passes.ir.parameters import shape_of
from ilc.passes.ir.rewrite import Patch
from ilc.passes.ir.sizes import Dim, Shape
from ilc.passes.shapes.rules import ELEMENTWISE_BROADCASTING, ELEMENTWISE_UNARY, REDUCTIONS
from ilc.passes.simplify.reshapes import reshape_to

ELEMENTWISE = frozenset(f"{ELEMENTWISE_UNARY} {ELEMENTWISE_BROADCASTING} Clip".split())


@dataclass(frozen=True)
class Axis:
    """A Reshape may have merged others into it, and then its size is `outer` times the dimension's times `inner`."""

    position: int  # from the end, so that broadcasting does not move it
    length: Dim
    outer: Dim = 1
    inner: Dim = 1


Place = tuple[Axis, ...]
Places = list[Place | None]  # for each input. None is one that all rows read alike


class CannotSelect(Exception):
    """The graph is to be left as it is."""


def is_whole(x: Tensor, place: Place) -> bool:
    """Whether x has every dimension of the rows, and is broadcast along none."""
    return all(size_at(x, axis) == axis.outer * axis.length * axis.inner for axis in place)


def size_at(x: Tensor, axis: Axis) -> Dim:
    return shape_of(x)[axis.position] if -axis.position <= len(shape_of(x)) else 1


def operand_places(node: Node, place: Place) -> Places | None:
    """Where the rows of the node's outputs come from, if each comes from the same row of its inputs."""
    if node.problem or node.undecided or any(x.shape is None for x in (*node.inputs, *node.outputs) if x):
        return None
    if node.outputs[0].symbolic is not None or (any(node.outputs[1:]) and node.kind != "Split"):
        return None
    x, rest = node.inputs[0] if node.inputs else None, [None] * (len(node.inputs) - 1)
    if node.kind in RESHAPES and x:
        moved = [_reshaped(axis, shape_of(node.outputs[0]), shape_of(x)) for axis in place]
        return None if None in moved else [tuple(filter(None, moved)), *rest]
    if node.kind in ("Gather", "Transpose") or node.kind in REDUCTIONS.split():
        origins = _origins(node)
        found = [replace(axis, position=at) for axis in place if (at := origins[axis.position]) is not None]
        return [tuple(found), *rest] if len(found) == len(place) else None
    if not (form := _mixed_axes(node)) or any(axis.position in form[0] for axis in place):
        return None
    places = [place if each and position in form[1] else None for position, each in enumerate(node.inputs)]
    for each, own in zip(node.inputs, places, strict=True):
        if own and not all(size_at(each, axis) == 1 or is_whole(each, (axis,)) for axis in place):
            return None
    if node.kind == "Expand" and not is_whole(node.inputs[0], place):
        return None
    pairs = zip(node.inputs, places, strict=True)
    return [own if own and any(size_at(each, axis) != 1 for axis in own) else None for each, own in pairs]


def _mixed_axes(node: Node) -> tuple[Sequence[int], Sequence[int]] | None:
    """The axes along which the node mixes or moves elements, and the inputs that line up with its output."""
    rank, every = node.outputs[0].rank or 0, range(len(node.inputs))

    def axis(default: int) -> int:
        return int(node.attrs.get("axis", default) % rank - rank)

    match node.kind:
        case kind if kind in ELEMENTWISE:
            return [], every
        case "LayerNormalization" | "RMSNormalization":
            return range(axis(-1), 0), every
        case "Hardmax" | "LogSoftmax" | "LpNormalization" | "Softmax":
            return [axis(-1)], every
        case "Expand":
            return [], [0]
        case "Concat" | "Split":
            return [axis(0)], every if node.kind == "Concat" else [0]
        case "Slice" if node.inputs[3:] and node.inputs[3].value is not None:
            return [each % rank - rank for each in parameters.integers(node.inputs[3])], [0]
        case "MatMul" if node.inputs[1].rank == 2:
            return [-1], [0]
        case "Gemm" if not node.attrs.get("transA"):
            return [-1], [0, 2]
        case "DequantizeLinear" | "QuantizeLinear":
            if node.inputs[1].shape in ((), (1,)):
                return [], [0]
            return [axis(1)], every if node.attrs.get("block_size") else [0]
        case "Attention" if not node.attrs.get("is_causal"):  # its keys and values are read whole
            return [-4, -3, -1], [0, 3]
    return None


def _origins(node: Node) -> list[int | None]:
    """The input's axis for each of the output's."""
    rank = len(shape_of(node.inputs[0]))
    if node.kind == "Transpose":
        return [axis - rank for axis in parameters.permutation(rank, node.attrs.get("perm"))]
    if node.kind == "Gather":
        along = node.attrs.get("axis", 0) % rank - rank
        return [*range(-rank, along), *[None] * len(shape_of(node.inputs[1])), *range(along + 1, 0)]
    gone = parameters.axes_reduced_by(node)
    kept = (axis for axis in range(rank) if axis not in gone or node.attrs.get("keepdims", 1))
    return [None if axis in gone else axis - rank for axis in kept]


def _reshaped(axis: Axis, shape: Shape, other: Shape) -> Axis | None:
    """The same dimension in another shape of the same elements."""
    before = sizes.product(shape[: axis.position]) * axis.outer
    for position in range(-len(other), 0):
        outer = sizes.floor_divide(before, leading := sizes.product(other[:position]))
        inner = sizes.floor_divide(other[position], outer * axis.length)
        if outer * leading == before and outer * axis.length * inner == other[position]:
            return Axis(position, axis.length, outer, inner)
    return None


@dataclass
class Selection:
    """The nodes that need only some rows. Offer it nodes from the last to the first."""

    nodes: dict[Node, tuple[Place, Places]] = field(default_factory=dict)
    _asked: dict[Tensor, list[Place]] = field(default_factory=dict)  # one for each use that needs only those rows

    def ask(self, x: Tensor, place: Place) -> None:
        self._asked.setdefault(x, []).append(place)

    def wanted(self, node: Node) -> Place | None:
        """Where the rows lie in the node's outputs, if no use needs any others."""
        used = [y for y in node.outputs if y.users]
        places = {place for y in used for place in self._asked.get(y, ())}
        is_enough = all(len(self._asked.get(y, ())) == len(y.users) for y in used) and len(places) == 1
        return next((place for place in places if is_enough and all(is_whole(y, place) for y in used)), None)

    def offer(self, node: Node) -> bool:
        if not (place := self.wanted(node)) or not (places := operand_places(node, place)):
            return False
        self.nodes[node] = place, places
        for x, own in zip(node.inputs, places, strict=True):
            if own:
                self.ask(x, own)
        return True

    @property
    def gemms(self) -> int:
        """With none, the rewrite would save too little."""
        return sum(node.kind in ("Gemm", "MatMul") for node in self.nodes)


@dataclass
class Rebuilder:
    """Adds copies of nodes that compute the chosen rows. `take` picks those out of a tensor that has them all."""

    patch: Patch
    lengths: Shape  # of the dimensions, once rows are chosen
    take: Callable[[Tensor, Place], Tensor]
    made: dict[tuple[Tensor, Place], Tensor] = field(default_factory=dict)

    def rows_of(self, x: Tensor, place: Place) -> Tensor:
        if (x, place) not in self.made:
            if any((axis.outer, axis.inner) != (1, 1) for axis in place):
                raise CannotSelect
            self.made[x, place] = self.take(x, place)
        return self.made[x, place]

    def rebuild(self, node: Node, place: Place, places: Places) -> None:
        inputs = [self.rows_of(x, own) if own else x for x, own in zip(node.inputs, places, strict=True)]
        if node.kind in RESHAPES:
            results = [reshape_to(self.patch, inputs[0], self._shape(node.outputs[0], place))]
        elif node.kind == "Expand":
            results = [self._expanded(inputs[0], self._shape(node.outputs[0], place))]
        else:
            results = [*copy_of(self.patch, node, inputs).outputs]
        for old, new in zip(node.outputs, results, strict=True):
            if old and (not new or new.shape != self._shape(old, place)):
                raise CannotSelect
            if new:
                self.made[old, place] = new

    def _expanded(self, x: Tensor, shape: Shape) -> Tensor:
        return self.patch.add("Expand", x, np.array([size if isinstance(size, int) else 1 for size in shape]))

    def _shape(self, x: Tensor, place: Place) -> Shape:
        shape = list(shape_of(x))
        for axis, length in zip(place, self.lengths, strict=True):
            shape[axis.position] = sizes.floor_divide(shape[axis.position], axis.length) * length
        return tuple(shape)


def copy_of(patch: Patch, node: Node, inputs: Sequence[Tensor], kind: str | None = None) -> Node:
    """Reports and error budgets know it as the node itself."""
    added = patch.add_node(kind or node.kind, inputs, node.outputs, dict(node.attrs), node.name)
    added.marks, added.may_round, added.replaces = node.marks, node.may_round, node.replaces
    return added
