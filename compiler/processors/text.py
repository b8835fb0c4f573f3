"""An encoder's tokenizer, as its artifact stores it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, normalizers, pre_tokenizers

from ilc.runtime.errors import OptionError
from ilc.runtime.manifest import Json
from ilc.runtime.processors.rows import limits_of
from ilc.runtime.processors.text import INPUTS
from ilc.runtime.signature import Signature

_USUAL_LENGTH = 512
_BERT_SETTINGS = {"do_lower_case": "lowercase", "strip_accents": "strip_accents"}


def read_tokenizer(path: Path) -> Tokenizer:
    try:
        return Tokenizer.from_str(json.dumps(json.loads(path.read_bytes())))
    except OSError as error:
        raise OptionError(f"cannot read the tokenizer {path}: {error.strerror}. Give a tokenizer.json.") from error
    except Exception as error:  # the library has no class of its own
        raise OptionError(f"{path} is not a tokenizer.json of the tokenizers library ({error})") from error


def takes_tokens(inputs: Mapping[str, list[int | None]]) -> bool:
    return "input_ids" in inputs and all(name in INPUTS and len(shape) == 2 for name, shape in inputs.items())


def text_record(tokenizer: Tokenizer, settings: Mapping[str, Any], signature: Signature) -> tuple[Json, str]:
    """The record, and the tokenizer to store with it. That truncates, and leaves the padding to the loader."""
    truncation, padding = tokenizer.truncation or {}, tokenizer.padding or {}
    most = min(limits_of(signature, spec.name, 1).max for spec in signature.inputs if spec.name in INPUTS)
    wanted = settings.get("max_length") or truncation.get("max_length") or settings.get("positions") or _USUAL_LENGTH
    length, special = min(wanted, most, settings.get("positions") or most), tokenizer.num_special_tokens_to_add(True)
    if length <= special:
        raise OptionError(f"{length} tokens leave no room for text beside the tokenizer's own {special}; allow more")
    own = Tokenizer.from_str(tokenizer.to_str())
    own.no_padding()
    if isinstance(own.pre_tokenizer, pre_tokenizers.ByteLevel) and "add_prefix_space" in settings:
        own.pre_tokenizer.add_prefix_space = bool(settings["add_prefix_space"])
    for key, attribute in _BERT_SETTINGS.items() if isinstance(own.normalizer, normalizers.BertNormalizer) else ():
        if key in settings:
            setattr(own.normalizer, attribute, bool(settings[key]))
    side = "left" if settings.get("truncation_side", truncation.get("direction")) == "left" else "right"
    own.enable_truncation(length, strategy=truncation.get("strategy", "longest_first"), direction=side)
    pad_id = tokenizer.token_to_id(settings["pad_token"]) if "pad_token" in settings else None
    record = {
        "entry": "tokenizer.json",
        "max_length": length,
        "pad_id": padding.get("pad_id", 0) if pad_id is None else pad_id,
        "pad_type_id": padding.get("pad_type_id", 0),
        "pads_left": settings.get("padding_side", padding.get("direction")) == "left",
        "prompt": settings.get("prompt", ""),
        "lower_case": settings.get("lower_case", False),
    }
    return record, own.to_str()
