"""Continuous batching. Each step decodes a token of every running request, and fills up with chunked prefill.

There is no thread here. Whichever caller is waiting for a token runs the next step, for all the requests.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import ArtifactError, Error, InputError
from ..forks import restart_in_forks
from ..runners import CLOSED, Call
from .pages import PagePool

PAGE_TOKENS = 32  # artifacts are compiled for it, so it is part of their format
# It bounds how long a prompt delays the tokens of others. GEMMs reach their full speed well before it.
STEP_TOKENS = 128
MAX_RUNNING = 64
# The inputs and the output of a compiled step: see docs/generation.md.
STEP_INPUTS = ("input_ids", "positions", "sequences", "pages", "wanted", "cache")
STEP_OUTPUT = "logits"

Logits = NDArray[np.float32]
Choose = Callable[[Logits, int], int]  # a token, for this position


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, and then what has been chosen
    length: int  # at which it is complete
    choose: Choose | None  # with none, it only fills `logits` for the prompt
    ending: Callable[[list[int]], str | None] = lambda tokens: None  # why these tokens end it sooner, if they do
    logits: Logits | None = None
    cached: int = 0  # of the tokens
    pages: list[int] = field(default_factory=list)
    outcome: str | Error | None = None  # as `Generation.finish_reason`

    @property
    def most_pages(self) -> int:
        return _pages_for(self.length - bool(self.choose))  # the last token that is chosen is never read

    def settle(self) -> None:
        is_whole = (len(self.tokens) if self.choose else self.cached) >= self.length
        self.outcome = self.outcome or self.ending(self.tokens) or ("length" if is_whole else None)


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Scheduler:
    """A request is admitted, in turn, once the pages of its greatest length are sure. So none is ever set back."""

    def __init__(self, step: Call, pool: PagePool) -> None:
        self.pool, self._run_step, self._is_closed = pool, step, False
        self._waiting: deque[Request] = deque()
        self._running: dict[Request, None] = {}
        self._start_afresh()
        restart_in_forks(self)

    def _start_afresh(self) -> None:
        # A KeyboardInterrupt can leave a Condition locked as it is entered, and not a bare lock.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._stepper: object = None  # the call that is running a step
        self._end([*self._running, *self._waiting], "cancelled")

    def submit(self, request: Request) -> None:
        if request.most_pages > self.pool.count:
            raise InputError(
                f"{request.length} tokens need {request.most_pages * self.pool.page_bytes} bytes of cache, and its "
                f"limit is {self.pool.count * self.pool.page_bytes}. Ask for fewer, or raise kv_memory (--kv-memory)."
            )
        with self._lock:
            if self._is_closed:
                raise ArtifactError(CLOSED)
            self._waiting.append(request)

    def tokens_of(self, request: Request, start: int) -> Iterator[int]:
        """From this position on, as they are chosen."""
        while self.wait_for(request, start + 1):
            yield request.tokens[start]
            start += 1

    def wait_for(self, request: Request, length: int) -> bool:
        """Whether it reaches this length."""
        turn = object()
        try:
            while True:
                with self._lock:
                    self._hand_back(turn)
                    self._changed.wait_for(
                        lambda: len(request.tokens) >= length or request.outcome or not self._stepper
                    )
                    if len(request.tokens) >= length:
                        return True
                    if isinstance(request.outcome, Error):
                        raise request.outcome
                    if request.outcome:
                        return False
                    self._stepper = turn
                self._step()
        except BaseException:
            with self._lock:
                self._hand_back(turn)
                self._end(())
            raise

    def _hand_back(self, turn: object) -> None:
        if self._stepper is turn:
            for request in list(self._running):
                request.settle()
            self._stepper = None
            self._end(())

    def cancel(self, request: Request) -> None:
        self._end([request], "cancelled")

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._end([*self._running, *self._waiting], ArtifactError(CLOSED))

    def _end(self, requests: Sequence[Request], outcome: str | Error | None = None) -> None:
        """Also frees the pages of all that have ended, unless a step is using them. A finalizer may re-enter it."""
        with self._lock:
            for request in requests:
                request.outcome = request.outcome or outcome
            for request in [] if self._stepper else [each for each in list(self._running) if each.outcome]:
                self.pool.free(request.pages)
                self._running.pop(request, None)
            self._changed.notify_all()

    def _admit(self) -> None:
        with self._lock:
            promised = sum(request.most_pages for request in self._running)
            while self._waiting and len(self._running) < MAX_RUNNING:
                if not (request := self._waiting[0]).outcome:
                    if (promised := promised + request.most_pages) > self.pool.count:
                        return
                    self._running[request] = None
                self._waiting.popleft()

    def _plan(self) -> dict[Request, range]:
        """The positions that the step computes. Requests came in order, so prompts follow those that are decoding."""
        plan, room = {}, STEP_TOKENS
        for request in (each for each in self._running if not each.outcome and room):
            plan[request] = span = range(request.cached, min(len(request.tokens), request.cached + room))
            room -= len(span)
            self.pool.grow(request.pages, _pages_for(span.stop))
        return plan

    def _step(self) -> None:
        """If it is interrupted, the next one computes the same again."""
        self._admit()
        if not (plan := self._plan()):
            return None
        try:
            logits = iter(self._run_step(_feeds(plan, self.pool))[STEP_OUTPUT])
        except Error as error:
            return self._end(list(plan), error)
        for request, span in plan.items():
            try:
                _advance(request, span, [next(logits) for _ in _wanted(request, span)])
            except Error as error:
                request.outcome = error
        return None


def _wanted(request: Request, span: range) -> range:
    """The positions whose logits are needed."""
    return range(len(request.tokens) - 1, span.stop) if request.choose else span


def _feeds(plan: dict[Request, range], pool: PagePool) -> dict[str, Any]:
    tokens, positions, sequences, wanted = (list[int]() for _ in range(4))
    pages = np.zeros((len(plan), max(len(request.pages) for request in plan)), np.int64)
    for number, (request, span) in enumerate(plan.items()):
        wanted += (len(tokens) + position - span.start for position in _wanted(request, span))
        tokens += request.tokens[span.start : span.stop]
        positions += span
        sequences += [number] * len(span)
        pages[number, : len(request.pages)] = request.pages
    arrays = (np.asarray(each, np.int64) for each in (tokens, positions, sequences, pages, wanted))
    return dict(zip(STEP_INPUTS, (*arrays, pool.pages), strict=True))


def _advance(request: Request, span: range, logits: list[Logits]) -> None:
    if request.logits is not None:
        request.logits[span.start : span.stop] = logits
    elif logits and request.choose:
        request.tokens.append(request.choose(logits[0], span.stop))
    request.cached = span.stop
