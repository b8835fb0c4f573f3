"""Products whose operands have a scale for each block, against numpy in float64."""

import numpy as np
import pytest

import ilc
from ilc.passes.quantization.blocks import round_in_blocks
from ilc.passes.quantization.rotation import rotated, rotated_patches
from ilc.passes.quantization.statistics import Patches
from tests.building import RUNNABLE_ISAS, compiled, f32, i64, reference


def in_blocks(g, x, codes, scales, transposed=False):
    given = g.given(np.zeros((1, len(codes) // 32), np.float32), ["rows", len(codes) // 32])
    form = {"axis": -1, "block_size": 32}
    x = g.DequantizeLinear(g.QuantizeLinear(x, given, output_dtype=3, **form), given, **form)
    if transposed:
        return g.Gemm(x, g.DequantizeLinear(codes.T.copy(), scales.T.copy(), axis=1, block_size=32), transB=1), None
    return g.MatMul(x, weights := g.DequantizeLinear(codes, scales, axis=0, block_size=32)), weights


@pytest.mark.parametrize("isa", RUNNABLE_ISAS)
def test_products_and_embeddings_are_exact_at_the_ends_of_their_codes(g, isa):
    g.opset, g.ir_version, cases = 21, 10, []
    x, ids = g.given(g.rand(1, 96), ["rows", 96]), g.given(i64([0]), ["count"])
    for bits, columns, transposed in ((4, 77, False), (8, 33, False), (4, 5, True)):
        codes = g.rng.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (96, columns)).astype(np.int8)
        codes[:, 0], codes[:, 1] = codes.min(), codes.max()
        scales = f32(g.rng.integers(-200, 200, (3, columns)) / 64)
        product, weights = in_blocks(g, x, codes, scales, transposed)
        g.output(product, *([g.Gather(weights, ids, axis=1)] if weights else []))
        cases.append((codes * scales.repeat(32, 0).astype(float), transposed))
    model = compiled(g, cpu=isa)
    kinds = [each["kind"] for each in model.manifest["details"]["kernels"]]
    assert isa == "simd128" or sum("block product" in kind for kind in kinds) == 3
    for rows in (1, 2, 3, 5, 8, 13, 101):
        codes, steps = g.rng.integers(-128, 128, (rows, 96)), f32(2.0 ** g.rng.integers(-3, 3, (rows, 3)))
        codes[0] = -128 if rows % 2 else 127
        exact = codes * steps.repeat(32, 1)
        found = iter(model.run(dict.fromkeys(g.feeds, steps) | {x: f32(exact), ids: i64([32, 0, -1, 17])}).values())
        for weights, transposed in cases:
            np.testing.assert_allclose(next(found), exact @ weights, rtol=1e-5, atol=1)
            if not transposed:
                np.testing.assert_array_equal(next(found), weights[:, [32, 0, -1, 17]])


def test_rounding_keeps_to_its_codes_and_beats_plain_scales(g):
    weights = g.rand(64, 50)
    weights[:32, 0] = 0
    found, blocks = round_in_blocks(weights, 4, None), weights.reshape(2, 32, 50)
    plain = np.maximum(np.abs(blocks).max(1, keepdims=True) / 7, 1e-30)
    assert (found.quants.min(), found.quants.max()) == (-8, 7)
    errors = found.quants * found.scales.repeat(32, 0) - weights, np.rint(blocks / plain) * plain - blocks
    assert np.linalg.norm(errors[0]) < 0.9 * np.linalg.norm(errors[1])


@pytest.mark.parametrize(("depth", "width"), [(96, 96), (96, 48), (160, 54)])
def test_a_rotation_keeps_the_product_and_turns_the_statistics_with_it(g, depth, width):
    x, weights, count = g.rand(200, depth) + 3, g.rand(depth, 5), -(-depth // width)
    turned, groups = rotated(x.T).T, np.split(np.pad(x, [(0, 0), (0, count * width - depth)]), count, axis=1)
    np.testing.assert_allclose(turned @ rotated(weights), x @ weights, atol=1e-3)
    found = rotated_patches(Patches(len(x), x.sum(0), np.stack([each.T @ each for each in groups])))
    np.testing.assert_allclose(found.total, turned.sum(0), atol=0.01)
    # The first block lies within one group, so nothing of it is estimated.
    np.testing.assert_allclose(found.products[0, :32, :32], (turned.T @ turned)[:32, :32], atol=3)
    assert round_in_blocks(rotated(weights), 4, found).is_gptq


def test_any_model_can_have_4_bit_weights_and_samples_make_them_better(g):
    mixing, x = g.rand(8, 128), g.given(g.rand(2, 128), ["batch", 128])
    hidden = g.Relu(g.Gemm(x, g.rand(40, 128), g.rand(40), transB=1))
    g.output(g.MatMul(hidden, g.rand(40, 10)))  # a depth that is no multiple of a block
    samples, errors = [{x: g.rand(64, 8) @ mixing + g.rand(64, 128, scale=0.1)} for _ in range(9)], []
    for calibration in (None, samples[1:]):
        built = ilc.compile(g.model(), "cpu-int4", calibration=calibration)
        (found,), (wanted,) = ilc.load(built.path).run(samples[0]).values(), reference(g.model(), samples[0]).values()
        errors.append(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))
        kinds = {each["kind"] for each in built.manifest["details"]["kernels"]}
        assert {"integer 4-bit block product", "integer product"} <= kinds
    assert errors[1] < 0.6 * errors[0] < 0.1


def test_a_mean_that_is_most_of_the_input_is_taken_out(g):
    offset, x = np.zeros(64, np.float32), g.given(g.rand(2, 64), ["batch", 64])
    offset[::16] = 3000  # beside these, the others would all round to 0
    g.output(g.MatMul(x, g.rand(64, 40)), g.Gemm(x, g.rand(24, 64), g.rand(24), transB=1))
    samples = [{x: offset + g.rand(64, 64)} for _ in range(5)]
    built = ilc.compile(g.model(), "cpu-int4", calibration=samples[1:])
    assert built.manifest["quantization"]["counts"]["centered"] == 2
    found = ilc.load(built.path).run(samples[0])
    for name, wanted in reference(g.model(), samples[0]).items():
        assert np.linalg.norm(found[name] - wanted) < 0.2 * np.linalg.norm(wanted - wanted.mean(0))
