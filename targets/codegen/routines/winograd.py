"""Winograd's F(2, 3) and F(4, 3), for 3 x 3 convolutions. On int8 it is exact: see c/winograd_int8.h."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np

from ilc.passes.ir.estimates import Estimate
from ilc.passes.ir.graph import Array
from ilc.passes.ir.sizes import Dim, Shape
from ilc.targets.codegen.emit.callbacks import call_text, gemm_callbacks
from ilc.targets.codegen.emit.function import Context
from ilc.targets.codegen.ir.builder import Builder
from ilc.targets.codegen.ir.formats import FP32, INT8, INT16, SCALED_INT16, Format
from ilc.targets.codegen.ir.program import Rows, Scratch, Store
from ilc.targets.codegen.ir.scalars import Buffer, extent
from ilc.targets.codegen.ir.views import View
from ilc.targets.codegen.routines.selector import Candidate, Convolution, proposes
from ilc.targets.codegen.routines.shared.microkernel import sum_cost
from ilc.targets.codegen.routines.shared.panels import pack_panels
from ilc.targets.codegen.routines.shared.patches import patch_fields, patch_rows
from ilc.targets.codegen.routines.shared.rounding import int16_cost, may_round
from ilc.targets.codegen.routines.shared.windows import add_image_routine, output_pixels
from ilc.targets.codegen.routines.shared.winograd_filters import at_points, pack_filters

# As in c/winograd.h. Those for 4 x 4 are nearer 1 than the usual 1 and 2, so that their powers round less.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
# In multiply-adds: moving one value into or out of the domain; and on int8, moving a word of a filter, which is done
# for each macrotile. Those for int8 were fitted on a Skylake core, to layers of 7 to 56 pixels a side.
_TRANSFORM_COST, _FILTER_COST = 10, 10
_MACROTILE = 24  # rectangles: see `run_winograd`
# It takes this much longer than its arithmetic says, beside a GEMM.
_OVERHEAD = 1.25
_LARGEST_INTEGER_SUM = 2**25  # see c/winograd_int8.h
_FEWEST_CHANNELS, _FEW_VALUES = 16, 32
CAVEAT = "Winograd's algorithm rounds differently, so first try --direct."


@dataclass(frozen=True)
class Winograd:
    rows: Rows
    panels: Buffer
    format: Format
    image: Shape  # the output's height and width
    side: int  # of a rectangle
    units: Buffer | None = None  # of SCALED_INT16

    header = "winograd.h"

    @property
    def name(self) -> str:
        return "integer " * self.format.is_integer + "winograd"

    def reads(self) -> list[Buffer]:
        return [*self.rows.reads(), self.panels, *filter(None, [self.units])]

    def operations(self, store: Store) -> Dim:
        channels = self.rows.length * (2 if self.format is INT16 else 1)
        return 2 * extent(self.rows.counters[1]) * self.rows.taps * channels * store.shape[0] * store.shape[2]

    def scratch(self) -> Scratch:
        return Scratch("winograd_scratch", (self.rows.taps, self.rows.length, self.format.number))

    def microkernel_columns(self, store: Store) -> list[Dim | None]:
        return [store.shape[2]]

    def c_text(self, store: Store, context: Context) -> str:
        offset = self.rows.counters[0] * (self.panels.count // store.shape[0])
        callbacks = gemm_callbacks(self.rows, self.panels, offset, store, context)
        fields = patch_fields(self.rows, self.image, (self.side, self.side), self.format, store)
        own = {"compute": f"winograd_{self.format.microkernel}_{self.side}"} | (
            {"units": self.units} if self.units else {}
        )
        return call_text("run_winograd", "patches", context, {**own, **fields}, callbacks)


@proposes(Convolution)
def _candidates(b: Builder, problem: Convolution) -> Iterator[Candidate]:
    weights, channels = problem.w.constant, problem.channels
    fits = [(each.kernel, each.stride, each.dilation) for each in problem.windows] == [(3, 1, 1)] * 2
    if not fits or weights is None or not _is_wide(b, problem, weights):
        return
    for (format, suffix), side in product(float_formats(b, problem, weights).items(), _POINTS):
        lower = partial(_lower, b, problem, weights, format, side)
        yield Candidate(f"winograd-{side}{suffix}", _cost(b, problem, format, side), lower, CAVEAT, format is not FP32)
    fills_words = b.isa.multiplies_int16 and channels % 2 == 0 and channels >= 2 * b.isa.lanes
    if problem.format is INT8 and problem.groups == 1 and fills_words and _largest_sum(weights) < _LARGEST_INTEGER_SUM:
        yield Candidate("winograd-4", _cost(b, problem, INT16, 4), partial(_lower_int8, b, problem, weights))


def _is_wide(b: Builder, problem: Convolution, weights: Array) -> bool:
    return b.choices.winograd and min(len(weights) // problem.groups, problem.channels) >= _FEWEST_CHANNELS


def float_formats(b: Builder, problem: Convolution, weights: Array) -> dict[Format, str]:
    """In which floats may be transformed, which changes their rounding. Each has its candidates' suffix."""
    if not (problem.format is FP32 and _is_wide(b, problem, weights) and np.isfinite(weights).all()):
        return {}
    in_int16 = {SCALED_INT16: "-int16"} if may_round(b, FP32, weights, problem.channels) else {}
    return {} if _is_designed(weights) else {FP32: ""} | in_int16


