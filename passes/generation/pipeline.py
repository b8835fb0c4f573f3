"""The passes for a decoder: a target's own, between those that prepare the step and those that remove its cache."""

from collections.abc import Callable
from functools import cache, partial

from ilc.passes.generation import fused, rotary, sequence
from ilc.passes.generation.decoder import Decoder
from ilc.passes.generation.encoder import encoder_graph
from ilc.passes.generation.positions import limit_to_steady_prompts
from ilc.passes.ir.graph import Graph
from ilc.passes.onnx_io.source import Source
from ilc.passes.pipeline import ATTENTION, DEAD_CODE, NAN_GUARDS, PACKED_HEADS, TIED_EMBEDDINGS, Pass

Passes = tuple[Pass, ...]

# The cache is found in attention that is spelled out.
_LEFT_OUT = (DEAD_CODE, NAN_GUARDS, ATTENTION, PACKED_HEADS, TIED_EMBEDDINGS)
_UNFUSING = Pass("fused-operators", fused.run)


def decoder_passes(source: Source, decoder: Decoder) -> Callable[[Passes], Passes]:
    """Targets with equal passes get equal lists, and so share the work."""
    first = DEAD_CODE, Pass("steady-prompts", partial(limit_to_steady_prompts, decoder=decoder)), _UNFUSING

    @cache
    def last(own: Passes) -> Passes:
        def remove_cache(graph: Graph) -> int:
            return sequence.run(graph, decoder, encoder_graph(source, decoder, graph, own) if decoder.encoder else None)

        return Pass("rotary", rotary.run), Pass("cache", remove_cache), TIED_EMBEDDINGS

    return lambda own: (
        *first,
        *(each for each in own if each not in _LEFT_OUT),
        *last(tuple(each for each in own if each is not TIED_EMBEDDINGS)),
    )
