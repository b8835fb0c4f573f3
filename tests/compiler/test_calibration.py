import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import ilc
from ilc.data.calibration import Checks, split, stream
from ilc.runtime.signature import Dimension, Signature, TensorSpec

DIMENSIONS = {name: Dimension(0, None, 999) for name in ("batch", "length")}
IMAGE = Signature((TensorSpec("x", "float32", ("batch", 3, 4)),), (), DIMENSIONS)
TEXT = Signature(tuple(TensorSpec(name, "int64", ("batch", "length")) for name in ("ids", "mask")), (), DIMENSIONS)
STACK = np.arange(60, dtype=np.float32).reshape(5, 3, 4)


def folder_of(arrays):
    Path("folder/more").mkdir(parents=True)
    Path("folder/._0.npy").write_text("left by an archiver")
    Path("folder/README.txt").write_text("not a sample")
    for number, array in enumerate(arrays):
        np.save(f"folder/{'more/' * (number > 2)}{number}.npy", array)
    return "folder"


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.savez("a.npz", x=STACK) or "a.npz",
        lambda: np.savez_compressed("a.npz", STACK.astype(np.float64)) or Path("a.npz"),
        lambda: np.savez("a.npz", images=np.asfortranarray(STACK)) or "a.npz",
        lambda: np.savez("a.npz", x=STACK[:, None].astype(">f4")) or "a.npz",
        lambda: np.savez("a.npz", *STACK) or "a.npz",
        lambda: np.savez("a.npz", x=STACK, labels=np.arange(5)) or "a.npz",
        lambda: np.save("a.npy", STACK) or "a.npy",
        lambda: folder_of(STACK),
        lambda: folder_of([STACK[:2], STACK[2:]]),
        lambda: {"x": STACK},
        lambda: STACK,
        lambda: ({"x": row[None]} for row in STACK),
        lambda: [row.tolist() for row in STACK],
    ],
)
def test_every_form_gives_the_same_samples(make):
    np.testing.assert_array_equal(np.concatenate([feeds["x"] for feeds in stream(make(), IMAGE)]), STACK, strict=True)


def test_samples_of_different_shapes():
    Path("folder").mkdir()
    for length in (3, 8):
        np.savez(f"folder/{length}.npz", mask=np.ones(length, bool), ids=np.arange(length, dtype=np.int32))
    found = [(feeds["ids"].shape, feeds["mask"].dtype) for feeds in stream("folder", TEXT)]
    assert found == [((1, 3), np.int64), ((1, 8), np.int64)]


def test_a_fixed_batch_and_an_input_that_all_samples_share():
    signature = Signature((TensorSpec("x", "float32", (2, 3, 4)), TensorSpec("gain", "float32", ())), (), {})
    found = list(stream({"x": STACK[:4], "gain": 0.5}, signature))
    assert [(feeds["x"][0, 0, 0], feeds["gain"]) for feeds in found] == [(0, 0.5), (24, 0.5)]
    with pytest.raises(ilc.Error, match="whole number of samples"):
        list(stream({"x": STACK, "gain": 0.5}, signature))


@pytest.mark.parametrize(
    ("arrays", "signature", "cause"),
    [
        ({"a": STACK, "b": STACK}, IMAGE, "unknown input 'a'"),
        ({"x": STACK.transpose(0, 2, 1)}, IMAGE, r"sample 0: .*shape \[1, 4, 3\]"),
        ({"x": STACK.astype(np.uint8)}, IMAGE, "has type uint8"),
        ({"x": STACK[:0]}, IMAGE, "holds no samples"),
        ({"x": np.array([[1], [2, 3]], object)}, IMAGE, "separate files"),
        ({"ids": np.ones((4, 2), int)}, TEXT, "missing input 'mask'"),
        ({"ids": np.ones((4, 2), int), "mask": np.ones((3, 2), int)}, TEXT, "same whole number of samples"),
        ({"ids": np.full((4, 2), 0.5), "mask": np.ones((4, 2), int)}, TEXT, "has type float64"),
    ],
)
def test_what_is_ambiguous_names_the_file_and_the_cause(arrays, signature, cause):
    np.savez("bad.npz", **arrays)
    with pytest.raises(ilc.Error, match=rf"bad\.npz.*{cause}"):
        list(stream("bad.npz", signature))


def test_files_that_are_missing_cut_or_of_another_kind():
    np.save("cut.npy", STACK)
    Path("cut.npy").write_bytes(Path("cut.npy").read_bytes()[:-9])
    Path("photos").mkdir()
    Path("photos/a.jpg").write_bytes(b"\xff\xd8")
    Path("notes.txt").write_text("samples")
    for path, cause in (
        ("cut.npy", "cut short"),
        ("photos", "no .npz or .npy"),
        ("notes.txt", "not an .npz"),
        ("no", "cannot read"),
    ):
        with pytest.raises(ilc.Error, match=cause):
            list(stream(path, IMAGE))


@pytest.mark.parametrize(
    ("count", "used", "checked", "origin"),
    [(1, 1, 1, "calibration"), (23, 23, 8, "calibration"), (24, 21, 3, "held-out"), (999, 967, 32, "held-out")],
)
def test_samples_are_set_aside_when_there_are_enough(count, used, checked, origin):
    def loader():
        buffer = np.zeros(1)
        for buffer[0] in range(count):
            yield {"x": buffer}

    checks = Checks()
    taken = {feeds["x"].item() for feeds in split(loader(), checks)}
    kept = {feeds["x"].item() for feeds in checks.samples}
    assert (len(taken), len(kept), checks.origin) == (used, checked, origin)
    assert origin == "calibration" or max(kept) > 0.9 * count
    assert taken.isdisjoint(kept) == (origin == "held-out")


def test_a_stacked_file_is_never_held_whole():
    np.savez_compressed("big.npz", x=np.zeros((400, 100, 100), np.float32))
    signature = Signature((TensorSpec("x", "float32", ("batch", 100, 100)),), (), DIMENSIONS)
    tracemalloc.start()
    count = sum(1 for _ in stream("big.npz", signature))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 400
    assert peak < 400 * 100 * 100 * 4 / 10
