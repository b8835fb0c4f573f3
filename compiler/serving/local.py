"""The application in this process, on uvicorn."""

import asyncio
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import closing, contextmanager

import uvicorn

from ilc.runtime.errors import ArtifactError, OptionError
from ilc.runtime.machine import usable_cores
from ilc.runtime.model import load
from ilc.serving.app import Application, cache_limits
from ilc.serving.lifetime import Running, event_loop, listening_for_grpc
from ilc.serving.settings import Service

_MOST_REPLICAS_A_CORE = 4
# Longer than the 60 s for which load balancers keep an idle connection, or they would reuse one as it closes.
_KEEP_ALIVE_SECONDS = 75
_LAST_WRITES_SECONDS = 30
_POLL_SECONDS = 0.01
# libuv accepts one connection from each socket in a turn of the loop. A probe would wait a second behind a burst.
_ACCEPTS_A_TURN = 32
_OPEN_FILES = 10240 if sys.platform == "darwin" else 1 << 20  # the most that the system allows


@contextmanager
def serving(service: Service, progress: Callable[[str], None], stop: threading.Event) -> Iterator[Running]:
    """Leaving it finishes the requests that were accepted."""
    if service.replicas > (most := _MOST_REPLICAS_A_CORE * usable_cores()):
        raise OptionError(f"this machine takes up to {most} replicas; for more, join a cluster with --address")
    _allow_many_connections()
    with _listener(service) as listener:
        progress("loading")
        replicas = {
            name: [load(service.paths[name], service.threads_each, kv_memory=limit) for _ in range(service.replicas)]
            for name, limit in cache_limits(service).items()
        }
        with closing(application := Application(service, replicas)), running(application, service, listener) as alive:

            def wait() -> None:
                while not stop.wait(1):
                    if not alive():
                        raise ArtifactError("the web server has stopped")

            yield Running(application.batching(), wait)


def _allow_many_connections() -> None:
    """At the usual soft limit of 1,024 files, a full queue would leave none for a probe."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def _listener(service: Service) -> socket.socket:
    family = socket.AF_INET6 if ":" in service.host else socket.AF_INET
    try:
        listener = socket.create_server((service.host, service.port), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise OptionError(f"cannot listen on {service.authority(service.port)}: {cause}; see --port") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def running(application: Application, service: Service, listener: socket.socket) -> Iterator[Callable[[], bool]]:
    """In a thread, which leaves the signals to the caller. It gives a test of whether the server still runs."""
    config = uvicorn.Config(
        application,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_LAST_WRITES_SECONDS,
    )
    server = uvicorn.Server(config)
    with (
        event_loop(config.get_loop_factory() or asyncio.new_event_loop) as loop,
        listening_for_grpc(service, loop, application.answer_rpc),
    ):
        served = asyncio.run_coroutine_threadsafe(server.serve([listener.dup() for _ in range(_ACCEPTS_A_TURN)]), loop)
        try:
            while not (server.started or served.done()):
                time.sleep(_POLL_SECONDS)
            yield lambda: not served.done()
        finally:
            drained = asyncio.run_coroutine_threadsafe(application.drain(), loop)
            futures.wait([served, drained], return_when=futures.FIRST_COMPLETED)
            server.should_exit = True
            served.result()
