"""A Hadamard transform of each block of a layer's depth: x @ w is (x @ H) @ (H @ w), since H @ H is the identity.

It spreads a block's outliers over all of it, on both sides, so the values are nearer to normal and fit an even grid.
"""

from functools import reduce

import numpy as np

from ilc.passes.ir.graph import Array, Mark, Tensor
from ilc.passes.ir.parameters import shape_of
from ilc.passes.ir.rewrite import Patch
from ilc.passes.quantization.rules import BLOCK
from ilc.passes.quantization.statistics import Patches

_HADAMARD = (reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (BLOCK.bit_length() - 1)) / BLOCK**0.5).astype(np.float32)
# Covers the rounding of the sums, which a rotation would move from the loud inputs to where it is all that there is.
_ROUNDING = 1e-3


def rotated_input(patch: Patch, x: Tensor, depth: int) -> Tensor:
    rows = [0] * (len(shape_of(x)) - 1)
    blocks = patch.add("Reshape", x, np.array([*rows, depth // BLOCK, BLOCK]))
    product = patch.add_node("MatMul", [blocks, _HADAMARD], [True], {}, name=f"{patch.root.name}/rotation")
    product.marks |= Mark.ROTATION
    return patch.add("Reshape", product.outputs[0], np.array([*rows, depth]))


def rotated(values: Array) -> Array:
    """Along the first axis."""
    blocks: Array = _HADAMARD @ values.reshape(len(values) // BLOCK, BLOCK, -1)
    return blocks.reshape(values.shape)


def rotated_patches(patches: Patches) -> Patches:
    """Their products are regrouped in whole blocks. Inputs that were in different groups count as uncorrelated."""
    count, width = patches.products.shape[:2]
    wider = width + -width % BLOCK
    total = np.pad(patches.total, (0, count * wider - len(patches.total)))
    products = np.empty((count, wider, wider), patches.products.dtype)
    for number, first in enumerate(range(0, len(total), wider)):
        own = np.outer(total[first : first + wider], total[first : first + wider] / patches.count)
        for start, old in zip(range(0, count * width, width), patches.products, strict=True):
            if (low := max(first, start)) < (high := min(first + wider, start + width)):
                here, there = slice(low - first, high - first), slice(low - start, high - start)
                own[here, here] = old[there, there]
        own[np.diag_indices(wider)] *= 1 + _ROUNDING
        products[number] = rotated(rotated(own).T)
    return Patches(patches.count, rotated(patches.total), products)
