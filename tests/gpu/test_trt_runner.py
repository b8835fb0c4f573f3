import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import tensorrt_rtx

import ilc
from ilc.runtime import artifact
from ilc.runtime.gpu import dlpack
from ilc.runtime.manifest import flattened
from tests.building import assert_same, f32, i64, ilc_, reference, resized_feeds, write_in_format_1
from tests.gpu.models import perceptron
from tests.gpu.standins.cuda import DeviceArray, DLPackArray, Status, view
from tests.gpu.standins.tensorrt import Plan, key_of


@pytest.fixture
def trt(g, machine):
    """A machine with TensorRT 11, on which model.ilc has been built."""
    library, built = machine("tensorrt"), ilc.compile(perceptron(g).model(), "trt", "model.ilc", self_check=False)
    assert built.manifest["verification"]["status"] == "verified"
    assert library.cuda.live == {}
    library.cuda.calls.clear()
    library.cuda.contexts.clear()
    library.contexts.clear()
    library.executions = 0
    return library


def test_buffers_are_reused_and_repeated_shapes_are_replayed(g, trt):
    with ilc.load("model.ilc") as model:
        samples = [resized_feeds(g, batch=batch) for batch in (8, 8, 8, 8, 2, 8, 8, 8)]
        results = list(map(model.run, samples))
        assert (trt.cuda.calls["cudaMalloc"], trt.cuda.calls["cudaHostAlloc"]) == (3, 2), "one is for activations"
        assert (trt.cuda.calls["cudaGraphInstantiate"], trt.cuda.calls["cudaGraphLaunch"], trt.executions) == (2, 5, 5)
        samples.append({"x": np.asfortranarray(g.rand(32, 16))})
        results.append(model.run(samples[-1]))
    for feeds, found in zip(samples, results, strict=True):
        assert_same(found, reference(g.model(), feeds))
    assert trt.cuda.live == {}


def test_a_profile_takes_the_engines_time_from_events_and_its_shares_from_the_profiler(g, trt):
    trt.layer_times = {"first": 1, "second": 3}
    found = ilc.profile("model.ilc", g.feeds, seconds=0.1)
    assert trt.cuda.calls["cudaEventElapsedTime"] and trt.cuda.calls["cudaGraphLaunch"] and not found.ceilings
    shares = {kernel.nodes[0]: kernel.ms / found.layers_ms["compute"] for kernel in found.kernels}
    assert shares == pytest.approx({"first": 0.25, "second": 0.75}) and min(found.layers_ms.values()) > 0
    gc.collect()
    assert trt.cuda.live == {}


@pytest.mark.parametrize("cause", ["switched off", "capture fails"])
def test_without_graphs(g, trt, cause):
    trt.cuda.failing["cudaStreamEndCapture"] = Status.cudaErrorStreamCaptureInvalidated
    model = ilc.load("model.ilc", cuda_graphs=cause != "switched off")
    for _ in range(4):
        assert_same(model.run(feeds := resized_feeds(g, batch=3)), reference(g.model(), feeds))
    assert trt.cuda.calls["cudaStreamBeginCapture"] == (cause == "capture fails")
    assert not trt.cuda.calls["cudaGraphLaunch"]


def test_rtx_captures_its_own_graphs(g, machine):
    path = ilc.compile(perceptron(g).model(), "trt", gpu="sm89").path
    rtx = machine("tensorrt-rtx")
    model = ilc.load(path)
    for _ in range(3):
        assert_same(model.run(g.feeds), reference(g.model(), g.feeds))
    assert rtx.configs[-1].cuda_graph_strategy == tensorrt_rtx.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
    assert not rtx.cuda.calls["cudaStreamBeginCapture"]


