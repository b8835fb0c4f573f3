"""A download is kept within the size of its source, and its weights come back bit for bit."""

import numpy as np
import pytest

import ilc
from ilc.targets.wasm.compression import BLOCK, compress_tail
from tests.building import f32, reference


def download(built):
    return sum(built.manifest["entries"][name]["size"] for name in ("model.wasm", "model.mjs", "weights.bin"))


def rare(rng, count):
    """Every byte occurs, and all but one of them seldom."""
    values = np.zeros(count * 4, np.uint8)
    values[rng.integers(len(values), size=count // 8)] = rng.integers(256, size=count // 8)
    return values.view(np.int32)


TABLES = {
    "floats": lambda rng, count: f32(rng.standard_normal(count)),
    "doubles": lambda rng, count: rng.standard_normal(count // 2),
    "indices": lambda rng, count: rng.integers(-300, 300, count // 2),
    "bytes": lambda rng, count: rng.normal(0, 20, count * 4).astype(np.int8),
    "constant": lambda rng, count: np.full(count, 7, np.int32),
    "rare": rare,
}


def read_whole(g, table):
    g.output(g.Gather(table, g.given(np.arange(len(table)), [f"n{len(g.inputs)}"])))


@pytest.mark.parametrize("kind", TABLES)
def test_a_download_is_no_larger_than_its_source(g, kind):
    read_whole(g, TABLES[kind](g.rng, 150_016))
    built = ilc.compile(g.model(), "wasm", verify=False)
    assert download(built) <= g.model().ByteSize() and not built.manifest["notes"]
    (found,), (wanted,) = ilc.load(built.path).run(g.feeds).values(), reference(g.model(), g.feeds).values()
    assert found.tobytes() == wanted.tobytes()


def test_blocks_that_do_not_shrink_and_a_default_come_back_too(g):
    g.output(g.Neg(g.const(g.rand(5), g.input("default", g.rand(5)))))
    del g.feeds["default"]
    read_whole(g, TABLES["floats"](g.rng, 100_000))
    read_whole(g, g.rng.integers(256, size=5 * BLOCK + 64, dtype=np.uint8))
    built = ilc.compile(g.model(), "wasm", verify=False)
    assert download(built) <= g.model().ByteSize()
    model, wanted = ilc.load(built.path), reference(g.model(), g.feeds)
    for _ in range(2):
        assert {name: y.tobytes() for name, y in model.run(g.feeds).items()} == {
            name: y.tobytes() for name, y in wanted.items()
        }


def test_tied_embeddings_are_stored_once(g):
    table = g.const(g.rand(3000, 64))
    g.output(g.MatMul(g.Tanh(g.Gather(table, g.given(np.array([[5, 2999]])))), g.Transpose(table)))
    built = ilc.compile(g.model(), "wasm")
    assert download(built) <= g.model().ByteSize() and built.manifest["verification"]["status"] == "verified"


def test_a_download_that_stays_larger_has_a_note(g):
    g.output(g.MatMul(g.given(g.rand(2, 100)), g.const(g.rand(100, 300), g.input("w", g.rand(100, 300)))))
    built = ilc.compile(g.model(), "wasm", verify=False)
    assert download(built) > g.model().ByteSize()
    assert "larger than the source, even with its weights compressed; with --freeze" in built.manifest["notes"][-1]


def test_no_more_is_compressed_than_needed(g):
    weights = g.rand(BLOCK).view(np.uint8)
    starts = [compress_tail(weights, excess)[0] for excess in (0, 1, BLOCK // 5, BLOCK)]
    assert starts == [4 * BLOCK, 3 * BLOCK, 2 * BLOCK, 0]
    start, tail = compress_tail(g.rng.integers(256, size=2 * BLOCK, dtype=np.uint8), 100)
    assert (start, len(tail)) == (2 * BLOCK, 0)
