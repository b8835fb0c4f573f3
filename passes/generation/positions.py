"""Evaluates whatever a decoder computes without looking at the text, at every position.

That makes tables of rotary angles and of position embeddings, however they are spelled, and of any bias on the
scores. It also proves that no mask hides a key.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import onnx

from ilc.passes.generation.cache import Mask
from ilc.passes.generation.decoder import (
    PAST,
    SOURCE,
    Decoder,
    context_of,
    end_context,
    shape_one_step,
    unrecognized,
)
from ilc.passes.ir import sizes
from ilc.passes.ir.copy import copy_graph
from ilc.passes.ir.graph import Array, Graph, Node, Tensor
from ilc.passes.ir.parameters import shape_of, static
from ilc.passes.ir.rewrite import remove_if_unused
from ilc.passes.quantization.rules import MASK_LEVEL
from ilc.passes.quantization.simulation import simulator
from ilc.passes.shapes.dimensions import reshape_inputs
from ilc.runtime.generation.interface import ENCODED, MASK, SOURCE_MASK, TOKENS

_COUNT = "count"  # of the tokens in a call
_ROUNDING = 2.0**-21  # of a few float32 operations


class _Refused(Exception):
    """By the model, as at the end of a table of positions."""


def split_by_source(graph: Graph, decoder: Decoder) -> tuple[set[Tensor], set[Tensor]]:
    """The tensors that depend on the text, and the others that depend on its length or on positions."""
    texts = {TOKENS, ENCODED, *(each.past for each in decoder.interface.cache)}
    of_tokens = _dependents(graph, (x for x in graph.inputs if x.name in texts))
    shapes = (y for node in graph.nodes for y in node.outputs if y.symbolic is not None)
    return of_tokens, _dependents(graph, [*graph.inputs, *shapes]) - of_tokens


def _dependents(graph: Graph, sources: Iterable[Tensor]) -> set[Tensor]:
    """Of their values. A shape depends on none."""
    found = set(sources)
    for node in graph.nodes:
        if node.outputs[0].symbolic is None and not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def tabulate(
    graph: Graph, decoder: Decoder, wanted: Sequence[Tensor], masks: Sequence[Mask]
) -> tuple[dict[Tensor, Array], dict[Tensor, Array]]:
    """Each of `wanted` with the position as a further, first axis; and the masks that are biases, as [head, distance].

    The context ends where another mask would matter.
    """
    masks, rows = list({(mask.tensor, mask.neutral, mask.factor is None): mask for mask in masks}.values()), []
    biases, limits = dict[Tensor, Array](), graph.dimensions.get(SOURCE)
    with _evaluating(graph, [*wanted, *(mask.tensor for mask in masks)]) as evaluate:
        try:
            for position in range(context_of(graph)):
                found = [evaluate(position, 1, source) for source in ((limits.min, limits.max) if limits else (0,))]
                for mask, value in (pair for each in found for pair in zip(masks, each[len(wanted) :], strict=True)):
                    _follow_mask(mask, value, position, context_of(graph), biases)
                if limits and not all(map(np.array_equal, found[0][: len(wanted)], found[1])):
                    raise unrecognized("use of positions", "they depend on the length of the source")
                rows.append(found[0][: len(wanted)])
        except _Refused as refusal:
            end_context(graph, decoder, len(rows), str(refusal))
    tables = {x: np.stack(each) for x, each in zip(wanted, zip(*rows, strict=True), strict=True)}
    return tables, {x: each[:, : len(rows)] for x, each in biases.items()}


def _follow_mask(mask: Mask, value: Array, position: int, context: int, biases: dict[Tensor, Array]) -> None:
    """A bias gains its next distance. It is relative to the token's own key, since softmax ignores a shift."""
    if mask.tensor not in biases and (value == mask.neutral).all():
        return
    if value.dtype == bool or (value < MASK_LEVEL).any():
        raise _Refused(f"{mask.node} hides keys, as a sliding window does")
    if mask.factor is None:
        raise unrecognized("mask", f"{mask.node} adds a bias to cross-attention, or after the softmax")
    heads = static(shape_of(mask.node.outputs[0])[:-1], "its heads")
    by_distance = np.broadcast_to(value, (*heads, position + 1)).reshape(-1, position + 1)[:, ::-1]
    if mask.tensor not in biases:
        biases[mask.tensor] = np.zeros((len(by_distance), context), np.float32)
    table, relative = biases[mask.tensor], by_distance - by_distance[:, :1]
    table[:, position] = relative[:, -1]
    if not np.abs(relative - table[:, : position + 1]).max() <= _ROUNDING * np.abs(value).max():
        raise unrecognized("mask", f"{mask.node} adds a bias to the scores that does not follow from distances alone")


