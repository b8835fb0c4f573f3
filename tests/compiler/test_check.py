"""What the check sees, and what it must not reject."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto as T
from onnx import helper

import ilc
from ilc.checking import baseline, oracles
from ilc.checking.branches import straightened
from ilc.checking.parts import worst_part
from ilc.checking.stretches import Twins, steep_tensors
from ilc.passes.onnx_io.load import load_graph
from ilc.passes.onnx_io.source import read_source
from ilc.pipeline import stages
from ilc.targets.registry import find_target
from tests.building import RUNNABLE_ISAS, assert_same, f32, i64, ilc_, info, reference
from tests.compiler import planted_faults
from tests.compiler.planted_faults import SLIGHT, TARGETS, built, complaint, dense, planted, site
from tests.targets.test_control_flow import body


def verification(g, target="cpu", **options):
    return ilc.compile(g.model(), target, **options).manifest["verification"]


@pytest.mark.parametrize(
    "kind",
    [
        "one element is 20% off",
        "only tall images",
        "only one token",
        "items past the 16th",
        "keys past a block of 128",
        "scores are 2% off beside large boxes",
        "the branch that a flag turns off",
        "the branch for large values",
        "the branch for one row",
        "noise is scaled wrongly",
        "before a TopK",
        "after a TopK",
    ],
)
def test_a_planted_fault_is_caught_and_traced_to_its_node(kind):
    assert f"first node that goes wrong is {planted_faults.FAULTS[kind][1]!r}" in complaint(kind, "ort-cpu")


def test_lost_scores_break_an_int8_budget():
    g = built(planted_faults.detector)
    samples = [{"x": g.rand(1, 3, 32, 32)} for _ in range(16)]
    with planted("classes", planted_faults.ZERO), pytest.raises(ilc.Error, match=r"error of 1 at \[:, 4:24\]"):
        ilc.compile(g.model(), "cpu-int8", calibration=samples)


def test_the_budget_raises_layers_for_small_scores(g):
    x = g.input("x", g.rand(8, 64))
    weights = g.rand(64, 32)
    samples = [{"x": g.rand(8, 64) * f32([300] + [1] * 63)} for _ in range(16)]
    weights[0] = 0  # so the scores depend on what rounding to the first column's scale loses
    scores = g.Sigmoid(g.MatMul(x, weights / 8, name="scores"))
    g.output(g.Concat(g.MatMul(x, g.rand(64, 32)), scores, axis=1, out="y"))
    model = ilc.load(ilc.compile(g.model(), "cpu-int8", calibration=samples, max_error=0.02).path)
    found, wanted = (outputs["y"][:, 32:] for outputs in (model.run(samples[0]), reference(g.model(), samples[0])))
    assert np.linalg.norm(found - wanted) < 0.03 * np.linalg.norm(wanted)


@pytest.mark.parametrize("seed", range(20))
def test_even_noise_has_no_bad_part(seed):
    random = np.random.default_rng(seed)
    wanted = random.standard_normal(random.integers(2, 30, random.integers(1, 4)))
    wanted = [wanted, np.maximum(wanted, 0), np.exp(wanted)][seed % 3]
    found = wanted + 2e-4 * np.sqrt(np.mean(wanted**2)) * random.standard_normal(wanted.shape)
    assert worst_part([found], [wanted], 1e-3, is_coarse=False).excess < 1


def test_each_dimension_gets_a_size_of_its_own(g):
    g.output(g.Relu(g.given(g.rand(2, 3, 4), ["a", "b", "c"])))
    shapes = [each["x0"] for each in verification(g, "ort-cpu")["shapes"]]
    assert all(len(set(shape)) == 3 for shape in shapes[:2])
    assert all({1} < set(sizes) and max(sizes) > 64 for sizes in zip(*shapes, strict=True))


def test_every_branch_is_reached():
    assert verification(built(planted_faults.branching))["branches"] == {"reached": 6, "total": 6}


@pytest.mark.parametrize("target", TARGETS)
def test_a_random_model_is_checked_and_stays_random(target):
    g = built(planted_faults.sampler)
    options = {"calibration": [{"x": g.rand(3, 16)} for _ in range(16)]} if "int8" in target else {}
    model = ilc.load(ilc.compile(g.model(), target, **options).path)
    assert (model.manifest["verification"]["status"], model.manifest["verification"]["shared_draws"]) == (
        "verified",
        True,
    )
    first, second = (next(iter(model.run(g.feeds).values())) for _ in range(2))
    assert not np.array_equal(first, second)


@pytest.mark.parametrize("op", ["RandomUniformLike", "RandomNormalLike", "Bernoulli"])
@pytest.mark.parametrize("is_inside", [False, True])
def test_every_kind_of_draw_is_shared(g, op, is_inside):
    x = g.Sigmoid(g.given(g.rand(3, 8), ["n", 8]))
    if is_inside:
        drawn, kept = (
            helper.make_graph([helper.make_node(kind, [x], [kind])], kind, [], [info(kind, None)])
            for kind in (op, "Neg")
        )
        g.output(g.If(g.given(np.array(True)), then_branch=drawn, else_branch=kept))
    else:
        g.output(g.Add(x, getattr(g, op)(x)))
    assert verification(g)["status"] == "verified"


@pytest.mark.parametrize("target", TARGETS)
def test_lstm_lengths_and_state(g, target):
    x, lengths, h = g.rand(5, 3, 8), np.int32([5, 2, 3]), g.rand(1, 3, 6)
    weights = g.rand(1, 24, 8, scale=0.3), g.rand(1, 24, 6, scale=0.3)
    rest = g.input("counts", lengths, ["n"]), g.input("start", h, [1, "n", 6]), "start"
    g.output(g.LSTM(g.input("x", x, [5, "n", 8]), *weights, "", *rest, hidden_size=6, out=["", "h"])[1])
    model = ilc.load(ilc.compile(g.model(), target).path)
    assert model.manifest["verification"]["status"] in ("verified", "measured")
    np.testing.assert_allclose(
        model.run(g.feeds)["h"], reference(g.model(), g.feeds)["h"], atol=0.02 if "int8" in target else 1e-5
    )


def near_ties(g):
    """Scores that are equal but for the order of their sums, so that each runtime ranks them in its own way."""
    row = g.rand(256)
    weights = np.stack([g.rng.permutation(row) for _ in range(40)], 1)
    scores = g.MatMul(g.Expand(g.given(g.rand(4, 1)), i64([4, 256])), weights)
    order = g.TopK(site(g, scores, "scores"), i64([10]), out=["best", "order"])[1]
    g.output(dense(g, site(g, g.Gather(g.rand(40, 4), order), "boxes"), 4, 4))


def test_boxes_with_equal_scores_may_swap(g):
    near_ties(g)
    with planted("scores", lambda g, x: g.Mul(x, 1 + g.rand(40, scale=1e-6))):
        record = verification(g, cpu=[RUNNABLE_ISAS[0], "portable"])  # each may swap other boxes
    (check,) = record["outputs"].values()
    assert record["status"] == "verified"
    assert check["error"] < 1e-4 < 0.1 < check["end_to_end"]


def test_a_discontinuity_is_found_after_an_operator_with_no_schema(g):
    scores = g.FusedMatMul(g.given(g.rand(4, 8)), g.rand(8, 3), domain="com.microsoft")
    g.output(g.Floor(g.Neg(scores, out="steep")))
    assert steep_tensors(Twins(read_source(g.model()), load_graph, None)) == ["steep"]


def test_a_discontinuity_does_not_excuse_a_fault(g):
    near_ties(g)
    with planted("boxes", SLIGHT), pytest.raises(ilc.Error, match="first node that goes wrong is 'boxes'"):
        verification(g)


def test_a_quantized_branch_has_the_quantized_limit(g):
    x, weights = g.given(g.rand(2, 8)), g.const(g.rng.integers(-99, 99, (8, 4)).astype(np.int8))

    def branch(name):
        nodes = [
            helper.make_node("DynamicQuantizeLinear", [x], [f"{name}q", f"{name}s", f"{name}z"]),
            helper.make_node("MatMulInteger", [f"{name}q", weights, f"{name}z"], [f"{name}p"]),
            helper.make_node("Cast", [f"{name}p"], [name], to=T.FLOAT),
        ]
        return helper.make_graph(nodes, name, [], [info(name, None)])

    g.output(g.If(g.given(np.array(True)), then_branch=branch("a"), else_branch=branch("b"), out="y"))
    assert verification(g)["outputs"]["y"]["limit"] == 0.1


def test_a_huge_tensor_is_not_made(g):
    g.inputs.append(info("x", [1024, 1024, 1024]))
    g.output(g.Relu("x"))
    assert "one tensor would take 16.0 GiB" in verification(g, "ort-cpu")["reason"]


def test_sizes_shrink_to_fit_what_they_make(g):
    x = g.given(g.rand(1, 2, 2), [1, "a", "b"])
    flat = g.Reshape(x, i64([-1]))
    g.output(g.Mul(g.Unsqueeze(flat, i64([1])), flat))
    record = verification(g, "ort-cpu")
    assert record["status"] == "verified"
    assert max(np.prod(each["x0"]) for each in record["shapes"]) ** 2 <= 2**23


def test_an_endless_loop_is_given_up(g, monkeypatch):
    monkeypatch.setattr(baseline, "_SECONDS", 1)
    flags = [info(name, [], T.BOOL) for name in ("go", "again")]
    nodes = [helper.make_node("Identity", ["go"], ["again"]), helper.make_node("Tanh", ["a"], ["b"])]
    body = helper.make_graph(
        nodes, "body", [info("i", [], T.INT64), flags[0], info("a", [4])], [flags[1], info("b", [4])]
    )
    g.output(g.Loop(i64(2**60), np.array(True), g.given(g.rand(4)), body=body))
    assert "the source model ran for over 1 seconds" in verification(g, "ort-cpu")["reason"]


def test_require_verified(g):
    g.output(g.Reshape(g.rand(7, 13), g.given(i64([13, 7]))), g.Reshape(g.rand(91), g.Add("x0", i64([-12, 84]))))
    expected = g.save()
    assert "not verified" in ilc_("compile", "model.onnx", "-o", "a.ilc")  # and now it is in the cache
    assert "give one with --inputs" in ilc_("compile", "model.onnx", "--require-verified", "-o", "b.ilc", status=1)
    assert "drop one" in ilc_("compile", "model.onnx", "--require-verified", "--no-verify", status=1)
    assert_same(ilc.load(ilc.compile("model.onnx", inputs=g.feeds, require_verified=True).path).run(g.feeds), expected)


def test_require_verified_needs_a_limit_for_a_quantized_build(g):
    g.output(dense(g, g.given(g.rand(2, 64)), 64, 64))
    with pytest.raises(ilc.Error, match="give --calib or --max-error"):
        verification(g, "sim-fp8", require_verified=True)


def test_a_right_twin_does_not_clear_a_wrong_artifact(g, monkeypatch):
    """As when the fault is in a fusion that the twin's cuts prevent."""
    planted_faults.detector(g)
    g.output(g.Greater(g.Relu("x"), f32(1)))
    twins = stages.twins_of
    monkeypatch.setattr(
        stages, "twins_of", lambda job, source: twins(replace(job, target=find_target("ort-cpu")), source)
    )
    with planted("classes", planted_faults.ZERO), pytest.raises(ilc.Error, match=r"error of 1 at \[:, 4:24\]"):
        verification(g, "ort-cpu")


