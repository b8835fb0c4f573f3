"""Reads the inputs and attributes that steer an operator: axes, slices, pads, windows and scales.

Shape inference and the targets both work from these, so they cannot disagree about what a node means.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from ilc.passes.ir import sizes
from ilc.passes.ir.graph import Array, Node, Tensor
from ilc.passes.ir.sizes import Dim, Shape

MAX_TRACKED = 256  # elements of a tensor whose values are followed at compile time


class Undecided(Exception):
    """Something that is needed at compile time is not known until the model runs."""

    def __init__(self, reason: str, awaits: Tensor | None = None) -> None:
        super().__init__(reason)
        self.awaits = awaits  # a tensor whose values would do, even if they came only then


class Invalid(Exception):
    """A node breaks its operator's rules."""


def known(tensor: Tensor) -> Array | None:
    """The elements of a small integer or boolean tensor as `Dim`s, if the input shapes settle them."""
    value = tensor.value
    if value is not None and value.dtype.kind in "biu" and value.size <= MAX_TRACKED:
        return (value.astype(int) if value.dtype == bool else value).astype(object)
    return tensor.symbolic


def facts(tensor: Tensor) -> list[Dim]:
    """Its sizes, and its elements if they are followed."""
    return [*(tensor.shape or ()), *(() if tensor.symbolic is None else tensor.symbolic.flat)]


def way_to_fix(values: Sequence[Dim]) -> str:
    return ", and it depends on the data" if sizes.depends_on_data(*values) else "; fix it with --dim"


def dims(tensor: Tensor) -> list[Dim]:
    elements = known(tensor) if tensor.value is None else tensor.value
    if elements is None:
        raise Undecided(
            f"the length of its input {tensor.name!r} must be fixed{way_to_fix(tensor.shape or ())}", tensor
        )
    return elements.ravel().tolist()


def integers(tensor: Tensor) -> list[int]:
    if tensor.value is None and (tensor.symbolic is None or sizes.depends_on_data(*tensor.symbolic.flat)):
        raise Undecided(f"its input {tensor.name!r} must be a constant, but depends on data")
    return static(dims(tensor), f"its input {tensor.name!r}")


def static(values: Sequence[Dim], subject: str) -> list[int]:
    fixed = [value for value in values if isinstance(value, int)]
    if len(fixed) < len(values):
        raise Undecided(f"{subject} must be fixed, but is {list(values)}{way_to_fix(values)}")
    return fixed


def shape_of(tensor: Tensor) -> Shape:
    if tensor.shape is None:
        raise Undecided(f"the rank of {tensor.name!r} is not known")
    return tensor.shape


