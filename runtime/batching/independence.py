"""Finds a model's batch dimension, and tests on made-up inputs that its rows do not affect each other."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import InputError, UnsupportedError
from ..model import Model
from ..signature import Feeds, Signature, TensorSpec, read_signature
from .rows import Joiner, Padding, are_near, no_batch

# For the other dynamic dimensions, until the model takes one.
_TRIED_SIZES = (8, 64, 224, 1)
_MOST_TRIED_ELEMENTS = 1 << 24
# Integers start as 0 and 1, which serve as tokens, masks and types. Each input then gets the widest that it takes.
_SPREADS = (1000, 100, 10, 4)

Maker = Callable[[TensorSpec, int, int], Any]  # an input's values, given its rows and their spread


def find_joiner(model: Model, most: int) -> Joiner:
    signature, manifest = read_signature(model.manifest), model.manifest
    if manifest["runtime"] == "decoder":
        raise UnsupportedError("a decoder batches by itself: call model.generate from your threads")
    leading = leading_dimensions(signature)
    limits = [signature.dimensions[name] for name in leading.values()]
    is_exact = manifest["runtime"] in ("native", "wasmtime")
    is_coarse = manifest.get("quantization") or any("float16" in spec.dtype for spec in signature.outputs)
    tolerance = 1e-5 if is_exact else 0.05 if is_coarse or "gpus" in manifest["requires"] else 1e-3
    joiner = Joiner(model, frozenset(leading), max(1, *(x.min for x in limits)), min(x.max for x in limits), tolerance)
    if 2 * joiner.least > joiner.most:
        raise no_batch(f"its batch runs from {joiner.least} to {joiner.most}, so two requests never fit")
    specs = [spec for spec in signature.inputs if not spec.optional]
    for make in _makers(signature, leading):
        if _takes(model, own := {spec.name: make(spec, joiner.least, 1) for spec in specs}):
            joiner = _without_unrelated(joiner, signature, leading, make)
            _test_independence(joiner, own, list(_neighbours(joiner, specs, own, make)))
            joiner = _with_padding(joiner, signature, own)
            break
    else:  # the first real batches must tell
        if len(set(leading.values())) > 1:
            raise no_batch(f"its inputs start with different dimensions: {', '.join(sorted(set(leading.values())))}")
    return replace(joiner, most=min(most, joiner.most))


def leading_dimensions(signature: Signature) -> dict[str, str]:
    """By input."""
    if other := next((spec for spec in signature.inputs if not spec.is_tensor or spec.shape is None), None):
        raise no_batch(f"its input {other.name!r} is not a tensor of known rank")
    firsts = {spec.name: spec.shape[0] for spec in signature.inputs if spec.shape and not spec.optional}
    inner = {size for spec in (*signature.inputs, *signature.outputs) for size in (spec.shape or ())[1:]}
    if not (leading := {name: size for name, size in firsts.items() if isinstance(size, str) and size not in inner}):
        raise no_batch("no input has a dynamic first axis that is first wherever it appears")
    for spec in (spec for spec in signature.outputs if spec.shape is not None):
        if not spec.shape or not isinstance(spec.shape[0], str):
            raise no_batch(f"its output {spec.name!r} is {spec.type_text}, which does not start with the batch")
    return leading


def _makers(signature: Signature, leading: Mapping[str, str]) -> Iterator[Maker]:
    random = np.random.default_rng(0)

    def shape_of(spec: TensorSpec, rows: int, wish: int) -> list[int]:
        limits = (signature.dimensions[size] if isinstance(size, str) else size or 0 for size in spec.shape or ())
        shape = [x if isinstance(x, int) else max(x.min, min(wish, x.max)) for x in limits]
        return [rows, *shape[1:]] if spec.name in leading else shape

    for wish in _TRIED_SIZES:

        def make(spec: TensorSpec, rows: int, spread: int, wish: int = wish) -> Any:
            shape = shape_of(spec, rows, wish)
            if "float" in spec.dtype and spread:
                return np.asarray(random.standard_normal(shape) * spread, spec.numpy_type)
            numbers = random.integers(0, spread + 1, shape) if spread else np.ones(shape, int)
            return np.asarray(numbers.astype(str) if spec.dtype == "object" else numbers).astype(spec.numpy_type)

        if all(0 < np.prod(shape_of(spec, 1, wish), dtype=float) <= _MOST_TRIED_ELEMENTS for spec in signature.inputs):
            yield make


def _takes(model: Model, feeds: Feeds) -> bool:
    try:
        return bool(model.run(feeds))
    except InputError:
        return False


def _without_unrelated(joiner: Joiner, signature: Signature, leading: Mapping[str, str], make: Maker) -> Joiner:
    """A first axis that reaches no output, and may differ from the others, is that of a table that all rows read."""
    firsts = " ".join(str(spec.shape[0]) for spec in signature.outputs if spec.shape) or next(iter(leading.values()))
    inputs, specs = set(joiner.inputs), [spec for spec in signature.inputs if not spec.optional]
    for size in (x for x in dict.fromkeys(leading.values()) if not re.search(rf"(?<!\w){re.escape(x)}(?!\w)", firsts)):
        # Both ways, since a mask that is read by a Gather may have rows to spare.
        tried = (
            {x.name: make(x, joiner.least + 1 + ((leading.get(x.name) == size) ^ n), 1) for x in specs} for n in (0, 1)
        )
        if all(_takes(joiner.model, feeds) for feeds in tried):
            inputs -= {name for name in leading if leading[name] == size}
    if not inputs:
        raise no_batch("its outputs do not start with the first axis of any input")
    return replace(joiner, inputs=frozenset(inputs))


def _with_padding(joiner: Joiner, signature: Signature, feeds: Feeds) -> Joiner:
    """If the model skips masked tokens, and zeros are what it takes for those."""
    if not (skipped := joiner.model.manifest["details"].get("padding")):
        return joiner
    length, specs = skipped["length"], (*signature.inputs, *signature.outputs)
    axes, output_axes = (
        {spec.name: spec.shape.index(length) for spec in side if spec.shape and length in spec.shape}
        for side in (signature.inputs, signature.outputs)
    )
    # Each has the length once or not at all, and no formula of it.
    is_plain = all(
        sum(length in str(size) for size in spec.shape or ()) == (length in (spec.shape or ())) for spec in specs
    )
    if not (is_plain and joiner.inputs >= axes.keys() >= set(skipped["masks"])):
        return joiner
    padding = Padding(axes, output_axes, skipped["masks"])
    whole = {**feeds, **{name: np.ones_like(feeds[name]) for name in padding.masks if name in feeds}}
    short = {
        name: x.take(range(x.shape[axes[name]] // 2), axes[name]) if name in axes else x for name, x in whole.items()
    }
    padded = replace(joiner, padding=padding)
    with suppress(InputError):
        if padding.length_of(short) and padding.length_of(whole):
            together, alone = padded.run_unchecked([short, whole])[0], joiner.model.run(short)
            return padded if all(are_near(together[name], y, joiner.tolerance) for name, y in alone.items()) else joiner
    return joiner


def _neighbours(joiner: Joiner, specs: list[TensorSpec], own: Feeds, make: Maker) -> Iterator[Feeds]:
    """Requests that can join `own`: one alike, one of ones, and for each input one where that is loud."""
    batched = [spec for spec in specs if spec.name in joiner.inputs]
    quiet = ({**own, **{x.name: make(x, joiner.least, spread) for x in batched}} for spread in (1, 0))
    yield from (feeds for feeds in quiet if _takes(joiner.model, feeds))
    for spec in batched:
        louder = ({**own, spec.name: make(spec, joiner.least, spread)} for spread in _SPREADS)
        yield next((feeds for feeds in louder if _takes(joiner.model, feeds)), own)


def _test_independence(joiner: Joiner, own: Feeds, others: list[Feeds]) -> None:
    """A row must keep every bit when its neighbour changes, and stay near what it gives alone."""
    alone = joiner.model.run(own)
    for place in (0, 1):
        try:
            first, *rest = (joiner.run_unchecked([x, own] if place else [own, x])[place] for x in [own, *others])
        except InputError as error:
            raise no_batch(f"it takes requests alone that it refuses together ({error})") from error
        for name, y in first.items():
            if not all(are_near(y, each[name], 0) for each in rest):
                raise no_batch(f"a row of its output {name!r} changes with the other rows")
            if not are_near(y, alone[name], joiner.tolerance):
                raise no_batch(f"a row of its output {name!r} changes with the size of the batch, or its place there")
