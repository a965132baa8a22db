"""A changed source or an unreliable store gives the right result or a refusal."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr

import samples
from collection import CONCEPTS, Collection, read_tags, write_vectors_with_labels
from pcs_dask import load_model, open_store
from pcs_dask.cli.main import run_command
from pcs_dask.storage.location import Location
from results import assert_same_results


def answer_not_found_once(patch, nth):
    """Make the nth read, listing or lookup find nothing. Return the list that gets the key."""
    calls, hits = itertools.count(), []
    answers = {
        "read": None,
        "read_range": None,
        "open": None,
        "get_entry": lambda: None,
        "list_names": list,
        "files": dict,
    }
    for name, make_answer in answers.items():
        method = getattr(Location, name)

        def request(key, *arguments, original=method, make_answer=make_answer, **options):
            if next(calls) != nth:
                return original(key, *arguments, **options)
            hits.append(f"{original.__name__} {key}")
            if make_answer:
                return make_answer()
            raise FileNotFoundError(2, "Not Found", key.url)

        patch.setattr(Location, name, request)
    return hits


@pytest.mark.parametrize("stride", [19, pytest.param(1, marks=pytest.mark.long)])
def test_one_spurious_not_found_at_each_read_loses_nothing(cli, monkeypatch, stride):
    collection = Collection(160, 155)
    collection.run(cli, "--dims", 20, "--seed", 3, "--C", 0.5)
    shutil.copytree("out", "start")
    collection.add_rows(5)
    collection.labels = collection.truth[CONCEPTS]
    collection.run(cli)
    shutil.move("out", "expected")
    for nth in itertools.count(step=stride):
        shutil.rmtree("out", ignore_errors=True)
        shutil.copytree("start", "out")
        with monkeypatch.context() as patch:
            hits, status = answer_not_found_once(patch, nth), run_command(["run", "x.parquet", "out"])
        if not hits:
            break
        print(hits, status)
        if status:
            cli("run", "x.parquet", "out")
        assert_same_results("out", "expected")
        assert cli("status", "out")["options"] == cli("status", "expected")["options"]
    assert nth > 100


@pytest.mark.parametrize("key", ["reduced.zarr/zarr.json", "_run/job.json", "model/zarr.json"])
def test_a_lost_header_is_refused_and_nothing_is_erased(cli, key):
    collection = Collection()
    collection.run(cli, "--dims", 10)
    Path("out", key).rename("saved")
    before = samples.snapshot("out")
    assert "missing" in cli.refuses("run", "x.parquet", "out")
    assert samples.snapshot("out") == before
    cli.refuses("verify", "out")
    Path("saved").rename(Path("out", key))
    assert collection.run(cli)["dims"] == 10


def test_unreduced_vectors_have_the_removal_and_source_guards(cli):
    collection = Collection(800)
    collection.run(cli, "--dims", "none")
    tags = read_tags()
    Path("other").mkdir()
    Collection(800, seed=1).write("other")
    assert "holds other data" in cli.refuses("run", "other/x.parquet", "out")
    collection.vectors = collection.vectors.iloc[:40]
    collection.write()
    assert "760 of 800 rows have vanished" in cli.refuses("run", "x.parquet", "out")
    assert read_tags() == tags


@pytest.mark.parametrize("options", [("--dims", 64), ("--dims", "none")])
def test_a_late_part_never_takes_other_rows_ids(cli, options):
    rows, labels = samples.concepts(300, noise=0.1)
    Path("parts").mkdir()
    np.save("parts/part-1.npy", rows[:100])
    np.save("parts/part-3.npy", rows[100:200])
    first = cli("run", "parts", "out", "--labels", samples.write_labels("labels.csv", labels[:200]), *options)
    np.save("parts/part-2.npy", rows[200:])
    result = cli("run", "parts", "out")
    assert (result["map"], result["new_rows"], result["changed_rows"]) == (
        pytest.approx(first["map"], abs=0.01),
        100,
        0,
    )
    table = pd.read_parquet("out/tags").set_index("id").loc[list(map(str, range(300))), ["c0", "c1", "c2"]]
    np.testing.assert_allclose(table, load_model("out/model").decision_function(rows), atol=1e-4)


def test_a_late_test_part_is_not_trained_on(cli):
    rows, labels = samples.concepts(200)
    Path("parts").mkdir()
    np.save("parts/train-1.npy", rows[:120])
    first = cli("run", "parts", "out", "--labels", samples.write_labels("labels.csv", labels[:120]))
    np.save("parts/test-1.npy", rows[120:])
    samples.write_labels("labels.csv", labels)
    result = cli("run", "parts", "out")
    assert (result["retrained"], result["test_rows"] - first["test_rows"], result["changed_rows"]) == (False, 80, 0)


def test_stale_tags_are_found_and_repaired(cli):
    _, labels, options = write_vectors_with_labels()
    cli("run", "x.npy", "out", *options)
    labels[:3] ^= 1
    samples.write_labels("labels.csv", labels)
    cli("train", "out/reduced.zarr", "out/model", *options)  # As if a run was killed after its model switch.
    status = cli("status", "out")
    assert (status["finished"], "generation 1" in status["parts"]["tags"]["stale"]) == (False, True)
    assert "stale" in cli.refuses("verify", "out")
    cli("verify", "out", "--repair")
    assert set(pd.read_parquet("out/tags").generation) == {2}


def test_a_reader_during_an_update_is_not_told_of_corruption(cli):
    array = samples.write_zarr("x.zarr", samples.vectors())
    cli("reduce", "x.zarr", "y.zarr")
    vectors = open_store("y.zarr").vectors
    array[3] = 0.5
    cli("reduce", "x.zarr", "y.zarr")
    with pytest.raises(RuntimeError, match="in the middle of an update"):
        vectors.compute()


@pytest.mark.parametrize("is_pinned", [False, True])
def test_a_fit_on_few_rows_is_redone_unless_another_output_depends_on_it(cli, is_pinned):
    array = samples.write_zarr("x.zarr", samples.vectors(3))
    cli("run", "x.zarr", "out", "--dims", 20)
    lineage = open_store("out/reduced.zarr").lineage
    if is_pinned:
        cli("reduce", "x.zarr", "other.zarr", "--like", "out/reduced.zarr")
    array.append(samples.vectors(400, seed=1))
    assert cli("run", "x.zarr", "out")["dims"] == 20
    assert (open_store("out/reduced.zarr").lineage == lineage) == is_pinned
    lineage = open_store("out/reduced.zarr").lineage
    array.append(samples.vectors(900, seed=2))
    assert cli("run", "x.zarr", "out")["stages"]["reduce"]["computed_rows"] == 900
    assert open_store("out/reduced.zarr").lineage == lineage


def test_a_provisional_encoder_is_fitted_again_with_all_that_follows(cli):
    photos = samples.class_directories(Path("photos"), each=3)
    cli("run", photos, "out", "--gaussians", 4, "--dims", 100)
    lineage = open_store("out/features.zarr").lineage
    result = cli("run", samples.class_directories(photos, each=10), "out")
    assert open_store("out/features.zarr").lineage != lineage
    assert (result["rows"], result["dims"], result["generation"], len(read_tags())) == (30, 100, 2, 30)
    cli("rollback", "out")
    assert set(pd.read_parquet("out/tags").generation) == {1}
    assert cli("run", photos, "out")["generation"] == 1
    assert cli("verify", "out")["ok"]


def test_the_vectors_of_removed_rows_can_be_erased(cli, photos):
    loose = samples.add_image(photos, "dots", 70, "zzz.png")
    cli("run", photos, "out", "--gaussians", 4, "--dims", 100)
    loose.unlink()
    cli("run", photos, "out")
    assert np.isfinite(zarr.open_array("out/reduced.zarr/vectors")[30]).all()
    cli("run", photos, "out", "--erase-removed")
    for store in ("features", "reduced"):
        assert np.isnan(zarr.open_array(f"out/{store}.zarr/vectors")[30]).all()
    assert cli("verify", "out")["ok"]