def limit_to_steady_prompts(graph: Graph, decoder: Decoder) -> int:
    """Ends the context where a longer prompt would change what its first tokens get, which no cache can follow."""
    if not decoder.interface.takes_several(past=1):
        return 0
    prompt, context = copy_graph(graph)[0], context_of(graph)
    reshape_inputs(prompt, decoder.shapes(0, sizes.symbol(_COUNT, 1, context)))
    of_tokens, of_position = split_by_source(prompt, decoder)
    read = (x for node in prompt.nodes if node.outputs[0] in of_tokens for x in _but_lengths(node) if x in of_position)
    # Masks have two axes that grow, and would be too large.
    tables = [x for x in dict.fromkeys(read) if x.symbolic is None and _growing_axes(x) < 2]
    with _evaluating(prompt, tables) as evaluate:

        def changed(length: int) -> list[str] | None:
            try:
                pairs = zip(tables, evaluate(0, 2, 0), evaluate(0, length, 0), strict=True)
            except _Refused:  # `tabulate` finds that too
                return None
            return [x.name for x, a, b in pairs if not np.allclose(b[tuple(map(slice, a.shape))], a, equal_nan=True)]

        if changed(context) == []:
            return 0
        length = bisect_left(range(context), True, lo=2, key=lambda n: changed(n) != [])
        if not (names := changed(length)):
            return 0
    obstacle = f"{names[0]!r} changes with the prompt's length"
    if length == 3:  # the first that can differ
        raise unrecognized("use of positions", obstacle)
    end_context(graph, decoder, length - 1, f"{obstacle}, as in LongRoPE")
    shape_one_step(graph, decoder)
    return 1


def _but_lengths(node: Node) -> list[Tensor]:
    return node.inputs[:5] + node.inputs[7:] if node.op == "GroupQueryAttention" else node.inputs


def _growing_axes(x: Tensor) -> int:
    return 2 if x.shape is None else sum(not isinstance(size, int) for size in x.shape)


@contextmanager
def _evaluating(graph: Graph, outputs: Sequence[Tensor]) -> Iterator[Callable[[int, int, int], list[Array]]]:
    """A function of the tokens in the past, the call and the source. Shapes become inputs, so no text is needed."""
    part, _, counterpart = copy_graph(graph)
    part.sink.inputs = [counterpart[x] for x in outputs]
    shapes = [node.outputs[0] for node in part.nodes if node.kind in ("Shape", "Size")]
    for number, x in enumerate(x for x in shapes if x.symbolic is not None):
        x.name, node = f"ilc/shape_{number}", x.inputs[0]
        node.inputs.clear()
        node.outputs.clear()
    for node in reversed(part.nodes):
        remove_if_unused(node)
    inputs = [x for x in (*part.inputs, *shapes) if x.users and not x.producer]
    part = replace(
        part,
        inputs=inputs,
        nodes=[node for node in part.nodes if node.outputs],
        declared_inputs=[onnx.ValueInfoProto(name=x.name) for x in inputs],
        declared_outputs=[onnx.ValueInfoProto(name=f"ilc/output_{n}") for n in range(len(outputs))],
    )
    with simulator() as simulation:
        run = simulation.open(part, threads=1) if outputs else lambda feeds: {}

        def evaluate(past: int, count: int, source: int) -> list[Array]:
            feeds = {x.name: _value(x, {PAST: past, _COUNT: count, SOURCE: source}) for x in inputs}
            try:
                return list(run(feeds).values())
            except Exception as error:
                raise _Refused(str(error).partition("\n")[0].rpartition("Status Message: ")[2]) from error

        yield evaluate


def _value(x: Tensor, at: Mapping[str, int]) -> Array:
    if x.symbolic is not None:
        return np.array([sizes.evaluate_at(each, at) for each in x.symbolic.flat], x.dtype).reshape(x.symbolic.shape)
    if x.name in (MASK, SOURCE_MASK):
        return np.ones([sizes.evaluate_at(size, at) for size in shape_of(x)], x.dtype)
    return np.array(np.arange(at[PAST], at[PAST] + at[_COUNT]), x.dtype, ndmin=x.rank or 0)
