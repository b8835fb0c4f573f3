"""What the routines that call c/microkernel.h share: its cost and its rows of words."""

from collections.abc import Callable

from ilc.passes.ir import sizes
from ilc.passes.ir.estimates import Estimate
from ilc.passes.ir.sizes import Dim, Shape
from ilc.targets.codegen.ir import views
from ilc.targets.codegen.ir.builder import Builder
from ilc.targets.codegen.ir.formats import INT8, Format
from ilc.targets.codegen.ir.program import Rows
from ilc.targets.codegen.ir.scalars import U8
from ilc.targets.codegen.ir.views import View
from ilc.targets.codegen.isa import Isa

# A run of int8 is read in whole words, so up to this many more bytes are touched. They meet weights of zero.
SPARE_BYTES = 3
# In multiply-adds: starting and ending one run.
RUN_COST = 4
# Of one word, by `Isa.dot`. VNNI's are fitted on Zen 4, where multiplying costs more than adding.
_WORD_COSTS = {"int16": {"vnni": 1.6}, "int8": {"vnni": 1.7, "signed": 1.7, "pairs": 2.5}}


def sum_cost(isa: Isa, format: Format, runs: int, words: float | Estimate, rows: Estimate) -> Estimate:
    """Of one sum over runs of `words` each, where `rows` sums share its weights."""
    if format.needs_dot:  # fitted with no terms for runs or for fetching. With no dot instruction, each element counts
        return runs * words * Estimate(_WORD_COSTS[format.precision].get(isa.dot, format.per_word))
    rows = max(rows, Estimate(1))
    return runs * (words + RUN_COST) * max(rows, Estimate(isa.weight_cost)) / rows


def rounded_up(count: Dim, isa: Isa) -> Dim:
    return sizes.ceil_divide(count, isa.lanes) * isa.lanes


def readable_in_words(b: Builder, x: View, axis: int, run: Dim) -> View:
    """x contiguous along the axis, with room after it if its runs do not end on a word."""
    has_room = x.element.op == "load" and x.element.detail.spare >= SPARE_BYTES
    if x.dtype != U8 or run % INT8.per_word == 0 or has_room:
        return b.contiguous(x, axis)
    return b.padded(x, [(0, 0)] * x.rank, x.element, views.order_with_innermost(x, axis), SPARE_BYTES)


def rows_of(b: Builder, x: View, batches: Dim, count: Dim, index: Callable[[Dim, Dim], Shape]) -> Rows:
    """The runs along x's last axis, at `index(batch, row)` in the others."""
    counters = (b.counter(batches), b.counter(count))
    start = readable_in_words(b, x, -1, x.shape[-1])[(*index(*counters), 0)]
    return Rows(counters, x.shape[-1], start.detail, start.indices[0])


def paired_channels(channels: int, format: Format | None, isa: Isa) -> int:
    """With one of zeros if need be. The quantizer bounds weights in pairs of channels, so none may span two taps."""
    return channels + channels % 2 * (isa.dot == "pairs" and format is INT8)
