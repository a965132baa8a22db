"""`--projection pca`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.decomposition import PCA

import samples
from pcs_dask import open_store
from pcs_dask.engine.executor import threads
from pcs_dask.estimators.data import to_rows
from pcs_dask.kernels.pca import multiply_transposed
from pcs_dask.progress import Reporter
from pcs_dask.steps.projections import pca, principal_axes

REDUCE = ("reduce", "x.npy", "out.zarr", "--projection", "pca")


def make_low_rank_rows(row_count, width, rank=6):
    rng = np.random.default_rng(width)
    factors = rng.standard_normal((row_count, rank)) * np.geomspace(4, 1, rank)
    noise = 0.05 * rng.standard_normal((row_count, width))
    return (factors @ rng.standard_normal((rank, width)) + noise + rng.normal(0, 30, width)).astype(np.float32)


def read_gram_matrix(path):
    vectors = open_store(path).vectors.compute()
    return vectors @ vectors.T


@pytest.mark.parametrize("shape", [(300, 40), (50, 2500)], ids=["covariance", "gram"])
def test_output_is_a_rotation_of_the_principal_components(cli, shape):
    np.save("x.npy", rows := make_low_rank_rows(*shape))
    assert cli(*REDUCE, "--dims", 4)["dims"] == 4
    expected = PCA(4, svd_solver="full").fit_transform(rows.astype(float))
    assert_allclose(read_gram_matrix("out.zarr"), expected @ expected.T, atol=1e-4 * (expected**2).sum(axis=1).max())
    variances = open_store("out.zarr").vectors.compute().var(axis=0)
    assert variances.max() / variances.min() < expected[:, 0].var() / expected[:, -1].var()


def test_wide_vectors_go_through_pcs_and_an_int8_matrix(cli, monkeypatch):
    monkeypatch.setattr(pca, "MAX_INPUT_WIDTH", 3000)
    monkeypatch.setattr(principal_axes, "MAX_FLOAT_MATRIX_BYTES", 0)
    np.save("x.npy", rows := make_low_rank_rows(40, 9001))
    assert cli(*REDUCE, "--dims", 7)["blocks"] == 75
    centred = rows - rows.mean(axis=0)
    assert np.corrcoef(read_gram_matrix("out.zarr").ravel(), (centred @ centred.T).ravel())[0, 1] > 0.995


@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 9, 2050), (3, 4, 70)])
def test_int8_product_matches_numpy(shape):
    rows, matrix = samples.vectors(shape[0], shape[2]), np.random.default_rng(0).integers(-127, 128, shape[1:], np.int8)
    assert_allclose(multiply_transposed(rows, matrix), rows.astype(float) @ matrix.T, atol=0.02)


def test_pca_beats_pcs_at_equal_bytes(cli):
    rows, labels = samples.concepts(300, 400, noise=0.1)
    np.save("x.npy", rows)
    samples.write_labels("labels.csv", labels, splits=["train"] * 200 + ["test"] * 100)
    options = ("--labels", "labels.csv", "--bytes", 12, "--C", 1)
    scores = {name: cli("run", "x.npy", name, "--projection", name, *options)["map"] for name in ("pcs", "pca")}
    assert scores["pca"] > max(0.99, scores["pcs"] + 0.05)
    assert "--projection pca, not pcs" in cli.refuses("run", "x.npy", "pca", "--projection", "pcs")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (("--bytes", 20), (32, 4)),
        (("--bytes", 20, "--bits", 2), (64, 2)),
        (("--bytes", 60), (79, 4)),
        (("--bytes", 90), (79, 8)),
        (("--bytes", "1KiB"), (79, 32)),
        (("--dims", 100), (100, 32)),
    ],
)
def test_size_follows_the_budget_and_the_rank(cli, options, expected):
    np.save("x.npy", samples.vectors(80, 120))
    result = cli(*REDUCE, *options)
    assert (result["dims"], result["bits"]) == expected


def test_too_few_rows_fall_back_to_pcs(cli):
    np.save("x.npy", samples.vectors(5, 400))
    assert cli(*REDUCE, "--bytes", 36)["dims"] == 128
    assert "PCA to this size needs 34 rows, not 5" in cli.err


def test_constant_and_invalid_rows_are_tolerated(cli):
    rows = np.ones((20, 50), np.float32)
    rows[3] = np.nan
    np.save("x.npy", rows)
    assert cli(*REDUCE, "--dims", 4, "--bits", 4, "--skip-nan")["rows"] == 19
    assert_allclose(open_store("out.zarr").vectors.compute(), 0, atol=1e-20)


def test_invalid_sizes_are_refused(cli):
    np.save("x.npy", samples.vectors(5, 3000))
    assert "at most 2,048, not 2,500" in cli.refuses(*REDUCE, "--dims", 2500)
    assert "--blocks does not go with" in cli.refuses(*REDUCE, "--blocks", 2)
    assert "The least is 5" in cli.refuses(*REDUCE, "--bytes", 4)


def test_sample_is_bounded_includes_unsplit_rows_and_ignores_the_worker_count(monkeypatch):
    monkeypatch.setattr(pca, "MAX_MATRIX_SIDE", 30)
    rows, steps = to_rows(make_low_rank_rows(200, 5000)), []
    for worker_count in (1, 3):
        with threads(worker_count, 2**30, Reporter()) as executor:
            steps += pca.PcaStep.fit(rows[:100], lambda n: rows[100 : 100 + n], {"dims": 5, "seed": 0}, executor)[0]
    assert (steps[0].parameters["sample_rows"], len(steps[0].fitted_on)) == (30, 15)
    assert_array_equal(steps[0].arrays["matrix"], steps[1].arrays["matrix"])


def test_run_fits_pca_again_when_the_rows_have_doubled(cli):
    rows, dims = samples.vectors(900, 600), []
    for row_count in (400, 900):
        np.save("x.npy", rows[:row_count])
        dims.append(cli("run", "x.npy", "out", "--projection", "pca", "--bytes", 304)["dims"])
    assert dims == [319, 600]
