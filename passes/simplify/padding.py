"""Leaves out the tokens that no output depends on. What works row by row runs on the others, packed into one sequence.

Attention is where tokens meet, so it reads and writes them in their padded places. A token is kept if any query can
see it, or if anything else reads its row. Each call decides that from the values of the model's own masks, so nothing
is assumed about how a mask is made, or where its gaps are.

The result has `ilc.RaggedAttention`, which only the code generator lowers.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
from onnx import TensorProto

from ilc.passes.fuse.attention import magnitude
from ilc.passes.ir import sizes
from ilc.passes.ir.graph import Graph, Mark, Node, Tensor
from ilc.passes.ir.match import made_by, scalar
from ilc.passes.ir.order import sort_nodes
from ilc.passes.ir.parameters import shape_of
from ilc.passes.ir.rewrite import Patch, Replacement, redirect, remove_if_unused, rewrite
from ilc.passes.ir.sizes import Dim
from ilc.passes.simplify.reshapes import reshape_to
from ilc.passes.simplify.row_wise import Axis, CannotSelect, Place, Rebuilder, Selection, copy_of, is_whole, size_at
from ilc.passes.simplify.unread_rows import select_along, selected_axis

# A key whose mask is this far under another's has a weight of exactly 0, unless scores are themselves as large.
_HIDDEN = -1e30


@dataclass(frozen=True)
class Padding:
    length: str
    masks: list[str]  # the inputs that attention's masks are made from
    gemms: int  # that run on packed tokens


@dataclass(frozen=True)
class _Use:
    """Of a tensor, by a node that can tell which of its rows it needs."""

    node: Node
    position: int
    place: Place


@dataclass(frozen=True)
class _Tokens:
    batch: Dim
    length: Dim
    late: set[Tensor]  # what follows an attention
    sources: dict[Tensor, frozenset[str]]  # the inputs whose values each tensor is made from

    def place(self, batch_axis: int, token_axis: int) -> Place:
        return (*[Axis(batch_axis, self.batch)] * (self.batch != 1), Axis(token_axis, self.length))

    def is_mask(self, x: Tensor) -> bool:
        return x not in self.late and bool(self.sources.get(x)) and x.shape is not None


def run(graph: Graph) -> Padding | None:
    if not any(node.kind == "Attention" and node.inputs[3:] for node in graph.nodes):
        return None
    rewrite(graph, _shape_from_inputs)
    late, sources = _trace(graph)
    shapes = (shape_of(node.inputs[1]) for node in graph.nodes if _is_plain_attention(node))
    for batch, length in dict.fromkeys(shape[::2] for shape in shapes if shape[2] != 1):
        tokens = _Tokens(batch, length, late, sources)
        selection, uses = _select(graph, tokens)
        masks = {name for use in uses if use.node.kind == "Attention" for name in sources[use.node.inputs[3]]}
        if masks and selection.gemms and _pack(graph, tokens, selection, uses):
            return Padding(str(tokens.length), sorted(masks), selection.gemms)
    return None


def _shape_from_inputs(patch: Patch, node: Node) -> Replacement:
    """Or it would keep a padded tensor alive, and a mask that is expanded to its shape would wait for it."""
    if node.kind != "Shape" or not node.inputs[0].producer or (values := node.outputs[0].symbolic) is None:
        return None
    given = _input_axes(patch.graph)
    if not values.size or not all(isinstance(size, int) or size in given for size in values):
        return None
    return patch.add("Concat", *(_size(patch, size, *given.get(size, (node.inputs[0], 0))) for size in values), axis=0)


def _input_axes(graph: Graph) -> dict[Dim, tuple[Tensor, int]]:
    return {size: (x, axis) for x in graph.inputs for axis, size in enumerate(x.shape or ())}


def _size(patch: Patch, size: Dim, x: Tensor, axis: int) -> Tensor:
    return patch.constant([size]) if isinstance(size, int) else patch.add("Shape", x, start=axis, end=axis + 1)


def _trace(graph: Graph) -> tuple[set[Tensor], dict[Tensor, frozenset[str]]]:
    late, sources = set[Tensor](), {x: frozenset([x.name]) for x in graph.inputs}
    for node in graph.nodes:
        if node.kind == "Attention" or _is_zeroing(node) or not late.isdisjoint(node.inputs):
            late.update(node.outputs)
        elif node.kind not in ("Shape", "Size"):
            sources |= dict.fromkeys(node.outputs, frozenset().union(*(sources.get(x, ()) for x in node.inputs)))
    return late, sources


def _is_zeroing(node: Node) -> bool:
    """As nan_guards.py does to the values of an attention."""
    return node.kind == "Mul" and node.inputs[1].rank == 0 and scalar(node.inputs[1]) == 0


def _is_plain_attention(node: Node) -> bool:
    is_plain = node.kind == "Attention" and not (node.problem or node.undecided or node.attrs.get("is_causal"))
    return is_plain and len(node.inputs) == 4 and bool(node.inputs[3])


def _hides_keys(tokens: _Tokens, node: Node) -> bool:
    if not _is_plain_attention(node) or not tokens.is_mask(mask := node.inputs[3]):
        return False
    fits = all(is_whole(x, tokens.place(-4, -2)) for x in node.inputs[1:3]) and shape_of(mask)[-1] == tokens.length
    return fits and (mask.dtype == bool or (mask.dtype == np.float32 and magnitude(mask) > -_HIDDEN))


def _select(graph: Graph, tokens: _Tokens) -> tuple[Selection, list[_Use]]:
    """The nodes to run on packed rows, and the uses that get those in place of padded ones."""
    selection, uses, heads = Selection(), list[_Use](), tokens.place(-4, -2)
    for node in reversed(graph.nodes):
        if _hides_keys(tokens, node):
            is_packed = selection.wanted(node) == heads
            selection.nodes |= {node: (heads, [])} if is_packed else {}
            found = [_Use(node, position, heads) for position in range(not is_packed, 3)]
        elif not isinstance(tokens.length, int) and any((x.shape or ()).count(tokens.length) > 1 for x in node.inputs):
            found = []  # it works on a mask, whose rows are no cheaper to gather than to compute
        else:
            found = [] if selection.offer(node) else _partial_use(tokens, node)
        for use in found:
            selection.ask(node.inputs[use.position], use.place)
        uses += found
    packed = selection.nodes
    return selection, [use for use in uses if use.node in packed or use.node.inputs[use.position].producer in packed]


def _partial_use(tokens: _Tokens, node: Node) -> list[_Use]:
    """A node that picks some tokens, as a classifier does, or blanks some, as pooling does."""
    if _is_zeroing(node) and node.inputs[0].rank == 4 and is_whole(node.inputs[0], tokens.place(-4, -2)):
        return [_Use(node, 0, tokens.place(-4, -2))]
    position = next((n for n, x in enumerate(node.inputs) if x in tokens.late), None)
    if position is None or node.problem or node.undecided or (shape := node.inputs[position].shape) is None:
        return []
    axes, others = range(-len(shape), 0), [x for n, x in enumerate(node.inputs) if n != position]
    batch = next((axis for axis in axes if shape[axis] == tokens.batch != 1), None)
    lengthwise = [axis for axis in axes if shape[axis] == tokens.length and axis != batch]
    if not lengthwise or (batch is None and tokens.batch != 1) or not tokens.late.isdisjoint(others):
        return []
    if position == 0 and (axis := selected_axis(node)) in lengthwise:
        return [_Use(node, 0, tokens.place(batch or 0, axis))]
    blanks = (node.kind == "Mul" or (node.kind == "Where" and position > 0)) and tokens.is_mask(others[0])
    fitting = [axis for axis in lengthwise if blanks and size_at(others[0], Axis(axis, 0)) == tokens.length]
    return [_Use(node, position, tokens.place(batch or 0, axis)) for axis in fitting[:1]]


def _pack(graph: Graph, tokens: _Tokens, selection: Selection, uses: list[_Use]) -> bool:
    patch, first = Patch(graph, Node("Padding", "padding", [])), uses[-1].node
    anchors: dict[Node, Node] = {}  # each new node runs about where the old one did
    with suppress(CannotSelect):
        packing = _packing(patch, tokens, uses)
        anchors |= dict.fromkeys(patch.nodes, first)
        rebuilder = Rebuilder(patch, (*[1] * (tokens.batch != 1), shape_of(packing.kept)[0]), packing.take)
        by_node: dict[Node, list[_Use]] = {use.node: [] for use in uses}
        for use in uses:
            by_node[use.node].append(use)
        swaps: list[tuple[Tensor, Tensor]] = []
        for node in (node for node in graph.nodes if node in by_node or node in selection.nodes):
            patch.root, done = node, len(patch.nodes)
            if node in by_node:
                swaps += _use_packed(packing, rebuilder, selection, node, by_node[node])
            else:
                rebuilder.rebuild(node, *selection.nodes[node])
            anchors |= dict.fromkeys(patch.nodes[done:], node)
        _commit(graph, swaps, anchors)
        graph.limits = graph.limits | {shape_of(packing.kept)[0]: tokens.batch * tokens.length}
        return True
    for node in reversed(patch.nodes):
        remove_if_unused(node)
    return False


def _use_packed(
    packing: "_Packing", rebuilder: Rebuilder, selection: Selection, node: Node, uses: list[_Use]
) -> list[tuple[Tensor, Tensor]]:
    """Gives the node's output with what is to replace it, unless only packed rows of it are read."""
    inputs, is_packed = list(node.inputs), node in selection.nodes
    for use in (use for use in uses if node.inputs[use.position].producer in selection.nodes):
        inputs[use.position] = packing.unpack(rebuilder.rows_of(inputs[use.position], use.place), use.place)
    if node.kind != "Attention":
        return [(node.outputs[0], copy_of(packing.patch, node, inputs).outputs[0])]
    ragged = copy_of(packing.patch, node, [*inputs, packing.lengths, packing.kept], "ilc.RaggedAttention")
    ragged.attrs["cuts_queries"] = int(is_packed)
    if is_packed:
        rebuilder.made[node.outputs[0], uses[0].place] = packing.take(ragged.outputs[0], uses[0].place)
    return [] if is_packed else [(node.outputs[0], ragged.outputs[0])]


