"""The kinds of error, their length and their causes, and what a build that is stopped leaves behind."""

import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

import ilc
from ilc.targets.codegen import toolchain
from tests.building import compiled, limit_files


@pytest.fixture
def small(g):
    g.output(g.Relu(g.MatMul(g.input("x", g.rand(2, 8)), g.rand(8, 4))))
    g.save()
    return "model.onnx"


def message_of(kind, function, *arguments, **options):
    with pytest.raises(kind) as caught:
        function(*arguments, **options)
    message = str(caught.value)
    assert len(message) <= 24 * 80 and message.count("\n") < 24
    return message


def test_the_kinds_tell_causes_apart(g, small):
    kinds = [getattr(ilc, name) for name in ilc.__all__ if name.endswith("Error") and name != "Error"]
    assert all(kind.__bases__ == (ilc.Error,) for kind in kinds)
    message_of(ilc.ModelError, ilc.compile, "missing.onnx")
    message_of(ilc.OptionError, ilc.compile, small, "abacus")
    message_of(ilc.InputError, ilc.compile, small, inputs={"x": np.ones(3, np.float32)})
    g.output(g.Tanh(g.MatMul(g.input("z", g.rand(2, 300)), g.rand(300, 40, scale=0.1))))
    message_of(ilc.MismatchError, ilc.compile, g.model(), max_error=0)
    g.output(g.Mystery("x", domain="elsewhere"))
    message_of(ilc.UnsupportedError, ilc.compile, g.model())


@pytest.mark.parametrize(
    ("operator", "name", "rest"),
    [
        ("Mystery", "/layer.{}/mystery", r"more)"),
        ("Mystery{}", "n{}", "more lines"),
        ("Mystery", "{}" + "n " * 999, ""),
    ],
    ids=["many nodes", "many operators", "long names"],
)
def test_a_refusal_fits_on_a_screen(g, operator, name, rest):
    x = g.input("x", g.rand(2))
    g.output(*(getattr(g, operator.format(i))(x, domain="elsewhere", name=name.format(i)) for i in range(300)))
    message = message_of(ilc.Error, ilc.compile, g.model())
    assert "300 nodes" in message and "Mystery" in message and rest in message
    assert "ort-cpu" in message.splitlines()[-1]


def test_errors_that_list_inputs_or_repeat_an_argument_fit_too(g):
    g.output(g.Sum(*(g.input(f"past_key_values.{i}.decoder.key", g.rand(2), [f"size_{i}"]) for i in range(80))))
    assert "more" in message_of(ilc.Error, ilc.compile, g.model(), shapes={"y": (1,)})
    assert "more" in message_of(ilc.Error, compiled(g, "ort-cpu").run, {"y": 0})
    assert "choose from" in message_of(ilc.Error, ilc.compile, g.model(), "x" * 10**5)


@pytest.mark.posix
def test_a_limit_on_files_is_not_blamed_on_the_c_compiler(small):
    command = [sys.executable, "-B", "-m", "ilc", "compile", small]
    done = subprocess.run(command, preexec_fn=lambda: limit_files(6000), capture_output=True, text=True)
    assert done.returncode == 1 and "cannot write a temporary file: File too large" in done.stderr


@pytest.mark.linux
def test_a_c_compiler_that_dies_without_a_word(small, monkeypatch):
    """As the linker does on a full disk."""
    monkeypatch.setattr(toolchain, "run", lambda command, **_: subprocess.CompletedProcess(command, -6, b"", b""))
    assert "no message (Aborted)" in message_of(ilc.Error, ilc.compile, small)
    write = Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", lambda path, data: write(Path("/dev/full"), data))
    assert "No space left on device. Make room, or set TMPDIR" in message_of(ilc.Error, ilc.compile, small)


def test_a_command_gives_a_warning_in_plain_words(small):
    Path("file").touch()
    command = [sys.executable, "-m", "ilc", "compile", small, "-t", "ort-cpu", "--cache-dir", "file/cache"]
    (line,) = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    assert line.startswith("Warning: the build was not cached") and "--cache-dir" in line


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def started(script):
    """With the usual handlers, which a shell withholds from its background jobs."""
    start = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    with psutil.Popen([sys.executable, "-c", start + script], stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            if is_alive(process):
                process.kill()


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGKILL"])
@pytest.mark.posix
def test_a_stopped_build_leaves_nothing_behind(small, name, tmp_path, monkeypatch):
    number = signal.Signals[name]
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    with started("from ilc.cli import main; main(['compile', 'model.onnx', '-o', 'scratch/model.ilc'])") as build:
        while not (grandchildren := [y for x in build.children() for y in x.children()]):
            assert build.poll() is None
            time.sleep(0.01)
        family = build.children(recursive=True)
        try:
            grandchildren.pop().suspend()  # clang, which then cannot end by itself
            build.send_signal(number)
            assert build.wait(60) != 0
            deadline = time.monotonic() + 20
            while any(map(is_alive, family)):
                assert time.monotonic() < deadline
                time.sleep(0.01)
        finally:
            for each in filter(is_alive, family):
                each.kill()
    assert number == signal.SIGKILL or not list(scratch.iterdir())


@pytest.mark.posix
def test_sigterm_ends_a_build_that_is_deep_in_another_library():
    script = """if True:
        import ctypes
        from ilc.cli import termination
        termination._GRACE_SECONDS = 0.1
        with termination.tidy_termination():
            print(flush=True)
            lock = ctypes.create_string_buffer(64)
            for _ in range(2):  # the second waits for ever, deaf to signals
                ctypes.CDLL(None).pthread_mutex_lock(lock)
    """
    with started(script) as process:
        process.stdout.readline()
        time.sleep(0.1)
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
