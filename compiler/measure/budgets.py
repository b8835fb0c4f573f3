"""Limits on a benchmark's figures, as in `--budget p99=20ms`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ilc.runtime.errors import OptionError

_TIME = {"us": 1e-3, "µs": 1e-3, "μs": 1e-3, "ms": 1, "s": 1e3}
_BYTES = {"mb": 1, "gb": 1e3, "mib": 2**20 / 1e6, "gib": 2**30 / 1e6}
# The table and the key of each figure, its units, and the unit that it is reported in.
_FIGURES: dict[str, tuple[str, str, dict[str, float], str]] = {
    **{name: ("warm", f"{name}_ms", _TIME, "ms") for name in ("p50", "p90", "p99", "jitter")},
    **{name: ("generation", f"{name}_p99_ms", _TIME, "ms") for name in ("ttft", "tpot")},
    "tokens": ("generation", "tokens_per_second", {"/s": 1, "": 1}, "/s"),
    "cold": ("cold", "total_ms", _TIME, "ms"),
    "memory": ("cold", "peak_mb", _BYTES, "MB"),
    "throughput": ("warm", "items_per_second", {"/s": 1, "": 1}, "/s"),
    "speed": ("warm", "speed", {"x": 1, "": 1}, "x"),
}
_FLOORS = ("throughput", "tokens", "speed")
# With fewer calls, such a percentile is only the slowest call.
_LEAST_CALLS = {"p90": 30, "p99": 100}


@dataclass(frozen=True)
class Budget:
    name: str
    limit: float

    @property
    def table(self) -> str:
        return _FIGURES[self.name][0]

    @property
    def least_calls(self) -> int:
        return _LEAST_CALLS.get(self.name, 1)


def parse_budget(text: str) -> Budget:
    found = re.fullmatch(r"\s*(\w+)\s*=\s*(\d+\.?\d*|\.\d+)\s*(\S*)\s*", text.lower())
    if not found or found[1] not in _FIGURES:
        raise OptionError(f"{text!r} is not a budget such as p99=20ms; the figures are {', '.join(_FIGURES)}")
    units = _FIGURES[found[1]][2]
    if found[3] not in units:
        raise OptionError(f"the budget {text!r} needs one of the units {', '.join(filter(None, units))}")
    return Budget(found[1], float(found[2]) * units[found[3]])


def judge(report: dict[str, Any], budgets: Sequence[Budget], has_baseline: bool) -> list[dict[str, Any]]:
    """Each budget holds for every contender but the baseline, at every setting."""
    results = []
    for budget in budgets:
        table, key, _, unit = _FIGURES[budget.name]
        table = "generation" if key == "speed" and report["generation"] else table
        if "scenarios" in report:
            rows = [row for row in report["scenarios"] if row.get(key) is not None and not row["baseline"]]
        else:
            rows = [row for row in report[table] if row[key] is not None and (row["speed"] or not has_baseline)]
        if not rows:
            raise OptionError(f"the budget for {budget.name} has nothing to hold: that figure was not measured")
        for row in rows:
            found = row[key]["median"] if key == "speed" else row[key]
            met = found >= budget.limit if budget.name in _FLOORS else found <= budget.limit
            setting = {name: row.get(name) for name in ("path", "threads", "batch", "concurrency")}
            results.append(
                setting | {"figure": budget.name, "found": found, "limit": budget.limit, "unit": unit, "met": met}
            )
    return results
