"""`ilc serve` on loopback: its start, its overhead, embeddings beside FastAPI, large requests, overload and SIGTERM."""

import argparse
import json
import multiprocessing
import resource
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import tritonclient.grpc as triton
from huggingface_hub import hf_hub_download

import ilc
from ilc.measure.timing import alternate, race, ratio
from ilc.serving.rpc.methods import COPIES
from ilc.serving.settings import Limits
from scripts.benchmarks import clients
from scripts.benchmarks.clients import Server, closed_loop, connected, exchange, infer, open_loop, post
from scripts.benchmarks.contenders import ROOT, make_feeds, model_path
from scripts.benchmarks.datasets import table_rows
from scripts.benchmarks.tables import print_heading, print_row

_HUB, _CLIENTS, _SECONDS = "Xenova/all-MiniLM-L6-v2", 32, 3
_SENTENCES = {"STS-B": "stsb_test.tsv", "SST-2": "sst2_dev.tsv"}
_LOADED = """
import ilc, psutil, sys
(model := ilc.load(sys.argv[1])).run({"text": "a"})
print(psutil.Process().memory_info().rss)
"""


@cache
def artifact(name: str, target: str = "cpu") -> Path:
    """`embedder` is MiniLM with its tokenizer and its pooling."""
    source = f"hf://{_HUB}" if name == "embedder" else model_path(name)
    return ilc.compile(source, target, ROOT / ".cache" / "models" / f"{name}.{target}.ilc").path


def serving(name: str, *flags: object, target: str = "cpu") -> Any:
    return clients.started("ilc", "serve", artifact(name, target), *flags)


def sentences(data: Path, name: str) -> list[str]:
    return [max(row, key=len) for row in table_rows(data / _SENTENCES[name])]


def embedding_requests(texts: list[str], root: str = "/v1") -> list[bytes]:
    """As OpenAI's client sends them."""
    return [post(f"{root}/embeddings", {"input": x, "model": "embedder", "encoding_format": "base64"}) for x in texts]


def print_start(options: argparse.Namespace) -> None:
    print_heading("MiniLM", "Ready (s)", "Memory (MB)", "More than the loaded model (MB)", "Processes")
    loaded = int(subprocess.check_output([sys.executable, "-c", _LOADED, artifact("embedder")])) / 1e6
    for label, flags in (("HTTP", ()), ("HTTP and gRPC", ("--grpc-port", clients.free_port()))):
        found = []
        for _ in range(options.rounds):
            with serving("embedder", *flags) as server:
                closed_loop(server.port, embedding_requests(["a"]), 1, 0.2)
                found.append((server.ready_seconds, server.megabytes, 1 + len(server.process.children())))
        seconds, megabytes, processes = np.median(found, 0)
        print_row(label, f"{seconds:.2f}", f"{megabytes:.0f}", f"{megabytes - loaded:.0f}", int(processes))


def print_overhead(options: argparse.Namespace) -> None:
    print_heading("Model", "Input", "Direct call (ms)", "Binary request (ms)", "More (ms)")
    for name, label, feeds in (
        *(("minilm", f"{length} tokens", make_feeds("minilm", length=length)) for length in (8, 16, 128)),
        ("digits-mlp", "1 row", make_feeds("digits-mlp")),
    ):
        with serving(name) as server, connected(server.port) as link, ilc.load(artifact(name)) as model:
            request = infer(name, feeds)
            assert exchange(link, request)[0] == 200
            direct, served = race([model.run, lambda _, x=request: exchange(link, x)], feeds, 3 * options.rounds)
        times = median(direct), median(served), median(np.subtract(served, direct))
        print_row(name, label, *(f"{each * 1e3:.2f}" for each in times))
    print_heading("digits-mlp", "Clients", "Requests a second", "P99 (ms)")
    with serving("digits-mlp") as server:
        for label, count in (("binary", 1), ("binary", _CLIENTS), ("JSON", 1), ("JSON", _CLIENTS)):
            request = infer("digits-mlp", make_feeds("digits-mlp"), *[label == "binary"] * 2)
            print_row(label, count, *_rate_and_p99([closed_loop(server.port, [request], count, 1) for _ in range(5)]))


def _rate_and_p99(rounds: list[clients.Outcomes]) -> tuple[str, str]:
    assert {status for each in rounds for status in each.statuses} == {200}
    p99 = np.percentile([seconds for each in rounds for seconds in each.seconds], 99)
    return f"{median(each.rate for each in rounds):.0f}", f"{p99 * 1e3:.3g}"


def print_embeddings(options: argparse.Namespace) -> None:
    print_heading("Precision", "Sentences", "Server", "Requests a second", "P99 (ms)", "ilc's throughput over it")
    for precision, target, file in (("float32", "cpu", "model"), ("INT8", "cpu-int8", "model_quantized")):
        with ExitStack() as stack:

            def peer(threads: int, workers: int, file: str = file) -> int:
                settings = [
                    hf_hub_download(_HUB, f"onnx/{file}.onnx"),
                    hf_hub_download(_HUB, "tokenizer.json"),
                    threads,
                ]
                flags = "--workers", workers, "--log-level", "error", "--timeout-keep-alive", 600
                command = "uvicorn", "scripts.benchmarks.peer_server:app", *flags
                return stack.enter_context(clients.started(*command, PEER_SETTINGS=json.dumps(settings))).port

            usual, single, pair = peer(0, 1), peer(1, 1), peer(1, 2)
            servers = {
                "ilc": (stack.enter_context(serving("embedder", target=target)).port, "/v1"),
                "FastAPI, defaults": (usual, "/v1"),
                "FastAPI, one thread a call": (single, "/v1"),
                "FastAPI, two workers on their event loops": (pair, "/inline"),
            }
            for name in _SENTENCES:
                texts = sentences(options.data, name)
                turns = [partial(_turn, port, embedding_requests(texts, root)) for port, root in servers.values()]
                found = [each[1:] for each in alternate(turns, 1 + options.rounds)]
                for label, own in zip(servers, found, strict=True):
                    speed = ratio(*([each.rate for each in side] for side in (found[0], own)))
                    print_row(precision, name, label, *_rate_and_p99(own), "" if own is found[0] else speed)


