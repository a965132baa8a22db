"""An exact top-K reduction over all the rows of a source."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from pcs_dask.arrays import Array, Floats, Ints, Mask
from pcs_dask.columns import take, to_numpy
from pcs_dask.engine.reduction import reduce_rows
from pcs_dask.engine.selection import Selection
from pcs_dask.engine.session import Session
from pcs_dask.kernels.search import compute_cosines
from pcs_dask.queries.ranking import Scorer, TopRows
from pcs_dask.rows import iterate_runs
from pcs_dask.sources.catalog import Catalog
from pcs_dask.sources.source import Source
from pcs_dask.storage.headers import SourceState
from pcs_dask.storage.outputs.output import PartitionedOutput
from pcs_dask.storage.outputs.row_index import Status
from pcs_dask.storage.outputs.store import RowArray, Store
from pcs_dask.storage.outputs.tags import TagTable, get_score_columns
from pcs_dask.storage.records import CorruptionError
from pcs_dask.text import MIB

MAX_TASK_BYTES = 128 * MIB
MIN_TASK_COUNT = 8


def scan_store(store: Store, array: RowArray, scorer: Scorer, limit: int, session: Session) -> TopRows:
    """Score the chunks as they are stored. A partition's index is read only if the partition has an invalid row."""
    header, manifest = store.header, store.read_manifest()
    entries = manifest.partitions if store.is_finished(manifest) else []
    all_valid = frozenset(i for i, entry in enumerate(entries) if entry.status_counts[Status.OK] == entry.row_count)
    chunks = range(-(-header.rows // header.chunk_rows))
    chunk_bytes = header.chunk_rows * array.columns * np.dtype(array.dtype).itemsize
    step = max(min(MAX_TASK_BYTES // chunk_bytes, len(chunks) // MIN_TASK_COUNT), 1)
    if not (tasks := [chunks[start : start + step] for start in chunks[::step]]):
        return TopRows(limit)
    executor = session.executor(len(chunks) * chunk_bytes, store.location)
    store = replace(store, header=replace(header, source=SourceState(), steps=[]))
    scan = executor.share("find-query", _StoreScan(store, array, all_valid, scorer, limit))
    with executor.track_progress("search chunks", tasks) as tracked:
        top = executor.reduce("find", _scan_chunks, TopRows.merge, tracked, scan)
    if not (latest := Store.find(store.location)) or latest.header.lineage != header.lineage:
        raise store.make_update_error()  # Some chunks may have come from other steps than the query did.
    return top


def scan_vectors(source: Source, unit_query: Floats, limit: int, session: Session) -> TopRows:
    """Score a source that is not a store."""
    scan = partial(_scan_selection, unit_query, limit)
    return reduce_rows("find", source, scan, TopRows.merge, session) or TopRows(limit)


def scan_tags(table: TagTable, column: int, limit: int, session: Session) -> TopRows:
    """Rank the rows by one concept's score. Only that column of each part is decoded."""
    header, name = table.header, get_score_columns(table.header.model.concepts)[column]
    if not (partitions := range(-(-header.rows // header.partition_rows))):
        return TopRows(limit)
    executor = session.executor(4 * header.rows * len(header.model.concepts), table.location)
    return executor.reduce("find", _scan_tag_partition, TopRows.merge, partitions, table, name, limit)


def get_ids(output: PartitionedOutput[Any], positions: Ints) -> list[str]:
    ids = np.empty(len(positions), object)
    partitions, offsets = np.divmod(positions, output.header.partition_rows)
    for partition in np.unique(partitions).tolist():
        index = output.read_published_index(partition)
        ids[partitions == partition] = take(index.ids, offsets[partitions == partition]).to_pylist()
    return ids.tolist()


def has_position(positions: Ints, catalog: Catalog) -> Mask:
    return np.isin(catalog.positions, positions)


@dataclass(frozen=True)
class _StoreScan:
    store: Store
    array: RowArray
    all_valid_partitions: frozenset[int]
    scorer: Scorer
    limit: int


def _scan_chunks(chunks: range, scan: _StoreScan) -> TopRows:
    header, top = scan.store.header, TopRows(scan.limit)
    partitions = np.array(chunks) * header.chunk_rows // header.partition_rows
    for run in iterate_runs(partitions):
        partition = int(partitions[run.start])
        valid_mask = (
            None if partition in scan.all_valid_partitions else scan.store.read_published_index(partition).valid_mask
        )
        for chunk in chunks[run]:
            first, offset = chunk * header.chunk_rows, chunk * header.chunk_rows % header.partition_rows
            mask = None if valid_mask is None else valid_mask[offset : offset + header.chunk_rows]
            if mask is None or mask.any():  # A chunk without a valid row may not exist.
                rows = _read_chunk(scan, chunk)[: header.rows - first]
                top = scan.scorer.add_chunk(top, rows, first, mask)
    return top


def _read_chunk(scan: _StoreScan, chunk: int) -> Array:
    try:
        return scan.store.read_array_chunk(scan.array, chunk)
    except CorruptionError as error:
        raise CorruptionError(f"{error} `pcs-dask verify --repair` redoes it.") from None


def _scan_selection(unit_query: Floats, limit: int, selection: Selection) -> TopRows:
    top, start = TopRows(limit), 0
    for batch in selection.rows.iterate_batches():
        positions = selection.catalog.positions[start : (start := start + len(batch))]
        if len(batch.values):
            top = top.add(compute_cosines(batch.values, unit_query), positions[batch.valid_mask])
    return top


def _scan_tag_partition(partition: int, table: TagTable, column: str, limit: int) -> TopRows:
    header, top = table.header, TopRows(limit)
    positions = partition * header.partition_rows + np.flatnonzero(table.read_published_index(partition).valid_mask)
    for run in iterate_runs(chunks := positions // header.chunk_rows):
        scores = to_numpy(table.read_columns(int(chunks[run.start]), [column])[column].combine_chunks())
        if len(scores) != len(positions[run]):
            raise table.make_update_error()
        top = top.add(scores, positions[run])
    return top
