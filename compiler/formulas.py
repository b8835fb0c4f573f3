"""Evaluates the formulas of dimensions that a manifest holds."""

import ast
import operator
import re
from collections.abc import Callable, Mapping, Sequence

_FUNCTIONS: dict[object, Callable[..., int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    **dict.fromkeys((ast.FloorDiv, "div"), lambda a, b: b and a // b),
    **dict.fromkeys((ast.Mod, "mod"), lambda a, b: b and a % b),
    "min": min,
    "max": max,
    "broadcast": lambda a, b: b if a == 1 else a,
}


def evaluate(formula: str, dimensions: Sequence[int]) -> int:
    """Its dimensions are named d0, d1 and so on."""

    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name):
                return dimensions[int(name[1:])]
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(left, op, right):
                return _FUNCTIONS[type(op)](value(left), value(right))
            case ast.Call(ast.Name(name), arguments):
                return _FUNCTIONS[name](*map(value, arguments))
        raise ValueError(f"{formula!r} is not a formula")

    return value(ast.parse(formula, mode="eval").body)


def size_at(size: int | str | None, dimensions: Mapping[str, int], otherwise: int) -> int:
    """One in a `TensorSpec`, whose formulas name dimensions by the model's own labels."""
    if not isinstance(size, str):
        return otherwise if size is None else size
    labels = "|".join(map(re.escape, sorted(dimensions, key=len, reverse=True))) or "(?!)"
    try:
        return evaluate(re.sub(rf"(?<!\w)({labels})(?![\w(])", lambda found: str(dimensions[found[1]]), size), ())
    except (LookupError, SyntaxError, ValueError):  # it has a label that no input has
        return otherwise
