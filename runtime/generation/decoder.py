"""Runs an artifact that generates text: its compiled programs, their cache and its tokenizer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from tokenizers import Tokenizer

from ..artifact import Archive
from ..errors import ArtifactError, InputError, OptionError, check_number
from ..manifest import Json
from ..processors.text import encoding_of
from ..runners import LoadOptions, Runner, for_any_shapes, install_advice, native
from ..self_check import start_checked
from ..signature import Feeds, Signature
from .beams import Beams
from .contiguous import ContiguousCache
from .interface import DECODER_TOKENS, TOKENS
from .pages import STEP_OUTPUT, PagedCache
from .requests import PAGE_TOKENS, Cache, Request, pages_for
from .sampling import Constraint, Decoding, Sampling, chooser, settled
from .scheduler import Scheduler
from .speech import Recording, opening_of, transcription
from .stream import Generation, Run
from .text import has_stop

if TYPE_CHECKING:
    from .chat import Chat

RUNTIME = "decoder"
STEP, ENCODER = "step", "encoder"  # the programs that it drives
TOKENIZER, TEMPLATE = "tokenizer.json", "chat_template.jinja"
DEFAULT_KV_MEMORY = 2**30
DEFAULT_TOKENS = 256

# For each token of the context. A longer prompt is refused before the time is taken to tokenize it.
_MOST_CHARACTERS = 64


@dataclass(frozen=True)
class Asked:
    """What a call says besides its prompt."""

    sampling: Sampling
    max_tokens: int | None = None
    stops: Sequence[str] = ()
    ends: bool = True  # at an end token


@dataclass(frozen=True)
class Decoder:
    scheduler: Scheduler
    tokenizer: Tokenizer
    signature: Signature
    described: Json  # as in docs/artifact-format.md
    end_tokens: frozenset[int]
    template: str | None

    @property
    def context(self) -> int:
        return int(self.described["context"])

    @property
    def vocabulary(self) -> int:
        return int((self.signature.outputs[0].shape or ())[-1] or 0)

    @property
    def source(self) -> Json:
        """Empty with no encoder."""
        return self.described.get("source") or {}

    def asked(self, how: Mapping[str, Any], max_tokens: int | None = None, stop: Any = None) -> Asked:
        stops = [stop] if isinstance(stop, str) else () if stop is None else stop
        if not isinstance(stops, Sequence) or not all(isinstance(each, str) and each for each in stops):
            raise OptionError(f"stop must be a string that is not empty, or a list of them, not {stop!r}")
        if max_tokens is not None:
            check_number("max_tokens", max_tokens, Integral, 1)
        return Asked(settled(self.described.get("sampling", {}), how), max_tokens, stops)

    def prompt_tokens(self, prompt: Any) -> list[int]:
        if "speech" in self.described:
            raise InputError("the model transcribes, and takes no prompt. Give it audio and its sample_rate (--audio)")
        return self._checked(self._encoded(self.tokenizer, prompt, True) if isinstance(prompt, str) else prompt)

    def generate(self, prompt: Any, asked: Asked) -> Generation:
        tokens = self.prompt_tokens(prompt)
        if self.source:
            request, decoding = self.request(self.source["start"], asked, self.text_source(tokens))
        else:
            request, decoding = self.request(tokens, asked)
        run = Run(self.scheduler, request)
        return Generation(run, run.tokens(decoding), tokens, self._decode, decoding.ends, asked.stops)

    def transcribe(self, recording: Recording, language: str | None, task: str | None, asked: Asked) -> Generation:
        speech, prompt = self.described["speech"], self.source["start"]
        opening = opening_of(speech, language, task)

        def make(most: int | None, *window: Any) -> tuple[Request, Decoding]:
            return self.request(prompt, replace(asked, max_tokens=most), *window)

        run, tokens = transcription(self.scheduler, recording, speech, opening, asked.max_tokens, make)
        return Generation(run, tokens, prompt, self._decode, self.end_tokens, asked.stops)

    def chat_tokens(self, messages: Any, variables: Any) -> list[int]:
        return self.chat.tokens(messages, variables, partial(self._encoded, adds_special=False))

    @cached_property
    def chat(self) -> "Chat":
        if self.template is None:
            raise OptionError(
                "the model has no chat template. Compile an instruction-tuned model from its folder, or use generate"
            )
        try:
            from .chat import Chat
        except ImportError as error:
            raise ArtifactError(
                f"chat needs a package that cannot be imported: {error}. {install_advice('text')}"
            ) from error
        return Chat(self.template, self.described["template_variables"], self.tokenizer, [*self.end_tokens])

    def text_source(self, tokens: Sequence[int]) -> Feeds:
        if len(tokens) > self.source["most_tokens"]:
            raise InputError(
                f"the text has {len(tokens)} tokens, and the encoder takes up to {self.source['most_tokens']}; split it"
            )
        return {TOKENS: np.array([tokens], self.signature.inputs[0].dtype)}

    def request(
        self,
        prompt: Sequence[int],
        asked: Asked,
        source: Feeds | None = None,
        opening: Sequence[Sequence[int]] = (),
        constraint: Constraint | None = None,
    ) -> tuple[Request, Decoding]:
        start, source_length = len(prompt) + len(opening), self._length_of(source)
        length = start + self._room(start, source_length, asked)
        ends = self.end_tokens if asked.ends else frozenset()
        decoding = Decoding(asked.sampling, start, length, ends, opening, constraint)

        def ending(tokens: list[int]) -> str | None:
            """So that its pages are freed at once, even if nobody is reading it."""
            if len(tokens) > start and tokens[-1] in ends:
                return "end"
            return "stop" if asked.stops and has_stop(self._decode, asked.stops, tokens[start:]) else None

        beams = Beams(decoding) if asked.sampling.beams > 1 else None
        return Request([*prompt], length, chooser(decoding), ending, None, beams, source or {}, source_length), decoding

    def _room(self, start: int, source_length: int, asked: Asked) -> int:
        """For new tokens."""
        if start >= self.context:
            raise self._too_long(f"a prompt of {start} tokens leaves no room in")
        if asked.max_tokens is None:
            width, pages = asked.sampling.beams, self.scheduler.cache.count - pages_for(source_length)
            fitting = min(self.context, (pages // width - (width > 1)) * PAGE_TOKENS) - start
            return max(1, min(int(self.described.get("max_tokens", DEFAULT_TOKENS)), fitting))
        if start + asked.max_tokens > self.context:
            raise self._too_long(f"the prompt and max_tokens come to {start + asked.max_tokens}, which is more than")
        return int(asked.max_tokens)

    def _length_of(self, source: Feeds | None) -> int:
        return int(self.source["positions"] or source[TOKENS].shape[1]) if source else 0

    def score(self, feeds: Feeds) -> dict[str, Any]:
        tokens = self._checked(feeds[DECODER_TOKENS if self.source else TOKENS])
        source = {name: x for name, x in feeds.items() if self.source and name != DECODER_TOKENS}
        logits = np.empty((len(tokens), self.vocabulary), np.float32)
        request = Request(
            tokens, len(tokens), None, logits=logits, source=source, source_length=self._length_of(source)
        )
        self.scheduler.submit(request)
        try:
            self.scheduler.wait_for(request, len(tokens) + 1)
        finally:
            self.scheduler.cancel(request)
        return {STEP_OUTPUT: logits}

    def _decode(self, tokens: list[int]) -> str:
        if speech := self.described.get("speech"):
            tokens = [token for token in tokens if token < speech["no_timestamps"]]
        return self.tokenizer.decode(tokens, skip_special_tokens=bool(self.source))

    def _encoded(self, tokenizer: Tokenizer, prompt: str, adds_special: bool) -> list[int]:
        if len(prompt) > _MOST_CHARACTERS * max(self.context, self.source.get("most_tokens", 0)):
            raise self._too_long(f"a prompt of {len(prompt)} characters does not fit")
        try:
            return encoding_of(tokenizer, prompt, adds_special=adds_special).ids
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
        is_fixed = self.described["context_limit"]
        way_out = "the model takes no more" if is_fixed else "only a larger --context takes more, if the model can"
        return InputError(f"{what} the context of {self.context} tokens. Send less: {way_out}.")


def start(archive: Archive, options: LoadOptions) -> Runner:
    described, limit, files = archive.details["decoder"], options.kv_memory or DEFAULT_KV_MEMORY, archive.files
    programs = [replace(archive, program=name) for name in (STEP, ENCODER) if name in archive.manifest.programs]
    cache: Cache
    if "interface" in described:
        if options.cuda_graphs:
            raise OptionError(f"cuda_graphs needs repeated shapes, and the cache of {archive.path} grows")
        step, *encoder = runners = [start_checked(each, options) for each in programs]
        assert step.resident
        cache = ContiguousCache(step.resident, encoder[0].resident if encoder else None, described, limit)
    else:
        step, *encoder = runners = [native.start(each, options, writes_inputs=True) for each in programs]
        encode = for_any_shapes(encoder[0]) if encoder else None
        cache = PagedCache(for_any_shapes(step), encode, described["page_bytes"], limit)
    decoder = Decoder(
        Scheduler(cache),
        Tokenizer.from_buffer(files[TOKENIZER].tobytes()),
        archive.signature,
        described,
        frozenset(described["end_tokens"].values()),
        files[TEMPLATE].tobytes().decode() if TEMPLATE in files else None,
    )

    def close() -> None:
        decoder.scheduler.close()
        for each in runners:
            each.close()

    return Runner(lambda shapes: decoder.score, close=close, timing=step.timing, decoder=decoder)
