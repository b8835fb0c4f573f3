"""Weights in panels of a tile's width, and how a later variant derives its panels from those of an earlier one."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np

from ilc.passes.ir import sizes
from ilc.passes.ir.graph import Array
from ilc.passes.ir.sizes import Dim, Shape
from ilc.targets.codegen.ir import scalars, views
from ilc.targets.codegen.ir.builder import Builder
from ilc.targets.codegen.ir.scalars import I32, U8, Buffer, Expr, apply, cast
from ilc.targets.codegen.ir.views import View, view
from ilc.targets.codegen.routines.shared.microkernel import rounded_up


@dataclass(frozen=True, eq=False)
class _Panels:
    """[count, depth, columns] as panels of `width` columns, each row-major. The last is cut to whole vectors."""

    matrices: Array
    width: int
    lanes: int

    @property
    def room(self) -> int:
        columns: int = self.matrices.shape[2]
        return columns + -columns % self.lanes

    def buffer(self, b: Builder) -> Buffer:
        count, depth, _ = self.matrices.shape
        return b.buffer(self.matrices.dtype, count * depth * self.room, self._pieces)

    def _pieces(self) -> Iterator[Array]:
        for matrix in self.matrices:
            for start in range(0, matrix.shape[1], self.width):
                panel = matrix[:, start : start + self.width]
                yield np.pad(panel, [(0, 0), (0, spare)]) if (spare := -panel.shape[1] % self.lanes) else panel

    def unpacked(self, b: Builder) -> View:
        stored, (_, depth, _) = self.buffer(b), self.matrices.shape

        def element(i: Shape) -> Expr:
            first = i[2] // self.width * self.width
            start = (i[0] * self.room + first) * depth + i[1] * sizes.minimum(self.width, self.room - first)
            return scalars.load(stored, start + i[2] % self.width)

        return view(self.matrices.shape, element)


def pack_panels(b: Builder, matrices: View, width: int | None = None) -> Buffer:
    """As `_Panels` has them, by default at a tile's width."""
    width = width or b.isa.tile_columns
    if matrices.constant is None or not matrices.constant.size:
        return _pack_by_kernels(b, matrices, width)
    own = _Panels(matrices.constant, width, b.isa.lanes)
    for earlier in b.stored_by_others((_Panels, own.matrices.shape[::2])):
        if not _is_same(earlier.matrices, own.matrices):
            found = _from_rows_of(b, earlier, own.matrices)
        elif (min(earlier.width, earlier.room), earlier.room) == (min(width, own.room), own.room):
            return own.buffer(b)  # the file holds equal bytes once
        else:
            found = earlier.unpacked(b)
        if found:
            return _pack_by_kernels(b, found, width)
    b.offer_to_others((_Panels, own.matrices.shape[::2]), own)
    return own.buffer(b)


def _is_same(first: Array, second: Array) -> bool:
    bits = f"u{first.itemsize}"
    return first.dtype == second.dtype and np.array_equal(first.view(bits), second.view(bits))


def _byte_rows(words: Array) -> Array:
    """[count, depth and byte, columns]"""
    split = np.ascontiguousarray(words).view(U8).reshape(*words.shape, words.itemsize)
    return np.ascontiguousarray(split.swapaxes(2, 3)).reshape(len(words), -1, words.shape[2])


def _from_rows_of(b: Builder, earlier: _Panels, words: Array) -> View | None:
    """Integer formats differ in which rows share a word, and never in their columns. So most rows can be looked up."""
    if words.dtype.kind != "i" or earlier.matrices.dtype.kind != "i":
        return None
    theirs, own, size = _byte_rows(earlier.matrices), _byte_rows(words), earlier.matrices.itemsize
    places = [{row.tobytes(): place for place, row in enumerate(matrix)} for matrix in theirs]
    found = np.array([[at.get(row.tobytes(), -1) for row in matrix] for at, matrix in zip(places, own, strict=True)])
    is_new = (found < 0) & own.any(2)
    if is_new.mean() > 1 / 2:
        return None
    # The table counts their rows, then one of zeros, and then the new ones.
    count, new = theirs.shape[1], b.constant(np.vstack([np.zeros_like(own[0, :1]), own[is_new]]))
    numbers = np.where(found < 0, count + is_new * is_new.cumsum().reshape(found.shape), found)
    table, stored = b.buffer(I32, numbers.size, numbers.astype(I32)), earlier.unpacked(b)

    def byte(n: int, item: Dim, word: Dim, column: Dim) -> Expr:
        row = sizes.lookup(table, views.flatten((item, word * words.itemsize + n), found.shape), count + new.shape[0])
        whole = cast(stored[item, sizes.minimum(row, count - 1) // size, column], I32)
        old = apply("and", apply("shift_right", whole, cast(scalars.size(row % size * 8), I32)), 255)
        other = cast(new[sizes.maximum(row - count, 0), column], I32) if is_new.any() else 0
        return apply("shift_left", scalars.select(scalars.size(row) < count, old, other), 8 * n)

    return view(
        words.shape, lambda i: cast(reduce(operator.or_, (byte(n, *i) for n in range(words.itemsize))), words.dtype)
    )


def _pack_by_kernels(b: Builder, matrices: View, width: int) -> Buffer:
    """In each call, or on loading if they are constant."""
    count, depth, columns = matrices.shape
    whole, rest = columns // width, columns % width
    each, last = rounded_up(columns, b.isa), rounded_up(rest, b.isa)
    packed = b.buffer_for(matrices, count * depth * each)

    def pack(first: Dim, panels: Dim, used: Dim, stride: Dim) -> None:
        def target(i: Shape) -> Expr:
            return scalars.load(packed, (i[0] * each + (first + i[1]) * width) * depth + i[2] * stride + i[3])

        shape = (count, panels, depth, used)
        b.write(
            view(shape, target), view(shape, lambda i: matrices[i[0], i[2], (first + i[1]) * width + i[3]]), range(4)
        )

    # Lanes past the last column are multiplied too, and then ignored. Stale denormals there would be slow.
    if last != rest:
        spare = (count, depth * last)
        tail = view(spare, lambda i: scalars.load(packed, (i[0] * each + whole * width) * depth + i[1]))
        b.write(tail, View(spare, scalars.constant(0, matrices.dtype)), range(2))
    pack(0, whole, width, width)
    pack(whole, 1, rest, last)
    return packed
