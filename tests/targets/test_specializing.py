"""What the code generator makes of a transformer's projections, and of typical sizes."""

from pathlib import Path

import numpy as np
import pytest

from tests.building import assert_same, check, compiled, i64, reference, resized_feeds
from tests.gpu.models import transformer
from tests.targets.test_convolutions import bottlenecks, kinds


@pytest.mark.parametrize("form", ["separate", "split", "gathered", "unbound"])
def test_queries_keys_and_values_are_one_product(g, form):
    model = check(transformer(g, form))
    assert (kinds(model)["product"], kinds(model)["attention"]) == (8, 2)


def test_that_product_is_quantized_or_kept_as_one(g):
    keys = [node.name for node in transformer(g).nodes if node.op_type == "MatMul"][1]
    model, (wanted,) = compiled(g, "cpu-int8", keep_float=keys), reference(g.model(), g.feeds).values()
    assert (kinds(model)["product"], kinds(model)["integer product"]) == (1, 7)
    assert len(model.manifest["quantization"]["kept_float"]) == 1
    assert np.linalg.norm(model.run(g.feeds)[next(iter(g.outputs))] - wanted) < 0.05 * np.linalg.norm(wanted)


def attend(g, *projected):
    q, k, v = (g.Transpose(g.Reshape(x, i64([0, 0, 2, 16])), perm=[0, 2, 1, 3]) for x in projected)
    mixed = g.MatMul(g.Softmax(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2]))), v)
    return g.Reshape(g.Transpose(mixed, perm=[0, 2, 1, 3]), i64([0, 0, 32]))


def test_layers_that_attend_to_one_memory_take_turns_in_the_arena(g):
    x, memory = g.given(g.rand(1, 3, 32)), g.given(g.rand(1, 500, 32))
    for _ in range(4):
        x = attend(g, *(g.MatMul(each, g.rand(32, 32, scale=0.1)) for each in (x, memory, memory)))
    g.output(x)
    assert check(g).manifest["details"]["arena_bytes"] < 3 * g.feeds[memory].nbytes


def test_statistics_serve_other_targets_when_a_gate_reads_the_same_input(g):
    x = g.given(g.rand(2, 9, 32))
    *projected, gate = (g.MatMul(x, g.rand(32, 32, scale=0.1)) for _ in range(4))
    g.output(g.Mul(attend(g, *projected), gate))
    compiled(g, "cpu-int8", calibration=[g.feeds], save_statistics="saved")
    assert compiled(g, "sim-fp8", calibration="saved").manifest["quantization"]["counts"]["layers"] == 4


def test_typical_sizes_get_kernels_of_their_own_and_the_same_bits(g):
    bottlenecks(g)
    plain = compiled(g, dump="plain")
    model = compiled(g, dims={"n": (1, 2, 9), "h": (1, 40, 99), "w": (1, 17, 99)}, dump="typical")
    tests = {line for line in Path("typical/program.c").read_text().splitlines() if "_typical :" in line}
    assert any("== 40" in line and "== 17" in line for line in tests)
    assert not any("== 2 " in line for line in tests), "nothing is divided by the batch"
    assert "_typical" not in Path("plain/program.c").read_text()
    for n, h, w in ((2, 40, 17), (1, 40, 17), (2, 40, 18), (2, 17, 40), (3, 1, 17)):
        feeds = resized_feeds(g, n=n, h=h, w=w)
        assert_same(found := model.run(feeds), reference(g.model(), feeds))
        np.testing.assert_equal(found, plain.run(feeds))
