"""Attention, on routines that hold only a few rows of scores at a time."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ilc.passes.ir import sizes
from ilc.passes.ir.sizes import Dim, Shape
from ilc.runtime.generation.requests import PAGE_TOKENS
from ilc.targets.codegen.ir import scalars, views
from ilc.targets.codegen.ir.builder import Builder
from ilc.targets.codegen.ir.program import TILE, Guard, Rows, Store, tile_offset
from ilc.targets.codegen.ir.scalars import BOOL, F32, Fault, select
from ilc.targets.codegen.ir.views import View
from ilc.targets.codegen.lowering.operators.elementwise import sqrt, tanh
from ilc.targets.codegen.lowering.table import operator, require_float32
from ilc.targets.codegen.routines.attention import Attention, Ragged, attention_format
from ilc.targets.codegen.routines.paged_attention import PagedAttention
from ilc.targets.codegen.routines.shared.microkernel import rows_of


@operator("ilc.RaggedAttention")
def _ragged_attention(b: Builder, *operands: View, cuts_queries: int, **attrs: Any) -> View | Sequence[View]:
    """No key past its sequence's length is seen. With `cuts_queries`, no result past that length is read."""
    *given, lengths, kept = operands
    ragged = Ragged(b.dense(lengths), given[0].shape[1], bool(cuts_queries), kept.shape[0])
    return _attention(b, *given, ragged=ragged, **attrs)


@operator("Attention")
def _attention(
    b: Builder,
    q: View,
    k: View,
    v: View,
    mask: View | None = None,
    *cache: None,
    scale: float | None = None,
    softcap: float = 0,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    softmax_precision: int = 0,
    ragged: Ragged | None = None,
) -> View:
    require_float32(q)
    require_float32(v)
    (batch, heads, queries, depth), (_, key_heads, keys, width) = q.shape, v.shape
    if scale is None and isinstance(depth, int):
        scale = 1 / math.sqrt(max(depth, 1))
    factor = 1 / sqrt(scalars.cast(scalars.size(sizes.maximum(depth, 1)), F32)) if scale is None else scale

    def rows(x: View, sharing: Dim) -> Rows:
        def index(item: Dim, row: Dim) -> Shape:
            image, head = views.unflatten(item, (batch, heads))
            return image, head // sharing, row

        return rows_of(b, x, batch * heads, x.shape[2], index)

    item, query, key = counters = tuple(map(b.counter, (batch * heads, queries, keys)))
    score = scalars.load(TILE, tile_offset(query, key)) * factor
    if softcap > 0:
        score = tanh(score / softcap) * softcap
    if mask:
        length = mask.shape[-1]  # a short mask hides the keys past its end
        if length != keys:
            b.require(Guard(1, "<=", length, Fault(f"{b.node} has an empty mask", "")))
            score = select(scalars.not_negative(length - 1 - key), score, -math.inf)
        place = (
            *views.unflatten(item, (batch, heads)),
            query,
            key if length == keys else sizes.minimum(key, length - 1),
        )
        bias = b.broadcast(mask, (batch, heads, queries, length))[place]
        score += select(bias, scalars.constant(0, F32), -math.inf) if mask.dtype == BOOL else scalars.cast(bias, F32)
    if is_causal:
        score = select(scalars.not_negative(query - key), score, -math.inf)

    scores = Store(counters, TILE, tile_offset(query, key), score)
    operands = rows(q, 1), rows(k, heads // key_heads), rows(v, heads // key_heads)
    routine = Attention(*operands, scores, attention_format(b, depth), ragged)
    # Heads side by side, as the projection that follows wants them.
    result = b.empty(F32, b.shape, [0, 2, 1, 3])
    b.add_routine(routine, views.reshaped(result, (sizes.product(b.shape[:2]), queries, width)))
    return result


@operator("ilc.PagedAttention")
def _paged_attention(b: Builder, *operands: View, **attrs: Any) -> View:
    """From `paging.py`: queries, keys and values as [token, head * depth], the cache with its tables, and any bias."""
    return _paged(b, *operands, **attrs)


@operator("ilc.PagedCrossAttention")
def _paged_cross_attention(b: Builder, q: View, *tables: View, **attrs: Any) -> View:
    """In place of its position, each token has the last of its source's."""
    return _paged(b, q, None, None, *tables, **attrs)


@operator("ilc.PagedWrite")
def _paged_write(b: Builder, k: View, v: View, pages: View, cache: View, key_heads: int, layer_offset: int) -> View:
    """The keys and values of one whole source. Its result only stands for the writing."""
    positions = views.view(k.shape[:1], lambda i: scalars.size(i[0]))
    sequences = views.view(k.shape[:1], lambda i: scalars.size(0))
    return _paged(
        b,
        None,
        k,
        v,
        positions,
        sequences,
        pages,
        cache,
        heads=key_heads,
        key_heads=key_heads,
        layer_offset=layer_offset,
    )


def _paged(
    b: Builder,
    q: View | None,
    k: View | None,
    v: View | None,
    positions: View,
    sequences: View,
    pages: View,
    cache: View,
    bias: View | None = None,
    *,
    heads: int,
    key_heads: int,
    layer_offset: int,
    scale: float = 0,
) -> View:
    rows, result = q or k, b.empty(F32, b.shape)
    assert rows
    operands = q, k, v, positions, sequences, pages, cache, bias, b.constant(np.array([scale], F32))
    tokens, depth = rows.shape[0], rows.shape[1] // heads
    numbers = (tokens, *pages.shape, *cache.shape, layer_offset, heads, key_heads, depth, bias.shape[1] if bias else 0)
    work = 4 * sizes.product(q.shape) * pages.shape[1] * PAGE_TOKENS if q else 0
    tensors = tuple(b.dense(x) if x else None for x in operands)
    b.add_writer(PagedAttention(tensors, numbers, pages.shape[1], depth, work), result.element.detail)
    return result
