"""Tensors in GPU memory, which come in and go out through DLPack and `__cuda_array_interface__` with no copy."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import cuda, dlpack

_DEFAULT_STREAMS = (None, -1, 0, 1, 2)  # as DLPack numbers them


@dataclass(eq=False)
class Loan:
    """An output's memory while the caller has it, and what has to end before it is written again."""

    buffer: cuda.Buffer
    is_exported: bool = False  # another library has it, and may have queued work that reads it
    is_reusable: bool = True  # that work is on streams that the legacy stream waits for


@dataclass(frozen=True, eq=False)
class GpuTensor:
    """A row-major tensor. Pass it to `torch.from_dlpack` or `cupy.asarray`, or copy it out with `numpy()`."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    device: int
    loan: Loan = field(repr=False)

    @property
    def address(self) -> int:
        return int(self.loan.buffer.handle)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        self.loan.is_exported = True
        data = (self.address if self.nbytes else 0, False)
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": data, "stream": None}

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.device

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        """A call has finished before it returns, so no stream has to wait."""
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a GPU output is shared as it is; copy it to the host with numpy()")
        self.loan.is_exported = True
        if stream not in _DEFAULT_STREAMS:
            with cuda.using(self.device):  # asked now, because the stream may be gone when the memory comes back
                self.loan.is_reusable &= not cuda.call("cudaStreamGetFlags", stream) & cuda.api().cudaStreamNonBlocking
        return dlpack.write(dlpack.Layout(self.address, self.shape, self.dtype, None), self.device, self)

    def numpy(self) -> NDArray[Any]:
        array = np.empty(self.shape, self.dtype)
        kind = cuda.api().cudaMemcpyKind.cudaMemcpyDeviceToHost
        with cuda.using(self.device):
            cuda.call("cudaMemcpy", array.ctypes.data, self.address, self.nbytes, kind)
        return array


@dataclass(frozen=True, eq=False)
class Borrowed:
    """Another library's row-major tensor."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    address: int
    value: Any
    capsule: Any  # keeps the memory alive

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Input = GpuTensor | Borrowed | NDArray[Any]


def is_on_gpu(value: Any) -> bool:
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] in (dlpack.CUDA, dlpack.CUDA_MANAGED)
    return hasattr(value, "__cuda_array_interface__")


def adopt(value: Any, device: int, stream: int | None = None) -> Input:
    """`stream` is made to wait for whatever is still writing the value."""
    if isinstance(value, Borrowed):
        value = value.value
    if not is_on_gpu(value):
        return np.asarray(value)
    with cuda.using(device):  # PyTorch exports only from the current GPU
        if (found := _device_of(value)) not in (None, device):
            raise ValueError(f"it is on GPU {found}, and the model is on GPU {device}")
        if isinstance(value, GpuTensor):
            if value.loan.is_exported and stream:  # the other library may have written to it
                cuda.wait_for(cuda.LEGACY_STREAM, stream)
            return value
        capsule = value.__dlpack__(stream=stream) if hasattr(value, "__dlpack__") else None
        layout = dlpack.read(capsule) if capsule else _read_interface(value.__cuda_array_interface__, stream)
    shape, steps = layout.shape, enumerate(layout.strides or ())
    if math.prod(shape) and any(
        shape[axis] > 1 and step != math.prod(shape[axis + 1 :]) * layout.dtype.itemsize for axis, step in steps
    ):
        raise ValueError("a GPU tensor must be contiguous; in PyTorch, call .contiguous()")
    return Borrowed(shape, layout.dtype, layout.address, value, capsule)


def _device_of(value: Any) -> int | None:
    """None for an empty tensor that has no address."""
    if hasattr(value, "__dlpack_device__"):
        kind, index = value.__dlpack_device__()
        return int(index) if kind == dlpack.CUDA else None  # every GPU reads managed memory
    address = value.__cuda_array_interface__["data"][0]
    return int(cuda.call("cudaPointerGetAttributes", address).device) if address else None


def _read_interface(interface: dict[str, Any], stream: int | None) -> dlpack.Layout:
    if interface.get("mask") is not None:
        raise ValueError("it has a mask")
    if stream:  # before version 3 the interface named no stream, and its users wrote on the legacy one
        cuda.wait_for(interface.get("stream") or cuda.LEGACY_STREAM, stream)
    dtype = np.dtype(interface["typestr"])
    return dlpack.Layout(interface["data"][0], tuple(interface["shape"]), dtype, interface.get("strides"))
