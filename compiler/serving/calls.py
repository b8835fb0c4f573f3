"""A request's life on either transport: who may start one, what it may hold, and where its work runs."""

import asyncio
import hmac
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import TypeVar

from ilc.runtime.errors import Error, InputError, OptionError, QueueFullError
from ilc.serving.heap import Heap
from ilc.serving.metrics import Metrics
from ilc.serving.settings import KEY_VARIABLE, Limits, digest_of

Result = TypeVar("Result")

HEAVY = 4096  # bytes of text to read or write. Less takes under a millisecond, and is done on the event loop
CLIENT_LEFT = 499  # nginx's status for it

_STATUSES = {InputError: 400, OptionError: 400, QueueFullError: 503}
# Each thread that holds the GIL delays the event loop by a switch interval, so these are few.
_WORKERS = 2
_LARGE = 1 << 20  # bytes of a request and its answer. Such requests have threads of their own, and hold up no small one
_STALL_SECONDS = 60  # a client that neither sends nor reads for this long would hold its room for ever
# With this many requests in flight, few start in each turn of the event loop. A probe would wait for a whole burst.
_BUSY, _STARTS_A_TURN = 64, 4


class Refusal(Error):
    """An error with an HTTP status of its own."""

    def __init__(self, status: int, cause: str, **headers: str) -> None:
        super().__init__(cause)
        self.status, self.headers = status, headers


def refusal_for(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, Error):
        return Refusal(_STATUSES.get(type(error), 500), str(error))
    logging.getLogger("ilc").error("A request failed. This is a fault in ilc.", exc_info=error)
    return Refusal(500, f"the server failed with {type(error).__name__}; its log has the traceback")


def copying(size: int) -> int:
    """The bytes of text that take as long to read or write as `size` bytes take to copy."""
    return size >> 8


def check_limit(count: int, limit: int, what: str, flag: str) -> None:
    """`what` has a place for the count."""
    if count > limit:
        raise Refusal(413, f"{what.format(count)}, over the limit of {limit}, which {flag} sets")


async def unless_stalled(step: Awaitable[Result]) -> Result:
    """For a read from a client, or a write to it."""
    try:
        async with asyncio.timeout(_STALL_SECONDS):
            return await step
    except TimeoutError as error:
        raise Refusal(408, f"the client stalled for {_STALL_SECONDS} s", connection="close") from error


class Admission:
    """Counts the requests in flight, and their bytes. It belongs to the event loop."""

    def __init__(self, limits: Limits, key_digest: bytes | None, metrics: Metrics) -> None:
        self.limits, self.metrics, self._key_digest = limits, metrics, key_digest
        self.small_work, self.large_work = (ThreadPoolExecutor(_WORKERS, "ilc-serve") for _ in range(2))
        self.heap, self.starts = Heap(self.large_work), asyncio.Semaphore(_STARTS_A_TURN)
        self.is_draining, self.requests, self.bytes = False, 0, 0
        metrics.in_flight.set_function(lambda: self.requests)

    def check_key(self, authorization: bytes) -> None:
        if self._key_digest:
            scheme, _, key = authorization.partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(digest_of(key), self._key_digest):
                cause = f"this server needs the header 'Authorization: Bearer KEY', with its {KEY_VARIABLE}"
                raise Refusal(401, cause, **{"www-authenticate": "Bearer"})

    def check_room(self, more_requests: int, more_bytes: int) -> None:
        """There is room for two of the largest requests, and always for a lone one."""
        count, room = self.requests + more_requests, 2 * (self.limits.request_bytes + self.limits.response_bytes)
        if count > self.limits.requests or (count > 1 and self.bytes + more_bytes > room):
            cause = (
                f"the server is busy with {count - 1} other requests, and holds {self.bytes >> 20} MB; try again later"
            )
            raise Refusal(503, cause, **{"retry-after": "1"})


class Call:
    """One request. It holds its room from `accept` to `end`."""

    def __init__(self, admission: Admission, route: str) -> None:
        self.limits, self.route, self.model, self.status, self.start = admission.limits, route, "", 200, monotonic()
        self._admission, self._is_accepted, self._bytes = admission, False, 0
        self.stages, self._endings = dict[str, float](), list[Callable[[], object]]()

    async def accept(self) -> None:
        if self._admission.is_draining:
            raise Refusal(503, "the server is shutting down", connection="close")
        self._admission.check_room(1, 0)
        self._admission.requests += 1
        self._is_accepted = True
        if self._admission.requests > _BUSY:
            async with self._admission.starts:
                await asyncio.sleep(0)

    def reserve(self, size: int) -> None:
        self._admission.check_room(0, size)
        self._admission.bytes += size
        self._bytes += size

    def reserve_response(self, size: int) -> None:
        check_limit(size, self.limits.response_bytes, "the answer would take {} bytes", "--max-response-size")
        self.reserve(size)

    async def work(self, stage: str, size: int, function: Callable[[], Result]) -> Result:
        """On the event loop only if it is light, since the health routes wait for that."""
        start, workers = monotonic(), self._admission.small_work if self._bytes < _LARGE else self._admission.large_work
        found = function() if size < HEAVY else await asyncio.wrap_future(workers.submit(function))
        self.stages[stage] = self.stages.get(stage, 0) + monotonic() - start
        return found

    def on_end(self, function: Callable[[], object]) -> None:
        self._endings.append(function)

    def refused(self, error: Exception) -> Refusal:
        self.status = (refusal := refusal_for(error)).status
        return refusal

    def end(self) -> None:
        admission, metrics = self._admission, self._admission.metrics
        admission.requests -= self._is_accepted
        admission.bytes -= self._bytes
        if self._bytes >= _LARGE:
            admission.heap.trim_soon()
        while self._endings:
            self._endings.pop()()
        metrics.series(metrics.requests, self.model, self.route, self.status).inc()
        if self._is_accepted and self.status == 200:
            metrics.series(metrics.latency, self.model, self.route).observe(monotonic() - self.start)
            for stage, seconds in self.stages.items():
                metrics.series(metrics.stages, self.model, stage).observe(seconds)
