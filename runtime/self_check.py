"""Runs the input that an artifact carries, and refuses the artifact if the answer is wrong.

It is for code that did not run when it was built. See docs/artifact-format.md.
"""

import io
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .artifact import Archive, reading
from .errors import InputError, MismatchError
from .manifest import Json
from .runners import LoadOptions, Runner, for_any_shapes, start_runner

Array = NDArray[Any]

ENTRY = "self-check.bin"
# The most elements that are stored of a tensor. It is prime, so a longer input repeats out of step with its rows.
MOST_STORED = 65521

_SPREAD = 2654435761  # a prime, whose multiples visit every row and column of a longer output
_NOT_FINITE = (
    "holds NaN or infinity. On a GPU that is most likely an overflow in FP16, so try a target such as trt-bf16"
)
_MISCOMPILED = "This machine does not compute the graph that was built; try another release, or another target"


@dataclass(frozen=True)
class Expected:
    """An output. Where rounding could change it wholly, all that is expected is that it is finite."""

    shape: tuple[int, ...] | None = None
    values: Array = field(default_factory=lambda: np.zeros(0))  # those that `sampled` takes
    limit: float | None = None  # on its error
    # The least, if it is checked. An output with a large mean, as logits have, can be all wrong with a small error.
    correlation: float | None = None


def repeated(stored: Array, shape: tuple[int, ...]) -> Array:
    """The input that its first elements stand for."""
    return np.resize(stored.ravel()[:MOST_STORED], shape)


def sampled(output: Array) -> Array:
    """The elements of an output that are compared."""
    flat = output.ravel()
    return flat if flat.size <= MOST_STORED else flat[np.arange(MOST_STORED, dtype=np.int64) * _SPREAD % flat.size]


def error_of(found: Array, expected: Array) -> float:
    """The relative L2 error of the floats that should be finite, or the share of other elements that differ."""
    if expected.dtype.kind != "f":
        return float(np.mean(found != expected))
    finite = np.isfinite(expected)
    found, expected = found[finite].astype(float), expected[finite].astype(float)
    error = float(np.linalg.norm(found - expected) / (np.linalg.norm(expected) or 1))
    return error if math.isfinite(error) else math.inf


def correlation_of(found: Array, expected: Array) -> float:
    finite = np.isfinite(expected)
    with np.errstate(all="ignore"):  # one that is constant has none
        return float(np.nan_to_num(np.corrcoef(found[finite], expected[finite])[0, 1]))


def _decode(archive: Archive, record: Json) -> tuple[dict[str, Array], dict[str, Expected]]:
    signature, stream = archive.signature, io.BytesIO(archive.files[ENTRY].data)
    types = {spec.name: spec.dtype for spec in (*signature.inputs, *signature.outputs)}

    def read(name: str, shape: list[int] | None) -> Array:
        count = 0 if shape is None else min(math.prod(shape), MOST_STORED)
        return np.frombuffer(stream.read(count * np.dtype(types[name]).itemsize), types[name])

    feeds = {name: repeated(read(name, x["shape"]), x["shape"]) for name, x in record["inputs"].items()}
    outputs = {}
    for name, y in record["outputs"].items():
        shape = None if y["shape"] is None else tuple(y["shape"])
        outputs[name] = Expected(shape, read(name, y["shape"]), y["limit"], y["correlation"])
    return feeds, outputs


def self_check_fault(archive: Archive, runner: Runner) -> str | None:
    """What is wrong with its answer, if the artifact has a self-check and fails it."""
    if not (record := archive.variant.self_check):
        return None
    with reading(archive.path):
        feeds, outputs = _decode(archive, record)
    try:
        found = for_any_shapes(runner)(feeds)
    except InputError as error:  # the input is ours, and the graph took it
        return str(error)
    faults = (f"output {name!r} {fault}" for name, y in outputs.items() if (fault := fault_of(found[name], y)))
    return next(faults, None)


def start_checked(archive: Archive, options: LoadOptions) -> Runner:
    """For a program that was built by itself, and has a self-check of its own."""
    runner = start_runner(archive, options)
    if options.self_check and (fault := self_check_fault(archive, runner)):
        raise MismatchError(
            f"the {archive.program} program of {archive.path} fails its self-check on this machine: {fault}"
        )
    return runner


def fault_of(found: Array, expected: Expected) -> str | None:
    if expected.shape is None:
        return None if np.isfinite(found).all() else _NOT_FINITE
    if found.shape != expected.shape:
        return f"has shape {list(found.shape)} where it should have {list(expected.shape)}"
    if (error := error_of(found := sampled(found), expected.values)) == math.inf:
        return _NOT_FINITE
    if expected.limit and error > expected.limit:
        return f"has an error of {error:.2g}, and rounding explains at most {expected.limit:.2g}. {_MISCOMPILED}"
    if expected.correlation and (correlation := correlation_of(found, expected.values)) < expected.correlation:
        return f"has a correlation of only {correlation:.2f} with the right answer. {_MISCOMPILED}"
    return None
