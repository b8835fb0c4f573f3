"""The integer kernels against exact arithmetic in numpy, on seeded shapes and at the ends of every range."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from onnx import TensorProto as T
from onnx.reference import ReferenceEvaluator

import ilc
from ilc.targets.codegen.choices import Choices
from ilc.targets.codegen.ir.formats import schedules_of
from ilc.targets.codegen.isa import ISAS
from tests.building import RUNNABLE_ISAS, assert_same, check, compiled, f32, reference, resized_feeds
from tests.targets.test_exports import run_export, sanitized  # noqa: F401

each_isa = pytest.mark.parametrize("isa", RUNNABLE_ISAS)


@pytest.fixture(autouse=True)
def _recent_opset(g):
    g.opset, g.ir_version = 21, 10


def extreme(g, dtype, *shape):
    """Mostly the lowest and the highest values, which saturate 16-bit sums of two products."""
    limits = np.iinfo(dtype)
    choices = [limits.min, limits.max, limits.max, limits.min + 1, *g.rng.integers(limits.min, limits.max, 2)]
    return np.asarray(g.rng.choice(choices, shape), dtype)


def kinds(model):
    return {kernel["kind"] for kernel in model.manifest["details"]["kernels"]}


@each_isa
@pytest.mark.parametrize("seed", range(2))
def test_matrix_products_are_exact(g, isa, seed):
    wanted = {}
    for _ in range(10):
        rows, depth, columns = (int(g.rng.integers(1, most)) for most in (20, g.rng.choice([9, 80, 3000]), 90))
        x_type, w_type = g.rng.choice([np.uint8, np.int8], 2)
        x, w = extreme(g, x_type, 2, rows, depth), extreme(g, w_type, depth, columns)
        x_zero, w_zero = extreme(g, x_type), extreme(g, w_type, columns) * np.array(g.rng.integers(2), w_type)
        y = g.MatMulInteger(g.given(x), w, g.given(x_zero) if g.rng.integers(2) else x_zero, w_zero)
        wanted[y] = ((x.astype(np.int64) - x_zero) @ (w.astype(np.int64) - w_zero)).astype(np.int32)
    g.output(*wanted)
    model = compiled(g, cpu=isa)
    assert_same(model.run(g.feeds), wanted)
    assert "integer product" in kinds(model)
    assert "product" not in kinds(model)


@each_isa
@pytest.mark.parametrize("outliers", [1, 5, 40])
def test_a_few_large_pairs_among_small_weights(g, isa, outliers):
    """Shallow and deep, with whole panels and with a narrow one, and with a depth that is no multiple of two words."""
    wanted = {}
    for rows, depth, columns in ((18, 130, 37), (205, 128, 37), (1, 256, 100), (16, 2400, 64), (140, 1024, 400)):
        x, w = extreme(g, np.uint8, rows, depth), g.rng.integers(-30, 30, (depth, columns), np.int8)
        for row, column in g.rng.integers((depth // 2, columns), size=(outliers, 2)):
            w[2 * row : 2 * row + 2, column] = g.rng.choice([-128, 127, -64, 64])
        wanted[g.MatMulInteger(g.given(x), w, np.uint8(3))] = ((x.astype(np.int64) - 3) @ w).astype(np.int32)
    g.output(*wanted)
    assert_same(compiled(g, cpu=isa).run(g.feeds), wanted)


def test_a_schedule_takes_the_small_weights_of_each_panel_first():
    w, avx2 = np.zeros((80, 20), np.int8), ISAS["avx2"]
    assert schedules_of(w, avx2) is None
    w[[8, 9], 3], w[[16, 20], 15], w[[0, 5], 19] = 100, -65, 65
    assert schedules_of(w, avx2).tolist() == [
        [8, 9, 0, 6, 8, 10, 12, 14, 16, 18, 4, 2],
        [9, 10, 2, 4, 6, 8, 10, 12, 14, 16, 18, 0],
    ]
    assert schedules_of(w, ISAS["avx512-vnni"]) is None
    assert schedules_of(np.full_like(w, 127), avx2) is None


def test_either_integer_operand_may_be_a_vector(g):
    x, w = extreme(g, np.uint8, 3, 20), extreme(g, np.int8, 20, 5)
    pairs = (x[0], w), (x, w[:, 0]), (x[0], w[:, 0])
    wanted = {g.MatMulInteger(g.given(a), b, np.uint8(7)): np.int32((a.astype(int) - 7) @ b) for a, b in pairs}
    g.output(*wanted)
    assert_same(compiled(g).run(g.feeds), wanted)


def test_the_check_is_exact_where_onnx_runtime_saturates(g):
    """Without VNNI it does on these weights, and no other oracle has this operator."""
    weights = np.tile(extreme(g, np.int8, 1, 16), (64, 1))
    g.output(g.DynamicQuantizeMatMul(g.given(g.rand(8, 64)), weights, np.float32(0.01), domain="com.microsoft"))
    (check,) = ilc.compile(g.model()).manifest["verification"]["outputs"].values()
    assert check["error"] < 1e-5


@each_isa
def test_the_worst_cases_on_each_side_of_the_pair_limit(g, isa):
    x, wanted = np.full((7, 60_000), 255, np.uint8), {}
    g.input("x", x)
    for pair in ([64, 64], [127, 1], [-128, 0], [127, 2], [-64, -65], [127, 127], [-128, -128], [127, -128]):
        w = np.resize(np.array(pair, np.int8), (17, 60_000)).T
        wanted[g.MatMulInteger("x", w)] = np.full((7, 17), 255 * 30_000 * sum(pair), np.int32)
    g.output(*wanted)
    assert_same(compiled(g, cpu=isa).run(g.feeds), wanted)


@each_isa
def test_the_worst_cases_on_each_side_of_the_limit_on_four_weights(g, isa):
    x, wanted = np.resize(np.uint8([255] * 8 + [255, 0] * 4), (7, 8208)), {}
    g.input("x", x)
    for four in ([32] * 4, [-32] * 4, [33, 32, 32, 32], [127, -128, 1, 0], [127, -127, 127, -127], [-128, 0, -1, 0]):
        w = np.resize(np.int8(four)[[0, 1, 0, 1, 2, 3, 2, 3]], (17, 8208)).T
        wanted[g.MatMulInteger("x", w)] = x.astype(np.int32) @ w
    g.output(*wanted)
    assert_same(compiled(g, cpu=isa).run(g.feeds), wanted)


def convolve(x, w, group, stride, pad):
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)]), w.shape[2:], (2, 3))
    windows = windows[:, :, ::stride, ::stride].reshape(
        len(x), group, w.shape[1], -1, *windows[0, 0, ::stride, ::stride].shape[1:]
    )
    result = np.einsum("ngchwij,gfcij->ngfhw", windows, w.reshape(group, -1, *w.shape[1:]))
    return result.reshape(len(x), len(w), *result.shape[3:])


@each_isa
@pytest.mark.parametrize(("image", "routine"), [((9, 11), "integer product"), ((5, 23), "integer planar")])
def test_convolutions_are_exact(g, isa, image, routine):
    wanted = {}
    for channels, features, group, size in [
        (3, 8, 1, 7),
        (1, 5, 1, 3),
        (18, 70, 1, 3),
        (64, 16, 1, 1),
        (15, 6, 3, 2),
        (21, 21, 21, 3),
        (8, 16, 8, 7),
    ]:
        x_type, w_type = g.rng.choice([np.uint8, np.int8], 2)
        x, w = extreme(g, x_type, 2, channels, *image), extreme(g, w_type, features, channels // group, size, size)
        x_zero, w_zero, stride, pad = extreme(g, x_type), extreme(g, w_type), int(g.rng.integers(1, 3)), size // 2
        zero = g.given(x_zero) if features % 2 else x_zero
        y = g.ConvInteger(g.given(x), w, zero, w_zero, group=group, strides=[stride] * 2, pads=[pad] * 4)
        wanted[y] = convolve(x.astype(np.int64) - x_zero, w.astype(np.int64) - w_zero, group, stride, pad).astype(
            np.int32
        )
    g.output(*wanted)
    model = compiled(g, cpu=isa)
    assert_same(model.run(g.feeds), wanted)
    assert {routine, "integer product", "integer depthwise"} <= kinds(model)


@pytest.mark.parametrize("isa", [isa for isa in RUNNABLE_ISAS if isa != "portable"])
def test_winograd_on_bytes_is_exact(g, isa, monkeypatch):
    monkeypatch.setattr(Choices, "wanted", lambda *_: "winograd-4")
    g.given(extreme(g, np.uint8, 1, 130, 4, 4), ["n", 130, "h", "w"])
    filters = [extreme(g, np.int8, 70, 130, 3, 3)]
    # The largest sums that it can tell, and then one more, which is left to a plain product.
    for total in (2**25 // 255, 2**25 // 255 + 1):
        w = np.diff(np.minimum(np.arange(130 * 9 + 1) * 127, total)).astype(np.int8).reshape(1, 130, 3, 3)
        filters.append(np.concatenate([w, -w] * 35))
    g.output(*(g.ConvInteger("x0", w, np.uint8(201), pads=[1] * 4) for w in filters))
    model = compiled(g, cpu=isa)
    routines = [each["kind"] for each in model.manifest["details"]["kernels"] if each["kind"] != "loops"]
    assert routines == ["integer winograd", "integer winograd", "integer product"]
    images = [extreme(g, np.uint8, n, 130, h, w) for n, h, w in ((1, 1, 1), (3, 5, 7), (1, 30, 21))]
    for x in (*images, np.full((1, 130, 6, 6), 255, np.uint8)):
        wanted = (convolve(x.astype(np.int32) - 201, w.astype(np.int32), 1, 1, 1) for w in filters)
        assert_same(model.run({"x0": x}), dict(zip(g.outputs, wanted, strict=True)))


def test_winograd_on_bytes_is_chosen_by_size_and_stays_inside_its_buffers(g, sanitized):  # noqa: F811
    for side in (30, 7):
        x = g.given(extreme(g, np.uint8, 1, 126, side, side))
        g.output(g.ConvInteger(x, extreme(g, np.int8, 131, 126, 3, 3) // 2, np.uint8(3), pads=[1] * 4))
    model = sanitized(g, cpu="avx2" if "avx2" in RUNNABLE_ISAS else pytest.skip("needs AVX2"))
    assert {"integer winograd", "integer product"} <= kinds(model)
    wanted = compiled(g, direct=True).run(g.feeds)
    assert_same(run_export(["./checked"], model.manifest, g.feeds, wanted), wanted)


def test_quantize_and_dequantize(g):
    x = g.given(f32(np.r_[np.arange(-20, 20) / 4, 1e9, -1e9, np.inf, -np.inf, g.rand(76, scale=40)]).reshape(2, 3, 20))
    for scale, zero, attrs in [
        (f32(0.5), np.uint8(7), {}),
        (f32(0.3), np.int8(-5), {}),
        (f32(0.01), np.int16(100), {}),
        (f32([0.5, 1, 2]), np.int8([1, 2, 3]), {"axis": 1}),
        (np.abs(g.rand(2, 3, 3)) + 0.1, extreme(g, np.uint8, 2, 3, 3), {"axis": -1, "block_size": 8}),
    ]:
        codes = g.QuantizeLinear(x, scale, zero, **attrs)
        g.output(codes, g.DequantizeLinear(codes, scale, zero, **attrs))
    g.output(
        g.QuantizeLinear(x, f32(1), output_dtype=T.INT8), *g.DynamicQuantizeLinear(g.given(g.rand(50)), out=list("qsz"))
    )
    check(g)


def test_scales_that_cannot_leave_the_sum_are_computed_in_float(g):
    by_depth = np.abs(g.rand(16)) + 0.1
    x = g.DequantizeLinear(g.given(extreme(g, np.uint8, 3, 16)), by_depth / 100, axis=1)
    g.output(g.MatMul(x, g.DequantizeLinear(extreme(g, np.int8, 16, 16), f32(0.01))))
    x = g.DequantizeLinear(g.given(extreme(g, np.uint8, 3, 16)), f32(0.01))
    g.output(g.MatMul(x, g.DequantizeLinear(extreme(g, np.int8, 16, 16), by_depth / 100, axis=0)))
    assert "integer product" not in kinds(check(g))


@pytest.mark.parametrize("target", ["cpu", "cpu-int8"])
def test_qlinear_operators_keep_their_scales(g, target):
    """Scales that are powers of two make every step exact, so the codes must be equal."""
    x, scale, zero = g.given(extreme(g, np.uint8, 1, 20, 6, 6)), f32(2**-6), np.uint8(120)
    w_scales, bias = f32(2.0 ** g.rng.integers(-9, -6, 8)), g.rng.integers(-999, 999, 8).astype(np.int32)
    conv = g.QLinearConv(
        x,
        scale,
        zero,
        extreme(g, np.int8, 8, 20, 3, 3),
        w_scales,
        np.zeros(8, np.int8),
        f32(0.25),
        zero,
        bias,
        pads=[1] * 4,
    )
    g.output(
        conv, g.QLinearMatMul(conv, f32(0.25), zero, extreme(g, np.uint8, 6, 5), scale, np.uint8(128), f32(1), zero)
    )
    model = compiled(g, target)
    assert_same(model.run(g.feeds), dict(zip(g.outputs, ReferenceEvaluator(g.model()).run(None, g.feeds), strict=True)))
    assert (model.manifest["quantization"]["scales"], model.manifest["quantization"]["share"]) == ("imported", 1)
    assert "product" not in kinds(model)


@pytest.mark.parametrize("isa", [isa for isa in RUNNABLE_ISAS if isa != "portable"])
def test_attention_in_16_bits_is_near_and_cannot_overflow(g, isa):
    g.opset, g.ir_version = 23, 11
    q, k = (g.given(g.rand(1, 2, 3, 40), [1, 2, name, 40]) for name in ("queries", "keys"))
    v, mask = g.given(g.rand(1, 2, 3, 70), [1, 2, "keys", 70]), g.given(g.rand(3, 3), ["queries", "keys"])
    g.output(y := g.Attention(q, k, v, mask, name="attend"), g.MatMul(q, g.rand(40, 8)))
    model = compiled(g, "cpu-int8", cpu=isa)
    assert "int16" in [each["precision"] for each in model.manifest["details"]["kernels"]]
    for queries, keys in ((1, 1), (7, 17), (13, 32), (5, 53), (2, 700), (2, 4097)):
        feeds = resized_feeds(g, queries=queries, keys=keys)
        feeds[mask][0] = -np.inf
        extreme = feeds | {name: np.full_like(feeds[name], 1e3) for name in (k, v)}
        for each in (feeds, extreme | {q: np.full_like(feeds[q], -1e-3), mask: np.zeros_like(feeds[mask])}):
            wanted = reference(g.model(), each)[y]
            assert np.linalg.norm(model.run(each)[y] - wanted) <= 1e-3 * np.linalg.norm(wanted)
    for name in (q, k, v):
        for poison in (np.nan, np.inf):
            for queries in (1, 2):
                (feeds := resized_feeds(g, queries=queries, keys=9))[name][0, 0, 0, 0] = poison
                # An infinite key can have a score of -inf, and so do no harm.
                is_harmless = name == k and poison == np.inf and (feeds[q][0, 0, :, 0] < 0).all()
                assert np.isfinite(model.run(feeds)[y]).all((0, 2, 3)).tolist() == [is_harmless, True]
    if isa == "simd128":
        kept = compiled(g, "cpu-int8", cpu=isa, keep_float="attend")
        assert "int16" not in [each["precision"] for each in kept.manifest["details"]["kernels"]]
