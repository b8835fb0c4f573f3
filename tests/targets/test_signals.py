"""Resampling, Einsum, Fourier transforms, and the types beside float32."""

from itertools import product

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto as T
from onnx.reference import ReferenceEvaluator

from tests.building import assert_same, check, compiled, f32, i64, reference, resized_feeds

each_target = pytest.mark.parametrize("target", ["cpu", "wasm"])


@pytest.fixture(autouse=True)
def _recent_opset(g):
    g.opset, g.ir_version = 21, 10


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_resize(g, mode):
    x, size = g.input("x", g.rand(1, 3, 9, 14), [1, 3, "h", "w"]), g.input("size", i64([1, 3, 4, 23]))
    for coordinates, antialias in product(("half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel"), (0, 1)):
        attrs = {"mode": mode, "coordinate_transformation_mode": coordinates, "antialias": antialias}
        g.output(g.Resize(x, "", "", size, exclude_outside=antialias, **attrs))
    g.output(
        g.Resize(x, "", f32([1, 1, 0.6, 1.7]), mode=mode), g.Resize(x, "", g.given(f32([1, 1, 2.5, 0.3])), mode=mode)
    )
    check(g, g.feeds | {"x": g.rand(1, 3, 31, 5), "size": i64([1, 3, 40, 2])})


@each_target
def test_grid_sample(g, target):
    x = g.input("x", g.rand(2, 5, 6, 7), ["n", 5, "h", "w"])
    grid = g.input("grid", g.rand(2, 4, 9, 2), ["n", 4, "across", 2])
    for mode, padding, corners in product(("nearest", "linear"), ("zeros", "border", "reflection"), (0, 1)):
        g.output(g.GridSample(x, grid, mode=mode, padding_mode=padding, align_corners=corners))
    g.output(g.GridSample(x, grid, mode="cubic"))
    model = check(g, resized_feeds(g, n=1, h=2, w=30, across=1), target=target)
    wild = model.run(g.feeds | {"grid": g.rng.choice(f32([np.nan, np.inf, -1e30]), (2, 4, 9, 2))})
    assert all(y.shape == (2, 5, 4, 9) for y in wild.values())


def test_roi_align(g):
    x, corners = g.input("x", g.rand(2, 19, 9, 12)), np.sort(g.rand(7, 2, 2, scale=9) + 9, 1).reshape(7, 4)
    regions = g.input("regions", corners, ["n", 4]), g.input("images", i64([0, 1, 1, 0, 1, 0, 0]), ["n"])
    for mode, ratio, coordinates in product(("avg", "max"), (0, 2), ("half_pixel", "output_half_pixel")):
        attrs = {"mode": mode, "sampling_ratio": ratio, "coordinate_transformation_mode": coordinates}
        g.output(g.RoiAlign(x, *regions, output_height=3, output_width=2, spatial_scale=0.5, **attrs))
    check(g, g.feeds | {"regions": corners[:0], "images": i64([])})


@each_target
def test_random_numbers_are_new_in_each_call_and_node(g, target):
    x = g.given(g.rand(300, 333), ["n", 333])
    g.output(g.RandomNormalLike(x, mean=2.0, scale=3.0), g.RandomUniformLike(x), g.RandomUniformLike(x))
    model = compiled(g, target)
    draws = [y.ravel() for _ in range(2) for y in model.run(g.feeds).values()]
    neighbours = [np.roll(y, shift) for y in draws[:2] for shift in (1, 333)]
    np.testing.assert_allclose(np.corrcoef(draws + neighbours), np.eye(10), atol=0.015)
    np.testing.assert_allclose(np.quantile(draws[0], [0.02275, 0.5, 0.84134]), [-4, 2, 5], atol=0.08)
    np.testing.assert_allclose(np.quantile(draws[1], [0, 0.3, 1]), [0, 0.3, 1], atol=0.005)
    assert np.array_equal(next(iter(compiled(g, target, threads=1).run(g.feeds).values())).ravel(), draws[0])


def test_bernoulli(g):
    g.output(g.Bernoulli(g.given(f32([[0], [0.2], [1]]).repeat(9999, 1)), out="y"))
    np.testing.assert_allclose(compiled(g).run(g.feeds)["y"].mean(1), [0, 0.2, 1], atol=0.02)


def test_integer_powers(g):
    g.output(g.Pow(g.given(i64([2, -3, 7, 1, 0])), g.given(i64([5, 3, 0, 99, 2])), out="y"))
    assert compiled(g).run(g.feeds)["y"].tolist() == [32, -27, 1, 1, 0]


def test_einsum(g):
    a, b = g.given(g.rand(2, 3, 5, 5), ["n", 3, "t", "t"]), g.given(g.rand(2, 5, 3, 7), ["n", "t", 3, 7])
    w = g.rand(3, 7, 4)
    for equation, *inputs in (
        ("bhqk,bkhd->bqhd", a, b),
        ("...ii->...i", a),
        ("bthd,hde->bte", b, w),
        ("bhqk, bkhd, hde -> e", a, b, w),
        ("...d,hde", b, w),
        ("abcd->", a),
        ("abcd,abcd->dcba", b, b),
    ):
        g.output(g.Einsum(*inputs, equation=equation))
    model = compiled(g)
    for feeds in (g.feeds, resized_feeds(g, n=1, t=17)):
        for found, wanted in zip(
            model.run(feeds).values(), ReferenceEvaluator(g.model()).run(None, feeds), strict=True
        ):
            np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4, strict=True)


