"""What stores and tag tables have in common: rows in chunks, a journal, and a header that is written last."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from pcs_dask.arrays import Array
from pcs_dask.errors import RunError
from pcs_dask.storage.headers import OutputHeader
from pcs_dask.storage.location import PARTIAL, Location
from pcs_dask.storage.outputs.journal import JOURNAL_KEYS, VERSION_1_KEYS, Journal
from pcs_dask.storage.outputs.row_index import Manifest, RowIndex
from pcs_dask.storage.records import FORMAT, CorruptionError

ERASING_MARKER = "erasing"
"""Exists from the start of an erasure until the next header, so that a lost header differs from a new output."""


@dataclass(frozen=True)
class PartitionedOutput[H: OutputHeader](ABC):
    """Append-only rows. A partition is `partition_rows` consecutive rows with one index, and holds whole chunks."""

    location: Location
    header: H

    kind: ClassVar[str]
    data_keys: ClassVar[str]
    """A pattern for the keys that this kind writes in `location`."""
    shares_directory: ClassVar[bool] = False
    """Whether its journal is in a run's own directory."""
    chunks_hold_ids: ClassVar[bool] = False
    """Whether a chunk must be rewritten when only a row's id or status changes."""

    @classmethod
    def get_lock_owner(cls, location: Location) -> Location:
        """Return the directory that holds `_<kind>`, with the lock and the journal."""
        return location

    @classmethod
    def get_journal_directory(cls, location: Location) -> Location:
        return cls.get_lock_owner(location) / f"_{cls.kind}"

    @classmethod
    def find(cls, location: Location) -> Self | None:
        """Open the output at `location`. None means that there is none, never that its header was lost."""
        if header := cls.read_header(location):
            return cls(location, header)
        names = set(cls.get_journal_directory(location).list_names())
        if names & {"manifest.json", "ledger.parquet"} and ERASING_MARKER not in names:
            raise CorruptionError(
                f"{location} holds rows, but its header is missing. Restore it, or redo the output with --overwrite."
            )
        return None

    @classmethod
    def erase(cls, location: Location) -> None:
        """Delete the keys that this kind writes and nothing else."""
        directory = cls.get_journal_directory(location)
        (directory / ERASING_MARKER).write(b"")
        cls.get_header_key(location).delete()
        delete_matching(location, cls.data_keys)
        delete_matching(directory, f"{JOURNAL_KEYS}|{VERSION_1_KEYS}")

    @property
    def journal(self) -> Journal:
        if self.header.format == FORMAT:
            return Journal(self.get_journal_directory(self.location))
        from pcs_dask.storage.outputs.version_1 import Version1Journal

        return Version1Journal(self.location / f"_{self.kind}", self.header.partition_rows, self.header.manifest)

    @property
    def is_published(self) -> bool:
        return self.header.manifest is not None

    def read_manifest(self) -> Manifest:
        manifest = self.journal.read_manifest() or Manifest()
        if manifest.row_count < self.header.rows:
            raise CorruptionError(f"the manifest of {self.location} is missing or old. Make it again with --overwrite.")
        return manifest

    def is_finished(self, manifest: Manifest) -> bool:
        """Whether the last update ended, and the header shows it."""
        return manifest.finished and (self.header.format < FORMAT or manifest.digest == self.header.manifest)

    def read_published_index(self, partition: int) -> RowIndex:
        index, _ = self.journal.read_index(partition)
        count = self.header.rows - partition * self.header.partition_rows
        return index if len(index) <= count else index[:count]

    def migrate(self) -> Self:
        """Bring the output to the current format. Until the header is replaced, the old journal stays in force."""
        migrated = replace(self, header=replace(self.header, format=FORMAT))
        if self.header.format < FORMAT:
            entries = []
            for partition in self.journal.list_partitions():
                index, _ = self.journal.read_index(partition)
                migrated.write_index_arrays(partition, index)
                entries.append(migrated.journal.write_index(partition, index))
            migrated.journal.write_manifest(Manifest(entries))
            migrated.write_header()
        return migrated

    def delete_leftovers(self) -> None:
        """Delete what killed writers and a finished migration left."""
        delete_matching(self.location, rf"_{self.kind}/({VERSION_1_KEYS}|{ERASING_MARKER})")

    def make_update_error(self) -> RunError:
        return RunError(
            f"{self.location} is in the middle of an update. Let it end, or repeat the command that writes it; then "
            "read it again."
        )

    def write_index_arrays(self, partition: int, index: RowIndex) -> None:  # noqa: B027
        """Show a partition's index to readers that do not know the journal."""

    def is_chunk_whole(self, chunk: int) -> bool:  # noqa: ARG002
        """Check what `read_chunk` does not."""
        return True

    @classmethod
    @abstractmethod
    def get_header_key(cls, location: Location) -> Location: ...

    @classmethod
    @abstractmethod
    def read_header(cls, location: Location) -> H | None: ...

    @abstractmethod
    def write_header(self) -> None: ...

    @abstractmethod
    def get_chunk_keys(self, chunk: int) -> list[str]: ...

    @abstractmethod
    def make_blank_rows(self, count: int) -> list[Array]:
        """Return the values of rows that were not written and, if the output keeps them, their embeddings."""

    @abstractmethod
    def read_chunk(self, chunk: int, index: RowIndex) -> list[Array]:
        """Return new arrays of `chunk_rows` rows, or raise CorruptionError. `index` covers the chunk's rows."""

    @abstractmethod
    def write_chunk(self, chunk: int, arrays: list[Array], index: RowIndex) -> None: ...


def delete_matching(directory: Location, pattern: str) -> None:
    """Delete the keys that match `pattern`, and partial files."""
    for key in directory.files():
        if re.fullmatch(pattern, key) or PARTIAL.search(key):
            (directory / key).delete()
