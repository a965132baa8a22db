"""Merging label files whose rows are aligned. Later files correct earlier ones."""

from collections.abc import Sequence

import numpy as np

from pcs_dask.arrays import Array, Ints, Mask
from pcs_dask.labels.matrix import POSITIVE, UNKNOWN, LabelMatrix
from pcs_dask.labels.model import LabelKind, Labels, merge_spellings, validate_concept_count
from pcs_dask.progress import Reporter
from pcs_dask.text import format_truncated_list

CONFLICT = 2
"""A cell's value, while repeated rows are merged, once it has been both positive and negative."""


def merge_aligned(files: Sequence[Labels], matrices: Sequence[LabelMatrix], reporter: Reporter) -> Labels:
    """`matrices` hold each file's own concepts, all over the same rows."""
    concepts, column_of = merge_spellings(concept for file in files for concept in file.concepts)
    origin = ", ".join(file.origin for file in files)
    validate_concept_count(origin, len(concepts))
    state = _MergeState(len(matrices[0]), concepts, reporter)
    for file, matrix in zip(files, matrices, strict=True):
        file_columns = np.full(len(concepts), -1)
        file_columns[[column_of[concept] for concept in file.concepts]] = np.arange(len(file.concepts))
        state.add_file(file, matrix.take_concepts(file_columns), file_columns >= 0)
    kind = LabelKind.INDICATORS if state.has_whole_rows else LabelKind.PAIRS
    return Labels(origin, None, concepts, state.matrix, kind=kind, complete_mask=state.complete_mask)


def merge_repeated_rows(rows: Ints, matrix: LabelMatrix, kind: LabelKind) -> tuple[Ints, LabelMatrix, Ints]:
    """Merge the labels of ids that match one row. Complete lists add up; other labels must agree.

    Returns the distinct rows, their labels, and those of them that had contradictory labels.
    """
    if np.bincount(rows).max(initial=0) <= 1:
        return rows, matrix, rows[:0]
    order = np.argsort(rows, kind="stable")
    rows, matrix = rows[order], matrix[order]
    while (has_next := np.append(rows[1:] == rows[:-1], False)).any():  # Each pass halves every group.
        kept = np.flatnonzero((np.arange(len(rows)) - np.searchsorted(rows, rows)) % 2 == 0)
        partners = matrix.take_rows(np.where(has_next[kept], kept + 1, -1))
        rows, matrix = rows[kept], matrix[kept].combine(partners, _mark_conflicts)
    resolved = POSITIVE if kind.is_complete else UNKNOWN
    conflicting = rows[:0] if kind.is_complete else rows[matrix.count_by_row(CONFLICT) > 0]
    return rows, matrix.combine(matrix, lambda signs, _: np.where(signs == CONFLICT, resolved, signs)), conflicting


class _MergeState:
    """The labels of the files so far, and what they imply for the next file."""

    def __init__(self, row_count: int, concepts: list[str], reporter: Reporter) -> None:
        self._concepts, self._reporter = concepts, reporter
        self._known_concepts = np.zeros(len(concepts), bool)
        self._list_concepts = np.zeros(len(concepts), bool)
        """The concepts of the complete lists."""
        self._listed_rows = np.zeros(row_count, bool)
        """Rows that have a complete list."""
        self._is_multi_label = False
        self.has_whole_rows = False
        """Some file was not a table of pairs."""
        self.complete_mask = np.zeros(row_count, bool)
        self.matrix = LabelMatrix.from_constant_rows(self._listed_rows, self._known_concepts)

    def add_file(self, file: Labels, given: LabelMatrix, concept_mask: Mask) -> None:
        given_mask, positive_counts = given.labelled_mask, given.count_by_row(POSITIVE)
        is_multi_label = bool((positive_counts[given_mask] != 1).any())
        if file.kind.is_complete:
            self._extend_lists(file, concept_mask, given_mask)
            listed = given_mask & ~self._get_additive_mask(file, is_multi_label)
            given = self._complete_lists(given, listed, concept_mask)
            self._listed_rows |= listed
        earlier = self.matrix
        self.matrix = earlier.combine(given, _override) if self._known_concepts.any() else given
        self._known_concepts |= concept_mask
        if file.kind is LabelKind.PAIRS:
            self.complete_mask &= self.matrix.count_by_row(POSITIVE) == earlier.count_by_row(POSITIVE)
        else:
            self.complete_mask |= given_mask
            self._is_multi_label |= is_multi_label
            self.has_whole_rows = True

    def _get_additive_mask(self, file: Labels, is_multi_label: bool) -> Mask:
        """Return the rows for which the file's labels are additions, and not complete lists."""
        if file.kind is LabelKind.TAG_LISTS or (self.has_whole_rows and not self._is_multi_label):
            return np.zeros(len(self.matrix), bool)
        # A file that repeats ids lists the tags of new rows in full; one with a label each cannot.
        return self.matrix.labelled_mask | (self._is_multi_label and not is_multi_label)

    def _complete_lists(self, given: LabelMatrix, listed: Mask, concept_mask: Mask) -> LabelMatrix:
        """Make the `listed` rows negative for the concepts of earlier files, and keep only the others' positives."""
        if not self._known_concepts.any():
            return given
        others = LabelMatrix.from_constant_rows(listed, self._known_concepts & ~concept_mask)
        additive = LabelMatrix.from_constant_rows(~listed, concept_mask)
        given = given.combine(additive, lambda signs, mask: np.where(mask, np.maximum(signs, UNKNOWN), signs))
        return others.combine(given, _override)

    def _extend_lists(self, file: Labels, concept_mask: Mask, given_mask: Mask) -> None:
        """Make earlier complete lists negative for this list's concepts, as if all lists were one file."""
        added = concept_mask & ~self._list_concepts
        self._list_concepts |= concept_mask
        if not (self._listed_rows.any() and added.any()):
            return
        self.matrix = LabelMatrix.from_constant_rows(self._listed_rows, added).combine(self.matrix, _override)
        names = [self._concepts[column] for column in np.flatnonzero(added & ~self._known_concepts)]
        if names and (row_count := int((self._listed_rows & ~given_mask).sum())):
            self._reporter.warn(
                f"{file.origin} adds {format_truncated_list(names, len(names))}, so {row_count:,} rows with complete "
                "labels in earlier files become negative for that. An id,concept,value table leaves them unknown"
            )


def _override(earlier: Array, later: Array) -> Array:
    return np.where(later == UNKNOWN, earlier, later)


def _mark_conflicts(first: Array, second: Array) -> Array:
    return np.where(
        (first == UNKNOWN) | (second == UNKNOWN), first + second, np.where(first == second, first, CONFLICT)
    )
