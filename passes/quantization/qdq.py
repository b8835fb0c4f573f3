"""The quantization pass. It writes standard QuantizeLinear and DequantizeLinear before each layer, and nothing after.

So only what a layer multiplies, and what the target's rules add, is quantized: never an output, a mask or an index.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ilc.passes.ir.copy import copy_graph
from ilc.passes.ir.estimates import shares
from ilc.passes.ir.graph import Array, Graph, Node, Tensor
from ilc.passes.ir.match import made_by
from ilc.passes.ir.parameters import shape_of, static
from ilc.passes.ir.rewrite import Patch, Replacement, rewrite
from ilc.passes.quantization.blocks import center_of, round_in_blocks
from ilc.passes.quantization.layers import (
    EXTREME,
    MAX_DEPTH,
    MIN_DEPTH,
    RECURRENT,
    UNSCALABLE,
    Layer,
    exact_nodes,
    find_residuals,
    find_tables,
    is_scalable,
    multiply_adds,
)
from ilc.passes.quantization.ranges import Range, choose_range
from ilc.passes.quantization.rotation import rotated, rotated_input, rotated_patches
from ilc.passes.quantization.rules import BLOCK, SUM_LIMIT, Plan, Rules
from ilc.passes.quantization.run_time import scale_each_block, scale_each_row, scale_each_sample
from ilc.passes.quantization.statistics import HUGE, Patches, Statistics, peak_key
from ilc.passes.quantization.weights import FP8, round_weights, scale_for, storable

# E4M3 keeps its relative precision over a wide range, so room above the range that was seen costs little. Real
# activations were up to 15 times those from random inputs, and a factor of 8 recovered the calibrated error.
_FP8_HEADROOM, _FP8_UNCALIBRATED_HEADROOM = 2, 8
# The unit that stands for everything outside the layers, where that runs in FP16.
REMAINDER = "(the FP16 remainder)"
_ODD_FORM = "its form or its size is not one that is quantized"


@dataclass(frozen=True, eq=False)
class _Weights:
    quants: Array  # in the node's own layout
    scales: Array
    axis: int
    bias: Array | None = None
    in_blocks: bool = False


@dataclass(frozen=True)
class _Site:
    smoothing: Array | None = None
    range: Range | None = None  # None where scales are found at run time
    in_blocks: bool = False
    center: Array | None = None  # taken out before it is quantized, and put back through the readers' biases
    is_rotated: bool = False  # after that: see rotation.py


@dataclass(frozen=True)
class _Choices:
    """By node name, which the FP16 pass keeps."""

    weights: dict[str, _Weights]
    sites: dict[str, _Site]
    residuals: set[str]
    further: dict[str, list[tuple[str, int, _Site]]]  # by unit: the node, the position of its input, and the range
    recurrent: dict[str, list[_Weights]]


def plan_quantization(
    graph: Graph,
    layers: list[Layer],
    rules: Rules,
    statistics: Statistics | None,
    calibrated: bool,
    method: str,
    remainder: Plan | None,
) -> Plan:
    """`statistics` come from real samples if `calibrated`, and otherwise serve only for generous ranges."""
    work = shares(multiply_adds(graph, {}))
    others = work.keys() - {layer.node for layer in layers}
    left_float = {
        layer.name: reason
        for layer in layers
        if (reason := rules.objection(layer.node, work.get(layer.node, 0)) or _objection(layer, statistics, rules))
    }
    left_float |= {
        node.name: _ODD_FORM if node.op in ("Conv", "Gemm", "MatMul") else f"{node.op} is not quantized"
        for node in graph.nodes
        if node in others
    }
    residuals = find_residuals(graph) if rules.quantize_residuals else set()
    by_site: dict[str, list[Layer]] = defaultdict(list)
    for layer in (layer for layer in layers if layer.name not in left_float):
        by_site[layer.site].append(layer)
    uses = Counter(layer.node.inputs[1] for layer in layers)
    sites: dict[str, _Site] = {}
    weights: dict[str, _Weights] = {}
    shared: dict[object, _Weights] = {}
    counts: Counter[str] = Counter()

    for name, readers in by_site.items():
        # A weight that several layers use is stored once, so it cannot be fitted to the inputs of any.
        tied = any(uses[layer.node.inputs[1]] > 1 for layer in readers)
        fitted_to = statistics.patches if statistics and calibrated and not tied else {}
        site = sites[name] = _choose_site(readers, rules, statistics, fitted_to, calibrated, method, tied, residuals)
        counts["static"] += len(readers) * (site.range is not None)
        counts["centered"] += len(readers) * (site.center is not None)
        counts["smoothed"] += len(readers) * (site.smoothing is not None)
        for layer in readers:
            key = (layer.node.inputs[1], layer.feature_axis, layer.weights.shape)
            if key not in shared:
                shared[key], is_gptq = _round_layer(layer, site, fitted_to.get(layer.patch_site), rules)
                counts["compensated"] += is_gptq
            weights[layer.name] = shared[key]
            for node in _tied_lookups(layer) if site.in_blocks else ():
                weights[node.name] = shared[key]
                counts["tied"] += 1
    for node in find_tables(graph) if rules.narrow_tables else ():
        table = node.inputs[0]
        weights[node.name] = shared.get(table) or shared.setdefault(table, _round_table(np.asarray(table.value), rules))
        counts["tables"] += 1

    recurrent = {node.name: found for node in graph.nodes if (found := _round_recurrent(node, rules))}
    left_float = {name: reason for name, reason in left_float.items() if name not in recurrent}
    site_of = {layer.name: sites[layer.site] for readers in by_site.values() for layer in readers}
    further = _further_sites(graph, rules, statistics, calibrated) if statistics else {}
    units = [node.name for node in graph.nodes if any(node.name in each for each in (weights, further, recurrent))]
    return Plan(
        units + [REMAINDER] * bool(remainder and remainder.units),
        partial(
            _apply, graph, remainder, rules, _Choices(weights, site_of, {x.name for x in residuals}, further, recurrent)
        ),
        {name: f"not FP16: {why}" for name, why in (remainder.left_float if remainder else {}).items()} | left_float,
        {"layers": len(site_of), **counts},
    )


def _tied_lookups(layer: Layer) -> list[Node]:
    """The Gathers that take embeddings from the layer's weights."""
    return [node for node in layer.node.inputs[1].users if node.kind == "Gather" and node.attrs.get("axis") == 1]


