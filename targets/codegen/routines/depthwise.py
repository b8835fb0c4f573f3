"""Depthwise convolution in two dimensions, a strip of pixels at a time; and the same for groups of a few channels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from ilc.passes.ir import sizes
from ilc.passes.ir.estimates import Estimate
from ilc.passes.ir.graph import Array
from ilc.passes.ir.sizes import Dim, Shape
from ilc.targets.codegen.emit.callbacks import NAME, call_text, gemm_callbacks, inline_epilogue
from ilc.targets.codegen.emit.function import Context, Function
from ilc.targets.codegen.ir.builder import Builder
from ilc.targets.codegen.ir.formats import FP32, INT8, INT8_AS_FP32, Format
from ilc.targets.codegen.ir.program import Rows, Scratch, Store
from ilc.targets.codegen.ir.scalars import F32, Buffer
from ilc.targets.codegen.ir.views import View
from ilc.targets.codegen.routines.selector import Candidate, Convolution, proposes
from ilc.targets.codegen.routines.shared.panels import pack_panels
from ilc.targets.codegen.routines.shared.patches import patch_fields, patch_rows
from ilc.targets.codegen.routines.shared.windows import add_image_routine

_STRIPS, _WIDEST_WINDOW, _LARGEST_DILATION = (8, 7, 6, 5, 4), 7, 4
_LARGEST_GROUP = 32
# Of a multiply-add, by stride. At 2 each input serves half as many. Fitted on ResNeXt's layers, on Zen 3.
_TERM_COSTS = {1: 1.2, 2: 2.2}
_EXACT_TERMS = 256  # of int8, in a float32 sum
_FORMATS: dict[Format | None, Format] = {FP32: FP32, INT8: INT8_AS_FP32}


@dataclass(frozen=True)
class Depthwise:
    rows: Rows
    weights: Buffer  # by vector of features, line, channel of the group, column and lane
    format: Format
    image: Shape  # the output's height and width
    strip: int  # pixels
    window: tuple[int, int]
    step: int  # along the width, as is the next
    dilation: int
    group: int  # its channels

    header = "depthwise.h"

    @property
    def name(self) -> str:
        return "integer " * self.format.is_integer + ("depthwise" if self.group == 1 else "grouped convolution")

    def reads(self) -> list[Buffer]:
        return [*self.rows.reads(), self.weights]

    def operations(self, store: Store) -> Dim:
        return 2 * sizes.product((*store.shape, *self.window, self.group))

    def scratch(self) -> Scratch:
        return Scratch("depthwise_scratch", (self.rows.taps,))

    def microkernel_columns(self, store: Store) -> list[Dim | None]:
        return []

    def c_text(self, store: Store, context: Context) -> str:
        callbacks, compute = gemm_callbacks(self.rows, self.weights, 0, store, context), Function(context)
        form = int(self.format.is_integer), *self.window, self.step, self.dilation, self.strip, self.group
        fixed = f"(strip_form){{{', '.join(map(str, form))}}}, {NAME}_settle"
        compute.line(f"depthwise_macrotile({fixed}, p, where.row, where.rows, scratch);")
        signature = f"void {NAME}_compute(const patches *p, tile where, void *scratch)"
        callbacks["compute"] = inline_epilogue(store, context) + compute.text(signature)
        fields = patch_fields(self.rows, self.image, (1, self.strip), self.format, store)
        return call_text("run_depthwise", "patches", context, fields, callbacks)


@proposes(Convolution)
def _candidates(b: Builder, problem: Convolution) -> Iterator[Candidate]:
    windows, weights, format = problem.windows, problem.w.constant, _FORMATS.get(problem.format)
    fits = len(windows) == 2 and all(
        each.dilation <= _LARGEST_DILATION and each.kernel <= _WIDEST_WINDOW for each in windows
    )
    fits = fits and windows[1].stride in _TERM_COSTS
    if format and fits and weights is not None and _fills_vectors(b, problem, format):
        cost = Estimate(weights[0].size * _TERM_COSTS[windows[1].stride])
        yield Candidate("depthwise", cost, partial(_lower, b, problem, weights, format))


def _fills_vectors(b: Builder, problem: Convolution, format: Format) -> bool:
    """A vector of features must hold whole groups, or lie within one."""
    group, lanes = problem.channels, b.isa.lanes
    if problem.groups == 1 or problem.features != problem.groups * group or problem.groups * group < lanes:
        return False
    if format.is_integer:
        is_exact = group * math.prod(each.kernel for each in problem.windows) <= _EXACT_TERMS
        return is_exact and lanes % (2 * group) == 0  # with a whole vector of features, an integer GEMM is faster
    return lanes % group == 0 or (group % lanes == 0 and group <= _LARGEST_GROUP)


def _lower(b: Builder, problem: Convolution, weights: Array, format: Format) -> View:
    (down, across), lanes = problem.windows, b.isa.lanes
    strip = min(_STRIPS, key=lambda length: b.estimate(across.count).ceil_divide(length) * (length + 2))
    starts = np.minimum(range(0, len(weights), lanes), len(weights) - lanes)
    by_term = weights[np.add.outer(starts, np.arange(lanes)).ravel()].transpose(2, 1, 3, 0).astype(F32)
    packed = pack_panels(b, b.constant(by_term.reshape(1, -1, len(starts) * lanes)), lanes)
    rows = patch_rows(b, problem, (1, strip))
    form = strip, (down.kernel, across.kernel), across.stride, across.dilation, problem.channels
    return add_image_routine(b, Depthwise(rows, packed, format, b.shape[2:], *form))