def test_a_released_rtx_engine_is_given_its_memory(g, machine):
    """Those require user allocation, and their manifests have no profiles and no self-check."""
    built = artifact.read(ilc.compile(perceptron(g).model(), "trt", self_check=False).path)
    del built.details["profiles"], built.manifest.options["profile"]
    write_in_format_1("released.ilc", flattened(built.manifest), built.entries)
    rtx = machine("tensorrt-rtx")
    assert rtx.plans[key_of(built.entries["model.engine"])].requires_user_allocation
    assert_same(ilc.load("released.ilc").run(g.feeds), reference(g.model(), g.feeds))
    assert "self-check" not in ilc_("inspect", "released.ilc")


def test_only_the_first_load_of_an_rtx_engine_compiles(g, machine):
    path, folder = ilc.compile(perceptron(g).model(), "trt").path, Path(os.environ["ILC_CACHE_DIR"])
    rtx = machine("tensorrt-rtx")

    def compilations(**options):
        before = rtx.compilations
        with ilc.load(path, **options) as model:
            assert_same(model.run(g.feeds), reference(g.model(), g.feeds))
        return rtx.compilations - before

    # For any shape, for the self-check's, and for the call's.
    assert [compilations(), compilations(), compilations(runtime_cache=False)] == [3, 0, 3]
    assert [compilations(runtime_cache="kernels"), compilations(runtime_cache="kernels")] == [3, 0]
    next(folder.glob("*.rtx")).write_bytes(bytes(9999))
    assert [compilations(), compilations()] == [3, 0]
    rtx.cuda.name = "Other GPU"
    assert compilations() == 3
    with pytest.warns(UserWarning, match="compiled again at the next load.*ILC_CACHE_DIR") as caught:
        assert compilations(runtime_cache=path) == 3
    assert len(caught) == 1


def test_a_model_that_is_dropped_saves_its_kernels_and_frees_its_memory(g, machine):
    path, rtx = ilc.compile(perceptron(g).model(), "trt").path, machine("tensorrt-rtx")
    for _ in range(2):
        before = rtx.compilations
        ilc.load(path).run(g.feeds)
        assert rtx.cuda.live == {}
    assert rtx.compilations == before


@pytest.mark.parametrize("package", ["tensorrt", "tensorrt-rtx"])
def test_each_call_takes_its_narrowest_profile(g, machine, package):
    trt, used = machine(package), []
    perceptron(g).save()
    flags = ("--profile", "batch=1:4:16", "--profile", "batch=1", "--profile", "batch = 9:16:24 ,")
    assert "batch=1:1:1" in ilc_("compile", "model.onnx", "-t", "trt", "-o", "model.ilc", *flags)
    model = ilc.load("model.ilc")
    trt.on_execute = lambda context: used.append(context.active_optimization_profile)
    for batch in (1, 2, 8, 16, 17, 25, 32):
        assert_same(model.run(feeds := resized_feeds(g, batch=batch)), reference(g.model(), feeds))
    assert used == [2, 1, 1, 3, 3, 0, 0]
    # A new engine keeps them, and each is checked.
    assert ilc_("build", "model.ilc").count("batch=") >= 4
    shapes = artifact.read_manifest(Path("model.ilc"))["verification"]["engine"]["shapes"]
    assert [each["x"][0] for each in shapes] == [8, 4, 1, 16]


@pytest.mark.parametrize("package", ["tensorrt", "tensorrt-rtx"])
def test_calls_that_overlap_run_on_separate_contexts(g, machine, package):
    trt, path = machine(package), ilc.compile(perceptron(g).model(), "trt").path
    trt.contexts.clear()
    model, samples = ilc.load(path, contexts=3, cuda_graphs=False), [resized_feeds(g, batch=n) for n in range(1, 13)]
    model.run(g.feeds)
    assert len(trt.contexts) == 1
    meeting = threading.Barrier(3, timeout=60)
    trt.on_execute = lambda context: meeting.wait()
    with ThreadPoolExecutor(6) as pool:
        for feeds, found in zip(samples[:6], pool.map(model.run, samples[:6]), strict=True):
            assert_same(found, reference(g.model(), feeds))
    assert len({(each.memory, *each.streams) for each in trt.contexts}) == len(trt.contexts) == 3
    model.close()
    assert trt.cuda.live == {}


