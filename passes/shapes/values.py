"""Follows the elements of small integer tensors, so that shape arithmetic is done at compile time.

Elements are `Dim`s in numpy object arrays; booleans are 0 and 1, so comparisons and choices are arithmetic too.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from onnx import numpy_helper

from ilc.passes.ir import parameters, sizes
from ilc.passes.ir.graph import Array, Node, Tensor
from ilc.passes.ir.parameters import Undecided, integers, shape_of
from ilc.passes.ir.sizes import Dim

# More than any shape or list of pads has. A longer run of them is data, such as positions, and is better computed.
_MOST_FORMULAS = 16


def _less(a: Dim, b: Dim) -> Dim:
    return sizes.clamp(b - a, 0, 1)


def _unequal(a: Dim, b: Dim) -> Dim:
    return _less(a, b) + _less(b, a)


def _positive(divisor: Dim) -> Dim:
    if divisor == 0 or not sizes.at_most(0, divisor):
        raise Undecided("a divisor may be negative")
    return divisor


def _truncating_divide(a: Dim, b: Dim) -> Dim:
    return sizes.maximum(a, 0) // _positive(b) - sizes.maximum(-a, 0) // b


_ELEMENTWISE: dict[str, Callable[..., Dim]] = {
    "Abs": lambda a: sizes.maximum(a, -a),
    "Add": lambda a, b: a + b,
    "And": lambda a, b: a * b,
    "Div": _truncating_divide,
    "Equal": lambda a, b: 1 - _unequal(a, b),
    "Greater": lambda a, b: _less(b, a),
    "GreaterOrEqual": lambda a, b: 1 - _less(a, b),
    "Less": _less,
    "LessOrEqual": lambda a, b: 1 - _less(b, a),
    "Max": lambda *operands: reduce(sizes.maximum, operands),
    "Min": lambda *operands: reduce(sizes.minimum, operands),
    "Mul": lambda a, b: a * b,
    "Neg": lambda a: -a,
    "Not": lambda a: 1 - a,
    "Or": sizes.maximum,
    "Sub": lambda a, b: a - b,
    "Where": lambda condition, a, b: condition * a + (1 - condition) * b,
}


def _elements(tensor: Tensor) -> Array:
    if (elements := parameters.known(tensor)) is None:
        raise Undecided(f"{tensor.name!r} depends on the data")
    return elements


def _map(function: Callable[..., Dim], node: Node) -> Any:
    return np.frompyfunc(function, len(node.inputs), 1)(*map(_elements, node.inputs))


def _mod(node: Node) -> Any:
    truncates = node.attrs.get("fmod")
    return _map(lambda a, b: a - _truncating_divide(a, b) * b if truncates else a % _positive(b), node)


def _cast(node: Node) -> Any:
    return _map(lambda a: _unequal(a, 0) if node.outputs[0].dtype == bool else a, node)


def _gather(node: Node) -> Any:
    data, indices = _elements(node.inputs[0]), integers(node.inputs[1])
    size = data.shape[axis := node.attrs.get("axis", 0)]
    if not all(-size <= position < size for position in indices):
        raise Undecided("an index is out of range")
    return np.take(data, indices, axis)


def _slice(node: Node) -> Any:
    elements = _elements(node.inputs[0])
    for axis, taken in enumerate(parameters.slice_ranges(*node.inputs)):
        start, count = parameters.static([taken.start, taken.count], "a slice")
        elements = np.take(elements, [start + taken.step * step for step in range(count)], axis)
    return elements


def _reduce_product(node: Node) -> Any:
    return np.prod(_elements(node.inputs[0]), tuple(parameters.axes_reduced_by(node)))


def _range(node: Node) -> Any:
    start, _, step = (_elements(tensor).item() for tensor in node.inputs)
    return [start + step * position for position in range(_static_shape(node)[0])]


def _static_shape(node: Node) -> list[int]:
    return parameters.static(shape_of(node.outputs[0]), "a shape")


def _same_elements(node: Node) -> Any:
    return _elements(node.inputs[0])


# Each gives the elements of the output in order; the shape comes from inference.
_STRUCTURAL: dict[str, Callable[[Node], Any]] = {
    "Cast": _cast,
    "Concat": lambda node: np.concatenate([_elements(tensor) for tensor in node.inputs], node.attrs["axis"]),
    "ConstantOfShape": lambda node: np.full(
        _static_shape(node), int(numpy_helper.to_array(node.attrs["value"]).item())
    ),
    "Expand": lambda node: np.broadcast_to(_elements(node.inputs[0]), _static_shape(node)),
    "Gather": _gather,
    "Mod": _mod,
    "Range": _range,
    "ReduceProd": _reduce_product,
    "Shape": lambda node: shape_of(node.inputs[0])[node.attrs.get("start") : node.attrs.get("end")],
    "Size": lambda node: sizes.product(shape_of(node.inputs[0])),
    "Slice": _slice,
    "Transpose": lambda node: np.transpose(_elements(node.inputs[0]), node.attrs.get("perm")),
    **dict.fromkeys(("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"), _same_elements),
}


def symbolic_value(node: Node) -> Array | None:
    """The elements of the node's one output, if the input shapes settle them."""
    output = node.outputs[0]
    if output.dtype not in (np.int64, np.int32, np.bool_) or node.kind not in _ELEMENTWISE.keys() | _STRUCTURAL.keys():
        return None
    try:
        shape = _static_shape(node)
        if max(math.prod(shape), *shape, 0) > parameters.MAX_TRACKED:
            return None
        found = _map(_ELEMENTWISE[node.kind], node) if node.kind in _ELEMENTWISE else _STRUCTURAL[node.kind](node)
    except Undecided:
        return None
    elements = np.array(found, object).reshape(shape)
    if node.kind != "Shape" and sum(not isinstance(element, int) for element in elements.flat) > _MOST_FORMULAS:
        return None
    # Wrapping is not modelled. Sizes are taken to fit their type, as the exporters that cast them assume.
    limit = 2 ** (8 * output.dtype.itemsize - 1)
    factors = (factor for element in elements.flat for factor in sizes.terms(element).values())
    return elements if all(-limit <= factor < limit for factor in factors) else None
