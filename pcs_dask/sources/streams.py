"""The bytes behind an array or an archive: a plain file, or a compressed stream that is unpacked once."""

import errno
import gzip
import io
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from pcs_dask.errors import InputError, RunError, StorageError, iterate_causes
from pcs_dask.storage.location import Entry, Location
from pcs_dask.storage.scratch import ScratchDirectory
from pcs_dask.text import KIB, MIB, format_size

IN_MEMORY_BYTES = 16 * MIB
"""A compressed stream up to this size is unpacked whenever it is read; a larger one goes to a temporary file."""

READ_AHEAD_BYTES = 256 * KIB

type Opener = Callable[[], AbstractContextManager[Any]]


@contextmanager
def translate_decoder_errors(message: str) -> Iterator[None]:
    """Turn a library's error about a file's content into an InputError. Storage and system errors pass unchanged."""
    try:
        yield
    except Exception as error:  # Decoders raise many types, and some wrap the errors of the file that they read.
        if storage_error := next((cause for cause in iterate_causes(error) if isinstance(cause, StorageError)), None):
            raise storage_error from None
        if isinstance(error, InputError | RunError | MemoryError) or _is_system_failure(error):
            raise
        raise InputError(f"{message}: {str(error) or type(error).__name__}") from None


def translate_read_errors(location: Location) -> AbstractContextManager[None]:
    return translate_decoder_errors(f"cannot read {location}, which may be damaged or still being written")


def _is_system_failure(error: Exception) -> bool:
    if not isinstance(error, OSError) or isinstance(error, gzip.BadGzipFile):
        return False
    # A damaged offset makes a seek fail with EINVAL.
    return error.errno != errno.EINVAL and bool(error.errno or type(error) is not OSError)


@dataclass(frozen=True)
class File:
    """A file as it was when the work was planned."""

    location: Location
    entry: Entry

    @property
    def suffix(self) -> str:
        return self.location.suffix

    @contextmanager
    def open(self, read_ahead_bytes: int = READ_AHEAD_BYTES) -> Iterator[Any]:
        with self.location.open(read_ahead_bytes) as file:
            if file.seek(0, os.SEEK_END) != self.entry.size:  # The offsets that were planned no longer hold.
                raise InputError(f"{self.location} changed while it was being read. Run the command again.")
            file.seek(0)
            yield file


class Unpacked:
    """Random access to a stream of at most `size` bytes that can only be decoded from its start.

    The first reader makes the copy, and the other threads and processes of its machine share it. It is deleted with
    the object that planned it.
    """

    def __init__(self, stream: Opener, size: int, location: Location, often: bool = False) -> None:
        """A stream that is opened `often` is worth a copy, however small."""
        self._stream, self._size, self._location = stream, size, location
        self.in_memory = size <= IN_MEMORY_BYTES and not often
        self._scratch = None if self.in_memory else ScratchDirectory()

    def open(self) -> Any:
        if not self.in_memory:
            return self._get_copy().open()
        with self._stream() as stream:
            return io.BytesIO(stream.read(self._size + 1))  # Reaching the end makes the decoder check its checksum.

    def _get_copy(self) -> Location:
        from filelock import FileLock

        assert self._scratch
        directory = self._scratch.path
        if not os.access(directory, os.W_OK):
            directory = _get_worker_scratch(directory).path
        if not (copy := Location(directory) / "unpacked").get_entry():
            with FileLock(f"{directory}/lock"):
                if not copy.get_entry():
                    self._unpack(copy)
        return copy

    def _unpack(self, copy: Location) -> None:
        if self._size > (free := shutil.disk_usage(copy.parent.url).free):
            raise InputError(
                f"{self._location} unpacks to {format_size(self._size)}, and {copy.parent.parent} has "
                f"{format_size(free)} free. Set TMPDIR to a larger disk, or save it without compression."
            )
        with self._stream() as stream, copy.writing(durable=False) as file:
            while file.tell() <= self._size and (data := stream.read(MIB)):
                file.write(data)


@lru_cache(maxsize=8)
def _get_worker_scratch(_driver_directory: str) -> ScratchDirectory:
    """A worker on another machine keeps its own copies."""
    return ScratchDirectory()
