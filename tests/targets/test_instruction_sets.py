"""Which instruction set a build picks by itself, on machines that are made up."""

import numpy as np
import pytest

import ilc
from ilc.runtime import machine
from ilc.targets import cpu
from ilc.targets.codegen.isa import ISAS
from tests.building import f32, i64
from tests.targets.test_control_flow import body


def codes(g, *shape):
    return g.DequantizeLinear(g.rng.integers(-60, 60, shape, np.int8), f32(0.01))


def rounded(g, x):
    return g.DequantizeLinear(g.QuantizeLinear(x, f32(0.03), np.uint8(128)), f32(0.03), np.uint8(128))


def floats(g, x):
    return g.MatMul(x, g.rand(16, 16))


def no_layers(g, x):
    return g.Relu(x)


def quantized(g, x):
    return g.MatMul(rounded(g, x), codes(g, 16, 16))


def quantized_weights(g, x):
    return g.MatMul(x, codes(g, 16, 16))


def quantized_depthwise(g, x):
    return g.Conv(rounded(g, x), codes(g, 16, 1, 3, 3), group=16)


def quantized_body(g, x):
    step = body(g, lambda i, on, rows: [on, quantized(g, rows)], i=7, on=9, rows=1)
    return g.Loop(g.given(i64(3)), np.array(True), x, body=step)


@pytest.mark.parametrize(("plain", "extended"), [("avx512", "avx512-vnni"), ("neon", "neon-dot")])
@pytest.mark.parametrize(
    ("model", "target", "multiplies_integers"),
    [
        (floats, "cpu", False),
        (floats, "cpu-int8", True),
        (no_layers, "cpu-int8", False),
        (quantized, "cpu", True),
        (quantized_weights, "cpu", False),
        (quantized_depthwise, "cpu", False),
        (quantized_body, "cpu", True),
    ],
)
def test_an_artifact_asks_for_integer_instructions_if_it_uses_them(
    g, monkeypatch, model, target, multiplies_integers, plain, extended
):
    def built_for(**options):
        manifest = ilc.compile(g.model(), target, verify=False, self_check=False, **options).manifest
        isa = ISAS[manifest["options"]["cpu"]]
        assert manifest["requires"]["cpu_features"] == list(isa.features) and isa in compiled_for
        return isa.name

    compiled_for = []
    monkeypatch.setattr(machine, "host", lambda: {"os": "linux", "architecture": ISAS[extended].architecture})
    monkeypatch.setattr(machine, "cpu_features", lambda: list(ISAS[extended].features))
    monkeypatch.setattr(cpu, "compile_c", lambda source, host, triple, isa, *_: compiled_for.append(isa) or b"code")
    g.output(model(g, g.given(g.rand(1, 16, 4, 16))))
    assert built_for() == (extended if multiplies_integers else plain)
    assert built_for(cpu=plain) == plain
