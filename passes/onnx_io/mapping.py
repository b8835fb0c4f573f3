"""Files mapped into memory. Their pages count as the process's own until they are let go of."""

import mmap
import os
import sys
import weakref
from typing import IO

import numpy as np

from ilc.runtime.artifact import Bytes

_mapped: weakref.WeakValueDictionary[object, mmap.mmap] = weakref.WeakValueDictionary()


def map_file(file: IO[bytes]) -> Bytes:
    """All of it, for reading. A file is mapped once, since each map holds a descriptor."""
    file.flush()
    status = os.fstat(file.fileno())
    if not status.st_size:
        return np.zeros(0, np.uint8)
    key = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)
    if (memory := _mapped.get(key)) is None:
        memory = _mapped[key] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return np.frombuffer(memory, np.uint8)


def release_pages() -> None:
    """They come back from the file when they are next read."""
    if sys.platform != "win32":
        for memory in list(_mapped.values()):
            memory.madvise(mmap.MADV_DONTNEED)
