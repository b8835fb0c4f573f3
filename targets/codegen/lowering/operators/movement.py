"""Operators that only move, repeat or make up elements."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate

import numpy as np
import onnx
from onnx import numpy_helper

from ilc.passes.ir import parameters, sizes
from ilc.passes.ir.estimates import estimate
from ilc.passes.ir.graph import Array, Mark, Tensor
from ilc.passes.ir.sizes import Dim, Shape
from ilc.passes.shapes.rules import may_be_special, replaced
from ilc.targets.codegen.ir import scalars, views
from ilc.targets.codegen.ir.builder import Builder
from ilc.targets.codegen.ir.program import Guard
from ilc.targets.codegen.ir.scalars import F64, I64, DType, Expr, Fault, cast, select, size
from ilc.targets.codegen.ir.views import Index, View, view
from ilc.targets.codegen.lowering.operators.embeddings import is_tied, tied_columns
from ilc.targets.codegen.lowering.table import NotLowered, operator


def from_sizes(b: Builder, elements: Array, dtype: DType) -> View:
    """A tensor whose elements are `Dim`s."""
    if elements.size == 1:
        return View(elements.shape, cast(size(elements.item()), dtype))
    fixed = np.array([element if isinstance(element, int) else 0 for element in elements.flat], dtype)
    table = b.constant(fixed.reshape(elements.shape))

    def element(index: Shape) -> Expr:
        result, offset = table[index], size(views.flatten(index, elements.shape))
        for position, value in enumerate(elements.flat):
            if not isinstance(value, int):
                result = select(scalars.equal(offset, position), cast(size(value), dtype), result)
        return result

    return view(elements.shape, element)


@operator("Flatten Identity Reshape Squeeze Unsqueeze")
def _reshape(b: Builder, x: View, target: View | None = None, axis: int = 1, allowzero: int = 0) -> View:
    if b.node.op == "Reshape" and target and may_be_special(parameters.dims(b.node.inputs[1])):
        _resolve_target(b, x, target, bool(allowzero))
    return views.reshaped(x, b.shape)


def _resolve_target(b: Builder, x: View, target: View, allows_zero: bool) -> None:
    """Binds the sizes of a Reshape whose 0 and -1 show only as it runs."""
    wanted = [target[[axis]] for axis in range(len(b.shape))]
    if not allows_zero:
        wanted[: x.rank] = (select(scalars.equal(w, 0), size(own), w) for w, own in zip(wanted, x.shape, strict=False))
    others = scalars.maximum(1, scalars.apply("absolute", reduce(Expr.__mul__, wanted)))
    for atom, value in zip(b.shape, wanted, strict=True):
        if not isinstance(atom, int):
            b.measure(
                select(
                    scalars.equal(value, -1), scalars.apply("quotient", size(sizes.product(x.shape)), others), value
                ),
                atom,
            )
    fault = Fault(f"{b.node} got a shape that does not fit its input", ": %lld elements, not %lld")
    b.require(Guard(sizes.product(b.shape), "==", sizes.product(x.shape), fault))


@operator("Transpose")
def _transpose(b: Builder, x: View, perm: Sequence[int] | None = None) -> View:
    return views.transposed(x, parameters.permutation(x.rank, perm))


@operator("DepthToSpace SpaceToDepth")
def _blocks(b: Builder, x: View, blocksize: int, mode: str = "DCR") -> View:
    unfolds = b.node.op == "DepthToSpace"
    deep, wide = (x.shape, b.shape) if unfolds else (b.shape, x.shape)
    # Both sides are arrangements of (batch, channel, row, block row, column, block column).
    parts = (*wide[:2], deep[2], blocksize, deep[3], blocksize)
    order = [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]
    if unfolds:
        parts, order = tuple(parts[axis] for axis in order), np.argsort(order).tolist()
    return views.reshaped(views.transposed(views.reshaped(x, parts), order), b.shape)


@operator("Expand")
def _expand(b: Builder, x: View, shape: View) -> View:
    return b.broadcast(x, b.shape)


@operator("Tile")
def _tile(b: Builder, x: View, repeats: View) -> View:
    x = b.evaluated(x)
    return view(b.shape, lambda i: x[[*map(sizes.modulo, i, x.shape)]])


@operator("ConstantOfShape")
def _constant_of_shape(b: Builder, shape: View, value: onnx.TensorProto | None = None) -> View:
    fill = np.zeros(1, np.float32) if value is None else numpy_helper.to_array(value)
    return View(b.shape, scalars.constant(fill.item(), fill.dtype))


@operator("Range")
def _range(b: Builder, start: View, limit: View, delta: View, stash_type: int = 1) -> View:
    if start.dtype.kind == "i" and b.node.inputs[2].value is not None:
        (first,), (step,) = parameters.dims(b.node.inputs[0]), parameters.dims(b.node.inputs[2])
        return view(b.shape, lambda i: cast(size(first + step * i[0]), start.dtype))
    # A step of 0 gives an infinite length or NaN, and so an error.
    length = -scalars.apply("floor", -(cast(limit.first - start.first, F64) / cast(delta.first, F64)))
    b.measure(select(length < 2.0**62, scalars.maximum(0, length), -1), b.shape[0])
    return view(b.shape, lambda i: start.first + cast(size(i[0]), start.dtype) * delta.first)


@operator("BitCast")
def _bit_cast(b: Builder, x: View, to: int) -> View:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(to)
    if dtype.itemsize != x.dtype.itemsize:
        raise NotLowered("the two types differ in size")
    element = cast(x.element, scalars.U8) if x.dtype.kind == "b" else x.element
    return View(x.shape, cast(element, dtype) if dtype.kind == "b" else scalars.convert("bits", element, dtype))


@operator("Trilu")
def _trilu(b: Builder, x: View, k: View | None = None, upper: int = 1) -> View:
    def element(index: Shape) -> Expr:
        diagonal, limit = size(index[-1] - index[-2]), k.first if k else 0
        return select(diagonal >= limit if upper else diagonal <= limit, x[index], 0)

    return view(x.shape, element)


def _window(x: View, shape: Shape, starts: Sequence[Dim], steps: Sequence[int] | None = None) -> View:
    moves = list(zip(starts, steps or [1] * x.rank, strict=True))
    return view(shape, lambda i: x[[start + step * place for (start, step), place in zip(moves, i, strict=True)]])


@operator("Slice")
def _slice(b: Builder, x: View, *bounds: View | None) -> View:
    ranges = parameters.slice_ranges(*b.node.inputs)
    return _window(x, b.shape, [taken.start for taken in ranges], [taken.step for taken in ranges])


def _corners(shapes: Sequence[Shape], axis: int) -> list[Shape]:
    """Where each shape starts when they are laid end to end along the axis."""
    origin = (0,) * len(shapes[0])
    starts = accumulate((shape[axis] for shape in shapes[:-1]), initial=0)
    return [replaced(origin, axis % len(origin), start) for start in starts]


@operator("Split")
def _split(b: Builder, x: View, split: View | None = None, axis: int = 0, num_outputs: int = 0) -> list[View]:
    shapes = [parameters.shape_of(output) for output in b.node.outputs]
    return [_window(x, shape, corner) for shape, corner in zip(shapes, _corners(shapes, axis), strict=True)]


@operator("Concat")
def _concat(b: Builder, *parts: View, axis: int) -> View:
    """Each part is written straight to its place, where a chain of conditions would slow every read."""
    largest = max(parts, key=lambda part: estimate(sizes.product(part.shape)))
    target = b.empty(largest.dtype, b.shape, views.memory_order(largest, b.shape))
    for part, corner in zip(parts, _corners([part.shape for part in parts], axis), strict=True):
        b.place(target, part, corner)
    return target


@operator("Pad")
def _pad(
    b: Builder, x: View, pads: View, value: View | None = None, axes: View | None = None, mode: str = "constant"
) -> View:
    inputs = b.node.inputs
    widths = parameters.pad_widths(inputs[0], inputs[1], inputs[3] if axes else None)
    # Negative pads crop, before anything is added.
    cuts = [(sizes.maximum(-before, 0), sizes.maximum(-after, 0)) for before, after in widths]
    x = _window(x, tuple(size - sum(cut) for size, cut in zip(x.shape, cuts, strict=True)), [cut[0] for cut in cuts])
    widths = [(sizes.maximum(before, 0), sizes.maximum(after, 0)) for before, after in widths]
    if all(width == (0, 0) for width in widths):
        return views.with_sizes(x, b.shape)
    if mode == "constant":
        fill = value.first if value else scalars.constant(0, x.dtype)
        return views.reshaped(b.padded(x, widths, fill, views.memory_order(x, b.shape)), b.shape)
    if mode not in ("edge", "reflect", "wrap"):
        raise NotLowered(f"its mode is {mode!r}")

    def source(place: Dim, length: Dim, width: tuple[Dim, Dim]) -> Dim:
        place -= width[0]
        if width == (0, 0) or mode == "edge":
            return sizes.clamp(place, 0, length - 1)
        if mode == "wrap":
            return place % length
        period = sizes.maximum(2 * length - 2, 1)
        return sizes.minimum(place % period, period - place % period)

    x = b.evaluated(x)
    return view(b.shape, lambda i: x[list(map(source, i, x.shape, widths))])


def _origins(tensor: Tensor) -> str:
    """Says which of the model's inputs the tensor is computed from."""
    seen, pending = {tensor: None}, [tensor]
    while pending and len(seen) < 64:
        producer = pending.pop().producer
        new = [item for item in producer.inputs if item not in seen and item.symbolic is None] if producer else []
        seen.update(dict.fromkeys(new))
        pending += new
    names = [repr(item.name) for item in seen if item and not item.producer and item.value is None]
    return f" from input {', '.join(names)}" if names and not pending else ""


