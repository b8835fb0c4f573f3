"""The operators of ai.onnx.ml that converters write for scikit-learn's linear models, trees, SVMs and preprocessing."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from ilc.passes.ir.graph import Array, Node, Tensor
from ilc.passes.ir.parameters import shape_of
from ilc.passes.ir.rewrite import Patch, Replacement
from ilc.passes.legalize.coupling import coupled
from ilc.passes.legalize.forms import Rule, apply_rule, refuse_if

REGRESSOR = "ai.onnx.ml.TreeEnsembleRegressor"
_TRANSFORMS = {"NONE": "Identity", "LOGISTIC": "Sigmoid", "SOFTMAX": "Softmax"}
# In the order of TreeEnsemble's numbers.
AGGREGATES, _TRANSFORM_NAMES = (
    ("AVERAGE", "SUM", "MIN", "MAX"),
    ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"),
)
_LAST = np.array([-1])
_DISPUTED = "on which runtimes disagree"


def decompose(patch: Patch, node: Node) -> Replacement:
    if node.domain != "ai.onnx.ml" or node.op not in _RULES:
        return None
    if _RULES[node.op] is _transformed_trees and _transform(node.attrs) == "NONE":
        return None
    return None if any(x.dtype is None or x.rank is None for x in node.inputs) else apply_rule(_numeric, patch, node)


def _numeric(patch: Patch, *inputs: Tensor, **attrs: Any) -> Tensor | list[Tensor]:
    has_text = any(value for name, value in attrs.items() if name.endswith("_strings"))
    refuse_if(has_text or any(x.dtype == object for x in inputs), "strings, except as names of classes in an output")
    transform = _transform(attrs)
    refuse_if(
        transform not in (_TRANSFORMS if patch.root.op in _TRANSFORMING else ["NONE"]), f"the transform {transform}"
    )
    return _RULES[patch.root.op](patch, *inputs, **attrs)


def _transform(attrs: dict[str, Any]) -> str:
    given = attrs.get("post_transform", "NONE")
    return str(dict(enumerate(_TRANSFORM_NAMES)).get(given, given))


def numbers(attrs: dict[str, Any], name: str) -> Array:
    """An attribute of a tree ensemble, which may come as a tensor so that it can hold doubles."""
    exact = attrs.get(f"{name}_as_tensor")
    return _floats(attrs.get(name, ())) if exact is None else numpy_helper.to_array(exact)


def _floats(values: Any) -> Array:
    return np.array(values, np.float32)


def _as_float(patch: Patch, x: Tensor) -> Tensor:
    return patch.add("Cast", x, to=TensorProto.FLOAT)


def _table(values: Sequence[float] | Array, rows: int, name: str) -> Array:
    refuse_if(rows < 1 or not len(values) or len(values) % rows, f"{len(values)} {name} for {rows} rows of them")
    return _floats(values).reshape(rows, -1)


def _with_features(patch: Patch, x: Tensor, count: int) -> Tensor:
    """As [count] or [rows, count]. Broadcasting alone would let a single feature stand for all."""
    refuse_if(x.rank not in (1, 2), f"an input of {x.rank} axes, {_DISPUTED}")
    if (features := shape_of(x)[-1]) == count:
        return x
    refuse_if(isinstance(features, int), f"parameters for {count} features, and an input of {features}")
    return patch.add("Reshape", x, np.array([0, count][-len(shape_of(x)) :]))


def _rows(patch: Patch, x: Tensor, count: int) -> Tensor:
    return patch.add("Flatten", _as_float(patch, _with_features(patch, x, count)), axis=-1)


def _linear(patch: Patch, x: Tensor, weights: Array, intercepts: Sequence[float]) -> Tensor:
    refuse_if(len(intercepts) not in (0, len(weights)), f"{len(intercepts)} intercepts for {len(weights)} scores")
    return patch.add("Gemm", _rows(patch, x, weights.shape[1]), weights, _floats(intercepts or [0]), transB=1)


def _linear_regressor(
    patch: Patch,
    x: Tensor,
    coefficients: Sequence[float] = (),
    intercepts: Sequence[float] = (),
    targets: int = 1,
    **_: Any,
) -> Tensor:
    return _linear(patch, x, _table(coefficients, targets, "coefficients"), intercepts)


def _classes(patch: Patch, scores: Tensor, labels: Sequence[int], transform: str) -> list[Tensor]:
    best = patch.add("Gather", np.array(labels), patch.add("ArgMax", scores, axis=1, keepdims=0))
    return [best, patch.add(_TRANSFORMS[transform], scores)]


def _linear_classifier(
    patch: Patch,
    x: Tensor,
    coefficients: Sequence[float],
    classlabels_ints: Sequence[int] = (),
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    **_: Any,
) -> list[Tensor]:
    count = len(intercepts)
    refuse_if(count != len(classlabels_ints) or count < 2, f"{count} intercepts for its classes, {_DISPUTED}")
    scores = _linear(patch, x, _table(coefficients, count, "coefficients"), intercepts)
    return _classes(patch, scores, classlabels_ints, post_transform)


def _transformed_trees(patch: Patch, x: Tensor, **attrs: Any) -> Tensor:
    refuse_if(attrs.get("n_targets", 1) == 1, f"a transform of one target, {_DISPUTED}")
    plain = {name: value for name, value in attrs.items() if name != "post_transform"}
    return patch.add(_TRANSFORMS[_transform(attrs)], patch.add_node(patch.root.kind, [x], [True], plain).outputs[0])


def _tree_classifier(
    patch: Patch, x: Tensor, classlabels_int64s: Sequence[int] = (), post_transform: str = "NONE", **attrs: Any
) -> list[Tensor]:
    attrs = {name.replace("class_", "target_"): value for name, value in attrs.items() if value != []}
    count, weights = len(classlabels_int64s), numbers(attrs, "target_weights")
    refuse_if(count < 2 or not weights.size, "fewer than two classes")
    has_one_score = count == 2 and len(set(attrs.get("target_ids", ()))) == 1
    attrs["n_targets"] = 1 if has_one_score else count
    bases = numbers(attrs, "base_values").size
    refuse_if(bases not in (0, attrs["n_targets"]), f"{bases} base values for {count} classes, {_DISPUTED}")
    scores = patch.add_node(REGRESSOR, [x], [True], attrs).outputs[0]
    if not has_one_score:
        refuse_if(not bases and not _best_is_scored(attrs, weights), f"classes that may get no score, {_DISPUTED}")
        return _classes(patch, scores, classlabels_int64s, post_transform)
    # A forest's one score is the second class's probability. That of boosted trees is a margin.
    is_probability = weights.min() >= 0
    refuse_if(any(attrs["target_ids"]), f"two classes and weights for only the second, {_DISPUTED}")
    refuse_if(
        post_transform == "SOFTMAX" or (is_probability and post_transform != "NONE"),
        f"{post_transform} of this one score for two classes, {_DISPUTED}",
    )
    first = patch.add("Sub", _floats(is_probability), scores)
    return _classes(patch, patch.add("Concat", first, scores, axis=1), classlabels_int64s, post_transform)


def _best_is_scored(attrs: dict[str, Any], weights: Array) -> bool:
    """ONNX Runtime passes over a class for which no leaf that a row reaches has a weight, though its score is 0."""
    leaves, scored, positive = defaultdict(set), defaultdict(set), defaultdict(set)
    for tree, node, mode in zip(*(attrs.get(f"nodes_{x}", ()) for x in ("treeids", "nodeids", "modes")), strict=False):
        if mode == b"LEAF":
            leaves[tree].add(node)
    columns = (attrs.get(f"target_{x}", ()) for x in ("treeids", "nodeids", "ids"))
    for tree, node, target, weight in zip(*columns, weights, strict=False):
        scored[tree, target].add(node)
        if weight > 0:
            positive[tree].add(node)
    always_scored = {target for (tree, target), nodes in scored.items() if nodes >= leaves[tree]}
    one_is_positive = weights.min() >= 0 and any(nodes >= leaves[tree] for tree, nodes in positive.items())
    return len(always_scored) == attrs["n_targets"] or bool(one_is_positive)


def _similarities(
    patch: Patch,
    x: Tensor,
    count: int,
    support_vectors: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    **_: Any,
) -> Tensor:
    """Of each row to each support vector."""
    refuse_if(not count, "no support vectors")
    refuse_if(len(kernel_params) not in (0, 3), f"{len(kernel_params)} kernel parameters")
    refuse_if(kernel_type not in ("LINEAR", "POLY", "RBF", "SIGMOID"), f"the kernel {kernel_type}")
    vectors, (gamma, offset, degree) = _table(support_vectors, count, "elements"), _floats(kernel_params or [0] * 3)
    rows = _rows(patch, x, vectors.shape[1])
    if kernel_type == "RBF":
        gaps = patch.add("Sub", patch.add("Unsqueeze", rows, _LAST), vectors.T)
        distances = patch.add("ReduceSumSquare", gaps, np.array([1]), keepdims=0)
        return patch.add("Exp", patch.add("Mul", distances, -gamma))
    products = patch.add("MatMul", rows, vectors.T)
    if kernel_type == "LINEAR":
        return products
    shifted = patch.add("Add", patch.add("Mul", products, gamma), offset)
    return patch.add("Pow", shifted, degree) if kernel_type == "POLY" else patch.add("Tanh", shifted)


def _svm_regressor(
    patch: Patch,
    x: Tensor,
    coefficients: Sequence[float] = (),
    rho: Sequence[float] = (),
    n_supports: int = 0,
    **attrs: Any,
) -> Tensor:
    refuse_if(attrs.get("one_class"), "one_class")
    return _linear(patch, _similarities(patch, x, n_supports, **attrs), _table(coefficients, 1, "coefficients"), rho)


def _svm_classifier(
    patch: Patch,
    x: Tensor,
    coefficients: Sequence[float] = (),
    rho: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    vectors_per_class: Sequence[int] = (),
    **attrs: Any,
) -> list[Tensor]:
    """Each pair of classes has a score, and gives a vote."""
    near, count = _similarities(patch, x, sum(vectors_per_class), **attrs), len(classlabels_ints)
    owners, classes = np.repeat(np.arange(len(vectors_per_class)), vectors_per_class), np.eye(count, dtype=np.float32)
    table, pairs = _table(coefficients, count - 1, "coefficients"), list(combinations(range(count), 2))
    refuse_if((count, table.shape[1]) != (len(vectors_per_class), len(owners)), "vectors that do not fit its classes")
    weights = np.array([table[b - 1] * (owners == a) + table[a] * (owners == b) for a, b in pairs])
    scores = _linear(patch, near, weights, rho)
    first, second = (classes[list(side)] for side in zip(*pairs, strict=True))
    votes = patch.add("Gemm", _as_float(patch, patch.add("Greater", scores, _floats(0))), first - second, second.sum(0))
    if slopes := attrs.get("prob_a"):
        refuse_if(
            not len(slopes) == len(attrs.get("prob_b", ())) == len(pairs), "sigmoids that are not one for each pair"
        )
        scores = coupled(patch, scores, count, slopes, attrs["prob_b"])
    elif len(classes) == 2:
        scores = patch.add("Concat", patch.add("Neg", scores), scores, axis=1)
    return [_classes(patch, votes, classlabels_ints, "NONE")[0], scores]


def _normalizer(patch: Patch, x: Tensor, norm: str = "MAX") -> Tensor:
    refuse_if(norm not in ("L1", "L2", "MAX"), f"the norm {norm}")
    refuse_if(x.rank not in (1, 2), f"an input of {x.rank} axes")
    x = _as_float(patch, x)
    if norm == "MAX":  # a missing value stays missing, and does not spoil its row
        present = patch.add("Where", patch.add("IsNaN", x), _floats(np.finfo(np.float32).min), x)
        total = patch.add("ReduceMax", present, _LAST)
    else:
        total = patch.add(f"Reduce{norm}", x, _LAST)
    return patch.add("Where", patch.add("Equal", total, _floats(0)), x, patch.add("Div", x, total))


def _by_feature(patch: Patch, x: Tensor, values: Sequence[float], dtype: Any) -> tuple[Tensor, Array]:
    """The input, and values that broadcast to it: one for each feature, or one for all."""
    refuse_if(not values, "no values for the type of its input")
    if len(values) == 1:
        return x, np.array(values[0], dtype)
    return _with_features(patch, x, len(values)), np.array(values, dtype)


def _scaler(patch: Patch, x: Tensor, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Tensor:
    """A double is narrowed last, since its offset may cancel all the digits that a float32 holds."""
    x = x if x.dtype == np.float64 else _as_float(patch, x)
    shifted = patch.add("Sub", *_by_feature(patch, x, offset, x.dtype))
    return _as_float(patch, patch.add("Mul", *_by_feature(patch, shifted, scale, x.dtype)))


def _binarizer(patch: Patch, x: Tensor, threshold: float = 0.0) -> Tensor:
    compared = x if np.dtype(x.dtype).kind == "f" else patch.add("Cast", x, to=TensorProto.DOUBLE)
    return patch.add("CastLike", patch.add("Greater", compared, np.array(threshold, compared.dtype)), x)


def _imputer(patch: Patch, x: Tensor, **attrs: Any) -> Tensor:
    kind = "float" if np.dtype(x.dtype).kind == "f" else "int64"
    old, new = attrs.get(f"replaced_value_{kind}", 0), attrs.get(f"imputed_value_{kind}s", [])
    refuse_if(x.dtype == np.int32 and any(not -(2**31) <= v < 2**31 for v in (old, *new)), "values that int32 lacks")
    x, imputed = _by_feature(patch, x, new, x.dtype)
    is_missing = patch.add("IsNaN", x) if np.isnan(old) else patch.add("Equal", x, np.array(old, x.dtype))
    return patch.add("Where", is_missing, imputed, x)


def _one_hot(patch: Patch, x: Tensor, cats_int64s: Sequence[int] = (), zeros: int = 1, **_: Any) -> Tensor:
    refuse_if(not cats_int64s or len(set(cats_int64s)) < len(cats_int64s), "no categories, or one listed twice")
    x = patch.add("Unsqueeze", x, _LAST)
    hits = patch.add("Equal", patch.add("Cast", x, to=TensorProto.INT64), np.array(cats_int64s, np.int64))
    if np.dtype(x.dtype).kind == "f":  # a missing value is in no category, whatever the Cast makes of it
        hits = patch.add("And", hits, patch.add("Not", patch.add("IsNaN", x)))
    if zeros:
        return _as_float(patch, hits)
    # An unknown category must fail, and an index out of range does.
    unknown = patch.add("Cast", patch.add("Not", patch.add("ReduceMax", hits, _LAST)), to=TensorProto.INT64)
    return patch.add(
        "Mul",
        _as_float(patch, hits),
        patch.add("Gather", _floats([1]), unknown, name=f"{patch.root.name}/unknown category"),
    )


def _label_encoder(patch: Patch, x: Tensor, **attrs: Any) -> Tensor:
    refuse_if(any(name.endswith("_tensor") for name in attrs), "keys, values or a default in a tensor")
    keys = attrs.get({"float32": "keys_floats", "int64": "keys_int64s"}.get(str(x.dtype), ""), [])
    kind, dtype, default = ("int64", np.int64, -1) if attrs.get("values_int64s") else ("float", np.float32, -0.0)
    refuse_if(not keys or len(keys) != len(attrs.get(f"values_{kind}s", ())), f"no number for each key of {x.dtype}")
    refuse_if(len(set(keys)) < len(keys) or np.isnan(keys).any(), f"a key that is NaN or repeated, {_DISPUTED}")
    hits = patch.add("Equal", patch.add("Unsqueeze", x, _LAST), np.array(keys, x.dtype))
    place = patch.add(
        "ReduceMax", patch.add("Where", hits, np.arange(1, len(keys) + 1), np.array(0)), _LAST, keepdims=0
    )
    return patch.add(
        "Gather", np.array([attrs.get(f"default_{kind}", default), *attrs[f"values_{kind}s"]], dtype), place
    )


def _feature_vectorizer(patch: Patch, *parts: Tensor, inputdimensions: Sequence[int] = ()) -> Tensor:
    fits = [shape_of(part)[1:] for part in parts] == [(width,) for width in inputdimensions]
    refuse_if(not fits, "inputs that are not [rows, width] of the widths that it lists")
    return patch.add("Concat", *(_as_float(patch, part) for part in parts), axis=1)


_TRANSFORMING = ("LinearClassifier", "TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor")
_RULES: dict[str, Rule] = {
    "Binarizer": _binarizer,
    "FeatureVectorizer": _feature_vectorizer,
    "Imputer": _imputer,
    "LabelEncoder": _label_encoder,
    "LinearClassifier": _linear_classifier,
    "LinearRegressor": _linear_regressor,
    "Normalizer": _normalizer,
    "OneHotEncoder": _one_hot,
    "Scaler": _scaler,
    "SVMClassifier": _svm_classifier,
    "SVMRegressor": _svm_regressor,
    "TreeEnsemble": _transformed_trees,
    "TreeEnsembleClassifier": _tree_classifier,
    "TreeEnsembleRegressor": _transformed_trees,
}
