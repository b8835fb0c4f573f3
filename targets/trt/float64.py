"""Makes float32 of float64 in the stored graph, where the check sees it. TensorRT's parser would do so unseen."""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from ilc.passes.ir import subgraphs
from ilc.passes.ir.copy import copy_graph
from ilc.passes.ir.graph import Array, Graph, Node, Tensor
from ilc.passes.ir.match import made_by
from ilc.passes.ir.rewrite import redirect
from ilc.runtime.errors import UnsupportedError

_WARNING = (
    "WARNING: TensorRT has no float64, so the engine computes it in float32, with 7 digits. "
    "Only real inputs (--calib or --inputs) can show whether those are enough"
)
_TYPE_ATTRIBUTES = ("dtype", "output_datatype", "stash_type", "to")
_DISCRETE = ("Ceil", "Floor", "Mod", "Range", "Round")
_DIFFERENCES = ("Add", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Sub", "Sum")
_PRODUCTS = ("Conv", "Einsum", "Gemm", "MatMul")


def run(graph: Graph, may_round: bool) -> list[str]:
    """Returns notes for the user. The model's own inputs and outputs stay float64, behind Casts."""
    subgraphs.open_all(opened := copy_graph(graph)[0])
    nodes = [node for each in subgraphs.graphs_in(opened) for node in (*each.nodes, each.sink) if any(_wide(node))]
    rounding = [node for node in nodes if not _is_exact(node)]
    for node in rounding:
        if reason := _needs_float64(node, graph.defaults):
            raise _refusal(f"{node} {reason}. The targets cpu and cuda have float64")
    if rounding and not may_round:
        raise _refusal(f"{rounding[0]} would lose digits. The targets of lower precision, such as trt-fp16, allow that")
    if nodes:
        _narrow(graph)
    return [_WARNING] * bool(rounding)


def _narrow(graph: Graph) -> None:
    subgraphs.open_all(graph)
    outputs = {position: y for position, y in enumerate(graph.sink.inputs) if y.dtype == np.float64}
    for x in (x for x in graph.inputs if x.dtype == np.float64):
        redirect(x, inner := Tensor(f"{x.name}/float32"))
        inner.dtype, inner.shape = x.dtype, x.shape
        graph.nodes.insert(0, Node("Cast", inner.name, [x], [inner], {"to": TensorProto.FLOAT}))
    for each in subgraphs.graphs_in(graph):
        _retype(each, kept=graph.inputs)
        if each is not graph:
            each.declared_inputs = list(map(_narrowed, each.declared_inputs))
            each.declared_outputs = list(map(_narrowed, each.declared_outputs))
    subgraphs.close_all(graph)
    for position, y in outputs.items():
        graph.sink.inputs[position] = y if y in graph.inputs else _widened(graph, y)


def _widened(graph: Graph, y: Tensor) -> Tensor:
    outer = Tensor(f"{y.name}/float64")
    outer.dtype, outer.shape = np.dtype(np.float64), y.shape
    graph.nodes.append(Node("Cast", outer.name, [y], [outer], {"to": TensorProto.DOUBLE}))
    return outer


def narrow_edges(graph: onnx.GraphProto) -> None:
    """Of what `run` left, for the parser. The runner converts the arrays."""
    for info in (*graph.input, *graph.output, *graph.value_info):
        info.CopyFrom(_narrowed(info))
    for to in (each for node in graph.node if node.op_type == "Cast" for each in node.attribute if each.name == "to"):
        to.i = TensorProto.FLOAT if to.i == TensorProto.DOUBLE else to.i


def _narrowed(info: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    own = onnx.ValueInfoProto(name=info.name, type=info.type)
    if own.type.tensor_type.elem_type == TensorProto.DOUBLE:
        own.type.tensor_type.elem_type = TensorProto.FLOAT
    return own


def _refusal(cause: str) -> UnsupportedError:
    return UnsupportedError(f"TensorRT does not have float64, which it would compute as float32, and {cause}.")


def _wide(node: Node) -> Iterator[Tensor]:
    return (x for x in (*node.inputs, *node.outputs) if x.dtype == np.float64)


def _wide_attributes(node: Node) -> dict[str, Array]:
    tensors = {name: x for name, x in node.attrs.items() if isinstance(x, TensorProto)}
    return {name: numpy_helper.to_array(x) for name, x in tensors.items() if x.data_type == TensorProto.DOUBLE}


def _is_exact(node: Node) -> bool:
    """Whether it only converts between float32 and float64, or hands out what was float32."""
    if node.kind == "Cast":
        return np.float32 in (node.inputs[0].dtype, node.outputs[0].dtype)
    casts = (made_by(x, "Cast") for x in _wide(node))
    return not node.outputs and all(cast and cast.inputs[0].dtype == np.float32 for cast in casts)


def _needs_float64(node: Node, defaults: Mapping[str, Array]) -> str | None:
    """The faults that the check's samples could miss."""
    is_integer = node.kind in ("Cast", "CastLike") and np.dtype(node.outputs[0].dtype).kind in "iu"
    if is_integer or node.kind in _DISCRETE:
        return "makes integers of it, which could then be off by one"
    limits = np.finfo(np.float32)
    constants = [defaults.get(x.name) if x.value is None else x.value for x in _wide(node)]
    for value in (x for x in (*constants, *_wide_attributes(node).values()) if x is not None):
        if not (sizes := np.abs(value[np.isfinite(value) & (value != 0)])).size:
            continue
        # In a sum of products, a tiny weight is lost beside the others in any precision.
        largest, least = sizes.max(), sizes.max() if node.kind in _PRODUCTS else sizes.min()
        if largest > float(limits.max) or least < float(limits.smallest_normal):
            return f"has a constant of {largest if largest > float(limits.max) else least:.3g}, out of float32's range"
        if node.kind in _DIFFERENCES and largest > 2**24:
            return f"has a constant of {largest:.3g}, beside which float32 cannot tell whole numbers apart"
    return None


def _retype(graph: Graph, kept: list[Tensor]) -> None:
    for node in (*graph.nodes, graph.sink):
        for x in (x for x in _wide(node) if x not in kept):
            x.dtype, x.value = np.dtype(np.float32), None if x.value is None else x.value.astype(np.float32)
        node.attrs |= {
            name: numpy_helper.from_array(x.astype(np.float32)) for name, x in _wide_attributes(node).items()
        }
        node.attrs |= {x: TensorProto.FLOAT for x in _TYPE_ATTRIBUTES if node.attrs.get(x) == TensorProto.DOUBLE}
