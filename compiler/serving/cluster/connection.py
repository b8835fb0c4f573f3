"""Starts or joins Ray, and carries an artifact to its workers."""

import logging
import os
import re
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from ilc.runtime import artifact
from ilc.runtime.errors import OptionError, UnsupportedError
from ilc.runtime.model import Model, load

_CONNECT_SECONDS = 10


def import_ray() -> Any:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Serve kills a proxy that misses three of these, and on a busy machine one takes longer than three times 5 s.
    os.environ.setdefault("RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "60")
    try:
        return import_module("ray")
    except ImportError as error:
        raise UnsupportedError("this needs Ray: install ilc with its extra, as in `pip install '.[ray]'`") from error


@contextmanager
def on_loopback() -> Iterator[None]:
    """The nodes that start inside it listen on loopback alone, and call no other host.

    The first is Ray's own switch for laptops. A head node's API server is left out: with no dashboard it holds only
    the usage reporter, which asks the clouds' metadata addresses where it is even when it has been switched off.
    """
    from unittest.mock import patch  # slow to import

    import_ray()
    with (
        patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch("ray._private.node.Node.start_api_server"),
    ):
        yield


def connect_ray(address: str | None = None, **settings: Any) -> None:
    """Join the cluster at `address`. With none, start a Ray for this process, on loopback and with no usage reports.

    `settings` go to `ray.init`.
    """
    ray, settings = import_ray(), {"logging_level": logging.ERROR} | settings
    try:
        if address:
            if found := re.fullmatch(r"(?:ray://)?\[?(.+?)]?:([0-9]+)", address):  # Ray would try for many minutes
                socket.create_connection((found[1], int(found[2])), _CONNECT_SECONDS).close()
            ray.init(address, **settings)
        else:
            with on_loopback():
                ray.init("local", include_dashboard=False, **settings)
    except (OSError, OverflowError, ValueError) as error:
        raise OptionError(f"cannot {f'join Ray at {address}' if address else 'start Ray'}: {error}") from error


@dataclass(frozen=True)
class Shipped:
    """An artifact in Ray's object store, from which any node can fetch it."""

    name: str
    contents: Any

    def load(self, threads: int, kv_memory: str | None = None) -> Model:
        with tempfile.TemporaryDirectory(prefix="ilc-") as folder:  # its weights stay mapped after the file has gone
            import_ray().get(self.contents).tofile(path := Path(folder, self.name))
            return load(path, threads, kv_memory=kv_memory)


def ship(path: Path) -> Shipped:
    artifact.read(path)
    return Shipped(path.name, import_ray().put(np.asarray(np.memmap(path, np.uint8, "r"))))


def assigned_threads() -> int:
    """One for each CPU that Ray has given this worker."""
    return max(1, int(import_ray().get_runtime_context().get_assigned_resources().get("CPU", 1)))
