"""The best K rows so far, and scorers that add one chunk of stored rows to them."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np

from pcs_dask.arrays import Array, Floats, Ints, Mask
from pcs_dask.kernels import codes, search

MAX_DECODED_VALUES = 2**20


@dataclass(frozen=True)
class TopRows:
    """At most `limit` rows, by descending score. Equal scores are in row order, however the rows were split up."""

    limit: int
    scores: Floats = field(default_factory=lambda: np.empty(0))
    positions: Ints = field(default_factory=lambda: np.empty(0, np.int64))

    @property
    def threshold(self) -> float:
        """A row with a lower score cannot enter."""
        return float(self.scores[-1]) if len(self.scores) == self.limit else -np.inf

    def add(self, scores: Floats, positions: Ints) -> TopRows:
        if not len(entering := np.flatnonzero(scores >= self.threshold)):
            return self
        scores, positions = np.append(self.scores, scores[entering]), np.append(self.positions, positions[entering])
        candidates = np.flatnonzero(scores >= _find_kth_largest(scores, self.limit))
        best = candidates[np.lexsort((positions[candidates], -scores[candidates]))[: self.limit]]
        return TopRows(self.limit, scores[best], positions[best])

    def merge(self, other: TopRows) -> TopRows:
        return self.add(other.scores, other.positions)


class Scorer(Protocol):
    def add_chunk(self, top: TopRows, rows: Array, first_position: int, valid_mask: Mask | None) -> TopRows:
        """`valid_mask` is None if every row is valid."""


@dataclass(frozen=True)
class VectorScorer:
    unit_query: Floats

    def add_chunk(self, top: TopRows, rows: Array, first_position: int, valid_mask: Mask | None) -> TopRows:
        indices = np.arange(len(rows)) if valid_mask is None else np.flatnonzero(valid_mask)
        return top.add(search.compute_cosines(rows, self.unit_query)[indices], first_position + indices)


@dataclass(frozen=True)
class CodeScorer:
    """Decodes only the rows whose upper bound could enter the result."""

    unit_query: Floats
    centre: Floats
    bits: int
    columns: slice = slice(None)
    """Where the codes are in a stored row."""

    def add_chunk(self, top: TopRows, rows: Array, first_position: int, valid_mask: Mask | None) -> TopRows:
        rows = rows[:, self.columns]
        bounds = search.bound_cosines(rows, self._packed) if self._packed else np.full(len(rows), 2, np.float32)
        if valid_mask is not None:
            bounds[~valid_mask] = np.nan
        pending = np.flatnonzero(bounds >= top.threshold)
        if len(pending) > 2 * top.limit:  # The most promising rows go first, and raise the threshold for the others.
            is_promising = (pending_bounds := bounds[pending]) >= _find_kth_largest(pending_bounds, top.limit)
            top = self._add_exactly(top, rows, pending[is_promising], first_position)
            pending = pending[~is_promising & (pending_bounds >= top.threshold)]
        return self._add_exactly(top, rows, pending, first_position)

    @cached_property
    def _packed(self) -> search.PackedQuery | None:
        return search.pack_query(self.unit_query, self.centre, self.bits)

    def _add_exactly(self, top: TopRows, rows: Array, indices: Ints, first_position: int) -> TopRows:
        scores, step = np.empty(len(indices)), max(MAX_DECODED_VALUES // len(self.centre), 1)
        for start in range(0, len(indices), step):
            decoded = codes.decode(rows[indices[start : start + step]], self.centre, self.bits)
            scores[start : start + step] = search.compute_cosines(decoded, self.unit_query)
        return top.add(scores, first_position + indices)


def _find_kth_largest(values: Floats, k: int) -> float:
    return float(np.partition(values, -k)[-k]) if len(values) > k else -np.inf
