"""What a target asks of quantization, and what a way of lowering precision offers in return."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ilc.passes.ir.graph import Array, Graph, Node

HALF_TYPES = ("fp16", "bf16")
SUM_LIMIT = 128
BLOCK = 32
# Attention masks are -1e4 or lower. A value like that stands for "never", and is no measure of its neighbours.
MASK_LEVEL = -9e3


def summed_together(channels: int) -> Array:
    """A row of channels for each 16-bit sum. Its positive weights may come to SUM_LIMIT, as may its negative ones.

    They are the same halves of two neighbouring words, or of one if the words do not pair up.
    """
    if channels % 8:
        return np.arange(channels - channels % 2).reshape(-1, 2)
    return np.arange(channels).reshape(-1, 2, 2, 2).swapaxes(1, 2).reshape(-1, 4)


def largest_sums(weights: Array, axis: int) -> Array:
    """The larger in size of those two, with the sums in place of the channels along the axis."""
    grouped = np.take(weights, summed_together(weights.shape[axis]), axis)
    largest: Array = np.maximum(grouped.clip(0).sum(axis + 1), -grouped.clip(None, 0).sum(axis + 1))
    return largest


@dataclass(frozen=True)
class Rules:
    type: Literal["int16", "int8", "fp8", "fp16", "bf16"]
    # Activations are uint8 with a zero point, where otherwise they are signed and symmetric.
    zero_points: bool = False
    # Scales may be found at run time: for each row of a MatMul, and for each sample of a Conv that has no statistics.
    run_time_scales: bool = False
    # A SmoothQuant factor for each channel before a Conv costs nothing, because the target fuses it.
    smooth_convolutions: bool = False
    # The skip input of a residual Add is read in its quantized form, so that the float form need not be stored.
    quantize_residuals: bool = False
    # The weights whose products share a 16-bit sum, so that it cannot overflow: see `summed_together`.
    short_sums: bool = False
    # A GEMM has a scale for each BLOCK of its depth, on both sides, and weights of this many bits.
    block_bits: Literal[0, 4, 8] = 0
    # Whether that goes for this layer. The others have 8 bits and a scale for each row.
    takes_blocks: Callable[[Node], bool] = lambda node: True
    # A layer that is too sensitive for the type goes to int16 before it goes to float32.
    raises_to_int16: bool = False
    # Samples are few and long. Statistics then take all their rows, and layers are ranked only when over budget.
    long_samples: bool = False
    # What is not quantized runs in FP16, and so do the scales.
    half_remainder: bool = False
    # Embedding tables are stored as integers: int16 beside layers of that type, and otherwise INT8.
    narrow_tables: bool = True
    # Given a layer and its share of the multiply-adds: why the target gains nothing from 8 bits there, if that is so.
    objection: Callable[[Node, float], str | None] = lambda node, share: None
    # Further inputs to quantize, as (node, position), so that the target's fused kernels stay in 8 bits.
    # Each group is one unit, named after its first node.
    further_inputs: Callable[[Graph], list[list[tuple[Node, int]]]] = lambda graph: []

    @property
    def name(self) -> str:
        return "int4" if self.block_bits == 4 else self.type

    @property
    def has_ranges(self) -> bool:
        """Whether it takes any from the inputs of layers."""
        return self.type in ("int8", "fp8")

    @property
    def uses_half(self) -> bool:
        return self.type in HALF_TYPES or self.half_remainder


@dataclass(frozen=True)
class Plan:
    """`apply(kept)` gives a new graph in which every one of `units` but those kept has the lower precision."""

    units: list[str]
    apply: Callable[[Collection[str]], Graph]
    left_float: Mapping[str, str]  # nodes that are never lowered, and why
    counts: Mapping[str, int]  # of the techniques used, for the report