def test_interleaved_scores_are_a_part():
    wanted = np.random.default_rng(0).uniform(0.5, 1, (1, 51, 40)) * np.tile([640, 640, 1], 17)[:, None]
    assert worst_part([[wanted * (wanted > 1)]], [[wanted]], 1e-3, is_coarse=False).where == "[:, 2:51:3]"


def test_an_old_model_that_draws_doubles_is_not_rejected(g):
    g.opset = 13
    g.output(g.RandomUniformLike(g.given(np.zeros(4))))
    assert verification(g, "ort-cpu")["reason"] == "the model draws random numbers"


def test_a_tensor_whose_size_depends_on_data_has_a_limit_too(g, monkeypatch):
    monkeypatch.setattr(oracles, "_MOST_BYTES", 1 << 26)
    count = g.Cast(g.Mul(g.Add(g.Abs(g.given(f32([1]))), f32(1)), f32(1 << 25)), to=T.INT64)
    g.output(g.ReduceMax(g.ConstantOfShape(count)))
    assert "the source model needed over 0.062 GiB" in verification(g, "ort-cpu")["reason"]


def test_stretches_reach_into_the_branch_that_is_taken(g):
    x, flag = g.given(g.rand(4, 1)), g.given(np.array(True))
    row = g.rand(256)
    weights = np.stack([g.rng.permutation(row) for _ in range(40)], 1)
    scores = site(g, g.MatMul(g.Expand(x, i64([4, 256])), weights), "scores")

    def ranked():
        return [g.Gather(g.rand(40), g.TopK(g.Neg(scores), i64([10]), out=["best", "order"])[1])]

    g.output(g.If(flag, then_branch=body(g, ranked), else_branch=body(g, lambda: [g.Neg(x)]), out="y"))
    with planted("scores", lambda g, x: g.Mul(x, 1 + g.rand(40, scale=1e-6))):
        check = verification(g)["outputs"]["y"]
    assert check["error"] < 1e-4 < 0.1 < check["end_to_end"]


