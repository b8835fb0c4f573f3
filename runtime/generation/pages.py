"""The memory of the key and value cache."""

import mmap
import sys

import numpy as np

from ..errors import OptionError


class PagePool:
    """All the pages have addresses from the start. Each takes memory from its first use until it is freed."""

    def __init__(self, page_bytes: int, limit: int) -> None:
        self.page_bytes, self.count = page_bytes, limit // page_bytes
        if not self.count:
            raise OptionError(f"the limit on the cache must be one page or more, which is {page_bytes} bytes")
        try:
            self._memory = mmap.mmap(-1, self.count * page_bytes, access=mmap.ACCESS_COPY)
        except (OSError, OverflowError) as error:
            raise OptionError(f"this machine cannot hold a cache of {limit} bytes; set a lower limit") from error
        self.pages = np.frombuffer(self._memory, np.float32).reshape(self.count, -1)
        self._free = list(reversed(range(self.count)))

    @property
    def bytes_in_use(self) -> int:
        return (self.count - len(self._free)) * self.page_bytes

    def grow(self, pages: list[int], count: int) -> None:
        """To this many."""
        _move(self._free, pages, count - len(pages))

    def free(self, pages: list[int]) -> None:
        if sys.platform != "win32":  # there, a page keeps its memory for its next use
            for page in pages:
                self._memory.madvise(mmap.MADV_DONTNEED, page * self.page_bytes, self.page_bytes)
        _move(pages, self._free, len(pages))


def _move(source: list[int], target: list[int], count: int) -> None:
    """In one call, so that no KeyboardInterrupt can lose a page on the way."""
    target.extend(map(list.pop, [source] * count))
