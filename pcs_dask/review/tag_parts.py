"""Reductions over the parts of a tag table."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pcs_dask.columns import strings, to_numpy
from pcs_dask.engine.session import Session
from pcs_dask.queries.ranking import TopRows
from pcs_dask.queries.scan import get_ids
from pcs_dask.rows import iterate_runs
from pcs_dask.sources.catalog import Catalog
from pcs_dask.sources.source import Partition
from pcs_dask.sources.stores import describe_output
from pcs_dask.storage.outputs.tags import TagTable, get_score_columns
from pcs_dask.storage.records import CorruptionError


def reduce_partitions[T](
    name: str,
    table: TagTable,
    function: Callable[[TagTable, Catalog, Any], T],
    combine: Callable[[T, T], T],
    argument: Any,
    session: Session,
) -> T:
    """Apply `function` to the valid rows of each partition on the workers, and combine the results."""
    executor = session.executor(4 * table.header.rows * len(table.header.model.concepts), table.location)
    shared = executor.share(f"{name}-argument", argument)
    try:
        partitions = describe_output(table)["partitions"]
        return executor.reduce(name, _map_partition, combine, partitions, table, function, shared)
    except CorruptionError:
        if TagTable.read_header(table.location) == table.header and table.is_finished(table.read_manifest()):
            raise
        raise table.make_update_error() from None


def iterate_parts(table: TagTable, catalog: Catalog, names: list[str]) -> Iterator[tuple[slice, pa.Table]]:
    """Yield the rows of `catalog` that each part holds, and its columns `names`."""
    for rows in iterate_runs(chunks := catalog.positions // table.header.chunk_rows):
        part = table.read_columns(int(chunks[rows.start]), ["id", *names])
        if not part["id"].combine_chunks().equals(catalog.ids[rows]):
            raise table.make_update_error()
        yield rows, part


def list_tagged_ids(table: TagTable, column: int, limit: int, lowest_first: bool, session: Session) -> list[str]:
    """Return the first `limit` rows that have a concept's tag, in the order of their scores."""
    argument = column, limit, -1 if lowest_first else 1
    return get_ids(table, reduce_partitions("tagged", table, _rank_tagged, TopRows.merge, argument, session).positions)


def _map_partition[T](
    partition: Partition, table: TagTable, function: Callable[[TagTable, Catalog, Any], T], argument: Any
) -> T:
    catalog = partition.read_catalog()
    return function(table, catalog if catalog.valid_mask.all() else catalog[catalog.valid_mask], argument)


def _rank_tagged(table: TagTable, catalog: Catalog, argument: tuple[int, int, int]) -> TopRows:
    (column, limit, sign), concepts = argument, table.header.model.concepts
    name, top = get_score_columns(concepts)[column], TopRows(limit)
    for rows, part in iterate_parts(table, catalog, ["tags", name]):
        tags = part["tags"].combine_chunks()
        is_concept = to_numpy(pc.is_in(tags.flatten(), strings([concepts[column]])))
        tagged = np.asarray(to_numpy(tags.value_parent_indices())[is_concept])
        top = top.add(sign * to_numpy(part[name].combine_chunks())[tagged], catalog.positions[rows][tagged])
    return top
