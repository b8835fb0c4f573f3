import gc
import itertools
import linecache
import os
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

import ilc
from ilc.runtime import artifact
from ilc.runtime.generation.sampling import Decoding, Sampling, chooser
from ilc.runtime.generation.scheduler import MAX_KEPT
from ilc.runtime.generation.text import pieces, until
from ilc.runtime.machine import shortfall
from ilc.runtime.model import decoder_of
from tests.decoders import Form, build, compile_decoder, loop, write_tokenizer

PAGE = 2**16  # bytes, for 32 tokens of this model


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("decoder")):
        return compile_decoder(build(Form()), cache=False).path.absolute()


@pytest.fixture(scope="module")
def greedy():
    run = loop(build(Form()))
    return lambda prompt, count: run(prompt, count)[0]


def finished(stream):
    "".join(stream)
    return stream.tokens


def watch_steps(model):
    """The number of tokens that each sequence has, in each step."""
    cache, steps = decoder_of(model).scheduler.cache, []
    run = cache._step
    cache._step = lambda feeds: steps.append(np.bincount(feeds["sequences"]).tolist()) or run(feeds)
    return steps


def test_prompts_join_running_requests_and_change_nothing(path, greedy):
    model = ilc.load(path, 2)
    steps, prompts = watch_steps(model), [[5, 6, 7], list(range(135)), [9] * 33]
    streams = []
    for prompt in prompts:
        streams.append(model.generate(prompt, max_tokens=64, temperature=0))
        decoder_of(model).scheduler.wait_for(streams[-1]._run.request, len(prompt) + 1)
    assert list(map(finished, streams)) == [greedy(prompt, 64) for prompt in prompts]
    assert steps[:5] == [[3], [1, 127], [1, 8], [1, 1, 33], [1, 1, 1]]
    assert [each.finish_reason for each in streams] == ["length"] * 3 and model.kv_bytes == 0


def test_requests_wait_for_pages_and_start_as_soon_as_another_ends(path, greedy):
    model = ilc.load(path, kv_memory=3 * PAGE)
    steps, loads = watch_steps(model), [([1], 50), ([2], 3), ([3, 4], 5)]
    streams = [model.generate(prompt, max_tokens=count, temperature=0) for prompt, count in loads]
    assert list(map(finished, streams[::-1]))[::-1] == [greedy(*each) for each in loads]
    assert steps[:5] == [[1, 1]] * 3 + [[1, 2], [1, 1]]
    with pytest.raises(ilc.Error, match="raise kv_memory"):
        model.generate([1], max_tokens=97)
    assert len(finished(model.generate([1], temperature=0))) == 95  # by default, as many as fit


