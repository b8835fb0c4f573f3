"""Loops that read across their memory, and indices that were expanded, against ONNX Runtime."""

import numpy as np
import pytest

import ilc
from tests.building import RUNNABLE_ISAS, check, compiled, i64, resized_feeds


@pytest.mark.parametrize("isa", RUNNABLE_ISAS)
def test_transposed_reads_at_every_remainder(g, isa):
    x, y = g.given(g.rand(2, 35, 19), ["n", "a", "b"]), g.given(g.rand(2, 19, 35), ["n", "b", "a"])
    turned = g.Transpose(x, perm=[0, 2, 1])
    g.output(turned, g.Add(g.Mul(turned, g.Relu(y)), g.Transpose(g.Exp(x), perm=[0, 2, 1])), g.Transpose(y))
    sizes = (1, 1), (3, 16), (8, 8), (16, 33), (17, 7), (9000, 9), (0, 20)
    check(g, *(resized_feeds(g, n=2, a=a, b=b) for a, b in sizes), cpu=isa)


@pytest.mark.parametrize("target", ["cpu", "wasm"])
def test_an_upsampled_image_leaves_in_planes(g, target):
    x = g.input("x", g.rand(2, 20, 5, 9), ["n", 20, "h", "w"])
    g.output(g.Relu(g.ConvTranspose(x, g.rand(20, 21, 2, 2), strides=[2, 2])))
    g.output(g.DepthToSpace(g.Conv(x, g.rand(72, 20, 1, 1)), blocksize=2))
    check(g, resized_feeds(g, n=1, h=1, w=17), target=target)


@pytest.mark.parametrize("reduction", ["none", "add", "max"])
def test_scattering_by_expanded_indices_keeps_the_order_of_collisions(g, reduction):
    x, rows = g.given(g.rand(6, 20, 3, 5)), g.given(i64([4, -1, 4, 0]).reshape(4, 1, 1, 1))
    nhwc = g.Transpose(g.given(g.rand(4, 3, 5, 20)), perm=[0, 3, 1, 2])
    for updates in (nhwc, g.given(g.rand(4, 20, 3, 5))):
        g.output(g.ScatterElements(x, g.Expand(rows, i64([4, 20, 3, 5])), updates, reduction=reduction))
    across = g.Expand(g.given(i64([2, 2, 0])), i64([4, 11, 2, 3]))
    g.output(g.ScatterElements(x, across, g.given(g.rand(4, 11, 2, 3)), axis=-1, reduction=reduction))
    check(g)


def test_expanded_indices_are_checked_unless_there_are_none(g):
    x, places = g.input("x", g.rand(3, 9, 9), ["n", 9, 9]), g.input("places", g.rng.integers(-9, 9, (1, 9, 9)))
    spread = g.Expand(places, g.Shape(x))
    g.output(g.Transpose(g.GatherElements(x, spread, axis=2), perm=[0, 2, 1]), g.GatherElements(x, spread, axis=1))
    check(g)
    model, wrong = compiled(g), {"places": np.full((1, 9, 9), 9)}
    with pytest.raises(ilc.InputError, match="index out of range"):
        model.run(g.feeds | wrong)
    assert [y.shape for y in model.run(wrong | {"x": g.rand(0, 9, 9)}).values()] == [(0, 9, 9)] * 2


@pytest.mark.parametrize("groups", [1, 4, 24])
def test_an_exported_group_norm_reads_nhwc_in_place(g, groups):
    x = g.Conv(g.input("x", g.rand(2, 20, 5, 9) + 3, ["n", 20, "h", "w"]), g.rand(24, 20, 1, 1))
    for target in ([0, groups, -1], [0, 1, -1], [-1, 2, 12]):
        normalized = g.InstanceNormalization(g.Reshape(x, i64(target)), g.rand(target[1]), g.rand(target[1]))
        g.output(g.Mul(g.Reshape(normalized, g.Shape(x)), g.rand(24, 1, 1)))
    g.output(
        g.LayerNormalization(x, g.rand(1), axis=2),
        g.LayerNormalization(g.Transpose(x, perm=[0, 3, 1, 2]), g.rand(1), axis=2),
    )
    check(g, resized_feeds(g, n=1, h=2, w=300))
