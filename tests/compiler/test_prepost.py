"""Preprocessing and postprocessing that are compiled in, against Pillow and numpy."""

import json
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto as T
from PIL import Image

import ilc
from ilc.processors.options import read_labels
from tests.building import assert_same, compiled, f32, i64, ilc_, reference

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
NAMES = ["tench", 'gold"fish</script>', "größer", "a, b", "shark", "ray", "hen"]


def photo(g, height, width, batch=1):
    return g.rng.integers(0, 256, (batch, height, width, 3), np.uint8)


def by_pillow(pixels, size, crop, interpolation="bilinear"):
    """In floats, so that Pillow does not round."""
    kind = Image.Resampling[interpolation.upper()]
    planes = [np.asarray(Image.fromarray(f32(x)).resize(size[::-1], kind)) for x in pixels[0].transpose(2, 0, 1)]
    top, left = ((side - length) // 2 for side, length in zip(size, crop, strict=True))
    return np.array(planes)[None, :, top : top + crop[0], left : left + crop[1]]


def normalized(x):
    return f32((x / 255 - np.reshape(MEAN, (3, 1, 1))) / np.reshape(STD, (3, 1, 1)))


def classifier(g):
    x = g.input("pixels", g.rand(1, 3, 16, 16), ["n", 3, 16, 16])
    features = g.Flatten(g.Relu(g.Conv(x, g.rand(16, 3, 4, 4, scale=0.2), strides=[4, 4])))
    g.output(g.MatMul(features, g.rand(256, 7, scale=0.2), out="logits"), dims=["n", 7])


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_resizing_and_cropping(g, interpolation):
    g.output(g.Identity(g.input("x", g.rand(1, 3, 20, 24)), out="y"))
    model = compiled(g, preprocess={"resize": 27, "interpolation": interpolation, "mean": MEAN, "std": STD})
    assert model.inputs[0].type_text == "uint8[1, height, width, 3]"
    for height, width in ((27, 27), (1, 1), (9, 14), (480, 641), (333, 55)):
        pixels, size = photo(g, height, width) // 2 + 64, [27 * side // min(height, width) for side in (height, width)]
        wanted = normalized(by_pillow(pixels, size, (20, 24), interpolation))
        np.testing.assert_allclose(model.run({"x": pixels})["y"], wanted, atol=2e-5)
    with pytest.raises(ilc.Error):
        model.run({"x": photo(g, 0, 5)})


def test_other_layouts_and_sizes(g):
    g.output(g.Identity(g.input("x", g.rand(1, 5, 6, 3), ["n", "h", "w", 3]), out="y"))
    pixels = photo(g, 9, 14)

    def run(**settings):
        return compiled(g, "ort-cpu", preprocess=settings).run({"x": pixels})["y"]

    assert np.array_equal(run(scale=1, bgr=True, mean=[100, 0, 0]), pixels[..., ::-1] - f32([100, 0, 0]))
    assert np.array_equal(run(scale=1, crop=(4, 7)), pixels[:, 2:6, 3:10])
    for resize, size in (((20, 5), (20, 5)), (6, (6, 9))):
        np.testing.assert_allclose(
            run(resize=resize).transpose(0, 3, 1, 2), by_pillow(pixels, size, size) / 255, atol=1e-6
        )
    with pytest.raises(ilc.Error, match="out of data bounds"):
        run(crop=10)


@pytest.mark.parametrize("target", ["cpu", "wasm", "ort-cpu", "cpu-int8", "sim-fp16", "trt-fp16"])
def test_a_photo_gives_its_best_labels(g, target):
    if target.startswith("trt"):
        pytest.importorskip("tensorrt_rtx")
    classifier(g)
    g.save()
    Path("labels.txt").write_text("\n".join(NAMES), "utf-8")
    Path("pyproject.toml").write_text(f"[tool.ilc]\nresize = 18\nmean = {MEAN}\ntop-k = 5\nlabels = 'labels.txt'")
    np.savez("photos.npz", photo(g, 40, 30, 12))
    ranges = ["--dim", "height=16:40:400", "--dim", "width=16:40:400", "--gpu", "sm89"] * target.startswith("trt")
    flags = ["-t", target, "--std", "0.229, 0.224, 0.225", "--calib", "photos.npz", "-o", "a.ilc", "--json", *ranges]
    manifest = json.loads(ilc_("compile", "model.onnx", *flags))
    check = manifest["verification"].get("postprocessing", manifest["verification"])
    assert list(check["outputs"]) == ["labels", "scores", "classes"]
    assert check["status"] == ("simulated" if ranges else "verified")
    if ranges:
        return
    found = ilc.load("a.ilc").run({"pixels": (pixels := photo(g, 50, 37))})
    weights = np.exp(reference(g.model(), {"pixels": normalized(by_pillow(pixels, (24, 18), (16, 16)))})["logits"])
    best = np.argsort(-weights)[:, :5]
    np.testing.assert_allclose(
        found["scores"], weights[0, best] / weights.sum(), atol=0.02 if manifest["quantization"] else 1e-5
    )
    if not manifest["quantization"]:
        assert found["labels"].tolist() == np.array(NAMES)[best].tolist() and np.array_equal(found["classes"], best)
        assert "verified" in ilc_("verify", "a.ilc")


def test_probabilities_get_no_second_softmax(g):
    g.output(g.Flatten(g.Softmax(g.Unsqueeze(g.given(x := g.rand(3, 7)), i64([2, 3])), axis=1)))
    scores = compiled(g, postprocess={"top_k": 7}).run(g.feeds)["scores"]
    np.testing.assert_allclose(scores, -np.sort(-np.exp(x) / np.exp(x).sum(1, keepdims=True)), rtol=1e-5)
    g.outputs = {g.Exp("x0"): None}
    with pytest.raises(ilc.Error, match="pass --softmax or --no-softmax"):
        compiled(g, postprocess={"top_k": 1})
    g.save()
    assert "softmax=False" in ilc_("compile", "model.onnx", "--top-k", 1, "--no-softmax")
    np.testing.assert_allclose(ilc.load("model.cpu.ilc").run(g.feeds)["scores"][:, 0], np.exp(x.max(1)), rtol=1e-5)


@pytest.mark.parametrize("target", ["cpu", "wasm"])
def test_tokens_give_an_embedding(g, target):
    table, ids, mask = g.rand(30, 20), g.rng.integers(0, 30, (3, 5)), i64([[1] * 5, [1, 1, 0, 0, 0], [0] * 5])
    g.input("attention_mask", mask, ["n", "t"])
    g.output(g.Gather(table, g.input("ids", ids, ["n", "t"])), g.Cast("ids", to=T.FLOAT, out="other"))
    total = (table[ids] * mask[..., None]).sum(1)
    wanted = f32(total / np.maximum(np.linalg.norm(total, axis=1, keepdims=True), 1e-9))
    model = compiled(g, target, postprocess={"mean_pool": True}, verify=True)
    assert_same(model.run(g.feeds), {"embedding": wanted, "other": f32(ids)})


def suppressed(corners, scores, overlap, least):
    for image, kind in np.ndindex(len(scores), scores.shape[2]):
        kept = []
        for n in (n for n in np.argsort(-scores[image, :, kind]) if scores[image, n, kind] > least):
            box, others = corners[image, n], corners[image, kept]
            shared = (np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])).clip(0).prod(1)
            if (
                shared / (np.prod(box[2:] - box[:2]) + (others[:, 2:] - others[:, :2]).prod(1) - shared) <= overlap
            ).all():
                kept.append(n)
                yield box, scores[image, n, kind], kind, image


