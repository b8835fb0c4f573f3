"""CUDA, through cuda-python, with every status checked."""

import ctypes
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import DeviceError
from . import libcuda

# Work on this stream waits for all earlier work of the device, but for that on streams made as non-blocking.
LEGACY_STREAM = 1


def api() -> Any:
    return import_module("cuda.bindings.runtime")


def call(function: str, *arguments: object) -> Any:
    """A function of the runtime API, or of the driver API, whose names do not start with `cuda`."""
    module = api() if function.startswith("cuda") else import_module("cuda.bindings.driver")
    status, *results = getattr(module, function)(*arguments)
    if int(status):
        meaning = f": {api().cudaGetErrorString(status)[1].decode()}" if module is api() else ""
        raise DeviceError(f"{function} gives {status.name}{meaning}")
    return results[0] if results else None


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int  # 89 for compute capability 8.9

    def __str__(self) -> str:
        return f"{self.name} (sm{self.capability})"


def find_gpu(index: int) -> Gpu | str:
    """The GPU, or what is missing. TensorRT crashes if it is used without one, so this comes first."""
    try:
        if index >= (count := call("cudaGetDeviceCount")):
            return f"GPU {index}, and this machine shows {count} of them"
        found = call("cudaGetDeviceProperties", index)
    except ImportError:
        return "an NVIDIA GPU and the package cuda-python, which is not installed"
    except (DeviceError, RuntimeError) as error:
        if "InsufficientDriver" in str(error) and (series := libcuda.newest_cuda()):
            return f"a newer driver than this one for CUDA {series}, or pip install 'cuda-python<{series + 1}'"
        return f"an NVIDIA GPU and its driver ({str(error).partition(':')[0]})"
    return Gpu(found.name.partition(b"\0")[0].decode(), found.major * 10 + found.minor)


@contextmanager
def using(device: int) -> Iterator[None]:
    """Readies the calling thread for work on a GPU, and leaves it as it was, since its other libraries rely on that."""
    before = call("cuCtxGetCurrent")
    call("cudaSetDevice", device)  # even for GPU 0: a new thread has no context until then
    # Otherwise an allocation here would spoil a CUDA graph that another thread is capturing.
    mode = call("cudaThreadExchangeStreamCaptureMode", api().cudaStreamCaptureMode.cudaStreamCaptureModeRelaxed)
    try:
        yield
    finally:
        api().cudaThreadExchangeStreamCaptureMode(mode)
        call("cuCtxSetCurrent", before)  # cudaSetDevice would make a context on a GPU that the thread never used


class Owned:
    """A handle of the current GPU. It is released when the last reference to this goes, on whichever thread."""

    def __init__(self, handle: Any, release: str) -> None:
        self.handle = handle
        finalizer = weakref.finalize(self, _release, call("cudaGetDevice"), release, handle)
        finalizer.atexit = False  # the end of the process frees everything


def _release(device: int, function: str, handle: Any) -> None:
    with suppress(DeviceError), using(device):  # after a fault every call fails, and the fault has been reported
        call(function, handle)


def new_stream() -> Owned:
    return Owned(call("cudaStreamCreateWithFlags", api().cudaStreamNonBlocking), "cudaStreamDestroy")


def wait_for(producer: int, consumer: int) -> None:
    """Later work on the stream `consumer` waits for what `producer` holds now. The host goes on."""
    event = call("cudaEventCreateWithFlags", api().cudaEventDisableTiming)
    try:
        call("cudaEventRecord", event, producer)
        call("cudaStreamWaitEvent", consumer, event, 0)
    finally:
        call("cudaEventDestroy", event)  # CUDA keeps it until it has been reached


class Buffer(Owned):
    """Device memory, or pinned host memory, which copies can use while the host goes on."""

    def __init__(self, size: int, pinned: bool = False) -> None:
        self.size = max(size, 1)  # TensorRT wants an address even for an empty tensor
        if pinned:
            super().__init__(call("cudaHostAlloc", self.size, api().cudaHostAllocDefault), "cudaFreeHost")
        else:
            super().__init__(call("cudaMalloc", self.size), "cudaFree")

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """A view of pinned memory, which does not keep it alive."""
        return np.ndarray(shape, dtype, memoryview((ctypes.c_char * self.size).from_address(self.handle)))


class Buffers:
    """One for each name, replaced when it is too small."""

    def __init__(self, pinned: bool = False) -> None:
        self.held: dict[str, Buffer] = {}
        self._pinned = pinned

    def get(self, name: str, size: int) -> Buffer:
        if name not in self.held or self.held[name].size < size:
            # By half at least, so that inputs that keep growing cause few allocations.
            grown = self.held.pop(name).size * 3 // 2 if name in self.held else 0
            self.held[name] = Buffer(max(size, grown), self._pinned)
        return self.held[name]


def copy(destination: int, source: int, size: int, stream: Any) -> None:
    if size:
        call("cudaMemcpyAsync", destination, source, size, api().cudaMemcpyKind.cudaMemcpyDefault, stream)
