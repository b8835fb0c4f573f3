"""Real Ray, on loopback. Each case starts a cluster, which takes a while, so each checks a lot."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton

import ilc
from ilc.serving.cluster.batch_jobs import Rows
from ilc.serving.cluster.connection import import_ray, on_loopback
from ilc.serving.settings import Service
from tests.building import compiled, f32
from tests.decoders import Form, build, compile_decoder
from tests.serving.clients import as_json, fetch, figure, free_port, ilc_serve, opened, soon, triton_inputs


@pytest.mark.full
def test_a_local_ray_stays_on_loopback():
    script = "import ilc, ray; ilc.connect_ray(num_cpus=1); print(ray.get(ray.remote(lambda: 7).remote())); input()"
    with subprocess.Popen([sys.executable, "-uc", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().strip() == b"7"
        family = (own := psutil.Process(process.pid)).children(recursive=True)
        links = [link for each in (own, *family) if each.is_running() for link in each.net_connections()]
        assert {end.ip.removeprefix("::ffff:") for link in links for end in (link.laddr, link.raddr) if end} <= {
            "127.0.0.1",
            "::1",
        }
        assert not any("dashboard.py" in " ".join(each.cmdline()) for each in family)  # the usage reporter's process
        process.communicate(b"\n")
    assert not [each for each in psutil.wait_procs(family, 30)[1] if each.status() != psutil.STATUS_ZOMBIE]


def test_a_cluster_that_is_not_there():
    with pytest.raises(ilc.Error, match="cannot join Ray"):
        ilc.connect_ray(f"127.0.0.1:{free_port()}")


def test_a_gpu_artifact_asks_for_a_gpu():
    import_ray()
    from ilc.serving.cluster.replicas import resources_of

    service, on_cpu = Service({}, address="auto", replicas=2), {"requires": {}}
    assert resources_of([on_cpu, {"requires": {"gpus": ["sm89"]}}], service) == {"num_cpus": 1, "num_gpus": 1}
    assert resources_of([on_cpu], service)["num_gpus"] == 0


@pytest.fixture
def cluster():
    with on_loopback():
        from ray.cluster_utils import Cluster

        small = {"num_cpus": 2, "object_store_memory": 100 * 2**20}
        started = Cluster(True, head_node_args=small | {"include_dashboard": False})
        try:
            started.add_node(**small)
            yield started
        finally:
            import_ray().shutdown()
            started.shutdown()


def workers(title):
    """By node."""
    ray = import_ray()
    found = (each for each in ray._private.state.actors().values() if title in each["ActorClassName"])
    return {each["Address"]["NodeID"]: each["Pid"] for each in found if each["State"] == "ALIVE"}


@pytest.mark.full
def test_a_cluster_has_every_route_and_finishes_what_it_accepted(cluster, monkeypatch):
    model = ilc.load(path := compile_decoder(build(Form()), output="lm.ilc", verify=False).path)
    monkeypatch.setenv("ILC_API_KEY", "key")
    key, how = {"Authorization": "Bearer key"}, ("--grpc-port", grpc_port := free_port(), "--max-request-size", "1kB")
    with ilc_serve(path, "--address", cluster.address, *how) as (port, process):
        feeds = {"input_ids": np.arange(5)}
        for transport, own in ((triton, port), (triton_grpc, grpc_port)):
            with transport.InferenceServerClient(f"127.0.0.1:{own}") as client:
                assert client.is_server_ready()
                inputs, headers = triton_inputs(feeds, transport=transport), {"authorization": "Bearer key"}
                found = client.infer("lm", inputs, headers=headers).as_numpy("logits")
            np.testing.assert_array_equal(found, model.run(feeds)["logits"])
        assert (fetch(port, "/v2/models/lm/infer", bytes(2000), key)[0], fetch(port, "/v1/models")[0]) == (413, 401)
        with opened(port, "/metrics", None, key) as response:
            assert re.search(
                rb'ilc_requests_total{model="lm",replica="\w+",route="infer",status="200"} 1', response.read()
            )
        asked = {"prompt": "a", "seed": 1, "n": 128, "max_tokens": 100, "stream": True}
        with (
            opened(port, "/v1/completions", asked, key) as response,
            closing(HTTPConnection("127.0.0.1", port)) as slow,
        ):
            slow.request("POST", "/v1/completions", b'{"prompt":', key | {"Content-Length": 14})
            lines = [response.readline()]
            soon(lambda: figure(port, "ilc_requests_in_flight", key) == 2)
            process.send_signal(signal.SIGTERM)
            soon(lambda: fetch(port, "/v2/health/ready")[0] == 503)
            assert fetch(port, "/v2/health/live")[0] == 200
            slow.send(b'"a"}')
            assert slow.getresponse().status == 200
            *lines, last = (line[6:] for line in (*lines, *response) if line.strip())
        choices = [json.loads(line)["choices"][0] for line in lines]
        assert last == b"[DONE]\n" and sum(bool(each["finish_reason"]) for each in choices) == 128
        wanted = "".join(model.generate("a", seed=1, max_tokens=100))
        assert "".join(each["text"] for each in choices if not each["index"]) == wanted
        soon(lambda: process.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.full
def test_two_nodes_survive_the_death_of_a_worker(g, cluster):
    import ray.serve

    g.output(g.MatMul(g.input("x", g.rand(1, 8), ["batch", 8]), weights := g.rand(8, 4), out="y"))
    path = ilc.compile(g.model(), output="m.ilc").path
    ilc.connect_ray(cluster.address, log_to_driver=False)
    predictor = ilc.predictor(path)

    with ilc_serve(path, "--address", cluster.address, "--replicas", 2, "--threads", 2) as (port, _):
        path.unlink()  # so no worker reads it from the disk
        before, answers, end = workers("Replica"), [], [time.monotonic() + 120]

        def load(seed):
            random = np.random.default_rng(seed)
            while time.monotonic() < end[0]:
                x = f32(random.standard_normal((1, 8)))
                with opened(port, "/v2/models/m/infer", {"inputs": [as_json("x", x)]}) as response:
                    if response.status == 200:
                        np.testing.assert_allclose(
                            json.load(response)["outputs"][0]["data"], (x @ weights)[0], atol=1e-5
                        )
                    answers.append(response.status)
                time.sleep(0.02)

        with ThreadPoolExecutor(4) as callers:
            running = callers.map(load, range(4))
            try:
                soon(lambda: len(answers) > 40)
                assert len(before) == 2
                os.kill(victim := max(before.values()), signal.SIGKILL)
                soon(lambda: len(now := workers("Replica")) == 2 and victim not in now.values())
                soon(lambda: ray.serve.status().applications["ilc-m"].status == "RUNNING")
                recovered = len(answers)
                soon(lambda: len(answers) > recovered + 40)
            finally:
                end[0] = 0
            list(running)
        assert set(answers[recovered:]) == {200} and all(status == 200 or status >= 500 for status in answers)

    marker = Path("killed").absolute()

    class Dying(predictor):
        def __call__(self, batch):
            if 300 in batch["id"]:
                with suppress(FileExistsError):
                    marker.touch(exist_ok=False)
                    os.kill(os.getpid(), signal.SIGKILL)
            threads = self._model._options.threads
            return super().__call__(batch) | {"threads": np.full(len(batch["id"]), threads)}

    x, pool = g.rand(600, 8).astype(float), ray.data.ActorPoolStrategy(size=2)
    blocks = [{"id": n, "x": row.tolist()} for n, row in enumerate(x)]
    rows = ray.data.from_items(blocks, override_num_blocks=12).map_batches(
        Dying, batch_size=25, compute=pool, num_cpus=2
    )
    found = sorted(rows.take_all(), key=lambda row: row["id"])
    assert marker.exists() and [(row["id"], row["threads"]) for row in found] == [(n, 2) for n in range(600)]
    np.testing.assert_allclose([row["y"] for row in found], x @ weights, atol=1e-5)


@pytest.mark.parametrize("batch", ["batch", 1])
def test_rows_of_a_table_may_differ_in_length(g, batch):
    x = g.input("x", g.rand(1, 3), [batch, "length"])
    g.output(g.Neg(x, out="minus"), g.ReduceMax(x, axes=[1], keepdims=0, out="peak"))
    rows = Rows(compiled(g))
    found = rows({"key": np.arange(3), "x": np.array([np.array([1.0, 2]), np.array([3]), [5, 4]], object)})
    assert (found["key"].tolist(), found["peak"].tolist()) == ([0, 1, 2], [2, 3, 5])
    assert [each.tolist() for each in found["minus"]] == [[-1, -2], [-3], [-5, -4]]
    with pytest.raises(ilc.Error, match="no column for input 'x'"):
        rows({"y": np.arange(3)})
    for cell, cause in ((None, "holds a null"), ([[1], [1, 2]], "different lengths")):
        with pytest.raises(ilc.Error, match=cause):
            rows({"x": [cell]})


def test_columns_reach_inputs_with_defaults_and_models_with_no_batch(g):
    g.output(g.Mul(g.input("x", f32([1, 2]), ["length"]), g.input("gain", f32(1)), out="y"))
    g.const(f32(1), "gain")
    rows = Rows(compiled(g))
    assert [each.tolist() for each in rows({"x": [[1, 2], [3]], "gain": [10, 20]})["y"]] == [[10, 20], [60]]
    assert rows({"x": [[1, 2], [3, 4]]})["y"].tolist() == [[1, 2], [3, 4]]
