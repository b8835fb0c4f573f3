"""Dynamic batching: concurrent requests become one call."""

import threading
import time
from collections import deque
from collections.abc import Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Self

from ..errors import ArtifactError, OptionError, QueueFullError, check_number
from ..forks import restart_in_forks
from ..model import Model, processor_for
from ..signature import Feeds, check_feeds, read_signature
from .independence import find_joiner
from .rows import Outputs

# The thread ends when it has had no work for this long, so a batcher that is dropped leaves nothing behind.
_IDLE_SECONDS = 1


@dataclass(eq=False)
class _Request:
    feeds: Feeds
    rows: int
    kind: Hashable
    deadline: float
    result: Future[Outputs] = field(default_factory=Future)


class Batcher:
    """Joins concurrent requests whose shapes differ only in their first axis, and splits the results.

    If the model skips masked tokens, their lengths may differ too.

    max_batch    the most rows in a joined call. A larger request runs alone
    max_wait_ms  how long a request may wait for company
    max_queue    the most requests that may wait. Further ones raise QueueFullError

    Closing it finishes the requests that it has accepted, and leaves the model open.
    """

    def __init__(self, model: Model, max_batch: int = 32, max_wait_ms: float = 2, max_queue: int = 1024) -> None:
        if not isinstance(model, Model):
            raise OptionError(f"a Batcher takes a model from ilc.load, not a {type(model).__name__}")
        check_number("max_batch", max_batch, Integral, 1)
        check_number("max_wait_ms", max_wait_ms, Real, 0, 3.6e6)
        check_number("max_queue", max_queue, Integral, 1)
        self._signature, self._joiner = read_signature(model.manifest), find_joiner(model, max_batch)
        self._wait, self._max_queue, self._is_closed = max_wait_ms / 1e3, max_queue, False
        self._start_afresh()
        restart_in_forks(self)

    @property
    def max_batch(self) -> int:
        """Less than was asked for, if the model takes no more."""
        return self._joiner.most

    def _start_afresh(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[_Request] = deque()
        self._waiting_rows: dict[Hashable, int] = {}  # by kind
        self._worker: threading.Thread | None = None

    def run(self, feeds: Feeds) -> Outputs:
        """As `Model.run`, from any number of threads."""
        return self._submit(feeds).result()

    async def run_async(self, feeds: Feeds) -> Outputs:
        """The same for asyncio. A request that is cancelled while it waits is never run."""
        import asyncio  # slower to import than the rest of the loader

        return await asyncio.wrap_future(self._submit(feeds))

    def close(self) -> None:
        with self._changed:
            self._is_closed, worker = True, self._worker
            self._changed.notify()
        if worker:
            worker.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _submit(self, feeds: Feeds) -> Future[Outputs]:
        processor = processor_for(self._joiner.model, feeds)
        arrays = check_feeds(self._signature, processor.tensors(feeds) if processor else feeds)
        rows = self._joiner.rows_of(arrays)
        kind = self._joiner.kind_of(arrays) if rows else object()
        request = _Request(arrays, rows or self.max_batch, kind, time.monotonic() + self._wait)
        with self._changed:
            if self._is_closed:
                raise ArtifactError("this batcher has been closed; make a new one")
            if len(self._queue) >= self._max_queue:
                raise QueueFullError(
                    f"{len(self._queue)} requests are waiting already. Try again later, or raise max_queue."
                )
            if not self._worker:
                (worker := threading.Thread(target=self._work, name="ilc-batcher", daemon=True)).start()
                self._worker = worker
            self._queue.append(request)
            self._waiting_rows[kind] = waiting = self._waiting_rows.get(kind, 0) + request.rows
            if len(self._queue) == 1 or waiting >= self.max_batch:
                self._changed.notify()
        return request.result

    def _work(self) -> None:
        while batch := self._next_batch():
            self._answer([request for request in batch if request.result.set_running_or_notify_cancel()])
            del batch

    def _next_batch(self) -> list[_Request]:
        """Of the oldest request once its time is up, or before that of any kind that fills a batch."""
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._is_closed, _IDLE_SECONDS)
            if not self._queue:
                self._worker = None
                return []
            kind = self._queue[0].kind
            while not self._is_closed and (left := self._queue[0].deadline - time.monotonic()) > 0:
                if full := [each for each, rows in self._waiting_rows.items() if rows >= self.max_batch]:
                    kind = full[0]
                    break
                self._changed.wait(left)
            batch, rows = list[_Request](), 0
            for request in (each for each in self._queue if each.kind == kind):
                if batch and rows + request.rows > self.max_batch:
                    break
                batch.append(request)
                rows += request.rows
            for request in batch:
                self._queue.remove(request)
            self._waiting_rows[kind] -= rows
            if not self._waiting_rows[kind]:
                del self._waiting_rows[kind]
            return batch

    def _answer(self, batch: list[_Request]) -> None:
        """A batch that fails is halved, until the request at fault is alone."""
        try:
            results = self._joiner.run([request.feeds for request in batch])
        except Exception as error:
            if len(batch) == 1:
                batch[0].result.set_exception(error)
                return
        else:
            for request, result in zip(batch, results, strict=True):
                request.result.set_result(result)
            return
        self._answer(batch[: len(batch) // 2])
        self._answer(batch[len(batch) // 2 :])
