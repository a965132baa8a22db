"""The tasks that write one partition: prepare its index, compute its stale rows, and seal it.

Each is safe to repeat after a crash at any line. A chunk is replaced whole, and its commit record comes after it.
"""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc

from pcs_dask.arrays import Ints
from pcs_dask.columns import fill_blanks, is_equal, to_arrow
from pcs_dask.engine.shuffle import Piece, gather
from pcs_dask.engine.update.changes import NO_CHANGES, Changes, get_lengths, read_index
from pcs_dask.engine.update.chunks import BatchCursor, ChunkWriter, WriteJob, apply_commit
from pcs_dask.rows import iterate_runs
from pcs_dask.sources.source import Source
from pcs_dask.storage.outputs.row_index import STALE, CommitRecord, PartitionEntry, RowIndex


@dataclass(frozen=True)
class PartitionChanges:
    partition: int
    exists: bool
    changed: list[Piece]
    new: list[tuple[int, list[Piece]]]
    """For each source partition that adds rows here, the first output row of all that it adds, and those rows."""


@dataclass(frozen=True)
class PreparedPartition:
    partition: int
    index: RowIndex
    stale: Changes
    offsets: Ints
    """Of the stale rows, within the partition; ascending."""


@dataclass(frozen=True)
class SealedPartition:
    entry: PartitionEntry
    changed_count: int
    removed_count: int


def prepare_partition(work: PartitionChanges, job: WriteJob) -> PreparedPartition:
    """Save the index first, so that after a crash the rows keep their positions and are known to need work."""
    output, start = job.output, work.partition * job.output.header.partition_rows
    index = read_index(output, work.partition, job.invalid_chunks) if work.exists else RowIndex.create_pending(0)
    changes = _gather_changes(work, index, range(start, start + output.header.partition_rows), job.erases)
    offsets = changes.rows - start
    index = RowIndex.concatenate([index, RowIndex.create_pending(max(offsets.max(initial=-1) + 1 - len(index), 0))])
    old = index[offsets]
    is_stale = (changes.versions != old.source_versions) | (job.erases & old.retained_mask)
    is_stale |= output.chunks_hold_ids & ~is_equal(changes.ids, old.ids)
    is_longer = to_arrow(get_lengths(changes.former_ids) > get_lengths(old.former_ids))
    index = index.put(
        offsets,
        ids=changes.ids,
        former_ids=pc.if_else(is_longer, changes.former_ids, old.former_ids),
        splits=fill_blanks(old.splits, changes.splits),  # The first split stays, since steps may be fitted on it.
        source_partitions=changes.source_partitions,
        source_versions=np.where(is_stale, STALE, old.source_versions),
    )
    job.lease.check()
    output.journal.write_index(work.partition, index)
    return PreparedPartition(work.partition, index, changes if is_stale.all() else changes[is_stale], offsets[is_stale])


def split_into_tasks(
    prepared: PreparedPartition, task_rows: int, row_group: int, stored_group: int, job: WriteJob
) -> tuple[list[slice], Ints]:
    """Return runs of the stale rows, and the first position of each of the source's `stored_group`s that they read.

    A run ends with a chunk where `task_rows` allows it, and never inside a row group.
    """
    chunk_rows, stale, count = job.output.header.chunk_rows, prepared.stale, len(prepared.stale)
    chunks, groups = prepared.offsets // chunk_rows, stale.positions // row_group
    cuts = np.arange(task_rows, count, task_rows)
    if task_rows >= chunk_rows:
        cuts = np.searchsorted(chunks, chunks[cuts])
    if row_group > 1:
        starts = np.flatnonzero(np.diff(groups, prepend=-1))
        cuts = starts[np.searchsorted(starts, cuts, side="right") - 1]
    edges = np.unique([0, *cuts.tolist(), count]).tolist()
    positions = stale.positions[stale.valid_mask]
    return list(map(slice, edges, edges[1:])), np.unique(positions // stored_group) * stored_group


def write_rows(prepared: PreparedPartition, task: slice, source: Source, job: WriteJob) -> int:
    """Compute a run of stale rows and commit them chunk by chunk. Return how many were computed."""
    stale, offsets, chunk_rows = prepared.stale[task], prepared.offsets[task], job.output.header.chunk_rows
    reader, computed_count = BatchCursor(source.get_rows(stale[stale.valid_mask]).iterate_batches()), 0
    for run in iterate_runs(offsets // chunk_rows):
        chunk = ChunkWriter(job, prepared.partition, prepared.index, int(offsets[run.start]) // chunk_rows)
        commit = chunk.compute(stale[run], offsets[run], reader)
        computed_count += int(commit.computed_mask.sum())
        if len(commit) == np.diff(np.searchsorted(prepared.offsets, [chunk.rows.start, chunk.rows.stop]))[0]:
            commit = chunk.write(commit)
        job.lease.check()
        job.output.journal.write_commit(prepared.partition, commit)
    return computed_count


def seal_partition(partition: int, job: WriteJob) -> SealedPartition:
    """Write the chunks that several tasks shared, and fold the commit records into the index."""
    output, journal, chunk_rows = job.output, job.output.journal, job.output.header.chunk_rows
    before, offsets = journal.read_index(partition)[0], np.array(journal.list_commits(partition), int)
    states = []
    for run in iterate_runs(offsets // chunk_rows):
        if commits := [
            commit for offset in offsets[run].tolist() if (commit := journal.read_commit(partition, offset))
        ]:
            chunk = ChunkWriter(job, partition, before, int(offsets[run.start]) // chunk_rows)
            is_written = len(commits) == 1 and not commits[0].unwritten_mask.any()
            states.append(commits[0] if is_written else chunk.write(CommitRecord.concatenate(commits)))
    index = apply_commit(before, CommitRecord.concatenate(states)) if states else before
    job.lease.check()
    output.write_index_arrays(partition, index)
    entry = journal.write_index(partition, index)
    for offset in offsets.tolist():
        journal.delete_commit(partition, offset)
    is_changed = before.valid_mask & index.valid_mask & (before.checksums != index.checksums)
    return SealedPartition(entry, int(is_changed.sum()), int((before.valid_mask & ~index.valid_mask).sum()))


def _gather_changes(work: PartitionChanges, index: RowIndex, rows: range, erases: bool) -> Changes:
    """Return one change for each row, in order. Of several changes to a row, the last holds."""
    retained = np.flatnonzero(index.retained_mask & erases)
    kept = index[retained]
    erasures = Changes.for_invalid_rows(kept, rows.start + retained, kept.status, kept.source_partitions)
    parts = [replace(erasures, versions=kept.source_versions, reasons=kept.reasons), gather(work.changed, NO_CHANGES)]
    for first_row, pieces in work.new:
        new = gather(pieces, NO_CHANGES)
        order = np.argsort(new.positions)[max(rows.start - first_row, 0) : rows.stop - first_row]
        parts.append(replace(new[order], rows=max(first_row, rows.start) + np.arange(len(order))))
    changes = Changes.concatenate([part for part in parts if len(part)] or [NO_CHANGES])
    if (np.diff(changes.rows) > 0).all():
        return changes
    return changes[len(changes) - 1 - np.unique(changes.rows[::-1], return_index=True)[1]]
