"""Spells out what exporters fuse, round or quantize, for one token. The rules follow ONNX Runtime's CPU kernels."""

from collections.abc import Sequence

import numpy as np
import onnx

from ilc.passes.ir import sizes
from ilc.passes.ir.graph import Graph, Mark, Node, Tensor
from ilc.passes.ir.match import either_order, is_float32, made_by
from ilc.passes.ir.parameters import shape_of, static
from ilc.passes.ir.rewrite import Patch, Replacement, redirect
from ilc.passes.legalize import floats, function_bodies, microsoft
from ilc.passes.legalize.forms import OMITTED, Rule, apply_rule, refuse_if
from ilc.passes.quantization.run_time import scale_each_row


def run(graph: Graph) -> int:
    _widen_inputs(graph)
    rules = _skip_rounding, floats.widen, _decompose, microsoft.decompose, _scale_by_row
    changes = function_bodies.run(graph, lambda node: node.kind == "Attention", *rules)
    patch = Patch(graph, graph.sink)
    graph.sink.inputs = [floats.wide(patch, y) for y in graph.sink.inputs]
    graph.nodes += patch.nodes
    return changes


def _widen_inputs(graph: Graph) -> None:
    patch = Patch(graph, graph.sink)
    for position, (old, info) in enumerate(zip([*graph.inputs], graph.declared_inputs, strict=True)):
        if old.dtype == np.float16:
            graph.inputs[position] = new = Tensor(old.name)
            new.dtype, new.shape = np.dtype(np.float32), old.shape
            info.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
            redirect(old, patch.narrow(new, np.float16))
    graph.nodes[:0] = patch.nodes


def _skip_rounding(patch: Patch, node: Node) -> Replacement:
    """The cache is in float32, so a model in float16 is computed in that throughout."""
    rounds = node.kind == "Cast" and node.outputs[0].dtype == np.float16 and node.inputs[0].dtype == np.float32
    return patch.narrow(node.inputs[0], np.float16) if rounds and Mark.NARROWING not in node.marks else None


def _scale_by_row(patch: Patch, node: Node) -> Replacement:
    """cast(quantized x @ w) * (x's scale * w's), where one token is all of x, so that each keeps its own scale."""
    for sums, scales in either_order(node if node.kind == "Mul" else None):
        product = (cast := made_by(sums, "Cast")) and made_by(cast.inputs[0], "MatMulInteger")
        if not product or not (quantize := made_by(product.inputs[0], "DynamicQuantizeLinear")):
            continue
        (x,), (_, weights, zero, weights_zero) = quantize.inputs, [*product.inputs, OMITTED, OMITTED][:4]
        for own, other in either_order(made_by(scales, "Mul")):
            is_plain = [own, zero] == quantize.outputs[1:] and weights.rank == 2 and other.rank in (0, 1)
            is_plain &= not weights_zero or weights_zero.shape == other.shape
            if is_plain and is_float32(sums) and sizes.product(shape_of(x)[:-1]) == 1:
                rows = scale_each_row(patch, x, *static(shape_of(weights)[:1], "the depth of its weights"))
                real = patch.add("DequantizeLinear", weights, other, *filter(None, [weights_zero]), axis=1)
                return patch.add("MatMul", rows, real, name=product.name)
    return None


def _decompose(patch: Patch, node: Node) -> Replacement:
    if node.kind not in _RULES or any(x.dtype is None or x.shape is None for x in node.inputs if x):
        return None
    has_cache = node.op != "MultiHeadAttention" or any(node.inputs[6:])
    return apply_rule(_RULES[node.kind], patch, node) if has_cache else None


def _heads(patch: Patch, x: Tensor, count: int) -> Tensor:
    width = sizes.product(shape_of(x))
    refuse_if(width != shape_of(x)[-1] or count < 1 or width % count, f"{count} heads for {list(shape_of(x))}")
    return patch.add("Reshape", x, np.array([1, count, 1, -1]))


def _rotated(patch: Patch, x: Tensor, position: Tensor, cos: Tensor, sin: Tensor, is_interleaved: int) -> Tensor:
    """The first of x's [1, heads, 1, depth] go in pairs, one for each column of the tables."""
    (*outer, depth), (half,) = static(shape_of(x), "its heads"), static(shape_of(cos)[1:], "its angles")
    refuse_if(2 * half > depth or cos.shape != sin.shape, "tables of angles that do not fit its heads")
    pair, axis = ([half, 2], -1) if is_interleaved else ([2, half], -2)
    place = patch.add("Reshape", position, np.array([1]))
    cos, sin = (patch.add("Gather", table, place) for table in (cos, sin))
    cos, sin = (patch.add("Transpose", row) if is_interleaved else row for row in (cos, sin))
    turning, rest = (patch.add("Slice", x, *np.array([[a], [b], [-1]])) for a, b in ((0, 2 * half), (2 * half, depth)))
    pairs = patch.add("Reshape", turning, np.array([*outer, *pair]))
    swapped = patch.add("Slice", pairs, *np.array([[1], [-3], [axis], [-1]]))
    signed = patch.add("Mul", sin, np.array([-1, 1], x.dtype).reshape(2, *[1] * (-1 - axis)))
    turned = patch.add("Add", patch.add("Mul", pairs, cos), patch.add("Mul", swapped, signed))
    turned = patch.add("Reshape", turned, np.array([*outer, 2 * half]))
    return patch.add("Concat", turned, rest, axis=-1) if 2 * half < depth else turned


