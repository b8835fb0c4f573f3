"""Streams calibration samples from files or from Python, and sets a bounded number aside for checking."""

import math
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np

from ilc.data.feeds import Array, conform_feeds, input_names, unreadable, used_keys, visible_files
from ilc.pipeline.options import CalibrationData
from ilc.runtime.errors import InputError, OptionError, some
from ilc.runtime.signature import Feeds, Signature, TensorSpec

# One sample in this many is set aside, up to a limit. With fewer than the least, the check reuses the others.
_ASIDE_EVERY, _LEAST_ASIDE, _MOST_ASIDE, _MOST_ASIDE_BYTES = 8, 3, 32, 1 << 27
_REUSED = 8


@dataclass
class Checks:
    """The samples that the result is checked on."""

    samples: list[Feeds] = field(default_factory=list)
    origin: str = "calibration"  # or "held-out", if no statistic has seen them


def split(samples: Iterable[Feeds], checks: Checks) -> Iterator[Feeds]:
    """The samples to calibrate on. `checks` is complete once they have all been taken."""
    first: list[Feeds] = []
    aside: list[Feeds] = []
    random = np.random.default_rng(0)
    for number, feeds in enumerate(samples, 1):
        if number % _ASIDE_EVERY == 0:
            if len(aside) < _MOST_ASIDE and _has_room(aside):
                aside.append(copied(feeds))
                continue
            # Reservoir sampling, since data often comes sorted. The sample that makes way is calibrated on.
            if (slot := random.integers(number // _ASIDE_EVERY)) < len(aside):
                feeds, aside[slot] = aside[slot], copied(feeds)
        if len(first) < _REUSED and _has_room(first):
            first.append(copied(feeds))
        yield feeds
    if len(aside) >= _LEAST_ASIDE:
        checks.samples, checks.origin = aside, "held-out"
    else:
        checks.samples = first
        yield from aside


def _has_room(kept: list[Feeds]) -> bool:
    return (
        len(kept) < _LEAST_ASIDE
        or sum(np.asarray(x).nbytes for feeds in kept for x in feeds.values()) < _MOST_ASIDE_BYTES
    )


def copied(feeds: Feeds) -> Feeds:
    """A loader may fill the same buffer again."""
    return {name: x.copy() if isinstance(x, np.ndarray) else x for name, x in feeds.items()}


def stream(data: CalibrationData, signature: Signature) -> Iterator[Feeds]:
    count = 0
    for where, arrays in _raw_samples(data, signature):
        try:
            feeds = conform_feeds(arrays, signature)
        except InputError as error:
            raise InputError(f"{where}: {error}") from error
        count += 1
        yield feeds
    if not count:
        raise InputError(f"{data if isinstance(data, str | os.PathLike) else 'the calibration data'} holds no samples")


def _raw_samples(data: CalibrationData, signature: Signature) -> Iterator[tuple[str, Feeds]]:
    if isinstance(data, str | os.PathLike):
        for path in _files(Path(data)):
            yield from _samples_in_file(path, signature)
    elif isinstance(data, Mapping | np.ndarray):  # stacked, like a file
        arrays = {"array": data} if isinstance(data, np.ndarray) else data
        stacks = {name: _Stack(np.shape(x), array=np.asarray(x)) for name, x in arrays.items()}
        yield from _unstack("the calibration data", stacks, signature)
    elif isinstance(data, Iterable):
        for number, item in enumerate(data):
            yield f"calibration sample {number}", item if isinstance(item, Mapping) else {"array": item}
    else:
        raise OptionError(f"calibration must be a path, or an iterable of dicts from input name to array, not {data!r}")


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if not (found := [file for file in visible_files(path) if file.suffix.lower() in (".npy", ".npz")]):
        raise InputError(f"{path} has no .npz or .npy files, and no photos, recordings or .txt files")
    return found


@dataclass
class _Stack:
    """An array that is read a few leading rows at a time: from `file`, unless it is already whole in `array`."""

    shape: tuple[int, ...]
    file: IO[bytes] | None = None
    dtype: Any = None
    array: Array | None = None

    def rows(self, first: int, count: int) -> Array:
        if self.array is not None:
            return self.array[first : first + count]
        return self._read((count, *self.shape[1:]))

    def whole(self) -> Array:
        return self._read(self.shape) if self.array is None else self.array

    def _read(self, shape: tuple[int, ...]) -> Array:
        assert self.file is not None
        return np.frombuffer(self.file.read(math.prod(shape) * self.dtype.itemsize), self.dtype).reshape(shape)


def _open_stack(file: IO[bytes]) -> _Stack:
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, column_major, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("it holds Python objects")
    # Rows of a column-major array are scattered through the file, so that one kind is read whole.
    return (
        _Stack(shape, array=_Stack(shape[::-1], file, dtype).whole().T) if column_major else _Stack(shape, file, dtype)
    )


def _samples_in_file(path: Path, signature: Signature) -> Iterator[tuple[str, Feeds]]:
    try:
        with ExitStack() as files:
            file = files.enter_context(path.open("rb"))
            if file.peek(2)[:2] == b"PK":
                archive = files.enter_context(zipfile.ZipFile(file))
                members = {
                    name.removesuffix(".npy"): files.enter_context(archive.open(name)) for name in archive.namelist()
                }
            else:
                members = {path.stem: file}
            # numpy.savez(path, *samples) numbers its arrays.
            numbered = len(signature.inputs) == 1 and all(re.fullmatch(r"arr_\d+", name) for name in members)
            for names in [[name] for name in members] if numbered else [used_keys(list(members), signature)]:
                where = f"{path}, {names[0]}" if numbered and len(members) > 1 else str(path)
                yield from _unstack(where, {name: _open_stack(members[name]) for name in names}, signature)
    except (EOFError, OSError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise unreadable(path, error) from error


def _rows_per_sample(stack: _Stack, spec: TensorSpec | None) -> int | None:
    """How many leading rows make one sample, 0 if they are a further axis, or None if the array is not a stack."""
    if (
        spec is None
        or spec.shape is None
        or len(stack.shape) not in (len(spec.shape), len(spec.shape) + 1)
        or not stack.shape
    ):
        return None
    if len(stack.shape) > len(spec.shape):
        return 0
    return spec.shape[0] or None if isinstance(spec.shape[0], int) else 1


def _unstack(where: str, stacks: dict[str, _Stack], signature: Signature) -> Iterator[tuple[str, Feeds]]:
    stacks = dict(zip(input_names(list(stacks), signature), stacks.values(), strict=True))
    specs = {spec.name: spec for spec in signature.inputs}
    # Rows of a leading axis are samples only if every stacked input has it, and no input has it anywhere else.
    inner = {size for spec in signature.inputs for size in (spec.shape or ())[1:]}
    steps = {name: _rows_per_sample(stack, specs.get(name)) for name, stack in stacks.items()}
    for name in (name for name, step in steps.items() if step == 1):
        leading = (specs[name].shape or ())[0]
        if isinstance(leading, str) and (leading in inner or signature.dimensions[leading].min > 1):
            steps[name] = None if leading in inner else signature.dimensions[leading].min
    counts = {name: stacks[name].shape[0] / (step or 1) for name, step in steps.items() if step is not None}
    different = set(counts.values()) - {1} or {1}
    if len(different) > 1 or not float(count := different.pop()).is_integer():
        found = some(f"{name!r} is {list(stacks[name].shape)} for {specs[name].type_text}" for name in counts)
        raise InputError(f"{where}: the arrays do not hold the same whole number of samples: {found}")

    # An array that holds one sample, such as a temperature, goes with all of them.
    shared = {name: stack.whole() for name, stack in stacks.items() if counts.get(name, 1) == 1}
    shared = {name: x[0] if steps[name] == 0 else x for name, x in shared.items()}
    for number in range(int(count)):
        own = {}
        for name in stacks.keys() - shared.keys():
            rows = stacks[name].rows(number * (steps[name] or 1), steps[name] or 1)
            own[name] = rows if steps[name] else rows[0]
        yield f"{where}, sample {number}" if count > 1 else where, {name: (shared | own)[name] for name in stacks}
