"""What each pass does, and what it must leave alone. Every result is checked against the source."""

import math

import numpy as np
import onnx
import pytest
from onnx import TensorProto as T
from onnx import helper

from ilc.passes.onnx_io.load import load_graph
from ilc.passes.onnx_io.save import to_model
from ilc.passes.onnx_io.source import read_source
from ilc.passes.pipeline import PASSES
from tests.building import assert_same, check, f32, i64, info, reference, resized_feeds


def optimized(g, *more_feeds):
    """The operators that are left."""
    graph = load_graph(read_source(g.model()))
    for each in PASSES:
        each.run(graph)
    model = to_model(graph)
    for feeds in (g.feeds, *more_feeds):
        assert_same(reference(model, feeds), reference(g.model(), feeds))
    if all(output.type.tensor_type.HasField("shape") for output in model.graph.output):
        onnx.checker.check_model(model, full_check=True)
    return [node.op_type for node in model.graph.node]


def test_dead_code_and_no_ops_go(g):
    x = g.given(g.rand(2, 3), ["n", 3])
    g.Exp(g.Neg(x))
    same = g.Slice(g.Cast(g.Dropout(g.Identity(x)), to=T.FLOAT), i64([0]), i64([2**63 - 1]))
    g.output(g.Relu(g.Expand(g.Mul(f32(1), same), i64([1, 3]))))
    assert optimized(g) == ["Relu"]


def test_a_factor_of_one_that_widens_the_result_stays(g):
    g.output(g.Mul(g.given(g.rand(3)), f32([[1]])))
    assert optimized(g) == ["Mul"]


def test_constants_fold_within_the_budget(g):
    x = g.given(g.rand(1024))
    g.output(g.Add(x, g.Sqrt(g.Abs(g.rand(1024)))), g.Add(x, g.Expand(g.rand(1024), i64([2048, 1024]))))
    assert optimized(g) == ["Add", "Expand", "Add"]


def test_a_range_of_floats_folds_within_the_budget(g):
    x = g.given(g.rand(1))
    for bounds in ([0, 10, 1], [1, 0, -0.3], [3, 0, 1], [0, 1e6, 1]):
        g.output(g.Add(x, g.Cast(g.Sin(g.Range(*np.float64(bounds))), to=T.FLOAT)))
    assert optimized(g) == ["Add", "Add", "Add", "Range", "Sin", "Cast", "Add"]


def test_weights_stay_quantized(g):
    g.output(g.MatMul(g.given(g.rand(2, 4)), g.DequantizeLinear(np.ones((4, 4), np.int8), f32(0.1))))
    assert optimized(g) == ["DequantizeLinear", "MatMul"]


def test_only_equal_subexpressions_merge(g):
    x = g.given(g.rand(4))
    g.output(g.Sum(g.Add(x, f32(2)), g.Add(x, f32(2)), g.Add(x, f32(3)), g.Elu(x, alpha=1.0), g.Elu(x, alpha=2.0)))
    assert optimized(g) == ["Add", "Add", "Elu", "Elu", "Sum"]


def test_random_nodes_neither_fold_nor_merge(g):
    g.output(g.Sub(g.RandomUniform(shape=[50]), g.RandomUniform(shape=[50])))
    graph = load_graph(read_source(g.model()))
    assert sum(each.run(graph) for each in PASSES) == 0


def test_shape_arithmetic_becomes_a_constant(g):
    x = g.given(g.rand(2, 5, 12), ["n", "t", 12])
    n, t, width = (g.Unsqueeze(g.Gather(g.Shape(x), i64(axis)), i64([0])) for axis in range(3))
    g.output(g.Reshape(x, g.Concat(n, t, i64([3]), g.Div(width, i64(3)), axis=0)))
    assert optimized(g, resized_feeds(g, n=3, t=1)) == ["Reshape"]


def test_a_static_branch_is_inlined(g):
    x = g.given(g.rand(2, 1), ["n", 1])
    then, other = (
        helper.make_graph([helper.make_node(op, [x], ["y"])], op, [], [info("y", None)]) for op in ("Relu", "Neg")
    )
    g.output(g.If(g.Equal(g.Gather(g.Shape(x), i64(1)), i64(1)), then_branch=then, else_branch=other))
    assert optimized(g) == ["Relu"]


