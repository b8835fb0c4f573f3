"""The few calls to the driver that must work without cuda-python: for install advice, and for ONNX Runtime's runner."""

import ctypes
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from ..errors import DeviceError

# Waiting for the whole device spoils a CUDA graph that any thread is capturing, so the two take turns.
CAPTURING = threading.RLock()


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_library(), function)(*arguments):
        name = ctypes.c_char_p()
        _library().cuGetErrorName(status, ctypes.byref(name))
        raise DeviceError(f"{function} gives {name.value.decode() if name.value else status}")


def newest_cuda() -> int | None:
    """The major version that the driver serves, if there is a driver."""
    try:
        _call("cuDriverGetVersion", ctypes.byref(version := ctypes.c_int()))
    except (OSError, DeviceError):
        return None
    return version.value // 1000


class Context:
    """A GPU's primary context, which is the one that the CUDA runtime uses."""

    def __init__(self, index: int) -> None:
        self._handle, device = ctypes.c_void_p(), ctypes.c_int()
        _call("cuInit", 0)
        _call("cuDeviceGet", ctypes.byref(device), index)
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(self._handle), device)
        # CUDA may have shut down at exit.
        weakref.finalize(self, _library().cuDevicePrimaryCtxRelease_v2, device).atexit = False

    @contextmanager
    def current(self) -> Iterator[None]:
        """The thread then gets back the device that it had, or none: its other libraries rely on that."""
        _call("cuCtxPushCurrent_v2", self._handle)
        try:
            yield
        finally:
            _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))

    def wait(self) -> None:
        """For every stream. The context must be current."""
        with CAPTURING:
            _call("cuCtxSynchronize")
