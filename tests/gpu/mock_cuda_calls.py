"""The runner on the real onnxruntime-gpu. The mock makes copies, so these models only copy. test_cuda.py runs this."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from onnxruntime import OrtValue

import ilc
from ilc.runtime.errors import DeviceError, InputError, MachineError, OptionError
from ilc.runtime.generation.requests import STEP_TOKENS
from ilc.runtime.gpu import ort_calls
from tests.building import i64, ilc_
from tests.decoders import Form, build, compile_decoder
from tests.gpu.mock_cuda import library, setting, variable


def loaded(g, **options):
    return ilc.load(ilc.compile(g.model(), "cuda", verify=False).path, **options)


def copying(g):
    x = g.input("x", g.rand(2, 6), ["batch", 6])
    g.output(g.Reshape(x, i64([-1, 3]), out="y"), g.Shape(x, out="shape"))
    return g


def on_gpu(x, device=0):
    return OrtValue.ortvalue_from_numpy(x, "cuda", device)


def in_a_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("move", [np.asfortranarray, on_gpu])
def test_each_call_keeps_its_own_answer(g, graphs, move):
    model, before = loaded(copying(g), cuda_graphs=graphs), variable("captures").value
    samples = [g.rand(batch, 6) for batch in (2, 2, 0, *range(3, 12), 2, 11, 3)]
    for x, found in zip(samples, [model.run({"x": move(x)}) for x in samples], strict=True):
        assert all(y.device_name() == "cuda" if move is on_gpu else type(y) is np.ndarray for y in found.values())
        np.testing.assert_array_equal(np.asarray(found["y"]), x.reshape(-1, 3), strict=True)
        assert np.asarray(found["shape"]).tolist() == list(x.shape)
    assert variable("captures").value - before == 8 * graphs


def test_a_graph_is_captured_once_whichever_thread_calls(g):
    model, before = loaded(copying(g), cuda_graphs=True), variable("captures").value
    for x in [g.rand(2, 6) for _ in range(4)]:
        np.testing.assert_array_equal(in_a_new_thread(model.run, {"x": x})["y"], x.reshape(-1, 3))
    assert variable("captures").value - before == 1


def test_a_replay_does_not_overwrite_an_output_that_was_lent(g):
    """A graph's intermediate tensors are free memory to the session, which it would hand out to a plain call."""
    column = g.Transpose(g.input("x", g.rand(1, 4, 1), list("abc")), perm=[1, 0, 2])  # here, a mere copy
    g.output(g.Concat(column, g.Relu(column), axis=1, out="y"))
    model = loaded(g, cuda_graphs=True)
    captured = [{"x": on_gpu(g.rand(1, size, 1))} for size in range(1000, 1008)]
    for feeds in captured:
        model.run(feeds)
    lent = [model.run({"x": on_gpu(g.rand(1, 10, 1))})["y"] for _ in range(16)]
    for y in lent:
        y.update_inplace(np.ones(y.shape(), np.float32))
    for feeds in captured:
        model.run(feeds)
    np.testing.assert_array_equal([y.numpy() for y in lent], 1)


def test_a_graph_is_not_replayed_with_other_values_for_what_the_cpu_reads(g):
    x, limit = g.input("x", g.rand(4, 4)), g.input("axis", i64(0))
    g.output(g.CumSum(x, limit), g.Reshape(x, i64([16]), out="y"))
    model, before = loaded(g, cuda_graphs=True), variable("captures").value
    for axis in (0, 1, 0, 1):
        model.run({"x": g.feeds["x"], "axis": i64(axis)})
    assert variable("captures").value - before == 2


@pytest.mark.parametrize(
    ("need", "build"),
    [
        ("the same work in every call", lambda g, x: g.Add(x, g.RandomNormalLike(x))),
        ("the same work in every call", lambda g, x: g.ReduceSum(g.NonZero(x))),
        ("copies nothing between", lambda g, x: g.Mul(g.Relu(x), g.Cast(g.Size(x), to=1))),
    ],
)
def test_what_cannot_be_replayed_is_refused(g, need, build):
    g.output(build(g, g.given(g.rand(4), ["n"])))
    with pytest.raises(OptionError, match=f"cuda_graphs needs .*{need}"):
        loaded(g, cuda_graphs=True)


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("lends", [False, True])
def test_a_new_thread_uses_the_models_device_and_keeps_its_own(g, graphs, lends):
    model, used = loaded(copying(g), device=1, cuda_graphs=graphs), (ctypes.c_int * 2).in_dll(library(), "used")
    x = on_gpu(g.feeds["x"], 1) if lends else g.feeds["x"]

    def call():
        used[:] = 0, 0
        model.run({"x": x})
        library().cudaGetDevice(ctypes.byref(current := ctypes.c_int()))
        return used[0], bool(used[1]), current.value

    assert in_a_new_thread(call) == (0, True, 0)


