"""The front end for a model that generates text. A target either pages its cache, or runs it as it was exported."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ilc.folders.generation import Generating
from ilc.generation import exported, paged
from ilc.generation.description import LONGEST_UNASKED, read_decoder, stored_decoder
from ilc.generation.samples import encoder_signature, own_texts
from ilc.generation.token_loop import in_a_loop
from ilc.passes.generation.decoder import Decoder, load_step
from ilc.passes.onnx_io.source import Source
from ilc.passes.prepost.audio import Audio
from ilc.pipeline.job import Job
from ilc.pipeline.options import Options
from ilc.pipeline.prepare import ForTarget, FrontEnd
from ilc.processors.front_end import Processors, with_processors
from ilc.runtime.artifact import Archive
from ilc.runtime.errors import OptionError
from ilc.targets.target import Target


def for_options(source: Source, options: Options, folder: Generating) -> ForTarget:
    decoder = read_decoder(source, options, folder)
    has_audio = bool(decoder.encoder and decoder.encoder.features)
    refused = options.dims, options.shapes, options.postprocess, options.audio and not has_audio, options.max_length
    if any(refused) or options.preprocess is not None:
        raise OptionError(
            "--dim, --shape, --max-length, preprocessing and postprocessing do not go with --tokenizer for a decoder; "
            "--context sets the length"
        )
    audio = Audio(**options.audio) if has_audio and options.audio else None
    is_cut = not options.context and (folder.context or 0) > LONGEST_UNASKED
    notes = [f"the model was trained on a context of {folder.context} tokens, which --context can ask for"] * is_cut
    if folder.context and (options.context or 0) > folder.context:
        notes.append(f"WARNING: the folder gives a context of {folder.context} tokens, so a longer text may go wrong")

    def finish(own: Callable[[Job, Archive], Archive], job: Job, archive: Archive) -> Archive:
        archive = own(job, archive)
        archive = replace(archive, manifest=replace(archive.manifest, notes=archive.manifest.notes + notes))
        return with_processors(Processors(audio=audio), encoder_signature(decoder), job, archive) if audio else archive

    def for_target(target: Target) -> tuple[FrontEnd, Target]:
        if not (target.page_lanes or target.keeps_tensors):
            raise OptionError(f"the target {target.name} does not generate text; use a cpu or cuda target, or ort-cpu")
        front_end, target = for_paging(target) if target.page_lanes else (as_exported, target)
        return replace(front_end, finish=partial(finish, front_end.finish)), target

    for_paging, as_exported = paged.front_end(source, decoder, audio), exported.front_end(source, decoder, audio)
    return for_target


def for_artifact(source: Source, archive: Archive) -> FrontEnd:
    decoder: Decoder = stored_decoder(source, archive)
    front_end = FrontEnd(in_a_loop(source, decoder))
    if "interface" not in archive.details["decoder"]:
        front_end = replace(front_end, load=lambda source, dims, shapes, *rest: load_step(source, decoder, *rest))
    return (
        front_end if decoder.encoder else replace(front_end, own_samples=partial(own_texts, count=paged.CHECKED_TEXTS))
    )
