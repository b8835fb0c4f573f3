"""Finds the nodes that multiply by weights, and gives them all one form."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ilc.passes.ir import sizes
from ilc.passes.ir.estimates import Estimate, estimate
from ilc.passes.ir.graph import Array, Graph, Mark, Node, Tensor
from ilc.passes.ir.match import RESHAPES, either_order, is_float32, made_by
from ilc.passes.onnx_io.source import graphs_in
from ilc.passes.quantization.rules import MASK_LEVEL

_PRODUCTS = ("Conv", "ConvInteger", "ConvTranspose", "Gemm", "MatMul", "MatMulInteger")
RECURRENT = ("GRU", "LSTM", "RNN")
QUANTIZED = ("ConvInteger", "DequantizeLinear", "MatMulInteger", "QGemm", "QLinearConv", "QLinearMatMul")
# The operators that round what the model computes, and not just its weights.
_ROUNDING = (
    *("ConvInteger", "MatMulInteger", "MatMulIntegerToFloat", "QAttention", "QGemm", "QLinearConv", "QLinearMatMul"),
    *("DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "QuantizeLinear"),
)
# Shorter sums gain nothing from 8 bits. Longer ones could pass 2**31 at 255 * 128 a term.
MIN_DEPTH, MAX_DEPTH = 8, 65_000
EXTREME = 1e15  # whose square still fits float32
UNSCALABLE = "its weights are too large or too small to scale"
_MIN_TABLE_ELEMENTS = 1 << 14
_TYPE_NAMES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "float8_e4m3fn": "fp8", "uint8": "int8"}
# What these read is a position, a size or an angle, in which the last bit matters.
_EXACT_READERS = ("Cast", "Ceil", "Cos", "Equal", "Floor", "Mod", "Range", "Round", "Sin")


@dataclass(frozen=True, eq=False)
class Layer:
    node: Node
    weights: Array  # [group, channel in the group, tap, feature in the group]
    site: str  # the first layer that reads the same activation: they share its statistics and its quantization
    patch_site: str  # the first that also slides over it in the same way

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def is_convolution(self) -> bool:
        return self.node.op == "Conv"

    def in_own_layout(self, weights: Array) -> Array:
        """The inverse of `_canonical`."""
        by_feature = weights.transpose(0, 3, 1, 2).reshape(len(weights) * weights.shape[3], -1)
        arranged = by_feature.T if self.feature_axis else by_feature
        return np.ascontiguousarray(arranged).reshape(np.shape(self.node.inputs[1].value))  # type: ignore[arg-type]

    @property
    def feature_axis(self) -> int:
        return 0 if self.is_convolution or self.node.attrs.get("transB") else 1


def is_quantized(graph: Graph) -> bool:
    return _has_any(graph, (*QUANTIZED, "DynamicQuantizeLSTM", "GatherBlockQuantized", "MatMulNBits"))


def rounds_activations(graph: Graph) -> bool:
    rounds_rows = any(node.op == "MatMulNBits" and node.attrs.get("accuracy_level") == 4 for node in graph.nodes)
    return rounds_rows or _has_any(graph, _ROUNDING)


def _has_any(graph: Graph, ops: tuple[str, ...]) -> bool:
    bodies = (each for node in graph.nodes for body in node.subgraphs for each in graphs_in(body))
    inner = (node.op_type for body in bodies for node in body.node)
    return any(op in ops for op in (*(node.op for node in graph.nodes), *inner))


def _canonical(node: Node) -> Array | None:
    if node.kind not in ("Conv", "Gemm", "MatMul") or node.problem or (weights := node.inputs[1].value) is None:
        return None
    x, attrs = node.inputs[0], node.attrs
    if weights.dtype != np.float32 or x.value is not None or not is_float32(x) or not weights.size:
        return None
    if node.kind == "Conv":
        groups = attrs.get("group", 1)
        return weights.reshape(groups, len(weights) // groups, weights.shape[1], -1).transpose(0, 2, 3, 1)
    if weights.ndim != 2 or attrs.get("transA") or (attrs.get("alpha", 1), attrs.get("beta", 1)) != (1, 1):
        return None
    return (weights.T if attrs.get("transB") else weights)[None, :, None, :]


def is_scalable(weights: Array) -> bool:
    peak = np.maximum(weights.max(), -weights.min())
    return bool(peak == 0 or 1 / EXTREME < peak < EXTREME)


def find_layers(graph: Graph) -> list[Layer]:
    layers: list[Layer] = []
    sites: dict[object, str] = {}
    for node in graph.nodes:
        weights = _canonical(node)
        if weights is not None and MIN_DEPTH <= math.prod(weights.shape[1:3]) <= MAX_DEPTH:
            reading = (node.inputs[0], node.op == "Conv")
            sliding = (node.inputs[1].shape or ())[1:], str(sorted(node.attrs.items()))
            patches = (*reading, sliding if node.op == "Conv" else None)
            layers.append(
                Layer(node, weights, sites.setdefault(reading, node.name), sites.setdefault(patches, node.name))
            )
    return layers


def find_tables(graph: Graph) -> list[Node]:
    """The Gathers that look up embeddings: rows of a large table that is not a mask, an output or a list of places."""
    exact = exact_nodes(graph)

    def is_embedding(node: Node) -> bool:
        table = node.inputs[0].value
        if table is None or table.dtype != np.float32 or table.ndim != 2 or node.attrs.get("axis"):
            return False
        large = table.size >= _MIN_TABLE_ELEMENTS and table.shape[1] >= 16
        ordinary = large and table.min() > MASK_LEVEL and table.max() < -MASK_LEVEL
        return bool(ordinary) and node not in exact and graph.sink not in node.outputs[0].users

    return [node for node in graph.nodes if node.kind == "Gather" and is_embedding(node)]


def find_residuals(graph: Graph) -> set[Node]:
    """The Adds that join a convolution's input to what later convolutions have made."""

    def is_convolved(tensor: Tensor, depth: int) -> bool:
        node = tensor.producer
        if not node or not depth:
            return False
        return node.kind == "Conv" or any(is_convolved(x, depth - 1) for x in node.inputs)

    exact = exact_nodes(graph)
    return {
        node
        for node in graph.nodes
        for skip, branch in (either_order(node) if node.kind == "Add" and node not in exact else ())
        if skip.shape == branch.shape and any(user.kind == "Conv" for user in skip.users) and is_convolved(branch, 3)
    }


