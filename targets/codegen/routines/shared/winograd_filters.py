"""Filters in Winograd's domain. A compact file holds them as they came, and they are transformed on loading."""

from collections.abc import Sequence

import numpy as np

from ilc.passes.ir import sizes
from ilc.passes.ir.graph import Array
from ilc.passes.ir.sizes import Shape
from ilc.passes.quantization.int16 import LARGEST
from ilc.targets.codegen.ir.builder import Builder
from ilc.targets.codegen.ir.formats import FP32, Format
from ilc.targets.codegen.ir.int16 import Pairing, column_factors, column_units
from ilc.targets.codegen.ir.scalars import F32, F64, Buffer, Expr, cast, reduce
from ilc.targets.codegen.ir.views import View, reshaped, transposed, view
from ilc.targets.codegen.routines.shared.panels import pack_panels


def at_points(points: Sequence[float], taps: int) -> Array:
    """[point, tap]: a filter is a polynomial, which is evaluated at the points and at infinity."""
    finite = [np.power(float(p), range(taps)) / np.prod([p - q for q in points if q != p]) for p in points]
    return np.array([*finite, np.arange(taps) == taps - 1])


def pack_filters(
    b: Builder, format: Format, transform: Array, by_tap: Array, groups: int = 1
) -> tuple[Buffer, Buffer | None]:
    """From [point, piece, tap] and [tap, channel, feature]: panels by group, point, piece and channel; any units."""
    flat, units = transform.reshape(-1, len(by_tap)), None
    if format is FP32:
        words = _derived(b, flat, by_tap) if b.choices.compact else b.constant(_transformed(flat, by_tap))
    else:
        words, by_point = _rounded(b, flat, transform.shape[1], by_tap)
        by_group = by_point.reshape(len(by_point), groups, -1)
        by_panel = np.pad(by_group, [(0, 0), (0, 0), (0, -by_group.shape[2] % b.isa.tile_columns)])
        units = b.dense(b.constant(by_panel.reshape(len(by_point), -1, b.isa.tile_columns).swapaxes(0, 1)))
    matrices = reshaped(words, (sizes.product(words.shape[:2]), groups, words.shape[2] // groups))
    return pack_panels(b, transposed(matrices, [1, 0, 2])), units


def _transformed(transform: Array, by_tap: Array) -> Array:
    return (transform @ by_tap.reshape(len(by_tap), -1)).astype(F32).reshape(-1, *by_tap.shape[1:])


def _derived(b: Builder, transform: Array, by_tap: Array) -> View:
    factors, filters, tap = b.constant(transform), b.constant(by_tap), sizes.index("tap", len(by_tap))

    def element(i: Shape) -> Expr:
        return cast(reduce("add", factors[i[0], tap] * cast(filters[(tap, *i[1:])], F64), (tap,)), F32)

    return view((len(transform), *by_tap.shape[1:]), element)


def _rounded(b: Builder, transform: Array, pieces: int, by_tap: Array) -> tuple[View, Array]:
    """The words, and the units by point and feature. A point's pieces are added up, and so share their units."""
    steps, pairing = np.ones(by_tap.shape[2], F32), Pairing(by_tap.shape[1], b.isa.lanes)
    if b.choices.compact:
        steps = np.maximum(np.abs(by_tap).max((0, 1)) / LARGEST, np.finfo(F32).tiny)
        by_tap = np.rint(by_tap / steps).astype(np.int16)
    matrices = _transformed(transform, by_tap)
    by_point = column_factors(matrices).reshape(-1, pieces, len(steps)).min(1)
    factors = by_point.repeat(pieces, 0)
    if b.choices.compact:
        exact, stored = _derived(b, transform, by_tap), b.constant(factors)
        words = pairing.derived(view(exact.shape, lambda i: exact[i] * stored[i[0], i[2]]))
    else:
        words = b.constant(pairing.packed(matrices, factors).reshape(len(matrices), -1, len(steps)))
    return words, column_units(by_point) * steps
