"""Resampling. Resize and GridSample read through tables of source positions, with a table of weights beside each."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product

from ilc.passes.ir import parameters, sizes
from ilc.passes.ir.sizes import Dim, Shape
from ilc.passes.shapes.rules import replaced
from ilc.targets.codegen.ir import scalars, views
from ilc.targets.codegen.ir.builder import Builder, is_cheap
from ilc.targets.codegen.ir.scalars import F32, I64, Expr, apply, cast, constant, maximum, minimum, select, size
from ilc.targets.codegen.ir.views import View, view
from ilc.targets.codegen.lowering.operators.elementwise import absolute
from ilc.targets.codegen.lowering.operators.movement import position_at, positions
from ilc.targets.codegen.lowering.table import NotLowered, operator, require_float32
from ilc.targets.codegen.routines import procedures

# From an output position, the scale, and the old and new sizes, to a position in the input.
_COORDINATES: dict[str, Callable[[Expr, Expr, Expr, Expr], Expr]] = {
    "align_corners": lambda i, scale, old, new: select(new > 1, i * (old - 1) / (new - 1), 0),
    "asymmetric": lambda i, scale, old, new: i / scale,
    "half_pixel": lambda i, scale, old, new: (i + 0.5) / scale - 0.5,
    "half_pixel_symmetric": lambda i, scale, old, new: old / 2 * (1 - new / (scale * old)) + (i + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda i, scale, old, new: select(new > 1, (i + 0.5) / scale - 0.5, 0),
}
_CROP = "tf_crop_and_resize"
# Coordinates are float32, as in other runtimes, so a tie can come out a little to either side.
_TIE = 1e-6
_ROUNDS_UP: dict[str, Callable[[Expr], Expr]] = {
    "ceil": lambda fraction: fraction > 0,
    "floor": lambda fraction: fraction > 1,
    "round_prefer_ceil": lambda fraction: fraction - 0.5 >= -_TIE,
    "round_prefer_floor": lambda fraction: fraction - 0.5 > _TIE,
}
_REACH = {"linear": 1, "cubic": 2}


def _weight(mode: str, distance: Expr, a: float) -> Expr:
    d = absolute(distance)
    if mode == "linear":
        return maximum(0, 1 - d)
    return select(d <= 1, (d * (a + 2) - (a + 3)) * d * d + 1, select(d < 2, ((d - 5) * d + 8) * d * a - 4 * a, 0))


def safe_position(position: Expr, length: Dim) -> Expr:
    """As an int64 that is safe to read at, whatever the float was."""
    return maximum(0, minimum(size(length - 1), cast(minimum(2.0**40, maximum(0, position)), I64)))


def _float(value: Dim) -> Expr:
    return cast(size(value), F32)


@operator("Resize")
def _resize(
    b: Builder,
    x: View,
    roi: View | None = None,
    scales: View | None = None,
    wanted: View | None = None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    antialias: int = 0,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
) -> View:
    crops = coordinate_transformation_mode == _CROP
    if (
        mode not in ("nearest", *_REACH)
        or nearest_mode not in _ROUNDS_UP
        or not (crops or coordinate_transformation_mode in _COORDINATES)
    ):
        raise NotLowered("it has a mode that is not known")
    if mode != "nearest" and x.dtype.kind != "f":
        raise NotLowered("runtimes disagree on how to round interpolated integers")
    inputs, x, order = b.node.inputs, b.evaluated(x), views.memory_order(x, b.shape)
    resized = parameters.resized(inputs[0], inputs[2] if scales else None, inputs[3] if wanted else None, b.node.attrs)
    ratios = [cast(wanted[[n]], F32) / _float(x.shape[axis]) for n, axis in enumerate(resized)] if wanted else []
    within, is_resampled = scalars.TRUE, False
    if all(
        user.kind == "ilc.Output" for user in b.node.outputs[0].users
    ):  # so that the larger tensor is not transposed
        order = list(range(x.rank))
    # The innermost axis is the dear one, so it goes first, while the others are short.
    for number, axis in sorted(enumerate(resized), key=lambda item: -order.index(item[1])):
        (known_length, known_scale), length, old = resized[axis], b.shape[axis], _float(x.shape[axis])
        if length == x.shape[axis] and known_scale in (None, 1) and not crops:
            continue
        if known_scale is not None:
            scale = constant(known_scale, F32)
        elif wanted and keep_aspect_ratio_policy != "stretch":
            scale = reduce(minimum if keep_aspect_ratio_policy == "not_larger" else maximum, ratios)
        else:
            scale = scales[[number]] if scales and not wanted else ratios[number]
        if known_length is None:
            b.measure(select((scale > 0) & (scale < 2.0**31), old * scale + (0.5 if wanted else 0), -1), length)
        if x.shape[axis] == 1 and not crops:  # as after global pooling. Every tap reads the one element
            x = views.expanded(x, replaced(x.shape, axis, length))
            continue
        is_resampled = True
        place, new = _float(views.own_index((length,))[0]), _float(length)
        if crops:
            start, end = (cast(roi[[number + n * len(resized)]], F32) if roi else constant(n, F32) for n in (0, 1))
            source = select(
                new > 1,
                start * (old - 1) + place * (end - start) * (old - 1) / (new - 1),
                0.5 * (start + end) * (old - 1),
            )
            within &= View((length,), (source >= 0) & (source <= old - 1))[[views.own_index(b.shape)[axis]]]
        else:
            source = _COORDINATES[coordinate_transformation_mode](place, scale, old, new)
        if mode == "nearest":
            source = minimum(old - 1, maximum(0, source))
            whole = apply("floor", source)
            nearest = select(_ROUNDS_UP[nearest_mode](source - whole), whole + 1, whole)
            x = _read_along(x, axis, b.store(View((length,), safe_position(nearest, x.shape[axis]))))
        else:
            squeeze = minimum(1, scale) if antialias else None
            x = x if is_cheap(x) else b.store(x, order)  # one axis at a time, since each multiplies the reads
            x = _interpolate(b, x, axis, View((length,), source), mode, squeeze, cubic_coeff_a, bool(exclude_outside))
    if not is_resampled:
        return x
    return b.store(View(b.shape, select(within, x.element, extrapolation_value) if crops else x.element), order)


def _read_along(x: View, axis: int, table: View, *tap: Dim) -> View:
    shape = replaced(x.shape, axis, table.shape[-1])
    return view(shape, lambda i: x[replaced(i, axis, position_at(table, [*tap, i[axis]], x.shape[axis]))])


def _interpolate(
    b: Builder, x: View, axis: int, source: View, mode: str, squeeze: Expr | None, a: float, excludes_outside: bool
) -> View:
    """`squeeze` is what an antialiasing filter is stretched by the reciprocal of."""
    old, reach = x.shape[axis], _REACH[mode]
    if mode == "linear" and squeeze is None:
        source = View(source.shape, minimum(_float(old - 1), maximum(0, source.element)))
    half: Dim = reach if squeeze is None else b.measure(-apply("floor", -(reach / squeeze)))
    shape = (2 * half, *source.shape)
    taps = view(shape, lambda i: apply("floor", source[i[1:]]) + _float(i[0] + 1 - half))
    distance = taps.element - source[views.own_index(shape)[1:]]
    weight = _weight(mode, distance if squeeze is None else distance * squeeze, a)
    if excludes_outside:
        weight = select((taps.element >= 0) & (taps.element < _float(old)), weight, 0)
    weights = b.store(View(shape, cast(weight, x.dtype)))
    if excludes_outside or squeeze is not None:
        weights = b.store(
            View(shape, weights.element / b.broadcast(b.store(b.reduce("add", weights, [0])), shape).element)
        )
    table, result = b.store(View(shape, safe_position(taps.element, old))), replaced(x.shape, axis, *source.shape)

    def term(tap: Dim) -> Expr:
        return _read_along(x, axis, table, tap).element * weights[tap, views.own_index(result)[axis]]

    if isinstance(half, int):
        return View(result, reduce(Expr.__add__, map(term, range(2 * half))))
    tap = b.counter(2 * half)
    return b.store(View(result, scalars.reduce("add", term(tap), (tap,))), views.memory_order(x, result))


@operator("GridSample")
def _grid_sample(
    b: Builder, x: View, grid: View, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> View:
    if mode not in ("nearest", *_REACH) or padding_mode not in ("zeros", "border", "reflection"):
        raise NotLowered("it has a mode that is not known")
    if mode != "nearest" and x.dtype.kind != "f":
        raise NotLowered("runtimes disagree on how to round interpolated integers")
    x, grid, places, reach = b.evaluated(x), b.evaluated(grid), grid.shape[:-1], _REACH.get(mode, 0)

    def tables(axis: int, length: Dim) -> list[tuple[View, View]]:
        """For each tap along one axis, where it reads and its weight."""
        unit, n = grid[(*views.own_index(places), x.rank - 1 - axis)], cast(size(length), grid.dtype)
        source = (unit + 1) / 2 * (n - 1) if align_corners else ((unit + 1) * n - 1) / 2
        low, span = (constant(0, grid.dtype), n - 1) if align_corners else (constant(-0.5, grid.dtype), n)

        def padded(position: Expr) -> Expr:
            if padding_mode != "reflection":
                return position
            away, period = absolute(position - low), maximum(1, 2 * span)
            folded = away - apply("floor", away / period) * period
            return minimum(folded, period - folded) + low

        first = apply("round", padded(source)) if mode == "nearest" else apply("floor", source) + (1 - reach)
        found = []
        for tap in (first + offset for offset in range(max(2 * reach, 1))):
            weight = _weight(mode, tap - source, -0.75) if reach else constant(1, grid.dtype)
            if padding_mode == "zeros":
                weight = select((tap >= 0) & (tap < n), weight, 0)
            found.append((b.store(View(places, safe_position(padded(tap), length))), b.store(View(places, weight))))
        return found

    by_axis = [tables(axis, x.shape[axis]) for axis in range(2, x.rank)]
    if math.prod(map(len, by_axis)) > 64:
        raise NotLowered("it is supported up to 64 taps")

    def term(i: Shape, taps: Sequence[tuple[View, View]]) -> Expr:
        place = (i[0], *i[2:])
        value = x[(*i[:2], *(position_at(table, place, n) for (table, _), n in zip(taps, x.shape[2:], strict=True)))]
        weight = reduce(Expr.__mul__, (each[place] for _, each in taps))
        return select(scalars.equal(weight, 0), 0, value * cast(weight, x.dtype) if reach else value)

    return b.store(
        view(b.shape, lambda i: reduce(Expr.__add__, (term(i, taps) for taps in product(*by_axis)))),
        views.memory_order(x, b.shape),
    )


@operator("RoiAlign")
def _roi_align(
    b: Builder,
    x: View,
    corners: View,
    images: View,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
) -> View:
    require_float32(x)
    is_centred, corners = coordinate_transformation_mode == "half_pixel", b.evaluated(corners)

    def region(i: Shape) -> Expr:
        start, end = (corners[i[0], i[1] % 2 + offset] * spatial_scale - 0.5 * is_centred for offset in (0, 2))
        return select(size(i[1]) < 2, start, end - start if is_centred else maximum(1, end - start))

    result, last = b.empty(F32, b.shape, [0, 2, 3, 1]), views.transposed(x, [0, 2, 3, 1])
    tensors = last, view(corners.shape, region), positions(b, images, x.shape[0], from_the_end=False)
    numbers = *last.shape[1:], output_height, output_width, sampling_ratio, int(mode == "max")
    bins = b.shape[0] * output_height * output_width
    return procedures.call(b, "pool_region", result, bins, 4 * sizes.product(b.shape), *tensors, *numbers)
