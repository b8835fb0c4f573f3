"""Runs the artifact of a decoder: a compiled step, its cache and its tokenizer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from numbers import Integral
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from ..artifact import Archive
from ..errors import InputError, OptionError, check_number
from ..runners import Call, LoadOptions, Runner, native
from ..signature import Feeds
from .pages import PagePool
from .scheduler import PAGE_TOKENS, STEP_INPUTS, STEP_OUTPUT, Choose, Request, Scheduler
from .stream import Generation
from .text import has_stop

STEP = "step"  # the program that it drives
TOKENIZER = "tokenizer.json"
DEFAULT_KV_MEMORY = 2**30
DEFAULT_TOKENS = 256

# For each token of the context. A longer prompt is refused before the time is taken to tokenize it.
_MOST_CHARACTERS = 64


@dataclass(frozen=True)
class Decoder:
    scheduler: Scheduler
    tokenizer: Tokenizer
    context: int
    context_limit: str | None  # why it cannot be longer
    vocabulary: int
    end_tokens: frozenset[int]

    def generate(
        self, prompt: str | Sequence[int], max_tokens: int | None, choose: Choose, stop: str | Sequence[str] | None
    ) -> Generation:
        stops = [stop] if isinstance(stop, str) else () if stop is None else stop
        if not isinstance(stops, Sequence) or not all(isinstance(each, str) and each for each in stops):
            raise OptionError(f"stop must be a string that is not empty, or a list of them, not {stop!r}")
        request, decode = (
            self.request(prompt, max_tokens, choose),
            partial(self.tokenizer.decode, skip_special_tokens=False),
        )
        start = len(request.tokens)

        def ending(tokens: list[int]) -> str | None:
            """So that its pages are freed at once, even if nobody is reading it."""
            if len(tokens) > start and tokens[-1] in self.end_tokens:
                return "end"
            return "stop" if stops and has_stop(decode, stops, tokens[start:]) else None

        return Generation(self.scheduler, replace(request, ending=ending), decode, self.end_tokens, stops)

    def request(self, prompt: str | Sequence[int], max_tokens: int | None, choose: Choose) -> Request:
        tokens = self._checked(self._encoded(prompt) if isinstance(prompt, str) else prompt)
        if len(tokens) >= self.context:
            raise self._too_long(f"a prompt of {len(tokens)} tokens leaves no room in")
        if max_tokens is None:
            room = min(self.context, self.scheduler.pool.count * PAGE_TOKENS) - len(tokens)
            max_tokens = max(1, min(DEFAULT_TOKENS, room))
        check_number("max_tokens", max_tokens, Integral, 1)
        if len(tokens) + max_tokens > self.context:
            raise self._too_long(f"the prompt and max_tokens come to {len(tokens) + max_tokens}, which is more than")
        return Request(tokens, len(tokens) + int(max_tokens), choose)

    def score(self, feeds: Feeds) -> dict[str, Any]:
        tokens = self._checked(feeds[STEP_INPUTS[0]])
        request = Request(tokens, len(tokens), None, logits=np.empty((len(tokens), self.vocabulary), np.float32))
        self.scheduler.submit(request)
        try:
            self.scheduler.wait_for(request, len(tokens) + 1)
        finally:
            self.scheduler.cancel(request)
        return {STEP_OUTPUT: request.logits}

    def _encoded(self, prompt: str) -> list[int]:
        if len(prompt) > _MOST_CHARACTERS * self.context:
            raise self._too_long(f"a prompt of {len(prompt)} characters does not fit")
        try:
            return self.tokenizer.encode(prompt).ids
        except Exception as error:  # the library has no class of its own
            raise InputError(f"the tokenizer cannot read the prompt ({error}); is it valid Unicode?") from error

    def _checked(self, prompt: Any) -> list[int]:
        is_list = isinstance(prompt, list | tuple | range) or (isinstance(prompt, np.ndarray) and prompt.ndim == 1)
        if not is_list or not all(np.issubdtype(kind, np.integer) for kind in {*map(type, prompt)}):
            raise InputError("a prompt is one string, or one list of token numbers")
        if not len(prompt):
            raise InputError("the prompt is empty; give the model a token to start from")
        if min(prompt) < 0 or max(prompt) >= self.vocabulary:
            raise InputError(f"the tokens run from {min(prompt)} to {max(prompt)}; the model has {self.vocabulary}")
        return list(map(int, prompt))

    def _too_long(self, what: str) -> InputError:
        way_out = "the model takes no more" if self.context_limit else "compile with a larger --context for more"
        return InputError(f"{what} the context of {self.context} tokens. Send less: {way_out}.")


def start(archive: Archive, options: LoadOptions) -> Runner:
    described, stepper = archive.details["decoder"], native.start(replace(archive, program=STEP), options, True)
    vocabulary = (archive.signature.outputs[0].shape or ())[-1]
    assert isinstance(vocabulary, int)

    @lru_cache(256)
    def bound(*shapes: tuple[int, ...]) -> Call:
        return stepper.bind(dict(zip(STEP_INPUTS, shapes, strict=True)))

    pool = PagePool(described["page_bytes"], options.kv_memory or DEFAULT_KV_MEMORY)
    decoder = Decoder(
        Scheduler(lambda feeds: bound(*(x.shape for x in feeds.values()))(feeds), pool),
        Tokenizer.from_buffer(archive.files[TOKENIZER].tobytes()),
        described["context"],
        described["context_limit"],
        vocabulary,
        frozenset(described["end_tokens"].values()),
    )
    return Runner(lambda shapes: decoder.score, close=decoder.scheduler.close, meter=stepper.meter, decoder=decoder)
