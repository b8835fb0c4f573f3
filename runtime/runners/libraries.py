"""Loads a shared library from its bytes, and unloads it again."""

import ctypes
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from ..artifact import Bytes

_MFD_CLOEXEC = 1
_STALE_SECONDS = 3600


def load_library(image: Bytes) -> tuple[ctypes.CDLL, Callable[[], None]]:
    """The library, and what unloads it. Equal paths count as one library, so a path stays taken until then."""
    with ExitStack() as undo:
        code = ctypes.CDLL(path := _as_file(image, undo))
        if sys.platform == "darwin":
            _remove(path)
        undo.callback(_unload, ctypes.c_void_p(code._handle))  # ctypes documents that name
        return code, undo.pop_all().close


if sys.platform == "linux":

    def _as_file(image: Bytes, undo: ExitStack) -> str:
        """In memory, since a container may have no folder that can be both written and executed."""
        # A Python that was built against an old C library, as conda's is, has no os.memfd_create.
        descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"ilc-model", _MFD_CLOEXEC)
        if descriptor < 0:
            raise OSError(f"memfd_create: {os.strerror(ctypes.get_errno())}")
        undo.callback(os.close, descriptor)
        with open(descriptor, "wb", closefd=False) as file:
            file.write(image.data)
        return f"/proc/self/fd/{descriptor}"

else:

    def _as_file(image: Bytes, undo: ExitStack) -> str:
        """Windows cannot delete a loaded library. So a process may end with one left, which a later load removes."""
        import tempfile  # slower to import than the rest of the loader

        suffix = ".dll" if sys.platform == "win32" else ".dylib"
        for path in Path(tempfile.gettempdir()).glob(f"ilc-code-*{suffix}"):
            with suppress(OSError):
                if path.stat().st_mtime < time.time() - _STALE_SECONDS:
                    path.unlink()
        descriptor, name = tempfile.mkstemp(suffix, "ilc-code-")
        undo.callback(_remove, name)
        with open(descriptor, "wb") as file:
            file.write(image.data)
        return name


def _remove(path: str) -> None:
    with suppress(OSError):
        os.remove(path)


def _unload(handle: ctypes.c_void_p) -> None:
    if sys.platform == "win32":
        ctypes.WinDLL("kernel32").FreeLibrary(handle)
    else:
        ctypes.CDLL(None).dlclose(handle)