@pytest.mark.parametrize(
    ("form", "target"), [("corners", "cpu"), ("centres", "ort-cpu"), ("yolo", "wasm"), ("yolo-objectness", "cpu")]
)
def test_boxes(g, form, target):
    centres, scores, objectness = (f32(g.rng.uniform(0.1, 1, (2, 40, n))) for n in (4, 3, 1))
    corners = np.concatenate([centres[..., :2] + sign * centres[..., 2:] / 2 for sign in (-1, 1)], 2)
    outputs = {
        "corners": [scores, corners],
        "centres": [centres, scores.swapaxes(1, 2)],
        "yolo": [np.concatenate([centres, scores], 2).swapaxes(1, 2)],
        "yolo-objectness": [np.concatenate([centres, objectness, scores / objectness], 2)],
    }
    g.output(*(g.Identity(g.given(y)) for y in outputs[form]))
    model = compiled(
        g, target, postprocess={"nms": 0.3, "boxes": form, "min_score": 0.4, "labels": NAMES[:3]}, verify=True
    )
    boxes, best, classes, images = map(np.array, zip(*suppressed(corners, scores, 0.3, 0.4), strict=True))
    wanted = {"labels": np.array(NAMES, object)[classes], "boxes": boxes, "scores": best, "classes": classes}
    assert_same(model.run(g.feeds), wanted | {"batch_indices": images})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--crop 12", r"takes images of [16, 16]"),
        ("--resize 12", "does not fit"),
        ("--resize 0", "positive whole number"),
        ("--mean 123,116,103", "pass --scale 1"),
        ("--std 58,57,57", "pass --scale 1"),
        ("--std 0.1,0.2", "each of the 3 channels"),
        ("--image-input other", "['pixels']"),
        ("--interpolation lanczos", "bilinear, bicubic"),
        ("--top-k 8", "has 7 classes"),
        ("--top-k 0", "positive whole number"),
        ("--top-k 2 --labels two.txt", "2 labels, and the model has 7"),
        ("--labels two.txt", "exactly one of"),
        ("--top-k 2 --min-score 0.1", "--min-score does not go with --top-k"),
        ("--mean-pool", "'logits' float32[n, 7]"),
        ("--nms 0.5", "needs --boxes to be"),
    ],
)
def test_wrong_settings(g, flags, message):
    classifier(g)
    g.save()
    Path("two.txt").write_text("a\nb\n")
    assert message in ilc_("compile", "model.onnx", *flags.split(), status=1)


def test_labels_as_people_save_them():
    numbered = dict(reversed(list(enumerate(NAMES))))
    texts = {
        "a.txt": " \r\n".join(NAMES) + "\r\n\r\n",
        "b.JSON": json.dumps(NAMES),
        "c.json": json.dumps({"id2label": numbered}),
    }
    for name, text in texts.items():
        for encoding in ("utf-8", "utf-8-sig", "utf-16"):
            Path(name).write_bytes(text.encode(encoding))
            assert read_labels(Path(name)) == NAMES
    wrong = {"d.txt": (b"a\n\nb", "line 2"), "e.txt": (b"gr\xf6\xdfer", "UTF-8"), "f.json": (b'{"1": "a"}', "from 0")}
    wrong |= {"g.txt": (b"\na\nb", "line 1")}
    for name, (data, message) in wrong.items():
        Path(name).write_bytes(data)
        with pytest.raises(ilc.Error, match=message):
            read_labels(Path(name))
