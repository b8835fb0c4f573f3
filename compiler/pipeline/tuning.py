"""`--tune`: builds a target's candidates, times their kernels on this machine, and keeps what wins."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ilc.measure.bench import try_out
from ilc.measure.inputs import made_up
from ilc.measure.subjects import Subject, open_subject
from ilc.measure.timing import alternate, take_turn
from ilc.runtime.artifact import Archive
from ilc.runtime.errors import ArtifactError, MachineError, OptionError
from ilc.runtime.machine import usable_cores
from ilc.runtime.manifest import flattened
from ilc.runtime.model import Model
from ilc.runtime.runners import LoadOptions
from ilc.runtime.signature import Feeds
from ilc.targets.target import Lowered
from ilc.writing import write_text

Choice = dict[str, Any]

_ROUNDS, _TURN_SECONDS = 7, 0.05
# What wins by less may only have been lucky.
_MARGIN = 0.97


def tune(
    build: Callable[[Choice], tuple[Archive, Lowered]], feeds: Feeds | None, place: Callable[[object], Path] | None
) -> Choice:
    """`place` gives the file for the winners of whatever has this description. Other weights do not change that."""
    usual, lowered = build({})
    flat = flattened(usual.manifest)
    saved = place and place([flat["details"]["kernels"], flat["dimensions"], flat["requires"], lowered.candidates])
    with suppress(OSError, ValueError):
        if saved:
            return dict(json.loads(saved.read_bytes()))
    winners: Choice = {}
    for candidate in lowered.candidates:
        present, other = _kernel_seconds([usual, rival := build(winners | candidate)[0]], feeds)
        is_better = sum(other.values()) < _MARGIN * sum(present.values())
        if "routine" in candidate:
            faster = (name for name, seconds in other.items() if name[1] and seconds < _MARGIN * present.get(name, 0))
            if not (changed := {name[0]: candidate["routine"] for name in faster}):
                continue
            candidate = {"by_node": winners.get("by_node", {}) | changed}
            # Another routine can move work to other kernels, so the whole must gain too.
            present, other = _kernel_seconds([usual, rival := build(winners | candidate)[0]], feeds)
            is_better = sum(other.values()) < sum(present.values())
        if is_better:
            usual, winners = rival, winners | candidate
    with suppress(ArtifactError):  # the cache says so when it cannot keep the artifact either
        if saved:
            write_text(saved, json.dumps(winners))
    return winners


def _kernel_seconds(archives: Sequence[Archive], feeds: Feeds | None) -> list[dict[tuple[str, bool], float]]:
    """By each kernel's first node, and by whether the builds differ in its kind or its work."""
    with ExitStack() as stack:
        try:
            subjects = [
                open_subject(stack.enter_context(Model(x, LoadOptions(usable_cores()))), None) for x in archives
            ]
        except MachineError as error:
            raise OptionError(f"--tune has to run the artifact, which needs {error.missing}") from error
        try_out(subjects[0], given := feeds or made_up(subjects[0], {}), is_made_up=not feeds)
        rounds = alternate([partial(_turn, subject, given) for subject in subjects], _ROUNDS)
    listed = [flattened(archive.manifest)["details"]["kernels"] for archive in archives]
    forms = [{(each["nodes"][0], each["kind"], each["operations"]) for each in kernels} for kernels in listed]
    differing, totals = {name for name, *_ in forms[0] ^ forms[1]}, []
    for kernels, seconds in zip(listed, rounds, strict=True):
        totals.append(total := defaultdict[tuple[str, bool], float](float))
        for each, typical in zip(kernels, np.median(seconds, 0), strict=True):
            total[each["nodes"][0], each["nodes"][0] in differing] += typical
    return [dict(total) for total in totals]


def _turn(subject: Subject, feeds: Mapping[str, Any]) -> list[float]:
    assert subject.meter
    with subject.meter() as read:
        calls = 1 + len(take_turn(subject.run, feeds, _TURN_SECONDS, 1))
        return [seconds / calls for seconds in read().kernels.values()]
