"""The poster's classifiers by name. Each baseline's setting is chosen by cross-validation on its training rows."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler
from sklearn.svm import SVC

from pcs_dask.arrays import Floats, Ints
from pcs_dask.estimators.exemplars import SRC, SSPIC
from pcs_dask.estimators.svm import OneVsAllSVM

METHODS = ("SSPIC", "SRC", "Eigen-NS", "Eigen-SVM", "Fisher-NS", "Fisher-SVM", "SVM")
MAX_EIGENVECTORS = 504
FOLD_COUNT = 3


class NearestSubspace(ClassifierMixin, BaseEstimator):
    """Choose the class whose first `rank` principal directions, through the origin, lie nearest."""

    def __init__(self, rank: int = 9) -> None:
        self.rank = rank

    def fit(self, X: Floats, y: Ints) -> Self:
        self.classes_ = np.unique(y)
        self.bases_ = [np.linalg.svd(X[y == label], full_matrices=False)[2][: self.rank] for label in self.classes_]
        return self

    def predict(self, X: Floats) -> Ints:
        return self.classes_[np.argmax([np.linalg.norm(X @ basis.T, axis=1) for basis in self.bases_], axis=0)]


def make_classifier(method: str, classes: Ints, width: int, occlusion: bool) -> Any:
    """Return an unfitted classifier for training rows of these classes."""
    if method in ("SSPIC", "SRC"):
        return (SRC if method == "SRC" else SSPIC)(occlusion=occlusion, n_jobs=1)
    if method == "SVM":
        return make_pipeline(
            Normalizer(), StandardScaler(with_std=False), Normalizer(), OneVsAllSVM(C="auto", n_jobs=1)
        )
    features, rule = method.split("-")
    counts = np.bincount(classes)
    steps = [Normalizer(), PCA(min(MAX_EIGENVECTORS, len(classes) - 1, width), random_state=0)]
    if features == "Fisher":  # Shrinkage stands in for the usual second cut of the dimensions, and does better.
        steps.append(LinearDiscriminantAnalysis(solver="eigen", shrinkage=0.01 if counts.min() > 1 else 1.0))
    model, grid = NearestSubspace(), {"rank": sorted({min(rank, counts.max()) for rank in (1, 3, 9, counts.max())})}
    if rule == "SVM":
        steps += [Normalizer()] * (features == "Fisher")
        model, grid = SVC(kernel="linear"), {"C": [1, 30, 1000]}
    return make_pipeline(*steps, GridSearchCV(model, grid, cv=FOLD_COUNT) if counts.min() >= FOLD_COUNT else model)
