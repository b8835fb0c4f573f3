"""Einsum as GEMMs, and Fourier transforms as an FFT or a GEMM."""

from functools import reduce

import numpy as np

from ilc.passes.ir import parameters, sizes
from ilc.passes.ir.sizes import Dim, Shape
from ilc.passes.shapes import signal_rules
from ilc.passes.shapes.rules import replaced
from ilc.targets.codegen.ir import scalars, views
from ilc.targets.codegen.ir.builder import Builder
from ilc.targets.codegen.ir.program import Guard, Scratch
from ilc.targets.codegen.ir.scalars import F32, F64, DType, Expr, Fault, apply, cast, equal, select, size
from ilc.targets.codegen.ir.views import View, view
from ilc.targets.codegen.lowering.operators.matmul import matmul
from ilc.targets.codegen.lowering.table import NotLowered, operator
from ilc.targets.codegen.routines import procedures

# As a GEMM, a transform has a matrix of its length squared: up to 270 MB at this one.
MAX_TRANSFORM = 4096
# The lengths that get an FFT, if they have no prime factor over the last. Each thread needs 16 bytes a point and lane.
_FFT_LENGTHS, _FFT_RADICES = range(128, 2**16 + 1), (2, 3, 5, 7)

Labelled = tuple[View, list[str]]


def _arranged(x: View, labels: list[str], *groups: list[str]) -> View:
    """With an axis for each group of labels."""
    moved = views.transposed(x, [labels.index(label) for group in groups for label in group])
    return views.reshaped(moved, [sizes.product(x.shape[labels.index(label)] for label in group) for group in groups])


@operator("Einsum")
def _einsum(b: Builder, *inputs: View, equation: str) -> View:
    terms, output = signal_rules.einsum_labels(equation, [x.rank for x in inputs])
    size_of = signal_rules.einsum_sizes(b.node, terms)

    def whole(x: View, term: list[str]) -> Labelled:
        """Broadcast, and with one axis for a label that repeats."""
        labels, x = list(dict.fromkeys(term)), b.broadcast(x, tuple(size_of[label] for label in term))
        if labels == term:
            return x, labels
        return view(
            [size_of[label] for label in labels], lambda i: x[[i[labels.index(label)] for label in term]]
        ), labels

    def summed(x: View, labels: list[str], needed: set[str]) -> Labelled:
        kept, gone = (
            [label for label in labels if label in needed],
            [axis for axis, label in enumerate(labels) if label not in needed],
        )
        return (
            views.reshaped(b.store(b.reduce("add", x, gone)), [size_of[label] for label in kept]) if gone else x
        ), kept

    def contract(left: Labelled, position: int) -> Labelled:
        later = set(output).union(*terms[position + 1 :])
        x, own = summed(*left, later | set(terms[position]))
        y, other = summed(*whole(inputs[position], terms[position]), later | set(own))
        batch, depth = (
            [label for label in own if label in other and (label in later) == is_kept] for is_kept in (True, False)
        )
        rows, columns = [label for label in own if label not in other], [label for label in other if label not in own]
        stacked = [batch] * bool(batch)
        x, y = _arranged(x, own, *stacked, rows, depth), _arranged(y, other, *stacked, depth, columns)
        labels = batch + rows + columns
        return views.reshaped(
            matmul(b, x, y, (*x.shape[:-1], y.shape[-1])), [size_of[label] for label in labels]
        ), labels

    result, labels = summed(*reduce(contract, range(1, len(inputs)), whole(inputs[0], terms[0])), set(output))
    return views.transposed(result, [labels.index(label) for label in output])


def _roots_of_unity(b: Builder, count: Dim, dtype: DType) -> View:
    """[step, part] of exp(-2 pi i step / count)."""
    if isinstance(count, int):
        roots = np.exp(-2j * np.pi * np.arange(count) / count)
        return b.constant(np.stack([roots.real, roots.imag], 1).astype(dtype))
    step, part = views.own_index((count, 2))
    angle = cast(size(step), F64) * (-2 * np.pi) / cast(size(count), F64)
    return b.store(View((count, 2), cast(select(size(part) > 0, apply("sin", angle), apply("cos", angle)), dtype)))


