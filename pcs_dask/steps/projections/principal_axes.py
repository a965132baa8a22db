"""PCA of a bounded sample that is never in memory whole. Workers read the rows, and the driver decomposes them."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO

import numpy as np

from pcs_dask.arrays import Array, Floats
from pcs_dask.fitted import UNIT_LENGTH, NormScaling
from pcs_dask.kernels import pca
from pcs_dask.text import MIB

PANEL_COLUMNS = 2048
MAX_FLOAT_MATRIX_BYTES = 16 * MIB
"""A larger matrix is stored as int8."""
MAX_THREADS = 4
"""Each holds a panel and a partial Gram matrix."""


@dataclass(frozen=True)
class PrincipalAxes:
    arrays: dict[str, Array]
    """`mean`, `matrix` and `scales`: y = matrix ((x - mean) scales)."""
    row_count: int
    norm_scaling: NormScaling = UNIT_LENGTH


def fit_from_covariance(chunks: Iterable[Floats], width: int, dims: int, rng: np.random.Generator) -> PrincipalAxes:
    """Decompose the width x width scatter matrix, which is summed in one pass."""
    scatter, sums, shift, row_count = np.zeros((width, width)), np.zeros(width), None, 0
    for chunk in chunks:
        shift = chunk.mean(axis=0) if shift is None else shift  # Keeps float32 products accurate, whatever the mean.
        shifted = chunk - shift
        scatter += shifted.T @ shifted
        sums += shifted.sum(axis=0, dtype=np.float64)
        row_count += len(chunk)
    scatter -= np.outer(sums, sums / row_count)
    scatter = np.asarray(scatter / max(scatter.trace(), 1e-300), np.float32)
    matrix = pca.rotate_randomly(pca.find_leading_eigenpairs(scatter, dims)[1], dims, rng)
    matrix, scales = _encode_matrix(matrix, get_matrix_dtype(dims, width))
    assert shift is not None
    mean = np.asarray(shift + sums / row_count, np.float32)
    return PrincipalAxes({"mean": mean, "matrix": matrix, "scales": scales}, row_count)


def fit_from_gram_matrix(
    chunks: Iterable[Floats], shape: tuple[int, int], dims: int, rng: np.random.Generator, thread_count: int
) -> PrincipalAxes:
    """Decompose the Gram matrix X X^T = U L U^T of at most shape[0] centred rows. The axes are L^(-1/2) U^T X."""
    dtype, thread_count = get_matrix_dtype(dims, shape[1]), min(thread_count, MAX_THREADS, os.process_cpu_count() or 1)
    with tempfile.TemporaryFile() as file, ThreadPoolExecutor(thread_count) as pool:
        sample = _PanelFile(file, *shape)
        for chunk in chunks:
            sample.append(chunk)

        def map_panels[T](function: Callable[[Floats], T]) -> Iterator[T]:
            return pool.map(function, sample.read_centred_panels(), buffersize=thread_count)

        gram = np.zeros((sample.row_count, sample.row_count), np.float32)
        for product in map_panels(lambda panel: panel @ panel.T):
            gram += product
        values, vectors = pca.find_leading_eigenpairs(gram, dims)
        del gram, product
        rank = max(np.count_nonzero(values > pca.MIN_EIGENVALUE_RATIO * values[0]), 1)
        weights = pca.rotate_randomly(vectors[:rank] / np.sqrt(values[:rank, None].clip(1e-30)), dims, rng)
        matrix: Array = np.empty((dims, shape[1]), dtype)
        scales = np.empty(shape[1], np.float32)
        for columns, encoded in zip(
            sample.panels, map_panels(lambda p: _encode_matrix(weights @ p, dtype)), strict=True
        ):
            matrix[:, columns], scales[columns] = encoded
    arrays = {"mean": sample.mean, "matrix": matrix, "scales": scales}
    return PrincipalAxes(arrays, sample.row_count, _choose_norm_scaling(values[:rank], sample.row_count))


def _choose_norm_scaling(eigenvalues: Floats, row_count: int) -> NormScaling:
    """Axes from fewer rows than columns keep more of those rows' norm than of any other row's.

    Scaling to unit length would then inflate the scores of new rows, past thresholds that were set on the sample. The
    effect grows with the fraction of the sample's rank that is kept; at all of it, the inner products are exact.
    """
    exponent = 1 - np.sqrt(min(len(eigenvalues) / max(row_count - 1, 1), 1))
    return NormScaling(float(exponent), float(np.sqrt(max(float(eigenvalues.sum()) / row_count, 1e-30))))


def get_matrix_dtype(dims: int, width: int) -> type:
    return np.float32 if 4 * dims * width <= MAX_FLOAT_MATRIX_BYTES else np.int8


def _encode_matrix(matrix: Floats, dtype: type) -> tuple[Array, Floats]:
    if dtype is np.int8:
        return pca.quantise_columns(matrix)
    return np.ascontiguousarray(matrix, np.float32), np.ones(matrix.shape[1], np.float32)


class _PanelFile:
    """A float32 matrix that is written by rows, and read by panels of columns. Each panel is contiguous."""

    def __init__(self, file: IO[bytes], max_row_count: int, width: int) -> None:
        self._file, self._max_row_count, self._sums, self.row_count = file, max_row_count, np.zeros(width), 0
        self.panels = [slice(start, min(start + PANEL_COLUMNS, width)) for start in range(0, width, PANEL_COLUMNS)]

    @property
    def mean(self) -> Floats:
        return np.asarray(self._sums / self.row_count, np.float32)

    def append(self, rows: Floats) -> None:
        for columns in self.panels:
            self._seek(columns, self.row_count)
            self._file.write(np.ascontiguousarray(rows[:, columns], np.float32).data)
        self._sums += rows.sum(axis=0, dtype=np.float64)
        self.row_count += len(rows)

    def read_centred_panels(self) -> Iterator[Floats]:
        mean = self.mean
        for columns in self.panels:
            panel = np.empty((self.row_count, columns.stop - columns.start), np.float32)
            self._seek(columns, 0)
            self._file.readinto(panel.data)  # type: ignore[attr-defined]
            yield np.subtract(panel, mean[columns], out=panel)

    def _seek(self, columns: slice, row: int) -> None:
        self._file.seek(4 * (columns.start * self._max_row_count + row * (columns.stop - columns.start)))
