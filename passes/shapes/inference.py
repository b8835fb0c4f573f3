"""Infers a node's output types and shapes from its inputs. The model's own annotations play no part."""

import math
from functools import lru_cache

import numpy as np
import onnx
from onnx import helper

from ilc.passes.ir import parameters
from ilc.passes.ir.graph import Graph, Node, Tensor, blaming
from ilc.passes.ir.sizes import Dim, Shape
from ilc.passes.onnx_io.opsets import schema_of, schema_violation
from ilc.passes.onnx_io.protos import standalone_proto, tensor_proto, type_proto
from ilc.passes.shapes import selection_rules, signal_rules  # noqa: F401 (they add their rules)
from ilc.passes.shapes.rules import FROM_DATA, RULES
from ilc.passes.shapes.values import symbolic_value

_REFUSALS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError)
# The operators of other domains that passes write, and which of their outputs have the type of the first input.
LIKE_FIRST_INPUT = {
    **{f"com.microsoft.{op}": (0,) for op in ("BiasGelu", "FastGelu", "Gelu", "MultiHeadAttention", "QuickGelu")},
    **{f"com.microsoft.Skip{op}Normalization": (0, 3) for op in ("Layer", "SimplifiedLayer")},
    **dict.fromkeys(("ilc.PagedAttention", "ilc.PagedCrossAttention"), (0,)),
}
# Other operators with no schema, and the input whose type their first output has. Without a type nothing after them
# would have one, and the check could not tell where the model is steep.
_TYPE_FROM = {
    "com.microsoft.Attention": 0,
    "com.microsoft.DynamicQuantizeMatMul": 0,
    **{f"com.microsoft.Fused{op}": 0 for op in ("Conv", "Gemm", "MatMul")},
    **{f"com.microsoft.{op}": 2 for op in ("EmbedLayerNormalization", "GatherBlockQuantized", "MatMulIntegerToFloat")},
    "com.microsoft.QAttention": 2,
}


def infer(graph: Graph, node: Node) -> None:
    """Bring the node's outputs up to date, and mark their users stale if anything changed."""
    if not node.stale:
        return
    before = [_facts(tensor) for tensor in node.outputs]
    node.stale, node.problem, node.undecided, node.requirements = False, None, None, []
    node.awaits = None
    with blaming(node):
        _infer(graph, node)
    for tensor in node.outputs:
        name_elements(graph, tensor)
    for tensor, facts in zip(node.outputs, before, strict=True):
        if _facts(tensor) != facts:
            for user in tensor.users:
                user.stale = True


def name_elements(graph: Graph, tensor: Tensor) -> None:
    """Gives each element of a measured tensor an unknown of its own."""
    if tensor.measured and tensor.symbolic is None and is_followed(tensor):
        shape = parameters.static(parameters.shape_of(tensor), "its shape")
        names = [
            graph.unknown((tensor, "element", i), -tensor.measured, tensor.measured) for i in range(math.prod(shape))
        ]
        tensor.symbolic = np.array(names, object).reshape(shape)
    else:
        tensor.measured = None


def is_followed(tensor: Tensor) -> bool:
    """Whether it is a tensor of the kind whose elements can be `Dim`s."""
    shape = [size for size in tensor.shape or () if isinstance(size, int)]
    is_small = len(shape) == tensor.rank and math.prod(shape) <= parameters.MAX_TRACKED
    return is_small and tensor.dtype is not None and tensor.dtype.kind in "iu"


def _facts(tensor: Tensor) -> tuple[object, ...]:
    return str(tensor.dtype), tensor.shape, None if tensor.symbolic is None else tensor.symbolic.tolist()


