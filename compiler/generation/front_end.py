"""Makes a decoder an ordinary graph for the pipeline, and gives its artifact a step and a runner that drives it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ilc.generation import texts
from ilc.generation.token_loop import scoring
from ilc.passes.generation.decoder import Decoder, context_of, load_step
from ilc.passes.generation.paging import paged_step
from ilc.passes.generation.pipeline import decoder_passes
from ilc.passes.ir.copy import copy_graph
from ilc.passes.ir.graph import Graph
from ilc.passes.onnx_io.source import CallLoop, Source
from ilc.passes.quantization.rules import Rules
from ilc.pipeline.manifest import make_archive
from ilc.pipeline.options import Options, Progress
from ilc.pipeline.prepare import FrontEnd, step
from ilc.runtime.artifact import Archive, as_entry
from ilc.runtime.errors import OptionError
from ilc.runtime.generation.decoder import STEP, TOKENIZER
from ilc.targets.registry import find_target
from ilc.targets.target import Lowered, Target

RUNTIME = "decoder"

_CHECKED_TEXTS, _CALIBRATING_TEXTS = 4, 32
_ADVICE = "A model that is not causal cannot have a KV cache: compile it without --tokenizer."


def for_options(source: Source, options: Options) -> FrontEnd:
    assert options.tokenizer is not None
    decoder = texts.read_decoder(source.model.graph, options.tokenizer, options.end_tokens, options.context)
    refused = options.dims, options.shapes, options.postprocess, options.audio, options.max_length
    if any(refused) or options.preprocess is not None:
        raise OptionError(
            "--dim, --shape, --max-length, preprocessing and postprocessing do not go with --tokenizer for a decoder; "
            "--context sets the length"
        )
    return _front_end(source, decoder)


def for_artifact(source: Source, archive: Archive) -> FrontEnd:
    return _front_end(source, texts.stored_decoder(source.model.graph, archive))


def _front_end(source: Source, decoder: Decoder) -> FrontEnd:
    source = replace(
        source, loop=CallLoop(partial(scoring, interface=decoder.interface), partial(texts.random_texts, decoder))
    )
    passes = decoder_passes(decoder)

    def retarget(target: Target) -> Target:
        if not target.page_lanes:
            raise OptionError(
                f"the target {target.name} does not generate text; use cpu, cpu-int16, cpu-int8 or cpu-int4"
            )
        rules = target.precision.rules
        precision = replace(target.precision, rules=rules and (lambda settings: _for_text(rules(settings))))
        lower, screen = partial(_lower, decoder, target), partial(_screen, target)
        return replace(target, passes=passes(target.passes), precision=precision, lower=lower, screen=screen)

    def choose_samples(
        graph: Graph, options: Options, rules: Rules | None, progress: Progress
    ) -> tuple[Options, list[str]]:
        if options.calibration is not None:
            return replace(options, calibration=texts.as_samples(options.calibration, decoder, context_of(graph))), []
        if not rules:
            return options, []
        with step("letting the model write texts", progress):
            target = retarget(find_target("cpu"))
            archive = make_archive(Path(), source, graph, target, target.lower(graph, target.settings({})))
            own = texts.own_texts(archive, _CALIBRATING_TEXTS if rules.block_bits == 4 else 2 * _CHECKED_TEXTS)
        if not rules.has_ranges:
            return replace(options, inputs=own[:_CHECKED_TEXTS] if options.inputs is None else options.inputs), []
        if rules.block_bits == 8 and options.inputs is None:  # it takes only means from them, so a few are enough
            options, own = replace(options, inputs=own[:_CHECKED_TEXTS]), own[_CHECKED_TEXTS:]
        note = "it is calibrated on texts that the model wrote itself; --calib takes your own"
        return replace(options, calibration=own), [note]

    return FrontEnd(
        source,
        lambda source, dims, shapes, freeze_defaults, objection: load_step(source, decoder, freeze_defaults, objection),
        retarget,
        choose_samples,
        partial(texts.own_texts, count=_CHECKED_TEXTS),
    )


def _for_text(rules: Rules) -> Rules:
    """Language models have outliers that one scale for a row cannot hold."""
    return replace(rules, block_bits=rules.block_bits or 8, long_samples=True) if rules.has_ranges else rules


def _screen(target: Target, causal: Graph, settings: Mapping[str, Any], is_thorough: bool) -> None:
    assert target.page_lanes
    target.screen(paged_step(copy_graph(causal)[0], target.page_lanes(settings))[0], settings, False)


def _lower(decoder: Decoder, target: Target, causal: Graph, settings: Mapping[str, Any]) -> Lowered:
    assert target.page_lanes
    graph, page_bytes = paged_step(causal, target.page_lanes(settings))
    lowered = target.lower(graph, settings)
    described = {
        "context": context_of(causal),
        "context_limit": causal.why_bounded,
        "page_bytes": page_bytes,
        "end_tokens": dict(decoder.end_tokens),
    }
    own: dict[str, Any] = {
        "entries": {TOKENIZER: as_entry(decoder.tokenizer.encode())},
        "details": {"decoder": described},
    }
    return replace(
        lowered,
        **own,
        variants=[replace(each, **own) for each in lowered.variants],
        runtime=RUNTIME,
        programs={STEP: (graph, lowered)},
        advice=f"{_ADVICE} {lowered.advice}".strip(),
    )
