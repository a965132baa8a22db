"""What a file of vectors holds, and which of its arrays to take."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from pcs_dask.columns import Strings, digest_strings, strings, take
from pcs_dask.sources.vectors.matrix import Matrix, choose_key
from pcs_dask.storage.location import Location

IDS_NAME = re.compile(r"(?i)((image|img|file|photo|sample|item)[ _-]?)?(id|name|path|file)s?|(image|img|key|uu?id)s?")


class TextColumn(Protocol):
    """Ids or splits, which the worker that indexes a partition reads."""

    def __len__(self) -> int: ...

    def select(self, rows: range) -> TextColumn: ...

    def read(self) -> Strings: ...

    @property
    def version(self) -> str:
        """Of what the matrix's own version does not cover."""


@dataclass(frozen=True)
class LoadedText:
    values: Strings

    def __len__(self) -> int:
        return len(self.values)

    def select(self, rows: range) -> LoadedText:
        return LoadedText(take(self.values, np.arange(rows.start, rows.stop)))  # A slice would pickle all the values.

    def read(self) -> Strings:
        return self.values

    @property
    def version(self) -> str:
        return digest_strings(self.values)


@dataclass(frozen=True)
class ConstantText:
    version: str
    """Also the value."""
    count: int

    def __len__(self) -> int:
        return self.count

    def select(self, rows: range) -> ConstantText:
        return ConstantText(self.version, len(rows))

    def read(self) -> Strings:
        return take(strings([self.version]), np.zeros(self.count, np.intp))


class Vectors(NamedTuple):
    matrix: Matrix
    ids: TextColumn | None = None
    splits: TextColumn | None = None
    column_ids: TextColumn | None = None
    """The ids if the matrix is transposed, where the file says which axis its ids belong to."""
    has_axis_ids: bool = False


class Numbers(NamedTuple):
    """An array that has been seen, but not opened."""

    shape: tuple[int, ...]
    open: Callable[[], Matrix]
    read_coordinate: Callable[[int], list[str] | None] | None = None
    """For an array with named dimensions: returns the ids along an axis."""


class Texts(NamedTuple):
    length: int
    read: Callable[[], list[str]]


def choose_vectors(contents: Mapping[str, Numbers | Texts], key: str | None, location: Location) -> Vectors:
    """Open the array that `key` names, or the only matrix. One array of text beside it may hold its ids."""
    arrays = {name: item for name, item in contents.items() if isinstance(item, Numbers)}
    chosen = choose_key({name: array.shape for name, array in arrays.items()}, key, location)
    matrix, group = arrays[chosen].open(), chosen[: chosen.rfind("/") + 1]
    if read_coordinate := arrays[chosen].read_coordinate:
        row_ids, column_ids = (LoadedText(strings(ids)) if (ids := read_coordinate(axis)) else None for axis in (0, 1))
        return Vectors(matrix, row_ids, None, column_ids, has_axis_ids=True)
    texts = [
        item
        for name, item in contents.items()
        if isinstance(item, Texts) and item.length in matrix.shape
        if name.startswith(group) and IDS_NAME.fullmatch(name.removeprefix(group))
    ]
    return Vectors(matrix, LoadedText(strings(texts[0].read())) if len(texts) == 1 else None)
