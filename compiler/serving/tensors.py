"""Tensors in the Open Inference Protocol (KServe v2), as either transport carries them."""

import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from ilc.runtime.errors import InputError, UnsupportedError
from ilc.runtime.signature import TensorSpec

DATATYPES = {"bool": "BOOL", "object": "BYTES", "bfloat16": "BF16"} | {
    f"{kind}{bits}": f"{name}{bits}"
    for kind, name in (("int", "INT"), ("uint", "UINT"), ("float", "FP"))
    for bits in (8, 16, 32, 64)
}
PIECE_BYTES = 1 << 18

_PYTHON_TYPES: dict[str, set[type]] = {"BOOL": {bool}, "BYTES": {str}, "FP": {float, int}, "BF": {float, int}}
_NOT_OFFERED = ("classification", "shared_memory_region")
_LENGTH = struct.Struct("<I")


@cache
def datatype_of(dtype: np.dtype[Any]) -> str:
    """numpy works a type's name out each time."""
    return DATATYPES[dtype.name]


def describe(spec: TensorSpec) -> dict[str, Any]:
    """A classifier's map for each row goes as a row of its values."""
    if spec.dtype == "sequence":
        return {"name": spec.name, "datatype": "FP32", "shape": [-1, -1]}
    shape = [size if isinstance(size, int) else -1 for size in ((None,) if spec.shape is None else spec.shape)]
    return {"name": spec.name, "datatype": DATATYPES[spec.dtype], "shape": shape}


def as_configured(spec: TensorSpec) -> dict[str, Any]:
    """As in Triton's model configuration."""
    name, datatype, shape = describe(spec).values()
    return {"name": name, "data_type": f"TYPE_{datatype.replace('BYTES', 'STRING')}", "dims": shape}


def check_servable(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> None:
    for spec in (*inputs, *(spec for spec in outputs if spec.dtype != "sequence")):
        if spec.dtype not in DATATYPES:
            raise UnsupportedError(f"the protocol cannot carry {spec.name!r}, which is {spec.type_text}; use ilc.load")


def check_offered(parameters: Mapping[str, Any], where: str) -> None:
    if asked := [name for name in _NOT_OFFERED if parameters.get(name)]:
        raise InputError(f"{where} asks for {asked[0]}, which this server does not offer")


def input_named(name: str, specs: Mapping[str, TensorSpec], feeds: Mapping[str, Any]) -> TensorSpec:
    if name not in specs or name in feeds:
        raise InputError(f"input {name!r} is {'given twice' if name in feeds else f'not one of {list(specs)}'}")
    return specs[name]


def read_tensor(spec: TensorSpec, datatype: str, shape: list[Any], read: Callable[[], Any]) -> Any:
    """`read` gives its elements, by `from_values` or `from_bytes`."""
    where, wanted = f"input {spec.name!r}", DATATYPES[spec.dtype]
    if datatype != wanted:
        raise InputError(f"{where} has the datatype {datatype}; the model takes {wanted}")
    if len(shape) > 32 or not all(type(size) is int and 0 <= size < 2**31 for size in shape):
        raise InputError(f"the shape of {where} must be a list of sizes")
    try:
        if (flat := read()).size != math.prod(shape):
            raise ValueError(f"it has {flat.size} elements, and the shape {shape} needs {math.prod(shape)}")
        return flat.reshape(shape)
    except (FloatingPointError, OverflowError, ValueError, struct.error) as error:
        raise InputError(f"the data of {where} is not {datatype}{shape}: {error}") from error


def from_values(values: list[Any], spec: TensorSpec) -> Any:
    """They may be nested."""
    if list in (kinds := {*map(type, values)}):
        kinds = {*map(type, values := np.array(values, object).ravel().tolist())}
    if strangers := kinds - _PYTHON_TYPES.get(DATATYPES[spec.dtype].rstrip("0123456789"), {int}):
        raise ValueError(f"it holds a {min(each.__name__ for each in strangers)}")
    with np.errstate(over="raise"):
        return np.array(values, spec.numpy_type)


def from_bytes(data: memoryview, spec: TensorSpec) -> Any:
    if spec.dtype == "bool":
        return np.frombuffer(data, np.uint8) != 0
    if spec.dtype != "object":
        return np.frombuffer(data, spec.numpy_type)
    texts = []
    while data:
        (length,), data = _LENGTH.unpack_from(data), data[_LENGTH.size :]
        if length > len(data):
            raise ValueError("a string runs past the end")
        texts.append(str(data[:length], "utf-8"))
        data = data[length:]
    return np.array(texts, object)


def as_tensor(name: str, result: Any) -> Any:
    if isinstance(result, np.ndarray):
        return result
    if not all(isinstance(row, Mapping) for row in result):
        raise InputError(f"output {name!r} is a sequence, which the protocol cannot carry; ask for the others by name")
    return np.array([[*row.values()] for row in result], np.float32, ndmin=2)


def to_bytes(y: Any) -> Iterator[bytes]:
    flat, step = y.ravel(), PIECE_BYTES // y.itemsize
    for part in (flat[at : at + step] for at in range(0, flat.size, step)):
        texts = (str(text).encode() for text in part)
        yield b"".join(_LENGTH.pack(len(x)) + x for x in texts) if y.dtype == object else part.tobytes()