def positions(b: Builder, indices: View, length: Dim, from_the_end: bool = True) -> View:
    """The indices in a buffer, checked against `length` and never negative. Read them with `position_at`."""
    if Mark.IN_RANGE in b.node.marks:
        return views.stored_in(b.dense(indices), indices.shape)
    known = indices.constant
    if known is not None and isinstance(length, int) and ((-length * from_the_end <= known) & (known < length)).all():
        whole = known.astype(I64) % max(length, 1)
        return views.stored_in(b.buffer(I64, whole.size, whole), indices.shape)
    # PyTorch expands indices to the whole shape. Checking each once also leaves the readers' inner loops contiguous.
    varies = [views.varies_along(indices, [axis]) for axis in range(indices.rank)]
    few = tuple(n if is_needed else sizes.minimum(n, 1) for n, is_needed in zip(indices.shape, varies, strict=True))
    value, end = cast(indices[views.own_index(few)], I64), size(length)
    fault = Fault(
        f"{b.node} got an index out of range{_origins(b.node.inputs[-1 if b.node.op == 'TensorScatter' else 1])}",
        ": %lld, for an axis of size %lld",
    )
    value = scalars.check(value, (value >= (-end if from_the_end else 0)) & (value < end), fault, length)
    checked = b.store(View(few, select(value < 0, value + end, value)))
    return view(
        indices.shape, lambda i: checked[[place * is_needed for place, is_needed in zip(i, varies, strict=True)]]
    )


