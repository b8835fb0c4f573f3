"""From recordings to a model's features. The arithmetic is in two compiled programs."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from ..errors import InputError
from ..manifest import Json
from ..runners import Call
from ..signature import Feeds, Signature
from . import AUDIO, FEATURES, RESAMPLE, SAMPLE_RATE, Processor, check_keys
from .rows import Array, Batching, Row, limits_of

LEAST_RATE, MOST_RATE = 4000, 384_000
_MOST_CHANNELS = 8
_LOUDEST = 100


def audio_processor(record: Json, signature: Signature, program: Callable[[str], Call]) -> Processor:
    name, dtypes = record["input"], {spec.name: spec.numpy_type for spec in signature.inputs if spec.is_tensor}

    def row(samples: Array, rate: int) -> Row:
        check_duration(record, len(samples) / rate)
        if rate != record["sample_rate"]:
            samples = program(RESAMPLE)({AUDIO: samples, SAMPLE_RATE: np.array(rate, np.int64)})[RESAMPLE]
        if FEATURES in record["programs"]:
            samples = program(FEATURES)({AUDIO: samples})[FEATURES]
        if len(samples) < (least := limits_of(signature, name, 1).min) and not record["mask"]:
            raise InputError(f"the recording has {len(samples)} samples, and the model takes no fewer than {least}")
        masks = {record["mask"]: np.ones(len(samples), dtypes[record["mask"]])} if record["mask"] else {}
        return {name: samples.astype(dtypes[name], copy=False), **masks}

    def rows(feeds: Feeds) -> list[Row]:
        check_keys(feeds, (AUDIO, SAMPLE_RATE))
        rate = checked_rate(feeds.get(SAMPLE_RATE), record["sample_rate"])
        return [row(mono(each), rate) for each in _recordings(feeds.get(AUDIO))]

    return Processor("features", (AUDIO, SAMPLE_RATE), rows, Batching(signature, {}))


def check_duration(record: Json, seconds: float) -> None:
    if seconds > record["most_seconds"]:
        raise InputError(
            f"the recording lasts {seconds:.6g} s, and the model takes up to {record['most_seconds']:.6g}; "
            "cut it into shorter parts"
        )


def checked_rate(given: Any, own: int) -> int:
    rate = given.item() if isinstance(given, np.ndarray) and given.size == 1 else given
    if not (isinstance(rate, Real) and LEAST_RATE <= float(rate) <= MOST_RATE and float(rate).is_integer()):
        raise InputError(
            f"'audio' needs its 'sample_rate', a whole number from {LEAST_RATE} to {MOST_RATE} Hz, not {given!r}. "
            f"The model's own is {own}."
        )
    return int(float(rate))


def _recordings(given: Any) -> list[Any]:
    """One is [samples] or [samples, channels]. Anything longer in its second axis is a recording itself."""
    shape: Sequence[int] = getattr(given, "shape", ())
    if len(shape) == 2 and 1 < shape[0] <= _MOST_CHANNELS < shape[1]:
        raise InputError(
            f"'audio' of {list(shape)} could be channels or recordings. Give channels as [samples, channels], "
            "and recordings in a list."
        )
    try:
        is_many = len(given) and np.ndim(given[0]) and len(given[0]) > _MOST_CHANNELS
        return list(map(np.asarray, given if is_many else [given]))
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"'audio' takes an array of samples, or a list of such arrays ({error})") from error


def mono(samples: Array) -> Array:
    kind, is_shaped = (
        samples.dtype.kind,
        samples.ndim == 1 or (samples.ndim == 2 and samples.shape[1] <= _MOST_CHANNELS),
    )
    if not (is_shaped and samples.size and (kind == "f" or samples.dtype.name in ("int16", "int32"))):
        raise InputError(
            f"a recording must be floats, int16 or int32, of [samples] or [samples, channels] and not empty; "
            f"this one is {samples.dtype.name}{list(samples.shape)}"
        )
    gain = 1 if kind == "f" else 2.0 ** (1 - 8 * samples.itemsize)
    samples = samples.astype(np.float32, copy=False).reshape(len(samples), -1)
    channels = samples.shape[1]
    mixed: Any = samples[:, 0] if channels == gain == 1 else sum(samples.T) * np.float32(gain / channels)
    if not np.isfinite(peak := np.abs(mixed).max()):
        raise InputError("the recording holds NaN or infinity")
    if peak > _LOUDEST:
        raise InputError(f"float samples run from -1 to 1, and these reach {peak:.0f}; scale them, or give int16")
    return np.asarray(mixed)
