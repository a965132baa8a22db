"""`reduce_rows`: the one way in which the values of all rows are aggregated."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from pcs_dask.engine.reading import make_readable
from pcs_dask.engine.selection import InSplit, Predicate, Selection
from pcs_dask.engine.session import Session
from pcs_dask.rows import TASK_WORK_BYTES
from pcs_dask.sources.source import Partition, Source
from pcs_dask.text import MIB

MIN_TASKS = 8
VALID_ROWS = InSplit()


def reduce_rows[T](
    name: str,
    source: Source,
    map_chunk: Callable[[Selection], T],
    combine: Callable[[T, T], T],
    session: Session,
    predicate: Predicate = VALID_ROWS,
) -> T | None:
    """Apply `map_chunk` to runs of the marked rows on the workers, and combine the results in a tree, in row order.

    The tasks never depend on the cluster, so neither does the rounding. The result is None if no row is marked.
    """
    source = make_readable(source, None, session)
    executor = session.executor(source.row_count * source.template.row_work, source.location)
    shared = executor.share(f"{name}-source", _Reduction(source.for_workers(), predicate, map_chunk, combine))
    if not (tasks := plan_reduction(source)):
        return None
    with executor.track_progress(name.replace("-", " "), tasks) as tracked:
        return executor.reduce(name, _reduce_share, partial(_combine_optional, combine), tracked, shared)


@dataclass(frozen=True)
class Share:
    """One of `count` equal shares of a partition's marked rows."""

    partition: Partition
    index: int
    count: int

    def __len__(self) -> int:
        return len(range(self.index, self.partition.row_count, self.count))


def plan_reduction(source: Source) -> list[Share]:
    row_work = source.template.row_work
    task_rows = min(TASK_WORK_BYTES // row_work, max(-(-source.row_count // MIN_TASKS), MIB // row_work))
    task_rows = max(task_rows, source.template.row_group, 1)
    counts = ((partition, -(-partition.row_count // task_rows)) for partition in source.partitions)
    return [Share(partition, index, count) for partition, count in counts for index in range(count)]


@dataclass(frozen=True)
class _Reduction:
    source: Source
    predicate: Predicate
    map_chunk: Callable[[Selection], Any]
    combine: Callable[[Any, Any], Any]


def _reduce_share(share: Share, reduction: _Reduction) -> Any:
    catalog = reduction.source.read_catalog(share.partition)
    mask = reduction.predicate(catalog)
    selection = Selection(reduction.source, catalog if mask.all() else catalog[mask])
    if share.count == 1:
        return reduction.map_chunk(selection) if len(selection) else None
    slices = selection.rows.split_into_slices(-(-len(selection) // share.count))
    own = slices[share.index * len(slices) // share.count : (share.index + 1) * len(slices) // share.count]
    return reduce(reduction.combine, (reduction.map_chunk(selection[rows]) for rows in own)) if own else None


def _combine_optional[T](combine: Callable[[T, T], T], first: T | None, second: T | None) -> T | None:
    return second if first is None else first if second is None else combine(first, second)
