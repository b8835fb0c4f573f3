"""The Open Inference Protocol (KServe v2) over HTTP, with Triton's extensions for binary data and for generation."""

import re
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from ilc.runtime.errors import InputError
from ilc.runtime.signature import TensorSpec
from ilc.serving import tensors
from ilc.serving.calls import HEAVY, Refusal
from ilc.serving.catalog import Record, continuing, generator_of, heading_of, outputs_asked
from ilc.serving.exchange import Exchange, Reply, events, gathered, json_reply
from ilc.serving.json_text import Numbers, elements_of, encoded, field, parse_object, with_list
from ilc.serving.served import Inference, Job, Served
from ilc.serving.streams import Piece

HEADER_LENGTH = "Inference-Header-Content-Length"


def error_record(refusal: Refusal) -> Record:
    return {"error": str(refusal)}


async def infer(served: Served, exchange: Exchange) -> Reply:
    body, length = await exchange.body(), exchange.headers.get(HEADER_LENGTH.lower().encode())
    if length is not None and not (re.fullmatch(rb"[0-9]{1,12}", length) and int(length) <= len(body)):
        raise InputError(f"{HEADER_LENGTH} must be a number of bytes, up to the {len(body)} of the body")
    split = len(body) if length is None else int(length)
    is_in_place = not (served.reads_audio or b'"BYTES"' in body[: min(split, HEAVY)])
    size = split if is_in_place else len(body)
    return await served.answer(exchange.call, size, partial(_read, served, body, split), partial(_write, served))


def _parameters(record: object, where: str) -> Any:
    tensors.check_offered(parameters := field(record, "parameters", dict, where, {}), where)
    return parameters


def _read(served: Served, body: bytes, split: int) -> Inference:
    request = parse_object(body[:split], has_tensors=True, advice=f" Binary data needs {HEADER_LENGTH}.")
    rest, feeds = memoryview(body)[split:], dict[str, Any]()
    for given in field(request, "inputs", list):
        spec = tensors.input_named(field(given, "name", str, "each input"), served.inputs, feeds)
        where = f"input {spec.name!r}"
        size = field(_parameters(given, where), "binary_data_size", int, where, None)
        if size is not None and not 0 <= size <= len(rest):
            raise InputError(f"{where} has {size} bytes of binary data, and the body has {len(rest)} left")
        read = partial(_from_json, given, spec) if size is None else partial(tensors.from_bytes, rest[:size], spec)
        datatype, shape = field(given, "datatype", str, where), field(given, "shape", list, where)
        feeds[spec.name], rest = tensors.read_tensor(spec, datatype, shape, read), rest[size or 0 :]
    if rest:
        raise InputError(f"the body has {len(rest)} bytes that belong to no input")

    as_binary, named = field(_parameters(request, "the request"), "binary_data_output", bool, default=False), {}
    for asked in field(request, "outputs", list, default=[]):
        where = f"output {(name := field(asked, 'name', str, 'each output'))!r}"
        named[name] = field(_parameters(asked, where), "binary_data", bool, where, as_binary)
    return Inference(feeds, outputs_asked(served, named, as_binary), field(request, "id", str, default=None))


def _from_json(given: Record, spec: TensorSpec) -> Any:
    if isinstance(numbers := given.get("data"), Numbers):
        return np.concatenate([tensors.from_values(piece, spec) for piece in numbers.pieces()])
    return tensors.from_values(field(given, "data", list, f"input {spec.name!r}"), spec)


def _write(served: Served, job: Job, outputs: Mapping[str, Any]) -> Reply:
    binary = {name: list(tensors.to_bytes(y)) for name, y in outputs.items() if job.asked.outputs[name]}

    def output(name: str, y: Any) -> Iterable[bytes]:
        record = {"name": name, "datatype": tensors.datatype_of(y.dtype), "shape": y.shape}
        if name in binary:
            return [encoded(record | {"parameters": {"binary_data_size": sum(map(len, binary[name]))}})]
        return with_list(record, "data", elements_of(y))

    heading = list(
        gathered(with_list(heading_of(served, job.asked.id), "outputs", map(output, outputs, outputs.values())))
    )
    if not binary:
        return Reply(heading)
    pieces: Iterator[bytes] = (piece for each in (heading, *binary.values()) for piece in each)
    headers = {HEADER_LENGTH: str(sum(map(len, heading)))}
    return Reply(list(gathered(pieces)), "application/octet-stream", headers=headers)


async def _start(served: Served, exchange: Exchange) -> tuple[Record, AsyncIterator[Piece]]:
    generator, (given, _) = generator_of(served), await exchange.json()
    own = {key: x for key, x in given.items() if key not in ("text_input", "id", "parameters")}
    heading = heading_of(served, field(given, "id", str, default=None))
    begin = continuing(field(given, "text_input", str), own | field(given, "parameters", dict, default={}))
    return heading, (await generator.start(exchange.call, begin))[1]


async def generate(served: Served, exchange: Exchange) -> Reply:
    heading, pieces = await _start(served, exchange)
    whole = [piece async for piece in pieces]
    text = "".join(piece.text for piece in whole)
    return json_reply(heading | {"text_output": text, "finish_reason": whole[-1].finish_reason})


async def generate_stream(served: Served, exchange: Exchange) -> Reply:
    heading, pieces = await _start(served, exchange)
    records = (
        heading | {"text_output": x.text} | ({"finish_reason": x.finish_reason} if x.finish_reason else {})
        async for x in pieces
    )
    return events(records, lambda error: error_record(exchange.call.refused(error)))
