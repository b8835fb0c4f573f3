"""From a graph to C and packed weights: the steps that every target of the code generator shares."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from ilc.passes import pipeline as portable
from ilc.passes.fuse import trees
from ilc.passes.ir import sizes
from ilc.passes.ir.copy import copy_graph
from ilc.passes.ir.estimates import shares
from ilc.passes.ir.graph import Graph, Node
from ilc.passes.legalize import (
    class_names,
    conv_transpose,
    floats,
    function_bodies,
    microsoft,
    ranks,
    sequences,
    standard,
    strings,
    tabular,
)
from ilc.passes.pipeline import Pass
from ilc.passes.quantization import imported
from ilc.passes.quantization.early import quantize_early
from ilc.passes.quantization.rules import Rules
from ilc.passes.shapes import bodies, run_time_sizes
from ilc.passes.simplify import padding, static_branches, unread_rows
from ilc.runtime.artifact import Bytes
from ilc.targets.codegen.choices import Choices
from ilc.targets.codegen.emit.costs import describe
from ilc.targets.codegen.emit.program import positions, program_text
from ilc.targets.codegen.ir.program import Kernel, LayerWork, Program
from ilc.targets.codegen.isa import Isa, without_dot
from ilc.targets.codegen.lowering.lower import lower, strange_attribute
from ilc.targets.codegen.lowering.operators import OPERATORS
from ilc.targets.codegen.optimize.fusion import fuse
from ilc.targets.codegen.optimize.memory import Layout, lay_out
from ilc.targets.codegen.optimize.requantization import fold_scales
from ilc.targets.codegen.optimize.sinking import sink_into_branches
from ilc.targets.codegen.optimize.weights import bytes_of
from ilc.targets.codegen.routines.depth_first import tile_depth_first

_LEGALIZATIONS = (
    floats.widen,
    microsoft.decompose,
    tabular.decompose,
    sequences.decompose,
    ranks.settle,
    standard.decompose_affine_grid,
    standard.settle_optionals,
)


def _has_no_lowering(node: Node) -> bool:
    if node.kind not in OPERATORS:
        return node.kind != "CastLike"
    is_general_attention = (
        node.kind == "Attention" and bool(node.undecided) and None not in (x.rank for x in node.inputs if x)
    )
    return is_general_attention or bool(strange_attribute(node))


def _make_lowerable(graph: Graph) -> int:
    """Legalization can bring out a value that a shape waits for, and knowing that shape can allow more of it."""
    total = 0
    while True:
        total += function_bodies.run(graph, _has_no_lowering, *_LEGALIZATIONS) if not graph.held_back else 0
        if not run_time_sizes.run(graph):
            return total


def _prepare_body(body: Graph) -> None:
    for each in (each for each in PASSES if each.run not in (class_names.run, strings.run)):
        each.run(body)
    quantize_early(body)


_LOWERABLE = Pass("legalization", _make_lowerable)
PASSES: tuple[Pass, ...] = (
    portable.DEAD_CODE,
    Pass("quantized-operators", imported.run),
    Pass("static-branches", static_branches.run),
    Pass("class-names", class_names.run),
    Pass("strings", strings.run),
    Pass("bodies", partial(bodies.run, prepare=_prepare_body)),
    _LOWERABLE,
    *portable.PASSES[2:],  # the first two have run already
    Pass("trees", trees.run),
    Pass("conv-transpose", conv_transpose.run),
    portable.PACKED_HEADS,
    _LOWERABLE,
)


def int8_rules(*isas: Isa) -> Rules:
    """For weights that all of them can multiply at full speed."""
    return Rules(
        "int8",
        zero_points=True,
        run_time_scales=True,
        smooth_convolutions=True,
        quantize_residuals=True,
        short_sums=any(isa.dot == "pairs" for isa in isas),
        raises_to_int16=any(isa.multiplies_int16 for isa in isas),
    )


def int16_rules(*isas: Isa) -> Rules:
    reason = (
        None if any(isa.multiplies_int16 for isa in isas) else f"{isas[0].name} multiplies int16 no faster than float32"
    )
    return Rules("int16", run_time_scales=True, objection=lambda node, share: reason)


@dataclass(frozen=True)
class Generated:
    isa: Isa
    source: str
    weights: Bytes  # of all the variants
    reach: int  # how many of those bytes this variant and the ones before it need
    details: dict[str, Any]  # for the manifest
    passed_over: tuple[str, ...]  # as in `Program`
    advice: str


def screen(graph: Graph, isa: Isa, is_thorough: bool) -> None:
    """Refuses now what `generate` would refuse. Unless it is thorough, it tries only if some node looks doubtful."""
    doubtful = (node for node in graph.nodes if node.undecided or node.unproven or node.kind not in OPERATORS)
    if is_thorough or graph.held_back or any(node.outputs[0].symbolic is None for node in doubtful):
        run_time_sizes.run(own := copy_graph(graph)[0])
        lower(own, isa, Choices(winograd=False))


def _describe_int16(layers: Sequence[LayerWork]) -> dict[str, Any] | None:
    """The selector keeps float32 where that is faster, so the graph alone does not tell."""
    rounded = {n: each.node for n, each in enumerate(layers) if each.rounds}
    parts = shares({n: each.multiply_adds for n, each in enumerate(layers)})
    share = round(sum(parts[n] for n in rounded), 4)
    return {"nodes": list(dict.fromkeys(rounded.values())), "share": share} if rounded else None


def generate(graph: Graph, variants: Sequence[tuple[Isa, Choices]], isolate: bool = False) -> list[Generated]:
    quantize_early(graph)
    run_time_sizes.run(graph)
    unread_rows.run(graph)
    skipped = padding.run(graph)
    given = {name: limits.typical for name, limits in graph.dimensions.items() if limits.typical}
    compact, packings = variants[0][1].compact or graph.has_16_bit_weights, dict[object, Any]()
    programs, isas = [], []
    for isa, choices in variants:
        program = lower(graph, isa, replace(choices, compact=compact, packings=packings))
        programs.append(program := tile_depth_first(sink_into_branches(fold_scales(fuse(program))), given))
        uses_dot = any(kernel.format and kernel.format.needs_dot for kernel in program.kernels)
        isas.append(without_dot(isa) if choices.drops_unused_dot and not uses_dot else isa)
    layouts = lay_out(programs, given, graph.limits, compact, isolate)
    return list(map(partial(_emit, graph, given, skipped and asdict(skipped)), programs, layouts, isas))


def _emit(
    graph: Graph, given: dict[str, int], skipped: object, program: Program, layout: Layout, isa: Isa
) -> Generated:
    typical = {name: limits.typical or max(limits.min, 1) for name, limits in graph.dimensions.items()}
    source, numbered = program_text(program, layout, isa, given)
    unknowns = len(numbered) - len(program.dimensions)
    *places, end = positions(program, layout)
    placed = zip(program.steps, places, strict=True)
    details = {
        "kernels": [describe(x, numbered) | {"step": place} for x, place in placed if isinstance(x, Kernel)],
        "steps": end + unknowns,  # callers make room for that many timers
        "arena_bytes": sum(sizes.evaluate_at(size, typical) for size in layout.slot_bytes),
        "derived_bytes": layout.weights.derived_bytes,
        "arena_at": typical,
        "default_shapes": {name: list(value.shape) for name, value in graph.defaults.items()},
    }
    optional: dict[str, Any] = {"text_inputs": graph.text_inputs, "int16": _describe_int16(program.layers)}
    optional |= {"unknowns": unknowns, "padding": skipped}
    details |= {key: value for key, value in optional.items() if value}
    reach = max((start + sizes.evaluate_at(bytes_of(x), {}) for x, start in layout.weights.offsets.items()), default=0)
    return Generated(isa, source, layout.weights.file, reach, details, program.passed_over, " ".join(program.caveats))
