"""Starts the processor of an artifact."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from ..artifact import Archive
from ..errors import ArtifactError
from ..runners import Call, LoadOptions, for_any_shapes, install_advice
from ..self_check import start_checked
from . import Processor
from .audio import audio_processor
from .rows import GPU_TOKENS, TOKENS_PER_THREAD


def start_processor(archive: Archive, options: LoadOptions) -> Processor:
    record, signature = archive.manifest.processor or {}, archive.signature
    if "audio" in record:  # it never mixes lengths, since a convolution sees padding whatever a mask says
        return audio_processor(record["audio"], signature, _programs(archive, options))
    try:
        from .text import text_processor
    except ImportError as error:
        raise ArtifactError(
            f"text needs a package that cannot be imported: {error}. {install_advice('text')}"
        ) from error
    processor = text_processor(record["text"], stored_tokenizer(archive), signature, options.threads)
    # A GPU gains more from a large batch than it loses to padding. On the left, padding would move the positions.
    is_gpu, batching = "gpus" in archive.requires, processor.batching
    is_masked = any(spec.name == "attention_mask" for spec in signature.inputs) and not batching.pads_left
    mixes = is_masked and (is_gpu or "padding" in archive.details)
    room = GPU_TOKENS if is_gpu else TOKENS_PER_THREAD * options.threads
    return replace(processor, batching=replace(batching, mixes_lengths=mixes, most_elements=room))


def stored_tokenizer(archive: Archive) -> str:
    assert archive.manifest.processor
    return archive.entries[archive.manifest.processor["text"]["entry"]].tobytes().decode()


def _programs(archive: Archive, options: LoadOptions) -> Callable[[str], Call]:
    """Each starts when it is first needed. It runs on the CPU, wherever the model does."""
    own = LoadOptions(options.threads, self_check=options.self_check)
    return cache(lambda name: for_any_shapes(start_checked(replace(archive, program=name), own)))
