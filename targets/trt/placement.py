"""Where TensorRT wants Q/DQ, and where 8 bits would only cost it accuracy or a fused kernel."""

import math
from functools import partial

from ilc.passes.fuse.attention import find_block
from ilc.passes.ir.estimates import estimate, total
from ilc.passes.ir.graph import Graph, Node, Tensor
from ilc.passes.ir.match import made_by
from ilc.passes.ir.parameters import shape_of
from ilc.passes.ir.sizes import product
from ilc.passes.quantization.layers import multiply_adds
from ilc.passes.quantization.rules import Rules

Group = list[tuple[Node, int]]

_TENSOR_CORE = 16  # the least width that fills one
_NEGLIGIBLE = 0.002
_LARGEST_FP8_WINDOW = 32
_FP8_HEAD_SIZES = range(9, 257)  # as in ModelOpt
# Of the multiply-adds with weights. FP8 saves at most half of attention's. ViT's are 4%, and cost a tenth more error.
_LEAST_FP8_ATTENTION = 0.1


def _objection(node: Node, share: float, is_fp8: bool) -> str | None:
    weights = [size for size in shape_of(node.inputs[1]) if isinstance(size, int)]
    grouped = node.attrs.get("group", 1) > 1
    if node.op != "Conv":
        if node.inputs[0].rank == 2 and share < _NEGLIGIBLE:  # a classifier's head
            return "it has little work, and in 8 bits it would take a further kernel"
        return "it is too narrow for 8-bit kernels" if min(weights) < _TENSOR_CORE else None
    if not is_fp8:
        return "it has too few channels for INT8 kernels" if max(weights[:2]) < _TENSOR_CORE and not grouped else None
    if grouped:
        return "TensorRT has no fast FP8 kernel for grouped convolutions"
    if min(weights[:2]) <= _TENSOR_CORE:  # where ModelOpt found FP8 slower than FP16
        return "it has too few channels for FP8 kernels"
    return "its window is too large for FP8 kernels" if math.prod(weights[2:]) > _LARGEST_FP8_WINDOW else None


def _attention_inputs(graph: Graph) -> list[Group]:
    """With lengths that vary, FP8 breaks the fused kernel into seven, so those layers stay in FP16."""
    groups, work = [], []
    for node in graph.nodes:
        if (block := find_block(node)) and block.q.rank == 4:
            sizes = (*shape_of(block.keys)[2:], shape_of(block.q)[2], shape_of(block.v)[3])
            if all(isinstance(size, int) for size in sizes) and sizes[0] == sizes[3] and sizes[0] in _FP8_HEAD_SIZES:
                groups.append([(each, position) for each in (block.scores, node) for position in (0, 1)])
                work.append(estimate(2 * product((*shape_of(block.q), sizes[1]))))
    return groups if total(work) >= _LEAST_FP8_ATTENTION * total(multiply_adds(graph, {}).values()) else []


def _follows_convolution(x: Tensor, depth: int = 3) -> bool:
    node = made_by(x, "Add", "Clip", "Conv", "Relu")
    return bool(node and depth and (node.op == "Conv" or any(_follows_convolution(y, depth - 1) for y in node.inputs)))


def _inputs_after_convolutions(graph: Graph) -> list[Group]:
    """A convolution that writes floats, and does not fuse with what reads them, is what these would otherwise cost."""
    position_of = {node: position for position, node in enumerate(graph.nodes)}
    groups = []
    for node in graph.nodes:
        if node.kind in ("AveragePool", "GlobalAveragePool") and _follows_convolution(node.inputs[0]):
            groups.append([(node, 0)])
        sides = [made_by(x, "Conv") for x in node.inputs]
        if node.kind == "Add" and all(sides) and node.inputs[0].shape == node.inputs[1].shape:
            # The shortcut is the convolution that reads the earlier tensor.
            ages = [position_of.get(side.inputs[0].producer, -1) for side in sides if side]  # type: ignore[arg-type]
            groups.append([(node, ages.index(min(ages)))])
    return groups


FP16, BF16 = Rules("fp16"), Rules("bf16")
INT8 = Rules(
    "int8",
    half_remainder=True,
    quantize_residuals=True,
    objection=partial(_objection, is_fp8=False),
    further_inputs=_inputs_after_convolutions,
)
FP8 = Rules(
    "fp8",
    half_remainder=True,
    # TensorRT refuses INT8 beside FP8 before sm100. With FP8 tables, MiniLM's error was 0.0628 in place of 0.0619.
    narrow_tables=False,
    objection=partial(_objection, is_fp8=True),
    further_inputs=_attention_inputs,
)
