"""Export networks that each have inputs of their own: video, sound, prompts, series. The weights are random."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field

import timm
import torch
import torchvision
import transformers

from models.export import Positional
from models.torch_models import settle


@dataclass(frozen=True)
class Network:
    model: torch.nn.Module
    example: dict[str, torch.Tensor]
    axes: dict[int, str] = field(default_factory=lambda: {0: "batch"})
    output: str | int | None = None  # the one to keep, of several
    dynamo: bool = False


def video() -> Network:
    return Network(torchvision.models.video.r2plus1d_18(), {"input": torch.randn(1, 3, 4, 112, 112)})


def optical_flow() -> Network:
    frames = {name: torch.randn(1, 3, 128, 160) for name in ("image1", "image2")}
    return Network(torchvision.models.optical_flow.raft_small(), frames, {}, -1)


def two_stage_detector() -> Network:
    model = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, num_classes=11)
    return Network(settle(model, torch.randn(2, 3, 320, 320)), {"input": torch.randn(1, 3, 320, 320)}, {})


def deberta() -> Network:
    """With the relative attention of DeBERTa-v3-xsmall."""
    sizes = {"vocab_size": 30000, "hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6}
    relative = {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]}
    shared = {"share_att_key": True, "norm_rel_ebd": "layer_norm", "position_biased_input": False}
    return of_tokens(named("DebertaV2", num_hidden_layers=6, **sizes, **relative, **shared), "last_hidden_state")


def conformer() -> Network:
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4, "num_hidden_layers": 6}
    model = named("Wav2Vec2Bert", "ForCTC", vocab_size=500, **sizes)
    return Network(model, {"input_features": torch.randn(2, 100, 160)}, {0: "batch", 1: "frames"}, "logits")


def mask_decoder() -> Network:
    """What Segment Anything runs for each click."""
    config = transformers.SamConfig(vision_config={"num_hidden_layers": 1, "initializer_range": 0.02})
    click = {"image_embeddings": torch.randn(1, 256, 64, 64), "input_points": torch.rand(1, 1, 2, 2)}
    return Network(
        transformers.SamModel(config), click | {"input_labels": torch.ones(1, 1, 2).long()}, {}, "pred_masks"
    )


def super_resolution() -> Network:
    """Real-ESRGAN's compact network, which enlarges four times."""
    layers: list[torch.nn.Module] = []
    for channels in (3, *[64] * 16):
        layers += [torch.nn.Conv2d(channels, 64, 3, padding=1), torch.nn.PReLU(64)]
        torch.nn.init.kaiming_normal_(layers[-2].weight, 0.25)
    model = torch.nn.Sequential(*layers, torch.nn.Conv2d(64, 48, 3, padding=1), torch.nn.PixelShuffle(4))
    return Network(model, {"input": torch.randn(1, 3, 32, 32)}, {0: "batch", 2: "height", 3: "width"})


def forecaster() -> Network:
    """The TorchScript exporter writes an invalid graph for this one."""
    sizes = {"context_length": 512, "patch_length": 16, "patch_stride": 8, "num_input_channels": 7}
    model = named("PatchTST", "ForPrediction", prediction_length=96, **sizes)
    return Network(model, {"past_values": torch.randn(2, 512, 7)}, output="prediction_outputs", dynamo=True)


def of_images(model: torch.nn.Module, side: int, output: str, dynamo: bool = False) -> Network:
    images = torch.randn(2, 3, side, side)
    return Network(settle(model, images), {"pixel_values": images}, output=output, dynamo=dynamo)


def of_tokens(model: torch.nn.Module, output: str, dynamo: bool = False) -> Network:
    tokens = {"input_ids": torch.full((2, 16), 1000), "attention_mask": torch.ones(2, 16).tril(14).long()}
    return Network(model, tokens, {0: "batch", 1: "sequence"}, output, dynamo)


def named(kind: str, head: str = "Model", **settings: object) -> torch.nn.Module:
    """One of transformers' models, with its default sizes but for these."""
    return getattr(transformers, kind + head)(getattr(transformers, f"{kind}Config")(**settings))


def real_time_detector() -> Network:
    """RT-DETR on a ResNet-18."""
    stages = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "out_indices": [2, 3, 4]}
    sizes = {"encoder_in_channels": [128, 256, 512], "hidden_expansion": 0.5, "decoder_layers": 3, "num_labels": 80}
    model = named("RTDetr", "ForObjectDetection", backbone_config=transformers.RTDetrResNetConfig(**stages), **sizes)
    return of_images(model, 320, "pred_boxes")


def codec() -> Network:
    """EnCodec's decoder."""
    frames = {"input": torch.randn(2, 128, 75)}
    return Network(named("Encodec").decoder, frames, {0: "batch", 2: "frames"})


def vocoder() -> Network:
    """HiFi-GAN, as SpeechT5 has it."""
    model = named("SpeechT5HifiGan", "", initializer_range=0.03)
    return Network(model, {"spectrogram": torch.randn(2, 20, 80)}, {0: "batch", 1: "frames"})


