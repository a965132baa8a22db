"""A store: a Zarr v3 group of vectors or packed codes. docs/formats.md specifies it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pcs_dask.arrays import Array
from pcs_dask.columns import strings, take
from pcs_dask.errors import StorageError
from pcs_dask.fitted import FittedPipeline
from pcs_dask.storage import zarr_keys
from pcs_dask.storage.headers import VERSION_1_LABEL_CHUNK_ROWS, StoreHeader, parse_header
from pcs_dask.storage.location import Location
from pcs_dask.storage.outputs.output import PartitionedOutput
from pcs_dask.storage.outputs.row_index import RowIndex, Status
from pcs_dask.storage.records import FORMAT, CorruptionError, read_if_listed

PINNED_MARKER = "_store/pinned"


class RowArray(NamedTuple):
    name: str
    columns: int
    dtype: str
    dimension: str

    def get_chunk_key(self, chunk: int) -> str:
        return f"{self.name}/c/{chunk}/0"


@dataclass(frozen=True)
class Store(PartitionedOutput[StoreHeader]):
    kind = "store"
    data_keys = r"(vectors|codes|embeddings|id|split|status|steps(/\d+(/\w+)?)?)/(zarr\.json|c(/\d+)+)|" + PINNED_MARKER

    @classmethod
    def get_header_key(cls, location: Location) -> Location:
        return location / "zarr.json"

    @classmethod
    def read_header(cls, location: Location) -> StoreHeader | None:
        record = zarr_keys.read_root(location)
        return parse_header(record, StoreHeader) if record and record["kind"] == cls.kind else None

    @classmethod
    def create(cls, location: Location, pipeline: FittedPipeline, **details: Any) -> Store:
        """Save the fitted steps. The store has no rows, and no array for them, until it is published."""
        array, columns, dtype = ("vectors", pipeline.width, "float32")
        if pipeline.is_packed:
            array, columns, dtype = "codes", pipeline.row_bytes, "uint8"
        layout = {"dims": pipeline.width, "array": array, "columns": columns, "dtype": dtype}
        details |= layout | zarr_keys.write_pipeline(location, pipeline)
        store = cls(location, StoreHeader(embedding_bytes=pipeline.embedding_bytes, **details))
        store.write_header()
        return store

    @property
    def row_arrays(self) -> list[RowArray]:
        header = self.header
        values = RowArray(header.array, header.columns, header.dtype, "dim" if header.array == "vectors" else "byte")
        embeddings = RowArray("embeddings", header.embedding_bytes, "uint8", "embedding_byte")
        return [values, embeddings] if header.embedding_bytes else [values]

    @property
    def is_provisional(self) -> bool:
        return bool(self.header.provisional_rows) and read_if_listed(self.location / PINNED_MARKER) is None

    def pin(self) -> None:
        """Keep `run` from fitting the steps again, because another output depends on them."""
        with suppress(OSError, StorageError):  # The store may be read-only to this user.
            if self.is_provisional:
                (self.location / PINNED_MARKER).write(b"")

    def read_pipeline(self) -> FittedPipeline:
        return zarr_keys.read_pipeline(self.location, self.header)

    def write_header(self) -> None:
        if self.is_published:
            zarr_keys.write_nodes(self.location, self._get_row_nodes())
        zarr_keys.write_root(self.location, self.header, self.get_nodes())

    def get_nodes(self) -> zarr_keys.Nodes:
        return zarr_keys.get_step_nodes(self.header.steps) | (self._get_row_nodes() if self.is_published else {})

    def get_chunk_keys(self, chunk: int) -> list[str]:
        return [array.get_chunk_key(chunk) for array in self.row_arrays]

    def make_blank_rows(self, count: int) -> list[Array]:
        return [np.full((count, a.columns), np.nan if a.dtype == "float32" else 0, a.dtype) for a in self.row_arrays]

    def read_chunk(self, chunk: int, index: RowIndex) -> list[Array]:  # noqa: ARG002
        return [self.read_array_chunk(array, chunk).copy() for array in self.row_arrays]

    def write_chunk(self, chunk: int, arrays: list[Array], index: RowIndex) -> None:  # noqa: ARG002
        for key, values in zip(self.get_chunk_keys(chunk), arrays, strict=True):
            (self.location / key).write(*zarr_keys.encode_numbers(values))

    def write_index_arrays(self, partition: int, index: RowIndex) -> None:
        for key, data in self._encode_index_arrays(partition, index):
            if key.read_if_present() != data:
                key.write(data)

    def iterate_index_chunks(self) -> Iterator[tuple[Location, bytes]]:
        """Yield the key and the expected content of each chunk of `id`, `split` and `status`."""
        indexes = (self.journal.read_index(partition)[0] for partition in self.journal.list_partitions())
        if self.header.format < FORMAT:
            ledger = RowIndex.concatenate([RowIndex.create_pending(0), *indexes])
            indexes = (ledger[start : start + self._text_rows] for start in range(0, len(ledger), self._text_rows))
        for number, index in enumerate(indexes):
            yield from self._encode_index_arrays(number, index)

    @property
    def _text_rows(self) -> int:
        return self.header.partition_rows if self.header.format == FORMAT else VERSION_1_LABEL_CHUNK_ROWS

    def _encode_index_arrays(self, chunk: int, index: RowIndex) -> Iterator[tuple[Location, bytes]]:
        status = take(strings([status.name.lower() for status in Status]), index.status)
        for name, column in {"id": index.ids, "split": index.splits, "status": status}.items():
            yield self.location / f"{name}/c/{chunk}", zarr_keys.encode_strings(column, self._text_rows)

    def _get_row_nodes(self) -> zarr_keys.Nodes:
        header = self.header
        texts = zarr_keys.make_array_node([header.rows], [self._text_rows], "string", ["row"])
        return dict.fromkeys(("id", "split", "status"), texts) | {
            name: zarr_keys.make_array_node([header.rows, columns], [header.chunk_rows, columns], dtype, ["row", axis])
            for name, columns, dtype, axis in self.row_arrays
        }

    def read_array_chunk(self, array: RowArray, chunk: int) -> Array:
        """Return all of a chunk's rows, read-only."""
        data = zarr_keys.read_chunk(key := self.location / array.get_chunk_key(chunk))
        if len(data) != self.header.chunk_rows * array.columns * np.dtype(array.dtype).itemsize:
            raise CorruptionError(f"{key} is damaged: it has the wrong size.")
        return data.view(array.dtype).reshape(self.header.chunk_rows, -1)
