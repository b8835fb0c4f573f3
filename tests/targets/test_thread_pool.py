"""The pool, the arenas and the report of a failure, under ThreadSanitizer."""

import subprocess
from pathlib import Path

import pytest

from tests.building import i64
from tests.targets.sanitizer import export_object


@pytest.mark.linux
def test_calls_from_several_threads_have_no_data_race(g):
    x, rows = g.given(g.rand(2, 64), ["n", 64]), g.given(i64([0, 1]), ["n"])
    g.output(g.Softmax(g.MatMul(g.Gather(g.Relu(g.MatMul(x, g.rand(64, 64))), rows), g.rand(64, 64, scale=0.01))))
    export_object(g.model(), "cpu", ["-fsanitize=thread"], cpu="portable")
    assert b"__tsan_atomic" in Path("model.o").read_bytes()
    link = ["-fsanitize=thread", Path(__file__).with_name("callers.c"), "model.o", "-Iout", "-o", "callers"]
    subprocess.run(["cc", *link], check=True)
    # Older runtimes cannot start where the kernel spreads addresses widely.
    fixed = ["setarch", "-R"] * (subprocess.run(["setarch", "-R", "true"]).returncode == 0)
    done = subprocess.run([*fixed, "./callers"], input=Path("out/weights.bin").read_bytes(), capture_output=True)
    assert (done.returncode, done.stdout) == (0, b"45 equal, 15 refused\n"), done.stderr.decode()
