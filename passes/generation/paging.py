"""Turns a causal model of one sequence into a step over tokens of many, whose attention reads a cache in pages.

An encoder becomes a program of its own, which writes the keys and values of cross-attention into such pages.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from ilc.passes.ir import sizes
from ilc.passes.ir.copy import copy_graph
from ilc.passes.ir.graph import Graph, Mark, Node, Tensor
from ilc.passes.ir.match import made_by
from ilc.passes.ir.parameters import shape_of, static
from ilc.passes.ir.rewrite import Patch, Replacement, rewrite
from ilc.passes.simplify import dead_code
from ilc.runtime.generation.decoder import ENCODER, STEP
from ilc.runtime.generation.pages import ENCODER_INPUTS, SOURCE_INPUTS, STEP_INPUTS
from ilc.runtime.generation.requests import PAGE_TOKENS
from ilc.runtime.signature import Dimension

# Pages go back to the system one by one, so each is whole pages of the system's, at their largest usual size.
_PAGE_ALIGNMENT = 1 << 16
_MOST_TOKENS = 1 << 16
_DIMENSIONS = {
    "tokens": Dimension(1, None, _MOST_TOKENS),
    "sequences": Dimension(1, None, _MOST_TOKENS),
    "pages_each": Dimension(1, None, _MOST_TOKENS),
    "wanted": Dimension(0, None, _MOST_TOKENS),
    "pool": Dimension(1, None, 1 << 24),
}
_TOKENS, _SEQUENCES, _PAGES_EACH, _WANTED, _POOL = (sizes.symbol(name, x.min, x.max) for name, x in _DIMENSIONS.items())


def paged_programs(causal: Graph, lanes: int) -> tuple[dict[str, Graph], int]:
    """Their graphs, and the bytes of a page. A page holds a sequence's own keys and values, or its source's."""
    offsets, floats = [], {False: 0, True: 0}
    for node in _attentions(causal):
        heads, (width,) = node.attrs["kv_num_heads"], static(shape_of(node.inputs[1])[-1:], "its width")
        offsets.append(floats[_is_cross(node)])
        # See `page_of` in routines/c/paged_attention.h.
        floats[_is_cross(node)] += PAGE_TOKENS * (2 * width + heads * (-(width // heads) % lanes))
    page_bytes = 4 * max(floats.values()) + -4 * max(floats.values()) % _PAGE_ALIGNMENT
    makers = {ENCODER: _encoder, STEP: _step} if floats[True] else {STEP: _step}
    return {name: make(copy_graph(causal)[0], offsets, page_bytes // 4) for name, make in makers.items()}, page_bytes


def _attentions(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.kind == "Attention" and Mark.ENCODER not in node.marks]


def _is_cross(attention: Node) -> bool:
    return not attention.attrs["is_causal"]


def _inputs(shapes: Mapping[str, sizes.Shape]) -> list[Tensor]:
    tensors = list(map(Tensor, shapes))
    for x in tensors:
        x.dtype, x.shape = np.dtype(np.float32 if x.name == "cache" else np.int64), shapes[x.name]
    return tensors


def _declared(tensors: Sequence[Tensor]) -> list[onnx.ValueInfoProto]:
    return [onnx.ValueInfoProto(name=x.name) for x in tensors]


def _encoder(graph: Graph, offsets: Sequence[int], floats: int) -> Graph:
    tables = _inputs(dict(zip(ENCODER_INPUTS, [(1, _PAGES_EACH), (_POOL, floats)], strict=True)))
    inputs, done = [*graph.inputs[:-1], *tables], []
    dimensions = {x: limits for x, limits in graph.dimensions.items() if x in map(str, shape_of(inputs[0]))}
    graph = replace(graph, inputs=inputs, declared_inputs=_declared(inputs), opsets=dict(graph.opsets))
    graph.dimensions = dimensions | {name: _DIMENSIONS[name] for name in ("pages_each", "pool")}
    for node, offset in zip(_attentions(graph), offsets, strict=True):
        if _is_cross(node):
            patch = Patch(graph, node)
            keys, values = (patch.add("Squeeze", x, np.array([0])) for x in node.inputs[1:])
            attrs = {"key_heads": node.attrs["kv_num_heads"], "layer_offset": offset}
            done.append(patch.add("ilc.PagedWrite", keys, values, *tables, **attrs))
            # At once, so that only one layer's are held.
            place = 1 + max(graph.nodes.index(x.producer) for x in node.inputs[1:] if x.producer)
            graph.nodes[place:place] = patch.nodes
    graph.sink.inputs = [(patch := Patch(graph, graph.sink)).add("Concat", *done, axis=0)]
    graph.nodes, graph.declared_outputs = graph.nodes + patch.nodes, [onnx.ValueInfoProto(name="written")]
    dead_code.run(graph)
    return graph


def _step(graph: Graph, offsets: Sequence[int], floats: int) -> Graph:
    offset_of, tokens = dict(zip(_attentions(graph), offsets, strict=True)), graph.inputs[-1]
    shapes = [(_TOKENS,), (_TOKENS,), (_SEQUENCES, _PAGES_EACH), (_WANTED,), (_POOL, floats)]
    positions, sequences, pages, wanted, cache = own = _inputs(dict(zip(STEP_INPUTS[1:], shapes, strict=True)))
    of_sources = _inputs(dict.fromkeys(SOURCE_INPUTS, (_TOKENS,))) if graph.inputs[1:] else []
    tokens.name, tokens.shape, inputs = STEP_INPUTS[0], (_TOKENS,), [tokens, *own, *of_sources]
    graph = replace(graph, inputs=inputs, declared_inputs=_declared(inputs), opsets=dict(graph.opsets))
    graph.dimensions, graph.assumptions = _DIMENSIONS, []

    def page(patch: Patch, node: Node) -> Replacement:
        if not (attention := made_by(node.inputs[0], "Attention")) or attention not in offset_of:
            return None
        q, *others = (each.inputs[0] for x in attention.inputs[:3] if (each := made_by(x, "Unsqueeze")))
        attrs = {"heads": attention.attrs["q_num_heads"], "key_heads": attention.attrs["kv_num_heads"]}
        attrs |= {"scale": attention.attrs["scale"], "layer_offset": offset_of[attention], "name": attention.name}
        if _is_cross(attention):
            return patch.add("ilc.PagedCrossAttention", q, *of_sources[::-1], pages, cache, **attrs)
        # Reversed, so that a token's part of it runs the way its keys do.
        bias = [np.asarray(x.producer.inputs[0].value)[0, :, ::-1].copy() for x in attention.inputs[3:] if x.producer]
        return patch.add("ilc.PagedAttention", q, *others, positions, sequences, pages, cache, *bias, **attrs)

    def look_up(patch: Patch, node: Node) -> Replacement:
        """The first rows of a table, one for each token."""
        is_table = node.kind == "Slice" and (end := made_by(node.inputs[2], "Shape")) and end.inputs[0] is tokens
        return patch.add("Gather", node.inputs[0], positions) if is_table else None

    for node in graph.nodes:
        node.stale = True
    rewrite(graph, look_up, lambda patch, node: page(patch, node) if node.kind == "Squeeze" else None)
    _end_on_wanted_rows(graph, wanted)
    return graph


def _end_on_wanted_rows(graph: Graph, wanted: Tensor) -> None:
    """What no attention reads is computed only for the tokens whose logits are wanted."""
    early: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.domain == "ilc" or any(user in early for y in node.outputs for user in y.users):
            early.add(node)
    patch, taken = Patch(graph, Node("Rows", "wanted rows", [])), dict[Tensor, Tensor]()
    late = [node for node in graph.nodes if node not in early]
    for node in (*late, graph.sink):
        for position, x in enumerate(node.inputs):
            if (x.producer in early or x in graph.inputs) and x.shape and not isinstance(x.shape[0], int):
                node.inputs[position] = taken.get(x) or taken.setdefault(x, patch.add("Gather", x, wanted))
                node.stale = True
    graph.nodes = [*(node for node in graph.nodes if node in early), *patch.nodes, *late]
    rewrite(graph)  # for its inference
