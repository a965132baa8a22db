"""NumPy, Zarr and Dask arrays as rows, in and out."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pcs_dask.arrays import Array, Floats, Ints
from pcs_dask.engine.executor import Executor, threads
from pcs_dask.engine.session import get_default_resources
from pcs_dask.errors import InputError
from pcs_dask.progress import Reporter
from pcs_dask.rows import BATCH_BYTES, TASK_WORK_BYTES, Batch, Rows, iterate_runs, to_finite_float32


def is_dask(data: Any) -> bool:
    return "dask.array" in sys.modules and isinstance(data, sys.modules["dask.array"].Array)


def is_chunked(data: Any) -> bool:
    """Whether it is a Dask, Zarr or HDF5 array, which is read a row group at a time."""
    return hasattr(data, "chunks") and hasattr(data, "dtype") and not hasattr(data, "dims")


def start_local_threads(n_jobs: int | None) -> AbstractContextManager[Executor]:
    workers, memory_bytes = get_default_resources(n_jobs if n_jobs and n_jobs > 0 else None)
    return threads(workers, memory_bytes, Reporter())


def to_rows(matrix: Any) -> Rows:
    if len(matrix.shape) != 2 or not all(side > 0 for side in matrix.shape) or matrix.dtype.kind not in "biuf":
        raise InputError(
            f"expected a matrix of real numbers of known size, not {matrix.dtype} of shape {matrix.shape}."
        )
    row_group = matrix.chunksize[0] if is_dask(matrix) else matrix.chunks[0] if getattr(matrix, "chunks", None) else 1
    return Rows(
        _Reader(_require_all_chunks(matrix), row_group),
        np.arange(matrix.shape[0]),
        matrix.shape[1],
        row_group=row_group,
    )


def apply_rows(
    function: Callable[[Array], Array], matrix: Any, width: int, n_jobs: int | None, work_bytes: int = 0
) -> Any:
    """Map `function` over a matrix's rows. A Dask array gives a lazy Dask array."""
    if is_dask(matrix):
        whole_rows = matrix if matrix.numblocks[1] == 1 else matrix.rechunk({0: "auto", 1: -1})
        chunks, meta = (whole_rows.chunks[0], (width,)), np.empty((0, 0), np.float32)
        return whole_rows.map_blocks(_apply_block, function, width, chunks=chunks, meta=meta)
    return gather(replace(to_rows(matrix), work_bytes=work_bytes).then(function, width), n_jobs)


def take_classes(classes: Array, indices: Any) -> Any:
    return indices.map_blocks(classes.take, meta=classes[:0]) if is_dask(indices) else classes[indices]


def gather(rows: Rows, n_jobs: int | None) -> Array:
    out = np.empty((len(rows), rows.width), np.float32)

    def fill(part: Rows) -> None:
        offset = int(part.positions[0])
        for values in part.iterate_matrices():
            out[offset : (offset := offset + len(values))] = values

    if len(parts := rows.split_into_parts(TASK_WORK_BYTES)) == 1:
        fill(rows)
    else:
        with start_local_threads(n_jobs) as executor:
            executor.hold("apply", fill, parts)
    return out


def _apply_block(block: Array, function: Callable[[Array], Array], width: int) -> Array:
    return to_rows(block).then(function, width).load() if len(block) else np.empty((0, width), np.float32)


def _require_all_chunks(matrix: Any) -> Any:
    """Make a Zarr array fail on an absent chunk, where it would read as zeros."""
    return matrix.with_config({"read_missing_chunks": False}) if hasattr(matrix, "with_config") else matrix


@dataclass(frozen=True)
class _Reader:
    matrix: Any
    row_group: int

    def read(self, positions: Ints, *_details: Array) -> Iterator[Batch]:
        step = max(BATCH_BYTES // (4 * self.matrix.shape[1]), 1)
        for run in iterate_runs(positions // (self.row_group * -(-step // self.row_group))):
            rows = positions[run]
            block = self.matrix[rows[0] : rows[-1] + 1]
            block = block.toarray() if hasattr(block, "toarray") else np.asarray(block)
            block = block if len(block) == len(rows) else block[rows - rows[0]]
            yield Batch(_to_finite_float32(block, rows), np.zeros(len(rows), np.uint64))

    def view(self, positions: Ints) -> Floats | None:
        plain = (
            isinstance(self.matrix, np.ndarray) and self.matrix.dtype == np.float32 and self.matrix.flags.c_contiguous
        )
        if not (plain and len(positions) and (np.diff(positions) == 1).all()):
            return None
        return _to_finite_float32(self.matrix[positions[0] : positions[-1] + 1], positions)


def _to_finite_float32(block: Array, rows: Ints) -> Floats:
    values, finite = to_finite_float32(block)
    if not finite.all():
        raise InputError(f"row {rows[np.argmin(finite)]} holds NaN, infinity or values too large for float32.")
    return values