def _turn(port: int, requests: list[bytes]) -> clients.Outcomes:
    time.sleep(0.3)  # for the last server's threads to stop spinning
    return closed_loop(port, requests, _CLIENTS, _SECONDS)


@contextmanager
def watched(server: Server) -> Iterator[list[tuple[float, float]]]:
    """At its end, the list has the seconds of each liveness probe, and the server's megabytes then."""
    context, probes = multiprocessing.get_context("spawn"), []
    stop, (ear, mouth) = context.Event(), context.Pipe(False)
    context.Process(target=clients.watch, args=(server.port, server.process.pid, stop, mouth), daemon=True).start()
    ear.recv()
    yield probes
    stop.set()
    probes += ear.recv()


def print_large(options: argparse.Namespace) -> None:
    limits, grpc_port, text = Limits(), clients.free_port(), " ".join(sentences(options.data, "STS-B"))

    def over_http(request: bytes) -> Callable[[Server], int]:
        return lambda server: exchange(connected(server.port), request)[0]

    def over_grpc(server: Server) -> int:
        feeds = make_feeds("minilm", limits.response_bytes // COPIES // (128 * 384 * 4))
        inputs = [triton.InferInput(name, x.shape, "INT64").set_data_from_numpy(x) for name, x in feeds.items()]
        return 200 * bool(triton.InferenceServerClient(f"127.0.0.1:{grpc_port}").infer("minilm", inputs))

    rows, long = make_feeds("digits-mlp", limits.rows), (text * 100)[: 16 * limits.tokens]
    rows = {name: x.astype(float).round(5) for name, x in rows.items()}
    as_text = [{"name": name, "datatype": "FP32", "shape": x.shape, "data": x.tolist()} for name, x in rows.items()]
    cases = {
        "The largest answer in JSON": (
            "minilm",
            over_http(infer("minilm", make_feeds("minilm", limits.response_bytes // (128 * 384 * 22)), True, False)),
        ),
        "The largest binary answer": (
            "minilm",
            over_http(infer("minilm", make_feeds("minilm", limits.response_bytes // (128 * 384 * 4)))),
        ),
        "The largest answer over gRPC": ("minilm", over_grpc),
        "100,000 rows in 59 MB of JSON": (
            "digits-mlp",
            over_http(post("/v2/models/digits-mlp/infer", {"inputs": as_text})),
        ),
        "64 MB of photos": ("resnet18", over_http(infer("resnet18", make_feeds("resnet18", 111)))),
        "30,000 texts": ("embedder", over_http(post("/v1/embeddings", {"input": ["a man plays the guitar"] * 30_000}))),
        "One text of 4.8 MB": ("embedder", over_http(post("/v1/embeddings", {"input": long}))),
    }
    print_heading("Request", "Model", "Seconds", "Slowest liveness (ms)", "MB before", "At its peak", "After")
    for label, (name, ask) in cases.items():
        with serving(name, "--grpc-port", grpc_port) as server:
            with watched(server) as probes:
                before, start = server.megabytes, time.perf_counter()
                assert ask(server) == 200, label
                seconds = time.perf_counter() - start
                time.sleep(2)
            slowest, peak = np.max(probes, 0)
            print_row(label, name, f"{seconds:.1f}", *map(round, (slowest * 1e3, before, peak, server.megabytes)))


def print_overload(options: argparse.Namespace) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    requests = embedding_requests(sentences(options.data, "SST-2"))
    print_heading("Sustained (/s)", "Offered (/s)", "Statuses", "Slowest liveness (ms)", "MB in each quarter of 20 s")
    with serving("embedder") as server:
        sustained = [closed_loop(server.port, requests, _CLIENTS, _SECONDS) for _ in range(2)][-1].rate
        with watched(server) as probes:
            found = open_loop(server.port, requests, 10 * sustained, 20, 2 * Limits().requests)
    seconds, megabytes = np.transpose(probes)
    quarters = ", ".join(f"{each.max():.0f}" for each in np.array_split(megabytes, 4))
    counts = ", and ".join(f"{count:,} of {status}" for status, count in sorted(Counter(found.statuses).items()))
    print_row(round(sustained), round(found.rate), counts, round(seconds.max() * 1e3), quarters)

    print_heading("SIGTERM under load", "Answered", "Refused with 503", "Lost", "Exit status")
    for count in (_CLIENTS, 512):
        with serving("embedder") as server:
            threading.Timer(2, server.process.send_signal, [signal.SIGTERM]).start()
            statuses = Counter(closed_loop(server.port, requests, count, 60).statuses)
            print_row(f"{count} clients", statuses[200], statuses[503], statuses[0], int(server.process.wait()))


TABLES = {
    "start": print_start,
    "overhead": print_overhead,
    "embeddings": print_embeddings,
    "large": print_large,
    "overload": print_overload,
}
