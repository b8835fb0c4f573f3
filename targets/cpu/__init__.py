"""`cpu`: generated machine code in a shared library, with its packed weights."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ilc.passes.ir.graph import Graph
from ilc.passes.pipeline import TIED_EMBEDDINGS
from ilc.runtime.artifact import Bytes, as_entry, checksum
from ilc.runtime.runners import native
from ilc.runtime.runners.defaults import default_entries
from ilc.targets.codegen.choices import Choices, read_choices, tuning_candidates
from ilc.targets.codegen.isa import Isa
from ilc.targets.codegen.pipeline import (
    PASSES,
    Generated,
    generate,
    int8_rules,
    int16_rules,
    no_gain_from_int16,
    screen,
)
from ilc.targets.codegen.toolchain import compile_c, side_by_side
from ilc.targets.cpu.export import HEADER, header_text, with_install_name
from ilc.targets.cpu.fleet import Machine, machines_of, read_fleet, stand_in
from ilc.targets.cpu.hosts import SOURCES, Host
from ilc.targets.target import FOUR_BIT_ERROR, FP32, INT16_ERROR, LOW_PRECISION_ERROR, Lowered, Precision, Target


def _settings(given: Mapping[str, Any]) -> dict[str, Any]:
    return read_fleet(given) | {name: bool(given.get(name)) for name in ("direct", "tune")}


def _isas(settings: Mapping[str, Any]) -> list[Isa]:
    return [each.isa for each in machines_of(settings)]


def _generate(graph: Graph, settings: Mapping[str, Any]) -> dict[Machine, Generated]:
    """Platforms share the program for an instruction set."""
    machines = machines_of(settings)
    timed = next((each.isa for each in machines if each.runs_here), None)
    requests: dict[Isa, tuple[Isa, Choices]] = {}
    for each in machines:
        isa, choices = read_choices(each.isa, settings, each.isa == timed)
        requests[each.isa] = isa, replace(choices, drops_unused_dot=not each.is_given)
    programs, by_name = dict(zip(requests, generate(graph, [*requests.values()]), strict=True)), {}
    for each in machines:
        settled = replace(each, isa=programs[each.isa].isa)
        by_name[settled.name] = settled, programs[each.isa]
    return dict(by_name.values())


def _variant(
    shared: Mapping[str, Bytes], weights_sum: str, host: Host, generated: Generated, group: int | None
) -> Lowered:
    isa = generated.isa
    tag = hashlib.sha256((generated.source + weights_sum).encode()).hexdigest()[:16]
    source = f'{generated.source}#define ISA_NAME "{isa.name}"\n#define TAG {tag}\n'
    library = compile_c(source, SOURCES / host.source, host.triple, isa, host.flags, host.library, group)
    library = with_install_name(library, host.library) if host.os == "darwin" else library
    details = generated.details | {"symbol_tag": tag}
    return Lowered(
        {host.library: as_entry(library), **shared}, host.requirements(isa), details, name=Machine(host, isa).name
    )


def _lower(graph: Graph, settings: Mapping[str, Any]) -> Lowered:
    programs = _generate(graph, settings)
    best = next(iter(programs.values()))
    shared = {
        native.WEIGHTS: best.weights,
        HEADER: as_entry(header_text(graph, len(best.weights)).encode()),
        **default_entries([x.name for x in graph.inputs], graph.defaults),
    }
    build = partial(_variant, shared, checksum(best.weights))
    first, *others = side_by_side(partial(build, each.host, generated) for each, generated in programs.items())
    local = next((generated for each, generated in programs.items() if each.runs_here), best)
    unrounded = [each for each in programs if "int16" in best.details and not each.isa.multiplies_int16]
    return replace(
        first,
        variants=others,
        listings={"program.c": local.source},
        settled={"cpu": best.isa.name},
        candidates=tuning_candidates(local.isa, local.passed_over),
        advice=local.advice,
        notes=[f"on {x.host.name}, int16 layers are in float32: {no_gain_from_int16(x.isa)}" for x in unrounded],
    )


CPU = Target(
    name="cpu",
    summary="Generated machine code and packed weights. Runs with numpy alone, or from C.",
    precision=FP32,
    runtime="native",
    passes=PASSES,
    page_lanes=lambda settings: max(isa.lanes for isa in _isas(settings)),
    screen=lambda graph, settings, is_thorough: screen(graph, _isas(settings)[0], is_thorough),
    lower=_lower,
    settings=_settings,
    stand_in=stand_in,
    tools=("ziglang",),
)

CPU_INT16 = replace(
    CPU,
    name="cpu-int16",
    summary="The same with 16-bit weights and integer kernels. It needs no calibration.",
    precision=Precision("int16", INT16_ERROR, lambda settings: int16_rules(*_isas(settings))),
)

CPU_INT8 = replace(
    CPU,
    name="cpu-int8",
    summary="The same with 8-bit weights and integer kernels, within an error budget.",
    precision=Precision("int8", LOW_PRECISION_ERROR, lambda settings: int8_rules(*_isas(settings))),
)

CPU_INT4 = replace(
    CPU_INT8,
    name="cpu-int4",
    summary="The same with 4-bit weights in its GEMMs, for models that are bound by memory.",
    precision=Precision("int4", FOUR_BIT_ERROR, lambda settings: replace(int8_rules(*_isas(settings)), block_bits=4)),
    passes=(*PASSES, TIED_EMBEDDINGS),
)
