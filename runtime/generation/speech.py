"""Transcription: the tokens that name a language and a task, and the windows of a recording that is longer than one."""

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..errors import OptionError, some
from ..manifest import Json
from ..processors import AUDIO, SAMPLE_RATE, Processor
from ..processors.audio import checked_rate, mono
from ..signature import Feeds
from .requests import Request
from .sampling import Constraint, Decoding, Logits
from .scheduler import Scheduler
from .stream import Run, Token

# Given the most tokens, the features, the choices that end the prompt, and a rule for the tokens after it.
MakeRequest = Callable[[int | None, Feeds, Sequence[Sequence[int]], Constraint | None], tuple[Request, Decoding]]


@dataclass(frozen=True)
class Recording:
    samples: Any
    rate: int
    window: int  # in samples
    processor: Processor

    def features(self, start: int) -> Feeds:
        return self.processor.tensors({AUDIO: self.samples[start : start + self.window], SAMPLE_RATE: self.rate})


def recording_of(audio: Any, sample_rate: Any, record: Json, processor: Processor) -> Recording:
    rate = checked_rate(sample_rate, record["sample_rate"])
    return Recording(mono(np.asarray(audio)), rate, record["most_seconds"] * rate, processor)


def opening_of(speech: Json, language: str | None, task: str | None) -> list[list[int]]:
    """With no language, the model chooses among them all."""
    languages, tasks = speech.get("languages", {}), speech.get("tasks", {})
    language, task = (
        speech.get("language") if language is None else language,
        speech.get("task") if task is None else task,
    )
    for name, given, known in (("language", language, languages), ("task", task, tasks)):
        if given is not None and given not in [*known]:
            way_out = f"Choose from {some(sorted(known))}" if known else "It has only one, so leave that out"
            raise OptionError(f"the model has no {name} {given!r}. {way_out}.")
    choices = (
        [languages[language]] if language else [*languages.values()],
        [tasks[task or "transcribe"]] if tasks else [],
    )
    return [each for each in choices if each]


def transcription(
    scheduler: Scheduler,
    recording: Recording,
    speech: Json,
    opening: list[list[int]],
    most: int | None,
    make: MakeRequest,
) -> tuple[Run, Iterator[Token]]:
    if len(recording.samples) <= recording.window:
        request, decoding = make(most, recording.features(0), [*opening, [speech["no_timestamps"]]], None)
        return (run := Run(scheduler, request)), run.tokens(decoding)
    first, rule = speech["no_timestamps"] + 1, partial(_pair_timestamps, speech)
    request, decoding = make(None, recording.features(0), opening, rule)
    run = Run(scheduler, request)

    def windows(decoding: Decoding) -> Iterator[Token]:
        """Each starts where the last whole segment of the one before ended."""
        start, room = 0, most or sys.maxsize
        while True:
            found, request = list(run.tokens(decoding)), run.request
            count, steps = _whole_segments([token for token, _ in found], first, decoding.ends)
            text = [each for each in found[:count] if each[0] < first]
            yield from text[:room]
            room -= len(text)
            run.is_cut |= room < 0 or (request.outcome == "length" and not steps)
            start += steps * recording.window // request.source_length if steps else recording.window
            if room < 0 or start >= len(recording.samples) or request.outcome in ("cancelled", "stop"):
                return
            chosen = [[token] for token in request.tokens[decoding.start - len(opening) : decoding.start]]
            request, decoding = make(None, recording.features(start), chosen, rule)
            run.go_on_with(request)

    return run, windows(decoding)


def _whole_segments(tokens: list[int], first: int, ends: Collection[int]) -> tuple[int, int | None]:
    """How many tokens to keep, and the timestamp to go on from if the window or its tokens ran out."""
    is_time = [token >= first for token in tokens if token not in ends]
    pairs = [n for n in range(1, len(is_time)) if is_time[n - 1] and is_time[n]]
    if is_time[-2:] == [False, True]:  # with an end token, that says that the rest of the window is silent
        return len(is_time), None if tokens[-1] in ends else tokens[-1] - first
    if not pairs:
        return len(is_time), None
    return pairs[-1], tokens[pairs[-1] - 1] - first


def _pair_timestamps(speech: Json, logits: Logits, tokens: list[int]) -> None:
    """Text lies between two timestamps, which never go back. They are the last tokens of the vocabulary."""
    first, times = speech["no_timestamps"] + 1, [token for token in tokens if token > speech["no_timestamps"]]
    logits[first - 1] = -np.inf
    closes = len(tokens) > 1 and tokens[-2] < first <= tokens[-1]
    if not tokens:
        logits[:first] = logits[first + speech.get("latest_start", len(logits)) + 1 :] = -np.inf
    elif closes:
        logits[: speech["end"]] = -np.inf
    elif tokens[-1] >= first:
        logits[first:] = -np.inf
    if times:
        logits[first : times[-1] + (not closes)] = -np.inf
    if np.logaddexp.reduce(logits[first:]) > logits[:first].max():
        logits[:first] = -np.inf
