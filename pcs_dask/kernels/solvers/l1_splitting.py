"""Minimise |x|_1 subject to |b - x A| <= epsilon by Douglas-Rachford splitting, for many signals at once.

A step shrinks z to x, projects 2 x - z onto the constraint, and moves z by the difference. The projection is exact,
because A^T A is diagonal in the coordinates used, so A's condition does not matter. Its multipliers bound the
optimum from below. A step is two matrix products whatever the support, and dense solutions take the fewest.
"""

from typing import Protocol

import numpy as np

from pcs_dask.arrays import Array, Floats
from pcs_dask.kernels.jit import f32, kernel

RELAXATION = f32(1.8)
RETUNED_AT = (1, 3, 6, 12, 24, 48)


class Frame(Protocol):
    @property
    def shrinkage(self) -> float:
        """The threshold that converges soonest, relative to the solution's length over its subgradient's."""

    @property
    def eigenvalues(self) -> Floats:
        """The diagonal of A^T A."""

    def synthesise(self, codes: Floats) -> Floats:
        """x A."""

    def analyse(self, signals: Floats) -> Floats:
        """b A^T."""


def solve_by_splitting(
    frame: Frame, signals: Floats, epsilon: float, start: Floats, tolerance: float, max_steps: int
) -> Floats:
    """Return a feasible x for each signal, whose l1 norm is within `tolerance` of the least if the steps suffice."""
    out, active, reflected = np.empty_like(start), np.arange(len(start)), start.copy()
    points, thresholds, stiffness, bounds = start.copy(), *np.zeros((3, len(start)))
    for step in range(1, max_steps + 1):
        multipliers = frame.synthesise(reflected)
        gains = _solve_multipliers(multipliers, signals, frame.eigenvalues, epsilon, stiffness)
        feasible = frame.analyse(multipliers)
        share = frame.shrinkage * (step in RETUNED_AT)
        norms = _advance(points, reflected, feasible, gains, thresholds, bounds, share)
        done = (norms <= (1 + tolerance) * bounds) | (step == max_steps)
        if done.any():
            out[active[done]] = feasible[done]
            state: tuple[Array, ...] = active, signals, points, reflected, thresholds, stiffness, bounds
            active, signals, points, reflected, thresholds, stiffness, bounds = (values[~done] for values in state)
        if not len(active):
            break
    return out


@kernel
def _solve_multipliers(fits: Floats, signals: Floats, eigenvalues: Floats, epsilon: float, stiffness: Floats) -> Floats:
    """Replace each v A by the nu for which v + nu A^T is v's projection. Return the dual objective nu b - eps |nu|.

    With r = b - v A, nu = mu r / (1 + mu eigenvalues). Newton's method finds the mu that leaves a residual of epsilon.
    """
    gains = np.empty(len(fits))
    for row in range(len(fits)):
        values, signal, mu = fits[row], signals[row], stiffness[row]
        for _ in range(30):
            energy = slope = f32(0)
            for i in range(len(values)):
                damping = f32(1) / (f32(1) + f32(mu) * eigenvalues[i])
                left = ((signal[i] - values[i]) * damping) ** 2
                energy += left
                slope += left * eigenvalues[i] * damping
            excess = np.sqrt(energy) / epsilon - 1
            if abs(excess) < 1e-4 or (excess < 0 and mu == 0):
                break
            mu = max(mu + excess * energy / max(slope, 1e-36), 0.0)
        product = energy = f32(0)
        for i in range(len(values)):
            values[i] = f32(mu) * (signal[i] - values[i]) / (f32(1) + f32(mu) * eigenvalues[i])
            product += values[i] * signal[i]
            energy += values[i] * values[i]
        stiffness[row], gains[row] = mu, product - epsilon * np.sqrt(energy)
    return gains


@kernel
def _advance(
    points: Floats, reflected: Floats, moves: Floats, gains: Floats, thresholds: Floats, bounds: Floats, share: float
) -> Floats:
    """Turn `moves` into the projections, raise the lower bounds, and take the step. Return the l1 norms.

    With a `share`, each threshold is set anew.
    """
    norms = np.empty(len(points))
    for row in range(len(points)):
        z, v, feasible, limit = points[row], reflected[row], moves[row], f32(thresholds[row])
        steepest = max(np.abs(feasible).max(), 1e-30)
        bounds[row] = max(bounds[row], gains[row] / steepest)
        norm = energy = clipped = f32(0)
        for i in range(len(z)):
            feasible[i] += v[i]
            norm += abs(feasible[i])
            energy += feasible[i] * feasible[i]
            z[i] += RELAXATION * feasible[i] - RELAXATION / f32(2) * (v[i] + z[i])
            clipped += min(z[i] * z[i], limit * limit)
        if share:
            squares = clipped / limit**2 if clipped else len(z) / 4
            thresholds[row] = share * np.sqrt(energy / squares)
        renewed = f32(thresholds[row])
        ratio = renewed / limit if limit else f32(0)
        for i in range(len(z)):
            z[i] += (ratio - f32(1)) * min(max(z[i], -limit), limit)
            v[i] = z[i] - f32(2) * min(max(z[i], -renewed), renewed)
        norms[row] = norm
    return norms