def _commit(graph: Graph, swaps: list[tuple[Tensor, Tensor]], anchors: dict[Node, Node]) -> None:
    for old, new in swaps:
        redirect(old, new)
    positions = {node: position for position, node in enumerate(graph.nodes)}
    for node in (*graph.nodes, *anchors):
        remove_if_unused(node)
    wishes = positions | {node: positions[anchor] for node, anchor in anchors.items()}
    graph.nodes = sort_nodes(sorted((node for node in wishes if node.outputs), key=wishes.__getitem__))


@dataclass(frozen=True)
class _Packing:
    patch: Patch
    tokens: _Tokens
    kept: Tensor  # [packed row]: its number among all the tokens of the batch
    indices: dict[int, Tensor]  # the same by sequence, and by token in that: see `take`
    rows: Tensor  # [batch, length]: each token's packed row. One that is left out has another of its own sequence
    lengths: Tensor  # [batch]: past the last token that is kept

    def take(self, x: Tensor, place: Place) -> Tensor:
        """The rows lie along the token's axis, and the batch's has a size of 1."""
        patch, (x, back) = self.patch, _rows_first(self.patch, x, place)
        present = [size != 1 for size in shape_of(x)[: len(place)]]
        shape = shape_of(x)
        if not (rows := reshape_to(patch, x, (sizes.product(shape[: len(place)]), *shape[len(place) :]))):
            raise CannotSelect
        taken = self._gather(rows, self.kept if all(present) else self.indices[present.index(True)])
        return patch.add("Transpose", patch.add("Unsqueeze", taken, np.array([0])) if place[1:] else taken, perm=back)

    def unpack(self, x: Tensor, place: Place) -> Tensor:
        patch, (x, back), first = self.patch, _rows_first(self.patch, x, place), np.array([0])
        if place[1:]:
            return patch.add("Transpose", self._gather(patch.add("Squeeze", x, first), self.rows), perm=back)
        return patch.add("Transpose", patch.add("Squeeze", self._gather(x, self.rows), first), perm=back)

    def _gather(self, x: Tensor, indices: Tensor) -> Tensor:
        result = self.patch.add("Gather", x, indices)
        self.patch.nodes[-1].marks |= Mark.IN_RANGE
        return result


