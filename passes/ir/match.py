"""Small questions that rules ask while walking back from a node."""

import math
from collections.abc import Iterator

import numpy as np

from ilc.passes.ir import parameters
from ilc.passes.ir.graph import Array, Node, Tensor
from ilc.passes.ir.sizes import Shape
from ilc.passes.shapes.rules import COPIED_AXIS

RANDOM = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")


def made_by(tensor: Tensor, *kinds: str) -> Node | None:
    node = tensor.producer
    return node if node and node.kind in kinds and not node.problem else None


def only_made_for(tensor: Tensor, *kinds: str) -> Node | None:
    """The producer, if just one node reads the tensor, so that fusing the two repeats no work."""
    return made_by(tensor, *kinds) if len(set(tensor.users)) == 1 else None


def either_order(node: Node | None) -> Iterator[tuple[Tensor, Tensor]]:
    """The two operands of a commutative node, both ways round."""
    if node and len(node.inputs) == 2:
        first, second = node.inputs
        yield from ((first, second), (second, first))


def scalar(tensor: Tensor) -> float | None:
    """The value of a constant of one element. Its rank can still widen a result, so rules compare shapes too."""
    value = tensor.value
    return float(value.item()) if value is not None and value.size == 1 and value.dtype.kind in "bfiu" else None


def is_float32(tensor: Tensor) -> bool:
    """Fused operators are written only for the type that every runtime has them in."""
    return tensor.dtype == np.float32 and tensor.shape is not None


def factors(tensor: Tensor, limit: int = 8) -> tuple[float, list[Tensor]]:
    """The tensor as a constant times other tensors, however its Mul and Div nodes are arranged."""
    coefficient, found, pending = 1.0, [], [tensor]
    while pending:
        item = pending.pop()
        node = (made_by if item is tensor else only_made_for)(item, "Mul", "Div") if limit > 0 else None
        limit -= 1
        if (value := scalar(item)) is not None:
            coefficient *= value
        elif node and node.kind == "Mul":
            pending += reversed(node.inputs)
        elif node and (divisor := scalar(node.inputs[1])):
            coefficient /= divisor
            pending.append(node.inputs[0])
        else:
            found.append(item)
    return coefficient, found


def squared(tensor: Tensor) -> Tensor | None:
    """x, if the tensor is Pow(x, 2) or x * x."""
    if not (node := made_by(tensor, "Mul", "Pow")):
        return None
    x, other = node.inputs
    return x if (other is x if node.kind == "Mul" else scalar(other) == 2) else None


def trailing_mean(tensor: Tensor) -> tuple[Tensor, int] | None:
    """(x, axis), if the tensor is the mean of x over all axes from `axis` on, with those axes kept."""
    node = made_by(tensor, "ReduceMean")
    if not node or node.undecided or not node.attrs.get("keepdims", 1) or not (x := node.inputs[0]).rank:
        return None
    gone = parameters.axes_reduced_by(node)
    return (x, gone[0] - x.rank) if gone and gone == list(range(gone[0], x.rank)) else None


def constant_along(tensor: Tensor, shape: Shape, axes: slice) -> Array | None:
    """The constant as an array of the sizes `shape[axes]`, if broadcasting it to `shape` varies along those alone."""
    value, kept = tensor.value, [size for size in shape[axes] if isinstance(size, int)]
    if value is None or value.ndim > len(shape) or len(kept) < len(shape[axes]):
        return None
    own = ((1,) * (len(shape) - value.ndim) + value.shape)[axes]
    if math.prod(own) != value.size or any(have not in (1, want) for have, want in zip(own, kept, strict=True)):
        return None
    return np.broadcast_to(value.reshape(own), kept)


def has_exact_shape(node: Node) -> bool:
    """Whether the inferred shape holds for every input on which the node runs, empty ones included."""
    return not node.undecided and all(need.subject != COPIED_AXIS for need in node.requirements)


def is_random(node: Node) -> bool:
    trains = (
        node.kind == "Dropout"
        and any(flag and scalar(flag) != 0 for flag in node.inputs[2:])
        and scalar(node.inputs[1]) != 0
    )
    return trains or node.kind in RANDOM


def is_pure(node: Node) -> bool:
    """Whether the node is a standard operator on tensors, with outputs that follow from its inputs alone."""
    is_standard = not node.domain.startswith("com.")
    return is_standard and not is_random(node) and all(tensor.dtype is not None for tensor in node.outputs if tensor)
