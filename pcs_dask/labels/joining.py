"""Joining label files to the rows of a source."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc

from pcs_dask.arrays import Ints, Mask
from pcs_dask.columns import Strings, index_in, make_blanks, strings, take, to_numpy
from pcs_dask.errors import InputError
from pcs_dask.labels.id_filter import IdFilter
from pcs_dask.labels.matching import AMBIGUOUS, UNMATCHED, match_ids
from pcs_dask.labels.matrix import NEGATIVE, POSITIVE, LabelMatrix
from pcs_dask.labels.merging import merge_aligned, merge_repeated_rows
from pcs_dask.labels.model import LabelKind, Labels
from pcs_dask.progress import Reporter
from pcs_dask.sources.directory_names import unify_splits
from pcs_dask.sources.vectors.matrix import get_transpose_advice
from pcs_dask.text import format_truncated_list

__all__ = ["Candidates", "IdFilter", "find_rows", "get_splits", "join_labels", "merge_label_files"]


@dataclass(frozen=True)
class Candidates:
    """The rows of a source that pass an `IdFilter`, and what messages need to know about the whole source."""

    source_name: str
    ids: Strings
    valid_mask: Mask
    former_ids: Strings
    """For each row, the ids that it had before it was renamed, joined by newlines."""
    numbered: bool
    """The ids are only row numbers."""
    row_count: int
    """Of the whole source."""
    waiting_count: int
    """Trailing rows that their producer has not written yet."""
    width: int
    example_ids: list[str]
    in_natural_order: bool
    """The row numbers follow the order of the source's parts."""


def join_labels(files: Sequence[Labels], candidates: Candidates, reporter: Reporter) -> Labels:
    """Return one row of labels for each candidate, and report how they were read. Later files correct earlier ones."""
    matrices = [_align_file(file, candidates, index > 0, reporter) for index, file in enumerate(files)]
    if not (labels := merge_aligned(files, matrices, reporter)).concepts:
        raise InputError(
            f"{labels.origin} has no concepts. Pass --labels again for the file or directory that has them."
        )
    _report_summary(files, labels, reporter)
    return labels


def get_splits(files: Sequence[Labels], candidates: Candidates) -> Strings:
    """Return each candidate's split in the last file that gives it one, or an empty string."""
    names = unify_splits(split for file in files for split in set(file.splits.values()))
    code_of = {name: code for code, name in enumerate(names, 1)}
    codes = np.zeros(len(candidates.ids), np.intp)
    for file in (file for file in files if file.splits):
        rows = find_rows(list(file.splits), candidates, file.has_numeric_ids)
        codes[rows[rows >= 0]] = np.fromiter(map(code_of.__getitem__, file.splits.values()), np.intp)[rows >= 0]
    return take(strings(["", *names.values()]), codes)


def merge_label_files(files: Sequence[Labels], reporter: Reporter) -> Labels:
    """Merge files as `join_labels` does, with their own ids as the rows. An id keeps its first spelling."""
    if len(files) == 1:
        return files[0]
    by_order = [file for file in files if file.ids is None]
    if len({len(file.matrix) for file in by_order}) > 1:
        sizes = ", ".join(f"{file.origin} has {len(file.matrix):,} rows" for file in by_order)
        raise InputError(f"{sizes}. Labels without ids merge by order, so the counts must be equal.")
    ids = list(map(str, range(len(by_order[0].matrix)))) if by_order else []
    for file in files if not by_order else ():
        names = list(dict.fromkeys([*(file.ids or ()), *file.splits]))
        rows = match_ids(strings(names), strings(ids), np.ones(len(ids), bool), file.has_numeric_ids)
        ids += [names[index] for index in np.flatnonzero(rows == UNMATCHED)]
    count = len(ids)
    rows_so_far = Candidates(
        files[0].origin,
        strings(ids),
        np.ones(count, bool),
        make_blanks(count),
        bool(by_order),
        count,
        0,
        0,
        ids[:2],
        True,
    )
    splits = {name: split for name, split in zip(ids, get_splits(files, rows_so_far).to_pylist(), strict=True) if split}
    conflicts = [name for file in files for name in file.conflicts]
    labels = join_labels(files, rows_so_far, reporter)
    return replace(labels, ids=None if by_order else ids, splits=splits, conflicts=conflicts)


def _align_file(file: Labels, candidates: Candidates, is_correction: bool, reporter: Reporter) -> LabelMatrix:
    """Return the file's labels with one row for each candidate."""
    if (ids := file.ids) is None:
        return _align_by_order(file, candidates)
    if candidates.numbered and ids:
        _validate_row_numbers(file, ids, candidates, is_correction or file.kind is LabelKind.PAIRS, reporter)
    rows = find_rows(ids, candidates, file.has_numeric_ids)
    # Review answers outlive their rows, and must not stop a run once all of those are removed.
    _validate_matches(file, ids, rows, candidates, is_correction and file.kind is LabelKind.PAIRS, reporter)
    matched = np.flatnonzero(rows >= 0)
    rows, matrix, conflicting = merge_repeated_rows(rows[matched], file.matrix[matched], file.kind)
    if names := [*file.conflicts, *take(candidates.ids, conflicting).to_pylist()]:
        listed = format_truncated_list(names, len(names))
        reporter.warn(f"{len(names):,} ids in {file.origin} have conflicting labels, left unknown: {listed}")
    indices = np.full(len(candidates.ids), -1)
    indices[rows] = np.arange(len(rows))
    return matrix.take_rows(indices)


