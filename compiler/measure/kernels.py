"""A profile's kernels: what each has to do, and how near it comes to the machine's ceilings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ilc.formulas import evaluate
from ilc.measure.ceilings import Ceilings

# A shorter time that beats a ceiling is the clock's own error.
_SHORTEST_MS = 0.002


@dataclass(frozen=True)
class Kernel:
    kind: str
    nodes: Sequence[str]
    ms: float
    precision: str | None = None
    operations: int | None = None
    bytes: int | None = None
    weight_bytes: int | None = None
    limit: str | None = None  # "compute" or "memory": the ceiling that is lower for it
    ceiling_share: float | None = None
    repeats: float = 1  # in one call, which the other figures are for


def from_manifest(described: dict[str, Any], ms: float, repeats: float, dimensions: Sequence[int]) -> Kernel:
    def value_of(formula: str | None) -> int | None:
        return None if formula is None else round(repeats * evaluate(formula, dimensions))

    operations, weights, activations = (
        value_of(described[key]) for key in ("operations", "weight_bytes", "activation_bytes")
    )
    moved = None if weights is None or activations is None else weights + activations
    return Kernel(
        described["kind"], described["nodes"], ms, described["precision"], operations, moved, weights, repeats=repeats
    )


def raised_to_fit(ceilings: Ceilings, kernels: Sequence[Kernel]) -> Ceilings:
    """A shared machine's speed drifts, and a probe sees one moment. A kernel that beats it shows what it missed."""
    rates, factor = dict(ceilings.operations_per_second), 1.0
    for kernel, least in zip(kernels, _least_seconds(kernels, ceilings), strict=True):
        if least and kernel.ms >= _SHORTEST_MS:
            name, seconds = _format_of(kernel, ceilings), kernel.ms / 1e3
            rates[name], factor = (
                max(rates[name], (kernel.operations or 0) / seconds),
                max(factor, least["memory"] / seconds),
            )
    factors = {name: rate / ceilings.operations_per_second[name] for name, rate in rates.items()} | {"memory": factor}
    bandwidths = {size: rate * factor for size, rate in ceilings.bytes_per_second.items()}
    return Ceilings(rates, bandwidths, {name: each for name, each in factors.items() if each > 1})


def against_ceilings(kernels: Sequence[Kernel], ceilings: Ceilings) -> list[Kernel]:
    def judged(kernel: Kernel, least: dict[str, float] | None) -> Kernel:
        if not least:
            return kernel
        limit = max(least, key=least.__getitem__)
        is_timed = kernel.ms >= _SHORTEST_MS or kernel.ms > least[limit] * 1e3
        return replace(kernel, limit=limit, ceiling_share=least[limit] * 1e3 / kernel.ms if is_timed else None)

    return list(map(judged, kernels, _least_seconds(kernels, ceilings)))


def _format_of(kernel: Kernel, ceilings: Ceilings) -> str:
    return kernel.precision if kernel.precision and kernel.precision in ceilings.operations_per_second else "fp32"


def _least_seconds(kernels: Sequence[Kernel], ceilings: Ceilings) -> Iterator[dict[str, float] | None]:
    """By ceiling. Weights come from wherever all the model's fit, or their own if a loop reads them again.

    Activations come from wherever they alone fit.
    """
    from_afar = ceilings.bandwidth(sum((each.weight_bytes or 0) / max(each.repeats, 1) for each in kernels))
    for kernel in kernels:
        if kernel.operations is None or kernel.bytes is None or kernel.weight_bytes is None:
            yield None
            continue
        weights, activations, turns = kernel.weight_bytes, kernel.bytes - kernel.weight_bytes, max(kernel.repeats, 1)
        nearby = ceilings.bandwidth(weights / turns) if turns > 1 else from_afar
        yield {
            "compute": kernel.operations / ceilings.operations_per_second[_format_of(kernel, ceilings)],
            "memory": max(weights / nearby, activations / ceilings.bandwidth(activations / turns)),
        }
