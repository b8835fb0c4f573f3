"""Reads and writes arrays in numpy's files, taking inputs as people save them wherever the meaning is plain."""

import os
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ilc.pipeline.options import GivenInputs
from ilc.runtime.errors import InputError, OptionError
from ilc.runtime.files import replacing
from ilc.runtime.signature import Feeds, Signature, TensorSpec, check_feeds

Array = NDArray[Any]


def read_samples(given: GivenInputs, signature: Signature) -> list[Feeds]:
    if isinstance(given, str | os.PathLike):
        return [read_feeds(Path(given), signature)]
    if not isinstance(given, Iterable):
        raise OptionError(f"inputs must be a path, a dict of arrays or several such dicts, not {given!r}")
    samples = [check_feeds(signature, feeds) for feeds in ([given] if isinstance(given, Mapping) else given)]
    if not samples:
        raise OptionError("the list of inputs is empty")
    return [*samples]


def read_feeds(path: Path, signature: Signature) -> dict[str, Any]:
    if path.is_dir():
        raise InputError(f"{path} is a folder of no photos, recordings or texts; arrays must be given as one file")
    arrays = read_arrays(path)
    try:
        return conform_feeds(arrays, signature)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def input_names(keys: list[str], signature: Signature) -> list[str]:
    """The inputs that these keys stand for. With one input, any key will do."""
    required = [spec.name for spec in signature.inputs if not spec.optional]
    return required if len(keys) == len(required) == 1 and keys[0] not in (s.name for s in signature.inputs) else keys


def used_keys(keys: list[str], signature: Signature) -> list[str]:
    """Once every input is there by name, further arrays, such as labels, cannot be a misspelt one."""
    names = {spec.name for spec in signature.inputs}
    return [key for key in keys if key in names] if names <= set(keys) else keys


def conform_feeds(arrays: Feeds, signature: Signature) -> dict[str, Any]:
    arrays = {key: arrays[key] for key in used_keys(list(arrays), signature)}
    specs, names = {spec.name: spec for spec in signature.inputs}, input_names(list(arrays), signature)
    pairs = zip(names, arrays.values(), strict=True)
    return check_feeds(signature, {name: _conform(x, specs[name]) if name in specs else x for name, x in pairs})


def visible_files(folder: Path) -> list[Path]:
    """Hidden files are left by archivers and editors."""
    files = (file for file in folder.rglob("*") if not any(part[0] == "." for part in file.relative_to(folder).parts))
    return sorted(file for file in files if file.is_file())


def read_arrays(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return {path.stem: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (EOFError, OSError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise unreadable(path, error) from error


def unreadable(path: Path, error: Exception) -> InputError:
    if isinstance(error, OSError):
        return InputError(f"cannot read {path}: {error.strerror or error}")
    return InputError(
        f"{path} is cut short, or is not an .npz or .npy file of plain arrays. Save one with numpy.savez(path, "
        "name=array); strings need .astype(str), and samples of different shapes go in separate files."
    )


def _conform(value: Any, spec: TensorSpec) -> Any:
    """Convert the type where no more than float precision is lost, and add a missing batch axis."""
    try:
        array = np.asarray(value) if spec.is_tensor else None
    except (RuntimeError, TypeError, ValueError):
        array = None  # the checks that follow say what is wrong with it
    if array is None:
        return value
    if spec.shape and array.ndim == len(spec.shape) - 1 and (spec.shape[0] == 1 or isinstance(spec.shape[0], str)):
        array = array[None]
    if array.dtype.kind not in "biuf" or spec.dtype not in np.sctypeDict or np.dtype(spec.dtype).kind not in "biuf":
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(spec.dtype, copy=False)
    if array.dtype.kind == converted.dtype.kind == "f":
        return converted if np.array_equal(np.isinf(converted), np.isinf(array)) else array
    likely_pixels = array.dtype == np.uint8 and converted.dtype.kind == "f"  # which still need scaling
    return converted if np.array_equal(converted, array) and not likely_pixels else array


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Like numpy.savez, for which keys such as "file" are not usable."""
    for name, value in arrays.items():
        if not isinstance(value, np.ndarray):
            raise OptionError(f"output {name!r} is not a tensor, so a numpy file cannot hold it; use ilc.load")
    plain = {name: value.astype(str) if value.dtype == object else value for name, value in arrays.items()}
    if path.suffix == ".npy" and len(plain) > 1:
        raise OptionError(f"{path} can hold one array, and the model has {len(plain)} outputs; use an .npz file")
    with replacing(path) as file:
        if path.suffix == ".npy":
            np.save(file, next(iter(plain.values())))
            return
        with zipfile.ZipFile(file, "w") as archive:
            for name, value in plain.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    np.save(entry, value)
