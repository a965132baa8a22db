"""SRC and SSPIC as scikit-learn classifiers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict, replace
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_consistent_length
from sklearn.utils.validation import check_is_fitted

from pcs_dask.arrays import Array, Floats
from pcs_dask.errors import InputError
from pcs_dask.estimators.data import apply_rows, start_local_threads, take_classes, to_rows
from pcs_dask.estimators.validation import encode_classes, get_targets, validate_matrix
from pcs_dask.kernels.calibration import sigmoid
from pcs_dask.steps.classifiers.exemplars import ExemplarStep
from pcs_dask.steps.classifiers.sparse.sspic_solver import Prior
from pcs_dask.steps.classifiers.src import OUTSIDER_SCORE, SrcStep
from pcs_dask.steps.classifiers.sspic import SspicStep


class _ExemplarClassifier(ClassifierMixin, BaseEstimator, ABC):
    n_jobs: int | None
    _step_class: type[ExemplarStep]

    @abstractmethod
    def _validate_parameters(self) -> dict[str, Any]:
        """Return the parameters of the step."""

    def fit(self, X: Any, y: Any) -> Self:
        parameters, y = self._validate_parameters(), get_targets(self, y)
        rows = to_rows(validate_matrix(self, X, reset=True))
        if y.ndim == 2 and y.shape[1] > 1:
            raise InputError(
                f"{type(self).__name__} takes one class for each row, and y has shape {y.shape}. "
                "OneVsAllSVM takes multi-label data."
            )
        self.classes_, classes = encode_classes(y)
        check_consistent_length(range(len(rows)), classes)
        with start_local_threads(self.n_jobs) as executor:
            self._step_class.validate_memory(len(rows), rows.width, executor.workers * executor.memory_bytes)
            fitted = self._step_class.fit_dictionary(rows, classes, None, parameters, executor)
        self.classifier_: Any = self._step_class(fitted)
        return self

    def decision_function(self, X: Any) -> Any:
        """Return log(the best other class's cost / each class's cost); for two classes, the second's alone."""
        scores = self._compute_scores(X)
        return scores[:, 1] if len(self.classes_) == 2 else scores

    def predict(self, X: Any) -> Any:
        class_indices = self._compute_scores(X).argmax(axis=1)
        return take_classes(self.classes_, class_indices)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        # Only directions count, and scikit-learn's blobs in a plane differ by more than direction.
        tags.classifier_tags.poor_score = tags.input_tags.sparse = True
        return tags

    def _compute_scores(self, X: Any) -> Any:
        check_is_fitted(self)
        return self._apply_to_rows(self.classifier_.transform, X, len(self.classes_))

    def _apply_to_rows(self, function: Callable[[Floats], Array], X: Any, width: int) -> Any:
        work = self.classifier_.estimate_cost().row_work_bytes
        return apply_rows(function, validate_matrix(self, X, reset=False), width, self.n_jobs, work)


