"""Chooses a token from its logits. Where transformers has a setting, it means the same here."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError, OptionError, check_number

Logits = NDArray[np.float32]
Choose = Callable[[Logits, list[int]], int]  # the token after these
Constraint = Callable[[Logits, list[int]], None]  # changes the logits in place, given the tokens generated so far
LogProbs = dict[int, float]  # by token

MOST_BEAMS = 32
_DRAWING = {"temperature", "top_k", "top_p"}
_RANGES: dict[str, tuple[Any, ...]] = {
    "temperature": (Real, 0, 1e6),
    "top_k": (Integral, 0),
    "top_p": (Real, 0, 1),
    "seed": (Integral, 0),
    "repetition_penalty": (Real, 1e-3, 1e3),
    "presence_penalty": (Real, -1e3, 1e3),
    "frequency_penalty": (Real, -1e3, 1e3),
    "logprobs": (Integral, 0, 100),
    "beams": (Integral, 1, MOST_BEAMS),
    "length_penalty": (Real, -10, 10),
}


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1
    top_k: int = 0
    top_p: float = 1
    seed: int | None = None
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logprobs: int | None = None
    beams: int = 1
    length_penalty: float = 1
    # Only a model's folder sets these.
    early_stopping: bool | str = False
    no_repeat_ngram_size: int = 0
    min_tokens: int = 0
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    forced_start: int | None = None
    forced_end: int | None = None  # the last token of a text that reaches its limit


def settled(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> Sampling:
    """To ask for draws overrides a model's greedy or beam search, and to ask for beams overrides its draws."""
    given = {name: value for name, value in given.items() if value is not None}
    for name, value in given.items():
        check_number(name, value, *_RANGES[name])
    draws = bool(given.keys() & _DRAWING) and given.get("temperature") != 0
    if given.get("beams", 1) > 1 and draws:
        raise OptionError("beam search draws nothing, so temperature, top_k and top_p do not go with beams")
    own = Sampling(**defaults)
    own = replace(own, beams=1, temperature=own.temperature or 1) if draws else own
    return replace(own, **given)


@dataclass(frozen=True)
class Decoding:
    """Of one request."""

    sampling: Sampling
    start: int  # the position of the first token that is generated
    length: int
    ends: Collection[int]
    opening: Sequence[Sequence[int]] = ()  # for each position just before `start`, the tokens that it chooses among
    constraint: Constraint | None = None
    logprobs: dict[int, LogProbs] = field(default_factory=dict)  # by position

    def adjusted(self, logits: Logits, tokens: list[int]) -> Logits:
        how, new, logits = self.sampling, tokens[self.start :], logits.copy()
        if how.repetition_penalty != 1:
            seen = logits[tokens]
            logits[tokens] = np.where(seen < 0, seen * how.repetition_penalty, seen / how.repetition_penalty)
        if new and (how.presence_penalty or how.frequency_penalty):
            places, counts = np.unique(new, return_counts=True)
            logits[places] -= how.presence_penalty + how.frequency_penalty * counts
        if banned := self._banned(tokens):
            logits[banned] = -np.inf
        for forced, position in ((how.forced_start, self.start), (how.forced_end, self.length - 1)):
            if forced is not None and len(tokens) == position:
                logits[:], logits[forced] = -np.inf, 0
        if self.constraint:
            self.constraint(logits, new)
        return logits

    def _banned(self, tokens: list[int]) -> list[int]:
        how, count = self.sampling, len(tokens) - self.start
        banned = [*how.suppress_tokens, *(() if count else how.begin_suppress_tokens)]
        banned += self.ends if count < how.min_tokens else ()
        if size := how.no_repeat_ngram_size:
            tail = tokens[len(tokens) - size + 1 :]
            banned += (tokens[n] for n in range(size - 1, len(tokens)) if tokens[n - size + 1 : n] == tail)
        return banned

    def reported(self, logprobs: Logits, token: int) -> LogProbs:
        """The token's, and those of the likeliest."""
        likeliest = largest(logprobs, self.sampling.logprobs or 0).tolist()
        return {each: float(logprobs[each]) for each in dict.fromkeys([*likeliest, token])}


def chooser(decoding: Decoding) -> Choose:
    """A draw follows from the seed and the position alone, so the text is the same in any company."""
    how, entropy = decoding.sampling, np.random.SeedSequence(decoding.sampling.seed).generate_state(4).tolist()

    def choose(logits: Logits, tokens: list[int]) -> int:
        check_finite(logits)
        if (position := len(tokens)) < decoding.start:
            allowed = list(decoding.opening[position - decoding.start])
            return allowed[logits[allowed].argmax()]
        scores = decoding.adjusted(logits, tokens)
        token = _drawn(scores, how, [*entropy, position]) if how.temperature else int(scores.argmax())
        if how.logprobs is not None:
            decoding.logprobs[position] = decoding.reported(log_softmax(logits), token)
        return token

    return choose


def check_finite(logits: Logits) -> None:
    if not math.isfinite(logits.max()):
        raise InputError("the model gives logits that are not finite on this text")


def log_softmax(logits: Logits) -> Logits:
    shifted: Logits = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def largest(values: Logits, count: int) -> NDArray[np.intp]:
    """Their places, the largest first."""
    places = np.argpartition(values, -count)[-count:] if 0 < count < len(values) else np.arange(len(values))[:count]
    return places[np.argsort(-values[places], kind="stable")]


def _drawn(logits: Logits, how: Sampling, seed: list[int]) -> int:
    check_finite(logits)
    with np.errstate(over="ignore"):
        weights = np.exp((logits - logits.max()) / max(how.temperature, 1e-30), dtype=np.float32)
    places = _likeliest(weights, how.top_k, how.top_p)
    totals = np.cumsum(weights if places is None else weights[places], dtype=np.float64)
    drawn = int(np.searchsorted(totals, np.random.default_rng(seed).random() * totals[-1], "right"))
    return drawn if places is None else int(places[drawn])


def _likeliest(weights: Logits, top_k: int, top_p: float) -> NDArray[np.intp] | None:
    """The `top_k` likeliest, and of those the fewest that hold `top_p` of their weight. None stands for all."""
    if 0 < top_k < len(weights):
        places = largest(weights, top_k)
        total = weights[places].sum(dtype=np.float64)
    elif top_p < 1:  # those below this weight cannot make up the rest together, and need not be sorted
        total = weights.sum(dtype=np.float64)
        places = np.flatnonzero(weights >= min((1 - top_p) * total / len(weights), 1))
        places = places[np.argsort(-weights[places], kind="stable")]
    else:
        return None
    return places[: np.searchsorted(np.cumsum(weights[places], dtype=np.float64), top_p * total) + 1]
