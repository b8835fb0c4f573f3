"""JSON, read and written in pieces. One call of `json` holds the GIL throughout, and would stall the health routes."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ilc.runtime.errors import InputError
from ilc.serving.calls import Refusal

NUMBER_BYTES = 22  # that a float takes, with its comma

_PIECE_BYTES, _PIECE_NUMBERS = 1 << 16, 1 << 12
_MOST_VALUES = 1 << 20  # besides the numbers of tensors. Each becomes an object of up to 80 bytes
_DATA = re.compile(rb'"data"\s*:\s*(?=\[)')
_UP_TO_TEXT = re.compile(rb'[^"{}]*')
_WITHOUT_BRACKETS = bytes.maketrans(b"[]", b"  ")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[],"))
_NAMES = {list: "a list", dict: "an object", str: "a string", int: "a whole number", bool: "true or false"}
_REQUIRED: Any = object()


@dataclass(frozen=True)
class Numbers:
    """A long array that holds no string or object, and has not been parsed yet."""

    text: bytes
    start: int
    end: int

    def pieces(self) -> Iterator[list[Any]]:
        """Its elements, flattened."""
        at, structure = self.start, []
        while at < self.end:
            comma = self.text.find(b",", at + _PIECE_BYTES, self.end)
            piece = self.text[at : self.end if comma < 0 else comma]
            yield json.loads(b"[%b]" % piece.translate(_WITHOUT_BRACKETS))
            structure.append(piece.translate(None, _NOT_STRUCTURE))
            at += len(piece) + 1
        if not _is_regular(b",".join(structure)):
            raise ValueError("its lists differ in length or depth")


def _is_regular(structure: bytes) -> bool:
    """From brackets and commas alone: at each depth, the first list gives the length of them all."""
    depth, unit = len(structure[:32]) - len(structure[:32].lstrip(b"[")), b""
    for closing in range(1, depth + 1):
        length = structure.find(b"]" * closing) + closing - (depth - closing)
        unit = b"".join([b"[", (unit + b",") * ((length - 1) // (len(unit) + 1) - 1), unit, b"]"])
    return unit == structure


def _long_arrays(text: bytes) -> Iterator[Numbers]:
    end = 0
    while found := _DATA.search(text, end):
        start = end = found.end()
        while run := len(_UP_TO_TEXT.match(text, end, end + _PIECE_BYTES)[0]):  # type: ignore[index]
            end += run
        last = text.rfind(b"]", start, end) + 1
        if last - start > _PIECE_BYTES and text[last:end].strip() in (b"", b","):
            yield Numbers(text, start, last)


def parse_object(text: bytes, has_tensors: bool = False, advice: str = "") -> dict[str, Any]:
    """With `has_tensors`, the long arrays under the key "data" come back as `Numbers`."""
    arrays, parts, at = dict[str, Numbers](), list[Any](), 0
    for each in _long_arrays(text) if has_tensors and len(text) > _PIECE_BYTES else ():
        arrays[key := os.urandom(16).hex()] = each
        parts += memoryview(text)[at : each.start], b'"%b"' % key.encode()
        at = each.end
    rest = b"".join([*parts, memoryview(text)[at:]]) if parts else text
    if sum(rest.count(b",", at, at + _MOST_VALUES) for at in range(0, len(rest), _MOST_VALUES)) > _MOST_VALUES:
        raise Refusal(413, f"the JSON has over {_MOST_VALUES} commas outside tensors of numbers; split the request")

    def restored(record: dict[str, Any]) -> dict[str, Any]:
        is_cut = type(record.get("data")) is str and record["data"] in arrays
        return record | {"data": arrays[record["data"]]} if is_cut else record

    try:
        found = json.loads(rest, object_hook=restored if arrays else None)
    except (RecursionError, ValueError) as error:
        raise InputError(f"the request is not valid JSON ({error}).{advice}") from error
    if not isinstance(found, dict):
        raise InputError("the request must be a JSON object")
    return found


def field(record: object, name: str, kind: type, where: str = "the request", default: Any = _REQUIRED) -> Any:
    value = record.get(name) if isinstance(record, dict) else None
    if value is None and default is not _REQUIRED:
        return default
    if type(value) is not kind:
        raise InputError(f"{where} needs {name!r} as {_NAMES[kind]}")
    return value


def encoded(value: object) -> bytes:
    """In ASCII, since a request's text may hold what UTF-8 cannot."""
    return json.dumps(value).encode()


def with_list(record: Mapping[str, Any], key: str, items: Iterable[Iterable[bytes]]) -> Iterator[bytes]:
    """The record, and after its last key a list. Each item is the pieces of one or more elements."""
    yield encoded({**record, key: []})[:-2]
    for number, item in enumerate(items):
        yield b", " if number else b""
        yield from item
    yield b"]}"


def elements_of(array: Any) -> Iterator[list[bytes]]:
    """As items for `with_list`."""
    flat = array.ravel()
    return ([encoded(flat[at : at + _PIECE_NUMBERS].tolist())[1:-1]] for at in range(0, flat.size, _PIECE_NUMBERS))
