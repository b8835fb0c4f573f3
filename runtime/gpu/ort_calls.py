"""Moves tensors in and out of a session on the CUDA provider, for plain calls and for CUDA graphs."""

from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime import OrtValue

from ..runners.ort import binding_for, fetching
from ..signature import Feeds
from . import libcuda
from .libcuda import Context
from .tensors import is_on_gpu

DEVICE = "cuda"

# Each graph holds device memory for its inputs and outputs. Later shapes run without one.
_MOST_GRAPHS = 8
_NO_GRAPH = -1
_TYPES = {"float": "float32", "double": "float64"}


@dataclass(frozen=True, eq=False)
class _OnGpu:
    value: Any  # an OrtValue
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class _Graph:
    """It replays with the addresses that it was captured with, so each has buffers of its own."""

    id: int
    binding: Any
    inputs: dict[str, Any]  # those on the GPU


def _on_cpu(arguments: list[Any], places: list[Any]) -> set[str]:
    return {x.name for x, place in zip(arguments, places, strict=True) if place.name.lower() != DEVICE}


def _as_numpy(x: Any) -> Any:
    """Row-major, since `update_inplace` in ONNX Runtime 1.26 ignores strides."""
    return x.value.numpy() if isinstance(x, _OnGpu) else np.require(x, requirements="C")


class Calls:
    """If any input is on the GPU, so are the outputs, but for those `on_host`. The device must be current in a call.

    It waits for the whole device, since ONNX Runtime's streams are not ordered with the caller's, nor with its copies.
    """

    def __init__(self, session: Any, device: int, context: Context, on_host: Collection[str]) -> None:
        self._session, self._device, self._context, self._on_host = session, device, context, on_host
        self._wait = context.wait
        self._outputs = [y.name for y in session.get_outputs()]
        self._tensors = {x.name for x in (*session.get_inputs(), *session.get_outputs()) if x.type.startswith("tensor")}
        self._tensors |= {x.name for x in session.get_overridable_initializers()}
        self._required = {x.name for x in session.get_inputs()}
        self._read_on_cpu = _on_cpu(session.get_inputs(), session.get_input_memory_infos())
        self._made_on_cpu = _on_cpu(session.get_outputs(), session.get_output_memory_infos())
        self._graphs: dict[object, _Graph] = {}
        self._has_lent = False

    def adopt(self, feed: Any) -> Any:
        if isinstance(feed, _OnGpu):
            return feed
        if not is_on_gpu(feed):
            return np.asarray(feed)
        if not hasattr(feed, "__dlpack__"):
            raise TypeError("the cuda targets take GPU tensors through DLPack alone")
        if (device := feed.__dlpack_device__()[1]) != self._device:
            raise ValueError(f"it is on GPU {device}, and the model is on GPU {self._device}")
        with self._context.current():  # PyTorch exports only from the current GPU
            value = OrtValue.from_dlpack(feed)
        element = value.data_type().removeprefix("tensor(").removesuffix(")")
        return _OnGpu(value, tuple(value.shape()), np.dtype(_TYPES.get(element, element)))

    def adopt_all(self, feeds: Feeds) -> Feeds:
        """On the caller's thread, since a tensor's library may go by that thread's stream."""
        return {name: self.adopt(x) if name in self._tensors else x for name, x in feeds.items()}

    def run(self, feeds: Feeds) -> dict[str, Any]:
        if not self._begin(feeds):
            return self._run_on_host(feeds)
        return self.resident(feeds, self._on_host)

    def resident(self, feeds: Feeds, fetched: Collection[str]) -> dict[str, Any]:
        return fetching(self._run_bound(feeds), fetched)

    def replay(self, feeds: Feeds) -> dict[str, Any]:
        """From one thread only."""
        lends, known = self._begin(feeds), len(self._graphs)
        if graph := self._graph_for(feeds):
            for name, buffer in graph.inputs.items():
                buffer.update_inplace(x.value if isinstance(x := feeds[name], _OnGpu) else _as_numpy(x))
            self._wait()
            # In a graph's first call, ONNX Runtime warms up, captures and replays.
            with libcuda.CAPTURING if len(self._graphs) > known else nullcontext():
                results = self._execute(graph.binding, graph.id)
        elif lends:
            results = self._run_bound(feeds)
        else:
            return self._run_on_host(feeds)
        # A replay overwrites its outputs, and memory that the session takes to be free. So neither can be lent.
        copies = {
            name: self._copy(y) if lends and name not in self._on_host else np.array(y.numpy())
            for name, y in results.items()
        }
        self._wait()
        return copies

    def _begin(self, feeds: Feeds) -> bool:
        """Says whether the outputs stay on the GPU."""
        lends = any(isinstance(x, _OnGpu) for x in feeds.values())
        self._has_lent |= lends
        if self._has_lent:  # the caller may still be writing an input, or reading an output whose memory is free again
            self._wait()
        return lends

    def _graph_for(self, feeds: Feeds) -> _Graph | None:
        if feeds.keys() != self._required or not self._tensors.issuperset((*feeds, *self._outputs)):
            return None
        # What kernels read on the CPU, such as an axis or a limit, is fixed in a graph.
        fixed = {name: _as_numpy(feeds[name]) for name in self._read_on_cpu}
        key = frozenset((name, x.shape, fixed[name].tobytes() if name in fixed else None) for name, x in feeds.items())
        if key not in self._graphs and len(self._graphs) < _MOST_GRAPHS:
            graph = _Graph(len(self._graphs), self._session.io_binding(), {})
            for name, y in self._run_bound(feeds).items():
                place = "cpu" if name in self._made_on_cpu else DEVICE
                graph.binding.bind_ortvalue_output(name, self._allocate(y.shape(), y.element_type(), place))
            for name, x in feeds.items():
                if name in fixed:
                    graph.binding.bind_cpu_input(name, fixed[name].copy())
                else:
                    element = x.value.element_type() if isinstance(x, _OnGpu) else x.dtype.type
                    graph.inputs[name] = self._allocate(x.shape, element, DEVICE)
                    graph.binding.bind_ortvalue_input(name, graph.inputs[name])
            self._graphs[key] = graph
        return self._graphs.get(key)

    def _run_on_host(self, feeds: Feeds) -> dict[str, Any]:
        return dict(zip(self._outputs, self._session.run(None, feeds, _with_graph(_NO_GRAPH)), strict=True))

    def _run_bound(self, feeds: Feeds) -> dict[str, Any]:
        given = {name: x.value if isinstance(x, _OnGpu) else x for name, x in feeds.items()}
        return self._execute(binding_for(self._session, given, DEVICE, self._device), _NO_GRAPH)

    def _execute(self, binding: Any, graph_id: int) -> dict[str, Any]:
        self._session.run_with_iobinding(binding, _with_graph(graph_id))
        self._wait()
        return dict(zip(self._outputs, binding.get_outputs(), strict=True))

    def _allocate(self, shape: Any, element: Any, place: str) -> Any:
        return OrtValue.ortvalue_from_shape_and_type(list(shape), element, place, self._device * (place == DEVICE))

    def _copy(self, y: Any) -> Any:
        copy = self._allocate(y.shape(), y.element_type(), DEVICE)
        copy.update_inplace(y)
        return copy


def _with_graph(graph_id: int) -> Any:
    settings = onnxruntime.RunOptions()
    settings.add_run_config_entry("gpu_graph_id", str(graph_id))
    return settings
