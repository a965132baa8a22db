"""The operations that `Location` needs from a file system."""

from abc import ABC, abstractmethod
from collections.abc import Buffer, Sequence
from contextlib import AbstractContextManager
from typing import IO, Any, NamedTuple

from pcs_dask.arrays import Array

ABSENT = (FileNotFoundError, NotADirectoryError)
"""The only errors that mean that a key does not exist."""


class Entry(NamedTuple):
    size: int
    version: str
    """Changes whenever the content may have changed."""


class FileSystem(ABC):
    """Operations on one path or URL. Reading a key that does not exist raises one of `ABSENT`."""

    @property
    def has_flat_listing(self) -> bool:
        return True

    @abstractmethod
    def read_bytes(self) -> bytes: ...

    @abstractmethod
    def read_range(self, start: int, size: int) -> Array: ...

    @abstractmethod
    def open_reader(self, read_ahead_bytes: int | None) -> Any: ...

    @abstractmethod
    def open_writer(self, durable: bool, temporary_directory: str | None) -> AbstractContextManager[IO[bytes]]: ...

    @abstractmethod
    def write_parts(self, parts: Sequence[Buffer], durable: bool, temporary_directory: str | None) -> None: ...

    @abstractmethod
    def create_file(self, data: bytes) -> None:
        """Write the key atomically if it does not exist, and raise otherwise."""

    @abstractmethod
    def delete_file(self) -> None: ...

    @abstractmethod
    def delete_tree(self) -> None: ...

    @abstractmethod
    def delete_empty_directories(self) -> None: ...

    @abstractmethod
    def get_entry(self) -> Entry | None:
        """Return None for a directory."""

    @abstractmethod
    def list_names(self) -> list[str]: ...

    @abstractmethod
    def list_files(self) -> dict[str, Entry]: ...

    @abstractmethod
    def match_files(self, pattern: str) -> dict[str, Entry]: ...
