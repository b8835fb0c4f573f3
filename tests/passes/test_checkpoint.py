"""Reading safetensors files."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ilc
from ilc.passes.onnx_io.checkpoint import _read


def write(entries, data=b"", size=None):
    """Each entry is a type, a shape and offsets. With a size, the data are a hole in the file."""
    fields = "dtype", "shape", "data_offsets"
    header = json.dumps({name: dict(zip(fields, entry, strict=True)) for name, entry in entries.items()}).encode()
    with (path := Path("weights.safetensors")).open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header + data)
        file.truncate(file.tell() + (size or 0))
    return path


@pytest.mark.parametrize(
    "offsets",
    [([0, 8], [0, 8]), ([0, 8], [4, 12]), ([0, 8], [-8, 16]), ([0, 8], [8, 99]), ([8, 0], [8, 16]), ([0, 4], [4, 16])],
)
def test_bad_offsets_are_refused(g, offsets):
    g.output(g.Sum(g.given(g.rand(2)), g.const(g.rand(2), "a"), g.const(g.rand(2), "b")))
    path = write({name: ("F32", [2], each) for name, each in zip("ab", offsets, strict=True)}, bytes(16))
    with pytest.raises(ilc.Error, match="not a valid safetensors file"):
        ilc.compile(g.model(), weights=path)


def test_tensors_of_any_float_type_in_any_order():
    types = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2, "BF16": ml_dtypes.bfloat16}
    entries, data = {"empty": ("F32", [0, 3], [0, 0])}, b""
    for number, (code, dtype) in enumerate((types | {"F64": np.float64}).items()):
        raw = np.array([number, -0.5, 3], dtype).tobytes()
        entries, data = {code: (code, [3], [len(data), len(data) + len(raw)])} | entries, data + raw
    found = {name: x.astype(float).tolist() for name, x in _read(write(entries, data)).items()}
    assert found == {"empty": [], **{code: [number, -0.5, 3] for number, code in enumerate([*types, "F64"])}}
    with pytest.raises(ilc.Error, match="has the type C64"):
        _read(write({"z": ("C64", [1], [0, 8])}, bytes(8)))


@pytest.mark.posix  # Windows would fill in the sparse file
def test_a_file_larger_than_memory_is_mapped():
    found = _read(path := write({"w": ("BF16", [2**20, 2**18], [0, 2**39])}, size=2**39))["w"]
    assert found.shape == (2**20, 2**18) and found[-1, -1] == 0
    path.unlink()
