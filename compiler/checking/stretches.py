"""Compares a model with its build a stretch at a time, each from equal inputs.

A twin of the build also gives the tensors at which the model is cut. The source then computes each stretch from the
twin's own values, so a difference in one stretch cannot reach the next.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ilc.checking.branches import straightened
from ilc.checking.oracles import RUNTIME, oracles, with_processing
from ilc.checking.parts import judged_error
from ilc.data.samples import NOISE_MARGIN, jittered
from ilc.passes.ir.copy import copy_graph
from ilc.passes.ir.discontinuities import find_discontinuities, selects_sizes
from ilc.passes.ir.graph import Graph, Names
from ilc.passes.onnx_io.source import Source, defined_names, graphs_in
from ilc.runtime.runners import Call
from ilc.runtime.signature import Feeds

_MOST_CUTS = 128

Outputs = dict[str, Any]


@dataclass(frozen=True)
class Twins:
    source: Source
    load: Callable[[Source], Graph]  # as the build did, before its passes
    build: Callable[[Source, str | None], AbstractContextManager[Call]]  # for the same target, with the same options
    variant: str | None = None  # to run, if not the best. Another might round the other way at a discontinuity


@dataclass(frozen=True)
class Stretch:
    end: str  # a cut or an output
    error: float
    limit: float  # widened, if the source itself moves that much with rounding


@dataclass(frozen=True)
class Stretches:
    outputs: Outputs  # the twin's, as the artifact would give them
    each: list[Stretch]  # in the order in which they are computed

    @property
    def first_wrong(self) -> Stretch | None:
        return next((each for each in self.each if each.error > each.limit), None)


def steep_tensors(twins: Twins) -> list[str]:
    """Those at which a last bit can change what follows."""
    found = find_discontinuities(twins.load(twins.source))
    return _own(twins.source, [x.name for x in found.deciding | found.amplified])


def expose_selections(graph: Graph, source: Source) -> list[str]:
    """Makes outputs of the floats that decide the size of an output, as a detector's scores do, and names them.

    Quantization changes such a size, and results of different sizes have no distance.
    """
    if not selects_sizes(graph):
        return []
    deciding = {x.name: x for x in find_discontinuities(graph).deciding if x.producer and x.name not in graph.outputs}
    for name in (names := _own(source, list(deciding))):
        graph.sink.inputs.append(x := deciding[name])
        graph.declared_outputs = [*graph.declared_outputs, _declared(name, np.dtype(x.dtype))]
    return names


def without_outputs(graph: Graph, names: Collection[str]) -> Graph:
    result, kept = copy_graph(graph)[0], [n for n, name in enumerate(graph.outputs) if name not in names]
    result.sink.inputs = [result.sink.inputs[n] for n in kept]
    result.declared_outputs = [result.declared_outputs[n] for n in kept]
    return result


def following(source: Source, cuts: Sequence[str]) -> Callable[[Feeds, Outputs], Outputs]:
    """Given a twin's results, the source's value for each cut and each output, computed from the cuts before it."""
    model = onnx.ModelProto.FromString(source.model.SerializeToString())
    computed, declared = _cut(model.graph, cuts), len(model.graph.input)
    oracle, original = oracles(replace(source, model=model))[RUNTIME], {new: old for old, new in computed.items()}

    def follow(feeds: Feeds, found: Outputs) -> Outputs:
        if len(model.graph.input) == declared:  # their types are known only now
            model.graph.input.extend(_declared(name, found[name].dtype) for name in cuts)
        wanted = oracle({**feeds, **{name: found[name] for name in cuts}})
        return {original.get(name, name): y for name, y in wanted.items()}

    return follow


@contextmanager
def cut_at(twins: Twins, cuts: Sequence[str], limit: float, is_coarse: bool) -> Iterator[Callable[[Feeds], Stretches]]:
    bare = replace(twins.source, after=None)
    exposed = onnx.ModelProto.FromString(bare.model.SerializeToString())
    results = [y.name for y in bare.model.graph.output]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in cuts if name not in results)
    follow, error = following(bare, cuts), partial(judged_error, limit=limit, is_coarse=is_coarse)

    with twins.build(replace(bare, model=exposed), twins.variant) as run:

        def compare(feeds: Feeds) -> Stretches:
            found = run(feeds)
            wanted, moved, stretches = follow(feeds, found), cache(lambda: follow(jittered(feeds), found)), []
            for name in dict.fromkeys([*cuts, *results]):
                off = error(found[name], wanted[name])
                noise = NOISE_MARGIN * error(moved()[name], wanted[name]) if off > limit else 0
                stretches.append(Stretch(name, off, max(limit, noise)))
            own = with_processing(lambda _: {name: found[name] for name in results}, None, twins.source.after)
            return Stretches(own(feeds), stretches)

        yield compare


def _declared(name: str, dtype: np.dtype[Any]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)


def _cut(graph: onnx.GraphProto, cuts: Sequence[str]) -> dict[str, str]:
    """What wrote each of the tensors now writes an output, whose name is returned."""
    names = Names([name for each in graphs_in(graph) for name in defined_names(each)])
    computed = {name: names.fresh(name) for name in cuts}
    for node in graph.node:
        node.output[:] = [computed.get(name, name) for name in node.output]
    kept = [y.name for y in graph.output if y.name not in computed]
    outputs = [onnx.ValueInfoProto(name=name) for name in (*kept, *computed.values())]
    del graph.output[:]
    graph.output.extend(outputs)
    return computed


def _own(source: Source, names: Sequence[str]) -> list[str]:
    """Those that the source's own nodes compute, in its order. Import adds others."""
    wanted = set(names)
    return [name for node in source.model.graph.node for name in node.output if name in wanted]


def first_wrong_node(twins: Twins, feeds: Feeds, limit: float, is_coarse: bool) -> str | None:
    """In words. None if each stretch is right, as when the fault needs a fusion that the cuts prevent."""
    twins = replace(twins, source=next(straightened(twins.source, [feeds]))[0])
    graph, steep = twins.load(twins.source), steep_tensors(twins)
    varying = set(graph.inputs)
    for node in (node for node in graph.nodes if not varying.isdisjoint(node.inputs)):
        varying.update(node.outputs)
    # A pass may rely on seeing through what computes a shape.
    suspects = _own(twins.source, [x.name for x in varying if x.producer and x.dtype == np.float32])
    while True:
        step = -(-len(suspects) // _MOST_CUTS) or 1
        with cut_at(twins, _own(twins.source, [*suspects[::-step], *steep]), limit, is_coarse) as compare:
            wrong = compare(feeds).first_wrong
        if wrong is None:
            return None
        if step == 1 or wrong.end not in suspects:
            proto = next((each for each in twins.source.model.graph.node if wrong.end in each.output), None)
            return proto and f"{proto.name or wrong.end!r} ({proto.op_type}), with an error of {wrong.error:.2g}"
        end = suspects.index(wrong.end) + 1
        suspects = suspects[max(end - step - 1, 0) : end]
