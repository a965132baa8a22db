"""URLs, through fsspec. Every failure other than "not found" is a StorageError."""

import io
import re
import secrets
import tempfile
from collections.abc import Buffer, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any
from urllib.parse import urlsplit

import fsspec
import numpy as np
from fsspec.asyn import AsyncFileSystem
from fsspec.utils import glob_translate

from pcs_dask.arrays import Array
from pcs_dask.errors import InputError
from pcs_dask.storage.filesystems.base import Entry, FileSystem
from pcs_dask.storage.filesystems.failures import call_storage
from pcs_dask.storage.scratch import get_scratch_prefix

VERSION_FIELDS = (
    *("ETag", "etag", "blob_id", "xet_hash", "generation", "mtime"),
    *("LastModified", "last_modified", "Content-MD5", "Digest", "Last-Modified", "created"),
)
"""The keys of fsspec's `info` that identify a file's version, in order of preference."""

LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")
ESCAPED_COLONS = "pcs-dask-double-colon"

type Info = dict[str, Any]


class RemoteFileSystem(FileSystem):
    def __init__(self, url: str) -> None:
        self._url = url
        self._filesystem, self._path = call_storage("open", url, lambda: _resolve_url(url))

    def read_bytes(self) -> bytes:
        # s3fs otherwise sends a HEAD first, to decide whether to split the GET.
        options = {"max_concurrency": 1} if self._url.startswith(("s3://", "s3a://")) else {}
        return bytes(self._call("read", "cat_file", self._path, **options))

    def read_range(self, start: int, size: int) -> Array:
        data = np.frombuffer(self._call("read", "cat_file", self._path, start=start, end=start + size), np.uint8)
        return data if len(data) <= size else data[start : start + size]  # An HTTP server may ignore the range.

    def open_reader(self, read_ahead_bytes: int | None) -> Any:
        return _RemoteReader(self._call("read", "open", self._path, "rb", block_size=read_ahead_bytes), self._url)

    @contextmanager
    def open_writer(self, durable: bool, temporary_directory: str | None) -> Iterator[IO[bytes]]:  # noqa: ARG002
        with tempfile.NamedTemporaryFile(prefix=get_scratch_prefix()) as spool:
            yield spool
            spool.flush()
            call_storage("write", self._url, lambda: self._filesystem.put_file(spool.name, self._path))

    def write_parts(self, parts: Sequence[Buffer], durable: bool, temporary_directory: str | None) -> None:  # noqa: ARG002
        self._call("write", "pipe_file", self._path, b"".join(parts))

    def create_file(self, data: bytes) -> None:
        self._call("write", "pipe_file", self._path, data, mode="create")

    def delete_file(self) -> None:
        self._call("delete", "rm_file", self._path)

    def delete_tree(self) -> None:
        """An object store has no operation on a whole prefix, so `Location` deletes each key."""

    def delete_empty_directories(self) -> None:
        """An object store has no directories."""

    def get_entry(self) -> Entry | None:
        info = self._call("read", "info", self._path)
        return _make_entry(info) if _is_file(info) else None

    def list_names(self) -> list[str]:
        return list(self._list_directory(self._path))

    def list_files(self) -> dict[str, Entry]:
        if self.has_flat_listing:
            return self._make_entries(self._find_files(self._path))
        try:
            self._list_directory(self._path)
        except FileNotFoundError:  # Only for the root: below it, a missing directory makes the listing incomplete.
            return {}
        return self._make_entries(self._walk_files(self._path, None))

    def match_files(self, pattern: str) -> dict[str, Entry]:
        matches = re.compile(glob_translate(pattern)).match
        if "**" in pattern:
            return {key: entry for key, entry in self.list_files().items() if matches(key)}
        files = self._walk_files(self._path, pattern.count("/"))
        return self._make_entries({key: info for key, info in files.items() if matches(key)})

    def _call(self, action: str, method: str, path: str, *arguments: Any, **options: Any) -> Any:
        """Call an fsspec method on `path`, which is this URL's path or one below it."""
        url = self._url + path[len(self._path) :]
        return call_storage(action, url, lambda: getattr(self._filesystem, method)(path, *arguments, **options))

    @property
    def has_flat_listing(self) -> bool:
        """Whether `find` is the store's own. fsspec's generic one omits the directories that it fails to list."""
        cls = type(self._filesystem)
        if issubclass(cls, AsyncFileSystem):
            return cls._find is not AsyncFileSystem._find
        return cls.find is not fsspec.AbstractFileSystem.find

    def _find_files(self, path: str) -> dict[str, Info]:
        listing = self._call("list", "find", path, detail=True)
        if not isinstance(listing, dict):  # adlfs returns a list if `path` is a file.
            return {}
        files = {name[len(path) + 1 :]: info for name, info in listing.items() if name.startswith(f"{path}/")}
        # A directory marker is an empty object named `directory/`; adlfs strips the slash.
        directories = {key[:index] for key in files for index in _find_separators(key)}
        return {
            key: info for key, info in files.items() if key and (info["size"] or key.rstrip("/") not in directories)
        }

    def _walk_files(self, path: str, max_depth: int | None) -> dict[str, Info]:
        files = {}
        for name, info in self._list_directory(path).items():
            if info["type"] != "directory":
                files[name] = info
            elif max_depth != 0:
                below = self._walk_files(f"{path}/{name}", max_depth and max_depth - 1)
                files |= {f"{name}/{key}": child for key, child in below.items()}
        return files

    def _list_directory(self, path: str) -> dict[str, Info]:
        listing = {info["name"].rstrip("/"): info for info in self._call("list", "ls", path, detail=True)}
        if list(listing) == [path] and not listing[path]["size"]:
            # adlfs lists only the marker where a blob named `directory/` exists.
            files = self._find_files(path).items()
            return {key.partition("/")[0]: {"type": "directory"} if "/" in key else info for key, info in files}
        names = {name[len(path) + 1 :]: info for name, info in listing.items() if name.startswith(f"{path}/")}
        if self._url.startswith(("http://", "https://")):  # An index page also links to itself, sorted otherwise.
            return {name: info for name, info in names.items() if not re.search(r"[?#/]|^\.\.?$", name)}
        return names

    def _make_entries(self, files: dict[str, Info]) -> dict[str, Entry]:
        """An HTTP index page gives names alone, so each of its files takes a request."""
        return {
            key: _make_entry(self._call("read", "info", f"{self._path}/{key}") if info["size"] is None else info)
            for key, info in files.items()
        }


