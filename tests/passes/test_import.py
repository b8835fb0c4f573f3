import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto as T
from onnx import helper

import ilc
from ilc.passes.onnx_io.load import load_graph
from ilc.passes.onnx_io.save import to_model
from ilc.passes.onnx_io.source import read_source
from tests.building import assert_same, check, compiled, f32, i64, info, reference, resized_feeds


@pytest.mark.parametrize("opset", [7, 8, 9, 10, 11, 12, 13, 17, 18, 21])
def test_old_opsets_keep_their_meaning(g, opset):
    g.opset = opset
    x = g.given(g.rand(2, 4, 6, 6), ["n", 4, 6, 6])

    def either(op, since, **values):
        """The same node with attributes before an opset, and with inputs from it on."""
        inputs = (f32(value) if isinstance(value, float) else i64(value) for value in values.values())
        return getattr(g, op)(x, *inputs) if opset >= since else getattr(g, op)(x, **values)

    g.output(g.Softmax(x), g.LogSoftmax(x, axis=2), g.Hardmax(x, axis=1), g.batch_norm(x, 4), g.Dropout(x))
    g.output(either("Clip", 11, min=-0.5, max=0.25), either("Pad", 11, pads=[0, 0, 1, 2] * 2, value=3.0))
    g.output(either("Slice", 10, starts=[1, -4], ends=[3, 99], axes=[1, 3]), either("Unsqueeze", 13, axes=[0, 3]))
    g.output(either("ReduceSum", 13, axes=[1]), either("ReduceMean", 18, axes=[2, 3]), g.ReduceMax(x))
    g.output(*g.Split(x, axis=1, out=["a", "b"], **({"num_outputs": 2} if opset >= 18 else {})))
    for mode in ("nearest", "linear"):
        if opset < 9:
            g.output(g.Upsample(x, scales=[1.0, 1.0, 2.0, 1.5], mode=mode))
        elif opset == 9:
            g.output(g.Upsample(x, f32([1, 1, 2, 1.5]), mode=mode))
        else:
            g.output(*(g.Resize(x, *[f32([])] * (opset > 10), f32([1, 1, s, s]), mode=mode) for s in (0.7, 1.5)))
    check(g, resized_feeds(g, n=1))
    assert_same(reference(to_model(load_graph(read_source(g.model()))), g.feeds), reference(g.model(), g.feeds))


@pytest.mark.parametrize("target", ["cpu", "ort-cpu"])
def test_the_newest_opset(g, target):
    g.opset, g.ir_version = onnx.defs.onnx_opset_version(), onnx.IR_VERSION
    g.output(g.Add(g.Relu(g.given(f32([-1, 2]))), g.Neg(f32([1, 2])), out="y"))
    assert compiled(g, target, verify=True).run(g.feeds)["y"].tolist() == [-1, 0]


def test_an_opset_from_the_future_is_refused(g):
    g.opset = onnx.defs.onnx_opset_version() + 1
    g.output(g.Relu(g.given(g.rand(2))))
    with pytest.raises(ilc.Error, match=f"opset {g.opset}.*Upgrade onnx"):
        compiled(g)


def test_a_model_keeps_its_opset_where_raising_it_would_lose_the_model(g):
    g.opset = 10
    g.output(g.RoiAlign(g.given(g.rand(1, 2, 8, 8)), f32([[1, 1, 5, 6]]), i64([0]), output_height=2, output_width=2))
    assert "RoiAlign" in check(g, target="ort-cpu").manifest["notes"][0]


def test_nested_functions_with_default_attributes(g):
    leaky = helper.make_node("LeakyRelu", ["a"], ["b"])
    leaky.attribute.append(onnx.AttributeProto(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT))
    opsets = [helper.make_opsetid("", 16), helper.make_opsetid("local", 1)]
    inner = helper.make_function(
        "local", "Inner", ["a"], ["b"], [leaky], opsets, attribute_protos=[helper.make_attribute("slope", 0.5)]
    )
    calls = [
        helper.make_node("Inner", ["a"], ["m"], domain="local"),
        helper.make_node("Inner", ["m"], ["b"], domain="local", slope=0.25),
    ]
    g.functions = [inner, helper.make_function("local", "Outer", ["a"], ["b"], calls, opsets)]
    g.output(g.Outer(g.given(f32([-8, 8])), domain="local", out="y"))
    assert compiled(g).run(g.feeds)["y"].tolist() == [-1, 8]


