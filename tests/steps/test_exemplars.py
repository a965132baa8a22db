"""SRC and SSPIC as estimators and in the commands, and pixel features."""

import shutil
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy.ndimage import gaussian_filter

import samples
from pcs_dask import SRC, SSPIC, InputError, load_model, open_store

KINDS = {"src": SRC, "sspic": SSPIC}


def write_problem(each=6):
    rows, classes = samples.subspaces(each + 4)
    samples.write_zarr("x.zarr", rows)
    samples.write_labels("labels.csv", np.eye(5, dtype=int)[classes], splits=["train"] * 5 * each + ["test"] * 20)
    return rows, classes


@pytest.mark.parametrize("kind", KINDS)
def test_the_command_and_the_estimator_agree(cli, kind):
    rows, classes = write_problem()
    assert cli("train", "x.zarr", "model", "--labels", "labels.csv", "--classifier", kind)["classifier"] == kind
    assert cli("evaluate", "model", "x.zarr", "--labels", "labels.csv")["accuracy"] == 1
    estimator, model = KINDS[kind]().fit(rows[:30], classes[:30]), load_model("model")
    assert_allclose(model.decision_function(rows[30:]), estimator.decision_function(rows[30:]), atol=1e-3)
    assert_array_equal(estimator.predict(da.from_array(rows[30:], 7)).compute(), classes[30:])
    assert_array_equal(model.predict_proba(rows[30:]) > 0.5, np.eye(5)[classes[30:]])
    assert not cli("train", "x.zarr", "model", "--labels", "labels.csv")["retrained"]
    assert "--classifier" in cli.refuses("train", "x.zarr", "model", "--labels", "labels.csv", "--classifier", "svm")


@pytest.mark.parametrize("kind", KINDS)
def test_occlusion_mode_sees_past_a_covered_fifth(kind):
    (rows, classes), (tests, truth) = (samples.subspaces(6, 8, 150, seed) for seed in (0, 1))
    tests[:, :30] = 3 * rows[0, :30] / rows[0].std() * tests.std(axis=1, keepdims=True)  # A part of class 0.
    assert KINDS[kind]().fit(rows, classes).score(tests, truth) < 0.7
    assert KINDS[kind](occlusion=True).fit(rows, classes).score(tests, truth) > 0.95


@pytest.mark.parametrize("kind", KINDS)
def test_small_classes_and_lone_examples_hold_their_own(kind):
    (rows, classes), (tests, truth) = samples.subspaces(30), samples.subspaces(10, seed=1)
    kept = (classes == 0) | (np.arange(150) < 20)
    assert KINDS[kind]().fit(rows[kept], classes[kept]).score(tests, truth) > 0.95
    assert_array_equal(KINDS[kind]().fit(rows[:5], classes[:5]).predict(rows[:5] + 0.05), classes[:5])


def test_src_classifies_a_vector_that_barely_touches_its_atoms():
    atoms, faint = np.eye(3, 10), 0.03 * np.eye(3, 10)[::-1] + np.eye(10)[9]
    assert SRC().fit(atoms, list("abc")).predict(faint).tolist() == list("cba")


def test_src_rejects_outsiders(cli):
    rows, classes = write_problem()
    outsiders = np.random.default_rng(0).standard_normal((10, 60)).astype(np.float32)
    names = np.array(list("abcde"))[classes]
    src = SRC(min_concentration=0.5, outsider="stranger").fit(rows[:30], names[:30])
    assert src.predict(np.vstack([rows[30:], outsiders])).tolist() == [*names[30:], *["stranger"] * 10]
    shares = np.abs(src.sparse_code(outsiders)) @ np.eye(5)[classes[:30]]
    assert_allclose(src.concentration(outsiders), (5 * shares.max(axis=1) / shares.sum(axis=1) - 1) / 4, atol=1e-5)
    cli("train", "x.zarr", "model", "--labels", "labels.csv", "--classifier", "src", "--reject", 0.5)
    assert load_model("model").predict(np.vstack([rows[31], outsiders[0], 0 * rows[0]])) == [["c1"], [], []]
    with pytest.raises(InputError, match="one of the classes"):
        SRC(min_concentration=0.5, outsider="a").fit(rows, names)


