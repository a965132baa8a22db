"""Diagonal Gaussian mixtures: the soft-assigned moments that both EM and Fisher vectors are made of."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pcs_dask.arrays import Floats, Ints
from pcs_dask.kernels.jit import LANES, f32, kernel, lanes_above, lanes_max, lowest_bit

TILE = 512
"""Descriptors handled at once, so that their log-posteriors stay in cache."""


@dataclass(frozen=True)
class Mixture:
    weights: Floats
    means: Floats
    variances: Floats

    @cached_property
    def log_density(self) -> tuple[Floats, Floats]:
        """Return (A, c) with log(w_k N(x | k)) = ([x, x^2] @ A + c)_k, padded with impossible Gaussians."""
        means, precisions = self.means.astype(float), 1 / self.variances.astype(float)
        constants = np.log(self.weights) - 0.5 * (means**2 * precisions - np.log(precisions / (2 * np.pi))).sum(axis=1)
        padding = -len(means) % LANES
        matrix = np.pad(np.hstack([means * precisions, -0.5 * precisions]), ((0, padding), (0, 0)))
        return matrix.T.astype(f32, order="C"), np.pad(constants, (0, padding), constant_values=-1e30).astype(f32)


class Moments:
    """Running sums of q, q x and q x^2 for each cell and Gaussian, where q is the posterior.

    Posteriors below `min_posterior` times a descriptor's largest count as zero.
    """

    def __init__(self, mixture: Mixture, cells: int, min_posterior: float) -> None:
        gaussians, self._dims = mixture.means.shape
        self._matrix, self._constants = mixture.log_density
        self._cutoff = f32(np.log(min_posterior))
        self._powers = np.empty((TILE, 2 * self._dims), f32)
        self._logits = np.empty((TILE, len(self._constants)), f32)
        self.mass = np.zeros((cells, gaussians))
        self.sums = np.zeros((cells, gaussians, 2 * self._dims), f32)
        self.log_likelihood = 0.0

    def add(self, descriptors: Floats, cells: Ints, weight: float = 1.0) -> None:
        """Add at most TILE descriptors, each to its cell, as if each came `weight` times."""
        powers, logits = self._powers[: len(descriptors)], self._logits[: len(descriptors)]
        _write_powers(descriptors, powers)
        np.matmul(powers, self._matrix, out=logits)
        self.log_likelihood += _accumulate(
            powers, logits, self._constants, self._cutoff, cells, f32(weight), self.mass, self.sums
        )


def maximise(mass: Floats, sums: Floats, min_variance: float) -> Mixture:
    """EM's M step. `mass` has shape (gaussians,) and `sums` (gaussians, 2 dims)."""
    mass = mass + 1e-3  # An empty Gaussian keeps a defined mean and a weight above zero.
    means, squares = np.split(sums / mass[:, None], 2, axis=1)
    variances = np.maximum(squares - means**2, min_variance)
    return Mixture((mass / mass.sum()).astype(f32), means.astype(f32), variances.astype(f32))


def seed_mixture(points: Floats, gaussians: int, variance: float, rng: np.random.Generator) -> Mixture:
    """Place round Gaussians by k-means++ (Arthur and Vassilvitskii 2007)."""
    squares = np.einsum("ij,ij->i", points, points)
    distances = np.full(len(points), 1e30)
    chosen = []
    for _ in range(gaussians):
        cumulative = np.cumsum(distances + 1e-12)
        pick = np.searchsorted(cumulative, rng.random() * cumulative[-1])
        chosen.append(pick)
        distances = np.minimum(distances, np.maximum(squares + squares[pick] - 2 * (points @ points[pick]), 0))
    means = points[chosen]
    return Mixture(np.full(gaussians, 1 / gaussians, f32), means, np.full_like(means, variance))


@kernel
def _write_powers(descriptors: Floats, powers: Floats) -> None:
    dims = descriptors.shape[1]
    for i in range(len(descriptors)):
        x, first, second = descriptors[i], powers[i], powers[i, dims:]
        for j in range(dims):
            first[j] = x[j]
            second[j] = x[j] * x[j]


@kernel
def _accumulate(
    powers: Floats,
    logits: Floats,
    constants: Floats,
    cutoff: float,
    cells: Ints,
    weight: float,
    mass: Floats,
    sums: Floats,
) -> float:
    """Add each descriptor to its few likely Gaussians; return the log-likelihood."""
    width = len(constants)
    likely = np.empty(width, np.intp)
    posteriors = np.empty(width, f32)
    log_likelihood = 0.0
    for i in range(len(powers)):
        row, x = logits[i], powers[i]
        for k in range(width):
            row[k] += constants[k]
        top = lanes_max(row, 0)
        for start in range(LANES, width, LANES):
            top = max(top, lanes_max(row, start))
        count, total = 0, f32(0)
        for start in range(0, width, LANES):
            bits = lanes_above(row, start, top + cutoff)
            while bits:
                likely[count] = start + lowest_bit(bits)
                bits &= bits - np.uint64(1)
                count += 1
        for n in range(count):
            posteriors[n] = np.exp(row[likely[n]] - top)
            total += posteriors[n]
        log_likelihood += weight * (top + np.log(total))
        for n in range(count):
            q = posteriors[n] * (weight / total)
            mass[cells[i], likely[n]] += q
            target = sums[cells[i], likely[n]]
            for j in range(len(x)):
                target[j] += q * x[j]
    return log_likelihood
