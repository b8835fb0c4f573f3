"""Runs an artifact on a baseline's inputs, and records the error of each output."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from ilc.checking.baseline import Baseline, Branches, Sample, no_valid_input
from ilc.checking.compare import difference, pooled_error
from ilc.checking.judging import Checks, OutputCheck, judge_each, judge_together
from ilc.checking.oracles import REFERENCE, with_processing
from ilc.checking.stored_graph import simulating
from ilc.checking.stretches import Twins
from ilc.checking.variants import each_variant
from ilc.passes.onnx_io.source import Processing
from ilc.runtime.artifact import Archive
from ilc.runtime.errors import InputError, MachineError
from ilc.runtime.machine import shortfall, usable_cores
from ilc.runtime.model import Model
from ilc.runtime.runners import Call, LoadOptions
from ilc.runtime.signature import Feeds
from ilc.targets.target import FP32, HALF_PRECISION_ERROR, LOW_PRECISION_ERROR

_MOST_NAMED = 6


@dataclass(frozen=True)
class Verification:
    reason: str | None = None  # why nothing was proven
    inputs: str | None = None  # where they came from
    shapes: list[dict[str, list[int]]] = field(default_factory=list)  # of each sample
    outputs: dict[str, OutputCheck] = field(default_factory=dict)
    mismatch: str | None = None
    simulated: str | None = None  # what this machine lacks, if the artifact's graph ran on the CPU in its place
    branches: Branches | None = None
    failed_on: Feeds | None = None
    shares_draws: bool = False  # both sides read their random numbers from one table
    postprocessing: "Verification | None" = None  # where that was checked by itself
    variants: list[str] = field(default_factory=list)  # those that ran, or the one that failed
    stand_in: "Verification | None" = None  # of the same graph, built for this machine

    @property
    def broken_limit(self) -> float | None:
        """The limit that the result breaks. Where there is none to break, any finite error would do."""
        limits = [
            sys.float_info.max if check.limit is None else check.limit for check in self.outputs.values() if check.fails
        ]
        return min(limits, default=None)

    @property
    def gap(self) -> str | None:
        """Why the artifact has not been held to a limit."""
        if any(check.limit is None for check in self.outputs.values()):
            return "a quantized build has no limit on generated inputs; give --calib or --max-error"
        return self.reason

    def as_json(self) -> dict[str, Any]:
        outputs = {
            name: {key: _rounded(value) for key, value in asdict(check).items() if value is not None or key == "limit"}
            for name, check in self.outputs.items()
        }
        passed = "measured" if any(check.limit is None for check in self.outputs.values()) else "verified"
        passed = "simulated" if self.simulated else passed
        status = "mismatch" if self.mismatch else "not verified" if self.reason else passed
        reason = self.mismatch or self.reason or self.simulated
        record = {"status": status, "reason": reason, "inputs": self.inputs, "shapes": self.shapes, "outputs": outputs}
        further = {
            "branches": self.branches and asdict(self.branches),
            "shared_draws": self.shares_draws,
            "postprocessing": self.postprocessing and self.postprocessing.as_json(),
            "variants": self.variants,
            "stand_in": self.stand_in and self.stand_in.as_json(),
        }
        return record | {key: value for key, value in further.items() if value}


def _rounded(value: object) -> object:
    if isinstance(value, dict):
        return {key: _rounded(each) for key, each in value.items()}
    if not isinstance(value, float):
        return value
    return float(f"{value:.6g}") if math.isfinite(value) else None


@contextmanager
def running(archive: Archive) -> Iterator[tuple[Call | None, str | None]]:
    """How to run it here, if that can be done; and what this machine lacks. A GPU's graph then runs on the CPU."""
    with ExitStack() as stack:
        run: Call | None
        try:
            run, lack = stack.enter_context(Model(archive, LoadOptions(min(usable_cores(), 4)))).run, None
        except MachineError as error:
            run = stack.enter_context(simulating(archive)) if "gpus" in archive.requires else None
            lack = f"the artifact needs {error.missing}"
        yield run, lack


