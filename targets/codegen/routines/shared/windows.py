"""What convolutions and pooling share: where a window reads, and results in NHWC."""

import math
from collections.abc import Callable, Sequence

from ilc.passes.ir import sizes
from ilc.passes.ir.estimates import Estimate
from ilc.passes.ir.parameters import Window
from ilc.passes.ir.sizes import Dim, Shape
from ilc.targets.codegen.ir import views
from ilc.targets.codegen.ir.builder import Builder
from ilc.targets.codegen.ir.program import Routine, Sweep
from ilc.targets.codegen.ir.views import Index, View

# From an output position and a tap to an input position, and the values that are all 0 or more where it exists.
Reach = Callable[[Index, Index], tuple[Shape, Shape]]
# For an input's side with no typical size. Networks shrink it by up to 32.
_USUAL_SIDE = 320


def nhwc(rank: int) -> list[int]:
    """The order of the axes in memory, for any number of sides."""
    return [0, *range(2, rank), 1]


def forward(windows: Sequence[Window], place: Index, tap: Index) -> tuple[Shape, Shape]:
    source = tuple(map(Window.position, windows, place, tap))
    inside: list[Dim] = []
    for window, position in zip(windows, source, strict=True):
        inside += [position] * (window.before != 0) + [window.size - 1 - position] * window.may_overhang
    return source, tuple(inside)


def backward(windows: Sequence[Window], place: Index, tap: Index) -> tuple[Shape, Shape]:
    """For a ConvTranspose."""
    source: list[Dim] = []
    inside: list[Dim] = []
    for window, position, step in zip(windows, place, tap, strict=True):
        start = position - window.position(0, step)
        source.append(start // window.stride)
        inside += [start, -(start % window.stride), window.count - 1 - source[-1]]
    return tuple(source), tuple(inside)


def real_taps(window: Window) -> Dim:
    """Over all of the window's places, the taps that land on the input."""

    def places(tap: int) -> Dim:
        first, past = (sizes.ceil_divide(edge - window.position(0, tap), window.stride) for edge in (0, window.size))
        return sizes.maximum(sizes.minimum(past, window.count) - sizes.maximum(first, 0), 0)

    return sum(map(places, range(window.kernel)))


def output_pixels(b: Builder, side: int = 1) -> Estimate:
    """Of the node's result, or the squares of that side which cover them."""
    counts = (b.estimate(length, _USUAL_SIDE).ceil_divide(side) for length in b.shape[2:])
    return math.prod(counts, start=b.estimate(b.shape[0], otherwise=1))


def sweep_over(x: View, windows: Sequence[Window], image: Dim, y: Dim) -> Sweep | None:
    """If x is a whole NHWC image, and every line of the output reads some of it."""
    if len(windows) != 2 or x.element.op != "load" or x.element.detail.count != sizes.product(x.shape):
        return None
    down, is_whole = windows[0], views.stored_in(x.element.detail, x.shape, nhwc(4)).element is x.element
    reads_some = sizes.at_most(down.before + 1, down.span) and sizes.at_most(down.after + 1, down.span)
    sweep = Sweep(down, windows[1].count, x.shape[1] * x.shape[3], image * down.size + y)
    return sweep if is_whole and reads_some else None


def add_image_routine(b: Builder, routine: Routine, groups: int = 1) -> View:
    """Adds a convolution with a batch for each group, a row for each pixel and a column for each feature."""
    assert routine.format
    images, features, *sides = b.shape
    result = b.empty(routine.format.sums, b.shape, nhwc(len(b.shape)))
    shape = groups, images * sizes.product(sides), features // groups
    b.add_routine(routine, views.stored_in(result.element.detail, shape, [1, 0, 2] if groups > 1 else None))
    return result
