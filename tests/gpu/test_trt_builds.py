"""The real TensorRT-RTX parses and builds these graphs, with no GPU."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import TYPE_FP32, ModelConfig

import ilc
from ilc.runtime import artifact
from ilc.targets.trt import listing
from scripts.benchmarks.contenders import make_feeds, model_path
from scripts.benchmarks.engines import build_as_it_is
from scripts.benchmarks.naive import with_naive_qdq
from tests.building import assert_same, f32, i64, ilc_, info, reference, resized_feeds
from tests.gpu.models import perceptron, relative_error, residual_cnn, transformer
from tests.targets.test_control_flow import body

pytestmark = pytest.mark.full

TARGETS = ["trt", "trt-fp16", "trt-int8", "trt-fp8"]


def kernel_types(manifest, kind):
    return [kernel["precision"] for kernel in manifest["details"]["kernels"] if kernel["kind"] == kind]


def check_engine(manifest, source):
    precision, engine = manifest["precision"]["name"], manifest["details"]["engine"]
    assert (manifest["verification"]["status"], engine["builder"], engine["warnings"]) == (
        "simulated",
        "tensorrt-rtx",
        [],
    )
    assert engine["shares"][precision] >= 0.9
    if precision in ("fp8", "int8"):
        naive = build_as_it_is(with_naive_qdq(source, precision), manifest)
        assert len(manifest["details"]["kernels"]) < len(naive.kernels)


@pytest.mark.parametrize("target", TARGETS)
def test_minilm(target, machine):
    source = model_path("minilm")
    # "The quick brown fox jumps over the lazy dog."
    ids = i64([[101, 1996, 4248, 2829, 4419, 14523, 2058, 1996, 13971, 3899, 1012, 102]])
    sentence = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    calibration = [sentence, make_feeds("minilm", 4)] if target == "trt-int8" else None
    built = ilc.compile(source, target, calibration=calibration, inputs=sentence)
    manifest = built.manifest
    check_engine(manifest, source)
    assert manifest["dimensions"]["sequence_length"] == {"min": 1, "typical": 128, "max": 512}
    assert kernel_types(manifest, "attention") == ["fp16"] * 6 * (target != "trt")
    (check,) = manifest["verification"]["outputs"].values()
    assert check["error"] <= check["limit"] == (1e-3 if target == "trt" else 0.1)
    if target == "trt-fp8":
        assert manifest["entries"]["model.engine"]["size"] < source.stat().st_size / 2
    assert manifest["self_check"]["outputs"]["last_hidden_state"]["limit"] < 0.4
    machine("tensorrt-rtx")
    assert relative_error(ilc.load(built.path).run(sentence), reference(source, sentence)) <= check["limit"]


@pytest.mark.parametrize("target", TARGETS)
def test_residual_cnn(g, target):
    expected = residual_cnn(g).save()
    calibration = [resized_feeds(g, batch=4) for _ in range(4)] if target == "trt-int8" else None
    built = ilc.compile("model.onnx", target, calibration=calibration)
    check_engine(built.manifest, "model.onnx")
    ilc_("export", built.path, "-o", "out")
    assert sorted(os.listdir("out")) == [
        "manifest.json",
        "model.engine",
        "model.onnx",
        "model.onnx.data",
        "self-check.bin",
    ]
    onnx.checker.check_model("out/model.onnx", full_check=True)
    assert relative_error(reference("out/model.onnx", g.feeds), expected) < (1e-5 if target == "trt" else 0.1)

    graph = onnx.load("out/model.onnx").graph
    makers = {name: node.op_type for node in graph.node for name in node.output}
    read = [[makers[x] for x in node.input] for node in graph.node if node.op_type in ("Add", "GlobalAveragePool")]
    assert [each.count("DequantizeLinear") for each in read] == [target == "trt-int8"] * 4
    if target == "trt-fp8":
        assert kernel_types(built.manifest, "convolution") == ["fp16", *["fp8"] * 7]


@pytest.mark.parametrize("form", ["separate", "split", "gathered", "unbound"])
def test_every_form_of_projection_stays_in_fp8(g, form):
    expected = transformer(g, form).save()
    manifest = ilc.compile("model.onnx", "trt-fp8", dump="dump").manifest
    assert_same(reference(next(Path("dump").glob("*packed-heads.onnx")), g.feeds), expected)
    assert manifest["passes"][-1]["changes"] == 6
    assert kernel_types(manifest, "product") == ["fp8"] * 8
    assert kernel_types(manifest, "attention") == ["fp16"] * 2


def test_attention_of_a_fixed_length_is_fp8_unless_kept(g):
    transformer(g, length=48)
    assert kernel_types(ilc.compile(g.model(), "trt-fp8").manifest, "attention") == ["fp8"] * 2
    keys = [node.name for node in g.nodes if node.op_type == "MatMul"][1]
    assert kernel_types(ilc.compile(g.model(), "trt-fp8", keep_float=keys).manifest, "product").count("fp8") == 7


def test_attention_that_is_little_of_the_work_stays_in_fp16(g):
    transformer(g, length=16, width=128)
    assert kernel_types(ilc.compile(g.model(), "trt-fp8").manifest, "attention") == ["fp16"] * 2


def test_an_einsum_with_capital_labels(g):
    a, b = g.given(g.rand(2, 3, 4)), g.given(g.rand(2, 5, 4))
    g.output(g.Einsum(a, b, equation="B I D, B J D -> B I J"), g.Einsum(a, b, equation="baD,bZD"))
    assert ilc.compile(g.model(), "trt").manifest["verification"]["status"] == "simulated"


def test_the_headline_command(g):
    perceptron(g).save()
    summary = ilc_("compile", "model.onnx", "--target", "trt-fp8")
    described = ilc_("inspect", "model.trt-fp8.ilc")
    for words in (
        "uncalibrated",
        "built by tensorrt-rtx",
        "sm89, sm120, sm121",
        "nothing ran on a GPU",
        "batch=1:8:32",
    ):
        assert words in summary and words in described
    assert "GEMM       fp8" in described
    assert json.loads(ilc_("verify", "model.trt-fp8.ilc", "--json"))["status"] == "simulated"
    assert "needs GPU 0" in ilc_("run", "model.trt-fp8.ilc", status=1)
    assert "--calib" in ilc_("compile", "model.onnx", "--target", "trt-int8", status=1)
    first = Path("model.trt-fp8.ilc").read_bytes()
    ilc_("compile", "model.onnx", "--target", "trt-fp8")
    assert Path("model.trt-fp8.ilc").read_bytes() == first


def test_layers_that_end_up_in_float_are_named(g):
    residual_cnn(g).nodes[3].name = 'odd ] "name"\n'
    path = ilc.compile(g.model(), "trt-int8", calibration=[g.feeds], gpu=["sm75", "8.6"]).path
    described = ilc_("inspect", path)
    assert "of the layers meant for INT8 ended up in float" in described and 'odd ] "name"\\n' in described


def test_statistics_from_another_target_serve(g):
    samples = [transformer(g).feeds, resized_feeds(g, batch=8, length=40)]
    ilc.compile(g.model(), "cpu-int8", calibration=samples, save_statistics="stats.npz")
    manifest = ilc.compile(g.model(), "trt-int8", calibration="stats.npz").manifest
    assert manifest["details"]["engine"]["shares"] == {"int8": 1}
    assert kernel_types(manifest, "attention") == ["fp16"] * 2


def test_a_tight_budget_raises_layers_and_then_the_remainder(g):
    manifest = ilc.compile(residual_cnn(g).model(), "trt-fp8", max_error=1e-5).manifest
    assert manifest["details"]["engine"]["shares"] == {"fp32": 1}
    assert "(the FP16 remainder)" in [each["name"] for each in manifest["quantization"]["kept_float"]]


def test_deferring_and_building_on_an_h100(g, machine, monkeypatch):
    perceptron(g).save()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "tensorrt_rtx", None)
        assert "deferred" in ilc_("compile", "model.onnx", "-t", "trt-fp8", "--gpu", "sm90", "--defer", "-o", "m.ilc")
    assert "`ilc build ARTIFACT`" in ilc_("run", "m.ilc", status=1)
    assert "cannot build for sm90" in ilc_("build", "m.ilc", status=1)
    assert "built by tensorrt-rtx" in ilc_("build", "m.ilc", "--gpu", "sm89", "-o", "rtx.ilc")

    os.remove("model.onnx")
    trt = machine("tensorrt", capability=90, name="H100")
    operands = {"Inputs": [{"Format/Datatype": "FP8"}], "Constants": [{"Format/Datatype": "FP8"}]}
    trt.layers = [{"LayerType": "gemm", **operands, "Metadata": "[ONNX Layer: MatMul_0]"}]
    manifest = json.loads(ilc_("build", "m.ilc", "--json"))
    assert manifest["requires"].items() >= {"gpus": ["sm90"], "gpu_name": "H100"}.items()
    assert manifest["details"]["engine"]["shares"] == {"fp8": 1}
    check = manifest["verification"]["engine"]["outputs"]["y"]
    assert check["error"] < check["limit"] < 0.2
    assert relative_error(ilc.load("m.ilc").run(g.feeds), reference(g.model(), g.feeds)) < 0.1

    before = Path("m.ilc").read_bytes()
    for fault in (lambda y: y * np.nan, lambda y: y * 1.5, lambda y: y[::-1]):
        trt.corrupt = lambda outputs, fault=fault: {"y": fault(outputs["y"])}
        assert "Nothing was written" in ilc_("build", "m.ilc", status=1)
    assert Path("m.ilc").read_bytes() == before


def test_builder_settings_reach_tensorrt(g, machine):
    trt = machine("tensorrt")
    perceptron(g)
    options = {"workspace": "1.5 GB", "compatibility": ["version", "ampere-plus"], "timing_cache": "cache/timings"}
    manifest, *_ = (ilc.compile(g.model(), "trt", "model.ilc", cache=False, **options).manifest for _ in range(2))

    def given(name):
        return [arguments for called, arguments in trt.trace if called == f"IBuilderConfig.{name}"]

    assert given("set_memory_pool_limit") == [(trt.MemoryPoolType.WORKSPACE, 3 << 29)] * 2
    assert given("set_flag") == [(trt.BuilderFlag.VERSION_COMPATIBLE,)] * 2
    assert given("clear_flag") == [(trt.BuilderFlag.TF32,)] * 2
    assert given("hardware_compatibility_level=") == [(trt.HardwareCompatibilityLevel.AMPERE_PLUS,)] * 2
    assert [len(saved) > 0 for (saved,) in given("create_timing_cache")] == [False, True]
    assert "cache/timings" not in json.dumps(manifest)
    trt.__version__, trt.cuda.capability, trt.cuda.name = "11.9.0.1", 100, "B200"
    assert_same(ilc.load("model.ilc").run(g.feeds), reference(g.model(), g.feeds))
    assert trt.runtimes[-1].engine_host_code_allowed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu": "sm86"}, "sm86 is too old for FP8.*--gpu sm89.*--defer.*trt-int8"),
        ({"gpu": "sm80", "defer": True}, "too old for FP8"),
        ({"gpu": ["sm89", "sm90"]}, "cannot build for sm90.*--defer"),
        ({"gpu": ["sm90", "sm100"], "defer": True}, "one GPU at a time"),
        ({"gpu": "sm90", "builder": "tensorrt-rtx", "defer": True}, "cannot build for sm90"),
        ({"compatibility": "ampere-plus", "defer": True}, "the types that sm80 has"),
        ({"gpu": "h100"}, "such as sm89"),
        ({"builder": "tensorrt"}, "no engine builder: tensorrt is not installed"),
        ({"compatibility": "version"}, "needs the builder tensorrt"),
        ({"compatibility": "all"}, "takes version"),
        ({"workspace": "plenty"}, "such as 512MB"),
        ({"values": {"x": (3, 2, 1)}}, "least, typical and largest"),
        ({"profiles": [{"batch": (4, 2, 1)}]}, "in rising order"),
        ({"profiles": "batch=1"}, "a list of dicts"),
        ({"cpu": "avx2"}, "--cpu does not apply"),
    ],
)
def test_wrong_options_fail_before_the_model_is_read(options, message):
    with pytest.raises(ilc.Error, match=message):
        ilc.compile("absent.onnx", "trt-fp8", **options)


def test_no_builder_and_an_old_gpu(machine, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    with pytest.raises(ilc.Error, match=r"no engine builder.*pip install 'tensorrt-rtx.*--defer"):
        ilc.compile("absent.onnx", "trt-fp8")
    assert "no engine builder" in ilc_("targets")
    machine("tensorrt", capability=80, name="A100")
    with pytest.raises(ilc.Error, match=r"A100 \(sm80\), is too old for FP8"):
        ilc.compile("absent.onnx", "trt-fp8")


def test_profiles_lie_inside_the_whole_range_and_are_each_audited(g):
    model, profiles = transformer(g).model(), [{"batch": 1, "length": (1, 16, 32)}, {"batch": (1, 8, 32)}]
    details = ilc.compile(model, "trt-fp16", profiles=profiles).manifest["details"]
    assert [each["length"]["max"] for each in details["profiles"]] == [512, 32], "the last is the first again"
    assert (details["engine"]["attention"], details["engine"]["warnings"]) == ({"blocks": 2, "fused": 2}, [])
    assert {kernel["profile"] for kernel in details["kernels"]} == {0, 1}
    with pytest.raises(ilc.Error, match=r"outside its range of 1 to 32.*--dim batch=1:8:64"):
        ilc.compile(model, "trt", profiles=[{"batch": 64}])
    with pytest.raises(ilc.Error, match="names 'width'; the dynamic dimensions are batch, length"):
        ilc.compile(model, "trt", profiles=[{"width": 64}])


def test_a_profile_covers_the_axes_that_share_its_label(g):
    g.output(*(g.Relu(g.given(g.rand(2, 4), ["batch", 4])) for _ in range(2)))
    g.save()
    Path("pyproject.toml").write_text("[tool.ilc]\nprofile = [{ batch = [1, 2, 4] }, 'batch=1']")
    compiled = json.loads(ilc_("compile", "model.onnx", "-t", "trt", "--defer", "-o", "m.ilc", "--json"))
    rebuilt = json.loads(ilc_("build", "m.ilc", "--profile", "batch=3", "--json"))
    for manifest, wanted in ((compiled, [[32, 32], [4, 4], [1, 1]]), (rebuilt, [[32, 32], [3, 3]])):
        assert [[x["max"] for x in each.values()] for each in manifest["details"]["profiles"]] == wanted
    assert "--profile does not apply" in ilc_("compile", "model.onnx", "--profile", "batch=1", status=1)


def test_ranges(g):
    ids = g.input("ids", i64([[1, 2, 3]]), ["batch", "length"])
    places = g.Range(i64(0), g.Gather(g.Shape(ids), i64(1)), i64(1))
    g.output(g.Add(g.Gather(g.rand(50, 8), ids), g.Gather(g.rand(77, 8), places)))
    assert ilc.compile(g.model(), "trt").manifest["dimensions"]["length"] == {"min": 1, "typical": 77, "max": 77}
    with pytest.raises(ilc.Error, match="does not run at length=128; lower the --dim to 77"):
        ilc.compile(g.model(), "trt", dims={"length": (1, 16, 128)})
    g.output(g.Conv(g.input("image", g.rand(1, 3, 8, 8), [1, 3, "h", "w"]), g.rand(4, 3, 3, 3)))
    with pytest.raises(ilc.Error, match="--dim h=MIN:TYPICAL:MAX --dim w=MIN:TYPICAL:MAX"):
        ilc.compile(g.model(), "trt")
    with pytest.raises(ilc.Error, match=r"does not run at h=1: node 'Conv_\d+' "):
        ilc.compile(g.model(), "trt", dims={"h": (1, 8, 16), "w": 8})
    assert (
        ilc.compile(g.model(), "trt", dims={"h": (3, 8, 16), "w": 8}).manifest["verification"]["status"] == "simulated"
    )


def test_the_parser_names_the_users_node(g):
    g.output(g.NonZero(g.given(g.rand(4)), name="find [them]"))
    with pytest.raises(ilc.Error, match=r"node 'find \[them\]' \(NonZero\)(.|\n)*--defer"):
        ilc.compile(g.model(), "trt")


def quantized_product(g, scale=0.02, zero=None, axis=1):
    zero = np.int8(0) if zero is None else zero
    g.opset, g.ir_version = 19, 9
    x, parameters = g.given(g.rand(4, 32), ["n", 32]), (f32(scale), np.full(np.shape(scale), zero))
    x = g.DequantizeLinear(g.QuantizeLinear(x, *parameters), *parameters, name="real")
    w = g.DequantizeLinear(g.rng.integers(-99, 99, (32, 32), np.int8), np.abs(g.rand(32, scale=0.01)), axis=axis)
    g.output(g.Gemm(x, w, g.DequantizeLinear(g.rng.integers(-99, 99, 32, np.int32), f32(0.01)), name="product"))
    return g.model()


@pytest.mark.parametrize("zero", [np.int8(0), np.uint8(128)])
def test_a_quantized_model_needs_no_calibration(g, zero):
    manifest = ilc.compile(quantized_product(g, zero=zero), "trt-int8", dump="dump").manifest
    assert (manifest["quantization"]["scales"], manifest["details"]["engine"]["shares"]) == ("imported", {"int8": 1})
    assert_same(reference(next(Path("dump").glob("*signed*")), g.feeds), reference(g.model(), g.feeds))
    with pytest.raises(ilc.Error, match=r"already quantized \(int8\)"):
        ilc.compile(g.model(), "trt-fp8")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"zero": np.uint8(0)}, r"quantized values of type uint8.*'real'"),
        ({"zero": np.int8(3)}, "a zero point that is not 0"),
        ({"scale": [0.02] * 32}, "an activation with a scale for each channel"),
        ({"scale": -0.02}, "not a positive constant"),
        ({"axis": 0}, r"not along the output channels.*'product'"),
    ],
)
def test_lint(g, mistake, message):
    with pytest.raises(ilc.Error, match=message):
        ilc.compile(quantized_product(g, **mistake), "trt-int8", defer=True)


def test_float64_is_not_narrowed_silently(g):
    g.output(g.Cast(g.Exp(g.Cast(g.given(g.rand(4)), to=onnx.TensorProto.DOUBLE)), to=onnx.TensorProto.FLOAT))
    with pytest.raises(ilc.Error, match="float64, which it would compute as float32"):
        ilc.compile(g.model(), "trt")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g, x: g.Cast(g.Cast(x, to=onnx.TensorProto.INT64), to=onnx.TensorProto.DOUBLE), "makes integers of it"),
        (lambda g, x: g.Div(x, np.array(1e60)), r"a constant of 1e\+60"),
        (lambda g, x: g.Log(g.Add(g.Abs(x), np.array([1, 1, 1, 1e-300]))), "a constant of 1e-300"),
        (lambda g, x: g.Mul(x, g.const(np.array(1e60), g.input("scale", np.array(1.0)))), r"a constant of 1e\+60"),
        (lambda g, x: g.Sub(x, np.array(1700000050.0)), "cannot tell whole numbers apart"),
        (lambda g, x: g.Floor(x), "makes integers of it"),
    ],
)
def test_float64_that_float32_cannot_stand_for(g, build, message):
    g.output(build(g, g.given(g.rand(4).astype(float))))
    with pytest.raises(ilc.Error, match=message):
        ilc.compile(g.model(), "trt-fp16", defer=True)


def test_float64_at_the_edges_alone_loses_nothing(g):
    x = g.Cast(g.given(g.rand(4).astype(float)), to=onnx.TensorProto.FLOAT)
    g.output(g.Cast(g.Exp(x), to=onnx.TensorProto.DOUBLE))
    manifest = ilc.compile(g.model(), "trt").manifest
    assert (manifest["verification"]["status"], manifest["notes"]) == ("simulated", [])


def test_uneven_branches_within_a_branch(g):
    x, flag = g.given(g.rand(3, 4), ["n", 4]), g.input("flag", np.array(True))

    def uneven():
        return [
            g.If(flag, then_branch=body(g, lambda: [g.Abs(x)]), else_branch=body(g, lambda: [g.const(g.rand(1, 4))]))
        ]

    y = g.If(flag, then_branch=body(g, uneven), else_branch=body(g, lambda: [g.Neg(x)]))
    with pytest.raises(ilc.Error, match=r"one shape from both branches.*\[n, 4\] or \[1, 4\]"):
        ilc.compile(g.model([info(y, [None, 4], onnx.TensorProto.FLOAT)]), "trt")


def test_float64_inside_a_branch(g):
    x, flag = g.given(g.rand(4)), g.input("flag", np.array(True))
    wide = body(g, lambda: [g.Cast(g.Mul(g.Cast(x, to=onnx.TensorProto.DOUBLE), np.array(0.1)), to=1)])
    y = g.If(flag, then_branch=wide, else_branch=body(g, lambda: [g.Neg(x)]))
    model = g.model([info(y, [4], onnx.TensorProto.FLOAT)])
    with pytest.raises(ilc.Error, match=r"float64.*trt-fp16"):
        ilc.compile(model, "trt")
    manifest = ilc.compile(model, "trt-fp16").manifest
    assert manifest["verification"]["status"] == "simulated" and "no float64" in " ".join(manifest["notes"])


@pytest.mark.parametrize("is_longer", [False, True])
def test_branches_need_one_shape(g, is_longer):
    x, past = (g.input(name, g.rand(2, 3, 4), ["batch", f"{name}_length", 4]) for name in ("x", "past"))
    first = body(g, lambda: [g.Concat(past, x, axis=1)])
    second = body(g, lambda: [g.Abs(x) if is_longer else g.Concat(x, past, axis=1)])
    y = g.If(g.input("flag", np.array(True)), then_branch=first, else_branch=second)
    model = g.model([info(y, [None, None, 4], onnx.TensorProto.FLOAT)])
    if is_longer:
        with pytest.raises(ilc.Error, match=r"one shape from both branches.*\[batch, past_length \+ x_length, 4\] or"):
            ilc.compile(model, "trt")
    else:
        assert ilc.compile(model, "trt").manifest["details"]["engine"]


def test_the_listing_of_tensorrt_10():
    def layer(kind, source, **rest):
        return {
            "LayerType": kind,
            "Inputs": [{"Format/Datatype": source}],
            "Metadata": "[ONNX Layer: a]\x1e[ONNX Layer: b]",
        } | rest

    layers = [
        layer("CaskConvolution", "Thirty-two wide channel vectorized row major Int8 format", Weights={"Type": "Int8"}),
        layer("CaskGemmConvolution", "Row major linear FP32", Weights={"Type": "Float"}),
        layer("kgen", "Half", TacticName="_gemm_mha_v2_0x1"),
        layer("CaskConvolution", "N/A due to dynamic shapes", Weights={"Type": "Int8"}),
        layer("NoOp", "Half"),
    ]
    found = [(each.kind, each.precision, each.nodes) for each in listing.from_inspector(json.dumps({"Layers": layers}))]
    kinds = [("convolution", "int8"), ("convolution", "fp32"), ("attention", "fp16"), ("convolution", "int8")]
    assert found == [(*each, ("a", "b")) for each in kinds]


@pytest.mark.parametrize("target", ["cpu", "trt-fp8", "cuda-fp16"])
def test_pytorchs_guard_does_not_keep_attention_from_fusing(g, target):
    manifest = ilc.compile(transformer(g, guarded=True).model(), target, inputs=g.feeds).manifest
    kinds = [
        each.get("kind") or each["operator"]
        for key in ("kernels", "fused")
        for each in manifest["details"].get(key, ())
    ]
    assert kinds.count("attention") + kinds.count("MultiHeadAttention") == 2
    assert manifest["verification"]["status"] in ("verified", "simulated")


def test_ranges_from_inputs_are_called_that(g):
    np.savez("real.npz", **perceptron(g).feeds)
    g.save()
    assert "ranges come from --inputs" in ilc_("compile", "model.onnx", "-t", "trt-fp8", "--inputs", "real.npz")


def test_triton_is_told_the_engines_float32_for_float64(g, machine):
    g.output(g.Exp(g.given(g.rand(3, 4).astype(float))))
    machine("tensorrt")
    path = ilc.compile(g.model(), "trt-fp16", "m.ilc").path
    assert "are float32 there" in ilc_("export", path, "--triton", "-o", "repository")
    config = text_format.Parse(Path("repository/m/config.pbtxt").read_text(), ModelConfig())
    assert [x.data_type for x in (*config.input, *config.output)] == [TYPE_FP32] * 2


def test_an_engine_of_the_full_builder_goes_into_a_triton_repository(g, machine):
    flags = "--triton", "-o", "repository", "--max-batch", 32
    assert "--builder tensorrt`" in ilc_("export", ilc.compile(perceptron(g).model(), "trt").path, *flags, status=1)
    machine("tensorrt")
    path = ilc.compile(g.model(), "trt", "m.ilc", profiles=[{"batch": 1}]).path
    assert "Triton must have TensorRT 11.4" in ilc_("export", path, *flags)
    config = text_format.Parse(Path("repository/m/config.pbtxt").read_text(), ModelConfig())
    assert (config.backend, config.instance_group[0].profile, config.input[0].dims) == ("tensorrt", ["0", "1"], [16])
    assert Path("repository/m/1/model.plan").read_bytes() == artifact.read(path).files["model.engine"].tobytes()
