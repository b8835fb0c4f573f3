"""What an operator relies on: the command, metrics, limits, the key, overload and shutdown."""

import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.client import HTTPConnection

import numpy as np
import openai
import psutil
import pytest

import ilc
from ilc.formulas import size_at
from ilc.runtime.generation.pages import PagedCache
from ilc.serving import calls, exchange
from ilc.serving.settings import digest_of
from tests.building import compiled, f32, i64, ilc_
from tests.serving.clients import as_json, fetch, figure, free_port, ilc_serve, openai_client, opened, served, soon

INFER, ONE = "/v2/models/m/infer", {"inputs": [as_json("x", [[1.0, 2.0]])]}


def negation(g):
    g.output(g.Neg(g.input("x", f32([[1, 2]]), ["batch", 2]), out="y"))
    return compiled(g, "ort-cpu")


def hold(model):
    """Its calls wait for the event."""
    released, run = threading.Event(), model.run
    model.run = lambda feeds: released.wait(60) and run(feeds)
    return released


def test_prometheus_reads_the_metrics(models):
    with served({(name := 'é "a"\\'): models["e"], "lm": models["lm"]}) as port, openai_client(port) as client:
        client.embeddings.create(model=name, input=["a", "cat", "sat"])
        client.completions.create(model="lm", prompt="Monday", max_tokens=9, temperature=0)
        for path in ("/a", "/v2/models/b/infer"):
            fetch(port, path)
        soon(lambda: figure(port, "ilc_requests_total", route="unknown", model="", status="404") == 2)
        assert figure(port, "ilc_requests_total", model=name, route="embeddings", status="200") == 1
        assert (figure(port, "ilc_batch_rows_sum", model=name), figure(port, "ilc_batch_rows_count")) == (3, 1)
        for stage in ("parse", "queue", "compute", "serialize"):
            assert figure(port, "ilc_stage_seconds_count", model=name, stage=stage) == 1
        assert (
            0 < figure(port, "ilc_stage_seconds_sum", model=name) < figure(port, "ilc_request_seconds_sum", model=name)
        )
        assert [figure(port, "ilc_tokens_total", kind=kind) for kind in ("prompt", "generated")] == [6, 9]
        for kind in ("time_to_first_token", "time_per_output_token"):
            assert 0 < figure(port, f"ilc_{kind}_seconds_sum") < figure(port, "ilc_request_seconds_sum", model="lm")
        assert figure(port, "ilc_requests_in_flight") == 0 < figure(port, "process_resident_memory_bytes")


def test_a_full_server_refuses_work_and_answers_its_health_routes(g):
    with served(model := negation(g), requests=3) as port, ThreadPoolExecutor(3) as callers:
        released, results = hold(model), [callers.submit(fetch, port, INFER, ONE)]
        soon(lambda: figure(port, "ilc_requests_in_flight") == 1 and not figure(port, "ilc_requests_queued"))
        results += [callers.submit(fetch, port, INFER, ONE) for _ in range(2)]
        soon(lambda: figure(port, "ilc_requests_in_flight") == 3)
        with opened(port, INFER, ONE) as response:
            assert (response.status, response.headers["Retry-After"]) == (503, "1")
        assert [fetch(port, f"/v2/health/{route}")[0] for route in ("live", "ready")] == [200, 200]
        released.set()
        assert [each.result()[1]["outputs"][0]["data"] for each in results] == [[-1, -2]] * 3


def test_a_burst_starts_a_few_at_a_time_and_is_all_answered(g, monkeypatch):
    monkeypatch.setattr(calls, "_BUSY", 1)
    with served(model := negation(g)) as port, ThreadPoolExecutor(40) as callers:
        released = hold(model)
        results = [callers.submit(fetch, port, INFER, {"inputs": [as_json("x", [[n, 0.0]])]}) for n in range(40)]
        soon(lambda: figure(port, "ilc_requests_in_flight") == 40)
        released.set()
        assert [each.result()[1]["outputs"][0]["data"][0] for each in results] == [-n for n in range(40)]


@pytest.mark.linux
def test_the_command_raises_its_limit_on_open_files(paths):
    own, before = psutil.Process(), psutil.Process().rlimit(psutil.RLIMIT_NOFILE)
    with ExitStack() as stack:
        stack.callback(own.rlimit, psutil.RLIMIT_NOFILE, before)
        own.rlimit(psutil.RLIMIT_NOFILE, (512, before[1]))
        _, process = stack.enter_context(ilc_serve(paths.e))
        assert process.rlimit(psutil.RLIMIT_NOFILE)[0] == min(before[1], 1 << 20)


