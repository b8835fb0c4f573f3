"""A model repository for NVIDIA's Triton Inference Server."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from google.protobuf.text_encoding import CEscape

from ilc.runtime.artifact import Archive, Bytes, as_entry
from ilc.runtime.batching.independence import leading_dimensions
from ilc.runtime.errors import OptionError, UnsupportedError
from ilc.runtime.gpu.library import FULL, engine_package
from ilc.runtime.gpu.trt import ENGINE
from ilc.runtime.runners.ort import GRAPH, WEIGHTS
from ilc.runtime.signature import TensorSpec
from ilc.serving.tensors import DATATYPES, as_configured

_ENUMERATIONS = ("data_type", "kind")
_WITHOUT_TF32 = {"name": "cuda", "parameters": {"key": "use_tf32", "value": "0"}}


def repository(archive: Archive, name: str, max_batch: int | None) -> tuple[dict[str, Bytes], list[str]]:
    """Its files, and what its user has to know."""
    _check(archive)
    is_engine, on_gpu = archive.runtime == "tensorrt", "gpus" in archive.requires
    inputs, outputs = (
        [replace(spec, dtype="float32") if is_engine and spec.dtype == "float64" else spec for spec in side]
        for side in (archive.signature.inputs, archive.signature.outputs)
    )
    inputs = [spec for spec in inputs if is_engine or not spec.optional]
    if max_batch:
        _check_batch(archive, inputs, max_batch)
    shape_tensors = archive.manifest.options.get("values") or {}
    profiles = [str(number) for number in range(len(archive.details.get("profiles") or [None]))]
    config: dict[str, Any] = {
        "name": name,
        "backend": "tensorrt" if is_engine else "onnxruntime",
        "max_batch_size": max_batch or 0,
        "input": [
            _tensor(x, max_batch) | ({"is_shape_tensor": True} if x.name in shape_tensors else {}) for x in inputs
        ],
        "output": [_tensor(spec, max_batch) for spec in outputs],
        "instance_group": {"kind": "KIND_GPU" if on_gpu else "KIND_CPU", "profile": profiles * is_engine},
        "dynamic_batching": [{}] * bool(max_batch),
        "optimization": [{"execution_accelerators": {"gpu_execution_accelerator": _WITHOUT_TF32}}]
        * (on_gpu and not is_engine),
    }
    # With external data, model.onnx is a folder that holds a file of the same name.
    places = {ENGINE: "model.plan"} if is_engine else {file: f"{GRAPH}/{file}" for file in (GRAPH, WEIGHTS)}
    files = {f"{name}/1/{place}": archive.files[file] for file, place in places.items()}
    files[f"{name}/config.pbtxt"] = as_entry("".join(_lines(config)).encode())
    return files, list(_notes(archive))


def _check(archive: Archive) -> None:
    if archive.runtime == "decoder":
        raise UnsupportedError(f"{archive.path} generates text, which Triton's backends would not do; use ilc serve")
    if archive.runtime not in ("tensorrt", "onnxruntime", "onnxruntime-cuda") or archive.details.get("simulated"):
        raise UnsupportedError(
            f"Triton has no backend for the target {archive.manifest.target}. Compile for trt, cuda or ort-cpu."
        )
    if archive.runtime == "tensorrt" and (ENGINE not in archive.files or engine_package(archive.requires)[0] != FULL):
        raise UnsupportedError(
            f"Triton needs an engine of the builder {FULL}, and {archive.path} has none. "
            f"On the GPU machine, run `ilc build ARTIFACT --builder {FULL}`."
        )


def _check_batch(archive: Archive, inputs: list[TensorSpec], max_batch: int) -> None:
    """Only the shapes: that rows do not affect each other is the user's word."""
    try:
        leading = leading_dimensions(archive.signature)
    except UnsupportedError as error:
        raise OptionError(f"{str(error).rpartition('. ')[0]}. Leave out --max-batch.") from error
    if others := [spec.name for spec in inputs if spec.name not in leading]:
        raise OptionError(f"Triton batches every input, and {others[0]!r} has no batch axis. Leave out --max-batch.")
    for limits in map(archive.signature.dimensions.__getitem__, leading.values()):
        if limits.min > 1 or limits.max < max_batch:
            raise OptionError(f"the batch runs from {limits.min} to {limits.max}, and not from 1 to {max_batch}")


def _tensor(spec: TensorSpec, max_batch: int | None) -> dict[str, Any]:
    if spec.dtype not in DATATYPES or not spec.shape or 0 in spec.shape:
        raise UnsupportedError(
            f"Triton takes tensors of a known rank that are neither scalar nor empty, and {spec.name!r} is "
            f"{spec.type_text}. Use ilc serve, or export the model with such tensors alone."
        )
    own = as_configured(replace(spec, shape=spec.shape[bool(max_batch) :]))
    return own if own["dims"] else own | {"dims": [1], "reshape": {}}


def _notes(archive: Archive) -> Iterator[str]:
    if archive.runtime == "tensorrt":
        _, version, or_later = engine_package(archive.requires)
        gpus = archive.requires.get("gpu_name") or ", ".join(archive.requires["gpus"])
        yield f"Triton must have TensorRT {version}{' or later' * or_later}, and run on {gpus}"
        if any(spec.dtype == "float64" for spec in (*archive.signature.inputs, *archive.signature.outputs)):
            yield "its float64 inputs and outputs are float32 there"
        if or_later:
            yield "start it with --backend-config=tensorrt,version-compatible=true"
    else:
        yield f"the graph was checked with ONNX Runtime {archive.manifest.tools['onnxruntime']}"
    if optional := [spec.name for spec in archive.signature.inputs if spec.optional]:
        yield f"{', '.join(optional)} {'must be given' if archive.runtime == 'tensorrt' else 'keep their defaults'}"
    for name in archive.manifest.labels:
        yield f"{name} holds numbers; `ilc inspect --json` lists their labels"
    if archive.manifest.processor:
        yield "it takes tensors, since the tokenizer and the audio features stay in the artifact"


def _lines(message: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    """In protobuf's text format."""
    for key, value in message.items():
        if isinstance(value, list) and value and not isinstance(value[0], Mapping):
            yield f"{indent}{key}: [{', '.join(map(_literal, value))}]\n"
            continue
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, Mapping):
                yield from (f"{indent}{key} {{\n", *_lines(each, f"{indent}  "), f"{indent}}}\n")
            else:
                yield f"{indent}{key}: {each if key in _ENUMERATIONS else _literal(each)}\n"


def _literal(value: str | int) -> str:
    return f'"{CEscape(value.encode(), False)}"' if isinstance(value, str) else json.dumps(value)
