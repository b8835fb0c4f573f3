"""Dynamic batching: concurrent requests become one call."""

from numbers import Integral, Real
from typing import Self

from ..errors import OptionError, check_number
from ..model import Model, processor_for
from ..signature import Feeds, check_feeds, read_signature
from .independence import find_joiner
from .queue import BatchQueue, Request
from .rows import Joiner, Outputs


class Batcher:
    """Joins concurrent requests whose shapes differ only in their first axis, and splits the results.

    If the model skips masked tokens, their lengths may differ too.

    max_batch    the most rows in a joined call. A larger request runs alone
    max_wait_ms  holds each batch open for this long. By default, a request to an idle model runs at once
    max_queue    the most requests that may wait. Further ones raise QueueFullError

    Closing it finishes the requests that it has accepted, and leaves the model open.
    """

    def __init__(
        self, model: Model, max_batch: int = 32, max_wait_ms: float | None = None, max_queue: int = 1024
    ) -> None:
        if not isinstance(model, Model):
            raise OptionError(f"a Batcher takes a model from ilc.load, not a {type(model).__name__}")
        check_number("max_batch", max_batch, Integral, 1)
        if max_wait_ms is not None:
            check_number("max_wait_ms", max_wait_ms, Real, 0, 3.6e6)
        check_number("max_queue", max_queue, Integral, 1)
        self._signature = read_signature(model.manifest)
        self._joiner = joiner = find_joiner(model, max_batch)
        wait = max_wait_ms and max_wait_ms / 1e3
        self._queue = BatchQueue(lambda batch: joiner.run([x.feeds for x in batch]), joiner.most, wait, max_queue)

    @property
    def max_batch(self) -> int:
        """Less than was asked for, if the model takes no more."""
        return self._joiner.most

    def run(self, feeds: Feeds) -> Outputs:
        """As `Model.run`, from any number of threads."""
        holder = object()
        try:
            if self._queue.take_turn(holder):
                return self._joiner.model.run(feeds)
        finally:
            self._queue.end_turn(holder, 1)
        return self._queue.submit(self._request(feeds)).result()

    async def run_async(self, feeds: Feeds) -> Outputs:
        """The same for asyncio. A request that is cancelled while it waits is never run."""
        import asyncio  # slower to import than the rest of the loader

        return await asyncio.wrap_future(self._queue.submit(self._request(feeds)))

    def close(self) -> None:
        self._queue.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _request(self, feeds: Feeds) -> Request:
        processor = processor_for(self._joiner.model, feeds)
        if processor and not (tensors := processor.batching.unpadded(processor.rows(feeds))):
            return request_for(None, feeds, self.max_batch)
        return request_for(self._joiner, check_feeds(self._signature, tensors if processor else feeds), self.max_batch)


def request_for(joiner: Joiner | None, feeds: Feeds, most_rows: int) -> Request:
    """One that must run alone is a full batch of its own kind."""
    if joiner and (rows := joiner.rows_of(feeds)):
        return Request(feeds, rows, joiner.kind_of(feeds))
    return Request(feeds, most_rows, object())
