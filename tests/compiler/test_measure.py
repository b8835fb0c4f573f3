"""Benchmarks and profiles. Nothing here depends on the machine's speed: planted delays are far above all else."""

import json
import time
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import ilc
from ilc.measure import layers, timing
from ilc.measure.budgets import parse_budget
from ilc.measure.ceilings import Ceilings
from ilc.measure.kernels import Kernel, against_ceilings
from ilc.measure.verdict import draw_verdict
from tests.building import assert_same, compiled, i64, ilc_
from tests.targets.test_control_flow import body

HOSTILE = '</td><script>alert("x")</script>[bold]\\'
CEILINGS = Ceilings({"fp32": 1e11, "int16": 2 * 1e11, "int8": 4e11}, {2**15: 1e11, 2**29: 1e10})


@pytest.fixture(autouse=True)
def _known_ceilings(monkeypatch, request):
    if request.node.name != "test_the_page_and_the_trace":
        monkeypatch.setattr(layers, "measure_ceilings", lambda threads: CEILINGS)


@pytest.fixture
def small(g):
    x = g.input("x", g.rand(2, 32), ["batch", 32])
    g.output(g.Softmax(g.MatMul(x, g.rand(32, 48), name=HOSTILE), out="y"), dims=["batch", 48])
    g.save()


@pytest.mark.parametrize("target", ["cpu", "wasm", "ort-cpu", None])
def test_a_sleep_is_charged_to_the_host_and_a_product_is_counted(g, small, target):
    def slowly(feeds):
        time.sleep(0.02)
        return feeds

    path = ilc.compile("model.onnx", target).path if target else "model.onnx"
    found = ilc.profile(path, g.feeds, preprocess=slowly, postprocess=len, seconds=0.05)
    assert list(found.layers_ms) == ["compute", "runtime", "host"] and min(found.layers_ms.values()) >= 0
    assert found.layers_ms["host"] > found.host_ms["preprocess"] >= 20 > found.host_ms["postprocess"] > 0
    assert found.verdict.bound == "host" and "Preprocessing takes" in str(found) and not found.verdict.batching_helps
    (product,) = (kernel for kernel in found.kernels if HOSTILE in kernel.nodes[0])
    assert (product.operations, product.bytes, product.precision) == (
        2 * 2 * 32 * 48,
        4 * (32 * 48 + 2 * 32 + 2 * 48),
        "fp32",
    )
    assert sum(kernel.ms for kernel in found.kernels) == pytest.approx(found.layers_ms["compute"])


@pytest.mark.parametrize("target", ["cpu", "wasm", "ort-cpu"])
def test_a_slowed_kernel_is_charged_to_compute(g, target):
    x, slow = g.given(g.rand(4, 16)), g.given(g.rand(400, 400))
    step = body(g, lambda i, on, y: [on, g.Tanh(g.MatMul(y, slow, name="slow"))], i=7, on=9, y=1)
    g.output(g.MatMul(x, g.rand(16, 16)), g.Loop(i64(8), np.array(True), slow, body=step))
    model = compiled(g, target, threads=1)
    before = model.run(g.feeds)
    found = ilc.profile(model, g.feeds, seconds=0.05)
    assert "slow" in max(found.kernels, key=lambda kernel: kernel.ms).nodes
    assert found.layers_ms["compute"] > found.layers_ms["runtime"] + found.layers_ms["host"]
    assert max(found.kernels, key=lambda kernel: kernel.ms).operations == 8 * 2 * 400**3
    assert found.verdict.bound == "compute" and found.verdict.batching_helps is None
    assert_same(model.run(g.feeds), before)


def test_a_table_is_charged_for_the_rows_that_are_read(g):
    g.output(g.Gather(g.rand(5000, 64), g.given(i64([[1, 2, 3]]), ["n", "t"])))
    found = ilc.profile(compiled(g), dims={"t": 10}, seconds=0.01)
    assert found.shapes == {"x0": [1, 10]} and sum(kernel.weight_bytes for kernel in found.kernels) == 10 * 64 * 4


@pytest.mark.parametrize(
    ("kernel", "overhead", "bound", "share"),
    [
        (Kernel("a", ["a"], 20, "fp32", 10**9, 2**15, 0), 1, "compute", 0.5),
        (Kernel("a", ["a"], 20, "int8", 10**9, 2**15, 0), 1, "compute", 0.125),
        (Kernel("a", ["a"], 125, "fp32", 10**9, 10**9, 10**9), 1, "memory", 0.8),
        (Kernel("a", ["a"], 20, "fp32", 10**9, 2**15, 0), 30, "overhead", 0.5),
        (Kernel("a", ["a"], 20), 1, "kernels", None),
    ],
)
def test_verdicts(kernel, overhead, bound, share):
    (judged,) = kernels = against_ceilings([kernel], CEILINGS)
    batches = [{"batch": 1, "p50_ms": 3}, {"batch": 8, "p50_ms": 8}]
    host = {"preprocess": 0, "binding": overhead, "postprocess": 0}
    verdict = draw_verdict("cpu", {"compute": kernel.ms, "runtime": 0, "host": overhead}, host, kernels, batches)
    assert (verdict.bound, verdict.batching_gain, verdict.batching_helps) == (bound, 3, True)
    assert (judged.ceiling_share, verdict.port_gain) == (pytest.approx(share), overhead / (overhead + kernel.ms))


