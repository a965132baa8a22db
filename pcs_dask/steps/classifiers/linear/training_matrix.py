"""The training rows as a linear map X, with a last column of ones for the bias. All concepts share each pass."""

from collections.abc import Iterable, Iterator
from operator import add

import numpy as np

from pcs_dask.arrays import Floats
from pcs_dask.engine.executor import Executor, Handle
from pcs_dask.engine.memory_plan import get_spare_bytes
from pcs_dask.kernels.solvers.svm_hessian import add_hessian_products
from pcs_dask.rows import Rows
from pcs_dask.text import MIB

PART_BYTES = 64 * MIB
MAX_SPARSE_SHARE = 0.5
"""Where more of the curvatures are not zero, two dense products are faster than skipping the zeros."""
SPARSE_OVERHEAD_VALUES = 512
"""For narrower rows, that share is lower in proportion."""

type Part = Rows | list[Floats]


class TrainingMatrix:
    """Weights have shape (concepts, width + 1); anything with a value for each row has shape (concepts, rows)."""

    def __init__(self, rows: Rows, executor: Executor) -> None:
        self.rows, self.executor = rows, executor
        parts = rows.split_into_parts(max(PART_BYTES, len(rows) * rows.row_work // 256))
        edges = np.cumsum([0, *map(len, parts)])
        self._slices = list(map(slice, edges, edges[1:]))
        self._parts: list[Part | Handle] = list(parts)

    def cache(self) -> None:
        """Keep the rows on the workers if they fit. The batches stay the same, so the results do too."""
        available_bytes = self.executor.workers * get_spare_bytes(self.executor.memory_bytes) // 2
        if isinstance(self._parts[0], Rows) and 4 * len(self.rows) * self.rows.width <= available_bytes:
            self._parts = self.executor.hold("train-load", _load, self._parts)

    def forward(self, weights: Floats) -> Floats:
        """W X^T."""
        return np.hstack(list(self.executor.map("train-scores", _forward, self._parts, self._share(weights))))

    def backward(self, values: Floats) -> Floats:
        """R X."""
        return self.executor.reduce(
            "train-gradient", _backward, add, zip(self._parts, self._split_by_part(values), strict=True)
        )

    def share_row_values(self, values: Floats) -> list[Handle]:
        """Put per-row values on the workers, for `multiply_hessian`."""
        return [self.executor.share("train-curvatures", part_values) for part_values in self._split_by_part(values)]

    def multiply_hessian(self, directions: Floats, curvatures: list[Handle], concepts: np.ndarray) -> Floats:
        """((V X^T) * curvatures[concepts]) X, reading the rows once."""
        items = zip(self._parts, curvatures, strict=True)
        return self.executor.reduce("train-hessian", _multiply_hessian, add, items, self._share(directions), concepts)

    def _split_by_part(self, values: Floats) -> Iterator[Floats]:
        return (np.ascontiguousarray(values[:, part], np.float32) for part in self._slices)

    def _share(self, weights: Floats) -> Floats | Handle:
        weights = weights.astype(np.float32)
        return weights if weights.nbytes < MIB // 4 else self.executor.share("train-weights", weights)


def _load(rows: Rows) -> list[Floats]:
    return list(rows.iterate_matrices())


def _iterate_tiles(part: Part) -> Iterable[tuple[slice, Floats]]:
    start = 0
    for tile in part.iterate_matrices() if isinstance(part, Rows) else part:
        yield slice(start, start + len(tile)), tile
        start += len(tile)


def _score_tile(weights: Floats, tile: Floats) -> Floats:
    return weights[:, :-1] @ tile.T + weights[:, -1:]


def _add_weighted(total: Floats, values: Floats, tile: Floats) -> None:
    total[:, :-1] += values @ tile
    total[:, -1] += values.sum(axis=1, dtype=float)


def _allocate_weights(part: Part, concepts: int) -> Floats:
    return np.zeros((concepts, (part.width if isinstance(part, Rows) else part[0].shape[1]) + 1))


def _forward(part: Part, weights: Floats) -> Floats:
    return np.hstack([_score_tile(weights, tile) for _, tile in _iterate_tiles(part)])


def _backward(part: Part, values: Floats) -> Floats:
    total = _allocate_weights(part, len(values))
    for rows, tile in _iterate_tiles(part):
        _add_weighted(total, values[:, rows], tile)
    return total


def _multiply_hessian(part: Part, curvatures: Floats, directions: Floats, concepts: np.ndarray) -> Floats:
    total = _allocate_weights(part, len(directions))
    for rows, tile in _iterate_tiles(part):
        active = curvatures[concepts, rows]
        if np.count_nonzero(active) > min(MAX_SPARSE_SHARE, tile.shape[1] / SPARSE_OVERHEAD_VALUES) * active.size:
            _add_weighted(total, _score_tile(directions, tile) * active, tile)
        else:
            add_hessian_products(np.ascontiguousarray(tile), active, directions, sums := np.zeros_like(directions))
            total += sums
    return total