def positions_by_axis(b: Builder, indices: View, lengths: Shape) -> list[View]:
    """The same for indices whose last axis holds a position for each of the first few `lengths`."""
    outer, indices = indices.shape[:-1], b.evaluated(indices)
    parts = enumerate(lengths[: b.proven(indices.shape[-1], "the last axis of its indices")])
    return [positions(b, View(outer, indices[(*views.own_index(outer), part)]), length) for part, length in parts]


def position_at(checked: View, index: Index, length: Dim) -> Dim:
    element = checked[index]
    return sizes.lookup(element.detail, element.indices[0], length)


@operator("Gather")
def _gather(b: Builder, x: View, indices: View, axis: int = 0) -> View:
    axis %= x.rank
    end, length, known = axis + indices.rank, x.shape[axis], parameters.known(b.node.inputs[1])
    if known is not None and known.size == 1:  # inference has required it to be in range
        return view(b.shape, lambda i: x[(*i[:axis], parameters.from_the_end(known.item(), length), *i[end:])])
    checked = positions(b, indices, length)
    if axis == 1 and is_tied(b, x) and (columns := tied_columns(b, x, checked)):
        return columns
    return view(b.shape, lambda i: x[(*i[:axis], position_at(checked, i[axis:end], length), *i[end:])])


@operator("GatherElements")
def _gather_elements(b: Builder, x: View, indices: View, axis: int = 0) -> View:
    checked = positions(b, indices, x.shape[axis])
    result = view(b.shape, lambda i: x[replaced(i, axis % x.rank, position_at(checked, i, x.shape[axis]))])
    # A reader that went across the rows would miss the cache at each element, in x and in the indices.
    return b.store(result, range(x.rank)) if axis % x.rank == x.rank - 1 else result


@operator("GatherND")
def _gather_nd(b: Builder, x: View, indices: View, batch_dims: int = 0) -> View:
    outer, checked = indices.shape[:-1], positions_by_axis(b, indices, x.shape[batch_dims:])
    lengths = x.shape[batch_dims:][: len(checked)]

    def element(index: Shape) -> Expr:
        found = (position_at(part, index[: len(outer)], n) for part, n in zip(checked, lengths, strict=True))
        return x[(*index[:batch_dims], *found, *index[len(outer) :])]

    return view(b.shape, element)


@operator("ai.onnx.ml.ArrayFeatureExtractor")
def _array_feature_extractor(b: Builder, x: View, indices: View) -> View:
    x = views.reshaped(x, (*b.shape[:-1], x.shape[-1]))
    checked = positions(b, views.reshaped(indices, b.shape[-1:]), x.shape[-1], from_the_end=False)
    return view(b.shape, lambda i: x[(*i[:-1], position_at(checked, i[-1:], x.shape[-1]))])