def _cost(b: Builder, problem: Convolution, format: Format, side: int) -> Estimate:
    """Larger rectangles save more arithmetic, but have more weights and more overhang."""
    count, words = max(output_pixels(b, side), Estimate(1)), problem.channels / format.per_word
    features = problem.features // problem.groups
    each = _TRANSFORM_COST * (Estimate(problem.channels) / b.estimate(features) + 1)
    if format is SCALED_INT16:
        each += int16_cost(b, 1, problem.channels, count, features)
    else:
        each += sum_cost(b.isa, format, 1, words, count)
    if format is INT16:
        each += max(Estimate(1), count / _MACROTILE) / count * words * _FILTER_COST
    return _OVERHEAD * (side + 2) ** 2 * each * count / max(output_pixels(b), Estimate(1))


def _is_designed(weights: Array) -> bool:
    """Masks, counts and box filters have few values, and what reads them may rely on exact sums and exact zeros."""
    return len(np.unique(np.abs(weights))) <= _FEW_VALUES or np.array_equal(weights, np.round(weights))


def _largest_sum(weights: Array) -> int:
    return 255 * int(max(np.maximum(sign * weights.astype(np.int16), 0).sum((1, 2, 3)).max() for sign in (1, -1)))


def _lower(b: Builder, problem: Convolution, weights: Array, format: Format, side: int) -> View:
    along, by_tap = at_points(_POINTS[side], 3), weights.reshape(*weights.shape[:2], 9).T
    panels, units = pack_filters(b, format, np.kron(along, along)[:, None], by_tap, problem.groups)
    rows = patch_rows(b, problem, (side, side), problem.groups)
    return add_image_routine(b, Winograd(rows, panels, format, b.shape[2:], side, units), problem.groups)


def _lower_int8(b: Builder, problem: Convolution, weights: Array) -> View:
    """The filters are stored as they are, with two channels together."""
    features, words = len(weights), problem.channels // 2
    pairs = np.ascontiguousarray(weights.reshape(features, words, 2, 9).transpose(1, 3, 0, 2))
    panels = pack_panels(b, b.constant(pairs.view(np.int16).reshape(1, -1, features)))
    rows = replace(patch_rows(b, problem, (4, 4)), length=words)
    return add_image_routine(b, Winograd(rows, panels, INT16, b.shape[2:], 4))
