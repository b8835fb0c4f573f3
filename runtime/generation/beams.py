"""Beam search, which ranks and ends its hypotheses as transformers does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from .sampling import Decoding, Logits, LogProbs, check_finite, largest, log_softmax


@dataclass(frozen=True)
class Hypothesis:
    tokens: list[int]
    score: float  # the sum of its log-probabilities
    parent: int = 0  # its place among the beams of the step before
    logprobs: tuple[LogProbs, ...] = ()


@dataclass(frozen=True)
class Beams:
    """Each step makes a new one, so a step that is interrupted changes nothing."""

    decoding: Decoding
    running: Sequence[Hypothesis] = (Hypothesis([], 0),)
    finished: Sequence[Hypothesis] = ()  # the best first

    @property
    def width(self) -> int:
        return self.decoding.sampling.beams

    @property
    def result(self) -> Hypothesis | None:
        return None if self.running else self.finished[0]

    def advanced(self, texts: Sequence[list[int]], logits: Sequence[Logits]) -> Self:
        """Given the tokens and the next logits of each running beam."""
        decoding, running, ended = self.decoding, list[Hypothesis](), list(self.finished)
        candidates = [
            each
            for parent, pair in enumerate(zip(texts, logits, strict=True))
            for each in self._children(parent, *pair)
        ]
        for rank, each in enumerate(sorted(candidates, key=lambda each: -each.score)):
            if each.tokens[-1] not in decoding.ends and len(each.tokens) < decoding.length:
                running.append(each)
            elif rank < self.width:
                ended.append(each)
        finished = sorted(ended, key=lambda each: -self._merit(each.score, len(each.tokens)))[: self.width]
        is_over = len(finished) == self.width and running and not self._may_improve(running[0], finished[-1])
        return replace(self, running=() if is_over else running[: self.width], finished=finished)

    def _children(self, parent: int, tokens: list[int], logits: Logits) -> list[Hypothesis]:
        check_finite(logits)
        decoding, own, logprobs = self.decoding, self.running[parent], log_softmax(logits)
        check_finite(scores := decoding.adjusted(logprobs, tokens))
        return [
            Hypothesis(
                [*tokens, token],
                own.score + float(scores[token]),
                parent,
                () if decoding.sampling.logprobs is None else (*own.logprobs, decoding.reported(logprobs, token)),
            )
            for token in largest(scores, self.width + len(decoding.ends)).tolist()
            if scores[token] > -math.inf
        ]

    def _merit(self, score: float, length: int) -> float:
        return score / math.pow(length - self.decoding.start, self.decoding.sampling.length_penalty)

    def _may_improve(self, best: Hypothesis, worst: Hypothesis) -> bool:
        how = self.decoding.sampling
        length = self.decoding.length if how.early_stopping == "never" and how.length_penalty > 0 else len(best.tokens)
        hope = self._merit(best.score, length)
        return how.early_stopping is not True and hope > self._merit(worst.score, len(worst.tokens))
