"""An external two-dimensional array, in any format, as a stream of rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from pcs_dask.arrays import Array, Digests, Ints
from pcs_dask.digests import digest_each, mix
from pcs_dask.errors import InputError
from pcs_dask.rows import BATCH_BYTES, Batch, iterate_runs, make_validated_batch
from pcs_dask.sources.streams import File
from pcs_dask.storage.location import Location
from pcs_dask.text import format_truncated_list

MAX_WIDTH = 16_777_216
MAX_ROWS = 2**31 - 1
TILE_ROWS = 64
"""Rows that are turned into columns at once, so that they stay in the cache."""


@dataclass(frozen=True, kw_only=True)
class Matrix(ABC):
    location: Location
    shape: tuple[int, int]
    dtype: np.dtype
    chunk_shape: tuple[int, int]
    """The rows and columns that are stored, and so decoded, together."""
    streams: bool = False
    """Whether one chunk can be decoded a few rows at a time."""
    grows: bool = False
    """Whether a producer can make rows exist before it has written them."""
    fill: Any = 0
    """The value that such rows have."""

    @abstractmethod
    def iterate_pieces(self, rows: range, columns: range) -> Iterator[Array]:
        """Yield the region from top to bottom."""

    @abstractmethod
    def get_versions(self) -> Digests:
        """Return a grid with a value for each block, which changes when the block does and is 0 if it is absent."""

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns that share a file."""
        return self.shape

    def mark_fill(self, values: Array) -> Array:
        """Mark the values that an unwritten row would have, in a format that `grows`."""
        return np.isnan(values) if np.isnan(self.fill) else np.asarray(values == self.fill)

    def iterate_fill_masks(self, rows: range, columns: range) -> Iterator[Array]:
        return map(self.mark_fill, self.iterate_pieces(rows, columns))

    def allow_missing_blocks(self) -> Matrix:
        """Return the same array, reading absent blocks as fill."""
        return self

    def transpose(self) -> Matrix:
        # A stream yields its rows a few at a time, so the columns that they become need not be decoded together.
        chunk_shape = self.chunk_shape[1], 1 if self.streams else self.chunk_shape[0]
        return Transposed(
            location=self.location,
            shape=self.shape[::-1],
            dtype=self.dtype,
            chunk_shape=chunk_shape,
            grows=self.grows,
            stored=self,
        )

    def make_missing_error(self, rows: range) -> InputError:
        return InputError(
            f"{self.location} has no chunk for rows {rows[0]}-{rows[-1]}. If it is still being written, run again "
            "later. If those values are meant to be the fill value, pass --allow-missing-chunks."
        )

    @property
    def held_bytes(self) -> int:
        """What a reader holds beside the chunks that it decodes."""
        return 0

    @property
    def row_group_bytes(self) -> int:
        """The memory that reading one whole row takes."""
        rows = 1 if self.streams and self.chunk_shape[1] >= self.shape[1] else self.chunk_shape[0]
        return min(rows, self.shape[0]) * self.shape[1] * max(self.dtype.itemsize, 4)

    @property
    def chunk_shape_bytes(self) -> int:
        """The least that must be decoded at once."""
        rows, columns = map(min, self.chunk_shape, self.shape)
        return BATCH_BYTES if self.streams else rows * columns * max(self.dtype.itemsize, 4)

    def iterate_spans(self, rows: range, columns: range) -> Iterator[range]:
        """Cut `rows` at the chunk into spans of about a batch."""
        step = self.chunk_shape[0] * max(
            BATCH_BYTES // (self.chunk_shape[0] * max(len(columns), self.chunk_shape[1]) * self.dtype.itemsize), 1
        )
        for start in range(rows.start - rows.start % self.chunk_shape[0], rows.stop, step):
            yield range(max(start, rows.start), min(start + step, rows.stop))

    def validate(self) -> None:
        if self.dtype.kind not in "biuf":
            raise InputError(f"{self.location} holds {self.dtype} values; vectors must be real numbers.")
        if not all(self.shape):
            raise InputError(f"{self.location} is empty: its shape is {self.shape}.")
        if self.shape[1] > MAX_WIDTH:
            raise InputError(f"{self.location} has {self.shape[1]:,} values a row; the limit is {MAX_WIDTH:,}.")
        if self.shape[0] > MAX_ROWS:
            raise InputError(f"{self.location} has {self.shape[0]:,} rows; the limit is {MAX_ROWS:,}.")


@dataclass(frozen=True, kw_only=True)
class FileMatrix(Matrix):
    """An array that lies in one file, and may have changed whenever that has."""

    file: File
    name: str

    def get_versions(self) -> Digests:
        return digest_each([f"{self.file.entry.version}/{self.name}".encode()])[None] | np.uint64(1)


