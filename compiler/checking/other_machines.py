"""Gives a self-check to the variants of a `cpu` artifact that cannot run where it is built."""

from ilc.checking.probes import NoProbe, carrying, probing_graph, without_self_check
from ilc.passes.ir.graph import Graph
from ilc.passes.quantization.layers import is_quantized, rounds_activations
from ilc.runtime.artifact import Archive
from ilc.runtime.machine import shortfall, usable_cores
from ilc.runtime.runners import LoadOptions, start_runner
from ilc.runtime.self_check import self_check_fault
from ilc.targets.target import FP32, HALF_PRECISION_ERROR, LOW_PRECISION_ERROR


def unable_to_run(archive: Archive) -> list[str]:
    return [x.variant.name for x in archive.each_variant() if x.variant.name and shortfall(x.requires)]


def with_self_checks(archive: Archive, graph: Graph, local: Archive) -> Archive:
    """`local` is a build of the graph that was checked here. A self-check that it fails would refuse right code."""
    try:
        with probing_graph(graph, _floor(graph), {}) as prober:
            probe = prober(archive.signature, False)
        for each in (each for each in local.each_variant() if not shortfall(each.requires)):
            tried = carrying(each, probe, {each.variant.name})
            if self_check_fault(tried, start_runner(tried, LoadOptions(min(usable_cores(), 4)))):
                raise NoProbe("on generated inputs, the model is too sensitive to rounding")
    except NoProbe as reason:
        return without_self_check(archive, reason)
    return carrying(archive, probe, unable_to_run(archive))


def _floor(graph: Graph) -> float:
    """A probe measures the roundings that are Q/DQ in the main graph. These limits cover the rest."""
    if rounds_activations(graph):
        return LOW_PRECISION_ERROR
    is_coarse = graph.has_16_bit_weights or is_quantized(graph) or any(node.may_round for node in graph.nodes)
    return HALF_PRECISION_ERROR if is_coarse else FP32.max_error
