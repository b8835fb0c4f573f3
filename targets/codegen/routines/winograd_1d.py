"""Winograd's F(4, r) along the last axis, for filters of any length and dilation. c/winograd_1d.h has the method."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from ilc.passes.ir import sizes
from ilc.passes.ir.estimates import Estimate
from ilc.passes.ir.graph import Array
from ilc.passes.ir.sizes import Dim
from ilc.targets.codegen.emit.callbacks import TASKS, call_text, gemm_callbacks
from ilc.targets.codegen.emit.function import Context, Function
from ilc.targets.codegen.ir import views
from ilc.targets.codegen.ir.builder import Builder
from ilc.targets.codegen.ir.formats import FP32, Format
from ilc.targets.codegen.ir.program import Rows, Scratch, Store
from ilc.targets.codegen.ir.scalars import Buffer, extent
from ilc.targets.codegen.ir.views import View
from ilc.targets.codegen.routines.selector import Candidate, Convolution, proposes
from ilc.targets.codegen.routines.shared.microkernel import sum_cost
from ilc.targets.codegen.routines.shared.rounding import int16_cost
from ilc.targets.codegen.routines.shared.windows import add_image_routine, output_pixels
from ilc.targets.codegen.routines.shared.winograd_filters import at_points, pack_filters
from ilc.targets.codegen.routines.winograd import CAVEAT, float_formats

_OUTPUTS = 4  # of a tile, as in c/winograd_1d.h
_POINTS = (0, 1, -1, 0.5, -2, 2, -0.5)
_LARGEST_DILATION = 32  # a task has a tile for each phase
_TRANSFORM_COST, _OVERHEAD = 8, 1.1  # as in winograd.py


@dataclass(frozen=True)
class Winograd1d:
    rows: Rows  # by line, tile and point
    panels: Buffer
    taps: int  # of one piece of the filter
    pieces: int
    dilation: int
    length: Dim  # of a line of the output
    format: Format
    units: Buffer | None  # of SCALED_INT16

    header = "winograd_1d.h"

    @property
    def name(self) -> str:
        return "integer " * self.format.is_integer + "winograd"

    def reads(self) -> list[Buffer]:
        return [*self.rows.reads(), self.panels, *filter(None, [self.units])]

    def operations(self, store: Store) -> Dim:
        return 2 * sizes.product(store.shape) * self.rows.taps * self.pieces * self.rows.length // _OUTPUTS

    def scratch(self) -> Scratch:
        return Scratch("winograd_1d_scratch", (self.rows.taps, self.pieces, self.dilation, self.rows.length))

    def microkernel_columns(self, store: Store) -> list[Dim | None]:
        return [store.shape[2]]

    def c_text(self, store: Store, context: Context) -> str:
        points = _POINTS[: _OUTPUTS + self.taps - 2]
        into = [*([*polyfromroots([q for q in points if q != p]), 0] for p in points), polyfromroots(points)]
        out_of = [[*(p**n for p in points), n == _OUTPUTS - 1] for n in range(_OUTPUTS)]
        tables = (np.array(x, float).tolist() for x in (into, out_of))
        form = str([self.format.number, len(into), self.pieces, self.dilation, *tables]).translate(
            str.maketrans("[]", "{}")
        )
        tasks = Function(context)
        tasks.line(f"static const line_form form = {form};")
        tasks.line("line_tasks(&form, context, begin, end, scratch);")
        fields: dict[str, Buffer | Dim] = {
            "lines": extent(self.rows.counters[0]),
            "length": self.length,
            "channels": self.rows.length,
            "columns": store.shape[2],
            "dilation": self.dilation,
            "depth": self.rows.taps * self.pieces * self.rows.length // self.format.per_word,
        }
        fields |= {"units": self.units} if self.units else {}
        callbacks = gemm_callbacks(self.rows, self.panels, 0, store, context) | {"tasks": tasks.text(TASKS)}
        return call_text("run_winograd_1d", "line_convolution", context, fields, callbacks)


@proposes(Convolution)
def _candidates(b: Builder, problem: Convolution) -> Iterator[Candidate]:
    (*leading, along), weights = problem.windows, problem.w.constant
    is_along = along.kernel > 1 and along.stride == 1 and along.dilation <= _LARGEST_DILATION
    if not is_along or any((each.kernel, each.stride, each.before, each.after) != (1, 1, 0, 0) for each in leading):
        return
    if weights is None or problem.groups > 1:
        return
    taps, pieces = (along.kernel, 1) if along.kernel <= 5 else (_OUTPUTS, -(-along.kernel // _OUTPUTS))
    tiles = max(output_pixels(b) / _OUTPUTS, Estimate(1))
    for format, suffix in float_formats(b, problem, weights).items():
        if format is FP32:
            each = sum_cost(b.isa, FP32, pieces, problem.channels, tiles)
        else:  # the pieces share the rounding of a row
            each = pieces * int16_cost(b, 1, problem.channels, tiles, pieces * len(weights))
        each += _TRANSFORM_COST * (problem.channels / len(weights) + 1)
        lower = partial(_lower, b, problem, weights, format, taps, pieces)
        cost = each * (_OVERHEAD * (_OUTPUTS + taps - 1) / _OUTPUTS)
        yield Candidate(f"winograd-1d{suffix}", cost, lower, CAVEAT, format is not FP32)


def _lower(b: Builder, problem: Convolution, weights: Array, format: Format, taps: int, pieces: int) -> View:
    x, along, lines = b.contiguous(problem.x, 1), problem.windows[-1], (b.shape[0], *b.shape[2:-1])
    tiles = (sizes.ceil_divide(along.count, _OUTPUTS * along.dilation) + pieces - 1) * along.dilation
    line, tile, point = counters = tuple(map(b.counter, (sizes.product(lines), tiles, _OUTPUTS + taps - 1)))
    source = along.position(tile % along.dilation, tile // along.dilation * _OUTPUTS + point)
    image, *places = views.unflatten(line, lines)
    start, zeros = x[(image, 0, *places, source)], b.filled(problem.channels, problem.padding)
    rows = Rows(counters, problem.channels, start.detail, start.indices[0], (source, along.size - 1 - source), zeros)
    # [point, piece, tap]. The last piece may be short.
    transform = np.einsum("pt,qr->pqrt", at_points(_POINTS[: _OUTPUTS + taps - 2], taps), np.eye(pieces))
    transform = transform.reshape(-1, pieces, pieces * taps)[..., : along.kernel]
    panels, units = pack_filters(b, format, transform, weights.reshape(*weights.shape[:2], -1).T)
    return add_image_routine(b, Winograd1d(rows, panels, taps, pieces, along.dilation, along.count, format, units))