@pytest.mark.posix
def test_the_page_and_the_trace(small):
    ilc.compile("model.onnx", output="<b>.ilc")
    found = json.loads(ilc_("profile", "<b>.ilc", "--json", "--seconds", 0.05, "--html", "a.html", "--trace", "a.json"))
    assert min(found["ceilings"]["operations_per_second"].values()) > 0 and [row["batch"] for row in found["batches"]][
        :2
    ] == [1, 2]
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, attrs: tags.extend([tag, *dict(attrs)]), texts.append
    parser.feed(Path("a.html").read_text())
    assert tags.count("svg") == 3 and not {"script", "b", "src", "href"} & set(tags) and HOSTILE in texts
    whole, *spans = json.loads(Path("a.json").read_text())["traceEvents"]
    for layer, ms in found["layers_ms"].items():
        assert sum(span["dur"] for span in spans if span["cat"] == layer) == pytest.approx(ms * 1e3)
    assert spans[-1]["ts"] + spans[-1]["dur"] == pytest.approx(whole["dur"])


def test_bench(small):
    ilc.compile("model.onnx", output="a.ilc")
    quick = ["bench", "a.ilc", "--baseline", "model.onnx", "--seconds", 0.01, "--rounds", 2]
    found = json.loads(
        ilc_(*quick, "--batch", "1,4", "--threads", 1, "--budget", "p99=10 s", "--json", "--html", "a.html")
    )
    assert [(row["path"], row["shapes"]["x"][0]) for row in found["warm"]] == [
        (p, n) for n in (1, 4) for p in ("model.onnx", "a.ilc")
    ]
    for row in found["warm"][1::2]:
        assert 0 < row["p50_ms"] <= row["p90_ms"] <= row["p99_ms"] and row["calls"] >= 100
        assert row["speed"]["low"] <= row["speed"]["median"] <= row["speed"]["high"]
    assert all(row["import_ms"] > 0 and row["peak_mb"] > 1 for row in found["cold"]) and len(found["cold"]) == 4
    assert [each["met"] for each in found["budgets"]] == [True, True] and "Benchmark" in Path("a.html").read_text()
    message = ilc_(*quick, "--no-cold", "--threads", "1,2", "--budget", "p50=0.001us", status=1)
    assert message.count("a.ilc") == 2 and "model.onnx" not in message


def test_contenders_take_turns():
    order = []
    assert timing.alternate([lambda: order.append("a") or 1, lambda: order.append("b") or 2], 3) == [[1] * 3, [2] * 3]
    assert "".join(order) == "ababab" and str(timing.ratio([2, 6, 8], [2, 2, 2])) == "3.00x (2.00 to 3.50)"


def test_budgets_as_people_type_them():
    texts = ("p99=20ms", "P99 = 0.02 s", "p99=20000µs", "memory=.02GB", "throughput=20/s")
    assert [parse_budget(text).limit for text in texts] == [20] * 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench model.onnx --budget p99=20", "needs one of the units"),
        ("bench model.onnx --budget p95=20ms", "the figures are p50"),
        ("bench model.onnx --budget cold=1s --no-cold --seconds 0.01", "not measured"),
        ("bench model.onnx --dim length=3", "no dynamic dimension 'length'"),
        ("bench model.onnx --html model.onnx", "give another name"),
        ("profile missing.onnx", "cannot load missing.onnx"),
        ("profile model.onnx wrong.npz", "expected float32[batch, 32]"),
    ],
)
def test_wrong_commands(small, arguments, message):
    np.savez("wrong.npz", x=np.zeros((2, 3)))
    assert message in ilc_(*arguments.split(), status=1)


@pytest.mark.linux
def test_an_artifact_from_before_the_timers_says_so():
    with pytest.raises(ilc.Error, match="compile it again"):
        ilc.profile(Path(__file__).parents[1] / "runtime/released/format-1.cpu.ilc")


def test_every_kernel_has_a_ceiling_and_none_is_over_it(g):
    """With two formats, a loop, and sizes that depend on data."""
    x = g.input("x", g.rand(40, 64), ["rows", 64])
    kept = g.Compress(x, g.Greater(g.ReduceSum(x, np.array([1]), keepdims=0), np.float32(0)), axis=0)
    hidden = g.Softmax(g.MatMul(kept, g.rand(64, 256, scale=0.1), name="wide"))
    g.output(g.MatMul(g.Transpose(hidden), hidden))
    g.output(g.RNN(g.Unsqueeze(x, np.array([1])), *(g.rand(1, 64, 64, scale=0.1) for _ in "wr"), hidden_size=64))
    found = ilc.profile(ilc.compile(g.model(), "cpu-int16").path, g.feeds, seconds=0.05)
    wide = next(each for each in found.kernels if "wide" in each.nodes and each.kind.endswith("product"))
    assert wide.operations == 2 * (g.feeds["x"].sum(1) > 0).sum() * 64 * 256
    assert [each for each in found.kernels if not each.limit or (each.ceiling_share or 0) > 1 + 1e-9] == []
    found.save_html("report.html")
    assert all(f"{name} from cache" in Path("report.html").read_text() for name in ("fp32", wide.precision))
