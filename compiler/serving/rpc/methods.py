"""Answers each method, from bytes to bytes, so that a request can also be passed on to Ray."""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from ilc.runtime.errors import InputError
from ilc.runtime.signature import TensorSpec
from ilc.serving import tensors
from ilc.serving.calls import CLIENT_LEFT, Call, Refusal, copying
from ilc.serving.catalog import (
    SERVER,
    Catalog,
    configuration_of,
    continuing,
    generator_of,
    heading_of,
    metadata_of,
    outputs_asked,
)
from ilc.serving.json_text import parse_object
from ilc.serving.lifetime import Answers
from ilc.serving.rpc.messages import field_of, message_type, serialized
from ilc.serving.served import Inference, Served

INFER, STREAM, HEALTH_CHECK = "ModelInfer", "ModelStreamInfer", "Check"
# Of an answer, as it is sent. grpc makes the last one on the event loop, where the health routes wait for it.
COPIES = 4

_SERVING, _NOT_SERVING = 1, 2  # in gRPC's own health service
_RAW_OUTPUT, _STREAMED_RESPONSE = 6, 2  # fields' numbers
_PIECE_NUMBERS = 1 << 14
_MARKS_THE_END = "triton_enable_empty_final_response"
# As Triton's backend for vLLM names them.
_PROMPT_INPUTS = {
    name: TensorSpec(name, dtype, None)
    for name, dtype in (("text_input", "object"), ("sampling_parameters", "object"), ("stream", "bool"))
}

Question = Callable[[Catalog, Callable[[], Served]], bytes]  # given a function that finds the model that was named
_HEALTH: dict[str, Question] = {
    "ServerLive": lambda catalog, model: serialized("ServerLiveResponse", live=True),
    "ServerReady": lambda catalog, model: serialized("ReadyResponse", ready=catalog.is_ready),
    "ModelReady": lambda catalog, model: serialized("ReadyResponse", ready=_exists(model) and catalog.is_ready),
    HEALTH_CHECK: lambda catalog, model: serialized(
        "HealthCheckResponse", status=_SERVING if catalog.is_ready else _NOT_SERVING
    ),
}
_QUESTIONS: dict[str, Question] = _HEALTH | {
    "ServerMetadata": lambda catalog, model: serialized("ServerMetadataResponse", **SERVER),
    "ModelMetadata": lambda catalog, model: serialized("ModelMetadataResponse", **metadata_of(model())),
    "ModelConfig": lambda catalog, model: serialized("ModelConfigResponse", config=configuration_of(model())),
    "RepositoryIndex": lambda catalog, model: serialized("RepositoryIndexResponse", models=catalog.index()),
}
UNARY = (INFER, *_QUESTIONS)


