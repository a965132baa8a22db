"""The stage commands, from a user's side."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorstore
import xarray
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import naive
import samples
from pcs_dask import OneVsAllSVM, average_precision, load_model, open_store

SMALL = ("--gaussians", 4)


@pytest.fixture
def labelled(cli):
    rows, labels = samples.concepts(150, 120)
    samples.write_zarr("x.zarr", rows)
    samples.write_labels("labels.csv", labels, splits=["train"] * 100 + ["test"] * 50)
    return rows, labels


@pytest.mark.filterwarnings("error")
def test_a_store_is_plain_zarr_holding_the_papers_projection(cli, labelled):
    rows, _ = labelled
    result = cli("reduce", "x.zarr", "y.zarr", "--dims", 50, "--blocks", 7, "--labels", "labels.csv")
    assert (result["rows"], result["new_rows"], result["dims"], result["bits"]) == (150, 150, 50, 32)
    group = zarr.open_group("y.zarr", mode="r")
    order, matrix = group["steps/0/order"][:], group["steps/0/matrix"][:]
    assert_array_equal(order, np.argsort(rows[:100].astype(float).mean(axis=0)))
    expected = [naive.pcs(row, order, matrix, 7, 50) for row in rows]
    other_reader = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{Path.cwd()}/y.zarr/vectors"}).result()
    for found in (
        group["vectors"][:],
        xarray.open_zarr("y.zarr").vectors,
        other_reader[:],
        open_store("y.zarr").vectors,
    ):
        assert_allclose(found, expected, atol=1e-5)
    assert group["id"][:].tolist() == open_store("y.zarr").ids == [str(row) for row in range(150)]
    assert (group["split"][100], group["status"][0]) == ("test", "ok")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("reduce nowhere out", "does not exist"),
        ("extract empty out", "is empty"),
        ("extract x.zarr out", "holds vectors"),
        ("reduce x.zarr out --dims 121", "120 values to 121"),
        ("reduce x.zarr out --dims 0", "at least 1"),
        ("reduce x.zarr out --dims 10 --blocks 11", "11 blocks"),
        ("reduce x.zarr out --dims ten", "ten"),
        ("reduce x.zarr out --bits 3", "bits"),
        ("reduce x.zarr out --bytes 2", "cannot hold"),
        ("reduce x.zarr out --bytes 1KiB --dims 8", "leave out --dims"),
        ("reduce x.zarr out --memory lots", "not a size"),
        ("reduce x.zarr out --memory 100MB", "Pass --memory"),
        ("reduce x.zarr out --like x.zarr", "neither"),
        ("reduce x.zarr out --split val", "no split 'val'"),
        ("reduce x.zarr x.zarr --overwrite", "not a pcs-dask store"),
        ("reduce s3://user:secret@bucket/x out", "password"),
        ("reduce nan.zarr out --dims 8", "row 17"),
        ("reduce inf.zarr out --dims 8", "row 17"),
        ("sparsity nan.zarr", "row 17"),
        ("reduce holed.zarr out --dims 8", "rows 16-31"),
        ("reduce torn.zarr out --dims 8", "damaged chunk"),
        ("train x.zarr out", "--labels"),
        ("train x.zarr out --labels labels.csv --C -1", "above 0"),
        ("train x.zarr out --labels named.csv", "has no ids"),
        ("train x.zarr out --labels labels.csv --ids ids.txt", "matches a row"),
        ("predict x.zarr x.zarr", "not a model"),
        ("run x.zarr out --labels labels.csv --test train", "shares rows"),
        ("run x.zarr out --dims none", "nothing to do"),
        ("status x.zarr", "not a store"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(cli, labelled, arguments, message):
    rows, labels = labelled
    Path("empty").mkdir()
    Path("ids.txt").write_text("\n".join(f"row{row}" for row in range(150)))
    samples.write_labels("named.csv", labels, ids=[f"img{row}" for row in range(150)])
    for name in ("nan", "inf", "holed", "torn"):
        if name in arguments:
            array = samples.write_zarr(f"{name}.zarr", rows)
            if name in ("nan", "inf"):
                array[17, 3] = float(name)
            else:
                chunk = Path(f"{name}.zarr/c/1/0")
                chunk.unlink() if name == "holed" else chunk.write_bytes(chunk.read_bytes()[:99])
    error = cli.refuses(*arguments.split())
    assert message in error
    assert "secret" not in error
    assert not Path("out").exists()


def test_a_failure_midway_does_not_look_finished(cli, labelled):
    zarr.open_array("x.zarr")[140, 0] = np.nan
    cli.refuses("reduce", "x.zarr", "y.zarr", "--dims", 8, "--labels", "labels.csv")
    assert "vectors" not in zarr.open_group("y.zarr", mode="r")
    assert "not finished" in cli.refuses("sparsity", "y.zarr")
    assert not cli("status", "y.zarr")["finished"]
    result = cli("reduce", "x.zarr", "y.zarr", "--dims", 9, "--skip-nan")
    assert (result["rows"], result["skipped"], list(result["skipped_ids"])) == (149, 1, ["140"])
    assert np.isfinite(open_store("y.zarr").vectors).all()


def test_a_matrix_that_cannot_fit_is_refused_with_the_blocks_that_would(cli):
    samples.write_zarr("x.zarr", samples.vectors(4, 40_000))
    sizes = ("reduce", "x.zarr", "y.zarr", "--dims", 20_000, "--memory", "1GB", "--dry-run", "--blocks")
    smallest = int(cli.refuses(*sizes, 1).rstrip(".").rpartition(" ")[2])
    cli.refuses(*sizes, smallest - 1)
    assert cli(*sizes, smallest)["plan"]["write_bytes"] == 4 * 4 * 20_000
    assert not Path("y.zarr").exists()


def test_dense_embeddings_keep_every_value_by_default(cli):
    rows = samples.vectors(50, 384)
    samples.write_zarr("x.zarr", rows)
    assert cli("sparsity", "x.zarr")["dims"] == cli("reduce", "x.zarr", "y.zarr")["dims"] == 384
    assert "left unreduced" in cli.err
    assert_array_equal(open_store("y.zarr").vectors, rows)


def test_evaluation_is_on_unseen_rows_of_the_same_lineage(cli, labelled):
    rows, labels = labelled
    cli("reduce", "x.zarr", "y.zarr", "--dims", 100, "--labels", "labels.csv")
    cli("train", "y.zarr", "model", "--labels", "labels.csv")
    evaluate = ("evaluate", "model", "--labels", "labels.csv")
    result, scores = cli(*evaluate, "y.zarr"), load_model("model").decision_function(rows[100:])
    assert list(result["ap"].values()) == pytest.approx(list(map(average_precision, labels[100:].T, scores.T)))
    assert result["map"] == cli(*evaluate, "x.zarr")["map"] > 0.75
    for vectors in ("x.zarr", "y.zarr"):
        assert "fitted on 100 of" in cli.refuses(*evaluate, vectors, "--split", "all")
    assert cli(*evaluate, "y.zarr", "--split", "train", "--allow-fitted")["map"] > result["map"]
    cli("reduce", "x.zarr", "other.zarr", "--dims", 100, "--seed", 1)
    assert "lineage" in cli.refuses("predict", "model", "other.zarr")
    assert "raw vectors of 120" in cli.refuses("predict", "model", "y.zarr/vectors")


def test_rows_that_only_the_projection_saw_are_refused_too(cli, labelled):
    cli("reduce", "x.zarr", "y.zarr", "--dims", 40)
    cli("train", "y.zarr", "model", "--labels", "labels.csv")
    assert "fitted on 50 of" in cli.refuses("evaluate", "model", "y.zarr", "--labels", "labels.csv")
    fresh, labels = samples.concepts(40, 120, seed=5)
    samples.write_zarr("fresh.zarr", fresh)
    assert (
        cli("evaluate", "model", "fresh.zarr", "--labels", samples.write_labels("fresh.csv", labels))["test_rows"] == 40
    )


def test_unreadable_images_are_named_and_never_trained_on(cli, photos):
    (photos / "dots/text.jpg").write_text("not an image")
    (photos / "dots/cut.png").write_bytes((photos / "dots/000.png").read_bytes()[:900])
    result = cli("extract", photos, "f.zarr", *SMALL)
    assert (result["rows"], result["skipped"]) == (30, 2)
    assert "dots/cut.png" in cli.err
    assert "dots/text.jpg" in cli.err
    assert "dots/cut.png" not in open_store("f.zarr").ids
    assert zarr.open_array("f.zarr/status")[:].tolist().count("unreadable") == 2
    assert cli("train", "f.zarr", "model", "--labels", photos)["rows"] == 30
    assert "not an image" in cli.refuses("predict", "model", photos / "dots/text.jpg")


def test_a_voc_directory_with_difficult_images(cli):
    lists = Path("VOC/ImageSets/Main")
    lists.mkdir(parents=True)
    for split, seeds in {"train": range(24), "val": range(24, 36), "trainval": range(36)}.items():
        (lists / f"{split}.txt").write_text("".join(f"{seed:06d}\n" for seed in seeds))
        for index, pattern in enumerate(samples.PATTERNS):
            # Images 30 and 31 would spoil the score of "dots" if "difficult" counted either way.
            signs = (0 if pattern == "dots" and s in (30, 31) else 1 if s % 3 == index else -1 for s in seeds)
            (lists / f"{pattern}_{split}.txt").write_text(
                "".join(f"{s:06d} {y:2}\n" for s, y in zip(seeds, signs, strict=True))
            )
    for seed in range(36):
        samples.add_image("VOC/JPEGImages", samples.PATTERNS[seed % 3], seed, f"{seed:06d}.jpg")
    assert cli("run", "VOC", "out", *SMALL, "--dims", 500)["ap"] == dict.fromkeys(samples.PATTERNS, 1.0)
    assert open_store("out/reduced.zarr").ids[5] == "000005"
    result = cli("evaluate", "out/model", "VOC", "--voc-results", "results")
    assert (result["split"], result["by_concept"]["dots"]["positives"]) == ("val", 3)
    assert Path("results/comp1_cls_val_dots.txt").read_text().split()[::2] == [f"{s:06d}" for s in range(24, 36)]
    assert cli("extract", "VOC", "val.zarr", "--split", "val", "--like", "out/features.zarr")["rows"] == 12
    assert_array_equal(open_store("val.zarr").vectors, open_store("out/features.zarr").vectors[24:])
    assert "none called train" in cli.refuses("extract", "VOC", "leak.zarr", "--split", "val")


def test_predict_takes_images_raw_and_reduced_vectors_alike(cli, photos):
    result = cli("run", photos, "out", *SMALL, "--dims", 300, "--bits", 4)
    assert (result["accuracy"], result["test_rows"]) == (1, 6)
    assert "a fifth is held out" in cli.err
    tables = []
    for source in (photos, "out/features.zarr", "out/reduced.zarr"):
        cli("predict", "out/model", source, "--out", "scores.csv", "--overwrite")
        tables.append(pd.read_csv("scores.csv", index_col="id"))
    for table in (*tables[1:], pd.read_parquet("out/tags").set_index("id")[list(samples.PATTERNS)]):
        pd.testing.assert_frame_equal(table, tables[0], atol=1e-5, check_dtype=False, check_index_type=False)
    new = samples.add_image(".", "dots", 99, "=new.jpg")
    assert cli.text("predict", "out/model", new, "--top", 2).splitlines()[1].startswith("'=new.jpg,dots;")
    cli("predict", "out/model", new, "--tags", "--out", "tags.jsonl")
    assert json.loads(Path("tags.jsonl").read_text())["tags"] == load_model("out/model").predict([new])[0] == ["dots"]


def test_awkward_ids_stay_one_text_cell_among_scores(cli, labelled):
    Path("ids.txt").write_text("\n".join(['=a,"b"', *(f"row{row}" for row in range(149))]))
    cli("train", "x.zarr", "model", "--labels", "labels.csv")
    cli("predict", "model", "x.zarr", "--ids", "ids.txt", "--out", "scores.csv")
    table = pd.read_csv("scores.csv", index_col="id")
    assert table.index[0] == """'=a,"b\""""
    assert_allclose(table, load_model("model").decision_function(labelled[0]), atol=1e-6)


