"""A real Windows Python under Wine, and a real aarch64 one under qemu. scripts/other-pythons installs them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ilc
from tests.building import Graph, f32, i64, ilc_, reference
from tests.decoders import Form, build, compile_decoder, loop
from tests.test_packaging import FOLDERS, ROOT

pytestmark = [pytest.mark.full, pytest.mark.linux]

PYTHONS = ROOT / ".cache" / "pythons"
WINE = {"WINEPREFIX": str(PYTHONS / "wine"), "WINEDEBUG": "-all", "WINEDLLOVERRIDES": "mscoree,mshtml=;ucrtbase=n,b"}
COMMANDS = {
    "windows-x86_64": ["wine", PYTHONS / "windows/python.exe"],
    "linux-aarch64": ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", PYTHONS / "aarch64/bin/python3.11"],
}


def python(platform, *arguments):
    if not (shutil.which(COMMANDS[platform][0]) and (PYTHONS / "installed-from.toml").exists()):
        pytest.skip(f"needs {COMMANDS[platform][0]}, and scripts/other-pythons")
    own = {"PYTHONPATH": "packages", "ILC_CACHE_DIR": "cache"}
    command = [*COMMANDS[platform], *arguments]
    done = subprocess.run(command, env=os.environ | WINE | own, input="", capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def network():
    """Its GEMM is worth two threads, and its Winograd has a frame of several pages."""
    g = Graph("network")
    x = g.input("x", g.rand(2, 32, 20, 20), ["n", 32, 20, 20])
    y = g.Relu(g.Conv(x, g.rand(32, 32, 3, 3, scale=0.1), pads=[1] * 4))
    y = g.Add(g.Reshape(y, i64([-1, 400])), g.Gather(g.rand(9, 400), g.input("rows", i64([3]))))
    g.output(g.MatMul(y, g.rand(400, 70, scale=0.1), out="y"), dims=["m", 70])
    return g


@pytest.mark.parametrize("platform", COMMANDS)
def test_the_loader_runs_replaces_and_closes_artifacts(platform):
    g, decoder, text = network(), build(Form()), np.arange(40)
    shutil.copytree(ROOT / "runtime", "packages/ilc_runtime")
    for name, target in (("float32", "cpu"), ("int8", "cpu-int8")):
        ilc.compile(g.model(), target, f"{name}.ilc", platform=platform)
        np.savez(f"{name}.inputs.npz", **g.feeds)
        np.savez(f"{name}.outputs.npz", **reference(g.model(), g.feeds))
    compile_decoder(decoder, output="decoder.ilc", platform=platform)
    np.savez("decoder.inputs.npz", input_ids=text)
    np.savez("decoder.outputs.npz", logits=loop(decoder)(text)[1])

    found = json.loads(python(platform, shutil.copy(Path(__file__).with_name("guest.py"), ".")))
    for name, limit in (("float32", 1e-5), ("int8", 0.03), ("decoder", 1e-4)):
        assert found[name]["error"] < limit and found[name]["variant"].startswith(platform)
        assert found[name]["checked_itself"] and found[name]["replaced_by"] == "cpu"
    assert found["tokens"] == loop(decoder)(found["prompt"], 8)[0]
    assert "5000" in found["refusal"] and found["left"] == []


def test_the_commands_on_windows():
    """All but those that call zig, which fails under Wine."""

    def on_windows(*arguments):
        return json.loads(python("windows-x86_64", "-m", "ilc", *arguments, "--json"))

    for folder, package in FOLDERS.items():
        shutil.copytree(ROOT / folder, f"packages/{package}")
    network().save()
    ilc.compile("model.onnx", platform="windows-x86_64")
    for cached in (False, True):
        built = on_windows("compile", "model.onnx", "--target", "ort-cpu")
        assert (built["cached"], built["verification"]["status"]) == (cached, "verified")
    assert on_windows("verify", "model.cpu.ilc")["status"] == "verified"
    assert on_windows("bench", "model.cpu.ilc", "--seconds", "0.1")


_WITH_NO_C_LIBRARY = """
#include "twice.h"
void ExitProcess(unsigned);
static const unsigned char weights[] = {
#embed "twice.weights.bin"
};
void mainCRTStartup(void) {
  float x[2] = {1, 2}, y[2];
  twice_model *model = twice_open(weights, sizeof weights, 2, 0);
  ExitProcess(!model || twice_run(model, 0, (const void *[]){x}, (void *[]){y}, 0) ? 1 : y[0] + y[1]);
}
"""


def test_a_c_program_on_windows(g):
    """zig would take minutes to build a C library for it."""
    python("windows-x86_64", "-c", "pass")
    g.output(g.Mul(g.given(g.rand(2)), f32([10, 20])))
    built = ilc.compile(g.model(), platform="windows-x86_64", cpu="portable", verify=False)
    ilc_("export", built.path, "-o", ".", "--prefix", "twice")
    Path("main.c").write_text(_WITH_NO_C_LIBRARY)
    zig, flags = [sys.executable, "-m", "ziglang"], ["-O2", "-s", "-nostdlib", "-ffreestanding", "-fno-stack-protector"]
    subprocess.run([*zig, "dlltool", "-m", "i386:x86-64", "-d", "twice.def", "-l", "twice.lib"], check=True)
    link = [
        Path("main.c").absolute(),
        "twice.lib",
        "-lkernel32",
        "-Wl,--entry=mainCRTStartup",
        "-Wl,--subsystem,console",
    ]
    subprocess.run([*zig, "cc", "--target=x86_64-windows-gnu", *flags, *link, "-o", "main.exe"], check=True)
    assert subprocess.run(["wine", "main.exe"], env=os.environ | WINE).returncode == 50
