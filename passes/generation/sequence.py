"""Rewrites the graph of one step as a causal model: input_ids[sequence] -> logits[sequence, vocabulary].

That is still standard ONNX, so it is quantized and simulated like any model. A target that generates text then reads
each Attention through its cache. After an encoder, the model starts with that, and the tokens are its second input.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from ilc.passes.generation.cache import Layer, find_layers
from ilc.passes.generation.decoder import SEQUENCE, Decoder, context_of, unrecognized
from ilc.passes.generation.positions import split_by_source, tabulate
from ilc.passes.generation.rows import for_all_rows, with_rows_of
from ilc.passes.ir import sizes
from ilc.passes.ir.graph import Array, Graph, Node, Tensor
from ilc.passes.ir.parameters import shape_of
from ilc.passes.ir.rewrite import Patch, remove_if_unused
from ilc.runtime.errors import OptionError
from ilc.runtime.generation.interface import DECODER_TOKENS, TOKENS
from ilc.runtime.signature import Dimension

LOGITS = "logits"


def run(graph: Graph, decoder: Decoder, encoder: Graph | None) -> int:
    if stuck := next((node for node in graph.nodes if node.problem or node.outputs[0].shape is None), None):
        cause = f"is not valid for one token: {stuck.problem}" if stuck.problem else "is not supported in a decoder"
        cause += f" with {stuck.unproven}" * bool(stuck.unproven)
        raise unrecognized("step", f"{stuck} {cause}")
    interface, (of_tokens, of_position) = decoder.interface, split_by_source(graph, decoder)
    layers, logits = find_layers(graph, interface, of_tokens), graph.outputs[interface.logits]
    nodes = _needed(graph, logits, layers, of_position)
    read = list(dict.fromkeys(x for node in nodes for x in _operands(node, layers)))
    if growing := next((x for x in (*read, logits) if x and not all(isinstance(n, int) for n in shape_of(x))), None):
        raise unrecognized("step", f"the size of {growing.name!r} varies, outside attention")
    if stray := next((x for x in read if x in graph.inputs and x in of_tokens and x.name != TOKENS), None):
        raise unrecognized("step", f"{stray.name!r} is read outside attention")
    _check_vocabulary(logits, decoder)
    masks = [mask for layer in layers.values() for mask in layer.masks]
    tables, biases = tabulate(graph, decoder, [x for x in read if x in of_position], masks)
    _rebuild(graph, nodes, layers, _Known(tables, biases, encoder.outputs if encoder else {}), logits)
    if encoder:
        _put_after(encoder, graph)
    return len(layers)


@dataclass(frozen=True)
class _Known:
    """What the tokens do not change."""

    tables: Mapping[Tensor, Array]
    biases: Mapping[Tensor, Array]
    encoded: Mapping[str, Tensor]  # keys and values, by the names of the inputs that held them


def _put_after(encoder: Graph, graph: Graph) -> None:
    graph.inputs[0].name = graph.declared_inputs[0].name = DECODER_TOKENS
    encoder.sink.inputs = []
    graph.inputs[:0], graph.declared_inputs[:0], graph.nodes[:0] = (
        encoder.inputs,
        encoder.declared_inputs,
        encoder.nodes,
    )
    graph.dimensions, graph.assumptions = encoder.dimensions | graph.dimensions, encoder.assumptions
    graph.opsets = encoder.opsets | graph.opsets


def _rebuild(graph: Graph, nodes: list[Node], layers: Mapping[Node, Layer], known: _Known, logits: Tensor) -> None:
    tokens, context = Tensor(TOKENS), context_of(graph)
    tokens.dtype, tokens.shape = np.dtype(np.int64), (sizes.symbol(SEQUENCE, 1, context),)
    patches = [start := Patch(graph, Node("Start", "decoder", []))]
    made, length = (
        {x: with_rows_of(start, tokens, (1, 1)) for x in graph.inputs if x.name == TOKENS},
        start.add("Shape", tokens),
    )
    made |= {x: _first_rows(start, x.name, table, length) for x, table in known.tables.items()}
    in_rows, places = {x for x in made.values() if x.value is None}, _counting(start, length)
    distances = start.add("Max", start.add("Sub", start.add("Unsqueeze", places, np.array([1])), places), np.array(0))
    for node in nodes:
        patches.append(patch := Patch(graph, node))
        given = [made.get(x) or made.setdefault(x, Tensor(x.name, x.value)) for x in _operands(node, layers)]
        results: Sequence[Tensor]
        if in_rows.isdisjoint(given):
            results = patch.add_node(node.kind, given, node.outputs, dict(node.attrs)).outputs
        elif node in layers:
            attended = _attention(patch, layers[node], given, known, distances)
            in_rows.update(results := [with_rows_of(patch, attended, shape_of(node.outputs[0]))])
        else:
            in_rows.update(results := for_all_rows(patch, node, given, in_rows))
        made.update(zip(node.outputs, results, strict=True))
        for own in (each for each in patch.nodes if each.name == node.name):
            own.replaces = node.replaces

    patches.append(end := Patch(graph, Node("End", "decoder", [])))
    graph.sink.inputs = [with_rows_of(end, made[logits], shape_of(logits)[-1:])]
    graph.inputs, graph.dimensions, graph.assumptions = [tokens], {SEQUENCE: Dimension(1, None, context)}, []
    graph.declared_inputs, graph.declared_outputs = ([onnx.ValueInfoProto(name=name)] for name in (TOKENS, LOGITS))
    for node in reversed(added := [node for patch in patches for node in patch.nodes]):
        remove_if_unused(node)
    graph.nodes = [node for node in added if node.outputs]


def _operands(node: Node, layers: Mapping[Node, Layer]) -> list[Tensor]:
    return layers[node].new if node in layers else node.inputs


def _needed(graph: Graph, logits: Tensor, layers: Mapping[Node, Layer], tabulated: set[Tensor]) -> list[Node]:
    wanted, nodes = {logits}, []
    for node in reversed(graph.nodes):
        if not wanted.isdisjoint(node.outputs):
            nodes.append(node)
            wanted.update(x for x in _operands(node, layers) if x not in tabulated)
    return nodes[::-1]


def _check_vocabulary(logits: Tensor, decoder: Decoder) -> None:
    shape, interface = shape_of(logits), decoder.interface
    if logits.dtype != np.float32 or not shape or sizes.product(shape) != shape[-1]:
        raise unrecognized("output of logits", f"for one token, {interface.logits!r} is {logits.dtype}{list(shape)}")
    if not sizes.at_most(decoder.vocabulary, shape[-1]):
        raise OptionError(
            f"the tokenizer has {decoder.vocabulary} tokens, and {interface.logits!r} scores only {shape[-1]}. "
            "Give this model's own tokenizer, and export the model with its language head."
        )


def _first_rows(patch: Patch, name: str, table: Array, length: Tensor) -> Tensor:
    if (table == table[0]).all():
        return Tensor(name, table[0, ...])
    return patch.add("Slice", table, np.array([0]), length, name=name)


def _counting(patch: Patch, length: Tensor) -> Tensor:
    return patch.add("Range", np.array(0), patch.add("Squeeze", length, np.array([0])), np.array(1))


def _attention(patch: Patch, layer: Layer, new: Sequence[Tensor], known: _Known, distances: Tensor) -> Tensor:
    """Between an Unsqueeze for each of `new` and a Squeeze, which is how targets find it again."""
    heads = (layer.heads, layer.keys.heads, layer.keys.heads)
    rows = (with_rows_of(patch, x, [count * layer.keys.depth]) for x, count in zip(new, heads, strict=False))
    operands = [patch.add("Unsqueeze", x, np.array([0])) for x in rows]
    if layer.keys.is_cross:
        operands += (known.encoded[each.past] for each in (layer.keys, layer.values))
    elif biases := [known.biases[x.tensor] * x.factor for x in layer.masks if x.factor and x.tensor in known.biases]:
        operands.append(patch.add("Gather", np.array(biases).sum(0, keepdims=True), distances, axis=2))
    attrs: dict[str, Any] = {"q_num_heads": heads[0], "kv_num_heads": heads[1], "scale": layer.scale}
    result = patch.add("Attention", *operands, is_causal=int(not layer.keys.is_cross), **attrs)
    return patch.add("Squeeze", result, np.array([0]))
