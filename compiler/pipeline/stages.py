"""The stages of one build, from the graph that the passes left to the artifact. `build` lists them."""

from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from ilc.checking.baseline import Baseline, take_baseline
from ilc.checking.gpu_checks import check_on_this_gpu
from ilc.checking.oracles import Refusal
from ilc.checking.other_machines import unable_to_run, with_self_checks, without_stand_in
from ilc.checking.probes import with_self_check
from ilc.checking.stretches import expose_selections, first_wrong_node, without_outputs
from ilc.checking.verify import Verification, rounding_limit, verify_archive, verify_beside_twin, verify_postprocessing
from ilc.data import calibration
from ilc.data.feeds import read_samples
from ilc.data.saved_statistics import holds_statistics, load_statistics
from ilc.passes.ir.copy import copy_graph
from ilc.passes.ir.graph import Graph
from ilc.passes.onnx_io.save import to_files
from ilc.passes.onnx_io.shared_draws import in_graph, in_source
from ilc.passes.onnx_io.signature import signature_of
from ilc.passes.onnx_io.source import Processing, Source
from ilc.passes.prepost.postprocessing import Postprocess, attach, postprocessing
from ilc.passes.quantization.layers import rounds_activations
from ilc.passes.quantization.rules import Rules
from ilc.pipeline.job import Job, lower, twins_of
from ilc.pipeline.prepare import dump, frozen, step
from ilc.pipeline.quantize import Request, describe_imported, quantize
from ilc.runtime.artifact import Archive
from ilc.runtime.errors import Error, MismatchError, OptionError, UnverifiedError
from ilc.runtime.machine import shortfall
from ilc.runtime.signature import Feeds
from ilc.targets.target import STAND_IN, Lowered

_CHECKED_SAMPLES = 8
_LARGE_ERROR = "WARNING: the error is large. Give real inputs with --calib, or set --max-error"


def build(job: Job) -> Archive:
    plan = _plan(job)
    if not job.target.needs_ranges:  # such a target is screened before they are chosen
        with step(f"lowering for {job.target.name}", lambda _: None):
            job.target.screen(plan.graph, job.settings, plan.job.options.calibration is not None)
    # Each of these runs the source model, lowers the graph and checks the result. The first may do so several times.
    built = _quantize(plan, plan.rules) if plan.rules else _keep_precision(plan)
    finishing = (_drop_cuts, _add_postprocessing, _restore_random_draws, _finish_for_other_machines)
    for stage in (_refuse_if_wrong, *finishing, _record, _finish_for_gpu):
        built = stage(plan, built)
    return job.front_end.finish(job, built.archive)


@dataclass(frozen=True)
class _Plan:
    job: Job  # with the samples that its front end chose
    graph: Graph
    source: Source  # as the check runs it
    rules: Rules | None
    given: list[Feeds] | None  # to check on
    late_postprocessing: Processing | None  # put on after the check
    cuts: list[str]  # outputs of the graph that only the check reads
    notes: list[str]

    def lower(self, graph: Graph) -> tuple[Archive, Lowered]:
        return lower(self.job, graph, self.given[0] if self.given else None)


@dataclass(frozen=True)
class _Built:
    graph: Graph
    archive: Archive
    advice: str  # the target's, if the check fails
    baseline: Baseline
    verification: Verification
    account: dict[str, Any] | None = None  # of its quantization


def _plan(job: Job) -> _Plan:
    graph, rules, source = copy_graph(job.prepared.graph)[0], _rules(job), job.front_end.source
    graph.unknowns = dict(graph.unknowns)  # so that a build is the same alone and among others
    options, notes = job.front_end.choose_samples(job.prepared.graph, job.options, rules, job.progress)
    given = None if options.inputs is None else read_samples(options.inputs, signature_of(graph))
    processing = postprocessing(graph, Postprocess(**frozen(options.postprocess))) if options.postprocess else None
    if options.postprocess and processing and "top_k" in options.postprocess:
        # Recorded, because `ilc verify` sees the graph before its passes and could decide otherwise.
        softmax = any(node.op_type == "Softmax" for node in processing.model.graph.node)
        options = replace(options, postprocess={**options.postprocess, "softmax": softmax})
    # Rounding swaps classes whose scores are close, so a lossy model is judged before its postprocessing.
    if processing and not (rules or job.prepared.quantized_types):
        attach(graph, processing)
        source, processing = replace(source, after=processing), None
    source = in_source(source, graph)
    cuts = expose_selections(graph, source) if rules and options.verify else []
    notes = job.prepared.notes + notes
    return _Plan(
        replace(job, options=options),
        graph,
        source,
        rules,
        given,
        processing,
        cuts,
        notes,
    )


