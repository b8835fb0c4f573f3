"""Export a model from huggingface.co, with a dynamic batch and, where the model allows, other dynamic sizes."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import transformers


@dataclass(frozen=True)
class Kind:
    loader: str
    example: dict[str, torch.Tensor]
    axes: dict[int, str]
    outputs: tuple[str, ...] = ("logits",)


# With no padding in the example, the trace may drop the mask.
_MASK = (torch.arange(16) < torch.tensor([[16], [12]])).long()
KINDS = {
    "text": Kind(
        "AutoModelForSequenceClassification",
        {"input_ids": torch.full((2, 16), 1000), "attention_mask": _MASK},
        {0: "batch", 1: "sequence"},
    ),
    "image": Kind("AutoModelForImageClassification", {"pixel_values": torch.zeros(2, 3, 224, 224)}, {0: "batch"}),
    "speech": Kind("AutoModel", {"input_features": torch.zeros(2, 80, 3000)}, {0: "batch"}, ("last_hidden_state",)),
    "detection": Kind(
        "AutoModelForObjectDetection",
        {"pixel_values": torch.zeros(2, 3, 256, 320)},
        {0: "batch", 2: "height", 3: "width"},
        ("logits", "pred_boxes"),
    ),
}


class Positional(torch.nn.Module):
    """The exporter wants tensors in and tensors out."""

    def __init__(self, model: torch.nn.Module, inputs: Sequence[str], outputs: Sequence[str | int]) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = self.model(**dict(zip(self.inputs, inputs, strict=True)))
        return tuple(results[name] for name in self.outputs)


def main(output: str, name: str, repository: str) -> None:
    kind = KINDS[name]
    model = getattr(transformers, kind.loader).from_pretrained(repository, attn_implementation="eager")
    torch.onnx.export(
        Positional(model.encoder if name == "speech" else model, list(kind.example), kind.outputs).eval(),
        tuple(kind.example.values()),
        output,
        input_names=list(kind.example),
        output_names=list(kind.outputs),
        dynamic_axes=dict.fromkeys(kind.example, kind.axes) | {each: {0: "batch"} for each in kind.outputs},
        opset_version=17,
        dynamo=False,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
