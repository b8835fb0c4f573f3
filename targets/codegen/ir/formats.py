"""The formats in which routines multiply, and how weights are packed for each.

A routine goes through memory in words of 4 bytes. Scales and zero points are no part of a format: lowering takes them
out of the sums, and they join the epilogue as ordinary expressions.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from ilc.passes.ir.graph import Array
from ilc.passes.quantization.rules import SUM_LIMIT, largest_sums
from ilc.targets.codegen.ir.int16 import Pairing
from ilc.targets.codegen.ir.scalars import F32, I8, I32, U8, DType
from ilc.targets.codegen.isa import Isa


@dataclass(frozen=True)
class Format:
    microkernel: str  # c/microkernel.h has `multiply_<name>`, and the name in capitals as a `format`
    precision: str  # whose ceiling a profile holds it to
    per_word: int  # elements
    sums: DType  # as the epilogue gets them

    @property
    def is_integer(self) -> bool:
        return self.precision != "fp32"

    @property
    def number(self) -> int:
        """In that enumeration."""
        return ("fp32", "scaled_int16", "int16", "int8", "any_int8", "small_int8", "mixed_int8").index(self.microkernel)

    @property
    def needs_dot(self) -> bool:
        """Whether it uses the instructions of c/dot.h."""
        return self.microkernel != "fp32"


FP32 = Format("fp32", "fp32", 1, F32)
INT16 = Format("int16", "int16", 2, I32)
SCALED_INT16 = Format("scaled_int16", "int16", 2, F32)  # floats, which the routine itself scales and rounds
INT8 = Format("int8", "int8", 4, I32)  # uint8 activations and int8 weights
# Without VNNI, x86 adds products in 16 bits. Large weights must then be widened, and small ones go faster.
ANY_INT8, SMALL_INT8 = Format("any_int8", "int8", 4, I32), Format("small_int8", "int8", 4, I32)
MIXED_INT8 = Format("mixed_int8", "int8", 4, I32)  # each pair of words is taken as its own weights allow
INT8_AS_FP32 = Format("fp32", "int8", 1, I32)

# The multiplications in one step of a MIXED_INT8 panel, where its weights are SMALL_INT8, INT8 and ANY_INT8.
_STEP_COSTS = np.array([3, 4, 8])
# The mean of those below which mixing beats having that format throughout, on Zen 3.
_BREAK_EVEN = (2.8, 3.7, 4.7)

_BY_TYPES = {(F32, F32): FP32, (U8, I8): INT8}


def format_of(activations: DType, weights: DType) -> Format | None:
    """None where there is no microkernel."""
    return _BY_TYPES.get((activations, weights))


def is_widened(format: Format, isa: Isa) -> bool:
    """As `WIDENS` in c/microkernel.h."""
    return format is (INT8 if isa.dot == "int16" else ANY_INT8)


def words_in(run: int, format: Format, isa: Isa) -> int:
    return Pairing(run, isa.lanes).words if format is SCALED_INT16 else -(-run // format.per_word)


def as_words(format: Format, matrices: Array, run: int, isa: Isa) -> tuple[Array, Format]:
    """[count, taps * run, columns] with each run in whole words, and the variant of the format that is exact for it."""
    return _PACKINGS[format](matrices, run, isa)


def schedules_of(matrix: Array, isa: Isa) -> Array | None:
    """For each panel of int8 weights, the order of its pairs of words in MIXED_INT8, if that format is the fastest.

    Published weights are nearly all small, but a few in each layer are not. So the pairs are sorted by the instructions
    that they need. A schedule has the end of the SMALL_INT8 ones, that of the INT8 ones, and each pair's first word.
    """
    depth, columns = matrix.shape
    if isa.dot != "pairs" or depth % 8 or not 0 < depth // 4 < 1 << 16 or not columns:
        return None
    wide, starts = matrix.astype(np.int16), np.arange(0, columns, isa.tile_columns)

    def may_saturate(sums: Array) -> Array:
        """[panel, step]"""
        return np.maximum.reduceat(sums.reshape(depth // 8, -1, columns).max(1), starts, 1).T > SUM_LIMIT

    kinds = np.select([may_saturate(np.abs(wide[::2] + wide[1::2])), may_saturate(largest_sums(wide, 0))], [2, 1], 0)
    if _STEP_COSTS[kinds].mean() >= _BREAK_EVEN[kinds.max()]:
        return None
    ends = [(kinds <= kind).sum(1) for kind in (0, 1)]
    return np.column_stack([*ends, 2 * kinds.argsort(1, kind="stable")]).astype(np.uint16)


def _grouped(matrices: Array, run: int, format: Format) -> Array:
    """[count, tap, place in its run, column]"""
    count, _, columns = matrices.shape
    return np.pad(matrices.reshape(count, -1, run, columns), [(0, 0), (0, 0), (0, -run % format.per_word), (0, 0)])


def _interleaved(grouped: Array, together: int, word: type) -> Array:
    count, *_, columns = grouped.shape
    return np.ascontiguousarray(grouped.reshape(count, -1, together, columns).transpose(0, 1, 3, 2)).view(word)[..., 0]


def _pack_int16(matrices: Array, run: int, isa: Isa) -> tuple[Array, Format]:
    return _interleaved(_grouped(matrices.astype(np.int16), run, INT16), 2, np.int32), INT16


def _pack_bytes(format: Format, matrices: Array, run: int, isa: Isa) -> tuple[Array, Format]:
    grouped = _grouped(matrices, run, format)
    if format is INT8 and isa.dot == "pairs":
        format = _exact_with_pairs(grouped.astype(np.int16))
    if is_widened(format, isa):  # each word is read as two pairs
        return _interleaved(grouped, 2, np.int16), format
    return _interleaved(grouped, 4, np.int32), format


def _exact_with_pairs(grouped: Array) -> Format:
    if grouped.shape[2] % 8 == 0 and largest_sums(grouped, 2).max() <= SUM_LIMIT:
        return SMALL_INT8
    return INT8 if np.abs(grouped[:, :, ::2] + grouped[:, :, 1::2]).max() <= SUM_LIMIT else ANY_INT8


_PACKINGS: dict[Format, Callable[[Array, int, Isa], tuple[Array, Format]]] = {
    FP32: lambda matrices, run, isa: (matrices, FP32),
    INT16: _pack_int16,
    INT8: partial(_pack_bytes, INT8),
    MIXED_INT8: partial(_pack_bytes, MIXED_INT8),
}
