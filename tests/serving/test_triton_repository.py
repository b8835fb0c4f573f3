"""`ilc export --triton`. Triton's own protobuf reads the configuration; no Triton server runs here."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from google.protobuf import json_format, text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

import ilc
from tests.building import f32, ilc_, reference


def exported(path, *flags):
    printed = ilc_("export", path, "--triton", "-o", "repository", *flags)
    (file,) = Path("repository").glob("*/config.pbtxt")
    config = json_format.MessageToDict(
        text_format.Parse(file.read_text(), ModelConfig()), preserving_proto_field_name=True
    )
    assert config.pop("name") == file.parent.name
    return config, printed


def scorer(g):
    x = g.input('é "x"\n', g.rand(2, 64), ["batch", 64])
    g.output(g.ReduceMax(g.MatMul(x, g.rand(64, 64)), axes=[1], keepdims=0, out="y"), dims=["batch"])
    return g.model()


@pytest.mark.parametrize("target", ["ort-cpu", "cuda"])
def test_a_graph_goes_with_its_weights(g, target):
    config, _ = exported(ilc.compile(scorer(g), target, "m.ilc").path)
    accelerators = config.pop("optimization", {}).get("execution_accelerators")
    assert config == {
        "backend": "onnxruntime",
        "input": [{"name": 'é "x"\n', "data_type": "TYPE_FP32", "dims": ["-1", "64"]}],
        "output": [{"name": "y", "data_type": "TYPE_FP32", "dims": ["-1"]}],
        "instance_group": [{"kind": "KIND_GPU" if target == "cuda" else "KIND_CPU"}],
    }
    without_tf32 = {"gpu_execution_accelerator": [{"name": "cuda", "parameters": {"use_tf32": "0"}}]}
    assert accelerators == (without_tf32 if target == "cuda" else None)
    (found,) = onnxruntime.InferenceSession("repository/m/1/model.onnx/model.onnx").run(None, g.feeds)
    np.testing.assert_allclose(found, reference(g.model(), g.feeds)["y"], 1e-5)


def test_dynamic_batching_takes_the_first_axis_away(g):
    path = ilc.compile(scorer(g), "ort-cpu", dims={"batch": (1, 2, 16)}).path
    config, _ = exported(path, "--max-batch", 16, "--name", "scorer")
    assert (config["max_batch_size"], config["dynamic_batching"], config["input"][0]["dims"]) == (16, {}, ["64"])
    assert (config["output"][0]["dims"], config["output"][0]["reshape"]) == (["1"], {})
    assert "from 1 to 16" in ilc_("export", path, "--triton", "-o", "other", "--max-batch", 17, status=1)


def test_what_triton_could_not_load_is_refused(g, paths):
    g.output(g.Mul(g.given(g.rand(3)), g.given(f32(2))))
    scalar = ilc.compile(g.model(), "ort-cpu").path
    for arguments, cause in (
        ((scalar,), "neither scalar nor empty"),
        ((scalar, "--max-batch", 2), "Leave out --max-batch"),
        ((scalar, "--name", "../a"), "cannot name"),
        ((scalar, "--cpu", "avx2"), "do not go with"),
        ((paths.e,), "no backend for the target cpu"),
        ((paths.lm,), "generates text"),
    ):
        assert cause in ilc_("export", *arguments, "--triton", "-o", "repository", status=1)
    assert not Path("repository").exists()
