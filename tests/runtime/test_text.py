"""Text in, against the tokenizers library and ONNX Runtime on one unpadded text at a time."""

from pathlib import Path

import numpy as np
import pytest
from tokenizers import normalizers

import ilc
from ilc.cli.answers import answer
from ilc.runtime.model import Model
from tests.building import assert_same, ilc_, reference
from tests.folders import PAD, WORDS, classifier_config, encoder, pooling, tokenizer, tokens, write_folder
from tests.runtime.test_batcher import together


def sentences(g, count):
    return [" ".join(g.rng.choice(WORDS[4:], g.rng.integers(0, 12))) for _ in range(count)]


def loaded(g, files=None, target="ort-cpu", **options):
    write_folder(g, {"tokenizer.json": tokenizer(), **(files or {})})
    return ilc.load(ilc.compile("folder", target, **options).path, 2)


def calls_of(monkeypatch):
    seen, run = [], Model._check_and_run
    monkeypatch.setattr(Model, "_check_and_run", lambda model, feeds: seen.append(feeds) or run(model, feeds))
    return seen


@pytest.mark.parametrize("side", ["right", "left"])
def test_each_text_gets_its_own_answer_and_no_padding_is_computed(g, side, monkeypatch):
    model = loaded(encoder(g), {"tokenizer_config.json": {"padding_side": side, "model_max_length": 1e30}})
    texts, calls = sentences(g, 40), calls_of(monkeypatch)
    for text, row in zip(texts, model.run({"text": texts})["last_hidden_state"], strict=True):
        (wanted,) = reference(g.model(), tokens(text))["last_hidden_state"]
        spare = (0, 9 - len(wanted))[:: 1 if side == "right" else -1]
        np.testing.assert_allclose(row, np.pad(wanted, [spare, (0, 0)]), 1e-4, 1e-5)
    assert all(feeds["attention_mask"].all() for feeds in calls)


@pytest.mark.parametrize("target", ["cpu", "wasm"])
def test_pairs_from_python_and_from_the_command(g, target):
    model = loaded(encoder(g, classes=1), {"config.json": classifier_config("SequenceClassification", "a")}, target)
    passages = ["a dog", "über the mat the cat sat on", "cat"]
    wanted = np.vstack([reference(g.model(), tokens("the cat", each))["logits"] for each in passages])
    for query in ("the cat", ["the cat"] * 3, np.array(["the cat"])):
        np.testing.assert_allclose(model.run({"text": query, "text_pair": passages})["logits"], wanted, 1e-4, 1e-5)
    printed = ilc_("run", path := f"folder.{target}.ilc", "--text", "the cat", "--text-pair", "a dog")
    assert float(printed.split()[1]) == pytest.approx(wanted[0, 0], abs=1e-3)
    Path("pairs.tsv").write_text("".join(f"the cat\t{each}\r\n" for each in passages), "utf-16")
    ilc_("run", path, "pairs.tsv", "-o", "scores.npy")
    np.testing.assert_allclose(np.load("scores.npy"), wanted, 1e-4, 1e-5)
    ilc_("export", path, "-o", "out")
    assert tokenizer().from_file("out/tokenizer.json").encode("the cat").ids == [1, 4, 5, 2]


def test_fixed_sizes_are_filled_with_the_tokenizer_s_padding(g, monkeypatch):
    model, texts = loaded(encoder(g, classes=2, dims=(2, 7))), ["a cat", "the dog ran on the mat a", "dog"]
    calls = calls_of(monkeypatch)
    found = model.run({"text": texts})["logits"]
    assert calls[0]["input_ids"].tolist() == [[1, 4, 6, 8, 9, 4, 2], [1, 11, 5, 2, PAD, PAD, PAD]]
    wanted = [reference(g.model(), feeds)["logits"] for feeds in calls]
    np.testing.assert_allclose(found, [wanted[0][1], wanted[0][0], wanted[1][0]], 1e-4, 1e-5)


def test_a_plain_file_takes_a_tokenizer_and_a_length(g):
    encoder(g).save()
    tokenizer().save("words.json")
    built = ilc.compile("model.onnx", "ort-cpu", tokenizer="words.json", max_length=5, postprocess={"mean_pool": True})
    with ilc.load(built.path) as model, ilc.Batcher(model) as batcher:
        long, short = ({"text": [text]} for text in ("the cat sat on the mat", "the cat sat"))
        np.testing.assert_allclose(batcher.run(long)["embedding"], model.run(short)["embedding"], 1e-5, 1e-6)


def test_the_batcher_gives_texts_what_they_get_alone(g):
    model, long = loaded(encoder(g)), "the cat " * 1000
    requests = [{"text": each} for each in ("a cat", "a dog", ["a", "the cat sat"], ["dog", "cat"], long)]
    with ilc.Batcher(model, max_wait_ms=20) as batcher:
        found = together(batcher, requests)
    for feeds, outputs in zip(requests, found, strict=True):
        assert_same(outputs, model.run(feeds))
    assert_same(found[-1], model.run({"text": long[:100]}))