def _round_layer(layer: Layer, site: _Site, patches: Patches | None, rules: Rules) -> tuple[_Weights, bool]:
    """And whether GPTQ rounded them."""
    if site.in_blocks:
        bits = 8 if _tied_lookups(layer) else rules.block_bits  # rounding errs twice there, going in and coming out
        matrix = layer.weights[0, :, 0]
        if site.is_rotated:
            found = round_in_blocks(rotated(matrix), bits, patches and rotated_patches(patches))
        else:
            found = round_in_blocks(matrix, bits, patches)
        bias = found.bias if site.center is None else site.center @ matrix
        quants, scales = (x if layer.feature_axis else np.ascontiguousarray(x.T) for x in (found.quants, found.scales))
        return _Weights(quants, scales, 1 - layer.feature_axis, bias, in_blocks=True), found.is_gptq
    found = round_weights(layer.weights, site.smoothing, patches, rules)
    return _Weights(layer.in_own_layout(found.quants), found.scales, layer.feature_axis, found.bias), found.is_gptq


def _objection(layer: Layer, statistics: Statistics | None, rules: Rules) -> str | None:
    if not is_scalable(layer.weights):
        return UNSCALABLE
    if statistics is None:
        return None
    seen = statistics.channels[layer.site]
    if seen.unbounded:
        return "its input holds NaN, or infinite or huge values"
    return None if seen.squares.any() or rules.run_time_scales else "the samples gave its input no range"


def _choose_site(
    readers: list[Layer],
    rules: Rules,
    statistics: Statistics | None,
    fitted_to: Mapping[str, Patches],
    calibrated: bool,
    method: str,
    tied: bool,
    residuals: set[Node],
) -> _Site:
    takes_blocks = rules.block_bits and rules.takes_blocks(readers[0].node) and not readers[0].is_convolution
    if takes_blocks and readers[0].weights.shape[1] % BLOCK == 0:
        patches = fitted_to.get(readers[0].patch_site)
        # An embedding is read as it is stored.
        is_rotated = bool(patches and patches.count) and rules.block_bits == 4 and not any(map(_tied_lookups, readers))
        return _Site(in_blocks=True, center=center_of(patches) if patches else None, is_rotated=is_rotated)
    if statistics is None:
        return _Site()
    first, seen = readers[0], statistics.channels[readers[0].site]
    per_row = rules.run_time_scales and not first.is_convolution
    also_added = first.is_convolution and not residuals.isdisjoint(first.node.inputs[0].users)
    found = choose_range(seen, readers, rules, method, per_row, also_added, may_smooth=not tied)
    room = _headroom(rules, calibrated)
    found = replace(found, low=found.low * room, high=found.high * room)
    # A range of nothing would erase whatever the samples did not show, so that is found at run time too.
    return _Site(found.smoothing, None if per_row or found.low == found.high else found)


