"""What the code generator makes of a transformer's projections, and of typical sizes."""

from pathlib import Path

import numpy as np
import pytest

from tests.building import assert_same, check, compiled, reference, resized_feeds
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
    assert np.linalg.norm(model.run(g.feeds)[next(iter(g.outputs))] - wanted) < 0.05 * np.linalg.norm(wanted)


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
