"""The ASGI application, which runs in this process or in each of Ray's replicas."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from ilc.runtime.artifact import read_manifest
from ilc.runtime.errors import some
from ilc.runtime.model import Model
from ilc.serving import kserve, metrics, openai
from ilc.serving.calls import CLIENT_LEFT, Admission, Call, Refusal
from ilc.serving.catalog import SERVER, Catalog, configuration_of, metadata_of
from ilc.serving.exchange import Exchange, Message, Receive, Reply, Send, json_reply
from ilc.serving.lifetime import Answers
from ilc.serving.served import VERSION, Served
from ilc.serving.settings import Service

Handler = Callable[[Exchange], Awaitable[Reply]]

_POLL_SECONDS = 0.01


@dataclass(frozen=True)
class _Route:
    method: str
    handler: Handler
    name: str = "metadata"  # in the metrics
    model: str = ""

    @property
    def is_work(self) -> bool:
        """The others are answered at once, even when the server is full or is shutting down."""
        return self.name not in ("health", "metadata", "metrics")


def cache_limits(service: Service) -> dict[str, str | None]:
    """By model. If none is a decoder, loading is left to refuse the flag."""
    decoders = [name for name, path in service.paths.items() if read_manifest(path).get("runtime") == "decoder"]
    return {name: service.kv_memory if name in decoders or not decoders else None for name in service.paths}


class Application:
    def __init__(self, service: Service, replicas: Mapping[str, list[Model]], **labels: str) -> None:
        """`labels` go on every series of the metrics."""
        figures = metrics.Metrics(labels)
        models = {name: Served(name, each, service, figures) for name, each in replicas.items()}
        self.catalog = Catalog(models, Admission(service.limits, service.key_digest, figures))
        self._routes = dict(_routes(self.catalog))

    def close(self) -> None:
        for served in self.catalog.models.values():
            served.close()

    async def drain(self) -> None:
        """Turns readiness off, refuses new work, and waits for what was accepted."""
        admission = self.catalog.admission
        admission.is_draining = True
        while admission.requests:
            await asyncio.sleep(_POLL_SECONDS)

    def batching(self) -> dict[str, str]:
        return {name: served.batching for name, served in self.catalog.models.items()}

    def answer_rpc(self, method: str, payload: bytes, authorization: bytes) -> Answers:
        from ilc.serving.rpc.methods import answer  # protobuf is loaded only where it is used

        return answer(self.catalog, method, payload, authorization)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        route = self._routes.get(path := scope["path"].rstrip("/"))
        call = Call(self.catalog.admission, route.name if route else "unknown")
        exchange = Exchange(call, scope, receive, send)
        try:
            try:
                reply = await self._reply(route, path, scope["method"], exchange)
            except Exception as error:
                reply = _refusing(path, call.refused(error))
            call.status = reply.status
            with suppress(Refusal):  # the client has stalled, and the web server closes its connection
                await exchange.send(reply)
        except asyncio.CancelledError:
            if call.status != CLIENT_LEFT:
                raise
        finally:
            call.end()

    async def _reply(self, route: _Route | None, path: str, method: str, exchange: Exchange) -> Reply:
        if not route or route.name != "health":
            self.catalog.admission.check_key(exchange.headers.get(b"authorization", b""))
        if not route:
            known = some(f"/v2/models/{name}" for name in self.catalog.models)
            if path.startswith("/v1/models/"):
                self.catalog.find(exchange.call, path.removeprefix("/v1/models/"))
            elif path.startswith("/v1"):
                known = ", ".join(f"/v1/{each}" for each in ("models", *openai.ROUTES))
            raise Refusal(404, f"there is no {path or '/'}; this server has {known}")
        if route.method != ("GET" if method == "HEAD" else method):
            raise Refusal(405, f"{path} takes {route.method}", allow=route.method)
        exchange.call.model = route.model
        if route.is_work:
            await exchange.call.accept()
        return await route.handler(exchange)


def _refusing(path: str, refusal: Refusal) -> Reply:
    record = (openai if path.startswith("/v1") else kserve).error_record(refusal)
    return json_reply(record, refusal.status, **refusal.headers)


def _routes(catalog: Catalog) -> Iterator[tuple[str, _Route]]:
    def showing(content: Callable[[], object]) -> Handler:
        async def handler(exchange: Exchange) -> Reply:
            return json_reply(content())

        return handler

    async def readiness(exchange: Exchange, **record: str) -> Reply:
        return json_reply(record | {"ready": catalog.is_ready}, 200 if catalog.is_ready else 503)

    async def figures(exchange: Exchange) -> Reply:
        return Reply([catalog.admission.metrics.text()], metrics.CONTENT_TYPE)

    yield "/metrics", _Route("GET", figures, "metrics")
    yield "/v2", _Route("GET", showing(SERVER.copy))
    yield "/v2/health/live", _Route("GET", showing(lambda: {"live": True}), "health")
    yield "/v2/health/ready", _Route("GET", readiness, "health")
    yield "/v2/repository/index", _Route("POST", showing(catalog.index))
    yield "/v1/models", _Route("GET", showing(partial(openai.model_list, catalog)))
    for path, handler in openai.ROUTES.items():
        yield f"/v1/{path}", _Route("POST", partial(handler, catalog), path)
    for name, served in catalog.models.items():
        yield f"/v1/models/{name}", _Route("GET", showing(partial(openai.model_record, served)))
        for root in (f"/v2/models/{name}", f"/v2/models/{name}/versions/{VERSION}"):
            yield root, _Route("GET", showing(partial(metadata_of, served)))
            yield f"{root}/config", _Route("GET", showing(partial(configuration_of, served)))
            yield f"{root}/ready", _Route("GET", partial(readiness, name=name), "health")
            for work in (kserve.infer, kserve.generate, kserve.generate_stream):
                yield f"{root}/{work.__name__}", _Route("POST", partial(work, served), work.__name__, name)
