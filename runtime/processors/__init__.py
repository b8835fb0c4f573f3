"""Processors turn text or sound into a model's tensors. docs/artifact-format.md describes their record."""

from collections.abc import Callable
from dataclasses import dataclass

from ..errors import InputError, some
from ..signature import Feeds
from .rows import Batching, Row

TEXT, TEXT_PAIR, PROMPT, AUDIO, SAMPLE_RATE = "text", "text_pair", "prompt", "audio", "sample_rate"
HOW_TO_TAKE = {
    TEXT: "Compile an encoder from its folder, or with --tokenizer; a decoder generates instead",
    AUDIO: "Compile the model from its folder, or with --audio",
}
# The programs that an audio processor calls, in this order.
RESAMPLE, FEATURES = "resample", "features"


@dataclass(frozen=True)
class Processor:
    stage: str  # as a profile names it
    keys: tuple[str, ...]  # of the feeds that it takes
    rows: Callable[[Feeds], list[Row]]
    batching: Batching

    def tensors(self, feeds: Feeds) -> Feeds:
        """For one call, padded to the longest."""
        return self.batching.batch(self.rows(feeds))


def check_keys(feeds: Feeds, known: tuple[str, ...]) -> None:
    if strangers := [repr(key) for key in feeds if key not in known]:
        raise InputError(
            f"{some(strangers)} cannot go with {known[0]!r}. Give {', '.join(map(repr, known))}, "
            "or else only the model's own inputs."
        )
