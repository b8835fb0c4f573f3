"""Which file of a folder is compiled, and what is taken from those beside it."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ilc
from ilc.folders.images import image_settings
from ilc.folders.locate import locate
from ilc.folders.settings import Reading
from tests.building import ilc_, reference
from tests.compiler.test_prepost import MEAN, STD, by_pillow, normalized, photo
from tests.folders import classifier_config, encoder, pooling, tokenizer, tokens, write_folder

CONVNEXT = {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 14, "crop_pct": 0.875, "resample": 3}
CONVNEXT |= {"image_mean": MEAN, "image_std": STD, "do_normalize": True}


def image_classifier(g):
    """With every axis open, as Optimum exports it."""
    x = g.input("pixel_values", g.rand(1, 3, 14, 14), ["batch_size", "num_channels", "height", "width"])
    features = g.Flatten(g.GlobalAveragePool(g.Relu(g.Conv(x, g.rand(16, 3, 3, 3)))))
    g.output(g.MatMul(features, g.rand(16, 3), out="logits"), dims=["batch_size", 3])
    return g


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("{}")


def test_the_usual_file_is_chosen_and_others_are_listed():
    touch("m/onnx/model.onnx", "m/onnx/model_q4.onnx", "m/config.json", "m/.cache/model.onnx")
    assert [(x.file, x.stem, [*x.beside]) for x in (locate("m"), locate("m/onnx"), locate("m", "model_q4.onnx"))] == [
        *[("onnx/model.onnx", "m", ["config.json"])] * 2,
        ("onnx/model_q4.onnx", "m_q4", ["config.json"]),
    ]
    touch("two/encoder.onnx", "two/decoder.onnx", "torch/model.safetensors")
    assert "--file decoder.onnx\n  --file encoder.onnx" in ilc_("compile", "two", status=1)
    assert "has no ONNX file other.onnx" in ilc_("compile", "two", "--file", "other.onnx", status=1)
    assert "optimum-cli export onnx --model torch exported" in ilc_("compile", "torch", status=1)
    assert "is no folder" in ilc_("compile", "two/encoder.onnx", "--file", "x", status=1)
    assert "OWNER/NAME" in ilc_("compile", "hf://alone", status=1)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ilc.UnsupportedError, match=r"extra \[hub\]"):
        ilc.compile("hf://owner/name")


def test_an_image_classifier_takes_photos_and_names_classes(g):
    files = {"preprocessor_config.json": CONVNEXT, "config.json": classifier_config("ImageClassification", "abc")}
    summary = ilc_("compile", write_folder(image_classifier(g), files))
    assert "preprocessor_config.json: resize, crop, interpolation, mean, std" in summary
    assert "config.json: labels" in summary
    Image.fromarray((pixels := photo(g, 32, 48) // 2 + 60)[0]).save("a photo.png")
    wanted = reference(g.model(), {"pixel_values": normalized(by_pillow(pixels, (16, 24), (14, 14), "bicubic"))})
    with ilc.load("folder.cpu.ilc") as model:
        np.testing.assert_allclose(model.run({"pixel_values": pixels})["logits"], wanted["logits"], 1e-3, 1e-3)
    printed = ilc_("run", "folder.cpu.ilc", "a photo.png")
    assert printed.split()[::2] == ["abc"[n] for n in np.argsort(-wanted["logits"][0])]
    assert "verified on 1 given sample" in ilc_("verify", "folder.cpu.ilc", "folder", "--inputs", "a photo.png")


def test_flags_override_the_folder_and_a_plain_file_ignores_it(g):
    files = {"preprocessor_config.json": CONVNEXT, "config.json": classifier_config("ImageClassification", "abc")}
    write_folder(image_classifier(g), files)
    built = ilc.compile("folder", "ort-cpu", preprocess={"mean": 0.5}, postprocess={"top_k": 2}).manifest
    assert (built["options"]["preprocess"]["mean"], built["options"]["preprocess"]["std"]) == ([0.5], STD)
    assert [y["name"] for y in built["outputs"]] == ["labels", "scores", "classes", "logits"]
    assert "mean" not in built["source"]["folder"]["taken"]["preprocessor_config.json"]
    for plain in (ilc.compile("folder/model.onnx", "ort-cpu"), ilc.compile("folder", "ort-cpu", plain=True)):
        assert [x["dtype"] for x in (*plain.manifest["inputs"], *plain.manifest["outputs"])] == ["float32"] * 2


def test_the_cache_sees_the_settings_and_the_photos(g):
    write_folder(image_classifier(g), {"preprocessor_config.json": CONVNEXT})
    Path("photos").mkdir()

    def is_cached():
        return ilc.compile("folder", "ort-cpu", calibration="photos").cached

    Image.fromarray(photo(g, 20, 20)[0]).save("photos/1.jpg")
    assert [is_cached(), is_cached()] == [False, True]
    Image.fromarray(photo(g, 20, 20)[0]).save("photos/1.jpg")
    assert not is_cached()
    Path("folder/preprocessor_config.json").write_text(json.dumps(CONVNEXT | {"resample": 2}), "utf-8-sig")
    assert not is_cached()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"resample": 1}, "resample=1"),
        ({"size": {"shortest_edge": 800, "longest_edge": 1333}}, "longest_edge"),
        ({"do_pad": True}, "do_pad=True"),
        ({"feature_extractor_type": "LevitFeatureExtractor"}, "the image processor Levit"),
    ],
)
def test_an_image_setting_that_cannot_be_honoured_is_named(g, change, named):
    folder = locate(write_folder(image_classifier(g), {"preprocessor_config.json": CONVNEXT | change}))
    assert image_settings(reading := Reading(folder, g.model().graph), None) is None
    assert named in reading.notes[0]


@pytest.mark.parametrize("damage", ['{"size": ', "[]", '{"image_processor_type": "ConvNext", "size": "big"}'])
def test_a_damaged_setting_names_its_file(g, damage):
    write_folder(image_classifier(g))
    Path("folder/preprocessor_config.json").write_text(damage)
    assert "preprocessor_config.json" in ilc_("compile", "folder", status=1)


@pytest.mark.parametrize(
    ("files", "pool"),
    [
        (pooling("mean_tokens"), lambda x: x.mean(0)),
        (pooling("cls_token", "Normalize"), lambda x: x[0] / np.linalg.norm(x[0])),
        (pooling("max_tokens"), lambda x: x.max(0)),
        (pooling("lasttoken"), lambda x: x[-1]),
    ],
)
def test_the_pooling_is_the_folder_s(g, files, pool):
    files = files | {"tokenizer.json": tokenizer(), "sentence_bert_config.json": {"max_seq_length": 6}}
    model = ilc.load(ilc.compile(write_folder(encoder(g), files, model="onnx/model.onnx"), "ort-cpu").path)
    texts = ["the cat", "a dog sat on the mat"]
    wanted = [pool(reference(g.model(), tokens(text, length=6))["last_hidden_state"][0]) for text in texts]
    np.testing.assert_allclose(model.run({"text": texts})["embedding"], wanted, 1e-4, 1e-5)
    padded = {name: np.pad(x, [(0, 0), (0, 2)]) for name, x in tokens(texts[0]).items()}
    np.testing.assert_allclose(model.run(padded)["embedding"], wanted[:1], 1e-4, 1e-5)


@pytest.mark.parametrize(("files", "named"), [(pooling("mean_tokens", "Dense"), "Dense"), (pooling("odd"), "odd")])
def test_a_pooling_that_cannot_be_honoured_is_left_out_and_named(g, files, named):
    manifest = ilc.compile(write_folder(encoder(g), files), "ort-cpu").manifest
    assert [y["name"] for y in manifest["outputs"]] == ["last_hidden_state"]
    assert named in manifest["notes"][0]


def test_independent_labels_get_a_sigmoid(g):
    config = classifier_config("SequenceClassification", "xyz", problem_type="multi_label_classification")
    write_folder(encoder(g, classes=3), {"config.json": config, "tokenizer.json": tokenizer()})
    found = ilc.load(ilc.compile("folder", "ort-cpu").path).run({"text": "the cat"})
    logits = reference(g.model(), tokens("the cat"))["logits"]
    np.testing.assert_allclose(found["scores"], 1 / (1 + np.exp(np.sort(-logits))), 1e-4)


@pytest.mark.full
def test_a_decoder_s_folder_generates():
    from tests.decoders import Form, build, loop, write_tokenizer

    write_folder(g := build(Form()))
    ids = write_tokenizer("folder/tokenizer.json").encode("Monday").ids
    with ilc.load(ilc.compile("folder").path) as model:
        list(text := model.generate("Monday", max_tokens=4, temperature=0))
    assert text.tokens == loop(g)(ids, 4)[0]