def _rotary_embedding(
    patch: Patch,
    x: Tensor,
    position: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
    is_packed_batching: int = 0,
) -> Tensor:
    shape, (half,) = static(shape_of(x), "its shape"), static(shape_of(cos)[1:], "its angles")
    refuse_if(scale != 1 or is_packed_batching, "a scale, or packed batches")
    refuse_if(rotary_embedding_dim not in (0, 2 * half), "tables that are wider than what it rotates")
    heads = x if x.rank == 4 else _heads(patch, x, num_heads if rotary_embedding_dim else shape[-1] // (2 * half))
    refuse_if(not rotary_embedding_dim and shape_of(heads)[-1] != 2 * half, "tables that are narrower than its heads")
    return patch.add("Reshape", _rotated(patch, heads, position, cos, sin, interleaved), np.array(shape))


def _attend(
    patch: Patch, new: Sequence[Tensor], pasts: Sequence[Tensor], scale: float, cap: float, bias: Tensor
) -> list[Tensor]:
    """The result, and the two presents. `new` are the queries, keys and values, as [1, heads, 1, depth]."""
    q, (_, heads, _, depth), key_heads = new[0], static(shape_of(new[0]), "its heads"), shape_of(new[1])[1]
    refuse_if(not all(pasts), "no cache")
    refuse_if(heads % key_heads, f"{heads} heads of queries for {key_heads} of keys")
    presents = [patch.add("Concat", *pair, axis=2) for pair in zip(pasts, new[1:], strict=True)]
    grouped = patch.add("Reshape", q, np.array([1, key_heads, -1, depth]))
    scores = patch.add("MatMul", grouped, patch.add("Transpose", presents[0], perm=[0, 1, 3, 2]))
    scores = patch.add("Mul", scores, np.array(scale or depth**-0.5, q.dtype))
    if cap > 0:
        limit = np.array(cap, q.dtype)
        scores = patch.add("Mul", patch.add("Tanh", patch.add("Div", scores, limit)), limit)
    if bias and shape_of(bias)[1:2] == (heads,):
        bias = patch.add("Reshape", bias, np.array([1, key_heads, heads // key_heads, -1]))
    weights = patch.add("Softmax", patch.add("Add", scores, bias) if bias else scores)
    return [patch.add("Reshape", patch.add("MatMul", weights, presents[1]), np.array([1, 1, -1])), *presents]


def _group_query_attention(
    patch: Patch,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    past_keys: Tensor,
    past_values: Tensor,
    last: Tensor,
    total: Tensor,
    cos: Tensor = OMITTED,
    sin: Tensor = OMITTED,
    position: Tensor = OMITTED,
    *others: Tensor,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
) -> list[Tensor]:
    refuse_if(any(others) or smooth_softmax > 0, "an attention bias, sinks or a quantized cache")
    refuse_if(not past_keys or (do_rotary and not (cos and sin)), "no cache, or no tables of angles")
    counts = num_heads, kv_num_heads, kv_num_heads
    if k:
        new = [_heads(patch, x, count) for x, count in zip((q, k, v), counts, strict=True)]
    else:
        new = patch.add_node("Split", [_heads(patch, q, sum(counts)), np.array(counts)], counts, {"axis": 1}).outputs[:]
    if do_rotary:
        new[:2] = (_rotated(patch, x, position or last, cos, sin, rotary_interleaved) for x in new[:2])
    # As a mask, which is then shown to hide nothing: that the lengths are the cache's, and within any window.
    past = patch.add("Cast", patch.add("Shape", past_keys, start=2, end=3), to=onnx.TensorProto.INT32)
    fits = patch.add(
        "And", patch.add("Equal", last, past), patch.add("Equal", patch.add("Sub", total, past), np.array(1, np.int32))
    )
    if local_window_size > 0:
        fits = patch.add("And", fits, patch.add("Less", past, np.array(local_window_size, np.int32)))
    mask = patch.add(
        "Where", patch.add("Reshape", fits, np.array([1])), np.array(0, q.dtype), np.array(-np.inf, q.dtype)
    )
    return _attend(patch, new, (past_keys, past_values), scale, softcap, mask)


def _multi_head_attention(
    patch: Patch,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    padding: Tensor,
    attention_bias: Tensor,
    *pasts: Tensor,
    num_heads: int,
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = 0,
) -> list[Tensor]:
    refuse_if(bias or padding or len(pasts) != 2 or not (k and v), "packed inputs, a bias, or a mask of padding")
    return _attend(patch, [_heads(patch, x, num_heads) for x in (q, k, v)], pasts, scale, 0, attention_bias)


_RULES: dict[str, Rule] = {
    "com.microsoft.GroupQueryAttention": _group_query_attention,
    "com.microsoft.MultiHeadAttention": _multi_head_attention,
    "com.microsoft.RotaryEmbedding": _rotary_embedding,
}