def test_subgraphs_follow_the_tensors_that_they_capture(g):
    copy = g.Identity(g.Relu(g.given(g.rand(3))))
    steps = [helper.make_node("Add", ["total", copy], ["next"]), helper.make_node("Identity", ["go"], ["again"])]
    inputs = [info("i", [], T.INT64), info("go", [], T.BOOL), info("total", [3])]
    body = helper.make_graph(steps, "body", inputs, [info("again", [], T.BOOL), info("next", [3])])
    g.output(g.Neg(g.Loop(i64(3), "", g.rand(3), body=body), out="next"))
    assert optimized(g) == ["Relu", "Loop", "Neg"]


def test_transposes_and_reshapes_cancel(g):
    x = g.given(g.rand(2, 3, 4, 5), ["n", 3, 4, 5])
    inside = g.Relu(g.Add(g.Transpose(x, perm=[0, 2, 3, 1]), g.rand(3)))
    g.output(g.Reshape(g.Flatten(g.Transpose(inside, perm=[0, 3, 1, 2])), i64([0, 6, 10])))
    g.output(g.Transpose(g.Transpose(x, perm=[1, 0, 2, 3]), perm=[0, 1, 3, 2]))
    assert optimized(g) == ["Add", "Relu", "Reshape", "Transpose"]


def test_affine_steps_fold_into_a_convolution(g):
    conv = g.Conv(g.given(g.rand(1, 4, 6, 6)), g.rand(4, 2, 3, 3), group=2)
    scaled = g.Div(g.Mul(g.rand(4, 1, 1), g.batch_norm(conv, 4)), f32(3))
    g.output(g.Sub(g.Add(scaled, g.rand(1, 4, 1, 1)), f32(1)))
    assert optimized(g) == ["Conv"]


@pytest.mark.parametrize(
    ("op", "shape", "first"), [("Add", (4,), 0), ("Mul", (2, 1, 4, 1, 1), 0), ("Sub", (4, 1, 1), 1)]
)
def test_other_steps_do_not_fold_into_a_convolution(g, op, shape, first):
    operands = [g.Conv(g.given(g.rand(1, 4, 4, 4)), g.rand(4, 4, 1, 1)), g.rand(*shape)]
    g.output(getattr(g, op)(*(operands[::-1] if first else operands)))
    assert optimized(g) == ["Conv", op]


def test_matmul_takes_a_bias(g):
    g.output(g.Add(g.rand(5), g.MatMul(g.given(g.rand(3, 4), ["n", 4]), g.rand(4, 5))))
    assert optimized(g) == ["Gemm"]


DIVISIONS = {
    "div": lambda g, x, v: g.Div(x, g.Sqrt(v)),
    "reciprocal": lambda g, x, v: g.Mul(g.Reciprocal(g.Sqrt(v)), x),
    "one over": lambda g, x, v: g.Mul(x, g.Div(f32(1), g.Sqrt(v))),
    "pow": lambda g, x, v: g.Mul(x, g.Pow(v, f32(-0.5))),
}


@pytest.mark.parametrize("division", DIVISIONS)
@pytest.mark.parametrize("axes", [[-1], [1, 2]])
def test_normalizations_are_recognized(g, division, axes):
    x = g.given(g.rand(2, 3, 8) + 1, ["n", 3, 8])
    centred = g.Sub(x, g.ReduceMean(x, axes=axes))
    for y, squares in ((centred, g.Pow(centred, f32(2))), (x, g.Mul(x, x))):
        normalized = DIVISIONS[division](g, y, g.Add(g.ReduceMean(squares, axes=axes), f32(1e-3)))
        g.output(g.Add(g.Mul(g.rand(8), normalized), g.rand(8)))
    assert optimized(g) == ["LayerNormalization", "RMSNormalization", "Add"]


@pytest.mark.parametrize(("mean", "spread", "keep"), [([1], [1], 1), ([1], [2], 1), ([2], [2], 0)])
def test_look_alikes_of_layer_norm_stay(g, mean, spread, keep):
    x = g.given(g.rand(4, 4, 4))
    centred = g.Sub(x, g.ReduceMean(x, axes=mean, keepdims=keep))
    g.output(g.Div(centred, g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred, f32(2)), axes=spread), f32(1e-3)))))
    assert "LayerNormalization" not in optimized(g)


