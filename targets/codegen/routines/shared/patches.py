"""What Winograd and depthwise convolutions share: each makes a rectangle of pixels from a patch. See c/patches.h."""

from ilc.passes.ir import sizes
from ilc.passes.ir.sizes import Dim, Shape
from ilc.targets.codegen.ir import views
from ilc.targets.codegen.ir.builder import Builder
from ilc.targets.codegen.ir.formats import Format
from ilc.targets.codegen.ir.program import Rows, Store
from ilc.targets.codegen.ir.scalars import I32
from ilc.targets.codegen.routines.selector import Convolution
from ilc.targets.codegen.routines.shared.windows import sweep_over


def patch_rows(b: Builder, problem: Convolution, rectangle: tuple[int, int], groups: int = 1) -> Rows:
    """A batch for each group, and a row for each rectangle of the output, whose taps are the pixels of its patch."""
    x, windows = problem.x, problem.windows
    counts = [sizes.ceil_divide(window.count, side) for window, side in zip(windows, rectangle, strict=True)]
    # A side of one pixel reads only its own taps. A longer one reads every pixel that it spans.
    steps = [window.dilation if side == 1 else 1 for window, side in zip(windows, rectangle, strict=True)]
    spans = [
        ((side - 1) * w.stride + w.span - 1) // step + 1
        for w, side, step in zip(windows, rectangle, steps, strict=True)
    ]
    group, number, *taps = counters = tuple(map(b.counter, (groups, x.shape[0] * sizes.product(counts), *spans)))
    image, *places = views.unflatten(number, (x.shape[0], *counts))
    source = [
        w.position(place * side, 0) + tap * step
        for w, place, side, tap, step in zip(windows, places, rectangle, taps, steps, strict=True)
    ]
    inside = [value for window, at in zip(windows, source, strict=True) for value in (at, window.size - 1 - at)]
    x, channels = b.contiguous(x, 1), x.shape[1] // groups
    start, tested = (
        x[(image, group * channels if groups > 1 else 0, *source)],
        tuple(value for value in inside if not sizes.at_most(0, value)),
    )
    zeros = b.filled(b.proven(x.shape[1], "the number of its channels"), problem.padding) if tested else None
    sweep = sweep_over(x, windows, image, source[0]) if rectangle[0] == 1 else None
    return Rows(counters, channels, start.detail, start.indices[0], tested, zeros, sweep)


def patch_fields(rows: Rows, image: Shape, rectangle: tuple[int, int], format: Format, store: Store) -> dict[str, Dim]:
    """Of the C type `patches`."""
    return dict(zip(("height", "width", "rows", "across"), (*image, *rectangle), strict=True)) | {
        "batches": store.shape[0],
        "pixels": store.shape[1],
        "columns": store.shape[2],
        "channels": rows.length,
        "taps": rows.taps,
        "is_int8": int(format.sums == I32),
    }
