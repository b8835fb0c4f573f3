"""What a graph takes and gives, in the terms of an artifact."""

from dataclasses import replace

import onnx

from ilc.passes.ir import sizes
from ilc.passes.ir.graph import Graph, Tensor
from ilc.runtime.signature import Signature, TensorSpec
from ilc.runtime.strings import TextInputs


def _as_called(program: Signature, texts: TextInputs) -> Signature:
    """The signature that callers see, from that of the generated code."""

    def outer(spec: TensorSpec) -> TensorSpec:
        has_tokens = spec.shape and "dimension" in texts[spec.name]
        return replace(spec, dtype="object", shape=(spec.shape or ())[:-1] if has_tokens else spec.shape)

    hidden = [each.get("dimension") for each in texts.values()]
    inputs = tuple(outer(spec) if spec.name in texts else spec for spec in program.inputs)
    return Signature(inputs, program.outputs, {name: x for name, x in program.dimensions.items() if name not in hidden})


def _size(size: sizes.Dim) -> int | str | None:
    if isinstance(size, int):
        return size
    return None if sizes.depends_on_data(size) else str(size)


def _spec(info: onnx.ValueInfoProto, tensor: Tensor, optional: bool = False) -> TensorSpec:
    if tensor.dtype is not None:
        dtype = tensor.dtype.name
    elif info.type.tensor_type.elem_type:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type).name
    else:
        dtype = (info.type.WhichOneof("value") or "unknown").removesuffix("_type")
    return TensorSpec(info.name, dtype, None if tensor.shape is None else tuple(map(_size, tensor.shape)), optional)


def signature_of(graph: Graph) -> Signature:
    optional = [tensor.name in graph.defaults for tensor in graph.inputs]
    inputs = tuple(map(_spec, graph.declared_inputs, graph.inputs, optional))
    outputs = tuple(map(_spec, graph.declared_outputs, graph.outputs.values()))
    return _as_called(Signature(inputs, outputs, graph.dimensions), graph.text_inputs)
