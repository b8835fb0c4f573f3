"""Gathers what a build knows of a decoder from its graph, its tokenizer, its folder and the flags; and stores that."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from tokenizers import Tokenizer

from ilc.checking.oracles import RUNTIME, Refusal, oracles
from ilc.folders.generation import Generating
from ilc.folders.settings import required_inputs
from ilc.passes.generation.decoder import DEFAULT_CONTEXT, MAX_CONTEXT, Decoder, Encoder
from ilc.passes.generation.interface import read_interface
from ilc.passes.onnx_io.source import Source, read_source
from ilc.passes.prepost.audio import Audio
from ilc.pipeline.options import Options
from ilc.processors.text import read_tokenizer
from ilc.runtime.artifact import Archive, Bytes, as_entry
from ilc.runtime.errors import ModelError, OptionError, UnsupportedError, some
from ilc.runtime.generation.decoder import TEMPLATE, TOKENIZER
from ilc.runtime.generation.interface import ENCODED, MASK, TOKENS, with_mask
from ilc.runtime.manifest import Json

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
# Each position is evaluated while compiling, with a mask of its own length. So a longer context has to be asked for.
LONGEST_UNASKED = 8192
_ORDINARY = "With --plain, each of its files compiles as an ordinary model."


def read_decoder(source: Source, options: Options, folder: Generating) -> Decoder:
    path, context = Path(options.tokenizer or ""), options.context
    tokenizer, interface = read_tokenizer(path), read_interface(source)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if context is not None and not 2 <= context <= MAX_CONTEXT:
        raise OptionError(f"--context takes from 2 to {MAX_CONTEXT} tokens, not {context}")
    encoder, settings = None, dict(folder.settings)
    if ENCODED in interface.inputs:
        if not folder.encoder or folder.start is None:
            lacking = "a decoder_start_token_id in its settings" if folder.encoder else "encoder_model.onnx beside it"
            raise OptionError(f"{source.name} follows an encoder. Compile its whole folder, with {lacking}")
        encoder = _read_encoder(folder.encoder, options.audio, folder.source_tokens or DEFAULT_CONTEXT)
        if bool(encoder.features) != ("speech" in settings):
            raise UnsupportedError(f"generation_config.json does not say how a transcript begins. {_ORDINARY}")
        settings["source"] = _source_record(encoder) | {"start": [folder.start]}
    size = _size(tokenizer)
    _check_tokens(settings, size)
    return Decoder(
        interface,
        tokenizer.to_str(),
        size,
        _end_tokens(tokenizer, options, folder),
        context or min(folder.context or DEFAULT_CONTEXT, LONGEST_UNASKED),
        context is not None,
        encoder,
        folder.template,
        settings,
    )


def _end_tokens(tokenizer: Tokenizer, options: Options, folder: Generating) -> dict[str, int]:
    vocabulary, added = tokenizer.get_vocab(), tokenizer.get_added_tokens_decoder().values()
    if strangers := [text for text in options.end_tokens if text not in vocabulary]:
        raise OptionError(f"--end-token {strangers[0]!r} is not a token of {options.tokenizer}")
    # Some folders name only the end of a document, and leave the end of a turn to the tokenizer's settings.
    own = [*(text for text, number in vocabulary.items() if number in folder.ends)]
    own += filter(vocabulary.__contains__, [folder.settings.get("template_variables", {}).get("eos_token")])
    ends = options.end_tokens or own or [token.content for token in added if token.content in _END_TOKENS]
    return {text: vocabulary[text] for text in sorted(ends, key=vocabulary.__getitem__)}


def _check_tokens(settings: Mapping[str, Any], size: int) -> None:
    sampling, speech = settings.get("sampling", {}), settings.get("speech", {})
    named = [x for key in ("suppress_tokens", "begin_suppress_tokens") for x in sampling.get(key, ())]
    named += [sampling.get("forced_start", 0), sampling.get("forced_end", 0), speech.get("no_timestamps", 0)]
    named += [*settings.get("source", {}).get("start", ()), *speech.get("languages", {}).values()]
    if strangers := [str(each) for each in named if not 0 <= each < size]:
        raise ModelError(f"the folder's settings name the tokens {some(strangers)}, and its tokenizer has {size}")


def _read_encoder(path: Path, audio: Mapping[str, Any] | None, most_tokens: int) -> Encoder:
    """One run shows the shape of its output, whatever its operators."""
    source = read_source(path)
    graph = source.model.graph
    types = {x.name: onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type).name for x in graph.input}
    name, *others = [each for each in required_inputs(graph) if each != MASK] or [MASK]
    features: tuple[int, ...] = ()
    if name != TOKENS and (audio or {}).get("features") == "log-mel":
        own = Audio(**(audio or {}))
        features = (1, own.mels, own.frames)
    if others or not (name == TOKENS or (features and MASK not in types)):
        raise UnsupportedError(f"{path.name} takes {some(types)}, and not text or a log-mel spectrogram. {_ORDINARY}")
    try:
        outputs = oracles(source)[RUNTIME](
            with_mask({name: np.zeros(features or (1, 3), types[name])}, types.get(MASK))
        )
    except Refusal as refusal:
        raise ModelError(f"{path.name} does not run: {refusal}") from refusal
    output = "last_hidden_state" if "last_hidden_state" in outputs else next(iter(outputs))
    if (shape := outputs[output].shape)[3:] or len(shape) < 3 or not (features or shape[1] == 3):
        raise UnsupportedError(f"{path.name} gives {list(shape)}, and not a row for each token. {_ORDINARY}")
    positions = shape[1] if features else None
    return Encoder(source, name, types[name], types.get(MASK), output, shape[2], features, positions, most_tokens)


def _source_record(encoder: Encoder) -> Json:
    fields = ("mask", "output", "positions", "most_tokens")
    return {"file": encoder.source.name} | {name: getattr(encoder, name) for name in fields}


def _size(tokenizer: Tokenizer) -> int:
    return int(max(tokenizer.get_vocab().values(), default=-1)) + 1


def stored(decoder: Decoder, **more: Any) -> tuple[dict[str, Bytes], Json]:
    """The files and the details of the artifact's main program."""
    texts = {TOKENIZER: decoder.tokenizer, TEMPLATE: decoder.template}
    described = {"context": decoder.context, "context_limit": None, "end_tokens": dict(decoder.end_tokens)}
    files = {name: as_entry(text.encode()) for name, text in texts.items() if text}
    return files, {"decoder": described | {**decoder.settings} | more}


def stored_decoder(source: Source, archive: Archive) -> Decoder:
    text, described = archive.files[TOKENIZER].tobytes().decode(), archive.details["decoder"]
    size, own = _size(Tokenizer.from_str(text)), described.get("source")
    decoder = Decoder(read_interface(source), text, size, described["end_tokens"], described["context"], True)
    if not own:
        return decoder
    encoder = _read_encoder(source.folder / own["file"], archive.manifest.options.get("audio"), own["most_tokens"])
    return replace(decoder, encoder=encoder, settings=described)
