"""One-vs-all linear SVMs as a scikit-learn classifier."""

import warnings
from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_consistent_length, compute_class_weight
from sklearn.utils.validation import check_is_fitted

from pcs_dask.arrays import Array, Floats, Ints
from pcs_dask.errors import InputError
from pcs_dask.estimators.data import apply_rows, start_local_threads, take_classes, to_rows
from pcs_dask.estimators.validation import encode_classes, get_targets, validate_matrix
from pcs_dask.labels.matrix import LabelMatrix
from pcs_dask.labels.model import to_signs
from pcs_dask.steps.classifiers.linear.training import SvmSettings, fit_svms


class OneVsAllSVM(ClassifierMixin, BaseEstimator):
    """Solve liblinear's problem for every class or concept at once, on the data as given.

    Parameters
    ----------
    C : float or "auto"
        "auto" chooses among 0.25 to 64 by cross-validated mAP, which suits rows of unit length.
    loss : "squared_hinge" or "hinge"
    tol : float
        The relative duality gap to reach. It bounds how far the objective is from its optimum.
    class_weight : None, "balanced" or a dict by class
        "balanced" makes each concept's positives weigh as much as its negatives.
    n_jobs : int or None
        Threads. None uses every core.

    Attributes
    ----------
    coef_, intercept_ : one row for each class or concept; a single row for two classes.
    dual_gap_ : the relative gap that each reached.
    classes_, C_

    `y` holds class labels, or is an indicator matrix: 1 and 0, or 1, -1 and 0 for unknown.
    """

    def __init__(
        self,
        C: Any = 1.0,
        loss: str = "squared_hinge",
        tol: float = 1e-3,
        class_weight: Any = None,
        n_jobs: int | None = None,
    ) -> None:
        self.C = C
        self.loss = loss
        self.tol = tol
        self.class_weight = class_weight
        self.n_jobs = n_jobs

    def fit(self, X: Any, y: Any) -> Self:
        self._validate_parameters()
        y = get_targets(self, y)
        X = validate_matrix(self, X, reset=True)
        signs, weights = self._encode_targets(y)
        check_consistent_length(range(X.shape[0]), signs)
        settings = SvmSettings(self.C, self.loss == "squared_hinge", self.class_weight == "balanced", self.tol, weights)
        with start_local_threads(self.n_jobs) as executor:
            svms = fit_svms(to_rows(X), LabelMatrix.from_dense(signs), settings, executor)
        self.coef_, self.intercept_ = svms.weights[:, :-1].astype(float), svms.weights[:, -1].astype(float)
        self.dual_gap_, self.C_ = svms.gaps, svms.C
        if svms.gaps.max() > self.tol:
            message = (
                f"The relative duality gap is {svms.gaps.max():.2g}, above tol={self.tol}. Scale the data, or lower C."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def decision_function(self, X: Any) -> Any:
        check_is_fitted(self)
        function = partial(_compute_scores, self.coef_, self.intercept_)
        scores = apply_rows(function, validate_matrix(self, X, reset=False), len(self.coef_), self.n_jobs)
        return scores[:, 0] if len(self.coef_) == 1 and not self.multilabel_ else scores

    def predict(self, X: Any) -> Any:
        scores = self.decision_function(X)
        if self.multilabel_:
            return (scores > 0).astype(int)
        class_indices = (scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(axis=1)
        return take_classes(self.classes_, class_indices)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = tags.input_tags.sparse = True
        return tags

    def _validate_parameters(self) -> None:
        if self.C != "auto" and not (isinstance(self.C, Real) and 0 < float(self.C) < np.inf):
            raise InputError(f'C must be above 0, or "auto"; not {self.C!r}.')
        if self.loss not in ("squared_hinge", "hinge"):
            raise InputError(f'loss must be "squared_hinge" or "hinge", not {self.loss!r}.')
        if not (isinstance(self.tol, Real) and self.tol > 0):
            raise InputError(f"tol must be above 0, not {self.tol!r}.")
        if not (self.class_weight in (None, "balanced") or isinstance(self.class_weight, dict)):
            raise InputError(f'class_weight must be None, "balanced" or a dict, not {self.class_weight!r}.')

    def _encode_targets(self, y: Array) -> tuple[Ints, Floats | None]:
        """Return a column of signs for each SVM and, for a dict of weights, each SVM's (negative, positive) weight."""
        self.multilabel_ = y.ndim == 2 and y.shape[1] > 1
        if self.multilabel_:
            self.classes_, signs = np.arange(y.shape[1]), to_signs(y, "y")
        else:
            self.classes_, indices = encode_classes(y)
            signs = np.where(indices[:, None] == np.arange(len(self.classes_)), np.int8(1), np.int8(-1))
        binary = len(self.classes_) == 2 and not self.multilabel_
        if not isinstance(self.class_weight, dict):
            return signs[:, binary:], None
        weights = compute_class_weight(self.class_weight, classes=self.classes_, y=self.classes_)
        if weights.min() <= 0:
            raise InputError("class weights must be above 0.")
        return signs[:, binary:], weights[None] if binary else np.stack([np.ones_like(weights), weights], axis=1)


def _compute_scores(coef: Floats, intercept: Floats, rows: Floats) -> Floats:
    return rows @ coef.T + intercept