def _align_by_order(file: Labels, candidates: Candidates) -> LabelMatrix:
    source, count, label_count = candidates.source_name, candidates.row_count, len(file.matrix)
    if not candidates.numbered:
        raise InputError(f"{file.origin} has no ids, but the rows of {source} do. Add an id column to the labels.")
    if not count <= label_count <= count + candidates.waiting_count:
        raise InputError(
            f"{file.origin} has {label_count:,} rows and {source} has {count:,}. "
            "Labels without ids join by order, so the counts must be equal."
            f"{get_transpose_advice(label_count, count, candidates.width)}"
        )
    indices = index_in(candidates.ids, strings(list(map(str, range(count)))))
    if not candidates.in_natural_order or (indices >= 0).sum() < count:
        raise InputError(
            f"{file.origin} has no ids, and the rows of {source} are not numbered in the order of its parts, since a "
            "part was added or removed before the last. Add an id column of row numbers, or use a new output."
        )
    return file.matrix.take_rows(indices)


def find_rows(ids: list[str], candidates: Candidates, ignore_zeros: bool) -> Ints:
    """Return each id's row, UNMATCHED or AMBIGUOUS."""
    requested = strings(ids)
    if candidates.numbered:
        return index_in(requested, candidates.ids)
    rows = match_ids(requested, candidates.ids, candidates.valid_mask, ignore_zeros)
    renamed = np.flatnonzero((to_numpy(pc.binary_length(candidates.former_ids)) > 0) & candidates.valid_mask)
    if not len(renamed):
        return rows
    lines = pc.split_pattern(take(candidates.former_ids, renamed), "\n")
    former_ids, former_rows = lines.flatten(), renamed[to_numpy(pc.list_parent_indices(lines))]
    matches = match_ids(requested, former_ids, np.ones(len(former_ids), bool), ignore_zeros)
    is_valid = np.append(candidates.valid_mask, [False, False])[rows]  # UNMATCHED and AMBIGUOUS index the end.
    # An exact former id is a better match than a loose current one.
    is_better = (index_in(requested, former_ids) >= 0) & (index_in(requested, candidates.ids) < 0)
    moved = (matches >= 0) & (is_better | (~is_valid & (rows != AMBIGUOUS)))
    rows[moved] = former_rows[matches[moved]]
    return rows


def _validate_row_numbers(
    file: Labels, ids: list[str], candidates: Candidates, may_be_subset: bool, reporter: Reporter
) -> None:
    source, count = candidates.source_name, candidates.row_count
    if advice := get_transpose_advice(len(ids), count, candidates.width):
        reporter.warn(f"{file.origin} has {len(ids):,} ids, and {source} has {count:,} rows.{advice}")
    if "0" in ids:
        return
    # Without row 0, the numbers may count from 1, or be ids of something else.
    if not may_be_subset or len(ids) >= count or not all(map(str.isdecimal, ids)):
        raise InputError(
            f"{file.origin} labels by id ({format_truncated_list(ids, len(ids), 2)}), but {source} has no ids. "
            "Give them with --ids FILE, or use row numbers from 0 as ids."
        )


def _validate_matches(
    file: Labels, ids: list[str], rows: Ints, candidates: Candidates, may_match_none: bool, reporter: Reporter
) -> None:
    source = candidates.source_name
    if names := [ids[index] for index in np.flatnonzero(rows == AMBIGUOUS)]:
        raise InputError(
            f"{len(names):,} ids in {file.origin} fit more than one row of {source}: "
            f"{format_truncated_list(names, len(names))}. Write them with their directory and extension."
        )
    if not (names := [ids[index] for index in np.flatnonzero(rows == UNMATCHED)]):
        return
    cause = _explain_missing_zeros(names, candidates)
    if len(names) == len(ids) and not may_match_none:
        raise InputError(
            f"none of the {len(ids):,} ids in {file.origin} ({format_truncated_list(ids, len(ids), 2)}) matches a row "
            f"of {source} ({format_truncated_list(candidates.example_ids, candidates.row_count, 2)}).{cause}"
        )
    listed = format_truncated_list(names, len(names))
    reporter.warn(f"{len(names):,} ids in {file.origin} match no row: {listed}{cause and '.'}{cause}")


def _explain_missing_zeros(unmatched_ids: list[str], candidates: Candidates) -> str:
    numbers = [name for name in unmatched_ids[:100] if name.isdecimal()]
    for name, row in zip(numbers, find_rows(numbers, candidates, True).tolist() if numbers else (), strict=True):
        if row >= 0:
            return f" {name} looks like {candidates.ids[row].as_py()} without its leading zeros. Save the ids as text."
    return ""


def _report_summary(files: Sequence[Labels], labels: Labels, reporter: Reporter) -> None:
    concept_count, row_count = len(labels.concepts), int(labels.matrix.labelled_mask.sum())
    listed = format_truncated_list(labels.concepts, concept_count, 25)
    reporter.note(f"{concept_count:,} concepts in {labels.origin}: {listed}")
    for file in (file for file in files if file.description):
        reporter.note(f"read {file.origin} as {file.description}")
    positive, negative = (int(labels.matrix.count_by_concept(sign).sum()) for sign in (POSITIVE, NEGATIVE))
    unknown = row_count * concept_count - positive - negative
    reporter.note(f"{row_count:,} labelled rows: {positive:,} positive, {negative:,} negative, {unknown:,} unknown")
