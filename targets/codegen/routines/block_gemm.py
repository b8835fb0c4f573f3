"""GEMMs and embeddings whose weights are quantized in blocks along the depth. c/blocks.h has their layout."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from ilc.passes.ir import sizes
from ilc.passes.ir.estimates import Estimate
from ilc.passes.ir.graph import Array, Node, Tensor
from ilc.passes.ir.match import made_by
from ilc.passes.ir.sizes import Dim, Shape
from ilc.passes.quantization.rules import BLOCK
from ilc.targets.codegen.emit.callbacks import call_text, tile_function
from ilc.targets.codegen.emit.function import Context
from ilc.targets.codegen.ir import scalars, views
from ilc.targets.codegen.ir.builder import Builder
from ilc.targets.codegen.ir.formats import FP32, INT8
from ilc.targets.codegen.ir.program import Scratch, Store
from ilc.targets.codegen.ir.scalars import F32, I8, I32, U8, Buffer, Expr, apply, carrier
from ilc.targets.codegen.ir.views import View, view
from ilc.targets.codegen.isa import Isa
from ilc.targets.codegen.routines.procedures import call, reserve
from ilc.targets.codegen.routines.selector import Candidate, MatMul, proposes

_PANELS_AT_ONCE = 64
_SHORT_SCALES, _SCALES, _SCALES_AND_ZEROS = 1, 2, 4  # as in c/blocks.h
# Of two passes, for each float32 multiply-add that they replace, by `Isa.dot` and the bits of a weight.
_COSTS = {
    ("vnni", 4): 0.7,
    ("vnni", 8): 0.65,
    ("signed", 4): 0.7,
    ("signed", 8): 0.65,
    ("pairs", 4): 0.9,
    ("pairs", 8): 1.6,
}
_UNPACKED_COST, _UNPACKING_ROWS = 0.8, 12  # see c/blocks_int16.h
_QUANTIZING_COST = 24  # of one element of a row
# Fewer stay in the cache as float32 too, and are then multiplied exactly.
_FEWEST_WEIGHTS = 1 << 15


@dataclass(frozen=True)
class BlockWeights:
    """(quants - zeros) * scales. The first is [depth, column], and the others are [block, column]."""

    quants: Array
    zeros: Array
    scales: Array

    @cached_property
    def least(self) -> int:
        """The value that is stored as 0."""
        return -(1 << self.bits - 1) if self.quants.dtype == I8 else 0

    @cached_property
    def bits(self) -> int:
        low = -8 if self.quants.dtype == I8 else 0
        return 4 if low <= self.quants.min() and self.quants.max() < low + 16 else 8

    @cached_property
    def heading(self) -> int:
        if (self.zeros != self.zeros[0, 0]).any():
            return _SCALES_AND_ZEROS
        return _SCALES if (self.scales.view(np.uint32) & 0xFFFF).any() else _SHORT_SCALES

    @property
    def shifts(self) -> Array:
        """What the stored values lack."""
        zeros = self.zeros if self.heading == _SCALES_AND_ZEROS else self.zeros[0, 0]
        return np.asarray(self.least - zeros.astype(I32))


@dataclass(frozen=True)
class BlockGemm:
    """Rows of integers times packed weights, both with a scale for each block."""

    quants: Buffer
    scales: Buffer
    starts: Buffer
    panels: Buffer
    weights: BlockWeights
    passes: int

    header = "block_gemm.h"
    format = replace(INT8, sums=F32)

    @property
    def name(self) -> str:
        return f"integer {self.weights.bits}-bit block product"

    def reads(self) -> list[Buffer]:
        return [self.quants, self.scales, self.starts, self.panels]

    def operations(self, store: Store) -> Dim:
        return 2 * self.passes * sizes.product(store.shape) * len(self.weights.quants)

    def scratch(self) -> Scratch:
        return Scratch("block_gemm_scratch", ())

    def microkernel_columns(self, store: Store) -> list[Dim | None]:
        return []

    def c_text(self, store: Store, context: Context) -> str:
        fields: dict[str, Buffer | Dim | str] = {
            "tasks": f"block_tasks_{self.weights.bits}_{self.weights.heading}_{self.passes}",
            "passes": self.passes,
            **dict(zip(("quants", "scales", "starts", "panels"), self.reads(), strict=True)),
            **dict(zip(("rows", "columns", "blocks"), (*store.shape[1:], len(self.weights.scales)), strict=True)),
        }
        finish = tile_function("finish", store, context)
        return call_text("run_block_gemm", "block_gemm", context, fields, {"finish": finish})


def block_weights(b: Builder, matrix: Tensor, transposed: bool = False) -> BlockWeights | None:
    """Of a matrix [depth, columns], if the routine can hold it exactly."""
    if node := made_by(matrix, "Transpose"):
        return block_weights(b, node.inputs[0], transposed != (node.attrs.get("perm") != [0, 1]))
    node = made_by(matrix, "DequantizeLinear")
    if not node or matrix.rank != 2 or b.isa.dot == "int16" or any(x.value is None for x in node.inputs if x):
        return None
    quants, scales, zeros = (*(np.asarray(x.value) for x in node.inputs if x), np.zeros((), I8))[:3]
    quants = quants.astype(carrier(quants.dtype), copy=False)
    depth, axis, block = quants.shape[transposed], node.attrs.get("axis", 1) % 2, node.attrs.get("block_size", 0)
    fits = scales.size == zeros.size == 1 or (
        axis == transposed and block % BLOCK == 0 if block else axis != transposed
    )
    if not (fits and quants.size) or depth % BLOCK or quants.dtype not in (I8, U8) or scales.dtype != F32:
        return None

    def by_block(values: Array) -> Array:
        if values.ndim == 2:
            values = (values.T if transposed else values).repeat(max(block // BLOCK, 1), 0)[: depth // BLOCK]
        return np.broadcast_to(values, (depth // BLOCK, quants.size // depth))

    return BlockWeights(quants.T if transposed else quants, by_block(zeros.astype(np.int16)), by_block(scales))


def _panels(b: Builder, weights: BlockWeights) -> Buffer:
    for isa in b.stored_by_others(BlockWeights):
        if isa.lanes >= b.isa.lanes:
            stored = _stored_panels(b, weights, isa)
            return b.dense(_narrowed(stored, weights, isa.lanes, b.isa.lanes) if isa.lanes > b.isa.lanes else stored)
    b.offer_to_others(BlockWeights, b.isa)
    return b.dense(_stored_panels(b, weights, b.isa))


def _stored_panels(b: Builder, weights: BlockWeights, isa: Isa) -> View:
    """[panel, block, vector, lane]"""
    panels = -(-weights.quants.shape[1] // (2 * isa.lanes))
    shape = panels, len(weights.scales), weights.heading + 2 * weights.bits, isa.lanes
    return views.stored_in(b.buffer(I32, sizes.product(shape), partial(_pack, weights, isa)), shape)


def _narrowed(stored: View, weights: BlockWeights, wide: int, lanes: int) -> View:
    """The panels for shorter vectors. Both halves of a new panel lie in one half of a stored one."""
    parts, is_short = wide // lanes, int(weights.heading == _SHORT_SCALES)

    def word(i: Shape) -> Expr:
        panel, block, vector, lane = i
        half, first = panel % parts // (parts // 2), panel % (parts // 2) * 2 * lanes
        at = sizes.maximum(vector - is_short, 0)
        plain = stored[panel // parts, block, is_short + at // 2 * 2 + half, first + at % 2 * lanes + lane]
        if not is_short:
            return plain
        shift = scalars.cast(scalars.size(16 * half), I32)
        low, high = (
            apply("shift_right", stored[panel // parts, block, 0, first + gap + lane], shift) for gap in (0, lanes)
        )
        return scalars.select(
            scalars.size(vector) > 0, plain, apply("and", low, 0xFFFF) | apply("shift_left", high, 16)
        )

    return view((-(-weights.quants.shape[1] // (2 * lanes)), *stored.shape[1:3], lanes), word)


def _pack(weights: BlockWeights, isa: Isa) -> Iterator[Array]:
    blocks, bits, lanes = len(weights.scales), weights.bits, isa.lanes
    headings = [weights.scales]
    if weights.heading == _SCALES_AND_ZEROS:
        headings.append(weights.shifts.astype(F32) * weights.scales)
    for start in range(0, weights.quants.shape[1], width := 2 * lanes * _PANELS_AT_ONCE):
        parts = (part[:, start : start + width] for part in (weights.quants, *headings))
        quants, *floats = (np.pad(part, [(0, 0), (0, -part.shape[1] % (2 * lanes))]) for part in parts)
        unsigned = (quants.view(U8) + -weights.least).reshape(blocks, bits, 8 // bits, 4, -1, 2, lanes)
        merged = unsigned[:, :, 0] | unsigned[:, :, 1] << 4 if bits == 4 else unsigned[:, :, 0]
        words = np.ascontiguousarray(merged.transpose(3, 0, 1, 4, 5, 2)).view(np.uint32)
        vectors = [
            x for part in floats for x in part.view(np.uint32).reshape(blocks, -1, 2, lanes).transpose(2, 1, 0, 3)
        ]
        heading = [vectors[0] >> 16 | vectors[1]] if weights.heading == _SHORT_SCALES else vectors
        yield np.concatenate([*heading, words.reshape(*words.shape[:2], -1)], axis=2)


@proposes(MatMul)
def _candidates(b: Builder, problem: MatMul) -> Iterator[Candidate]:
    node, x = b.node, problem.x
    if node.kind not in ("Gemm", "MatMul") or problem.format is not FP32:
        return
    if not (weights := block_weights(b, node.inputs[1], bool(node.attrs.get("transB")))):
        return
    depth, columns = weights.quants.shape
    if x.quantized and _is_in_blocks(node):  # the model has rounded its rows already, so one pass is exact
        yield Candidate("block-gemm", Estimate(depth / 3), partial(_lower, b, problem, weights, 1))
    elif (compute := _COSTS.get((b.isa.dot, weights.bits))) and weights.quants.size >= _FEWEST_WEIGHTS:
        rows = max(b.estimate(sizes.product(problem.shape[:-1]), 1), Estimate(1))
        compute = _UNPACKED_COST if b.isa.name == "avx2" and rows >= _UNPACKING_ROWS else compute
        each = (
            max(Estimate(compute), Estimate(b.isa.weight_cost * weights.bits / 32) / rows) + _QUANTIZING_COST / columns
        )
        yield Candidate("block-gemm", depth * each, partial(_lower, b, problem, weights, 2))


def _is_in_blocks(product: Node) -> bool:
    """Whether its rows are int8 values with no zero point, and a scale for each block."""
    x, node = product.inputs[0], made_by(product.inputs[0], "DequantizeLinear")
    if not node or not x.rank or node.attrs.get("block_size") != BLOCK or any(node.inputs[2:]):
        return False
    is_along = node.attrs.get("axis", 1) % x.rank == x.rank - 1 and not product.attrs.get("transA")
    return is_along and node.inputs[0].dtype == I8


def _lower(b: Builder, problem: MatMul, weights: BlockWeights, passes: int) -> View:
    # See DOT_OF_ZEROS_COUNTS in c/dot.h.
    factor = 1 if weights.heading == _SCALES_AND_ZEROS else int(weights.shifts) + 128 * (b.isa.dot == "signed")
    count = sizes.product(problem.shape[:-1])
    rows = _rounded_rows(b, problem.x, factor) if passes == 1 else _rows_in_16_bits(b, problem.x, factor, count)
    result = b.empty(F32, (1, count, problem.shape[-1]))
    b.add_routine(BlockGemm(*rows, _panels(b, weights), weights, passes), result)
    return views.stored_in(result.element.detail, problem.shape)


def _rounded_rows(b: Builder, x: View, factor: int) -> tuple[Buffer, Buffer, Buffer]:
    """The quantized values, their scales, and each block's sum times the factor."""
    assert x.quantized
    (quants, _, scale), shape, place = (
        x.quantized,
        (*x.shape[:-1], x.shape[-1] // BLOCK),
        sizes.index("in block", BLOCK),
    )
    dense = views.stored_in(b.dense(quants), x.shape)
    starts = view(
        shape,
        lambda i: scalars.reduce("add", scalars.cast(dense[(*i[:-1], i[-1] * BLOCK + place)], I32), (place,)) * factor,
    )
    scales = b.dense(view(shape, lambda i: scale[(*i[:-1], i[-1] * BLOCK)]))
    return dense.element.detail, scales, b.store(starts, range(len(shape))).element.detail


def _rows_in_16_bits(b: Builder, x: View, factor: int, rows: Dim) -> tuple[Buffer, Buffer, Buffer]:
    """`rows` is the GEMM's own count, which decides the layout."""
    blocks = rows * (x.shape[-1] // BLOCK)
    quants, scales, starts = b.empty(I8, (blocks, 2 * BLOCK)), b.empty(F32, (blocks,)), b.empty(I32, (blocks,))
    for written in (scales, starts):
        reserve(b, written.element.detail)
    arguments = scales, starts, x, factor, rows
    call(b, "quantize_block", quants, blocks, blocks * BLOCK, *arguments, header=BlockGemm.header)
    return quants.element.detail, scales.element.detail, starts.element.detail


def unpack_columns(b: Builder, weights: BlockWeights, checked: View) -> View | None:
    """[*indices, depth]"""
    if weights.heading == _SCALES_AND_ZEROS:
        return None
    count, depth, panels = sizes.product(checked.shape), len(weights.quants), _panels(b, weights)
    form = weights.bits, weights.heading, int(weights.shifts), len(weights.scales)
    arguments = views.stored_in(panels, (panels.count,)), checked, *form
    result = b.empty(F32, (*checked.shape, depth))
    return call(b, "unpack_column", result, count, count * depth * 8, *arguments, header=BlockGemm.header)
