"""Writes files so that a failure loses nothing, and tells them apart."""

import errno
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .errors import ArtifactError

# The ways out, when a temporary file cannot grow.
NO_ROOM = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "Make room, or set TMPDIR to another disk."),
    errno.EFBIG: "Raise `ulimit -f`, or set TMPDIR to another disk.",
}


def cache_folder() -> Path:
    if given := os.environ.get("ILC_CACHE_DIR"):
        return Path(given)
    from platformdirs import user_cache_path  # a cpu artifact loads with numpy alone

    return user_cache_path("ilc")


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is whole. Whoever has the old one mapped keeps it."""
    partial = path.parent / f".ilc-{os.urandom(6).hex()}.partial"
    try:
        if path.exists() and not path.is_file():
            raise ArtifactError(f"cannot write {path}: it is a folder or a device; give the name of a file")
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise ArtifactError(f"cannot write {path}: {error.strerror}") from error
    finally:
        with suppress(OSError):
            partial.unlink()
