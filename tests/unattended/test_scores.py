"""A reported score is one that new rows would get, and says how far it can be trusted."""

import io

import numpy as np
import pandas as pd

import samples
from collection import Collection, read_tags, write_vectors_with_labels
from pcs_dask import load_model


def test_copies_do_not_inflate_the_score(cli):
    rng = np.random.default_rng(0)
    np.save("x.npy", np.tile(rng.standard_normal((150, 400), np.float32), (3, 1)))
    labels = samples.write_labels("labels.csv", np.tile(rng.integers(2, size=(150, 3)), (3, 1)))
    assert cli("run", "x.npy", "out", "--labels", labels)["map"] < 0.7


def test_evaluate_recognises_a_fitted_row_under_another_id(cli):
    rows, labels, options = write_vectors_with_labels()
    cli("train", "x.npy", "model", *options)
    np.save("reversed.npy", rows[::-1])
    error = cli.refuses(
        "evaluate", "model", "reversed.npy", "--labels", samples.write_labels("reversed.csv", labels[::-1])
    )
    assert "fitted on 120 of" in error


def test_few_labels_are_cross_validated_and_called_too_few(cli):
    Collection(40, 15, single_label=True, noise=0.1).write()
    last_line = cli.text("run", "x.parquet", "out", "--labels", "labels.csv").splitlines()[-1]
    assert last_line.startswith("mAP")
    assert "15 rows, cross-validation; too few to tell" in last_line
    assert cli("run", "x.parquet", "out")["map_interval"][0] < 0.9


def test_the_interval_holds_the_score_of_many_new_rows(cli):
    collection = Collection(3300, 300, noise=0.5)
    result = collection.run(cli)
    collection.truth.iloc[300:, :4].to_csv("rest.csv", index_label="id")
    large = cli("evaluate", "out/model", "x.parquet", "--labels", "rest.csv")
    assert (result["scored_rows"], result["too_few_labels"], large["scored_rows"]) == (60, False, 3000)
    assert result["map_interval"][0] < large["map"] < result["map_interval"][1]
    assert np.ptp(large["map_interval"]) < np.ptp(result["map_interval"]) / 4


def test_top_tags_are_sorted_by_their_probabilities(cli):
    rng = np.random.default_rng(0)
    labels = (rng.random((400, 6)) < np.geomspace(0.03, 0.6, 6)).astype(int)
    np.save("x.npy", (labels + rng.normal(0, np.linspace(0.2, 1.5, 6), labels.shape)).astype(np.float32))
    cli("train", "x.npy", "model", "--labels", samples.write_labels("labels.csv", labels))
    table = pd.read_csv(io.StringIO(cli.text("predict", "model", "x.npy", "--top", 3)))
    printed = np.array([list(map(float, cell.split(";"))) for cell in table.probabilities])
    expected = -np.sort(-load_model("model").predict_proba("x.npy"), axis=1)[:, :3]
    np.testing.assert_allclose(printed, expected, atol=1e-4)


def test_min_probability_is_remembered_and_drops_only_predicted_tags(cli):
    collection = Collection(noise=0.5)
    collection.run(cli)
    before = read_tags()
    assert not collection.run(cli, "--min-probability", 0.9)["retrained"]
    collection.run(cli)
    model, after = load_model("out/model"), read_tags()
    probabilities = pd.DataFrame(model.predict_proba("x.parquet"), list(before), model.concepts)
    for name, tags in before.items():
        assert after[name] == [
            tag for tag in tags if name in collection.labels.index or probabilities[tag][name] >= 0.9
        ]
    assert after != before


def test_rows_of_no_concept_get_no_tag_unless_labels_are_exclusive(cli):
    collection = Collection(200, 40, single_label=True, noise=0.1)
    collection.single_label = False
    others = collection.add_rows(400)
    others = [name for name in others if not collection.truth.loc[name].iloc[:4].any()]
    collection.vectors = collection.vectors.loc[[*collection.vectors.index[:200], *others]]
    collection.run(cli)
    tags = read_tags()
    assert np.mean([bool(tags[name]) for name in others]) < 0.2
    assert np.mean([bool(tags[name]) for name in collection.vectors.index[40:200]]) > 0.8
    collection.run(cli, "--exclusive")
    assert {len(row) for row in read_tags().values()} == {1}
