"""Small models as Optimum exports them, beside transformers. One test has them all, so that they are exported once."""

import json
import os
import subprocess
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import openai
import pytest
import soundfile
from tokenizers import Tokenizer

import ilc
from ilc.runtime.generation.chat import Chat
from ilc.runtime.generation.pages import PagedCache
from ilc.runtime.generation.speech import _pair_timestamps
from scripts.benchmarks.contenders import ROOT
from tests.building import f32, ilc_
from tests.chats import MESSAGES, TEMPLATES
from tests.compiler.test_published_folders import exported
from tests.decoders import write_tokenizer
from tests.serving.clients import openai_client, served

pytestmark = [pytest.mark.full, pytest.mark.linux]


def test_everything_is_as_in_transformers(subtests):
    exported("resnet50")
    write_tokenizer()
    command = [ROOT / ".cache/environments/pipelines/bin/python", "-m", "tests.compiler.small_exports"]
    printed = subprocess.check_output([*command, "t5", "bart", "whisper"], env=os.environ | {"PYTHONPATH": str(ROOT)})
    theirs = json.loads(printed.splitlines()[-1])
    for name, target in (("t5", "cpu"), ("t5", "ort-cpu"), ("bart", "cpu"), ("whisper", "cpu")):
        with subtests.test(f"{name} on {target}"):
            check_tokens(name, target, theirs[name])
    for check in (check_timestamps, check_prompts, check_commands, check_serving):
        with subtests.test(check.__name__):
            check(theirs)


def check_tokens(name, target, theirs):
    model = ilc.load((built := ilc.compile(name, target)).path)
    assert built.manifest["verification"]["status"] == "verified"
    inputs = [{"prompt": each} for each in theirs["texts"]]
    inputs = [{"audio": x, "sample_rate": 16000} for x in np.load("audio.npy")] if name == "whisper" else inputs
    for search, wanted in zip(theirs["searches"], theirs["tokens"], strict=True):
        how = {key.removeprefix("num_"): value for key, value in search.items()}
        streams = [model.generate(**each, **how, max_tokens=40) for each in inputs]  # they share their steps
        for stream, tokens in zip(streams, wanted, strict=True):
            "".join(stream)
            assert stream.tokens == tokens[name != "whisper" :], search
    assert model.kv_bytes == 0


def check_timestamps(theirs):
    for tokens, logits, left in theirs["timestamps"]:
        _pair_timestamps({"no_timestamps": 9, "end": 6, "latest_start": 2}, logits := f32(logits), tokens)
        assert np.isfinite(logits).tolist() == left, tokens


def check_prompts(theirs):
    tokenizer, names = (
        Tokenizer.from_file("smollm2/tokenizer.json"),
        {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"},
    )
    for name, template in {"own": Path("smollm2/chat_template.jinja").read_text("utf-8"), **TEMPLATES}.items():
        found = Chat(template, names, tokenizer, []).tokens(MESSAGES, None, lambda own, text: own.encode(text).ids)
        assert found == theirs["prompts"][name], name


def check_commands(theirs):
    soundfile.write("long.wav", np.tile(np.load("audio.npy").T, (30, 1)), 8000)
    how = "generate", "whisper.cpu.ilc", "--audio", "long.wav", "--json"
    with patch.object(PagedCache, "encode", autospec=True, side_effect=PagedCache.encode) as encode:
        whole = json.loads(ilc_(*how, "--language", "fr"))
    assert whole["text"]
    assert encode.call_count >= 3  # windows, in 75 s
    cut = json.loads(ilc_(*how, "--language", "fr", "--max-tokens", len(whole["tokens"]) - 1))
    assert (cut["tokens"], cut["finish_reason"]) == (whole["tokens"][:-1], "length")
    assert "has no language 'French'" in ilc_(*how, "--language", "French", status=1)
    assert "takes no prompt" in ilc_("generate", "whisper.cpu.ilc", "Hello", status=1)
    assert "no chat template" in ilc_("chat", "t5.cpu.ilc", status=1)
    assert "decoder_model_merged" in ilc_("compile", "t5", "--file", "decoder_with_past_model.onnx", status=1)

    Path("lines.txt").write_text("\n".join(theirs["t5"]["texts"] * 2), "utf-8")
    assert "calibrated on" in ilc_("compile", "t5", "-t", "cpu-int8", "--calib", "lines.txt")
    assert "verified" in ilc_("verify", "t5.cpu.ilc", "t5")
    assert "paged attention" in ilc_("profile", "t5.cpu.ilc", "--seconds", 0.05, "--kernels")
    assert "tokens/s" in ilc_("bench", "whisper.cpu.ilc", "--concurrency", 2, "--rounds", 1, "--max-tokens", 3)
    ilc_("export", "t5.cpu.ilc", "-o", "c")
    assert Path("c/weights.bin").exists() and Path("c/encoder/encoder.h").exists()


def check_serving(theirs):
    whisper, t5, source = ilc.load("whisper.cpu.ilc"), ilc.load("t5.cpu.ilc"), theirs["t5"]["texts"][0]
    samples, rate = soundfile.read(file := Path("long.wav"), dtype="float32")
    wanted, translated = (
        "".join(whisper.generate(audio=samples, sample_rate=rate, **how)).lstrip()
        for how in ({"language": "fr"}, {"task": "translate"})
    )
    with served({"w": whisper, "t5": t5}, request_bytes=10**8) as port, openai_client(port) as client:
        transcribe = partial(client.audio.transcriptions.create, model="w", file=file, language="fr")
        assert wanted and (found := transcribe()).text == wanted and found.usage.seconds == len(samples) / rate
        assert transcribe(response_format="text") == f"{wanted}\n"
        *deltas, last = transcribe(stream=True)
        assert "".join(each.delta for each in deltas) == last.text == wanted
        assert client.audio.translations.create(model="w", file=file).text == translated
        assert client.completions.create(model="t5", prompt=source).choices[0].text == "".join(t5.generate(source))
        for wrong, cause in (
            ({"language": "French"}, "has no language"),
            ({"response_format": "srt"}, "no timestamps"),
            ({"prompt": "Names"}, "does not offer 'prompt'"),
            ({"file": ("a.wav", b"RIFF")}, "a.wav is damaged"),
            ({"model": "t5"}, "does not transcribe"),
        ):
            with pytest.raises(openai.BadRequestError, match=cause):
                transcribe(**wrong)
    assert whisper.kv_bytes == 0
