"""Each operator's output shapes in terms of symbolic sizes, and what it requires of them.

A rule takes the node, its inputs, and its attributes by keyword. Generated code trusts these shapes for its memory
safety, so a rule states every relation that it relies on.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import zip_longest
from typing import Any, Literal

from ilc.passes.ir import parameters, sizes
from ilc.passes.ir.graph import Node, Requirement, Tensor
from ilc.passes.ir.parameters import Invalid, Undecided, axes_in, axis_in, dims, integers, shape_of
from ilc.passes.ir.sizes import Dim, Shape, product

Rule = Callable[..., Shape | list[Shape]]
RULES: dict[str, Rule] = {}

# Stands for a size of the output that the node itself finds as it runs.
FROM_DATA = sizes.unknown("from data")
COPIED_AXIS = "a size of 0 in its target would copy an axis"
ELEMENTWISE_UNARY = (
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Cos Cosh Elu Erf Exp Expm1 Floor Gelu HardSigmoid "
    "HardSwish Identity IsInf IsNaN LeakyRelu Log Log1p Mish Neg Not Reciprocal Relu Round Selu Shrink Sigmoid Sign "
    "Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu"
)
ELEMENTWISE_BROADCASTING = (
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min "
    "Mod Mul Or Pow PRelu Sub Sum Where Xor"
)
REDUCTIONS = (
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"
)


def rule(ops: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops.split(), function))
        return function

    return register


def require(node: Node, left: Dim, relation: Literal["==", "<=", "broadcasts to"], right: Dim, subject: str) -> None:
    low, high = sizes.bounds(left - right)
    may_be_one = relation == "broadcasts to" and sizes.bounds(left)[0] <= 1 <= sizes.bounds(left)[1]
    if left == right or (relation == "<=" and sizes.at_most(left, right)) or (may_be_one and left == 1):
        return
    if (low > 0 or (high < 0 and relation != "<=")) and not may_be_one:
        raise Invalid(f"it needs {left} {relation} {right} ({subject})")
    if relation != "<=" and (cap := sizes.cap_of(left, right)):
        left, relation, right = right, "<=", cap
    node.requirements.append(Requirement(left, relation, right, str(node), subject))


def require_equal(node: Node, left: Sequence[Dim], right: Sequence[Dim], subject: str) -> None:
    if len(left) != len(right):
        raise Invalid(f"{list(left)} and {list(right)} differ in rank ({subject})")
    for a, b in zip(left, right, strict=True):
        require(node, a, "==", b, subject)


def require_rank(x: Tensor, least: int) -> Shape:
    if len(shape := shape_of(x)) < least:
        raise Invalid(f"{x.name!r} must have {least} or more axes, but has the shape {list(shape)}")
    return shape


def require_scalars(node: Node, *tensors: Tensor | None) -> None:
    for tensor in filter(None, tensors):
        require(node, product(shape_of(tensor)), "==", 1, f"elements of {tensor.name!r}")


def require_broadcast(node: Node, shape: Shape, target: Shape) -> Shape:
    if len(shape) > len(target):
        raise Invalid(f"{list(shape)} does not broadcast to {list(target)}")
    for size, wanted in zip(reversed(shape), reversed(target), strict=False):
        require(node, size, "broadcasts to", wanted, "sizes of its operands")
    return target


def broadcast(node: Node, *shapes: Shape) -> Shape:
    columns = zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
    result = tuple(reduce(sizes.broadcast, column) for column in columns)[::-1]
    for shape in shapes:
        require_broadcast(node, shape, result)
    return result


def checked_shape(node: Node, shape: Sequence[Dim]) -> Shape:
    for size in shape:
        require(node, 0, "<=", size, "a size of its output")
    return tuple(shape)


def replaced(shape: Shape, axis: int, *middle: Dim) -> Shape:
    return (*shape[:axis], *middle, *shape[axis + 1 :])


@rule(f"{ELEMENTWISE_UNARY} Bernoulli BitCast CastLike RandomNormalLike RandomUniformLike")
def _same(node: Node, x: Tensor, *others: Tensor, **_: Any) -> Shape:
    return shape_of(x)


@rule("Hardmax LogSoftmax LpNormalization Softmax")
def _along_an_axis(node: Node, x: Tensor, axis: int = -1, **_: Any) -> Shape:
    axis_in(axis, len(shape_of(x)))
    return shape_of(x)


@rule("LRN")
def _local_response(node: Node, x: Tensor, size: int, **_: Any) -> Shape:
    require(node, 1, "<=", size, "its size")
    return require_rank(x, 2)


@rule("Dropout")
def _dropout(node: Node, x: Tensor, *others: Tensor, **_: Any) -> list[Shape]:
    return [shape_of(x)] * 2


@rule(ELEMENTWISE_BROADCASTING)
def _broadcasting(node: Node, *inputs: Tensor, **_: Any) -> Shape:
    return broadcast(node, *map(shape_of, inputs))


@rule("Clip CumProd CumSum Trilu")
def _with_scalars(node: Node, x: Tensor, *scalars: Tensor, **_: Any) -> Shape:
    require_scalars(node, *scalars)
    return require_rank(x, 2 if node.op == "Trilu" else 0)


@rule("LayerNormalization RMSNormalization")
def _layer_normalization(node: Node, x: Tensor, *affine: Tensor, axis: int = -1, **_: Any) -> list[Shape]:
    shape = shape_of(x)
    for tensor in filter(None, affine):
        require_broadcast(node, shape_of(tensor), shape)
    kept = shape[: axis_in(axis, len(shape))]
    return [shape] + [kept + (1,) * (len(shape) - len(kept))] * 2


@rule("BatchNormalization InstanceNormalization")
def _channel_normalization(node: Node, x: Tensor, *per_channel: Tensor, **_: Any) -> list[Shape]:
    shape = require_rank(x, 1)
    channels = shape[1:2] or (1,)
    for tensor in per_channel:
        require_equal(node, shape_of(tensor), channels, "channels")
    return [shape, channels, channels]


@rule("Shape")
def _shape(node: Node, x: Tensor, start: int = 0, end: int | None = None) -> Shape:
    return (len(shape_of(x)[start:end]),)


@rule("Size")
def _size(node: Node, x: Tensor) -> Shape:
    return ()


@rule("ConstantOfShape")
def _constant_of_shape(node: Node, shape: Tensor, **_: Any) -> Shape:
    return checked_shape(node, dims(shape))


@rule("RandomNormal RandomUniform")
def _random(node: Node, shape: Sequence[int], **_: Any) -> Shape:
    return checked_shape(node, shape)


@rule("Expand")
def _expand(node: Node, x: Tensor, shape: Tensor) -> Shape:
    return broadcast(node, shape_of(x), checked_shape(node, dims(shape)))


@rule("Tile")
def _tile(node: Node, x: Tensor, repeats: Tensor) -> Shape:
    require(node, len(dims(repeats)), "==", len(shape_of(x)), "repeats and axes")
    return checked_shape(node, [size * count for size, count in zip(shape_of(x), dims(repeats), strict=True)])


@rule("Range")
def _range(node: Node, start: Tensor, limit: Tensor, delta: Tensor, **_: Any) -> Shape:
    require_scalars(node, start, limit, delta)
    if start.dtype is None or start.dtype.kind != "i" or delta.value is None:
        return (FROM_DATA,)
    (first,), (last,), (step,) = dims(start), dims(limit), integers(delta)
    if step == 0:
        raise Invalid("its step is 0")
    return (sizes.ceil_divide(sizes.maximum(last - first if step > 0 else first - last, 0), abs(step)),)


@rule("Reshape")
def _reshape(node: Node, x: Tensor, target: Tensor, allowzero: int = 0) -> Shape:
    shape, wanted = shape_of(x), dims(target)
    if may_be_special(wanted):
        return tuple(size if isinstance(size, int) and size > 0 else FROM_DATA for size in wanted)
    if not allowzero:
        if 0 in wanted[len(shape) :]:
            raise Invalid(f"{wanted} copies an axis that {list(shape)} lacks")
        wanted = [_copied_if_zero(node, size, shape, axis) for axis, size in enumerate(wanted)]
    if wanted.count(-1) == 1:
        wanted[wanted.index(-1)] = sizes.floor_divide(product(shape), -product(wanted))
    require(node, product(wanted), "==", product(shape), "elements after and before")
    return checked_shape(node, wanted)


def may_be_special(target: Sequence[Dim]) -> bool:
    """Whether the target has values that are read from data, any of which may turn out to be 0 or -1."""
    return any(leaf.bounds[0] < 0 for size in target for leaf in sizes.leaves(size))


def _copied_if_zero(node: Node, size: Dim, shape: Shape, axis: int) -> Dim:
    own = shape[axis] if axis < len(shape) else 1
    if isinstance(size, int) or size == own or sizes.at_most(1, size):
        return own if size == 0 else size
    if axis < len(shape) and not sizes.leaves(size) <= sizes.leaves(product(shape)):
        return size + own * (1 - sizes.minimum(size, 1))
    # Exporters mean the size itself, and it is 0 only for an input that is empty or too small. The exact formula
    # would cloud every shape after it.
    require(node, sizes.minimum(own, 1), "<=", size, COPIED_AXIS)
    return size


@rule("Flatten")
def _flatten(node: Node, x: Tensor, axis: int = 1) -> Shape:
    return product(shape_of(x)[:axis]), product(shape_of(x)[axis:])


@rule("Squeeze")
def _squeeze(node: Node, x: Tensor, axes: Tensor | None = None) -> Shape:
    shape = shape_of(x)
    if axes and not integers(axes):
        raise Undecided("runtimes disagree on an empty list of axes")
    if not axes:
        if not all(isinstance(size, int) or sizes.at_most(2, size) for size in shape):
            raise Undecided(f"with no axes, the shape {list(shape)} must be fixed{parameters.way_to_fix(shape)}")
        return tuple(size for size in shape if size != 1)
    dropped = axes_in(integers(axes), len(shape))
    require_equal(node, [shape[axis] for axis in dropped], [1] * len(dropped), "size of a squeezed axis")
    return tuple(size for axis, size in enumerate(shape) if axis not in dropped)


@rule("Unsqueeze")
def _unsqueeze(node: Node, x: Tensor, axes: Tensor) -> Shape:
    shape = list(shape_of(x))
    for axis in sorted(axes_in(integers(axes), len(shape) + len(integers(axes)))):
        shape.insert(axis, 1)
    return tuple(shape)


@rule("Transpose")
def _transpose(node: Node, x: Tensor, perm: Sequence[int] | None = None) -> Shape:
    return tuple(shape_of(x)[axis] for axis in parameters.permutation(len(shape_of(x)), perm))


@rule("DepthToSpace SpaceToDepth")
def _blocks(node: Node, x: Tensor, blocksize: int, **_: Any) -> Shape:
    require_equal(node, (len(shape_of(x)), min(blocksize, 1)), (4, 1), "rank, and sign of its block size")
    batch, channels, *plane = shape_of(x)
    if node.op == "DepthToSpace":
        require(node, channels % blocksize**2, "==", 0, "channels left over")
        return (batch, channels // blocksize**2, *(size * blocksize for size in plane))
    require_equal(node, [size % blocksize for size in plane], (0, 0), "rows and columns left over")
    return (batch, channels * blocksize**2, *(size // blocksize for size in plane))


@rule("Concat")
def _concat(node: Node, *inputs: Tensor, axis: int) -> Shape:
    shapes = [shape_of(tensor) for tensor in inputs]
    axis = axis_in(axis, len(shapes[0]))
    for shape in shapes[1:]:
        require_equal(node, replaced(shape, axis, 0), replaced(shapes[0], axis, 0), "sizes of its inputs")
    # The sizes are equal, so take the plainest spelling of each.
    plainest = tuple(min(column, key=lambda size: len(list(sizes.atoms(size)))) for column in zip(*shapes, strict=True))
    return replaced(plainest, axis, sum(shape[axis] for shape in shapes))


@rule("Split")
def _split(node: Node, x: Tensor, split: Tensor | None = None, axis: int = 0, **_: Any) -> list[Shape]:
    shape, count = shape_of(x), len(node.outputs)
    axis = axis_in(axis, len(shape))
    chunk = sizes.ceil_divide(shape[axis], count)
    parts = dims(split) if split else [chunk] * (count - 1) + [shape[axis] - chunk * (count - 1)]
    require_equal(node, (len(parts), sum(parts)), (count, shape[axis]), "number and total of its parts")
    return [replaced(shape, axis, part) for part in checked_shape(node, parts)]


@rule("Slice")
def _slice(node: Node, *inputs: Tensor) -> Shape:
    return tuple(taken.count for taken in parameters.slice_ranges(*inputs))


@rule("Pad")
def _pad(
    node: Node, x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Tensor | None = None, mode: str = "constant"
) -> Shape:
    result = []
    for size, (before, after) in zip(shape_of(x), parameters.pad_widths(x, pads, axes), strict=True):
        if mode != "constant" and (before, after) != (0, 0):
            require(node, 1, "<=", size + sizes.minimum(before, 0) + sizes.minimum(after, 0), "size of a padded axis")
        result.append(size + before + after)
    require_scalars(node, value)
    return checked_shape(node, result)


@rule("Gather")
def _gather(node: Node, x: Tensor, indices: Tensor, axis: int = 0) -> Shape:
    shape, positions = shape_of(x), parameters.known(indices)
    axis = axis_in(axis, len(shape))
    if positions is not None and positions.size == 1:
        position = parameters.from_the_end(positions.item(), shape[axis])
        require(node, 0, "<=", position, "its index")
        require(node, position + 1, "<=", shape[axis], "size of the indexed axis")
    return replaced(shape, axis, *shape_of(indices))


@rule("GatherElements")
def _gather_elements(node: Node, x: Tensor, indices: Tensor, axis: int = 0) -> Shape:
    shape, result = shape_of(x), shape_of(indices)
    require(node, len(result), "==", len(shape), "ranks of its inputs")
    for position in range(len(shape)):
        if position != axis_in(axis, len(shape)):
            require(node, result[position], "<=", shape[position], "sizes of its indices and data")
    return result


@rule("GatherND")
def _gather_nd(node: Node, x: Tensor, indices: Tensor, batch_dims: int = 0) -> Shape:
    shape, (*outer, last) = shape_of(x), require_rank(indices, batch_dims + 1)
    (depth,) = parameters.static([last], "the last axis of its indices")
    require(node, batch_dims + depth, "<=", len(shape), "indexed axes and rank")
    require_equal(node, outer[:batch_dims], shape[:batch_dims], "batch axes")
    return (*outer, *shape[batch_dims + depth :])


@rule("ai.onnx.ml.ArrayFeatureExtractor")
def _array_feature_extractor(node: Node, x: Tensor, indices: Tensor) -> Shape:
    return (*(require_rank(x, 1)[:-1] or (1,)), product(shape_of(indices)))


@rule(REDUCTIONS)
def _reduce(node: Node, x: Tensor, axes: Tensor | None = None, keepdims: int = 1, **attrs: int) -> Shape:
    gone = parameters.reduced_axes(x, axes, attrs.get("noop_with_empty_axes", 0))
    return tuple(1 if axis in gone else size for axis, size in enumerate(shape_of(x)) if keepdims or axis not in gone)


@rule("ArgMax ArgMin")
def _arg_extreme(node: Node, x: Tensor, axis: int = 0, keepdims: int = 1, **_: Any) -> Shape:
    shape = shape_of(x)
    axis = axis_in(axis, len(shape))
    require(node, 1, "<=", shape[axis], "size of the searched axis")
    return replaced(shape, axis, *[1] * bool(keepdims))


@rule("MatMul")
def _matmul(node: Node, a: Tensor, b: Tensor) -> Shape:
    left, right = require_rank(a, 1), require_rank(b, 1)
    require(node, left[-1], "==", right[-2:][0], "inner sizes")
    return (*broadcast(node, left[:-2], right[:-2]), *left[-2:-1], *right[1:][-1:])


@rule("com.microsoft.MatMulNBits")
def _matmul_in_bits(node: Node, x: Tensor, *weights: Tensor, K: int = 0, N: int = 0, **_: Any) -> Shape:
    *rows, depth = require_rank(x, 1)
    require(node, depth, "==", K, "inner sizes")
    return checked_shape(node, (*rows, N))


@rule("ConvInteger MatMulInteger")
def _integer_product(node: Node, a: Tensor, b: Tensor, *zero_points: Tensor, **attrs: Any) -> Shape | list[Shape]:
    left, right = (*zero_points, None, None)[:2]
    is_conv = node.op == "ConvInteger"
    if any(zero and zero.rank not in (0, 1) for zero in zero_points):
        raise Undecided("it has zero points with several axes")
    if left:
        require_broadcast(node, shape_of(left), (1,) if is_conv else shape_of(a)[-2:-1] or (1,))
    if right:
        require_broadcast(node, shape_of(right), shape_of(b)[:1] if is_conv else shape_of(b)[1:][-1:] or (1,))
    return RULES[node.op.removesuffix("Integer")](node, a, b, **attrs)


@rule("DequantizeLinear QuantizeLinear")
def _quantization(node: Node, x: Tensor, *scales: Tensor, axis: int = 1, block_size: int = 0, **_: Any) -> Shape:
    shape = shape_of(x)
    for each in (shape_of(tensor) for tensor in scales if tensor):
        if each not in ((), (1,)):
            size = shape[along := axis_in(axis, len(shape))]
            wanted = replaced(shape, along, sizes.ceil_divide(size, block_size)) if block_size else (size,)
            require_equal(node, each, wanted, "its scales and its input")
    return shape


@rule("Gemm")
def _gemm(node: Node, a: Tensor, b: Tensor, c: Tensor | None = None, **attrs: Any) -> Shape:
    left, right = require_rank(a, 1), shape_of(b)
    require(node, len(right), "==", 2, "rank of its second input")
    left = left[:-2] + left[-2:][::-1] if attrs.get("transA") else left
    depth, columns = right[::-1] if attrs.get("transB") else right
    require(node, left[-1], "==", depth, "inner sizes")
    return require_broadcast(node, shape_of(c) if c else (), (*left[:-1], columns))


def slide(node: Node, windows: Sequence[parameters.Window]) -> Shape:
    for window in windows:
        require(node, 1, "<=", window.size, "size of a spatial axis")
        require(node, 1, "<=", window.count, "positions of its kernel")
    return tuple(window.count for window in windows)


@rule("Conv")
def _conv(node: Node, x: Tensor, w: Tensor, bias: Tensor | None = None, group: int = 1, **attrs: Any) -> Shape:
    (batch, channels, *spatial), (features, depth, *kernel) = require_rank(x, 3), require_rank(w, 3)
    require_equal(
        node, (channels, sizes.modulo(features, group)), (depth * group, 0), "channels of its input and weights"
    )
    require_equal(node, shape_of(bias) if bias else (features,), (features,), "channels of its bias and weights")
    return (batch, features, *slide(node, parameters.windows(tuple(spatial), tuple(kernel), attrs)))


@rule("ConvTranspose")
def _conv_transpose(
    node: Node, x: Tensor, w: Tensor, bias: Tensor | None = None, group: int = 1, **attrs: Any
) -> Shape:
    (batch, channels, *spatial), (depth, per_group, *kernel) = require_rank(x, 3), require_rank(w, 3)
    features, windows = per_group * group, parameters.transposed_windows(tuple(spatial), tuple(kernel), attrs)
    require_equal(node, (channels, sizes.modulo(depth, group)), (depth, 0), "channels of its input and weights")
    require_equal(node, shape_of(bias) if bias else (features,), (features,), "channels of its bias and weights")
    slide(node, windows)
    return (batch, features, *(window.size for window in windows))


@rule("AveragePool LpPool MaxPool")
def _pool(node: Node, x: Tensor, kernel_shape: Sequence[int], **attrs: Any) -> list[Shape]:
    shape = require_rank(x, 3)
    return [shape[:2] + slide(node, parameters.windows(shape[2:], tuple(kernel_shape), attrs))] * 2


@rule("GlobalAveragePool GlobalLpPool GlobalMaxPool")
def _global_pool(node: Node, x: Tensor, **_: Any) -> Shape:
    shape = require_rank(x, 2)
    return shape[:2] + (1,) * len(shape[2:])


@rule("Resize")
def _resize(
    node: Node,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    wanted: Tensor | None = None,
    **attrs: Any,
) -> Shape:
    shape, listed = list(shape_of(x)), parameters.resized(x, scales, wanted, attrs)
    if roi and attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        require_equal(node, shape_of(roi), (2 * len(listed),), "length of its region")
    for axis, (size, _) in listed.items():
        if size != shape[axis]:
            require(node, 1 if size is None else sizes.minimum(size, 1), "<=", shape[axis], "size of a resized axis")
        shape[axis] = FROM_DATA if size is None else size
    return checked_shape(node, shape)


@rule("Attention")
def _attention(
    node: Node, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *cache: Tensor, **_: Any
) -> Shape:
    if any(cache) or any(node.outputs[1:]) or {q.rank, k.rank, v.rank} != {4}:
        raise Undecided("it has a cache, further outputs, or heads packed into one axis")
    (batch, heads, queries, depth), (key_heads, keys), values = shape_of(q), shape_of(k)[1:3], shape_of(v)
    require_equal(node, shape_of(k), (batch, key_heads, keys, depth), "sizes of its queries and keys")
    require_equal(node, values[:3], (batch, key_heads, keys), "sizes of its keys and values")
    require(node, sizes.modulo(heads, key_heads), "==", 0, "query heads left over")
    if mask:  # a short last axis is padded, not broadcast
        require_broadcast(node, require_rank(mask, 1)[:-1], (batch, heads, queries))
        require(node, shape_of(mask)[-1], "<=", keys, "lengths of its mask and keys")
    return (batch, heads, queries, values[3])


@rule("ilc.PagedWrite")
def _paged_write(node: Node, *operands: Tensor, **_: Any) -> Shape:
    return (1,)


@rule("ilc.RaggedAttention")
def _ragged_attention(node: Node, *operands: Tensor, **_: Any) -> Shape | list[Shape]:
    """After the mask come the length of each sequence, and the tokens that are kept."""
    require_equal(node, shape_of(operands[4]), shape_of(operands[0])[:1], "sizes of its batch and its lengths")
    return _attention(node, *operands[:4])
