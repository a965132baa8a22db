"""A set of binary SVMs over the same rows, and what a solver returns for it."""

from dataclasses import dataclass, replace

import numpy as np

from pcs_dask.arrays import Floats, Ints, Mask
from pcs_dask.kernels.solvers import svm_primal


@dataclass(frozen=True)
class Problem:
    """For each concept, minimise (|w|^2 + b^2) / 2 + sum_i c_i loss(m_i - y_i (w x_i + b)). liblinear has m = 1."""

    signs: Ints
    """y, int8, shape (concepts, rows). A row with 0 is excluded from that concept."""
    costs: Floats
    """c for negatives and for positives, shape (concepts, 2)."""
    squared: bool
    tol: float
    """The relative duality gap to reach."""
    row_weights: Floats | None = None
    """A positive factor on each row's c."""
    margins: Floats | None = None
    """m, shape (concepts, rows). A fixed offset o in the score gives m = 1 - y o."""

    def __len__(self) -> int:
        return len(self.signs)

    def __getitem__(self, concepts: slice | Ints | Mask) -> Problem:
        margins = None if self.margins is None else self.margins[concepts]
        return replace(self, signs=self.signs[concepts], costs=self.costs[concepts], margins=margins)

    @property
    def loss_arguments(self) -> tuple[Ints, Floats, Floats | None, Floats | None, bool]:
        """The leading arguments of the kernels in `svm_primal`."""
        return self.signs, self.costs, self.row_weights, self.margins, self.squared

    def compute_duality_gap(
        self, weights: Floats, scores: Floats, signed: Floats, dual_weights: Floats
    ) -> tuple[Floats, Floats]:
        """Return the primal objective of `weights`, and its distance to the dual objective of alpha y = `signed`."""
        losses, gains = svm_primal.sum_row_terms(*self.loss_arguments, signed, scores)
        primal = 0.5 * np.vecdot(weights, weights) + losses
        return primal + 1e-300, np.maximum(primal - gains + 0.5 * np.vecdot(dual_weights, dual_weights), 0)


@dataclass(frozen=True)
class Solution:
    scores: Floats
    """w x + b of every row, excluded or not; shape (concepts, rows)."""
    gaps: Floats
    state: Floats
    """What the same solver can start from: the dual's alphas, or the primal's weights."""