@dataclass(frozen=True, kw_only=True)
class Transposed(Matrix):
    stored: Matrix

    @property
    def block(self) -> tuple[int, int]:
        return self.stored.block[::-1]

    def get_versions(self) -> Digests:
        return self.stored.get_versions().T

    def iterate_pieces(self, rows: range, columns: range) -> Iterator[Array]:
        for span in self.iterate_spans(rows, columns):
            values, done = np.empty((len(span), len(columns)), self.dtype), 0
            for piece in self.stored.iterate_pieces(columns, span):
                for tile in np.split(piece, range(TILE_ROWS, len(piece), TILE_ROWS)):
                    values[:, done : (done := done + len(tile))] = tile.T
            yield values

    def iterate_fill_masks(self, rows: range, columns: range) -> Iterator[Array]:
        yield np.concatenate(list(self.stored.iterate_fill_masks(columns, rows))).T

    def allow_missing_blocks(self) -> Matrix:
        return self.stored.allow_missing_blocks().transpose()

    def transpose(self) -> Matrix:
        return self.stored


def combine_block_versions(versions: Digests) -> Digests:
    """Combine the versions of the blocks that lie side by side."""
    combined: Digests = np.bitwise_xor.reduce(mix(versions, np.arange(versions.shape[1])), axis=1)
    return combined


def choose_key(shapes: dict[str, tuple[int, ...]], key: str | None, location: Location) -> str:
    """Pick the array that `key` names, or else a file's only matrix, or else its only vector."""
    long_sides = {name: sum(side > 1 for side in shape) for name, shape in shapes.items()}
    matrices, vectors = ([name for name in shapes if long_sides[name] == count] for count in (2, 1))
    for name in (key.strip("/"), key.replace(".", "/")) if key is not None else ():  # MATLAB writes a field as s.X.
        if name in shapes:
            return name
    # Beside an array of more dimensions, a vector is more likely its labels than the data.
    only = matrices or (vectors if max(long_sides.values(), default=0) == 1 else list(shapes))
    if key is None and len(only) == 1:
        return only[0]
    listed = (
        format_truncated_list((f"{name} {shape}" for name, shape in sorted(shapes.items())), len(shapes), 10) or "none"
    )
    problem = "has no single matrix" if key is None else f"has no array {key!r}"
    raise InputError(f"{location} {problem}. Choose with --key among: {listed}.")


def get_2d_shape(shape: tuple[int, ...], location: Location) -> tuple[int, int]:
    if len(shape) != 2:
        raise InputError(f"{location} has shape {shape}; vectors need two dimensions, one vector a row.")
    return int(shape[0]), int(shape[1])


def get_long_axes(shape: tuple[int, ...]) -> list[int]:
    """Return the axes that remain once those of length 1, as in a network's (n, 2048, 1, 1), are dropped."""
    axes = list(range(len(shape)))
    return axes if len(axes) <= 2 else [axis for axis in axes if shape[axis] != 1] or axes[-1:]


def get_matrix_shape(shape: tuple[int, ...], location: Location) -> tuple[int, int]:
    """Return the rows and columns of a matrix, or of one vector."""
    sides = tuple(shape[axis] for axis in get_long_axes(shape))
    return get_2d_shape((1, *sides)[-2:] if len(sides) in (1, 2) else shape, location)


def get_transpose_advice(expected_rows: int, rows: int, width: int) -> str:
    return " If it holds one vector a column, pass --transpose." if expected_rows == width != rows else ""


def make_truncation_error(location: Location) -> InputError:
    return InputError(f"{location} ends too early. If it is still being written, run again later.")


def stream_rows(file: BinaryIO, count: int, width: int, dtype: np.dtype, location: Location) -> Iterator[Array]:
    """Yield the next `count` rows of a file of raw values."""
    step = max(BATCH_BYTES // (width * dtype.itemsize), 1)
    for done in range(0, count, step):
        piece = np.empty((min(step, count - done), width), dtype)
        if file.readinto(piece.reshape(-1).view(np.uint8).data) != piece.nbytes:  # type: ignore[attr-defined]
            raise make_truncation_error(location)
        yield piece


@dataclass(frozen=True)
class MatrixReader:
    matrix: Matrix
    skip_nan: bool

    def read(self, positions: Ints, *_details: Array) -> Iterator[Batch]:
        width = self.matrix.shape[1]
        step = max(BATCH_BYTES // (4 * width), 1)
        # One sweep for each ascending run of rows without a gap wider than a chunk or a batch.
        jumps = np.diff(positions, prepend=positions[:1] - 1)
        for run in iterate_runs(np.cumsum((jumps <= 0) | (jumps > max(self.matrix.chunk_shape[0], step)))):
            requested, start = positions[run], int(positions[run][0])
            for piece in _join_small_pieces(
                self.matrix.iterate_pieces(range(start, int(requested[-1]) + 1), range(width))
            ):
                inside = requested[slice(*np.searchsorted(requested, [start, start + len(piece)]))]
                for first in range(0, len(inside), step):
                    rows = inside[first : first + step]
                    whole = rows[-1] - rows[0] + 1 == len(rows)
                    values = piece[rows[0] - start : rows[-1] - start + 1] if whole else piece[rows - start]
                    yield make_validated_batch(values, rows, str(self.matrix.location), self.skip_nan)
                start += len(piece)


def _join_small_pieces(pieces: Iterator[Array]) -> Iterator[Array]:
    """Join small pieces, such as the parts of a directory, so that Python's overhead is not paid for each."""
    for first in pieces:
        buffered, size = [first], 4 * first.size
        while size < BATCH_BYTES // 8 and (piece := next(pieces, None)) is not None:
            buffered.append(piece)
            size += 4 * piece.size
        yield np.concatenate(buffered) if buffered[1:] else first
