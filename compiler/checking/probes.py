"""Generated inputs with their expected outputs, and with how far from those a right machine can land by rounding alone.

They come from the finished graph, so they hold nothing of the user's data, and `ilc build` can make them too.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ilc.checking.stored_graph import stored_source
from ilc.data import samples
from ilc.data.sample_sizes import SMALL, size_choices
from ilc.passes.ir.discontinuities import find_discontinuities, has_fixed_shape
from ilc.passes.ir.graph import Array, Graph, Tensor
from ilc.passes.ir.match import RANDOM, is_random
from ilc.passes.onnx_io.load import load_graph
from ilc.passes.onnx_io.source import graphs_in
from ilc.passes.quantization.rounding import dithered, has_rounding, unrounded
from ilc.passes.quantization.simulation import simulator
from ilc.runtime import artifact, self_check
from ilc.runtime.errors import UnsupportedError
from ilc.runtime.manifest import MAIN
from ilc.runtime.runners import Call
from ilc.runtime.self_check import Expected, correlation_of, error_of, repeated, sampled
from ilc.runtime.signature import Signature
from ilc.targets.target import FP32, HALF_PRECISION_ERROR
from ilc.writing import self_check_entry

_DITHERS = np.linspace(1, 1.25, 8, dtype=np.float32)
# One run's rounding error can be small by luck, most of all in an output of few elements. So the limit is a multiple
# of the largest error among the runs, plus a multiple of how far apart their errors are.
_OF_LARGEST, _OF_SPREAD = 2, 4
# Past this limit the values are far from those that the model was calibrated on, so other values are tried too.
_LOOSE = 1 / 3
_USELESS = 0.8  # an output of zeros has an error of 1
# One flipped label is a large share of a short output.
_FEWEST_DISCRETE, _DISCRETE_FLOOR = 100, 0.1
# If every run has the first correlation, it takes 3.6 times their noise to fall to the second.
_SEEN_CORRELATION, _LEAST_CORRELATION, _FEWEST_CORRELATED = 0.9, 0.5, 10

Feeds = dict[str, Array]


class NoProbe(Exception):
    """It says why."""


@dataclass(frozen=True)
class Probe:
    feeds: Feeds
    expected: dict[str, Expected]

    @property
    def limits(self) -> list[float]:
        """Of the outputs that vary. A constant one would pass a dead engine."""
        return [
            y.limit for y in self.expected.values() if y.limit and (y.values.size == 1 or len(np.unique(y.values)) > 1)
        ]

    @property
    def strictness(self) -> tuple[int, int, float]:
        return len(self.limits), sum(bool(y.correlation) for y in self.expected.values()), -max(self.limits, default=0)


Prober = Callable[[Signature, bool], Probe]  # given the ranges of sizes, and whether to use typical sizes or small ones


@contextmanager
def probing(archive: artifact.Archive) -> Iterator[Prober]:
    """Of the graph that a GPU artifact stores."""
    with stored_source(archive) as source:
        floor = HALF_PRECISION_ERROR if has_rounding(source.model) else FP32.max_error
        graph, values = load_graph(source, trust_labels=True), archive.manifest.options.get("values") or {}
        with probing_graph(graph, unrounded, floor, values) as probe:
            yield probe


@contextmanager
def probing_graph(
    graph: Graph, ideal: Callable[[Graph], Graph], floor: float, values: Mapping[str, Any], right: Sequence[Call] = ()
) -> Iterator[Prober]:
    """`ideal` gives the graph whose answer is expected. The limits are at least `floor`, and let `right` pass."""
    inner = (each for node in graph.nodes for body in node.subgraphs for each in graphs_in(body))
    if any(map(is_random, graph.nodes)) or any(node.op_type in RANDOM for each in inner for node in each.node):
        raise NoProbe("the model draws random numbers")
    with simulator() as simulation:
        try:
            moved, factor = dithered(graph)
            exact, rounded = simulation.open(ideal(graph)), simulation.open(moved)
        except UnsupportedError as error:
            raise NoProbe("ONNX Runtime cannot run its graph on the CPU") from error
        jumps = find_discontinuities(graph)
        # Many choices side by side can be counted. What is computed from a choice can be anything.
        smooth = {
            name: y not in jumps.after and (y not in jumps.choices or (has_fixed_shape(y) and not _is_float(y)))
            for name, y in graph.outputs.items()
        }

        def measure(feeds: Feeds) -> Probe:
            # The jitter shows where terms cancel, so that even float32 depends on the order of adding.
            runs = [rounded({**samples.jittered(feeds, n), factor: x[...]}) for n, x in enumerate(_DITHERS)]
            runs += [run(feeds) for run in right]
            outputs = {name: y for name, y in exact(feeds).items() if isinstance(y, np.ndarray) and y.dtype != object}
            found = {name: _expect(y, [run[name] for run in runs], floor, smooth[name]) for name, y in outputs.items()}
            return Probe(feeds, {name: each for name, each in found.items() if each})

        yield partial(_probe, graph, values, measure)


def _is_float(y: Array | Tensor) -> bool:
    return np.dtype(y.dtype).kind == "f"


def _expect(y: Array, runs: list[Array], floor: float, is_smooth: bool) -> Expected | None:
    """What can be asked of a machine, given the exact output and the runs that round it."""
    values = sampled(y)
    finite = values[np.isfinite(values)].astype(float)
    if not is_smooth or any(run.shape != y.shape for run in runs):
        return Expected() if _is_float(y) and all(np.isfinite(each).all() for each in (y, *runs)) else None
    if len(finite) < (1 if _is_float(y) else _FEWEST_DISCRETE):
        return None
    errors = [error_of(sampled(run), values) for run in runs]
    if not math.isfinite(reach := _OF_LARGEST * max(errors) + _OF_SPREAD * (max(errors) - min(errors))):
        return None
    limit = float(f"{max(reach, floor if _is_float(y) else _DISCRETE_FLOOR):.2g}")
    varies = _is_float(y) and len(finite) >= _FEWEST_CORRELATED and finite.std() > 2 * floor * abs(finite.mean())
    is_steady = varies and all(correlation_of(sampled(run), values) >= _SEEN_CORRELATION for run in runs)
    return Expected(y.shape, values, limit if limit < _USELESS else None, _LEAST_CORRELATION if is_steady else None)


def _probe(
    graph: Graph, values: Mapping[str, Any], measure: Callable[[Feeds], Probe], signature: Signature, typical: bool
) -> Probe:
    """`values` has the ranges of the inputs whose values decide shapes."""
    if reason := samples.obstacle(signature):
        raise NoProbe(reason)
    if any(spec.dtype == "object" for spec in signature.inputs):
        raise NoProbe("an input holds strings")
    for sizes in size_choices(graph, signature, [replace(wish, is_typical=typical) for wish in SMALL]):
        probes: list[Probe] = []
        for style in samples.STYLES:
            if style == "zero" and any(each.expected for each in probes):  # zeros round least because they test least
                break
            feeds = {
                name: repeated(np.asarray(values[name][1], x.dtype) if name in values else x, x.shape)
                for name, x in samples.make_feeds(graph, signature, sizes, style).items()
            }
            with suppress(Exception):  # ONNX Runtime's refusals share no base class
                probes.append(found := measure(feeds))
                if max(found.limits, default=math.inf) <= _LOOSE:
                    break
        if probes:
            return max(probes, key=lambda each: each.strictness)
    raise NoProbe("no generated input suits the model")


def with_self_check(archive: artifact.Archive) -> artifact.Archive:
    """The GPU artifact with a small probe in it, or with a note of why there is none."""
    try:
        with probing(archive) as probe:
            return carrying(archive, probe(archive.signature, False), {archive.variant.name})
    except NoProbe as reason:
        return without_self_check(archive, reason)


def carrying(archive: artifact.Archive, probe: Probe, names: Collection[str | None]) -> artifact.Archive:
    """With a self-check in the variants of these names."""
    (record, data), main = self_check_entry(probe.feeds, probe.expected), archive.manifest.programs[MAIN]
    variants = tuple(
        replace(x, self_check=record, files={**x.files, self_check.ENTRY: self_check.ENTRY}) if x.name in names else x
        for x in main.variants
    )
    programs, added = {**archive.manifest.programs, MAIN: replace(main, variants=variants)}, {self_check.ENTRY: data}
    manifest = replace(
        archive.manifest, programs=programs, entries={**archive.manifest.entries, **artifact.describe_entries(added)}
    )
    return replace(archive, manifest=manifest, entries={**archive.entries, **added})


def without_self_check(archive: artifact.Archive, reason: NoProbe) -> artifact.Archive:
    notes = dict.fromkeys([*archive.manifest.notes, f"there is no self-check at load: {reason}"])
    return replace(archive, manifest=replace(archive.manifest, notes=list(notes)))
