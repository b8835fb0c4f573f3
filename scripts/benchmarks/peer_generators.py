"""transformers, onnxruntime-genai and CTranslate2, in an environment of their own. Each line of input is one call."""

import json
import os
import sys
import time
from functools import cache
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np
import onnxruntime_genai as genai
import soundfile
import soxr
import torch
import transformers

WORK = Path(sys.argv[1])


@cache
def _theirs(repository: str) -> tuple[Any, Any]:
    loader = transformers.AutoModelForSpeechSeq2Seq if "whisper" in repository else transformers.AutoModelForSeq2SeqLM
    return transformers.AutoProcessor.from_pretrained(repository), loader.from_pretrained(
        repository, dtype=torch.float32
    )


def _sound(path: str) -> Any:
    samples, rate = soundfile.read(path, dtype="float32")
    return soxr.resample(samples, rate, 16000)


def answer(repository: str, given: str, beams: int) -> list[int]:
    """The tokens that are text. A recording is at 16 kHz already, so that no resampler plays a part."""
    processor, model = _theirs(repository)
    if "whisper" in repository:
        feeds, tokenizer = processor(_sound(given), sampling_rate=16000, return_tensors="pt"), processor.tokenizer
    else:
        feeds, tokenizer = processor(given, return_tensors="pt"), processor
    tokens = model.generate(**feeds, num_beams=beams, max_new_tokens=100)[0].tolist()
    return [token for token in tokens if token not in tokenizer.all_special_ids]


def prompt(repository: str, template: str | None, messages: Any) -> list[Any] | None:
    """Its text and its tokens, unless the template refuses."""
    tokenizer = cache(transformers.AutoTokenizer.from_pretrained)(repository)
    try:
        text = tokenizer.apply_chat_template(
            messages, chat_template=template, tokenize=False, add_generation_prompt=True
        )
    except Exception:
        return None
    return [text, tokenizer.encode(text, add_special_tokens=False)]


@cache
def _genai(folder: str, threads: int) -> Any:
    config = genai.Config(folder)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    return genai.Model(config)


def genai_arrivals(folder: str, threads: int, tokens: list[int], count: int) -> list[float]:
    """The seconds after which each token comes."""
    settings = genai.GeneratorParams(model := _genai(folder, threads))
    settings.set_search_options(do_sample=False, max_length=len(tokens) + count, min_length=len(tokens) + count)
    generator, start, times = genai.Generator(model, settings), time.perf_counter(), []
    generator.append_tokens(np.array(tokens))
    while not generator.is_done():
        generator.generate_next_token()
        times.append(time.perf_counter() - start)
    return times


@cache
def _converted(repository: str, threads: int) -> Any:
    if not (folder := WORK / repository).exists():
        ctranslate2.converters.TransformersConverter(repository).convert(str(folder), quantization="int8")
    loader = ctranslate2.models.Whisper if "whisper" in repository else ctranslate2.Translator
    torch.set_num_threads(threads)
    return loader(str(folder), compute_type="int8", intra_threads=threads)


def ctranslate2_texts(repository: str, threads: int, inputs: list[str], beams: int) -> list[Any]:
    """The seconds for all, one at a time, and the texts."""
    model, processor, texts = _converted(repository, threads), _theirs(repository)[0], []
    torch.set_num_threads(threads)
    start = time.perf_counter()
    for each in inputs:
        if "whisper" in repository:
            features = ctranslate2.StorageView.from_array(
                processor(_sound(each), sampling_rate=16000, return_tensors="np").input_features
            )
            opening = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
            tokens = model.generate(features, [opening], beam_size=beams)[0].sequences_ids[0]
        else:
            source = processor.convert_ids_to_tokens(processor.encode(each))
            found = model.translate_batch([source], beam_size=beams, max_decoding_length=100)
            tokens = processor.convert_tokens_to_ids(found[0].hypotheses[0])
        texts.append(processor.decode(tokens, skip_special_tokens=True))
    return [time.perf_counter() - start, texts]


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the libraries log to standard output
    genai.disable_telemetry_events()
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        result = globals()[name](*arguments)
        time.sleep(0.3 * name.startswith(("genai", "ctranslate2")))  # for its threads to stop spinning
        print(json.dumps(result), file=replies, flush=True)


if __name__ == "__main__":
    main()
