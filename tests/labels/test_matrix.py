"""The sparse label matrix and the id filter agree with dense arrays and with matching on all rows."""

import pickle

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from pcs_dask.columns import strings
from pcs_dask.labels.joining import Candidates, IdFilter, get_splits, join_labels
from pcs_dask.labels.matching import match_ids
from pcs_dask.labels.matrix import LabelMatrix
from pcs_dask.labels.model import LabelKind, Labels
from pcs_dask.progress import Reporter

PATHS = st.builds(
    lambda names, suffix: "/".join(names) + suffix,
    st.lists(st.sampled_from(["a", "A", "b", "É", "05", "5"]), min_size=1, max_size=3),
    st.sampled_from(["", ".jpg", ".PNG"]),
)


def make_classes(ids, concepts, splits=None):
    return Labels.from_cells("labels.csv", ids, concepts, 1, splits or {}, LabelKind.CLASSES)


@settings(max_examples=60)
@given(arrays(np.int8, array_shapes(min_dims=2, max_dims=2, min_side=0), elements=st.integers(-1, 1)), st.data())
def test_matrix_operations_equal_those_of_a_dense_array(dense, data):
    matrix = pickle.loads(pickle.dumps(LabelMatrix.from_arrays(LabelMatrix.from_dense(dense).to_arrays())))
    rows, columns = (data.draw(st.lists(st.integers(-1, size - 1), max_size=6)) for size in dense.shape)
    expected = np.pad(dense, (0, 1))[rows][:, columns]
    assert np.array_equal(matrix.take_rows(rows).take_concepts(columns).to_dense(), expected)
    assert np.array_equal(matrix[matrix.labelled_mask].to_dense(), dense[dense.any(axis=1)])
    assert np.array_equal(matrix.combine(matrix[::-1], np.minimum).to_dense(), np.minimum(dense, dense[::-1]))
    for sign in (-1, 0, 1):
        assert np.array_equal(matrix.count_by_row(sign), (dense == sign).sum(axis=1))
        assert np.array_equal(matrix.count_by_concept(sign), (dense == sign).sum(axis=0))
    counts = (dense == 1).sum(axis=0)
    rarest = [min(np.flatnonzero(row == 1)[::-1], key=counts.__getitem__, default=-1) for row in dense]
    assert matrix.get_rarest_concepts().tolist() == rarest
    concepts = list("abcdefgh"[: dense.shape[1]])
    hashes = matrix.hash_rows(concepts)
    widened = LabelMatrix.from_dense(np.pad(dense[:, ::-1], ((0, 0), (0, 3))))
    assert np.array_equal(widened.hash_rows([*concepts[::-1], *"xyz"]), hashes)
    assert np.array_equal(hashes != 0, dense.any(axis=1))
    assert len(set(hashes)) == len(set(map(tuple, dense)))


def test_memory_does_not_grow_with_rows_times_concepts():
    labels = make_classes([str(row) for row in range(50_000)], [f"c{row % 10_000}" for row in range(50_000)])
    assert labels.matrix.shape == (50_000, 10_000)
    assert sum(array.nbytes for array in labels.matrix.to_arrays().values()) < 1_000_000


@settings(max_examples=100)
@given(requested=st.lists(PATHS, min_size=1, max_size=3), ids=st.lists(PATHS, min_size=1, max_size=8, unique=True))
def test_filter_keeps_every_row_that_decides_a_match(requested, ids):
    def get_matches(names):
        rows = match_ids(strings(requested), strings(names), np.ones(len(names), bool))
        return [names[row] if row >= 0 else row for row in rows]

    mask = IdFilter.from_files([make_classes(requested, ["cat"] * len(requested))])(strings(ids))
    assert get_matches([name for name, is_kept in zip(ids, mask, strict=True) if is_kept]) == get_matches(ids)


def test_filter_drops_rows_that_share_only_a_file_name():
    id_filter = IdFilter.from_files([make_classes(["case7/scan.png"], ["cat"], {"case9000/scan": "test"})])
    ids = [*(f"all/case{row}/scan.png" for row in range(20_000)), "a.png\nCase7/scan.png", ""]
    assert np.flatnonzero(id_filter(strings(ids))).tolist() == [7, 9000, 20_000]


def test_labels_and_splits_follow_a_renamed_row():
    labels = make_classes(["old/a.jpg", "b", "c.jpg"], ["cat", "dog", "cat"], {"old/a.jpg": "test"})
    ids, former_ids = (
        ["a.jpg", "new/x.jpg", "y.jpg", "b.jpg", "c.jpg"],
        ["", "z.jpg\nold/a.jpg", "b.jpg\nc.jpg", "", ""],
    )
    valid_mask = np.array([True, True, True, False, True])
    candidates = Candidates("photos", strings(ids), valid_mask, strings(former_ids), False, 5, 0, 0, ids[:2], True)
    assert join_labels([labels], candidates, Reporter()).values.tolist() == [[0, 0], [1, -1], [-1, 1], [0, 0], [1, -1]]
    assert get_splits([labels], candidates).to_pylist() == ["", "test", "", "", ""]
