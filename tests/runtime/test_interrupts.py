"""Signals during a call. A handler that runs twice in one call shows that it listens, with no clock to judge by."""

import faulthandler
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from onnx import TensorProto as T

import ilc
from tests.building import Graph, assert_same, f32, i64, reference
from tests.targets.test_control_flow import body

pytestmark = pytest.mark.posix

BRIEF = {"trips": i64(3), "rows": i64([5, 1]), "x": f32([1, 2, 3])}
LONG_LOOP = BRIEF | {"trips": i64(2**62)}
LONG_KERNEL = BRIEF | {"rows": i64([2**22, 1]), "x": np.ones(2**14, np.float32)}


@pytest.fixture(scope="module")
def patient(tmp_path_factory):
    """A Loop, and one kernel whose work is the product of two sizes."""
    g, folder = Graph("patient"), tmp_path_factory.mktemp("patient")
    trips, rows, x = g.input("trips", BRIEF["trips"]), g.input("rows", BRIEF["rows"]), g.input("x", BRIEF["x"], ["n"])
    turn = body(g, lambda i, more, total: [more, g.Add(total, i)], i=T.INT64, more=T.BOOL, total=T.INT64)
    column = g.Cast(g.Reshape(g.Range(i64(0), g.Gather(rows, i64(0)), i64(1)), rows), to=T.FLOAT)
    g.output(g.Loop(trips, np.array(True), i64(0), body=turn, out="total"))
    g.output(g.ReduceMax(g.Mul(column, x), axes=[1], keepdims=0))
    paths = {name: ilc.compile(g.model(), name, folder / f"{name}.ilc", verify=False).path for name in ("cpu", "wasm")}
    return g.model(), paths


@contextmanager
def stopped_by(number, exception):
    """The handler raises when it runs for the second time. Python alone would run it once, after the call."""
    heard, ended = [], threading.Event()

    def handler(*_):
        heard.append(True)
        if len(heard) == 2:
            raise exception

    def send():
        while not ended.wait(0.1):
            os.kill(os.getpid(), number)

    sender, before = threading.Thread(target=send), signal.signal(number, handler)
    faulthandler.dump_traceback_later(120, exit=True, file=sys.__stderr__)  # nothing else would end a deaf Loop
    try:
        with pytest.raises(exception):
            sender.start()
            yield
    finally:
        ended.set()
        sender.join()
        faulthandler.cancel_dump_traceback_later()
        assert signal.signal(number, before) is handler


@pytest.mark.parametrize("feeds", [LONG_LOOP, LONG_KERNEL], ids=["loop", "kernel"])
@pytest.mark.parametrize(("target", "threads"), [("cpu", 1), ("cpu", 3), ("wasm", 1)])
def test_control_c_stops_a_call_and_leaves_the_model_usable(patient, target, threads, feeds):
    source, paths = patient
    model = ilc.load(paths[target], threads)
    with stopped_by(signal.SIGINT, KeyboardInterrupt):
        model.run(feeds)
    sliced = BRIEF | {"trips": i64(20000), "rows": i64([20011, 1]), "x": np.arange(1501, dtype=np.float32)}
    for each in (BRIEF, sliced):
        assert_same(model.run(each), reference(source, each))


@pytest.mark.parametrize("target", ["cpu", "wasm"])
def test_a_program_s_own_handlers_can_stop_a_call(patient, target):
    model = ilc.load(patient[1][target])
    with stopped_by(signal.SIGUSR1, TimeoutError):
        model.run(LONG_LOOP)


def test_the_calls_of_other_threads_go_on(patient):
    model, trips, over = ilc.load(patient[1]["cpu"], 2), 2**21, threading.Event()

    def others():
        while not over.is_set():
            assert model.run(BRIEF | {"trips": i64(trips)})["total"] == trips * (trips - 1) // 2

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(others)
        try:
            with stopped_by(signal.SIGINT, KeyboardInterrupt):
                model.run(LONG_KERNEL)
        finally:
            over.set()
        running.result()


def test_a_program_ends_while_its_daemon_threads_are_calling(patient):
    script = """if True:
        import sys, threading, numpy as np, ilc
        model, started = ilc.load(sys.argv[1], 1), threading.Semaphore(0)
        def call(trips):
            while True:
                started.release()
                model.run({"trips": np.array(trips), "rows": np.array([1, 1]), "x": np.ones(1, "f")})
        for trips in (2**62, 1000):
            threading.Thread(target=call, args=[trips], daemon=True).start()
        for _ in range(100):
            started.acquire()
    """
    subprocess.run([sys.executable, "-c", script, patient[1]["cpu"]], check=True, timeout=120)
