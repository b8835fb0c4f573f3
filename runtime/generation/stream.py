"""What `Model.generate` returns."""

import weakref
from collections.abc import Collection, Generator, Iterator, Sequence
from typing import Self

from .requests import Request
from .sampling import Decoding, LogProbs
from .scheduler import Scheduler
from .text import Decode, pieces, until

Token = tuple[int, LogProbs | None]


class Run:
    """The requests of one call, one after another. Only a long recording has more than one."""

    def __init__(self, scheduler: Scheduler, request: Request) -> None:
        self._scheduler, self._is_cancelled = scheduler, False
        self.is_cut = False  # whether text was left out, however the last request ended
        self.go_on_with(request)

    def go_on_with(self, request: Request) -> None:
        self.request = request
        self._scheduler.submit(request)
        if self._is_cancelled:
            self.cancel()

    def tokens(self, decoding: Decoding) -> Iterator[Token]:
        """Of the present request, as they are chosen."""
        request = self.request
        for count, token in enumerate(self._scheduler.tokens_of(request, decoding.start)):
            best = request.beams and request.beams.result
            yield (
                token,
                best.logprobs[count] if best and best.logprobs else decoding.logprobs.get(decoding.start + count),
            )

    def cancel(self) -> None:
        self._is_cancelled = True
        self._scheduler.cancel(self.request)


class Generation:
    """An iterator over pieces of text. Closing it, or dropping it, cancels what is left and frees its cache.

    prompt_tokens  the prompt, as the model read it
    tokens         those that have been generated and read so far, with any end token
    logprobs       if they were asked for, a dict for each of those: its own log-probability, and the likeliest tokens'
    finish_reason  None until it ends; then "end", "length", "stop" or "cancelled"
    """

    def __init__(
        self,
        run: Run,
        tokens: Iterator[Token],
        prompt: Sequence[int],
        decode: Decode,
        ends: Collection[int],
        stops: Sequence[str],
    ) -> None:
        self.prompt_tokens, self.tokens, self.logprobs = tuple(prompt), list[int](), list[LogProbs]()
        self.finish_reason: str | None = None
        self._run, self._cancel = run, weakref.finalize(self, run.cancel)
        read, before = _recorded(tokens, ends, self.tokens, self.logprobs), () if run.request.source else prompt
        self._text: Generator[str, None, bool] = until(stops, pieces(decode, before, read))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        try:
            while not self.finish_reason:
                if piece := next(self._text):
                    return piece
        except StopIteration as end:
            outcome = "length" if self._run.is_cut else str(self._run.request.outcome)
            self.finish_reason = self.finish_reason or ("stop" if end.value else outcome)
            self._cancel()
        except BaseException:
            self.close()
            raise
        raise StopIteration

    def close(self) -> None:
        """From any thread."""
        self.finish_reason = self.finish_reason or "cancelled"
        self._cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _recorded(
    tokens: Iterator[Token], ends: Collection[int], record: list[int], logprobs: list[LogProbs]
) -> Iterator[int]:
    for token, reported in tokens:
        record.append(token)
        logprobs += [reported] if reported else []
        if token not in ends:
            yield token
