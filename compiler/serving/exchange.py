"""One HTTP request and its reply, in ASGI's messages."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ilc.runtime.errors import InputError
from ilc.serving.calls import CLIENT_LEFT, Call, Refusal, copying, unless_stalled
from ilc.serving.json_text import encoded, parse_object
from ilc.serving.tensors import PIECE_BYTES

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

JSON = "application/json"

_WATCH_AFTER_SECONDS = 0.1  # most requests have been answered by then, and are spared a task


@dataclass(frozen=True)
class Reply:
    body: Sequence[bytes] | AsyncIterator[bytes]
    content_type: str = JSON
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)


def json_reply(content: object, status: int = 200, **headers: str) -> Reply:
    return Reply([encoded(content)], JSON, status, headers)


def events(records: AsyncIterator[object], failure: Callable[[Exception], object], last: bytes = b"") -> Reply:
    """Server-sent events. The status has gone by the time that they fail, so the last event tells."""

    async def body() -> AsyncIterator[bytes]:
        try:
            async for record in records:
                yield b"data: %b\n\n" % encoded(record)
            yield last
        except Exception as error:
            yield b"data: %b\n\n" % encoded(failure(error))

    return Reply(body(), "text/event-stream", headers={"cache-control": "no-cache", "x-accel-buffering": "no"})


def gathered(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Into as few writes as keep each one short."""
    held, size = list[bytes](), 0
    for piece in pieces:
        held.append(piece)
        if (size := size + len(piece)) >= PIECE_BYTES:
            yield b"".join(held)
            held, size = [], 0
    if held:
        yield b"".join(held)


class Exchange:
    def __init__(self, call: Call, scope: Message, receive: Receive, send: Send) -> None:
        self.call, self._receive, self._send = call, receive, send
        self.headers: dict[bytes, bytes] = dict(scope["headers"])

    async def body(self) -> bytes:
        """From then on, the request is cancelled if its client leaves."""
        call = self.call
        self._check_size(int(self.headers.get(b"content-length", 0)))
        chunks, size = list[bytes](), 0
        message: Message = {"more_body": True}
        while message.get("more_body"):
            if (message := await unless_stalled(self._receive()))["type"] == "http.disconnect":
                raise Refusal(CLIENT_LEFT, "the client has left")
            chunks.append(chunk := message.get("body", b""))
            self._check_size(size := size + len(chunk))
            call.reserve(len(chunk))
        self._end_on_disconnect()
        body = chunks[0] if len(chunks) == 1 else await call.work("parse", copying(size), lambda: b"".join(chunks))
        if (encoding := self.headers.get(b"content-encoding", b"identity").decode("latin-1").lower()) == "identity":
            return body
        if encoding not in ("gzip", "deflate"):
            raise Refusal(415, f"the encoding {encoding!r} is not one of gzip and deflate")
        stream, limit = zlib.decompressobj(zlib.MAX_WBITS | 32), call.limits.request_bytes
        try:
            whole = await call.work("parse", size << 4, lambda: stream.decompress(body, limit + 1))
        except zlib.error as error:
            raise InputError(f"the body is not valid {encoding}: {error}") from error
        self._check_size(len(whole))
        call.reserve(len(whole))
        return whole

    def _check_size(self, size: int) -> None:
        if size > (limit := self.call.limits.request_bytes):
            raise Refusal(413, f"the request is over the limit of {limit} bytes, which --max-request-size sets")

    async def json(self) -> tuple[dict[str, Any], int]:
        """And its size."""
        body = await self.body()
        return await self.call.work("parse", len(body), lambda: parse_object(body)), len(body)

    def _end_on_disconnect(self) -> None:
        async def watch(task: Any) -> None:
            while (await self._receive())["type"] != "http.disconnect":
                pass
            self.call.status = CLIENT_LEFT
            task.cancel()

        def start(task: Any) -> None:
            self.call.on_end(asyncio.create_task(watch(task)).cancel)

        loop = asyncio.get_running_loop()
        self.call.on_end(loop.call_later(_WATCH_AFTER_SECONDS, start, asyncio.current_task()).cancel)

    async def send(self, reply: Reply) -> None:
        body, headers = reply.body, {"content-type": reply.content_type, **reply.headers}
        headers |= {"content-length": str(sum(map(len, body)))} if isinstance(body, Sequence) else {}
        listed = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": reply.status, "headers": listed})
        if isinstance(body, Sequence):
            for piece in body[:-1]:
                await self._send_more(piece)
                await asyncio.sleep(0)  # a fast reader never makes a write wait
        else:
            async for piece in body:
                await self._send_more(piece)
        await self._send({"type": "http.response.body", "body": body[-1] if isinstance(body, Sequence) else b""})

    async def _send_more(self, piece: bytes) -> None:
        await unless_stalled(self._send({"type": "http.response.body", "body": piece, "more_body": True}))