def _rows_first(patch: Patch, x: Tensor, place: Place) -> tuple[Tensor, list[int]]:
    """With any axes that it lacks, and the permutation that puts them all back."""
    missing = -min(axis.position for axis in place) - len(shape_of(x))
    rank = len(shape_of(x := patch.add("Unsqueeze", x, np.arange(missing)) if missing > 0 else x))
    front = list(dict.fromkeys([*(axis.position % rank for axis in place), *range(rank)]))
    return patch.add("Transpose", x, perm=front), np.argsort(front).tolist()


def _packing(patch: Patch, tokens: _Tokens, uses: list[_Use]) -> _Packing:
    add, zero, one = patch.add, np.array(0), np.array(1)
    given = _input_axes(patch.graph)
    # A length that is no input's, as after a class token is added, is that of a mask.
    mask = next(use.node.inputs[3] for use in uses if use.node.kind == "Attention")
    if not (isinstance(tokens.batch, int) or tokens.batch in given):
        raise CannotSelect
    batch = _size(patch, tokens.batch, *given.get(tokens.batch, (mask, 0)))
    length = _size(patch, tokens.length, mask, len(shape_of(mask)) - 1)
    shape, numbers = add("Concat", batch, length, axis=0), add("Range", zero, add("Squeeze", length), one)
    # Many layers share a mask.
    distinct = {use.node.inputs[3] if use.node.kind == "Attention" else use.node: use for use in reversed(uses)}
    needs = [_by_token(patch, tokens, shape, *_needed(patch, tokens, use, numbers)) for use in distinct.values()]
    # The first token always stays, so that every sequence has a row to stand in for those that go.
    keeps = add("Expand", reduce(partial(add, "Or"), needs, add("Equal", numbers, zero)), shape)
    flat = add("Reshape", keeps, add("Mul", batch, length), allowzero=1)
    kept = add("Squeeze", add("NonZero", flat), np.array([0]))
    rows = add("Sub", add("CumSum", add("Cast", flat, to=TensorProto.INT64), zero), one)
    ends = add("Where", keeps, add("Add", numbers, one), zero)
    return _Packing(
        patch,
        tokens,
        kept,
        {0: add("Div", kept, length), 1: add("Mod", kept, length)},
        add("Reshape", rows, shape, allowzero=1),
        add("ReduceMax", ends, np.array([1]), keepdims=0),
    )


