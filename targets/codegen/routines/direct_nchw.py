"""Direct convolution of an NCHW input with few channels, such as a network's first layer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from ilc.passes.ir import sizes
from ilc.passes.ir.estimates import Estimate
from ilc.passes.ir.graph import Array
from ilc.passes.ir.parameters import Window
from ilc.passes.ir.sizes import Dim
from ilc.targets.codegen.emit.callbacks import NAME, call_text, inline_epilogue, tile_function
from ilc.targets.codegen.emit.function import Context, Function
from ilc.targets.codegen.ir import scalars, views
from ilc.targets.codegen.ir.builder import Builder
from ilc.targets.codegen.ir.formats import INT16, Format, as_words, is_widened
from ilc.targets.codegen.ir.program import TILES, Scratch, Store, Sweep, tile_offset
from ilc.targets.codegen.ir.scalars import I32, Buffer, Expr, apply, cast, select
from ilc.targets.codegen.ir.views import View
from ilc.targets.codegen.isa import Isa
from ilc.targets.codegen.routines.gemm import FEW_CHANNELS, runs_of
from ilc.targets.codegen.routines.selector import Candidate, Convolution, proposes
from ilc.targets.codegen.routines.shared.microkernel import paired_channels, sum_cost
from ilc.targets.codegen.routines.shared.panels import pack_panels
from ilc.targets.codegen.routines.shared.windows import add_image_routine, output_pixels

# In words. The staged lines stay in the first-level cache, and every line of the output reads all the weights again.
_STAGED, _MOST_WEIGHTS = 6144, 32768
# A piece is one task, so threads could not share a line that came whole.
_MOST_TILES = 64
# With no padded copy and no pointers, it does this much more arithmetic in the time of an indirect GEMM.
_SPEEDUP = 1.15
# For a side with no typical size.
_LONG_SIDE = 1000


@dataclass(frozen=True)
class DirectNchw:
    """`stage` copies what it reads, by output line, plane and column."""

    stage: Store
    pad: Store  # the same for columns outside the input
    panels: Buffer
    format: Format
    along: Window  # of the last axis
    piece: int  # of a line, in pixels
    pitch: int  # the words of each plane that a piece needs
    sweep: Sweep | None

    header = "direct_nchw.h"

    @property
    def name(self) -> str:
        return "integer " * self.format.is_integer + "planar"

    @property
    def planes(self) -> Dim:
        return self.stage.shape[1]

    def reads(self) -> list[Buffer]:
        return [*self.stage.reads(), *self.pad.reads(), self.panels]

    def operations(self, store: Store) -> Dim:
        return 2 * sizes.product(store.shape) * self.planes * self.along.kernel * self.format.per_word

    def scratch(self) -> Scratch:
        return Scratch("direct_scratch", (self.planes * self.pitch,))

    def microkernel_columns(self, store: Store) -> list[Dim | None]:
        return []

    def c_text(self, store: Store, context: Context) -> str:
        along, (_, pixels, columns), compute = self.along, store.shape, Function(context)
        form = map(compute.size, (self.planes, self.pitch, along.kernel, along.stride, along.dilation, columns))
        settings = ", ".join([self.format.microkernel.upper(), *form, f"{NAME}_settle", f"{NAME}_finish"])
        weights = f"(const word *){compute.pointer(self.panels)}"
        compute.line(f"direct_piece((direct_form){{{settings}}}, job, {weights}, staged, pixel, count);")
        epilogues = inline_epilogue(store, context) + tile_function("finish", store, context)
        signature = f"void {NAME}_compute(const job *job, const word *staged, i64 pixel, i64 count)"
        callbacks = {
            "stage": tile_function("stage", self.stage, context),
            "pad": tile_function("pad", self.pad, context),
            "compute": epilogues + compute.text(signature),
        }
        fields = {
            "pixels": pixels,
            "width": along.count,
            "input_width": along.size,
            "step": along.stride,
            "before": along.before,
            "planes": self.planes,
            "pitch": self.pitch,
            "piece": self.piece,
            "work": self.planes * along.kernel * sizes.ceil_divide(columns, context.lanes),
        }
        return call_text("run_direct", "direct", context, fields, callbacks)


@dataclass(frozen=True)
class _Plan:
    format: Format
    terms: tuple[int, ...]  # the filter's sides but the last, and then its channels
    planes: int  # each holds a word of terms
    piece: int


@proposes(Convolution)
def _candidates(b: Builder, problem: Convolution) -> Iterator[Candidate]:
    (*leading, along), weights, format = problem.windows, problem.w.constant, problem.format
    is_narrow = problem.groups == 1 and problem.channels < FEW_CHANNELS
    if not (format and is_narrow and _is_nchw(problem.x)) or weights is None or not weights.size:
        return
    terms = (*(window.kernel for window in leading), paired_channels(problem.channels, format, b.isa))
    if is_widened(_packed(weights, format, terms, b.isa)[1], b.isa):
        format = INT16  # staging widens it
    planes = -(-math.prod(terms) // format.per_word)
    piece, depth = _piece(b, along, _STAGED // planes), planes * along.kernel
    width = max(b.estimate(along.count, _LONG_SIDE), Estimate(1))
    if (width <= piece or 2 * b.isa.tile_rows <= piece) and depth * len(weights) <= _MOST_WEIGHTS:
        # A line ends in a whole tile, and a word holds only one column.
        runs, overhang = runs_of(b, problem)[0], width.ceil_divide(b.isa.tile_rows) * b.isa.tile_rows / width
        cost = sum_cost(b.isa, format, runs, depth / runs, output_pixels(b)) * overhang / _SPEEDUP
        yield Candidate("direct-nchw", cost, partial(_lower, b, problem, weights, _Plan(format, terms, planes, piece)))


def _lower(b: Builder, problem: Convolution, weights: Array, plan: _Plan) -> View:
    (*leading, along), per_word = problem.windows, plan.format.per_word
    x, lines = b.evaluated(problem.x), (b.shape[0], *b.shape[2:-1])
    line, plane, column = counters = tuple(map(b.counter, (sizes.product(lines), plan.planes, along.size)))
    image, *places = views.unflatten(line, lines)

    def term(number: Dim) -> Expr:
        """What only fills up a word meets weights of zero, so it may be any value."""
        *taps, channel = views.unflatten(sizes.minimum(number, math.prod(plan.terms) - 1), plan.terms)
        source = list(map(Window.position, leading, places, taps))
        inside = [value for window, at in zip(leading, source, strict=True) for value in (at, window.size - 1 - at)]
        nearest = [sizes.clamp(at, 0, window.size - 1) for window, at in zip(leading, source, strict=True)]
        found = x[(image, sizes.minimum(channel, x.shape[1] - 1), *nearest, column)]
        return select(scalars.not_negative(*inside), found, problem.padding)

    def staged(parts: Sequence[Expr]) -> Store:
        word = _word(parts)
        return Store(counters, TILES[word.dtype], tile_offset(plane, column), word)

    words, format = _packed(weights, plan.format, plan.terms, b.isa)
    routine = DirectNchw(
        staged([term(plane * per_word + n) for n in range(per_word)]),
        staged([problem.padding] * per_word),
        pack_panels(b, b.constant(words)),
        format,
        along,
        plan.piece,
        -(-((plan.piece - 1) * along.stride + along.span) // b.isa.lanes) * b.isa.lanes,
        Sweep(leading[0], along.count, x.shape[1] * along.size) if len(leading) == 1 else None,
    )
    return add_image_routine(b, routine)


def _is_nchw(x: View) -> bool:
    """In NHWC a line of the filter is already one run, and staging would have to gather it."""
    return x.shape[-1] != 1 and views.memory_order(x)[-1] == x.rank - 1


def _piece(b: Builder, along: Window, room: int) -> int:
    """In pixels: an even part of the longest line, in whole tiles, that `room` words of a plane serve. It may be 0."""
    most = min(((room - along.span) // along.stride + 1) // b.isa.tile_rows, _MOST_TILES)
    tiles = -(-sizes.bounds(along.count)[1] // b.isa.tile_rows)
    return math.ceil(tiles / math.ceil(tiles / most)) * b.isa.tile_rows if most > 0 else 0


def _word(parts: Sequence[Expr]) -> Expr:
    if len(parts) == 1:
        return parts[0]
    shifted = (apply("shift_left", cast(part, I32), 32 // len(parts) * n) for n, part in enumerate(parts))
    return reduce(partial(apply, "or"), shifted)


def _packed(weights: Array, format: Format, terms: Sequence[int], isa: Isa) -> tuple[Array, Format]:
    """As words [1, plane and tap, feature]."""
    features, window, per_word = len(weights), weights.shape[-1], format.per_word
    planes = -(-math.prod(terms) // per_word)
    widened = np.pad(weights, [(0, 0), (0, terms[-1] - weights.shape[1]), *[(0, 0)] * (weights.ndim - 2)])
    by_term = np.moveaxis(widened, (1, 0), (-3, -1)).reshape(-1, window, features)
    by_term = np.pad(by_term, [(0, planes * per_word - len(by_term)), (0, 0), (0, 0)])
    grouped = by_term.reshape(planes, per_word, window, features).swapaxes(1, 2)
    return as_words(format, grouped.reshape(1, -1, features), per_word, isa)
