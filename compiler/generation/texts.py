"""What a build needs only for a decoder: its tokenizer, and texts to calibrate and check on."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from tokenizers import Tokenizer

from ilc.passes.generation.decoder import MAX_CONTEXT, SEQUENCE, TOKENS, Decoder, read_interface
from ilc.pipeline.options import CalibrationData, PathLike
from ilc.processors.text import read_tokenizer
from ilc.runtime.artifact import Archive
from ilc.runtime.errors import InputError, OptionError
from ilc.runtime.generation.decoder import DEFAULT_KV_MEMORY, TOKENIZER
from ilc.runtime.generation.sampling import sampler
from ilc.runtime.generation.scheduler import PAGE_TOKENS, STEP_TOKENS, Request
from ilc.runtime.model import Model, checked_threads, decoder_of
from ilc.runtime.runners import LoadOptions
from ilc.runtime.signature import Feeds, Signature

# A tokenizer does not say which of its tokens end a text.
_END_TOKENS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "</s>",
    "<eos>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|end|>",
    "<end_of_turn>",
)
# Samples are long enough to take two steps, and several pages.
_SAMPLE_TOKENS = STEP_TOKENS + PAGE_TOKENS + 5
_MOST_SAMPLES = 128


def read_decoder(
    graph: onnx.GraphProto, tokenizer_path: PathLike, end_tokens: Sequence[str], context: int | None
) -> Decoder:
    path = Path(tokenizer_path)
    tokenizer = read_tokenizer(path)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    vocabulary, added = tokenizer.get_vocab(), tokenizer.get_added_tokens_decoder().values()
    if strangers := [text for text in end_tokens if text not in vocabulary]:
        raise OptionError(f"--end-token {strangers[0]!r} is not a token of {path}")
    if context is not None and not 2 <= context <= MAX_CONTEXT:
        raise OptionError(f"--context takes from 2 to {MAX_CONTEXT} tokens, not {context}")
    ends = end_tokens or [token.content for token in added if token.content in _END_TOKENS]
    size = _size(tokenizer)
    return Decoder(read_interface(graph), tokenizer.to_str(), size, {text: vocabulary[text] for text in ends}, context)


def stored_decoder(graph: onnx.GraphProto, archive: Archive) -> Decoder:
    text, described = archive.files[TOKENIZER].tobytes().decode(), archive.details["decoder"]
    size = _size(Tokenizer.from_str(text))
    return Decoder(read_interface(graph), text, size, described["end_tokens"], described["context"])


def _size(tokenizer: Tokenizer) -> int:
    return int(max(tokenizer.get_vocab().values(), default=-1)) + 1


def random_texts(decoder: Decoder, signature: Signature) -> list[Feeds]:
    random, context = np.random.default_rng(0), signature.dimensions[SEQUENCE].max
    return [{TOKENS: random.integers(0, decoder.vocabulary, min(length, context))} for length in (_SAMPLE_TOKENS, 7)]


def own_texts(archive: Archive, count: int) -> list[Feeds]:
    """What a float build of the model writes by itself, each from a token drawn at random."""
    page_bytes = archive.details["decoder"]["page_bytes"]
    room = max(DEFAULT_KV_MEMORY, page_bytes * (_SAMPLE_TOKENS // PAGE_TOKENS + 1))
    with Model(archive, LoadOptions(checked_threads(None), kv_memory=room)) as model:
        decoder, random = decoder_of(model), np.random.default_rng(0)
        start, length = decoder.tokenizer.encode("").ids[:1], min(_SAMPLE_TOKENS, decoder.context)
        firsts = random.integers(0, decoder.tokenizer.get_vocab_size(), count).tolist()
        requests = [Request([*start, x][: length - 1], length, sampler(1, None, 1, n)) for n, x in enumerate(firsts)]
        for request in requests:
            decoder.scheduler.submit(request)
        for request in requests:
            decoder.scheduler.wait_for(request, length)
    return [{TOKENS: np.array(request.tokens)} for request in requests]


def as_samples(data: CalibrationData, decoder: Decoder, context: int) -> Any:
    """A text file is cut into samples, spread over its length. Other data stays as it is."""
    if not (isinstance(data, str | os.PathLike) and Path(data).suffix.lower() in (".txt", ".md")):
        return data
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
    return samples