class _RemoteReader(io.RawIOBase):
    """Translates the errors of an fsspec file, so that no decoder mistakes an outage for corruption."""

    def __init__(self, file: Any, url: str) -> None:
        self._file, self._url = file, url

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def read(self, size: int | None = -1) -> bytes:
        return self._request(lambda: self._file.read(-1 if size is None else size))

    def readinto(self, buffer: Any) -> int:
        return self._request(lambda: self._file.readinto(buffer))

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return int(self._file.seek(offset, whence))

    def tell(self) -> int:
        return int(self._file.tell())

    def close(self) -> None:
        self._file.close()
        super().close()

    def _request[T](self, request: Callable[[], T]) -> T:
        return call_storage("read", self._url, request)


def _resolve_url(url: str) -> tuple[Any, str]:
    """Return the fsspec file system and the path in it."""
    scheme, _, rest = url.partition("://")
    options: dict[str, Any] = {"use_listings_cache": False}
    try:
        if scheme in ("http", "https") and urlsplit(url).hostname not in LOOPBACK_HOSTS:
            options["client_kwargs"] = {"trust_env": True} | fsspec.config.conf.get(scheme, {}).get("client_kwargs", {})
        escaped = re.sub(r"::(?!\w+://)", ESCAPED_COLONS, rest)  # fsspec splits a URL at each `::`.
        filesystem, path = fsspec.url_to_fs(f"{scheme}://{escaped}", **options)
    except (ImportError, ValueError) as error:
        raise InputError(f"cannot open {url}: {error}. The extras s3, gcs and azure add those stores.") from None
    return filesystem, path.replace(ESCAPED_COLONS, "::")


def _find_separators(key: str) -> Iterator[int]:
    index = -1
    while (index := key.find("/", index + 1)) >= 0:
        yield index


def _is_file(info: Info) -> bool:
    """fsspec gives every HTTP URL the type "file", an index page too."""
    return info["type"] == "file" and not (info.get("mimetype") == "text/html" and info.get("url", "").endswith("/"))


def _make_entry(info: Info) -> Entry:
    # Without any version field, every file counts as changed and is read again.
    version = next((info[name] for name in VERSION_FIELDS if info.get(name)), None) or secrets.token_hex(8)
    return Entry(info["size"], f"{info['size']}-{version}")
