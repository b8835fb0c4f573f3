"""The stage for a low-precision target: calibrate, plan, and build within the error budget."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from ilc.checking.baseline import Baseline, take_baseline
from ilc.checking.stretches import following
from ilc.checking.variants import each_variant
from ilc.data import calibration
from ilc.data.calibration import Checks
from ilc.data.saved_statistics import holds_statistics, load_statistics, save_statistics
from ilc.passes.ir import estimates
from ilc.passes.ir.graph import Graph, Mark
from ilc.passes.onnx_io.save import name_uniquely
from ilc.passes.onnx_io.signature import signature_of
from ilc.passes.onnx_io.source import Source
from ilc.passes.quantization.half import BF16, FP16, plan_half
from ilc.passes.quantization.int16 import letting_round, plan_int16
from ilc.passes.quantization.layers import Layer, find_layers, multiply_adds, operand_type
from ilc.passes.quantization.qdq import plan_quantization
from ilc.passes.quantization.rules import Plan, Rules
from ilc.passes.quantization.simulation import Simulator, simulator
from ilc.passes.quantization.statistics import Statistics, collect
from ilc.pipeline.budget import meet_budget
from ilc.pipeline.job import Job
from ilc.pipeline.options import RANGE_METHODS, Progress
from ilc.runtime.artifact import Archive
from ilc.runtime.errors import InputError, OptionError, UnsupportedError
from ilc.runtime.manifest import flattened
from ilc.runtime.signature import Feeds, dimension_values

_REPORTED = 5
# Sensitivities on generated inputs say little, so they are measured only where all the trials together are this small.
_QUICK_NODES, _QUICK_WORK = 20_000, 1e11


class HasArchive(Protocol):
    @property
    def archive(self) -> Archive: ...


Built = TypeVar("Built", bound=HasArchive)
# Builds and checks a graph. It gives the result, and the limit that the result breaks, if any.
Attempt = Callable[[Graph, Baseline], tuple[Built, float | None]]


@dataclass(frozen=True)
class Request:
    job: Job
    source: Source  # with its random numbers fixed
    graph: Graph
    rules: Rules
    given: Sequence[Feeds] | None  # to check on
    cuts: Sequence[str]  # the graph's outputs that the source lacks, from which it is judged by stretches


def quantize(request: Request, attempt: Attempt[Built]) -> tuple[Built, dict[str, Any]]:
    """The last thing built, and the manifest's account of it."""
    graph, rules, options = request.graph, request.rules, request.job.options
    if graph.held_back:
        raise UnsupportedError(f"the model cannot be quantized: {graph.held_back}. Use --target ort-cpu.")
    if options.calibration is None and rules.type == "int8" and not rules.run_time_scales:
        raise OptionError(f"the target {options.target} needs samples of real inputs; give them with --calib")
    if options.calibration_method and rules.type != "int8":
        own = "needs no calibration" if rules.type == "int16" else "uses the largest values that it sees"
        raise OptionError(f"--calib-method applies to INT8; {options.target} {own}")
    name_uniquely(graph)
    prepost = [node.name for node in graph.nodes if Mark.PREPOST in node.marks]  # its positions would overflow FP16
    layers, matched = find_layers(graph), _matching_nodes(graph, options.keep_float) + prepost * rules.uses_half
    method = options.calibration_method or RANGE_METHODS[0]
    with simulator() as simulation:
        wanted = rules.has_ranges, rules.uses_half, rules.run_time_scales, rules.block_bits
        statistics, baseline = request.job.prepared.calibrations.get(wanted) or _calibrate(request, layers, simulation)
        if request.job.is_shared:
            request.job.prepared.calibrations[wanted] = statistics, baseline
        if request.cuts:
            baseline = replace(baseline, follow=following(request.source, request.cuts))
        request.job.progress("choosing ranges and rounding weights")
        calibrated, samples = options.calibration is not None, statistics.samples if statistics else 0
        form = BF16 if rules.type == "bf16" else FP16
        half = plan_half(graph, statistics, calibrated, matched, form) if statistics and rules.uses_half else None
        if rules.has_ranges:
            plan = plan_quantization(graph, layers, rules, statistics, calibrated, method, half)
        else:
            plan = half or plan_int16(graph, rules)
        del statistics  # the largest thing held, and building needs the room
        dimensions = _dimensions(graph, baseline)
        work = estimates.total(multiply_adds(graph, dimensions).values())

        def attempt_with_share(candidate: Graph) -> tuple[tuple[Built, float], float | None]:
            share = _share(candidate, dimensions, {rules.type})
            built, broken = attempt(candidate, baseline)
            return (built, share), broken

        checked = baseline if options.verify else replace(baseline, samples=[])
        is_quick = len(plan.units) * len(graph.nodes) <= _QUICK_NODES and work * len(plan.units) <= _QUICK_WORK
        always_ranks = not (rules.long_samples or rules.type == "int16") and (
            is_quick or baseline.origin != "generated"
        )
        search = matched, checked, work, always_ranks, simulation, attempt_with_share, request.job.progress
        outcome = meet_budget(_raising_to_int16(plan, matched) if rules.raises_to_int16 else plan, *search)
        if rules.raises_to_int16 and not outcome.is_met:  # every layer is in int16 now, and some must go further
            further = meet_budget(plan_int16(graph, replace(rules, narrow_tables=False)), *search)
            outcome = replace(outcome, built=further.built)

    built, share = outcome.built
    int16 = flattened(each_variant(built.archive)[0].manifest)["details"].get("int16", {"nodes": [], "share": 0.0})
    rounded, share = set(int16["nodes"]), int16["share"] if rules.type == "int16" else share
    reasons = (
        dict(plan.left_float)
        | dict.fromkeys(matched, "--keep-float")
        | dict.fromkeys(prepost * rules.uses_half, "preprocessing")
    )
    reasons |= {name: "raised to meet the error budget" for name in outcome.raised if name not in rounded}
    calibrated &= rules.type != "int16"
    scales = "calibrated" if calibrated else "run-time" if rules.run_time_scales else "uncalibrated"
    return built, {
        "type": rules.name,
        "scales": scales,
        "samples": samples if calibrated or request.given else 0,
        "method": method if plan.counts.get("static") and rules.type == "int8" else None,
        "share": share,
        "counts": dict(plan.counts),
        "kept_float": [{"name": name, "reason": reason} for name, reason in reasons.items()],
        **({"raised_to_int16": middle} if (middle := [name for name in outcome.raised if name in rounded]) else {}),
        "sensitive": [
            {"name": name, "error": float(f"{sensitivity:.3g}") if math.isfinite(sensitivity) else None}
            for name, sensitivity in list(outcome.sensitivity.items())[:_REPORTED]
        ],
    }


