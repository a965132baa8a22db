"""Recognising an output's source, so that one output never mixes two kinds of data."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pcs_dask.columns import index_in, take
from pcs_dask.digests import digest
from pcs_dask.engine.selection import has_id, select_rows
from pcs_dask.engine.session import Session
from pcs_dask.errors import ConflictError
from pcs_dask.options.job import Job
from pcs_dask.options.reading import ReadOptions
from pcs_dask.sources.source import Partition, Source
from pcs_dask.stages.inputs import get_remembered_options
from pcs_dask.storage.headers import SourceState
from pcs_dask.storage.location import Location
from pcs_dask.storage.outputs.output import PartitionedOutput

SEARCHED_ROWS, COMPARED_ROWS = 1024, 8


def describe_source(source: Source, output: Location, job: Job) -> SourceState:
    return replace(
        source.state,
        url=source.location.name if source.location.parent == output.parent else source.location.url,
        lineage=source.pipeline.lineage,
        width=source.pipeline.width,
        rows=source.row_count,
        reading=get_remembered_options(job, ReadOptions),
    )


def get_content_version(partitions: Iterable[Partition]) -> str:
    return digest([partition.version for partition in partitions])


def get_source_location(output: PartitionedOutput[Any]) -> Location:
    url = output.header.source.url
    return Location(url) if "/" in url else output.location.parent / url


def validate_same_source(output: PartitionedOutput[Any], source: Source, job: Job, session: Session) -> None:
    was, name = output.header.source, output.location.parent if output.shares_directory else output.location
    if was.lineage != source.pipeline.lineage:
        widths = [f"{width:,} values a row" if width else "images" for width in (was.width, source.pipeline.width)]
        change = f"has {widths[1]}" if widths[0] != widths[1] else "has another lineage"
        raise ConflictError(f"{name} was made from a source with {widths[0]}, and {source} {change}.")
    if not source.is_own_output:
        if not source.holds_images and bool(job.transpose) != bool(was.reading.get("transpose")):
            raise ConflictError(f"{name} was made {'without' if job.transpose else 'with'} --transpose.")
        # Naming the array that was taken anyway changes nothing.
        if job.key != was.reading.get("key") and not _has_same_data(output, source, session):
            before = f"--key {was.reading['key']}" if "key" in was.reading else "no --key"
            raise ConflictError(f"{name} was made with {before}, and --key {job.key} holds other data.")
    if source.is_append_only:
        validate_not_shrunk(source, was.rows)
    renumbered = was.parts and source.state.parts and was.parts[0].key != source.state.parts[0].key
    moved = get_source_location(output) != source.location
    if (moved or (renumbered and source.state.numbered)) and not _has_same_data(output, source, session):
        raise ConflictError(f"{name} was made from {get_source_location(output)}, and {source} holds other data.")


def validate_not_shrunk(source: Source, row_count: int) -> None:
    if source.row_count < row_count:
        raise ConflictError(
            f"{source} has shrunk from {row_count:,} written rows to {source.row_count:,}, or lost its last chunks."
        )


def _has_same_data(output: PartitionedOutput[Any], source: Source, session: Session) -> bool:
    """A source may move. It is the same one if most of a few rows that it shares with the output are unchanged."""
    if not output.journal.list_partitions():
        return True
    index, _ = output.journal.read_index(0)
    valid = np.flatnonzero(index.valid_mask)
    searched = take(index.ids, np.union1d(valid[:COMPARED_ROWS], valid[:: max(len(valid) // SEARCHED_ROWS, 1)]))
    shared = select_rows(source, session, partial(has_id, searched))
    shared = shared[shared.catalog.valid_mask][:COMPARED_ROWS]
    expected = index.content_hashes[index_in(shared.catalog.ids, index.ids)]
    return not len(valid) or bool(len(shared) and np.mean(shared.rows.hash_contents() == expected) >= 0.5)
