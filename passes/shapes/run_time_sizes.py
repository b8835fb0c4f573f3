"""Lets shapes depend on values. An integer tensor that a node waits for is marked as measured: its elements become
unknowns, which generated code reads as it runs. The graph itself does not change.
"""

from ilc.passes.ir import parameters
from ilc.passes.ir.graph import Graph, Node, Tensor
from ilc.passes.ir.match import RESHAPES, made_by
from ilc.passes.ir.sizes import MAX_DIMENSION
from ilc.passes.shapes.inference import infer, is_followed, name_elements

# A Slice takes any number, and is often given the largest. It clamps them, so they may be clamped here.
SLICE_BOUND = 2**62


def run(graph: Graph) -> int:
    measured = 0
    for node in graph.nodes:
        infer(graph, node)
        while node.awaits and (found := _measure(graph, node.awaits)):
            measured += found
            infer(graph, node)
    return measured


def _measure(graph: Graph, tensor: Tensor, depth: int = 12) -> int:
    """Back through what merely gathers values, so that those which are known stay so."""
    if parameters.known(tensor) is not None or not is_followed(tensor):
        return 0
    count = 0
    if depth and (node := _gatherer(tensor)) and not _only_slices(tensor):
        count = sum(_measure(graph, x, depth - 1) for x in node.inputs)
        infer(graph, node)
    if tensor.symbolic is None:
        tensor.measured, count = SLICE_BOUND if _only_slices(tensor) else MAX_DIMENSION, count + 1
        name_elements(graph, tensor)
        for user in tensor.users:
            user.stale = True
    return count


def _gatherer(tensor: Tensor) -> Node | None:
    """Its producer, if that keeps every element. PyTorch puts pads in order with a reversing Slice and a Transpose."""
    if node := made_by(tensor, "Slice"):
        return node if node.inputs[0].shape == tensor.shape else None
    return made_by(tensor, "Cast", "Concat", "Transpose", *RESHAPES)


def _only_slices(tensor: Tensor) -> bool:
    return all(user.kind == "Slice" and user.inputs[0] is not tensor for user in tensor.users)