def test_predict_does_not_replace_a_users_table(cli, labelled):
    cli("train", "x.zarr", "model", "--labels", "labels.csv")
    before = shutil.copy("labels.csv", "copy.csv")
    assert "labels.csv exists" in cli.refuses("predict", "model", "x.zarr", "--out", "labels.csv")
    assert Path("labels.csv").read_text() == Path(before).read_text()


@pytest.mark.parametrize(
    ("budget", "dims", "bits"), [("256", 1008, 2), ("1KiB", 2040, 4), ("3KB", 2996, 8), ("1MB", 3000, 32)]
)
def test_a_budget_picks_dimensions_and_bits(cli, budget, dims, bits):
    samples.write_zarr("x.zarr", samples.vectors(20, 3000))
    result = cli("reduce", "x.zarr", "y.zarr", "--bytes", budget)
    assert (result["dims"], result["bits"]) == (dims, bits)
    assert open_store("y.zarr").vectors.compute().shape == (20, dims)


def test_without_stored_features_the_result_is_the_same(cli, photos):
    cli("run", photos, "kept", *SMALL, "--dims", 200)
    cli("run", photos, "lean", *SMALL, "--dims", 200, "--no-keep-features")
    samples.add_image(photos, "dots", 50)
    assert cli("run", photos, "kept")["new_rows"] == cli("run", photos, "lean")["new_rows"] == 1
    assert not Path("lean/features.zarr").exists()
    assert_array_equal(open_store("lean/reduced.zarr").vectors, open_store("kept/reduced.zarr").vectors)
    assert cli("verify", "lean")["rows_recomputed"] == 8


