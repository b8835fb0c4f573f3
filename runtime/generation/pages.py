"""A KV cache in pages, and the compiled programs that write and read it. docs/generation.md describes their tensors."""

import mmap
import sys
from collections.abc import Iterator, Sequence, Set
from itertools import accumulate, pairwise

import numpy as np

from ..errors import OptionError
from ..runners import Call
from ..signature import Feeds
from .requests import PAGE_TOKENS, STEP_TOKENS, History, Request, Work, pages_within
from .sampling import Logits

STEP_INPUTS = ("input_ids", "positions", "sequences", "pages", "wanted", "cache")
SOURCE_INPUTS = ("sources", "source_ends")  # which follow those, after an encoder
ENCODER_INPUTS = ("pages", "cache")  # which follow its own
STEP_OUTPUT = "logits"


class PagedCache:
    """All the pages have addresses from the start. Each takes memory from its first use until it is released."""

    step_tokens = STEP_TOKENS

    def __init__(self, step: Call, encoder: Call | None, page_bytes: int, limit: int) -> None:
        self.page_bytes, self.count = page_bytes, pages_within(limit, page_bytes)
        try:
            self._memory = mmap.mmap(-1, self.count * page_bytes, access=mmap.ACCESS_COPY)
        except (OSError, OverflowError) as error:
            raise OptionError(f"this machine cannot hold a cache of {limit} bytes; set a lower limit") from error
        self.pages = np.frombuffer(self._memory, np.float32).reshape(self.count, -1)
        self._step, self._encoder, self._written = step, encoder, set[int]()

    def prefix(self, origin: History, common: int) -> History:
        whole = common // PAGE_TOKENS
        return History(origin.tokens[: whole * PAGE_TOKENS], whole * PAGE_TOKENS, origin.pages[:whole])

    def fork(self, parent: History, free: Iterator[int]) -> History:
        pages = parent.pages[: parent.cached // PAGE_TOKENS]
        if parent.cached % PAGE_TOKENS:
            self._written.add(copy := next(free))
            self.pages[copy] = self.pages[parent.pages[len(pages)]]
            pages.append(copy)
        return History(parent.tokens, parent.cached, pages)

    def encode(self, request: Request) -> Feeds:
        assert self._encoder
        self._written.update(pages := request.encoded.pages)
        self._encoder({**request.source, **dict(zip(ENCODER_INPUTS, (np.array([pages]), self.pages), strict=True))})
        return {}

    def step(self, plan: Sequence[Work]) -> list[tuple[Logits, Feeds]]:
        self._written.update(*(each.history.pages for each in plan))
        logits = self._step(self.feeds(plan))[STEP_OUTPUT]
        return [(logits[a:b], {}) for a, b in pairwise(accumulate((len(each.wanted) for each in plan), initial=0))]

    def feeds(self, plan: Sequence[Work]) -> Feeds:
        """The table of pages has a row for each sequence, and then one for each source."""
        rows = {x: n for n, x in enumerate([each.history for each in plan])}
        tokens, positions, sequences, wanted, sources, ends = (list[int]() for _ in range(6))
        for each in plan:
            wanted += (len(tokens) + position - each.span.start for position in each.wanted)
            tokens += each.history.tokens[each.span.start : each.span.stop]
            positions += each.span
            sequences += [rows[each.history]] * len(each.span)
            if self._encoder:
                sources += [rows.setdefault(each.request.encoded, len(rows))] * len(each.span)
                ends += [each.request.source_length - 1] * len(each.span)
        table = np.zeros((len(rows), max(len(each.pages) for each in rows)), np.int64)
        for history, row in rows.items():
            table[row, : len(history.pages)] = history.pages
        arrays = [np.asarray(each, np.int64) for each in (tokens, positions, sequences, table, wanted, sources, ends)]
        feeds = dict(zip(STEP_INPUTS, (*arrays[:5], self.pages), strict=True))
        return feeds | dict(zip(SOURCE_INPUTS, arrays[5:], strict=True)) if self._encoder else feeds

    def release_all_but(self, held: Set[int]) -> None:
        if sys.platform != "win32":  # there, a page keeps its memory for its next use
            for page in self._written - held:
                self._memory.madvise(mmap.MADV_DONTNEED, page * self.page_bytes, self.page_bytes)
        self._written &= held
