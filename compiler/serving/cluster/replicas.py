"""The application on Ray Serve, across a cluster."""

import asyncio
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import ray
from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.exceptions import RayServeException

from ilc.runtime import artifact
from ilc.runtime.errors import ArtifactError, OptionError, UnsupportedError
from ilc.runtime.manifest import Json, flattened
from ilc.runtime.signature import read_signature
from ilc.serving.app import Application, cache_limits
from ilc.serving.cluster.connection import Shipped, assigned_threads, connect_ray, ship
from ilc.serving.lifetime import Answers, Running, event_loop, listening_for_grpc, stop_on_signals
from ilc.serving.settings import Service
from ilc.serving.tensors import check_servable

# Ray lets these through beyond a replica's own limit, so that the health routes never wait behind work.
_SPARE_REQUESTS = 256
_DRAIN_SECONDS = 600
_WATCH_SECONDS = 2
_RAY_ERRORS = (ConnectionError, RayServeException, RuntimeError, ray.exceptions.RayError)
_LOGGING = {"log_level": "WARNING", "enable_access_log": False}


class Replica:
    def __init__(self, shipped: Mapping[str, tuple[Shipped, str | None]], service: Service) -> None:
        """Each artifact comes with the limit on its cache."""
        models = {name: [each.load(assigned_threads(), limit)] for name, (each, limit) in shipped.items()}
        self._application = Application(service, models, replica=serve.get_replica_context().replica_id.unique_id)

    def __serve_build_asgi_app__(self) -> Application:
        return self._application

    async def batching(self) -> dict[str, str]:
        return self._application.batching()

    async def drain(self) -> None:
        await self._application.drain()

    async def answer_rpc(self, method: str, payload: bytes, authorization: bytes) -> Answers:
        async for each in self._application.answer_rpc(method, payload, authorization):
            yield each


def resources_of(manifests: list[Json], service: Service) -> dict[str, int]:
    """Of one replica."""
    return {"num_cpus": service.threads_each, "num_gpus": int(any("gpus" in each["requires"] for each in manifests))}


@contextmanager
def serving(service: Service, progress: Callable[[str], None], stop: threading.Event) -> Iterator[Running]:
    """Leaving it finishes the requests that were accepted, and withdraws the routes."""
    manifests = [flattened(artifact.read(path).manifest) for path in service.paths.values()]
    for signature in map(read_signature, manifests):
        check_servable(signature.inputs, signature.outputs)
    resources = resources_of(manifests, service)
    own = f"Replica-{uuid.uuid4().hex[:8]}"  # the name tells it from one that replaces it
    with ExitStack() as stack:
        progress("joining Ray")
        stop_on_signals(stop)
        connect_ray(service.address, log_to_driver=False)
        stack.callback(ray.shutdown)
        stop_on_signals(stop)  # Ray has set a handler of its own
        had_serve = _check_neighbours(service)
        _check_room(service, resources)
        loop = stack.enter_context(event_loop(asyncio.new_event_loop))
        stack.enter_context(listening_for_grpc(service, loop, partial(_forward, deployed := list[Any]())))
        stack.callback(_withdraw, service, own, had_serve)
        progress("starting the replicas")
        holder = _holder_of_the_root(service) if had_serve else None
        if not stop.is_set():
            handle, batching = _deploy(service, own, resources, "/v2" if holder else "/")
        if stop.is_set():
            raise KeyboardInterrupt
        deployed.append(handle.options(stream=True))
        note = holder and f"only /v2 is served, since the cluster's application {holder!r} has the route /"
        yield Running(batching, partial(_watch, service, own, stop), note)
        if stop.is_set():  # once the routes are withdrawn, Ray answers a probe with 404
            with suppress(*_RAY_ERRORS, TimeoutError):
                handle.broadcast("drain").results(timeout_s=_DRAIN_SECONDS)


async def _forward(deployed: list[Any], *request: Any) -> Answers:
    """gRPC arrives at this process, whose port is claimed before there is a handle to put in `deployed`."""
    if not deployed:
        yield 503, "the replicas are starting"
        return
    answers = deployed[0].answer_rpc.remote(*request)
    try:
        async for each in answers:
            yield each
    except _RAY_ERRORS as error:
        yield 503, f"Ray cannot answer: {str(error).strip().splitlines()[0]}"
    except BaseException:  # the client has left
        answers.cancel()
        raise


