"""Finds the attention that reads each layer's cache, in the graph of one step.

softmax(scale * q @ concat(past keys, k)' + masks) @ concat(past values, v)

Between the cache and its product, heads may be repeated and axes moved in any way that gives each run of query heads
one head of the cache. Cross-attention is the same, with nothing appended.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ilc.passes.generation.decoder import PAST, SOURCE, unrecognized
from ilc.passes.ir import sizes
from ilc.passes.ir.graph import Array, Graph, Node, Tensor
from ilc.passes.ir.match import RESHAPES, either_order, made_by, scalar
from ilc.passes.ir.parameters import shape_of
from ilc.runtime.generation.interface import Cached, Interface

_MOVES = (*RESHAPES, "Expand", "Tile", "Transpose")
# With the one new token these give prime lengths, which no axis of heads can be mistaken for.
_TRIED_PASTS = (4, 10)
_LOWEST = -1e30


@dataclass(frozen=True)
class Mask:
    """It changes nothing as long as all its elements are `neutral`."""

    tensor: Tensor
    neutral: Literal[0, 1]
    node: Node
    factor: float | None = None  # by which it is scaled, if it is added where a bias by distance can be


@dataclass(frozen=True)
class Layer:
    new: list[Tensor]  # the token's queries, and its keys and values if it has its own. Each holds head after head
    heads: int
    keys: Cached
    values: Cached
    scale: float
    masks: list[Mask]


@dataclass
class _Trail:
    """What lies between a tensor and the node that it comes from."""

    scale: float = 1.0
    moves: list[Node] = field(default_factory=list)
    masks: list[Mask] = field(default_factory=list)
    obstacle: str = ""  # at which it ends


def find_layers(graph: Graph, interface: Interface, of_tokens: Collection[Tensor]) -> dict[Node, Layer]:
    """By the GEMM that ends each. `of_tokens` are the tensors that depend on the text."""
    inputs = {tensor.name: tensor for tensor in graph.inputs}
    whole = {
        inputs[each.past] if each.is_cross else _joined(inputs[each.past], graph.outputs[each.present]): each
        for each in interface.cache
    }
    layers, read = {}, set()
    for node in (node for node in graph.nodes if node.kind == "MatMul"):
        values, to_values = _behind_moves(node.inputs[1])
        if values not in whole:
            continue
        softmax, to_weights = _behind_masks(node.inputs[0], of_tokens, "Softmax", False)
        if not softmax:  # these are keys
            continue
        product, to_scores = _behind_masks(softmax.inputs[0], of_tokens, "MatMul", not whole[values].is_cross)
        if not product:
            raise unrecognized("attention", f"{to_scores.obstacle} stands between its two GEMMs")
        keys, to_keys = _behind_moves(product.inputs[1])
        if keys not in whole:
            raise unrecognized("attention", f"the keys of {product} do not come straight from the cache")
        cached, heads = whole[keys], sizes.product(shape_of(product.outputs[0])[:-1])
        scale, axis = to_scores.scale * to_keys.scale, softmax.attrs.get("axis", -1)
        if (
            axis not in (-1, len(shape_of(softmax.inputs[0])) - 1)
            or to_weights.scale * to_values.scale != 1
            or scale <= 0
        ):
            raise unrecognized("attention", f"{softmax} is not a plain softmax over the keys")
        if keys.shape != values.shape or cached.is_cross != whole[values].is_cross:
            raise unrecognized("cache", f"{cached.past!r} and {whole[values].past!r} differ in shape")
        if not isinstance(heads, int) or not (
            _groups_heads(product, to_keys.moves, keys, heads, transposed=True)
            and _groups_heads(node, to_values.moves, values, heads, transposed=False)
        ):
            raise unrecognized("grouping of heads", f"in {product}, neighbouring queries do not share a head of keys")
        new = [product.inputs[0], *(x.producer.inputs[1] for x in (keys, values) if x.producer)]
        layers[node] = Layer(new, heads, cached, whole[values], scale, to_weights.masks + to_scores.masks)
        read |= {keys, values}
    if unread := [each.past for x, each in whole.items() if x not in read]:
        raise unrecognized("attention", f"no GEMM of softmax weights and values reads {unread[0]!r}")
    return layers


def _joined(past: Tensor, present: Tensor) -> Tensor:
    node = made_by(present, "Concat")
    is_appended = node and len(node.inputs) == 2 and node.inputs[0] is past and node.attrs["axis"] in (2, -2)
    if not (node and is_appended and shape_of(node.inputs[1])[2] == 1):
        raise unrecognized(
            "cache", f"{past.name!r} is not continued by appending the new token to all of it, in {present.producer}"
        )
    return present


def _scaled(node: Node) -> tuple[Tensor, float] | None:
    if node.kind == "Div" and (divisor := scalar(node.inputs[1])):
        return node.inputs[0], 1 / divisor
    pairs = ((x, scalar(other)) for x, other in either_order(node) if node.kind == "Mul")
    return next(((x, factor) for x, factor in pairs if factor is not None), None)


def _behind_moves(x: Tensor) -> tuple[Tensor, _Trail]:
    trail = _Trail()
    while (node := x.producer) and not node.undecided:
        if node.kind in _MOVES:
            x = node.inputs[0]
            trail.moves.insert(0, node)
        elif (scaled := _scaled(node)) and scaled[0].shape == x.shape:
            x, trail.scale = scaled[0], trail.scale * scaled[1]
        else:
            break
    return x, trail


def _behind_masks(x: Tensor, of_tokens: Collection[Tensor], kind: str, takes_bias: bool) -> tuple[Node | None, _Trail]:
    trail, shape = _Trail(), shape_of(x)
    while (node := x.producer) and node.kind != kind:
        own = [each for each in node.inputs if each in of_tokens]
        others = [each for each in node.inputs if each not in of_tokens]
        if scaled := _scaled(node):
            trail.scale *= scaled[1]
        elif node.kind == "Add" and others:
            trail.masks.append(Mask(others[0], 0, node, trail.scale if takes_bias else None))
        elif node.kind == "Where" and len(own) == 1 and own[0] is not node.inputs[0]:
            trail.masks.append(Mask(node.inputs[0], 1 if own[0] is node.inputs[1] else 0, node))
        elif node.kind not in RESHAPES and not _is_guard(node):
            break
        if not own or sizes.product(shape_of(x := own[-1])) != sizes.product(shape) or shape_of(x)[-1] != shape[-1]:
            break
    trail.obstacle = str(node or repr(x.name))
    return node if node and node.kind == kind else None, trail


def _is_guard(node: Node) -> bool:
    """Against rows that are wholly masked, which a step never has."""
    if node.kind == "Max":
        return any((scalar(limit) or 0) <= _LOWEST for _, limit in either_order(node))
    test = made_by(node.inputs[0], "IsNaN") if node.kind == "Where" else None
    return test is not None and test.inputs[0] is node.inputs[2]


def _groups_heads(product: Node, moves: list[Node], cache: Tensor, heads: int, transposed: bool) -> bool:
    """Follows the place of each of the cache's elements through the moves, to the row that multiplies it."""
    if heads % shape_of(cache)[1] or sizes.product(shape_of(product.outputs[0])[:-1]) != heads:
        return False
    for past in _TRIED_PASTS:
        shape = _shape_at(cache, at := {PAST: past, SOURCE: past + 1})
        moved = places = np.arange(math.prod(shape)).reshape(shape)
        for node in moves:
            moved = _move(node, moved, _shape_at(node.outputs[0], at))
        *batch, rows, _ = _shape_at(product.outputs[0], at)
        found = np.broadcast_to(moved, (*batch, *moved.shape[-2:])).reshape(-1, *moved.shape[-2:]).repeat(rows, 0)
        wanted = places[0].repeat(heads // shape[1], 0)
        if not np.array_equal(found, wanted.swapaxes(1, 2) if transposed else wanted):
            return False
    return True


def _shape_at(x: Tensor, at: Mapping[str, int]) -> list[int]:
    return [sizes.evaluate_at(size, at) for size in shape_of(x)]


def _move(node: Node, x: Array, shape: list[int]) -> Array:
    match node.kind:
        case "Transpose":
            return x.transpose(node.attrs.get("perm"))
        case "Expand":
            return np.broadcast_to(x, shape)
        case "Tile":
            return np.tile(x, np.floor_divide(shape, x.shape))
    return x.reshape(shape)
