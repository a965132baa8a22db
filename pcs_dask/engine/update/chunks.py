"""Computing and writing the stale rows of one chunk, while keeping its other rows."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from itertools import compress
from typing import Any

import numpy as np

from pcs_dask.arrays import Array, Ints, Mask
from pcs_dask.columns import put, strings
from pcs_dask.digests import digest_each
from pcs_dask.engine.update.changes import Changes
from pcs_dask.rows import Batch, EmbeddedRows
from pcs_dask.storage.lock import Lease
from pcs_dask.storage.outputs.output import PartitionedOutput
from pcs_dask.storage.outputs.row_index import STALE, CommitRecord, RowIndex, RowStates, Status
from pcs_dask.storage.records import CorruptionError

CHECKSUM_COLUMNS = ("checksums", "embedding_checksums")
STATE_COLUMNS = [field.name for field in fields(RowStates)]


@dataclass(frozen=True)
class WriteJob:
    """What all the tasks of one update share."""

    output: PartitionedOutput[Any]
    lease: Lease
    transform: Callable[[Any], Any] | None = None
    invalid_chunks: Collection[int] = ()
    erases: bool = False
    """Whether to overwrite the values of rows that are not valid any more."""
    trusts_contents: bool = True
    """Whether an unchanged content hash means unchanged source values. A repaired store keeps its content hashes."""
    uses_gpu: bool = False


class BatchCursor:
    """Hands out a stream of batches in pieces of any length."""

    def __init__(self, batches: Iterator[Batch]) -> None:
        self._batches = batches
        self._rest: Batch | None = None

    def take(self, count: int) -> Iterator[Batch]:
        while count:
            batch, self._rest = self._rest or next(self._batches), None
            if len(batch) > count:
                batch, self._rest = batch.split(count)
            count -= len(batch)
            yield batch


class ChunkWriter:
    def __init__(self, job: WriteJob, partition: int, index: RowIndex, number: int) -> None:
        """`number` counts within the partition."""
        header = job.output.header
        self.rows = slice(number * header.chunk_rows, (number + 1) * header.chunk_rows)
        self._job, self._index = job, index[self.rows]
        self._number = partition * header.partition_rows // header.chunk_rows + number
        self._arrays: list[Array] | None = None
        self._exists = False

    def compute(self, changes: Changes, offsets: Ints, reader: BatchCursor) -> CommitRecord:
        rows, arrays = offsets - self.rows.start, self._job.output.make_blank_rows(len(changes))
        old, count = self._index[rows], len(changes)
        commit = CommitRecord(
            **{name: getattr(old, name) for name in ("content_hashes", *CHECKSUM_COLUMNS)},
            status=changes.status.copy(),
            source_versions=changes.versions,
            reasons=changes.reasons,
            offsets=offsets,
            unwritten_mask=np.ones(count, bool),
            computed_mask=np.zeros(count, bool),
            values=arrays[0],
            embeddings=arrays[1] if arrays[1:] else np.zeros((count, 1), np.uint8),
        )
        pending, problems = np.flatnonzero(changes.valid_mask), dict[int, str]()
        for batch in reader.take(len(pending)):
            indices, pending = pending[: len(batch)], pending[len(batch) :]
            problems |= {int(indices[index]): reason for index, reason in batch.problems.items()}
            self._compute_batch(commit, indices[batch.valid_mask], batch)
        commit.status[list(problems)] = Status.UNREADABLE
        return replace(
            commit, reasons=put(commit.reasons, np.array(list(problems), np.intp), strings(list(problems.values())))
        )

    def write(self, commit: CommitRecord) -> CommitRecord:
        """Put the computed values into the chunk. Return the states of its rows, with damaged ones stale again."""
        job, rows, arrays = self._job, commit.offsets - self.rows.start, self._read()
        computed = commit.computed_mask & commit.unwritten_mask
        index = apply_commit(self._index, replace(commit, offsets=rows))
        for array, values in zip(arrays, (commit.values, commit.embeddings), strict=False):
            array[rows[computed]] = values if computed.all() else values[computed]
        kept = np.setdiff1d(np.flatnonzero(index.valid_mask), rows[computed], assume_unique=True)
        index = index.put(kept[~self._is_intact(kept, index)], source_versions=STALE, checksums=0)
        erased = np.flatnonzero(index.retained_mask & job.erases)
        for array, blank in zip(arrays, job.output.make_blank_rows(len(erased)), strict=True):
            array[erased] = blank
        index = index.put(erased, content_hashes=0, checksums=0, embedding_checksums=0)
        if computed.any() or len(erased) or not self._exists or job.output.chunks_hold_ids:
            job.lease.check()
            job.output.write_chunk(self._number, arrays, index)
        flags, placeholder = np.zeros(len(index), bool), np.zeros((len(index), 1), np.uint8)
        return CommitRecord(
            **{name: getattr(index, name) for name in STATE_COLUMNS},
            offsets=self.rows.start + np.arange(len(index)),
            unwritten_mask=flags,
            computed_mask=flags,
            values=placeholder,
            embeddings=placeholder,
        )

    def _compute_batch(self, commit: CommitRecord, indices: Ints, batch: Batch) -> None:
        content_hashes, values = batch.content_hashes[batch.valid_mask], batch.values
        # Such a source row was only touched or moved.
        is_current = (commit.content_hashes[indices] == content_hashes) & self._job.trusts_contents
        is_current[is_current] = self._is_intact(commit.offsets[indices[is_current]] - self.rows.start, self._index)
        if is_current.all():
            return
        if is_current.any():
            values = list(compress(values, ~is_current)) if isinstance(values, list) else values[~is_current]
        assert self._job.transform
        result, indices = self._job.transform(values), indices[~is_current]
        results = [result.values, result.embeddings] if isinstance(result, EmbeddedRows) else [result]
        for target, column, array in zip((commit.values, commit.embeddings), CHECKSUM_COLUMNS, results, strict=False):
            target[indices] = array = np.ascontiguousarray(array, target.dtype)
            getattr(commit, column)[indices] = digest_each(array)
        commit.content_hashes[indices], commit.computed_mask[indices] = content_hashes[~is_current], True

    def _is_intact(self, rows: Ints, index: RowIndex) -> Mask:
        is_intact = index.checksums[rows] != 0
        for array, column in zip(self._read() if is_intact.any() else (), CHECKSUM_COLUMNS, strict=False):
            is_intact &= digest_each(array[rows]) == getattr(index, column)[rows]
        return is_intact

    def _read(self) -> list[Array]:
        if self._arrays is None and self._index.checksums.any():
            with suppress(CorruptionError):
                self._arrays, self._exists = self._job.output.read_chunk(self._number, self._index), True
        if self._arrays is None:
            self._arrays = self._job.output.make_blank_rows(self._job.output.header.chunk_rows)
        return self._arrays


def apply_commit(index: RowIndex, commit: CommitRecord) -> RowIndex:
    return index.put(commit.offsets, **{name: getattr(commit, name) for name in STATE_COLUMNS})
