"""Makes a decoder an ordinary graph for the pipeline, and lowers that to programs over a paged cache."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from ilc.generation import samples
from ilc.generation.description import stored
from ilc.generation.token_loop import in_a_loop
from ilc.passes.generation.decoder import Decoder, context_of, load_step
from ilc.passes.generation.paging import paged_programs
from ilc.passes.generation.pipeline import decoder_passes
from ilc.passes.ir.graph import Graph, Mark
from ilc.passes.onnx_io.source import Source
from ilc.passes.prepost.audio import Audio
from ilc.passes.quantization.rules import Rules
from ilc.pipeline.manifest import make_archive
from ilc.pipeline.options import Options, Progress
from ilc.pipeline.prepare import ForTarget, FrontEnd, step
from ilc.runtime.artifact import Archive
from ilc.runtime.generation.decoder import RUNTIME
from ilc.targets.registry import find_target
from ilc.targets.target import Lowered, Target

CHECKED_TEXTS, _CALIBRATING_TEXTS = 4, 32
_ADVICE = "A model that is not causal cannot have a KV cache: compile it with --plain, and no --tokenizer."


def front_end(exported: Source, decoder: Decoder, audio: Audio | None) -> ForTarget:
    source, passes = in_a_loop(exported, decoder), decoder_passes(exported, decoder)

    def retarget(target: Target) -> Target:
        rules = target.precision.rules
        precision = replace(target.precision, rules=rules and (lambda given: _for_text(rules(given), bool(audio))))
        lower, screen = partial(_lower, decoder, target), partial(_screen, target)
        return replace(target, passes=passes(target.passes), precision=precision, lower=lower, screen=screen)

    def choose_samples(
        graph: Graph, options: Options, rules: Rules | None, progress: Progress
    ) -> tuple[Options, list[str]]:
        @cache
        def in_float() -> Archive:
            progress("letting the model write texts")
            target = retarget(find_target("cpu"))
            return make_archive(Path(), source, graph, target, target.lower(graph, target.settings({})))

        def decoded(data: Any) -> Any:
            if not decoder.encoder:
                return samples.passages_in(data, decoder, context_of(graph)) or data
            sources = samples.sources_in(data, decoder, audio)
            return samples.with_answers(in_float(), sources) if sources else data

        with step("choosing samples", lambda _: None):
            options = replace(options, calibration=decoded(options.calibration), inputs=decoded(options.inputs))
            if options.calibration is not None or not rules or decoder.encoder:
                return options, []
            return _with_own_texts(options, rules, in_float())

    own = FrontEnd(source, lambda x, dims, shapes, *rest: load_step(x, decoder, *rest), choose_samples=choose_samples)
    return lambda target: (own, retarget(target))


def _with_own_texts(options: Options, rules: Rules, in_float: Archive) -> tuple[Options, list[str]]:
    own = samples.own_texts(in_float, _CALIBRATING_TEXTS if rules.block_bits == 4 else 2 * CHECKED_TEXTS)
    if not rules.has_ranges:
        return replace(options, inputs=own[:CHECKED_TEXTS] if options.inputs is None else options.inputs), []
    if rules.block_bits == 8 and options.inputs is None:  # it takes only means from them, so a few are enough
        options, own = replace(options, inputs=own[:CHECKED_TEXTS]), own[CHECKED_TEXTS:]
    note = "it is calibrated on texts that the model wrote itself; --calib takes your own"
    return replace(options, calibration=own), [note]


def _for_text(rules: Rules, has_audio: bool) -> Rules:
    """Language models have outliers that one scale for a row cannot hold. An encoder of sound has too many rows."""
    if not rules.has_ranges:
        return rules
    rules = replace(rules, block_bits=rules.block_bits or 8, long_samples=True)
    return replace(rules, takes_blocks=lambda node: Mark.ENCODER not in node.marks) if has_audio else rules


def _screen(target: Target, causal: Graph, settings: Mapping[str, Any], is_thorough: bool) -> None:
    assert target.page_lanes
    for graph in paged_programs(causal, target.page_lanes(settings))[0].values():
        target.screen(graph, settings, False)


def _lower(decoder: Decoder, target: Target, causal: Graph, settings: Mapping[str, Any]) -> Lowered:
    assert target.page_lanes
    graphs, page_bytes = paged_programs(causal, target.page_lanes(settings))
    built = [target.lower(graph, settings) for graph in graphs.values()]
    entries, details = stored(
        decoder, context=context_of(causal), context_limit=causal.why_bounded, page_bytes=page_bytes
    )
    # For each machine, the program that asks the most of it gives the name and the requirements of all.
    by_machine = zip(*((each, *each.variants) for each in built), strict=True)
    leads = [max(each, key=lambda x: len(x.requires.get("cpu_features", ()))) for each in by_machine]

    def named(own: Lowered) -> Lowered:
        first, *others = (replace(x, name=lead.name) for x, lead in zip((own, *own.variants), leads, strict=True))
        return replace(first, variants=others)

    return replace(
        built[-1],
        entries=entries,
        details=details,
        requires=leads[0].requires,
        name=leads[0].name,
        variants=[replace(each, entries=entries, details=details) for each in leads[1:]],
        runtime=RUNTIME,
        programs={name: (graph, named(own)) for (name, graph), own in zip(graphs.items(), built, strict=True)},
        advice=f"{_ADVICE} {built[-1].advice}".strip(),
    )
