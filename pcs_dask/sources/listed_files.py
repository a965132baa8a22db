"""The files of a listing as partitions, which are spooled to disk and not held in memory."""

import tempfile
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from posixpath import dirname
from typing import Any

import numpy as np

from pcs_dask.arrays import Digests
from pcs_dask.columns import Columns, Strings, digest_strings, hash_strings, strings, to_paths
from pcs_dask.digests import digest, digest_each
from pcs_dask.sources.catalog import Catalog
from pcs_dask.sources.directory_names import escape_name
from pcs_dask.sources.source import Partition
from pcs_dask.storage.location import Entry, Location
from pcs_dask.text import MIB

MEAN_PARTITION_FILES = 2**15
MAX_PARTITION_FILES = 2**17


@dataclass(frozen=True, kw_only=True, eq=False)
class FileBatch(Columns):
    keys: Strings
    ids: Strings
    versions: Strings
    details: Digests
    """The size, or an archive's `Member`."""

    @classmethod
    def from_entries(cls, entries: Mapping[str, Entry], version_suffix: str = "") -> FileBatch:
        keys = strings(list(entries))
        ids = keys if all(map(str.isascii, entries)) else strings(list(map(escape_name, entries)))
        sizes = np.array([entry.size for entry in entries.values()], np.uint64)[:, None]
        return cls(
            keys=keys, ids=ids, versions=strings([e.version + version_suffix for e in entries.values()]), details=sizes
        )


class ListedFiles:
    """Batches of files in order. Cuts depend on the names alone, so a new file changes one batch."""

    def __init__(self) -> None:
        self.count = 0
        self._file, self._lock = tempfile.SpooledTemporaryFile(8 * MIB), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._batches: list[tuple[str, str, int, _SpooledBytes]] = []
        self._pending: list[FileBatch] = []
        self._last_id = ""

    @classmethod
    def from_batches(cls, batches: Iterable[FileBatch]) -> ListedFiles:
        files = cls()
        for batch in batches:
            files.append(batch)
        return files

    def append(self, files: FileBatch) -> None:
        self.count += len(files)
        cuts, start = np.flatnonzero(hash_strings(files.keys) % MEAN_PARTITION_FILES == 0) + 1, 0
        while start < len(files):
            limit = start + MAX_PARTITION_FILES - sum(map(len, self._pending))
            cut = min([limit, *cuts[cuts > start][:1].tolist()])
            self._pending.append(files[start:cut])
            if (start := cut) <= len(files):
                self._flush()

    def __iter__(self) -> Iterator[FileBatch]:
        self._flush()
        return (FileBatch.from_bytes(data()) for *_, data in self._batches)

    def get_partitions(self) -> list[Partition]:
        self._flush()
        partitions, position = [], 0
        for key, version, count, data in self._batches:
            partitions.append(Partition(key, version, count, partial(_read_catalog, data, position)))
            position += count
        return partitions

    def to_entries(self, suffixes: tuple[str, ...] = ("",)) -> dict[str, Entry]:
        return {
            key: Entry(size, version)
            for files in self
            for key, size, version in zip(
                to_paths(files.keys), files.details[:, 0].tolist(), files.versions.to_pylist(), strict=True
            )
            if key.lower().endswith(suffixes)
        }

    def read_bytes(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)

    def _flush(self) -> None:
        if self._pending:
            files = FileBatch.concatenate(self._pending)
            with self._lock:
                offset = self._file.seek(0, 2)
                data = _SpooledBytes(self, offset, self._file.write(files.to_bytes("lz4")))
            version = digest([digest_strings(column) for column in (files.keys, files.ids, files.versions)])
            self._batches.append((self._last_id, version, len(files), data))
            self._pending, self._last_id = [], files.ids[-1].as_py()


@dataclass(frozen=True)
class ListedCollection:
    """A listing as the label readers see it."""

    location: Location
    root: Location
    rows: ListedFiles
    others: ListedFiles
    holds_images: bool = True
    known_directories: list[str] | None = None

    @property
    def directories(self) -> list[str]:
        return sorted(set(map(dirname, self.list_ids()))) if self.known_directories is None else self.known_directories

    def list_ids(self, directories: Collection[str] | None = None) -> list[str]:
        selected = None if directories is None else set(directories)
        ids = (name for files in self.rows for name in files.ids.to_pylist())
        return [name for name in ids if selected is None or name.rpartition("/")[0] in selected]

    def list_other_files(self, suffixes: tuple[str, ...]) -> Iterator[str]:
        return (key for files in self.others for key in to_paths(files.keys) if key.lower().endswith(suffixes))


@dataclass(frozen=True)
class _SpooledBytes:
    files: ListedFiles
    offset: int
    size: int

    def __call__(self) -> bytes:
        return self.files.read_bytes(self.offset, self.size)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (bytes, self())  # A worker gets the bytes themselves.


def _read_catalog(read_bytes: Callable[[], bytes], first_position: int) -> Catalog:
    files = FileBatch.from_bytes(read_bytes())
    versions = digest_each(version.encode() for version in files.versions.to_pylist())
    positions = first_position + np.arange(len(files))
    return Catalog.create(files.ids, versions, positions, keys=files.keys, details=files.details)