def speech_encoder() -> Network:
    sound = {"input_values": torch.randn(2, 16000)}
    return Network(named("WavLM", num_hidden_layers=4), sound, {0: "batch", 1: "samples"}, "last_hidden_state")


def sound_classifier() -> Network:
    model = named("AST", "ForAudioClassification", num_hidden_layers=4, max_length=128, num_labels=35)
    return Network(model, {"input_values": torch.randn(2, 128, 128)}, output="logits")


def pythia() -> Network:
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8, "num_hidden_layers": 6}
    return of_tokens(named("GPTNeoX", use_cache=False, **sizes), "last_hidden_state", dynamo=True)


def from_timm(name: str) -> Network:
    images, model = torch.randn(2, 3, 224, 224), timm.create_model(name)
    model.reset_classifier(1000)  # some start with a head of zeros
    return Network(settle(model, images), {"input": images})


def separable_video() -> Network:
    clips = torch.randn(2, 3, 16, 224, 224)
    return Network(settle(torchvision.models.video.s3d(), clips), {"input": clips})


def instance_segmenter() -> Network:
    sizes = {"min_size": 224, "rpn_post_nms_top_n_test": 50, "box_detections_per_img": 10, "num_classes": 11}
    model = torchvision.models.detection.maskrcnn_resnet50_fpn(weights_backbone=None, **sizes)
    return Network(settle(model, torch.randn(2, 3, 224, 224)), {"input": torch.randn(1, 3, 224, 224)}, {})


def restorer() -> Network:
    """Swin2SR's lightweight network."""
    sizes = {"embed_dim": 60, "depths": [6] * 4, "num_heads": [6] * 4, "upsampler": "pixelshuffledirect"}
    return of_images(named("Swin2SR", "ForImageSuperResolution", **sizes), 64, "reconstruction")


def modern_bert() -> Network:
    sizes = {"hidden_size": 384, "intermediate_size": 576, "num_attention_heads": 6, "num_hidden_layers": 10}
    return of_tokens(named("ModernBert", **sizes), "last_hidden_state", dynamo=True)


NETWORKS: dict[str, Callable[[], Network]] = {
    "r2plus1d": video,
    "raft-small": optical_flow,
    "faster-rcnn": two_stage_detector,
    "deberta-v3": deberta,
    "conformer": conformer,
    "sam-decoder": mask_decoder,
    "real-esrgan": super_resolution,
    "patch-tst": forecaster,
    "mobilevit": lambda: of_images(named("MobileViT", "ForImageClassification", num_labels=1000), 256, "logits"),
    "segformer": lambda: of_images(named("Segformer", "ForSemanticSegmentation", num_labels=150), 512, "logits"),
    "depth-anything": lambda: of_images(named("DepthAnything", "ForDepthEstimation"), 266, "predicted_depth"),
    "rt-detr": real_time_detector,
    "swin2sr": restorer,
    "encodec-decoder": codec,
    "clip-text": lambda: of_tokens(named("CLIPText", "ModelWithProjection"), "text_embeds"),
    "mobilebert": lambda: of_tokens(named("MobileBert"), "last_hidden_state"),
    "modernbert": modern_bert,
    "hifi-gan": vocoder,
    "ast": sound_classifier,
    "pythia": pythia,
    "electra": lambda: of_tokens(named("Electra"), "last_hidden_state"),
    "xlnet": lambda: of_tokens(named("XLNet", n_layer=4, d_model=512, n_head=8, d_inner=2048), "last_hidden_state"),
    "focalnet": lambda: from_timm("focalnet_tiny_srf"),
    "ghostnet": lambda: from_timm("ghostnet_100"),
    "gmlp": lambda: from_timm("gmlp_ti16_224"),
    "edgenext": lambda: from_timm("edgenext_x_small"),
    "wavlm": speech_encoder,
    "s3d": separable_video,
    "mask-rcnn": instance_segmenter,
    "levit": lambda: of_images(named("Levit", "ForImageClassification", num_labels=1000), 224, "logits"),
    "poolformer": lambda: of_images(named("PoolFormer", "ForImageClassification", num_labels=1000), 224, "logits"),
    "pvt-v2": lambda: of_images(named("PvtV2", "ForImageClassification", num_labels=1000), 224, "logits", True),
    "convbert": lambda: of_tokens(named("ConvBert", num_hidden_layers=4), "last_hidden_state"),
    "squeezebert": lambda: of_tokens(named("SqueezeBert"), "last_hidden_state"),
}


def main(output: str, name: str) -> None:
    torch.manual_seed(0)
    network = NETWORKS[name]()
    model, example = network.model, network.example
    model = (model if network.output is None else Positional(model, list(example), [network.output])).eval()
    if network.dynamo:
        options = {"dynamo": True, "external_data": False, "dynamic_shapes": ((network.axes,) * len(example),)}
    else:
        options = {"dynamo": False, "opset_version": 17, "dynamic_axes": dict.fromkeys(example, network.axes)}
    torch.onnx.export(model, tuple(example.values()), output, input_names=list(example), **options)


if __name__ == "__main__":
    main(*sys.argv[1:])
