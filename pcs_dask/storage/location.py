"""A local path or an fsspec URL. Every byte that is read or written goes through here."""

from __future__ import annotations

import os
import re
from collections.abc import Buffer
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from posixpath import splitext
from typing import IO, Any

from pcs_dask.arrays import Array
from pcs_dask.errors import InputError
from pcs_dask.storage.filesystems.base import ABSENT, Entry, FileSystem
from pcs_dask.storage.filesystems.local import LocalFileSystem

__all__ = ["ABSENT", "PARTIAL", "Entry", "Location", "PathLike", "validate_no_credentials"]

PARTIAL = re.compile(r"(^|/)\.[0-9a-f]{16}\.partial$")
"""Matches a local file that was being written when its process died."""

WILDCARD = re.compile(r"[*?[]")
AZURE_CONTAINER = re.compile(r"\b(abfss?|az)://[a-z0-9$-]{3,63}@(?=[a-z0-9.-]+(/|$))")
HOST_AND_PORT = re.compile(r"\b(https?|s?ftp|ssh|smb|(web)?hdfs|tcp|tls)://(\[[0-9a-fA-F:.]+\]|[\w.-]+)(:\d+)?/")
CREDENTIALS = re.compile(r"://[^/]*@|://[^/]*:.*@|\?.*=")
"""Matches user information, also a password that contains a slash, or a query."""

type PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Location:
    url: str

    @classmethod
    def from_path(cls, path: PathLike | Location) -> Location:
        if isinstance(path, Location):
            return path
        url = os.fspath(path).removeprefix("file://")
        if not url.strip():
            raise InputError("a path is empty. Write . for the current directory.")
        if "://" not in url:
            return cls(str(Path(url).expanduser().absolute()))
        validate_no_credentials(url)
        return cls(url.rstrip("/"))

    def __truediv__(self, key: str) -> Location:
        return Location(f"{self.url}/{key}")

    def __str__(self) -> str:
        return self.url.removeprefix(f"{Path.cwd()}/")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return splitext(self.name)[1].lower()

    @property
    def parent(self) -> Location:
        return Location(self.url.rpartition("/")[0] or "/")

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    @property
    def can_list_in_parts(self) -> bool:
        """Whether finding no file in a subdirectory means that it is empty. Over HTTP its page may be missing."""
        return self._get_filesystem().has_flat_listing

    def holds(self, other: Location) -> bool:
        """Whether `other` is this location or is below it, with symbolic links resolved."""
        outer, inner = (os.path.realpath(each.url) if each.is_local else each.url for each in (self, other))
        return f"{inner}/".startswith(f"{outer}/")

    def read(self) -> bytes:
        return self._get_filesystem().read_bytes()

    def read_if_present(self) -> bytes | None:
        try:
            return self.read()
        except ABSENT:
            return None

    def read_range(self, start: int, size: int) -> Array:
        """Return up to `size` bytes."""
        return self._get_filesystem().read_range(start, size)

    def open(self, read_ahead_bytes: int | None = None) -> Any:
        """Return a seekable binary file. Without `read_ahead_bytes`, object stores read tens of megabytes ahead."""
        return self._get_filesystem().open_reader(read_ahead_bytes)

    def write(self, *parts: Buffer, durable: bool = True, temporary_directory: Location | None = None) -> None:
        """Replace the key atomically. If `durable`, it survives a power failure once this returns."""
        self._get_filesystem().write_parts(parts, durable, temporary_directory.url if temporary_directory else None)

    def writing(
        self, durable: bool = True, temporary_directory: Location | None = None
    ) -> AbstractContextManager[IO[bytes]]:
        """Yield a file that replaces the key if the block ends without an error.

        A local file is first written into `temporary_directory`, which must exist; by default, beside the key.
        """
        return self._get_filesystem().open_writer(durable, temporary_directory.url if temporary_directory else None)

    def create(self, data: bytes) -> None:
        """Write the key if it does not exist. A conflict raises an OSError or a StorageError."""
        self._get_filesystem().create_file(data)

    def delete(self) -> None:
        """Delete one key, if it exists."""
        with suppress(*ABSENT):
            self._get_filesystem().delete_file()

    def delete_tree(self) -> None:
        self._get_filesystem().delete_tree()
        for key in self.files():
            (self / key).delete()

    def prune(self) -> None:
        """Delete the empty local directories here and below."""
        self._get_filesystem().delete_empty_directories()

    def get_entry(self) -> Entry | None:
        """Describe the file here; None for a directory or an absent key."""
        try:
            return self._get_filesystem().get_entry()
        except ABSENT:
            return None

    def list_names(self) -> list[str]:
        """Return the names directly inside this directory or, for a glob, the keys of its files."""
        return self._list_names() or (sorted(matched[1]) if (matched := self.match_glob()) else [])

    def match_glob(self) -> tuple[Location, dict[str, Entry]] | None:
        """Read the path as a glob, and return the directory that it starts from and the files that it matches.

        A name that exists is literal, so that a directory such as `photos [2020]` is not a pattern.
        """
        root = self
        while WILDCARD.search(root.url) and not (root.get_entry() or root._list_names()):
            root = root.parent
        if pattern := self.url[len(root.url) :].lstrip("/"):
            with suppress(*ABSENT):
                if files := root._get_filesystem().match_files(pattern):
                    return root, files
        return None

    def files(self) -> dict[str, Entry]:
        """Return every file below this directory, by relative key. A directory that cannot be listed is an error."""
        return self._get_filesystem().list_files()

    def _list_names(self) -> list[str]:
        try:
            return sorted(self._get_filesystem().list_names())
        except ABSENT:
            return []

    def _get_filesystem(self) -> FileSystem:
        if self.is_local:
            return LocalFileSystem(self.url)
        from pcs_dask.storage.filesystems.remote import RemoteFileSystem

        return RemoteFileSystem(self.url)


def validate_no_credentials(url: str) -> None:
    """Refuse a URL that could contain a secret, without repeating it."""
    if CREDENTIALS.search(HOST_AND_PORT.sub("://host/", AZURE_CONTAINER.sub("://", url))):
        raise InputError(
            "a URL contains a user name, a password, a token or a query, which would be stored and shown. "
            "Give credentials through the environment or a profile."
        )
