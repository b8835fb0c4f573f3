"""One artifact for several processors and platforms."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import ilc
from ilc.runtime import artifact, machine
from ilc.targets import cpu
from ilc.targets.codegen.isa import ISAS
from ilc.targets.cpu.fleet import machines_of, read_fleet
from ilc.targets.cpu.hosts import INSTALL_NAME
from ilc.writing import write_artifact
from tests.building import RUNNABLE_ISAS, Graph, assert_same, f32, ilc_, reference
from tests.decoders import Form, build, compile_decoder, loop
from tests.targets.sanitizer import PROGRAM
from tests.targets.test_routine_contract import new_graph, quantized_weights

on_x86_linux = pytest.mark.skipif(sys.platform != "linux" or "avx2" not in RUNNABLE_ISAS, reason="needs Linux and AVX2")
FOREIGN = "linux-aarch64" if "avx2" in RUNNABLE_ISAS else "linux-x86_64"


def pretend(monkeypatch, isa, system="linux"):
    monkeypatch.setattr(machine, "host", lambda: {"os": system, "architecture": ISAS[isa].architecture or "x86_64"})
    monkeypatch.setattr(machine, "cpu_features", lambda: list(ISAS[isa].features))


def dense(g, depth=64):
    g.output(g.Tanh(g.MatMul(g.input("x", g.rand(3, depth), ["n", depth]), g.rand(depth, 75, scale=0.1)), out="y"))
    return g.model()


def variants_of(built):
    return built.manifest["programs"]["main"]["variants"]


@pytest.mark.parametrize(
    ("builder", "given", "wanted"),
    [
        (["avx512-vnni"], {}, "linux-x86_64 avx512-vnni, linux-x86_64 avx2"),
        (["avx2", "win32"], {}, "windows-x86_64 avx2"),
        (["portable"], {}, "linux-x86_64 avx2, linux-x86_64 portable"),
        (["neon-dot", "darwin"], {}, "macos-arm64 neon-dot"),
        (["neon-dot", "darwin"], {"platform": "linux-x86_64"}, "linux-x86_64 avx512-vnni, linux-x86_64 avx2"),
        (["avx512"], {"cpu": ["portable", "AVX2", "avx2"]}, "linux-x86_64 avx2, linux-x86_64 portable"),
        (["avx2"], {"cpu": ["aarch64", "avx2"]}, "linux-x86_64 avx2, linux-aarch64 neon"),
        (
            ["avx2"],
            {"cpu": "avx512", "platform": ["macos-arm64", "windows-x86_64"]},
            "windows-x86_64 avx512, macos-arm64 neon-dot",
        ),
    ],
)
def test_the_machines_that_flags_and_the_builder_give(monkeypatch, builder, given, wanted):
    pretend(monkeypatch, *builder)
    assert ", ".join(each.name for each in machines_of(read_fleet(given))) == wanted


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"cpu": "avx2,neon"}, "each with a flag of its own"),
        ({"platform": "macos"}, "choose from linux-x86_64"),
        ({"cpu": [3]}, "no instruction set 3"),
        ({"cpu": "neon", "platform": "windows-x86_64"}, "Add a --platform of linux-aarch64, macos-arm64"),
    ],
)
def test_flags_that_name_no_machine(g, given, message):
    with pytest.raises(ilc.OptionError, match=message):
        ilc.compile(dense(g), **given)


def test_the_loader_takes_the_best_that_fits_and_names_the_flag_if_none_does(g, monkeypatch):
    monkeypatch.setattr(cpu, "compile_c", lambda *_: INSTALL_NAME)
    monkeypatch.setattr(cpu, "signed", lambda library, name: library)
    options = {"platform": ["linux-x86_64", "macos-arm64"], "verify": False, "self_check": False}
    path = ilc.compile(dense(g), cpu=["avx2", "avx512"], **options).path
    for isa, system, wanted in (
        ("avx512-vnni", "linux", "avx512"),
        ("avx2", "linux", "avx2"),
        ("neon", "darwin", "neon"),
    ):
        pretend(monkeypatch, isa, system)
        assert artifact.read(path).variant.name.split()[1] == wanted
    for isa, system, flag in (("portable", "linux", "--cpu portable"), ("avx2", "win32", "--platform windows-x86_64")):
        pretend(monkeypatch, isa, system)
        with pytest.raises(ilc.Error, match=flag):
            ilc.load(path)


def layers(g):
    x = g.Conv(g.input("x", g.rand(1, 64, 14, 14)), g.rand(72, 64, 3, 3, scale=0.05), pads=[1] * 4)
    x = g.Conv(g.Relu(x), g.rand(72, 4, 3, 3, scale=0.2), group=18)
    g.output(g.MatMul(g.Transpose(x, perm=[0, 2, 3, 1]), g.rand(72, 1000, scale=0.1)))


@on_x86_linux
@pytest.mark.full
@pytest.mark.parametrize("target", ["cpu", "cpu-int16", "cpu-int8", "cpu-int4"])
def test_variants_store_their_weights_once(g, target):
    layers(g)
    isas = ["avx512-vnni", "avx2"] + ["portable"] * (target == "cpu")
    both = ilc.compile(g.model(), target, "both.ilc", cpu=isas, inputs=g.feeds, self_check=False)
    alone = ilc.compile(g.model(), target, "alone.ilc", cpu=isas[0], verify=False, self_check=False)
    assert both.manifest["verification"]["variants"] == [f"linux-x86_64 {x}" for x in isas if x in RUNNABLE_ISAS]
    assert both.manifest["verification"]["status"] == "verified"
    sizes = [each.manifest["entries"]["weights.bin"]["size"] for each in (both, alone)]
    assert sizes[0] < 1.1 * sizes[1]


def test_a_fault_in_a_later_variant_stops_the_build(g, monkeypatch):
    def spoiled(source, host, triple, isa, *rest, real=cpu.compile_c):
        return real(
            source.replace("tanh_f32", "sigmoid_f32") if isa.name == "portable" else source, host, triple, isa, *rest
        )

    monkeypatch.setattr(cpu, "compile_c", spoiled)
    with pytest.raises(ilc.MismatchError, match=r"for \S+ portable, the artifact does not match"):
        ilc.compile(dense(g), cpu=[RUNNABLE_ISAS[0], "portable"])


@on_x86_linux
def test_a_variant_that_has_not_run_checks_itself(g, monkeypatch):
    with monkeypatch.context() as old_builder:
        pretend(old_builder, "portable")
        built = ilc.compile(dense(g), inputs=g.feeds)
    assert [each["has_self_check"] for each in variants_of(built)] == [True, False]
    assert_same(ilc.load(built.path).run(g.feeds), reference(g.model(), g.feeds))
    archive = artifact.read(built.path)
    assert g.feeds["x"][0].tobytes() not in archive.entries["self-check.bin"].tobytes()
    entries = archive.entries | {"weights.bin": (archive.entries["weights.bin"].view(np.float32) * 1.1).view(np.uint8)}
    manifest = replace(archive.manifest, entries=artifact.describe_entries(entries))
    write_artifact(Path("wrong.ilc"), replace(archive, manifest=manifest, entries=entries))
    with pytest.raises(ilc.MismatchError, match="fails its self-check"):
        ilc.load("wrong.ilc")


@pytest.mark.full
def test_a_build_for_other_machines_keeps_its_budget_through_a_stand_in(g):
    built = ilc.compile(dense(g), "cpu-int8", platform=FOREIGN, calibration=[g.feeds] * 4, max_error=1e-3)
    verification = built.manifest["verification"]
    assert (verification["status"], verification["stand_in"]["status"]) == ("not verified", "verified")
    assert built.manifest["quantization"]["share"] == 0
    assert all(each["name"].startswith(FOREIGN) and each["has_self_check"] for each in variants_of(built))
    assert "stand-in" in ilc_("inspect", built.path)
    with pytest.raises(ilc.UnverifiedError, match="the artifact needs the"):
        ilc.compile(g.model(), platform=FOREIGN, require_verified=True)


def rounded_at_run_time(g):
    quants, scale, zero = g.DynamicQuantizeLinear(g.given(g.rand(3, 64)), out=["q", "s", "z"])
    sums = g.MatMulInteger(quants, g.rng.integers(-60, 60, (64, 75), np.int8), zero)
    g.output(g.Mul(g.Cast(sums, to=1), scale, out="y"))
    return g.model()


def with_a_relu_in_its_rounding(g):
    form = f32(0.02), np.uint8(0)
    g.output(g.DequantizeLinear(g.QuantizeLinear(g.Sub(g.given(g.rand(9, 64)), f32(1)), *form), *form, out="y"))
    return g.model()


@pytest.mark.full
@pytest.mark.parametrize(
    ("make", "target"), [(dense, "cpu-int8"), (rounded_at_run_time, "cpu"), (with_a_relu_in_its_rounding, "cpu")]
)
def test_the_self_check_of_a_quantized_model_compares_values(g, make, target):
    built = ilc.compile(make(g), target, platform=FOREIGN, verify=False)
    assert built.manifest["self_check"]["outputs"]["y"]["limit"] < 0.5


@pytest.mark.full
def test_a_self_check_that_could_see_nothing_is_left_out(g):
    g.output(g.ArgMax(g.given(g.rand(3, 5))))
    manifest = ilc.compile(g.model(), platform=FOREIGN).manifest
    assert manifest["self_check"] is None and "no self-check" in manifest["notes"][-1]


@on_x86_linux
@pytest.mark.full
def test_int16_keeps_its_budget_where_the_builder_has_none(g, monkeypatch):
    x = g.input("x", g.rand(64, 256))
    g.output(g.Sin(g.MatMul(x, g.rand(256, 256, scale=10))), g.MatMul(g.Neg(x), g.rand(256, 256)))
    with monkeypatch.context() as old_builder:
        pretend(old_builder, "portable")
        built = ilc.compile(g.model(), "cpu-int16")
    assert built.manifest["verification"]["variants"] == ["linux-x86_64 portable", "stand-in"]
    assert [each["name"] for each in variants_of(built)] == ["linux-x86_64 avx2", "linux-x86_64 portable"]
    assert built.manifest["quantization"]["share"] == 0.5
    for name, y in ilc.load(built.path).run(g.feeds).items():
        assert np.linalg.norm(y - reference(g.model(), g.feeds)[name]) < 0.005 * np.linalg.norm(y)


@pytest.mark.full
def test_weights_in_blocks_with_zero_points_are_stored_once(monkeypatch):
    monkeypatch.setattr(cpu, "compile_c", lambda *_: b"code")
    model, options = quantized_weights(new_graph(), {}), {"verify": False, "self_check": False}
    alone, together = (
        ilc.compile(model, platform=platforms, cpu=isas, **options).manifest["entries"]["weights.bin"]
        for platforms, isas in (
            ("linux-x86_64", "avx512-vnni"),
            (["linux-x86_64", "linux-aarch64"], ["avx512-vnni", "neon-dot"]),
        )
    )
    assert alone == together


@on_x86_linux
@pytest.mark.full
@pytest.mark.parametrize(("target", "limit"), [("cpu", 1e-4), ("cpu-int8", 0.1)])
def test_a_decoder_s_variants_share_a_layout_of_pages(monkeypatch, target, limit):
    built = compile_decoder(g := build(Form(heads=8, key_heads=2, depth=20)), target, cpu=["avx512-vnni", "avx2"])
    pretend(monkeypatch, "avx2")
    wanted, found = loop(g)(range(70))[1], ilc.load(built.path).run({"input_ids": np.arange(70)})["logits"]
    assert np.linalg.norm(found - wanted) < limit * np.linalg.norm(wanted)


@on_x86_linux
@pytest.mark.full
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
def test_older_processors_under_an_emulator(g, monkeypatch):
    def on(processor, *command):
        return subprocess.run(["qemu-x86_64", "-cpu", processor, *command], input="", capture_output=True, text=True)

    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)  # it would describe the host to the emulated numpy
    built = ilc.compile(dense(g), cpu=["avx512", "avx2"])
    np.savez("x.npz", **g.feeds)
    script = "import sys, ilc, numpy as np; np.savez('y.npz', **ilc.load(sys.argv[1]).run(dict(np.load('x.npz'))))"
    assert on("Haswell", sys.executable, "-c", script, built.path).returncode == 0
    assert_same(dict(np.load("y.npz")), reference(g.model(), g.feeds))
    assert "--cpu portable" in on("Nehalem", sys.executable, "-c", script, built.path).stderr
    for isa, processor, lacks in (("avx512", "Haswell", True), ("avx2", "Nehalem", True), ("avx2", "Haswell", False)):
        ilc_("export", built.path, "-o", "out", "--cpu", isa)
        subprocess.run(["cc", PROGRAM, "-Iout", "out/libmodel.so", "-o", "run"], check=True)
        done = on(processor, "./run", "out/weights.bin", "0")
        assert (done.returncode, f"is for {isa}, which this processor lacks" in done.stderr) == (lacks, lacks)


_TWO_MODELS = """
#include <stdio.h>
#include "first.h"
#include "second.h"
#define RUN(model, MODEL) { \\
    static char weights[MODEL##_WEIGHT_BYTES + 1], error[MODEL##_ERROR_SIZE]; \\
    const size_t size = fread(weights, 1, sizeof weights, fopen("out/" #model ".weights.bin", "rb")); \\
    model##_model *opened = model##_open(weights, size, 2, error); \\
    float x[2] = {1, 2}, y[2]; \\
    if (!opened || model##_run(opened, NULL, (const void *[]){x}, (void *[]){y}, error)) return 1; \\
    printf("%s %g %g\\n", MODEL##_INPUTS[0].name, y[0], y[1]); \\
    model##_close(opened); }
int main(void) { RUN(first, FIRST) RUN(second, SECOND) }
"""


@pytest.mark.linux
def test_two_models_link_into_one_c_program():
    for prefix, op in (("first", "Add"), ("second", "Mul")):
        g = Graph(prefix)
        g.output(getattr(g, op)(g.input('ilc_x"ILC_', g.rand(2)), f32([10, 20])))
        ilc_("export", ilc.compile(g.model(), verify=False).path, "-o", "out", "--prefix", prefix)
    Path("both.c").write_text(_TWO_MODELS)
    flags = ["-Wall", "-Werror", "-Iout", "-Lout", "-lfirst", "-lsecond", "-Wl,-rpath,$ORIGIN/out"]
    subprocess.run(["cc", "both.c", *flags, "-o", "both"], check=True)
    assert subprocess.check_output("./both", text=True) == 'ilc_x"ILC_ 11 22\nilc_x"ILC_ 10 40\n'
    for flags, message in ((["--prefix", "a-b"], "takes a letter"), (["--platform", "macos-arm64"], "It has linux-")):
        assert message in ilc_("export", "model.cpu.ilc", "-o", "out", *flags, status=1)
