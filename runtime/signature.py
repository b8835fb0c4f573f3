"""What a model takes and gives, and the checks that every runner shares."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache
from importlib import import_module
from operator import attrgetter
from typing import Any

import numpy as np

from .errors import InputError, some

Feeds = Mapping[str, Any]

_name_of = lru_cache(attrgetter("name"))  # numpy takes microseconds to work one out


@dataclass(frozen=True)
class TensorSpec:
    """One input or output.

    `dtype` is a numpy name, "object" for strings, or one of "sequence", "map" and "optional". In `shape`, a string is
    a dynamic dimension or a formula of them, and None is a size or a rank that is known only when the model runs.
    """

    name: str
    dtype: str
    shape: tuple[int | str | None, ...] | None
    optional: bool = False  # the model holds a default value

    @property
    def is_tensor(self) -> bool:
        return self.dtype not in ("sequence", "map", "optional")

    @property
    def numpy_type(self) -> np.dtype[Any]:
        return np.dtype(import_module("ml_dtypes").bfloat16 if self.dtype == "bfloat16" else self.dtype)

    @property
    def type_text(self) -> str:
        if self.shape is None:
            return self.dtype
        return f"{self.dtype}[{', '.join('?' if size is None else str(size) for size in self.shape)}]"


@dataclass(frozen=True)
class Dimension:
    min: int
    typical: int | None
    max: int


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    dimensions: Mapping[str, Dimension]


def read_signature(manifest: Mapping[str, Any]) -> Signature:
    def specs(side: str) -> tuple[TensorSpec, ...]:
        return tuple(
            TensorSpec(item["name"], item["dtype"], shape if shape is None else tuple(shape), item["optional"])
            for item in manifest[side]
            for shape in [item["shape"]]
        )

    dimensions = {name: Dimension(**limits) for name, limits in manifest["dimensions"].items()}
    return Signature(specs("inputs"), specs("outputs"), dimensions)


def signature_json(signature: Signature) -> dict[str, Any]:
    def specs(side: tuple[TensorSpec, ...]) -> list[dict[str, Any]]:
        return [asdict(spec) | {"shape": None if spec.shape is None else list(spec.shape)} for spec in side]

    dimensions = {name: asdict(limits) for name, limits in signature.dimensions.items()}
    return {"inputs": specs(signature.inputs), "outputs": specs(signature.outputs), "dimensions": dimensions}


def check_feeds(signature: Signature, feeds: Feeds, adopt: Callable[[Any], Any] = np.asarray) -> dict[str, Any]:
    """The feeds as arrays, once their names, types and sizes are known to fit."""
    check_names(signature, feeds)
    given = [spec for spec in signature.inputs if spec.name in feeds]
    arrays = {
        spec.name: _as_array(spec, feeds[spec.name], adopt) if spec.is_tensor else feeds[spec.name] for spec in given
    }
    dimension_values(signature, {spec.name: arrays[spec.name].shape for spec in given if spec.is_tensor})
    return arrays


def check_names(signature: Signature, feeds: Feeds) -> None:
    required = [spec for spec in signature.inputs if not spec.optional and spec.dtype != "optional"]
    if isinstance(feeds, Mapping):
        known = {spec.name for spec in signature.inputs}
        problems = [f"unknown input {name!r}" for name in feeds if name not in known]
        problems += [f"missing input {spec.name!r}" for spec in required if spec.name not in feeds]
    else:
        problems = [f"inputs go in a dict from name to array, not in a {type(feeds).__name__}"]
    if problems:
        expected = some(f"{spec.name!r} {spec.type_text}" for spec in required) or "no inputs"
        raise InputError(f"{some(problems, '; ')}. The model expects {expected}.")


def _as_array(spec: TensorSpec, value: Any, adopt: Callable[[Any], Any]) -> Any:
    try:
        array = adopt(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"input {spec.name!r} is not an array ({error}); expected {spec.type_text}") from error
    if spec.dtype == "object" and array.dtype.kind in "STU":
        return (np.strings.decode(array, errors="replace") if array.dtype.kind == "S" else array).astype(object)
    if _name_of(array.dtype) != spec.dtype:
        how = f" with numpy.asarray(value, {spec.dtype!r})" * isinstance(array, np.ndarray)
        raise InputError(
            f"input {spec.name!r} has type {array.dtype.name}; expected {spec.type_text}. Convert it{how}."
        )
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def dimension_values(signature: Signature, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    """The size that these input shapes give each dynamic dimension."""
    values: dict[str, int] = {}
    set_by: dict[str, str] = {}
    for spec in signature.inputs:
        if spec.shape is None or spec.name not in shapes:
            continue
        shape = shapes[spec.name]
        problem = f"input {spec.name!r} has shape {list(shape)}; expected {spec.type_text}"
        if len(shape) != len(spec.shape):
            raise InputError(f"{problem}, of rank {len(spec.shape)}")
        for size, wanted in zip(shape, spec.shape, strict=True):
            if not isinstance(wanted, str):
                if size != wanted:
                    raise InputError(problem)
                continue
            limits, first = signature.dimensions[wanted], set_by.setdefault(wanted, spec.name)
            if values.setdefault(wanted, size) != size:
                raise InputError(f"{problem} with {wanted} = {values[wanted]}, as in input {first!r}")
            if not limits.min <= size <= limits.max:
                raise InputError(
                    f"{problem} with {wanted} from {limits.min} to {limits.max}. Compile with a wider --dim for more."
                )
    return values