def _headroom(rules: Rules, calibrated: bool) -> int:
    return 1 if rules.type != "fp8" else _FP8_HEADROOM if calibrated else _FP8_UNCALIBRATED_HEADROOM


def _further_sites(
    graph: Graph, rules: Rules, statistics: Statistics, calibrated: bool
) -> dict[str, list[tuple[str, int, _Site]]]:
    def peak(x: Tensor) -> float:
        return 1 if made_by(x, "Softmax") else statistics.peaks.get(peak_key(x), 0) * _headroom(rules, calibrated)

    # NaN that reaches a layer goes on from there, and an integer cannot hold it.
    groups, exact, unbounded = {}, exact_nodes(graph), set[Tensor]()
    for node in graph.nodes:
        seen = statistics.channels.get(node.name)
        if (seen and seen.unbounded) or not unbounded.isdisjoint(node.inputs):
            unbounded.update(node.outputs)
            exact.add(node)
    for group in rules.further_inputs(graph):
        peaks = [peak(node.inputs[position]) for node, position in group]
        if all(0 < each < HUGE for each in peaks) and not any(node in exact for node, _ in group):
            groups[group[0][0].name] = [
                (node.name, position, _Site(range=Range(None, -each, each)))
                for (node, position), each in zip(group, peaks, strict=True)
            ]
    return groups


def _round_table(table: Array, rules: Rules) -> _Weights:
    """Always to int8, with a scale for each row: nothing multiplies it, and it is more precise than FP8."""
    scales = storable(np.abs(table).max(1) / 127, rules)
    return _Weights(np.rint(table / scales[:, None]).astype(np.int8), scales, 0)


def _round_recurrent(node: Node, rules: Rules) -> list[_Weights] | None:
    """The input's weights and the state's, with each gate's as one block. The target finds the other scales itself."""
    if node.kind not in RECURRENT or not rules.run_time_scales or node.problem:
        return None
    found, limit = [], SUM_LIMIT // 2 if rules.short_sums else 127
    for weights in (x.value for x in node.inputs[1:3]):
        if weights is None or weights.dtype != np.float32 or not MIN_DEPTH <= weights.shape[2] <= MAX_DEPTH:
            return None
        if not np.abs(weights).max(initial=0) < EXTREME:
            return None
        scales = storable(np.abs(weights).max(2, keepdims=True) / limit, rules)
        found.append(_Weights(np.rint(weights / scales).astype(np.int8), scales, 2))
    return found


