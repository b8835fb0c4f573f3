"""What a build may choose without changing what is computed, beyond rounding."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ilc.targets.codegen.isa import Isa


@dataclass(frozen=True)
class Choices:
    """Routines go by the names of their candidates. A node that has no such candidate keeps its cheapest."""

    winograd: bool = True
    routine: str | None = None  # for every node
    by_node: Mapping[str, str] = field(default_factory=dict)
    compact: bool = False  # the file of weights is kept small, and what kernels read is derived from it on loading
    drops_unused_dot: bool = False  # a program that multiplies no integers does not ask for the instructions that do
    # How the variants so far have stored each node's weights. They all share this table, and add to it.
    packings: dict[object, list[tuple[Isa, Any]]] = field(default_factory=dict)

    def wanted(self, node: str) -> str | None:
        return self.by_node.get(node, self.routine)


def read_choices(isa: Isa, settings: Mapping[str, Any], was_timed: bool = True) -> tuple[Isa, Choices]:
    tuned = settings.get("tuned", {})
    choices = Choices(not settings["direct"], tuned.get("routine"), tuned.get("by_node", {}))
    return replace(isa, **tuned.get("tile", {})) if was_timed else isa, choices


def tuning_candidates(isa: Isa, routines: Iterable[str]) -> list[dict[str, Any]]:
    """Changes to the setting "tuned"."""
    narrower = {"tile_rows": 6, "tile_vectors": 3} if isa.tile_vectors == 4 else {"tile_rows": 4, "tile_vectors": 3}
    tiles = [narrower, {"tile_rows": isa.tile_rows - 1}, {"chunk_depth": isa.chunk_depth // 4}]
    return [*({"tile": tile} for tile in tiles), *({"routine": name} for name in routines)]
