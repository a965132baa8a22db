"""Zip and tar archives, seen as directories. Nothing in them is ever written out under its own name."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

from pcs_dask.sources.images.decoding import UnreadableError
from pcs_dask.sources.images.reader import Content
from pcs_dask.sources.images.tars import (
    TAR_SUFFIXES,
    get_size_error,
    list_tar,
    normalize_key,
    open_tar_stream,
    read_plain_tar,
    read_tar_stream,
)
from pcs_dask.sources.streams import File, Unpacked, translate_read_errors
from pcs_dask.sources.zips import Member, decompress_member, list_zip, read_packed, validate_expansion
from pcs_dask.storage.location import Entry, Location


def is_archive(name: str) -> bool:
    return name.lower().endswith((".zip", *TAR_SUFFIXES))


@dataclass(frozen=True)
class Archive:
    """What a worker needs, beside a member's offset, to read it."""

    file: File
    is_zip: bool
    unpacked: Unpacked | None = None

    def fetch(self, _keys: list[str], details: list[list[int]]) -> Iterator[Content]:
        return self.read_members([Member(*row) for row in details])

    def read_members(self, members: list[Member]) -> Iterator[Content]:
        location = self.file.location
        if not (self.is_zip or self.unpacked):
            yield from read_plain_tar(location, members)
            return
        with translate_read_errors(location), (self.unpacked or self.file).open() as stream:
            if self.is_zip:
                yield from (_read_zip_member(stream, member) for member in members)
            else:
                yield from read_tar_stream(location, stream, members)


@dataclass(frozen=True)
class Inside(Location):
    """A file or directory in an archive. It can be listed and read."""

    archive: Archive = field(compare=False)
    members: Mapping[str, Member] = field(compare=False, repr=False)
    class_files: Mapping[str, bytes] = field(compare=False, repr=False)

    @property
    def key(self) -> str:
        return self.url[len(self.archive.file.location.url) + 1 :]

    @property
    def parent(self) -> Inside:
        return replace(self, url=super().parent.url) if self.key else self

    def __truediv__(self, key: str) -> Inside:
        return replace(self, url=f"{self.url}/{key}")

    def list_members(self) -> dict[str, Member]:
        prefix = self.key and f"{self.key}/"
        return {key[len(prefix) :]: member for key, member in self.members.items() if key.startswith(prefix)}

    def list_names(self) -> list[str]:
        return sorted({key.partition("/")[0] for key in self.list_members()})

    def get_entry(self) -> Entry | None:
        return self._make_entry(self.members[self.key]) if self.key in self.members else None

    def files(self) -> dict[str, Entry]:
        return {key: self._make_entry(member) for key, member in self.list_members().items()}

    def read(self) -> bytes:
        if self.key not in self.members:
            raise FileNotFoundError(self.url)
        if self.key in self.class_files:
            return self.class_files[self.key]
        with translate_read_errors(self):
            if isinstance(content := next(self.archive.read_members([self.members[self.key]])), UnreadableError):
                raise content
        return content

    def _make_entry(self, member: Member) -> Entry:
        # A tar has no checksums, and its times may be set at will: any change to it may be a change to each member.
        version = member.crc if self.archive.is_zip else f"{member.offset}-{self.archive.file.entry.version}"
        return Entry(member.size, f"{member.size}-{version}")


@lru_cache(maxsize=2)  # The images and the labels come from one listing, and one unpacked copy.
def open_archive(file: File) -> Inside:
    if file.suffix == ".zip":
        members = {normalize_key(name): member for name, member in list_zip(file).items()}
        validate_expansion(file, sum(member.size for member in members.values()))
        return Inside(file.location.url, Archive(file, is_zip=True), members, {})
    tar, unpacked = list_tar(file), None
    if tar.is_compressed:
        unpacked = Unpacked(partial(open_tar_stream, file), tar.unpacked_bytes, file.location, often=True)
    return Inside(file.location.url, Archive(file, is_zip=False, unpacked=unpacked), tar.members, tar.class_files)


def _read_zip_member(stream: Any, member: Member) -> Content:
    if error := get_size_error(max(member.size, member.packed_size)):
        return error
    packed = read_packed(stream, member)
    try:
        return decompress_member(packed, member)
    except MemoryError:
        raise
    except Exception:  # Decoders raise many types on corrupt data; no I/O happens here.
        return UnreadableError("damaged in the archive")
