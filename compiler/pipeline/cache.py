"""Finished artifacts, by a hash of all that they depend on. Files arrive by renaming, so builds can share a cache.

Beside the artifacts lies each model's list of external data, so that a lookup need not parse the model.
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ilc import passes, runtime, targets
from ilc.data import media
from ilc.data.feeds import visible_files
from ilc.folders.locate import Folder
from ilc.pipeline.options import GivenModel, Options, PathLike, given_options
from ilc.runtime import artifact, machine
from ilc.runtime.errors import ArtifactError
from ilc.runtime.files import cache_folder, file_digest, replacing
from ilc.runtime.gpu import runtime_cache
from ilc.runtime.gpu.cuda import find_gpu
from ilc.runtime.manifest import Json
from ilc.writing import write_artifact

if TYPE_CHECKING:
    from ilc.passes.onnx_io.source import Source

LIMIT_BYTES = 10 * 2**30

_TOOLS = ("cuda", "numpy", "onnx", "pillow", "soundfile", "tensorrt", "tokenizers", "wasmtime", "ziglang")
_SAMPLE_FILES = (".npy", ".npz", *media.PHOTOS, *media.SOUNDS, *media.TEXTS)
_GPU_TARGETS = ("cuda", "trt")


class _Unhashable(Exception):
    """Samples that can be read only once, or not at all."""


@dataclass(frozen=True)
class Slot:
    """Where a build belongs, once its model is known."""

    folder: Path
    key: str

    def entry(self, name: str, digests: Sequence[str]) -> Path:
        return self.folder / f"{hashlib.sha256(json.dumps([self.key, name, *digests]).encode()).hexdigest()}.ilc"

    def winners(self, description: object) -> Path:
        """Of tuning."""
        described = json.dumps([_code_digests(), machine.cpu_features(), machine.usable_cores(), description])
        return self.folder / f"{hashlib.sha256(described.encode()).hexdigest()}.json"

    def listing(self, digest: str) -> Path:
        return self.folder / f"{digest}.json"


def find_slots(requests: Sequence[Options], is_lenient: bool) -> list[Slot | None]:
    """None where a build must really run. `is_lenient` says that a target may pass over options of others."""
    first = requests[0]
    if first.cache is False or first.dump or first.save_statistics:
        return [None] * len(requests)
    own, folder = given_options(first.for_target), cache_folder() if first.cache is True else Path(first.cache)
    try:
        shared = [
            *(_code_digests(), _tool_versions(), machine.host(), machine.cpu_features()),
            *(_digest(first.calibration), _digest(first.inputs), first.weights and Path(first.weights).name),
            *(_digest(first.tokenizer), _folder_digest(first.folder), first.plain),
            *(first.recorded(), first.calibration_method, first.verify, first.require_verified),
            own | {"timing_cache": "timing_cache" in own},
            is_lenient and bool(own or first.asks_to_quantize),
        ]
        gpus = [each.target.startswith(_GPU_TARGETS) and str(find_gpu(0)) for each in requests]
        return [Slot(folder, json.dumps([each.target, gpu, shared])) for each, gpu in zip(requests, gpus, strict=True)]
    except (_Unhashable, OSError, TypeError, ValueError):  # the compiler will say what is wrong, if anything is
        return [None] * len(requests)


@cache
def _code_digests() -> list[str]:
    """A version number would not tell two checkouts apart."""
    folders = [Path(__file__).parents[1], *(Path(each.__path__[0]) for each in (passes, runtime, targets))]
    return sorted({path.name + file_digest(path) for x in folders for path in x.rglob("*.*") if path.suffix != ".pyc"})


@cache
def _tool_versions() -> list[str]:
    found = (each.metadata for each in distributions())
    return sorted(f"{each['Name']} {each['Version']}" for each in found if str(each["Name"]).startswith(_TOOLS))


def _digest(data: object) -> object:
    if isinstance(data, str | os.PathLike):
        path = Path(data)
        if not path.is_dir():  # a lone array is known by its file's name
            return [path.name, file_digest(path)] if path.is_file() else _refuse()
        files = (each for each in visible_files(path) if each.suffix.lower() in _SAMPLE_FILES)
        return [[each.relative_to(path).as_posix(), file_digest(each)] for each in files]
    if isinstance(data, np.ndarray) and not data.dtype.hasobject:
        return [data.dtype.str, data.shape, hashlib.sha256(data.tobytes()).hexdigest()]
    if isinstance(data, dict):
        return {
            "arrays": [[str(name), _digest(x) if isinstance(x, np.ndarray) else _refuse()] for name, x in data.items()]
        }
    if isinstance(data, list | tuple):
        return {"samples": [_digest(each) if isinstance(each, dict) else _refuse() for each in data]}
    return None if data is None else _refuse()


def _folder_digest(folder: Folder | None) -> object:
    return folder and [folder.name, folder.file, *([x.shown, file_digest(x.path)] for x in folder.beside.values())]


def _refuse() -> object:
    raise _Unhashable


def _copy(source: Path, destination: Path) -> None:
    with source.open("rb") as old, replacing(destination) as new:
        shutil.copyfileobj(old, new, 1 << 20)


def fetch(
    model: GivenModel, weights: PathLike | None, slots: Sequence[Slot | None], outputs: Sequence[Path]
) -> list[Json | None]:
    """Puts what the cache has at the outputs."""
    with suppress(AttributeError, OSError, TypeError, ValueError):
        if slots[0] and (not isinstance(model, str | os.PathLike) or os.path.isfile(model)):  # a pipe is read once
            if isinstance(model, str | os.PathLike):
                path, head = Path(model), file_digest(Path(model))
            else:
                path, head = Path("model.onnx"), hashlib.sha256(model.SerializeToString()).hexdigest()
            files = [path.parent / name for name in json.loads(slots[0].listing(head).read_bytes())]
            if {*map(os.path.realpath, files)} & {*map(os.path.realpath, outputs)}:
                raise ValueError("the compiler refuses this")
            digests = [head, *map(file_digest, [*files, *map(Path, filter(None, [weights]))])]
            return [
                _deliver(slot.entry(path.name, digests), y) if slot else None
                for slot, y in zip(slots, outputs, strict=True)
            ]
    return [None] * len(slots)


def _deliver(entry: Path, output: Path) -> Json | None:
    """An entry that is damaged, or that another build removes meanwhile, is a miss."""
    try:
        manifest = artifact.read_manifest(entry)
        is_there = _holds(output, manifest)
        if not is_there:
            artifact.read(entry)
    except ArtifactError:
        return None
    with suppress(OSError):  # the cache may be read-only
        os.utime(entry)
    if not is_there:
        _copy(entry, output)
    return manifest


def _holds(path: Path, manifest: Json) -> bool:
    with suppress(ArtifactError):
        return path.is_file() and artifact.read_manifest(path) == manifest and bool(artifact.read(path))
    return False


def store(slot: Slot, source: Source, archive: artifact.Archive) -> str | None:
    """Why it could not be kept, if so. The build itself has succeeded."""
    try:
        write_artifact(slot.entry(source.name, source.digests), archive)
        with replacing(slot.listing(source.digests[0])) as file:
            file.write(json.dumps(source.data_files).encode())
    except ArtifactError as error:
        return str(error)
    # What killed builds have left counts too, and goes when it is the oldest.
    patterns = (*(f"{'[0-9a-f]' * 64}{suffix}" for suffix in (".ilc", runtime_cache.SUFFIX)), ".ilc-*.partial")
    _evict(path for pattern in patterns for path in slot.folder.glob(pattern))
    return None


def _evict(paths: Iterable[Path]) -> None:
    found = []
    for path in paths:
        with suppress(OSError):
            found.append((path.stat(), path))
    total = 0
    for status, path in sorted(found, key=lambda item: -item[0].st_mtime):
        if (total := total + status.st_size) > LIMIT_BYTES:
            with suppress(OSError):
                path.unlink()
