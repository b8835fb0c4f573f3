"""Builds a decoder as the ordinary model that it is, with its cache as inputs and outputs, for a runner that loops."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from ilc.checking.baseline import take_baseline
from ilc.checking.oracles import RUNTIME as ONNX_RUNTIME
from ilc.checking.oracles import Refusal, oracles
from ilc.checking.verify import verify_archive
from ilc.data.feeds import read_samples
from ilc.generation import samples
from ilc.generation.description import stored
from ilc.generation.token_loop import in_a_loop, scoring
from ilc.passes.generation.decoder import SEQUENCE, Decoder
from ilc.passes.ir.graph import Graph
from ilc.passes.onnx_io.source import Source
from ilc.passes.prepost.audio import Audio
from ilc.passes.quantization.rules import Rules
from ilc.pipeline.job import Job
from ilc.pipeline.options import Options, Progress
from ilc.pipeline.prepare import FrontEnd, step
from ilc.pipeline.programs import build_alone, with_programs
from ilc.runtime.artifact import Archive, describe_entries
from ilc.runtime.errors import MismatchError, ModelError, OptionError
from ilc.runtime.generation.decoder import ENCODER, RUNTIME, STEP
from ilc.runtime.generation.interface import DECODER_TOKENS, TOKENS, with_mask
from ilc.runtime.generation.requests import PAGE_TOKENS
from ilc.runtime.manifest import MAIN, Program, Variant
from ilc.runtime.signature import Dimension, Feeds, Signature, TensorSpec

_MOST_TEXTS = 4  # each call of the model holds its whole cache
_CHECKED_TOKENS = 24  # of each text


def front_end(source: Source, decoder: Decoder, audio: Audio | None) -> FrontEnd:
    def choose_samples(
        graph: Graph, options: Options, rules: Rules | None, progress: Progress
    ) -> tuple[Options, list[str]]:
        if options.save_statistics:
            raise OptionError(f"--save-stats does not apply to a decoder on the target {options.target}")
        with step("running the source model", progress):
            if (texts := _from_files(decoder, audio, options)) is None:
                texts = read_samples(_data(options), _signature(decoder, 0))[:_MOST_TEXTS]
            return replace(options, calibration=None, inputs=_calls(source, decoder, texts)), []

    return FrontEnd(source, choose_samples=choose_samples, finish=partial(_finish, source, decoder, audio))


def _data(options: Options) -> Any:
    return options.calibration if options.inputs is None else options.inputs


def _made_up(decoder: Decoder) -> list[Feeds]:
    return samples.random_samples(decoder, _signature(decoder, 0))


def _from_files(decoder: Decoder, audio: Audio | None, options: Options) -> list[Feeds] | None:
    """As the artifact's `run` takes them. None if the user gave arrays."""
    if (data := _data(options)) is None:
        return _made_up(decoder)
    if not decoder.encoder:
        return (passages := samples.passages_in(data, decoder, decoder.context)) and passages[:_MOST_TEXTS]
    sources = samples.sources_in(data, decoder, audio)
    return sources and [{**_made_up(decoder)[-1], **each} for each in sources[:_MOST_TEXTS]]


def _calls(source: Source, decoder: Decoder, texts: list[Feeds]) -> list[Feeds]:
    """For each text, the first call of a loop and the last. A cache that was made up would be unlike a real one."""
    oracle, made, calls = oracles(source)[ONNX_RUNTIME], list[Feeds](), list[Feeds]()

    def recorded(feeds: Feeds) -> dict[str, Any]:
        made[1:] = [feeds]
        return oracle(feeds)

    score, name = scoring(recorded, decoder, single_steps=1), DECODER_TOKENS if decoder.encoder else TOKENS
    for each in texts:
        try:
            score({**each, name: each[name][:_CHECKED_TOKENS]})
        except Refusal as refusal:
            raise ModelError(f"{source.name} does not run in a loop over tokens: {refusal}") from refusal
        calls += made
        made.clear()
    return calls


def _signature(decoder: Decoder, vocabulary: int) -> Signature:
    first = samples.encoder_signature(decoder) if decoder.encoder else Signature((), (), {})
    tokens = TensorSpec(DECODER_TOKENS if decoder.encoder else TOKENS, "int64", (SEQUENCE,))
    dimensions = {**first.dimensions, SEQUENCE: Dimension(1, None, decoder.context)}
    return Signature((*first.inputs, tokens), (TensorSpec("logits", "float32", (SEQUENCE, vocabulary)),), dimensions)


def _finish(source: Source, decoder: Decoder, audio: Audio | None, job: Job, built: Archive) -> Archive:
    interface, texts, parts = decoder.interface, _from_files(decoder, audio, job.options) or _made_up(decoder), {}
    if encoder := decoder.encoder:
        feeds = [with_mask({encoder.input: each[encoder.input]}, encoder.mask) for each in texts]
        options = replace(job.options, inputs=feeds, calibration=None, keep_float=(), dump=None, audio=None)
        parts[ENCODER] = build_alone(job, ENCODER, encoder.source, job.target, job.settings, options)
    whole = in_a_loop(source, decoder)
    vocabulary = oracles(whole)[ONNX_RUNTIME](_made_up(decoder)[-1])["logits"].shape[-1]
    if vocabulary < decoder.vocabulary:
        raise OptionError(f"the tokenizer has {decoder.vocabulary} tokens, and the model scores only {vocabulary}")
    sizes = [each.heads * each.depth * np.dtype(each.dtype).itemsize for each in interface.cache if not each.is_cross]
    record = asdict(interface) | {"cache": list(map(asdict, interface.cache))}
    files, details = stored(decoder, page_bytes=PAGE_TOKENS * sum(sizes), interface=record)
    main = Program(RUNTIME, _signature(decoder, vocabulary), (Variant({}, details, {name: name for name in files}),))
    entries = {**built.entries, **files}
    manifest = replace(
        built.manifest,
        programs={MAIN: main},
        entries={**built.manifest.entries, **describe_entries(files)},
        source=built.manifest.source | {"sha256": whole.sha256, "size": whole.size},
    )
    archive = with_programs(Archive(built.path, manifest, entries), parts)
    programs = {**archive.manifest.programs, STEP: built.manifest.programs[MAIN]}
    archive = replace(archive, manifest=replace(archive.manifest, programs=programs))
    if job.options.verify and not job.target.obstacle():
        with step("checking the loop over tokens", job.progress):
            _check_loop(archive, whole, texts, job)
    return archive


def _check_loop(archive: Archive, source: Source, texts: list[Feeds], job: Job) -> None:
    """Each call has been checked. This shows that a prompt may be cut into several."""
    baseline = take_baseline(source, job.prepared.graph, archive.signature, texts)
    if mismatch := verify_archive(archive, baseline, job.options.max_error, bool(job.target.precision.rules)).mismatch:
        raise MismatchError(f"{mismatch}\nNothing was written. A model that is not causal cannot have a KV cache.")