def test_a_tensor_is_exported_with_its_gpu_current(g):
    """PyTorch insists on that."""
    value, current = on_gpu(copying(g).feeds["x"], 1), ctypes.c_int()

    def export(**options):
        library().cudaGetDevice(ctypes.byref(current))
        return value.__dlpack__(**options)

    x = SimpleNamespace(__dlpack__=export, __dlpack_device__=value.__dlpack_device__)
    in_a_new_thread(loaded(g, device=1).run, {"x": x})
    assert current.value == 1


def test_graphs_are_refused_where_a_replay_reads_freed_memory(g, monkeypatch):
    path = ilc.compile(copying(g).model(), "cuda", verify=False).path
    monkeypatch.setattr("onnxruntime.__version__", "1.26.0")
    with pytest.raises(OptionError, match=r"cuda_graphs needs onnxruntime-gpu 1\.32"):
        ilc.load(path, cuda_graphs=True)


def test_a_tensor_on_another_gpu_is_refused(g):
    with pytest.raises(InputError, match="it is on GPU 1, and the model is on GPU 0"):
        loaded(copying(g)).run({"x": on_gpu(g.feeds["x"], 1)})
    with pytest.raises(MachineError, match="GPU of index 2"):
        loaded(g, device=2)


@pytest.mark.parametrize("graphs", [False, True])
def test_a_failure_of_the_device_is_not_the_callers(g, graphs):
    g.output(g.Relu(g.Add(g.input("x", g.rand(2, 6), ["batch", 6]), g.rand(6))))
    model = loaded(g, cuda_graphs=graphs)
    with setting("launch_error", 700), pytest.raises(DeviceError, match="CUDA error cudaErrorOfTheMock"):
        model.run(g.feeds)
    with setting("malloc_error", 2):
        with pytest.raises(DeviceError, match="Failed to allocate memory"):
            model.run({"x": g.rand(10**5, 6)})
        with pytest.raises(DeviceError, match="Failed to allocate memory"):
            loaded(g)
    library().cudaGetLastError()


def test_an_input_that_a_kernel_refuses_is_the_callers(g):
    g.output(g.Reshape(g.input("x", g.rand(6)), g.input("sizes", i64([2, 3]))))
    with pytest.raises(InputError, match="cannot be reshaped"):
        loaded(g).run({"x": g.feeds["x"], "sizes": i64([2, 4])})


def test_a_driver_for_cuda_12_is_told_which_release_it_can_run(g):
    path = ilc.compile(copying(g).model(), "cuda", verify=False).path
    with setting("driver_version", 12080):
        with pytest.raises(
            MachineError, match=r"a driver for CUDA 13, or .*'onnxruntime-gpu\[cuda,cudnn\]==1\.26\.\*'"
        ):
            ilc.load(path)
        assert "==1.26.*" in ilc_("targets")


@pytest.mark.parametrize("graphs", [False, True])
def test_closing_frees_the_gpus_memory(g, graphs):
    gc.collect()
    before = variable("allocations").value
    with loaded(copying(g), cuda_graphs=graphs) as model:
        model.run(g.feeds)
        assert variable("allocations").value > before
    gc.collect()
    assert variable("allocations").value == before


@pytest.mark.parametrize("target", ["cuda", "cuda-fp16"])
def test_a_kv_cache_stays_on_the_gpu_between_calls(target):
    model = ilc.load(compile_decoder(build(Form()), target, verify=False).path)
    with patch.object(ort_calls, "binding_for", side_effect=ort_calls.binding_for) as bind:
        assert len(model.run({"input_ids": np.arange(140) % 50})["logits"]) == 140
    _, second = (call.args[1] for call in bind.call_args_list)
    assert {(x.device_name(), x.shape()[2]) for name, x in second.items() if "past" in name} == {("cuda", STEP_TOKENS)}
