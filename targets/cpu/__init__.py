"""`cpu`: generated machine code in a shared library, with its packed weights."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ilc.passes.ir.copy import copy_graph
from ilc.passes.ir.graph import Graph
from ilc.passes.pipeline import TIED_EMBEDDINGS
from ilc.runtime.artifact import Bytes, as_entry, checksum
from ilc.runtime.runners import native
from ilc.targets.codegen.choices import Choices, read_choices, tuning_candidates
from ilc.targets.codegen.isa import Isa
from ilc.targets.codegen.pipeline import PASSES, Generated, generate, int8_rules, int16_rules, screen
from ilc.targets.codegen.toolchain import compile_c, side_by_side
from ilc.targets.cpu.export import HEADER, header_text
from ilc.targets.cpu.fleet import Machine, machines_of, read_fleet, stand_in_for
from ilc.targets.cpu.hosts import SOURCES
from ilc.targets.cpu.mach_o import signed, with_install_name
from ilc.targets.target import (
    FOUR_BIT_ERROR,
    FP32,
    INT16_ERROR,
    LOW_PRECISION_ERROR,
    STAND_IN,
    Lowered,
    Precision,
    Target,
    default_entries,
)


def _settings(given: Mapping[str, Any]) -> dict[str, Any]:
    return read_fleet(given) | {name: bool(given.get(name)) for name in ("direct", "tune")}


def _isas(settings: Mapping[str, Any]) -> list[Isa]:
    return [each.isa for each in machines_of(settings)]


def _generate(graph: Graph, machines: Sequence[Machine], settings: Mapping[str, Any]) -> dict[Machine, Generated]:
    """Platforms share the program for an instruction set."""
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


def _variant(each: Machine, generated: Generated, shared: Mapping[str, Bytes], group: int | None) -> Lowered:
    host, isa = each.host, generated.isa
    tag = hashlib.sha256((generated.source + checksum(generated.weights)).encode()).hexdigest()[:16]
    source = f'{generated.source}#define ISA_NAME "{isa.name}"\n#define TAG {tag}\n'
    library = compile_c(source, SOURCES / host.source, host.triple, isa, host.flags, host.library, group)
    if host.os == "darwin":
        library = with_install_name(signed(library, host.library), host.library)
    entries = {host.library: as_entry(library), native.WEIGHTS: generated.weights, **shared}
    return Lowered(entries, host.requirements(isa), generated.details | {"symbol_tag": tag}, name=each.name)


def _lower(graph: Graph, settings: Mapping[str, Any]) -> Lowered:
    may_round, machines = any(node.may_round for node in graph.nodes), machines_of(settings)
    stand_in = stand_in_for(machines, may_round) if settings.get("stand_in") and not settings["tune"] else None
    # By itself, so that it leaves no trace in the others' weights.
    extra = [*_generate(copy_graph(graph)[0], [stand_in], settings).items()] if stand_in else []
    programs = _generate(graph, machines, settings)
    best = next(iter(programs.values()))
    shared = default_entries(graph)
    shared = {HEADER: as_entry(header_text(graph, len(best.weights)).encode()), **shared}
    built = side_by_side(partial(_variant, *each, shared) for each in (*programs.items(), *extra))
    local = next((generated for each, generated in programs.items() if each.runs_here), best)
    return replace(
        built[0],
        variants=[*built[1 : len(programs)], *(replace(each, name=STAND_IN) for each in built[len(programs) :])],
        listings={"program.c": local.source},
        settled={"cpu": best.isa.name},
        candidates=tuning_candidates(local.isa, local.passed_over),
        advice=local.advice,
        notes=list(_notes(programs)),
    )


def _notes(programs: Mapping[Machine, Generated]) -> Iterator[str]:
    best, unrounded = next(iter(programs.values())), [x.name for x in programs if not x.isa.multiplies_int16]
    if "int16" in best.details and unrounded:
        yield f"int16 is no faster on {', '.join(unrounded)}, so there those layers are in float32"
    if (added := len(best.weights) - best.reach) > max(best.reach / 20, 100_000):
        yield f"the variants after the first add {added / 1e6:.1f} MB of weights that they cannot share"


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