def _for_each_variant(check: Callable[..., Verification], *archives: Archive) -> Verification:
    """The worst, of those that run here. The archives are builds for the same machines, and go side by side."""
    first, *others = ({x.variant.name: x for x in each_variant(each)} for each in archives)
    sides = [
        (x, *(other.get(name, whole) for other, whole in zip(others, archives[1:], strict=True)))
        for name, x in first.items()
    ]
    ran = [each for each in sides if each[0].variant.name and not shortfall(each[0].requires)]
    if not ran:
        return check(*archives)
    results, names = [check(*each) for each in ran], [str(each[0].variant.name) for each in ran]

    def gravity(result: Verification) -> tuple[float, ...]:
        return bool(result.mismatch), bool(result.reason), max((x.error for x in result.outputs.values()), default=0)

    worst, name = max(zip(results, names, strict=True), key=lambda pair: gravity(pair[0]))
    mismatch = f"for {name}, {worst.mismatch}" if worst.mismatch and sides[1:] else worst.mismatch
    return replace(worst, mismatch=mismatch, variants=[name] if mismatch else names if worst.outputs else [])


def verify_archive(
    archive: Archive, baseline: Baseline, max_error: float | None, lossy: bool, twins: Twins | None = None
) -> Verification:
    """`lossy` says that the compiler has lowered the precision, so that the error is a budget and not a fault."""
    return _for_each_variant(lambda each: _verify(each, baseline, max_error, lossy, twins), archive)


def _verify(
    archive: Archive, baseline: Baseline, max_error: float | None, lossy: bool, twins: Twins | None
) -> Verification:
    heading = f"the artifact does not match its source on {baseline.origin} inputs:"
    with running(archive) as (run, simulated):
        if not run or baseline.obstacle:
            return Verification(baseline.obstacle if run else simulated)
        try:
            results = [run(sample.feeds) for sample in baseline.samples]
        except InputError as error:
            # The reference lets invalid inputs through.
            if baseline.origin == "generated" and baseline.samples[0].oracle == REFERENCE:
                return Verification(no_valid_input(error))
            return Verification(mismatch=f"{heading}\n  it refuses inputs that the source takes: {error}")

    limit, shown, used = _limit(archive, baseline, max_error, lossy), 0, baseline.samples
    if lossy or limit is None:
        checks = judge_together(baseline, results, limit)
    else:
        twins = twins and replace(twins, variant=archive.variant.name)
        judged = judge_each(baseline, results, limit, max_error is None, twins)
        # At an extreme size an answer can be all rounding, as a point's distance from itself is. That proves nothing.
        kept = [
            n for n, each in enumerate(judged) if not (baseline.samples[n].is_extreme and _says_nothing(each, limit))
        ]
        checks = {name: max((judged[n][name] for n in kept), key=partial(_gravity, limit)) for name in judged[0]}
        shown = next((n for n in kept if any(check.fails for check in judged[n].values())), 0)
        used = [baseline.samples[n] for n in kept]
    shapes = [{name: list(np.shape(x)) for name, x in s.feeds.items() if np.ndarray is type(x)} for s in used]
    verification = Verification(None, baseline.origin, shapes, checks, simulated=simulated, branches=baseline.branches)
    if failed := [name for name, check in checks.items() if check.fails]:
        sample = baseline.samples[shown]
        wanted = baseline.wanted(sample, results[shown])
        lines = [_complaint(name, checks[name], results[shown].get(name), wanted[name]) for name in failed]
        lines[_MOST_NAMED:] = [f"  and {len(failed) - _MOST_NAMED} more outputs"] * (len(failed) > _MOST_NAMED)
        return replace(verification, mismatch="\n".join([heading, *lines]), failed_on=sample.feeds)
    if name := next((name for name, check in checks.items() if limit and check.is_drowned(limit)), None):
        return replace(verification, reason=f"on these inputs, output {name!r} is too sensitive to rounding to judge")
    return verification


