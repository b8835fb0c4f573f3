"""Exports small random models with Optimum, and prints what transformers makes of them, in their environment."""

import json
import sys

import numpy as np
import torch
import transformers as tf
from optimum.exporters.onnx import onnx_export_from_model
from transformers.generation.logits_process import WhisperTimeStampLogitsProcessor

from tests.chats import MESSAGES, TEMPLATES

TEXTS = ["one", "A longer text, " * 9, "Ünïcödé and more"]
SEARCHES = [{}, {"num_beams": 3}, {"num_beams": 4, "length_penalty": 2.0, "repetition_penalty": 1.3}]
LAYERS = {
    f"{side}_{key}": x
    for side in ("encoder", "decoder")
    for key, x in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 64))
}


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 3, "tie_word_embeddings": False}
    return tf.T5ForConditionalGeneration(tf.T5Config(260, decoder_start_token_id=0, **sizes))


def bart():
    tokens = {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 1, "forced_eos_token_id": 1}
    model = tf.BartForConditionalGeneration(tf.BartConfig(260, 200, d_model=32, init_std=0.3, **tokens, **LAYERS))
    model.generation_config.update(
        forced_bos_token_id=7, min_length=5, no_repeat_ngram_size=2, _from_model_config=False
    )
    return model


def whisper():
    model = tf.WhisperForConditionalGeneration(tf.WhisperConfig(d_model=32, init_std=0.3, **LAYERS))
    model.generation_config = tf.GenerationConfig.from_pretrained("openai/whisper-tiny")
    with torch.no_grad():  # a real one writes no timestamps when it is told not to
        model.proj_out.weight[model.generation_config.no_timestamps_token_id :] *= 0.3
    return model


def answers(name):
    torch.manual_seed(0)
    model = globals()[name]().eval()
    if name == "whisper":
        processor = tf.AutoProcessor.from_pretrained("openai/whisper-tiny")
        np.save(
            "audio.npy", audio := np.random.default_rng(0).normal(0, 0.1, (2, 20000)).astype(np.float32).cumsum(1) / 50
        )
        inputs = [processor(each, sampling_rate=16000, return_tensors="pt") for each in audio]
    else:
        processor = tf.PreTrainedTokenizerFast(tokenizer_file="tokenizer.json")
        inputs = [processor(each, return_tensors="pt", return_token_type_ids=False) for each in TEXTS]
        with torch.no_grad():  # so that texts end at several lengths
            model.lm_head.weight[1] *= 2.5
    found = [[model.generate(**x, **how, max_new_tokens=40)[0].tolist() for x in inputs] for how in SEARCHES]
    task = "automatic-speech-recognition" if name == "whisper" else "text2text-generation"
    onnx_export_from_model(model, name, task=f"{task}-with-past", do_validation=False)
    processor.save_pretrained(name)
    return {"texts": TEXTS, "searches": SEARCHES, "tokens": found}


def timestamps():
    """Which tokens are left, after each of a few sequences."""
    config, found = tf.GenerationConfig(no_timestamps_token_id=9, eos_token_id=6, max_initial_timestamp_index=2), []
    rule, random = WhisperTimeStampLogitsProcessor(config, 0), np.random.default_rng(0)
    for _ in range(200):
        tokens, logits = random.choice([1, 2, 11, 13], random.integers(4)).tolist(), random.normal(0, 3, 16).tolist()
        left = rule(torch.tensor([tokens], dtype=torch.long), torch.tensor([logits]))[0].isfinite().tolist()
        found.append([tokens, logits, left])
    return found


def prompts():
    tokenizer = tf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained("smollm2")
    return {
        name: tokenizer.apply_chat_template(MESSAGES, chat_template=template, add_generation_prompt=True)
        for name, template in {"own": None, **TEMPLATES}.items()
    }


if __name__ == "__main__":
    print(
        json.dumps({name: answers(name) for name in sys.argv[1:]} | {"timestamps": timestamps(), "prompts": prompts()})
    )
