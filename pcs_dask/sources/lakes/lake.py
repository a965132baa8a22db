"""Indexed shards as a source, with a partition for each block of each shard."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow.compute as pc

from pcs_dask.columns import Strings, fill_blanks, strings, take
from pcs_dask.digests import digest
from pcs_dask.fitted import IMAGES, FittedPipeline
from pcs_dask.sources.catalog import Catalog
from pcs_dask.sources.directory_names import find_part_splits, find_split_directories
from pcs_dask.sources.images.reader import Fetcher, choose_remote_row_group, make_image_template
from pcs_dask.sources.lakes.index import BlockEntry, IndexedRows, ShardFormat, ShardIndex
from pcs_dask.sources.overlays import DirectorySplits
from pcs_dask.sources.source import Partition, Source
from pcs_dask.storage.headers import SourceState
from pcs_dask.storage.location import Location

MIN_SEQUENTIAL_TASK_ROWS, MAX_SEQUENTIAL_TASK_ROWS = 32, 1024
MAX_PASSES = 8
"""Rows that can only be decoded in sequence are shared among at most this many tasks."""


@dataclass(frozen=True)
class LakeBlock:
    shard_key: str
    number: int
    prefix: str
    """What turns a row's name into its id."""
    index: ShardIndex
    entry: BlockEntry

    def read_names(self) -> Strings:
        return IndexedRows.from_bytes(self.index.get_rows_reader(self.entry)()).names


@dataclass(frozen=True)
class Lake:
    location: Location
    shard_format: ShardFormat
    blocks: list[LakeBlock]
    fetcher: Fetcher

    @property
    def row_count(self) -> int:
        return sum(block.entry.row_count for block in self.blocks)

    @property
    def sampled_directories(self) -> set[str]:
        return {directory for block in self.blocks for directory in block.entry.directories}

    def to_source(self) -> Source:
        """A row's split comes from a column, or else from its directory, or else from the name of its shard."""
        keys = list(dict.fromkeys(block.shard_key for block in self.blocks))
        split_of_shard = dict(zip(keys, find_part_splits(keys), strict=True))
        split_of_prefix = find_split_directories(self.sampled_directories)
        if has_split_column := any(block.entry.has_splits for block in self.blocks):
            split_of_shard, split_of_prefix = {}, {}
        declares_splits = has_split_column or bool(split_of_prefix) or any(split_of_shard.values())
        has_remote_urls = any(block.entry.has_remote_urls for block in self.blocks)
        return Source(
            location=self.location,
            partitions=list(self._iterate_partitions(split_of_shard, DirectorySplits(split_of_prefix))),
            template=make_image_template(self.fetcher, self._choose_row_group(), has_remote_urls),
            pipeline=FittedPipeline(IMAGES),
            state=SourceState(declares_splits=declares_splits),
            collection=self,
            split_counts=None if declares_splits else {"": self.row_count},
        )

    def _iterate_partitions(self, split_of_shard: dict[str, str], splits: DirectorySplits) -> Iterator[Partition]:
        position = 0
        for block in self.blocks:
            context = block.shard_key, block.prefix, split_of_shard.get(block.shard_key, "")
            yield Partition(
                f"{block.shard_key}:{block.number}",
                digest(block.entry.rows_digest, context, splits.version),
                block.entry.row_count,
                partial(_read_catalog, block.index.get_rows_reader(block.entry), position, *context, splits),
            )
            position += block.entry.row_count

    def _choose_row_group(self) -> int:
        sequential_rows = max(block.entry.sequential_rows for block in self.blocks)
        parallel_rows = min(max(self.row_count // MAX_PASSES, MIN_SEQUENTIAL_TASK_ROWS), MAX_SEQUENTIAL_TASK_ROWS)
        row_group = min(sequential_rows, max(parallel_rows, sequential_rows // MAX_PASSES))
        is_local = self.location.is_local or self.shard_format == "manifest"
        return row_group if is_local else max(row_group, choose_remote_row_group(self.row_count))


def add_prefix(prefix: str, names: Strings) -> Strings:
    return pc.binary_replace_slice(names, 0, 0, prefix) if prefix else names


def _read_catalog(
    read_bytes: Callable[[], bytes], position: int, shard_key: str, prefix: str, split: str, splits: DirectorySplits
) -> Catalog:
    rows = IndexedRows.from_bytes(read_bytes())
    zeros = np.zeros(len(rows), np.intp)
    keys = fill_blanks(rows.urls, take(strings([shard_key]), zeros))
    catalog = splits(
        Catalog.create(rows.names, rows.versions, position + np.arange(len(rows)), keys=keys, details=rows.details)
    )
    row_splits = fill_blanks(fill_blanks(rows.splits, catalog.splits), take(strings([split]), zeros))
    return replace(catalog, ids=add_prefix(prefix, rows.names), splits=row_splits)
