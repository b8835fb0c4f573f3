"""Applies a node of one step to many tokens at once.

Each tensor that differs between tokens gains a first axis with a row for each. No rule here reaches across that axis,
so tokens can meet only in attention.
"""

from collections.abc import Collection, Sequence

import numpy as np

from ilc.passes.generation.decoder import unrecognized
from ilc.passes.ir import parameters, sizes
from ilc.passes.ir.graph import Array, Node, Tensor
from ilc.passes.ir.match import RESHAPES
from ilc.passes.ir.parameters import shape_of
from ilc.passes.ir.rewrite import Patch
from ilc.passes.ir.sizes import Dim
from ilc.passes.shapes.rules import ELEMENTWISE_BROADCASTING, ELEMENTWISE_UNARY, REDUCTIONS

_BROADCASTING = f"{ELEMENTWISE_UNARY} {ELEMENTWISE_BROADCASTING}".split()
# They work along one axis of their first input, which is this one by default.
_ALONG_AN_AXIS = {
    **dict.fromkeys(("Hardmax", "LayerNormalization", "LogSoftmax", "LpNormalization", "RMSNormalization"), -1),
    "ArgMax": 0,
    "ArgMin": 0,
    "Gather": 0,
    "Softmax": -1,
    "Split": 0,
    "TopK": -1,
}


def with_rows_of(patch: Patch, x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """x with each row in this shape."""
    if shape_of(x)[1:] == tuple(shape):
        return x
    earlier = x.producer
    source = earlier.inputs[0] if earlier and earlier.kind == "Reshape" else x
    return patch.add("Reshape", source, np.array([0, *shape], np.int64))


def for_all_rows(patch: Patch, node: Node, inputs: Sequence[Tensor], in_rows: Collection[Tensor]) -> Sequence[Tensor]:
    """The node's outputs, given the counterparts of its inputs, of which those `in_rows` have the further axis."""
    has_rows, attrs = [x in in_rows for x in inputs], dict(node.attrs)
    rank, shape = node.inputs[0].rank or 0, shape_of(node.outputs[0])
    first_alone = has_rows[0] and not any(has_rows[1:])

    def aligned(rank: int) -> list[Tensor]:
        return [
            with_rows_of(patch, x, (1,) * (rank + 1 - len(shape_of(x))) + shape_of(x)[1:]) if x in in_rows else x
            for x in inputs
        ]

    def from_the_end(axes: Sequence[int]) -> Array:
        return np.array([axis % rank - rank for axis in axes], np.int64)

    given: Sequence[Tensor | Array] = inputs
    if node.kind in RESHAPES and first_alone:
        return [with_rows_of(patch, inputs[0], shape)]
    if node.kind in _BROADCASTING or (node.kind == "MatMul" and min(x.rank or 0 for x in node.inputs) > 1):
        given = aligned(len(shape))
    elif node.kind == "Expand" and first_alone:
        given = [aligned(len(shape))[0], np.array([1, *shape], np.int64)]
    elif node.kind == "Gemm" and first_alone and sizes.product(shape[:-1]) == 1 and not attrs.get("transA"):
        flat = with_rows_of(patch, inputs[0], shape_of(inputs[0])[-1:])
        return [with_rows_of(patch, patch.add("Gemm", flat, *inputs[1:], **attrs), shape)]
    elif node.kind == "Transpose":
        attrs["perm"] = [0, *(axis + 1 for axis in parameters.permutation(rank, attrs.get("perm")))]
    elif node.kind == "Concat" and all(has_rows):
        attrs["axis"] = attrs["axis"] % rank - rank
    elif node.kind in _ALONG_AN_AXIS and first_alone:
        attrs["axis"] = attrs.get("axis", _ALONG_AN_AXIS[node.kind]) % rank - rank
    elif node.kind == "Slice" and first_alone:
        x, starts, ends, axes, steps = [*inputs, Tensor(""), Tensor("")][:5]
        listed = parameters.integers(axes) if axes else range(len(parameters.integers(starts)))
        given = [x, starts, ends, from_the_end(listed).astype(starts.dtype), steps]
    elif node.kind in REDUCTIONS.split() and first_alone:
        axes_given = node.inputs[1] if node.inputs[1:] else None
        gone = parameters.reduced_axes(node.inputs[0], axes_given, attrs.get("noop_with_empty_axes", 0))
        given, attrs["noop_with_empty_axes"] = [inputs[0], from_the_end(gone)], 1
    elif not (
        (node.kind == "Clip" and first_alone)
        or (node.kind in ("DequantizeLinear", "QuantizeLinear") and _scales_follow(node, has_rows))
        or (node.kind == "Gather" and not has_rows[0] and attrs.get("axis", 0) % rank == 0)
    ):
        raise unrecognized("step", f"{node} cannot be applied to several tokens at once")
    return patch.add_node(node.kind, given, node.outputs, attrs).outputs


def _scales_follow(node: Node, has_rows: Sequence[bool]) -> bool:
    """Whether there is one for all, or one for each block of the last axis."""
    if node.attrs.get("block_size"):
        return all(has_rows) and node.attrs.get("axis") == -1
    return not any(has_rows[1:]) and node.inputs[1].shape in ((), (1,))
