"""OpenAI's routes, with OpenAI's client as the judge of the protocol."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import openai
import pytest
import soundfile
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import ilc
from ilc.runtime.errors import DeviceError
from ilc.runtime.generation.pages import PagedCache
from tests.building import i64, ilc_
from tests.folders import WORDS, write_folder
from tests.serving.clients import fetch, openai_client, served, soon

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def client(models):
    with served(models, tokens=2000) as port, openai_client(port) as client:
        yield client


def strictly(kind, answer):
    """The client itself takes whatever comes."""
    return kind.model_validate(answer.to_dict(), strict=True)


def test_models(client):
    assert [each.id for each in client.models.list()] == ["e", "lm"] and client.models.retrieve("lm").id == "lm"
    for ask in (client.models.retrieve, lambda name: client.embeddings.create(model=name, input="a")):
        with pytest.raises(openai.NotFoundError, match="other"):
            ask("other")


@pytest.mark.parametrize("how", [{}, {"encoding_format": "float", "dimensions": 16, "user": "someone"}])
def test_embeddings(client, models, how):
    for texts, tokens in (("the cat", 4), (["a dog sat", "über", "the mat"], 12)):
        found = strictly(CreateEmbeddingResponse, client.embeddings.create(model="e", input=texts, **how))
        np.testing.assert_array_equal([x.embedding for x in found.data], models["e"].run({"text": texts})["embedding"])
        assert [x.index for x in found.data] == [*range(len(found.data))] and found.usage.total_tokens == tokens


def test_concurrent_embeddings_are_each_their_own(g, client, models):
    texts = [" ".join(g.rng.choice(WORDS[4:], g.rng.integers(1, 7))) for _ in range(200)]
    with ThreadPoolExecutor(16) as callers:
        found = list(callers.map(lambda text: client.embeddings.create(model="e", input=text).data[0].embedding, texts))
    np.testing.assert_allclose(found, models["e"].run({"text": texts})["embedding"], 1e-5, 1e-6)


def test_completions(client, models):
    complete, prompts = partial(client.completions.create, model="lm", seed=3, temperature=1), ["Monday", "May"]
    streams = [models["lm"].generate(x, seed=seed, temperature=1, max_tokens=16) for x in prompts for seed in (3, 4)]
    wanted, found = list(map("".join, streams)), strictly(Completion, complete(prompt=prompts, n=2))
    assert [(x.index, x.text, x.finish_reason) for x in found.choices] == [(*x, "length") for x in enumerate(wanted)]
    assert (found.usage.prompt_tokens, found.usage.completion_tokens) == (9, 64)
    assert complete(prompt=list(streams[0].prompt_tokens)).choices[0].text == wanted[0]

    *chunks, last = complete(prompt=prompts, n=2, stream=True, stream_options={"include_usage": True})
    pieces = [each for chunk in chunks for each in chunk.choices]
    assert ["".join(x.text for x in pieces if x.index == n) for n in range(4)] == wanted
    assert (last.choices, last.usage) == ([], found.usage)

    stop = next(letter for letter in wanted[0] if letter.isascii())
    (cut,) = complete(prompt="Monday", stop=stop).choices
    assert (cut.text, cut.finish_reason) == (wanted[0].partition(stop)[0], "stop")
    "".join(stream := models["lm"].generate("Monday", max_tokens=3, temperature=0, logprobs=2))
    logprobs = complete(prompt="Monday", max_tokens=3, temperature=0, logprobs=2).choices[0].logprobs
    assert logprobs.token_logprobs == [each[token] for each, token in zip(stream.logprobs, stream.tokens, strict=True)]


def test_chat(client, models):
    chat = partial(client.chat.completions.create, model="lm", max_completion_tokens=12, logprobs=True, top_logprobs=3)
    wanted = "".join(stream := models["lm"].chat(HELLO, max_tokens=12, logprobs=3))
    found = strictly(ChatCompletion, chat(messages=HELLO))
    assert (found.choices[0].message.content, found.choices[0].finish_reason) == (wanted, "length")
    assert (found.usage.prompt_tokens, found.usage.completion_tokens) == (len(stream.prompt_tokens), 12)
    reported = [[each.logprob for each in token.top_logprobs] for token in found.choices[0].logprobs.content]
    assert reported == [sorted(each.values(), reverse=True) for each in stream.logprobs]

    with client.chat.completions.stream(**chat.keywords, messages=HELLO, stream_options={"include_usage": True}) as own:
        assert all(strictly(ChatCompletionChunk, each.chunk) for each in own if each.type == "chunk")
        (joined,) = own.current_completion_snapshot.choices
        assert (joined.message.role, joined.message.content) == ("assistant", wanted)
        assert joined.logprobs.to_dict() == found.choices[0].logprobs.to_dict()
        assert own.current_completion_snapshot.usage == found.usage

    parts = [{"type": "text", "text": each} for each in "ab"]
    sent = [{"role": "developer", "content": parts}, *HELLO, found.choices[0].message.model_dump(), *HELLO]
    plain = [{"role": "system", "content": "a\nb"}, *HELLO, {"role": "assistant", "content": wanted}, *HELLO]
    assert chat(messages=sent).choices[0].message.content == "".join(models["lm"].chat(plain, max_tokens=12))
    assert client.chat.completions.create(model="lm", messages=HELLO).usage.total_tokens == 150, "the context"


def test_what_cannot_be_honoured_is_refused(client):
    chat = partial(client.chat.completions.create, model="lm", messages=HELLO)
    complete = partial(client.completions.create, model="lm", prompt="a")
    embed = partial(client.embeddings.create, model="e", input="a")
    photo = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    for ask, wrong, cause in (
        (embed, {"input": []}, "needs 'input'"),
        (embed, {"input": [[1, 2]]}, "token numbers"),
        (embed, {"dimensions": 8}, "or give 16"),
        (embed, {"encoding_format": "int8"}, "'float' or 'base64'"),
        (embed, {"model": "lm"}, "gives no embedding"),
        (chat, {"model": "e"}, "does not generate"),
        (chat, {"messages": photo}, "takes only text"),
        (chat, {"messages": [{"role": "cat", "content": ""}]}, "has the role"),
        (chat, {"messages": [5]}, "one or more dicts"),
        (chat, {"tools": [{"type": "function", "function": {"name": "f"}}]}, "does not offer 'tools'"),
        (chat, {"response_format": {"type": "json_object"}}, "does not offer"),
        (chat, {"max_tokens": 10**12, "stream": True}, "context of 150"),
        (chat, {"extra_body": {"temprature": 1}}, "no parameter 'temprature'"),
        (chat, {"top_logprobs": 2}, "needs logprobs"),
        (complete, {"prompt": None}, "a prompt is"),
        (complete, {"prompt": ["a", ""]}, "empty"),
        (complete, {"n": 0}, "from 1 to 128"),
        (complete, {"top_p": 2}, "top_p"),
        (complete, {"echo": True}, "does not offer"),
        (partial(client.audio.transcriptions.create, model="e"), {"file": b"RIFF"}, "does not transcribe"),
    ):
        with pytest.raises(openai.BadRequestError, match=cause) as raised:
            ask(**wrong)
        assert raised.value.type == "invalid_request_error"
    for ask in (partial(complete, n=100, max_tokens=100), partial(embed, input=["a cat"] * 501)):
        with pytest.raises(openai.APIStatusError, match=r"413.*--max-request-tokens"):
            ask()
    assert "multipart" in fetch(client.base_url.port, "/v1/audio/transcriptions", {})[1]["error"]["message"]
    assert fetch(client.base_url.port, "/v1/embeddings", {"input": "a"})[1]["model"] == "e", "the only one that fits"


def test_a_failure_in_a_stream_reaches_the_client(client, models, monkeypatch):
    steps, step = iter(range(8)), PagedCache.step

    def failing(*arguments):
        if next(steps, None) is None:
            raise DeviceError("the GPU has failed")
        return step(*arguments)

    monkeypatch.setattr(PagedCache, "step", failing)
    with pytest.raises(openai.APIError, match="the GPU has failed"):
        list(client.chat.completions.create(model="lm", messages=HELLO, stream=True))
    with pytest.raises(openai.InternalServerError, match="the GPU has failed"):
        client.chat.completions.create(model="lm", messages=HELLO)
    soon(lambda: models["lm"].kv_bytes == 0)


def test_a_model_trained_with_ctc_transcribes(g):
    frames = g.Conv(
        g.Unsqueeze(g.input("input_values", g.rand(1, 800), ["batch", "samples"]), i64([1])),
        g.rand(4, 1, 80),
        strides=[80],
    )
    g.output(g.Transpose(frames, perm=[0, 2, 1], out="logits"), dims=["batch", "frames", 4])
    files = {
        "config.json": {"architectures": ["Wav2Vec2ForCTC"], "pad_token_id": 0},
        "preprocessor_config.json": {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "sampling_rate": 16000},
        "vocab.json": {"<pad>": 0, "|": 1, "A": 2, "B": 3},
    }
    path = ilc.compile(write_folder(g, files), "ort-cpu").path
    soundfile.write(file := Path("a.flac"), g.rand(4000, 2, scale=0.2), 8000)
    with served(ilc.load(path)) as port, openai_client(port) as client:
        found = client.audio.transcriptions.create(model="m", file=file).text
    assert "A" in found and ilc_("run", path, file).split(maxsplit=1)[1].strip() == found