def exact_nodes(graph: Graph) -> set[Node]:
    """The nodes between the nearest GEMMs and something that reads a value exactly."""
    exact: set[Node] = set()
    for node in reversed(graph.nodes):
        casts_to_float = node.kind == "Cast" and np.dtype(node.outputs[0].dtype).kind == "f"
        if node.kind in _EXACT_READERS and not casts_to_float:
            exact.add(node)
        if node.kind in ("Shape", "Size"):  # they read no values
            continue
        read = node.inputs if node in exact else node.inputs[1:] if node.kind in ("GridSample", "Resize") else []
        # A GEMM with no weights is as likely to make angles from positions as anything else.
        exact.update(
            p
            for x in read
            if (p := x.producer) and not (p.kind in ("Conv", "Gemm", "MatMul") and p.inputs[1].value is not None)
        )
    return exact


def behind_views(tensor: Tensor) -> Tensor:
    while node := made_by(tensor, *RESHAPES, "Transpose"):
        tensor = node.inputs[0]
    return tensor


def _is_weight(tensor: Tensor) -> bool:
    tensor = behind_views(tensor)
    node = made_by(tensor, "DequantizeLinear", "QuantizeLinear")
    return _is_weight(node.inputs[0]) if node else tensor.value is not None


def multiply_adds(graph: Graph, dimensions: Mapping[str, int]) -> dict[Node, Estimate]:
    """Of each convolution, each recurrent layer, and each GEMM with a weight."""
    counts = {}
    for node in (node for node in graph.nodes if node.kind in _PRODUCTS and any(map(_is_weight, node.inputs[:2]))):
        x, w, y = (tensor.shape for tensor in (*node.inputs[:2], node.outputs[0]))
        if x and w and y is not None and Mark.ROTATION not in node.marks:
            depth = w[1:] if "Conv" in node.op else x[:1] if node.attrs.get("transA") else x[-1:]
            total = sizes.product((*(x if node.op == "ConvTranspose" else y), *depth))
            counts[node] = estimate(total, dimensions)
    for node in (node for node in graph.nodes if node.op in (*RECURRENT, "DynamicQuantizeLSTM")):
        x, w, r = (tensor.shape for tensor in node.inputs[:3])
        if x and w and r:
            total = sizes.product(x[:2]) * (sizes.product(w) + sizes.product(r))
            counts[node] = estimate(total, dimensions)
    return counts


def operand_type(node: Node) -> str:
    """What a GEMM multiplies in, as the manifest names types."""
    rounds_state = node.kind in RECURRENT and node.may_round and made_by(node.inputs[1], "DequantizeLinear")
    if node.kind in QUANTIZED or node.op == "DynamicQuantizeLSTM" or rounds_state:
        return "int8"
    sources = [made_by(behind_views(x), "DequantizeLinear") for x in node.inputs[:2]]
    return type_name(sources[0].inputs[0].dtype if sources[0] and sources[1] else node.inputs[0].dtype)


def type_name(dtype: np.dtype[Any] | None) -> str:
    return _TYPE_NAMES.get(str(dtype), str(dtype))


def stored_types(graph: Graph) -> set[str]:
    """Of the quantized values in a quantized graph."""
    quants = (node.inputs[0].dtype for node in graph.nodes if node.op in QUANTIZED)
    return set(map(type_name, quants))