def test_bytes_in_flight_are_bounded_and_a_client_who_stalls_loses_its_room(g, monkeypatch):
    monkeypatch.setattr(calls, "_STALL_SECONDS", 3)
    with served(negation(g), request_bytes=10_000, response_bytes=50) as port, ExitStack() as stack:
        links = [stack.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in range(3)]
        for link in links:
            link.sendall(f"POST {INFER} HTTP/1.1\r\nHost: a\r\nContent-Length: 10000\r\n\r\n{' ' * 9000}".encode())
        assert sorted(link.recv(12) for link in links) == [b"HTTP/1.1 408", b"HTTP/1.1 408", b"HTTP/1.1 503"]
        assert fetch(port, INFER, ONE)[0] == 200


def test_bytes_that_are_only_announced_take_no_room(g):
    with served(negation(g), request_bytes=10_000, response_bytes=50) as port, ExitStack() as stack:
        for _ in range(5):
            link = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            link.sendall(f"POST {INFER} HTTP/1.1\r\nHost: a\r\nContent-Length: 10000\r\n\r\n".encode())
        soon(lambda: figure(port, "ilc_requests_in_flight") == 5)
        assert fetch(port, INFER, ONE)[0] == 200


def test_the_request_of_a_client_who_has_left_is_never_run(g):
    with served(model := negation(g)) as port, ThreadPoolExecutor(1) as callers:
        released, first = hold(model), callers.submit(fetch, port, INFER, ONE)
        soon(lambda: figure(port, "ilc_requests_in_flight") == 1 and not figure(port, "ilc_requests_queued"))
        (link := HTTPConnection("127.0.0.1", port)).request("POST", INFER, json.dumps(ONE))
        soon(lambda: figure(port, "ilc_requests_queued") == 1)
        link.close()
        soon(lambda: figure(port, "ilc_requests_total", status="499") == 1)
        released.set()
        assert first.result()[0] == fetch(port, INFER, ONE)[0] == 200
        assert figure(port, "ilc_batch_rows_sum") == 2


def test_large_requests_hold_up_no_small_one(models, monkeypatch):
    released, held, parse = threading.Event(), [], exchange.parse_object

    def slowly(body):
        if len(body) > 2**20:
            held.append(body)
            released.wait(60)
        return parse(body)

    monkeypatch.setattr(exchange, "parse_object", slowly)
    with served(models, request_bytes=2**21) as port, ThreadPoolExecutor(2) as callers:
        large = [callers.submit(fetch, port, "/v1/embeddings", b'{"input": "a"}' + b" " * 2**20) for _ in range(2)]
        soon(lambda: len(held) == 2)
        assert fetch(port, "/v1/completions", {"prompt": "a"})[0] == 200 and not any(x.done() for x in large)
        released.set()
        assert [each.result()[0] for each in large] == [200, 200]


def test_limits_are_checked_before_the_work(g):
    ids = g.input("input_ids", i64([[1, 2]]), ["batch size", "length"])
    g.output(g.Gather(g.rand(5, 100), g.Concat(ids, ids, axis=1), out="y"))
    with served(model := compiled(g), rows=3, tokens=20, response_bytes=10_000) as port:
        seen, run = [], model.run
        model.run = lambda feeds: seen.append(feeds) or run(feeds)

        def ask(*shape, **more):
            return opened(port, INFER, {"inputs": [as_json("input_ids", np.ones(shape, int), "INT64")], **more})

        binary = {"parameters": {"binary_data_output": True}}
        for response, cause in (
            (ask(4, 1), "4 rows, over the limit of 3, which --max-request-rows"),
            (ask(3, 7), "21 tokens"),
            (ask(1, 3), "would take 13200 bytes"),
            (ask(1, 13, **binary), "would take 10400 bytes"),
        ):
            assert response.status == 413 and cause in json.load(response)["error"]
        assert not seen and ask(1, 12, **binary).status == 200


def test_an_answer_whose_size_depends_on_the_data_is_checked_afterwards(g):
    g.output(g.Expand(f32(1), g.input("x", i64([2])), out="y"))
    with served(compiled(g), response_bytes=1000) as port:
        assert [fetch(port, INFER, {"inputs": [as_json("x", [n], "INT64")]})[0] for n in (40, 50)] == [200, 413]


