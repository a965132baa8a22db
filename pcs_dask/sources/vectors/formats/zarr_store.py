"""A read-only zarr store over `Location`, so that zarr's requests fail and retry like all others."""

import asyncio
import builtins
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import zarr
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store, SuffixByteRequest

from pcs_dask.storage.location import ABSENT, Location

_REQUEST_POOL = ThreadPoolExecutor(32, "pcs-dask-zarr")
"""Its threads wait for the network, so there are more than asyncio's default pool has."""


def open_zarr_store(location: Location) -> Store:
    return zarr.storage.LocalStore(location.url, read_only=True) if location.is_local else _LocationStore(location)


class _LocationStore(Store):
    supports_writes = supports_deletes = False
    supports_listing = True

    def __init__(self, root: Location) -> None:
        super().__init__(read_only=True)
        self._root = root

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _LocationStore) and other._root == self._root

    def __repr__(self) -> str:
        return self._root.url

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        try:
            return prototype.buffer.from_bytes(await _run_in_thread(_read_key, self._root / key, byte_range))
        except ABSENT:
            return None

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[tuple[str, Any]]) -> builtins.list[Any]:
        return await asyncio.gather(*(self.get(key, prototype, byte_range) for key, byte_range in key_ranges))

    async def exists(self, key: str) -> bool:
        return await _run_in_thread((self._root / key).get_entry) is not None

    async def set(self, key: str, value: Any) -> None:  # noqa: ARG002
        self._check_writable()

    async def delete(self, key: str) -> None:  # noqa: ARG002
        self._check_writable()

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for key in await _run_in_thread(self._root.files):
            if key.startswith(prefix):
                yield key

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        directory = self._root / prefix.strip("/") if prefix.strip("/") else self._root
        for name in await _run_in_thread(directory.list_names):
            yield name


async def _run_in_thread[T](function: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(_REQUEST_POOL, function, *arguments)


def _read_key(key: Location, byte_range: Any) -> Any:
    match byte_range:
        case RangeByteRequest(start, end):
            return key.read_range(start, end - start)
        case OffsetByteRequest(offset):
            return key.read()[offset:]
        case SuffixByteRequest(suffix):
            if (entry := key.get_entry()) is None:
                raise FileNotFoundError(key.url)
            return key.read_range(max(entry.size - suffix, 0), suffix)
    return key.read()
