"""The models of a server, and what the Open Inference Protocol says of them on either transport."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ilc.runtime.errors import InputError, some
from ilc.runtime.version import __version__
from ilc.serving.calls import Admission, Call, Refusal
from ilc.serving.served import VERSION, Served
from ilc.serving.streams import Starter, TextGenerator
from ilc.serving.tensors import as_configured, describe

Record = dict[str, Any]

SERVER = {
    "name": "ilc",
    "version": __version__,
    "extensions": ["binary_tensor_data", "generate", "model_configuration"],
}
_GENERATION_PARAMETERS = (
    *("max_tokens", "temperature", "top_k", "top_p", "seed", "stop"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "beams", "length_penalty"),
)


@dataclass(frozen=True)
class Catalog:
    models: Mapping[str, Served]
    admission: Admission

    @property
    def is_ready(self) -> bool:
        return not self.admission.is_draining

    def find(self, call: Call, name: str, version: str = "") -> Served:
        if name not in self.models or version not in ("", VERSION):
            asked = f"version {version} of {name!r}" if name in self.models else f"model {name!r}"
            raise Refusal(404, f"there is no {asked}; this server has {some(map(repr, self.models))}")
        call.model = name
        return self.models[name]

    def index(self) -> list[Record]:
        state = "READY" if self.is_ready else "UNLOADING"
        return [{"name": name, "version": VERSION, "state": state} for name in self.models]


def metadata_of(served: Served) -> Record:
    sides = {side: list(map(describe, getattr(served.model, side))) for side in ("inputs", "outputs")}
    return _platform(served) | {"versions": [VERSION]} | sides


def configuration_of(served: Served) -> Record:
    """With a `max_batch_size` of 0, shapes include their batch axis."""
    sides = {side: list(map(as_configured, getattr(served.model, f"{side}s"))) for side in ("input", "output")}
    return _platform(served) | {"max_batch_size": 0} | sides


def _platform(served: Served) -> Record:
    return {"name": served.name, "platform": f"ilc_{served.model.manifest['target']}"}


def heading_of(served: Served, request_id: str | None) -> Record:
    return {"model_name": served.name, "model_version": VERSION} | ({} if request_id is None else {"id": request_id})


def outputs_asked(served: Served, named: Mapping[str, bool], as_binary: bool) -> Mapping[str, bool]:
    names = [spec.name for spec in served.model.outputs]
    if strangers := [name for name in named if name not in names]:
        raise InputError(f"output {strangers[0]!r} is not one of {names}")
    return named or dict.fromkeys(names, as_binary)


def generator_of(served: Served) -> TextGenerator:
    if not served.generator:
        raise InputError("this model does not generate text; use /infer")
    if "speech" in served.generator.decoder.described:
        raise InputError("this model transcribes; use /v1/audio/transcriptions")
    return served.generator


def continuing(prompt: str, parameters: Mapping[str, Any]) -> Callable[[Starter], None]:
    # Triton's clients send `stream`, and the route says the same.
    how = {key: x for key, x in parameters.items() if key != "stream"}
    if strangers := how.keys() - {*_GENERATION_PARAMETERS}:
        raise InputError(f"there is no parameter {min(strangers)!r}; there are {', '.join(_GENERATION_PARAMETERS)}")
    return lambda starter: starter.generate(prompt, how)