def verify_beside_twin(archive: Archive, twin: Archive, baseline: Baseline, by_stretches: Verification) -> Verification:
    """A quantized twin has kept the budget in each stretch. The artifact must give the twin's answers."""
    if not by_stretches.outputs:
        return by_stretches
    return _for_each_variant(partial(_beside_twin, baseline, by_stretches), archive, twin)


def _beside_twin(baseline: Baseline, by_stretches: Verification, archive: Archive, twin: Archive) -> Verification:
    with running(archive) as (run, _), running(twin) as (run_twin, _):
        assert run and run_twin, "the twin ran before"
        results, twins = ([each(sample.feeds) for sample in baseline.samples] for each in (run, run_twin))
    worst, checks = max(by_stretches.outputs.values(), key=lambda check: (check.excess, check.error)), {}
    for name in results[0]:
        found = [each[name] for each in results]
        if (apart := pooled_error(found, [each[name] for each in twins])) > FP32.max_error:
            heading = "the artifact does not match its twin, which kept the error budget between discontinuities:"
            return replace(by_stretches, mismatch=f"{heading}\n  output {name!r} has an error of {apart:.2g}")
        end_to_end = pooled_error(found, [sample.expected[name] for sample in baseline.samples])
        checks[name] = OutputCheck(worst.error, worst.limit, worst.against, end_to_end=end_to_end)
    return replace(by_stretches, outputs=checks)


def verify_postprocessing(
    whole: Archive, bare: Archive, after: Processing, baseline: Baseline, bare_error: float
) -> Verification:
    """Against the same artifact without it, followed by the postprocessing alone."""
    return _for_each_variant(partial(_after_bare, after, baseline, bare_error), whole, bare)


def _after_bare(
    after: Processing, baseline: Baseline, bare_error: float, whole: Archive, bare: Archive
) -> Verification:
    with running(bare) as (run, _):
        answer = run and with_processing(run, None, after)
        samples = [Sample(x.feeds, "its own graph", answer(x.feeds)) for x in baseline.samples] if answer else []
    limit = LOW_PRECISION_ERROR if "gpus" in whole.requires else FP32.max_error
    if whole.details.get("padding") != bare.details.get("padding"):
        # Attention's scales then come from fewer keys, so each side errs from the source in its own way.
        limit = max(rounding_limit(baseline), 2 * bare_error)
    return _verify(whole, replace(baseline, samples=samples, judges={}, follow=None), limit, False, None)


def _gravity(limit: float, check: OutputCheck) -> tuple[float, ...]:
    return (
        check.fails * check.excess,
        check.is_drowned(limit),
        check.end_to_end or 0,
        check.from_onnxruntime or 0,
        check.error,
    )


def _says_nothing(checks: Checks, limit: float) -> bool:
    return not any(each.fails for each in checks.values()) and any(each.is_drowned(limit) for each in checks.values())


def _complaint(name: str, check: OutputCheck, found: Any, wanted: Any) -> str:
    if (part := check.worst_part) and check.limit is not None and check.error <= check.limit:
        return f"  output {name!r} has an error of {part.error:.2g} at {part.where} (the limit is {part.limit:.2g})"
    return f"  output {name!r} {difference(found, wanted, check.error)} (the limit is {check.limit})"


def _limit(archive: Archive, baseline: Baseline, max_error: float | None, lossy: bool) -> float | None:
    if max_error is not None:
        return float(max_error)
    if lossy:  # generated inputs are unlike those that the model and its scales were made for, but int16 fits any
        precision = archive.manifest.precision
        return (
            None if baseline.origin == "generated" and precision["name"] != "int16" else float(precision["max_error"])
        )
    return rounding_limit(baseline)


def rounding_limit(baseline: Baseline) -> float:
    """For a build in the source's own precision."""
    if baseline.is_quantized:
        return LOW_PRECISION_ERROR  # a last bit can change a code, and with it those of later layers
    return HALF_PRECISION_ERROR if baseline.source_types & {"float16", "bfloat16", "quantized"} else FP32.max_error