async def answer(catalog: Catalog, method: str, payload: bytes, authorization: bytes) -> Answers:
    call = Call(catalog.admission, method)
    call.limits = replace(call.limits, response_bytes=call.limits.response_bytes // COPIES)
    call.status = CLIENT_LEFT  # until there is an answer
    try:
        if method not in _HEALTH:
            catalog.admission.check_key(authorization)
        if method in _QUESTIONS:
            found = _QUESTIONS[method](catalog, partial(_named, catalog, call, payload))
            call.status = 200
            yield found
            return
        await call.accept()
        call.reserve(len(payload))
        async for pieces in _infer(catalog, call, payload, method == STREAM):
            pieces = field_of(_STREAMED_RESPONSE, pieces) if method == STREAM else pieces
            yield await call.work("serialize", copying(sum(map(len, pieces))), partial(b"".join, pieces))
        call.status = 200
    except Exception as error:
        cause = str(call.refused(error))
        yield call.status, cause
    finally:
        call.end()


def _parsed(kind: str, payload: bytes) -> Any:
    try:
        return message_type(kind).FromString(payload)
    except DecodeError as error:
        raise InputError(f"the request is not a valid {kind}: {error}") from error


def _named(catalog: Catalog, call: Call, payload: bytes) -> Served:
    asked = _parsed("Named", payload)
    return catalog.find(call, asked.name, asked.version)


def _exists(model: Callable[[], Served]) -> bool:
    try:
        return bool(model())
    except Refusal:
        return False


async def _infer(catalog: Catalog, call: Call, payload: bytes, streams: bool) -> AsyncIterator[list[bytes]]:
    request = await call.work("parse", copying(len(payload)), partial(_parsed, "ModelInferRequest", payload))
    served = catalog.find(call, request.model_name, request.model_version)
    heading = heading_of(served, request.id)
    if served.generator and any(x.name == "text_input" for x in request.inputs):
        async for pieces in _generate(served, call, request, len(payload), streams):
            yield pieces
        return

    if _parameters(request, "the request").get(_MARKS_THE_END):
        heading |= {"parameters": [_final(True)]}

    def read() -> Inference:
        for each in request.outputs:
            _parameters(each, f"output {each.name!r}")
        named = dict.fromkeys((each.name for each in request.outputs), True)
        return Inference(_feeds(request, served.inputs), outputs_asked(served, named, True))

    is_in_place = request.raw_input_contents and not (
        served.reads_audio or any(x.datatype == "BYTES" for x in request.inputs)
    )
    size = copying(len(payload)) if is_in_place else len(payload)
    yield await served.answer(call, size, read, lambda job, outputs: _response(heading, outputs))


async def _generate(served: Served, call: Call, request: Any, size: int, streams: bool) -> AsyncIterator[list[bytes]]:
    feeds = await call.work("parse", size, partial(_feeds, request, _PROMPT_INPUTS))
    if strangers := [name for name, x in feeds.items() if x.size != 1]:
        raise InputError(f"input {strangers[0]!r} must have one element")
    given, heading = {name: x.item() for name, x in feeds.items()}, heading_of(served, request.id)
    how = _parameters(request, "the request") | parse_object(given.get("sampling_parameters", "{}").encode())
    how.pop(_MARKS_THE_END, None)
    _, pieces = await generator_of(served).start(call, continuing(given["text_input"], how))
    held = ""
    async for piece in pieces:
        held += piece.text
        if piece.finish_reason or (streams and given.get("stream", True)):
            parameters = [_final(bool(piece.finish_reason))]
            if piece.finish_reason:
                parameters.append({"key": "finish_reason", "value": {"string_param": piece.finish_reason}})
            yield _response(heading | {"parameters": parameters}, {"text_output": np.array([held], object)})
            held = ""


def _final(is_last: bool) -> dict[str, Any]:
    return {"key": "triton_final_response", "value": {"bool_param": is_last}}


def failure_in_a_stream(payload: bytes, cause: str) -> bytes:
    """With the id of its request, if that can be read."""
    heading = b""
    with suppress(DecodeError):
        heading = serialized("ModelInferResponse", id=message_type("Identified").FromString(payload).id)
    return serialized("ModelStreamInferResponse", error_message=cause, infer_response=heading)


def _parameters(record: Any, where: str) -> dict[str, Any]:
    found = {each.key: value for each in record.parameters for _, value in each.value.ListFields()}
    tensors.check_offered(found, where)
    return found


def _feeds(request: Any, specs: Mapping[str, TensorSpec]) -> dict[str, Any]:
    feeds, raw = dict[str, Any](), request.raw_input_contents
    for given in request.inputs:
        _parameters(given, f"input {given.name!r}")
    if raw and len(raw) != len(request.inputs):
        raise InputError(f"the request has {len(request.inputs)} inputs, and raw contents for {len(raw)}")
    for position, given in enumerate(request.inputs):
        spec = tensors.input_named(given.name, specs, feeds)
        read = (
            partial(tensors.from_bytes, memoryview(raw[position])) if raw else partial(_from_contents, given.contents)
        )
        feeds[spec.name] = tensors.read_tensor(spec, given.datatype, list(given.shape), partial(read, spec))
    return feeds


def _from_contents(contents: Any, spec: TensorSpec) -> Any:
    values: Any = next((values for _, values in contents.ListFields()), [])
    parts: Iterable[Any] = (values[at : at + _PIECE_NUMBERS] for at in range(0, len(values) or 1, _PIECE_NUMBERS))
    parts = ([x.decode() for x in part] for part in parts) if contents.bytes_contents else parts
    return np.concatenate([tensors.from_values(part, spec) for part in parts])


def _response(heading: Mapping[str, Any], outputs: Mapping[str, Any]) -> list[bytes]:
    described = [{"name": n, "datatype": tensors.datatype_of(y.dtype), "shape": y.shape} for n, y in outputs.items()]
    contents = (piece for y in outputs.values() for piece in field_of(_RAW_OUTPUT, list(tensors.to_bytes(y))))
    return [serialized("ModelInferResponse", **heading, outputs=described), *contents]
