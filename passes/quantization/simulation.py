"""Runs graphs of any precision on the CPU, faithfully: on ONNX Runtime with its optimizations off.

Its optimizer deletes a Relu before an FP8 QuantizeLinear and alters biases, and its float16 nodes skip the rounding
between them, so neither can be used to judge a graph. It has almost no bfloat16 kernels. So a 16-bit node runs in
float32, and its result is rounded.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx

from ilc.passes.ir import subgraphs
from ilc.passes.ir.copy import copy_graph
from ilc.passes.ir.graph import Array, Graph, Node, Tensor
from ilc.passes.ir.rewrite import Patch, Replacement, rewrite
from ilc.passes.legalize import function_bodies, older_opset
from ilc.passes.onnx_io.save import external_tensor, to_model
from ilc.passes.onnx_io.session import open_session
from ilc.passes.onnx_io.source import graphs_in
from ilc.passes.quantization.int16 import simulate_rounding
from ilc.runtime.errors import UnsupportedError
from ilc.runtime.machine import usable_cores
from ilc.runtime.runners import Call
from ilc.runtime.runners.ort import WEIGHTS
from ilc.runtime.strings import encoder

# ONNX Runtime trails the standard for these: it has no kernel past `_COVERED_OPSET`. A test holds the list to its
# kernel registry, which cannot be asked here: onnxruntime-gpu crashes on that where there is no GPU.
TRAILING = (
    *("GlobalLpPool", "MaxRoiPool", "Multinomial", "RoiAlign", "Scatter", "Upsample"),
    *("Bernoulli", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
)
_COVERED_OPSET = 21


def spell_out(graph: Graph) -> None:
    """Rewrites the graph in operators that ONNX Runtime has, and runs exactly as the standard says."""
    rewrite(graph, _widen_half, _spell_swish, simulate_rounding)
    if graph.opset > _COVERED_OPSET and (node := next(filter(_trails, graph.nodes), None)):
        _lower_opset(graph, str(node))


def _trails(node: Node) -> bool:
    inner = (each.op_type for body in node.subgraphs for nested in graphs_in(body) for each in nested.node)
    return any(op in TRAILING for op in (node.kind, *inner))


def _lower_opset(graph: Graph, trailing: str) -> None:
    """A model has one opset, so the operators that came later give way to their function bodies."""

    def is_newer(node: Node) -> bool:
        return not older_opset.means_the_same(node, _COVERED_OPSET, graph.opset)

    subgraphs.open_all(graph)
    for each in subgraphs.graphs_in(graph):
        function_bodies.run(each, is_newer)
        if node := next(filter(is_newer, each.nodes), None):
            raise UnsupportedError(
                f"ONNX Runtime, which simulates the model, runs {trailing} only up to opset {_COVERED_OPSET}, and "
                f"{node} needs a later one. Export the model at opset {_COVERED_OPSET}."
            )
    subgraphs.close_all(graph)
    older_opset.claim(graph, _COVERED_OPSET)


def _is_half(x: Tensor) -> bool:
    return str(x.dtype) in ("float16", "bfloat16")


def _widen_half(patch: Patch, node: Node) -> Replacement:
    if node.kind in ("Cast", "ConstantOfShape") or "Quantize" in node.op:
        return None
    if not _is_half(node.outputs[0]) or not any(map(_is_half, node.inputs)):
        return None
    wide = [patch.add("Cast", x, to=onnx.TensorProto.FLOAT) if _is_half(x) else x for x in node.inputs]
    attrs = {name: value for name, value in node.attrs.items() if name != "output_dtype"}
    results = patch.add_node(node.kind, wide, node.outputs, attrs).outputs
    return [
        patch.add("Cast", new, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(old.dtype))) if _is_half(old) else new
        for old, new in zip(node.outputs, results, strict=True)
    ]


def _spell_swish(patch: Patch, node: Node) -> Replacement:
    if node.kind != "Swish":
        return None
    x = node.inputs[0]
    return patch.add("Mul", x, patch.add("Sigmoid", patch.add("Mul", x, np.array(node.attrs.get("alpha", 1), x.dtype))))


class Simulator:
    """Variants of one graph share their weights through one file, so that each is quick to open."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stored: dict[int, tuple[Array, onnx.TensorProto]] = {}  # the array is held so that its id stays its own

    def _store(self, name: str, value: Array) -> onnx.TensorProto:
        if id(value) not in self._stored:
            with (self._folder / WEIGHTS).open("ab") as file:
                self._stored[id(value)] = value, external_tensor(name, value, file, WEIGHTS)
        tensor = self._stored[id(value)][1]
        tensor.name = name
        return tensor

    def open(self, graph: Graph, threads: int | None = None) -> Call:
        spell_out(runnable := copy_graph(graph)[0])
        older_opset.run(runnable, _COVERED_OPSET)
        try:
            model = to_model(runnable, self._store).SerializeToString()
            run = open_session(model, optimize=False, threads=threads or usable_cores(), folder=str(self._folder))
        except Exception as error:
            raise UnsupportedError(f"quantizing runs the model on ONNX Runtime, which refuses it: {error}") from error
        encode = encoder(graph.text_inputs)
        return lambda feeds: run(encode(feeds))


@contextmanager
def simulator() -> Iterator[Simulator]:
    with tempfile.TemporaryDirectory(prefix="ilc-") as folder:
        yield Simulator(Path(folder))
