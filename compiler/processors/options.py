"""Checks the settings of compiled preprocessing and postprocessing, and makes plain JSON of them."""

import json
import math
import os
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np

from ilc.runtime.errors import OptionError
from ilc.runtime.processors.audio import LEAST_RATE, MOST_RATE


def _whole(value: Any) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or not 0 < int(value) <= 2**20:
        raise ValueError("a positive whole number")
    return int(value)


def _number(value: Any) -> float:
    if not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError("a number")
    return float(value)


def _share(value: Any) -> float:
    if not 0 <= _number(value) <= 1:
        raise ValueError("a number from 0 to 1")
    return float(value)


def _size(value: Any) -> list[int]:
    if np.size(value) not in (1, 2):
        raise ValueError("one size, or a height and a width")
    return list(map(_whole, np.ravel(value)))


def _numbers(value: Any) -> list[float]:
    return list(map(_number, np.ravel(value) if np.size(value) else [None]))


def _features(value: Any) -> str:
    if value not in (known := ("waveform", "normalized", "log-mel")):
        raise ValueError(f"one of {', '.join(known)}")
    return str(value)


def _rate(value: Any) -> int:
    if not LEAST_RATE <= _whole(value) <= MOST_RATE:
        raise ValueError(f"from {LEAST_RATE} to {MOST_RATE} Hz")
    return int(value)


def _labels(value: Any) -> list[str]:
    names = read_labels(Path(value)) if isinstance(value, str | os.PathLike) else value
    if not isinstance(names, list | tuple) or not names or not all(isinstance(name, str) for name in names):
        raise ValueError("a file, or a list of names")
    return list(names)


Checks = dict[str, Callable[[Any], Any]]
PREPROCESS: Checks = {"input": str, "resize": _size, "crop": _size, "interpolation": str, "scale": _number}
PREPROCESS |= {"mean": _numbers, "std": _numbers, "bgr": bool}
POSTPROCESS: Checks = {"output": str, "top_k": _whole, "labels": _labels, "mean_pool": bool, "nms": _share}
POSTPROCESS |= {"boxes": str, "softmax": bool, "min_score": _share, "max_per_class": _whole, "skip_padding": bool}
POSTPROCESS |= {"sigmoid": bool, "keep_output": bool, "pooling": str, "normalize": bool}
AUDIO: Checks = {
    "features": _features,
    "sample_rate": _rate,
    **dict.fromkeys(("mels", "fft", "hop", "seconds"), _whole),
}
STAGES = {"preprocess": PREPROCESS, "postprocess": POSTPROCESS, "audio": AUDIO}
# Each kind of postprocessing, and the settings that go with it.
HEADS = {
    "top_k": {"labels", "softmax", "sigmoid", "keep_output"},
    "mean_pool": {"normalize"},
    "pooling": {"normalize"},
    "skip_padding": set(),
    "sigmoid": {"keep_output"},
    "nms": {"labels", "boxes", "min_score", "max_per_class"},
}
# On by default, so that False says something.
DECLINABLE = ("softmax", "normalize")


def checked(stage: str, given: Mapping[str, Any] | None, is_whole: bool = True) -> dict[str, Any] | None:
    """Unless they are whole, a folder may still add to them."""
    if given is None:
        return None
    checks, settings = STAGES[stage], {}
    if not isinstance(given, Mapping) or given.keys() - checks.keys():
        raise OptionError(f"{stage} must be a dict with keys from {', '.join(checks)}, not {given!r}")
    for name, value in given.items():
        if value is None or (value is False and name not in DECLINABLE):
            continue
        try:
            settings[name] = checks[name](value)
        except ValueError as error:
            raise OptionError(f"{name.replace('_', '-')} takes {error}, not {value!r}") from error
    if stage == "postprocess" and is_whole:
        if len(heads := settings.keys() & HEADS.keys() - ({"sigmoid"} if "top_k" in settings else set())) != 1:
            raise OptionError(f"postprocessing takes exactly one of --{', --'.join(HEADS)}".replace("_", "-"))
        if unused := settings.keys() - HEADS[min(heads)] - heads - {"output"}:
            raise OptionError(f"--{min(unused)} does not go with --{min(heads)}".replace("_", "-"))
        if settings.get("softmax") and settings.get("sigmoid"):
            raise OptionError("--softmax does not go with --sigmoid")
        if settings.get("boxes") == "centers":
            settings["boxes"] = "centres"
    if (
        stage == "audio"
        and is_whole
        and settings.get("features") != "log-mel"
        and settings.keys() - {"features", "sample_rate"}
    ):
        raise OptionError('mels, fft, hop and seconds go only with the features "log-mel"')
    return dict(sorted(settings.items()))


def read_labels(path: Path) -> list[str]:
    """A name on each line; or JSON: a list, names by number, or a Hugging Face config.json."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise OptionError(f"{path} is not in UTF-8 or UTF-16 ({error}); save it as UTF-8") from error
    if path.suffix.lower() == ".json":
        try:
            found = json.loads(text)
            found = found.get("id2label", found) if isinstance(found, dict) else found
            names = [found[str(n)] for n in range(len(found))] if isinstance(found, dict) else found
            if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
                raise ValueError("something else")
        except (KeyError, ValueError) as error:
            raise OptionError(f"{path} must hold a list of names, or names by number from 0 ({error})") from error
        return names
    names = [line.strip() for line in text.rstrip().replace("\r\n", "\n").replace("\r", "\n").split("\n")]
    if "" in names:
        raise OptionError(f"{path} has no label on line {names.index('') + 1}; give each class a name")
    return names
