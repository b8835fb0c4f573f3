"""Finds what TensorRT would refuse obscurely, or accept and get wrong. Its parser lets several such mistakes pass."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ilc.passes.ir import sizes
from ilc.passes.ir.copy import copy_graph
from ilc.passes.ir.graph import Graph, Node, Tensor
from ilc.passes.ir.match import made_by
from ilc.passes.ir.parameters import shape_of
from ilc.passes.ir.rewrite import Patch, Replacement, rewrite
from ilc.passes.ir.subgraphs import graphs_in
from ilc.passes.quantization.layers import stored_types, type_name
from ilc.passes.shapes import bodies
from ilc.passes.shapes.inference import infer
from ilc.runtime.errors import UnsupportedError
from ilc.runtime.gpu.library import RTX

_EDGE_TYPES = ("bool", "float16", "float32", "float64", "int8", "int32", "int64", "uint8")
_CODE_TYPES = ("float4_e2m1fn", "float8_e4m3fn", "int4", "int8")
_MIXED = "INT8 beside FP8, which only --target trt takes, and only with tensorrt-rtx or for --gpu sm100 or later"
_LISTED = 3


def adapt_quantization(graph: Graph) -> int:
    """Rewrites, exactly, two habits of other quantizers that TensorRT refuses."""
    return rewrite(graph, _float_bias, _signed_codes)


def _float_bias(patch: Patch, node: Node) -> Replacement:
    values = [x.value for x in node.inputs if x]
    if node.kind != "DequantizeLinear" or node.inputs[0].dtype != np.int32 or any(x is None for x in values):
        return None
    quants, scale, *zero = map(np.asarray, values)
    if quants.ndim != 1 or scale.size not in (1, quants.size):
        return None
    return patch.constant((quants - sum(zero)).astype(np.float32) * scale.astype(np.float32), node.outputs[0].dtype)


def _signed_codes(patch: Patch, node: Node) -> Replacement:
    """uint8 around 128 is int8 around 0."""

    def is_centred(each: Node) -> bool:
        zero = each.inputs[2].value if each.inputs[2:] else None
        return zero is not None and zero.dtype == np.uint8 and bool((zero == 128).all())

    if node.kind != "DequantizeLinear" or not is_centred(node):
        return None
    quants, scale, zero = node.inputs
    if quants.value is not None:
        signed = (quants.value.astype(np.int16) - 128).astype(np.int8)
        return patch.add(node.op, signed, scale, np.zeros_like(zero.value, np.int8), **node.attrs)
    if not (first := made_by(quants, "QuantizeLinear")) or not is_centred(first) or first.attrs.get("output_dtype"):
        return None
    zeros = np.zeros_like(first.inputs[2].value, np.int8)
    again = patch.add(first.op, *first.inputs[:2], zeros, name=first.name, **first.attrs)
    return patch.add(node.op, again, scale, np.zeros_like(zero.value, np.int8), **node.attrs)


def takes_int8_beside_fp8(settings: Mapping[str, Any]) -> bool:
    oldest = min((int(gpu.removeprefix("sm")) for gpu in settings["gpu"]), default=0)
    return settings["builder"] == RTX or oldest >= 100


def lint(graph: Graph, may_mix: bool = False) -> None:
    problems: dict[str, list[str]] = defaultdict(list)
    for name, x in (*((x.name, x) for x in graph.inputs), *graph.outputs.items()):
        if x.dtype is not None and x.dtype.name not in _EDGE_TYPES:
            problems[f"an input or output of type {x.dtype.name}; cast it in the model"].append(name)
    for node in graph.nodes:
        for problem in _problems(node):
            problems[problem].append(node.name)
    if not may_mix and stored_types(graph) >= {"fp8", "int8"}:
        problems[_MIXED] = [x.name for x in graph.nodes if x.op == "DequantizeLinear" and x.inputs[0].dtype == np.int8]
    if problems:
        lines = (f"  {problem} (in {_some(names)})" for problem, names in problems.items())
        way_out = "For a quantized model, start from its float form and let ilc quantize it. cpu and ort-cpu take more."
        raise UnsupportedError("\n".join(["TensorRT would refuse this graph, or get it wrong:", *lines, way_out]))


def refuse_uneven_branches(graph: Graph) -> None:
    """IIfConditional asks for equal shapes. Given others, TensorRT-RTX builds some and fails inside on the rest."""
    if not any(node.subgraphs for node in graph.nodes):
        return
    bodies.run(own := copy_graph(graph)[0], prepare=lambda body: None)
    for node in own.nodes:
        infer(own, node)
    for node in (node for each in graphs_in(own) for node in each.nodes):
        # TensorRT may settle a condition on sizes as it builds.
        if node.kind != "If" or node.inputs[0].symbolic is not None:
            continue
        sides = zip(node.outputs, *(body.sink.inputs for body in node.bodies if body), strict=False)
        for output, a, b in (each for each in sides if len(each) == 3):
            if any(map(_is_unequal, shape_of(a), shape_of(b))):
                raise UnsupportedError(
                    f"TensorRT needs one shape from both branches of an If, and {node} gives {output.name!r} as "
                    f"{list(shape_of(a))} or {list(shape_of(b))}. Export each branch as a model: for a merged "
                    "decoder, Optimum does that with --no-post-process. The targets cuda and cpu take it as it is."
                )


def _is_unequal(a: sizes.Dim, b: sizes.Dim) -> bool:
    """Two dimensions may always be equal in use. A dimension and a number are not, nor a size and that with more."""
    terms = {monomial: factor for monomial, factor in sizes.terms(a - b).items() if factor}
    differs = len({x > 0 for x in terms.values()}) == 1 or isinstance(a, int) != isinstance(b, int)
    return differs and all(x.op == "symbol" for each in terms for x in each)


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:_LISTED])) + f" and {len(names) - _LISTED} more" * (len(names) > _LISTED)


def _problems(node: Node) -> Iterator[str]:
    if node.kind in ("ConvInteger", "DynamicQuantizeLinear", "MatMulInteger"):
        yield "scales that are found at run time"
    if node.kind in ("DequantizeLinear", "QuantizeLinear"):
        yield from _parameter_problems(node)
    if node.kind in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
        x, w = (made_by(each, "DequantizeLinear") for each in node.inputs[:2])
        if x and w and type_name(x.inputs[0].dtype) != type_name(w.inputs[0].dtype) and not w.attrs.get("block_size"):
            yield "a GEMM of two different 8-bit types"
        if w and (rank := w.inputs[0].rank) and _varies(w.inputs[1]) and not w.attrs.get("block_size"):
            features = {"Conv": 0, "ConvTranspose": 1}.get(node.op, 0 if node.attrs.get("transB") else rank - 1)
            if w.attrs.get("axis", 1) % rank != features:
                yield "weight scales that are not along the output channels, which it would compute in float"


def _varies(scale: Tensor) -> bool:
    return scale.value is not None and scale.value.size > 1


def _is_constant(x: Tensor) -> bool:
    return _is_constant(node.inputs[0]) if (node := made_by(x, "QuantizeLinear")) else x.value is not None


def _parameter_problems(node: Node) -> Iterator[str]:
    x, scale, *zero = filter(None, node.inputs)
    quants = node.outputs[0] if node.op == "QuantizeLinear" else x
    if quants.dtype is not None and quants.dtype.name not in _CODE_TYPES:
        yield f"quantized values of type {quants.dtype.name}, where it needs signed ones"
    if any(each.value is None or each.value.astype(np.float32).any() for each in zero):
        yield "a zero point that is not 0"
    if scale.value is None or not (np.isfinite(scales := scale.value.astype(np.float32)) & (scales > 0)).all():
        yield "a scale that is not a positive constant"
    if _varies(scale) and not _is_constant(x):
        yield "an activation with a scale for each channel, which it would compute in float"
