"""Computes in float32 whatever the model computes in 16 bits. Its own Casts still round, and its types stay."""

import numpy as np
import onnx

from ilc.passes.ir.graph import Mark, Node, Tensor
from ilc.passes.ir.match import made_by
from ilc.passes.ir.rewrite import Patch, Replacement

_LEFT_ALONE = ("BitCast", "Cast", "CastLike", "Identity", "Shape", "Size")


def _is_narrow(x: Tensor) -> bool:
    return str(x.dtype) in ("float16", "bfloat16")


def widen(patch: Patch, node: Node) -> Replacement:
    if node.kind == "Cast" and node.outputs[0].dtype == np.float32 and (before := _before_narrowing(node.inputs[0])):
        return before
    if node.kind in _LEFT_ALONE or node.subgraphs or any(x.dtype is None for x in (*node.inputs, *node.outputs) if x):
        return None
    attrs = {name: value for name, value in node.attrs.items() if name not in ("precision", "softmax_precision")}
    if node.kind == "ConstantOfShape" and _is_narrow(node.outputs[0]):
        attrs["value"] = onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(attrs["value"]).astype(np.float32))
    elif node.kind == "DequantizeLinear" and _is_narrow(node.outputs[0]):
        attrs.pop("output_dtype", None)
    elif not any(map(_is_narrow, node.inputs)):
        return None
    results = patch.add_node(node.kind, [wide(patch, x) for x in node.inputs], node.outputs, attrs).outputs
    return [
        patch.narrow(new, old.dtype) if _is_narrow(old) and new.dtype != old.dtype else new
        for old, new in zip(node.outputs, results, strict=True)
    ]


def _before_narrowing(x: Tensor) -> Tensor | None:
    node = made_by(x, "Cast")
    return node.inputs[0] if node and Mark.NARROWING in node.marks else None


def wide(patch: Patch, x: Tensor) -> Tensor:
    if not _is_narrow(x):
        return x
    return _before_narrowing(x) or patch.add("Cast", x, to=onnx.TensorProto.FLOAT)