def _infer(graph: Graph, node: Node) -> None:
    for tensor in node.outputs:
        tensor.dtype = tensor.shape = tensor.symbolic = None
    version = graph.opsets[node.domain]
    if node.subgraphs and graph.open_bodies:
        graph.open_bodies(graph, node)
    if node.kind == "com.microsoft.Tokenizer":
        node.outputs[0].dtype = np.dtype(object)
    if node.outputs and _TYPE_FROM.get(node.kind, math.inf) < len(node.inputs):
        node.outputs[0].dtype = node.inputs[_TYPE_FROM[node.kind]].dtype
    if node.kind in LIKE_FIRST_INPUT:
        _infer_like_first_input(node)
    is_standard = schema_of(node.op, node.domain, version) is not None
    if node.subgraphs or not (is_standard or (node.domain and node.kind in RULES and not graph.held_back)):
        return
    if any(tensor.dtype is None for tensor in node.inputs if tensor):
        return
    try:
        shapes = None if graph.held_back else _own_shapes(node)
        like_first = (type_proto(node.inputs[0], False) for _ in node.outputs)
        types = _ask_onnx(node, version, with_shapes=shapes is None) if is_standard else tuple(like_first)
    except (parameters.Invalid, *_REFUSALS) as error:
        # Only recorded: a runtime that disagrees with us may still take the graph.
        node.problem = str(error).partition("\n")[0]
        return
    for position, (tensor, found) in enumerate(zip(node.outputs, types, strict=True)):
        if tensor and found.tensor_type.elem_type:
            tensor.dtype = helper.tensor_dtype_to_np_dtype(found.tensor_type.elem_type)
            if shapes is None:
                tensor.shape = _read_shape(graph, node, tensor, found)
            else:
                sizes_found = enumerate(shapes[position])
                tensor.shape = tuple(graph.unknown((tensor, axis)) if x is FROM_DATA else x for axis, x in sizes_found)
    if shapes is not None:
        node.outputs[0].symbolic = symbolic_value(node)


def _infer_like_first_input(node: Node) -> None:
    if not node.inputs:
        return
    shape = node.inputs[0].shape
    if node.op == "MultiHeadAttention":  # in its plain form, which has a row for each query, as wide as a value
        values = node.inputs[2].shape if node.inputs[2:] else None
        shape = (*shape[:2], values[2]) if shape and values and len(shape) == len(values) == 3 else None
    for tensor in (x for position, x in enumerate(node.outputs) if x and position in LIKE_FIRST_INPUT[node.kind]):
        tensor.dtype, tensor.shape = node.inputs[0].dtype, shape


def _own_shapes(node: Node) -> list[Shape] | None:
    if node.kind not in RULES:
        return None
    try:
        shapes = RULES[node.kind](node, *node.inputs, **node.attrs)
    except parameters.Undecided as reason:
        node.undecided, node.awaits = str(reason), reason.awaits
        return None
    return shapes if isinstance(shapes, list) else [shapes]


def is_valid_at(node: Node, version: int) -> bool:
    """Whether the standard of this opset has the node's operator, attributes and types."""
    if not schema_of(node.op, "", version) or schema_violation(standalone_proto(node), {"": version}):
        return False
    try:
        _ask_onnx(node, version, with_shapes=False)
    except _REFUSALS:
        return False
    return True


def _ask_onnx(node: Node, version: int, with_shapes: bool) -> tuple[onnx.TypeProto, ...]:
    """onnx knows every operator's types, and the shapes that need no arithmetic on symbols."""
    proto = standalone_proto(node)
    proto.ClearField("name")
    types = tuple(type_proto(tensor, with_shapes).SerializeToString() for tensor in node.inputs)
    small = [t.value if with_shapes and t.value is not None and t.value.size <= 64 else None for t in node.inputs]
    data = tuple(b"" if value is None else tensor_proto("", value).SerializeToString() for value in small)
    return _output_types(proto.SerializeToString(), version, types, data)


@lru_cache(maxsize=1024)
def _output_types(
    serialized: bytes, version: int, types: tuple[bytes, ...], data: tuple[bytes, ...]
) -> tuple[onnx.TypeProto, ...]:
    node = onnx.NodeProto.FromString(serialized)
    found = onnx.shape_inference.infer_node_outputs(
        onnx.defs.get_schema(node.op_type, version, node.domain),
        node,
        {name: onnx.TypeProto.FromString(item) for name, item in zip(node.input, types, strict=True) if name},
        {name: onnx.TensorProto.FromString(item) for name, item in zip(node.input, data, strict=True) if item},
        opset_imports=[helper.make_opsetid(node.domain, version)],
    )
    return tuple(found.get(name, onnx.TypeProto()) for name in node.output)


def _read_shape(graph: Graph, node: Node, output: Tensor, found: onnx.TypeProto) -> Shape | None:
    if not found.tensor_type.HasField("shape"):
        return None
    labelled = {str(size): size for tensor in node.inputs for size in tensor.shape or ()}

    def size(axis: int, dim: onnx.TensorShapeProto.Dimension) -> Dim:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        if dim.dim_param in labelled:
            return labelled[dim.dim_param]
        return graph.unknown((output, axis))

    return tuple(size(*item) for item in enumerate(found.tensor_type.shape.dim))
