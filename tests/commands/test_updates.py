"""Repeating a command does the new work only, and never mixes data."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from numpy.testing import assert_array_equal

import samples
from pcs_dask import load_model, open_store
from pcs_dask.storage.location import Location

SMALL = ("--gaussians", 4, "--dims", 200)


def assert_current(cli, source="x.zarr", store="y.zarr", *options):
    cli("reduce", source, "fresh.zarr", "--like", store, *options)
    assert_array_equal(open_store(store).vectors, open_store("fresh.zarr").vectors)
    shutil.rmtree("fresh.zarr")


@pytest.fixture
def array(cli):
    array = samples.write_zarr("x.zarr", samples.vectors(152, 2000))
    cli("reduce", "x.zarr", "y.zarr", "--dims", 1000)
    return array


@pytest.mark.parametrize("bits", [32, 2])
def test_appending_equals_one_pass(cli, bits):
    array = samples.write_zarr("x.zarr", samples.vectors(152, 2000))
    lineage = cli("reduce", "x.zarr", "y.zarr", "--dims", 1000, "--bits", bits)["lineage"]
    for count in (1, 29, 156):
        array.append(samples.vectors(count, 2000, seed=count))
        result = cli("reduce", "x.zarr", "y.zarr")
        assert (result["new_rows"], result["changed_rows"], result["lineage"]) == (count, 0, lineage)
        assert result["computed_rows"] == count
    assert result["rows"] == 338
    assert_current(cli)


def test_a_changed_chunk_is_redone_and_a_touched_one_is_not(cli, array):
    array[40] = 1
    array[100:110] = array[100:110]
    result = cli("reduce", "x.zarr", "y.zarr")
    assert (result["new_rows"], result["changed_rows"], result["computed_rows"]) == (0, 1, 1)
    assert_current(cli)


def test_a_source_replaced_in_place_is_redone_even_with_old_timestamps(cli):
    for name, seed in (("x.zarr", 0), ("new.zarr", 1)):
        samples.write_zarr(name, samples.vectors(seed=seed), compressors=None)
    cli("reduce", "x.zarr", "y.zarr", "--dims", 10)
    for chunk in Path("new.zarr").glob("c/*/0"):
        old = "x.zarr" / chunk.relative_to("new.zarr")
        shutil.copystat(old, chunk)
        shutil.copy2(chunk, old)
    assert cli("reduce", "x.zarr", "y.zarr")["changed_rows"] == 60
    assert_current(cli)


def test_a_source_may_move_but_not_be_swapped(cli, array):
    shutil.move("x.zarr", "moved.zarr")
    assert cli("reduce", "moved.zarr", "y.zarr")["computed_rows"] == 0
    samples.write_zarr("other.zarr", samples.vectors(160, 2000, seed=9))
    assert "holds other data" in cli.refuses("reduce", "other.zarr", "y.zarr")


@pytest.mark.parametrize(("shape", "message"), [((151, 2000), "shrunk"), ((152, 1999), "1,999 values")])
def test_an_array_that_shrank_or_changed_width_is_refused(cli, array, shape, message):
    before = samples.snapshot("y.zarr")
    array.resize(shape)
    assert message in cli.refuses("reduce", "x.zarr", "y.zarr")
    assert samples.snapshot("y.zarr") == before
    result = cli("reduce", "x.zarr", "y.zarr", "--overwrite")
    assert (result["rows"], result["dims"]) == (shape[0], 1000)


@pytest.mark.parametrize(
    "layout", [{}, {"chunks": (16, 700)}, {"chunks": (4, 2000), "shards": (32, 2000)}, {"fill_value": np.nan}]
)
def test_rows_that_are_not_written_yet_wait(cli, layout):
    array, more = samples.write_zarr("x.zarr", samples.vectors(37, 2000), **layout), samples.vectors(63, 2000, seed=1)
    array.resize((100, 2000))
    result = cli("reduce", "x.zarr", "y.zarr", "--dims", 50)
    assert (result["rows"], result["waiting_rows"]) == (37, 63)
    assert "63 rows" in cli.err
    array[70:] = more[33:]
    assert "--allow-missing-chunks" in cli.refuses("reduce", "x.zarr", "y.zarr")
    array[37:70] = more[:33]
    assert cli("reduce", "x.zarr", "y.zarr")["new_rows"] == 63
    assert_current(cli)


def test_an_array_that_is_not_reduced_is_watched_too(cli):
    rows, labels = samples.concepts()
    array = samples.write_zarr("x.zarr", rows[:100])
    cli("run", "x.zarr", "out", "--dims", "none", "--labels", samples.write_labels("labels.csv", labels))
    array.append(rows[100:])
    assert cli("run", "x.zarr", "out")["new_rows"] == 20
    array.resize((110, 64))
    assert "shrunk" in cli.refuses("run", "x.zarr", "out")


def test_holes_are_zeros_only_when_asked(cli):
    rows = samples.vectors()
    rows[16:32] = 0
    samples.write_zarr("x.zarr", rows)
    cli.refuses("reduce", "x.zarr", "y.zarr")
    cli("reduce", "x.zarr", "y.zarr", "--allow-missing-chunks")
    assert_array_equal(open_store("y.zarr").vectors, rows)


@pytest.mark.parametrize("kind", ["images", "array", "unreduced"])
def test_a_run_with_nothing_new_reads_and_writes_no_rows(cli, photos, monkeypatch, kind):
    rows, labels = samples.concepts()
    samples.write_zarr("x.zarr", rows)
    options = ("--labels", samples.write_labels("labels.csv", labels), "--dims", 30 if kind == "array" else "none")
    source, options = (photos, SMALL) if kind == "images" else ("x.zarr", options)
    first, before = cli("run", source, "out", *options), samples.snapshot("out")
    monkeypatch.setattr("pcs_dask.rows.Rows.iterate_batches", None)
    monkeypatch.setattr("pcs_dask.sources.vectors.formats.zarr_arrays.ZarrMatrix.iterate_pieces", None)
    second = cli("run", source, "out")
    assert samples.snapshot("out") == before
    assert (second["map"], second["new_rows"], second["retrained"]) == (first["map"], 0, False)


def test_images_that_arrive_change_leave_and_return(cli, photos):
    cli("run", photos, "out", *SMALL)
    first = open_store("out/reduced.zarr")
    ids, splits, vectors = first.ids, first.splits, first.vectors.compute()

    samples.add_image(photos, "dots", 70, "000-unlabelled.png")
    result, tags = cli("run", photos, "out"), pd.read_parquet("out/tags")
    assert (result["new_rows"], result["retrained"], result["stages"]["tag"]["computed_rows"]) == (1, False, 1)
    assert tags.id.tolist() == open_store("out/reduced.zarr").ids == [*ids, "000-unlabelled.png"]
    assert (tags.tags.iloc[-1].tolist(), set(tags.generation)) == (["dots"], {1})

    name = ids[splits.index("train")]
    saved = (photos / name).read_bytes()
    (photos / name).unlink()
    result, tags = cli("run", photos, "out"), pd.read_parquet("out/tags")
    assert (result["removed_rows"], result["stages"]["train"]["rows"], set(tags.generation)) == (1, 23, {2})
    assert name not in {*tags.id, *open_store("out/reduced.zarr").ids}

    samples.add_image(photos, "checks", 71, name)
    assert cli("run", photos, "out")["stages"]["train"]["rows"] == 24
    (photos / name).write_bytes(saved)
    assert cli("run", photos, "out")["changed_rows"] == 1
    last = open_store("out/reduced.zarr")
    assert (last.ids[:30], last.splits[:30]) == (ids, splits)
    assert_array_equal(last.vectors[:30], vectors)
    assert sorted(path.name for path in Path("out/model").glob("gen*")) == [f"generation-{n}" for n in range(1, 5)]
    assert cli("verify", "out")["ok"]


def test_a_removed_unlabelled_image_leaves_the_tags(cli, photos):
    loose = samples.add_image(photos, "dots", 70, "loose.png")
    cli("run", photos, "out", *SMALL)
    loose.unlink()
    assert not cli("run", photos, "out")["retrained"]
    assert len(pd.read_parquet("out/tags")) == 30


def test_mass_removal_stops_the_run_and_keeps_the_model(cli, photos):
    cli("run", photos, "out", *SMALL)
    before = samples.snapshot("out")
    for seed in range(4):
        (photos / f"dots/{seed:03d}.png").unlink()
    assert "4 of 30" in cli.refuses("run", photos, "out")
    assert samples.snapshot("out") == before
    assert cli("run", photos, "out", "--allow-removals")["rows"] == 26


def test_a_failed_read_is_an_error_not_an_unreadable_image(cli, photos, monkeypatch):
    cli("extract", photos, "f.zarr", "--gaussians", 4)
    samples.add_image(photos, "dots", 70)
    read = Location.read

    def flaky(location):
        if location.name == "070.png":
            raise OSError(5, "Input/output error")
        return read(location)

    with monkeypatch.context() as patch:
        patch.setattr(Location, "read", flaky)
        assert "Input/output" in cli.refuses("extract", photos, "f.zarr", status=1)
    assert cli("status", "f.zarr")["pending"] == 1
    assert cli("extract", photos, "f.zarr")["new_rows"] == 1


def test_the_model_follows_the_labels_and_not_their_path(cli):
    rows, labels = samples.concepts(count=4)
    samples.write_zarr("x.zarr", rows)
    splits = ["train"] * 90 + ["test"] * 30
    cli("run", "x.zarr", "out", "--labels", samples.write_labels("a.csv", labels[:, :3], splits=splits))
    labels[100, 0] ^= 1
    assert not cli("run", "x.zarr", "out", "--labels", samples.write_labels("b.csv", labels[:, :3], splits=splits))[
        "retrained"
    ]
    labels[0, 0] ^= 1
    samples.write_labels("b.csv", labels[:, :3], splits=splits)
    assert cli("run", "x.zarr", "out")["generation"] == 2
    samples.write_labels("b.csv", labels, names=["c0", "c1", "c2", "tags"], splits=splits[::-1])
    assert cli("run", "x.zarr", "out")["stages"]["train"]["rows"] == 90
    assert "60 rows keep the split" in cli.err
    assert load_model("out/model").concepts == ["c0", "c1", "c2", "tags"]
    assert list(pd.read_parquet("out/tags")) == ["id", "generation", "tags", "c0", "c1", "c2", "tags (concept)"]


def test_without_labels_a_run_only_reduces_and_labels_may_follow(cli, photos):
    assert cli("run", photos, "out", *SMALL, "--labels", "none")["map"] is None
    assert not {"model", "tags"} & {path.name for path in Path("out").iterdir()}
    assert cli("run", photos, "out", "--labels", photos)["test_rows"] == 6


def test_other_settings_are_refused_and_overwrite_spares_earlier_stages(cli, photos):
    cli("run", photos, "out", *SMALL)
    Path("out/reduced.zarr/notes.txt").write_text("mine")
    features = samples.snapshot("out/features.zarr")
    assert "--dims 200, not 100" in cli.refuses("run", photos, "out", "--dims", 100)
    assert "--loss squared_hinge, not hinge" in cli.refuses("run", photos, "out", "--loss", "hinge")
    assert "--features sift, not sift-paper" in cli.refuses("run", photos, "out", "--features", "sift-paper")
    result = cli("run", photos, "out", "--dims", 100, "--overwrite")
    assert (result["dims"], result["generation"], set(pd.read_parquet("out/tags").generation)) == (100, 2, {2})
    reduced = samples.snapshot("out/reduced.zarr")
    assert cli("run", photos, "out", "--C", 0.5, "--overwrite", "--workers", 1)["C"] == 0.5
    assert (samples.snapshot("out/features.zarr"), samples.snapshot("out/reduced.zarr")) == (features, reduced)
    assert Path("out/reduced.zarr/notes.txt").read_text() == "mine"
    assert (
        cli("run", photos, "out", "--dims", "none", "--overwrite")["dims"] == cli("run", photos, "out")["dims"] == 5120
    )
    assert [path.name for path in Path("out/reduced.zarr").iterdir()] == ["notes.txt"]
    assert cli("verify", "out")["ok"]


def test_overwrite_never_touches_its_input_or_foreign_files(cli, array):
    Path("mine").mkdir()
    Path("mine/thesis.txt").write_text("precious")
    before = samples.snapshot(".")
    for arguments in (
        "reduce y.zarr y.zarr",
        "reduce y.zarr/vectors y.zarr",
        "reduce x.zarr mine",
        "run x.zarr y.zarr",
    ):
        cli.refuses(*arguments.split(), "--overwrite")
    assert samples.snapshot(".") == before


def test_drift_is_near_zero_until_the_rows_change(cli):
    array = samples.write_zarr("x.zarr", samples.vectors(300))
    assert cli("run", "x.zarr", "out")["drift"] is None
    array.append(samples.vectors(50, seed=1))
    assert cli("run", "x.zarr", "out")["drift"] < 0.1
    array.append(samples.vectors(50, seed=2) + 1)
    assert cli("run", "x.zarr", "out")["drift"] == pytest.approx(
        np.sqrt(96 / samples.vectors(300).var(axis=0).sum()), rel=0.1
    )


def test_a_dry_run_plans_every_stage_and_writes_nothing(cli, photos):
    plans = {name: stage["plan"] for name, stage in cli("run", photos, "out", *SMALL, "--dry-run")["stages"].items()}
    assert [plans[name]["write_bytes"] for name in ("extract", "reduce")] == [30 * 5120 * 4, 30 * 200 * 4]
    assert plans["train"]["rows"] == 24
    assert not Path("out").exists()


def test_status_shows_what_is_pending_and_what_is_stale(cli, array):
    array.append(samples.vectors(8, 2000))
    report = cli("status", "y.zarr", "--max-age", "1h")
    assert (report["rows"], report["settings"]["dims"], report["finished"]) == (152, 1000, True)
    assert 8 <= report["pending"] <= 16
    assert report["lineage"] == zarr.open_group("y.zarr").attrs["pcs_dask"]["lineage"]
    assert "stale" in cli.refuses("status", "y.zarr", "--max-age", "0.001s", status=1)
