"""A candidate model replaces the current one only if nothing about it looks like a broken label file."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import samples
from collection import CONCEPTS, Collection, read_tags
from pcs_dask import load_model


def sort_one_column(labels):
    return labels.assign(dog=np.sort(labels.dog.to_numpy()))


def cut_short(labels):
    return labels.iloc[: len(labels) * 2 // 3]


def rename_most_ids(labels):
    return labels.rename(index={name: f"other-{name}" for name in labels.index[len(labels) // 5 :]})


def swap_two_classes(labels):
    return labels.rename(columns={"cat": "dog", "dog": "cat"})


def keep_five_fixes(labels):
    return labels.iloc[:5].assign(cat=1 - labels.cat.iloc[:5])


BREAKAGES = [sort_one_column, cut_short, rename_most_ids, swap_two_classes, keep_five_fixes]


@pytest.mark.parametrize("single_label", [False, True])
@pytest.mark.parametrize("labelled_count", [200, pytest.param(20_000, marks=pytest.mark.long)])
def test_each_broken_label_file_is_rejected(cli, labelled_count, single_label):
    collection = Collection(labelled_count + 100, labelled_count, single_label=single_label)
    good_labels, first, tags = collection.labels, collection.run(cli), read_tags()
    for break_labels in BREAKAGES:
        collection.labels = break_labels(good_labels)
        result = collection.run(cli, status=1)
        assert "--accept-model" in cli.err
        assert (result["generation"], result["map"]) == (1, first["map"]), break_labels.__name__
        assert result["rejected"]["problems"]
        assert read_tags() == tags


def test_a_rejection_still_tags_new_rows_and_is_shown_until_accepted(cli):
    collection = Collection()
    collection.run(cli)
    tags, success = read_tags(), cli("status", "out")["last_success"]
    swap_two_classes(collection.labels).to_csv("swapped.csv", index_label="id")
    new_ids = collection.add_rows(10)
    collection.run(cli, "--labels", "swapped.csv", "--min-probability", 0.9, status=1)
    assert "cat lost" in cli.err
    assert list(read_tags()) == [*tags, *new_ids]
    assert {name: read_tags()[name] for name in tags} == tags
    status = cli("status", "out")
    assert (status["rejected"], status["last_success"]) == (True, success)
    assert status["options"] == {"labels": [str(Path("labels.csv").absolute())]}
    assert "--accept-model" in status["last_failure"]["error"]

    assert collection.run(cli, "--accept-model")["generation"] == 2
    assert cli("status", "out")["options"]["labels"][0].endswith("swapped.csv")
    assert not cli("status", "out")["rejected"]
    collection.run(cli, "--labels", "labels.csv", status=1)


def test_labels_that_all_vanish_are_a_rejection(cli, photos):
    cli("run", photos, "out", "--gaussians", 4, "--dims", 100)
    for path in list(photos.glob("*/*")):
        path.rename(photos / f"{path.parent.name}-{path.name}")
    assert cli("run", photos, "out", status=1)["renamed_rows"] == 30
    assert "no labels any more" in cli.err
    assert cli("run", photos, "out", "--labels", "none")["generation"] == 1
    assert read_tags()["dots-000.png"] == ["dots"]


def test_train_validates_too(cli):
    (collection := Collection()).write()
    cli("train", "x.parquet", "model", "--labels", "labels.csv")
    swap_two_classes(collection.labels).to_csv("labels.csv", index_label="id")
    assert "rejected" in cli.refuses("train", "x.parquet", "model", "--labels", "labels.csv", status=1)
    assert cli("train", "x.parquet", "model", "--labels", "labels.csv", "--accept-model")["generation"] == 2


@pytest.mark.parametrize(
    ("seeds", "night_count"), [([0], 3), pytest.param(range(1, 11), 10, marks=pytest.mark.long)], ids=["3", "100"]
)
def test_good_nights_pass(cli, monkeypatch, tmp_path_factory, seeds, night_count):
    rejections = []
    for seed in seeds:
        monkeypatch.chdir(tmp_path_factory.mktemp("nights"))
        collection = Collection(300, (200, 60, 120)[seed % 3], seed, noise=(0.2, 0.4, 0.6, 0.3)[seed % 4])
        collection.run(cli)
        for night in range(night_count):
            labels, new_ids = collection.labels, collection.add_rows(int(collection.rng.integers(1, 60)))
            labels = pd.concat([labels, collection.truth.loc[new_ids[: len(new_ids) // 2], labels.columns]])
            labels ^= collection.rng.random(labels.shape) < 0.02
            if night % 3 == 2:
                labels[f"extra{night}"] = collection.truth.loc[labels.index, f"extra{night}"]
            collection.labels = labels.astype(int)
            try:
                assert collection.run(cli)["retrained"]
            except AssertionError:
                rejections.append(cli.err)
                collection.run(cli, "--accept-model")
    assert len(rejections) <= len(seeds) * night_count // 100, rejections


def test_the_summary_says_what_changed_and_a_renamed_concept_passes(cli):
    collection = Collection()
    first = collection.run(cli)
    collection.add_rows(7)
    collection.labels = collection.truth.iloc[:210][[*CONCEPTS, "extra0"]].rename(columns={"dog": "hound"})
    collection.labels.iloc[:2, 0] ^= 1
    result = collection.run(cli)
    assert f"{(collection.labels.extra0[:200] == 0).sum()} rows that were labelled before count as negative" in cli.err
    changes = result["changes"]
    assert (changes["rows"]["new"], changes["labels"]) == (7, {"added": 10, "changed": 2, "lost": 0})
    assert changes["concepts"] == {"added": ["extra0"], "lost": [], "renamed": ["dog to hound"]}
    assert 0 <= changes["tags"]["changed_share"] < 0.2
    assert changes["score"] == {"previous_map": first["map"], "change": result["map"] - first["map"]}


def test_rollback_restores_the_tags_and_lasts_until_the_labels_change(cli):
    collection = Collection()
    first, tags = collection.run(cli), pd.read_parquet("out/tags")
    assert "no generation before" in cli.refuses("rollback", "out")
    good_labels = collection.labels
    for break_labels in (swap_two_classes, sort_one_column):
        collection.labels = break_labels(good_labels)
        collection.run(cli, "--accept-model")
    assert cli("rollback", "out")["generation"] == 2
    assert "It keeps: 1, 2, 3" in cli.refuses("rollback", "out", "--to", 9)
    assert cli("rollback", "out", "--to", 1)["tagged_rows"] == 300
    pd.testing.assert_frame_equal(pd.read_parquet("out/tags"), tags)
    assert cli("verify", "out")["ok"]

    collection.add_rows(3)
    result = collection.run(cli)
    assert (result["generation"], result["map"], len(read_tags())) == (1, first["map"], 303)
    collection.labels = collection.truth.iloc[:230][CONCEPTS]
    assert collection.run(cli)["generation"] == load_model("out/model").generation == 4


def test_other_settings_end_a_rollback(cli):
    collection = Collection()
    collection.run(cli, "--C", 1)
    collection.run(cli, "--C", 2, "--overwrite")
    cli("rollback", "out")
    assert collection.run(cli, "--C", 2, "--overwrite")["C"] == 1
    assert collection.run(cli, "--C", 3, "--overwrite")["C"] == 3


def test_five_generations_are_kept(cli):
    collection = Collection()
    for count in range(200, 270, 10):
        collection.labels = collection.truth.iloc[:count][CONCEPTS]
        collection.run(cli)
    assert cli("status", "out/model")["generations"] == [3, 4, 5, 6, 7]


def test_status_shows_a_failed_run_until_the_next_success(cli):
    (collection := Collection()).run(cli)
    Path("labels.csv").unlink()
    error = cli.refuses("run", "x.parquet", "out")
    assert cli("status", "out")["last_failure"]["error"] == error.removeprefix("error: ")
    collection.run(cli)
    assert cli("status", "out")["last_failure"] is None


def test_a_job_file_cannot_accept_every_model(cli):
    Path("job.toml").write_text('source = "x"\ndir = "out"\naccept_model = true\n')
    assert "turn validation off" in cli.refuses("run", "--config", "job.toml")


def test_another_collection_is_tagged_with_a_runs_model(cli, photos):
    cli("run", photos, "out", "--gaussians", 4, "--dims", 100)
    for seed, pattern in enumerate(samples.PATTERNS, 50):
        samples.add_image("more", pattern, seed, f"{pattern}.png")
    assert "--dims does not go with --like" in cli.refuses("run", "more", "second", "--like", "out", "--dims", 9)
    cli("run", "more", "second", "--like", "out")
    samples.add_image("more", "dots", 60, "late.png")
    assert cli("run", "more", "second")["new_rows"] == 1
    assert read_tags("second") == {f"{name}.png": [name] for name in samples.PATTERNS} | {"late.png": ["dots"]}
    assert load_model("second/model").lineage == load_model("out/model").lineage
    assert cli("verify", "second")["ok"]
