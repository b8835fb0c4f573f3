"""`ilc bench --scenario`, on the real LoadGen."""

import json
from itertools import count

import pytest

import ilc
from ilc.runtime.errors import DeviceError
from tests.building import ilc_
from tests.decoders import Form, build, compile_decoder

pytestmark = pytest.mark.linux


@pytest.fixture
def path(g):
    g.output(g.MatMul(g.input("x", g.rand(1, 64), ["batch", 64]), g.rand(64, 64)))
    g.save()
    return ilc.compile("model.onnx", "ort-cpu").path


@pytest.mark.parametrize("scenario", ["single-stream", "server", "offline"])
def test_each_scenario_beside_the_baseline(path, scenario):
    how = "bench", path, "--scenario", scenario, "--seconds", 0.02, "--baseline", "model.onnx", "--batch", 3
    rows = json.loads(ilc_(*how, "--json", *["--qps", 500] * (scenario == "server")))["scenarios"]
    assert [(row["baseline"], row["scenario"]) for row in rows] == [(True, scenario), (False, scenario)]
    for row in rows:
        assert row["items_per_second"] == 3 * row["requests_per_second"] > 0
        assert row["p99_ms"] is None if scenario == "offline" else 0 < row["p50_ms"] <= row["p99_ms"]
        assert bool(row["offered_per_second"]) == (scenario == "server")


def test_a_budget_and_the_disclaimer(path):
    how = "bench", path, "--scenario", "server", "--qps", 2000, "--seconds", 0.01, "--budget"
    assert "not official MLPerf results" in ilc_(*how, "p99=1000s")
    assert "p99 is" in ilc_(*how, "p99=0us", status=1)
    assert "--qps goes with" in ilc_("bench", path, "--qps", 5, status=1)
    assert "lower --seconds" in ilc_("bench", path, "--scenario", "server", "--qps", 10**6, status=1)


def test_a_failure_ends_the_run(path, monkeypatch):
    calls = count()

    def failing(batcher, feeds):
        if next(calls) > 5:
            raise DeviceError("the GPU has failed")

    monkeypatch.setattr("ilc.measure.scenarios.take_turn", lambda *_, **__: [1e-3])
    monkeypatch.setattr(ilc.Batcher, "run", failing)
    assert "the GPU has failed" in ilc_("bench", path, "--scenario", "offline", "--seconds", 0.1, status=1)


def test_a_decoder_gets_the_times_of_its_tokens():
    path = compile_decoder(build(Form()), verify=False).path
    how = "--scenario", "server", "--seconds", 0.05, "--prompt-tokens", 8, "--max-tokens", 4, "--json"
    (row,) = json.loads(ilc_("bench", path, *how))["scenarios"]
    assert 0 < row["ttft_p99_ms"] < row["p99_ms"] and 0 < row["tpot_p99_ms"] < row["p99_ms"]
    assert row["tokens_per_second"] == 4 * row["requests_per_second"]
