"""Operators that map elements to elements. Broadcasting is handled once, at registration."""

import math
from collections.abc import Callable
from functools import partial, reduce, update_wrapper
from operator import add, and_, ge, gt, invert, le, lt, mul, neg, or_, sub
from typing import Any

import numpy as np
from onnx import helper

from ilc.targets.codegen.ir import scalars
from ilc.targets.codegen.ir.builder import MAX_OPERATIONS, Builder
from ilc.targets.codegen.ir.scalars import (
    F32,
    F64,
    I64,
    Expr,
    Fault,
    apply,
    cast,
    constant,
    equal,
    maximum,
    minimum,
    select,
)
from ilc.targets.codegen.ir.views import View
from ilc.targets.codegen.lowering.table import OPERATORS, NotLowered, operator

_MAX_UNROLLED_POWER = 64
_FLOAT32_ONLY = ("atan",)


def call(function: str, *operands: Expr) -> Expr:
    """A function of c/math.h."""
    if operands[0].dtype != F32 and (operands[0].dtype != F64 or function in _FLOAT32_ONLY):
        raise NotLowered(f"it is supported for float32, not for {operands[0].dtype}")
    return apply(function, *operands)


sqrt = partial(apply, "sqrt")
exp, expm1, log, log1p = (partial(call, name) for name in ("exp", "expm1", "log", "log1p"))
sigmoid, tanh = partial(call, "sigmoid"), partial(call, "tanh")


def absolute(x: Expr) -> Expr:
    return x if x.dtype.kind == "u" else apply("absolute", x)


def _softplus(x: Expr) -> Expr:
    return maximum(0, x) + log1p(exp(-absolute(x)))


def _hard_sigmoid(x: Expr, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return minimum(1, maximum(0, x * alpha + beta))


def _gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 * u)
        return x * sigmoid(x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))
    return x * 0.5 * (1 + call("erf", x * math.sqrt(0.5)))


def _power(x: Expr, y: Expr) -> Expr:
    exponent = scalars.number(y)
    if exponent in range(_MAX_UNROLLED_POWER + 1):
        return _whole_power(x, int(exponent))
    if x.dtype.kind != "f" and y.dtype.kind != "f":
        return cast(apply("pow", cast(x, I64), cast(y, I64)), x.dtype)
    if x.dtype.kind != "f":  # a result that should be whole must not fall just short
        exact = call("pow", cast(x, F64), cast(y, F64))
        return cast(exact + exact * 1e-14, x.dtype)
    return call("pow", x, cast(y, x.dtype))


def _with_sign_of(x: Expr, magnitude: Expr) -> Expr:
    return select(x < 0, -magnitude, select(x > 0, magnitude, x))


def _sinh(x: Expr) -> Expr:
    grown, root = expm1(absolute(x)), exp(absolute(x) / 2)
    return _with_sign_of(x, select(absolute(x) < 20, (grown + grown / (grown + 1)) / 2, root / 2 * root))


def _cosh(x: Expr) -> Expr:
    root = exp(absolute(x) / 2)
    return root / 2 * root + 0.5 / root / root


def _asinh(x: Expr) -> Expr:
    a = absolute(x)
    return _with_sign_of(x, select(a < 1e9, log1p(a + a * a / (1 + sqrt(1 + a * a))), log(a) + math.log(2)))


def _acosh(x: Expr) -> Expr:
    return select(
        (x < 1e9) & (x >= 1), log1p(x - 1 + sqrt((x - 1) * (x + 1))), log(x) + math.log(2) + 0 * sqrt(minimum(1, x - 1))
    )


def _whole_power(x: Expr, exponent: int) -> Expr:
    if exponent < 2:
        return x if exponent else constant(1, x.dtype)
    root = _whole_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def _is_inf(x: Expr, detect_negative: int = 1, detect_positive: int = 1) -> Expr:
    signs = [equal(x, sign * math.inf) for sign, wanted in ((-1, detect_negative), (1, detect_positive)) if wanted]
    return reduce(or_, signs, constant(False, scalars.BOOL))


def _cast(x: Expr, to: int, saturate: int = 1, round_mode: str = "up") -> Expr:
    return cast(x, helper.tensor_dtype_to_np_dtype(to))  # the other attributes concern float8