class SRC(_ExemplarClassifier):
    """Write each row as the sparsest combination of the training rows, and choose the class that explains it best.

    All rows are scaled to unit length first.

    Parameters
    ----------
    epsilon : float
        The residual allowed, on the part of a row that lies in the span of the training rows.
    occlusion : bool
        Let any value of a row be wrong, with an l1 penalty on its error.
    min_concentration : float
        `predict` rejects a row whose sparsity concentration index is lower. 0 rejects none.
    outsider : label
        What `predict` gives for a rejected row.
    n_jobs : int or None
        Threads. None uses every core.
    """

    _step_class = SrcStep

    def __init__(
        self,
        epsilon: float = 0.05,
        occlusion: bool = False,
        min_concentration: float = 0.0,
        outsider: Any = -1,
        n_jobs: int | None = None,
    ) -> None:
        self.epsilon = epsilon
        self.occlusion = occlusion
        self.min_concentration = min_concentration
        self.outsider = outsider
        self.n_jobs = n_jobs

    def fit(self, X: Any, y: Any) -> Self:
        super().fit(X, y)
        if self.min_concentration and self.outsider in self.classes_.tolist():
            raise InputError(f"outsider={self.outsider!r} is one of the classes. Choose another label for outsiders.")
        return self

    def predict(self, X: Any) -> Any:
        if not self.min_concentration:
            return super().predict(X)
        scores, has_same_dtype = (
            self._compute_scores(X),
            np.asarray(self.outsider).dtype.kind == self.classes_.dtype.kind,
        )
        labels = np.array([*self.classes_.tolist(), self.outsider], None if has_same_dtype else object)
        return take_classes(labels, np.where(scores[:, 0] == OUTSIDER_SCORE, -1, scores.argmax(axis=1)))

    def sparse_code(self, X: Any) -> Any:
        """Return each row's coefficients: one for each training row, as scaled to unit length."""
        check_is_fitted(self)
        return self._apply_to_rows(self.classifier_.compute_codes, X, len(self.classifier_.fitted.arrays["classes"]))

    def concentration(self, X: Any) -> Any:
        """Return the sparsity concentration index: 1 if one class has all the coefficients, 0 if all share alike."""
        check_is_fitted(self)
        return self._apply_to_rows(self.classifier_.compute_concentration, X, 1)[:, 0]

    def _validate_parameters(self) -> dict[str, Any]:
        for name in ("epsilon", "min_concentration"):
            if not (isinstance(value := getattr(self, name), Real) and 0 <= float(value) < 1):
                raise InputError(f"{name} must be at least 0 and below 1, not {value!r}.")
        return {"epsilon": self.epsilon, "occlusion": bool(self.occlusion), "min_concentration": self.min_concentration}


class SSPIC(_ExemplarClassifier):
    """Give each class a spike-and-slab prior that favours its own training rows, and choose the likeliest class.

    All rows are scaled to unit length first.

    Parameters
    ----------
    occlusion : bool
        Find the values of a row that no fit explains, and leave them out.
    prior : dict or None
        Any of the keys of `prior_`. None learns them all, by cross-validation on the training rows.
    n_jobs : int or None
        Threads. None uses every core.

    Attributes
    ----------
    prior_ : own_ridge and other_ridge (lambda), own_penalty and other_penalty (rho), tie, and noise (sigma^2).
    kappa_ : the prior probabilities that an own row and another class's row take part, which follow from those.
    """

    _step_class = SspicStep

    def __init__(
        self, occlusion: bool = False, prior: dict[str, float] | None = None, n_jobs: int | None = None
    ) -> None:
        self.occlusion = occlusion
        self.prior = prior
        self.n_jobs = n_jobs

    def fit(self, X: Any, y: Any) -> Self:
        self.prior_ = dict(super().fit(X, y).classifier_.fitted.parameters["prior"])
        self.kappa_ = sigmoid(Prior(**self.prior_).log_odds)
        return self

    def costs(self, X: Any) -> Any:
        """Return the least cost of each class's problem."""
        check_is_fitted(self)
        return self._apply_to_rows(self.classifier_.compute_costs, X, len(self.classes_))

    def _validate_parameters(self) -> dict[str, Any]:
        if self.prior is None:
            return {"occlusion": bool(self.occlusion)}
        try:
            prior = replace(Prior(), **{name: float(value) for name, value in self.prior.items()})
        except TypeError, ValueError, AttributeError:
            raise InputError(f"prior must give numbers for some of {', '.join(asdict(Prior()))}.") from None
        positive = (prior.own_ridge, prior.other_ridge, prior.other_penalty, prior.noise)
        if not (np.isfinite([*asdict(prior).values()]).all() and min(positive) > 0 and prior.tie >= 0):
            raise InputError("in prior, both ridges, other_penalty and noise must be above 0, and tie at least 0.")
        return {"occlusion": bool(self.occlusion), "prior": asdict(prior)}