def test_calls_take_turns_where_a_further_context_has_no_room(g, trt):
    model, entered, refused = ilc.load("model.ilc", cuda_graphs=False), threading.Event(), threading.Event()
    wanted = model.run(g.feeds)
    trt.cuda.room = 0
    trt.on_execute = lambda context: (entered.set(), refused.wait(60))
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(model.run, g.feeds)
        assert entered.wait(60)
        second = pool.submit(model.run, g.feeds)
        while len(trt.contexts) < 2:
            assert not second.done()
        refused.set()
        assert_same(first.result(), wanted)
        assert_same(second.result(), wanted)
    assert not trt.contexts[1].memory


def test_closing_waits_for_the_calls_that_are_running(g, trt):
    model, entered, may_end = ilc.load("model.ilc"), threading.Event(), threading.Event()
    trt.on_execute = lambda context: (entered.set(), may_end.wait(60))
    with ThreadPoolExecutor(2) as pool:
        call = pool.submit(model.run, g.feeds)
        assert entered.wait(60)
        closing = pool.submit(model.close)
        may_end.set()
        assert_same(call.result(), reference(g.model(), g.feeds))
        closing.result()
    assert trt.cuda.live == {}


@pytest.mark.parametrize("kind", [DeviceArray, DLPackArray])
def test_gpu_tensors_pass_with_no_copy(g, trt, kind):
    model, wanted, cuda = ilc.load("model.ilc", cuda_graphs=False), reference(g.model(), g.feeds)["y"], trt.cuda
    # Nothing but the runner's own waiting finishes the writing of this input.
    theirs = cuda.cudaStreamCreateWithFlags(cuda.cudaStreamNonBlocking)[1]
    first = model.run({"x": kind(cuda, g.feeds["x"], stream=theirs)})["y"]
    second = model.run({"x": kind(cuda, -g.feeds["x"])})["y"]
    assert not cuda.calls["cudaMemcpyAsync"]
    interface = first.__cuda_array_interface__
    np.testing.assert_array_equal(view(interface["data"][0], interface["shape"], interface["typestr"]), wanted)
    assert first.address != second.address
    model.close()
    np.testing.assert_array_equal(first.numpy(), wanted)
    del first, second
    cuda.cudaStreamDestroy(theirs)
    assert cuda.live == {}


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("stream", ["legacy", "blocking", "non-blocking"])
def test_an_outputs_memory_is_written_again_only_after_its_readers(g, trt, stream, graphs):
    model, wanted = ilc.load("model.ilc", cuda_graphs=graphs), reference(g.model(), g.feeds)["y"]
    cuda, seen = trt.cuda, []
    make = cuda.cudaStreamCreateWithFlags
    reader = 1 if stream == "legacy" else make(cuda.cudaStreamNonBlocking * (stream == "non-blocking"))[1]
    unrelated, finished = make(cuda.cudaStreamNonBlocking)[1], []
    # Their own stream is non-blocking, so that waiting for an input does not wait for the reader too.
    first, second = (DeviceArray(cuda, x, stream=make(1)[1]) for x in (g.feeds["x"], -g.feeds["x"]))
    capsule = model.run({"x": first})["y"].__dlpack__(stream=reader)
    address = dlpack.read(capsule).address
    cuda.enqueue(reader, lambda: seen.append(view(address, wanted.shape, wanted.dtype).copy()))
    cuda.enqueue(unrelated, lambda: finished.append(True))
    del capsule
    again = model.run({"x": second})["y"]
    np.testing.assert_array_equal(seen, [wanted])
    if stream != "non-blocking":  # that one cannot be followed, so the memory is freed
        assert again.address == address and not finished, "it waited for the whole device"


