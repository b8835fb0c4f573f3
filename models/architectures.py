"""Export networks for video, motion, sound, prompts and series, each with its own inputs. The weights are random."""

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
    tokens = {"input_ids": torch.full((2, 16), 1000), "attention_mask": torch.ones(2, 16).tril(14).long()}
    return Network(transformers.DebertaV2Model(config), tokens, {0: "batch", 1: "sequence"}, "last_hidden_state")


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


NETWORKS: dict[str, Callable[[], Network]] = {
    "r2plus1d": video,
    "raft-small": optical_flow,
    "faster-rcnn": two_stage_detector,
    "deberta-v3": deberta,
    "conformer": conformer,
    "sam-decoder": mask_decoder,
    "real-esrgan": super_resolution,
    "patch-tst": forecaster,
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
