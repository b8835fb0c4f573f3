"""Benchmarks and profiles as tables, for the terminal and for the page."""

from collections.abc import Sequence
from typing import Any

from rich.console import RenderableType

from ilc import display
from ilc.measure.timing import Ratio

Table = tuple[list[list[str]], Sequence[str]]  # rows, and headings

_SLOWEST = 12
_KEEPING_UP = 0.8


def duration(ms: float) -> str:
    return f"{ms * 1e3:.3g} us" if ms < 0.9995 else f"{ms:.3g} ms" if ms < 999.5 else f"{ms / 1e3:.3g} s"


def amount(count: float | None) -> str:
    if count is None:
        return ""
    steps = (
        f"{count / 1000**power:.3g}{prefix}"
        for power, prefix in enumerate(["", "k", "M", "G", "T"])
        if count < 999.5 * 1000**power
    )
    return next(steps, f"{count:.3g}")


def _speed(row: dict[str, Any]) -> str:
    return str(Ratio(**row["speed"])) if row["speed"] else ""


def shapes_text(shapes: dict[str, list[int]]) -> str:
    return ", ".join(f"{name} {shape}" for name, shape in shapes.items())


def bench_tables(found: dict[str, Any]) -> list[Table]:
    warm = [
        [
            *(row["path"], row["target"], str(row["threads"]), str(row["batch"] or ""), str(row["calls"])),
            *(duration(row[f"{name}_ms"]) for name in ("p50", "p90", "p99", "jitter")),
            *(amount(row["items_per_second"]), _speed(row)),
        ]
        for row in found["warm"]
    ]
    cold = [
        [
            *(row["path"], str(row["threads"]), str(row["batch"] or "")),
            *(duration(row[f"{name}_ms"]) for name in ("import", "load", "first_call", "total")),
            *(f"{row['peak_mb']:.0f} MB" if row["peak_mb"] else "", _speed(row)),
        ]
        for row in found["cold"]
    ]
    generation = [
        [
            *(row["path"], row["target"], str(row["threads"]), str(row["concurrency"])),
            *(duration(row[f"{name}_p{level}_ms"]) for name in ("ttft", "tpot") for level in (50, 99)),
            *(f"{row['tokens_per_second']:.1f}", _speed(row)),
        ]
        for row in found["generation"]
    ]
    latencies = ("first token P50", "P99", "next token P50", "P99")
    tables = [
        (generation, ("decoder", "target", "threads", "requests", *latencies, "tokens/s", "speed")),
        (warm, ("warm", "target", "threads", "batch", "calls", "P50", "P90", "P99", "jitter", "items/s", "speed")),
        (cold, ("cold", "threads", "batch", "import", "load", "first call", "total", "peak memory", "speed")),
    ]
    return [table for table in tables if table[0]]


def budget_text(result: dict[str, Any]) -> str:
    setting = ", ".join(f"{name}={result[name]}" for name in ("threads", "batch", "concurrency") if result[name])
    found, limit = (f"{result[key]:.4g} {result['unit']}" for key in ("found", "limit"))
    return f"{result['path']} ({setting}): {result['figure']} is {found}, against a budget of {limit}"


def _of_scenarios(found: dict[str, Any]) -> RenderableType:
    rows = found["scenarios"]
    rates = {"offered_per_second": "offered/s", "requests_per_second": "answered/s", "tokens_per_second": "tokens/s"}
    times = {f"p{level}_ms": f"P{level}" for level in (50, 90, 99)}
    times |= {"ttft_p99_ms": "first token P99", "tpot_p99_ms": "next token P99"}
    columns = {"path": rows[0]["scenario"], "target": "target", "threads": "threads", "batch": "batch"} | rates | times
    shown = {key: amount if key in rates else duration if key in times else str for key in columns if rows[0][key]}
    table = display.table(
        ([text(row[key]) for key, text in shown.items()] for row in rows), [columns[key] for key in shown]
    )
    notes = [("inputs", found["inputs"] + (f": {shapes_text(rows[0]['shapes'])}" if "shapes" in rows[0] else ""))]
    notes.append(("note", "MLCommons' LoadGen sent the requests. These are not official MLPerf results"))
    if any(row["requests_per_second"] < _KEEPING_UP * (row["offered_per_second"] or 0) for row in rows):
        notes.append(("note", "where fewer were answered than offered, the latency grows for as long as the run lasts"))
    return display.together([table, display.table(notes + _budget_rows(found))])


