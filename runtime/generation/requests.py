"""What the scheduler works on, and what it asks of a KV cache."""

from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import Protocol

from ..errors import Error, OptionError
from ..signature import Feeds
from .beams import Beams
from .sampling import Choose, Logits

PAGE_TOKENS = 32  # artifacts are compiled for it, so it is part of their format
# It bounds how long a prompt delays the tokens of others. GEMMs reach their full speed well before it.
STEP_TOKENS = 128


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(eq=False)
class History:
    """One sequence of tokens, and where its keys and values are."""

    tokens: list[int]
    cached: int = 0  # of the tokens
    pages: list[int] = field(default_factory=list)  # which others may hold too
    tensors: Feeds = field(default_factory=dict)  # if the cache is not paged. They are never changed in place


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, and then what has been chosen
    length: int  # at which it is complete
    choose: Choose | None  # with none, it only fills `logits` for the prompt
    ending: Callable[[list[int]], str | None] = lambda tokens: None  # why these tokens end it sooner, if they do
    logits: Logits | None = None
    beams: Beams | None = None
    source: Feeds = field(default_factory=dict)  # what an encoder reads
    source_length: int = 0  # the positions that it makes of that
    shares: bool = True  # it may start from the pages of another request, and leave its own for later ones
    outcome: str | Error | None = None  # as `Generation.finish_reason`

    def __post_init__(self) -> None:
        self.histories, self.encoded = [History(self.tokens)], History([])
        self.shares &= bool(self.choose) and not self.source

    @property
    def most_pages(self) -> int:
        each = pages_for(self.length - bool(self.choose))  # the last token that is chosen is never read
        # A beam copies its parent's last page while the beams that it replaces still hold theirs.
        return pages_for(self.source_length) + (self.beams.width * (each + 1) if self.beams else each)

    def settle(self) -> None:
        if self.beams and (best := self.beams.result):
            self.tokens[:] = best.tokens
        is_whole = (len(self.tokens) if self.choose else sum(each.cached for each in self.histories)) >= self.length
        self.outcome = self.outcome or self.ending(self.tokens) or ("length" if is_whole else None)


@dataclass(frozen=True)
class Work:
    """The positions of one sequence that a step computes."""

    request: Request
    history: History
    span: range

    @property
    def wanted(self) -> range:
        """Those whose logits are needed."""
        return range(len(self.history.tokens) - 1, self.span.stop) if self.request.choose else self.span


class Cache(Protocol):
    """Runs the model. Its memory is counted in pages, which the scheduler hands out."""

    page_bytes: int
    count: int  # of pages
    step_tokens: int

    def prefix(self, origin: History, common: int) -> History:
        """As much of the first `common` tokens as another sequence can start from."""

    def fork(self, parent: History, free: Iterator[int]) -> History:
        """A copy that can be continued beside it."""

    def encode(self, request: Request) -> Feeds:
        """Runs the encoder, and gives the tensors of `request.encoded`."""

    def step(self, plan: Sequence[Work]) -> list[tuple[Logits, Feeds]]:
        """For each, the logits that it wants and its next tensors."""

    def release_all_but(self, held: Set[int]) -> None: ...


def pages_within(limit: int, page_bytes: int) -> int:
    if limit < page_bytes:
        raise OptionError(f"the limit on the cache must be one page or more, which is {page_bytes} bytes")
    return limit // page_bytes
