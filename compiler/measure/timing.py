"""The one timing loop. Contenders take turns, so that a noisy machine slows them alike."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

TURN_SECONDS = 0.15

Times = NDArray[np.float64]
Result = TypeVar("Result")


@dataclass(frozen=True)
class Ratio:
    """The median and the quartiles of the rounds' ratios."""

    median: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.median:.2f}x ({self.low:.2f} to {self.high:.2f})"


def ratio(above: Sequence[float], below: Sequence[float]) -> Ratio:
    return Ratio(*np.quantile(np.divide(above, below), [0.5, 0.25, 0.75]).tolist())


def alternate(contenders: Sequence[Callable[[], Result]], rounds: int) -> list[list[Result]]:
    """Each contender's results, by round."""
    return [list(each) for each in zip(*([turn() for turn in contenders] for _ in range(rounds)), strict=True)]


def time_calls(run: Callable[[Any], object], feeds: object, seconds: float, least: int = 1) -> Times:
    """The seconds of each call, made back to back."""
    clock, ticks = time.perf_counter, []
    ticks.append(now := clock())
    end = now + seconds
    while now < end or len(ticks) <= least:
        run(feeds)
        ticks.append(now := clock())
    return np.diff(ticks)


def take_turn(run: Callable[[Any], object], feeds: object, seconds: float = TURN_SECONDS, least: int = 3) -> Times:
    """After a call that brings the contender back into the caches, and wakes its threads."""
    wait_for_idle_threads()
    run(feeds)
    return time_calls(run, feeds, seconds, least)


def race(runs: Sequence[Callable[[Any], object]], feeds: object, rounds: int, least: int = 3) -> list[list[float]]:
    """Each contender's median seconds for a call, by round."""
    turns = alternate([partial(take_turn, run, feeds, least=least) for run in runs], rounds)
    return [[float(np.median(times)) for times in each] for each in turns]


def wait_for_idle_threads() -> None:
    """A pool that still spins after the last turn would take a core from this one."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.002:
            return
