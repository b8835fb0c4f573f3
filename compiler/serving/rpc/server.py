"""Listens for gRPC, and hands each request to a backend."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial
from typing import Any

import grpc

from ilc.runtime.errors import OptionError
from ilc.serving.calls import Refusal, unless_stalled
from ilc.serving.lifetime import Backend
from ilc.serving.rpc.methods import HEALTH_CHECK, STREAM, UNARY, failure_in_a_stream
from ilc.serving.settings import Service

_CODES = {400: "INVALID_ARGUMENT", 401: "UNAUTHENTICATED", 404: "NOT_FOUND", 413: "RESOURCE_EXHAUSTED"}
_CODES |= {500: "INTERNAL", 503: "UNAVAILABLE"}
_MOST_AHEAD = 64  # requests of one stream that run before their answers are read


async def start(service: Service, backend: Backend) -> Any:
    # By default a second server would share the port, and take half of the requests.
    options = {"grpc.so_reuseport": 0, "grpc.max_receive_message_length": min(service.limits.request_bytes, 2**31 - 1)}
    server = grpc.aio.server(options=list(options.items()))
    handlers = {name: grpc.unary_unary_rpc_method_handler(partial(_unary, backend, name)) for name in UNARY}
    most_ahead = min(_MOST_AHEAD, service.limits.requests)
    handlers[STREAM] = grpc.stream_stream_rpc_method_handler(partial(_stream, backend, most_ahead))
    services = {"grpc.health.v1.Health": {HEALTH_CHECK: handlers.pop(HEALTH_CHECK)}}
    services["inference.GRPCInferenceService"] = handlers
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(*each) for each in services.items()])
    try:
        server.add_insecure_port(address := service.authority(service.grpc_port or 0))
    except RuntimeError as error:
        raise OptionError(f"cannot listen for gRPC on {address}; see --grpc-port") from error
    await server.start()
    return server


def _authorization(context: Any) -> bytes:
    return str(dict(context.invocation_metadata()).get("authorization", "")).encode()


async def _unary(backend: Backend, method: str, payload: bytes, context: Any) -> bytes:
    (found,) = [each async for each in backend(method, payload, _authorization(context))]
    if isinstance(found, tuple):
        await context.abort(grpc.StatusCode[_CODES[found[0]]], found[1])
    return found  # type: ignore[return-value]


async def _stream(backend: Backend, most_ahead: int, payloads: AsyncIterator[bytes], context: Any) -> None:
    """Its requests run together, so that they can be batched, and are answered in their order."""
    room, authorization = asyncio.Semaphore(most_ahead), _authorization(context)
    writes = deque[asyncio.Future[None]](maxlen=1)  # grpc cannot end a stream whose write was cancelled

    async def answer(payload: bytes, before: asyncio.Task[None] | None) -> None:
        async with aclosing(backend(STREAM, payload, authorization)) as answers:
            async for each in answers:
                if before:
                    await before
                    before = None
                message = failure_in_a_stream(payload, each[1]) if isinstance(each, tuple) else each
                writes.append(write := asyncio.ensure_future(context.write(message)))
                await unless_stalled(asyncio.shield(write))
        room.release()

    try:
        async with asyncio.TaskGroup() as tasks:
            last = None
            async for payload in payloads:
                await room.acquire()
                last = tasks.create_task(answer(payload, last))
    except* Refusal as stalls:
        await writes[0]
        context.set_code(grpc.StatusCode.DEADLINE_EXCEEDED)
        context.set_details(str(stalls.exceptions[0]))
