"""What the source model answers on given or generated inputs: the truth that an artifact is held to."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Any

from ilc.checking.branches import reporting_branches
from ilc.checking.compare import has_finite_element, is_finite
from ilc.checking.oracles import RUNTIME, Oracle, OverLimit, Refusal, oracles
from ilc.data import samples
from ilc.data.sample_sizes import (
    EVEN,
    LARGE,
    MANY_ROWS,
    MOST_BYTES,
    ODD,
    corners,
    is_cheap,
    size_choices,
    smallest_need,
)
from ilc.passes.ir.graph import Graph
from ilc.passes.ir.match import RANDOM, is_random
from ilc.passes.onnx_io.source import Source, graphs_in
from ilc.passes.quantization.layers import is_quantized, rounds_activations
from ilc.runtime.errors import InputError
from ilc.runtime.signature import Feeds, Signature

# One run of the source on made-up inputs may take this long, and a second more for each so many weights.
_SECONDS, _WEIGHTS_PER_SECOND = 20, 2_500_000
_MOST_TRIES_AT_BRANCHES = 32


@dataclass(frozen=True)
class Sample:
    feeds: Feeds
    oracle: str
    expected: dict[str, Any]
    is_extreme: bool = False  # made to reach a rare size or branch


@dataclass(frozen=True)
class Branches:
    reached: int
    total: int


@dataclass(frozen=True)
class Baseline:
    origin: str  # of the inputs
    samples: list[Sample] = field(default_factory=list)
    judges: dict[str, Oracle] = field(default_factory=dict)
    obstacle: str | None = None  # why there are no samples
    source_types: frozenset[str] = frozenset()  # of the tensors that it computes, and "quantized" if any weights are
    is_quantized: bool = False  # it rounds what it computes
    branches: Branches | None = None
    # If the build is a twin, the source's answers from the twin's own cuts.
    follow: Callable[[Feeds, dict[str, Any]], dict[str, Any]] | None = None

    def wanted(self, sample: Sample, found: dict[str, Any]) -> dict[str, Any]:
        return self.follow(sample.feeds, found) if self.follow else sample.expected


def take_baseline(
    source: Source,
    graph: Graph,
    signature: Signature,
    given: Sequence[Feeds] | None,
    origin: str = "given",
    is_lossy: bool = False,
) -> Baseline:
    """`graph` is the source at any stage: it only guides the choice of inputs.

    Errors are pooled for a lossy build, and its ranges may come from these samples, so it gets no extreme sizes.
    """
    origin, branches = "generated" if given is None else origin, None
    if given is None and source.loop:
        given = source.loop.samples(signature)
    if _draws(source, graph):
        return Baseline(origin, obstacle="the model draws random numbers")
    seconds = _SECONDS + sum(math.prod(x.dims) for x in source.model.graph.initializer) // _WEIGHTS_PER_SECOND
    try:
        if given is not None:
            chosen = list(map(partial(_given, judges=oracles(source)), given))
        else:
            chosen = _generated(graph, signature, oracles(source, seconds), is_lossy)
            if chosen[0].oracle == RUNTIME and any(node.kind == "If" for node in graph.nodes):
                branches = _reach_branches(source, graph, signature, chosen, seconds)
    except Refusal as refusal:
        return Baseline(origin, obstacle=no_valid_input(refusal))
    if not any(has_finite_element(sample.expected) for sample in chosen):
        return Baseline(origin, obstacle="no output had a finite element to compare; give other inputs with --inputs")
    types = frozenset(str(tensor.dtype) for node in graph.nodes for tensor in node.outputs)
    types |= {"quantized"} if is_quantized(graph) else set()
    types |= {"float16"} if source.loop and graph.has_16_bit_weights else set()  # its front end has widened them
    # New oracles, which start again only if a second opinion is needed: the first ones hold all the weights.
    return Baseline(origin, chosen, oracles(source, 3 * seconds), None, types, rounds_activations(graph), branches)


def no_valid_input(cause: Exception) -> str:
    return f"no valid input could be generated ({cause}); give one with --inputs"


def _draws(source: Source, graph: Graph) -> bool:
    bodies = (*graphs_in(source.model.graph), *source.model.functions)
    drops_out = any(is_random(node) and node.kind not in RANDOM for node in graph.nodes)
    return drops_out or any(node.op_type in RANDOM for body in bodies for node in body.node)


def _given(feeds: Feeds, judges: dict[str, Oracle]) -> Sample:
    refusals = []
    for name, oracle in judges.items():
        try:
            return Sample(feeds, name, oracle(feeds))
        except Refusal as refusal:
            refusals.append(refusal)
    raise InputError(f"the source model does not run on the given inputs: {refusals[0]}")


def _generated(graph: Graph, signature: Signature, judges: dict[str, Oracle], is_lossy: bool) -> list[Sample]:
    if reason := samples.obstacle(signature):
        raise Refusal(reason)
    refusals: list[Refusal] = []

    def attempts(name: str, sizes: dict[str, int], is_extreme: bool) -> Iterator[Sample]:
        for style in samples.STYLES:
            feeds = samples.make_feeds(graph, signature, sizes, style)
            try:
                yield Sample(feeds, name, judges[name](feeds), is_extreme)
            except Refusal as refusal:
                refusals.append(refusal)

    for name in judges:
        chosen: list[Sample] = []
        used = []
        further = [] if is_lossy or name != RUNTIME else [LARGE, MANY_ROWS, *corners(graph, 1)]
        for family in (EVEN, ODD, *further):
            for sizes in size_choices(graph, signature, family):
                is_wanted = sizes not in used and (family not in further or is_cheap(graph, sizes))
                if is_wanted and (accepted := _until_finite(attempts(name, sizes, bool(chosen) and family in further))):
                    chosen += accepted
                    used.append(sizes)
                    break
        if chosen:
            return chosen
        if costly := next((each for each in refusals if isinstance(each, OverLimit)), None):
            raise costly
    if not refusals and (need := smallest_need(graph, signature)):
        raise Refusal(f"one tensor would take {need / 2**30:.1f} GiB to check, and the limit is {MOST_BYTES >> 30}")
    raise refusals[0] if refusals else Refusal("no sizes that were tried fit the model")


def _reach_branches(source: Source, graph: Graph, signature: Signature, chosen: list[Sample], seconds: int) -> Branches:
    """Adds to `chosen` the inputs that take a branch which none before them took."""
    reporting, report, total = reporting_branches(source)
    oracle, reached, first = oracles(reporting, seconds)[RUNTIME], {0}, [sample.feeds for sample in chosen]
    families = (*corners(graph, 0), *corners(graph, 1), LARGE, MANY_ROWS)
    resized = (
        samples.make_feeds(graph, signature, sizes, samples.STYLES[0])
        for family in families
        for sizes in islice(size_choices(graph, signature, family), 1)
        if is_cheap(graph, sizes)
    )
    tries = islice(chain(samples.variations(first[0]), resized), _MOST_TRIES_AT_BRANCHES)
    deadline = time.monotonic() + 3 * seconds
    for number, feeds in enumerate(chain(first, tries)):
        with suppress(Refusal):
            expected = oracle(feeds)
            taken = set(expected.pop(report).tolist())
            if number >= len(first) and not taken <= reached:
                chosen.append(Sample(feeds, RUNTIME, expected, is_extreme=True))
            reached |= taken
        if len(reached) > total or time.monotonic() > deadline:
            break
    return Branches(len(reached) - 1, total)


def _until_finite(attempts: Iterator[Sample]) -> list[Sample]:
    """NaN outputs that agree prove little, so go on to other values."""
    accepted = []
    for sample in attempts:
        accepted.append(sample)
        if is_finite(sample.expected):
            break
    return accepted
