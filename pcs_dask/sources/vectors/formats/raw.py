"""Arrays that lie in a file as plain values, one row after another."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pcs_dask.arrays import Array
from pcs_dask.sources.streams import File, Unpacked, translate_read_errors
from pcs_dask.sources.vectors.matrix import FileMatrix, Matrix, get_matrix_shape, make_truncation_error, stream_rows

PAGE_BYTES = 4096
"""The least that is worth one read from a local disk."""


def open_raw_matrix(
    file: File,
    name: str,
    shape: tuple[int, ...],
    dtype: np.dtype,
    offset: int,
    by_columns: bool = False,
    unpacked: Unpacked | None = None,
) -> Matrix:
    """`offset` counts from the start of `unpacked`, or else of the file."""
    rows, columns = get_matrix_shape(shape, file.location)
    by_columns = by_columns and min(rows, columns) > 1
    stored = (columns, rows) if by_columns else (rows, columns)
    if not unpacked and offset + math.prod(shape) * dtype.itemsize > file.entry.size:
        raise make_truncation_error(file.location)
    if unpacked and unpacked.in_memory:
        chunk_shape = stored
    elif unpacked or file.location.is_local:
        chunk_shape = 1, min(stored[1], max(PAGE_BYTES // max(dtype.itemsize, 1), 1))
    else:
        chunk_shape = 1, stored[1]
    matrix = RawMatrix(
        location=file.location, file=file, name=name, shape=stored, dtype=dtype, chunk_shape=chunk_shape,
        offset=offset, unpacked=unpacked,
    )  # fmt: skip
    return matrix.transpose() if by_columns else matrix


@dataclass(frozen=True, kw_only=True)
class RawMatrix(FileMatrix):
    offset: int
    unpacked: Unpacked | None

    def iterate_pieces(self, rows: range, columns: range) -> Iterator[Array]:
        width, size = self.shape[1], self.dtype.itemsize
        with translate_read_errors(self.location), (self.unpacked or self.file).open() as file:
            if width - len(columns) < self.chunk_shape[1]:  # Skipping the other columns would save nothing.
                file.seek(self.offset + rows.start * width * size)
                for piece in stream_rows(file, len(rows), width, self.dtype, self.location):
                    yield piece[:, columns.start : columns.stop]
                return
            for span in self.iterate_spans(rows, columns):
                piece = np.empty((len(span), len(columns) * size), np.uint8)
                for row, values in zip(span, piece, strict=True):
                    file.seek(self.offset + (row * width + columns.start) * size)
                    if file.readinto(values) != len(values):
                        raise make_truncation_error(self.location)
                yield piece.view(self.dtype)
