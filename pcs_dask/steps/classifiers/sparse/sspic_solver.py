"""Classification with class-specific spike-and-slab priors. docs/few-examples.md gives the model."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pcs_dask.arrays import Floats, Ints, Mask
from pcs_dask.kernels.solvers.spike_slab import EXCLUDED_PENALTY, search_supports
from pcs_dask.steps.classifiers.sparse.l1 import Dictionary
from pcs_dask.steps.classifiers.sparse.src_solver import EPSILON

EXCLUDED_CLASS = -1
"""The class of an atom that is excluded."""
OCCLUSION_ROUNDS = 2
OCCLUDED_DEVIATIONS = 3.0
ROUGH_TOLERANCE = 0.1


@dataclass(frozen=True)
class Prior:
    """What the hypothesis "the signal is of class c" says about c's own atoms and about the others."""

    own_ridge: float = 5e-4
    """lambda: the noise's variance over the slab's."""
    other_ridge: float = 1e-2
    own_penalty: float = 0.0
    """rho: the penalty for an atom in the support."""
    other_penalty: float = 1.5e-4
    tie: float = 0.03
    """The penalty on the squared sum of each other class's coefficients."""
    noise: float = 1e-5
    """sigma^2."""

    @property
    def log_odds(self) -> Floats:
        """log(kappa / (1 - kappa)) for own and other atoms, from rho = sigma^2 log(2 pi sigma^2 / (lambda odds^2))."""
        ridges, penalties = np.array([[self.own_ridge, self.other_ridge], [self.own_penalty, self.other_penalty]])
        return (np.log(2 * np.pi * self.noise / ridges) - penalties / self.noise) / 2

    def compute_empty_cost(self, own: int, others: int) -> float:
        """-2 sigma^2 sum log(1 - kappa): the same for all supports, but not for classes of different sizes."""
        return float(2 * self.noise * np.logaddexp(0, self.log_odds) @ [own, others])


@dataclass(frozen=True)
class Hypotheses:
    """Each class's problem over one Gram matrix, for signals of unit length."""

    gram: Floats
    classes: Ints
    prior: Prior

    def solve(self, own: int, correlations: Floats) -> tuple[Floats, Floats, int]:
        """Return the least costs, the coefficients, and the moves that the search made."""
        prior, is_own, used = self.prior, self.classes == own, self.classes != EXCLUDED_CLASS
        ridges = np.where(is_own, prior.own_ridge, prior.other_ridge).astype(np.float32)
        penalties = np.select([is_own, used], [prior.own_penalty, prior.other_penalty], EXCLUDED_PENALTY).astype(
            np.float32
        )
        costs, codes, moves = search_supports(
            self.gram, self.classes, own, ridges, penalties, float(prior.tie), correlations, self._scratch
        )
        return costs + 1 + prior.compute_empty_cost(int(is_own.sum()), int((used & ~is_own).sum())), codes, moves

    def compute_costs(self, correlations: Floats) -> Floats:
        return np.stack([self.solve(own, correlations)[0] for own in range(self.classes.max() + 1)], axis=1)

    @cached_property
    def _scratch(self) -> Floats:
        return np.empty_like(self.gram)


@dataclass(frozen=True)
class Sspic:
    """Its methods take signals of unit length."""

    dictionary: Dictionary
    classes: Ints
    prior: Prior
    occlusion: bool = False

    def compute_costs(self, signals: Floats) -> Floats:
        """Return each class's least cost, shape (signals, classes)."""
        if self.occlusion:
            codes, _ = self.dictionary.compute_occluded_codes(signals, EPSILON, ROUGH_TOLERANCE)
            return np.stack([self._compute_occluded_costs(*pair) for pair in zip(signals, codes, strict=True)])
        costs = Hypotheses(self.dictionary.gram, self.classes, self.prior).compute_costs(
            self.dictionary.compute_correlations(signals)
        )
        return costs * signals.any(axis=1, keepdims=True)

    def with_atoms(self, dictionary: Dictionary, classes: Ints) -> Sspic:
        return replace(self, dictionary=dictionary, classes=classes, occlusion=False)

    def _compute_occluded_costs(self, signal: Floats, code: Floats) -> Floats:
        """Alternate between the values that count as occluded, which all classes share, and the best class's fit."""
        for _ in range(OCCLUSION_ROUNDS):
            clear = _find_unoccluded(signal - self._values @ code)
            hidden, length = self._values[~clear], float(np.linalg.norm(signal[clear]))
            if not length:
                return np.zeros(self.classes.max() + 1)
            hypotheses = Hypotheses(self.dictionary.gram - hidden.T @ hidden, self.classes, self.prior)
            correlations = (signal * clear / np.float32(length) @ self._values)[None]
            costs = hypotheses.compute_costs(correlations)[0]
            code = length * hypotheses.solve(int(costs.argmin()), correlations)[1][0]
        return costs

    @cached_property
    def _values(self) -> Floats:
        """The atoms as they were given, one a column."""
        return self.dictionary.axes.T @ self.dictionary.atoms.T


def _find_unoccluded(residuals: Floats) -> Mask:
    """A value's own atom has a flat slab, so it enters where the residual is too large for noise.

    The noise is read off the smallest three tenths of the residuals, so that half of the signal may be occluded.
    """
    sizes = np.abs(residuals)
    return sizes <= OCCLUDED_DEVIATIONS * np.quantile(sizes, 0.3) / 0.385
