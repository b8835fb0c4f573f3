"""Takes the names of classes out of a graph that only hands them out: a final ZipMap, and labels that are strings."""

from collections.abc import Iterable

import numpy as np
import onnx

from ilc.passes.ir.graph import Graph, Node, Tensor
from ilc.passes.ir.match import only_made_for
from ilc.passes.ir.rewrite import remove_if_unused, rewrite

_LOOKUPS = ("Gather", "ai.onnx.ml.ArrayFeatureExtractor")
_CLASSIFIERS = {
    "ai.onnx.ml.LinearClassifier": "classlabels_ints",
    "ai.onnx.ml.SVMClassifier": "classlabels_ints",
    "ai.onnx.ml.TreeEnsembleClassifier": "classlabels_int64s",
}


def run(graph: Graph) -> int:
    labels = {}
    for position, (name, output) in enumerate(graph.outputs.items()):
        if graph.sink.inputs.count(output) == 1 and (found := _unzip(graph, position) or _number(output)):
            labels[name] = found
            graph.declared_outputs[position] = onnx.ValueInfoProto(name=name)
    graph.labels = graph.labels | labels
    # Within an ensemble, only a classifier's scores are read.
    unread = [node for node in graph.nodes if _has_names(node) and not node.outputs[0].users]
    for node in unread:
        _take_names(node)
    rewrite(graph)
    return len(labels) + len(unread)


def _has_names(node: Node) -> bool:
    return node.kind in _CLASSIFIERS and bool(node.attrs.get("classlabels_strings"))


def _take_names(classifier: Node) -> list[str | int]:
    """It then gives their positions."""
    names = _text(classifier.attrs.pop("classlabels_strings"))
    classifier.attrs[_CLASSIFIERS[classifier.kind]], classifier.stale = list(range(len(names))), True
    return names


def _text(names: Iterable[bytes | str | int]) -> list[str | int]:
    return [name.decode() if isinstance(name, bytes) else name for name in names]


def _behind(x: Tensor, *kinds: str) -> Tensor:
    while node := only_made_for(x, *kinds):
        x = node.inputs[0]
    return x


def _unzip(graph: Graph, position: int) -> dict[str, object] | None:
    output = graph.sink.inputs[position]
    node = _behind(output, "Identity").producer
    if not node or node.kind != "ai.onnx.ml.ZipMap" or not output.producer:
        return None
    names = _text(node.attrs.get("classlabels_strings") or node.attrs["classlabels_int64s"])
    graph.sink.inputs[position] = node.inputs[0]
    remove_if_unused(output.producer)
    return {"form": "maps", "names": names}


def _number(output: Tensor) -> dict[str, object] | None:
    label = _behind(output, "Identity", "Reshape")
    if not (node := label.producer) or len(label.users) > 1:
        return None
    if _has_names(node) and label is node.outputs[0]:
        names = _take_names(node)
    elif node.kind in _LOOKUPS and (table := node.inputs[0].value) is not None and table.dtype == object:
        names = _text(table.ravel())
        node.inputs[0] = Tensor(node.inputs[0].name, np.arange(table.size).reshape(table.shape))
    else:
        return None
    node.stale = True
    return {"form": "text", "names": names}