def test_a_branch_is_opened_whatever_its_names(g):
    """Sibling branches may use the same names, and an If may stand in another."""
    x, outer, inner = g.given(g.rand(3)), g.given(np.array(True)), g.given(np.array(True))

    def branch(op, result="t", **attrs):
        node = helper.make_node(op, [inner if op == "If" else x], [result], "same", **attrs)
        return helper.make_graph([node], op, [], [info(result, None)])

    nested = branch("If", "u", then_branch=branch("Neg"), else_branch=branch("Abs"))
    first = g.If(outer, then_branch=nested, else_branch=branch("Exp"))
    g.output(g.Add(first, g.If(inner, then_branch=branch("Sin"), else_branch=branch("Cos"))))
    samples = [g.feeds | {outer: np.array(a), inner: np.array(b)} for a in (True, False) for b in (True, False, True)]
    ways = list(straightened(read_source(g.model()), samples))
    assert [numbers for _, numbers in ways] == [[0, 2], [1], [3, 5], [4]]
    for source, (number, *_) in ways:
        assert "If" not in [node.op_type for node in source.model.graph.node]
        assert_same(reference(source.model, samples[number]), reference(g.model(), samples[number]))


def selecting(g):
    """As a detector does: the number of boxes depends on the scores."""
    x = g.Relu(dense(g, g.input("x", g.rand(300, 64)), 64, 64))
    scores, boxes = site(g, dense(g, x, 64, 1), "scores"), site(g, dense(g, x, 64, 4), "boxes")
    g.output(g.Compress(boxes, g.Reshape(g.Greater(scores, f32(0)), i64([-1])), axis=0, out="y"))
    return [{"x": g.rand(300, 64)} for _ in range(8)]


def test_a_budget_holds_between_selections(g):
    samples = selecting(g)
    model = ilc.load(ilc.compile(g.model(), "cpu-int8", calibration=samples).path)
    (check,) = model.manifest["verification"]["outputs"].values()
    assert (model.manifest["quantization"]["share"], check["end_to_end"]) == (1, None)
    assert 0.001 < check["error"] < check["limit"] == 0.1
    found, wanted = model.run(samples[0]), reference(g.model(), samples[0])
    assert list(found) == ["y"]
    assert abs(len(found["y"]) - len(wanted["y"])) < 8


@pytest.mark.parametrize("where", ["scores", "boxes"])
def test_a_selection_does_not_excuse_a_quantized_fault(g, where):
    samples = selecting(g)
    with planted(where, lambda g, x: g.Mul(x, f32(1.3))), pytest.raises(ilc.Error, match=r"has an error of 0\.3"):
        ilc.compile(g.model(), "cpu-int8", calibration=samples)
