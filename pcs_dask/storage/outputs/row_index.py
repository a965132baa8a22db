"""What an output knows about its rows: an index for each partition, and one manifest of the partitions."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
import pyarrow.compute as pc

from pcs_dask.arrays import Array, Digests, Ints, Mask
from pcs_dask.columns import Columns, Strings, make_blanks, take
from pcs_dask.digests import digest

STALE = 0
"""The source version of a row that needs work."""


class Status(IntEnum):
    PENDING = 0
    OK = 1
    UNREADABLE = 2
    REMOVED = 3


@dataclass(frozen=True, kw_only=True, eq=False)
class RowStates(Columns):
    """The columns that writing a row determines."""

    status: Array
    source_versions: Digests
    """Of the source row that each was made from, or STALE."""
    content_hashes: Digests
    """Of the image file or raw vector."""
    checksums: Digests
    """Of the stored values; 0 if there are none."""
    embedding_checksums: Digests
    reasons: Strings
    """Why a row is unreadable."""

    @property
    def valid_mask(self) -> Mask:
        return np.asarray(self.status == Status.OK)

    @property
    def retained_mask(self) -> Mask:
        """The rows that are not valid any more, but whose values are still stored."""
        return np.asarray(~self.valid_mask & (self.checksums != 0))


@dataclass(frozen=True, kw_only=True, eq=False)
class RowIndex(RowStates):
    ids: Strings
    former_ids: Strings
    """The ids that a renamed row had, joined by newlines."""
    splits: Strings
    source_partitions: Digests
    """A hash of the key of the source partition that holds each row; 0 for none."""

    @classmethod
    def create_pending(cls, count: int) -> RowIndex:
        texts = dict.fromkeys(("reasons", "ids", "former_ids", "splits"), make_blanks(count))
        names = ("source_versions", "content_hashes", "checksums", "embedding_checksums", "source_partitions")
        return cls(status=np.zeros(count, np.uint8), **texts, **{name: np.zeros(count, np.uint64) for name in names})


@dataclass(frozen=True, kw_only=True, eq=False)
class CommitRecord(RowStates):
    """A task's results for some rows of one chunk.

    A task that has only a part of its chunk's stale rows leaves their values here, for the step that seals the
    partition. That keeps a task's size independent of a chunk's.
    """

    offsets: Ints
    """Within the partition."""
    unwritten_mask: Mask
    """The rows whose chunk has yet to be written."""
    computed_mask: Mask
    values: Array
    embeddings: Array
    """Like `values`, it means something only in rows that are both computed and unwritten."""


@dataclass(frozen=True)
class PartitionEntry:
    digest: str
    """Of its index file."""
    status_counts: list[int]
    stale_count: int
    retained_count: int
    split_counts: dict[str, int]
    """Of the valid rows."""
    id_range: tuple[str, str]

    @classmethod
    def from_index(cls, index: RowIndex, index_digest: str) -> PartitionEntry:
        return cls(
            index_digest,
            np.bincount(index.status, minlength=len(Status)).tolist(),
            int((index.source_versions == STALE).sum()),
            int(index.retained_mask.sum()),
            count_splits(index.splits, index.valid_mask),
            get_id_range(index.ids),
        )

    @property
    def row_count(self) -> int:
        return sum(self.status_counts)


@dataclass(frozen=True)
class SourceEntry:
    version: str
    id_range: tuple[str, str]


@dataclass(frozen=True)
class Manifest:
    partitions: list[PartitionEntry] = field(default_factory=list)
    sources: dict[str, SourceEntry] = field(default_factory=dict)
    """By key, the source partitions whose rows are all up to date."""
    finished: bool = False
    """While false, index files may be ahead of `partitions`."""

    @property
    def digest(self) -> str:
        return digest([entry.digest for entry in self.partitions])

    @property
    def row_count(self) -> int:
        return sum(entry.row_count for entry in self.partitions)

    def count_rows(self, status: Status) -> int:
        return sum(entry.status_counts[status] for entry in self.partitions)


def count_splits(splits: Strings, valid_mask: Mask) -> dict[str, int]:
    """Count the valid rows of each split. A split with only invalid rows counts 0."""
    counts = pc.value_counts(take(splits, np.flatnonzero(valid_mask))).to_pylist()
    return dict.fromkeys(pc.unique(splits).to_pylist(), 0) | {item["values"]: item["counts"] for item in counts}


def get_id_range(ids: Strings) -> tuple[str, str]:
    extremes = pc.min_max(ids).as_py()
    return extremes["min"] or "", extremes["max"] or ""
