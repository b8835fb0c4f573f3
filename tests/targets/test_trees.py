"""Tree ensembles of any shape, with every kind of branch, on values at and beside their thresholds."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import ilc
from tests.building import RUNNABLE_ISAS, assert_same, check, compiled, f32, i64

ML = {"domain": "ai.onnx.ml"}
MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
VALUES = [-np.inf, -2, -1e-45, -0.0, 0, 1e-45, 0.1, 1, np.nextafter(np.float32(1), 2), 3, np.inf, np.nan]


def grown(g, trees, targets):
    """Each tree splits a random leaf, some dozens of times or never."""
    nodes = []
    for tree in range(trees):
        own = [{"treeids": tree, "nodeids": 0}]
        for _ in range(g.rng.choice([0, 1, 5, 40])):
            leaf = g.rng.choice([node for node in own if "modes" not in node])
            leaf |= {"modes": str(g.rng.choice(MODES)), "truenodeids": len(own), "falsenodeids": len(own) + 1}
            own += [{"treeids": tree, "nodeids": len(own) + n} for n in (0, 1)]
        nodes += [{"modes": "LEAF", "truenodeids": 0, "falsenodeids": 0} | node for node in own]
    leaves = [node for node in nodes if node["modes"] == "LEAF"]
    return {f"nodes_{key}": [node[key] for node in nodes] for key in nodes[0]} | {
        "nodes_featureids": g.rng.integers(5, size=len(nodes)).tolist(),
        "nodes_values": g.rng.choice(VALUES, len(nodes)).tolist(),
        "nodes_missing_value_tracks_true": g.rng.integers(2, size=len(nodes)).tolist(),
        **{f"target_{key}": [leaf[key] for leaf in leaves] for key in ("treeids", "nodeids")},
        "target_ids": g.rng.integers(targets, size=len(leaves)).tolist(),
        "target_weights": g.rand(len(leaves)).tolist(),
        "n_targets": targets,
    }


@pytest.mark.parametrize("isa", RUNNABLE_ISAS)
def test_any_number_of_rows_and_trees(g, isa):
    x = g.input("x", g.rng.choice(VALUES, (203, 6)).astype(np.float32), ["rows", 6])
    for trees, targets, aggregate in ((1, 1, "SUM"), (8, 3, "AVERAGE"), (21, 1, "MIN"), (13, 4, "MAX"), (30, 2, "SUM")):
        g.output(g.TreeEnsembleRegressor(x, aggregate_function=aggregate, **grown(g, trees, targets), **ML))
    model = check(g, *({"x": g.feeds["x"][:rows]} for rows in (1, 7, 8, 65)), cpu=isa)
    swept, walked = model.run(g.feeds), [model.run({"x": row[None]}) for row in g.feeds["x"]]
    assert all((swept[name] == np.concatenate([each[name] for each in walked])).all() for name in swept)
    assert all(len(y) == 0 for y in model.run({"x": g.feeds["x"][:0]}).values())


def in_opset_5(g, dtype, **changes):
    """One tree of a threshold, a set and an inequality, and one that is a leaf."""
    tensors = {
        "nodes_modes": np.uint8([0, 6, 5, 0]),
        "nodes_splits": np.array([0.1, 0, 3, 0], dtype),
        "membership_values": np.array([-2, 1, 3, np.nan], dtype),
        "leaf_weights": g.rand(5).astype(dtype),
    }
    attrs = {name: numpy_helper.from_array(value) for name, value in tensors.items()}
    attrs |= {"nodes_featureids": [0, 1, 1, 0], "nodes_missing_value_tracks_true": [1, 1, 0, 0], "tree_roots": [0, 3]}
    attrs |= {"nodes_truenodeids": [1, 0, 2, 3], "nodes_trueleafs": [0, 1, 1, 1], "leaf_targetids": [0, 1, 0, 1, 1]}
    attrs |= {"nodes_falsenodeids": [2, 1, 4, 3], "nodes_falseleafs": [0, 1, 1, 1], "n_targets": 2}
    # ONNX Runtime takes a number just over 1 for a member of a set that has 1.
    x = g.input("x", g.rng.choice([x for x in VALUES if not 1 < x < 2], (99, 2)).astype(dtype), ["rows", 2])
    g.output(g.TreeEnsemble(x, **attrs | changes, **ML))
    model = g.model()
    model.opset_import[1].CopyFrom(helper.make_opsetid("ai.onnx.ml", 5))
    g.model = lambda: model


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_encoding_of_opset_5(g, dtype):
    in_opset_5(g, dtype)
    assert_same(
        check(g).run(g.feeds), dict(zip(g.outputs, ReferenceEvaluator(g.model()).run(None, g.feeds), strict=True))
    )


@pytest.mark.parametrize(
    "changes",
    [{"nodes_truenodeids": [0, 0, 2, 3]}, {"nodes_falsenodeids": [9, 1, 4, 3]}, {"leaf_targetids": [0, 1, 0, 2, 1]}],
    ids=["cycle", "child", "target"],
)
def test_trees_that_are_not_well_formed_are_refused(g, changes):
    in_opset_5(g, np.float32, **changes)
    with pytest.raises(ilc.UnsupportedError, match="not well formed"):
        compiled(g)


@pytest.mark.parametrize("missing_goes_left", [0, 1])
def test_ensembles_that_compare_most_features_share_their_keys(g, missing_goes_left):
    x = g.given(g.rng.choice([-1, 0, 1, np.nan], (70, 3)).astype(np.float32), ["n", 3])
    for features in ([0, 2], [1, 0]):
        tree = {"nodes_treeids": [0] * 5, "nodes_nodeids": range(5), "nodes_featureids": [*features, 0, 0, 0]}
        tree |= {"nodes_modes": ["BRANCH_LEQ"] * 2 + ["LEAF"] * 3, "nodes_values": [0.5, -0.5, 0, 0, 0]}
        tree |= {"nodes_truenodeids": [1, 3, 0, 0, 0], "nodes_falsenodeids": [2, 4, 0, 0, 0], "n_targets": 1}
        tree |= {"target_treeids": [0] * 3, "target_nodeids": [2, 3, 4], "target_ids": [0] * 3}
        tree |= {"target_weights": [1.0, 2.0, 3.0], "nodes_missing_value_tracks_true": [missing_goes_left] * 5}
        g.output(g.TreeEnsembleRegressor(x, domain="ai.onnx.ml", **tree))
    assert [each["kind"] for each in check(g).manifest["details"]["kernels"]].count("loops") == 3


def walks(model):
    return [each["kind"] for each in model.manifest["details"]["kernels"]].count("walk trees")


def single_trees(g, x, targets, count=4):
    """Each reads its own five features."""
    chosen = (g.Gather(x, g.rng.permutation(7)[:5], axis=1) for _ in range(count))
    bases = g.rand(targets).tolist() if targets == 1 else None  # ONNX Runtime drops that of a target with no weight
    return [g.TreeEnsembleRegressor(each, base_values=bases, **grown(g, 1, targets), **ML) for each in chosen]


def bagged(g, x):
    stack = g.Concat(*(g.Reshape(y, i64([1, -1, 3])) for y in single_trees(g, x, 3)), axis=0)
    return g.ReduceMean(stack, axes=[0], keepdims=0)


def boosted(g, x):
    trees = single_trees(g, x, 3)
    ones = g.ConstantOfShape(g.Shape(trees[0]), value=numpy_helper.from_array(f32([1])))
    votes = (g.Where(g.Equal(g.ArgMax(y, axis=1), i64([[0, 1, 2]])), ones, f32(-0.5)) for y in trees)
    return g.Sum(*(g.Mul(vote, g.rand()) for vote in votes))


def isolated(g, x):
    places = (g.Cast(g.Min(g.Abs(y), f32(2)), to=TensorProto.INT64) for y in single_trees(g, x, 1))
    depths = (g.LabelEncoder(n, keys_int64s=[0, 1], values_floats=[2.0, 5.0], default_float=9.0, **ML) for n in places)
    return g.Mean(*map(g.Log, depths))


def side_by_side(g, x):
    return g.ReduceSum(g.Concat(*single_trees(g, x, 1), axis=1), i64([1]))


@pytest.mark.parametrize("rows", ["rows", 1, 70])
@pytest.mark.parametrize("build", [bagged, boosted, isolated, side_by_side])
def test_a_sum_of_single_trees_is_one_ensemble(g, build, rows):
    x = g.input("x", f32(g.rng.choice(VALUES, (1 if rows == 1 else 70, 7))), [rows, 7])
    g.output(build(g, x))
    assert walks(check(g)) == 1


def test_a_mean_of_classifiers_of_two_named_classes(g):
    x, scores = g.given(f32(g.rng.choice(VALUES, (70, 5))), ["rows", 5]), []
    for n in range(3):
        attrs = {name.replace("target_", "class_"): value for name, value in grown(g, 1, 1).items()}
        attrs |= {"class_weights": g.rng.random(len(attrs["class_ids"])).tolist(), "n_targets": None}
        outputs = [f"label{n}", f"scores{n}"]
        scores.append(g.TreeEnsembleClassifier(x, classlabels_strings=["no", "yes"], out=outputs, **attrs, **ML)[1])
    g.output(g.Mean(*scores))
    assert walks(check(g)) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda g, y, other: g.Sub(y, g.ReduceMax(y, axes=[0])),
        lambda g, y, other: g.Mul(y, g.Cast(g.ArgMax(y), to=TensorProto.FLOAT)),
        lambda g, y, other: g.Mul(y, g.rand(3, 1)),
        lambda g, y, other: g.Mul(y, g.ReduceSum(y, i64([1]), keepdims=0)),
        lambda g, y, other: g.Gather(y, i64([2, 0, 1])),
        lambda g, y, other: g.Transpose(y),
        lambda g, y, other: g.Max(y, other),
    ],
    ids=["reduced", "argmax", "constant", "broadcast", "gathered", "transposed", "two trees"],
)
def test_trees_stay_apart_if_their_rows_do_not(g, change):
    """There are as many rows as targets, so that shapes alone do not tell."""
    first, second = single_trees(g, g.input("x", f32(g.rng.choice(VALUES, (3, 7)))), 3, count=2)
    g.output(g.Sum(change(g, first, second), second))
    assert walks(check(g)) == 2
