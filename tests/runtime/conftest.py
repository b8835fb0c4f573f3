from types import SimpleNamespace

import numpy as np
import pytest

import ilc
from tests.building import RUNNABLE_ISAS, Graph


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """A small text model, compiled for both targets: embeddings with positions, and a product worth threading."""
    g, folder = Graph("encoder"), tmp_path_factory.mktemp("encoder")
    ids = g.input("ids", g.rng.integers(0, 50, (2, 7)), ["batch", "length"])
    gain = g.input("gain", g.rand(2, 7, 1), ["batch", "length", 1])
    positions = g.Slice(g.rand(300, 64), np.array([0]), g.Shape(ids, start=1))
    hidden = g.Mul(g.Add(g.Gather(g.rand(50, 64), ids, name="embed"), positions), gain)
    g.output(g.Tanh(g.MatMul(hidden, g.rand(64, 200, scale=0.1)), out="y"), dims=["batch", "length", 200])
    expected = g.save(folder / "encoder.onnx")
    options = {"cpu": {"cpu": RUNNABLE_ISAS[0]}, "ort-cpu": {}}
    paths = {
        name: ilc.compile(folder / "encoder.onnx", name, folder / f"{name}.ilc", dims={"batch": (1, 2, 64)}, **own).path
        for name, own in options.items()
    }
    return SimpleNamespace(g=g, feeds=g.feeds, expected=expected, paths=paths, path=paths["cpu"])
