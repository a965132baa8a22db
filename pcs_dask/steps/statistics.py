"""One pass over some vectors, by tree reduction: their mean and their sparsity."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from pcs_dask.arrays import Digests, Floats, Mask
from pcs_dask.engine.executor import Executor
from pcs_dask.engine.reduction import reduce_rows
from pcs_dask.engine.selection import InSplit, Selection
from pcs_dask.engine.session import Session
from pcs_dask.errors import InputError
from pcs_dask.kernels import sparsity
from pcs_dask.rows import TASK_WORK_BYTES, Rows, drop_embeddings
from pcs_dask.sources.source import Source
from pcs_dask.steps.pipeline import decode_rows

NARROW = 2048
MIN_DIMS_SPARSE = 1024
MIN_DIMS_SMOOTH = 8192
AMPLE_DIMS = 32_768
"""A random projection to this size keeps inner products, however dense the vectors are."""


@dataclass(frozen=True)
class Statistics:
    sums: Floats
    sorted_sums: Floats | None
    squares: float
    count: int
    valid_mask: Mask
    """For every row that was read; the sums leave the others out. Empty, like `content_hashes`, for a whole source."""
    content_hashes: Digests

    @property
    def mean(self) -> Floats:
        return self.sums / self.count

    @property
    def variance(self) -> float:
        """The mean squared distance from the mean."""
        return max(self.squares / self.count - float(self.mean @ self.mean), 0.0)

    def __add__(self, other: Statistics) -> Statistics:
        both = None if self.sorted_sums is None or other.sorted_sums is None else self.sorted_sums + other.sorted_sums
        valid_mask, content_hashes = (
            np.append(self.valid_mask, other.valid_mask),
            np.append(self.content_hashes, other.content_hashes),
        )
        return Statistics(
            self.sums + other.sums,
            both,
            self.squares + other.squares,
            self.count + other.count,
            valid_mask,
            content_hashes,
        )


@dataclass(frozen=True)
class Sparsity:
    curve: Floats
    """The mean of each row's sorted magnitudes, ascending."""
    mean: Floats
    rows: int
    k_paper: int
    """The paper's estimate. It is 1 for any curve whose tail is smooth."""
    k: int
    """The count above the curve's cliff or, where there is none, the count that holds 80% of the energy."""
    dims: int
    """The default reduced size; the full width where reducing is not safe."""
    reason: str

    @property
    def dims_paper(self) -> int:
        return sparsity.count_measurements(self.k_paper, len(self.curve))


def compute_statistics(rows: Rows, executor: Executor, name: str, sort: bool = False) -> Statistics:
    with executor.track_progress(name.replace("-", " "), rows.split_into_parts(TASK_WORK_BYTES)) as parts:
        total = executor.reduce(name, _sum_rows, Statistics.__add__, parts, sort)
    if not total.count:
        raise InputError(f"none of the {len(rows):,} rows is usable.")
    return total


def compute_source_statistics(source: Source, split: str, session: Session) -> Statistics:
    """Return the sums, also sorted, of any number of rows."""
    total = reduce_rows("sparsity", source, _sum_selection, Statistics.__add__, session, InSplit(split))
    if not (total and total.count):
        raise InputError(f"no row of {source} is usable.")
    return total


def summarise_sparsity(total: Statistics) -> Sparsity:
    assert total.sorted_sums is not None
    curve = total.sorted_sums / total.count
    cliff, by_energy = sparsity.estimate_cliff_k(curve), sparsity.estimate_energy_k(curve)
    is_sparse = cliff is not None and cliff >= by_energy
    dims, reason = _choose_default_dims(max(cliff or 0, by_energy), len(curve), is_sparse)
    return Sparsity(curve, total.mean, total.count, sparsity.estimate_paper_k(curve), cliff or by_energy, dims, reason)


def get_max_default_dims(width: int) -> int:
    """What the default size is at most, for vectors that it reduces."""
    return min(max(width // 8, MIN_DIMS_SMOOTH), width)


def _choose_default_dims(k: int, n: int, is_sparse: bool) -> tuple[int, str]:
    """k log10(n / k) bounds recovery, and only for k far below n; a classifier also needs a floor on the size."""
    min_dims = MIN_DIMS_SPARSE if is_sparse else MIN_DIMS_SMOOTH
    if n <= max(NARROW, 2 * min_dims):
        return n, f"vectors of {n:,} values are too narrow to gain from a reduction"
    if k > n / (10 if is_sparse else 4) and n // 8 < AMPLE_DIMS:
        return n, f"the vectors are not compressible: {k / n:.0%} of their values matter"
    requested = sparsity.count_measurements(min(k, n // 3), n)  # Beyond n / e the formula would shrink again.
    if min(requested, n // 8) < min_dims:
        return min_dims, f"k log10(n/k) is {requested:,}, and the default is never below {min_dims:,}"
    if requested > n // 8:
        return n // 8, f"k log10(n/k) is {requested:,}, and the default is at most an eighth of the width"
    return requested, "k log10(n/k)"


def _sum_rows(rows: Rows, sort: bool) -> Statistics:
    sums, sorted_sums, squares = np.zeros(rows.width), np.zeros(rows.width) if sort else None, 0.0
    valid_mask, content_hashes = [], []
    for batch in rows.iterate_batches():
        if len(batch.values):
            squares += sparsity.add_rows(drop_embeddings(batch.values), sums, sorted_sums)
        valid_mask.append(batch.valid_mask)
        content_hashes.append(batch.content_hashes)
    return Statistics(
        sums,
        sorted_sums,
        squares,
        int(sum(map(np.sum, valid_mask))),
        np.concatenate(valid_mask),
        np.concatenate(content_hashes),
    )


def _sum_selection(selection: Selection) -> Statistics:
    total = _sum_rows(decode_rows(selection.rows, selection.source.pipeline), sort=True)
    return replace(total, valid_mask=total.valid_mask[:0].copy(), content_hashes=total.content_hashes[:0].copy())
