"""What makes a model a decoder, and the graph of one of its steps."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from ilc.passes.ir.graph import Array, Graph, Tensor
from ilc.passes.ir.rewrite import redirect
from ilc.passes.ir.sizes import Dim, Shape, symbol
from ilc.passes.onnx_io.load import link_model
from ilc.passes.onnx_io.source import Source
from ilc.passes.shapes.dimensions import reshape_inputs
from ilc.passes.simplify import static_branches
from ilc.runtime.errors import OptionError, UnsupportedError
from ilc.runtime.generation.interface import (
    ENCODED,
    HAS_PAST,
    LOGITS_KEPT,
    MASK,
    PLACES,
    POSITIONS,
    SOURCE_MASK,
    TOKENS,
    Interface,
)
from ilc.runtime.signature import Dimension

# A graph with rotary embeddings does not say how long a text it was trained on.
DEFAULT_CONTEXT, MAX_CONTEXT = 4096, 1 << 17
PAST = "past"  # the dimension of a step: the tokens in the cache, and so the position of the next
SEQUENCE = "sequence"  # the dimension of a causal model
SOURCE = "source"  # both also have this one, after an encoder of text


@dataclass(frozen=True)
class Encoder:
    source: Source
    input: str
    dtype: str
    mask: str | None  # the type of its attention mask, if it takes one
    output: str
    width: int  # of that
    features: tuple[int, ...] = ()  # the shape of its input, unless that is text
    positions: int | None = None  # that it then gives
    most_tokens: int = DEFAULT_CONTEXT

    @property
    def length(self) -> Dim:
        return self.positions or symbol(SOURCE, 1, self.most_tokens)

    @property
    def dimensions(self) -> dict[str, Dimension]:
        return {} if self.positions else {SOURCE: Dimension(1, None, self.most_tokens)}


@dataclass(frozen=True)
class Decoder:
    interface: Interface
    tokenizer: str  # as JSON
    vocabulary: int  # of the tokenizer
    end_tokens: Mapping[str, int]
    context: int  # unless the graph ends sooner
    is_context_asked: bool  # then that is an error
    encoder: Encoder | None = None
    template: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # from its folder, for the runner

    def shapes(self, past: Dim, count: Dim) -> dict[str, Shape]:
        """Of the inputs, for the next `count` tokens of one sequence."""
        source, width = (self.encoder.length, self.encoder.width) if self.encoder else (0, 0)
        shapes: dict[str, Shape] = {TOKENS: (1, count), MASK: (1, past + count), POSITIONS: (1, count)}
        shapes |= {PLACES: (count,), ENCODED: (1, source, width), SOURCE_MASK: (1, source)}
        return shapes | {x.past: (1, x.heads, source if x.is_cross else past, x.depth) for x in self.interface.cache}


def load_step(source: Source, decoder: Decoder, freeze_defaults: bool, objection: Callable[[str], str | None]) -> Graph:
    graph = linked(source, freeze_defaults, objection)
    bind(graph, {HAS_PAST: np.array([True]), LOGITS_KEPT: np.array(1)})
    graph.dimensions = {PAST: Dimension(0, None, decoder.context - 1)}
    graph.dimensions |= decoder.encoder.dimensions if decoder.encoder else {}
    if HAS_PAST in decoder.interface.inputs:
        reshape_inputs(graph, decoder.shapes(symbol(PAST, 0, decoder.context - 1), 1))
        static_branches.run(graph)
    shape_one_step(graph, decoder)
    return graph


def linked(source: Source, freeze_defaults: bool, objection: Callable[[str], str | None]) -> Graph:
    graph = link_model(source, freeze_defaults, objection)
    if graph.held_back:
        raise unrecognized("opset", graph.held_back)
    return graph


def bind(graph: Graph, values: Mapping[str, Array | Tensor]) -> None:
    """Those of these that are inputs no longer are."""
    for x in graph.inputs:
        if (value := values.get(x.name)) is not None:
            redirect(x, value if isinstance(value, Tensor) else Tensor(x.name, value.astype(x.dtype)))
    graph.inputs = [x for x in graph.inputs if x.name not in values]
    graph.declared_inputs = [x for x in graph.declared_inputs if x.name not in values]


def context_of(graph: Graph) -> int:
    """The most tokens in a text, for a step or for a causal model."""
    return graph.dimensions[PAST].max + 1 if PAST in graph.dimensions else graph.dimensions[SEQUENCE].max


def shape_one_step(graph: Graph, decoder: Decoder) -> None:
    """One token of one sequence, which leaves the lengths of the past and of any source as the only dimensions."""
    context, longest = context_of(graph), {name: limits.max for name, limits in graph.dimensions.items()}
    reshape_inputs(graph, decoder.shapes(symbol(PAST, 0, context - 1), 1))
    unmet = ((past, x) for past in range(context) for x in graph.assumptions if not x.holds(longest | {PAST: past}))
    # A slice of a stored mask has a plain size only for a past that is known to fit.
    for past, need in islice(unmet, 1):
        end_context(graph, decoder, past, f"{need.node} needs {need.left} {need.relation} {need.right}")
        shape_one_step(graph, decoder)


def end_context(graph: Graph, decoder: Decoder, position: int, obstacle: str) -> None:
    """For a step that cannot take this position."""
    if position < 2:
        raise unrecognized("use of positions", f"at position {position}, {obstacle}")
    if decoder.is_context_asked:
        raise OptionError(f"--context can be {position} at most for this model. Past that, {obstacle}")
    graph.dimensions, graph.why_bounded = graph.dimensions | {PAST: Dimension(0, None, position - 1)}, obstacle


def unrecognized(part: str, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"the decoder's {part} was not recognized: {cause}.\n"
        "--target ort-cpu and cuda generate text from the graph as it is."
    )