def _shift(x: Expr, y: Expr, direction: str) -> Expr:
    """By the width or more, or by a negative count, every bit is shifted out."""
    bits, unsigned = 8 * x.dtype.itemsize, np.dtype(f"u{x.dtype.itemsize}")
    count = cast(y, unsigned)
    if direction == "RIGHT" and x.dtype.kind == "i":
        return apply("shift_right", x, cast(minimum(bits - 1, count), x.dtype))
    shifted = apply(f"shift_{direction.lower()}", cast(x, unsigned), minimum(bits - 1, count))
    return cast(select(count < bits, shifted, 0), x.dtype)


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "Abs": absolute,
    "Acos": lambda x: 2 * call("atan", sqrt((1 - x) / (1 + x))),
    "Acosh": _acosh,
    "Add": add,
    "And": and_,
    "Asin": lambda x: call("atan", x / sqrt((1 - x) * (1 + x))),
    "Asinh": _asinh,
    "Atan": partial(call, "atan"),
    "Atanh": lambda x: _with_sign_of(x, log1p(2 * absolute(x) / (1 - absolute(x))) / 2),
    "BitShift": _shift,
    "BitwiseAnd": and_,
    "BitwiseNot": invert,
    "BitwiseOr": or_,
    "BitwiseXor": partial(apply, "xor"),
    "Cast": _cast,
    "Ceil": lambda x: -apply("floor", -x),
    "Celu": lambda x, alpha=1.0: maximum(0, x) + minimum(0, alpha * expm1(x / alpha)),
    "Cos": partial(call, "cos"),
    "Cosh": _cosh,
    "Elu": lambda x, alpha=1.0: select(x < 0, alpha * expm1(x), x),
    "Equal": equal,
    "Erf": partial(call, "erf"),
    "Exp": exp,
    "Expm1": expm1,
    "Floor": partial(apply, "floor"),
    "Gelu": _gelu,
    "Greater": gt,
    "GreaterOrEqual": ge,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, 1 / 6),
    "IsInf": _is_inf,
    "IsNaN": lambda x: ~equal(x, x),
    "LeakyRelu": lambda x, alpha=0.01: select(x < 0, x * alpha, x),
    "Less": lt,
    "LessOrEqual": le,
    "Log": log,
    "Log1p": log1p,
    "Max": lambda *xs: reduce(maximum, xs),
    "Mean": lambda *xs: reduce(add, xs) / len(xs),
    "Min": lambda *xs: reduce(minimum, xs),
    "Mish": lambda x: x * tanh(_softplus(x)),
    "Mul": mul,
    "Neg": neg,
    "Not": invert,
    "Or": or_,
    "Pow": _power,
    "PRelu": lambda x, slope: select(x < 0, x * slope, x),
    "Reciprocal": lambda x: 1 / x,
    "Relu": partial(maximum, 0),
    "Round": partial(apply, "round"),
    "Selu": lambda x, alpha=1.67326319, gamma=1.05070102: gamma * select(x > 0, x, alpha * expm1(x)),
    "Sigmoid": sigmoid,
    "Sign": lambda x: select(x > 0, constant(1, x.dtype), select(x < 0, -constant(1, x.dtype), x)),
    "Sin": partial(call, "sin"),
    "Sinh": _sinh,
    "Softplus": _softplus,
    "Softsign": lambda x: x / (1 + absolute(x)),
    "Sqrt": sqrt,
    "Sub": sub,
    "Sum": lambda *xs: reduce(add, xs),
    "Swish": lambda x, alpha=1.0: x * sigmoid(x * alpha),
    "Tan": lambda x: call("sin", x) / call("cos", x),
    "Tanh": tanh,
    "ThresholdedRelu": lambda x, alpha=1.0: select(x > alpha, x, 0),
    "Where": select,
    "Xor": partial(apply, "xor"),
}


def _broadcasting(function: Callable[..., Expr], b: Builder, *inputs: View, **attrs: Any) -> View:
    if sum(1 for x in inputs for _ in scalars.walk(x.element)) > 3 * MAX_OPERATIONS:  # as in a Sum of a hundred terms
        inputs = tuple(map(b.evaluated, inputs))
    return b.elementwise(partial(function, **attrs), *inputs)


OPERATORS.update({op: update_wrapper(partial(_broadcasting, f), f) for op, f in FUNCTIONS.items()})


@operator("Clip")
def _clip(b: Builder, x: View, low: View | None = None, high: View | None = None) -> View:
    raised = x.element if low is None else maximum(low.first, x.element)
    return View(x.shape, raised if high is None else minimum(high.first, raised))


def _divisor(b: Builder, y: Expr) -> Expr:
    if scalars.number(y):
        return y
    return scalars.check(y, ~equal(y, 0), Fault(f"{b.node} divides an integer by zero", ""))


@operator("Div")
def _divide(b: Builder, x: View, y: View) -> View:
    return b.elementwise(lambda x, y: x / y if x.dtype.kind == "f" else apply("quotient", x, _divisor(b, y)), x, y)


@operator("Mod")
def _modulo(b: Builder, x: View, y: View, fmod: int = 0) -> View:
    def remainder(x: Expr, y: Expr) -> Expr:
        if x.dtype.kind == "f":
            rest = cast(apply("fmod", cast(x, F64), cast(y, F64)), x.dtype)
        else:
            rest = x - apply("quotient", x, _divisor(b, y)) * y
        return rest if fmod else select(~equal(rest, 0) & apply("xor", rest < 0, y < 0), rest + y, rest)

    return b.elementwise(remainder, x, y)
