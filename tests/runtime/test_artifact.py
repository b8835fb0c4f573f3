import json
import os
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest

import ilc
from ilc.runtime import artifact
from ilc.runtime.machine import shortfall
from ilc.writing import write_artifact
from tests.building import assert_same

RELEASED = Path(__file__).with_name("released")


def repacked(path, change=lambda manifest: None, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile("repacked.ilc", "w", compression) as new:
        change(manifest := json.loads(old.read("manifest.json")))
        for name in old.namelist():
            new.writestr(name, json.dumps(manifest) if name == "manifest.json" else old.read(name))
    return "repacked.ilc"


def variant(manifest):
    return manifest["programs"]["main"]["variants"][0]


def test_entries_are_aligned_and_mapped(encoder):
    assert zipfile.ZipFile(encoder.path).testzip() is None
    for data in artifact.read(encoder.path).entries.values():
        assert data.ctypes.data % 4096 == 0
        assert not data.flags.writeable


def test_damage_anywhere_is_an_error_or_harmless(encoder):
    whole, rng, errors = encoder.path.read_bytes(), random.Random(0), 0
    ends = [*range(60), *range(len(whole) - 22, len(whole))]
    directory = whole.index(b"PK\x01\x02", len(whole) - 20_000)
    for position in [*ends, *range(directory, directory + 130), *rng.sample(range(len(whole)), 300)]:
        damaged = bytearray(whole)
        damaged[position] ^= 1 << rng.randrange(8)
        Path(path := f"{position}.ilc").write_bytes(damaged)
        try:
            assert_same(ilc.load(path, threads=1).run(encoder.feeds), encoder.expected)
        except ilc.Error:
            errors += 1
        os.remove(path)
    assert errors > 250


@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.9999])
def test_a_cut_file(encoder, kept):
    whole = encoder.path.read_bytes()
    Path("cut.ilc").write_bytes(whole[: int(len(whole) * kept)])
    with pytest.raises(ilc.Error, match=r"cut\.ilc is damaged"):
        ilc.load("cut.ilc")


@pytest.mark.parametrize("path", ["absent.ilc", "."])
def test_a_path_that_is_no_file(path):
    with pytest.raises(ilc.Error, match="cannot read"):
        ilc.load(path)


def test_the_checksum_sees_order_and_length():
    data = np.random.default_rng(0).integers(0, 256, 3 * 4096 + 5, np.uint8)
    swapped_words, swapped_blocks = (
        np.r_[data[8:16], data[:8], data[16:]],
        np.r_[data[4096:8192], data[:4096], data[8192:]],
    )
    signs = data.copy()
    signs[[7, 15]] ^= 0x80
    variants = [data, signs, swapped_words, swapped_blocks, data[:-1], np.r_[data, np.uint8(0)]]
    assert len({artifact.checksum(each) for each in variants}) == len(variants)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format_version=artifact.FORMAT_VERSION + 1), "newer.*Upgrade ilc"),
        (lambda m: variant(m)["requires"].update(architecture="riscv64"), "needs the architecture riscv64"),
        (lambda m: variant(m)["requires"]["cpu_features"].append("avx9000"), r"lacks \(avx9000\).*--cpu"),
        (lambda m: m["programs"]["main"].update(runtime="abacus"), "runtime 'abacus', which is not installed"),
        (lambda m: m["programs"]["main"].pop("inputs"), "damaged"),
        (lambda m: m["programs"].pop("main"), "damaged"),
        (lambda m: m["programs"]["main"]["variants"].clear(), "damaged"),
        (lambda m: variant(m)["files"].update({"weights.bin": "absent"}), "damaged"),
        (lambda m: m["entries"].update({"../escape": {}}), "not a plain file name"),
    ],
)
def test_manifests_that_this_machine_cannot_honour(encoder, change, message):
    with pytest.raises(ilc.Error, match=message):
        ilc.load(repacked(encoder.path, change))


@pytest.mark.parametrize("position", [0, 1])
def test_the_first_variant_that_fits_is_taken(encoder, position):
    def add_another(manifest):
        own = variant(manifest)
        other = own | {"files": {}, "requires": own["requires"] | {"cpu_features": ["avx9000"] * (position == 0)}}
        manifest["programs"]["main"]["variants"].insert(position, other)

    model = ilc.load(repacked(encoder.path, add_another))
    assert_same(model.run(encoder.feeds), encoder.expected)
    assert model.manifest["requires"] == artifact.read(encoder.path).requires


@pytest.mark.parametrize("path", sorted(RELEASED.rglob("*.ilc")), ids=lambda path: path.stem)
def test_a_released_manifest_is_whole_as_read_and_as_rewritten(path):
    stored = json.loads(zipfile.ZipFile(path).read("manifest.json"))
    write_artifact(Path("again.ilc"), artifact.read(path))
    if programs := stored.pop("programs", None):  # users get them without their details
        assert json.loads(zipfile.ZipFile("again.ilc").read("manifest.json"))["programs"] == programs
    assert artifact.read_manifest(path).items() >= stored.items()
    assert artifact.read_manifest(Path("again.ilc")).items() >= (stored | {"format_version": 2}).items()


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_zip_that_another_tool_repacked_still_runs(encoder, compression):
    assert_same(ilc.load(repacked(encoder.path, compression=compression)).run(encoder.feeds), encoder.expected)


@pytest.mark.parametrize("path", sorted(RELEASED.glob("*.ilc")), ids=lambda path: path.stem)
def test_artifacts_of_every_released_format_still_run(path):
    """Each is relu(x @ weights + bias), with bias an optional input. Never rebuild these files."""
    if missing := shortfall(artifact.read_manifest(path)["requires"]):
        pytest.skip(f"it needs {missing}")
    x, weights = np.linspace(-1, 1, 24, dtype=np.float32).reshape(3, 8), np.arange(32).reshape(8, 4) / 8 - 2
    tolerance = 1e-5 if path.suffixes[0] in (".cpu", ".ort-cpu") else 0.3
    np.testing.assert_allclose(
        ilc.load(path).run({"x": x})["y"], np.maximum(x @ weights + [1, 2, 3, 4], 0), atol=tolerance
    )
