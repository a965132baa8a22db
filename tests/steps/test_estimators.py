import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import samples
from pcs_dask import PCS, SRC, SSPIC, FisherEncoder, InputError, OneVsAllSVM, load_model, open_store


@parametrize_with_checks([PCS(random_state=0), PCS(1, random_state=0), OneVsAllSVM(), SRC(), SSPIC()])
def test_scikit_learn_contract(estimator, check):
    check(estimator)


def test_numpy_zarr_and_dask_give_the_same_and_dask_stays_lazy(tmp_path):
    rows, labels = samples.concepts()
    classes = np.array(["no", "one", "two"])[labels[:, :2].sum(axis=1)]
    expected = make_pipeline(PCS(20, 3, 0), OneVsAllSVM()).fit(rows, classes)
    for data in (samples.write_zarr(tmp_path / "x.zarr", rows), da.from_array(rows, (25, 40))):
        model = clone(expected).fit(data, classes)
        assert_allclose(model.decision_function(data), expected.decision_function(rows), atol=1e-4)
        assert_array_equal(model.predict(data), expected.predict(rows))
    assert isinstance(model[0].transform(data), da.Array)
    assert isinstance(model.predict(data), da.Array)


def test_a_hole_in_a_zarr_array_is_not_read_as_zeros(tmp_path):
    array = samples.write_zarr(tmp_path / "x.zarr", samples.vectors())
    (tmp_path / "x.zarr/c/1/0").unlink()
    with pytest.raises(Exception, match="c/1/0"):
        PCS(8).fit(array)


def test_narrow_vectors_pass_through_by_default():
    rows = samples.vectors(30, 300)
    assert_array_equal(PCS().fit_transform(rows), rows)


def test_the_documented_pipeline_gives_the_commands_scores(cli):
    rows, labels = samples.concepts(90, 200)
    samples.write_zarr("x.zarr", rows)
    cli("reduce", "x.zarr", "y.zarr", "--dims", 80)
    cli("train", "y.zarr", "model", "--labels", samples.write_labels("labels.csv", labels), "--C", 4)
    cli("predict", "model", "x.zarr", "--out", "scores.csv")
    model = make_pipeline(PCS(80, random_state=0), StandardScaler(with_std=False), Normalizer(), OneVsAllSVM(C=4))
    expected = model.fit(rows, labels).decision_function(rows)
    assert_array_equal(open_store("y.zarr").vectors, model[0].transform(rows))
    assert_allclose(pd.read_csv("scores.csv", index_col="id"), expected, atol=1e-4)
    assert_allclose(load_model("model").decision_function(rows), expected, atol=1e-4)
    assert_allclose(load_model("model").decision_function("y.zarr"), expected, atol=1e-4)


def test_fisher_encoder_takes_paths_images_and_arrays(photos):
    paths = sorted(photos.rglob("*.png"))
    encoder = FisherEncoder(n_gaussians=4, random_state=0).fit(paths)
    expected, pixels = encoder.transform(paths), np.stack([Image.open(path) for path in paths])
    assert expected.shape == (30, 8 * 2 * 4 * 80)
    assert_allclose(np.linalg.norm(expected, axis=1), 1, atol=1e-5)
    for data in (pixels, pixels / 255, list(map(Image.open, paths))):
        assert_array_equal(pickle.loads(pickle.dumps(encoder)).transform(data), expected)
    assert_allclose(encoder.transform(da.from_array(pixels, (7, 20, 20, 3))), expected, atol=1e-4)
    assert_array_equal(clone(encoder).set_params(n_jobs=1).fit_transform(paths), expected)


@pytest.mark.parametrize("features", ["sift", "sift-grey", "sift-paper"])
def test_tiny_and_blank_images_give_finite_vectors(photos, features):
    encoder = FisherEncoder(features, 4, random_state=0).fit(sorted(photos.rglob("*.png")))
    odd = [np.full(shape, 7, np.uint8) for shape in ((1, 1), (2, 300), (13, 13), (22, 25), (80, 80))]
    assert np.isfinite(encoder.transform(odd)).all()
    with pytest.raises(InputError, match="too few or too alike"):
        clone(encoder).fit(odd)


def test_colour_tells_apart_what_grey_cannot():
    rng = np.random.default_rng(0)
    tints = np.array([[40, -20, 0], [-40, 20, 0]])[np.arange(40) % 2]
    images = (rng.integers(60, 190, (40, 48, 48, 1)) + tints[:, None, None]).astype(np.uint8)
    model = make_pipeline(FisherEncoder(n_gaussians=4, random_state=0), OneVsAllSVM())
    assert model.fit(images[:20], np.arange(20) % 2).score(images[20:], np.arange(20) % 2) == 1
