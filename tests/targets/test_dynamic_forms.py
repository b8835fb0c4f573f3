"""Operators whose ranks, lengths or weights depend on the sizes of a call, and convolutions in their rarer forms."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import ilc
from ilc.pipeline import quantize
from tests.building import Graph, check, compiled, f32, i64, info, resized_feeds


def test_squeezing_every_axis_takes_any_batch_but_one(g):
    pooled = g.GlobalAveragePool(g.input("x", g.rand(3, 8, 4, 4), ["n", 8, 4, 4]))
    g.output(g.MatMul(g.Squeeze(pooled), g.rand(8, 5)))
    model = check(g, resized_feeds(g, n=2), verify=True)
    assert model.manifest["verification"]["status"] == "verified"
    assert "n must be 2 or more" in model.manifest["notes"][0]
    with pytest.raises(ilc.InputError, match=r"Squeeze.*compile with --dim n=1"):
        model.run(resized_feeds(g, n=1))
    g.feeds = resized_feeds(g, n=1)
    check(g, dims={"n": 1})


def test_a_squeeze_that_may_be_meant_for_a_dynamic_axis_asks_for_its_size(g):
    x = g.input("x", g.rand(1, 8), ["n", 8])
    g.output(g.Conv(g.Unsqueeze(g.Squeeze(x), i64([0, 1])), g.rand(2, 1, 3)))
    with pytest.raises(ilc.UnsupportedError, match="--dim n=1"):
        compiled(g)
    pooled = Graph("pooled")
    pooled.output(pooled.Squeeze(pooled.MaxPool(pooled.input("x", g.rand(2, 3, 6), [2, 3, "t"]), kernel_shape=[6])))
    with pytest.raises(ilc.UnsupportedError, match="fix it with --dim"):
        compiled(pooled)


@pytest.mark.parametrize("table", [f32([[1, 2]]), None], ids=["one row", "equal rows"])
def test_an_index_is_checked_where_every_position_gives_the_same(g, table):
    x = g.ConstantOfShape(g.Shape(g.given(g.rand(3, 2), ["n", 2]))) if table is None else table
    g.output(g.Gather(x, g.input("index", i64([0, -1]))))
    with pytest.raises(ilc.InputError, match="out of range"):
        check(g).run(g.feeds | {"index": i64([0, 5])})


def test_squeezing_a_dynamic_axis_requires_it_to_be_one(g):
    x = g.input("x", g.rand(2, 1, 8), ["n", "c", 8])
    then = helper.make_graph(
        [helper.make_node("Squeeze", [x, g.const(i64([1]))], ["a"])], "then", [], [info("a", None)]
    )
    other = helper.make_graph([helper.make_node("Identity", [x], ["b"])], "else", [], [info("b", None)])
    g.output(g.Relu(g.If(g.Equal(g.Gather(g.Shape(x), i64([1])), i64([1])), then_branch=then, else_branch=other)))
    with pytest.raises(ilc.InputError, match="the axis that it squeezes must be 1"):
        check(g).run(resized_feeds(g, n=2, c=3))


@pytest.mark.parametrize("sides", [2, 3])
def test_affine_grid(g, sides):
    g.opset, g.ir_version = 20, 9
    x = g.input("x", g.rand(2, 1, *[3, 4, 5][:sides]), ["n", 1, *"abc"[:sides]])
    theta = g.input("theta", g.rand(2, sides, sides + 1), ["n", sides, sides + 1])
    g.output(*(g.AffineGrid(theta, g.Shape(x), align_corners=aligned) for aligned in (0, 1)))
    check(g, resized_feeds(g, n=1, a=2, b=7, c=2))


def test_weights_whose_number_depends_on_the_batch(g):
    weights = g.Reshape(
        g.Mul(g.rand(1, 4, 8, 3, 3), g.input("style", g.rand(2, 1, 8, 1, 1), ["n", 1, 8, 1, 1])), i64([-1, 8, 3, 3])
    )
    g.output(g.Conv(g.input("x", g.rand(1, 8, 6, 6)), weights, pads=[1] * 4))
    check(g, resized_feeds(g, n=19))


def test_chunks_and_items_of_a_dynamic_axis(g):
    x = g.input("x", g.rand(7, 4), ["t", 4])
    length = g.Gather(g.Shape(x), i64(0))
    parts = g.SplitToSequence(x, g.Div(g.Add(length, i64(2)), i64(3)))
    steps = [
        helper.make_node("SequenceAt", [g.SplitToSequence(x, keepdims=0), "turn"], ["row"]),
        helper.make_node("Tanh", ["row"], ["item"]),
        helper.make_node("Identity", ["go"], ["again"]),
    ]
    given = [info("turn", [], TensorProto.INT64), info("go", [], TensorProto.BOOL)]
    body = helper.make_graph(steps, "body", given, [info("again", [], TensorProto.BOOL), info("item", None)])
    g.output(g.SequenceAt(parts, i64(1)), g.SequenceAt(parts, i64(-1)), g.Loop(length, np.array(True), body=body))
    with pytest.raises(ilc.InputError, match="SequenceAt"):
        check(g, resized_feeds(g, t=2)).run(resized_feeds(g, t=1))


def test_fourier_transforms_of_a_dynamic_length(g):
    real, both = (g.given(g.rand(2, 12, parts, scale=0.2), ["n", "t", parts]) for parts in (1, 2))
    g.output(g.DFT(real, axis=1, onesided=1), g.DFT(both, axis=1), g.DFT(both, axis=1, inverse=1))
    with pytest.raises(ilc.InputError, match="too long: 5000, and the limit is 4096"):
        check(g, resized_feeds(g, n=1, t=1), resized_feeds(g, n=3, t=7)).run(resized_feeds(g, n=1, t=5000))


def test_attention_with_a_dynamic_head_size(g):
    g.opset, g.ir_version = 23, 11
    q, k = g.given(g.rand(2, 2, 3, 72), ["n", 2, "t", "d"]), g.given(g.rand(2, 2, 5, 72), ["n", 2, "s", "d"])
    g.output(g.Attention(q, k, k))
    check(g, resized_feeds(g, n=1, t=1, s=37, d=5))


@pytest.mark.parametrize("target", ["cpu", "wasm"])
def test_sine_and_cosine_of_doubles(g, target):
    x = np.concatenate([g.rng.standard_normal(999) * 10.0 ** g.rng.integers(-9, 9, 999), np.arange(-9, 9) * np.pi / 2])
    g.output(g.Sin(g.input("x", x)), g.Cos("x"))
    np.testing.assert_allclose(
        [*compiled(g, target).run(g.feeds).values()], [np.sin(x), np.cos(x)], rtol=1e-15, atol=1e-22
    )


def test_tensorflows_half_pixel_repeats_pixels(g):
    g.opset, g.ir_version = 11, 6
    form = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}
    g.output(g.Resize(g.input("x", g.rand(1, 2, 30, 41)), f32([]), f32([1, 1, 3, 2]), **form))
    check(g)


@pytest.mark.parametrize("seed", range(2))
def test_random_transposed_convolutions(seed):
    g = Graph(f"transposed {seed}")
    for _ in range(12):
        sides, groups = g.rng.integers(1, 4), int(g.rng.choice([1, 1, 2]))
        kernel, strides = g.rng.integers(1, 7, sides), g.rng.integers(1, 5, sides)
        form = {"strides": strides.tolist(), "pads": g.rng.integers(0, np.tile((kernel + 1) // 2, 2)).tolist()}
        form |= {"output_padding": g.rng.integers(0, strides).tolist(), "group": groups}
        x = g.given(g.rand(2, 3 * groups, *[4] * sides), ["n", 3 * groups, *"abc"[:sides]])
        g.output(g.ConvTranspose(x, g.rand(3 * groups, 2, *kernel, scale=0.3), g.rand(2 * groups), **form))
    check(g, resized_feeds(g, n=1, a=1, b=2, c=1))


def test_a_transposed_convolution_does_only_the_work_that_it_needs(g):
    g.output(g.ConvTranspose(g.input("x", g.rand(1, 32, 50)), g.rand(32, 16, 16, scale=0.1), strides=[8], pads=[4, 4]))
    kernels = check(g, direct=True).manifest["details"]["kernels"]
    assert sum(int(each["operations"]) for each in kernels if each["kind"] != "loops") == 2 * 51 * 32 * 16 * 16


@pytest.mark.parametrize("taps, dilation", [(2, 1), (3, 5), (4, 1), (5, 2), (7, 12), (11, 32)])
def test_winograd_along_a_line(g, taps, dilation):
    x = g.input("x", g.rand(2, 33, 700), ["n", 33, "t"])
    weights = g.rand(65, 33, taps, scale=0.03)
    g.output(g.Add(g.Conv(x, weights, dilations=[dilation], pads=[(taps - 1) * dilation, 0]), g.rand(65, 1)))
    model = check(g, resized_feeds(g, n=1, t=1), resized_feeds(g, n=3, t=145))
    assert taps == 2 or "winograd" in {kernel["kind"] for kernel in model.manifest["details"]["kernels"]}


def test_deformable_convolution(g):
    g.opset, g.ir_version = 19, 9
    x, form = (
        g.input("x", g.rand(2, 12, 7, 6), ["n", 12, "h", "w"]),
        {"pads": [1, 0, 2, 1], "strides": [2, 1], "dilations": [1, 2]},
    )
    offsets, mask = (g.Conv(x, g.rand(count, 12, 3, 2, scale=0.3), **form) for count in (36, 18))
    g.output(g.DeformConv(x, g.rand(4, 6, 3, 2, scale=0.1), offsets, g.rand(4), mask, group=2, offset_group=3, **form))
    check(g, resized_feeds(g, n=1, h=1, w=2))


def test_folding_unpooling_unique_slices_and_determinants(g):
    g.opset = 18
    x = g.input("x", g.rand(2, 12, 6, 4), ["n", 12, 6, 4])
    g.output(
        g.Col2Im(
            g.Reshape(x, i64([0, 12, 24])),
            i64([11, 7]),
            i64([3, 2]),
            strides=[2, 1],
            dilations=[1, 3],
            pads=[1, 0, 1, 0],
        )
    )
    form = {"kernel_shape": [2, 2], "strides": [2, 2]}
    g.output(g.MaxUnpool(*g.MaxPool(x, out=["peaks", "places"], **form), **form))
    rows = g.given(g.rng.integers(2, size=(2, 40, 2)), [2, "t", 2])
    g.output(*g.Unique(rows, axis=1, sorted=0, out=["distinct", "firsts", "inverse", "counts"]))
    g.output(g.Det(g.given(f32([[[0, 2], [3, 1]], [[1, 2], [2, 4]]]))), g.Det(g.given(g.rand(5, 5))))
    check(g)


def test_a_refusal_comes_before_calibration(g, monkeypatch):
    g.output(g.Atan(g.Cast(g.MatMul(g.input("x", g.rand(2, 16)), g.rand(16, 8)), to=TensorProto.DOUBLE)))
    monkeypatch.setattr(quantize, "collect", lambda *_, **__: pytest.fail("it calibrates"))
    with pytest.raises(ilc.UnsupportedError, match="Atan: it is supported for float32, not for float64"):
        ilc.compile(g.model(), "cpu-int8", calibration=[g.feeds] * 4)


def test_an_engine_asks_for_the_length_of_a_sound(g):
    sound = g.Unsqueeze(g.input("x", g.rand(1, 400), ["batch", "sequence_length"]), i64([1]))
    g.output(g.Conv(sound, g.rand(8, 1, 10), strides=[5]))
    with pytest.raises(ilc.OptionError, match="--dim sequence_length=MIN:TYPICAL:MAX"):
        ilc.compile(g.model(), "trt", defer=True)


def test_pads_that_are_partly_data_leave_the_other_sizes_known(g):
    """As PyTorch exports them."""
    x, extra = g.input("x", g.rand(2, 8, 10), ["n", 8, "t"]), g.input("extra", i64([2]))
    pairs = g.Reshape(g.Concat(i64([3]), extra, i64([0] * 4), axis=0), i64([-1, 2]))
    pads = g.Reshape(g.Transpose(g.Slice(pairs, i64([-1]), i64([-(2**63) + 1]), i64([0]), i64([-1]))), i64([-1]))
    g.output(g.Pad(x, pads, mode="reflect"))
    model = check(g, *({"x": g.rand(3, 8, 7), "extra": i64([count])} for count in (0, 4)))
    assert model.outputs[0].shape[:2] == ("n", 8)