def axis_in(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Invalid(f"axis {axis} is outside a tensor of rank {rank}")
    return axis % rank


def axes_in(axes: Sequence[int], rank: int) -> list[int]:
    positions = [axis_in(axis, rank) for axis in axes]
    if len(set(positions)) < len(positions):
        raise Invalid(f"the axes {list(axes)} repeat")
    return positions


def reduced_axes(x: Tensor, axes: Tensor | None, noop_with_empty_axes: int) -> list[int]:
    rank = len(shape_of(x))
    listed = sorted({axis_in(axis, rank) for axis in integers(axes)}) if axes else []
    return listed if listed or noop_with_empty_axes else list(range(rank))


def axes_reduced_by(node: Node) -> list[int]:
    axes = node.inputs[1] if node.inputs[1:] else None
    return reduced_axes(node.inputs[0], axes, node.attrs.get("noop_with_empty_axes", 0))


def permutation(rank: int, perm: Sequence[int] | None) -> list[int]:
    if perm is not None and sorted(perm) != list(range(rank)):
        raise Invalid(f"{list(perm)} is not a permutation of {rank} axes")
    return list(reversed(range(rank)) if perm is None else perm)


def from_the_end(position: Dim, size: Dim) -> Dim:
    """`position`, with a negative one counted back from `size`."""
    return 0 if position == -size else position + size * sizes.clamp(-position, 0, 1)


@dataclass(frozen=True)
class Range:
    start: Dim
    step: int
    count: Dim


def slice_ranges(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> list[Range]:
    """What Slice takes from each axis."""
    shape, firsts, lasts = shape_of(x), dims(starts), dims(ends)
    ranges = [Range(0, 1, size) for size in shape]
    listed = axes_in(integers(axes) if axes else range(len(firsts)), len(shape))
    strides = integers(steps) if steps else [1] * len(firsts)
    if 0 in strides or len({len(firsts), len(lasts), len(listed), len(strides)}) > 1:
        raise Invalid("starts, ends, axes and steps must be equally long, and no step may be 0")
    for axis, first, last, stride in zip(listed, firsts, lasts, strides, strict=True):
        size, step = shape[axis], max(-(2**40), min(stride, 2**40))
        first, last = (from_the_end(sizes.clamp(end, -(2**62), 2**62), size) for end in (first, last))
        if step > 0:
            start = sizes.clamp(first, 0, size)
            span = sizes.clamp(last, 0, size) - start
        else:
            start = sizes.clamp(first, 0, size - 1)
            span = start - sizes.clamp(last, -1, size - 1)
        ranges[axis] = Range(start, step, sizes.ceil_divide(sizes.maximum(span, 0), abs(step)))
    return ranges


def pad_widths(x: Tensor, pads: Tensor, axes: Tensor | None = None) -> list[tuple[Dim, Dim]]:
    """What Pad adds before and after each axis."""
    rank, amounts = len(shape_of(x)), dims(pads)
    listed = axes_in(integers(axes) if axes else range(rank), rank)
    if len(amounts) != 2 * len(listed):
        raise Invalid(f"{len(listed)} axes need {2 * len(listed)} pads, not {len(amounts)}")
    widths = dict(zip(listed, zip(amounts, amounts[len(listed) :], strict=False), strict=True))
    return [widths.get(axis, (0, 0)) for axis in range(rank)]


@dataclass(frozen=True)
class Window:
    """How a convolution or a pooling slides along one axis."""

    size: Dim
    kernel: int
    stride: int
    dilation: int
    before: Dim
    after: Dim
    count: Dim
    ceil_mode: bool = False

    @property
    def may_overhang(self) -> bool:
        """Whether a window can reach past the end of the input."""
        return self.after != 0 or self.ceil_mode

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def position(self, window: Dim, tap: Dim) -> Dim:
        return window * self.stride + tap * self.dilation - self.before


def _window_axes(spatial: Shape, kernel: Shape, attrs: Mapping[str, Any]) -> list[tuple[Dim, int, int, int, Dim, Dim]]:
    rank = len(spatial)
    taps, pads = static(kernel, "its kernel's shape"), attrs.get("pads") or [0] * 2 * rank
    strides, dilations = attrs.get("strides") or [1] * rank, attrs.get("dilations") or [1] * rank
    if not rank or {len(taps), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise Invalid(f"its kernel, strides, dilations and pads do not all fit {rank} spatial axes")
    if min(*taps, *strides, *dilations) < 1 or min(pads) < 0:
        raise Invalid("its kernel, strides and dilations must be positive, and its pads not negative")
    if attrs.get("auto_pad") == "VALID":
        pads = [0] * 2 * rank
    return list(zip(spatial, taps, strides, dilations, pads[:rank], pads[rank:], strict=True))


def _halves(total: Dim, larger_last: bool) -> tuple[Dim, Dim]:
    small = total // 2
    return (small, total - small) if larger_last else (total - small, small)


def windows(spatial: Shape, kernel: Shape, attrs: Mapping[str, Any]) -> list[Window]:
    result, auto_pad = [], attrs.get("auto_pad", "NOTSET")
    for size, taps, stride, dilation, before, after in _window_axes(spatial, kernel, attrs):
        span = (taps - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            count = sizes.ceil_divide(size, stride)
            before, after = _halves(sizes.maximum((count - 1) * stride + span - size, 0), auto_pad == "SAME_UPPER")
        elif attrs.get("ceil_mode"):  # one more, partial window, unless it would start in the padding
            count = sizes.ceil_divide(size + before + after - span, stride) + 1
            count = sizes.minimum(count, sizes.ceil_divide(size + before, stride))
        else:
            count = (size + before + after - span) // stride + 1
        result.append(Window(size, taps, stride, dilation, before, after, count, bool(attrs.get("ceil_mode"))))
    return result


def block_windows(spatial: Shape, block: Sequence[Dim], attrs: Mapping[str, Any]) -> list[Window]:
    """For Col2Im, whose kernel is an input. So it is left out of these, but for their counts."""
    return [
        replace(each, count=(each.size + each.before + each.after - (taps - 1) * each.dilation - 1) // each.stride + 1)
        for each, taps in zip(windows(spatial, (1,) * len(block), attrs), block, strict=True)
    ]


def transposed_windows(spatial: Shape, kernel: Shape, attrs: Mapping[str, Any]) -> list[Window]:
    """The windows of the convolution that ConvTranspose undoes: `size` is its output, and `count` its input."""
    result, auto_pad = [], attrs.get("auto_pad", "NOTSET")
    for axis, (count, taps, stride, dilation, before, after) in enumerate(_window_axes(spatial, kernel, attrs)):
        full = (count - 1) * stride + (taps - 1) * dilation + 1 + attrs.get("output_padding", [0] * len(spatial))[axis]
        size = full - before - after
        if attrs.get("output_shape") or auto_pad.startswith("SAME"):
            size = attrs["output_shape"][axis - len(spatial)] if attrs.get("output_shape") else count * stride
            if auto_pad.startswith("SAME") and not sizes.at_most(size, full):
                raise Undecided("runtimes disagree on SAME padding with a kernel smaller than the stride")
            before, after = _halves(sizes.maximum(full - size, 0), auto_pad == "SAME_UPPER")
        result.append(Window(size, taps, stride, dilation, before, after, count))
    return result


def resized(
    x: Tensor, scales: Tensor | None, wanted: Tensor | None, attrs: Mapping[str, Any]
) -> dict[int, tuple[Dim | None, float | None]]:
    """The new size of each axis that Resize lists, and its scale, where they are known before the model runs."""
    shape = shape_of(x)
    axes = axes_in(attrs.get("axes") or range(len(shape)), len(shape))
    if not (given := wanted or scales) or static(shape_of(given), "the number of its sizes") != [len(axes)]:
        raise Invalid(f"it needs {len(axes)} sizes or scales")
    if scales and not wanted:
        factors = [None] * len(axes) if scales.value is None else scales.value.tolist()
        return {axis: (_scaled(shape[axis], scale), scale) for axis, scale in zip(axes, factors, strict=True)}
    lengths, policy = dims(given), attrs.get("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch":
        return {axis: (size, None) for axis, size in zip(axes, lengths, strict=True)}
    pairs = [(new, shape[axis]) for new, axis in zip(lengths, axes, strict=True)]
    fixed = [(new, old) for new, old in pairs if isinstance(new, int) and isinstance(old, int) and old]
    if len(fixed) < len(pairs):
        return dict.fromkeys(axes, (None, None))
    scale = (min if policy == "not_larger" else max)(np.float32(new) / np.float32(old) for new, old in fixed)
    return {
        axis: (int(scale * np.float32(old) + 0.5), float(scale)) for axis, (_, old) in zip(axes, fixed, strict=True)
    }


def _scaled(size: Dim, scale: float | None) -> Dim | None:
    if scale is None:
        return None
    if not 0 < scale < np.inf:
        raise Invalid(f"it has a scale of {scale}")
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    exact = Fraction(scale)
    # Otherwise the result depends on how float32 rounds.
    return size * exact.numerator // exact.denominator if exact.denominator <= 16 else None
