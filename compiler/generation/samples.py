"""Texts to calibrate and check a decoder on, and what its encoder reads for them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from ilc.data.items import Takes, evenly_spaced, items_in, naming
from ilc.passes.generation.decoder import SEQUENCE, Decoder
from ilc.passes.prepost.audio import Audio
from ilc.processors.audio import audio_record, on_onnx_runtime
from ilc.runtime.artifact import Archive
from ilc.runtime.errors import InputError
from ilc.runtime.generation.decoder import DEFAULT_KV_MEMORY, Asked
from ilc.runtime.generation.interface import DECODER_TOKENS, TOKENS
from ilc.runtime.generation.requests import PAGE_TOKENS, STEP_TOKENS, Request, pages_for
from ilc.runtime.generation.sampling import Sampling
from ilc.runtime.generation.scheduler import Scheduler
from ilc.runtime.generation.speech import opening_of
from ilc.runtime.model import Model, checked_threads, decoder_of
from ilc.runtime.processors import TEXT
from ilc.runtime.processors.audio import audio_processor
from ilc.runtime.runners import LoadOptions
from ilc.runtime.signature import Feeds, Signature, TensorSpec

# Samples are long enough to take two steps, and several pages.
_SAMPLE_TOKENS = STEP_TOKENS + PAGE_TOKENS + 5
_SOURCE_TOKENS = (2 * PAGE_TOKENS + 7, 3)
_MOST_SAMPLES, _MOST_SOURCES = 128, 32


def random_samples(decoder: Decoder, signature: Signature) -> list[Feeds]:
    random, context = np.random.default_rng(0), signature.dimensions[SEQUENCE].max
    texts = [random.integers(0, decoder.vocabulary, min(length, context)) for length in (_SAMPLE_TOKENS, 7)]
    if not (encoder := decoder.encoder):
        return [{TOKENS: each} for each in texts]
    sources = (
        random.normal(0, 0.4, encoder.features)
        if encoder.features
        else random.integers(0, decoder.vocabulary, (1, min(length, encoder.most_tokens)))
        for length in _SOURCE_TOKENS
    )
    return [{encoder.input: x.astype(encoder.dtype), DECODER_TOKENS: y} for x, y in zip(sources, texts, strict=True)]


def _opened(archive: Archive, source_length: int = 0) -> Model:
    least = archive.details["decoder"]["page_bytes"] * (pages_for(_SAMPLE_TOKENS) + pages_for(source_length))
    return Model(archive, LoadOptions(checked_threads(None), kv_memory=max(DEFAULT_KV_MEMORY, least)))


def _finished(scheduler: Scheduler, requests: Sequence[Request]) -> list[Any]:
    for request in requests:
        scheduler.submit(request)
    for request in requests:
        scheduler.wait_for(request, request.length)
    return [np.array(request.tokens) for request in requests]


def own_texts(archive: Archive, count: int) -> list[Feeds]:
    """What a build of the model writes by itself, each from a token drawn at random."""
    with _opened(archive) as model:
        decoder, random, requests = decoder_of(model), np.random.default_rng(0), []
        start, length = decoder.tokenizer.encode("").ids[:1], min(_SAMPLE_TOKENS, decoder.context)
        for seed, first in enumerate(random.integers(0, decoder.tokenizer.get_vocab_size(), count).tolist()):
            prompt = [*start, first][: length - 1]
            requests.append(decoder.request(prompt, Asked(Sampling(seed=seed), length - len(prompt), ends=False))[0])
        return [{TOKENS: each} for each in _finished(decoder.scheduler, requests)]


def with_answers(archive: Archive, sources: Sequence[Feeds]) -> list[Feeds]:
    """Each with what a build of the model makes of it."""
    own = archive.details["decoder"]["source"]
    with _opened(archive, own["positions"] or own["most_tokens"]) as model:
        decoder = decoder_of(model)
        speech = decoder.described.get("speech")
        opening = [*opening_of(speech, None, None), [speech["no_timestamps"]]] if speech else []
        asked = decoder.asked({"temperature": 0, "beams": 1}, min(_SAMPLE_TOKENS, decoder.context) - len(opening) - 1)
        requests = [decoder.request(own["start"], asked, each, opening)[0] for each in sources]
        return [{**x, DECODER_TOKENS: y} for x, y in zip(sources, _finished(decoder.scheduler, requests), strict=True)]


def encoder_signature(decoder: Decoder) -> Signature:
    encoder = decoder.encoder
    assert encoder
    shape = encoder.features or (1, str(encoder.length))
    return Signature((TensorSpec(encoder.input, encoder.dtype, shape),), (), encoder.dimensions)


def sources_in(data: object, decoder: Decoder, audio: Audio | None) -> list[Feeds] | None:
    """From lines of text or from recordings. None for other data."""
    signature, encoder = encoder_signature(decoder), decoder.encoder
    record = {"audio": audio_record(audio, signature)} if audio else {"text": {}}
    items = items_in(Path(data), Takes(signature, record, True)) if isinstance(data, str | os.PathLike) else None
    if not (items and encoder):
        return None
    processor = audio and audio_processor(record["audio"], signature, on_onnx_runtime(audio))
    tokenizer, sources = Tokenizer.from_str(decoder.tokenizer), list[Feeds]()
    tokenizer.enable_truncation(encoder.most_tokens)
    for item in evenly_spaced(items, _MOST_SOURCES):
        feeds = item.read()
        with naming(item.name):
            sources.append(
                processor.tensors(feeds)
                if processor
                else {TOKENS: np.array([tokenizer.encode(feeds[TEXT]).ids], encoder.dtype)}
            )
    return sources


def passages_in(data: object, decoder: Decoder, context: int) -> list[Feeds] | None:
    """A text file is cut into samples, spread over its length. None for other data."""
    if not (isinstance(data, str | os.PathLike) and Path(data).suffix.lower() in (".txt", ".md")):
        return None
    try:
        text = Path(data).read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {data}: {error.strerror}") from error
    except UnicodeError as error:
        raise InputError(f"{data} is not UTF-8; save it in that encoding") from error
    tokenizer, characters = Tokenizer.from_str(decoder.tokenizer), 5 * _SAMPLE_TOKENS
    starts = range(0, len(text), max(characters, -(-len(text) // _MOST_SAMPLES)))
    parts = (tokenizer.encode(text[start : start + characters]).ids[:context] for start in starts)
    if not (samples := [{TOKENS: np.array(tokens)} for tokens in parts if tokens]):
        raise InputError(f"{data} holds no text")
    return [*samples]
