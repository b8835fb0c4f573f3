"""The KV cache of a decoder that runs as it was exported: each call gives the tensors of the next, on its device."""

from collections.abc import Iterator, Sequence, Set

import numpy as np

from ..manifest import Json
from ..runners import Resident
from ..signature import Feeds
from .interface import ENCODED, stored_interface, with_mask
from .requests import STEP_TOKENS, History, Request, Work, pages_within
from .sampling import Logits


class ContiguousCache:
    """Sequences run one at a time, and none shares memory with another. Its pages are only counted."""

    def __init__(self, step: Resident, encoder: Resident | None, described: Json, limit: int) -> None:
        self.page_bytes, self.count = described["page_bytes"], pages_within(limit, described["page_bytes"])
        self._step, self._encoder, self._source = step, encoder, described.get("source")
        self._interface = stored_interface(described["interface"])
        is_first_call_special = self._interface.takes_several(0) and not self._interface.takes_several(1)
        self.step_tokens: int = max(described["context"] * is_first_call_special, STEP_TOKENS)

    def prefix(self, origin: History, common: int) -> History:
        """A tensor on a device cannot be cut, so that is all of it or nothing."""
        is_of_use = common == origin.cached and self._interface.takes_several(1) == self._interface.takes_several(0)
        return self.fork(origin, iter(())) if is_of_use else History([])

    def fork(self, parent: History, free: Iterator[int]) -> History:
        return History(parent.tokens[: parent.cached], parent.cached, [], parent.tensors)

    def encode(self, request: Request) -> Feeds:
        assert self._encoder and self._source
        return {ENCODED: self._encoder(with_mask(request.source, self._source["mask"]), ())[self._source["output"]]}

    def step(self, plan: Sequence[Work]) -> list[tuple[Logits, Feeds]]:
        return [self._calls(each, self._interface.takes_several(each.span.start)) for each in plan]

    def _calls(self, work: Work, is_one_call: bool) -> tuple[Logits, Feeds]:
        interface, span, found = self._interface, work.span, []
        tensors = work.history.tensors or {**interface.empty(), **work.request.encoded.tensors}
        for past in span[:1] if is_one_call else span:
            tokens = np.array([work.history.tokens[past : span.stop if is_one_call else past + 1]])
            results = self._step(interface.feeds(tokens, past, work.request.source_length, tensors), [interface.logits])
            tensors, logits = interface.carried(results, past, tensors), results[interface.logits]
            found.append(logits.reshape(-1, logits.shape[-1]))
        logits = found[0] if is_one_call else np.concatenate(found)
        if len(logits) < len(work.wanted):  # some exports score only the last token of a call
            return self._calls(work, False)
        return logits[len(logits) - len(work.wanted) :].astype(np.float32), tensors

    def release_all_but(self, held: Set[int]) -> None:
        """Its tensors go with the last sequence that refers to them."""
