"""Listing a tar in one pass, and reading many of its members in few requests."""

import os
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from posixpath import normpath
from typing import Any

from pcs_dask.errors import InputError
from pcs_dask.sources.images.decoding import UnreadableError
from pcs_dask.sources.images.reader import Content
from pcs_dask.sources.streams import File, translate_read_errors
from pcs_dask.sources.zips import Member, validate_expansion
from pcs_dask.storage.location import Location
from pcs_dask.text import GIB, KIB, MIB, format_size

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
DECOMPRESSORS = {b"\x1f\x8b\x08": "gzip", b"BZh": "bz2", b"\xfd7z": "lzma"}
"""Modules by the first bytes of their files. Some builds of Python lack the last two."""

MAX_MEMBER_BYTES = GIB // 2
FREE_ENTRIES, MIN_ENTRY_BYTES = 250_000, 16
"""A file may always have that many entries, and more if it spends this much of its own size on each."""
CLASS_SUFFIX, MAX_CLASS_BYTES = ".cls", KIB
MAX_REQUEST_BYTES = 32 * MIB
MAX_LOCAL_GAP_BYTES, MAX_REMOTE_GAP_BYTES = 16 * KIB, 2 * MIB
"""Reading this much between two members is cheaper than another request."""


@dataclass(frozen=True)
class TarListing:
    members: dict[str, Member]
    """The regular files by key. A member's `crc` is that of its header block."""
    class_files: dict[str, bytes]
    """The contents of WebDataset's labels, which would otherwise take a request each."""
    unpacked_bytes: int
    is_compressed: bool


def list_tar(file: File) -> TarListing:
    members: dict[str, Member] = {}
    class_files: dict[str, bytes] = {}
    with translate_read_errors(file.location), open_tar_stream(file) as stream:
        limited: Any = _LimitedStream(stream, file)
        with tarfile.open(fileobj=limited, mode="r:", encoding="utf-8") as tar:
            while info := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]
                limited.entry_count += 1
                validate_entry_count(file, limited.entry_count)
                if info.issparse():
                    raise InputError(f"{file.location} holds the sparse file {info.name}. Unpack it first.")
                key = normalize_key(info.name)
                if info.isreg():
                    members[key] = Member(info.offset_data, info.size, crc=zlib.crc32(limited.last_read))
                    if key.lower().endswith(CLASS_SUFFIX) and info.size <= MAX_CLASS_BYTES:
                        class_files[key] = limited.read(info.size)
                elif info.islnk() and (target := normalize_key(info.linkname)) in members:
                    members[key] = members[target]  # Tar stores a hard-linked file once.
                    class_files |= {key: class_files[target]} if target in class_files else {}
        limited.validate_end()
        return TarListing(members, class_files, stream.tell(), type(stream).__module__ in DECOMPRESSORS.values())


def normalize_key(name: str) -> str:
    """A name that leaves the archive with `..` keeps its dots, and so counts as hidden."""
    return normpath(name).lstrip("/")


@contextmanager
def open_tar_stream(file: File) -> Iterator[Any]:
    """Browsers decompress a .tar.gz and keep its name, so the content says how it is compressed."""
    with file.open(MAX_REQUEST_BYTES) as stream:
        decompressor = DECOMPRESSORS.get(stream.read(3))
        stream.seek(0)
        yield import_module(decompressor).open(stream) if decompressor else stream


def validate_entry_count(file: File, entry_count: int, min_entry_bytes: int = MIN_ENTRY_BYTES) -> None:
    if entry_count > (limit := max(FREE_ENTRIES, file.entry.size // min_entry_bytes)):
        raise InputError(
            f"{file.location} has more than {limit:,} entries, the limit for a file of its size. "
            "If you trust it, unpack it or save it without compression."
        )


def get_size_error(size: int) -> UnreadableError | None:
    if size > MAX_MEMBER_BYTES:
        return UnreadableError(f"{format_size(size)} in an archive; the limit is {format_size(MAX_MEMBER_BYTES)}")
    return None


def read_plain_tar(location: Location, members: Iterable[Member]) -> Iterator[Content]:
    """Yield the members of an uncompressed tar, with one ranged read for each run of neighbours."""
    max_gap = MAX_LOCAL_GAP_BYTES if location.is_local else MAX_REMOTE_GAP_BYTES
    return _read_members(location, members, location.read_range, max_gap)


def read_tar_stream(location: Location, stream: Any, members: Iterable[Member]) -> Iterator[Content]:
    def read_range(start: int, size: int) -> bytes:
        stream.seek(start)
        return bytes(stream.read(size))

    return _read_members(location, members, read_range, MAX_LOCAL_GAP_BYTES)


def _read_members(
    location: Location, members: Iterable[Member], read_range: Callable[[int, int], Any], max_gap: int
) -> Iterator[Content]:
    for run in _group_neighbours(members, max_gap):
        if error := get_size_error(run[0].size):
            yield error
            continue
        start = run[0].offset - tarfile.BLOCKSIZE
        with translate_read_errors(location):
            data = memoryview(read_range(start, run[-1].offset + run[-1].size - start))
        for member in run:
            offset = member.offset - start
            header, content = data[offset - tarfile.BLOCKSIZE : offset], data[offset : offset + member.size]
            if zlib.crc32(header) != member.crc or len(content) != member.size:
                raise InputError(f"{location} changed while it was being read. Run the command again.")
            yield bytes(content)


def _group_neighbours(members: Iterable[Member], max_gap: int) -> Iterator[list[Member]]:
    run: list[Member] = []
    for member in members:
        if run and not (
            0 < member.offset - run[-1].offset - run[-1].size <= max_gap
            and member.offset + member.size - run[0].offset <= min(MAX_REQUEST_BYTES, MAX_MEMBER_BYTES)
        ):
            yield run
            run = []
        run.append(member)
    if run:
        yield run


@dataclass
class _LimitedStream:
    """A tar as `tarfile` lists it: reading headers and skipping contents, within the limits."""

    stream: Any
    file: File
    entry_count: int = 0
    last_read: bytes = b""

    def tell(self) -> int:
        return int(self.stream.tell())

    def seek(self, position: int, whence: int = os.SEEK_SET) -> None:
        validate_expansion(self.file, position)
        self.stream.seek(position, whence)

    def read(self, size: int) -> bytes:
        if not 0 <= size <= MIB:
            raise ValueError(f"it has a header of {format_size(size)}")
        validate_expansion(self.file, self.tell())
        self.last_read = self.stream.read(size)
        return self.last_read

    def validate_end(self) -> None:
        """`tarfile` takes a corrupt or missing header for the end. Reading on also checks a compressor's checksum."""
        if self.last_read != bytes(tarfile.BLOCKSIZE):
            raise ValueError("it stops before its end marker")
        while data := self.read(MIB):
            if data.strip(b"\0"):
                raise ValueError("there is more after its end marker, as when archives are concatenated")
