"""Runs a TensorRT engine. Each call goes to its narrowest optimization profile, and to an idle context of that one."""

import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from ..artifact import Archive
from ..errors import ArtifactError, DeviceError, MachineError
from ..files import cache_folder
from ..runners import CLOSED, Call, LoadOptions, Runner, Shapes
from ..runners.defaults import with_defaults
from ..signature import Feeds, dimension_values, signature_json
from . import cuda
from .context import Bindings, Context
from .library import RTX, engine_package, engine_shortfall, find_library, listening, with_plugins
from .runtime_cache import RuntimeCache
from .tensors import adopt

ENGINE = "model.engine"

# One call's copies overlap another's kernels. Each further context takes the profile's activation memory again.
_CONTEXTS = 2


def echo(name: str) -> str:
    """What an engine calls the output that has an input's name."""
    return f"{name}:output"


def start(archive: Archive, options: LoadOptions) -> Runner:
    if ENGINE not in archive.files:
        raise MachineError(archive.path, "an engine, which --defer left out", "Complete it with `ilc build ARTIFACT`.")
    signature, device = archive.signature, options.device or 0
    if lack := engine_shortfall(archive.requires, device):
        raise MachineError(archive.path, *lack)
    profiles = archive.details.get("profiles", [signature_json(signature)["dimensions"]])
    with cuda.using(device):
        pool = _Pool(_Engine(archive, options), len(profiles), options.contexts or _CONTEXTS)

    def bind(shapes: Shapes) -> Call:
        return partial(pool.run, narrowest_profile(profiles, dimension_values(signature, shapes)))

    return Runner(with_defaults(archive, bind), partial(adopt, device=device), pool.close, pool.timing)


def narrowest_profile(profiles: Sequence[Mapping[str, Mapping[str, int]]], sizes: Mapping[str, int]) -> int:
    """Of those that hold the sizes, as the first always does. Between equals, the later was asked for."""
    widths = {
        number: math.prod(limits["max"] - limits["min"] + 1 for limits in profile.values())
        for number, profile in enumerate(profiles)
        if all(profile[name]["min"] <= size <= profile[name]["max"] for name, size in sizes.items())
    }
    return min(reversed(widths), key=widths.__getitem__)


class _Engine:
    """A deserialized engine, which makes contexts."""

    def __init__(self, archive: Archive, options: LoadOptions) -> None:
        signature, self._path, self.device = archive.signature, archive.path, options.device or 0
        self._package, _, embeds_runtime = engine_package(archive.requires)
        trt = self._trt = find_library(self._package)
        with listening() as log:
            self._runtime = trt.Runtime(with_plugins(trt))
            self._runtime.engine_host_code_allowed = embeds_runtime
            engine = self._engine = self._runtime.deserialize_cuda_engine(archive.files[ENGINE].data)
        if engine is None:
            raise ArtifactError(f"{self._package} cannot load the engine in {archive.path}: {log.cause}")

        inputs = {spec.name: spec.dtype for spec in signature.inputs}
        outputs = {echo(y.name) if y.name in inputs else y.name: y.dtype for y in signature.outputs}
        names = [engine.get_tensor_name(position) for position in range(engine.num_io_tensors)]
        self.output_names = [y.name for y in signature.outputs]
        self._bindings = Bindings(
            [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT],
            {name: np.dtype(dtype.replace("float64", "float32")) for name, dtype in outputs.items()},
            frozenset(name for name in names if engine.get_tensor_location(name) == trt.TensorLocation.HOST),
            frozenset(name for name, dtype in (inputs | outputs).items() if dtype == "float64"),
        )
        self.profiler = _new_profiler(trt) if options.profile else None
        self._replays = options.cuda_graphs is not False and not options.profile
        self._configs: list[Any] = []  # each must outlive its context
        self._cache: RuntimeCache | None = None
        if self._package == RTX:
            folder = cache_folder() if options.runtime_cache is True else options.runtime_cache or None
            key = f"{archive.manifest.entries[archive.variant.files[ENGINE]]['checksum']} {cuda.find_gpu(self.device)}"
            self._cache = RuntimeCache(folder, key)

    def new_context(self, profile: int) -> Context:
        trt, engine = self._trt, self._engine
        # An engine of TensorRT-RTX requires this. It also lets a context take only what its own profile needs.
        settings = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        with listening() as log:
            context = engine.create_execution_context(self._rtx_config(settings) if self._cache else settings)
        if context is None:
            raise DeviceError(f"{self._package} cannot start the engine in {self._path}: {log.cause}")
        # The engine was built with a detailed listing, which would otherwise slow each launch.
        context.nvtx_verbosity = trt.ProfilingVerbosity.LAYER_NAMES_ONLY
        if self.profiler:
            context.profiler = self.profiler
        scratch = engine.get_device_memory_size_for_profile_v2(profile)
        return Context(trt, context, profile, scratch, self._bindings, self._replays and self._package != RTX)

    def _rtx_config(self, allocation: Any) -> Any:
        assert self._cache
        self._configs.append(config := self._engine.create_runtime_config())
        config.set_execution_context_allocation_strategy(allocation)
        if not self._cache.attach(config):
            raise DeviceError(f"{RTX} cannot make a runtime cache")
        if self._replays:  # it swaps in faster kernels as it sees a shape again, so it has to capture graphs itself
            config.cuda_graph_strategy = self._trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        return config

    def save_kernels(self) -> None:
        if self._cache:
            with suppress(DeviceError), cuda.using(self.device):
                self._cache.save()

    def close(self, contexts: list[Context]) -> None:
        """Each object goes before those that it refers to."""
        with suppress(DeviceError), cuda.using(self.device):  # a call has reported any fault
            while contexts:
                contexts.pop().close()
            self.save_kernels()  # there are more, for the shapes that calls had
            self._configs.clear()
            self._cache = self._engine = self._runtime = None


