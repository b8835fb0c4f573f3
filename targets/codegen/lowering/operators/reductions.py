"""Reductions, and the normalizations that are built from them."""

from collections.abc import Callable, Sequence

from ilc.passes.ir import parameters, sizes
from ilc.passes.ir.graph import Tensor
from ilc.passes.ir.match import made_by
from ilc.passes.ir.sizes import Dim, Shape
from ilc.passes.shapes.rules import replaced
from ilc.targets.codegen.ir import scalars, views
from ilc.targets.codegen.ir.builder import Builder
from ilc.targets.codegen.ir.program import Store
from ilc.targets.codegen.ir.scalars import F32, F64, I32, I64, Expr, apply, cast, equal, select, size
from ilc.targets.codegen.ir.views import View, view
from ilc.targets.codegen.lowering.operators.elementwise import absolute, exp, log, log1p, sqrt
from ilc.targets.codegen.lowering.table import operator

# Reduces an element over the axes at hand, by the named op.
Total = Callable[[str, Expr], Expr]


def _mean(total: Total, x: Expr, count: Expr) -> Expr:
    if x.dtype.kind == "f":
        return total("add", x) / cast(count, x.dtype)
    return cast(apply("quotient", total("add", cast(x, I64)), count), x.dtype)


def _norm(total: Total, x: Expr, count: Expr) -> Expr:
    wide = x if x.dtype.kind == "f" else cast(x, F64)
    return cast(sqrt(total("add", wide * wide)), x.dtype)


def _log_sum_exp(total: Total, x: Expr, count: Expr) -> Expr:
    peak = total("maximum", x)
    peak = select(equal(peak - peak, 0), peak, 0)  # shifting by an infinity would make NaN of it
    return log(total("add", exp(x - peak))) + peak


_REDUCTIONS: dict[str, Callable[[Total, Expr, Expr], Expr]] = {
    "ReduceL1": lambda total, x, count: total("add", absolute(x)),
    "ReduceL2": _norm,
    "ReduceLogSum": lambda total, x, count: log(total("add", x)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda total, x, count: total("maximum", x),
    "ReduceMean": _mean,
    "ReduceMin": lambda total, x, count: total("minimum", x),
    "ReduceProd": lambda total, x, count: total("multiply", x),
    "ReduceSum": lambda total, x, count: total("add", x),
    "ReduceSumSquare": lambda total, x, count: total("add", x * x),
}


def _kept_shape(x: View, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))


def _count(x: View, axes: Sequence[int]) -> Expr:
    return size(sizes.product(x.shape[axis] for axis in axes))


def _total(b: Builder, x: View, axes: Sequence[int]) -> Total:
    """Its results are computed where they are used, so they must end up outside the loops over the axes."""
    return lambda op, element: b.reduce(op, View(x.shape, element), axes).element


def _reduced(b: Builder, x: View, axes: Sequence[int], element: Expr) -> View:
    return views.reshaped(b.store(View(_kept_shape(x, axes), element), views.memory_order(x)), b.shape)


