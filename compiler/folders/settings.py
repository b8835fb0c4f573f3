"""What a folder says about its model, as the settings that flags would give. The flags override them."""

import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import onnx

from ilc.folders.locate import PREPROCESSOR, PROCESSOR, Folder
from ilc.runtime.errors import ModelError

Settings = dict[str, Any]


@dataclass(frozen=True)
class Reading:
    """Of one folder, for one model. It collects what the summary says."""

    folder: Folder
    graph: onnx.GraphProto
    taken: dict[str, list[str]] = field(default_factory=dict)  # by file
    notes: list[str] = field(default_factory=list)

    @property
    def inputs(self) -> dict[str, list[int | None]]:
        return required_inputs(self.graph)

    @property
    def outputs(self) -> dict[str, list[int | None]]:
        return {each.name: declared_shape(each) for each in self.graph.output}

    def take(self, file: str, *what: str) -> None:
        if what:
            self.taken.setdefault(self.folder.beside[file].shown, []).extend(what)

    def merged(self, file: str, own: Settings, given: Mapping[str, Any] | None) -> Settings:
        self.take(file, *(name.replace("_", " ") for name in own if name not in (given or {})))
        return own | {**(given or {})}

    def decline(self, file: str, setting: str, consequence: str) -> None:
        self.notes.append(f"WARNING: cannot honour {setting} in {self.folder.beside[file].shown}, so {consequence}")

    @contextmanager
    def of(self, file: str, kind: type = dict) -> Iterator[Any]:
        """The file's contents. Other programs wrote them, so any value may be of any type."""
        try:
            yield self.folder.read(file, kind)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise ModelError(
                f"{self.folder.beside[file].path} has a setting that is missing or of the wrong kind "
                f"({type(error).__name__}: {error}). Mend it, or pass --plain."
            ) from error


def declared_shape(info: onnx.ValueInfoProto) -> list[int | None]:
    return [each.dim_value if each.dim_value > 0 else None for each in info.type.tensor_type.shape.dim]


def required_inputs(graph: onnx.GraphProto) -> dict[str, list[int | None]]:
    weights = {each.name for each in graph.initializer}
    return {each.name: declared_shape(each) for each in graph.input if each.name not in weights}


def preprocessor_of(reading: Reading, part: str) -> tuple[str, Settings]:
    """Its file, and its settings. Recent versions of transformers save them as one part of a processor's."""
    if isinstance(nested := reading.folder.read(PROCESSOR).get(part), dict):
        return PROCESSOR, {key: x for key, x in nested.items() if x is not None}
    return PREPROCESSOR, reading.folder.read(PREPROCESSOR)


def class_of(config: Settings) -> str:
    """ViT for a ViTImageProcessorFast."""
    name = str(config.get("image_processor_type") or config.get("feature_extractor_type") or "")
    return re.sub("(ImageProcessor|FeatureExtractor).*", "", name)


def listed(config: Settings, keys: Iterable[str]) -> list[str]:
    return [f"{key}={reprlib.repr(config[key])}" for key in sorted(keys)]


def token_of(config: Settings, key: str, otherwise: str | None = None) -> Any:
    found = config.get(key, otherwise)
    return found["content"] if isinstance(found, dict) else found
