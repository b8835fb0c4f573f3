"""From sentences to token ids, with the tokenizer that an artifact holds."""

from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

import numpy as np
from tokenizers import Encoding, Tokenizer

from ..errors import InputError
from ..manifest import Json
from ..signature import Feeds, Signature
from . import PROMPT, TEXT, TEXT_PAIR, Processor, check_keys
from .rows import Batching, Row

# What each input of an encoder holds, by the name that every exporter gives it.
INPUTS: dict[str, Callable[[Encoding], Any]] = {
    "input_ids": lambda tokens: tokens.ids,
    "attention_mask": lambda tokens: tokens.attention_mask,
    "token_type_ids": lambda tokens: tokens.type_ids,
    "position_ids": lambda tokens: range(len(tokens)),
}
_KEYS = (TEXT, TEXT_PAIR, PROMPT)
# Fewer texts than this are not worth waking the library's threads for.
_WORTH_THREADS = 16
_LONG_TEXT = 4096  # characters, which take a few milliseconds


def encoding_of(tokenizer: Tokenizer, text: str, pair: str | None = None, adds_special: bool = True) -> Encoding:
    """Only the library's batches let go of the GIL."""
    if len(text) + len(pair or "") < _LONG_TEXT:
        return tokenizer.encode(text, pair, add_special_tokens=adds_special)
    return tokenizer.encode_batch([text if pair is None else (text, pair)], add_special_tokens=adds_special)[0]


def encoder(record: Json, stored: str, threads: int) -> Callable[[Feeds], list[Encoding]]:
    """`stored` is a tokenizer.json that truncates, and does not pad."""
    tokenizer = Tokenizer.from_str(stored)

    def cleaned(text: str) -> str:
        return text.lower() if record["lower_case"] else text

    def encode(feeds: Feeds) -> list[Encoding]:
        check_keys(feeds, _KEYS)
        prompt, *others = _texts(feeds, PROMPT) if feeds.get(PROMPT) is not None else [record["prompt"]]
        if others:
            raise InputError("'prompt' takes one string, which goes before every text")
        columns = [[cleaned(prompt + text) for text in _texts(feeds, TEXT)]]
        if feeds.get(TEXT_PAIR) is not None:
            pairs = list(map(cleaned, _texts(feeds, TEXT_PAIR)))
            columns = [columns[0] * len(pairs) if len(columns[0]) == 1 else columns[0], pairs]
            if len(columns[0]) != len(pairs):
                raise InputError(f"there are {len(columns[0])} texts and {len(pairs)} in text_pair; give one for each")
        if threads > 1 and len(columns[0]) >= _WORTH_THREADS:
            found = tokenizer.encode_batch_fast(list(zip(*columns, strict=True)) if columns[1:] else columns[0])
        else:
            found = [encoding_of(tokenizer, *texts) for texts in zip(*columns, strict=True)]
        if not all(found):
            raise InputError(f"text {list(map(len, found)).index(0)} has no tokens; leave it out")
        return found

    return encode


def text_processor(record: Json, stored: str, signature: Signature, threads: int) -> Processor:
    encode = encoder(record, stored, threads)
    types = {spec.name: spec.numpy_type for spec in signature.inputs if spec.name in INPUTS}

    def rows(feeds: Feeds) -> list[Row]:
        return [{name: np.array(INPUTS[name](each), dtype) for name, dtype in types.items()} for each in encode(feeds)]

    padding = {"input_ids": record["pad_id"], "token_type_ids": record["pad_type_id"]}
    return Processor("tokenize", _KEYS, rows, Batching(signature, padding, record["pads_left"]))


def _texts(feeds: Feeds, key: str) -> list[str]:
    given = feeds.get(key)
    given = given.tolist() if isinstance(given, np.ndarray) else given
    texts: list[Any] = (
        list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping | Set) else [given]
    )
    if not texts:
        raise InputError(f"{key!r} is empty; give a string, or a list of them")
    for number, text in enumerate(texts):
        if not isinstance(text, str):
            raise InputError(f"{key!r} takes a string or a list of them, and item {number} is {text!r}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"item {number} of {key!r} is not valid Unicode ({error.reason}); decode it again"
            ) from error
    return texts
