"""What a back end is: a record, with no code of its own in the driver."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ilc.passes.ir.graph import Graph
from ilc.passes.pipeline import Pass
from ilc.passes.quantization.rules import Rules
from ilc.runtime.artifact import Bytes, as_entry
from ilc.runtime.runners.defaults import default_entry


@dataclass(frozen=True)
class Precision:
    name: str
    max_error: float  # the default bound on each output's relative L2 error
    rules: Callable[[Mapping[str, Any]], Rules] | None = None  # given the target's settings; None keeps float32


# Rounding alone gives about 1e-6 on real models, and a fault gives far more than this.
FP32 = Precision("fp32", 1e-3)
# A model that computes in 16 bits rounds about a thousand times more coarsely, whatever the target.
HALF_PRECISION_ERROR = 2e-2
INT16_ERROR = 5e-3
LOW_PRECISION_ERROR = 0.1
FOUR_BIT_ERROR = 0.4

# Given the setting "stand_in", a target whose variants cannot be checked here may add one of this name, which can.
STAND_IN = "stand-in"
# The setting that holds the size of the source model, with its external data.
SOURCE_BYTES = "source_bytes"


@dataclass(frozen=True)
class Lowered:
    entries: Mapping[str, Bytes]  # the artifact's files, which `ilc export` writes as they are
    requires: Mapping[str, Any]  # of the machine that runs it
    details: Mapping[str, Any]  # for the manifest
    listings: Mapping[str, str] = field(default_factory=dict)  # for --dump
    runtime: str | None = None  # if it is not the target's usual one
    # Further programs, which its runner calls.
    programs: Mapping[str, "tuple[Graph, Lowered]"] = field(default_factory=dict)
    settled: Mapping[str, Any] = field(default_factory=dict)  # the settings that only the graph could decide
    # For --tune: changes to try in the setting "tuned". One that names a "routine" can also be made "by_node".
    candidates: Sequence[dict[str, Any]] = ()
    advice: str = ""  # for a user whose artifact fails its check
    notes: Sequence[str] = ()
    name: str | None = None  # of this variant. See STAND_IN
    # The same for further machines, after this one in merit. An entry that they share is stored once.
    variants: "Sequence[Lowered]" = ()


@dataclass(frozen=True)
class Target:
    name: str
    summary: str
    precision: Precision
    runtime: str  # the runner that loads its artifacts
    passes: tuple[Pass, ...]
    lower: Callable[[Graph, Mapping[str, Any]], Lowered]  # given the settings
    # Given the settings: refuses at once what `lower` would refuse. It may take longer before a calibration.
    screen: Callable[[Graph, Mapping[str, Any], bool], None] = lambda graph, settings, is_thorough: None
    # If it lowers `ilc.PagedAttention`: given the settings, the vector width that a page is laid out for.
    page_lanes: Callable[[Mapping[str, Any]], int] | None = None
    keeps_tensors: bool = False  # its runner has `resident`, so it can generate text from a decoder as it is
    # Checks the options that the user gave for this target before any work is done, and fills in their defaults.
    settings: Callable[[Mapping[str, Any]], Mapping[str, Any]] = lambda given: {}
    # Why the target could not run an operator once it is raised to the working opset, if there is a reason.
    objection: Callable[[str], str | None] = lambda op: None
    needs_ranges: bool = False  # every dynamic dimension must have a largest size
    # Why its artifacts could not run on this machine, and what would help.
    obstacle: Callable[[], str | None] = lambda: None
    tools: tuple[str, ...] = ()  # distributions whose versions go into the manifest


def default_entries(graph: Graph) -> dict[str, Bytes]:
    """The values of the inputs that a caller may leave out, for the runners whose code takes every input."""
    names = [x.name for x in graph.inputs]
    return {default_entry(names.index(name)): as_entry(value.tobytes()) for name, value in graph.defaults.items()}
