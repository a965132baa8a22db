"""Format version 1's journal, which is one ledger of all rows and the receipts written since. It is only read."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pcs_dask.columns import digest_strings, make_blanks, put, strings, to_numpy
from pcs_dask.digests import digest
from pcs_dask.storage.location import Location
from pcs_dask.storage.outputs.journal import Journal
from pcs_dask.storage.outputs.row_index import Manifest, PartitionEntry, RowIndex
from pcs_dask.storage.records import CorruptionError, read_if_listed, read_record

NUMBER_COLUMNS = {
    "status": "status",
    "stamps": "source_versions",
    "contents": "content_hashes",
    "checksums": "checksums",
}


@dataclass(frozen=True)
class Version1Journal(Journal):
    partition_rows: int
    published_digest: str | None

    def read_manifest(self) -> Manifest:
        entries = [PartitionEntry.from_index(*self.read_index(partition)) for partition in self.list_partitions()]
        return Manifest(entries, finished=read_ledger(self.directory)[1] == self.published_digest)

    def list_partitions(self) -> list[int]:
        return list(range(-(-len(read_ledger(self.directory)[0]) // self.partition_rows)))

    def read_index(self, partition: int) -> tuple[RowIndex, str]:
        ledger, ledger_digest = read_ledger(self.directory)
        start = partition * self.partition_rows
        return ledger[start : start + self.partition_rows], digest(ledger_digest, partition)

    def has_commits(self) -> bool:
        return bool(read_ledger(self.directory)[0].valid_mask.any())


def read_ledger(directory: Location) -> tuple[RowIndex, str]:
    """Return the ledger with its receipts applied, and its digest."""
    return _read_ledger(directory, tuple(sorted(directory.files().items())))


@lru_cache(maxsize=2)
def _read_ledger(directory: Location, _file_versions: object) -> tuple[RowIndex, str]:
    if (data := read_if_listed(key := directory / "ledger.parquet")) is None:
        return RowIndex.create_pending(0), ""
    with suppress(pa.ArrowException, OSError, ValueError, KeyError, TypeError):
        table = pq.ParquetFile(pa.BufferReader(data)).read()
        ids, splits = (table[name].combine_chunks() for name in ("ids", "splits"))
        numbers = {name: to_numpy(table[name].combine_chunks()) for name in NUMBER_COLUMNS}
        reasons = dict(json.loads(table.schema.metadata[b"reasons"]))

        def compute_digest() -> str:
            return digest(digest_strings(ids), digest_strings(splits), sorted(reasons.items()), *numbers.values())

        if compute_digest() == table.schema.metadata[b"digest"].decode():
            _apply_receipts(directory / "receipts", numbers, reasons)
            columns = {NUMBER_COLUMNS[name]: column for name, column in numbers.items()}
            texts = put(make_blanks(len(ids)), np.array(list(reasons), int), strings(list(reasons.values())))
            columns |= {"ids": ids, "splits": splits, "reasons": texts}
            return RowIndex(**vars(RowIndex.create_pending(len(ids))) | columns), compute_digest()
    raise CorruptionError(f"{key} is damaged. Make {directory.parent} again with --overwrite.")


def _apply_receipts(directory: Location, numbers: dict[str, np.ndarray], reasons: dict[int, str]) -> None:
    for name in directory.list_names():
        receipt = None
        with suppress(CorruptionError):
            receipt = read_record(directory / name) if name.endswith(".json") else None
        if receipt and (stop := receipt["first"] + len(receipt["status"])) <= len(numbers["status"]):
            for column, values in numbers.items():
                values[receipt["first"] : stop] = np.array(receipt[column], values.dtype)
            for row in range(receipt["first"], stop):
                reasons.pop(row, None)
            reasons.update(receipt["reasons"])