def _budget_rows(found: dict[str, Any]) -> list[tuple[str, str]]:
    return [("met" if each["met"] else "MISSED", budget_text(each)) for each in found["budgets"]]


def of_bench(found: dict[str, Any]) -> RenderableType:
    if "scenarios" in found:
        return _of_scenarios(found)
    rows = found["warm"] or found["generation"]
    notes = [("inputs", found["inputs"] + (f": {shapes_text(rows[0]['shapes'])}" if found["warm"] else ""))]
    if any(row["speed"] for row in rows):
        notes.append(("speed", f"the time of {rows[0]['path']} over each one's: the median round, and the quartiles"))
    if any(row["calls"] < 100 for row in found["warm"]):
        notes.append(("P99", "with under 100 calls it is about the slowest one; raise --seconds"))
    notes += _budget_rows(found)
    return display.together([*(display.table(*table) for table in bench_tables(found)), display.table(notes)])


def kernel_table(found: dict[str, Any], most: int | None = None) -> Table:
    total = sum(found["layers_ms"].values())
    rows = [
        [
            *(
                duration(each["ms"]),
                f"{each['ms'] / total:.1%}",
                display.kind_text(each["kind"]),
                each["precision"] or "",
            ),
            *(amount(each["operations"]), amount(each["bytes"])),
            f"{each['ceiling_share']:.0%} of {each['limit']}" if each["ceiling_share"] else "",
            display.nodes_text(each, whole=most is None),
        ]
        for each in sorted(found["kernels"], key=lambda each: -each["ms"])[:most]
    ]
    return rows, ("time", "share", "kernel", "precision", "operations", "bytes", "ceiling", "nodes")


def is_image_preprocessing(nodes: Sequence[str]) -> bool:
    return bool(nodes) and nodes[0].startswith("glue/image/")


def profile_rows(found: dict[str, Any]) -> list[display.Row]:
    total, rows = sum(found["layers_ms"].values()), []
    pixels = sum(each["ms"] for each in found["kernels"] if is_image_preprocessing(each["nodes"]))
    stages = {
        "host": found["host_ms"],
        "compute": {"features": pixels, "model": found["layers_ms"]["compute"] - pixels},
    }
    for name, ms in found["layers_ms"].items():
        parts = [f"{part} {duration(each)}" for part, each in stages.get(name, {}).items() if each]
        rows.append((name, f"{duration(ms)}  {ms / total:.1%}" + f"  ({', '.join(parts)})" * (len(parts) > 1)))
    check = f"an untimed call takes {duration(found['call_ms'])}, and timing it adds {found['profiling_overhead']:+.1%}"
    return [*rows, ("total", f"{duration(total)}; {check}")]


def ceilings_text(found: dict[str, Any]) -> str:
    rates, bandwidths = found["ceilings"]["operations_per_second"], found["ceilings"]["bytes_per_second"].values()
    arithmetic = ", ".join(f"{amount(rate)} {name} operations/s" for name, rate in rates.items())
    raised = "".join(
        f"; {name} is {x:.2f} times its probe, to fit a kernel" for name, x in found["ceilings"]["raised"].items()
    )
    return f"{arithmetic}, {amount(max(bandwidths))}B/s from cache, {amount(min(bandwidths))}B/s from memory{raised}"


def of_profile(found: dict[str, Any], every_kernel: bool = False) -> RenderableType:
    rows = [
        ("model", f"{found['path']} on {found['target']}, threads={found['threads']}"),
        ("inputs", shapes_text(found["shapes"])),
        *profile_rows(found),
        *([("ceilings", ceilings_text(found))] if found["ceilings"] else []),
    ]
    verdict = [("verdict", found["verdict"]["summary"]), *display.labelled("next", found["verdict"]["advice"])]
    kernels, headings = kernel_table(found, None if every_kernel else _SLOWEST)
    if rest := len(found["kernels"]) - len(kernels):
        kernels.append([*[""] * (len(headings) - 1), f"and {rest} quicker kernels"])
    return display.together([display.table(rows), display.table(kernels, headings), display.table(verdict)])