def _holder_of_the_root(service: Service) -> str | None:
    """No public call gives the routes."""
    client: Any = _get_global_client()
    applications = client.get_serve_details()["applications"].items()
    return next((name for name, x in applications if x["route_prefix"] == "/" and name != _application(service)), None)


def _check_room(service: Service, resources: dict[str, int]) -> None:
    """Ray would wait for ever. A service that is being replaced will free what it has."""
    needs = {name: count for name, count in (("CPU", resources["num_cpus"]), ("GPU", resources["num_gpus"])) if count}
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]

    def room_in(free: dict[str, float]) -> float:
        return min(free.get(name, 0) // count for name, count in needs.items())

    room = sum(map(room_in, nodes))
    if not _deployments(service):
        room = min(room, room_in(ray.available_resources()))
    if room < service.replicas:
        each = " and ".join(f"{count} {name}" for name, count in needs.items())
        raise UnsupportedError(
            f"Ray has room for {room:g} replicas of {each}, not {service.replicas}. "
            "Lower --replicas or --threads, or add nodes."
        )


def _check_neighbours(service: Service) -> bool:
    """Whether Serve is running already. It would then pass over our host and port with a warning."""
    if not (client := _get_global_client(raise_if_no_controller_running=False)):
        return False
    if (found := (client.http_config.host, client.http_config.port)) != (service.host, service.port):
        raise OptionError(
            "this cluster's Ray Serve is running already; share it with --host {} --port {}".format(*found)
        )
    if others := [
        name for name in serve.status().applications if name.startswith("ilc-") and name != _application(service)
    ]:
        raise OptionError(f"this cluster serves {others[0][4:]!r} already; stop that, or give its --name to replace it")
    return True


def _deploy(service: Service, name: str, resources: dict[str, int], prefix: str) -> tuple[Any, dict[str, str]]:
    """Its handle, and how it batches."""
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name=name,
        num_replicas=service.replicas,
        ray_actor_options=resources,
        max_ongoing_requests=service.limits.requests + _SPARE_REQUESTS,
        max_queued_requests=service.limits.requests,
        max_constructor_retry_count=2,
        graceful_shutdown_timeout_s=_DRAIN_SECONDS,
        logging_config=_LOGGING,
    )
    try:
        serve.start("HeadOnly", {"host": service.host, "port": service.port}, logging_config=_LOGGING)
        shipped = {name: (ship(service.paths[name]), limit) for name, limit in cache_limits(service).items()}
        handle = serve.run(deployment.bind(shipped, service), name=_application(service), route_prefix=prefix)
        return handle, handle.batching.remote().result()
    except _RAY_ERRORS as error:
        cause = str(error).strip().rpartition("\n")[2]
        advice = "Each node needs this release of ilc, and what the artifact requires."
        raise ArtifactError(f"Ray cannot start the service: {cause}\n{advice}") from error


def _application(service: Service) -> str:
    return f"ilc-{min(service.paths)}"


def _deployments(service: Service) -> set[str]:
    application = serve.status().applications.get(_application(service))
    return set(application.deployments) if application else set()


def _watch(service: Service, own: str, stop: threading.Event) -> None:
    """A supervisor can restart only what exits."""
    while not stop.wait(_WATCH_SECONDS):
        try:
            found = _deployments(service)
        except _RAY_ERRORS as error:
            raise ArtifactError(f"Ray has stopped: {str(error).strip().splitlines()[0]}") from error
        if not found:
            raise ArtifactError("the service has been removed from Ray")
        if own not in found:  # another has replaced it
            return


def _withdraw(service: Service, own: str, had_serve: bool) -> None:
    """It leaves a replacement, and a cluster's other applications, running."""
    with suppress(*_RAY_ERRORS):
        if _deployments(service) - {own}:
            return
        serve.delete(_application(service), _blocking=False)
        # Deleting waits for a minute at most, and shutting down would stop the proxy under the requests.
        while _application(service) in (left := serve.status().applications):
            time.sleep(_WATCH_SECONDS / 10)
        if not had_serve and not left:
            serve.shutdown()  # type: ignore[no-untyped-call]
