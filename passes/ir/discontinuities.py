"""Finds where a graph makes a discrete choice from computed floats. There, a last bit can change the result wholly."""

from dataclasses import dataclass

import numpy as np

from ilc.passes.ir.graph import Graph, Node, Tensor
from ilc.passes.ir.match import RESHAPES, is_random, made_by
from ilc.passes.ir.sizes import depends_on_data
from ilc.passes.onnx_io.source import graphs_in

_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_CHOICES = (
    *_COMPARISONS,
    *("ArgMax", "ArgMin", "Ceil", "Floor", "Hardmax", "Mod", "NonMaxSuppression", "NonZero", "Round", "Sign"),
    *("ThresholdedRelu", "TopK", "Unique"),
)
# These turn a last bit of their argument into a much larger error.
_AMPLIFIERS = ("Cos", "DynamicQuantizeLinear", "Exp", "QuantizeLinear", "Sin")
_TAKING_ZERO_POINTS = ("ConvInteger", "DequantizeLinear", "MatMulInteger", "QuantizeLinear")
# Floats that these make from whole numbers and constants alone are the same everywhere, as an attention mask is.
_EXACT = (*RESHAPES, "Add", "Cast", "Concat", "Expand", "Mul", "Range", "Slice", "Sub", "Tile", "Transpose", "Where")


@dataclass(frozen=True)
class Discontinuities:
    choices: set[Tensor]  # each element is a choice of its own
    after: set[Tensor]  # computed from choices
    deciding: set[Tensor]  # the floats that choices are made from, where they come from data
    amplified: set[Tensor]  # angles, exponents, and what is about to be quantized


def find_discontinuities(graph: Graph) -> Discontinuities:
    inexact, found = set(filter(_is_float, graph.inputs)), Discontinuities(set(), set(), set(), set())
    varying = set(graph.inputs)  # with more than their shapes
    for node in graph.nodes:
        is_shape = node.kind in ("Shape", "Size") and has_fixed_shape(node.inputs[0])
        if not is_shape and (is_random(node) or not varying.isdisjoint(node.inputs)):
            varying.update(node.outputs)
        reads_inexact = not inexact.isdisjoint(node.inputs)
        if reads_inexact or node.kind not in _EXACT:
            inexact.update(filter(_is_float, node.outputs))
        floats = [x for x in node.inputs if x in inexact and x.dtype is not None]
        if (reads_inexact and _chooses(node)) or _chooses_inside(node):
            found.deciding.update(varying.intersection(floats))
        if node.kind in _AMPLIFIERS:
            found.amplified.update(floats)
        if is_shape:
            continue
        if node.kind in (*RESHAPES, "Cast", "Transpose") and node.inputs[0] in found.choices:
            found.choices.update(node.outputs)
        elif any(x in found.choices or x in found.after for x in node.inputs) or _chooses_inside(node):
            found.after.update(node.outputs)
        elif reads_inexact and _chooses(node):
            found.choices.update(node.outputs[node.kind == "TopK" :])  # the largest values move smoothly
    return found


def selects_sizes(graph: Graph) -> bool:
    """Whether computed floats may decide the size of an output, as a detector's scores do."""
    found = find_discontinuities(graph)
    return any(not has_fixed_shape(y) and (y in found.after or y in found.choices) for y in graph.outputs.values())


def has_fixed_shape(x: Tensor) -> bool:
    """Whether the inputs' shapes alone decide it."""
    return x.shape is not None and not depends_on_data(*x.shape)


def _is_float(x: Tensor) -> bool:
    return x.dtype is None or "float" in np.dtype(x.dtype).name


def _before_casts(x: Tensor) -> Tensor:
    return _before_casts(node.inputs[0]) if (node := made_by(x, "Cast")) else x


def _is_zero_point(x: Tensor) -> bool:
    """Or becomes one, and nothing else. It moves a grid, and so a result by no more than any rounding does."""
    return bool(x.users) and all(
        _is_zero_point(user.outputs[0])
        if user.kind in (*RESHAPES, "Cast", "Clip")
        else user.kind in _TAKING_ZERO_POINTS and x not in user.inputs[:2]
        for user in x.users
    )


def _guards_a_scale(test: Tensor) -> bool:
    """As the body of DynamicQuantizeLinear does against a range of 0."""
    chosen = [user.outputs[0] for user in test.users if user.kind == "Where"]
    scales = [*chosen, *(user.outputs[0] for x in chosen for user in x.users if user.kind == "Div")]
    is_scale = any(user.kind == "QuantizeLinear" and user.inputs[1] is x for x in scales for user in x.users)
    return is_scale and len(test.users) == 1


def _chooses(node: Node) -> bool:
    if node.kind == "Equal" and _guards_a_scale(node.outputs[0]):
        return False
    if node.kind in ("Cast", "Round") and _is_zero_point(node.outputs[0]):
        return False
    if node.kind == "Cast":
        return not _is_float(node.outputs[0])
    if node.kind in _COMPARISONS:  # Where(x > y, x, ...) is how exporters spell a maximum or an activation
        compared, users = set(map(_before_casts, node.inputs)), node.outputs[0].users
        return not all(user.kind == "Where" and compared & set(map(_before_casts, user.inputs)) for user in users)
    return node.kind in _CHOICES


def _chooses_inside(node: Node) -> bool:
    """Types are not known there, so any operator of such a kind counts."""
    return any(inner.op_type in _CHOICES for body in node.subgraphs for each in graphs_in(body) for inner in each.node)
