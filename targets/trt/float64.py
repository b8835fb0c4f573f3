"""Makes float32 of float64 in the stored graph, where the check sees it. TensorRT's parser would do so unseen."""

from collections.abc import Iterator

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from ilc.passes.ir import subgraphs
from ilc.passes.ir.copy import copy_graph
from ilc.passes.ir.graph import Array, Graph, Node, Tensor
from ilc.passes.ir.rewrite import redirect
from ilc.runtime.errors import UnsupportedError

NOTE = "TensorRT has no float64, so the engine computes it in float32. Inputs and outputs keep their types"

_TYPE_ATTRIBUTES = ("dtype", "output_datatype", "stash_type", "to")


def narrow(graph: Graph, is_allowed: bool) -> bool:
    """Whether there was any. The model's own inputs and outputs stay float64, behind Casts."""
    subgraphs.open_all(opened := copy_graph(graph)[0])
    nodes = [node for each in subgraphs.graphs_in(opened) for node in (*each.nodes, each.sink) if any(_wide(node))]
    if not nodes and not any(x.dtype == np.float64 for x in graph.inputs):
        return False
    if not is_allowed:
        way_out = "The targets of lower precision, such as trt-fp16, allow that, and check the error"
        raise _refusal(f"the model has float64, which it would compute as float32. {way_out}")
    for node in nodes:
        if reason := _needs_float64(node):
            raise _refusal(f"it would compute float64 as float32, and {node} {reason}. cpu and cuda have float64")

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
    return True


def _widened(graph: Graph, y: Tensor) -> Tensor:
    outer = Tensor(f"{y.name}/float64")
    outer.dtype, outer.shape = np.dtype(np.float64), y.shape
    graph.nodes.append(Node("Cast", outer.name, [y], [outer], {"to": TensorProto.DOUBLE}))
    return outer


def narrow_edges(graph: onnx.GraphProto) -> None:
    """Of what `narrow` left, for the parser. The runner converts the arrays."""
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
    return UnsupportedError(f"TensorRT would get this graph wrong: {cause}.")


def _wide(node: Node) -> Iterator[Tensor]:
    return (x for x in (*node.inputs, *node.outputs) if x.dtype == np.float64)


def _wide_attributes(node: Node) -> dict[str, Array]:
    tensors = {name: x for name, x in node.attrs.items() if isinstance(x, TensorProto)}
    return {name: numpy_helper.to_array(x) for name, x in tensors.items() if x.data_type == TensorProto.DOUBLE}


def _needs_float64(node: Node) -> str | None:
    """The faults that the check's samples could miss."""
    if node.kind in ("Cast", "CastLike") and np.dtype(node.outputs[0].dtype).kind in "iu":
        return "makes integers of it, which could then be off by one"
    if node.kind == "Range":
        return "counts in it, so its length could change"
    limits = np.finfo(np.float32)
    for value in (*(x.value for x in _wide(node) if x.value is not None), *_wide_attributes(node).values()):
        largest = np.abs(value[np.isfinite(value)]).max(initial=0)
        if largest > float(limits.max) or 0 < largest < float(limits.smallest_normal):
            return f"has a constant of {largest:.3g}, which is out of that range"
    return None


def _retype(graph: Graph, kept: list[Tensor]) -> None:
    for node in (*graph.nodes, graph.sink):
        for x in (x for x in _wide(node) if x not in kept):
            x.dtype, x.value = np.dtype(np.float32), None if x.value is None else x.value.astype(np.float32)
        node.attrs |= {
            name: numpy_helper.from_array(x.astype(np.float32)) for name, x in _wide_attributes(node).items()
        }
        node.attrs |= {x: TensorProto.FLOAT for x in _TYPE_ATTRIBUTES if node.attrs.get(x) == TensorProto.DOUBLE}
