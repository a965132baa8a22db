"""`compare` and `poster`."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler

import samples
from pcs_dask import OneVsAllSVM, average_precision
from pcs_dask.experiments import compare

COMPARE = ("compare", "x.zarr", "out", "--labels", "labels.csv")


def write_problem(width=1024):
    rows, labels = samples.concepts(120, width, noise=0.1)
    samples.write_zarr("x.zarr", rows)
    samples.write_labels("labels.csv", labels, splits=["train"] * 80 + ["test"] * 40)
    return rows, labels


def test_compare_draws_every_figure_and_its_numbers_are_the_commands_own(cli):
    write_problem()
    result = cli(*COMPARE, "--quick", "--max-loss", 0.5)
    expected = {f"figure-{name}.svg" for name in (*range(1, 10), "4-region", "bytes")}
    assert {path.name for path in Path("out/figures").iterdir()} == expected
    table = pd.read_csv("out/results.csv")
    offered = table.dropna(subset="validation_map")
    assert set(offered.method) == {"unreduced", "pcs", "codes", "pca-codes"}
    limit = offered.query("method == 'unreduced'").validation_map.item() - 0.5
    assert result["recommended"]["bytes"] == offered[offered.validation_map >= limit].bytes.min()
    for directory, options, score in (
        ("a", result["recommended"]["options"], result["recommended"]["map"]),
        ("b", "--dims none", result["unreduced_map"]),
    ):
        assert cli("run", "x.zarr", directory, "--labels", "labels.csv", *options.split())["map"] == pytest.approx(
            score, abs=0.005
        )


def test_compare_recommends_pca_where_it_wins_whatever_the_test_labels(cli):
    rows, labels = samples.concepts(240, 400, noise=0.1)
    samples.write_zarr("x.zarr", rows)
    splits, results = ["train"] * 200 + ["test"] * 40, []
    for test_labels in (labels[200:], labels[:199:-1]):
        samples.write_labels("labels.csv", np.vstack([labels[:200], test_labels]), splits=splits)
        results.append(cli(*COMPARE, "--methods", "codes", "pca-codes", "--dims", 8, "--seeds", 1, "--C", 1))
    true, shuffled = (result["recommended"] for result in results)
    assert true["options"] == shuffled["options"] == "--projection pca --dims 8 --bits 4"
    assert true["validation_loss"] == shuffled["validation_loss"]
    assert true["map"] > 0.99 > 0.7 > shuffled["map"]


@pytest.mark.parametrize("width", [32, 400], ids=["tall", "wide"])
def test_both_routes_to_pca_are_pca(cli, width):
    rows, labels = write_problem(width)
    cli(*COMPARE, "--methods", "pca", "--dims", 6, "--C", 1)
    model = make_pipeline(PCA(6, svd_solver="full"), StandardScaler(with_std=False), Normalizer(), OneVsAllSVM())
    scores = model.fit(rows[:80], labels[:80]).decision_function(rows[80:])
    expected = np.mean([average_precision(*pair) for pair in zip(labels[80:].T, scores.T, strict=True)])
    assert_allclose(pd.read_csv("out/results.csv").query("method == 'pca'")["map"], [expected], atol=0.005)


def test_compare_resumes_and_notices_other_data(cli, monkeypatch):
    rows, _ = write_problem(64)
    options, run_trial = (*COMPARE, "--methods", "rfs", "countsketch", "--dims", 8, 16, "--seeds", 2), compare.run_trial
    with monkeypatch.context() as patch:
        patch.setattr(
            compare, "run_trial", lambda trial, context: 1 / 0 if trial.method == "rfs" else run_trial(trial, context)
        )
        with pytest.raises(ZeroDivisionError):
            cli(*options)
    assert [cli(*options)["new_trials"] for _ in range(2)] == [4, 0]
    samples.write_zarr("x.zarr", rows[::-1])
    assert cli(*options)["new_trials"] == 9


def test_what_cannot_fit_is_shown_with_its_size(cli):
    write_problem(16_384)
    assert cli(*COMPARE, "--methods", "cs", "--dims", 16_000, "--seeds", 1)["too_large"] == 1
    assert pd.read_csv("out/results.csv").needs_bytes.max() == 40 * 16_000 * 16_384
    assert "10.5 GB" in Path("out/report.html").read_text()


def test_compare_refuses_bad_input_and_a_dry_run_writes_nothing(cli):
    write_problem(64)
    assert "no 'lsh'" in cli.refuses(*COMPARE, "--methods", "lsh")
    assert "64 values" in cli.refuses(*COMPARE, "--dims", 65)
    assert "shares rows" in cli.refuses(*COMPARE, "--test", "all")
    assert "needs labels" in cli.refuses(*COMPARE[:3])
    assert cli(*COMPARE, "--dry-run")["trials"] > 20
    assert not Path("out").exists()


def test_compare_takes_images_with_the_papers_settings(cli, photos):
    paper = ("--features", "sift-paper", "--gaussians", 2, "--loss", "hinge", "--no-centre")
    options = ("compare", photos, "out", *paper, "--methods", "pcs", "--dims", 400, "--seeds", 1)
    assert cli(*options, "--dry-run")["trials"] == cli(*options)["new_trials"] == 8
    expected = {"options": "--dims 400 --bits 32", "dims": 400, "bits": 32, "bytes": 1600, "map": 1, "worst_map": 1}
    assert cli(*options)["recommended"] == pytest.approx(expected | {"loss": 0, "validation_loss": 0})
    assert "loss hinge, C auto, centre False" in Path("out/report.html").read_text()


def test_the_posters_experiments_on_faces_named_as_in_yale_b(cli):
    samples.yale_directory("yale")
    Path("yale/yaleB01/yaleB01_P00_Ambient.pgm").write_bytes(b"not one of the lights")
    result = cli("poster", "yale", "out", "--per-class", 3, "--splits", 1)["accuracy"]
    assert [len(table) for table in result.values()] == [7, 7, 7]
    assert result["Disguise"]["SRC"] == result["Disguise"]["SSPIC"] == {"eyes": 1, "mouth and chin": 1}
    table = pd.read_csv("out/results.csv")
    assert table.groupby("experiment").test_images.max().to_dict() == {"sizes": 18, "lighting": 18, "disguise": 12}
    assert table.query("experiment == 'sizes'").accuracy.min() > 0.9
    assert "at least 2 and below that" in cli.refuses("poster", "yale", "out", "--per-class", 9)


def test_ar_is_tested_on_its_own_disguises(cli):
    Path("ar").mkdir()
    for person, name in enumerate(("M-001", "M-002", "W-001")):
        for shot in range(1, 27):
            samples.face(person, 3 * shot).save(f"ar/{name}-{shot:02d}.bmp")
    cli(
        "poster", "ar", "out", "--methods", "src", "--experiments", "sizes", "disguise", "--per-class", 4, "--splits", 2
    )
    result = pd.read_csv("out/results.csv")[["setting", "test_images"]].to_numpy().tolist()
    assert result == [["4", 30], ["4", 30], ["sunglasses", 6], ["scarves", 6]]


def test_objects_get_fisher_vectors_fitted_on_training_images_alone(cli, photos):
    shutil.copytree(photos / "dots", photos / "BACKGROUND_Google")
    result = cli(
        "poster", photos, "out", "--gaussians", 2, "--per-class", 4, "--splits", 1, "--methods", "SSPIC", "SVM"
    )
    assert result["accuracy"] == {"Accuracy against training images": {"SSPIC": {"4": 1}, "SVM": {"4": 1}}}
    assert cli("status", "out/vectors.zarr")["settings"]["train"] == "train"


@pytest.mark.real
def test_sspic_beats_src_on_yale_b_with_few_examples(cli, real_data):
    options = ("--per-class", 10, "--splits", 1, "--methods", "SSPIC", "SRC", "--experiments", "sizes", "lighting")
    plain, normalised = cli("poster", real_data / "yale-b", "out", *options)["accuracy"].values()
    assert plain["SSPIC"]["10"] > max(0.91, plain["SRC"]["10"] + 0.02)
    assert min(normalised["SSPIC"]["10"], normalised["SRC"]["10"]) > 0.97
