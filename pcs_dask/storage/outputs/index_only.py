"""An output without values, by which a run that stores no vectors still tracks its source's rows."""

from dataclasses import dataclass

import numpy as np

from pcs_dask.arrays import Array
from pcs_dask.storage.headers import OutputHeader
from pcs_dask.storage.location import Location
from pcs_dask.storage.outputs.output import ERASING_MARKER, PartitionedOutput, delete_matching
from pcs_dask.storage.outputs.row_index import RowIndex
from pcs_dask.storage.records import read_typed_record, write_record


@dataclass(frozen=True)
class IndexOnlyOutput(PartitionedOutput[OutputHeader]):
    kind = "index"
    shares_directory = True
    data_keys = ""

    @classmethod
    def get_header_key(cls, location: Location) -> Location:
        return cls.get_journal_directory(location) / "header.json"

    @classmethod
    def read_header(cls, location: Location) -> OutputHeader | None:
        return read_typed_record(cls.get_header_key(location), OutputHeader)

    def delete_leftovers(self) -> None:
        delete_matching(self.journal.directory, ERASING_MARKER)

    def write_header(self) -> None:
        write_record(self.get_header_key(self.location), self.header)

    def get_chunk_keys(self, chunk: int) -> list[str]:  # noqa: ARG002
        return []

    def make_blank_rows(self, count: int) -> list[Array]:
        return [np.zeros((count, 1), np.uint8)]

    def read_chunk(self, chunk: int, index: RowIndex) -> list[Array]:  # noqa: ARG002
        return self.make_blank_rows(self.header.chunk_rows)

    def write_chunk(self, chunk: int, arrays: list[Array], index: RowIndex) -> None:
        pass
