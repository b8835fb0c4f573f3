"""`ilc serve`."""

import logging
import os
import re
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ilc import display
from ilc.cli.terminal import PATH, Number, kv_memory_option, show, spinner
from ilc.extras import needed
from ilc.runtime.errors import OptionError
from ilc.runtime.units import byte_count
from ilc.serving.settings import KEY_VARIABLE, Limits, Service, digest_of

if TYPE_CHECKING:
    from ilc.serving.lifetime import Running

_PORT, _COUNT, _USUAL = click.IntRange(1, 65535), click.IntRange(1), Limits()


@click.command(context_settings={"show_default": True})
@click.argument("paths", metavar="ARTIFACT...", type=PATH, nargs=-1, required=True)
@click.option(
    "--name", "names", multiple=True, help="Of each model, in its routes.  [default: the file's, up to its first dot]"
)
@click.option("--host", default="127.0.0.1", help="0.0.0.0 opens it to other machines.")
@click.option("--port", type=_PORT, default=8000)
@click.option("--grpc-port", type=_PORT, help="Serve gRPC too. Triton's clients expect 8001.")
@click.option("--address", help="Of a Ray cluster to serve on, or auto.  [default: serve in this process]")
@click.option("--replicas", type=_COUNT, default=1, help="Of each model. Each runs one batch at a time.")
@click.option("--threads", type=int, help="Of each replica.  [default: a share of the cores; 1 on a cluster]")
@click.option("--max-batch", type=_COUNT, default=32, help="Rows in a joined call.")
@click.option(
    "--max-wait-ms",
    type=Number(0, 6e4),
    help="Hold each batch open for this long.  [default: a request to an idle model runs at once]",
)
@click.option("--max-queue", type=_COUNT, default=_USUAL.requests, help="Requests in flight. Further ones get 503.")
@click.option("--max-request-size", metavar="SIZE", default=f"{_USUAL.request_bytes >> 20}MB")
@click.option("--max-request-rows", type=_COUNT, default=_USUAL.rows)
@click.option("--max-request-tokens", type=_COUNT, default=_USUAL.tokens, help="Those to generate included.")
@click.option("--max-response-size", metavar="SIZE", default=f"{_USUAL.response_bytes >> 20}MB")
@kv_memory_option
def serve(paths: tuple[Path, ...], names: tuple[str, ...], **how: Any) -> None:
    """Serve artifacts over OpenAI's routes and the Open Inference Protocol (KServe v2), until interrupted.

    If ILC_API_KEY is set, requests need it as a bearer token.
    """
    limits = Limits(
        request_bytes=byte_count(how.pop("max_request_size"), "--max-request-size"),
        response_bytes=byte_count(how.pop("max_response_size"), "--max-response-size"),
        rows=how.pop("max_request_rows"),
        tokens=how.pop("max_request_tokens"),
        requests=how.pop("max_queue"),
    )
    service, stop = Service(_by_name(paths, names), limits=limits, key_digest=_key_digest(), **how), threading.Event()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        with spinner() as progress:
            running = stack.enter_context(_host(service).serving(service, progress, stop))
            import_module("ilc.serving.lifetime").stop_on_signals(stop)
        show(display.table(_summary(service, running)))
        running.wait()


def _host(service: Service) -> Any:
    if service.grpc_port:
        needed("grpc", "serve", "--grpc-port")
    if not service.address:
        return needed("ilc.serving.local", "serve", "ilc serve")
    import_module("ilc.serving.cluster.connection").import_ray()
    logging.disable(logging.INFO)  # Ray Serve sets its own level again and again
    return needed("ilc.serving.cluster.replicas", "ray", "--address")


def _by_name(paths: Sequence[Path], names: Sequence[str]) -> dict[str, Path]:
    names = (names[-1:] if len(paths) == 1 else names) or [path.name.partition(".")[0] for path in paths]
    if len(names) != len(paths):
        raise OptionError(f"there are {len(paths)} artifacts and {len(names)} names; give --name once for each")
    for number, name in enumerate(names):
        if not re.fullmatch(r"[^/#\x00-\x1f]+", name):
            raise OptionError(f"{name!r} cannot name a model in a route; give another with --name")
        if name in names[:number]:
            raise OptionError(f"two models would be named {name!r}; give --name once for each")
    return dict(zip(names, paths, strict=True))


def _key_digest() -> bytes | None:
    if (key := os.environ.get(KEY_VARIABLE)) is not None and not key.strip():
        raise OptionError(f"{KEY_VARIABLE} is empty, which would let everyone in. Give it a key, or unset it.")
    return None if key is None else digest_of(os.fsencode(key))


def _summary(service: Service, running: "Running") -> list[tuple[str, str]]:
    root, is_alone = f"http://{service.authority(service.port)}", len(service.paths) == 1
    rows = [("serving", f"{root}/v2/models/{name}") for name in service.paths]
    rows += [("note", running.note)] if running.note else [("OpenAI", f"{root}/v1"), ("metrics", f"{root}/metrics")]
    rows += [("gRPC", service.authority(service.grpc_port))] if service.grpc_port else []
    rows += [("replicas", f"{service.replicas}, each with threads={service.threads_each}")]
    rows += [("batching", f"{name}: " * (not is_alone) + text) for name, text in running.batching.items()]
    return [*rows, ("API key", "required" if service.key_digest else f"none; {KEY_VARIABLE} sets one")]
