"""The vector functions of c/math.h against float64, over the whole range of float32."""

import math

import numpy as np
import pytest

from tests.building import RUNNABLE_ISAS, compiled, f32

SPECIAL = [0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 1e-42, 88.7, 89, -87, -103, -110, 3e38, np.inf, -np.inf, np.nan]
EXACT = {
    "Cos": np.cos,
    "Sin": np.sin,
    "Erf": np.vectorize(math.erf),
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Floor": np.floor,
    "Log": np.log,
    "Log1p": np.log1p,
    "Relu": lambda x: np.maximum(x, 0),
    "Round": np.round,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(0, x),
    "Tanh": np.tanh,
}


@pytest.mark.parametrize("isa", RUNNABLE_ISAS)
def test_within_a_few_units_in_the_last_place(g, isa):
    g.opset = 29
    sizes = np.exp(g.rng.uniform(-100, 88, 20_000))
    x = f32(np.r_[SPECIAL, sizes, -sizes, g.rng.uniform(-10, 10, 40_000), np.arange(-50, 50) / 2])
    pairs = np.c_[np.reshape(np.meshgrid(SPECIAL, SPECIAL), (2, -1)), g.rng.uniform([[0], [-20]], 20, (2, 20_000))]
    base, exponent = f32(pairs)
    for name, values in {"x": x, "base": base, "exponent": exponent}.items():
        g.input(name, values)
    g.output(*(getattr(g, op)("x", out=op) for op in EXACT))
    g.output(g.Pow("base", "exponent", out="Pow"))

    with np.errstate(all="ignore"):
        wanted = {op: function(x.astype(float)) for op, function in EXACT.items()}
        wanted["Pow"] = base.astype(float) ** exponent
        for op, found in compiled(g, cpu=isa).run(g.feeds).items():
            np.testing.assert_allclose(found, f32(wanted[op]), rtol=6e-7, atol=1e-38, err_msg=op)


@pytest.mark.parametrize("isa", RUNNABLE_ISAS)
def test_sine_and_cosine_beside_their_zeros(g, isa):
    x = f32(np.r_[np.arange(200_000), g.rng.integers(2**25, size=200_000)] * (np.pi / 2))
    g.output(g.Sin(g.input("x", x)), g.Cos("x"))
    wanted = [np.sin(x.astype(float)), np.cos(x.astype(float))]
    np.testing.assert_allclose([*compiled(g, cpu=isa).run(g.feeds).values()], wanted, rtol=6e-7)


def test_exact_powers_come_out_exact(g):
    g.output(g.Pow(g.given(f32([2, 10, 3, 16, -2])), g.given(f32([10, 6, 5, 0.5, 3])), out="y"))
    assert compiled(g).run(g.feeds)["y"].tolist() == [1024, 1e6, 243, 4, -8]
