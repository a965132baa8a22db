"""The user's labels win over predictions, and survive renames."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import samples
from collection import CONCEPTS, Collection, read_tags
from pcs_dask import load_model, open_store

SMALL = ("--gaussians", 4, "--dims", 100)


def get_splits():
    store = open_store("out/reduced.zarr")
    return dict(zip(store.ids, store.splits, strict=True))


def test_a_known_label_overrides_the_prediction_but_not_the_score(cli):
    collection = Collection(noise=0.8)
    result = collection.run(cli)
    tags = read_tags()
    assert all(set(tags[name]) == set(row[row == 1].index) for name, row in collection.labels.iterrows())
    assert result["f1"] < 0.9
    scores = pd.read_parquet("out/tags")[CONCEPTS].to_numpy()
    assert scores == pytest.approx(load_model("out/model").decision_function("x.parquet"), abs=1e-5)

    held_out = next(name for name, split in get_splits().items() if split == "test")
    collection.labels.loc[held_out] = [1, 0, 0, 1] if tags[held_out] == ["cat"] else [0, 1, 0, 0]
    assert not collection.run(cli)["retrained"]
    assert read_tags()[held_out] != tags[held_out]


@pytest.mark.parametrize("table", ["id,label\n{},horse\n", "id,concept,value\n{},horse,1\n"])
def test_a_correction_only_adds_its_concept(cli, table):
    collection = Collection()
    name = collection.labels.query("cat == 1 and horse == 0").index[0]
    collection.run(cli)
    before = read_tags()[name]
    Path("fixes.csv").write_text(table.format(name))
    collection.run(cli, "--labels", "labels.csv", "--labels", "fixes.csv")
    assert set(read_tags()[name]) == {*before, "horse"}


def test_answers_are_read_last_and_never_tested_on(cli):
    collection = Collection()
    first = collection.run(cli)
    answers = [f"{name},cat,{collection.truth.cat[name]}" for name in collection.truth.index[200:240]]
    name = collection.labels.query("dog == 1").index[0]
    Path("out/answers.csv").write_text("\n".join(["id,concept,value", *answers, f"{name},dog,0"]))
    result = collection.run(cli)
    assert (result["test_rows"], result["stages"]["train"]["rows"]) == (
        first["test_rows"],
        first["stages"]["train"]["rows"] + 40,
    )
    assert "dog" not in read_tags()[name]


@pytest.mark.parametrize("options", [(), ("--dims", "none")])
def test_renamed_rows_keep_their_labels_and_are_not_computed_again(cli, options):
    collection = Collection()
    first, tags = collection.run(cli, *options), read_tags()
    collection.vectors = collection.vectors.rename(index=lambda name: f"moved/x{name}")
    for _ in range(2):
        result = collection.run(cli)
        assert (result["map"], result["retrained"], result["removed_rows"], result["new_rows"]) == (
            first["map"],
            False,
            0,
            0,
        )
        assert read_tags() == {f"moved/x{name}": row for name, row in tags.items()}
    assert cli("verify", "out")["ok"]


def test_renamed_photos_keep_their_labels_and_splits_even_after_overwrite(cli, photos):
    Path("labels.csv").write_text(
        "id,label\n" + "".join(f"{p.parent.name}/{p.name},{p.parent.name}\n" for p in photos.glob("*/*"))
    )
    first, splits = cli("run", photos, "out", *SMALL, "--labels", "labels.csv"), get_splits()
    for path in list(photos.glob("dots/*")):
        path.rename(photos / f"img-{path.name}")
    result = cli("run", photos, "out")
    assert (result["renamed_rows"], result["stages"]["extract"]["computed_rows"], result["ap"]) == (10, 0, first["ap"])
    assert get_splits() == (expected := {name.replace("dots/", "img-"): split for name, split in splits.items()})
    assert list(cli("run", photos, "out", "--gaussians", 3, "--overwrite")["ap"]) == list(samples.PATTERNS)
    assert get_splits() == expected


def test_a_move_between_class_directories_is_a_new_label(cli, photos):
    cli("run", photos, "out", *SMALL)
    split = get_splits()["dots/000.png"]
    shutil.move(photos / "dots/000.png", photos / "checks/moved.png")
    result = cli("run", photos, "out")
    assert (result["renamed_rows"], result["changes"]["labels"]["changed"]) == (1, 1)
    assert (read_tags()["checks/moved.png"], get_splits()["checks/moved.png"]) == (["checks"], split)


def test_edited_predictions_are_not_replaced(cli):
    Collection().run(cli)
    predict = ("predict", "out/model", "x.parquet", "--tags", "--out", "tags.csv")
    cli(*predict)
    Path("tags.csv").write_text(edited := Path("tags.csv").read_text().replace("cat", "lynx", 1))
    assert "--overwrite" in cli.refuses(*predict)
    assert Path("tags.csv").read_text() == edited
    cli(*predict, "--overwrite")
    assert "lynx" not in Path("tags.csv").read_text()
