"""Regrouping a table's rows among tasks, through files, so that neither the driver nor a worker holds all of them."""

import secrets
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pcs_dask.arrays import Digests, Ints
from pcs_dask.columns import Columns
from pcs_dask.rows import iterate_runs
from pcs_dask.storage.location import Location
from pcs_dask.text import MIB

BUCKET_ROWS = 2**19
INLINE_BYTES = 8 * MIB
"""What the tasks of one phase may together return to the driver in place of a file."""


@dataclass(frozen=True, slots=True)
class Piece:
    """The rows that one task gave to one bucket."""

    row_count: int
    data: bytes | Location
    offset: int = 0
    size: int = 0

    def load[T: Columns](self, model: type[T]) -> T:
        return model.from_bytes(
            self.data if isinstance(self.data, bytes) else self.data.read_range(self.offset, self.size)
        )


type Buckets = dict[int, list[Piece]]


@dataclass(frozen=True)
class Shuffle:
    directory: Location
    """Every worker must be able to write there. The caller deletes it."""
    is_inline: bool = False
    """Whether the workers share no directory, so that all pieces must pass through the driver."""
    inline_bytes: int = INLINE_BYTES

    def for_tasks(self, task_count: int) -> Shuffle:
        return replace(self, inline_bytes=INLINE_BYTES // max(task_count, 1))

    def scatter(self, table: Columns, buckets: Ints) -> Buckets:
        """Give each row of `table` to its bucket. It runs on a worker."""
        order = np.argsort(buckets, kind="stable")
        groups = [order[run] for run in iterate_runs(buckets[order])]
        blobs = [(table if len(rows) == len(table) else table[rows]).to_bytes("lz4") for rows in groups]
        if self.is_inline or sum(map(len, blobs)) <= self.inline_bytes:
            return {int(buckets[rows[0]]): [Piece(len(rows), blob)] for rows, blob in zip(groups, blobs, strict=True)}
        (file := self.directory / secrets.token_hex(8)).write(*blobs, durable=False)
        offsets = np.cumsum([0, *map(len, blobs)]).tolist()
        placed = zip(groups, blobs, offsets, strict=False)
        return {int(buckets[rows[0]]): [Piece(len(rows), file, offset, len(blob))] for rows, blob, offset in placed}


def count_buckets(row_count: int) -> int:
    return max(-(-row_count // BUCKET_ROWS), 1)


def assign_buckets(hashes: Digests, bucket_count: int) -> Ints:
    return (hashes % np.uint64(bucket_count)).astype(np.int32)


def merge_buckets(results: Iterable[Buckets]) -> Buckets:
    merged: Buckets = defaultdict(list)
    for buckets in results:
        for bucket, pieces in buckets.items():
            merged[bucket] += pieces
    return dict(sorted(merged.items()))


def count_rows(pieces: Iterable[Piece]) -> int:
    return sum(piece.row_count for piece in pieces)


def gather[T: Columns](pieces: Sequence[Piece], empty: T) -> T:
    """Load a bucket, in the order of its pieces. It runs on a worker."""
    return type(empty).concatenate([piece.load(type(empty)) for piece in pieces] or [empty])