def test_the_cache_follows_the_tokens_and_is_freed_however_a_request_ends(path):
    model = ilc.load(path)
    stream = model.generate([1] * 20, max_tokens=180, temperature=0)
    assert model.kv_bytes == 0
    for length in (21, 33, 34, 100):
        decoder_of(model).scheduler.wait_for(stream._run.request, length)
        assert model.kv_bytes == -(-(length - 1) // 32) * PAGE
    del stream
    assert model.kv_bytes == 0
    for n in range(2, 2 + MAX_KEPT):  # each displaces an older one
        finished(model.generate([n] * 32, max_tokens=1))
    assert decoder_of(model).scheduler.cache.pages[:64].any(1).sum() == MAX_KEPT
    stream = model.generate("a", seed=0)
    next(stream)
    model.close()
    with pytest.raises(ilc.Error, match="closed"):
        "".join(stream)


def test_a_thousand_requests_with_cancellations_leak_no_page(path):
    model, alone = ilc.load(path, 1, kv_memory=9 * PAGE), ilc.load(path, 2)

    def request(seed, model=model, cancels=True):
        random = np.random.default_rng(seed)
        stream = model.generate(random.integers(0, 256, random.integers(1, 70)), max_tokens=8, seed=seed)
        if cancels and seed % 5 == 0:
            threading.Timer(0.001, stream.close).start()
        for _ in range(random.integers(10) if cancels else 10):
            next(stream, None)
        if seed % 2:
            stream.close()
        return stream.tokens

    with ThreadPoolExecutor(12) as callers:
        found = list(callers.map(request, range(1000)))
    for timer in (each for each in threading.enumerate() if isinstance(each, threading.Timer)):
        timer.join()
    gc.collect()
    assert model.kv_bytes == 0
    assert len(finished(model.generate([1] * 70, max_tokens=26, temperature=0, beams=2))) == 26  # it needs 8 pages
    assert len(set(map(len, found))) == 9
    assert all(found[n] == request(n, alone, False)[: len(found[n])] for n in range(0, 1000, 7))


def test_a_prompt_starts_from_the_pages_of_one_that_began_the_same(path, greedy):
    model, first = ilc.load(path), list(range(70))
    steps, second = watch_steps(model), [*first, *greedy(first, 30), 5, 6]
    for prompt, computed in ((first, 70), (second, 102 - 96), ([*first[:40], 9], 41 - 32), (first[:64], 32)):
        steps.clear()
        assert finished(model.generate(prompt, max_tokens=30, temperature=0)) == greedy(prompt, 30)
        assert (steps[0], model.kv_bytes) == ([computed], 0)
    steps.clear()
    prompts = [[7] * 130 + [n] for n in range(2)]
    streams = [model.generate(prompt, max_tokens=3, temperature=0) for prompt in prompts]
    assert list(map(finished, streams)) == [greedy(prompt, 3) for prompt in prompts]
    assert steps[:2] == [[128], [3, 3]]


def test_shared_pages_change_no_text_however_tight_the_cache(path):
    model, alone, random = ilc.load(path, kv_memory=12 * PAGE), ilc.load(path), np.random.default_rng(0)
    stems, streams = random.integers(0, 256, (3, 110)).tolist(), []
    for seed in range(150):
        prompt = [*stems[seed % 3][: random.integers(110)], *random.integers(0, 256, 2).tolist()]
        how = {"max_tokens": 6} | ({"seed": seed} if seed % 4 else {"beams": 2})
        streams.append((model.generate(prompt, **how), prompt, how))
        stream = streams[random.integers(max(len(streams) - 4, 0), len(streams))][0]
        stream.close() if seed % 7 == 0 else next(stream, None)
    for stream, prompt, how in streams:
        decoder_of(alone).scheduler._kept.clear()
        found, wanted = finished(stream), finished(alone.generate(prompt, **how))
        assert found == (wanted[: len(found)] if stream.finish_reason == "cancelled" else wanted)
    assert model.kv_bytes == 0


def logprobs_after(model, tokens):
    logits = model.run({"input_ids": np.array(tokens)})["logits"][-1].astype(float)
    return logits - np.log(np.exp(logits).sum())


def test_beams_find_the_texts_of_a_search_with_no_cache(path):
    model, prompt = ilc.load(path), list(range(29))
    beams = [(0, prompt)]
    for _ in range(8):
        scored = ((score + x, [*text, n]) for score, text in beams for n, x in enumerate(logprobs_after(model, text)))
        beams = sorted(scored, reverse=True)[:3]
    stream = model.generate(prompt, max_tokens=8, beams=3, logprobs=0)
    assert (prompt + finished(stream), stream.finish_reason, model.kv_bytes) == (beams[0][1], "length", 0)
    assert sum(x for each in stream.logprobs for x in each.values()) == pytest.approx(beams[0][0], abs=1e-3)


def test_penalties_and_log_probabilities(path):
    model, tokens = ilc.load(path), [5, 6, 7]
    how = {"repetition_penalty": 1.1, "presence_penalty": -3, "frequency_penalty": 1.2, "logprobs": 3}
    stream = model.generate(tokens, max_tokens=25, temperature=0, **how)
    for token, reported in zip(finished(stream), stream.logprobs, strict=True):
        logits, logprobs = model.run({"input_ids": np.array(tokens)})["logits"][-1], logprobs_after(model, tokens)
        assert reported == pytest.approx({n: logprobs[n] for n in (*np.argsort(logprobs)[-3:], token)}, abs=1e-4)
        for n in set(tokens):
            count = tokens[3:].count(n)
            logits[n] = min(logits[n] * 1.1, logits[n] / 1.1) + 3 * bool(count) - 1.2 * count
        assert token == logits.argmax()
        tokens.append(token)
    assert 3 < len(set(tokens)) < len(tokens)


@pytest.mark.posix
def test_an_interrupted_step_is_made_again_and_a_fork_can_generate(path, greedy):
    model = ilc.load(path, 2)
    cache = decoder_of(model).scheduler.cache
    first, second, run = *(model.generate([n], max_tokens=9, temperature=0) for n in (1, 2)), cache._step

    def interrupted(feeds):
        run(feeds)
        cache._step = run
        raise KeyboardInterrupt

    cache._step, wanted = interrupted, greedy([2], 9)
    with pytest.raises(KeyboardInterrupt):
        next(first)
    if not (child := os.fork()):
        os._exit(finished(model.generate([2], max_tokens=9, temperature=0)) != wanted)
    assert (first.finish_reason, finished(second), os.waitpid(child, 0)[1]) == ("cancelled", wanted, 0)


@pytest.mark.parametrize("how", [{"seed": 3, "temperature": 3}, pytest.param({"beams": 2}, marks=pytest.mark.full)])
def test_an_interrupt_at_any_line_changes_no_other_request(path, how):
    model, how = ilc.load(path, 1), {"max_tokens": 4, **how}
    wanted = finished(model.generate([2] * 31, **how))
    for count in itertools.count():
        first, second, lines = model.generate([1] * 32, **how), model.generate([2] * 31, **how), iter(range(count))

        def trace(frame, event, argument, lines=lines):
            # A signal cannot come between the end of a `with` and its exit.
            line = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
            if event == "line" and "with " not in line and next(lines, None) is None:
                raise KeyboardInterrupt
            return trace if frame.f_code.co_filename.endswith(("scheduler.py", "pages.py", "requests.py")) else None

        sys.settrace(trace)
        try:
            next(first)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
            first.close()
            assert (finished(second), model.kv_bytes) == (wanted, 0)
    assert count > 100


def test_text_ends_at_a_stop_string_or_an_end_token(path, greedy):
    model, tokenizer = ilc.load(path), write_tokenizer()
    whole = "".join(stream := model.generate("Monday", max_tokens=60, seed=3, temperature=2))
    assert whole == tokenizer.decode(stream.tokens).rstrip("\ufffd")
    assert stream.prompt_tokens == tuple(tokenizer.encode("Monday").ids)
    stream = model.generate(
        "Monday", max_tokens=60, seed=3, temperature=2, stop=["never", stop := re.findall("[^\ufffd]{2}", whole)[2]]
    )
    assert ("".join(stream), stream.finish_reason, model.kv_bytes) == (whole.partition(stop)[0], "stop", 0)
    unread = model.generate("Monday", max_tokens=60, seed=3, temperature=2, stop=stop)
    finished(model.generate("a", max_tokens=50, temperature=0))
    assert (model.kv_bytes, "".join(unread)) == (0, whole.partition(stop)[0])

    wanted = greedy([7], 20)
    ending = compile_decoder(build(Form()), end_tokens=tokenizer.id_to_token(wanted[-1]), verify=False)
    text = "".join(stream := ilc.load(ending.path).generate([7], temperature=0))
    assert (stream.tokens, stream.finish_reason) == (wanted[: wanted.index(wanted[-1]) + 1], "end")
    assert text == tokenizer.decode(stream.tokens[:-1]).rstrip("\ufffd")


@pytest.mark.parametrize(
    ("prompt", "how", "cause"),
    [
        ("", {}, "empty"),
        (["a", "b"], {}, "one string"),
        (b"a", {}, "one string"),
        ("\ud800", {}, "valid Unicode"),
        ([257], {}, "the model has 257"),
        ("a" * 200, {}, "context of 200"),
        pytest.param("a" * 10**6, {}, "1000000 characters", id="huge"),
        ("a", {"max_tokens": 200}, "context of 200"),
        ("a", {"max_tokens": 0}, "max_tokens"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_p": 1.5}, "top_p"),
        ("a", {"top_k": 0.5}, "top_k"),
        ("a", {"seed": -1}, "seed"),
        ("a", {"stop": ""}, "stop"),
        ("a", {"beams": 2, "top_p": 0.5}, "do not go with beams"),
        ("a", {"repetition_penalty": 0}, "repetition_penalty"),
        ("a", {"language": "fr"}, "go with audio"),
        (None, {"audio": np.zeros(9), "sample_rate": 16000}, "takes a prompt"),
        (None, {}, "one string"),
    ],
)
def test_a_bad_request_is_refused_at_once(path, prompt, how, cause):
    with pytest.raises(ilc.Error, match=cause):
        ilc.load(path).generate(prompt, **how)


@pytest.mark.parametrize(
    ("how", "wanted"),
    [
        ((1, None, 1), [0.1, 0.5, 0.15, 0.25, 0]),
        ((0.5, None, 1), np.array([0.01, 0.25, 0.0225, 0.0625, 0]) / 0.345),
        ((1, 2, 1), [0, 2 / 3, 0, 1 / 3, 0]),
        ((1, None, 0.8), np.array([0, 0.5, 0.15, 0.25, 0]) / 0.9),
        ((1, 3, 0.8), [0, 2 / 3, 0, 1 / 3, 0]),
        ((1, None, 0), [0, 1, 0, 0, 0]),
        ((1e-99, 9, 1), [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_by_their_probabilities(how, wanted):
    choose = chooser(Decoding(Sampling(how[0], how[1] or 0, how[2], 0), 0, 4000, ()))
    logits = np.append(np.log([0.1, 0.5, 0.15, 0.25]) + 90, -np.inf).astype(np.float32)
    shares = np.bincount([choose(logits, [0] * n) for n in range(4000)], minlength=5) / 4000
    np.testing.assert_allclose(shares, wanted, atol=0.025)
    assert np.array_equal(shares > 0, np.greater(wanted, 0))
    with pytest.raises(ilc.Error, match="not finite"):
        choose(logits * np.nan, [])


def with_byte_fallback():
    """As Llama 2's: a space belongs to the next word, and is dropped at the start of a text."""
    vocabulary = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b"]
    tokenizer = Tokenizer(models.BPE({text: n for n, text in enumerate(vocabulary)}, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


@pytest.mark.parametrize("make", [write_tokenizer, with_byte_fallback])
def test_pieces_are_whole_characters_and_add_up_to_the_text(make):
    tokenizer, random = make(), np.random.default_rng(0)
    for _ in range(200):
        prompt, rest = ("".join(random.choice(list("ab é語🙂"), count)) for count in (3, 8))
        tokens, start = tokenizer.encode(prompt + rest + "語").ids, len(tokenizer.encode(prompt).ids)
        assert "".join(pieces(tokenizer.decode, tokens[:start], tokens[start:-1])) == rest
        stops = ["".join(random.choice(list("ab "), 2)) for _ in range(2)]
        assert "".join(until(stops, rest)) == rest[: min(rest.index(x) if x in rest else 8 for x in stops)]
    stray = tokenizer.encode("語").ids[-1]
    assert (
        "".join(pieces(tokenizer.decode, tokenizer.encode("語語").ids, [stray, tokenizer.token_to_id("a")]))
        == "\ufffda"
    )


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("released/decoders/*.ilc")), ids=lambda x: x.stem)
def test_decoders_of_every_released_format_still_generate(path):
    """The tokens are ONNX Runtime's, on the source. Never rebuild these files."""
    if missing := shortfall(artifact.read_manifest(path)["requires"]):
        pytest.skip(f"it needs {missing}")
    tokens = finished(ilc.load(path).generate([1, 2, 3], max_tokens=40, temperature=0))
    assert tokens[-10:] == [3, 3, 50, 189, 189, 189, 189, 189, 189, 189]