def _rules(job: Job) -> Rules | None:
    target, quantized_types = job.target, job.prepared.quantized_types
    rules = target.precision.rules(job.settings) if target.precision.rules else None
    if rules and rules.type == "int16" and not quantized_types and rounds_activations(job.prepared.graph):
        quantized_types = {"in its subgraphs"}
    if quantized_types and rules and (rules.type == "int16" or rules.type not in quantized_types):
        raise OptionError(
            f"the model is already quantized ({', '.join(sorted(quantized_types))}), so {target.name} would not apply. "
            "Start from its float form, or choose a target of its own precision or of none."
        )
    if job.options.asks_to_quantize and (quantized_types or not rules):
        cause = "the model is already quantized" if quantized_types else f"the target {target.name} does not quantize"
        raise OptionError(f"--keep-float, --calib-method and --save-stats do not apply: {cause}")
    return None if quantized_types else rules


def _lower_and_check(plan: _Plan, graph: Graph, baseline: Baseline) -> _Built:
    job, verification = plan.job, Verification("it was switched off")
    checked = in_graph(graph) if job.options.verify and baseline.samples else graph
    archive, lowered = plan.lower(checked)
    if job.options.verify:
        with step("checking against the source", job.progress):
            twins = twins_of(job, plan.source)
            verification = verify_archive(archive, baseline, job.options.max_error, plan.rules is not None, twins)
    return _Built(graph, archive, lowered.advice, baseline, replace(verification, shares_draws=checked is not graph))


def _keep_precision(plan: _Plan) -> _Built:
    options, signature, given = plan.job.options, signature_of(plan.graph), plan.given
    with step("running the source model", plan.job.progress):
        # With nothing to calibrate, calibration samples are simply real inputs to check on.
        if options.verify and given is None and (data := options.calibration) is not None:
            if holds_statistics(data):
                given = load_statistics(Path(str(data)), plan.source.sha256)[1].samples
            else:
                given = list(map(calibration.copied, islice(calibration.stream(data, signature), _CHECKED_SAMPLES)))
        baseline = take_baseline(plan.source, plan.graph, signature, given) if options.verify else Baseline("generated")
    account = describe_imported(plan.graph) if plan.job.prepared.quantized_types else None
    return replace(_lower_and_check(plan, plan.graph, baseline), account=account)


def _quantize(plan: _Plan, rules: Rules) -> _Built:
    job = plan.job

    def attempt(graph: Graph, baseline: Baseline) -> tuple[_Built, float | None]:
        if job.options.dump:
            dump(job.options.dump, to_files(graph, f"{len(job.prepared.history) + 1:02}-quantize.onnx"))
        built = _lower_and_check(plan, graph, baseline)
        return built, built.verification.broken_limit

    with step("quantizing", job.progress):
        built, account = quantize(Request(job, plan.source, plan.graph, rules, plan.given, plan.cuts), attempt)
    return replace(built, account=account)


def _refuse_if_wrong(plan: _Plan, built: _Built) -> _Built:
    verification, options = built.verification, plan.job.options
    if verification.mismatch:
        with step("looking for the first node that goes wrong", plan.job.progress):
            raise _mismatch(plan, built)
    if plan.rules and verification.reason and options.max_error is not None:
        raise UnverifiedError(f"--max-error cannot be enforced: {verification.reason}.\nNothing was written.")
    _require_verified(plan, verification)
    return built


def _require_verified(plan: _Plan, verification: Verification) -> None:
    if plan.job.options.require_verified and verification.gap:
        raise UnverifiedError(f"--require-verified is not met: {verification.gap}.\nNothing was written.")


