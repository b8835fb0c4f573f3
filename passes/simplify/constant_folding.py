"""Evaluates the nodes whose results are known at compile time, unless that would bloat the model."""

import math
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper

from ilc.passes.ir.graph import Array, Graph, Node, Tensor
from ilc.passes.ir.match import RESHAPES, is_pure
from ilc.passes.ir.rewrite import Patch, Replacement, rewrite
from ilc.passes.onnx_io.opsets import OLDEST_OPSET
from ilc.passes.onnx_io.protos import standalone_proto, type_proto
from ilc.passes.onnx_io.session import open_session

# A result may take this many bytes, or twice the bytes of its inputs, which lets float16 weights widen.
FREE_BYTES = 1 << 20

# Their sizes are unknown until they run, but are bounded by those of their inputs.
_SELECTIONS = ("Compress", "NonZero", "Unique")


def run(graph: Graph) -> int:
    return rewrite(graph, fold)


def fold(patch: Patch, node: Node) -> Replacement:
    elements = node.outputs[0].symbolic
    if elements is not None and all(isinstance(element, int) for element in elements.flat):
        return patch.constant(elements, node.outputs[0].dtype)
    if any(tensor.value is None for tensor in node.inputs if tensor) or not is_pure(node):
        return None
    if node.kind == "DequantizeLinear":  # that would throw away the precision that the model's author chose
        return None
    if (arranged := _arranged(node)) is not None:
        return patch.constant(arranged)
    if node.kind == "Cast" and [str(x.dtype) for x in (*node.inputs, *node.outputs)] == ["bfloat16", "float32"]:
        return patch.constant(node.inputs[0].value, np.float32)  # ONNX Runtime cannot be given such an array
    budget = max(FREE_BYTES, 2 * sum(tensor.value.nbytes for tensor in node.inputs if tensor.value is not None))
    if node.kind not in _SELECTIONS and _predicted_bytes(node) > budget:
        return None
    values = evaluate(patch.graph, node)
    if values is None or sum(value.nbytes for value in values) > budget:
        return None
    return [patch.constant(value) for value in values]


def _arranged(node: Node) -> Array | None:
    """As a view, so that a mapped weight stays in its file."""
    if node.kind not in (*RESHAPES, "Transpose") or node.undecided or node.outputs[0].shape is None:
        return None
    value = np.asarray(node.inputs[0].value)
    return value.transpose(node.attrs.get("perm")) if node.kind == "Transpose" else value.reshape(node.outputs[0].shape)  # type: ignore[arg-type]


def _predicted_bytes(node: Node) -> float:
    if node.kind == "Range" and node.outputs[0].shape is not None:  # of floats, inference leaves its length unknown
        start, limit, step = (np.asarray(x.value) for x in node.inputs)
        length = (float(limit.item()) - float(start.item())) / step.item() if step else math.nan
        return length * start.itemsize if math.isfinite(length) else math.inf
    return sum(map(_bytes_of, filter(None, node.outputs)))


def _bytes_of(tensor: Tensor) -> float:
    if tensor.shape is None or tensor.dtype is None:
        return math.inf
    return tensor.dtype.itemsize * math.prod(size if isinstance(size, int) else math.inf for size in tensor.shape)


def evaluate(graph: Graph, node: Node) -> Sequence[Array] | None:
    """ONNX Runtime's answer, so that folding changes no result. A node that it refuses stays in the graph."""
    proto = standalone_proto(node)
    inputs = {name: tensor for name, tensor in zip(proto.input, node.inputs, strict=True) if name}
    body = helper.make_graph(
        [proto],
        "fold",
        [helper.make_value_info(name, type_proto(tensor)) for name, tensor in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in proto.output if name],
    )
    # The oldest opset with this version of the operator, since ONNX Runtime may not know the graph's.
    oldest = onnx.defs.get_schema(node.op, graph.opsets[node.domain], node.domain).since_version
    imports = [helper.make_opsetid(node.domain, oldest if node.domain else max(oldest, OLDEST_OPSET))]
    model = helper.make_model(body, opset_imports=imports, ir_version=graph.ir_version)
    try:
        run_node = open_session(model.SerializeToString(), optimize=False, threads=1)
        results = run_node({name: tensor.value for name, tensor in inputs.items()})
    except Exception:
        return None
    values = [np.asarray(results.get(name, ())) for name in proto.output]
    # Types that numpy lacks come back as their raw bytes.
    return values if all(value.dtype == t.dtype for value, t in zip(values, node.outputs, strict=True) if t) else None
