import numpy as np
import pytest
from sklearn.datasets import load_digits, load_wine
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import LinearSVC

import naive
import samples
from pcs_dask import OneVsAllSVM
from pcs_dask.engine.executor import threads
from pcs_dask.estimators.data import to_rows
from pcs_dask.labels.matrix import LabelMatrix
from pcs_dask.progress import Reporter
from pcs_dask.steps.classifiers.linear.training import SvmSettings, fit_svms


def fit(rows, signs, memory=2**32, workers=2, **settings):
    with threads(workers, memory, Reporter()) as executor:
        return fit_svms(to_rows(rows), LabelMatrix.from_dense(signs), SvmSettings(**settings), executor)


@pytest.mark.parametrize("route", ["gram", "newton"])
@pytest.mark.parametrize("loss", ["squared_hinge", "hinge"])
@pytest.mark.parametrize("balanced", [False, True])
@pytest.mark.parametrize("shape", [(150, 400), (300, 200), (60, 3000)])
def test_the_objective_is_liblinears(route, loss, balanced, shape):
    rows, labels = samples.concepts(*shape, noise=2 / np.sqrt(shape[1]))
    rows, signs, squared = rows - rows.mean(), 2 * labels - 1, loss == "squared_hinge"
    signs[::7, 0] = 0
    svms = fit(rows, signs, C=0.5, squared=squared, balanced=balanced, route=route)
    assert svms.gaps.max() <= 1e-3
    for weights, y, gap in zip(svms.weights, signs.T, svms.gaps, strict=True):
        known = y != 0
        peer = LinearSVC(C=0.5, loss=loss, tol=1e-8, max_iter=10**6, class_weight="balanced" if balanced else None)
        peer.fit(rows[known], y[known])
        costs = 0.5 * (known.sum() / 2 / np.where(y > 0, (y > 0).sum(), (y < 0).sum()) if balanced else 1)
        best = naive.svm_objective(rows, y, peer.coef_[0], peer.intercept_[0], costs, squared)
        ours = naive.svm_objective(rows, y, weights[:-1], weights[-1], costs, squared)
        assert ours == pytest.approx(best, rel=1e-3)
        assert ours - best <= (gap + 1e-5) * ours


@pytest.mark.parametrize("data", [load_digits, load_wine])
@pytest.mark.parametrize("rows", [slice(None), slice(None, None, 16)])
@pytest.mark.filterwarnings("error")
def test_unscaled_data_converges(data, rows):
    X, y = (values[rows] for values in data(return_X_y=True))
    ours, peer = OneVsAllSVM().fit(X, y), LinearSVC(dual=False, tol=1e-10, max_iter=10**5).fit(X, y)
    for k, label in enumerate(ours.classes_):
        result, best = (
            naive.svm_objective(X, 2 * (y == label) - 1, m.coef_[k], m.intercept_[k], 1, True) for m in (ours, peer)
        )
        assert result <= 1.001 * best


@pytest.mark.parametrize("route", ["gram", "newton"])
def test_workers_and_caching_do_not_change_the_weights(route):
    rows, labels = samples.concepts(1500, 3000, noise=0.05)
    rows -= rows.mean()
    many = fit(rows, 2 * labels - 1, C=1.0, route=route, workers=3)
    one = fit(rows, 2 * labels - 1, C=1.0, route=route, workers=1, memory=2**32 if route == "gram" else 2**28)
    assert np.array_equal(many.weights, one.weights)


@pytest.mark.parametrize("route", ["gram", "newton"])
def test_the_search_finds_a_large_c_where_the_signal_is_faint(route):
    rng = np.random.default_rng(0)
    labels, nuisance = rng.integers(2, size=(300, 1)), rng.normal(size=(300, 1))
    rows = np.hstack([nuisance + 0.03 * labels, nuisance, 1e-3 * rng.normal(size=(300, 4))]).astype(np.float32)
    svms = fit(rows / 3, 2 * labels - 1, route=route)
    assert svms.validation[svms.C] == pytest.approx(max(svms.validation.values()), abs=1e-4)
    assert svms.validation[svms.C] > svms.validation[0.25] + 0.05


@pytest.mark.parametrize("squared", [True, False])
def test_a_gram_matrix_of_16_bit_values_reaches_the_same_optimum(monkeypatch, squared):
    rows, labels = samples.concepts(700, 900, noise=0.04)
    rows -= rows.mean()
    full = fit(rows, 2 * labels - 1, C=4.0, squared=squared)
    monkeypatch.setattr("pcs_dask.steps.classifiers.linear.training.get_spare_bytes", lambda memory: 4 * 700**2)
    compact = fit(rows, 2 * labels - 1, C=4.0, squared=squared)
    assert (compact.route, compact.gaps.max() <= 1e-3) == ("gram", True)
    assert 0 < np.abs(compact.weights - full.weights).max() < 0.01 * np.abs(full.weights).max()


def test_hundreds_of_concepts_keep_their_order():
    rows, labels = samples.concepts(400, 900, count=150, noise=0.01)
    assert (
        OneVsAllSVM(C=10).fit(rows - rows.mean(axis=0), labels).predict(rows - rows.mean(axis=0)) == labels
    ).mean() > 0.99


def test_failing_to_converge_is_said_with_the_gap(monkeypatch):
    monkeypatch.setattr("pcs_dask.steps.classifiers.linear.newton_solver.MAX_NEWTON_STEPS", 2)
    with pytest.warns(ConvergenceWarning, match="duality gap is"):
        assert OneVsAllSVM(loss="hinge").fit(*samples.concepts(500, 20)).dual_gap_.max() > 1e-3