class _Pool:
    """The contexts of each profile. A further one is made only when calls overlap."""

    def __init__(self, engine: _Engine, profiles: int, most: int) -> None:
        self._engine, self._changed = engine, threading.Condition()
        self._all: list[Context] = []
        self._release = weakref.finalize(self, engine.close, self._all)
        self._release.atexit = False  # other threads may still be in calls
        for profile in range(profiles):
            self._all.append(engine.new_context(profile))
            engine.save_kernels()  # TensorRT-RTX compiles them as it makes a context
        self._idle, self._room = [[context] for context in self._all], [most - 1] * profiles
        self._running, self._is_closed = 0, False
        self._timers: Any = None
        weakref.finalize(self, _save_if_idle, engine, self._all, self._idle)  # at exit too

    def run(self, profile: int, feeds: Feeds) -> dict[str, Any]:
        with self._admitted(), cuda.using(self._engine.device):
            context = self._take(profile)
            try:
                return dict(zip(self._engine.output_names, context.run(feeds, self._timers), strict=True))
            finally:
                self._give(profile, context)

    @contextmanager
    def _admitted(self) -> Iterator[None]:
        with self._changed:
            if self._is_closed:
                raise ArtifactError(CLOSED)
            self._running += 1
        try:
            yield
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    def _take(self, profile: int) -> Context:
        """The one used last, whose buffers and CUDA graphs are the likeliest to fit."""
        with self._changed:
            self._changed.wait_for(lambda: self._idle[profile] or self._room[profile])
            if self._idle[profile]:
                return self._idle[profile].pop()
            self._room[profile] -= 1
        try:
            context = self._engine.new_context(profile)
            context.reserve()
        except DeviceError:  # the GPU has no room for another, so calls take turns on those that there are
            with self._changed:
                self._room[profile] = 0
            return self._take(profile)
        self._all.append(context)
        return context

    def _give(self, profile: int, context: Context) -> None:
        with self._changed:
            self._idle[profile].append(context)
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.wait_for(lambda: not self._running)
        self._release()

    @contextmanager
    def timing(self, make_timers: Any) -> Iterator[Any]:
        """For calls from one thread."""
        with cuda.using(self._engine.device):
            self._timers = make_timers(self._engine.profiler.layers if self._engine.profiler else {})
        try:
            yield self._timers
        finally:
            self._timers = None


def _save_if_idle(engine: _Engine, contexts: list[Context], idle: list[list[Context]]) -> None:
    if sum(map(len, idle)) == len(contexts):
        engine.save_kernels()


def _new_profiler(trt: Any) -> Any:
    class Profiler(trt.IProfiler):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IProfiler.__init__(self)
            self.layers: dict[int | str, float] = defaultdict(float)

        def report_layer_time(self, name: str, milliseconds: float) -> None:
            self.layers[name] += milliseconds / 1e3

    return Profiler()
