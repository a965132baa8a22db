"""The index of one shard: its rows' names and offsets, and their other columns.

Building it means reading the shard, so the driver's machine caches it under the shard's URL and version.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Literal, Self

import pyarrow as pa
import pyarrow.compute as pc

from pcs_dask.arrays import Digests
from pcs_dask.columns import Columns, Strings, is_blank
from pcs_dask.digests import digest
from pcs_dask.errors import RunError
from pcs_dask.sources.directory_names import SPLIT_OF_WORD
from pcs_dask.sources.streams import File
from pcs_dask.storage.cache_directory import get_cache_directory
from pcs_dask.storage.location import Location
from pcs_dask.storage.records import CorruptionError, read_typed_record, write_record
from pcs_dask.storage.scratch import ScratchDirectory

INDEX_VERSION = 1
MAX_BLOCK_ROWS = 2**16
SAMPLED_DIRECTORIES = 8
HEADER_NAME = "header.json"

type ShardFormat = Literal["tar", "parquet", "manifest"]


@dataclass(frozen=True, kw_only=True, eq=False)
class IndexedRows(Columns):
    names: Strings
    splits: Strings
    versions: Digests
    urls: Strings
    """Blank for an image that lies in the shard itself."""
    details: Digests


@dataclass(frozen=True, kw_only=True)
class BlockEntry:
    """Up to MAX_BLOCK_ROWS consecutive rows, which become one partition."""

    row_count: int
    rows_digest: str
    attributes_digest: str
    attribute_names: list[str]
    directories: list[str]
    """Those that are named like a split, and a few of the others."""
    has_splits: bool
    has_unique_names: bool = False
    """The names are the user's own ids, so the shard's name is not put before them."""
    has_remote_urls: bool = False
    is_reusable: bool = True
    """False if the rows' versions depend on other files than the shard."""
    sequential_rows: int = 1
    """Reading a row may mean decoding this many rows before it."""


@dataclass(frozen=True)
class Block:
    entry: BlockEntry
    rows: bytes
    attributes: bytes

    @classmethod
    def encode(cls, rows: IndexedRows, attributes: pa.Table, **properties: Any) -> Self:
        """`attributes` are the columns that may hold labels."""
        sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        with pa.ipc.new_stream(sink, attributes.schema, options=options) as writer:
            writer.write_table(attributes)
        row_bytes, attribute_bytes = rows.to_bytes(), sink.getvalue().to_pybytes()
        entry = BlockEntry(
            row_count=len(rows),
            rows_digest=digest(row_bytes),
            attributes_digest=digest(attribute_bytes),
            attribute_names=attributes.column_names,
            directories=_summarize_directories(rows.names),
            has_splits=not is_blank(rows.splits).all(),
            **properties,
        )
        return cls(entry, row_bytes, attribute_bytes)


@dataclass(frozen=True)
class IndexHeader:
    version: str
    shard_format: ShardFormat
    blocks: list[BlockEntry]
    file_sizes: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class CachedBytes:
    """A cache file that is named by its digest."""

    location: Location

    def __call__(self) -> bytes:
        if (data := self.location.read_if_present()) is None or digest(data) != self.location.name:
            (self.location.parent / HEADER_NAME).delete()
            raise RunError(f"the cached index {self.location} is missing or corrupt. Run the command again.")
        return data

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (bytes, self())  # A worker gets the bytes themselves.


@dataclass(frozen=True)
class ShardIndex:
    directory: Location
    header: IndexHeader

    @classmethod
    def find(cls, file: File, key: str | None) -> Self | None:
        """Return the cached index, if it is complete and of this version of the file."""
        directory = _get_index_directory(file, key)
        with suppress(CorruptionError):
            header = read_typed_record(directory / HEADER_NAME, IndexHeader)
            if header and header.version == file.entry.version and all(block.is_reusable for block in header.blocks):
                sizes = {name: entry.size for name, entry in directory.files().items()}
                return cls(directory, header) if header.file_sizes.items() <= sizes.items() else None
        return None

    @classmethod
    def save(cls, file: File, key: str | None, shard_format: ShardFormat, blocks: Iterable[Block]) -> Self:
        """Replace the cached index of any earlier version."""
        directory, header = _get_index_directory(file, key), IndexHeader(file.entry.version, shard_format, [])
        for block in blocks:
            header.blocks.append(entry := block.entry)
            for name, data in ((entry.rows_digest, block.rows), (entry.attributes_digest, block.attributes)):
                (directory / name).write(data, durable=False)
                header.file_sizes[name] = len(data)
        write_record(directory / HEADER_NAME, header, durable=False)
        for name in set(directory.list_names()) - {HEADER_NAME, *header.file_sizes}:
            if not name.startswith("."):  # Another process may be writing it.
                (directory / name).delete()
        return cls(directory, header)

    def get_rows_reader(self, block: BlockEntry) -> CachedBytes:
        return CachedBytes(self.directory / block.rows_digest)

    def read_attributes(self, block: BlockEntry) -> pa.Table:
        return pa.ipc.open_stream(CachedBytes(self.directory / block.attributes_digest)()).read_all()


def list_directories(names: Strings) -> Strings:
    """Return the directory of each name; an empty string stands for the root."""
    return pc.replace_substring_regex(names, "/?[^/]*$", "", max_replacements=1)


def split_into_blocks(row_count: int) -> Iterator[slice]:
    return (slice(start, start + MAX_BLOCK_ROWS) for start in range(0, row_count, MAX_BLOCK_ROWS))


def _summarize_directories(names: Strings) -> list[str]:
    """Keep what `find_split_directories` needs, since a block may have as many directories as rows."""
    directories = pc.unique(list_directories(names))
    pattern = rf"^((?:[^/]*/)*?[^/]*(?i:{'|'.join(SPLIT_OF_WORD)})[^/]*)(?:/.*)?$"
    splits = pc.unique(
        pc.replace_substring_regex(directories.filter(pc.match_substring_regex(directories, pattern)), pattern, r"\1")
    )
    return sorted({*splits[: 128 * SAMPLED_DIRECTORIES].to_pylist(), *directories[:SAMPLED_DIRECTORIES].to_pylist()})


def _get_index_directory(file: File, key: str | None) -> Location:
    return _get_writable_root(str(get_cache_directory() / "indexes"))[0] / digest(INDEX_VERSION, file.location.url, key)


@cache
def _get_writable_root(path: str) -> tuple[Location, ScratchDirectory | None]:
    """Without a writable cache directory, as in a read-only container, the indexes last as long as the process."""
    with suppress(OSError):
        (Location(path) / "CACHEDIR.TAG").write(b"Signature: 8a477f597d28d172789f06886806bc55\n", durable=False)
        return Location(path), None
    return Location((scratch := ScratchDirectory()).path), scratch
