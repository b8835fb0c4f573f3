"""The artifact file: an uncompressed zip whose aligned entries are used in place. See docs/artifact-format.md."""

import hashlib
import json
import mmap
import os
import struct
import sys
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .errors import ArtifactError
from .manifest import FORMAT_VERSION, MAIN, Json, Manifest, Variant, flattened, parse
from .signature import Signature

MANIFEST = "manifest.json"

Bytes = NDArray[np.uint8]

ALIGNMENT = 4096
LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and of the extra field
_PAGE = 4096
_MULTIPLIERS = np.frombuffer(hashlib.shake_128(b"ilc").digest(_PAGE), "<u8") | np.uint64(1)
# What zipfile, json and the code that reads a manifest raise on bytes that make no sense.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, struct.error, EOFError),
    *(AttributeError, LookupError, RuntimeError, TypeError, ValueError),
)


@dataclass(frozen=True)
class Archive:
    """An open artifact whose entries have passed their checksums. They stay mapped while anything refers to them."""

    path: Path
    manifest: Manifest
    entries: Mapping[str, Bytes]
    program: str = MAIN  # the one that the properties describe, in this machine's variant

    @property
    def runtime(self) -> str:
        return self.manifest.programs[self.program].runtime

    @property
    def signature(self) -> Signature:
        return self.manifest.programs[self.program].signature

    @property
    def variant(self) -> Variant:
        return self.manifest.programs[self.program].variant

    @property
    def requires(self) -> Json:
        return self.variant.requires

    @property
    def details(self) -> Json:
        return self.variant.details

    @property
    def files(self) -> dict[str, Bytes]:
        return {name: self.entries[entry] for name, entry in self.variant.files.items()}


def checksum(data: Bytes) -> str:
    """SHA-256 over two weighted sums of each page: hashing every byte would be most of the load time."""
    pages = data[: len(data) // _PAGE * _PAGE].reshape(-1, _PAGE)
    # Changes to the top bits of two words can cancel, so the second sum reads words that straddle those of the first.
    readings = (pages.view("<u8"), pages[:, 4:-4].view("<u8"))
    sums = np.array([np.einsum("bw,w->b", words, _MULTIPLIERS[: words.shape[1]]) for words in readings], "<u8")
    return hashlib.sha256(sums.tobytes() + data[pages.size :].tobytes()).hexdigest()


def describe_entries(entries: Mapping[str, Bytes]) -> dict[str, Json]:
    return {name: {"size": len(data), "checksum": checksum(data)} for name, data in entries.items()}


def as_entry(data: bytes | memoryview) -> Bytes:
    return np.frombuffer(data, np.uint8)


def aligned_bytes(size: int) -> Bytes:
    """Zeroed memory with the alignment of a mapped entry."""
    return np.frombuffer(mmap.mmap(-1, max(size, 1)), np.uint8)[:size]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report whatever goes wrong with the contents of `path` as damage."""
    try:
        yield
    except OSError as error:
        raise ArtifactError(f"cannot read {path}: {error.strerror or error}") from error
    except _DAMAGE as error:
        raise ArtifactError(
            f"{path} is damaged or is not an ilc artifact ({error}). "
            "Copy it again, or make one with `ilc compile MODEL.onnx`."
        ) from error


def read_manifest(path: Path) -> Json:
    """Flattened, and unchecked against the entries."""
    with reading(path), zipfile.ZipFile(path) as archive:
        return flattened(_manifest(path, archive))


def read(path: Path) -> Archive:
    """Open and check an artifact. Nothing in it is executed."""
    with reading(path), path.open("rb") as file, zipfile.ZipFile(file) as archive:
        manifest = _manifest(path, archive)
        mapped = _contents(file)
        entries = {name: _entry(archive, name, mapped) for name in manifest.entries}
        for name, found in describe_entries(entries).items():
            if found != manifest.entries[name]:
                raise ValueError(f"the checksum of {name} is wrong")
    return Archive(path, manifest, entries)


def _contents(file: BufferedReader) -> Bytes:
    if sys.platform == "win32":  # which would let nobody replace or delete a mapped file
        copy = aligned_bytes(file.seek(0, os.SEEK_END))
        file.seek(0)
        return as_entry(copy.data[: file.readinto(copy.data)].toreadonly())
    return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def _manifest(path: Path, archive: zipfile.ZipFile) -> Manifest:
    stored = json.loads(archive.read(MANIFEST))
    if stored["format_version"] > FORMAT_VERSION:
        raise ArtifactError(
            f"{path} has format version {stored['format_version']}, newer than the {FORMAT_VERSION} that "
            "this ilc reads. Upgrade ilc, or compile the model again with this version."
        )
    return parse(stored)


def _entry(archive: zipfile.ZipFile, name: str, mapped: Bytes) -> Bytes:
    if Path(name).name != name or name == "..":
        raise ValueError(f"the entry {name!r} is not a plain file name")
    info = archive.getinfo(name)
    start = info.header_offset + LOCAL_HEADER.size + sum(LOCAL_HEADER.unpack_from(mapped.data, info.header_offset))
    if info.compress_type == zipfile.ZIP_STORED and start % ALIGNMENT == 0:
        return mapped[start : start + info.file_size]
    # Another tool has repacked the zip, so this entry cannot be used in place.
    data = archive.read(name)
    copy = aligned_bytes(len(data))
    copy[:] = np.frombuffer(data, np.uint8)
    return copy
