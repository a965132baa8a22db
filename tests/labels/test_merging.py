"""Later label files correct earlier ones, and change nothing that they do not state."""

from pathlib import Path

import numpy as np
import pytest

import samples
from pcs_dask.labels.files import read_label_files
from pcs_dask.labels.joining import merge_label_files
from pcs_dask.options.labels import LabelOptions
from pcs_dask.progress import Reporter

MULTI_LABEL = "id,tags\na.jpg,person;dog\nb.jpg,horse\n"
SINGLE_LABEL = "id,label\na.jpg,dog\nb.jpg,horse\n"


@pytest.fixture
def merge(tmp_path):
    def merge_contents(*contents, **options):
        paths = [tmp_path / f"{index}.csv" for index in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_text(content)
        files = read_label_files(LabelOptions(labels=list(map(str, paths)), **options), None, Reporter())
        return merge_label_files(files, Reporter())

    return merge_contents


def test_a_correction_only_adds_a_label_to_multi_label_data(merge):
    labels = merge(MULTI_LABEL, "id,label\na,horse\nc.jpg,dog\n")
    assert (labels.ids, labels.concepts) == (["a.jpg", "b.jpg", "c.jpg"], ["dog", "horse", "person"])
    assert labels.values.tolist() == [[1, 1, 1], [-1, 1, -1], [1, 0, 0]]
    assert merge(MULTI_LABEL, "id,tags\na.jpg,horse\n").values[0].tolist() == [-1, 1, -1]


def test_a_correction_replaces_the_class_of_single_label_data(merge):
    assert merge(SINGLE_LABEL, "id,label\na.jpg,horse\n").values.tolist() == [[-1, 1], [-1, 1]]


def test_a_new_concept_reports_the_rows_that_become_negative(merge, caplog):
    assert merge(MULTI_LABEL, "id,tags\nc.jpg,zebra\n").values[:, -1].tolist() == [-1, -1, 1]
    assert "adds zebra, so 2 rows" in caplog.text


def test_a_table_of_pairs_changes_only_its_pairs(merge):
    answers = "id,concept,value\na.jpg,horse,1\nc.jpg,dog,0\nc.jpg,zebra,1\n"
    labels = merge(SINGLE_LABEL, answers)
    assert labels.values.tolist() == [[1, 1, 0], [-1, 1, 0], [-1, 0, 1]]
    assert labels.is_single_label
    assert not merge("id,concept,value\na,dog,1\na,horse,0\nb,dog,0\nb,horse,1\n").is_single_label
    assert merge(SINGLE_LABEL, "id,concept,value\n").values.tolist() == [[1, -1], [-1, 1]]


def test_column_options_describe_the_first_file_and_splits_may_come_apart(merge):
    first, splits = "scan,finding,verified\na,rash,1\nb,mole,0\n", "id,split\na,train\nb,test\n"
    labels = merge(first, "id,label\na,mole\n", splits, id_column="scan", label_column="finding")
    assert (labels.values.tolist(), labels.splits) == ([[1, -1], [1, -1]], {"a": "train", "b": "test"})


def test_spellings_of_one_id_merge(merge):
    labels = merge("id,cat,dog\na.jpg,,0\n", "id,cat,dog\nx/a,1,1\ny/a,0,1\nz/a,1,\n")
    assert labels.values.tolist() == [[0, 1]]


def test_a_command_prints_how_the_labels_were_read(cli):
    rows, indicators = samples.concepts()
    np.save("x.npy", rows)
    samples.write_labels("labels.csv", indicators)
    Path("answers.csv").write_text("id,concept,value\n7,zebra,1\n8,zebra,0\n")
    cli(
        "train", "x.npy", "model", "--labels", "labels.csv", "--labels", "answers.csv", "--C", 1, "--negative-value", -1
    )
    positive_count = int((indicators > 0).sum()) + 1
    assert "read labels.csv as a column for each of c0, c1, c2, ids in 'id'" in cli.err
    assert f"120 labelled rows: {positive_count} positive, {362 - positive_count} negative, 118 unknown" in cli.err
