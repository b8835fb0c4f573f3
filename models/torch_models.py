"""Export torchvision's networks and recurrent layers with either of PyTorch's exporters. The weights are random."""

import sys
from functools import partial

import torch
import torchvision


class Tagger(torch.nn.Module):
    """Two recurrent layers that read both ways, and a score for each token."""

    def __init__(self, layer: type[torch.nn.LSTM | torch.nn.GRU]) -> None:
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(30000, 128), torch.nn.Linear(512, 17)
        self.layers = layer(128, 256, num_layers=2, bidirectional=True, batch_first=True)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(self.embedding(tokens))[0])


_BATCH_NORMS = torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d
TAGGERS = {"bilstm": partial(Tagger, torch.nn.LSTM), "bigru": partial(Tagger, torch.nn.GRU)}


def settle(model: torch.nn.Module, images: torch.Tensor) -> torch.nn.Module:
    """Takes the BatchNorm statistics from one batch. Without that, the signal dies out through random weights."""
    model.eval()
    for layer in (each for each in model.modules() if isinstance(each, _BATCH_NORMS)):
        layer.train().momentum = 1
    with torch.no_grad():
        model(images)
    return model.eval()


def main(output: str, exporter: str, name: str, side: str = "224") -> None:
    torch.manual_seed(0)
    if name in TAGGERS:
        model, example, axes = TAGGERS[name]().eval(), torch.ones(1, 16).long(), {0: "batch", 1: "sequence"}
    else:
        no_backbone = (
            {"weights_backbone": None} if name not in torchvision.models.list_models(torchvision.models) else {}
        )
        example, axes = torch.randn(2, 3, int(side), int(side)), {0: "batch"}
        model = settle(torchvision.models.get_model(name, **no_backbone), example)
    if name in torchvision.models.list_models(torchvision.models.detection):  # they are traced for one image
        example, axes = example[:1], {}
    if exporter == "dynamo":
        options = {"dynamo": True, "external_data": False, "dynamic_shapes": (axes,)}
    else:
        options = {"dynamo": False, "opset_version": 17, "dynamic_axes": {"input": axes}}
    torch.onnx.export(model, (example,), output, input_names=["input"], **options)


if __name__ == "__main__":
    main(*sys.argv[1:])
