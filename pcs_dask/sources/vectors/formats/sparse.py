"""Sparse matrices, made dense a batch at a time."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np

from pcs_dask.arrays import Array
from pcs_dask.rows import BATCH_BYTES
from pcs_dask.sources.streams import File, translate_read_errors
from pcs_dask.sources.vectors.matrix import FileMatrix, Matrix

STREAMED_VALUES = 2**20
"""Stored values that are read at once."""

LOADED_VALUE_BYTES = 32
"""A value and its index as they were saved, and again sorted into rows."""

_loading = threading.Lock()


def open_compressed_rows(file: File, name: str, shape: tuple[int, int], *arrays: Matrix) -> Matrix:
    """`arrays` are the CSR format's values, column indices and row pointers. Transposed, this reads CSC."""
    values, indices, pointers = arrays
    return CompressedRows(
        location=file.location, file=file, name=name, shape=shape, dtype=values.dtype, chunk_shape=(1, shape[1]),
        values=values, indices=indices, pointers=pointers,
    )  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class CompressedRows(FileMatrix):
    values: Matrix
    indices: Matrix
    pointers: Matrix

    @property
    def held_bytes(self) -> int:
        return LOADED_VALUE_BYTES * STREAMED_VALUES

    def iterate_pieces(self, rows: range, columns: range) -> Iterator[Array]:
        with translate_read_errors(self.location):
            pointers = self._read_pointers(rows)
            while len(pointers) > 1:
                count = max(int(np.searchsorted(pointers, pointers[0] + STREAMED_VALUES, "right")) - 1, 1)
                yield from _densify_rows(self._read_between(pointers[: count + 1]), columns)
                pointers = pointers[count:]

    def transpose(self) -> Matrix:
        return LoadedSparse(
            location=self.location, file=self.file, name=self.name, shape=self.shape[::-1], dtype=self.dtype,
            chunk_shape=(1, self.shape[0]), load=self._load_matrix, count=self.values.shape[1], flipped=True,
            streamed=self,
        )  # fmt: skip

    def _load_matrix(self) -> Any:
        return self._read_between(self._read_pointers(range(self.shape[0])))

    def _read_pointers(self, rows: range) -> Array:
        pointers = _read_range(self.pointers, rows.start, rows.stop + 1).astype(np.int64)
        if np.diff(pointers, prepend=0).min() < 0:
            raise ValueError("its index pointers decrease")
        return pointers

    def _read_between(self, pointers: Array) -> Any:
        from scipy.sparse import csr_array

        values, indices = (
            _read_range(part, int(pointers[0]), int(pointers[-1])) for part in (self.values, self.indices)
        )
        with np.errstate(over="ignore"):
            arrays = values.astype(np.float32, copy=False), indices, pointers - pointers[0]
        return _validate_format(csr_array(arrays, shape=(len(pointers) - 1, self.shape[1])))


@dataclass(frozen=True, kw_only=True)
class LoadedSparse(FileMatrix):
    """A sparse matrix that is not stored by rows. Each process that reads it holds its stored values."""

    load: Callable[[], Any] = field(compare=False)
    count: int
    flipped: bool = False
    streamed: Matrix | None = field(default=None, compare=False)
    """The transpose, where that can be streamed."""

    @property
    def held_bytes(self) -> int:
        return LOADED_VALUE_BYTES * self.count + 8 * sum(self.shape)

    def iterate_pieces(self, rows: range, columns: range) -> Iterator[Array]:
        with translate_read_errors(self.location), _loading:
            matrix = _load_by_rows(self)
        for start in rows[:: (step := max(BATCH_BYTES // (4 * self.shape[1]), 1))]:
            yield from _densify_rows(matrix[start : min(start + step, rows.stop)], columns)

    def transpose(self) -> Matrix:
        return self.streamed or replace(
            self, shape=self.shape[::-1], chunk_shape=(1, self.shape[0]), flipped=not self.flipped
        )


@lru_cache(maxsize=2)
def _load_by_rows(matrix: LoadedSparse) -> Any:
    loaded = _validate_format(matrix.load())
    return (loaded.T if matrix.flipped else loaded).tocsr()


def _validate_format(matrix: Any) -> Any:
    """SciPy's compiled loops trust the indices."""
    if hasattr(matrix, "check_format"):
        matrix.check_format(full_check=True)
    return matrix


def _densify_rows(matrix: Any, columns: range) -> Iterator[Array]:
    for start in range(0, matrix.shape[0], step := max(BATCH_BYTES // (4 * matrix.shape[1]), 1)):
        yield matrix[start : start + step].toarray()[:, columns.start : columns.stop]


def _read_range(vector: Matrix, start: int, stop: int) -> Array:
    if stop > vector.shape[1]:
        raise ValueError("its sparse arrays do not fit together")
    return next(vector.iterate_pieces(range(1), range(start, stop)))[0] if stop > start else np.empty(0, vector.dtype)
