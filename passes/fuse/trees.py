"""Makes one ensemble of a sum of single trees, as skl2onnx writes bagging, isolation forests and AdaBoostClassifier.

Whatever is computed row by row from one tree's output depends only on the leaf that the row reaches. So it is computed
now, for each leaf, and becomes that leaf's weights.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
from onnx import numpy_helper

from ilc.passes.ir import parameters
from ilc.passes.ir.graph import Array, Graph, Node, Tensor
from ilc.passes.ir.match import RESHAPES, has_exact_shape, made_by
from ilc.passes.ir.parameters import shape_of
from ilc.passes.ir.rewrite import Patch, Replacement, rewrite
from ilc.passes.legalize.tabular import REGRESSOR
from ilc.passes.shapes.inference import infer
from ilc.passes.shapes.rules import REDUCTIONS
from ilc.passes.simplify.constant_folding import evaluate
from ilc.passes.simplify.reshapes import reshape_to
from ilc.passes.simplify.row_wise import ELEMENTWISE

_COLUMNS = ("falsenodeids", "featureids", "missing_value_tracks_true", "modes", "nodeids", "truenodeids", "values")
_WEIGHTS = ("target_treeids", "target_nodeids", "target_ids", "target_weights")
# Of one table.
_MOST_ELEMENTS = 1 << 22


@dataclass(frozen=True, eq=False)
class _Tree:
    x: Tensor
    columns: dict[str, list[Any]]  # the attributes nodes_*, with its features numbered as in x
    leaves: list[int]  # their ids


@dataclass(frozen=True)
class _ByLeaf:
    """A tensor whose row n is the row of `table` for the leaf that row n of the tree's input reaches."""

    tree: _Tree
    table: Array


def run(graph: Graph) -> int:
    if sum(node.kind == REGRESSOR for node in graph.nodes) < 2:
        return 0
    known: dict[Tensor, _ByLeaf] = {}

    def merge(patch: Patch, node: Node) -> Replacement:
        if node.undecided or any(x.shape is None for x in (*node.inputs, *node.outputs) if x):
            return None
        if found := _of_tree(node) if node.kind == REGRESSOR else _of_rows(graph, node, known):
            known[node.outputs[0]] = found
            return None
        return _merged(patch, node, known) if node.outputs[0].dtype == np.float32 else None

    return rewrite(graph, merge)


def _of_tree(node: Node) -> _ByLeaf | None:
    """If its lists fit one another. The lowering checks the rest."""
    attrs, targets = node.attrs, node.attrs.get("n_targets", 1)
    is_plain = attrs.get("aggregate_function", "SUM") == "SUM" and attrs.get("post_transform", "NONE") == "NONE"
    trees, ids = attrs.get("nodes_treeids", ()), attrs.get("nodes_nodeids", ())
    columns = {name: attrs.get(f"nodes_{name}", []) for name in _COLUMNS}
    columns["missing_value_tracks_true"] = columns["missing_value_tracks_true"] or [0] * len(ids)
    if not is_plain or node.inputs[0].rank != 2 or any(name.endswith("_as_tensor") for name in attrs):
        return None
    if len(set(trees)) != 1 or {len(trees), len(set(ids)), *map(len, columns.values())} != {len(ids)}:
        return None
    leaves = [n for n, mode in zip(ids, columns["modes"], strict=True) if mode == b"LEAF"]
    place = {(trees[0], leaf): position for position, leaf in enumerate(leaves)}
    lists, base = [attrs.get(name, ()) for name in _WEIGHTS], attrs.get("base_values") or [0] * targets
    weights = {(place.get((tree, leaf)), target): x for tree, leaf, target, x in zip(*lists, strict=False)}
    if {*map(len, lists)} != {len(weights)} or len(base) != targets or not 0 < len(leaves) * targets <= _MOST_ELEMENTS:
        return None
    table = np.tile(np.array(base, np.float32), (len(leaves), 1))
    for (position, target), weight in weights.items():
        if position is None or not 0 <= target < targets:
            return None
        table[position, target] += np.float32(weight)
    x, columns["featureids"] = _before_selection(node.inputs[0], columns["featureids"])
    return _ByLeaf(_Tree(x, columns, leaves), table)


def _before_selection(x: Tensor, features: list[int]) -> tuple[Tensor, list[int]]:
    """Each tree may have been trained on some of the features."""
    node = made_by(x, "Gather", "ai.onnx.ml.ArrayFeatureExtractor")
    if not node or (node.kind == "Gather" and node.attrs.get("axis") not in (1, -1)) or min(features) < 0:
        return x, features
    (whole, chosen), width = (node.inputs[0], node.inputs[1].value), (node.inputs[0].shape or [None])[-1]
    if whole.rank != 2 or chosen is None or not isinstance(width, int) or not np.isin(chosen, range(width)).all():
        return x, features
    return whole, chosen.ravel()[features].tolist()