def test_what_they_cannot_take_is_named(cli):
    rows, labels = samples.concepts()
    samples.write_zarr("multi.zarr", rows)
    samples.write_labels("multi.csv", labels)
    assert "have several" in cli.refuses("run", "multi.zarr", "out", "--labels", "multi.csv", "--classifier", "src")
    assert not Path("out").exists()
    with pytest.raises(InputError, match="multi-label"):
        SSPIC().fit(rows, labels)
    _, classes = write_problem()
    train = ("train", "x.zarr", "model", "--labels", "labels.csv")
    assert "--C does not go with --classifier src" in cli.refuses(*train, "--classifier", "src", "--C", 1)
    assert "--occlusion does not go with --classifier svm" in cli.refuses(*train, "--occlusion")
    cli("reduce", "x.zarr", "y.zarr", "--dims", 30)
    assert "--dims none" in cli.refuses("train", "y.zarr", *train[2:], "--classifier", "src", "--occlusion")
    samples.write_labels("labels.csv", np.eye(6, dtype=int)[classes])
    assert cli(*train, "--classifier", "sspic")["concepts"] == ["c0", "c1", "c2", "c3", "c4"]
    assert "no positive or no negative to train on: c5" in cli.err
    with pytest.raises(InputError, match=r"200,000 rows of 50,000 values need \d+ GB"):
        SRC().fit(da.ones((200_000, 50_000)), np.arange(200_000) % 2)


def test_faces_go_from_a_directory_to_tags_and_the_classifier_can_change(cli):
    samples.yale_directory("faces")
    assert cli("run", "faces", "out", "--features", "pixels", "--classifier", "sspic", "--occlusion")["accuracy"] == 1
    pixels = np.asarray(Image.open(f"faces/{open_store('out/features.zarr').ids[4]}")) / 255
    assert_allclose(open_store("out/features.zarr").vectors[4], pixels.ravel(), atol=1e-6)
    assert pd.read_parquet("out/tags").tags.str[0].tolist() == [f"yaleB0{n}" for n in (1, 2, 3) for _ in range(9)]
    assert cli("run", "faces", "out", "--classifier", "svm", "--overwrite")["generation"] == 2
    assert cli("verify", "out")["ok"]


def test_pixels_are_area_means_and_tan_triggs_follows_its_formula(cli):
    Path("faces").mkdir()
    samples.face(1, 80, (96, 84)).save("faces/a.png")
    Image.new("L", (84, 96), 77).save("faces/blank.png")
    grey = np.asarray(Image.open("faces/a.png")) / 255
    inner, outer = (gaussian_filter(grey**0.2, sigma, mode="nearest", truncate=3) for sigma in (1, 2))
    lit = (inner - outer) / np.mean(np.abs(inner - outer) ** 0.1) ** 10
    lit = 10 * np.tanh(lit / np.mean(np.minimum(np.abs(lit), 10) ** 0.1) ** 10 / 10)
    for lighting, expected, blank in (("none", grey, 77 / 255), ("tan-triggs", lit, 0)):
        cli("extract", "faces", lighting, "--features", "pixels", "--size", "24x21", "--lighting", lighting)
        expected = [expected.reshape(24, 4, 21, 4).mean(axis=(1, 3)).ravel(), np.full(504, blank)]
        assert_allclose(open_store(lighting).vectors, expected, atol=2e-3)
    assert cli("extract", "faces", "default", "--features", "pixels")["dims"] == 48 * 42
    assert "HEIGHTxWIDTH" in cli.refuses("extract", "faces", "bad", "--features", "pixels", "--size", "24")
    assert "--size does not go with" in cli.refuses("extract", "faces", "bad", "--size", "24x21")


@pytest.mark.parametrize("kind", KINDS)
def test_released_models_still_score_alike(tmp_path, kind):
    old = shutil.copytree(Path(__file__).parents[1] / "formats/v1", tmp_path / "old")
    scores = load_model(old / kind).decision_function([samples.face(2, 5), samples.face(3, -30)])
    assert_allclose(scores, np.load(old / f"{kind}.npy"), atol=0.05)


@pytest.mark.servers
def test_prediction_on_dask_workers_gives_the_same_scores(cli):
    rows, _ = write_problem()
    cli("train", "x.zarr", "model", "--labels", "labels.csv", "--classifier", "sspic")
    cli("predict", "model", "x.zarr", "--out", "dask.csv", "--workers", 2, "--performance-report", "tasks.html")
    assert "predict-scores" in Path("tasks.html").read_text()
    assert_allclose(pd.read_csv("dask.csv", index_col="id"), load_model("model").decision_function(rows), atol=1e-3)
