"""The one small interface that every runtime has, and the table that finds them."""

import pkgutil
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..artifact import Archive
from ..errors import ArtifactError
from ..signature import Feeds
from ..strings import TextInputs, as_compiled, encoder

if TYPE_CHECKING:
    from ..generation.decoder import Decoder

# Runs checked feeds, from any thread, and returns the outputs by name in the graph's order.
Call = Callable[[Feeds], dict[str, Any]]
# The same, but only the outputs that are named come back as arrays. The others stay on the device, and can be fed.
Resident = Callable[[Feeds, Collection[str]], dict[str, Any]]
Shapes = Mapping[str, tuple[int, ...]]
# Switches on the timers of its kind of runtime, which only the profiler can read.
Timing = Callable[..., AbstractContextManager[Any]]

CLOSED = "this model has been closed; load it again"

_LOADER = __name__.removesuffix(".runners")  # ilc.runtime or ilc_runtime
_BUILT_IN = {
    "decoder": "generation.decoder:start",
    "native": "runners.native:start",
    "onnxruntime": "runners.ort:start",
    "onnxruntime-cuda": "gpu.ort:start",
    "tensorrt": "gpu.trt:start",
    "wasmtime": "runners.wasm:start",
}
_EXTRAS = {"decoder": "text", "onnxruntime": "ort", "wasmtime": "wasm"}


@dataclass(frozen=True)
class LoadOptions:
    threads: int
    device: int | None = None
    cuda_graphs: bool | None = None
    kv_memory: int | None = None
    contexts: int | None = None
    runtime_cache: Path | bool = False  # a folder; True is the usual one
    profile: str | None = None  # starts the runtime's own profiler. ONNX Runtime's files begin with this, on closing
    self_check: bool = False  # for the programs that start later


@dataclass(frozen=True)
class Runner:
    """It frees what it holds when the last reference to it, and to its calls, goes."""

    bind: Callable[[Shapes], Call]  # prepares a call for one set of input shapes
    adopt: Callable[[Any], Any] = np.asarray  # gives a feed a numpy `dtype` and a `shape`
    close: Callable[[], object] = lambda: None  # for what is too scarce to wait for a stray reference
    timing: Timing | None = None
    decoder: "Decoder | None" = None
    resident: Resident | None = None


Start = Callable[[Archive, LoadOptions], Runner]


def start_runner(archive: Archive, options: LoadOptions) -> Runner:
    name = archive.runtime
    try:
        start: Start = pkgutil.resolve_name(
            f"{_LOADER}.{_BUILT_IN[name]}" if name in _BUILT_IN else _registered(archive, name)
        )
    except ImportError as error:
        raise ArtifactError(
            f"{archive.path} needs a package that cannot be imported: {error}. {install_advice(_EXTRAS.get(name))}"
        ) from error
    texts = archive.details.get("text_inputs")
    return _taking_strings(start, archive, options, texts) if texts else start(archive, options)


def install_advice(extra: str | None) -> str:
    return f"Install it, or ilc-runtime's extra [{extra}]." if extra and _LOADER == "ilc_runtime" else "Install it."


def _taking_strings(start: Start, archive: Archive, options: LoadOptions, texts: TextInputs) -> Runner:
    program = replace(archive.manifest.programs[archive.program], signature=as_compiled(archive.signature, texts))
    runner = start(replace(archive, manifest=replace(archive.manifest, programs={archive.program: program})), options)
    encode, run = encoder(texts), for_any_shapes(runner)
    return replace(runner, bind=lambda _: lambda feeds: run(encode(feeds)))


def for_any_shapes(runner: Runner) -> Call:
    bind = lru_cache(256)(lambda *shapes: runner.bind(dict(shapes)))
    return lambda feeds: bind(*((name, x.shape) for name, x in feeds.items()))(feeds)


def _registered(archive: Archive, name: str) -> str:
    from importlib.metadata import entry_points  # slower to import than the rest of the loader

    for entry in entry_points(group="ilc.runners", name=name):
        return entry.value
    raise ArtifactError(
        f"{archive.path} needs the runtime {name!r}, which is not installed. "
        f"Upgrade ilc, or install the package that provides the target {archive.manifest.target!r}."
    )