def _is_smooth(count: int) -> bool:
    return count == 1 or any(_is_smooth(count // radix) for radix in [r for r in _FFT_RADICES if count % r == 0][:1])


def _fft(b: Builder, x: View, count: int, onesided: bool) -> View:
    rows, given, parts = sizes.product(x.shape[:-2]), x.shape[-2], b.proven(x.shape[-1], "its last axis")
    bins, inner = count // 2 + 1 if onesided else count, count // 2 if parts == 1 and count % 2 == 0 else count
    tasks, work = sizes.ceil_divide(rows, b.isa.lanes), rows * inner * 5 * inner.bit_length()
    roots = (_roots_of_unity(b, each, F32) for each in (count, inner))
    result, arguments = b.empty(F32, (*x.shape[:-2], bins, 2)), (x, *roots, rows, given, parts, count, inner, bins)
    return procedures.call(
        b, "fft", result, tasks, work, *arguments, header="fft.h", room=Scratch("fft_scratch", (inner,))
    )


def _transform(b: Builder, x: View, count: Dim, inverse: bool, onesided: bool) -> View:
    """Of [..., sample, part] to [..., bin, part]. Samples past the end are zeros, and so are left out."""
    if isinstance(count, int) and count in _FFT_LENGTHS and _is_smooth(count) and x.dtype == F32 and not inverse:
        return _fft(b, x, count, onesided)
    if sizes.at_most(MAX_TRANSFORM + 1, count):
        raise NotLowered(f"it is supported up to a length of {MAX_TRANSFORM}")
    if not isinstance(count, int):
        b.require(Guard(count, "<=", MAX_TRANSFORM, Fault(f"{b.node} is too long", ": %lld, and the limit is %lld")))
    to_real, half, parts = inverse and onesided, count // 2 + 1, b.proven(x.shape[-1], "its last axis")
    samples, roots = sizes.minimum(x.shape[-2], half if to_real else count), _roots_of_unity(b, count, x.dtype)
    bins = (half if onesided and not inverse else count, 1 if to_real else 2)

    def weight(i: Shape) -> Expr:
        sample, given, frequency, wanted = i
        real, imaginary = (roots[sample * frequency % count, part] for part in (0, 1))
        found = select(
            equal(size(given), size(wanted)),
            real,
            imaginary * cast(size(given - wanted if inverse else wanted - given), x.dtype),
        )
        if to_real:  # each sample but the ends stands for its mirror image too
            found = select(scalars.not_negative(sample - 1, count - 2 * sample - 1), 2 * found, found)
        return found / cast(size(count), x.dtype) if inverse else found

    rows = views.reshaped(
        view(replaced(x.shape, x.rank - 2, samples), x.__getitem__), (sizes.product(x.shape[:-2]), samples * parts)
    )
    columns = views.reshaped(view((samples, parts, *bins), weight), (samples * parts, sizes.product(bins)))
    return views.reshaped(matmul(b, rows, columns, (rows.shape[0], columns.shape[1])), (*x.shape[:-2], *bins))


@operator("DFT")
def _dft(
    b: Builder, x: View, length: View | None = None, axis: View | None = None, inverse: int = 0, onesided: int = 0
) -> View:
    inputs = b.node.inputs
    along = (parameters.integers(inputs[2])[0] if axis else -2) % x.rank
    count = signal_rules.transform_length(inputs[0], inputs[1] if length else None, along, bool(inverse and onesided))
    order = [*(each for each in range(x.rank - 1) if each != along), along, x.rank - 1]
    return views.transposed(
        _transform(b, views.transposed(x, order), count, bool(inverse), bool(onesided)), np.argsort(order).tolist()
    )


@operator("STFT")
def _stft(
    b: Builder, x: View, step: View, window: View | None = None, length: View | None = None, onesided: int = 1
) -> View:
    inputs, x = b.node.inputs, b.evaluated(views.reshaped(x, (*x.shape, 1)[:3]))
    count = parameters.integers(inputs[3])[0] if length else window.shape[0] if window else x.shape[1]

    def sample(i: Shape) -> Expr:
        value = x[i[0], i[1] * parameters.integers(inputs[1])[0] + i[2], i[3]]
        return value * window[[i[2]]] if window else value

    return _transform(b, view((*b.shape[:2], count, x.shape[2]), sample), count, False, bool(onesided))