@operator(" ".join(_REDUCTIONS))
def _reduce(b: Builder, x: View, axes: View | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> View:
    inputs = b.node.inputs
    gone = parameters.reduced_axes(inputs[0], inputs[1] if axes else None, noop_with_empty_axes)
    return _reduced(b, x, gone, _REDUCTIONS[b.node.op](_total(b, x, gone), x.element, _count(x, gone)))


@operator("GlobalAveragePool GlobalMaxPool")
def _global_pool(b: Builder, x: View) -> View:
    axes, reduction = range(2, x.rank), _REDUCTIONS["ReduceMax" if b.node.op == "GlobalMaxPool" else "ReduceMean"]
    return _reduced(b, x, axes, reduction(_total(b, x, axes), x.element, _count(x, axes)))


@operator("CumProd CumSum")
def _cumulative(b: Builder, x: View, axis: View, exclusive: int = 0, reverse: int = 0) -> View:
    along = parameters.axis_in(parameters.integers(b.node.inputs[1])[0], x.rank)
    counters, result = tuple(map(b.counter, x.shape)), b.empty(x.dtype, x.shape)
    step, op = counters[along], "add" if b.node.op == "CumSum" else "multiply"

    def at(step: Dim) -> Shape:
        return replaced(counters, along, x.shape[along] - 1 - step if reverse else step)

    term = (
        select(size(step) > 0, x[at(sizes.maximum(step - 1, 0))], scalars.identity(op, x.dtype))
        if exclusive
        else x[at(step)]
    )
    target, order = result[at(step)], (*counters[:along], *counters[along + 1 :], step)
    b.add(Store(order, target.detail, target.indices[0], scalars.running(op, term, order)))
    return result


def _position_of_extreme(total: Total, x: View, axis: int, op: str, last: bool) -> Expr:
    position, value = size(views.own_index(x.shape)[axis]), x.element
    found = equal(value, total(op, value)) | ~equal(value, value)
    pick, narrow = "maximum" if last else "minimum", I32 if sizes.at_most(x.shape[axis], 2**31 - 1) else I64
    return cast(total(pick, select(found, cast(position, narrow), scalars.identity(pick, narrow))), I64)


@operator("ArgMax ArgMin")
def _arg_extreme(b: Builder, x: View, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> View:
    x, axes, op = b.evaluated(x), [axis % x.rank], "maximum" if b.node.op == "ArgMax" else "minimum"
    return _reduced(b, x, axes, _position_of_extreme(_total(b, x, axes), x, axis, op, bool(select_last_index)))


def _normalize(
    b: Builder, x: View, axes: Sequence[int], formula: Callable[[View, Total, Callable[[Expr], Expr]], Expr]
) -> View:
    """`formula(x, total, once)` gives an element; `once` marks what is the same along the axes.

    With the axes innermost in memory, that is computed at the head of each row, and the whole is one kernel.
    """
    x = b.evaluated(x)
    order = [axis for axis in views.memory_order(x) if x.shape[axis] != 1]
    by_rows = order == sorted(order, key=lambda axis: axis in axes)

    def once(element: Expr) -> Expr:
        return element if by_rows else b.store(View(_kept_shape(x, axes), element), views.memory_order(x)).element

    def in_two_steps(op: str, element: Expr) -> Expr:
        """Over the outer axes first, with whole vectors, where the innermost alone would be a short run."""
        outer = [axis for axis in axes if axis != order[-1]]
        partial = b.store(b.reduce(op, View(x.shape, element), outer), views.memory_order(x))
        return b.reduce(op, partial, order[-1:]).element

    is_split = not by_rows and order[-1] in axes
    result = View(x.shape, formula(x, in_two_steps if is_split else _total(b, x, axes), once))
    return b.store(result, views.memory_order(x)) if by_rows else result


@operator("Hardmax LogSoftmax Softmax")
def _softmax(b: Builder, x: View, axis: int = -1) -> View:
    def formula(x: View, total: Total, once: Callable[[Expr], Expr]) -> Expr:
        if b.node.op == "Hardmax":
            first = once(_position_of_extreme(total, x, axis, "maximum", last=False))
            return cast(equal(first, size(views.own_index(x.shape)[axis])), x.dtype)
        shifted = x.element - once(total("maximum", x.element))
        if b.node.op == "Softmax":
            return exp(shifted) * once(1 / total("add", exp(shifted)))
        # Apart from the peaks, so that the others count even where they vanish beside 1.
        peaks = total("add", cast(equal(shifted, 0), x.dtype))
        return shifted - once(log1p(total("add", select(equal(shifted, 0), 0, exp(shifted))) + (peaks - 1)))

    return _normalize(b, x, [axis % x.rank], formula)


@operator("LpNormalization")
def _lp_normalization(b: Builder, x: View, axis: int = -1, p: int = 2) -> View:
    def formula(x: View, total: Total, once: Callable[[Expr], Expr]) -> Expr:
        norm = once(_REDUCTIONS["ReduceL1" if p == 1 else "ReduceL2"](total, x.element, size(0)))
        return select(equal(norm, 0), 0, x.element / norm)

    return _normalize(b, x, [parameters.axis_in(axis, x.rank)], formula)


def _standardize(
    b: Builder, x: View, axes: Sequence[int], scale: View, bias: View | None, epsilon: float, centre: bool = True
) -> View:
    def formula(x: View, total: Total, once: Callable[[Expr], Expr]) -> Expr:
        count = _count(x, axes)
        centred = x.element - once(_mean(total, x.element, count)) if centre else x.element
        result = centred * once(1 / sqrt(_mean(total, centred * centred, count) + epsilon))
        result = cast(result, scale.dtype) * b.broadcast(scale, x.shape).element
        return result + b.broadcast(bias, x.shape).element if bias else result

    return _normalize(b, x, axes, formula)


@operator("LayerNormalization RMSNormalization")
def _layer_normalization(
    b: Builder,
    x: View,
    scale: View,
    bias: View | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[View]:
    axes, x = range(axis % x.rank, x.rank), b.evaluated(x)
    results = [_standardize(b, x, axes, scale, bias, epsilon, b.node.op == "LayerNormalization")]
    if any(b.node.outputs[1:]):
        mean, variance = _moments(b, x, axes)
        results += [View(mean.shape, cast(each, F32)) for each in (mean.element, 1 / sqrt(variance.element + epsilon))]
    return results


def _moments(b: Builder, x: View, axes: Sequence[int]) -> tuple[View, View]:
    mean = b.store(View(_kept_shape(x, axes), _mean(_total(b, x, axes), x.element, _count(x, axes))))
    centred = x.element - b.broadcast(mean, x.shape).element
    return mean, b.store(View(mean.shape, _mean(_total(b, x, axes), centred * centred, _count(x, axes))))


@operator("LRN")
def _local_response(b: Builder, x: View, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> View:
    x, tap = b.evaluated(x), b.counter(size)

    def element(i: Shape) -> Expr:
        channel = i[1] + tap - (size - 1) // 2
        near = x[replaced(i, 1, sizes.clamp(channel, 0, x.shape[1] - 1))]
        total = scalars.reduce(
            "add", select(scalars.not_negative(channel, x.shape[1] - 1 - channel), near * near, 0), (tap,)
        )
        return x[i] / exp(log(bias + total * (alpha / size)) * beta)

    return b.store(view(x.shape, element), views.memory_order(x))


def per_channel(x: View, rank: int) -> View:
    """A vector shaped to broadcast along axis 1."""
    return views.reshaped(x, x.shape + (1,) * (rank - 2))


@operator("InstanceNormalization")
def _instance_normalization(b: Builder, x: View, scale: View, bias: View, epsilon: float = 1e-5) -> View:
    x = views.reshaped(x, (*x.shape[:2], *_unmerged(b.node.inputs[0])))
    result = _standardize(b, x, range(2, x.rank), per_channel(scale, x.rank), per_channel(bias, x.rank), epsilon)
    return views.reshaped(result, b.shape)


def _unmerged(x: Tensor) -> Shape:
    """The axes of one instance. An exported GroupNorm merges channels with pixels, which lie apart in NHWC."""
    (images, groups, *own), reshape = parameters.shape_of(x), made_by(x, "Reshape")
    before = (reshape and reshape.inputs[0].shape) or ()
    if len(before) > 2 and before[0] == images and isinstance(groups, int) and groups > 0:
        apart = before[1] // groups, *before[2:]
        if sizes.product(apart) == sizes.product(own):
            return apart
    return tuple(own)


@operator("BatchNormalization")
def _batch_normalization(
    b: Builder, x: View, *per: View, epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0
) -> list[View]:
    scale, bias, mean, variance = (View(item.shape, cast(item.element, x.dtype)) for item in per)
    running = []
    if training_mode:
        x = b.evaluated(x)
        mean, variance = (views.reshaped(each, scale.shape) for each in _moments(b, x, [0, *range(2, x.rank)]))
        pairs = zip(per[2:], (mean, variance), strict=True)
        running = [
            View(old.shape, old.element * momentum + cast(new.element, old.dtype) * (1 - momentum))
            for old, new in pairs
        ]
    gain = View(scale.shape, scale.element / sqrt(variance.element + epsilon))
    along = (per_channel(each, x.rank) for each in (mean, gain, bias))
    return [b.elementwise(lambda x, m, g, c: (x - m) * g + c, x, *along), *running]
