"""The HTTP routes of one loaded model."""

import asyncio
import json
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from ilc.runtime.batching.batcher import Batcher
from ilc.runtime.errors import Error, InputError, OptionError, QueueFullError, UnsupportedError
from ilc.runtime.generation.stream import Generation
from ilc.runtime.model import Model
from ilc.runtime.version import __version__
from ilc.serving import protocol

VERSION = "1"  # of the model
MOST_ONGOING = 128

_GENERATION_PARAMETERS = (
    *("max_tokens", "temperature", "top_k", "top_p", "seed", "stop"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "beams", "length_penalty"),
)
_STATUSES = {InputError: 400, OptionError: 400, QueueFullError: 503}

Route = Callable[[Request], Awaitable[Response]]


@dataclass(frozen=True)
class Limits:
    max_request_bytes: int
    max_batch: int
    max_wait_ms: float


class Endpoint:
    def __init__(self, model: Model, name: str, limits: Limits) -> None:
        self._model, self._limits, self._threads = model, limits, ThreadPoolExecutor(MOST_ONGOING)
        self._heading = {"model_name": name, "model_version": VERSION}
        self._run: Callable[[Any], Awaitable[dict[str, Any]]]
        try:
            batcher = Batcher(model, limits.max_batch, limits.max_wait_ms)
            self._run, self.batching = (
                batcher.run_async,
                f"up to {batcher.max_batch} rows, within {limits.max_wait_ms:g} ms",
            )
        except UnsupportedError as refusal:
            self._run = partial(self._in_a_thread, model.run)
            self.batching = "continuous" if self._is_decoder else f"none, since {str(refusal).rpartition('. ')[0]}"

        tensors = {side: list(map(protocol.describe, getattr(model, side))) for side in ("inputs", "outputs")}
        platform = {"name": name, "platform": f"ilc_{model.manifest['target']}"}
        own: dict[str, tuple[str, Route]] = {
            "": ("GET", _constant(platform | {"versions": [VERSION]} | tensors)),
            "/ready": ("GET", _constant({"name": name, "ready": True})),
            "/config": ("GET", _constant(platform | _triton_config(tensors))),
            "/infer": ("POST", self._infer),
            "/generate": ("POST", self._generate),
            "/generate_stream": ("POST", self._generate_stream),
        }
        extensions = ["binary_tensor_data", "generate", "model_configuration"]
        self._routes = {
            "/v2": ("GET", _constant({"name": "ilc", "version": __version__, "extensions": extensions})),
            "/v2/health/live": ("GET", _constant({"live": True})),
            "/v2/health/ready": ("GET", _constant({"ready": True})),
            "/v2/repository/index": ("POST", _constant([{"name": name, "version": VERSION, "state": "READY"}])),
        } | {f"/v2/models/{name}{v}{tail}": route for tail, route in own.items() for v in ("", f"/versions/{VERSION}")}

    @property
    def _is_decoder(self) -> bool:
        return bool(self._model.manifest["runtime"] == "decoder")

    async def respond(self, request: Request) -> Response:
        try:
            path = request.scope["path"].rstrip("/")
            if path not in self._routes:
                raise HTTPException(
                    404, f"there is no {path}; the model here is /v2/models/{self._heading['model_name']}"
                )
            method, route = self._routes[path]
            if request.method != method:
                raise HTTPException(405, f"{path} takes {method}", {"Allow": method})
            return await route(request)
        except HTTPException as error:
            return _json({"error": error.detail}, error.status_code, error.headers)
        except Error as error:
            return _json({"error": str(error)}, _STATUSES.get(type(error), 500))

    async def _in_a_thread(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    async def _body(self, request: Request) -> bytes:
        limit, body = self._limits.max_request_bytes, bytearray()
        too_large = HTTPException(413, f"the request is over the limit of {limit} bytes, which --max-request-size sets")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
        if (encoding := request.headers.get("content-encoding", "identity")) == "identity":
            return bytes(body)
        if encoding not in ("gzip", "deflate"):
            raise HTTPException(415, f"the encoding {encoding!r} is not one of gzip and deflate")
        try:
            whole = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(body, limit + 1)
        except zlib.error as error:
            raise InputError(f"the body is not valid {encoding}: {error}") from error
        if len(whole) > limit:
            raise too_large
        return whole

    async def _infer(self, request: Request) -> Response:
        body, length = await self._body(request), request.headers.get(protocol.HEADER_LENGTH)
        asked = protocol.read_request(body, length, self._model.inputs, self._model.outputs)
        heading, binary = protocol.write_response(self._heading, asked, await self._run(asked.feeds))
        if not any(asked.outputs.values()):
            return Response(heading, media_type="application/json")
        headers = {protocol.HEADER_LENGTH: str(len(heading))}
        return Response(heading + binary, headers=headers, media_type="application/octet-stream")

    async def _start(self, request: Request) -> tuple[Generation, dict[str, Any]]:
        """And what each answer to the request begins with."""
        if not self._is_decoder:
            raise InputError("this model does not generate text; use /infer")
        given = protocol.parse_object(await self._body(request))
        prompt = protocol.field(given, "text_input", str, "the request")
        name = protocol.field(given, "id", str, "the request", None)
        own = {key: x for key, x in given.items() if key not in ("text_input", "id", "parameters")}
        how = own | protocol.field(given, "parameters", dict, "the request", {})
        how.pop("stream", None)  # Triton's clients send it, and the route says the same
        if strangers := how.keys() - {*_GENERATION_PARAMETERS}:
            raise InputError(f"there is no parameter {min(strangers)!r}; there are {', '.join(_GENERATION_PARAMETERS)}")
        begin = partial(self._model.generate, prompt, **{key: x for key, x in how.items() if x is not None})
        return await self._in_a_thread(begin), self._heading | ({} if name is None else {"id": name})

    async def _pieces(self, stream: Generation) -> AsyncIterator[str]:
        with stream:  # so that a caller who leaves frees the cache
            while piece := await self._in_a_thread(next, stream, ""):
                yield piece

    async def _generate(self, request: Request) -> Response:
        stream, heading = await self._start(request)
        text = "".join([piece async for piece in self._pieces(stream)])
        return _json(heading | {"text_output": text, "finish_reason": stream.finish_reason})

    async def _generate_stream(self, request: Request) -> Response:
        stream, heading = await self._start(request)

        async def records() -> AsyncIterator[dict[str, Any]]:
            try:
                async for piece in self._pieces(stream):
                    yield heading | {"text_output": piece}
                yield heading | {"text_output": "", "finish_reason": stream.finish_reason}
            except Error as error:  # the status has been sent
                yield {"error": str(error)}

        events = (f"data: {json.dumps(record)}\n\n" async for record in records())
        return StreamingResponse(events, media_type="text/event-stream")


def _json(content: object, status: int = 200, headers: Any = None) -> Response:
    """In ASCII, since a request's text may hold what UTF-8 cannot."""
    return Response(json.dumps(content), status, headers, "application/json")


def _constant(content: object) -> Route:
    async def route(request: Request) -> Response:
        return _json(content)

    return route


def _triton_config(tensors: dict[str, list[dict[str, Any]]]) -> dict[str, Any]:
    """With a `max_batch_size` of 0, shapes include their batch axis."""

    def entry(name: str, datatype: str, shape: list[int]) -> dict[str, Any]:
        return {"name": name, "data_type": f"TYPE_{datatype.replace('BYTES', 'STRING')}", "dims": shape}

    return {"max_batch_size": 0} | {side[:-1]: [entry(**each) for each in found] for side, found in tensors.items()}
