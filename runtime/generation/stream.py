"""What `Model.generate` returns."""

import weakref
from collections.abc import Collection, Generator, Iterator, Sequence
from functools import partial
from typing import Self

from .scheduler import Request, Scheduler
from .text import Decode, pieces, until


class Generation:
    """An iterator over pieces of text. Closing it, or dropping it, cancels what is left and frees its cache.

    prompt_tokens  the prompt, as the model read it
    tokens         those that have been generated and read so far, with any end token
    finish_reason  None until it ends; then "end", "length", "stop" or "cancelled"
    """

    def __init__(
        self, scheduler: Scheduler, request: Request, decode: Decode, ends: Collection[int], stops: Sequence[str]
    ) -> None:
        self.prompt_tokens, self.tokens = tuple(request.tokens), list[int]()
        self.finish_reason: str | None = None
        scheduler.submit(request)
        self._request, self._cancel = request, weakref.finalize(self, partial(scheduler.cancel, request))
        read = _recorded(scheduler.tokens_of(request, len(self.prompt_tokens)), ends, self.tokens)
        self._text: Generator[str, None, bool] = until(stops, pieces(decode, self.prompt_tokens, read))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        try:
            while not self.finish_reason:
                if piece := next(self._text):
                    return piece
        except StopIteration as end:
            self.finish_reason = self.finish_reason or ("stop" if end.value else str(self._request.outcome))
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


def _recorded(tokens: Iterator[int], ends: Collection[int], record: list[int]) -> Iterator[int]:
    for token in tokens:
        record.append(token)
        if token not in ends:
            yield token