def test_a_loop_on_gpu_tensors_replays_graphs(g, trt):
    model, x = ilc.load("model.ilc"), DeviceArray(trt.cuda, g.feeds["x"])
    for _ in range(10):
        y = model.run({"x": x})["y"]
    assert (trt.cuda.calls["cudaGraphInstantiate"], trt.cuda.calls["cudaGraphLaunch"]) == (1, 8)
    other = model.run({"x": DeviceArray(trt.cuda, -g.feeds["x"])})["y"]
    assert_same({"y": y.numpy()}, reference(g.model(), g.feeds))
    assert_same({"y": other.numpy()}, reference(g.model(), {"x": -g.feeds["x"]}))


def test_an_input_that_is_an_output(g, machine):
    g.output("x", dims=["batch", 16])
    path = ilc.compile(perceptron(g).model(), "trt", gpu="sm89").path
    machine("tensorrt-rtx")
    assert_same(ilc.load(path).run(g.feeds), reference(g.model(), g.feeds))


def test_float64_inputs_and_outputs(g, machine):
    x, other = g.input("x", g.rand(3, 4).astype(float), ["batch", 4]), g.input("other", g.rand(4))
    shift = g.const(g.rand(4).astype(float), g.input("shift", g.rand(4).astype(float)))
    g.output(g.Add(g.Exp(x), shift, out="y"), g.Neg(other, out="minus"))
    g.output("x", dims=["batch", 4])
    rtx, feeds = machine("tensorrt-rtx"), {name: g.feeds[name] for name in ("x", "other")}
    model, wanted = ilc.load(ilc.compile(g.model(), "trt-fp16").path), reference(g.model(), feeds)
    for found in (model.run(feeds), model.run(feeds | {"other": DeviceArray(rtx.cuda, feeds["other"])})):
        for name in ("x", "y"):
            assert found[name].dtype == np.float64
            np.testing.assert_allclose(found[name], wanted[name], atol=1e-5)
    with pytest.raises(ilc.Error, match=r"'x' .* is float64, so it must be a numpy array"):
        model.run(feeds | {"x": DeviceArray(rtx.cuda, feeds["x"])})


def test_awkward_gpu_tensors(g, trt):
    model, x, cuda = ilc.load("model.ilc"), g.feeds["x"], trt.cuda
    assert_same({"y": model.run({"x": DeviceArray(cuda, x, offset=4)})["y"].numpy()}, reference(g.model(), g.feeds))
    strided = DeviceArray(cuda, x)
    strided.strides = (4, 12)
    refused = [("contiguous", strided), ("float64", DeviceArray(cuda, x.astype(float)))]
    for message, value in refused + [("is on GPU 1", kind(cuda, x, device=1)) for kind in (DeviceArray, DLPackArray)]:
        with pytest.raises(ilc.Error, match=message):
            model.run({"x": value})
    on_second = ilc.load("model.ilc", device=1).run({"x": DLPackArray(cuda, x, device=1)})["y"]
    assert_same({"y": on_second.numpy()}, reference(g.model(), g.feeds))


def test_numpys_own_capsules_are_read():
    whole = np.zeros((4, 6), np.float16)
    for x in (whole, whole[1:, ::2], np.zeros((), bool), np.zeros((2, 0), np.uint8), np.zeros(3, np.int64)):
        found = dlpack.read(x.__dlpack__())
        assert (found.address, found.shape, found.dtype) == (x.ctypes.data, x.shape, x.dtype)
        assert x.flags.c_contiguous or found.strides == x.strides


def test_gpu_tensors_need_no_cuda_core(g, trt, monkeypatch):
    """It cannot be imported beside the cuda-bindings that PyTorch for CUDA 12 pins."""
    for name in ("cuda.core", "cuda.core.utils"):
        monkeypatch.setitem(sys.modules, name, None)
    y = ilc.load("model.ilc").run({"x": DLPackArray(trt.cuda, g.feeds["x"])})["y"]
    assert dlpack.read(y.__dlpack__(max_version=(1, 0))).address == y.address


