"""Reads a runner's timers, which cost nothing until a meter switches them on."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from time import perf_counter
from typing import Any

from numpy.typing import NDArray

from ilc.runtime.artifact import Archive
from ilc.runtime.errors import ArtifactError
from ilc.runtime.gpu import cuda
from ilc.runtime.runners import Runner, Timing

WHOLE_ENGINE = "the engine"


@dataclass(frozen=True)
class Reading:
    """Seconds, summed over the calls since the last reading."""

    inside: float  # the runtime, with its kernels
    kernels: dict[int | str, float] = field(default_factory=dict)  # by position in the manifest, or by name
    clock: float = 0  # what the timers themselves took. It has been taken out of the others
    repeats: dict[int | str, float] = field(default_factory=dict)  # how often a kernel runs in one call
    unknowns: tuple[int, ...] = ()  # the sizes that depend on data, as the last call left them


Read = Callable[[], Reading]
Meter = Callable[[], AbstractContextManager[Read]]


def meter_of(archive: Archive, runner: Runner) -> Meter | None:
    """Of a decoder, that of its step."""
    if not (timing := runner.timing):
        return None
    archive = replace(archive, program="step") if archive.runtime == "decoder" else archive
    if archive.runtime in ("native", "wasmtime"):
        return partial(_of_steps, archive, timing)
    return partial(_of_engine if archive.runtime == "tensorrt" else of_stopwatch, timing)


@contextmanager
def of_stopwatch(timing: Timing) -> Iterator[Read]:
    def read() -> Reading:
        reading, stopwatch.seconds = Reading(stopwatch.seconds), 0
        return reading

    with timing() as stopwatch:
        yield read


@contextmanager
def _of_steps(archive: Archive, timing: Timing) -> Iterator[Read]:
    """See `timer` in targets/codegen/c/job.h."""
    if "steps" not in archive.details:
        raise ArtifactError(f"{archive.path} was built before ilc had timers; compile it again to profile it")
    with timing((2 + archive.details["steps"], 2)) as timers:
        yield lambda: _read_steps(archive, timers())


def _read_steps(archive: Archive, timers: NDArray[Any]) -> Reading:
    """It clears them."""
    seconds, laps = timers[:, 0] * 1e-9, timers[:, 1].copy()
    timers[:] = 0
    end = len(laps) - archive.details.get("unknowns", 0)
    seconds, laps, unknowns = seconds[:end], laps[:end], tuple(laps[end:].tolist())
    clock = seconds[1] / max(laps[1], 1)
    net = (seconds - laps * clock).clip(0)
    places = [2 + each["step"] for each in archive.details["kernels"]]
    kernels, repeats = (dict[int | str, float](enumerate(x[places])) for x in (net, laps / max(laps[1], 1)))
    return Reading(net.sum(), kernels, clock * (laps.sum() + laps[1]), repeats, unknowns)


@contextmanager
def _of_engine(timing: Timing) -> Iterator[Read]:
    with timing(_EngineTimers) as timers:
        yield timers.read


class _EngineTimers:
    """CUDA events time the whole engine. `inside` runs from the first copy to the end of the last."""

    def __init__(self, layers: dict[int | str, float]) -> None:
        self._events = [cuda.Owned(cuda.call("cudaEventCreate"), "cudaEventDestroy") for _ in range(2)]
        self._layers = layers
        layers.clear()
        self._inside = self._engine = self._began = 0.0

    def begin(self) -> None:
        self._began = perf_counter()

    def mark(self, which: int, stream: int) -> None:
        """0 before the engine, and 1 after it."""
        cuda.call("cudaEventRecord", self._events[which].handle, stream)

    def end(self) -> None:
        """Once the stream has finished."""
        self._inside += perf_counter() - self._began
        self._engine += cuda.call("cudaEventElapsedTime", *(event.handle for event in self._events)) / 1e3

    def read(self) -> Reading:
        reading = Reading(self._inside, dict(self._layers) or {WHOLE_ENGINE: self._engine})
        self._inside = self._engine = 0
        self._layers.clear()
        return reading
