"""The parts that the inputs and outputs of an exported decoder play, and how to call it in a loop."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..manifest import Json
from ..signature import Feeds

TOKENS, MASK, POSITIONS, PLACES = "input_ids", "attention_mask", "position_ids", "cache_position"
HAS_PAST, LOGITS_KEPT = "use_cache_branch", "num_logits_to_keep"
ENCODED, SOURCE_MASK = "encoder_hidden_states", "encoder_attention_mask"
KNOWN_INPUTS = (TOKENS, MASK, POSITIONS, PLACES, HAS_PAST, LOGITS_KEPT, ENCODED, SOURCE_MASK)
DECODER_TOKENS = "decoder_input_ids"  # what `run` calls the tokens, after an encoder


@dataclass(frozen=True)
class Cached:
    """The keys, or the values, of one layer."""

    past: str
    present: str
    heads: int
    depth: int
    dtype: str
    is_cross: bool  # they are of the encoder's output, and the first call makes them all


@dataclass(frozen=True)
class Interface:
    inputs: Mapping[str, str]  # the types of those that are no part of the cache
    logits: str
    cache: tuple[Cached, ...]
    takes_one_token: bool

    def takes_several(self, past: int) -> bool:
        """The branch with a past may have been traced for one token, with no causal mask."""
        return not (self.takes_one_token or (past and HAS_PAST in self.inputs))

    def empty(self, batch: int = 1) -> dict[str, Any]:
        return {each.past: np.zeros((batch, each.heads, 0, each.depth), each.dtype) for each in self.cache}

    def feeds(self, tokens: NDArray[Any], past: int, source_length: int, tensors: Feeds) -> dict[str, Any]:
        """For the next tokens [batch, count]. `tensors` are the cache, and any encoder's output."""
        (batch, count), places = tokens.shape, np.arange(past, past + tokens.shape[1])
        known = {TOKENS: tokens, POSITIONS: [places] * batch, PLACES: places, HAS_PAST: [past > 0], LOGITS_KEPT: count}
        known |= {MASK: np.ones((batch, past + count)), SOURCE_MASK: np.ones((batch, source_length))}
        return {name: np.asarray(known[name], kind) for name, kind in self.inputs.items() if name in known} | {
            **tensors
        }

    def carried(self, results: Feeds, past: int, tensors: Feeds) -> dict[str, Any]:
        """The tensors of the call after this one."""
        return {**tensors} | {each.past: results[each.present] for each in self.cache if not (past and each.is_cross)}


def stored_interface(record: Json) -> Interface:
    return replace(Interface(**record), cache=tuple(Cached(**each) for each in record["cache"]))


def with_mask(source: Feeds, mask_type: str | None) -> Feeds:
    """The feeds of an encoder."""
    return {**source, MASK: np.ones_like(source[TOKENS], mask_type)} if mask_type else source
