"""What a server in this process and one on Ray share, from their start to their end."""

import asyncio
import signal
import threading
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from ilc.serving.settings import Service

# The messages that answer one of gRPC's requests. A failure comes last, as an HTTP status and its cause.
Answers = AsyncGenerator[bytes | tuple[int, str], None]
Backend = Callable[[str, bytes, bytes], Answers]  # given the method, the request and its authorization

_GRACE_SECONDS = 5  # for the last answers to be read. An idle stream waits this out too
_ENDINGS = (signal.SIGINT, signal.SIGTERM)


@dataclass(frozen=True)
class Running:
    batching: Mapping[str, str]  # in words, by model
    wait: Callable[[], None]  # for the end
    note: str | None = None


def stop_on_signals(stop: threading.Event) -> None:
    """Only a second signal acts at once. The first lets requests finish, and an exception would crash Ray's start."""

    def note(number: int, frame: object) -> None:
        stop.set()
        for each in _ENDINGS:
            signal.signal(each, signal.SIG_DFL)

    for number in _ENDINGS:
        signal.signal(number, note)


@contextmanager
def event_loop(make: Callable[[], asyncio.AbstractEventLoop]) -> Iterator[asyncio.AbstractEventLoop]:
    """Running in a thread of its own."""
    loop = make()
    (thread := threading.Thread(target=loop.run_forever, name="ilc-loop", daemon=True)).start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextmanager
def listening_for_grpc(service: Service, loop: asyncio.AbstractEventLoop, backend: Backend) -> Iterator[None]:
    if not service.grpc_port:
        yield
        return
    from ilc.serving.rpc.server import start  # it takes 20 MB

    server = asyncio.run_coroutine_threadsafe(start(service, backend), loop).result()
    try:
        yield
    finally:
        asyncio.run_coroutine_threadsafe(server.stop(_GRACE_SECONDS), loop).result()
