"""The tag table: a directory of Parquet parts with each row's scores and tags, and nothing else."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pcs_dask.arrays import Array, Floats
from pcs_dask.columns import Strings, find, take, to_arrow, to_numpy
from pcs_dask.digests import digest
from pcs_dask.storage.headers import TagsHeader, parse_header
from pcs_dask.storage.location import Location
from pcs_dask.storage.outputs.output import ERASING_MARKER, PartitionedOutput, delete_matching
from pcs_dask.storage.outputs.row_index import RowIndex
from pcs_dask.storage.records import CorruptionError, read_if_listed, read_record, write_record

RESERVED_COLUMNS = ("id", "generation", "tags")
CHECKSUM_PLACEHOLDER = b"\x00checksum-here\x01\x02"
VERSION_1_JOURNAL = "_tags"

type TagChooser = Callable[[Floats, Strings], pa.ListArray]
"""Takes some rows' scores and ids, and returns their lists of tags."""


def get_score_columns(concepts: Sequence[str], reserved: Sequence[str] = RESERVED_COLUMNS) -> list[str]:
    return [f"{concept} (concept)" if concept in reserved else concept for concept in concepts]


@dataclass(frozen=True)
class TagTable(PartitionedOutput[TagsHeader]):
    """Its journal is beside it, since DuckDB and Polars read every file below the directory."""

    choose_tags: TagChooser | None = None
    """Needed only for writing."""

    kind = "tags"
    shares_directory = chunks_hold_ids = True
    data_keys = rf"part-\d+\.parquet|{VERSION_1_JOURNAL}/.*"

    @classmethod
    def get_lock_owner(cls, location: Location) -> Location:
        return location.parent

    @classmethod
    def get_header_key(cls, location: Location) -> Location:
        return cls.get_journal_directory(location) / "header.json"

    @classmethod
    def read_header(cls, location: Location) -> TagsHeader | None:
        record = read_record(cls.get_header_key(location)) or read_record(location / VERSION_1_JOURNAL / "header.json")
        return parse_header(record, TagsHeader) if record else None

    def write_header(self) -> None:
        write_record(self.get_header_key(self.location), self.header)

    def delete_leftovers(self) -> None:
        delete_matching(self.location, f"{VERSION_1_JOURNAL}/.*")
        delete_matching(self.journal.directory, ERASING_MARKER)
        (self.location / VERSION_1_JOURNAL).prune()

    def get_chunk_keys(self, chunk: int) -> list[str]:
        return [f"part-{chunk:08d}.parquet"]

    def make_blank_rows(self, count: int) -> list[Array]:
        return [np.full((count, len(self.header.model.concepts)), np.nan, np.float32)]

    def read_chunk(self, chunk: int, index: RowIndex) -> list[Array]:
        names, (scores,) = get_score_columns(self.header.model.concepts), self.make_blank_rows(self.header.chunk_rows)
        table = self.read_columns(chunk, ["id", "generation", "tags", *names])
        rows = find(table["id"].combine_chunks(), index.ids)
        scores[rows[rows >= 0]] = np.stack([to_numpy(table[name].combine_chunks()) for name in names]).T[rows >= 0]
        return [scores]

    def read_columns(self, chunk: int, names: list[str]) -> pa.Table:
        """Return some columns of a part, which has one row for each valid row of its chunk."""
        data = read_if_listed(key := self._get_part(chunk))
        try:
            part = pq.ParquetFile(pa.BufferReader(data or b""), page_checksum_verification=True)
            if part.schema_arrow.metadata[b"model"].decode() != self._model_token:
                raise CorruptionError(f"{key} was scored by another model.")
            return part.read(names, use_threads=False).select(names)
        except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
            raise CorruptionError(f"{key} is missing, damaged or out of date.") from error

    def write_chunk(self, chunk: int, arrays: list[Array], index: RowIndex) -> None:
        assert self.choose_tags
        model, rows = self.header.model, np.flatnonzero(index.valid_mask)
        ids, scores = take(index.ids, rows), arrays[0][rows]
        generations = to_arrow(np.full(len(rows), model.generation, np.int32))
        columns = [ids, generations, self.choose_tags(scores, ids), *map(to_arrow, np.ascontiguousarray(scores.T))]
        metadata = {"model": self._model_token, "checksum": CHECKSUM_PLACEHOLDER}
        table = pa.Table.from_arrays(
            columns, [*RESERVED_COLUMNS, *get_score_columns(model.concepts)], metadata=metadata
        )
        sink = pa.BufferOutputStream()
        # Scores do not compress.
        compression = {"id": "snappy", "generation": "snappy", "tags.list.element": "snappy"}
        options = {"write_page_checksum": True, "use_dictionary": False, "write_statistics": False}
        pq.write_table(table, sink, compression=compression, **options)
        data = sink.getvalue().to_pybytes()
        head, _, tail = data.rpartition(CHECKSUM_PLACEHOLDER)
        self._get_part(chunk).write(head, digest(data).encode(), tail, temporary_directory=self.journal.directory)

    def is_chunk_whole(self, chunk: int) -> bool:
        """Parquet's own checksums leave out its footer, so a part also carries a digest of all its bytes."""
        data = self._get_part(chunk).read()
        checksum = pq.read_metadata(pa.BufferReader(data)).metadata.get(b"checksum", CHECKSUM_PLACEHOLDER)
        return bool(digest(data.replace(checksum, CHECKSUM_PLACEHOLDER)).encode() == checksum)

    @property
    def _model_token(self) -> str:
        return str(int(self.header.model.lineage, 16) ^ self.header.model.generation)

    def _get_part(self, chunk: int) -> Location:
        return self.location / self.get_chunk_keys(chunk)[0]
