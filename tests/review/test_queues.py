"""`review --count` and `--answers`, and which questions they hold."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from review_runs import CONCEPTS, read_answers, read_rows, read_tags, run_on_vectors

import samples
from pcs_dask.review.acquisition import choose_rows, sketch_vectors
from pcs_dask.text import escape_cell, escape_formula, unescape_cell


def write_queue(cli, count):
    result = cli("review", "out", "--count", count, "--out", "queue.csv", "--overwrite")
    return pd.read_csv("queue.csv", keep_default_na=False), result


def answer_queue(cli, truth, count):
    queue, _ = write_queue(cli, count)
    queue["value"] = [truth.at[pair] for pair in zip(queue.id, queue.concept, strict=True)]
    queue.to_csv("filled.csv", index=False)
    assert cli("review", "out", "--answers", "filled.csv")["imported_answers"] == count
    return queue


def test_questions_are_near_the_threshold_spread_and_never_repeated(cli):
    truth = run_on_vectors(cli)
    tags, scores = read_tags(), pd.read_parquet("out/tags").set_index("id")
    first = answer_queue(cli, truth, 36)
    assert list(read_rows("queue.csv")[0]) == ["id", "concept", "probability"]
    assert min(Counter(first.concept).values()) >= 8
    assert set(first.concept[:3]) == set(CONCEPTS)
    for concept in CONCEPTS:
        own = scores[concept][100:]
        distances = (own - own[[concept in tags[name] for name in own.index]].min()).abs()
        assert distances.reindex(first.id[first.concept == concept]).median() < distances.median() / 3
    second = answer_queue(cli, truth, 36)  # Without a run in between.
    assert cli("run", "x.npy", "out")["retrained"]
    third = answer_queue(cli, truth, 36)
    assert len(pd.concat([first, second, third]).drop_duplicates(["id", "concept"])) == len(read_answers()) == 108
    cli("run", "x.npy", "out")
    tags = read_tags()
    assert all((concept in tags[name]) == value for (name, concept), value in read_answers().items())


def test_the_queue_does_not_depend_on_the_partitions(cli, monkeypatch):
    run_on_vectors(cli, row_count=2000)
    expected, result = write_queue(cli, 60)
    assert result["random_questions"] in (9, 10, 11)
    shutil.rmtree("out")
    for name, value in {"PARTITION_ROWS": 256, "MIN_CHUNK_BYTES": 1024, "MAX_CHUNK_BYTES": 1024}.items():
        monkeypatch.setattr(f"pcs_dask.engine.update.operation.{name}", value)
    run_on_vectors(cli, row_count=2000)
    assert len(list(Path("out/_tags/index").iterdir())) > 3
    pd.testing.assert_frame_equal(write_queue(cli, 60)[0], expected)


def test_labels_that_the_model_contradicts_are_asked_about(cli):
    flipped = [5, 60, 111, 150, 222]
    truth = run_on_vectors(cli, row_count=300, labelled_count=300, flipped=flipped)
    queue, _ = write_queue(cli, 50)
    assert "questions are open" in cli.err
    assert len(queue) < 15
    assert len(set(queue.id[queue.concept == "cat"]) & set(truth.index[flipped])) >= 4


def test_formulas_are_escaped_and_ids_return_unchanged(cli):
    ids = [f"{prefix}{index}x" for index in range(25) for prefix in ("=SUM(A1)", "'=", "@", "-", "+", "'a", 'b,"')]
    truth = run_on_vectors(cli, row_count=175, ids=ids, concepts=["=1+1", "None", "<script>"])
    queue, _ = write_queue(cli, 150)
    assert not any(cell[0] in "=+-@" for cell in [*queue.id, *queue.concept])
    pairs = list(zip(map(unescape_cell, queue.id), map(unescape_cell, queue.concept), strict=True))
    queue.assign(value=[truth.at[pair] for pair in pairs]).to_csv("filled.csv", index=False)
    cli("review", "out", "--answers", "filled.csv")
    assert not any(cell[0] in "=+-@" for row in read_rows("out/answers.csv") for cell in row.values())
    assert cli("run", "x.npy", "out")["changes"]["concepts"]["added"] == []
    assert "match no row" not in cli.err
    tags = read_tags()
    assert all((concept in tags[name]) == truth.at[name, concept] for name, concept in pairs)


@given(st.text("'=+-@ \t1a", max_size=5))
def test_escaping_a_cell_is_invertible(cell):
    escaped = escape_cell(cell)
    assert unescape_cell(escaped) == cell
    assert escape_formula(escaped) == escaped.lstrip()


def test_bad_requests_are_refused(cli):
    samples.write_zarr("plain.zarr", samples.vectors())
    cli("run", "plain.zarr", "untagged", "--dims", 8)
    assert "has no tags" in cli.refuses("review", "untagged", "--count", 5)
    assert "not a run's directory" in cli.refuses("review", "absent")
    run_on_vectors(cli)
    Path("queue.csv").write_text("my notes")
    for options, message in [
        (("--count", 5, "--out", "queue.csv"), "--overwrite"),
        (("--count", 5, "--out", "out/answers.csv", "--overwrite"), "an input or an output"),
        (("--count", 5, "--out", "labels.csv", "--overwrite"), "an input or an output"),
        (("--count", 0), "--count must be"),
        (("--out", "new.csv"), "need --count"),
        (("--count", 5, "--port", 8000), "does not go with"),
        (("--port", 70000), "--port 70000"),
        (("--answers", "absent.csv"), "does not exist"),
    ]:
        assert message in cli.refuses("review", "out", *options)
    assert Path("queue.csv").read_text() == "my notes"
    for text, message in [
        ("id,concept,probability\nrow-0200,cat,0.5", "needs the columns"),
        ("id,concept,value\nrow-0200,cat,maybe", "'maybe'"),
        ("id,concept,value\nrow-0200,cta,1", "no concept 'cta'"),
        ("id,concept,value\nrow-0200,cat,1\nrow-9999,cat,1", "row-9999"),
        ("id,concept,value\nrow-0200,cat,1\nrow-0200,Cat,0", "both 1 and 0"),
    ]:
        Path("filled.csv").write_text(text)
        assert message in cli.refuses("review", "out", "--answers", "filled.csv")
    assert not Path("out/answers.csv").exists()
    assert len(cli.text("review", "out", "--count", 4).splitlines()) == 5


def test_choices_cover_distinct_clusters():
    clusters = np.arange(40) // 10
    vectors = np.eye(4)[clusters] + np.random.default_rng(0).normal(0, 0.02, (40, 4))
    rows = choose_rows(0.1 * clusters, vectors, np.zeros(40, int), np.ones(40, bool), 4)
    assert sorted(clusters[rows]) == [0, 1, 2, 3]


@pytest.mark.parametrize("sign", [1, -1])
def test_answers_move_the_next_choices(sign):
    """Rows at the threshold that were all positive put the true threshold lower, and the reverse."""
    margins = np.concatenate([np.zeros(10), np.linspace(-4, 4, 81)])
    vectors, signs = np.random.default_rng(0).standard_normal((91, 500)), sign * (np.arange(91) < 10)
    assert sign * margins[choose_rows(margins, vectors, signs, signs == 0, 5)].mean() < -0.8


def test_sketches_keep_cosines():
    vectors = samples.vectors(5, 9000) / 100
    sketches = sketch_vectors(vectors)
    assert sketches.shape == (5, 2048)
    np.testing.assert_allclose(sketches @ sketches.T, vectors @ vectors.T, atol=0.15)
