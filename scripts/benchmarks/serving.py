"""The server, the batcher beside direct calls, and memory, threads and files over long use."""

import argparse
import gc
import os
import re
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil

import ilc
from ilc.measure.reports.charts import Axis, Point, Series, chart
from ilc.measure.timing import alternate, ratio, wait_for_idle_threads
from scripts.benchmarks import server
from scripts.benchmarks.contenders import ROOT, Feeds, Run, make_feeds
from scripts.benchmarks.server import artifact
from scripts.benchmarks.tables import print_heading, print_row

CALLERS, SECONDS = (1, 2, 4, 8, 16, 32, 64), 1.0


def under_load(run: Run, requests: list[Feeds]) -> tuple[float, list[float]]:
    """Each caller sends its request again as soon as it is answered. Requests a second, and their latencies."""
    wait_for_idle_threads()
    start = time.perf_counter()

    def caller(feeds: Feeds) -> Any:
        ticks = [time.perf_counter()]
        while ticks[-1] < start + SECONDS:
            run(feeds)
            ticks.append(time.perf_counter())
        return np.diff(ticks)

    with ThreadPoolExecutor(len(requests)) as callers:
        latencies = np.concatenate(list(callers.map(caller, requests)))
    return len(latencies) / (time.perf_counter() - start), latencies.tolist()


def print_batcher(arguments: argparse.Namespace) -> None:
    random, like = np.random.default_rng(0), make_feeds("minilm", length=8)
    requests = [like | {"input_ids": random.integers(1000, 30000, (1, 8))} for _ in range(max(CALLERS))]
    with ilc.load(artifact("minilm", "cpu")) as model, ilc.Batcher(model) as batcher, ThreadPoolExecutor(32) as pool:
        runs: dict[str, Run] = {
            "Direct calls": model.run,
            "Batcher, max_wait_ms=2": ilc.Batcher(model, max_wait_ms=2).run,
            "Batcher": batcher.run,
        }
        pairs = zip(requests * 4, pool.map(batcher.run, requests * 4), strict=True)
        same = [np.array_equal(y, found[name]) for feeds, found in pairs for name, y in model.run(feeds).items()]
        print(f"{sum(same)} of {len(same)} batched answers equal those of single calls, bit for bit")
        print_heading(
            "Callers", *(f"{name} (/s, P99 in ms)" for name in runs), "Batcher over direct calls", "Over max_wait_ms=2"
        )
        points: dict[str, list[Point]] = {name: [] for name in runs}
        for count in CALLERS:
            turns = alternate([partial(under_load, run, requests[:count]) for run in runs.values()], arguments.rounds)
            rates = [[rate for rate, _ in each] for each in turns]
            for own, each, found in zip(points.values(), turns, rates, strict=True):
                p99 = np.percentile([x for _, latencies in each for x in latencies], 99) * 1e3
                own.append(Point(median(found), float(p99), f"{count} callers", 3))
            cells = (f"{own[-1].x:.0f}, {own[-1].y:.1f}" for own in points.values())
            print_row(count, *cells, *(ratio(rates[2], other) for other in rates[:2]))
    if arguments.plot:
        arguments.plot.write_text(_picture([Series(name, own) for name, own in points.items()]))


def _picture(series: list[Series]) -> str:
    """The profiler's chart as a file of its own, with a legend inside."""
    text = chart(
        "P99 against throughput", Axis("requests a second", "{:g}".format), Axis("", "{:g} ms".format, True), series
    )
    inner, style = (
        re.findall(r"<svg[^>]*>(.*)</svg>", text)[0],
        (ROOT / "compiler/measure/reports/page.css").read_text(),
    )
    legend = (
        f'<circle class="c{n}" cx="92" cy="{24 + 20 * n}" r="5"/><text x="104" y="{29 + 20 * n}">{each.name}</text>'
        for n, each in enumerate(series)
    )
    rules = "".join(
        line for line in style.splitlines() if line.startswith((":root", ".c0", "svg", ".grid", "poly", "circle"))
    )
    opening = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 520 300" width="520">'
    return f"{opening}<style>{rules}</style>{inner}{''.join(legend)}</svg>\n"


def held() -> tuple[float, int, int]:
    gc.collect()
    time.sleep(0.1)
    return (process := psutil.Process()).memory_info().rss / 1e6, process.num_threads(), process.num_fds()


def growth(action: Callable[[int], object], numbers: Iterable[int]) -> str:
    """After a tenth as many again, which warm the allocators."""
    numbers = list(numbers)
    for number in numbers[: len(numbers) // 10]:
        action(number)
    before = held()
    for number in numbers:
        action(number)
    return "{:+.1f} MB, {:+d}, {:+d}".format(*(b - a for a, b in zip(before, held(), strict=True)))


def runs_in_a_fork(model: ilc.Model, feeds: Feeds) -> bool:
    wanted = model.run(feeds)
    if not (child := os.fork()):
        threading.Timer(20, os._exit, [1]).start()
        os._exit(not all(np.array_equal(y, wanted[name]) for name, y in model.run(feeds).items()))
    return os.waitpid(child, 0)[1] == 0


def print_soak(arguments: argparse.Namespace) -> None:
    print_heading("Model", "Target", "100,000 calls", "The same through a batcher", "1,000 loads", "Runs in a fork")
    for name, target in (
        ("digits-mlp", "cpu"),
        ("digits-mlp", "wasm"),
        ("digits-mlp", "ort-cpu"),
        ("minilm", "cpu-int8"),
    ):
        _soak(name, target)


def _soak(name: str, target: str) -> None:
    path = artifact(name, target)
    inputs = [
        make_feeds(name, *sizes)
        for sizes in ([(1, n) for n in (1, 2, 3)] if name == "minilm" else np.arange(1, 301)[:, None])
    ]

    def cycle(number: int) -> None:
        with ilc.load(path, 2) as model:
            model.run(inputs[number % len(inputs)])

    with ilc.load(path, 2) as model, ilc.Batcher(model, max_wait_ms=0) as batcher:
        cells = [
            growth(lambda n, run=run: run(inputs[n % len(inputs)]), range(100_000)) for run in (model.run, batcher.run)
        ]
        forks = runs_in_a_fork(model, inputs[-1])
    print_row(name, target, *cells, growth(cycle, range(1000)), "yes" if forks else "NO")


def print_memory(arguments: argparse.Namespace) -> None:
    print_heading("ResNet-18", "MB after a call at batch 1", "After one at batch 256", "After three", "Then at batch 1")
    for target in ("cpu", "ort-cpu"):
        with ilc.load(artifact("resnet18", target)) as model:
            cells = []
            for batches in ([1, 1], [256], [256, 256], [1]):
                for batch in batches:
                    model.run(make_feeds("resnet18", batch))
                cells.append(round(held()[0]))
        print_row(target, *cells)


TABLES = server.TABLES | {"batcher": print_batcher, "memory": print_memory, "soak": print_soak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", type=Path, help="an SVG file for P99 against throughput")
    parser.add_argument("--data", type=Path, help="the folder that docs/quantization.md describes")
    arguments = parser.parse_args()
    if not arguments.data and {*arguments.tables} & {"embeddings", "large", "overload"}:
        parser.error("embeddings, large and overload take their sentences from --data")
    for name in arguments.tables:
        TABLES[name](arguments)


if __name__ == "__main__":
    main()
