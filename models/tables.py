"""Fit a model to a made-up table, and convert it with the defaults of skl2onnx or onnxmltools."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnxmltools
import pandas as pd
from lightgbm import LGBMClassifier
from onnx import ModelProto
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA, KernelPCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import (
    AdaBoostClassifier,
    BaggingClassifier,
    ExtraTreesClassifier,
    GradientBoostingClassifier,
    IsolationForest,
    RandomForestClassifier,
    StackingClassifier,
)
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.mixture import GaussianMixture
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KBinsDiscretizer, OneHotEncoder, PolynomialFeatures, StandardScaler
from sklearn.svm import SVC, SVR, LinearSVC
from xgboost import XGBClassifier

ROWS, FEATURES = 5000, 30
random = np.random.default_rng(0)


def classes_of(numbers: np.ndarray, count: int) -> np.ndarray:
    """A noisy function that no linear model fits."""
    hidden = np.tanh(numbers @ random.standard_normal((numbers.shape[1], 16)) / 3)
    return (hidden @ random.standard_normal((16, count)) + random.standard_normal((len(numbers), count))).argmax(1)


def of_numbers(model, classes: int, convert=None, rows: int = ROWS) -> ModelProto:
    x = random.standard_normal((rows, FEATURES), np.float32)
    model.fit(x, classes_of(x, classes))
    if convert:
        return convert(model, initial_types=[("X", FloatTensorType([None, FEATURES]))])
    return to_onnx(model, x[:1], target_opset={"": 21, "ai.onnx.ml": 3} if isinstance(model, IsolationForest) else None)


def gaussian_process() -> ModelProto:
    """In float64, as skl2onnx advises for this model."""
    x = random.standard_normal((500, FEATURES))
    return to_onnx(GaussianProcessRegressor(RBF(5), alpha=0.1, optimizer=None).fit(x, classes_of(x, 5)), x[:1])


def one_hot() -> ModelProto:
    x = random.integers(10, size=(ROWS, 12))
    model = make_pipeline(OneHotEncoder(handle_unknown="ignore"), LogisticRegression(max_iter=1000))
    return to_onnx(model.fit(x, classes_of(x - 4.5, 3)), x[:1])


def string_columns() -> ModelProto:
    numbers, kinds = random.standard_normal((ROWS, 4), np.float32), random.integers(20, size=(ROWS, 3))
    columns = {f"number{n}": each for n, each in enumerate(numbers.T)}
    table = pd.DataFrame(columns | {f"kind{n}": [f"word{k}" for k in each] for n, each in enumerate(kinds.T)})
    steps = (StandardScaler(), [*table][:4]), (OneHotEncoder(handle_unknown="ignore"), [*table][4:])
    model = make_pipeline(make_column_transformer(*steps), LogisticRegression(max_iter=1000))
    model.fit(table, np.array(["no", "yes"])[classes_of(np.hstack([numbers, kinds / 10 - 1]), 2)])
    return to_onnx(model, table[:1].astype(dict.fromkeys([*table][4:], object)))


def tf_idf() -> ModelProto:
    words = random.zipf(1.3, (ROWS, 20)) % 2000
    texts = np.array([" ".join(f"word{n}" for n in row) for row in words], object)
    model = make_pipeline(TfidfVectorizer(ngram_range=(1, 2), max_features=5000), LogisticRegression(max_iter=1000))
    return to_onnx(
        model.fit(texts, classes_of(words % 7 - 3, 4)),
        texts[:1].astype(str),
        options={"tfidfvectorizer": {"locale": "C"}},
    )


MODELS = {
    "lightgbm": partial(of_numbers, LGBMClassifier(verbose=-1), 2, onnxmltools.convert_lightgbm),
    "xgboost": partial(of_numbers, XGBClassifier(), 3, onnxmltools.convert_xgboost),
    "random-forest": partial(of_numbers, RandomForestClassifier(random_state=0), 3),
    "svc": partial(of_numbers, make_pipeline(StandardScaler(), SVC(probability=True, random_state=0)), 3, rows=1000),
    "neighbours": partial(of_numbers, KNeighborsClassifier(), 3, rows=1000),
    "isolation-forest": partial(of_numbers, IsolationForest(random_state=0), 2),
    "naive-bayes": partial(of_numbers, GaussianNB(), 5),
    "gradient-boosting": partial(of_numbers, GradientBoostingClassifier(random_state=0), 3, rows=1000),
    "pca-k-means": partial(of_numbers, make_pipeline(StandardScaler(), PCA(12), KMeans(16, random_state=0)), 2),
    "extra-trees": partial(of_numbers, ExtraTreesClassifier(random_state=0), 3, rows=1000),
    "linear-discriminant": partial(of_numbers, LinearDiscriminantAnalysis(), 5),
    "adaboost": partial(of_numbers, AdaBoostClassifier(random_state=0), 3),
    "bagging": partial(of_numbers, BaggingClassifier(random_state=0), 3),
    "polynomial": partial(of_numbers, make_pipeline(PCA(10), PolynomialFeatures(), Ridge()), 5),
    "gaussian-mixture": partial(of_numbers, GaussianMixture(5, random_state=0), 5),
    "svr": partial(of_numbers, SVR(), 5, rows=1000),
    "gaussian-process": gaussian_process,
    "kernel-pca": partial(of_numbers, make_pipeline(KernelPCA(16, kernel="rbf", random_state=0), Ridge()), 5, rows=500),
    "binned-ridge": partial(of_numbers, make_pipeline(KBinsDiscretizer(encode="onehot-dense"), Ridge()), 5),
    "calibrated-svm": partial(of_numbers, CalibratedClassifierCV(LinearSVC(random_state=0)), 3),
    "stacking": partial(
        of_numbers,
        StackingClassifier([("trees", RandomForestClassifier(20, random_state=0)), ("bayes", GaussianNB())]),
        3,
    ),
    "one-hot": one_hot,
    "string-columns": string_columns,
    "tf-idf": tf_idf,
}

if __name__ == "__main__":
    output, name = sys.argv[1:]
    Path(output).write_bytes(MODELS[name]().SerializeToString())
