"""Chooses the front end for a model. A new kind of model is named here, and nowhere else in the pipeline."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ilc.folders.audio import audio_settings, ctc_alphabet, voice_inputs
from ilc.folders.generation import Generating, generation_settings
from ilc.folders.heads import head_settings
from ilc.folders.images import image_settings
from ilc.folders.settings import Reading, declared_shape, required_inputs
from ilc.folders.text import text_settings, tokenizer_of
from ilc.generation import front_end as generation
from ilc.passes.onnx_io.source import Source
from ilc.passes.prepost.audio import Audio
from ilc.passes.prepost.images import Image, preprocessing
from ilc.pipeline.job import Job
from ilc.pipeline.options import Options
from ilc.pipeline.prepare import ForTarget, FrontEnd, frozen
from ilc.processors import front_end as processing
from ilc.processors.text import read_tokenizer, takes_tokens
from ilc.runtime.artifact import Archive
from ilc.runtime.errors import OptionError, some
from ilc.runtime.generation.decoder import RUNTIME
from ilc.runtime.generation.interface import ENCODED
from ilc.targets.target import Target


def for_options(source: Source, options: Options) -> tuple[ForTarget, dict[str, Any]]:
    """And the options that the model's own files change."""
    if not options.folder or options.plain:
        return _for_settings(source, options, None), {}
    reading = Reading(options.folder, source.model.graph)
    changes = _from_folder(reading, options)
    try:
        own = _for_settings(source, replace(options, **changes), reading)
    except OptionError as error:
        taken = f"\nSettings came from {some(reading.taken)}. Flags override them, and --plain takes none."
        raise OptionError(f"{error}{taken * bool(reading.taken)}") from error

    def for_target(target: Target) -> tuple[FrontEnd, Target]:
        front_end, target = own(target)
        return replace(front_end, finish=partial(_with_account, front_end, reading)), target

    return for_target, changes


def for_artifact(source: Source, archive: Archive) -> FrontEnd:
    """The one that built it."""
    if archive.runtime == RUNTIME:
        return generation.for_artifact(source, archive)
    return FrontEnd(_taking_photos(source, archive.manifest.options.get("preprocess")))


def _from_folder(reading: Reading, options: Options) -> dict[str, Any]:
    """The options that change. Those that are left have no folder, since they lack nothing of it."""
    inputs, tokenizer = reading.inputs, options.tokenizer
    has_cache = any(name.startswith("past") for name in inputs)
    if tokenizer is None and "input_ids" in inputs:
        tokenizer = tokenizer_of(reading, takes_tokens(inputs) or has_cache)
    if tokenizer and has_cache:
        audio = audio_settings(reading, options.audio, is_decoder=True) if ENCODED in inputs else options.audio
        return {"tokenizer": tokenizer, "audio": audio, "folder": None}
    return {
        "tokenizer": tokenizer,
        "preprocess": image_settings(reading, options.preprocess),
        "audio": audio_settings(reading, options.audio),
        "postprocess": head_settings(reading, options.postprocess),
        "folder": None,
    }


def _for_settings(source: Source, options: Options, reading: Reading | None) -> ForTarget:
    if options.tokenizer is not None and not _is_encoder(source, options, reading is not None):
        given = bool(options.context), bool(options.end_tokens)
        return generation.for_options(
            source, options, generation_settings(reading, *given) if reading else Generating()
        )
    audio, more = options.audio or {}, (ctc_alphabet(reading) | voice_inputs(reading) if reading else {})
    if "features" in audio:
        processors = processing.Processors(audio=Audio(**audio), more=more)
    else:
        processors = processing.Processors(more=more | {**audio})
    if options.tokenizer is not None:
        text = text_settings(reading, bool(options.max_length)) if reading else {}
        if options.max_length and options.max_length > (text.get("positions") or math.inf):
            raise OptionError(f"--max-length is {options.max_length}, and the model has {text['positions']} positions")
        text |= {"max_length": options.max_length} if options.max_length else {}
        processors = replace(processors, tokenizer=read_tokenizer(Path(options.tokenizer)), text=text)
    front_end = processing.front_end(_taking_photos(source, options.preprocess), processors)
    return lambda target: (front_end, target)


def _is_encoder(source: Source, options: Options, is_from_folder: bool) -> bool:
    """With --tokenizer, logits for each token of the vocabulary mean a decoder that was exported with no cache."""
    graph = source.model.graph
    if options.context or options.end_tokens or not takes_tokens(required_inputs(graph)):
        return False
    widths = [shape[2] or 0 for each in graph.output if each.name == "logits" and (shape := declared_shape(each))[2:]]
    return is_from_folder or not widths or widths[0] < read_tokenizer(Path(options.tokenizer or "")).get_vocab_size()


def _taking_photos(source: Source, settings: Mapping[str, Any] | None) -> Source:
    if settings is None:
        return source
    return replace(source, before=preprocessing(source.model.graph, Image(**frozen(settings))))


def _with_account(front_end: FrontEnd, reading: Reading, job: Job, archive: Archive) -> Archive:
    manifest = (archive := front_end.finish(job, archive)).manifest
    folder = {"name": reading.folder.name, "file": reading.folder.file, "taken": reading.taken}
    manifest = replace(manifest, source=manifest.source | {"folder": folder}, notes=reading.notes + manifest.notes)
    return replace(archive, manifest=manifest)