def test_probabilities_are_calibrated_and_rare_concepts_get_tagged(cli):
    rng = np.random.default_rng(0)
    labels = rng.random((3000, 120)) < np.r_[[0.2] * 20, [0.004] * 100]
    rows = (labels + rng.normal(0, np.r_[[0.4] * 20, [0.1] * 100], labels.shape)).astype(np.float32)
    samples.write_zarr("x.zarr", rows[:1200])
    result = cli("train", "x.zarr", "model", "--labels", samples.write_labels("labels.csv", labels[:1200].astype(int)))
    model, truth = load_model("model"), labels[1200:]
    columns = [int(name[1:]) for name in model.concepts]
    likely, truth = model.predict_proba(rows[1200:]), truth[:, columns]
    for low in (0.1, 0.4, 0.7):
        band = (likely > low) & (likely < low + 0.2)
        assert truth[band].mean() == pytest.approx(likely[band].mean(), abs=0.06)
    tagged = np.array(
        [[concept in tags for concept in model.concepts] for tags in map(set, model.predict(rows[1200:]))]
    )
    rare = np.isin(model.concepts, result["rare_concepts"])
    assert rare.sum() > 70
    assert tagged[:, rare].any(axis=0).mean() > 0.9
    assert (tagged & truth)[:, rare].sum() > 0.5 * max(truth[:, rare].sum(), tagged[:, rare].sum())


def test_the_papers_training_settings(cli, labelled):
    rows, labels = labelled
    cli("train", "x.zarr", "model", "--labels", "labels.csv", "--loss", "hinge", "--no-centre", "--C", 0.1)
    expected = OneVsAllSVM(C=0.1, loss="hinge").fit(rows[:100], labels[:100]).decision_function(rows)
    assert_allclose(load_model("model").decision_function(rows), expected, atol=1e-4)