def test_unsorted_nodes_sparse_weights_and_a_stale_output_shape(g):
    x = g.given(g.rand(3, 4), ["n", 4])
    sparse = helper.make_sparse_tensor(
        helper.make_tensor("s", T.FLOAT, [2], [5, 7]), helper.make_tensor("i", T.INT64, [2], [1, 3]), [4]
    )
    y = g.Add(x, g.Constant(sparse_value=sparse))
    for _ in range(1500):
        y = g.Neg(y)
    g.nodes.reverse()
    artifact = ilc.compile(g.model([info(y, [1, 4])]))
    assert artifact.manifest["outputs"][0]["shape"] == ["n", 4]
    assert_same(ilc.load(artifact.path).run(g.feeds), {y: g.feeds[x] + f32([0, 5, 0, 7])})


def test_dimensions_without_a_label_are_unrelated(g):
    g.output(g.Concat(g.input("a", g.rand(2, 3), [None, "?"]), g.input("b", g.rand(4, 3), [-1, "?"]), axis=0))
    assert [spec.shape for spec in check(g).inputs] == [("a_0", "a_1"), ("b_0", "b_1")]


@pytest.mark.parametrize("target", ["cpu", "ort-cpu"])
def test_an_input_with_a_default_is_optional(g, target):
    g.output(g.MatMul(g.given(g.rand(2, 3)), g.const(g.rand(3, 4), "w")))
    g.inputs.append(info("w", [3, 4]))
    model = check(g, g.feeds | {"w": g.rand(3, 4)}, target=target, verify=True)
    assert [spec.optional for spec in model.inputs] == [False, True]
    assert len(check(g, target=target, freeze_defaults=True).inputs) == 1


@pytest.fixture
def external(g):
    g.external = True
    g.output(g.MatMul(g.given(g.rand(2, 16)), g.rand(16, 16)))
    return g.save()


@pytest.mark.posix
def test_external_data_may_be_a_link_as_in_a_hub_cache(g, external):
    Path("snapshot").mkdir()
    for name in ("model.onnx", "model.onnx.data"):
        os.symlink(Path("..", name), Path("snapshot", name))
    artifact = ilc.compile("snapshot/model.onnx")
    assert artifact.manifest["verification"]["status"] == "verified"
    assert_same(ilc.load(artifact.path).run(g.feeds), external)


def test_external_data_that_is_short_missing_or_elsewhere(external):
    os.truncate("model.onnx.data", 100)
    with pytest.raises(ilc.Error, match="ends before the data"):
        ilc.compile("model.onnx")
    os.remove("model.onnx.data")
    with pytest.raises(ilc.Error, match=r"should be in model\.onnx\.data"):
        ilc.compile("model.onnx")
    model = onnx.load("model.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../secret"
    with pytest.raises(ilc.Error, match="outside the model's folder"):
        ilc.compile(model)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not an ONNX model"),
        (b"\x08\x08:\xff\x01abc", "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_files_that_are_not_models(content, cause):
    Path("model.onnx").write_bytes(content)
    with pytest.raises(ilc.Error, match=cause):
        ilc.compile("model.onnx")


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda g, x: g.Relu(g.Add(x, "y"), out="y"), "has a cycle"),
        (lambda g, x: g.Add(x, "nowhere"), "reads 'nowhere'"),
        (lambda g, x: g.Relu(x, out=x), "already defined|cycle"),
        (lambda g, x: g.Relu(x, strange=1), "'Relu_0'.*not valid ONNX.*strange"),
        (lambda g, x: g.PagedAttention(x, domain="ilc"), "the compiler's own"),
        (lambda g, x: g.MatMul(x, g.rand(5, 2)), "'MatMul_0'.*3 == 5"),
        (lambda g, x: g.Add(x, np.ones(3, np.int64)), "'Add_0'.*not valid"),
        (lambda g, x: g.Softmax(x, axis=4), "'Softmax_0'.*axis"),
        (lambda g, x: g.Gather(x, i64(2)), "'Gather_0'.*not valid"),
    ],
)
def test_invalid_graphs_name_the_cause(g, build, cause):
    g.output(build(g, g.given(g.rand(2, 3))))
    with pytest.raises(ilc.Error, match=cause):
        compiled(g)
