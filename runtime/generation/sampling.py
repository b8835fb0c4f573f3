"""Chooses a token from its logits."""

import math
from numbers import Integral, Real

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError, check_number
from .scheduler import Choose, Logits


def sampler(temperature: float, top_k: int | None, top_p: float, seed: int | None) -> Choose:
    """A draw follows from the seed and the position alone, so the text is the same in any company."""
    check_number("temperature", temperature, Real, 0, 1e6)
    check_number("top_k", 0 if top_k is None else top_k, Integral, 0)
    check_number("top_p", top_p, Real, 0, 1)
    check_number("seed", 0 if seed is None else seed, Integral, 0)
    entropy = np.random.SeedSequence(seed).generate_state(4).tolist()

    def choose(logits: Logits, position: int) -> int:
        if not math.isfinite(peak := logits[best := int(logits.argmax())]):
            raise InputError("the model gives logits that are not finite on this text")
        if not temperature:
            return best
        with np.errstate(over="ignore"):
            weights = np.exp((logits - peak) / max(temperature, 1e-30), dtype=np.float32)
        places = _likeliest(weights, top_k, top_p)
        totals = np.cumsum(weights if places is None else weights[places], dtype=np.float64)
        drawn = int(np.searchsorted(totals, np.random.default_rng([*entropy, position]).random() * totals[-1], "right"))
        return drawn if places is None else int(places[drawn])

    return choose


def _likeliest(weights: NDArray[np.float32], top_k: int | None, top_p: float) -> NDArray[np.intp] | None:
    """The `top_k` likeliest, and of those the fewest that hold `top_p` of their weight. None stands for all."""
    if top_k and top_k < len(weights):
        places = np.argpartition(weights, -top_k)[-top_k:]
        total = weights[places].sum(dtype=np.float64)
    elif top_p < 1:  # those below this weight cannot make up the rest together, and need not be sorted
        total = weights.sum(dtype=np.float64)
        places = np.flatnonzero(weights >= min((1 - top_p) * total / len(weights), 1))
    else:
        return None
    places = places[np.argsort(-weights[places], kind="stable")]
    return places[: np.searchsorted(np.cumsum(weights[places], dtype=np.float64), top_p * total) + 1]
