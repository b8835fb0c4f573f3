"""The zoo's models: who wrote each file, and the call on which it is timed."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from scripts.benchmarks.contenders import Feeds

ROWS = 1000
_BERT = ("input_ids", "attention_mask", "token_type_ids")


@dataclass(frozen=True)
class Call:
    size: str
    feeds: Callable[[Generator], Feeds]


def floats(name: str, *shape: int) -> Call:
    return Call(" x ".join(map(str, shape)), lambda random: {name: random.standard_normal(shape, np.float32)})


def image(name: str = "input", side: int = 224) -> Call:
    return floats(name, 1, 3, side, side)


def tokens(*names: str, dtype: type = np.int64, vocabulary: int = 30000, count: int = 128) -> Call:
    def feeds(random: Generator) -> Feeds:
        values = random.integers(1000, vocabulary, (1, count)), np.ones((1, count)), np.zeros((1, count))
        return {name: x.astype(dtype) for name, x in zip(names, values, strict=False)}

    return Call(f"{count} tokens", feeds)


def _piper(random: Generator) -> Feeds:
    """With no noise, so that every call makes as much sound."""
    scales = np.array([0, 1, 0], np.float32)
    return {"input": random.integers(1, 100, (1, 60)), "input_lengths": np.array([60]), "scales": scales}


def _kokoro(random: Generator) -> Feeds:
    style = random.normal(0, 0.1, (1, 256)).astype(np.float32)
    return {"input_ids": random.integers(1, 100, (1, 20)), "style": style, "speed": np.ones(1, np.float32)}


def _whisper_step(random: Generator) -> Feeds:
    past = {
        f"past_key_values.{layer}.{side}.{part}": random.standard_normal((1, 6, length, 64), np.float32)
        for layer in range(4)
        for side, length in (("decoder", 16), ("encoder", 1500))
        for part in ("key", "value")
    }
    heard = random.standard_normal((1, 1500, 384), np.float32)
    return {
        "input_ids": np.array([[1000]]),
        "encoder_hidden_states": heard,
        "use_cache_branch": np.array([True]),
    } | past


def _frames(random: Generator) -> Feeds:
    first = random.uniform(-1, 1, (1, 3, 128, 160)).astype(np.float32)
    return {"image1": first, "image2": np.roll(first, 3, axis=3)}


def _clicks(random: Generator) -> Feeds:
    points = random.uniform(0, 1024, (1, 1, 2, 2)).astype(np.float32)
    seen = random.standard_normal((1, 256, 64, 64), np.float32)
    return {"image_embeddings": seen, "input_points": points, "input_labels": np.array([[[1, 0]]])}


def _words(numbers: np.ndarray) -> np.ndarray:
    return np.strings.add("word", numbers.astype(str)).astype(object)


def _columns(random: Generator) -> Feeds:
    numbers = {f"number{n}": random.standard_normal((ROWS, 1), np.float32) for n in range(4)}
    return numbers | {f"kind{n}": _words(random.integers(21, size=(ROWS, 1))) for n in range(3)}


def _texts(random: Generator) -> Feeds:
    return {"X": np.array(list(map(" ".join, _words(random.zipf(1.3, (ROWS, 20)) % 2000))), object)}


_SPEECH, _STEP = Call("20 phonemes", _kokoro), Call("1 token after 16", _whisper_step)
_TABLE = floats("X", ROWS, 30)

ZOO: dict[str, dict[str, Call]] = {
    "Hugging Face hub": {
        "minilm": tokens(*_BERT),
        "minilm-quantized": tokens(*_BERT),
        **dict.fromkeys(("piper", "piper-high"), Call("60 phonemes", _piper)),
        "kokoro": _SPEECH,
        "kokoro-quantized": _SPEECH,
    },
    "PyTorch, TorchScript": {
        "resnet18": image("pixel_values"),
        "resnet50": image("pixel_values"),
        "vit": image("pixel_values"),
        "detr-resnet50": image("pixel_values", 320),
        "distilbert-sst2": tokens(*_BERT[:2]),
        "whisper-tiny-encoder": floats("input_features", 1, 80, 3000),
        "deeplabv3-mobilenet": image(side=512),
        "ssdlite": image(side=320),
        "bilstm": tokens("input"),
        "bigru": tokens("input"),
        "inception-v3": image(side=299),
        "densenet121": image(),
        "dinov2-small": image("pixel_values"),
        **dict.fromkeys(("squeezenet", "resnext50", "googlenet", "mobilenet-v3-small", "fcn-resnet50"), image()),
        **dict.fromkeys(("alexnet", "regnet-x", "maxvit-t", "wide-resnet50"), image()),
        "whisper-base-encoder": floats("input_features", 1, 80, 3000),
        "lraspp-mobilenet": image(side=512),
        "r2plus1d": floats("input", 1, 3, 4, 112, 112),
        "raft-small": Call("2 frames of 128 x 160", _frames),
        "faster-rcnn": image(side=320),
        "deberta-v3": tokens(*_BERT[:2]),
        "conformer": floats("input_features", 1, 250, 160),
        "sam-decoder": Call("2 points", _clicks),
        "real-esrgan": image(side=128),
        "mobilevit": image("pixel_values", 256),
        "segformer": image("pixel_values", 512),
        "depth-anything": image("pixel_values", 266),
        "rt-detr": image("pixel_values", 320),
        "swin2sr": image("pixel_values", 64),
        "encodec-decoder": floats("input", 1, 128, 150),
        "clip-text": tokens(*_BERT[:2], count=77),
        **dict.fromkeys(("mobilebert", "convbert", "squeezebert", "electra", "xlnet"), tokens(*_BERT[:2])),
        **dict.fromkeys(("levit", "poolformer"), image("pixel_values")),
        "hifi-gan": floats("spectrogram", 1, 60, 80),
        "wavlm": floats("input_values", 1, 32000),
        "s3d": floats("input", 1, 3, 16, 224, 224),
        **dict.fromkeys(("mask-rcnn", "focalnet", "ghostnet", "gmlp", "edgenext"), image()),
        "ast": floats("input_values", 1, 128, 128),
    },
    "PyTorch, dynamo": dict.fromkeys(
        (
            "efficientnet-b0",
            "shufflenet-v2",
            "convnext-tiny",
            "swin-t",
            "regnet-y",
            "mnasnet",
            "efficientnet-v2-s",
            "swin-v2-t",
        ),
        image(),
    )
    | {
        "patch-tst": floats("past_values", 8, 512, 7),
        **dict.fromkeys(("modernbert", "pythia"), tokens(*_BERT[:2])),
        "pvt-v2": image("pixel_values"),
    },
    "Ultralytics": dict.fromkeys(
        ("yolo11n", "yolo11n-seg", "yolov8n-pose", "yolov5n", "yolo12n", "yolov10n", "yolov9t", "yolo11n-obb"),
        image("images", 640),
    ),
    "Optimum": {
        "wav2vec2": floats("input_values", 1, 32000),
        "whisper-tiny-decoder": _STEP,
        "t5-encoder": tokens(*_BERT[:2]),
        "distilgpt2": tokens(*_BERT[:2], "position_ids"),
        "reranker": tokens(*_BERT),
        "e5-small": tokens(*_BERT),
        "distilbert-squad": tokens(*_BERT[:2], vocabulary=28000),
        "roberta": tokens(*_BERT[:2]),
        "t5-small-encoder": tokens(*_BERT[:2]),
        "mpnet": tokens(*_BERT[:2]),
        "bert-ner": tokens(*_BERT, vocabulary=28000),
    },
    "tf2onnx": {
        **dict.fromkeys(
            ("keras-mobilenet-v2", "keras-efficientnet-v2", "keras-nasnet-mobile", "keras-resnet50-v2"),
            floats("input", 1, 224, 224, 3),
        ),
        "keras-xception": floats("input", 1, 299, 299, 3),
        **dict.fromkeys(("keras-mobilenet-v3", "keras-densenet121"), floats("input", 1, 224, 224, 3)),
        "keras-text": tokens("input", dtype=np.int32),
    },
    "ONNX Runtime's tools": {
        **dict.fromkeys(("minilm-float16", "minilm-4-bit", "minilm-optimized", "e5-small-optimized"), tokens(*_BERT)),
        **dict.fromkeys(("e5-small-4-bit", "e5-small-dynamic", "reranker-float16"), tokens(*_BERT)),
        "resnet18-static": image("pixel_values"),
        "mobilenet-v3-qoperator": image(),
        "reranker-dynamic": tokens(*_BERT),
        "distilbert-squad-dynamic": tokens(*_BERT[:2], vocabulary=28000),
        "bilstm-dynamic": tokens("input"),
        "whisper-tiny-decoder-dynamic": _STEP,
        "whisper-tiny-encoder-dynamic": floats("input_features", 1, 80, 3000),
    },
    "onnxmltools": {"lightgbm": _TABLE, "xgboost": _TABLE},
    "skl2onnx": {
        "random-forest": _TABLE,
        **dict.fromkeys(
            ("svc", "neighbours", "isolation-forest", "naive-bayes", "gradient-boosting", "pca-k-means"), _TABLE
        ),
        **dict.fromkeys(
            ("extra-trees", "linear-discriminant", "adaboost", "bagging", "polynomial", "gaussian-mixture", "svr"),
            _TABLE,
        ),
        "gaussian-process": Call(f"{ROWS} x 30", lambda random: {"X": random.standard_normal((ROWS, 30))}),
        **dict.fromkeys(("stacking", "calibrated-svm", "kernel-pca", "binned-ridge"), _TABLE),
        "digits-mlp": floats("X", ROWS, 64),
        "one-hot": Call(f"{ROWS} x 12", lambda random: {"X": random.integers(10, size=(ROWS, 12))}),
        "string-columns": Call(f"{ROWS} x 7", _columns),
        "tf-idf": Call(f"{ROWS} texts", _texts),
    },
}
