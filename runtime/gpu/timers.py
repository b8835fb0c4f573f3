"""Times a TensorRT engine: the whole of it with CUDA events, and its layers with TensorRT's profiler."""

from collections import defaultdict
from time import perf_counter
from typing import Any

from ..runners.meters import Reading
from . import cuda

WHOLE_ENGINE = "the engine"


class Timers:
    """`inside` runs from the first copy to the end of the last."""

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


def new_profiler(trt: Any) -> Any:
    class Profiler(trt.IProfiler):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IProfiler.__init__(self)
            self.layers: dict[int | str, float] = defaultdict(float)

        def report_layer_time(self, name: str, milliseconds: float) -> None:
            self.layers[name] += milliseconds / 1e3

    return Profiler()