def test_a_spectrogram_of_any_length(g):
    signal, window = g.input("x", g.rand(2, 1000, 1), ["n", "samples", 1]), f32(np.hanning(400))
    g.output(g.STFT(signal, i64(160), window))
    model = compiled(g)
    for x in (g.feeds["x"], g.rand(1, 400, 1), g.rand(3, 3001, 1)):
        frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], 400, 1)[:, ::160]
        (found,) = model.run({"x": x}).values()
        np.testing.assert_allclose(found[..., 0] + 1j * found[..., 1], np.fft.rfft(frames * window), atol=1e-4)


@each_target
@pytest.mark.parametrize(("dtype", "code"), [(np.float16, T.FLOAT16), (ml_dtypes.bfloat16, T.BFLOAT16)])
def test_every_16_bit_float_converts_exactly(g, dtype, code, target):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        exact = every.astype(np.float32)
        between = np.concatenate([exact[:-1] / 2 + exact[1:] / 2, g.rand(9999) * 10 ** f32(g.rng.uniform(-9, 6, 9999))])
        rounded = between.astype(dtype).astype(np.float32)
    g.output(g.Cast(g.given(every), to=T.FLOAT), g.Cast(g.given(between), to=code))
    wide, narrow = compiled(g, target).run(g.feeds).values()
    np.testing.assert_array_equal(wide, exact)
    np.testing.assert_array_equal(narrow.astype(np.float32), rounded)


@each_target
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 4e-3), (np.float64, 1e-6)])
def test_a_network_in_another_float_type(g, dtype, tolerance, target):
    def network(g, dtype):
        x, w, dense = (each.astype(dtype) for each in values)
        y = g.MaxPool(g.Tanh(g.Conv(g.given(x), w, pads=[1] * 4)), kernel_shape=[2, 2], strides=[2, 2])
        g.output(g.Softmax(g.MatMul(g.Flatten(y), dense)))

    values = [each.astype(np.float16) for each in (g.rand(2, 3, 6, 6), g.rand(4, 3, 3, 3), g.rand(36, 5, scale=0.2))]
    network(g, dtype)
    network(single := type(g)("single"), np.float32)
    (found,), (wanted,) = compiled(g, target).run(g.feeds).values(), reference(single.model(), single.feeds).values()
    assert found.dtype == dtype
    np.testing.assert_allclose(found, wanted, atol=tolerance)


def test_log_softmax_keeps_a_small_probability(g):
    g.output(g.LogSoftmax(g.given(f32([[0, -20, -20], [3, 3, -200]])), out="y"))
    found = compiled(g).run(g.feeds)["y"]
    np.testing.assert_allclose(found[:, 0], [-2 * np.exp(-20), -np.log(2)], rtol=1e-6)


def test_windows_in_one_and_three_axes(g):
    line, cube = g.given(g.rand(2, 6, 20), [2, 6, "t"]), g.given(g.rand(1, 4, 5, 6, 7), [1, 4, "d", 6, 7])
    g.output(g.Conv(line, g.rand(4, 3, 3), group=2, dilations=[4], pads=[8, 0]))
    g.output(g.ConvTranspose(line, g.rand(6, 2, 4), strides=[3], group=3, dilations=[2], output_padding=[1]))
    g.output(g.Conv(cube, g.rand(5, 4, 2, 3, 1), strides=[1, 2, 2]), g.ConvTranspose(cube, g.rand(4, 3, 2, 2, 2)))
    g.output(*g.MaxPool(cube, kernel_shape=[2, 2, 3], dilations=[1, 2, 1], out=["peaks", "at"]))
    g.output(g.LpPool(line, kernel_shape=[3], p=3), g.AveragePool(cube, kernel_shape=[2] * 3, pads=[1] * 6))
    feeds = resized_feeds(g, t=5, d=2)
    assert_same(check(g).run(feeds), reference(g.model(), feeds))


def test_the_fft_is_numpy_s_and_keeps_rows_apart(g):
    wanted, forms = (
        {},
        [(400, 400, 1, 1), (512, 300, 1, 0), (315, 330, 1, 1), (2 * 49 * 3, 294, 2, 0), (8192, 8192, 1, 1)],
    )
    for count, given, parts, onesided in forms:
        (x := g.rand(19, given, parts))[5, 7] = np.nan
        name = g.DFT(g.given(x, ["rows", given, parts]), i64(count), onesided=onesided)
        bins = np.fft.fft(x.astype(float) @ [1, 1j][:parts], count)[:, : count // 2 + 1 if onesided else count]
        wanted[name] = np.stack([bins.real, bins.imag], 2)
        g.output(name)
    model = compiled(g)
    assert sum(each["kind"] == "fft" for each in model.manifest["details"]["kernels"]) == len(forms)
    for name, y in model.run(g.feeds).items():
        assert np.isnan(y[5]).any(-1).all()
        np.testing.assert_allclose(*(np.delete(each, 5, 0) for each in (y, wanted[name])), atol=1e-4)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resizing_a_lone_pixel_repeats_it(g, mode):
    x = g.input("x", g.rand(2, 20, 5, 6), ["n", 20, "h", "w"])
    pooled = g.GlobalAveragePool(x)
    g.output(g.Concat(x, g.Resize(pooled, "", "", g.Shape(x), mode=mode), axis=1))
    g.output(g.Resize(pooled, "", g.given(f32([1, 1, 3.5, 1.2])), mode=mode))
    g.output(g.Resize(g.ReduceMax(x, i64([2])), "", f32([1, 1, 4, 2]), mode=mode))
    check(g)
