"""An encoder, followed by what the decoder's first call makes of its output: the keys and values of cross-attention."""

from collections.abc import Sequence

import numpy as np
import onnx

from ilc.passes.generation.decoder import Decoder, bind, linked, unrecognized
from ilc.passes.ir.graph import Graph, Mark
from ilc.passes.ir.rewrite import Patch
from ilc.passes.onnx_io.source import Source
from ilc.passes.pipeline import Pass
from ilc.passes.shapes.dimensions import reshape_inputs
from ilc.passes.simplify import dead_code, static_branches
from ilc.runtime.generation.interface import ENCODED, HAS_PAST, MASK, SOURCE_MASK


def encoder_graph(source: Source, decoder: Decoder, step: Graph, passes: Sequence[Pass]) -> Graph:
    """Its outputs are [1, source, heads * depth], and are named after the step's inputs that they stand for."""
    encoder, interface = decoder.encoder, decoder.interface
    assert encoder
    graph, first = (linked(each, True, lambda op: None) for each in (encoder.source, source))
    graph.dimensions, graph.unknowns, graph.opsets = encoder.dimensions, step.unknowns, first.opsets | graph.opsets
    given = next(x for x in graph.inputs if x.name == encoder.input)
    given.shape, start = encoder.features or (1, encoder.length), Patch(graph, graph.sink)
    masks = {
        name: start.add("Expand", np.ones((), dtype), start.add("Shape", given))
        for name, dtype in ((MASK, encoder.mask), (SOURCE_MASK, interface.inputs.get(SOURCE_MASK)))
        if dtype
    }
    bind(graph, masks)
    unused = interface.feeds(np.zeros((1, 1), int), 0, 0, interface.empty())
    bind(first, unused | {ENCODED: graph.outputs[encoder.output]} | {x: y for x, y in masks.items() if x != MASK})
    assert not unused[HAS_PAST] and not first.inputs

    cross = [each for each in interface.cache if each.is_cross]
    graph.sink.inputs, first.sink.inputs = [first.outputs[each.present] for each in cross], []
    graph.declared_outputs = [onnx.ValueInfoProto(name=each.past) for each in cross]
    graph.nodes = [*start.nodes, *graph.nodes, *first.nodes]
    reshape_inputs(graph, {given.name: given.shape})
    static_branches.run(graph)
    end = Patch(graph, graph.sink)
    graph.sink.inputs = [
        end.add(
            "Reshape",
            end.add("Transpose", end.add("Cast", y, to=onnx.TensorProto.FLOAT), perm=[0, 2, 1, 3]),
            np.array([1, -1, each.heads * each.depth]),
        )
        for y, each in zip(graph.sink.inputs, cross, strict=True)
    ]
    graph.nodes += end.nodes
    dead_code.run(graph)
    for each in passes:
        each.run(graph)
    for node in graph.nodes:
        node.marks |= Mark.ENCODER
    if odd := next((name for name, y in graph.outputs.items() if (y.shape or ())[1:2] != (encoder.length,)), None):
        raise unrecognized("cross-attention", f"{odd!r} does not have one row for each of the encoder's")
    return graph
