"""The tasks that compare a source's catalogs with an output's row indexes: by id, and then by content."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from pcs_dask.arrays import Digests, Ints, Mask
from pcs_dask.columns import (
    Strings,
    find_repeated,
    hash_strings,
    index_in,
    is_blank,
    is_equal,
    is_in,
    make_blanks,
    strings,
    take,
    to_numpy,
)
from pcs_dask.digests import digest_each, mix
from pcs_dask.engine.shuffle import Buckets, Piece, Shuffle, assign_buckets, gather
from pcs_dask.errors import InputError
from pcs_dask.sources.catalog import Catalog
from pcs_dask.sources.source import Partition, Source
from pcs_dask.storage.outputs.output import PartitionedOutput
from pcs_dask.storage.outputs.row_index import STALE, RowIndex, Status, get_id_range

NEW = -1


@dataclass(frozen=True, kw_only=True, eq=False)
class Changes(Catalog):
    """What some rows of an output should become. `versions` are those that the index will record."""

    rows: Ints
    """In the output, or NEW."""
    source_partitions: Digests
    source_numbers: Ints
    """The place of the row's partition among the source's."""

    @classmethod
    def for_invalid_rows(cls, index: RowIndex, rows: Ints, status: Any, source_partitions: Any) -> Changes:
        """Return the changes that give rows a status other than OK, which needs no source row."""
        count = len(rows)
        status, partitions = np.full(count, status, np.uint8), np.full(count, source_partitions, np.uint64)
        columns = {"rows": rows, "source_partitions": partitions, "source_numbers": np.zeros(count, np.int32)}
        return cls.create(index.ids, status.astype(np.uint64), np.zeros(count, int), status=status, **columns)


@dataclass(frozen=True, kw_only=True, eq=False)
class ExistingRows(RowIndex):
    rows: Ints


NO_ROWS = ExistingRows(**vars(RowIndex.create_pending(0)), rows=np.empty(0, np.int64))
NO_CHANGES = Changes.for_invalid_rows(NO_ROWS, NO_ROWS.rows, Status.REMOVED, 0)


@dataclass(frozen=True)
class Comparison:
    """What all the tasks of one comparison share."""

    source: Source
    output: PartitionedOutput[Any] | None
    bucket_count: int
    unchanged_partitions: Digests
    invalid_chunks: Collection[int]


@dataclass(frozen=True)
class Differences:
    """One bucket's result."""

    changed: Buckets
    """By output partition."""
    new: Buckets
    """By source partition."""
    vacated: Buckets = field(default_factory=dict)
    """Rows that are not in the source but still have their values, by a hash of their content."""
    stale_count: int = 0
    read_count: int = 0
    """The stale rows that are valid in the source."""
    vanished_count: int = 0
    vanished_ids: list[str] = field(default_factory=list)
    """A few examples."""
    renamed_count: int = 0
    split_conflict_count: int = 0


def hash_keys(keys: Collection[str]) -> Digests:
    return digest_each(key.encode(errors="surrogateescape") for key in keys)


def get_recorded_versions(catalog: Catalog) -> Digests:
    """Return what a row index records of these source rows. It is never STALE, nor a status for a valid row."""
    return np.where(catalog.valid_mask, mix(catalog.versions, 0) | np.uint64(4), catalog.status)


def read_index(output: PartitionedOutput[Any], partition: int, invalid_chunks: Collection[int]) -> RowIndex:
    """Read a partition's index, with the rows of missing or damaged chunks marked as never written."""
    index, header = output.journal.read_index(partition)[0], output.header
    chunks = (partition * header.partition_rows + np.arange(len(index))) // header.chunk_rows
    rows = np.flatnonzero(np.isin(chunks, list(invalid_chunks)))
    return index.put(rows, source_versions=STALE, checksums=0)


def scatter_source(
    number: int, partition: Partition, comparison: Comparison, shuffle: Shuffle
) -> tuple[Buckets, tuple[str, str]]:
    catalog = comparison.source.read_catalog(partition)
    changes = Changes(
        **vars(catalog) | {"versions": get_recorded_versions(catalog)},
        rows=np.full(len(catalog), NEW, np.int64),
        source_partitions=np.repeat(hash_keys([partition.key]), len(catalog)),
        source_numbers=np.full(len(catalog), number, np.int32),
    )
    return shuffle.scatter(changes, _assign_by_id(changes.ids, comparison)), get_id_range(changes.ids)


def gather_ids(pieces: list[Piece]) -> Strings:
    return gather(pieces, NO_CHANGES).ids


def scatter_output(partition: int, source_ids: Strings | None, comparison: Comparison, shuffle: Shuffle) -> Buckets:
    """Rows of unchanged source partitions matter only if their id recurs, which `source_ids` may rule out at once."""
    assert comparison.output
    index = read_index(comparison.output, partition, comparison.invalid_chunks)
    existing = ExistingRows(
        **vars(index), rows=partition * comparison.output.header.partition_rows + np.arange(len(index))
    )
    if source_ids is not None:
        is_unchanged = np.isin(index.source_partitions, comparison.unchanged_partitions)
        existing = existing[~is_unchanged | is_in(index.ids, source_ids)]
    return shuffle.scatter(existing, _assign_by_id(existing.ids, comparison))


