"""One of this package's own outputs as a source."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from pcs_dask.arrays import Array, Digests, Ints
from pcs_dask.digests import digest, digest_each
from pcs_dask.errors import InputError
from pcs_dask.rows import Batch, EmbeddedRows, Rows, iterate_runs
from pcs_dask.sources.catalog import Catalog
from pcs_dask.sources.source import Partition, Source
from pcs_dask.storage.headers import SourceState
from pcs_dask.storage.location import ABSENT
from pcs_dask.storage.outputs.output import PartitionedOutput
from pcs_dask.storage.outputs.row_index import STALE
from pcs_dask.storage.outputs.store import RowArray, Store
from pcs_dask.storage.records import CorruptionError

CONTENT_HASH, CHECKSUM, EMBEDDING_CHECKSUM = range(3)
"""The columns of a catalog's details."""


@dataclass(frozen=True, kw_only=True)
class StoreSource(Source):
    store: Store

    def with_embeddings(self) -> StoreSource:
        reader = StoreReader(self.store, reads_embeddings=bool(self.store.header.embedding_bytes))
        return replace(self, template=replace(self.template, reader=reader))


def open_store_source(store: Store) -> StoreSource:
    header, described = store.header, describe_output(store)
    light = replace(store, header=replace(header, source=SourceState(), steps=[]))
    template = Rows.from_reader(StoreReader(light), header.dims, remote=not store.location.is_local)
    pipeline, train = store.read_pipeline(), header.settings["train"]
    return StoreSource(store=light, template=template, pipeline=pipeline, train=train, **described)


def describe_output(output: PartitionedOutput[Any]) -> dict[str, Any]:
    """Return the fields of a `Source` that follow from an output's published rows."""
    if not output.is_published:
        raise InputError(f"{output.location} is not finished. Repeat the command that writes it.")
    manifest, header = output.read_manifest(), output.header
    is_finished, light = output.is_finished(manifest), replace(output, header=replace(header, source=SourceState()))
    partitions, split_counts = [], Counter[str]()
    for number, start in enumerate(range(0, header.rows, header.partition_rows)):
        entry, count = manifest.partitions[number], min(header.rows - start, header.partition_rows)
        version = digest(entry.digest, count, is_finished)
        partitions.append(Partition(str(number), version, count, partial(_read_catalog, light, number)))
        split_counts.update(entry.split_counts)
    was = header.source
    return {
        "location": output.location,
        "partitions": partitions,
        "state": SourceState(
            numbered=was.numbered, in_natural_order=was.in_natural_order, declares_splits=any(split_counts)
        ),
        "split_counts": dict(split_counts) if is_finished else None,
        "is_own_output": True,
    }


@dataclass(frozen=True)
class StoreReader:
    """Reads only the bytes of the requested rows, and compares each row with its checksum in the index."""

    store: Store
    reads_embeddings: bool = False

    def read(self, positions: Ints, *details: Array) -> Iterator[Batch]:
        hashes = details[1]
        for run in iterate_runs(positions // self.store.header.chunk_rows):
            arrays = zip(
                self.store.row_arrays[: 1 + self.reads_embeddings], (CHECKSUM, EMBEDDING_CHECKSUM), strict=False
            )
            values = [self._read_run(array, positions[run], hashes[run, column]) for array, column in arrays]
            yield Batch(EmbeddedRows(*values) if self.reads_embeddings else values[0], hashes[run, CONTENT_HASH])

    def hash_contents(self, _positions: Ints, *details: Array) -> Digests:
        return details[1][:, CONTENT_HASH]

    def _read_run(self, array: RowArray, positions: Ints, checksums: Digests) -> Array:
        first, count = int(positions.min()), int(np.ptp(positions)) + 1
        chunk, offset = divmod(first, self.store.header.chunk_rows)
        size, key = array.columns * np.dtype(array.dtype).itemsize, array.get_chunk_key(chunk)
        read = partial((self.store.location / key).read_range, offset * size, count * size)
        try:
            data = read()
        except ABSENT:
            raise self._make_error(f"has no chunk {key} for row {first}", positions, checksums) from None
        if len(data) == count * size:
            values = data.view(array.dtype).reshape(count, -1)
            values = values if np.array_equal(positions - first, np.arange(count)) else values[positions - first]
            if np.array_equal(digest_each(values), checksums):
                return values
        raise self._make_error(f"has a damaged chunk {key}", positions, checksums)

    def _make_error(self, problem: str, positions: Ints, checksums: Digests) -> Exception:
        """A chunk that differs from the index that was read is not damaged if a writer has changed its rows since."""
        partition, offsets = np.divmod(positions, self.store.header.partition_rows)
        current = Store.find(self.store.location)
        if not current or current.header.lineage != self.store.header.lineage or positions.max() >= current.header.rows:
            return self.store.make_update_error()
        index = current.journal.read_index(int(partition[0]))[0][offsets]
        is_same = (index.checksums == checksums) | (index.embedding_checksums == checksums)
        if not is_same.all() or (index.source_versions == STALE).any():
            return self.store.make_update_error()
        return CorruptionError(f"{self.store.location} {problem}. `pcs-dask verify --repair` redoes it.")


def _read_catalog(output: PartitionedOutput[Any], partition: int) -> Catalog:
    index = output.read_published_index(partition)
    positions = partition * output.header.partition_rows + np.arange(len(index))
    details = np.stack([index.content_hashes, index.checksums, index.embedding_checksums], axis=1)
    shared = {name: getattr(index, name) for name in ("former_ids", "splits", "status", "reasons", "content_hashes")}
    # Versioned by value: redoing a row to the same values leaves all that was made from it up to date.
    return Catalog.create(index.ids, index.checksums, positions, details=details, **shared)
