import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ilc
from tests.building import assert_same, compiled, reference, resized_feeds


@pytest.fixture(params=["cpu", "ort-cpu"])
def model(request, encoder):
    with ilc.load(encoder.paths[request.param], threads=2) as loaded:
        yield loaded


def test_the_signature(model):
    assert model.inputs[0] == ilc.TensorSpec("ids", "int64", ("batch", "length"))
    assert model.outputs == (ilc.TensorSpec("y", "float32", ("batch", "length", 200)),)


@pytest.mark.parametrize("length", [3, 120])
def test_arrays_may_lie_anyhow_in_memory(model, encoder, length):
    feeds = resized_feeds(encoder.g, batch=4, length=length)
    expected = reference(encoder.g.model(), feeds)

    def misaligned(x):
        return np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape)

    for change in (
        np.asfortranarray,
        lambda x: np.repeat(x, 2, 1)[:, ::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.astype(x.dtype.newbyteorder()),
        misaligned,
    ):
        for _ in range(2):  # the second call skips the checks
            assert_same(model.run({name: change(x) for name, x in reversed(feeds.items())}), expected)


def test_outputs_belong_to_the_caller(model, encoder):
    first = model.run(encoder.feeds)
    model.run(resized_feeds(encoder.g, batch=2, length=7))
    assert_same(first, encoder.expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda ids, gain: {"idz": ids, "gain": gain},
            r"unknown input 'idz'; missing input 'ids'.*int64\[batch, length\]",
        ),
        (lambda ids, gain: [ids, gain], "in a dict"),
        (lambda ids, gain: {"ids": ids.astype(np.int32), "gain": gain}, "'ids' has type int32; expected int64"),
        (lambda ids, gain: {"ids": [[1], [2, 3]], "gain": gain}, "'ids' is not an array"),
        (lambda ids, gain: {"ids": ids[0], "gain": gain}, r"shape \[7\].*of rank 2"),
        (lambda ids, gain: {"ids": ids, "gain": gain.repeat(2, 2)}, r"expected float32\[batch, length, 1\]"),
        (lambda ids, gain: {"ids": ids, "gain": gain[:, :5]}, "length = 7, as in input 'ids'"),
        (lambda ids, gain: {"ids": ids[:0], "gain": gain[:0]}, "batch from 1 to 64"),
        (lambda ids, gain: {"ids": ids * 0 + 50, "gain": gain}, "embed.*50"),
        (lambda ids, gain: {"ids": ids * 0 - 2**40, "gain": gain}, f"embed.*-{2**40}"),
    ],
)
def test_wrong_inputs_say_what_was_expected(model, encoder, change, message):
    model.run(encoder.feeds)
    with pytest.raises(ilc.Error, match=message):
        model.run(change(**encoder.feeds))
    assert_same(model.run(encoder.feeds), encoder.expected)


def test_limits_that_come_from_the_weights(encoder):
    model = ilc.load(encoder.path)
    with pytest.raises(ilc.Error, match=r"needs length <= 300.*301"):
        model.run(resized_feeds(encoder.g, batch=1, length=301))
    with pytest.raises(ilc.Error, match="out of range from input 'ids': 77, for an axis of size 50"):
        model.run(encoder.feeds | {"ids": np.full((2, 7), 77)})


def test_many_threads_share_one_model(model, encoder):
    samples = [resized_feeds(encoder.g, batch=batch, length=n) for batch, n in ((1, 2), (1, 2), (3, 100), (8, 300))]
    expected = [model.run(feeds)["y"] for feeds in samples]
    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(lambda i: np.array_equal(model.run(samples[i % 4])["y"], expected[i % 4]), range(600)))


def test_the_number_of_threads_changes_no_bit(encoder):
    feeds = resized_feeds(encoder.g, batch=5, length=77)
    results = [ilc.load(encoder.path, threads).run(feeds)["y"] for threads in (1, 2, 7)]
    assert all(np.array_equal(results[0], other) for other in results[1:])


def test_a_call_releases_the_gil(g):
    x = g.given(g.rand(700, 700))
    g.output(g.MatMul(x, x))
    model, finished = compiled(g, threads=1), []
    model.run(g.feeds)
    worker = threading.Thread(target=lambda: finished.extend(model.run(g.feeds) for _ in range(50)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # now this thread runs again only if the worker gives up the lock by itself
    try:
        worker.start()
        done_when_resumed = len(finished)
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert done_when_resumed < len(finished) == 50


@pytest.mark.linux
def test_closing_frees_threads_and_files(encoder):
    def held():
        return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")]

    gc.collect()
    before = held()
    for _ in range(20):
        with ilc.load(encoder.path, threads=3) as model:
            model.run(encoder.feeds)
    assert held()[0] <= before[0] + 2  # a joined thread takes a moment to leave the list
    assert held()[1] <= before[1]
    with pytest.raises(ilc.Error, match="closed"):
        model.run(encoder.feeds)


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", 10_000])
def test_a_wrong_number_of_threads(encoder, threads):
    with pytest.raises(ilc.Error, match="threads must be"):
        ilc.load(encoder.path, threads)


def run_python(code, *arguments):
    return subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True, timeout=60
    ).stdout


LOAD_AND_RUN = """
import os, sys, numpy as np
before = set(sys.modules)
import ilc
model = ilc.load(sys.argv[1], threads=2)
feeds = {"ids": np.ones((9, 99), np.int64), "gain": np.ones((9, 99, 1), np.float32)}
y = model.run(feeds)["y"]
"""


def test_loading_and_running_imports_none_of_the_compiler(encoder):
    modules = run_python(LOAD_AND_RUN + "print(*set(sys.modules) - before)", encoder.path).split()
    assert "ilc.runtime.runners.native" in modules
    assert not {"onnx", "onnxruntime", "click"} & set(modules)
    assert {name.partition(".")[0] for name in modules} - sys.stdlib_module_names <= {"ilc", "numpy"}
    assert not {name for name in modules if name.startswith("ilc.") and not name.startswith("ilc.runtime")}


@pytest.mark.parametrize("target", ["cpu", "ort-cpu"])
@pytest.mark.posix
def test_a_forked_child_can_run_and_close_the_model(encoder, target):
    fork = """
if not os.fork():
    print(np.array_equal(model.run(feeds)["y"], y), model.close(), flush=True)
    os._exit(0)
os.wait()
"""
    assert run_python(LOAD_AND_RUN + fork, encoder.paths[target]) == "True None\n"