def compare_ids(
    source_pieces: list[Piece], output_pieces: list[Piece], comparison: Comparison, shuffle: Shuffle
) -> Differences:
    offered, existing = gather(source_pieces, NO_CHANGES), gather(output_pieces, NO_ROWS)
    matches, is_unchanged = (
        index_in(existing.ids, offered.ids),
        np.isin(existing.source_partitions, comparison.unchanged_partitions),
    )
    _validate_unique_ids(offered.ids, take(existing.ids, np.flatnonzero(is_unchanged & (matches >= 0))), comparison)
    old, current = existing[matches >= 0], offered[matches[matches >= 0]]
    is_stale, has_split = current.versions != old.source_versions, ~is_blank(current.splits)
    differs = is_stale | (current.source_partitions != old.source_partitions) | (has_split & is_blank(old.splits))
    differs |= get_lengths(current.former_ids) > get_lengths(old.former_ids)
    absent = existing[(matches < 0) & ~is_unchanged]
    gone = absent[(absent.source_versions != Status.REMOVED) | (absent.source_partitions != 0)]
    changed = [replace(current, rows=old.rows)[differs], Changes.for_invalid_rows(gone, gone.rows, Status.REMOVED, 0)]
    is_new = np.ones(len(offered), bool)
    is_new[matches[matches >= 0]] = False
    new, vacated, vanished = (
        offered if is_new.all() else offered[is_new],
        absent[absent.checksums != 0],
        _mark_present(absent),
    )
    return Differences(
        _scatter_changes(Changes.concatenate(changed), comparison, shuffle),
        shuffle.scatter(new, new.source_numbers),
        shuffle.scatter(vacated, assign_buckets(vacated.content_hashes, comparison.bucket_count)),
        stale_count=len(new) + int(is_stale.sum()) + len(gone),
        read_count=int(new.valid_mask.sum() + (is_stale & current.valid_mask).sum()),
        vanished_count=int(vanished.sum()),
        vanished_ids=take(absent.ids, np.flatnonzero(vanished)[:3]).to_pylist(),
        split_conflict_count=int((has_split & ~is_blank(old.splits) & ~is_equal(current.splits, old.splits)).sum()),
    )


def scatter_by_content(pieces: list[Piece], source: Source, comparison: Comparison, shuffle: Shuffle) -> Buckets:
    new = gather(pieces, NO_CHANGES)
    new = new[np.argsort(new.positions)]
    unknown = np.flatnonzero(new.valid_mask & (new.content_hashes == 0))
    new = new.put(unknown, content_hashes=source.get_rows(new[unknown]).hash_contents())
    return shuffle.scatter(new, assign_buckets(new.content_hashes, comparison.bucket_count))


def compare_contents(
    new_pieces: list[Piece], vacated_pieces: list[Piece], comparison: Comparison, shuffle: Shuffle
) -> Differences:
    """A new id with a vacated row's content is that row. `vanished_count` is what to add to the earlier count."""
    new, vacated = gather(new_pieces, NO_CHANGES), gather(vacated_pieces, NO_ROWS)
    new, vacated = new[np.argsort(new.positions)], vacated[np.lexsort((vacated.rows, ~_mark_present(vacated)))]
    valid = np.flatnonzero(new.valid_mask)
    keys = _number_repeats(new.content_hashes[valid]), _number_repeats(vacated.content_hashes)
    _, new_rows, vacated_rows = np.intersect1d(*keys, return_indices=True)
    old, remaining = vacated[vacated_rows], new[np.delete(np.arange(len(new)), valid[new_rows])]
    former_ids = pc.utf8_ltrim(pc.binary_join_element_wise(old.former_ids, old.ids, strings(["\n"])[0]), "\n")
    renamed = replace(new[valid[new_rows]], rows=old.rows, former_ids=former_ids if len(old) else make_blanks(0))
    still_vanished = np.delete(np.arange(len(vacated)), vacated_rows)
    return Differences(
        _scatter_changes(renamed, comparison, shuffle),
        shuffle.scatter(remaining, remaining.source_numbers),
        vanished_count=-int(_mark_present(old).sum()),
        vanished_ids=take(vacated.ids, still_vanished[_mark_present(vacated)[still_vanished]][:3]).to_pylist(),
        renamed_count=len(renamed),
    )


def get_lengths(column: Strings) -> Ints:
    return to_numpy(pc.binary_length(column))


def _assign_by_id(ids: Strings, comparison: Comparison) -> Ints:
    if comparison.bucket_count == 1:
        return np.zeros(len(ids), np.int32)
    return assign_buckets(hash_strings(ids), comparison.bucket_count)


def _scatter_changes(changes: Changes, comparison: Comparison, shuffle: Shuffle) -> Buckets:
    return (
        shuffle.scatter(changes, changes.rows // comparison.output.header.partition_rows) if comparison.output else {}
    )


def _validate_unique_ids(ids: Strings, already_present: Strings, comparison: Comparison) -> None:
    if comparison.source.is_own_output:
        return
    if (repeated := already_present[0].as_py() if len(already_present) else find_repeated(ids)) is not None:
        raise InputError(f"{comparison.source} has the id {repeated!r} more than once.")


def _mark_present(index: RowIndex) -> Mask:
    return np.isin(index.status, (Status.OK, Status.UNREADABLE))


def _number_repeats(hashes: Digests) -> Digests:
    """Make equal hashes distinct by their rank among each other, so that copies pair up one to one."""
    order = np.argsort(hashes, kind="stable")
    ranks = np.empty(len(hashes), np.int64)
    ranks[order] = np.arange(len(hashes)) - np.searchsorted(hashes[order], hashes[order])
    return mix(hashes, ranks)
