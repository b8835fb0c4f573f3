"""Chooses the routine for a convolution or a MatMul: the cheapest of those that apply, unless --tune knows better."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ilc.passes.ir import sizes
from ilc.passes.ir.estimates import Estimate
from ilc.passes.ir.parameters import Window
from ilc.passes.ir.sizes import Dim, Shape
from ilc.targets.codegen.ir.builder import Builder
from ilc.targets.codegen.ir.formats import FP32, Format, format_of
from ilc.targets.codegen.ir.program import LayerWork
from ilc.targets.codegen.ir.scalars import Expr
from ilc.targets.codegen.ir.views import View


@dataclass(frozen=True)
class MatMul:
    """x @ y, where both have two axes or more. Quantized operands come as their integers, and give int32 sums."""

    x: View
    y: View
    shape: Shape  # of the result

    @property
    def format(self) -> Format | None:
        return format_of(self.x.dtype, self.y.dtype)

    def weighted_work(self, b: Builder) -> Dim | None:
        """Its multiply-adds, if the weights are constant."""
        return None if self.y.constant is None else sizes.product(self.shape) * self.y.shape[-2]


@dataclass(frozen=True)
class Convolution:
    """With no bias. The result has the shape `Builder.shape`, and quantized operands are as in `MatMul`."""

    x: View  # [image, channel, *sides]
    w: View  # [feature, channel, *kernel]
    features: Dim  # a number, if the weights are constant or in groups
    channels: int  # of one group
    groups: int
    windows: Sequence[Window]  # one for each side
    padding: Expr  # the value outside x: 0, or its zero point

    @property
    def format(self) -> Format | None:
        return format_of(self.x.dtype, self.w.dtype)

    @property
    def is_depthwise(self) -> bool:
        return self.channels == 1 and self.groups > 1

    def weighted_work(self, b: Builder) -> Dim | None:
        return None if self.w.constant is None else sizes.product((*b.shape, *self.w.shape[1:]))


@dataclass(frozen=True)
class Candidate:
    name: str
    cost: Estimate  # of one element of the result, in the time of a float32 multiply-add in the microkernel
    lower: Callable[[], View]  # adds the kernels and gives the result. Nothing may be added before it is called
    caveat: str | None = None  # what to tell a user whose artifact then fails its check
    rounds: bool = False  # floats to int16, which only a node that `may_round` allows


Problem = TypeVar("Problem", MatMul, Convolution)
Proposer = Callable[[Builder, Problem], Iterable[Candidate]]

_PROPOSERS: dict[type, list[Proposer[Any]]] = defaultdict(list)


def proposes(kind: type[Problem]) -> Callable[[Proposer[Problem]], Proposer[Problem]]:
    """Registers a function that yields a routine's candidates, or none where the routine does not apply."""

    def register(function: Proposer[Problem]) -> Proposer[Problem]:
        _PROPOSERS[kind].append(function)
        return function

    return register


def select(b: Builder, problem: Problem) -> View:
    candidates = [each for propose in _PROPOSERS[type(problem)] for each in propose(b, problem)]
    # Routines transform or round floats each in their own way. Integers they only rearrange, which loading can do too.
    earlier: list[str] = b.stored_by_others(Candidate) if problem.format is FP32 else []
    wanted: list[str | None] = [b.choices.wanted(b.node.name), *earlier[:1]]
    chosen = min(candidates, key=lambda each: (*(each.name != name for name in wanted), each.cost))
    b.offer_to_others(Candidate, chosen.name)
    b.passed_over.update(each.name for each in candidates if each is not chosen)
    b.caveats.update(filter(None, [chosen.caveat]))
    if (work := problem.weighted_work(b)) is not None:
        b.layers.append(LayerWork(b.node.name, b.estimate(work), chosen.rounds))
    return chosen.lower()