def _mismatch(plan: _Plan, built: _Built) -> MismatchError:
    lines, feeds, twins = [built.verification.mismatch], built.verification.failed_on, twins_of(plan.job, plan.source)
    twins = twins and replace(twins, variant=next(iter(built.verification.variants), None))
    limits = rounding_limit(built.baseline), built.baseline.is_quantized
    with suppress(Error, Refusal):  # the mismatch is the news, whether or not a twin can be built
        if twins and feeds is not None and (node := first_wrong_node(twins, feeds, *limits)):
            lines.append(f"The first node that goes wrong is {node}.")
    advice = (
        "That is with every layer that could be raised in float32; raise --max-error."
        if plan.rules
        else "If the model amplifies rounding, check it on real data with --inputs, or raise --max-error; "
        "otherwise this is a fault in ilc, which --dump DIR can locate."
    )
    lines.append(" ".join(filter(None, ["Nothing was written.", built.advice, advice])))
    return MismatchError("\n".join(filter(None, lines)))


def _changed(plan: _Plan, built: _Built, graph: Graph) -> _Built:
    """With another graph, which is lowered as the checked one was."""
    archive, _ = plan.lower(in_graph(graph) if built.verification.shares_draws else graph)
    return replace(built, graph=graph, archive=archive)


def _drop_cuts(plan: _Plan, twin: _Built) -> _Built:
    if not plan.cuts:
        return twin
    built = _changed(plan, twin, without_outputs(twin.graph, plan.cuts))
    with step("checking against the twin", plan.job.progress):
        verification = verify_beside_twin(built.archive, twin.archive, twin.baseline, twin.verification)
    if verification.mismatch:
        raise MismatchError(f"{verification.mismatch}\nNothing was written.")
    return replace(built, verification=verification)


def _add_postprocessing(plan: _Plan, bare: _Built) -> _Built:
    if not plan.late_postprocessing:
        return bare
    attach(graph := copy_graph(bare.graph)[0], plan.late_postprocessing)
    built = _changed(plan, bare, graph)
    if not plan.job.options.verify:
        return built
    with step("checking the postprocessing", plan.job.progress):
        error = max((each.error for each in bare.verification.outputs.values()), default=0)
        check = verify_postprocessing(built.archive, bare.archive, plan.late_postprocessing, bare.baseline, error)
    if check.mismatch:
        cause = "The source here is the artifact without its postprocessing"
        raise MismatchError(f"{check.mismatch}\n{cause}. Nothing was written.")
    return replace(built, verification=replace(built.verification, postprocessing=check))


def _restore_random_draws(plan: _Plan, built: _Built) -> _Built:
    """What was checked reads them from a table."""
    return replace(built, archive=plan.lower(built.graph)[0]) if built.verification.shares_draws else built


def _finish_for_other_machines(plan: _Plan, built: _Built) -> _Built:
    archive, verification = built.archive, built.verification
    if plan.job.options.self_check and unable_to_run(archive):
        with step("making the self-check", plan.job.progress):
            archive = with_self_checks(archive, built.graph)
    archive = without_stand_in(archive)
    if verification.variants == [STAND_IN]:
        verification = Verification(f"the artifact needs {shortfall(archive.requires)}", stand_in=verification)
        _require_verified(plan, verification)
    return replace(built, archive=archive, verification=verification)


def _record(plan: _Plan, built: _Built) -> _Built:
    manifest, checks = built.archive.manifest, (built.verification.stand_in or built.verification).outputs.values()
    is_large = any(check.limit is None and check.error > plan.job.target.precision.max_error for check in checks)
    notes = plan.notes + manifest.notes + [_LARGE_ERROR] * is_large
    verification = built.verification.as_json()
    if plan.late_postprocessing:
        verification.setdefault("postprocessing", None)
    manifest = replace(manifest, notes=notes, quantization=built.account, verification=verification)
    return replace(built, archive=replace(built.archive, manifest=manifest))


def _finish_for_gpu(plan: _Plan, built: _Built) -> _Built:
    archive, options = built.archive, plan.job.options
    if "gpus" in archive.requires and options.self_check:
        with step("making the self-check", plan.job.progress):
            archive = with_self_check(archive)
    if "gpus" in archive.requires and options.verify:
        with step("checking on this GPU", plan.job.progress):
            check_on_this_gpu(archive, each_profile=len(archive.details.get("profiles", ())) > 1)
    return replace(built, archive=archive)
