"""Weights that come in fewer than 32 bits give the right answer, and stay as small in the artifact."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

import ilc
from ilc.targets import cpu
from tests.building import assert_same, check, compiled, f32, i64, reference, resized_feeds

MS = {"domain": "com.microsoft"}
TARGETS = ["cpu", "wasm"]


def relative_error(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def kinds(model):
    return {kernel["kind"] for kernel in model.manifest["details"]["kernels"]}


def weight_bytes(model):
    return model.manifest["entries"]["weights.bin"]["size"]


def matmul_in_bits(g, x, depth, columns, bits=4, block=32, zeros=None, bias=False, **attrs):
    blocks = -(-depth // block)
    packed = g.rng.integers(256, size=(columns, blocks, block * bits // 8), dtype=np.uint8)
    points = {
        None: "",
        "packed": g.rng.integers(256, size=columns * -(-blocks * bits // 8), dtype=np.uint8),
        "float": g.rand(columns * blocks) + 8,
    }[zeros]
    inputs = x, packed, g.rand(columns * blocks, scale=0.1 / 2**bits), points, "", g.rand(columns) if bias else ""
    return g.MatMulNBits(*inputs, K=depth, N=columns, bits=bits, block_size=block, **attrs, **MS)


@pytest.mark.parametrize("target", TARGETS)
def test_every_form_of_matmul_in_bits(g, target):
    for depth, columns, bits, block, zeros in (
        (256, 130, 4, 32, None),
        (384, 100, 4, 128, "packed"),
        (160, 210, 8, 64, "packed"),
        (160, 210, 8, 32, None),
        (256, 130, 2, 32, None),
        (72, 9, 4, 16, "packed"),
        (64, 9, 4, 32, "float"),
    ):
        x = g.given(g.rand(2, 7, depth), ["n", "t", depth])
        g.output(matmul_in_bits(g, x, depth, columns, bits, block, zeros, bias=bool(zeros)))
    model = compiled(g, target)
    for feeds in (g.feeds, resized_feeds(g, n=1, t=1)):
        wanted = reference(g.model(), feeds)
        assert max(relative_error(y, wanted[name]) for name, y in model.run(feeds).items()) < 5e-5


def test_published_4_bit_weights_run_on_integers_as_they_are(g):
    x = g.input("x", g.rand(3, 256), ["n", 256])
    g.output(matmul_in_bits(g, x, 256, 256, accuracy_level=0), matmul_in_bits(g, x, 256, 256, accuracy_level=4))
    model = compiled(g, cpu="avx2") if ilc.runtime.machine.host()["architecture"] == "x86_64" else compiled(g)
    assert "integer 4-bit block product" in kinds(model) and "product" not in kinds(model)
    assert weight_bytes(model) == 2 * 256 * 256 * (1 / 2 + 4 / 32)
    assert max(map(relative_error, model.run(g.feeds).values(), reference(g.model(), g.feeds).values())) < 1e-2


def test_a_rows_answer_is_the_same_among_few_rows_or_many(g):
    x = g.input("x", g.rand(277, 896), ["n", 896])
    for bits, zeros in ((4, None), (4, "packed"), (8, None), (8, "packed")):
        g.output(matmul_in_bits(g, x, 896, 45, bits, zeros=zeros))
    model, wanted = compiled(g), reference(g.model(), g.feeds)
    whole = model.run(g.feeds)
    assert max(relative_error(y, wanted[name]) for name, y in whole.items()) < 5e-5
    for rows in (1, 11, 12, 13, 19, 133):
        for name, y in model.run({"x": g.feeds["x"][:rows]}).items():
            np.testing.assert_array_equal(y, whole[name][:rows])


def test_blocks_work_in_scratch_that_has_grown_during_the_call(g):
    g.opset, g.ir_version = 23, 11
    kept = g.Compress(g.given(g.rand(1, 1, 900, 256)), g.given(np.arange(900) > 0), axis=2)
    g.output(matmul_in_bits(g, g.Attention(kept, kept, kept), 256, 256))
    found, wanted = compiled(g).run(g.feeds), reference(g.model(), g.feeds)
    assert relative_error(*found.values(), *wanted.values()) < 5e-5


def test_a_nan_or_a_row_of_zeros_stays_in_its_row(g):
    x = g.rand(4, 256)
    x[1, 77], x[2] = np.nan, 0
    g.output(matmul_in_bits(g, g.input("x", x), 256, 256))
    (y,) = compiled(g).run(g.feeds).values()
    assert np.isnan(y[1]).all() and not y[2].any() and np.isfinite(y[[0, 3]]).all()


def test_a_model_with_only_its_weights_quantized_is_held_to_a_tight_limit(g):
    g.output(matmul_in_bits(g, g.input("x", g.rand(3, 256), ["n", 256]), 256, 256))
    (judged,) = ilc.compile(g.model()).manifest["verification"]["outputs"].values()
    assert judged["error"] < 5e-5 and judged["limit"] <= 0.02


@pytest.mark.parametrize("target", TARGETS)
def test_gathering_from_blocks(g, target):
    g.opset, g.ir_version = 21, 10
    ids = g.input("ids", i64([[3, 0], [-1, 3]]), ["n", 2])
    for dtype, bits, has_zeros in (
        (ml_dtypes.int4, 4, 1),
        (ml_dtypes.uint4, 4, 1),
        (np.uint8, 4, 0),
        (np.uint8, 4, 1),
        (np.uint8, 8, 0),
    ):
        per_byte, top = (8 // bits, 256) if dtype is np.uint8 else (1, 8)
        table, zeros = (g.rng.integers(top, size=(9, -(-width // per_byte))).astype(dtype) for width in (96, 3))
        g.output(g.GatherBlockQuantized(table, ids, g.rand(9, 3), *[zeros] * has_zeros, bits=bits, block_size=32, **MS))
    check(g, target=target)


@pytest.mark.parametrize(("bits", "is_tied"), [(4, True), (8, True), (4, False)])
def test_a_table_in_blocks_that_a_gemm_shares_is_stored_once(g, monkeypatch, bits, is_tied):
    monkeypatch.setattr(cpu, "CPU", replace(cpu.CPU, passes=cpu.CPU_INT4.passes))  # as for a decoder
    g.opset, g.ir_version = 21, 10
    packed, scales = g.rng.integers(256, size=(300, 4, 4 * bits), dtype=np.uint8), g.rand(300, 4, scale=0.01)
    ids, how = g.input("ids", i64([[3, 0], [-1, 283]]), ["n", 2]), {"bits": bits, "block_size": 32, **MS}
    g.output(x := g.GatherBlockQuantized(packed.reshape(300, -1), ids, scales if is_tied else 2 * scales, **how))
    g.output(g.MatMulNBits(x, packed, scales, K=128, N=300, **how))
    model = compiled(g)
    assert max(map(relative_error, model.run(g.feeds).values(), reference(g.model(), g.feeds).values())) < 5e-5
    assert (weight_bytes(model) < 1.1 * (packed.nbytes + scales.nbytes)) == is_tied


@pytest.mark.parametrize(
    "name", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "int4", "uint4"]
)
def test_quantizing_to_fp8_and_to_4_bits(g, name):
    g.opset, g.ir_version, dtype = 21, 10, np.dtype(getattr(ml_dtypes, name))
    grid = np.sort(
        np.nan_to_num(
            np.arange(16 if "int" in name else 256, dtype=np.uint8).view(dtype).astype(np.float32), posinf=0, neginf=0
        )
    )
    ties = (grid[1:] + grid[:-1]) / 2
    x = g.input("x", f32([*grid, *ties, *np.nextafter(ties, np.inf), *g.rand(99, scale=5), 1e9, -1e9]) / 2)
    parameters = f32(0.5), np.zeros((), dtype)
    g.output(g.DequantizeLinear(g.QuantizeLinear(x, *parameters), *parameters))
    g.output(g.MatMul(g.given(g.rand(2, 8)), g.DequantizeLinear(g.rand(8, 5, scale=3).astype(dtype), *parameters)))
    wanted = ReferenceEvaluator(g.model()).run(None, g.feeds)
    assert_same(compiled(g).run(g.feeds), dict(zip(g.outputs, wanted, strict=True)))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_weights_stay_16_bit(g, target, dtype):
    def wide(*shape):
        return g.Cast(g.rand(*shape, scale=0.1).astype(dtype), to=1)

    image = g.Conv(g.input("x", g.rand(1, 64, 24, 24)), wide(64, 64, 3, 3), pads=[1] * 4)
    g.output(
        g.MatMul(g.Transpose(image, perm=[0, 2, 3, 1]), wide(64, 128)), g.Gather(wide(300, 64), g.given(i64([299, 1])))
    )
    model = check(g, target=target)
    assert "winograd" in kinds(model)
    assert weight_bytes(model) < 1.05 * g.model().ByteSize()


def test_a_download_is_no_larger_than_its_source(g):
    x = g.Conv(g.input("x", g.rand(1, 64, 24, 24)), g.rand(64, 64, 3, 3, scale=0.05), pads=[1] * 4)
    g.output(matmul_in_bits(g, g.Transpose(x, perm=[0, 2, 3, 1]), 64, 512), g.Conv(x, g.rand(64, 64, 1, 7, scale=0.05)))
    model = check(g, target="wasm")
    assert "winograd" in kinds(model)
    assert weight_bytes(model) < 1.02 * g.model().ByteSize() < model.manifest["details"]["derived_bytes"]


def test_equal_weights_are_derived_once(g):
    g.opset, g.ir_version = 21, 10
    quants, x = g.rng.integers(-99, 99, (8, 16, 1, 1), np.int8), g.input("x", g.rand(1, 16, 3, 3))
    branch = helper.make_graph(
        [
            helper.make_node("DequantizeLinear", [g.const(quants), g.const(f32(0.5))], ["w"]),
            helper.make_node("Conv", [x, "w"], ["y"]),
        ],
        "branch",
        [],
        [helper.make_tensor_value_info("y", 1, None)],
    )
    g.output(g.If(g.input("which", np.array(True)), then_branch=branch, else_branch=branch))
    model = check(g, g.feeds | {"which": np.array(False)}, cpu="portable")
    assert model.manifest["details"]["derived_bytes"] == 4 * quants.size


@pytest.mark.parametrize("per_gate", [False, True])
def test_dynamically_quantized_lstm(g, per_gate):
    dtype, zero = (np.int8, 0) if per_gate else (np.uint8, 131)
    w, r = ((g.rng.integers(-60, 60, (2, depth, 40)) + zero).astype(dtype) for depth in (9, 10))
    shape = (2, 40)[: 1 + per_gate]
    parameters = [x for _ in (w, r) for x in (f32(g.rng.uniform(0.003, 0.006, shape)), np.full(shape, zero, dtype))]
    inputs = (
        g.input("x", g.rand(4, 2, 9), ["t", "n", 9]),
        w,
        r,
        g.rand(2, 80),
        "",
        g.given(g.rand(2, 2, 10), [2, "n", 10]),
    )
    form = {"hidden_size": 10, "direction": "bidirectional", "out": ["y", "h", "c"]}
    g.output(*g.DynamicQuantizeLSTM(*inputs, "", "", *parameters, **form, **MS))
    assert "integer product" in kinds(check(g))


def test_quantized_attention(g):
    quants, scale, zero = g.DynamicQuantizeLinear(g.input("x", g.rand(2, 5, 16), ["n", "t", 16]), out=["q", "s", "z"])
    weights, mask = g.rng.integers(-60, 60, (16, 48), np.int8), g.input("lengths", np.int32([5, 2]), ["n"])
    for scales in (f32(0.01), f32(g.rng.uniform(0.005, 0.01, 48))):
        zeros = np.zeros(scales.shape, np.int8)
        g.output(g.QAttention(quants, weights, g.rand(48), scale, scales, mask, zero, zeros, num_heads=2, **MS))
    check(g)


@pytest.mark.parametrize("op, gates", [("LSTM", 4), ("GRU", 3)])
def test_int8_quantizes_recurrent_layers_and_transposed_convolutions(g, op, gates):
    x = g.input("x", g.rand(6, 2, 32), ["t", "n", 32])
    states = getattr(g, op)(
        x, g.rand(1, gates * 24, 32, scale=0.2), g.rand(1, gates * 24, 24, scale=0.2), hidden_size=24
    )
    g.output(g.ConvTranspose(g.Transpose(g.Squeeze(states, i64([1])), perm=[1, 2, 0]), g.rand(24, 8, 4), strides=[2]))
    model = compiled(g, "cpu-int8")
    assert model.manifest["quantization"]["share"] == 1 and "product" not in kinds(model)
    (found,), (wanted,) = model.run(g.feeds).values(), reference(g.model(), g.feeds).values()
    assert relative_error(found, wanted) < 0.05
    (alone,) = model.run({"x": g.feeds["x"][:, :1]}).values()
    np.testing.assert_array_equal(alone, found[:1])
