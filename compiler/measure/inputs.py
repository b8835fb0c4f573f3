"""Inputs to time a model on, and the same inputs at other batch sizes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ilc.data.items import Item, Takes, items_in, tensors_of
from ilc.measure.subjects import Subject
from ilc.runtime.errors import OptionError
from ilc.runtime.model import processor_for
from ilc.runtime.signature import Feeds, Signature, TensorSpec

# Where nothing says how long an axis usually is: for rows of tokens, and for the rest, such as images.
_LENGTH, _SIDE = 128, 224


def batch_dimension(signature: Signature) -> str | None:
    """One that leads the inputs that have it, and is not named as a length."""
    shapes = [spec.shape for spec in signature.inputs if spec.shape and not spec.optional]
    leading = [shape[0] for shape in shapes if isinstance(shape[0], str)]
    named = [name for name in signature.dimensions if "batch" in name.lower()]
    plain = (name for name in leading if not any(word in name.lower() for word in ("seq", "len", "time")))
    return next((name for name in (*named, *plain) if all(name not in shape[1:] for shape in shapes)), None)


def made_up(subject: Subject, dims: Mapping[str, int]) -> dict[str, Any]:
    """Integers are 1, which serves as a token, a mask and a type. Bytes are pixels."""
    signature, batch, random = subject.signature, batch_dimension(subject.signature), np.random.default_rng(0)
    if strangers := dims.keys() - signature.dimensions.keys():
        raise OptionError(
            f"{subject.path} has no dynamic dimension {min(strangers)!r}; it has {[*signature.dimensions]}"
        )

    def size(spec: TensorSpec, label: int | str | None) -> int:
        if not isinstance(label, str):
            return label or 0
        limits, is_tokens = signature.dimensions[label], len(spec.shape or ()) < 4
        usual = limits.typical or (1 if label == batch else _LENGTH if is_tokens else _SIDE)
        return chosen.setdefault(label, max(limits.min, min(usual, limits.max)))

    def values(spec: TensorSpec) -> Any:
        if spec.shape is None or spec.dtype == "object":
            raise OptionError(f"no value can be made up for input {spec.name!r} ({spec.type_text}); give the inputs")
        shape = [size(spec, label) for label in spec.shape]
        if "float" in spec.dtype:
            return np.asarray(random.standard_normal(shape), spec.numpy_type)
        return np.asarray(random.integers(0, 256, shape) if spec.dtype == "uint8" else np.ones(shape), spec.dtype)

    chosen = dict(dims)
    return {spec.name: values(spec) for spec in signature.inputs if not spec.optional}


def items_for(subject: Subject, path: Path) -> list[Item] | None:
    return items_in(path, Takes(subject.signature, subject.manifest.get("processor") or {}))


def from_items(subject: Subject, items: Sequence[Item], count: int) -> Feeds:
    """The first `count` texts. Photos and recordings differ in size, so of those only the first."""
    processor = processor_for(subject.model, items[0].read()) if subject.model else None
    return tensors_of(items[: 1 if items[0].file else count], processor, subject.signature)


def _batched_inputs(signature: Signature, feeds: Feeds) -> list[str]:
    batch = batch_dimension(signature)
    leading = (spec.name for spec in signature.inputs if spec.shape and spec.shape[0] == batch)
    return [name for name in leading if name in feeds]


def batch_size(signature: Signature, feeds: Feeds) -> int | None:
    return next((int(np.shape(feeds[name])[0]) for name in _batched_inputs(signature, feeds)), None)


def at_batch_size(signature: Signature, feeds: Feeds, size: int) -> dict[str, Any]:
    """The rows, repeated or cut."""
    rows = np.arange(size) % (batch_size(signature, feeds) or 1)
    return {**feeds, **{name: np.asarray(feeds[name])[rows] for name in _batched_inputs(signature, feeds)}}


def shapes_of(feeds: Feeds) -> dict[str, list[int]]:
    return {name: list(x.shape) for name, x in feeds.items() if hasattr(x, "shape")}
