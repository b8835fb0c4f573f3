"""A server's memory: what a large request took goes back to the system, and collections keep out of the way."""

import asyncio
import ctypes
import gc
import platform
from concurrent.futures import Executor

_DELAY_SECONDS = 1  # by then the answer has been sent, and a stream of large requests pays for few trims
# Requests that wait in a full queue grow old, which would bring on a full collection each second. Walking them stops
# the health routes for 80 ms, and finds next to nothing.
_YOUNG_COLLECTIONS_TO_A_FULL_ONE = 1000
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Heap:
    def __init__(self, workers: Executor) -> None:
        """The models should be loaded by now."""
        self._workers, self._is_due = workers, False
        gc.freeze()
        gc.set_threshold(*gc.get_threshold()[:2], _YOUNG_COLLECTIONS_TO_A_FULL_ONE)
        self._glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
        if self._glibc:
            # Left alone, these grow to 32 and 64 MB, and each thread's arena keeps that much.
            self._glibc.mallopt(_M_MMAP_THRESHOLD, 4 << 20)
            self._glibc.mallopt(_M_TRIM_THRESHOLD, 8 << 20)

    def trim_soon(self) -> None:
        if self._glibc and not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_later(_DELAY_SECONDS, self._trim, self._glibc)

    def _trim(self, glibc: ctypes.CDLL) -> None:
        self._is_due = False
        self._workers.submit(glibc.malloc_trim, 0)
