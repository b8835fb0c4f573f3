"""/v1/audio/transcriptions and /v1/audio/translations."""

import io
import math
from collections.abc import AsyncIterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from python_multipart import parse_form

from ilc.data.media import read_sound
from ilc.processors.ctc import transcript
from ilc.runtime.errors import InputError
from ilc.runtime.processors import AUDIO, SAMPLE_RATE
from ilc.serving.calls import HEAVY, Call, check_limit
from ilc.serving.catalog import Catalog, Record
from ilc.serving.exchange import Exchange, Reply, events, json_reply
from ilc.serving.openai.common import check_parameters, chosen, error_record
from ilc.serving.served import Inference, Served

_FORMATS = ("json", "text")
_FIXED: dict[str, list[Any]] = {
    "prompt": [""],
    "timestamp_granularities[]": [],
    "include[]": [],
    "chunking_strategy": ["auto"],
}
_EXPANSION = 8  # how many times the limit on a request a recording may take as float32


def _obstacle(served: Served, task: str) -> str | None:
    if served.generator and "speech" in served.generator.decoder.described:
        return None
    if "ctc" in served.processor and task == "transcribe":
        return None
    return f"does not {task} speech. Compile one such as Whisper from its folder"


async def _answer(task: str, catalog: Catalog, exchange: Exchange) -> Reply:
    call, body = exchange.call, await exchange.body()
    given, name, data = await call.work("parse", HEAVY, partial(_read_form, exchange.headers, body))
    served = chosen(catalog, call, given, partial(_obstacle, task=task))
    check_parameters(given, ("language", "temperature", "response_format", "stream"), _FIXED)
    if (form := given.get("response_format", "json")) not in _FORMATS:
        raise InputError(f"response_format must be 'json' or 'text', not {form!r}: this server gives no timestamps")
    samples, rate = await _decoded(call, name, data)
    pieces = await _pieces(served, call, {AUDIO: samples, SAMPLE_RATE: rate}, task, given)

    async def records() -> AsyncIterator[Record]:
        text = ""
        async for piece in pieces:
            if piece := piece if text else piece.lstrip():
                text += piece
                yield {"type": "transcript.text.delta", "delta": piece}
        yield {"type": "transcript.text.done", "text": text}

    if given.get("stream", "").lower() == "true":
        return events(records(), lambda error: error_record(call.refused(error)))
    text = [each async for each in records()][-1]["text"]
    if form == "text":
        return Reply([f"{text}\n".encode()], "text/plain; charset=utf-8")
    return json_reply({"text": text, "usage": {"type": "duration", "seconds": math.ceil(len(samples) / rate)}})


transcribe, translate = partial(_answer, "transcribe"), partial(_answer, "translate")


def _read_form(headers: Mapping[bytes, bytes], body: bytes) -> tuple[dict[str, str], Path, bytes]:
    """The fields, and the file's name and contents."""
    fields, files = dict[str, str](), list[Any]()

    def note(field: Any) -> None:
        fields[field.field_name.decode(errors="replace")] = (field.value or b"").decode(errors="replace")

    try:
        parse_form({"Content-Type": headers.get(b"content-type", b"")}, io.BytesIO(body), note, files.append)
        if [each.field_name for each in files] != [b"file"]:
            raise ValueError(f"its files are {[(each.field_name or b'').decode(errors='replace') for each in files]}")
        files[0].file_object.seek(0)
        return fields, Path((files[0].file_name or b"file").decode(errors="replace")), files[0].file_object.read()
    except ValueError as error:
        raise InputError(f"the request must be multipart/form-data with the recording as 'file' ({error})") from error
    finally:
        for each in files:
            each.close()


async def _decoded(call: Call, name: Path, data: bytes) -> tuple[Any, int]:
    none, rate, seconds = await call.work("parse", HEAVY, partial(read_sound, name, 0, data))
    size, flag = math.ceil(seconds * rate) * none.shape[1] * none.itemsize, f"{_EXPANSION} times --max-request-size"
    check_limit(size, _EXPANSION * call.limits.request_bytes, "the recording would take {} bytes once decoded", flag)
    call.reserve(size)
    samples, _, _ = await call.work("parse", HEAVY, partial(read_sound, name, seconds + 1, data))
    if not len(samples):
        raise InputError(f"{name} holds no sound")
    return samples, rate


async def _pieces(served: Served, call: Call, sound: Record, task: str, given: Mapping[str, str]) -> AsyncIterator[str]:
    try:
        temperature = float(given["temperature"]) if given.get("temperature") else None
    except ValueError as error:
        raise InputError(f"temperature must be a number, not {given['temperature']!r}") from error
    if served.generator:
        speech = served.generator.decoder.described["speech"]
        # Clients name the language and the task even to a model that knows only English.
        language = None if given.get("language") == "en" and not speech.get("languages") else given.get("language")
        how: Record = {"language": language or None, "temperature": temperature}
        how["task"] = None if task == "transcribe" and not speech.get("tasks") else task
        _, pieces = await served.generator.start(call, lambda x: x.add(x.model.generate(**sound, **how)))
        return (piece.text async for piece in pieces)

    async def whole(text: str) -> AsyncIterator[str]:
        yield text

    asked, alphabet = Inference(sound, {"logits": True}), served.processor["ctc"]
    return whole(await served.answer(call, HEAVY, lambda: asked, lambda _, y: transcript(y["logits"][0], alphabet)))
