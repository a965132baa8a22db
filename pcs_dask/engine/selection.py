"""Picking rows from a source's partitions on the workers. The driver gets only the rows that were picked."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import batched
from typing import Any

import numpy as np

from pcs_dask.arrays import Digests, Ints, Mask
from pcs_dask.columns import Strings, is_in, make_blanks
from pcs_dask.digests import mix
from pcs_dask.engine.executor import Executor
from pcs_dask.engine.session import Session
from pcs_dask.rows import Rows
from pcs_dask.sources.catalog import Catalog
from pcs_dask.sources.source import Partition, Source
from pcs_dask.storage.outputs.row_index import count_splits

CATALOG_ROW_BYTES = 256
"""Indexing a row takes about as long as streaming this much."""
MAX_PARTITIONS_IN_TASK = 8

type Predicate = Callable[[Catalog], Mask]


@dataclass(frozen=True)
class Selection:
    """Some rows of a source, in its order."""

    source: Source
    catalog: Catalog

    def __len__(self) -> int:
        return len(self.catalog)

    def __getitem__(self, index: slice | Ints | Mask) -> Selection:
        return Selection(self.source, self.catalog[index])

    @cached_property
    def rows(self) -> Rows:
        """As stored: images, float32 vectors or codes."""
        return self.source.get_rows(self.catalog)


@dataclass(frozen=True)
class InSplit:
    """Marks the valid rows of a split."""

    split: str = "all"

    def __call__(self, catalog: Catalog) -> Mask:
        return catalog.valid_mask & catalog.in_split(self.split)


def has_id(ids: Strings, catalog: Catalog) -> Mask:
    return is_in(catalog.ids, ids)


def get_catalog_executor(source: Source, session: Session) -> Executor:
    return session.executor(CATALOG_ROW_BYTES * source.row_count, source.location)


def scan_catalogs[T](
    name: str, source: Source, function: Callable[[Catalog], T], combine: Callable[[T, T], T], session: Session
) -> T:
    """Apply `function` to each partition's catalog, and combine the results in order."""
    if len(source.partitions) <= 1:  # Not worth a task.
        return function(source.read_catalog(source.partitions[0]) if source.partitions else make_empty_catalog())
    executor = get_catalog_executor(source, session)
    shared = executor.share(f"{name}-source", _Scan(source.for_workers(), function, combine))
    size = min(-(-len(source.partitions) // 8), MAX_PARTITIONS_IN_TASK)
    return executor.reduce(
        name, _scan_partitions, combine, map(list, batched(source.partitions, size, strict=False)), shared
    )


def select_rows(source: Source, session: Session, predicate: Predicate | None = None) -> Selection:
    """Return all the rows that `predicate` marks. The caller must know that they are few enough."""
    return Selection(
        source, Catalog.concatenate(scan_catalogs("select", source, partial(_select, predicate), _join, session))
    )


def sample_rows(source: Source, session: Session, predicate: Predicate, count: int, seed: int = 0) -> Selection:
    """Return a deterministic uniform sample of at most `count` of the rows that `predicate` marks."""
    return Selection(source, sample_and_count_rows(source, session, predicate, count, seed)[0])


def sample_and_count_rows(
    source: Source, session: Session, predicate: Predicate, count: int, seed: int = 0
) -> tuple[Catalog, int]:
    return scan_catalogs(
        "sample", source, partial(_sample, predicate, count, seed), partial(_merge_samples, count, seed), session
    )


def iterate_selections(source: Source, predicate: Predicate) -> Iterator[Selection]:
    """Yield the marked rows one partition at a time."""
    for partition in source.partitions:
        catalog = source.read_catalog(partition)
        if len(catalog := catalog[predicate(catalog)]):
            yield Selection(source, catalog)


def with_split_counts[S: Source](source: S, session: Session) -> S:
    if source.split_counts is not None:
        return source
    return replace(source, split_counts=scan_catalogs("count-splits", source, _count_splits, _add_counts, session))


def make_empty_catalog() -> Catalog:
    return Catalog.create(make_blanks(0), np.empty(0, np.uint64), np.empty(0, np.int64))


@dataclass(frozen=True)
class _Scan:
    source: Source
    function: Callable[[Catalog], Any]
    combine: Callable[[Any, Any], Any]


def _scan_partitions(partitions: list[Partition], scan: _Scan) -> Any:
    total = scan.function(scan.source.read_catalog(partitions[0]))
    for partition in partitions[1:]:
        total = scan.combine(total, scan.function(scan.source.read_catalog(partition)))
    return total


def _select(predicate: Predicate | None, catalog: Catalog) -> list[Catalog]:
    return [catalog[predicate(catalog)] if predicate else catalog]


def _join(first: list[Catalog], second: list[Catalog]) -> list[Catalog]:
    return first + second


def _sample(predicate: Predicate, count: int, seed: int, catalog: Catalog) -> tuple[Catalog, int]:
    rows = np.flatnonzero(predicate(catalog))
    return catalog[rows[_find_lowest(mix(catalog.positions[rows], seed), count)]], len(rows)


def _merge_samples(
    count: int, seed: int, first: tuple[Catalog, int], second: tuple[Catalog, int]
) -> tuple[Catalog, int]:
    both = Catalog.concatenate([first[0], second[0]])
    return both[_find_lowest(mix(both.positions, seed), count)], first[1] + second[1]


def _find_lowest(priorities: Digests, count: int) -> Ints:
    return (
        np.sort(np.argpartition(priorities, count)[:count]) if len(priorities) > count else np.arange(len(priorities))
    )


def _count_splits(catalog: Catalog) -> dict[str, int]:
    return count_splits(catalog.splits, catalog.valid_mask)


def _add_counts(first: dict[str, int], second: dict[str, int]) -> dict[str, int]:
    (total := Counter(first)).update(second)
    return dict(total)
