"""Writes artifacts and reports. The loader only reads them, so it does not carry this."""

import json
import struct
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ilc.runtime.artifact import ALIGNMENT, LOCAL_HEADER, MANIFEST, Archive, Bytes, as_entry, describe_entries
from ilc.runtime.errors import ArtifactError
from ilc.runtime.files import NO_ROOM, replacing
from ilc.runtime.manifest import MAIN, Json, as_stored
from ilc.runtime.self_check import MOST_STORED, Array, Expected

_PADDING_HEADER = struct.Struct("<HH")
_PADDING_ID = 0x6C69
_ZIP64_FIELD_SIZE = 20


def rebuilt(archive: Archive, files: Mapping[str, Bytes], **changes: Any) -> Archive:
    """An artifact whose main program has one variant, with other files and these changes to that."""
    manifest, program = archive.manifest, archive.manifest.programs[MAIN]
    (variant,) = (replace(each, files={name: name for name in files}, **changes) for each in program.variants)
    programs = {**manifest.programs, MAIN: replace(program, variants=(variant,))}
    entries = {name: x for name, x in archive.entries.items() if name not in program.variant.files.values()} | {**files}
    return Archive(archive.path, replace(manifest, programs=programs, entries=describe_entries(entries)), entries)


def manifest_bytes(manifest: Json) -> bytes:
    return json.dumps(manifest, indent=1, allow_nan=False).encode()


def write_artifact(path: Path, contents: Archive) -> None:
    """Equal contents give equal bytes."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(MANIFEST), manifest_bytes(as_stored(contents.manifest)))
        for name, data in contents.entries.items():
            with archive.open(_aligned_entry(name, file.tell()), "w", force_zip64=True) as entry:
                entry.write(data.data)


def _aligned_entry(name: str, position: int) -> zipfile.ZipInfo:
    start = position + LOCAL_HEADER.size + len(name) + _PADDING_HEADER.size + _ZIP64_FIELD_SIZE
    padding = -start % ALIGNMENT
    info = zipfile.ZipInfo(name)
    info.extra = _PADDING_HEADER.pack(_PADDING_ID, padding) + bytes(padding)
    return info


def self_check_entry(feeds: Mapping[str, Array], outputs: Mapping[str, Expected]) -> tuple[dict[str, Any], Bytes]:
    """The manifest's record, and the entry."""
    record = {
        "inputs": {name: {"shape": list(x.shape)} for name, x in feeds.items()},
        "outputs": {
            name: {"shape": None if y.shape is None else list(y.shape), "limit": y.limit, "correlation": y.correlation}
            for name, y in outputs.items()
        },
    }
    stored = [*(x.ravel()[:MOST_STORED] for x in feeds.values()), *(y.values for y in outputs.values())]
    return record, as_entry(b"".join(x.tobytes() for x in stored))


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="replace"))


@contextmanager
def needing_room(action: str) -> Iterator[None]:
    """For work that writes temporary files. Those that are meant to last go through `replacing`, which names them."""
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise ArtifactError(
            f"{action} failed: cannot write a temporary file: {error.strerror}. {NO_ROOM[error.errno]}"
        ) from error
