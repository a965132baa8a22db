"""Local paths.

fsspec's `LocalFileSystem` is not used: it has no durable write, reports times as floats, omits the directories that it
cannot list, does not follow links to directories, and its import adds a tenth to a short command.
"""

import glob
import os
import secrets
import shutil
from collections.abc import Buffer, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_ISDIR
from typing import IO, Any

import numpy as np

from pcs_dask.arrays import Array
from pcs_dask.storage.filesystems.base import ABSENT, Entry, FileSystem


class LocalFileSystem(FileSystem):
    def __init__(self, path: str) -> None:
        self._path = Path(path)

    def read_bytes(self) -> bytes:
        return self._path.read_bytes()

    def read_range(self, start: int, size: int) -> Array:
        return np.fromfile(self._path, np.uint8, count=size, offset=start)

    def open_reader(self, read_ahead_bytes: int | None) -> Any:  # noqa: ARG002
        return self._path.open("rb")

    @contextmanager
    def open_writer(self, durable: bool, temporary_directory: str | None) -> Iterator[IO[bytes]]:
        directory = self._path.parent
        directory.mkdir(parents=True, exist_ok=True)
        partial_path = Path(temporary_directory or directory) / f".{secrets.token_hex(8)}.partial"
        try:
            with partial_path.open("wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial_path.replace(self._path)
        except OSError as error:
            if error.errno and error.filename in (None, str(partial_path)):
                error.filename = str(self._path)
            raise
        finally:
            partial_path.unlink(missing_ok=True)
        if durable and os.name == "posix":
            _sync_directory(directory)

    def write_parts(self, parts: Sequence[Buffer], durable: bool, temporary_directory: str | None) -> None:
        with self.open_writer(durable, temporary_directory) as file:
            file.writelines(parts)

    def create_file(self, data: bytes) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("xb") as file:
            file.write(data)

    def delete_file(self) -> None:
        self._path.unlink()

    def delete_tree(self) -> None:
        shutil.rmtree(self._path, ignore_errors=True)

    def delete_empty_directories(self) -> None:
        for directory, _, _ in self._path.walk(top_down=False):
            with suppress(OSError):
                directory.rmdir()

    def get_entry(self) -> Entry | None:
        stat = self._path.stat()
        return None if S_ISDIR(stat.st_mode) else _make_entry(stat)

    def list_names(self) -> list[str]:
        return os.listdir(self._path)  # noqa: PTH208

    def list_files(self) -> dict[str, Entry]:
        # A link to a directory above is a cycle too, so listing a tree in parts gives what listing it whole gives.
        try:
            above = tuple((stat.st_dev, stat.st_ino) for stat in map(Path.stat, self._path.parents))
        except ABSENT:
            return {}
        return dict(_walk_files(str(self._path), "", above))

    def match_files(self, pattern: str) -> dict[str, Entry]:
        entries = {}
        for key in glob.iglob(pattern, root_dir=self._path, recursive=True):  # noqa: PTH207
            with suppress(*ABSENT):
                if entry := LocalFileSystem(f"{self._path}/{key}").get_entry():
                    entries[key] = entry
        return entries


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _walk_files(directory: str, prefix: str, ancestors: tuple[tuple[int, int], ...]) -> Iterator[tuple[str, Entry]]:
    try:
        stat, entries = Path(directory).stat(), list(os.scandir(directory))
    except ABSENT:
        return
    identity = stat.st_dev, stat.st_ino
    if identity in ancestors:  # A symbolic link forms a cycle.
        return
    for entry in entries:
        if entry.is_dir():
            if entry.name != "lost+found":
                yield from _walk_files(entry.path, f"{prefix}{entry.name}/", (*ancestors, identity))
        elif entry.is_file():
            try:
                file_stat = entry.stat()
            except ABSENT:
                continue
            yield prefix + entry.name, _make_entry(file_stat)


def _make_entry(stat: os.stat_result) -> Entry:
    # ctime detects a copy that preserved the previous size and mtime.
    return Entry(stat.st_size, f"{stat.st_size}-{stat.st_mtime_ns}-{stat.st_ctime_ns}")
