"""Continuous batching. Each step decodes a token of every running request, and fills up with chunked prefill.

There is no thread here. Whichever caller is waiting for a token runs the next step, for all the requests.
"""

import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import filterfalse, groupby, islice

from ..errors import ArtifactError, Error, InputError
from ..forks import restart_in_forks
from ..runners import CLOSED
from ..signature import Feeds
from .requests import PAGE_TOKENS, Cache, History, Request, Work, pages_for
from .sampling import Logits

MAX_RUNNING = 64
# The requests whose pages stay after they end, for later prompts that begin with the same tokens.
MAX_KEPT = 16


class Scheduler:
    """A request is admitted, in turn, once the pages of its greatest length are sure. So none is ever set back.

    A page is free if no sequence holds it. Nothing else records that, so no page can leak.
    """

    def __init__(self, cache: Cache) -> None:
        self.cache, self._is_closed = cache, False
        self._waiting: deque[Request] = deque()
        self._running: dict[Request, None] = {}
        self._kept: list[History] = []  # the oldest first
        self._start_afresh()
        restart_in_forks(self)

    @property
    def bytes_in_use(self) -> int:
        return len(_pages_of(self._histories())) * self.cache.page_bytes

    def _start_afresh(self) -> None:
        # A KeyboardInterrupt can leave a Condition locked as it is entered, and not a bare lock.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._stepper: object = None  # the call that is running a step
        self._end([*self._running, *self._waiting], "cancelled")

    def submit(self, request: Request) -> None:
        if request.most_pages > (cache := self.cache).count:
            raise InputError(
                f"{request.length + request.source_length} tokens need {request.most_pages * cache.page_bytes} bytes "
                f"of cache, and its limit is {cache.count * cache.page_bytes}. "
                "Ask for fewer, or raise kv_memory (--kv-memory)."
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
            self._is_closed, self._kept = True, []
            self._end([*self._running, *self._waiting], ArtifactError(CLOSED))

    def _end(self, requests: Sequence[Request], outcome: str | Error | None = None) -> None:
        """Also frees the pages of all that have ended, unless a step is using them. A finalizer may re-enter it."""
        with self._lock:
            for request in requests:
                request.outcome = request.outcome or outcome
            for request in [] if self._stepper else [each for each in list(self._running) if each.outcome]:
                self._retire(request)
            self._changed.notify_all()

    def _retire(self, request: Request) -> None:
        own = next(iter(request.histories), History([]))
        if request.shares and isinstance(request.outcome, str) and own.cached >= PAGE_TOKENS:
            # One that has no whole page beyond what they have in common is of no further use.
            others = [
                x for x in self._kept if _in_common(x, own.tokens[: own.cached]) < x.cached - x.cached % PAGE_TOKENS
            ]
            self._kept = [*others, own][-MAX_KEPT:]
        request.histories, request.encoded = [], History([])
        self.cache.release_all_but(self._held())
        self._running.pop(request, None)

    def _histories(self) -> list[History]:
        return [each for request in list(self._running) for each in (*request.histories, request.encoded)]

    def _held(self) -> set[int]:
        return _pages_of([*self._histories(), *self._kept])

    def _free_pages(self) -> Iterator[int]:
        yield from filterfalse(self._held().__contains__, range(self.cache.count))

    def _promised(self) -> int:
        return sum(request.most_pages for request in self._running)

    def _admit(self) -> None:
        with self._lock:
            promised = self._promised()
            while self._waiting and len(self._running) < MAX_RUNNING:
                if not (request := self._waiting[0]).outcome:
                    if (promised := promised + request.most_pages) > self.cache.count:
                        return
                    self._running[request] = None
                self._waiting.popleft()

    def _start(self, request: Request) -> None:
        """It takes the longest prefix that is cached already, and then the pages that were only kept make room."""
        if request.shares:
            origins = [*self._kept, *(x for each in self._running if each.shares for x in each.histories)]
            prefixes = (self.cache.prefix(x, _in_common(x, request.tokens[:-1])) for x in origins)
            best = max(prefixes, key=lambda each: each.cached)
        else:
            best = History([])
        in_use, room = _pages_of([*self._histories(), best]), self.cache.count - self._promised()
        while len(_pages_of(self._kept) - in_use) > room:
            del self._kept[0]
        request.histories = [replace(best, tokens=request.tokens)]
        if request.source and not (encoded := request.encoded).cached:
            _grow(encoded, request.source_length, self._free_pages())
            encoded.tensors, encoded.cached = self.cache.encode(request), request.source_length

    def _plan(self) -> list[Work]:
        """Requests came in order, so prompts follow those that are decoding."""
        plan, room = list[Work](), self.cache.step_tokens
        for request in (each for each in list(self._running) if not each.outcome and room >= len(each.histories)):
            try:
                if not request.histories[0].cached:
                    self._start(request)
            except Error as error:
                request.outcome = error
                continue
            for each in request.histories:
                plan.append(work := Work(request, each, range(each.cached, min(len(each.tokens), each.cached + room))))
                room -= len(work.span)
        free = self._free_pages()
        for work in plan:
            _grow(work.history, work.span.stop, free)
        return plan

    def _step(self) -> None:
        """If it is interrupted, the next one computes the same again."""
        self._admit()
        if not (plan := self._plan()):
            return None
        try:
            results = iter(self.cache.step(plan))
        except Error as error:
            return self._end([work.request for work in plan], error)
        for request, works in groupby(plan, lambda work: work.request):
            try:
                self._advance(request, [(work, *next(results)) for work in works])
            except Error as error:
                request.outcome = error
        return None

    def _advance(self, request: Request, done: list[tuple[Work, Logits, Feeds]]) -> None:
        work, logits, tensors = done[0]
        if request.beams and work.wanted and work.span.stop >= request.beams.decoding.start:
            return self._branch(request, done)
        if request.logits is not None:
            request.logits[work.span.start : work.span.stop] = logits
        elif work.wanted and request.choose:
            request.tokens.append(request.choose(logits[0], request.tokens))
        work.history.cached, work.history.tensors = work.span.stop, tensors
        return None

    def _branch(self, request: Request, done: list[tuple[Work, Logits, Feeds]]) -> None:
        """A beam's first child takes its place, and the others get copies."""
        assert request.beams
        parents = [replace(work.history, cached=work.span.stop, tensors=tensors) for work, _, tensors in done]
        beams = request.beams.advanced([each.tokens for each in parents], [logits[0] for _, logits, _ in done])
        free, heirs = self._free_pages(), {each.parent: each for each in reversed(beams.running)}
        children = [
            replace(
                parents[x.parent] if heirs[x.parent] is x else self.cache.fork(parents[x.parent], free), tokens=x.tokens
            )
            for x in beams.running
        ]
        request.beams, request.histories = beams, children or parents


def _pages_of(histories: Iterable[History]) -> set[int]:
    return set().union(*(each.pages for each in histories))


def _grow(history: History, tokens: int, free: Iterator[int]) -> None:
    history.pages += islice(free, max(pages_for(tokens) - len(history.pages), 0))


def _in_common(history: History, tokens: list[int]) -> int:
    """How many of its cached tokens begin these."""
    pairs = zip(history.tokens[: history.cached], tokens, strict=False)
    return next((n for n, (own, other) in enumerate(pairs) if own != other), min(history.cached, len(tokens)))
