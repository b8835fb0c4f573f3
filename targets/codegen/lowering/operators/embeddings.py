"""Columns of weights that a GEMM holds already, read from its panels so that they are stored once."""

from ilc.passes.ir import sizes
from ilc.passes.quantization.int16 import COLUMN_NORM
from ilc.targets.codegen.ir import scalars, views
from ilc.targets.codegen.ir.builder import Builder
from ilc.targets.codegen.ir.formats import FP32
from ilc.targets.codegen.ir.int16 import Pairing
from ilc.targets.codegen.ir.scalars import F32
from ilc.targets.codegen.ir.views import View, view
from ilc.targets.codegen.routines.block_gemm import block_weights, unpack_columns
from ilc.targets.codegen.routines.shared.panels import pack_panels
from ilc.targets.codegen.routines.shared.rounding import may_round, round_weights


def is_tied(b: Builder, x: View) -> bool:
    """Whether a Gather's table is a matrix of weights."""
    table = b.node.inputs[0]
    return x.rank == 2 and x.dtype == F32 and any(y.kind == "MatMul" and y.inputs[1] is table for y in table.users)


def tied_columns(b: Builder, x: View, checked: View) -> View | None:
    """x[:, checked]"""
    if (weights := block_weights(b, b.node.inputs[0])) and (unpacked := unpack_columns(b, weights, checked)):
        return views.transposed(unpacked, [checked.rank, *range(checked.rank)])
    if x.constant is None or not x.constant.size:
        return None
    (depth, columns), width = x.constant.shape, b.isa.tile_columns
    matrix, units, pairing = views.reshaped(x, (1, depth, columns)), None, Pairing(depth, b.isa.lanes)
    if any(may_round(b, FP32, x.constant, depth, user) for user in b.node.inputs[0].users):
        matrix, units = round_weights(b, x.constant[None], depth)
    panels, room = pack_panels(b, matrix), columns + -columns % b.isa.lanes

    def element(index: sizes.Shape) -> scalars.Expr:
        column = sizes.lookup(checked.element.detail, checked[index[1:]].indices[0], columns)
        first, row = column // width * width, pairing.word_of(index[0]) if units else index[0]
        word = scalars.load(panels, first * matrix.shape[1] + row * sizes.minimum(width, room - first) + column % width)
        return pairing.element_of(word, index[0]) * (units[0, column] / COLUMN_NORM) if units else word

    return b.store(view(b.shape, element), [*range(1, len(b.shape)), 0])
