"""What earlier releases wrote opens whole, and migrates without computing a row."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import samples
from faults import Killed, fail_from
from pcs_dask import load_model, open_store
from results import assert_same_results

FORMATS = Path(__file__).parents[1] / "formats"
VERSIONS = sorted(path.name for path in FORMATS.glob("v*"))


@pytest.mark.parametrize("version", VERSIONS)
def test_read_only_commands_write_nothing(cli, version):
    shutil.copytree(FORMATS / version, "old")
    before = samples.snapshot("old")
    assert cli("verify", "old/out")["ok"]
    assert cli("status", "old/out")["finished"]
    cli("predict", "old/out/model", "old/out/reduced.zarr", "--out", "scores.csv")
    cli("run", "old/photos", "old/out", "--dry-run")
    assert samples.snapshot("old") == before
    scores = pd.read_csv("scores.csv", index_col="id")
    assert_allclose(scores, pd.read_parquet("old/out/tags")[scores.columns], atol=1e-5)


@pytest.mark.parametrize("version", VERSIONS)
def test_what_earlier_releases_wrote_still_opens_and_grows(cli, version):
    shutil.copytree(FORMATS / version, "old")
    expected = np.load("old/expected.npz")
    assert_array_equal(open_store("old/out/features.zarr").vectors, expected["features"])
    assert_allclose(open_store("old/out/reduced.zarr").vectors, expected["reduced"], atol=1e-6)
    assert_allclose(load_model("old/out/model").decision_function("old/photos"), expected["scores"], atol=0.05)
    samples.add_image("old/photos", "dots", 99, "new.png")
    result = cli("run", "old/photos", "old/out")
    assert (result["new_rows"], result["changed_rows"], result["retrained"]) == (1, 0, False)
    assert [result["stages"][stage]["computed_rows"] for stage in ("extract", "reduce")] == [1, 1]
    assert pd.read_parquet("old/out/tags").tags.iloc[-1].tolist() == ["dots"]
    assert {path.suffix for path in Path("old/out/tags").iterdir()} == {".parquet"}
    assert cli("verify", "old/out")["ok"]


def test_a_stored_pca_model_gives_its_scores():
    scores = load_model(FORMATS / "v2/pca").decision_function(samples.concepts(60, 24)[0])
    assert_allclose(scores, np.load(FORMATS / "v2/pca.npy"), atol=1e-4)


@pytest.mark.parametrize("stride", [19, pytest.param(1, marks=pytest.mark.long)])
def test_failing_at_every_write_of_the_migration_ends_in_the_same_result(cli, monkeypatch, stride):
    shutil.copytree(FORMATS / "v1/photos", "photos")
    shutil.copytree(FORMATS / "v1/out", "expected")
    cli("run", "photos", "expected")
    vectors = open_store("expected/reduced.zarr").vectors.compute()
    for nth in itertools.count(step=stride):
        shutil.rmtree("out", ignore_errors=True)
        shutil.copytree(FORMATS / "v1/out", "out")
        with monkeypatch.context() as patch:
            fail_from(patch, nth, Killed)
            try:
                cli("run", "photos", "out")
                break
            except Killed:
                pass
        assert_array_equal(open_store("out/reduced.zarr").vectors, vectors)
        assert cli("run", "photos", "out")["stages"]["extract"]["computed_rows"] == 0
        assert_same_results("out", "expected")
        assert cli("verify", "out")["ok"]
    assert nth > 30
