import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ilc.cli import main
from tests.building import Graph, assert_same, ilc_
from tests.cases import odd_names


@pytest.fixture
def expected(g):
    g.output(g.Softmax(g.MatMul(g.input("x", g.rand(3, 8), ["n", 8]), g.rand(8, 5)), out="[red]y"), dims=["n", 5])
    np.savez("inputs.npz", **g.feeds)
    return g.save()


def test_compile_run_inspect_verify(expected):
    summary = ilc_("compile", "model.onnx", "--target", "cpu", "-o", "m.ilc", "--dim", "n=1:8:32")
    assert all(words in summary for words in ("2 nodes", "2 kernels", "at n=8", "[red]y: ", "verified on 4 generated"))
    assert "float32[3, 5]" in ilc_("run", "m.ilc", "inputs.npz", "-o", "outputs.npz")
    assert_same(dict(np.load("outputs.npz")), expected)
    assert "n: 1 to 32, typically 8" in ilc_("inspect", "m.ilc", "--kernels")
    assert json.loads(ilc_("inspect", "m.ilc", "--json"))["target"] == "cpu"
    assert "verified" in ilc_("verify", "m.ilc")
    assert json.loads(ilc_("verify", "m.ilc", "model.onnx", "--inputs", "inputs.npz", "--json"))["inputs"] == "given"
    assert "also an input" in ilc_("run", "m.ilc", "inputs.npz", "-o", "inputs.npz", status=1)


def test_quantizing(expected):
    summary = ilc_("compile", "model.onnx", "-t", "cpu-int8", "--calib", "inputs.npz", "-o", "m.ilc")
    for words in (
        "int8 for 100.0%",
        "calibrated on 3 samples",
        "sensitive",
        "cosine",
        "top-1",
        "on 3 calibration samples",
    ):
        assert words in summary
    assert "measured on 2 generated samples" in ilc_("verify", "m.ilc")
    assert "limit is 1e-06" in ilc_("verify", "m.ilc", "--inputs", "inputs.npz", "--max-error", "1e-6", status=1)
    assert "uncalibrated" in ilc_("compile", "model.onnx", "-t", "sim-fp8", "--keep-float", "MatMul*", "-o", "m.ilc")
    assert "MatMul_0 (--keep-float)" in ilc_("inspect", "m.ilc")


def test_verify_notices_another_model(g, expected):
    assert "not verified: it was switched off" in ilc_("compile", "model.onnx", "-t", "ort-cpu", "--no-verify")
    g.weights.clear()
    g.const(g.rand(8, 5))
    g.save()
    assert "does not match" in ilc_("verify", "model.ort-cpu.ilc", status=1)
    os.remove("model.onnx")
    assert "Give the model's path" in ilc_("verify", "model.ort-cpu.ilc", status=1)


def test_inputs_as_people_save_them(g, expected):
    ilc_("compile", "model.onnx", "-t", "ort-cpu", "-o", "m.ilc")
    x = g.feeds["x"]
    np.savez("unnamed.npz", x)
    np.savez_compressed("double.npz", x=np.asfortranarray(x, np.float64))
    np.save("plain.npy", x.astype(">f4"))
    np.save("row.npy", x[0])
    for name, rows in (("unnamed.npz", 3), ("double.npz", 3), ("plain.npy", 3), ("row.npy", 1)):
        ilc_("run", "m.ilc", name, "-o", "out.npz")
        assert_same(dict(np.load("out.npz")), {key: y[:rows] for key, y in expected.items()})
    np.savez("two.npz", a=x, b=x)
    np.save("pixels.npy", x.astype(np.uint8))
    Path("text.npz").write_text("1,2,3")
    for name, cause in (
        ("two.npz", "unknown input 'a'"),
        ("pixels.npy", "uint8"),
        ("text.npz", "numpy.savez"),
        ("no.npz", "cannot read"),
    ):
        message = ilc_("run", "m.ilc", name, status=1)
        assert name in message
        assert cause in message


@pytest.mark.parametrize(
    "flag", [["--dim", "n"], ["--dim", "n=a:b"], ["--shape", "x=1*8"], ["--dim", "n=1", "--dim", "n=2"]]
)
def test_malformed_flags(flag):
    assert flag[0] in ilc_("compile", "model.onnx", *flag, status=2)


def test_an_error_is_a_few_lines_on_stderr():
    result = subprocess.run([sys.executable, "-m", "ilc", "compile", "absent.onnx"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == "Error: cannot read absent.onnx: No such file or directory\n"


@pytest.mark.linux
def test_targets():
    found = {each["name"]: each["problem"] for each in json.loads(ilc_("targets", "--json"))}
    generated = ["cpu", "cpu-int16", "cpu-int8", "cpu-int4", "wasm", "wasm-int16", "wasm-int8"]
    gpu_targets = ["trt", "trt-fp16", "trt-bf16", "trt-int8", "trt-fp8", "cuda", "cuda-fp16"]
    assert found == dict.fromkeys([*generated, *gpu_targets, "ort-cpu", "sim-fp8", "sim-fp16"])
    assert "ort-cpu" in ilc_("targets")


@pytest.mark.linux
def test_a_c_program_runs_the_export():
    odd_names(g := Graph("odd_names"))
    g.inputs[0].type.tensor_type.shape.dim[0].dim_param = 'rows"\n*/'
    (wanted,) = g.save().values()
    ilc_("compile", "model.onnx", "-o", "m.ilc")
    ilc_("export", "m.ilc", "-o", "out")
    assert sorted(os.listdir("out")) == ["libmodel.so", "manifest.json", "model.h", "weights.bin"]
    example = Path(__file__).parents[2] / "docs/examples/run_model.c"
    flags = ["-std=c99", "-Wall", "-Werror", "-Iout", "-Lout", "-lmodel", "-pthread", "-Wl,-rpath,$ORIGIN/out"]
    subprocess.run(["cc", example, *flags, "-o", "run_model"], check=True)
    inputs = b"".join(x.tobytes() for x in g.feeds.values())
    result = subprocess.run(["./run_model", "out/weights.bin", "2"], input=inputs, capture_output=True, check=True)
    np.testing.assert_allclose(np.frombuffer(result.stdout, np.float32), wanted.ravel(), rtol=1e-5)
    assert next(iter(g.outputs)) in result.stderr.decode()
    refused = subprocess.run(["./run_model", "out/weights.bin", "-1"], input=b"", capture_output=True)
    assert (refused.returncode, b"out of range" in refused.stderr) == (1, True)


def test_the_help_of_compile_opens_with_examples_and_has_each_flag_in_one_group():
    opening, *groups = re.split(r"^[A-Z][\w ,]+:$", ilc_("compile", "--help"), flags=re.MULTILINE)
    listed = [flag for group in groups for flag in re.findall(r"^  (?:-\w, )?(--[\w-]+)", group, re.MULTILINE)]
    flags = [max(each.opts, key=len) for each in main.commands["compile"].params if each.opts[0].startswith("-")]
    assert "ilc compile model.onnx --target trt-fp8" in opening and len(groups) > 5
    assert sorted(listed) == sorted(flags)