def test_the_formulas_of_a_signature_give_the_sizes_of_the_outputs(g):
    x = g.input("x", g.rand(1, 1, 9, 9), ["max", 1, "h + 1", "h"])
    g.output(g.Flatten(g.MaxPool(x, kernel_shape=[3, 2], strides=[2, 3], ceil_mode=1), out="y"))
    (spec,) = (model := compiled(g)).outputs
    for batch, height, width in g.rng.integers(3, 40, (20, 3)).tolist():
        sizes = [size_at(size, {"max": batch, "h + 1": height, "h": width}, 0) for size in spec.shape]
        assert tuple(sizes) == model.run({"x": g.rand(batch, 1, height, width)})["y"].shape
    assert size_at("2 * other", {"h": 1}, 7) == size_at(None, {}, 7) == 7


def test_the_key_guards_all_but_health(models):
    with served(models, key_digest=digest_of(b"secret\n")) as port:
        assert openai_client(port, "secret").embeddings.create(model="e", input="a").data
        with pytest.raises(openai.AuthenticationError, match="ILC_API_KEY"):
            openai_client(port, "secre").models.list()
        paths = ("/metrics", "/v2", "/v2/models/e", "/none", "/v2/health/live", "/v2/health/ready")
        assert [fetch(port, path)[0] for path in paths] == [401] * 4 + [200] * 2


def test_a_client_who_leaves_before_the_answer_stops_its_generation(models, monkeypatch):
    steps, left, step = [], threading.Event(), PagedCache.step
    monkeypatch.setattr(PagedCache, "step", lambda *given: steps.append(1) or (left.wait(60) and step(*given)))
    with served(models) as port:
        (link := HTTPConnection("127.0.0.1", port)).request("POST", "/v1/completions", '{"prompt": "a"}')
        soon(lambda: steps)
        link.close()
        soon(lambda: figure(port, "ilc_requests_total", status="499") == 1)
        left.set()
        soon(lambda: models["lm"].kv_bytes == 0)
    assert len(steps) == 1


@pytest.mark.posix
def test_the_command_is_one_process_and_sigterm_loses_nothing_that_it_accepted(paths, models):
    how, wanted = ("--replicas", 2, "--kv-memory", "64MB"), models["e"].run({"text": "a cat"})["embedding"][0].tolist()
    with ilc_serve(paths.e, paths.lm, *how) as (port, process), ThreadPoolExecutor(8) as callers:
        assert not process.children() and {each.laddr for each in process.net_connections()} == {("127.0.0.1", port)}

        def call_until_refused(_):
            with suppress(ConnectionError), openai_client(port) as client:
                while (answer := fetch(client.base_url.port, "/v1/embeddings", {"input": "a cat"}))[0] == 200:
                    np.testing.assert_allclose(answer[1]["data"][0]["embedding"], wanted, 1e-5, 1e-6)
            return answer[0]

        body = b'{"prompt": "a", "n": 4}'
        (slow := HTTPConnection("127.0.0.1", port)).request(
            "POST", "/v1/completions", body[:5], {"Content-Length": len(body)}
        )
        soon(lambda: figure(port, "ilc_requests_in_flight") == 1)
        ended = callers.map(call_until_refused, range(8))
        soon(lambda: figure(port, "ilc_requests_total", route="embeddings") > 100)
        process.send_signal(signal.SIGTERM)
        assert set(ended) == {503}
        assert [fetch(port, f"/v2/{x}")[0] for x in ("health/live", "health/ready", "models/e/ready")] == [
            200,
            503,
            503,
        ]
        soon(lambda: figure(port, "ilc_requests_in_flight") == 1)
        slow.send(body[5:])
        assert len(json.load(slow.getresponse())["choices"]) == 4
        soon(lambda: process.status() == psutil.STATUS_ZOMBIE)


def test_what_the_command_refuses(g, monkeypatch):
    g.output(g.Relu(g.given(g.rand(3))))
    path, free = ilc.compile(g.model(), "ort-cpu").path, ("--port", free_port())
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in ilc_("serve", path, "--port", taken.getsockname()[1], status=1)
        assert "--grpc-port" in ilc_("serve", path, *free, "--grpc-port", taken.getsockname()[1], status=1)
    for arguments, cause in (
        ((path, "--replicas", 10**6), "replicas; for more"),
        (("none.ilc",), "cannot read"),
        ((path, "--name", "a/b"), "--name"),
        ((path, path), "two models would be named"),
        ((path, path, "--name", "a"), "once for each"),
        ((path, "--kv-memory", "1GB"), "kv_memory does not apply"),
    ):
        assert cause in ilc_("serve", *arguments, *free, status=1)
    monkeypatch.setenv("ILC_API_KEY", " ")
    assert "is empty" in ilc_("serve", path, status=1)
