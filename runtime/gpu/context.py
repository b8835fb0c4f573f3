"""One execution context of a TensorRT engine, with a stream of its own and buffers that are used again."""

import math
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import DeviceError, InputError
from ..signature import Feeds
from . import cuda, libcuda
from .library import Log, listening
from .tensors import GpuTensor, Input, Loan, adopt

_ALIGNMENT = 256

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Bindings:
    """An engine's inputs and outputs, by its own names."""

    inputs: list[str]
    outputs: Mapping[str, np.dtype[Any]]
    on_host: frozenset[str]  # shape tensors
    widened: frozenset[str]  # float64, which is float32 in the engine


def _new_allocator(trt: Any) -> Any:
    """For the outputs whose size depends on the data. TensorRT calls it while the engine runs."""

    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IOutputAllocator.__init__(self)
            self.buffers, self.shapes, self.failure = cuda.Buffers(), dict[str, Shape](), ""

        def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, stream: int) -> int:
            try:
                return int(self.buffers.get(name, size).handle)
            except DeviceError as error:  # it cannot pass through TensorRT
                self.failure = str(error)
                return 0

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shapes[name] = tuple(shape)

    return Allocator()


class Context:
    """It keeps to one optimization profile, and serves one call at a time, on a thread that is using its GPU."""

    def __init__(self, trt: Any, context: Any, profile: int, scratch: int, bindings: Bindings, captures: bool) -> None:
        """`context` has no memory yet, and needs `scratch` bytes. `captures` turns on our own CUDA graphs."""
        self._context, self._bindings, self._captures = context, bindings, captures
        self._device, self._stream = cuda.call("cudaGetDevice"), cuda.new_stream()
        self._scratch_size, self._scratch = scratch, cuda.Buffers()
        self._pinned, self._buffers, self._allocator = cuda.Buffers(pinned=True), cuda.Buffers(), _new_allocator(trt)
        self._returned: dict[str, Loan] = {}  # outputs that the caller has let go of
        # What the context was last told.
        self._sizes: object = None
        self._shapes: dict[str, Shape] = {}  # of the outputs, but for those that depend on the data
        self._addresses: dict[str, int] = {}
        # NVIDIA allows a context one CUDA graph, which holds only while nothing that it was told changes.
        self._graph: cuda.Owned | None = None
        self._has_run = False  # since the last such change
        with listening() as log:
            try:
                context.set_optimization_profile_async(profile, self._handle)
            except RuntimeError:  # its docstring says that it returns False
                self._check(False, "select a profile", log)
        cuda.call("cudaStreamSynchronize", self._handle)

    @property
    def _handle(self) -> int:
        return int(self._stream.handle)

    @property
    def _is_static(self) -> bool:
        return len(self._shapes) == len(self._bindings.outputs)

    def reserve(self) -> cuda.Buffer:
        """The memory for activations, which is taken on first use."""
        return self._scratch.get("activations", self._scratch_size)

    def close(self) -> None:
        self._graph = None
        self._context = None  # before the memory that it refers to
        for buffers in (self._scratch, self._allocator.buffers, self._pinned, self._buffers):
            buffers.held.clear()
        self._returned.clear()
        del self._stream

    def run(self, feeds: Feeds, timers: Any) -> list[Any]:
        inputs: dict[str, Any] = {name: self._adopt(name, feeds[name]) for name in self._bindings.inputs}
        lends = not all(isinstance(x, np.ndarray) for x in inputs.values())
        sizes = [(x.shape, name in self._bindings.on_host and x.tobytes()) for name, x in inputs.items()]
        # A graph needs the same addresses in each call, so then even GPU tensors pass through the context's buffers.
        in_place = lends and not (self._captures and sizes == self._sizes and self._is_static)
        if timers:
            timers.begin()
        try:
            with listening() as log:
                self._bind_inputs(inputs, sizes, in_place, log)
                places = {name: self._place(name, shape, in_place) for name, shape in self._shapes.items()}
                self._bind({name: buffer.handle for name, buffer in places.items()}, log)
                if timers:
                    timers.mark(0, self._handle)
                self._launch(log)
                if timers:
                    timers.mark(1, self._handle)
            shapes = self._allocator.shapes | self._shapes
            fetch = partial(self._lend, in_place=in_place) if lends else self._download
            fetches = {name: fetch(name, shapes[name], places.get(name)) for name in self._bindings.outputs}
        finally:  # the caller's memory and ours must be idle before either is touched
            cuda.call("cudaStreamSynchronize", self._handle)
        if timers:
            timers.end()
        return [
            x.astype(float if name in self._bindings.widened else x.dtype) if isinstance(x, np.ndarray) else x
            for name, x in fetches.items()
        ]

    def _adopt(self, name: str, value: Any) -> Input:
        try:
            x = adopt(value, self._device, self._handle)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"input {name!r} cannot be read: {error}") from error
        is_widened = name in self._bindings.widened
        if (is_widened or name in self._bindings.on_host) and not isinstance(x, np.ndarray):
            raise InputError(f"input {name!r} decides shapes or is float64, so it must be a numpy array")
        return np.asarray(x, np.float32) if is_widened else x

    def _upload(self, name: str, x: Input, in_place: bool) -> int:
        if isinstance(x, np.ndarray):
            staged = self._pinned.get(name, x.nbytes)
            staged.array(x.shape, x.dtype)[...] = x
            source = int(staged.handle)
            if name in self._bindings.on_host:
                return source
        elif (source := x.address) and source % _ALIGNMENT == 0 and in_place:
            return source
        address: int = self._buffers.get(name, x.nbytes).handle
        cuda.copy(address, source, x.nbytes, self._handle)
        return address

    def _bind_inputs(self, inputs: dict[str, Any], sizes: object, in_place: bool, log: Log) -> None:
        context, refusal = self._context, "the engine refuses these inputs: "
        if is_new := sizes != self._sizes:
            self._sizes, self._graph, self._has_run = None, None, False
            if not all(context.set_input_shape(name, x.shape) for name, x in inputs.items()):
                raise InputError(refusal + log.cause)
        self._bind({name: self._upload(name, x, in_place) for name, x in inputs.items()}, log)
        if not is_new:
            return
        try:
            if unset := context.infer_shapes():
                raise DeviceError(f"TensorRT wants more to be said of {', '.join(unset)}")
        except RuntimeError as error:
            raise InputError(refusal + log.cause) from error
        shapes = {name: tuple(context.get_tensor_shape(name)) for name in self._bindings.outputs}
        self._shapes = {name: shape for name, shape in shapes.items() if -1 not in shape}
        for name in shapes.keys() - self._shapes.keys():
            self._check(context.set_output_allocator(name, self._allocator), f"allocate {name!r}", log)
        scratch = self.reserve()
        context.set_device_memory(scratch.handle, scratch.size)
        self._sizes = sizes

    def _bind(self, addresses: dict[str, int], log: Log) -> None:
        for name, address in addresses.items():
            if self._addresses.get(name) != address:
                self._graph, self._has_run = None, False
                self._check(self._context.set_tensor_address(name, address), f"bind {name!r}", log)
                self._addresses[name] = address

    def _size(self, name: str, shape: Shape) -> int:
        return math.prod(shape) * self._bindings.outputs[name].itemsize

    def _place(self, name: str, shape: Shape, in_place: bool) -> cuda.Buffer:
        """Where the engine writes an output."""
        if name in self._bindings.on_host:
            return self._pinned.get(name, self._size(name, shape))
        return (self._for_lending if in_place else self._buffers.get)(name, self._size(name, shape))

    def _for_lending(self, name: str, size: int) -> cuda.Buffer:
        if (loan := self._returned.pop(name, None)) is None or loan.buffer.size < size:
            return cuda.Buffer(size)
        if loan.is_exported:
            cuda.wait_for(cuda.LEGACY_STREAM, self._handle)
        return loan.buffer

    def _launch(self, log: Log) -> None:
        # The first run after a change does work that cannot be captured.
        if self._captures and self._is_static and self._has_run and not self._graph:
            self._graph = self._capture()
            self._captures = self._graph is not None
            log.errors.clear()
        if self._graph:
            cuda.call("cudaGraphLaunch", self._graph.handle, self._handle)
        else:
            self._check(self._context.execute_async_v3(self._handle), "run", log)
            self._has_run = True

    def _capture(self) -> cuda.Owned | None:
        """None for an engine that waits for the host on its way, as loops do. That one is launched plainly."""
        api = cuda.api()
        # Relaxed, so that other threads, and the garbage collector on this one, may allocate and free meanwhile.
        mode = api.cudaStreamCaptureMode.cudaStreamCaptureModeRelaxed
        with libcuda.CAPTURING:
            cuda.call("cudaStreamBeginCapture", self._handle, mode)
            try:
                enqueued = self._context.execute_async_v3(self._handle)
            finally:
                status, graph = api.cudaStreamEndCapture(self._handle)
        if status != api.cudaError_t.cudaSuccess:
            api.cudaGetLastError()  # clears it
            return None
        recorded = cuda.Owned(graph, "cudaGraphDestroy")
        if not enqueued:
            return None
        return cuda.Owned(cuda.call("cudaGraphInstantiate", recorded.handle, 0), "cudaGraphExecDestroy")

    def _download(self, name: str, shape: Shape, place: cuda.Buffer | None) -> NDArray[Any]:
        """The output, to be read once the stream has finished. It has no `place` if its size depends on the data."""
        size = self._size(name, shape)
        staged = self._pinned.get(name, size)
        if place is not staged:
            cuda.copy(staged.handle, (place or self._allocator.buffers.get(name, size)).handle, size, self._handle)
        return staged.array(shape, self._bindings.outputs[name])

    def _lend(self, name: str, shape: Shape, place: cuda.Buffer | None, in_place: bool) -> GpuTensor | NDArray[Any]:
        if name in self._bindings.on_host or name in self._bindings.widened:
            return self._download(name, shape, place)
        size = self._size(name, shape)
        buffer = place or self._allocator.buffers.get(name, size)
        self._allocator.buffers.held.pop(name, None)
        if place and not in_place:
            buffer = self._for_lending(name, size)
            cuda.copy(buffer.handle, place.handle, size, self._handle)
        tensor = GpuTensor(shape, self._bindings.outputs[name], self._device, Loan(buffer))
        if place:
            weakref.finalize(tensor, _take_back, weakref.ref(self), name, tensor.loan).atexit = False
        return tensor

    def _check(self, succeeded: bool, action: str, log: Log) -> None:
        if not succeeded:
            cause, self._allocator.failure = self._allocator.failure or log.cause, ""
            raise DeviceError(f"TensorRT could not {action}: {cause}")


def _take_back(context: weakref.ref[Context], name: str, loan: Loan) -> None:
    """Memory that is not taken back goes to cudaFree, which leaves it to CUDA to wait for its readers."""
    if (alive := context()) and alive._context is not None and loan.is_reusable:
        alive._returned[name] = loan