def test_dlpack_both_ways_with_cuda_core_on_a_mock_driver():
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "libcuda.so.1", Path(__file__).with_name("driver.c")], check=True)
    program = """
import weakref
import numpy as np
from cuda.core import Buffer
from cuda.core.utils import StridedMemoryView
from ilc.runtime.gpu import dlpack

class Offer:
    def __init__(self, x):
        self.layout = dlpack.Layout(x.ctypes.data, x.shape, x.dtype, None)
    def __dlpack_device__(self):
        return dlpack.CUDA, 0
    def __dlpack__(self, **options):
        return dlpack.write(self.layout, 0, self)

for x in (np.zeros((2, 3), "f4"), np.zeros((), bool), np.zeros((0, 3), "i8"), np.zeros(3, "f2")):
    theirs = StridedMemoryView.from_dlpack(offer := Offer(x), -1)
    assert (theirs.shape, theirs.dtype, theirs.device_id, theirs.is_device_accessible) == (x.shape, x.dtype, 0, True)
    assert theirs.ptr == x.ctypes.data or not x.size
    memory = Buffer.from_handle(x.ctypes.data, max(x.nbytes, 1), owner=x)
    ours = dlpack.read(StridedMemoryView.from_buffer(memory, x.shape, dtype=x.dtype).__dlpack__())
    assert (ours.shape, ours.dtype) == (x.shape, x.dtype) and (ours.address == x.ctypes.data or not x.size)
alive = weakref.ref(offer)
del offer
assert alive()
del theirs
assert not alive()
print("exchanged")
"""
    environment = os.environ | {"LD_LIBRARY_PATH": os.getcwd()}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "exchanged\n"


@pytest.mark.parametrize("on_gpu", [False, True])
def test_sizes_that_depend_on_data(g, machine, on_gpu):
    x = g.input("x", f32([[0, 1], [2, 0]]), ["n", 2])
    g.output(g.NonZero(x, out="where"), g.Neg(x, out="negated"))
    # RTX cannot build NonZero, so the stand-in is told what this engine holds.
    deferred = artifact.read(ilc.compile(g.model(), "trt", defer=True).path)
    entries = {**deferred.entries, "model.engine": np.ones(8, np.uint8)}
    changes = {
        "entries": artifact.describe_entries(entries),
        "requires": {"gpus": ["sm89"], "packages": ["tensorrt==11.4.0.106"]},
    }
    write_in_format_1("model.ilc", flattened(deferred.manifest) | changes, entries)
    trt, profile = machine("tensorrt"), {"x": [(1, 2), (8, 2), (32, 2)]}
    g.save()
    trt.plans[key_of(entries["model.engine"])] = Plan(onnx.load("model.onnx"), [profile], False, set(), {"where"})
    model, samples = ilc.load("model.ilc"), [g.feeds["x"], np.ones((2, 2), "f4"), np.zeros((2, 2), "f4"), g.feeds["x"]]
    results = [model.run({"x": DeviceArray(trt.cuda, x) if on_gpu else x}) for x in samples]
    for x, found in zip(samples, results, strict=True):
        assert_same({name: y.numpy() if on_gpu else y for name, y in found.items()}, reference(g.model(), {"x": x}))
    assert not trt.cuda.calls["cudaStreamBeginCapture"]