def _of_rows(graph: Graph, node: Node, known: dict[Tensor, _ByLeaf]) -> _ByLeaf | None:
    """Runs the node with a row for each leaf, if it reads one tree and keeps its rows apart."""
    trees, y = {known[x].tree for x in node.inputs if x in known}, node.outputs[0]
    if len(trees) != 1 or len(node.outputs) != 1 or not y.shape:
        return None
    (tree,), (rows, *rest) = trees, y.shape
    if rows != shape_of(tree.x)[0] or not all(isinstance(size, int) for size in rest):
        return None
    if math.prod(shape := (len(tree.leaves), *parameters.static(rest, "a row"))) > _MOST_ELEMENTS:
        return None
    if node.kind in RESHAPES and node.inputs[0] in known and has_exact_shape(node):
        table = known[node.inputs[0]].table
        return _ByLeaf(tree, table.reshape(shape)) if table.size == math.prod(shape) else None
    operands = [known[x].table if x in known else _for_every_row(x, node) for x in node.inputs]
    if any(x is None for x in operands) or not _keeps_rows_apart(node, [x in known for x in node.inputs]):
        return None
    inputs = [Tensor(f"input_{position}", value) for position, value in enumerate(operands)]
    infer(graph, trial := Node(node.op, node.name, inputs, [Tensor("output")], dict(node.attrs)))
    values = None if trial.problem else evaluate(graph, trial)
    return _ByLeaf(tree, values[0]) if values and values[0].shape == shape else None


def _for_every_row(x: Tensor, reader: Node) -> Array | None:
    """The value of an operand that all rows read alike."""
    has_rows = reader.kind in ELEMENTWISE and x.rank == reader.outputs[0].rank
    if x.value is not None and has_rows:
        return x.value[:1] if x.value.tobytes() == x.value[:1].tobytes() * len(x.value) else None
    if x.value is not None:
        return x.value
    filled, (rows, *rest) = made_by(x, "ConstantOfShape"), x.shape or [None]
    if not (filled and has_rows and rows == shape_of(reader.outputs[0])[0] and all(isinstance(n, int) for n in rest)):
        return None
    value = numpy_helper.to_array(filled.attrs["value"]).item() if "value" in filled.attrs else 0
    return np.full((1, *parameters.static(shape_of(x)[1:], "a row")), value, x.dtype)


def _keeps_rows_apart(node: Node, has_rows: list[bool]) -> bool:
    """`has_rows` is for each input."""
    x = node.inputs[0]
    if node.kind in ELEMENTWISE:
        return all(each.rank == node.outputs[0].rank for each in compress(node.inputs, has_rows))
    if node.kind == "Gather":
        return has_rows == [False, True] and node.attrs.get("axis", 0) == 0
    if node.kind in ("ArgMax", "ArgMin", "Concat"):
        return all(has_rows) and node.attrs.get("axis", 0) % len(shape_of(x)) != 0
    return node.kind in REDUCTIONS.split() and not any(has_rows[1:]) and 0 not in parameters.axes_reduced_by(node)


def _terms(node: Node) -> list[Tensor]:
    """What the node adds up, if it does. Each has as many elements as the result and in its order, reshaped or not."""
    terms = node.inputs if node.kind in ("Mean", "Sum") else []
    if node.kind in ("ReduceMean", "ReduceSum") and (stack := made_by(node.inputs[0], "Concat")):
        axis = stack.attrs["axis"] % len(shape_of(node.inputs[0]))
        if parameters.axes_reduced_by(node) == [axis] and all(x.shape and x.shape[axis] == 1 for x in stack.inputs):
            terms = stack.inputs
    if len({x.shape for x in terms}) != 1:
        return []
    return [reshape.inputs[0] if (reshape := made_by(x, *RESHAPES)) else x for x in terms]


def _merged(patch: Patch, node: Node, known: dict[Tensor, _ByLeaf]) -> Replacement:
    terms = [known.get(x) for x in _terms(node)]
    found = list(filter(None, terms))
    if len(found) < max(len(terms), 2) or len({(each.tree.x, each.table[0].size) for each in found}) > 1:
        return None
    total = patch.add_node(REGRESSOR, [found[0].tree.x], [True], _ensemble(found)).outputs[0]
    if "Mean" in node.kind:
        total = patch.add("Div", total, np.array(len(found), np.float32))
    return reshape_to(patch, total, node.outputs[0].shape)


def _ensemble(terms: list[_ByLeaf]) -> dict[str, Any]:
    attrs: dict[str, list[Any]] = defaultdict(list)
    for number, term in enumerate(terms):
        tree, table = term.tree, term.table.reshape(len(term.table), -1)
        for name, column in (tree.columns | {"treeids": [number] * len(tree.columns["nodeids"])}).items():
            attrs[f"nodes_{name}"] += column
        is_listed = table != 0
        is_listed[:, 0] |= ~is_listed.any(axis=1)
        leaves, targets = is_listed.nonzero()
        weights = np.full(len(leaves), number), np.array(tree.leaves)[leaves], targets, table[is_listed]
        for name, values in zip(_WEIGHTS, weights, strict=True):
            attrs[name] += values.tolist()
    return {**attrs, "n_targets": terms[0].table[0].size}
