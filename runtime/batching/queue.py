"""Requests wait here while the model is busy, and leave in batches."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from time import monotonic

from ..errors import ArtifactError, QueueFullError
from ..forks import restart_in_forks
from ..signature import Feeds
from .rows import Outputs

# The thread ends when it has had no work for this long, so a queue that is dropped leaves nothing behind.
_IDLE_SECONDS = 1
# After a call, the next waits for its callers to come back: for this share of its time, and no longer than this.
_PAUSE_SHARE, _LONGEST_PAUSE = 0.25, 0.004


@dataclass(eq=False)
class Request:
    feeds: Feeds
    rows: int
    kind: Hashable  # equal for requests that can be joined
    arrival: float = 0
    start: float = 0  # of its batch
    result: Future[Outputs] = field(default_factory=Future)


class BatchQueue:
    """One call runs at a time. `wait` holds each batch open for that many seconds, unless it is full."""

    def __init__(
        self, run: Callable[[Sequence[Request]], list[Outputs]], most_rows: int, wait: float | None, most_waiting: int
    ) -> None:
        self._run, self._most_rows, self._wait, self._most_waiting = run, most_rows, wait, most_waiting
        self._is_closed = False
        self._start_afresh()
        restart_in_forks(self)

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()  # a KeyboardInterrupt can leave a Condition locked as it is entered
        self._changed = threading.Condition(self._lock)
        self.waiting: deque[Request] = deque()
        self._rows: dict[Hashable, int] = {}  # that are waiting, by kind
        self._worker: threading.Thread | None = None
        self._holder: object = None  # of the turn to call the model
        self._started, self._callers, self._pause_end = 0.0, 0, 0.0

    def take_turn(self, holder: object) -> bool:
        """Whether a request would run at once and alone. If so, its caller runs it, and spares a change of threads."""
        with self._lock:
            if self._holder or self.waiting or self._is_closed or self._wait or self._pause(1) > 0:
                return False
            self._holder, self._started = holder, monotonic()
            return True

    def end_turn(self, holder: object, answered: int) -> None:
        with self._lock:
            if self._holder is holder:
                self._holder, self._callers, now = None, answered + len(self.waiting), monotonic()
                self._pause_end = now + min((now - self._started) * _PAUSE_SHARE, _LONGEST_PAUSE)
                if self.waiting or self._is_closed:
                    self._changed.notify_all()

    def submit(self, request: Request) -> Future[Outputs]:
        with self._lock:
            if self._is_closed:
                raise ArtifactError("this batcher has been closed; make a new one")
            if (count := len(self.waiting)) >= self._most_waiting:
                raise QueueFullError(f"{count} requests are waiting already. Try again later, or raise max_queue.")
            if not self._worker:
                (worker := threading.Thread(target=self._work, name="ilc-batcher", daemon=True)).start()
                self._worker = worker
            request.arrival = monotonic()
            self.waiting.append(request)
            self._rows[request.kind] = rows = self._rows.get(request.kind, 0) + request.rows
            if not self._holder and (count + 1 in (1, self._callers) or rows >= self._most_rows):
                self._changed.notify()
        return request.result

    def close(self) -> None:
        with self._lock:
            self._is_closed, worker = True, self._worker
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._holder)
        if worker:
            worker.join()

    def _pause(self, present: int) -> float:
        return self._pause_end - monotonic() if present < self._callers else 0

    def _time_left(self) -> float:
        if self._wait is None:
            return self._pause(len(self.waiting))
        return self.waiting[0].arrival + self._wait - monotonic()

    def _work(self) -> None:
        while batch := self._next_batch():
            if wanted := [request for request in batch if request.result.set_running_or_notify_cancel()]:
                self._answer(wanted)
            self.end_turn(self, len(wanted))
            del batch, wanted

    def _next_batch(self) -> list[Request]:
        """Of the oldest request once its time is up, or before that of any kind that fills a batch."""
        with self._lock:
            self._changed.wait_for(lambda: self.waiting or self._is_closed, _IDLE_SECONDS)
            if not self.waiting:
                self._worker = None
                return []
            self._changed.wait_for(lambda: not self._holder)
            kind = self.waiting[0].kind
            while not self._is_closed and (left := self._time_left()) > 0:
                if full := [each for each, rows in self._rows.items() if rows >= self._most_rows]:
                    kind = full[0]
                    break
                self._changed.wait(left)
            batch, rows = list[Request](), 0
            for request in (each for each in self.waiting if each.kind == kind):
                if batch and rows + request.rows > self._most_rows:
                    break
                batch.append(request)
                rows += request.rows
                if rows == self._rows[kind]:
                    break
            self._holder, self._started = self, monotonic()
            for request in batch:
                self.waiting.remove(request)
                request.start = self._started
            self._rows[kind] -= rows
            if not self._rows[kind]:
                del self._rows[kind]
            return batch

    def _answer(self, batch: list[Request]) -> None:
        """A batch that fails is halved, until the request at fault is alone."""
        try:
            results = self._run(batch)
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
