"""Splits for a source that has none: a fifth of the rows is held out. Once a row has a split, it keeps it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pcs_dask.arrays import Digests, Ints, Mask
from pcs_dask.columns import Strings, fill_blanks, index_in, is_blank, is_equal, make_blanks, put, strings, take
from pcs_dask.digests import digest_each
from pcs_dask.engine.reading import make_readable
from pcs_dask.engine.selection import Selection
from pcs_dask.engine.session import Session
from pcs_dask.labels.model import Labels
from pcs_dask.rows import TASK_WORK_BYTES, Rows, iterate_runs
from pcs_dask.sources.overlays import SplitOverlay
from pcs_dask.sources.source import Source
from pcs_dask.stages.labelled_rows import LabelledRows, get_file_splits
from pcs_dask.storage.run_directory import SplitTable

HELD_OUT_EVERY = 5


def apply_split_table(source: Source, table: SplitTable) -> Source:
    return source.with_overlay(SplitOverlay(table.ids, table.splits, table.former_ids)) if len(table) else source


def assign_splits(
    labelled: LabelledRows, files: Sequence[Labels], table: SplitTable, session: Session, holds_out: bool
) -> tuple[LabelledRows, SplitTable]:
    """Give rows the splits that the files name or, if `holds_out`, new ones. Return them, and `table` with the news."""
    before, matrix = labelled.selection, labelled.labels.matrix
    after = _adopt_file_splits(before, get_file_splits(before, files), session)
    if holds_out:
        after = hold_out(
            after, matrix.labelled_mask & ~labelled.answer_mask, matrix.get_rarest_concepts(), table, session
        )
    return replace(labelled, selection=after), record_splits(table, before, after)


def _adopt_file_splits(selection: Selection, file_splits: Strings, session: Session) -> Selection:
    splits = selection.catalog.splits
    if count := int((~is_blank(splits) & ~is_blank(file_splits) & ~is_equal(splits, file_splits)).sum()):
        session.reporter.warn(
            f"{count:,} rows keep the split that they were first given; to change splits, use a new directory"
        )
    return Selection(selection.source, replace(selection.catalog, splits=fill_blanks(splits, file_splits)))


def hold_out(selection: Selection, eligible_mask: Mask, strata: Ints, table: SplitTable, session: Session) -> Selection:
    """Assign a fifth of each stratum's eligible rows without a split to `test`, and the others to `train`.

    Rows of equal content share a split, also with the rows in `table`: a copy in both would inflate the score.
    """
    catalog = selection.catalog
    has_split = ~is_blank(catalog.splits)
    if not len(fresh := np.flatnonzero(eligible_mask & ~has_split)):
        return selection
    catalog = catalog.put(fresh, content_hashes=_read_content_hashes(selection[fresh], session))
    known = SplitTable.concatenate([table, _to_table(Selection(selection.source, catalog)[has_split])])
    known = known[~is_blank(known.splits)]
    copies = _find_first(catalog.content_hashes[fresh], known.content_hashes)
    splits = put(make_blanks(len(fresh)), np.flatnonzero(copies >= 0), take(known.splits, copies[copies >= 0]))
    novel = fresh[copies < 0]
    _, firsts, groups = np.unique(catalog.content_hashes[novel], return_index=True, return_inverse=True)
    is_test = _choose_test_rows(catalog.get_ids(novel[firsts]), strata[novel[firsts]], strata[has_split])[groups]
    splits = put(splits, np.flatnonzero(copies < 0), take(strings(["train", "test"]), is_test.astype(np.intp)))
    if len(novel):
        session.reporter.note(
            f"the source has no splits, so a fifth is held out for testing: {is_test.sum():,} of {len(novel):,} rows"
        )
    return Selection(selection.source, catalog.put(fresh, splits=splits))


def record_splits(table: SplitTable, before: Selection, after: Selection) -> SplitTable:
    """Add the rows that got a split, or a new id. Return `table` itself if there are none."""
    catalog = after.catalog
    is_news = (is_blank(before.catalog.splits) & ~is_blank(catalog.splits)) | ~is_blank(catalog.former_ids)
    entries = _to_table(after[is_news])
    indices = index_in(entries.ids, table.ids)
    known = table[indices[indices >= 0]]
    is_same = np.zeros(len(entries), bool)
    is_same[indices >= 0] = is_equal(known.splits, entries[indices >= 0].splits) & ~(
        is_blank(known.former_ids) & ~is_blank(entries[indices >= 0].former_ids)
    )
    if is_same.all():
        return table
    kept = np.delete(np.arange(len(table)), indices[~is_same & (indices >= 0)])
    return SplitTable.concatenate([table[kept], entries[~is_same]])


def _to_table(selection: Selection) -> SplitTable:
    catalog = selection.catalog
    return SplitTable(
        ids=catalog.ids, splits=catalog.splits, former_ids=catalog.former_ids, content_hashes=catalog.content_hashes
    )


def _choose_test_rows(ids: list[str], strata: Ints, assigned_strata: Ints) -> Mask:
    """Take every fifth row of each stratum, in the order of their ids' hashes, counting on from the assigned ones."""
    order, is_test = np.lexsort((digest_each(name.encode() for name in ids), strata)), np.zeros(len(ids), bool)
    assigned_counts = np.bincount(assigned_strata + 1, minlength=strata.max(initial=0) + 2)
    for run in iterate_runs(strata[order]):
        ranks = assigned_counts[strata[order[run.start]] + 1] + np.arange(run.stop - run.start)
        is_test[order[run]] = ranks % HELD_OUT_EVERY == HELD_OUT_EVERY // 2
    return is_test


def _read_content_hashes(selection: Selection, session: Session) -> Digests:
    catalog = selection.catalog
    if catalog.content_hashes.all():
        return catalog.content_hashes
    if session.options.dry_run:
        return catalog.positions.astype(np.uint64) + 1  # A dry run reads no row, so it takes all for distinct.
    rows = make_readable(selection.source, catalog.positions, session).get_rows(catalog)
    executor = session.executor(4 * rows.width * len(rows), selection.source.location)
    parts = rows.split_into_parts(TASK_WORK_BYTES * (64 if selection.source.holds_images else 1))
    with executor.track_progress("hash contents", parts) as tracked:
        return np.concatenate(list(executor.map("hash-contents", Rows.hash_contents, tracked)))


def _find_first(values: Digests, among: Digests) -> Ints:
    """Return the index of each value's first occurrence in `among`, or -1."""
    unique, firsts = np.unique(among, return_index=True)
    indices = np.searchsorted(unique, values)
    return np.where(np.append(unique, np.uint64(0))[indices] == values, np.append(firsts, -1)[indices], -1)
