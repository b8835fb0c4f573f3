"""For the variants of a `cpu` artifact that cannot run where it is built: their self-check, and their stand-in."""

from dataclasses import replace

from ilc.checking.probes import NoProbe, carrying, probing_graph, without_self_check
from ilc.checking.variants import each_variant, with_variants
from ilc.passes.ir.graph import Graph
from ilc.passes.quantization.layers import is_quantized, rounds_activations
from ilc.runtime.artifact import Archive
from ilc.runtime.machine import shortfall, usable_cores
from ilc.runtime.runners import LoadOptions, for_any_shapes, start_runner
from ilc.targets.target import FP32, HALF_PRECISION_ERROR, STAND_IN

# Two right runtimes can differ by a tenth on a dynamically quantized transformer, and on some inputs agree by luck.
_FLIPPED_CODES = 0.25


def unable_to_run(archive: Archive) -> list[str]:
    return [x.variant.name for x in each_variant(archive) if x.variant.name and shortfall(x.requires)]


def with_self_checks(archive: Archive, graph: Graph) -> Archive:
    """The variants that run here show how far from the simulation another right one may be."""
    options = LoadOptions(min(usable_cores(), 4))
    here = [start_runner(each, options) for each in each_variant(archive) if not shortfall(each.requires)]
    try:
        # The roundings stay, since a quantizer may have made a Relu of one.
        with probing_graph(graph, lambda same: same, _floor(graph), {}, [*map(for_any_shapes, here)]) as prober:
            probe = prober(archive.signature, False)
        if not any(y.limit or y.correlation for y in probe.expected.values()):
            raise NoProbe("rounding could change all of its outputs")
    except NoProbe as reason:
        return without_self_check(archive, reason)
    return carrying(archive, probe, unable_to_run(archive))


def without_stand_in(archive: Archive) -> Archive:
    manifest = with_variants(archive, {x.variant.name for x in each_variant(archive)} - {STAND_IN} | {None}).manifest
    used = {name for each in manifest.programs.values() for variant in each.variants for name in variant.files.values()}
    manifest = replace(manifest, entries={x: y for x, y in manifest.entries.items() if x in used})
    return replace(archive, manifest=manifest, entries={name: archive.entries[name] for name in manifest.entries})


def _floor(graph: Graph) -> float:
    """A probe measures the roundings that are Q/DQ in the main graph. These limits cover the rest."""
    if rounds_activations(graph):
        return _FLIPPED_CODES
    is_coarse = graph.has_16_bit_weights or is_quantized(graph) or any(node.may_round for node in graph.nodes)
    return HALF_PRECISION_ERROR if is_coarse else FP32.max_error
