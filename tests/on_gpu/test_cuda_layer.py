"""Memory, streams, events, CUDA graphs and DLPack on a real GPU. It needs numpy, cuda-python, and CuPy or PyTorch."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import numpy as np
import pytest

import ilc
from ilc.measure.meters import meter_of
from ilc.runtime import self_check
from ilc.runtime.gpu import cuda
from ilc.runtime.model import parts_of
from ilc.writing import self_check_entry
from tests.building import write_in_format_1
from tests.on_gpu import players

WIDTH = 1000
ON_A_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "torch")]


def rows(count, seed=0):
    return np.random.default_rng(seed).integers(-99, 99, (count, WIDTH)).astype(np.float32)


def write_artifact(expected=lambda x: 2 * x + 1):
    record, data = self_check_entry({"x": rows(1)}, {"y": self_check.Expected((1, WIDTH), expected(rows(1)), 1e-3)})
    entries = {"model.engine": np.ones(8, np.uint8), self_check.ENTRY: data}
    x, y = ({"name": name, "dtype": "float32", "shape": ["n", WIDTH], "optional": False} for name in "xy")
    manifest = {
        **{key: {} for key in ("precision", "source", "options", "tools")},
        "target": "trt",
        "runtime": "tensorrt",
        "inputs": [x],
        "outputs": [y],
        "details": {},
        "dimensions": {"n": {"min": 1, "typical": 8, "max": 1000}},
        "requires": {"gpus": ["sm50+"], "packages": [f"tensorrt=={players.VERSION}"]},
    }
    write_in_format_1("model.ilc", manifest | {"self_check": record}, entries)


@pytest.fixture(params=[*ON_A_GPU, "rehearsal"])
def trt(request, monkeypatch, _needs_a_gpu_if_marked):
    if request.param == "rehearsal":
        player = players.Rehearsal(import_module("tests.gpu.standins.cuda"))
        monkeypatch.setitem(sys.modules, "cuda.bindings.runtime", player.cuda)
        monkeypatch.setitem(sys.modules, "cuda.bindings.driver", player.cuda.driver)
    else:
        player = {"cupy": players.CuPy, "torch": players.PyTorch}[request.param](pytest.importorskip(request.param))
    monkeypatch.setitem(sys.modules, "tensorrt", players.as_tensorrt(player))
    write_artifact()
    yield sys.modules["tensorrt"]
    gc.collect()


@pytest.mark.parametrize("graphs", [False, True])
def test_host_arrays_and_cuda_graphs(trt, graphs):
    with ilc.load("model.ilc", cuda_graphs=graphs, self_check=False) as model:
        for seed, count in enumerate([8] * 5 + [1000] * 5):
            np.testing.assert_array_equal(model.run({"x": (x := rows(count, seed))})["y"], 2 * x + 1)
    assert trt.executions == (4 if graphs else 10), "each shape runs once, is captured once, and is then replayed"


def test_the_self_check(trt):
    ilc.load("model.ilc").close()
    write_artifact(lambda x: 3 * x)
    with pytest.raises(ilc.Error, match="fails its self-check"):
        ilc.load("model.ilc")


@pytest.mark.parametrize(("protocol", "stream"), [("dlpack", "default"), ("dlpack", "side"), ("interface", "default")])
def test_gpu_tensors_wait_for_their_writers_and_their_readers(trt, protocol, stream):
    with ilc.load("model.ilc") as model, players.on_stream(trt.player, stream):
        samples = [rows(8, seed) for seed in range(6)]
        # Each output is let go of while its reader is still queued, and its memory is wanted for the next call.
        results = [trt.player.receive(model.run({"x": trt.player.send(x, protocol)})["y"], protocol) for x in samples]
        for x, result in zip(samples, results, strict=True):
            np.testing.assert_array_equal(result(), 2 * x + 1)


def test_an_output_goes_straight_into_another_call(trt):
    with ilc.load("model.ilc") as model:
        y = model.run({"x": model.run({"x": trt.player.send(x := rows(3), "dlpack")})["y"]})["y"]
    np.testing.assert_array_equal(y.numpy(), 4 * x + 3)


def test_an_output_allocator(trt):
    trt.is_data_dependent = True
    with ilc.load("model.ilc") as model:
        for x in map(rows, (2, 500, 2)):
            np.testing.assert_array_equal(model.run({"x": x})["y"], 2 * x + 1)
            np.testing.assert_array_equal(model.run({"x": trt.player.send(x, "dlpack")})["y"].numpy(), 2 * x + 1)


def test_many_new_threads(trt):
    samples = [rows(1 + seed // 16, seed) for seed in range(128)]
    with ilc.load("model.ilc", contexts=4) as model, ThreadPoolExecutor(8) as pool:
        for x, found in zip(samples, pool.map(lambda x: model.run({"x": x}), samples), strict=True):
            np.testing.assert_array_equal(found["y"], 2 * x + 1)


def test_events_time_the_engine(trt):
    with ilc.load("model.ilc") as model, meter_of(*parts_of(model)[::2])() as read:
        model.run({"x": rows(1000)})
        reading = read()
    assert 0 < sum(reading.kernels.values()) < reading.inside


@pytest.mark.parametrize("trt", ON_A_GPU, indirect=True)
def test_closing_frees_the_memory(trt):
    free = []
    for _ in range(12):
        with ilc.load("model.ilc") as model:
            for _ in range(3):
                model.run({"x": rows(1000)})
        free.append(cuda.call("cudaMemGetInfo"))
    assert free[-1] >= free[1] - players.SCRATCH
