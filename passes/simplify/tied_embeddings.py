"""Reads embeddings from the weights of the GEMM that holds the same table, so that it is stored once.

gather(table, ids), where x @ table' is computed too  ->  transpose(gather(table', ids, axis=1))
"""

import numpy as np

from ilc.passes.ir.graph import Graph, Node, Tensor
from ilc.passes.ir.match import is_float32, made_by
from ilc.passes.ir.order import sort_nodes
from ilc.passes.ir.rewrite import Patch, Replacement, rewrite


def run(graph: Graph) -> int:
    weights = dict.fromkeys(
        node.inputs[1] for node in graph.nodes if node.kind == "MatMul" and node.inputs[1].rank == 2
    )

    def tie(patch: Patch, node: Node) -> Replacement:
        table, ids = node.inputs if node.kind == "Gather" and not node.attrs.get("axis") else (None, None)
        if not (table and ids and is_float32(table)) or ids.rank is None:
            return None
        if x := next((x for x in weights if _is_transpose(x, table)), None):
            return patch.add("Transpose", patch.add("Gather", x, ids, axis=1), perm=[*range(1, ids.rank + 1), 0])
        return None

    if changes := rewrite(graph, tie):
        graph.nodes = sort_nodes(graph.nodes)  # the weights may have been dequantized only after the Gather
    return changes


def _is_transpose(x: Tensor, table: Tensor) -> bool:
    """Both are constants, or both are dequantized in blocks from constants."""
    if x.dtype != table.dtype:
        return False
    if x.value is not None and table.value is not None:
        return np.array_equal(np.asarray(x.value).T, table.value)
    own, other = made_by(x, "DequantizeLinear"), made_by(table, "DequantizeLinear")
    if not (own and other and len(own.inputs) == len(other.inputs) and (block := own.attrs.get("block_size"))):
        return False
    is_across = other.attrs.get("block_size") == block and (own.attrs.get("axis", 1) + other.attrs.get("axis", 1)) % 2
    return bool(is_across) and all(map(_is_transpose, own.inputs, other.inputs))