def test_inputs_that_decide_shapes_and_inputs_with_defaults(g, machine):
    shift = g.const(g.rand(12), g.input("shift", g.rand(12)))
    g.output(g.Reshape(g.Add(g.input("x", g.rand(12)), shift), g.input("shape", i64([3, 4]))))
    machine("tensorrt")
    with pytest.raises(ilc.Error, match="--values shape=1x1:64x64:512x512"):
        ilc.compile(g.model(), "trt", verify=False)
    g.save()
    ilc_("compile", "model.onnx", "-t", "trt", "--values", "shape=3x4:3x4:3x4", "--no-verify", "-o", "model.ilc")
    model = ilc.load("model.ilc")
    for feeds in (g.feeds, g.feeds, {"x": g.feeds["x"], "shape": i64([2, 6])}):
        assert_same(model.run(feeds), reference(g.model(), feeds))
    with pytest.raises(ilc.Error, match="refuses these inputs: the shapes do not fit"):
        model.run(g.feeds | {"shape": i64([5, 5])})
    assert_same(model.run(g.feeds), reference(g.model(), g.feeds))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"count": 0}, "needs GPU 0"),
        (
            {"failing": {"cudaGetDeviceCount": Status.cudaErrorInsufficientDriver}, "driver_version": 0},
            "and its driver",
        ),
        ({"capability": 90}, r"a GPU of sm89, and this one is Test GPU \(sm90\)"),
        ({"name": "Other GPU"}, "the GPU model Test GPU"),
        ({"__version__": "11.5.0.1"}, "tensorrt==11.4.0.106, and this machine has 11.5.0.1"),
    ],
)
def test_the_machine_is_checked_before_tensorrt_is_touched(trt, change, message):
    vars(trt if "__version__" in change else trt.cuda).update(change)
    trt.runtimes.clear()
    with pytest.raises(ilc.Error, match=message):
        ilc.load("model.ilc")
    assert not trt.runtimes


def test_failures_are_reported_and_survived(g, trt):
    model = ilc.load("model.ilc")
    for name in ("cudaMalloc", "cudaMemcpyAsync", "cudaStreamSynchronize"):
        trt.cuda.failing = {name: Status.cudaErrorMemoryAllocation}
        with pytest.raises(ilc.Error, match=f"{name} gives cudaErrorMemoryAllocation: out of memory"):
            model.run(g.feeds)
    trt.cuda.failing, trt.failure = {}, "a kernel failed"
    with pytest.raises(ilc.Error, match="could not run: a kernel failed"):
        model.run(resized_feeds(g, batch=1))
    trt.failure = None
    assert_same(model.run(g.feeds), reference(g.model(), g.feeds))
    with pytest.raises(ilc.Error, match="batch from 1 to 32"):
        model.run(resized_feeds(g, batch=33))
    model.close()
    gc.collect()  # a traceback can hold one buffer
    assert trt.cuda.live == {}
    trt.plans.clear()
    with pytest.raises(ilc.Error, match=r"cannot load the engine.*magic tag"):
        ilc.load("model.ilc")


def test_a_call_from_a_new_thread_sets_its_device_and_puts_it_back(g, trt):
    model = ilc.load("model.ilc")
    model.run(g.feeds)  # so that the next call allocates nothing, which would start GPU 0 by itself

    def call(device):
        trt.cuda.thread.device = device
        return model.run(g.feeds), trt.cuda.thread.device

    for device in (None, 1):
        with ThreadPoolExecutor(1) as pool:
            found, after = pool.submit(call, device).result()
        assert_same(found, reference(g.model(), g.feeds))
        assert after == device


def test_threads_share_a_model_on_another_device(g, trt):
    model, samples = ilc.load("model.ilc", device=1), [resized_feeds(g, batch=1 + n // 4) for n in range(24)]
    with ThreadPoolExecutor(4) as pool:
        for feeds, found in zip(samples, pool.map(model.run, samples), strict=True):
            assert_same(found, reference(g.model(), feeds))
    del model
    assert (trt.cuda.thread.device, trt.cuda.contexts) == (None, {1}), "GPU 0 was touched"
    with pytest.raises(ilc.Error, match="does not run on a GPU"):
        ilc.load(ilc.compile(g.model(), "ort-cpu").path, device=1)