def test_a_default_prompt_goes_first_and_others_are_named(g):
    prompts = {"prompts": {"query": "query ", "passage": "a "}, "default_prompt_name": "query", "truncate_dim": 8}
    model = loaded(encoder(g), {"config_sentence_transformers.json": prompts})
    wanted = reference(g.model(), tokens("query the cat"))["last_hidden_state"]
    np.testing.assert_allclose(model.run({"text": "the cat"})["last_hidden_state"], wanted, 1e-4, 1e-5)
    wanted = reference(g.model(), tokens("a the cat"))["last_hidden_state"]
    np.testing.assert_allclose(model.run({"text": "the cat", "prompt": "a "})["last_hidden_state"], wanted, 1e-4, 1e-5)
    assert any("truncate_dim=8" in note for note in model.manifest["notes"])
    assert any("passage='a '" in note for note in model.manifest["notes"])


def test_a_reranker_s_sigmoid_is_applied(g):
    activation = {"activation_fn": "torch.nn.modules.activation.Sigmoid"}
    found = loaded(encoder(g, classes=1), {"config_sentence_transformers.json": activation}).run({"text": "a cat"})
    wanted = reference(g.model(), tokens("a cat"))["logits"]
    np.testing.assert_allclose([found["logits"], found["scores"]], [wanted, 1 / (1 + np.exp(-wanted))], 1e-4, 1e-6)


def test_the_tokenizer_s_config_overrides_it_as_in_transformers(g, monkeypatch):
    (own := tokenizer()).normalizer = normalizers.BertNormalizer(lowercase=True)
    files = {"tokenizer.json": own, "tokenizer_config.json": {"do_lower_case": False, "model_max_length": 512}}
    model, calls = loaded(encoder(g), files | {"config.json": {"max_position_embeddings": 10}}), calls_of(monkeypatch)
    model.run({"text": "The cat" + " a" * 20})
    assert calls[0]["input_ids"].tolist() == [[1, 0, 5, 11, 11, 11, 11, 2]]
    assert "has 8 positions" in ilc_("compile", "folder", "--max-length", 10, status=1)


def test_tags_and_spans_are_printed_as_words():
    texts = {"text": "a dog", "text_pair": "the Cat sat"}
    (own := tokenizer()).no_padding()
    encoding, record = own.encode(*texts.values()), {"text": {"prompt": "", "pads_left": False}}
    labels = np.array([*"OOAOOBOO"], object)[None, :, None]
    assert answer({"labels": labels, "scores": labels}, record, encoding, texts) == [("A", "dog"), ("B", "Cat")]
    spans = {"start_logits": 50 * np.eye(8)[None, 5], "end_logits": 50 * np.eye(8)[None, 6]}
    assert answer(spans, record, encoding, texts) == [("answer", "Cat sat"), ("score", "1.0000")]
    assert "truncated" in answer({}, record, own.encode("a " * 20), texts)[-1][1]


def test_wrong_text_is_named(g):
    model = loaded(encoder(g))
    for feeds, message in [
        ({"text": []}, "is empty"),
        ({"text": ["a", None]}, "item 1 is None"),
        ({"text": b"cat"}, "takes a string"),
        ({"text": "a\udc80"}, "not valid Unicode"),
        ({"text": ["a", "a"], "text_pair": ["a"] * 3}, "2 texts and 3"),
        ({"text": "a", **tokens("a")}, "cannot go with 'text'"),
        ({"text": {"a": "cat"}}, "takes a string"),
        ({"texts": "a"}, "takes 'text', or 'input_ids'"),
        ({"audio": [0.0]}, "does not take audio"),
    ]:
        with pytest.raises(ilc.InputError, match=message):
            model.run(feeds)
    model.close()
    with pytest.raises(ilc.Error, match="closed"):
        model.run({"text": "a"})


@pytest.mark.full
def test_text_calibrates_checks_and_is_timed(g):
    write_folder(encoder(g), {"tokenizer.json": tokenizer(), **pooling("mean_tokens", "Normalize")})
    Path("lines.txt").write_text("\n\n".join(texts := [f"a {each}" for each in sentences(g, 40)]), "utf-8-sig")
    from_file, from_list = (ilc.compile("folder", "cpu-int8", calibration=x).manifest for x in ("lines.txt", texts))
    assert from_file["quantization"]["samples"] == 35
    assert from_file["verification"] == from_list["verification"]
    assert "verified on 32 given" in ilc_("verify", "folder.cpu-int8.ilc", "folder", "--inputs", "lines.txt")
    assert "tokenize" in ilc_("profile", "folder.cpu-int8.ilc", "--text", "the cat", "--seconds", 0.05)
    flags = "--inputs", "lines.txt", "--batch", 4, "--baseline", "folder/model.onnx", "--seconds", 0.05, "--no-cold"
    assert "input_ids [4, " in ilc_("bench", "folder.cpu-int8.ilc", *flags)