def _needed(patch: Patch, tokens: _Tokens, use: _Use, numbers: Tensor) -> tuple[Tensor, Place]:
    """Booleans that are true somewhere in the row of each token that the node reads, and where the rows lie in them."""
    add, node = patch.add, use.node
    if node.kind == "Attention":
        mask = node.inputs[3]
        if (expand := made_by(mask, "Expand")) and shape_of(expand.inputs[0])[-1:] == (tokens.length,):
            mask = expand.inputs[0]
        if mask.dtype == bool:
            return mask, tokens.place(-4, -1)
        # A query with every key masked sees them all, and NaN hides nothing.
        below = add("Sub", mask, add("ReduceMax", mask, np.array([-1])))
        return add("Not", add("Less", below, np.array(_HIDDEN, np.float32))), tokens.place(-4, -1)
    if node.kind == "Where":
        return node.inputs[0] if use.position == 1 else add("Not", node.inputs[0]), use.place
    if node.kind == "Mul":
        return add("Cast", node.inputs[1 - use.position], to=TensorProto.BOOL), use.place
    picked = add("Unsqueeze", select_along(patch, node, numbers, 0), np.array([1]))
    return add("Equal", picked, numbers), tokens.place(-3, -1)


def _by_token(patch: Patch, tokens: _Tokens, shape: Tensor, flags: Tensor, place: Place) -> Tensor:
    """What broadcasts to [batch, length]."""
    add, (flags, _) = patch.add, _rows_first(patch, flags, place)
    flags = add("ReduceMax", flags, np.arange(len(place), len(shape_of(flags))), keepdims=0, noop_with_empty_axes=1)
    if not place[1:] or shape_of(flags)[0] in (1, tokens.batch):
        return flags
    # Either side may turn out to be broadcast along the batch.
    batch = add("Slice", shape, np.array([0]), np.array([1]))
    flags = add("Expand", flags, add("Concat", batch, np.array([1]), axis=0))
    copies = add("Div", add("Shape", flags, end=1), add("Max", batch, np.array([1])))
    stacked = add("Reshape", flags, add("Concat", copies, shape, axis=0), allowzero=1)
    return add("ReduceMax", stacked, np.array([0]), keepdims=0)