def _raising_to_int16(plan: Plan, pinned: Sequence[str]) -> Plan:
    return replace(plan, apply=lambda kept: letting_round(plan.apply(kept), {*kept} - {*pinned}))


def describe_imported(graph: Graph) -> dict[str, Any]:
    """The same account for a model that came quantized, and is compiled as it is."""
    return {
        "type": "as imported",
        "scales": "imported",
        "samples": 0,
        "method": None,
        "share": _share(graph, {}, {"int8", "fp8"}),
        "counts": {},
        "kept_float": [],
        "sensitive": [],
    }


def _share(graph: Graph, dimensions: dict[str, int], types: set[str]) -> float:
    shares = estimates.shares(multiply_adds(graph, dimensions))
    return round(float(sum(share for node, share in shares.items() if operand_type(node) in types)), 4)


def _dimensions(graph: Graph, baseline: Baseline) -> dict[str, int]:
    feeds = baseline.samples[0].feeds if baseline.samples else {}
    return dimension_values(
        signature_of(graph), {name: x.shape for name, x in feeds.items() if isinstance(x, np.ndarray)}
    )


def _matching_nodes(graph: Graph, patterns: Iterable[str]) -> list[str]:
    # A node that a pass has merged into another is matched in its place, or in that of the first of several.
    merged = {name: node.name for node in reversed(graph.nodes) for name in node.replaces}
    names, matched = [*((node.name, node.name) for node in graph.nodes), *reversed(merged.items())], []
    for pattern in patterns:
        found = [owner for name, owner in names if name == pattern or fnmatchcase(name, pattern)]
        if not (found := found or [owner for name, owner in names if pattern in name]):
            examples = ", ".join(repr(node.name) for node in list(multiply_adds(graph, {}))[:_REPORTED])
            raise OptionError(
                f"--keep-float {pattern!r} matches no node. It takes a glob, or part of a name: {examples}"
            )
        matched += found
    return list(dict.fromkeys(matched))


def _calibrate(request: Request, layers: list[Layer], simulation: Simulator) -> tuple[Statistics | None, Baseline]:
    graph, rules, options, checks = request.graph, request.rules, request.job.options, Checks()
    signature, data, saving = signature_of(graph), options.calibration, options.save_statistics

    def observe(samples: Iterable[Feeds]) -> Statistics:
        watched = layers if saving or rules.has_ranges else []
        peaks, announced = bool(saving) or rules.uses_half, _announced(samples, request.job.progress)
        return collect(graph, announced, watched, peaks, simulation, every_row=rules.long_samples)

    if data is None:
        request.job.progress("running the source model")
        baseline = take_baseline(request.source, graph, signature, request.given, is_lossy=True)
        if rules.run_time_scales:
            return None, baseline
        if baseline.obstacle:
            raise OptionError(f"there is nothing to take ranges from: {baseline.obstacle}. Give samples with --calib.")
        return observe(sample.feeds for sample in baseline.samples), baseline

    if holds_statistics(data):
        statistics, checks = load_statistics(Path(str(data)), request.source.sha256)
        if any(layer.site not in statistics.channels or layer.patch_site not in statistics.patches for layer in layers):
            raise InputError(
                f"{data} lacks some of this graph's layers; save it again with the target and options of this build"
            )
        if rules.uses_half:  # this target's passes may have left tensors that the first one's fused away
            for key, peak in collect(graph, checks.samples, [], True, simulation).peaks.items():
                statistics.peaks[key] = max(peak, statistics.peaks.get(key, 0))
    else:
        samples = calibration.stream(data, signature)
        statistics = observe(samples if request.given else calibration.split(samples, checks))
    if saving:
        save_statistics(
            Path(saving),
            statistics,
            Checks(list(request.given), "given") if request.given else checks,
            request.source.sha256,
        )
    request.job.progress("running the source model")
    origin = "given" if request.given else checks.origin
    return statistics, take_baseline(request.source, graph, signature, request.given or checks.samples, origin)


def _announced(samples: Iterable[Feeds], progress: Progress) -> Iterator[Feeds]:
    for number, feeds in enumerate(samples, 1):
        progress(f"calibrating on sample {number}")
        yield feeds
