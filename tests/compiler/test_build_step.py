"""What a pipeline relies on: the cache, several targets, settings, checkpoints, and failures that lose nothing."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ilc
from ilc.pipeline import cache, driver, quantize
from tests.building import assert_same, ilc_, limit_files, reference

COMMAND = [sys.executable, "-m", "ilc", "compile", "model.onnx"]


@pytest.fixture
def model(g):
    g.external = True
    x, w = g.input("x", g.rand(4, 64), ["n", 64]), g.const(g.rand(64, 512, scale=0.1), "layer.weight")
    g.output(g.Add(g.MatMul(x, w), g.const(g.rand(512), "layer.bias"), out="y"), dims=["n", 512])
    np.savez("calib.npz", x=g.rand(32, 64))
    return g.save()


def cached():
    return sorted(Path(os.environ["ILC_CACHE_DIR"]).glob("*.ilc"))


def test_an_unchanged_build_is_reused_from_any_folder(model, monkeypatch):
    first = ilc.compile("model.onnx", "cpu-int8", calibration="calib.npz")
    data = first.path.read_bytes()
    shutil.copytree(".", "../moved" + Path.cwd().name)
    monkeypatch.chdir("../moved" + Path.cwd().name)
    fresh = ilc.compile("model.onnx", "cpu-int8", "fresh.ilc", calibration="calib.npz", cache=False)
    monkeypatch.setattr(driver, "prepare", None)
    again = ilc.compile("model.onnx", "cpu-int8", "again.ilc", calibration="calib.npz")
    assert (first.cached, fresh.cached, again.cached) == (False, False, True)
    assert again.manifest == first.manifest and again.path.read_bytes() == fresh.path.read_bytes() == data


def test_a_hit_imports_none_of_the_compiler(model):
    ilc.compile("model.onnx")
    program = "import sys, ilc.cli; assert ilc.compile('model.onnx').cached and 'onnx' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_every_change_misses(g, model, monkeypatch):
    def is_reused(target="ort-cpu", **options):
        return ilc.compile("model.onnx", target, **options).cached

    assert [is_reused(), is_reused()] == [False, True]
    changes = [{"dims": {"n": 2}}, {"max_error": 0.5}, {"verify": False}, {"calibration": "calib.npz"}]
    changes += [{"inputs": {"x": g.rand(1, 64)}} for _ in range(2)] + [{"target": "sim-fp16"}]
    assert [is_reused(**each) for each in changes * 2] == [False] * len(changes) + [True] * len(changes)
    np.savez("calib.npz", x=g.rand(32, 64))
    assert not is_reused(calibration="calib.npz")
    assert not any(is_reused(calibration=iter([g.feeds])) for _ in range(2))
    with Path("model.onnx.data").open("r+b") as file:
        file.write(bytes(4))
    assert not is_reused()
    assert "ziglang" in str(cache._tool_versions())
    monkeypatch.setattr(cache, "_tool_versions", list)
    assert not is_reused()


def test_a_damaged_entry_is_built_again_and_old_ones_go(model, monkeypatch):
    data = ilc.compile("model.onnx", "ort-cpu").path.read_bytes()
    (entry,) = cached()
    Path("model.ort-cpu.ilc").write_bytes(damaged := data[:-9000] + bytes(100) + data[-8900:])
    built = ilc.compile("model.onnx", "ort-cpu")
    assert built.cached and built.path.read_bytes() == data
    for path in (entry, built.path):
        path.write_bytes(damaged)
    assert not ilc.compile("model.onnx", "ort-cpu").cached
    assert built.path.read_bytes() == entry.read_bytes() == data
    monkeypatch.setattr(cache, "LIMIT_BYTES", len(data) * 1.5)
    os.utime(entry, (0, 0))
    (other := entry.with_name("not ours.ilc")).touch()
    ilc.compile("model.onnx", "ort-cpu", max_error=0.5)
    assert len(cached()) == 2 and other.exists() and not entry.exists()


def test_a_cache_that_cannot_be_written_only_warns(model):
    with pytest.warns(match="not cached"):
        assert ilc.compile("model.onnx", "ort-cpu", cache="model.onnx/cache").path.exists()


def test_parallel_builds_share_the_cache_and_say_nothing_on_stderr(model):
    builds = [subprocess.Popen([*COMMAND, "-o", f"{n}.ilc"], stdout=-1, stderr=-1) for n in range(3)]
    assert [(each.communicate()[1], each.returncode) for each in builds] == [(b"", 0)] * 3
    assert len({path.read_bytes() for path in [*Path().glob("*.ilc"), *cached()]}) == len(cached()) == 1


@pytest.mark.posix
def test_a_killed_build_or_a_full_disk_loses_nothing(model):
    path = ilc.compile("model.onnx", "ort-cpu", "model.ilc").path
    before, entries = path.read_bytes(), cached()
    killed = "import os, ilc; os.fsync = lambda file: os.kill(os.getpid(), 9); ilc.compile('model.onnx', 'ort-cpu', 'model.ilc', max_error=1)"  # fmt: skip # noqa: E501
    assert subprocess.run([sys.executable, "-c", killed]).returncode == -signal.SIGKILL
    for target in ("ort-cpu", "cpu"):
        full = subprocess.run(
            [*COMMAND, "-t", target, "-o", path, "--max-error=1"],
            capture_output=True,
            text=True,
            preexec_fn=lambda: limit_files(50_000),
        )
        assert full.returncode == 1 and "File too large" in full.stderr and "Traceback" not in full.stderr
    assert path.read_bytes() == before == entries[0].read_bytes() and cached() == entries


def test_several_targets_share_the_work_and_build_as_they_do_alone(model, monkeypatch):
    calls = []
    for module, name in ((driver, "prepare"), (quantize, "collect")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, real=real, **k: calls.append(real.__name__) or real(*a, **k))
    targets = ["cpu-int8", "wasm-int8", "cpu"]
    flags = ["--calib", "calib.npz", "--no-cache"]
    records = json.loads(ilc_("compile", "model.onnx", *(f"-t{t}" for t in targets), *flags, "-o", "out", "--json"))
    assert calls == ["prepare", "collect"]
    assert [(x["target"], Path(x["path"])) for x in records] == [(t, Path(f"out/model.{t}.ilc")) for t in targets]
    for target in targets:
        ilc_("compile", "model.onnx", "-t", target, *flags, "-o", "{target}.ilc")
        assert Path(f"{target}.ilc").read_bytes() == Path(f"out/model.{target}.ilc").read_bytes()
    assert "cannot all write" in ilc_("compile", "model.onnx", "-tcpu", "-twasm", "-o", "a.ilc", status=1)
    assert "--gpu does not apply" in ilc_("compile", "model.onnx", "-tcpu", "-twasm", "--gpu", "sm89", status=1)


def test_an_output_is_a_folder_for_one_target_too_and_never_the_external_data(model):
    for _ in range(2):
        ilc_("compile", "model.onnx", "-tort-cpu", "-o", "dist")
        assert "external data" in ilc_("compile", "model.onnx", "-tort-cpu", "-o", "model.onnx.data", status=1)
    assert os.listdir("dist") == ["model.ort-cpu.ilc"]


def test_the_keys_of_the_json_report(model):
    assert set(json.loads(ilc_("compile", "model.onnx", "-tort-cpu", "--json"))) >= {
        *("path", "cached", "format_version", "target", "runtime", "precision", "inputs", "outputs", "dimensions"),
        *("requires", "source", "options", "tools", "passes", "notes", "entries", "quantization", "verification"),
    }


def test_settings_from_pyproject(model, monkeypatch):
    settings = 'target = ["ort-cpu"]\noutput = "built/{target}.ilc"\nmax_error = 0.25\ncpu = "portable"\n'
    settings += 'calib = "calib.npz"\ndim = { n = [1, 2, 8] }\n'
    Path("pyproject.toml").write_text(f"[tool.ilc]\n{settings}", "utf-8-sig", newline="\r\n")
    Path("deep").mkdir()
    monkeypatch.chdir("deep")
    record = json.loads(ilc_("compile", "../model.onnx", "--json"))
    assert Path(record["path"]).samefile("../built/ort-cpu.ilc") and record["verification"]["inputs"] == "given"
    assert (record["options"]["max_error"], record["options"]["dims"]) == (0.25, {"n": [1, 2, 8]})
    record = json.loads(ilc_("compile", "../model.onnx", "--json", "-tcpu", "--max-error", 0.5))
    assert (record["target"], record["options"]["cpu"], record["options"]["max_error"]) == ("cpu", "portable", 0.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[tool.ilc]\ntraget = 'cpu'", "'traget', which is not a flag"),
        ("[tool.ilc]\nmax-error = [1]", "which --max-error does not take"),
        ("[tool.ilc]\nmax-error = 'much'", "pyproject.toml has max-error = 'much'"),
        ("[tool.ilc]\ncalib = 3", "which --calib does not take"),
        ("[tool.ilc]\ntarget = []", "which --target does not take"),
        ("[tool.ilc\n", "not valid TOML"),
        ("tool.ilc = 3", "must be a table"),
    ],
)
def test_wrong_settings(model, text, message):
    Path("pyproject.toml").write_text(text)
    assert message in ilc_("compile", "model.onnx", status=1)


def save_checkpoint(tensors, path="tuned.safetensors"):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, x in tensors.items():
        code = {"float32": "F32", "bfloat16": "BF16", "int32": "I32"}[x.dtype.name]
        header[name] = {"dtype": code, "shape": x.shape, "data_offsets": [len(data), len(data) + x.nbytes]}
        data += x.tobytes()
    text = json.dumps(header).encode()
    Path(path).write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


@pytest.mark.parametrize("target", ["cpu", "ort-cpu"])
def test_a_checkpoint_replaces_weights(g, model, target):
    w, bias = g.rand(64, 512, scale=0.1), g.rand(512).astype(ml_dtypes.bfloat16)
    assert_same(ilc.load(ilc.compile("model.onnx", target).path).run(g.feeds), reference(g.model(), g.feeds))
    built = ilc.compile("model.onnx", target, weights=save_checkpoint({"layer.weight": w, "layer.bias": bias}))
    assert_same(ilc.load(built.path).run(g.feeds), {"y": g.feeds["x"] @ w + bias.astype(np.float32)})
    assert built.manifest["verification"]["status"] == "verified" and "verified" in ilc_("verify", built.path)


def test_a_checkpoint_that_does_not_fit(g, model):
    wrong = {"layer.weight": g.rand(512, 64), "layer.bias": np.zeros(512, np.int32), "head": g.rand(1)}
    with pytest.raises(ilc.Error, match=r"(?s)'layer.weight' is float32\[512, 64\].*is int32.*'head' is not"):
        ilc.compile("model.onnx", weights=save_checkpoint(wrong))
    with pytest.raises(ilc.Error, match="is a safetensors checkpoint"):
        ilc.compile("tuned.safetensors")
    for content in (Path("tuned.safetensors").read_bytes()[:-9], b"", b"version https://git-lfs.github.com/spec/v1"):
        Path("cut.safetensors").write_bytes(content)
        with pytest.raises(ilc.Error, match="cut short"):
            ilc.compile("model.onnx", weights="cut.safetensors")
