"""Which recipe makes which model, and what it needs installed. Imports the standard library alone."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    module: str  # run as `python -m models.<module> OUTPUT *arguments`
    arguments: tuple[str, ...] = ()
    environment: str | None = None  # in REQUIREMENTS; by default the module's own
    suffix: str = ".onnx"
    source: str | None = None  # the recipe whose file comes before the arguments


# Exporters are pinned, because the graph that they write changes from release to release.
REQUIREMENTS = {
    "download": ("huggingface_hub",),
    "export": ("torch==2.13.0", "transformers==5.27.1", "onnx"),
    "timm": ("torch==2.14.1", "torchvision==0.29.1", "timm", "transformers==5.27.1", "onnx", "onnxscript"),
    "yolo": ("torch==2.14.1", "torchvision==0.29.1", "ultralytics-opencv-headless", "onnx", "onnxslim", "onnxruntime"),
    "by_optimum": ("torch==2.13.0", "optimum-onnx[onnxruntime]==0.1.*"),
    "pipelines": (
        "torch==2.13.0",
        "optimum-onnx[onnxruntime]==0.1.*",
        "sentence-transformers==5.*",
        "pillow",
        "soundfile",
    ),
    # The benchmarks' peers run in this one too.
    "by_genai": (
        *("torch==2.13.0", "transformers==5.27.1", "onnxruntime-genai==0.18.*", "onnx", "onnx-ir", "tqdm"),
        *("ctranslate2", "soundfile", "soxr", "gguf"),
    ),
    "by_tf2onnx": ("tensorflow-cpu==2.19.*", "tf-keras==2.19.*", "tf2onnx"),
    "by_onnxruntime": ("onnxruntime==1.32.*", "onnx", "onnx-ir", "sympy"),
    "tables": ("skl2onnx==1.20.0", "onnxmltools", "lightgbm", "xgboost-cpu", "packaging", "pandas"),
    "digits": ("scikit-learn", "skl2onnx==1.20.0"),
    "speech": ("piper-tts==1.*", "huggingface_hub"),
    "mobilenet": ("onnx",),
}

_KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LJ_SPEECH = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
RECIPES = {
    "minilm": Recipe("download", ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")),
    "resnet18": Recipe("export", ("image", "microsoft/resnet-18")),
    "resnet50": Recipe("export", ("image", "microsoft/resnet-50")),
    "distilbert-sst2": Recipe("export", ("text", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")),
    "vit": Recipe("export", ("image", "google/vit-base-patch16-224")),
    "whisper-tiny-encoder": Recipe("export", ("speech", "openai/whisper-tiny")),
    "detr-resnet50": Recipe("export", ("detection", "facebook/detr-resnet-50"), "timm"),
    "decoder": Recipe("decoder", (_SMOLLM2,), "export"),
    "decoder-gguf": Recipe("llama_cpp", (_SMOLLM2,), "by_genai", ".gguf"),
    "decoder-gpt2": Recipe("decoder", ("distilbert/distilgpt2",), "export"),
    "resnet50-folder": Recipe("by_optimum", ("microsoft/resnet-50", "image-classification", "."), "pipelines", ""),
    "wav2vec2-folder": Recipe(
        "by_optimum", ("facebook/wav2vec2-base-960h", "automatic-speech-recognition", "."), "pipelines", ""
    ),
    **{
        f"{name}-folder": Recipe("by_optimum", (repository, f"{task}-with-past", "."), "pipelines", "")
        for name, repository, task in (
            ("smollm2", _SMOLLM2, "text-generation"),
            ("flan-t5-small", "google/flan-t5-small", "text2text-generation"),
            ("whisper-tiny", "openai/whisper-tiny", "automatic-speech-recognition"),
            ("whisper-base", "openai/whisper-base", "automatic-speech-recognition"),
        )
    },
    "smollm2-genai-folder": Recipe("by_genai", (_SMOLLM2, "int4"), suffix=""),
    "smollm2-genai-fp32-folder": Recipe("by_genai", (_SMOLLM2, "fp32"), suffix=""),
    "digits-mlp": Recipe("digits"),
    "mobilenetv2-random": Recipe("mobilenet"),
    "minilm-quantized": Recipe("download", ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")),
    "piper": Recipe("download", _LJ_SPEECH),
    "speech": Recipe("speech", _LJ_SPEECH, suffix=""),
    "kokoro": Recipe("download", (_KOKORO, "onnx/model.onnx")),
    "kokoro-quantized": Recipe("download", (_KOKORO, "onnx/model_quantized.onnx")),
    "deeplabv3-mobilenet": Recipe("torch_models", ("torchscript", "deeplabv3_mobilenet_v3_large", "512"), "timm"),
    "ssdlite": Recipe("torch_models", ("torchscript", "ssdlite320_mobilenet_v3_large", "320"), "timm"),
    "bilstm": Recipe("torch_models", ("torchscript", "bilstm"), "timm"),
    "bigru": Recipe("torch_models", ("torchscript", "bigru"), "timm"),
    "efficientnet-b0": Recipe("torch_models", ("dynamo", "efficientnet_b0"), "timm"),
    "shufflenet-v2": Recipe("torch_models", ("dynamo", "shufflenet_v2_x1_0"), "timm"),
    "convnext-tiny": Recipe("torch_models", ("dynamo", "convnext_tiny"), "timm"),
    "swin-t": Recipe("torch_models", ("dynamo", "swin_t"), "timm"),
    "inception-v3": Recipe("torch_models", ("torchscript", "inception_v3", "299"), "timm"),
    "densenet121": Recipe("torch_models", ("torchscript", "densenet121"), "timm"),
    "squeezenet": Recipe("torch_models", ("torchscript", "squeezenet1_1"), "timm"),
    "lraspp-mobilenet": Recipe("torch_models", ("torchscript", "lraspp_mobilenet_v3_large", "512"), "timm"),
    "regnet-y": Recipe("torch_models", ("dynamo", "regnet_y_800mf"), "timm"),
    "mnasnet": Recipe("torch_models", ("dynamo", "mnasnet1_0"), "timm"),
    "resnext50": Recipe("torch_models", ("torchscript", "resnext50_32x4d"), "timm"),
    "googlenet": Recipe("torch_models", ("torchscript", "googlenet"), "timm"),
    "piper-high": Recipe("download", ("rhasspy/piper-voices", "en/en_GB/cori/high/en_GB-cori-high.onnx")),
    "mobilenet-v3-small": Recipe("torch_models", ("torchscript", "mobilenet_v3_small"), "timm"),
    "fcn-resnet50": Recipe("torch_models", ("torchscript", "fcn_resnet50"), "timm"),
    "efficientnet-v2-s": Recipe("torch_models", ("dynamo", "efficientnet_v2_s"), "timm"),
    "mpnet": Recipe("by_optimum", ("sentence-transformers/all-mpnet-base-v2", "token-classification")),
    "bert-ner": Recipe("by_optimum", ("dslim/bert-base-NER", "token-classification")),
    "distilbert-squad-dynamic": Recipe("by_onnxruntime", ("dynamic",), source="distilbert-squad"),
    "keras-xception": Recipe("by_tf2onnx", ("Xception",)),
    "alexnet": Recipe("torch_models", ("torchscript", "alexnet"), "timm"),
    "regnet-x": Recipe("torch_models", ("torchscript", "regnet_x_1_6gf"), "timm"),
    "maxvit-t": Recipe("torch_models", ("torchscript", "maxvit_t"), "timm"),
    "roberta": Recipe("by_optimum", ("FacebookAI/roberta-base", "text-classification")),
    "whisper-base-encoder": Recipe("export", ("speech", "openai/whisper-base")),
    "keras-mobilenet-v3": Recipe("by_tf2onnx", ("MobileNetV3Large",)),
    "e5-small-4-bit": Recipe("by_onnxruntime", ("4-bit",), source="e5-small"),
    "wide-resnet50": Recipe("torch_models", ("torchscript", "wide_resnet50_2"), "timm"),
    "swin-v2-t": Recipe("torch_models", ("dynamo", "swin_v2_t"), "timm"),
    "t5-small-encoder": Recipe("by_optimum", ("google-t5/t5-small", "text2text-generation", "encoder_model.onnx")),
    "keras-densenet121": Recipe("by_tf2onnx", ("DenseNet121",)),
    "e5-small-dynamic": Recipe("by_onnxruntime", ("dynamic",), source="e5-small"),
    "reranker-float16": Recipe("by_onnxruntime", ("float16",), source="reranker"),
    "e5-small": Recipe("by_optimum", ("intfloat/e5-small-v2", "token-classification")),
    "e5-small-optimized": Recipe("by_onnxruntime", ("optimize",), source="e5-small"),
    "distilbert-squad": Recipe(
        "by_optimum", ("distilbert/distilbert-base-cased-distilled-squad", "question-answering")
    ),
    "keras-resnet50-v2": Recipe("by_tf2onnx", ("ResNet50V2",)),
    **{
        name: Recipe("tables", (name,))
        for name in (
            "extra-trees",
            "linear-discriminant",
            "adaboost",
            "bagging",
            "polynomial",
            "gaussian-mixture",
            "svr",
        )
    },
    **{
        name: Recipe("yolo", (name,))
        for name in (
            "yolo11n",
            "yolo11n-seg",
            "yolov8n-pose",
            "yolov5n",
            "yolo12n",
            "yolov10n",
            "yolov9t",
            "yolo11n-obb",
        )
    },
    **{
        name: Recipe("architectures", (name,), "timm")
        for name in (
            *("r2plus1d", "raft-small", "faster-rcnn", "deberta-v3"),
            *("conformer", "sam-decoder", "real-esrgan", "patch-tst"),
            *("mobilevit", "segformer", "depth-anything", "rt-detr", "swin2sr"),
            *("encodec-decoder", "clip-text", "mobilebert", "modernbert"),
            *("hifi-gan", "wavlm", "s3d", "mask-rcnn", "levit", "poolformer", "pvt-v2", "convbert", "squeezebert"),
            *("ast", "pythia", "electra", "xlnet", "focalnet", "ghostnet", "gmlp", "edgenext"),
        )
    },
    "mobilenet-v3-qoperator": Recipe("by_onnxruntime", ("qoperator",), source="mobilenet-v3-small"),
    **{
        name: Recipe("tables", (name,))
        for name in ("gaussian-process", "stacking", "calibrated-svm", "kernel-pca", "binned-ridge")
    },
    "dinov2-small": Recipe("export", ("image", "facebook/dinov2-small")),
    "reranker": Recipe("by_optimum", ("cross-encoder/ms-marco-MiniLM-L6-v2", "text-classification")),
    "reranker-dynamic": Recipe("by_onnxruntime", ("dynamic",), source="reranker"),
    "keras-nasnet-mobile": Recipe("by_tf2onnx", ("NASNetMobile",)),
    **{name: Recipe("tables", (name,)) for name in ("gradient-boosting", "pca-k-means")},
    "distilgpt2": Recipe("by_optimum", ("distilbert/distilgpt2", "text-generation")),
    "keras-efficientnet-v2": Recipe("by_tf2onnx", ("EfficientNetV2B0",)),
    "whisper-tiny-encoder-dynamic": Recipe("by_onnxruntime", ("dynamic",), source="whisper-tiny-encoder"),
    **{name: Recipe("tables", (name,)) for name in ("neighbours", "isolation-forest", "naive-bayes")},
    "wav2vec2": Recipe("by_optimum", ("facebook/wav2vec2-base-960h", "automatic-speech-recognition")),
    "whisper-tiny-decoder": Recipe(
        "by_optimum", ("openai/whisper-tiny", "automatic-speech-recognition-with-past", "decoder_model_merged.onnx")
    ),
    "t5-encoder": Recipe("by_optimum", ("google/flan-t5-small", "text2text-generation", "encoder_model.onnx")),
    "keras-mobilenet-v2": Recipe("by_tf2onnx", ("MobileNetV2",)),
    "keras-text": Recipe("by_tf2onnx", ("text",)),
    "minilm-float16": Recipe("by_onnxruntime", ("float16",), source="minilm"),
    "minilm-4-bit": Recipe("by_onnxruntime", ("4-bit",), source="minilm"),
    "minilm-optimized": Recipe("by_onnxruntime", ("optimize",), source="minilm"),
    "resnet18-static": Recipe("by_onnxruntime", ("static",), source="resnet18"),
    "bilstm-dynamic": Recipe("by_onnxruntime", ("dynamic",), source="bilstm"),
    "whisper-tiny-decoder-dynamic": Recipe("by_onnxruntime", ("dynamic",), source="whisper-tiny-decoder"),
    **{
        name: Recipe("tables", (name,))
        for name in ("lightgbm", "xgboost", "random-forest", "svc", "one-hot", "string-columns", "tf-idf")
    },
}
