"""Places a program's buffers in the arena, where those whose lifetimes do not overlap share a slot."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ilc.passes.ir import sizes
from ilc.passes.ir.estimates import Estimate, estimate
from ilc.passes.ir.sizes import Dim
from ilc.targets.codegen.ir.program import Jump, Kernel, Label, Program, reads
from ilc.targets.codegen.ir.scalars import Buffer
from ilc.targets.codegen.optimize.weights import Weights, bytes_of, place_constants

_GUARD_BYTES = 4096


@dataclass(frozen=True)
class Layout:
    weights: Weights
    # The arena is a row of slots. Buffers share one if their lifetimes do not overlap, which holds at every size.
    slot_bytes: list[Dim]
    slots: dict[Buffer, int]
    # Buffers whose sizes depend on data share allocations in the same way. One grows before each kernel that
    # writes it.
    allocations: dict[Buffer, int]


def lay_out(
    programs: Sequence[Program],
    typical: dict[str, int],
    limits: Mapping[Dim, Dim],
    narrows: bool,
    isolate: bool = False,
) -> list[Layout]:
    """With `isolate` each buffer is allocated by itself and constants lie apart, so a sanitizer sees their ends."""
    constants = [dict.fromkeys(x for used in _uses(each) for x in used if x.is_constant) for each in programs]
    weights = place_constants(
        [(own, x.setup) for own, x in zip(constants, programs, strict=True)], narrows, _GUARD_BYTES * isolate
    )
    return [Layout(own, *_plan(x, typical, limits, isolate)) for own, x in zip(weights, programs, strict=True)]


def _uses(program: Program) -> list[list[Buffer]]:
    return [[*reads(step), *([step.store.buffer] if isinstance(step, Kernel) else [])] for step in program.steps]


def _plan(
    program: Program, typical: dict[str, int], limits: Mapping[Dim, Dim], isolate: bool
) -> tuple[list[Dim], dict[Buffer, int], dict[Buffer, int]]:
    outside = {*program.inputs, *program.outputs}
    inside = _kept_through_loops(
        program, [[x for x in used if x not in outside and not x.is_constant] for used in _uses(program)]
    )
    needs = {x: sizes.at_limits(bytes_of(x), limits) for used in inside for x in used}
    planned, late = (
        [[x for x in used if (isolate or sizes.depends_on_data(needs[x])) == is_late] for used in inside]
        for is_late in (False, True)
    )
    allocations = _assign_slots(late, dict.fromkeys(needs, 0), typical)[1]
    if isolate:
        allocations = {buffer: number for number, buffer in enumerate(allocations)}
    return *_assign_slots(planned, needs, typical), allocations


def _kept_through_loops(program: Program, uses: list[list[Buffer]]) -> list[list[Buffer]]:
    """What comes into a loop from before it is needed again in the next turn, so its jump back counts as a use."""
    labels: dict[Label, int] = {}
    first_use: dict[Buffer, int] = {}
    for position, step in enumerate(program.steps):
        first_use |= {buffer: position for buffer in uses[position] if buffer not in first_use}
        if isinstance(step, Label):
            labels[step] = position
        elif isinstance(step, Jump) and (start := labels.get(step.label)) is not None:
            uses[position] = [x for used in uses[start:position] for x in used if first_use[x] < start]
    return uses


def _assign_slots(
    uses: list[list[Buffer]], needs: Mapping[Buffer, Dim], typical: dict[str, int]
) -> tuple[list[Dim], dict[Buffer, int]]:
    last_use = {buffer: step for step, used in enumerate(uses) for buffer in used}
    slots: dict[Buffer, int] = {}
    slot_bytes: list[Dim] = []
    estimates: dict[int, Estimate] = defaultdict(lambda: Estimate(0))
    free: list[int] = []
    for step, used in enumerate(uses):
        for buffer in (buffer for buffer in used if buffer not in slots):
            needed = needs[buffer]
            wish = estimate(needed, typical)
            # The slot that grows least, then the one that wastes least, then the one most likely to be in cache.
            slot = min(
                reversed(free),
                key=lambda s: (max(wish - estimates[s], Estimate(0)), estimates[s]),
                default=len(slot_bytes),
            )
            if free:
                free.remove(slot)
            else:
                slot_bytes.append(0)
            slots[buffer], estimates[slot] = slot, max(estimates[slot], wish)
            slot_bytes[slot] = sizes.maximum(slot_bytes[slot], needed)
        free += [slots[buffer] for buffer in dict.fromkeys(used) if last_use[buffer] == step]
    return slot_bytes, slots
