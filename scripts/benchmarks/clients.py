"""Starts servers on loopback, and loads them. The client shares their cores, so it does as little as it can."""

import asyncio
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

import psutil
import uvloop

from ilc.serving.tensors import DATATYPES

LIVE = b"GET /v2/health/live HTTP/1.1\r\nHost: a\r\n\r\n"


@dataclass(frozen=True)
class Server:
    port: int
    process: psutil.Process
    ready_seconds: float

    @property
    def megabytes(self) -> float:
        return self.process.memory_info().rss / 1e6


@dataclass
class Outcomes:
    seconds: list[float] = field(default_factory=list)  # of the requests that were answered with 200
    statuses: list[int] = field(default_factory=list)  # 0 for a connection that ended with no answer
    rate: float = 0


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def started(*arguments: object, **environment: str) -> Iterator[Server]:
    """A module of Python that takes --port. It is ready once it answers."""
    port, start = free_port(), time.perf_counter()
    command = [sys.executable, "-m", *map(str, arguments), "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | environment) as process:
        try:
            while process.poll() is None:
                with suppress(ConnectionError), connected(port) as link:
                    exchange(link, LIVE.replace(b"live", b"ready"))
                    break
                time.sleep(0.01)
            yield Server(port, psutil.Process(process.pid), time.perf_counter() - start)
        finally:
            process.send_signal(signal.SIGTERM)


def post(path: str, body: Any, **headers: object) -> bytes:
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"Host": "a", "Content-Type": "application/json", "Content-Length": len(body), **headers}
    lines = (f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", "")
    return "\r\n".join(lines).encode() + body


def infer(name: str, feeds: Mapping[str, Any], binary_inputs: bool = True, binary_outputs: bool = True) -> bytes:
    def record(key: str, x: Any) -> dict[str, Any]:
        data = {"parameters": {"binary_data_size": x.nbytes}} if binary_inputs else {"data": x.ravel().tolist()}
        return {"name": key, "datatype": DATATYPES[x.dtype.name], "shape": x.shape} | data

    asked = {"inputs": list(map(record, feeds, feeds.values())), "parameters": {"binary_data_output": binary_outputs}}
    heading, data = json.dumps(asked).encode(), (x.tobytes() for x in feeds.values() if binary_inputs)
    return post(
        f"/v2/models/{name}/infer", b"".join([heading, *data]), **{"Inference-Header-Content-Length": len(heading)}
    )


def connected(port: int) -> socket.socket:
    link = socket.create_connection(("127.0.0.1", port))
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return link


def _status_and_length(head: bytes) -> tuple[int, int]:
    return int(head[9:12]), int(re.search(rb"\ncontent-length: (\d+)", head)[1])


def exchange(link: socket.socket, request: bytes) -> tuple[int, int]:
    """The status, and the size of the body."""
    link.sendall(request)
    head = b""
    while b"\r\n\r\n" not in head:
        head += _received(link)
    status, length = _status_and_length(head)
    left = length - len(head.partition(b"\r\n\r\n")[2])
    while left:
        left -= len(_received(link))
    return status, length


def _received(link: socket.socket) -> bytes:
    if not (data := link.recv(1 << 18)):
        raise ConnectionResetError
    return data


async def _ask(link: Any, request: bytes, outcomes: Outcomes) -> int:
    (reader, writer), start, status = link, time.perf_counter(), 0
    with suppress(ConnectionError, asyncio.IncompleteReadError):
        if reader.at_eof():  # the server closed it while it was idle, so nothing is sent
            return -1
        writer.write(request)
        found, length = _status_and_length(await reader.readuntil(b"\r\n\r\n"))
        await reader.readexactly(length)
        status = found
    outcomes.statuses.append(status)
    outcomes.seconds += [time.perf_counter() - start] * (status == 200)
    return status


def closed_loop(port: int, requests: Sequence[bytes], clients: int, seconds: float) -> Outcomes:
    """Each client sends its next request when the last is answered, and stops at a failure."""
    outcomes, supply = Outcomes(), cycle(requests)

    async def client(end: float) -> None:
        link = await asyncio.open_connection("127.0.0.1", port)
        while time.perf_counter() < end and await _ask(link, next(supply), outcomes) == 200:
            pass
        link[1].close()

    async def main() -> None:
        start = time.perf_counter()
        await asyncio.gather(*(client(start + seconds) for _ in range(clients)))
        outcomes.rate = len(outcomes.seconds) / (time.perf_counter() - start)

    uvloop.run(main())
    return outcomes


def open_loop(port: int, requests: Sequence[bytes], rate: float, seconds: float, connections: int) -> Outcomes:
    """Each request takes an idle connection, or opens one of `connections`. The outcome has the rate achieved."""
    outcomes, supply, idle = Outcomes(), cycle(requests), [None] * connections

    async def request(link: Any) -> None:
        link = link or await asyncio.open_connection("127.0.0.1", port)
        if await _ask(link, next(supply), outcomes) > 0:
            idle.append(link)

    async def main() -> None:
        start, sent = time.perf_counter(), 0
        async with asyncio.TaskGroup() as tasks:
            while (now := time.perf_counter() - start) < seconds:
                for _ in range(min(int(now * rate) - sent, len(idle))):
                    tasks.create_task(request(idle.pop()))
                    sent += 1
                await asyncio.sleep(0.001)
        outcomes.rate = sent / seconds
        for _, writer in filter(None, idle):
            writer.close()

    uvloop.run(main())
    return outcomes


def watch(port: int, pid: int, stop: Any, results: Any) -> None:
    """In a process of its own: the seconds of each liveness probe, on a new connection, and the megabytes then."""
    found, process = [], psutil.Process(pid)
    results.send(None)
    while not stop.wait(0.01):
        start = time.perf_counter()
        with connected(port) as link:
            assert exchange(link, LIVE)[0] == 200
        found.append((time.perf_counter() - start, process.memory_info().rss / 1e6))
    results.send(found)
