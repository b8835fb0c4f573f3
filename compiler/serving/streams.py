"""Generation for the event loop: each text is read by a thread, which runs the decoder's steps in its turn."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

from ilc.runtime.generation.decoder import DEFAULT_TOKENS, Asked, Decoder
from ilc.runtime.generation.sampling import LogProbs
from ilc.runtime.generation.scheduler import MAX_RUNNING
from ilc.runtime.generation.stream import Generation
from ilc.runtime.model import Model, decoder_of
from ilc.serving.calls import HEAVY, Call, check_limit
from ilc.serving.metrics import Metrics

_TOKEN_BYTES = 128  # of an answer, for each token and for each of its log-probabilities


@dataclass(frozen=True)
class Piece:
    index: int  # of its text, among those of the request
    text: str
    tokens: Sequence[int]  # since the last piece
    logprobs: Sequence[LogProbs]
    finish_reason: str | None  # the last piece has one


class Starter:
    """Starts the texts of one request on one replica, within the request's limits."""

    def __init__(self, model: Model, call: Call, started: ExitStack) -> None:
        self.model, self.decoder, self._limits, self._started = model, decoder_of(model), call.limits, started
        self.streams, self.response_bytes, self._tokens = list[Generation](), 0, 0

    def generate(self, prompt: Any, how: Mapping[str, Any], usual_tokens: int | None = None) -> None:
        """`usual_tokens` is the most to generate if neither the request nor the model's folder says."""
        decoder, sampling = self.decoder, dict(how)
        if usual_tokens:
            decoder = replace(decoder, described={"max_tokens": usual_tokens} | decoder.described)
        most, stop = sampling.pop("max_tokens", None), sampling.pop("stop", None)
        asked = decoder.asked(sampling, most, stop)
        tokens = decoder.prompt_tokens(prompt)
        self._count(decoder, len(tokens), asked)
        self.add(decoder.generate(tokens, asked))

    def add(self, stream: Generation) -> None:
        self.streams.append(self._started.enter_context(stream))

    def _count(self, decoder: Decoder, prompt: int, asked: Asked) -> None:
        room = max(decoder.context - prompt * (not decoder.source), 0)
        new = min(asked.max_tokens or decoder.described.get("max_tokens", DEFAULT_TOKENS), room)
        self._tokens += prompt + new * asked.sampling.beams
        self.response_bytes += _TOKEN_BYTES * new * (1 + (asked.sampling.logprobs or 0))
        check_limit(self._tokens, self._limits.tokens, "the prompts and max_tokens come to {}", "--max-request-tokens")


class TextGenerator:
    def __init__(self, name: str, replicas: Sequence[Model], metrics: Metrics) -> None:
        self._name, self._metrics, self.decoder = name, metrics, decoder_of(replicas[0])
        self._unread = dict.fromkeys(replicas, 0)  # texts
        # Texts get their threads in the order in which the scheduler admits them.
        self._threads = {model: ThreadPoolExecutor(MAX_RUNNING, "ilc-generate") for model in replicas}
        self._generating: set[Generation] = set()
        metrics.generating.labels(name).set_function(self._generating.__len__)
        metrics.kv_bytes.labels(name).set_function(lambda: sum(model.kv_bytes for model in replicas))

    @property
    def queued(self) -> int:
        return max(sum(self._unread.values()) - len(self._generating), 0)

    async def start(self, call: Call, begin: Callable[[Starter], object]) -> tuple[int, AsyncIterator[Piece]]:
        """The tokens of the prompts, and the pieces of the texts as they come. What is wrong with it is raised here."""
        model, loop = min(self._unread, key=self._unread.__getitem__), asyncio.get_running_loop()
        starter, arrived = Starter(model, call, started := ExitStack()), asyncio.Queue[Piece | Exception]()
        call.on_end(started.close)  # so that a caller who leaves frees the cache. One that starts later is dropped
        await call.work("parse", HEAVY, lambda: begin(starter))
        call.reserve_response(starter.response_bytes)

        def deliver(item: Piece | Exception) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(arrived.put_nowait, item)

        def count(change: int) -> None:
            self._unread[model] += change

        for index, stream in enumerate(starter.streams):
            count(1)
            reading = loop.run_in_executor(self._threads[model], self._read, index, stream, call.start, deliver)
            reading.add_done_callback(lambda _: count(-1))

        async def pieces(left: int) -> AsyncIterator[Piece]:
            while left:
                if isinstance(piece := await arrived.get(), Exception):
                    raise piece
                left -= bool(piece.finish_reason)
                yield piece

        return sum(len(each.prompt_tokens) for each in starter.streams), pieces(len(starter.streams))

    def _read(self, index: int, stream: Generation, start: float, deliver: Callable[[Piece | Exception], None]) -> None:
        metrics, sent, first, known = self._metrics, 0, None, 0
        try:
            while True:
                text = next(stream, "")
                if first is None and stream.tokens:
                    first, known = monotonic(), len(stream.tokens)
                    metrics.first_token.labels(self._name).observe(first - start)
                    self._generating.add(stream)
                if not text:
                    break
                deliver(Piece(index, text, stream.tokens[sent:], stream.logprobs[sent:], None))
                sent = len(stream.tokens)
        except Exception as error:
            return deliver(error)
        finally:
            self._generating.discard(stream)
        if first and (later := len(stream.tokens) - known):
            metrics.next_token.labels(self._name).observe((monotonic() - first) / later)
        for kind, tokens in (("prompt", stream.prompt_tokens), ("generated", stream.tokens)):
            metrics.tokens.labels(self._name, kind).inc(len(tokens))
        return deliver(Piece(index, "", stream.tokens[sent:], stream.logprobs[sent:], stream.finish_reason))