def _apply(graph: Graph, remainder: Plan | None, rules: Rules, choices: _Choices, kept: Collection[str]) -> Graph:
    result = remainder.apply(()) if remainder and REMAINDER not in kept else copy_graph(graph)[0]
    # Not those that the remainder or the rules below add, whose names may be those of others.
    planned = {(node.name, node.op) for node in graph.nodes if node.name not in kept}
    waiting = {node for node in result.nodes if (node.name, node.op) in planned}
    further: dict[str, dict[int, _Site]] = defaultdict(dict)
    for group in (group for unit, group in choices.further.items() if unit not in kept):
        if not any(name in kept for name, _, _ in group):
            for name, position, site in group:
                further[name][position] = site
    made: dict[object, Tensor] = {}
    for_adding: dict[Tensor, tuple[Tensor, _Site]] = {}

    def dequantized(patch: Patch, stored: _Weights) -> Tensor:
        key = stored, (dtype := patch.root.outputs[0].dtype)
        if key not in made:
            zeros = [] if stored.in_blocks else [np.zeros(stored.scales.shape, stored.quants.dtype)]
            form: dict[str, Any] = {"axis": stored.axis} | ({"block_size": BLOCK} if stored.in_blocks else {})
            made[key] = patch.add("DequantizeLinear", stored.quants, stored.scales.astype(dtype), *zeros, **form)
        return made[key]

    def quantize(patch: Patch, node: Node) -> Replacement:
        if node not in waiting or node.name not in choices.weights:
            return None
        stored, x = choices.weights[node.name], node.inputs[0]
        if node.op == "Gather":
            return patch.add("Gather", dequantized(patch, stored), node.inputs[1], **node.attrs)
        site, key = choices.sites[node.name], (x, node.op == "Conv")
        if key not in made:
            made[key] = _quantize_activation(patch, x, site, rules, node.op == "Conv")
            if node.op == "Conv" and site.range:
                for_adding[x] = made[key], site
        return _rebuild(patch, node, made[key], dequantized(patch, stored), stored.bias)

    def quantize_recurrent(patch: Patch, node: Node) -> Replacement:
        if node not in waiting or node.name not in choices.recurrent:
            return None
        weights = (
            patch.add("DequantizeLinear", x.quants, x.scales, axis=x.axis, block_size=x.quants.shape[x.axis])
            for x in choices.recurrent[node.name]
        )
        added = patch.add_node(node.kind, [node.inputs[0], *weights, *node.inputs[3:]], node.outputs, node.attrs)
        added.may_round = True
        return added.outputs

    def share_with_residual(patch: Patch, node: Node) -> Replacement:
        """The skip connection reads the 8-bit form too, so that the float form is never stored."""
        if node not in waiting or node.name not in choices.residuals or not any(x in for_adding for x in node.inputs):
            return None
        return patch.add("Add", *(_unsmoothed(patch, *for_adding[x]) if x in for_adding else x for x in node.inputs))

    def quantize_further(patch: Patch, node: Node) -> Replacement:
        if node not in waiting or not (sites := further.get(node.name)):
            return None
        inputs = (
            _quantize_activation(patch, x, sites[position], rules, False) if position in sites else x
            for position, x in enumerate(node.inputs)
        )
        return patch.add(node.op, *inputs, **node.attrs)

    for node in (node for node in waiting if node.kind == "Attention"):
        node.may_round = not choices.sites.keys() <= {*kept}
    rewrite(result, quantize, quantize_recurrent, share_with_residual, quantize_further)
    return result


def _along_channels(values: Array, x: Tensor, is_convolution: bool) -> Array:
    return values.astype(x.dtype).reshape(-1, *[1] * (len(shape_of(x)) - 2 if is_convolution else 0))


def _unsmoothed(patch: Patch, x: Tensor, site: _Site) -> Tensor:
    return x if site.smoothing is None else patch.add("Mul", x, _along_channels(site.smoothing, x, True))


def _rebuild(patch: Patch, node: Node, x: Tensor, weights: Tensor, correction: Array | None) -> Tensor:
    bias: list[Tensor | Array] = list(filter(None, node.inputs[2:]))
    known = [each.value for each in node.inputs[2:] if each.value is not None]
    if correction is not None and node.op != "MatMul" and len(known) == len(bias):
        bias, correction = [sum(known, correction).astype(x.dtype)], None
    y = patch.add(node.op, x, weights, *bias, **node.attrs)
    return y if correction is None else patch.add("Add", y, _along_channels(correction, y, node.op == "Conv"))


def _depth(gemm: Node) -> int:
    return static(shape_of(gemm.inputs[1]), "the shape of its weights")[1 if gemm.attrs.get("transB") else 0]


def _quantize_activation(patch: Patch, x: Tensor, site: _Site, rules: Rules, is_convolution: bool) -> Tensor:
    if site.smoothing is not None:
        x = patch.add("Mul", x, _along_channels(1 / site.smoothing, x, is_convolution))
    if site.in_blocks:
        x, depth = x if site.center is None else patch.add("Sub", x, site.center), _depth(patch.root)
        return scale_each_block(patch, rotated_input(patch, x, depth) if site.is_rotated else x, depth)
    if site.range is None:
        return scale_each_sample(patch, x) if is_convolution else scale_each_row(patch, x, _depth(patch.root))
    low, high = site.range.low, site.range.high
    if rules.zero_points:
        scale = storable((high - low) / 255, rules)
        zero = np.array(round(-low * 255 / (high - low)), np.uint8)
    else:
        scale = scale_for(max(high, -low), rules)
        zero = np.zeros((), FP8 if rules.type == "fp8" else np.int8)
    parameters = patch.constant(scale, x.dtype), patch.constant(zero)
    return patch.add("DequantizeLinear", patch.add("QuantizeLinear", x, *parameters), *parameters)
