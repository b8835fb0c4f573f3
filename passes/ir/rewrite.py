"""Applies a rule to every node. A rule returns what replaces the node's outputs, or None to leave it alone."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from ilc.passes.ir.graph import Array, Graph, Mark, Node, Tensor, blaming
from ilc.passes.onnx_io.link import Scope, link_graph
from ilc.passes.shapes.inference import infer

# Rules see the nodes that they add, so one that undoes itself would never end.
_MAX_DEPTH = 1000


class Patch:
    """The nodes that a rule adds in place of `root`. They are dropped if the rule then returns None."""

    def __init__(self, graph: Graph, root: Node) -> None:
        self.graph, self.root = graph, root
        self.nodes: list[Node] = []

    def constant(self, value: Any, dtype: Any = None) -> Tensor:
        return Tensor(f"{self.root.name}/constant", np.asarray(value, dtype))

    def add(self, op: str, *inputs: Tensor | Array, name: str | None = None, **attrs: Any) -> Tensor:
        """Add a node with one output. Arrays become constants."""
        return self.add_node(op, inputs, [True], attrs, name).outputs[0]

    def add_node(
        self,
        kind: str,
        inputs: Sequence[Tensor | Array],
        wanted: Sequence[object],
        attrs: dict[str, Any],
        name: str | None = None,
        captures: tuple[str, ...] = (),
    ) -> Node:
        """Add a node of any domain. It has an output for each true item of `wanted`, and omits the others."""
        domain, _, op = kind.rpartition(".")
        self.graph.opsets.setdefault(domain, 1)
        name = name or (self.root.name if op == self.root.op else f"{self.root.name}/{op}")
        tensors = [item if isinstance(item, Tensor) else self.constant(item) for item in inputs]
        node = Node(op, name, tensors, [Tensor(f"{name}/output" if each else "") for each in wanted], attrs, domain)
        node.captures, node.marks = captures, self.root.marks & Mark.PREPOST
        infer(self.graph, node)
        self.nodes.append(node)
        return node

    def narrow(self, x: Tensor, dtype: Any) -> Tensor:
        """A Cast to 16 bits that the model does not ask for."""
        node = self.add_node("Cast", [x], [True], {"to": onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))})
        node.marks |= Mark.NARROWING if x.dtype == np.float32 else Mark.NONE
        return node.outputs[0]

    def inline(self, body: onnx.GraphProto, scope: Scope) -> list[Tensor]:
        """Add the nodes of a subgraph or a function body, and return its outputs."""
        nodes, outputs = link_graph(body, scope)
        for node in nodes:
            node.name, node.marks = f"{self.root.name}/{node.name}", self.root.marks & Mark.PREPOST
            infer(self.graph, node)
        self.nodes += nodes
        return outputs


Replacement = Tensor | Sequence[Tensor] | None
Rule = Callable[[Patch, Node], Replacement]


def rewrite(graph: Graph, *rules: Rule) -> int:
    """One sweep from the inputs to the outputs, in which the first rule that fits wins. Counts the replacements."""
    pending = [(node, 0) for node in reversed(graph.nodes)]
    kept, changes = [], 0
    while pending:
        node, depth = pending.pop()
        if not node.outputs:  # removed along with its last user
            continue
        infer(graph, node)
        patch = Patch(graph, node)
        with blaming(node):
            replacement = None if node.problem else next(filter(None, (rule(patch, node) for rule in rules)), None)
            if replacement is None:
                kept.append(node)
            elif depth == _MAX_DEPTH:
                raise RuntimeError("the rewrite does not come to an end")
            else:
                _replace(node, [replacement] if isinstance(replacement, Tensor) else replacement)
                pending += [(added, depth + 1) for added in reversed(patch.nodes)]
                changes += 1
        for added in reversed(patch.nodes):
            remove_if_unused(added)
        if replacement is not None:
            gone = remove_if_unused(node)
            if patch.nodes:
                patch.nodes[-1].replaces = tuple(name for each in gone for name in (each.name, *each.replaces))
    graph.nodes = [node for node in kept if node.outputs]
    return changes


def _replace(node: Node, replacements: Sequence[Tensor]) -> None:
    for old, new in zip(node.outputs, replacements, strict=False):
        if not old.users:
            continue
        _check_same_type(old, new)
        if not new.users and (new.producer or new.value is not None):
            new.name = old.name  # so that dumps can be compared with the source
        for user in redirect(old, new):
            user.stale = True
    if any(tensor.users for tensor in node.outputs):
        raise RuntimeError("the rewrite leaves an output without a replacement")


def redirect(old: Tensor, new: Tensor) -> list[Node]:
    """Makes the nodes that read one tensor read the other, and returns them."""
    users = list(dict.fromkeys(old.users))
    for user in users:
        for position in (position for position, x in enumerate(user.inputs) if x is old):
            user.inputs[position] = new
    return users


def _check_same_type(old: Tensor, new: Tensor) -> None:
    differs = old.dtype is not None and new.dtype is not None and old.dtype != new.dtype
    if old.shape is not None and new.shape is not None:
        pairs = zip(old.shape, new.shape, strict=False)
        differs |= old.rank != new.rank or any(isinstance(a - b, int) and a != b for a, b in pairs)
    if new.producer and new.producer.problem:
        raise RuntimeError(f"the rewrite made an invalid {new.producer.kind}: {new.producer.problem}")
    if differs:
        raise RuntimeError(f"the rewrite turns {old.dtype}{old.shape} into {new.dtype}{new.shape}")


def remove_if_unused(node: Node) -> list[Node]:
    """Detach the node if nothing reads it, and then whatever only it read. A detached node has no outputs."""
    candidates, removed = [node], []
    while candidates:
        node = candidates.pop()
        if node.outputs and not any(tensor.users for tensor in node.outputs):
            candidates += [tensor.producer for tensor in node.inputs if tensor.producer]
            node.inputs.clear()
            node.outputs.clear()
            removed.append(node)
    return removed
