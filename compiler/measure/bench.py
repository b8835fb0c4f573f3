"""`ilc bench`: contenders side by side, cold and warm, over batch sizes and threads."""

import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from ilc.data.feeds import read_feeds, write_arrays
from ilc.measure import inputs
from ilc.measure.subjects import ONNX_FILE, Subject, open_onnx, open_subject
from ilc.measure.timing import Times, alternate, ratio, take_turn
from ilc.pipeline.options import Progress
from ilc.runtime.errors import ArtifactError, InputError, OptionError
from ilc.runtime.model import checked_threads
from ilc.runtime.signature import Feeds

Row = dict[str, Any]

_COLD_ROUNDS = 3
# Of a latency distribution, which a report keeps in place of every call.
_QUANTILES = np.linspace(0, 1, 201)


@dataclass(frozen=True)
class Plan:
    artifacts: Sequence[Path]
    baseline: Path | None = None
    inputs: Path | None = None
    dims: Mapping[str, int] | None = None
    batches: Sequence[int] = ()
    threads: Sequence[int] = ()
    device: int | None = None
    rounds: int = 7
    seconds: float = 1  # of calls, for each contender at each setting
    least_calls: int = 1
    cold: bool = True


def bench(plan: Plan, progress: Progress) -> dict[str, Any]:
    """Speeds are against the baseline, or else the first artifact."""
    warm, cold = [], []
    for threads in plan.threads or [checked_threads(None)]:
        with ExitStack() as stack:
            progress("loading")
            subjects = [open_onnx(plan.baseline, threads)] if plan.baseline else []
            subjects += [stack.enter_context(closing(open_subject(x, threads, plan.device))) for x in plan.artifacts]
            lead = subjects[bool(plan.baseline)]
            if plan.baseline and lead.manifest.get("options", {}).get("preprocess") is not None:
                raise OptionError(
                    f"{lead.path} takes photos, and {plan.baseline} does not. Compile it for ort-cpu with the same "
                    "flags and list that first, or time your own preprocessing with ilc.profile."
                )
            given = partial(chosen_inputs, lead, plan.inputs, plan.dims or {})
            sweep = [_at_batch_size(lead, given(size), size) for size in plan.batches] or [given()]
            for subject, feeds in product(subjects, sweep):
                try_out(subject, feeds, is_made_up=not plan.inputs)
            for feeds in sweep:
                progress(f"timing {inputs.shapes_of(feeds)} with threads={threads}")
                warm += warm_rows(subjects, feeds, inputs.batch_size(lead.signature, feeds), plan)
        if plan.cold:
            progress("timing cold starts")
            cold += [row for feeds in sweep for row in cold_rows(subjects, feeds, plan.device)]
    return {"inputs": "given" if plan.inputs else "generated", "warm": warm, "cold": cold, "generation": []}


def chosen_inputs(subject: Subject, path: Path | None, dims: Mapping[str, int], rows: int = 1) -> Feeds:
    if path and dims:
        raise OptionError("--dim sizes generated inputs, so it cannot go with given ones")
    if items := path and inputs.items_for(subject, path):
        return inputs.from_items(subject, items, rows)
    return read_feeds(path, subject.signature) if path else inputs.made_up(subject, dims)


def try_out(subject: Subject, feeds: Feeds, is_made_up: bool) -> None:
    try:
        subject.run(feeds)
    except InputError as error:
        advice = f"\nThose were generated, as {inputs.shapes_of(feeds)}. Set sizes with --dim, or give real inputs."
        raise InputError(f"{subject.path}: {error}{advice * is_made_up}") from error


def _at_batch_size(subject: Subject, feeds: Feeds, size: int) -> Feeds:
    if not inputs.batch_size(subject.signature, feeds):
        raise OptionError(f"{subject.path} has no dynamic batch dimension, so --batch does not apply")
    return inputs.at_batch_size(subject.signature, feeds, size)


def _named(subject: Subject) -> Row:
    return {"path": str(subject.path), "target": subject.target, "threads": subject.threads}


def latency_figures(times: Times, batch: int | None) -> Row:
    milliseconds = times * 1e3
    return {
        "batch": batch,
        "calls": len(times),
        **{f"p{level}_ms": float(np.percentile(milliseconds, level)) for level in (50, 90, 99)},
        "jitter_ms": float(milliseconds.std()),
        "items_per_second": (batch or 1) / float(times.mean()),
        "quantiles_ms": [float(f"{each:.5g}") for each in np.quantile(milliseconds, _QUANTILES)],
    }


def _speeds(rounds: Sequence[Sequence[float]]) -> list[Row | None]:
    return [None, *(asdict(ratio(rounds[0], each)) for each in rounds[1:])]


def warm_rows(subjects: Sequence[Subject], feeds: Feeds, batch: int | None, plan: Plan) -> list[Row]:
    least = max(3, math.ceil(plan.least_calls / plan.rounds))
    turns = alternate(
        [partial(take_turn, x.run, feeds, plan.seconds / plan.rounds, least) for x in subjects], plan.rounds
    )
    speeds = _speeds([[float(np.median(times)) for times in each] for each in turns])
    return [
        _named(subject)
        | {"shapes": inputs.shapes_of(feeds)}
        | latency_figures(np.concatenate(each), batch)
        | {"speed": speed}
        for subject, each, speed in zip(subjects, turns, speeds, strict=True)
    ]


def cold_rows(subjects: Sequence[Subject], feeds: Feeds, device: int | None = None) -> list[Row]:
    with tempfile.TemporaryDirectory(prefix="ilc-") as folder:
        write_arrays(saved := Path(folder, "inputs.npz"), feeds)
        starters: list[Callable[[], Any]] = [partial(_start, subject, device, saved) for subject in subjects]
        rounds = np.array(alternate(starters, _COLD_ROUNDS), float)
    totals, names = rounds[..., :3].sum(-1), ("import_ms", "load_ms", "first_call_ms")
    return [
        _named(subject)
        | {"batch": inputs.batch_size(subject.signature, feeds)}
        | dict(zip(names, (middle[:3] * 1e3).tolist(), strict=True))
        | {"total_ms": float(np.median(total)) * 1e3, "peak_mb": middle[3] / 1e6}
        | {"speed": speed}
        for subject, middle, total, speed in zip(subjects, np.median(rounds, 1), totals, _speeds(totals), strict=True)
    ]


def _start(subject: Subject, device: int | None, saved: Path) -> Any:
    settings = json.dumps([str(subject.path), subject.target == ONNX_FILE, subject.threads, device, str(saved)])
    command = [sys.executable, "-P", str(Path(__file__).with_name("cold.py")), settings]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise ArtifactError(f"{subject.path} does not start in a fresh process ({cause}); --no-cold skips that")
    return json.loads(done.stdout)
