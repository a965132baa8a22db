"""The l1 solver, the spike-and-slab search and recovery, each against something independent."""

import re

import dask.array as da
import numpy as np
import pytest
from numpy.linalg import norm
from numpy.testing import assert_allclose
from scipy.optimize import brentq
from sklearn.linear_model import Lasso
from sklearn.preprocessing import normalize

import naive
import samples
from pcs_dask import PCS, SRC, SSPIC, InputError
from pcs_dask.steps.classifiers.sparse.l1 import Dictionary


def least_l1(atoms, signal, epsilon):
    """scikit-learn's lasso, at the penalty whose residual is epsilon."""

    def code(log_alpha):
        lasso = Lasso(np.exp(log_alpha), fit_intercept=False, tol=1e-8, max_iter=10**6)
        return lasso.fit(atoms.T.astype(float), signal.astype(float)).coef_

    return code(brentq(lambda log_alpha: norm(signal - code(log_alpha) @ atoms) - epsilon, -12, 0, xtol=1e-4))


@pytest.mark.parametrize("path_steps", [0, 5, 500], ids=["splitting", "both", "path"])
@pytest.mark.parametrize("each", [4, 14], ids=["few atoms", "many atoms"])
def test_the_l1_solver_meets_the_constraint_at_the_least_norm(each, path_steps):
    atoms, signals = (normalize(samples.subspaces(n, width=40, seed=n, noise=0.1)[0]) for n in (each, 1))
    dictionary = Dictionary.from_rows(atoms)
    inside = signals @ np.linalg.pinv(atoms) @ atoms
    codes = dictionary.compute_sparse_codes(dictionary.compute_coordinates(signals), 0.05, 0.005, path_steps)
    assert_allclose(norm(inside - codes @ atoms, axis=1), 0.05, rtol=0.002)
    assert_allclose(norm(codes, 1, axis=1), [norm(least_l1(atoms, s, 0.05), 1) for s in inside], rtol=0.006)


def test_occlusion_is_the_same_problem_with_the_identity_added():
    atoms, signals = (normalize(samples.subspaces(n, width=40, seed=n)[0]) for n in (4, 1))
    signals[:, :8] = 0.3
    whole = np.vstack([atoms, np.eye(40)])
    codes = np.hstack(Dictionary.from_rows(atoms).compute_occluded_codes(signals, 0.05, 0.005))
    assert_allclose(norm(signals - codes @ whole, axis=1), 0.05, rtol=0.002)
    assert_allclose(norm(codes, 1, axis=1), [norm(least_l1(whole, s, 0.05), 1) for s in signals], rtol=0.006)


def test_src_gives_coefficients_in_the_order_of_its_rows_and_ignores_repeats():
    rows, classes = samples.subspaces()
    rows, classes = np.vstack([rows, rows[:3], 0 * rows[:1]]), np.append(classes, [0, 1, 2, 3])
    codes = SRC().fit(rows, classes).sparse_code(rows)
    assert_allclose(codes[3:30, 3:30], 0.95 * np.eye(27), atol=1e-3)
    assert_allclose(norm(codes, 1, axis=1), [0.95] * 33 + [0], atol=1e-3)


def test_sspic_finds_the_optimum_that_enumeration_finds():
    """The classes differ in size, so the costs also show the term that the poster drops."""
    classes, result, sizes = np.array([0, 1, 2, 1, 2, 2, 1, 2, 0, 2]), [], set()
    for seed in range(20):
        rng = np.random.default_rng(seed)
        atoms = normalize(rng.normal(1, 1, (10, 9)))
        signal = normalize([rng.normal(size=10) * (rng.random(10) < 0.4) @ atoms + rng.normal(0, 0.1, 9)])
        penalty = 10 ** rng.uniform(-3, -1.5)
        prior = {"own_ridge": 0.002, "other_ridge": 0.03, "other_penalty": penalty, "noise": 0.002}
        prior |= {"own_penalty": penalty * rng.choice([-0.2, 0, 0.3, 1]), "tie": rng.choice([0, 0.05])}
        for own, cost in enumerate(SSPIC(prior=prior).fit(atoms, classes).costs(signal)[0]):
            support, least = min(
                naive.spike_slab_costs(atoms, signal[0], classes, own, prior).items(), key=lambda i: i[1]
            )
            assert cost > least - 1e-4
            result.append(cost < least + 3e-5)
            sizes.add(sum(support))
    assert np.mean(result) >= 0.95
    assert len(sizes) > 4


def sparse_rows(count, width, density, seed=0):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((count, width)) * (rng.random((count, width)) < density) * 10.0 ** rng.integers(-4, 4)


@pytest.mark.parametrize(("width", "dims", "blocks"), [(25_600, 3200, 20), (4001, 503, 3), (8400, 300, 1)])
def test_sparse_vectors_are_recovered(width, dims, blocks):
    rows = sparse_rows(3, width, 0.01 if blocks > 1 else 0.002)
    rows[1] = 0
    pcs = PCS(dims, blocks, random_state=0).fit(rows)
    assert (norm(pcs.inverse_transform(pcs.transform(rows)) - rows, axis=1) <= 1e-3 * norm(rows, axis=1)).all()


def test_a_block_that_fails_is_noticed_and_the_advice_works():
    rows = sparse_rows(10, 32_000, 0.01)
    pcs = PCS(4000, random_state=0).fit(rows)
    with pytest.raises(InputError, match=r"% of the blocks .* n_blocks=\d+") as failure:
        pcs.inverse_transform(pcs.transform(rows))
    rough = pcs.inverse_transform(pcs.transform(rows), approximate=True)
    wrong = norm(rough - rows, axis=1) > 1e-3 * norm(rows, axis=1)
    assert 0 < wrong.sum() < 10
    for row in rows[wrong]:
        with pytest.raises(InputError, match="too many non-zeros"):
            pcs.inverse_transform(pcs.transform([row]))
    pcs = PCS(4000, int(re.search(r"n_blocks=(\d+)", str(failure.value))[1]), random_state=0).fit(rows)
    lazy = pcs.inverse_transform(pcs.transform(da.from_array(rows, (4, -1))))
    assert norm(lazy.compute() - rows) < 1e-3 * norm(rows)


def test_dense_vectors_come_back_only_from_their_full_width():
    rows = samples.vectors(5, 101)
    for pcs in (PCS(), PCS(101, 7, random_state=0)):
        assert_allclose(pcs.inverse_transform(pcs.fit_transform(rows)), rows, atol=1e-3)
    pcs = PCS(40, random_state=0)
    with pytest.raises(InputError, match="more n_components"):
        pcs.inverse_transform(pcs.fit_transform(rows))
    with pytest.raises(InputError, match="projections of 40 values"):
        pcs.inverse_transform(rows)


def test_costs_stay_exact_where_a_class_has_near_copies():
    rng, classes = np.random.default_rng(0), np.repeat([0, 1], 5)
    rows = normalize(rng.standard_normal((2, 50))[[*classes, 0]] + 0.003 * rng.standard_normal((11, 50)))
    sspic = SSPIC(prior={"own_ridge": 1e-4}).fit(rows[:10], classes)
    expected = min(naive.spike_slab_costs(rows[:10], rows[10], classes, 0, sspic.prior_).values())
    assert sspic.costs(rows[10:])[0, 0] == pytest.approx(expected, abs=1e-6)
