"""scikit-learn's input checks, without loading a chunked array."""

from numbers import Integral
from typing import Any

import numpy as np
from sklearn.utils import check_array, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

from pcs_dask.arrays import Array, Ints
from pcs_dask.errors import InputError
from pcs_dask.estimators.data import is_chunked


def validate_matrix(estimator: Any, X: Any, reset: bool) -> Any:
    """Values are checked for NaN as they are read, so not here."""
    if not is_chunked(X):
        return validate_data(estimator, X, reset=reset, accept_sparse="csr", ensure_all_finite=False)
    if len(X.shape) != 2:
        raise InputError(f"expected a matrix with one vector a row, not shape {X.shape}.")
    return validate_data(estimator, X, reset=reset, skip_check_array=True)


def get_targets(estimator: Any, y: Any) -> Array:
    if y is None:
        raise InputError(f"{type(estimator).__name__} requires y to be passed, but the target y is None.")
    return y.toarray() if hasattr(y, "toarray") else np.asarray(y)


def encode_classes(y: Array) -> tuple[Array, Ints]:
    """Return the sorted classes, and each row's index among them."""
    y = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y")
    check_classification_targets(y)
    classes, numbers = np.unique(y, return_inverse=True)
    if len(classes) < 2:
        raise InputError("training needs at least two classes, but y has only one class.")
    return classes, numbers


def validate_count(name: str, value: Any) -> None:
    if value is not None and (not isinstance(value, Integral) or value < 1):
        raise InputError(f"{name} must be a whole number of at least 1, or None; not {value!r}.")


def draw_seed(random_state: Any) -> int:
    """An integer is used as it is, so that it means the same as --seed."""
    if isinstance(random_state, Integral):
        return int(random_state)
    return int(check_random_state(random_state).randint(np.iinfo(np.int32).max))
