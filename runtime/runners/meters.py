"""How a runner says where the time of its calls goes. A meter costs nothing until it is switched on."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from numpy.typing import NDArray

from ..artifact import Archive
from ..errors import ArtifactError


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


class Stopwatch:
    """For a runtime that can only be timed from outside."""

    def __init__(self) -> None:
        self._seconds: float | None = None

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            if self._seconds is None:
                return function(*arguments)
            start = perf_counter()
            result = function(*arguments)
            self._seconds += perf_counter() - start
            return result

        return timed

    def _read(self) -> Reading:
        reading, self._seconds = Reading(self._seconds or 0), 0
        return reading

    @contextmanager
    def meter(self) -> Iterator[Read]:
        self._seconds = 0
        try:
            yield self._read
        finally:
            self._seconds = None


def timer_count(archive: Archive) -> int:
    """Of generated code. See `timer` in targets/codegen/c/job.h."""
    if "steps" not in archive.details:
        raise ArtifactError(f"{archive.path} was built before ilc had timers; compile it again to profile it")
    return 2 + int(archive.details["steps"])


def read_timers(archive: Archive, timers: NDArray[Any]) -> Reading:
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
