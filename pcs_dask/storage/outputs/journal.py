"""The files in which an output records its rows. Resuming, nightly updates and `verify` all follow from them."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pcs_dask.storage.location import Location
from pcs_dask.storage.outputs.row_index import CommitRecord, Manifest, PartitionEntry, RowIndex
from pcs_dask.storage.records import (
    CorruptionError,
    Record,
    format_current_time,
    read_record,
    read_typed_record,
    read_with_checksum,
    write_record,
    write_with_checksum,
)

JOURNAL_KEYS = r"manifest\.json|success\.json|index/\d+\.arrows|commits/\d+/\d+\.arrows"
VERSION_1_KEYS = r"ledger\.parquet|receipts/\d+\.json"


@dataclass(frozen=True)
class Journal:
    directory: Location

    def read_manifest(self) -> Manifest | None:
        return read_typed_record(self.directory / "manifest.json", Manifest)

    def write_manifest(self, manifest: Manifest) -> None:
        write_record(self.directory / "manifest.json", manifest)

    def list_partitions(self) -> list[int]:
        """Return the partitions that have an index file, whether or not the manifest has them yet."""
        return _parse_numbers((self.directory / "index").list_names())

    def read_index(self, partition: int) -> tuple[RowIndex, str]:
        """Return the index and its digest."""
        data, index_digest = read_with_checksum(self._get_index_key(partition))
        return RowIndex.from_bytes(data), index_digest

    def write_index(self, partition: int, index: RowIndex) -> PartitionEntry:
        return PartitionEntry.from_index(index, write_with_checksum(self._get_index_key(partition), index.to_bytes()))

    def delete_index(self, partition: int) -> None:
        self._get_index_key(partition).delete()

    def has_commits(self) -> bool:
        return any(name.endswith(".arrows") for name in (self.directory / "commits").files())

    def list_commits(self, partition: int) -> list[int]:
        """Return the first offset of each commit record."""
        return _parse_numbers((self.directory / f"commits/{partition}").list_names())

    def read_commit(self, partition: int, offset: int) -> CommitRecord | None:
        with suppress(CorruptionError):
            return CommitRecord.from_bytes(read_with_checksum(self._get_commit_key(partition, offset))[0])
        return None

    def write_commit(self, partition: int, commit: CommitRecord) -> None:
        # A record that a power failure tears or loses only means that its rows are done again.
        key = self._get_commit_key(partition, int(commit.offsets[0]))
        write_with_checksum(key, commit.to_bytes(compression=None), durable=False)

    def delete_commit(self, partition: int, offset: int) -> None:
        self._get_commit_key(partition, offset).delete()

    def record_success(self, **details: Any) -> None:
        write_record(self.directory / "success.json", {"time": format_current_time(), **details})

    def read_last_success(self) -> Record | None:
        return read_record(self.directory / "success.json")

    def _get_index_key(self, partition: int) -> Location:
        return self.directory / f"index/{partition}.arrows"

    def _get_commit_key(self, partition: int, offset: int) -> Location:
        return self.directory / f"commits/{partition}/{offset}.arrows"


def _parse_numbers(names: list[str]) -> list[int]:
    return sorted(int(stem) for name in names if (stem := name.removesuffix(".arrows")).isdecimal())
