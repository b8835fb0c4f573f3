"""What the routines share that may round floats to int16 as they go: when they may, the cost, and the weights."""

from ilc.passes.ir.estimates import Estimate
from ilc.passes.ir.graph import Array, Node
from ilc.passes.ir.sizes import Dim
from ilc.passes.quantization.int16 import takes_int16
from ilc.targets.codegen.ir.builder import Builder
from ilc.targets.codegen.ir.formats import FP32, Format
from ilc.targets.codegen.ir.int16 import Pairing, column_factors, column_units
from ilc.targets.codegen.ir.views import View
from ilc.targets.codegen.routines.shared.microkernel import RUN_COST

# Of one word, by `Isa.dot`. Without VNNI it takes an addition too, as float32 does in WebAssembly.
# An emulation has the least cost, so that it rounds every layer that some machine would.
_ROUNDED_WORD_COSTS = {"vnni": 1.0, "pairs": 1.2, "int16": 1.0, "shifts": 1.0}
# In vector instructions: rounding one vector of a row, and finding the row's factor.
_VECTOR_COST, _ROW_COST = 5, 24


def may_round(b: Builder, format: Format | None, weights: Array | None, depth: int, node: Node | None = None) -> bool:
    """For the node being lowered, or another."""
    is_allowed = (node or b.node).may_round and b.isa.multiplies_int16 and format is FP32
    return is_allowed and weights is not None and takes_int16(weights, depth)


def int16_cost(b: Builder, runs: int, run: int, rows: Estimate, columns: Dim) -> Estimate:
    """As `sum_cost`, with the rounding of each row, which its sums share."""
    rows, words = max(rows, Estimate(1)), Pairing(run, b.isa.lanes).words
    each_word = max(Estimate(_ROUNDED_WORD_COSTS[b.isa.dot]), Estimate(b.isa.weight_cost) / rows)
    rounding = Estimate(_VECTOR_COST * runs * run + _ROW_COST * b.isa.lanes) / b.estimate(columns)
    return each_word * runs * (words + RUN_COST) + rounding + 2


def round_weights(b: Builder, matrices: Array, run: int) -> tuple[View, View]:
    """Of [count, runs * run, column]: the words, and each matrix's units by column."""
    factors = column_factors(matrices)
    return b.constant(Pairing(run, b.isa.lanes).packed(matrices, factors)), b.constant(column_units(factors))
