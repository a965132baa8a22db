"""How new labels differ from a model's stored ones, and whether that looks like a broken file.

docs/nightly.md states the limits.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pcs_dask.arrays import Ints, Mask
from pcs_dask.labels.matrix import NEGATIVE, POSITIVE, UNKNOWN, LabelMatrix
from pcs_dask.labels.model import fold
from pcs_dask.text import format_truncated_list

MAX_LOST_SHARE, FREE_LOST_ROWS = 0.05, 3
MAX_FLIPPED_SHARE = 0.3
"""Of a concept's positives, or of its negatives."""
CORRECTION_RATE, SIGNIFICANCE = 0.05, 1e-3
"""Flips are allowed while corrections at this rate would give as many with at least this probability."""
MIN_RENAME_OVERLAP = 0.7


@dataclass(frozen=True)
class LabelChanges:
    added_rows: int = 0
    changed_rows: int = 0
    lost_rows: int = 0
    """Rows that are still in the source, and have no labels any more."""
    added_concepts: list[str] = field(default_factory=list)
    lost_concepts: list[str] = field(default_factory=list)
    renamed_concepts: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    reviewed_rows: int = 0
    """Of the added, changed and lost rows, those that have or had review answers."""


def compare_labels(
    old: LabelMatrix,
    old_concepts: list[str],
    new: LabelMatrix,
    new_concepts: list[str],
    allow_removals: bool,
    reviewed_mask: Mask,
) -> LabelChanges:
    """Both matrices have the same rows: those that the source has now.

    The rows of `reviewed_mask` were answered or undone one by one, so their changes are no sign of a broken file.
    """
    was_labelled, is_labelled = old.labelled_mask, new.labelled_mask
    common = was_labelled & is_labelled
    before, columns = old[common], match_concepts(old[common], old_concepts, new[common], new_concepts)
    after = new[common].take_concepts(columns)
    # A concept whose rows have all left the source goes with them, if the user allowed their removal.
    is_lost = (columns < 0) & ((old.count_by_concept(POSITIVE) > 0) | (not allow_removals))
    is_lost &= _mark_known_concepts(old[~reviewed_mask]) | ~_mark_known_concepts(old[reviewed_mask])
    lost_concepts, lost_mask = [old_concepts[column] for column in np.flatnonzero(is_lost)], was_labelled & ~is_labelled
    lost_rows, is_checked = int((lost_mask & ~reviewed_mask).sum()), ~reviewed_mask[common]
    problems = []
    if lost_concepts:
        problems.append(f"{len(lost_concepts):,} of {len(old_concepts):,} concepts are gone ({_list(lost_concepts)})")
    if lost_rows > max(FREE_LOST_ROWS, MAX_LOST_SHARE * was_labelled.sum()):
        problems.append(f"{lost_rows:,} of {was_labelled.sum():,} labelled rows lost their labels")
    if flips := _describe_flips(before[is_checked], after[is_checked], old_concepts, columns >= 0):
        problems.append(f"the labels of {len(flips):,} concepts changed too much: {_list(flips)}")
    pairs = [
        (old_concepts[index], new_concepts[column]) for index, column in enumerate(columns.tolist()) if column >= 0
    ]
    return LabelChanges(
        added_rows=int((is_labelled & ~was_labelled).sum()),
        changed_rows=int((before.hash_rows(old_concepts) != after.hash_rows(old_concepts)).sum()),
        lost_rows=int(lost_mask.sum()),
        added_concepts=[new_concepts[column] for column in np.setdiff1d(np.arange(len(new_concepts)), columns)],
        lost_concepts=[old_concepts[column] for column in np.flatnonzero(columns < 0)],
        renamed_concepts={was: name for was, name in pairs if fold(was) != fold(name)},
        problems=problems,
        reviewed_rows=int(
            (old[reviewed_mask].hash_rows(old_concepts) != new[reviewed_mask].hash_rows(new_concepts)).sum()
        ),
    )


def match_concepts(old: LabelMatrix, old_concepts: list[str], new: LabelMatrix, new_concepts: list[str]) -> Ints:
    """Return each old concept's new column, or -1. A new name on nearly the same positives is a rename."""
    columns = find_concepts(old_concepts, new_concepts)
    vanished, unclaimed = np.flatnonzero(columns < 0), np.setdiff1d(np.arange(len(new_concepts)), columns)
    if len(vanished) and len(unclaimed):
        first, second = _to_sparse_positives(old)[:, vanished], _to_sparse_positives(new)[:, unclaimed]
        shared = (first.T @ second).tocoo()
        overlaps = 2 * shared.data / (first.sum(axis=0)[shared.row] + second.sum(axis=0)[shared.col])
        for pair in np.argsort(-overlaps)[: np.count_nonzero(overlaps >= MIN_RENAME_OVERLAP)]:
            if columns[vanished[shared.row[pair]]] < 0 and unclaimed[shared.col[pair]] not in columns:
                columns[vanished[shared.row[pair]]] = unclaimed[shared.col[pair]]
    return columns


def find_concepts(requested: list[str], among: list[str]) -> Ints:
    column_of = {fold(concept): column for column, concept in enumerate(among)}
    return np.array([column_of.get(fold(concept), -1) for concept in requested], np.intp)


def _mark_known_concepts(matrix: LabelMatrix) -> Mask:
    return np.asarray(matrix.count_by_concept(UNKNOWN) < len(matrix))


def _describe_flips(before: LabelMatrix, after: LabelMatrix, concepts: list[str], is_kept: np.ndarray) -> list[str]:
    unchanged = before.combine(after, lambda first, second: np.where(first == second, first, UNKNOWN))
    descriptions: dict[int, str] = {}
    for sign, word in ((POSITIVE, "positives"), (NEGATIVE, "negatives")):
        totals = before.count_by_concept(sign)
        flipped = totals - unchanged.count_by_concept(sign)
        for column in np.flatnonzero(is_kept & (flipped > 0) & (flipped >= MAX_FLIPPED_SHARE * totals)).tolist():
            if _get_binomial_tail(int(flipped[column]), int(totals[column])) < SIGNIFICANCE:
                descriptions.setdefault(
                    column, f"{concepts[column]} lost {flipped[column]:,} of {totals[column]:,} {word}"
                )
    return list(descriptions.values())


def _get_binomial_tail(count: int, total: int) -> float:
    """P(at least `count` of `total`) at CORRECTION_RATE. Beyond 100 trials it is negligible at MAX_FLIPPED_SHARE."""
    terms = range(count, total + 1) if total <= 100 else ()
    return sum(math.comb(total, k) * CORRECTION_RATE**k * (1 - CORRECTION_RATE) ** (total - k) for k in terms)


def _to_sparse_positives(matrix: LabelMatrix) -> Any:
    from scipy.sparse import csr_array

    return csr_array(((matrix.signs == POSITIVE).astype(np.int64), matrix.columns, matrix.offsets), shape=matrix.shape)


def _list(names: list[str]) -> str:
    return format_truncated_list(names, len(names))
