"""GEMM, for MatMul; and indirect GEMM, for convolutions, whose rows are read through pointers with no im2col."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ilc.passes.ir import sizes
from ilc.passes.ir.estimates import Estimate
from ilc.passes.ir.parameters import Window
from ilc.passes.ir.sizes import Dim, Shape
from ilc.targets.codegen.emit.callbacks import NAME, call_text, gemm_callbacks, inline_epilogue
from ilc.targets.codegen.emit.function import Context, Function
from ilc.targets.codegen.ir import views
from ilc.targets.codegen.ir.builder import Builder
from ilc.targets.codegen.ir.formats import (
    FP32,
    INT8,
    MIXED_INT8,
    SCALED_INT16,
    Format,
    as_words,
    is_widened,
    schedules_of,
    words_in,
)
from ilc.targets.codegen.ir.program import Rows, Scratch, Store
from ilc.targets.codegen.ir.scalars import F32, Buffer, Expr
from ilc.targets.codegen.ir.views import View, view
from ilc.targets.codegen.routines.loops import convolve_in_loops
from ilc.targets.codegen.routines.selector import Candidate, Convolution, MatMul, proposes
from ilc.targets.codegen.routines.shared.microkernel import (
    SPARE_BYTES,
    paired_channels,
    readable_in_words,
    rounded_up,
    rows_of,
    sum_cost,
)
from ilc.targets.codegen.routines.shared.panels import pack_panels
from ilc.targets.codegen.routines.shared.rounding import int16_cost, may_round, round_weights
from ilc.targets.codegen.routines.shared.windows import Reach, forward, nhwc, output_pixels, real_taps, sweep_over

# Fewer would not repay the time to compile a microkernel of their own.
_MANY_ROWS = 100
# Under this many channels a tap is too short a run, so a whole line of the filter is one.
FEW_CHANNELS = 16
# In vector instructions: what a group spends on finding a run and starting on it, however few features then share it.
_GROUP_RUN_COST = 20


@dataclass(frozen=True)
class Gemm:
    """For each batch, the rows times a matrix that is packed in panels from `offset` on."""

    rows: Rows
    panels: Buffer
    offset: Dim
    format: Format
    is_shallow: bool  # its sums are so short that the epilogue is worth a microkernel of its own
    real_runs: Dim | None  # those that are no padding, if so many are that it looks for them
    turn: Dim | None  # of the loop in which it reads the same weights again and again
    length: Dim  # of each run as it lies: in floats if it rounds them, and otherwise in words
    room: Dim  # for its copy of each run, if it rounds or widens them
    schedules: Buffer | None  # of MIXED_INT8

    header = "gemm.h"

    @property
    def name(self) -> str:
        return "integer " * self.format.is_integer + "product"

    def reads(self) -> list[Buffer]:
        return [*self.rows.reads(), self.panels, *filter(None, [self.schedules])]

    def operations(self, store: Store) -> Dim:
        runs = store.shape[1] * self.rows.taps if self.real_runs is None else self.real_runs
        return 2 * store.shape[0] * runs * store.shape[2] * self.rows.length * self.format.per_word

    def scratch(self) -> Scratch:
        return Scratch("gemm_scratch", (self.rows.taps, self.room))

    def microkernel_columns(self, store: Store) -> list[Dim | None]:
        return [store.shape[2]]

    def c_text(self, store: Store, context: Context) -> str:
        callbacks = gemm_callbacks(self.rows, self.panels, self.offset, store, context)
        microkernel = self.format.microkernel
        if self.is_shallow:
            whole = Function(context)
            whole.line(f"settle_rows({microkernel.upper()}, {store.shape[2]}, {NAME}_settle, job, t, batch, row);")
            signature = f"void {NAME}_settle_rows(const job *job, const tile_gemm *t, i64 batch, i64 row)"
            callbacks["settle_rows"] = inline_epilogue(store, context) + whole.text(signature)
        fields: dict[str, Buffer | Dim | str] = dict(zip(("batches", "rows", "columns"), store.shape, strict=True))
        fields |= {"taps": self.rows.taps, "depth": self.rows.length}
        copy = "round_rows" if self.format is SCALED_INT16 else "widen_rows"
        fields |= {"copy": copy, "length": self.length, "room": self.room} if self.room else {}
        if self.real_runs is not None and self.rows.zeros:
            fields |= {"zeros": self.rows.zeros, "skipping": "multiply_real_rows"}
        fields |= {"schedules": self.schedules} if self.schedules else {}
        fields |= {} if self.turn is None else {"is_repeated": 1, "turn": self.turn, "gemv": "repeated_gemv_tasks"}
        return call_text("run_gemm", "gemm", context, {"multiply": f"multiply_{microkernel}", **fields}, callbacks)


def _multiply(
    b: Builder,
    format: Format,
    rows: Rows,
    matrices: View,
    which: Callable[[Dim], Dim],
    result: View,
    real_runs: Dim | None = None,
) -> None:
    """result[batch] = rows[batch] @ matrices[which(batch)]"""
    length, units, schedules = rows.length, None, None
    if format.per_word > 1:
        weights, run = matrices.constant, b.proven(rows.length, "its depth")
        assert weights is not None, "only float32 is packed as the model runs"
        if format is SCALED_INT16:
            matrices, units = round_weights(b, weights, run)
        else:
            is_one_run = format is INT8 and len(weights) == rows.taps == 1
            if is_one_run and (table := schedules_of(weights[0], b.isa)) is not None:
                format, schedules = MIXED_INT8, b.buffer(table.dtype, table.size, table)
            words, format = as_words(format, weights, run, b.isa)
            matrices = b.constant(words)
        rows = replace(rows, length=words_in(run, format, b.isa))
    length = length if units else rows.length
    room = rounded_up(rows.length * (1 if units else 2 * is_widened(format, b.isa)), b.isa)
    depth, columns = matrices.shape[1:]
    is_shallow = (
        isinstance(columns, int)
        and sizes.at_most(depth, b.isa.shallow_depth)
        and b.estimate(result.shape[1], 1) >= _MANY_ROWS
    )
    panels, each = pack_panels(b, matrices), depth * rounded_up(columns, b.isa)
    offset, turn = which(rows.counters[0]) * each, b.turn if panels.is_constant else None
    routine = Gemm(rows, panels, offset, format, is_shallow, real_runs, turn, length, room, schedules)
    b.add_routine(routine, result, units and view(result.shape, lambda i: units[which(i[0]), i[2]]))


@proposes(MatMul)
def _for_matmul(b: Builder, problem: MatMul) -> Iterator[Candidate]:
    if format := problem.format:
        words, rows = b.estimate(problem.y.shape[-2]) / format.per_word, sizes.product(problem.shape[:-1])
        cost = sum_cost(b.isa, format, 1, words, b.estimate(rows, otherwise=1))
        yield Candidate("gemm", cost, partial(_matmul, b, problem, format))
        if isinstance(depth := problem.y.shape[-2], int) and may_round(b, format, problem.y.constant, depth):
            cost = int16_cost(b, 1, depth, b.estimate(rows, otherwise=1), problem.shape[-1])
            yield Candidate("gemm-int16", cost, partial(_matmul, b, problem, SCALED_INT16), rounds=True)


def _matmul(b: Builder, problem: MatMul, format: Format) -> View:
    x, y, shape = problem.x, problem.y, problem.shape
    batch, stacked, (depth, columns) = shape[:-2], y.shape[:-2], y.shape[-2:]
    # With one matrix for the whole batch, the batch is just more rows.
    outer = len(batch) if sizes.product(stacked) != 1 else 0
    batches, count = sizes.product(shape[:outer]), sizes.product(shape[outer:-1])

    def index(item: Dim, row: Dim) -> Shape:
        *place, row = views.unflatten(item, shape[:outer]) + views.unflatten(row, shape[outer:-1])
        return (*views.broadcast_index(place, batch, x.shape[:-2]), row)

    def which(item: Dim) -> Dim:
        place = views.broadcast_index(views.unflatten(item, batch), batch, stacked)
        return sizes.recombine(views.flatten(place, stacked))

    result = b.empty(format.sums, (batches, count, columns))
    matrices = views.reshaped(y, (sizes.product(stacked), depth, columns))
    _multiply(b, format, rows_of(b, x, batches, count, index), matrices, which, result)
    return views.stored_in(result.element.detail, shape)


def _joins_a_line(problem: Convolution) -> bool:
    last = problem.windows[-1]
    return problem.groups == 1 and problem.channels < FEW_CHANNELS and last.kernel > 1 and last.dilation == 1


def runs_of(b: Builder, problem: Convolution) -> tuple[int, int]:
    """How many runs a row of the indirect GEMM has, and the elements of each."""
    together = problem.windows[-1].kernel if _joins_a_line(problem) else 1
    run = paired_channels(problem.channels, problem.format, b.isa) * together
    return math.prod(window.kernel for window in problem.windows) // together, run


@proposes(Convolution)
def _for_convolution(b: Builder, problem: Convolution) -> Iterator[Candidate]:
    if not problem.is_depthwise:
        format, (runs, run) = problem.format or FP32, runs_of(b, problem)
        features = problem.features // problem.groups
        by_group = Estimate((problem.groups > 1) * runs * _GROUP_RUN_COST * b.isa.lanes) / max(
            b.estimate(features), Estimate(1)
        )
        cost = sum_cost(b.isa, format, runs, -(-run // format.per_word), output_pixels(b)) + by_group
        yield Candidate("gemm", cost, partial(_convolution, b, problem, problem.format))
        if may_round(b, problem.format, problem.w.constant, runs * run):
            cost = int16_cost(b, runs, run, output_pixels(b), features) + by_group
            yield Candidate("gemm-int16", cost, partial(_convolution, b, problem, SCALED_INT16), rounds=True)


def _convolution(b: Builder, problem: Convolution, format: Format | None) -> View:
    x, w, channels, groups, windows = problem.x, problem.w, problem.channels, problem.groups, [*problem.windows]
    taps = kernel = tuple(window.kernel for window in windows)
    last, run = windows[-1], channels
    if _joins_a_line(problem):
        odd = paired_channels(channels, problem.format, b.isa) - channels
        if odd and w.constant is not None:
            w, channels = b.constant(np.pad(w.constant, [(0, 0), (0, 1), *[(0, 0)] * len(kernel)])), channels + 1
        widths = [(0, 0), (0, odd), *[(0, 0)] * (x.rank - 3), (last.before, last.after)]
        x = b.padded(x, widths, problem.padding, nhwc(x.rank), SPARE_BYTES)
        windows[-1] = Window(x.shape[-1], 1, last.stride, 1, 0, 0, last.count)
        taps, run = (*kernel[:-1], 1), channels * last.kernel
    grouped = views.reshaped(w, (groups, problem.features // groups, channels, math.prod(kernel)))
    weights = views.reshaped(
        views.transposed(grouped, [0, 3, 2, 1]), (groups, channels * math.prod(kernel), problem.features // groups)
    )
    return indirect_gemm(b, format, x, weights, taps, run, partial(forward, windows), problem.padding, windows)


def indirect_gemm(
    b: Builder,
    format: Format | None,
    x: View,
    weights: View,
    taps: Shape,
    run: int,
    reach: Reach,
    padding: Expr,
    windows: Sequence[Window] = (),
) -> View:
    """`weights` is [group, tap and channel, feature]."""
    x = readable_in_words(b, x, 1, run)
    (groups, _, features), pixels = weights.shape, (b.shape[0], *b.shape[2:])
    group, row, *tap = counters = tuple(map(b.counter, (groups, sizes.product(pixels), *taps)))
    image, *place = views.unflatten(row, pixels)
    source, inside = reach(place, tap)
    start = x[(image, group * (x.shape[1] // groups), *source)]
    tested = tuple(value for value in inside if not sizes.at_most(0, value))
    rows = Rows(counters, run, start.detail, start.indices[0], tested)
    if not format:
        return convolve_in_loops(b, rows, weights)
    zeros = b.filled(run + SPARE_BYTES, padding) if tested else None
    rows = replace(rows, zeros=zeros, sweep=sweep_over(x, windows, image, source[0]))
    result = b.empty(format.sums, b.shape, nhwc(x.rank))
    by_group = views.stored_in(result.element.detail, (groups, sizes.product(pixels), features), [1, 0, 2])
    skips_padding = x.dtype == F32 and len(windows) > 1 and any(window.dilation > 2 for window in windows)
    real_runs = b.shape[0] * sizes.product(map(real_taps, windows)) if skips_padding else None
    _multiply(b, format, rows, weights, lambda g: g, by_group, real_runs)
    return result
