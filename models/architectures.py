"""Export networks that each have inputs of their own: video, sound, prompts, series. The weights are random."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torchvision
import transformers

from models.torch_models import settle


@dataclass(frozen=True)
class Network:
    model: torch.nn.Module
    example: dict[str, torch.Tensor]
    axes: dict[int, str] = field(default_factory=lambda: {0: "batch"})
    output: str | int | None = None  # the one to keep, of several
    dynamo: bool = False


class Positional(torch.nn.Module):
    """The exporter wants tensors in and one tensor out."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.model, self.network = network.model, network

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.network.example, inputs, strict=True)))[self.network.output]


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
    config = transformers.DebertaV2Config(num_hidden_layers=6, **sizes, **relative, **shared)
    return of_tokens(transformers.DebertaV2Model(config), "last_hidden_state")


def conformer() -> Network:
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4, "num_hidden_layers": 6}
    model = transformers.Wav2Vec2BertForCTC(transformers.Wav2Vec2BertConfig(vocab_size=500, **sizes))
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
    model = transformers.PatchTSTForPrediction(transformers.PatchTSTConfig(prediction_length=96, **sizes))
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
}


def main(output: str, name: str) -> None:
    torch.manual_seed(0)
    network = NETWORKS[name]()
    model, example = (network.model if network.output is None else Positional(network)).eval(), network.example
    if network.dynamo:
        options = {"dynamo": True, "external_data": False, "dynamic_shapes": ((network.axes,) * len(example),)}
    else:
        options = {"dynamo": False, "opset_version": 17, "dynamic_axes": dict.fromkeys(example, network.axes)}
    torch.onnx.export(model, tuple(example.values()), output, input_names=list(example), **options)


if __name__ == "__main__":
    main(*sys.argv[1:])