def test_activations_are_recognized_in_any_arrangement(g):
    x, y, z, w = (g.given(g.rand(40, scale=2)) for _ in range(4))
    half, one, slope = f32(0.5), f32(1), f32(math.sqrt(2 / math.pi))
    g.output(g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, f32(2**0.5))), one)), half))
    g.output(g.Mul(y, g.Mul(half, g.Add(one, g.Erf(g.Mul(f32(0.5**0.5), y))))))
    g.output(g.Mul(g.Mul(half, z), g.Add(one, g.Tanh(g.Mul(slope, g.Add(z, g.Mul(f32(0.044715), g.Pow(z, f32(3)))))))))
    g.output(
        g.Mul(g.Mul(w, half), g.Add(one, g.Tanh(g.Mul(g.Mul(w, slope), g.Add(one, g.Mul(g.Mul(f32(0.044715), w), w))))))
    )
    g.output(g.Mul(g.Sigmoid(x), x), g.Mul(y, g.Sigmoid(g.Mul(f32(1.702), y))))
    assert optimized(g) == ["Gelu"] * 4 + ["Swish"] * 2


def test_look_alikes_of_activations_stay(g):
    x, y = g.given(g.rand(9)), g.given(g.rand(9))
    for outer, inner, root, half in ((x, x, 1.41, 0.5), (x, y, 2**0.5, 0.5), (x, x, 2**0.5, 0.4)):
        g.output(g.Mul(g.Mul(outer, g.Add(g.Erf(g.Div(inner, f32(root))), f32(1))), f32(half)))
    g.output(g.Mul(x, g.Sigmoid(y)))
    assert not {"Gelu", "Swish"} & set(optimized(g))


def spelled_attention(g, lead, mask=None, axis=-1, key_lead=None):
    key_lead = key_lead or lead
    q, k, v = (g.given(g.rand(*each, 5, 8), [*each, "t", 8]) for each in (lead, key_lead, key_lead))
    keys = g.Transpose(k, perm=[*range(len(lead)), len(lead) + 1, len(lead)])
    scores = g.Div(g.MatMul(g.Mul(q, f32(0.5)), keys), f32(3))
    g.output(g.MatMul(g.Softmax(g.Add(mask, scores) if mask else scores, axis=axis), v))


@pytest.mark.parametrize("lead", [(), (2,), (2, 3)])
def test_attention_is_recognized(g, lead):
    spelled_attention(g, lead, g.Where(g.given(np.array([1, 0, 1, 1, 1], bool), ["t"]), f32(0), f32(-1e4)))
    assert {"Attention", "Softmax", "MatMul", "ReduceSum"} & set(optimized(g, resized_feeds(g, t=9))) == {"Attention"}


@pytest.mark.parametrize("difference", [{"axis": -2}, {"key_lead": (2, 1)}])
def test_look_alikes_of_attention_stay(g, difference):
    spelled_attention(g, (2, 3), **difference)
    assert "Attention" not in optimized(g)


@pytest.mark.parametrize("target", ["cpu", "ort-cpu"])
def test_wholly_masked_rows_keep_their_meaning(g, target):
    """-inf throughout gives NaN, and the lowest float throughout gives equal weights."""
    mask = g.rand(3, 1, 1, 5)
    mask[0], mask[1] = -np.inf, np.finfo(np.float32).min
    spelled_attention(g, (3, 2), g.given(mask, [3, 1, 1, "t"]))
    (result,) = check(g, target=target).run(g.feeds).values()
    assert np.isnan(result).all((1, 2, 3)).tolist() == [True, False, False]


def test_a_moved_guard_gives_the_same_nans(g):
    scores, v = g.rand(2, 5, 4), g.rand(2, 4, 3)
    scores[:, 0], scores[:, 1, 2], scores[:, 2, 0], scores[:, 3, 1:] = -np.inf, np.nan, np.inf, -np.inf
    v[1, 1, :2] = np.inf, np.nan
    p = g.Softmax(g.given(scores))
    g.output(g.MatMul(g.Where(g.IsNaN(p), f32(0), p), g.given(v)))
    assert {"name": "nan-guards", "changes": 1}.items() <= max(
        check(g).manifest["passes"], key=lambda each: each["changes"]
    ).items()
