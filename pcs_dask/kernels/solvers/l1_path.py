"""Minimise |x|_1 subject to |b - x A| <= epsilon by following the lasso's path (Osborne, Presnell and Turlach 2000).

With signs s on the support, x = c' - lambda s', where c' and s' are the swept correlations and signs. Off the support
the same expression gives the correlations, which must stay within lambda. Each step lowers lambda until an atom
enters or leaves. It is exact, and quick while the support is small.
"""

import numpy as np

from pcs_dask.arrays import Floats
from pcs_dask.kernels.jit import f32, kernel
from pcs_dask.kernels.solvers.tableau import (
    Tableau,
    allocate_tableau,
    apply_sweep,
    find_argmax,
    reset_tableau,
    sweep_atom,
)

MIN_PIVOT = 2e-6
"""An atom of unit length with less than this left lies in the span of the support, as far as float32 can tell."""
EXACT_EXCESS, EXACT_LAMBDA = 1e-6, 1e-5
"""Below both, the support explains a signal of unit length, and further events are rounding."""


@kernel
def follow_paths(gram: Floats, correlations: Floats, energies: Floats, epsilon: float, max_steps: int) -> Floats:
    """Return x for each signal, from A A^T, b A^T and |b|^2. A row that needs more steps is returned half-way."""
    tableau, diagonal, out = allocate_tableau(len(gram), max_steps), np.diag(gram), np.zeros(correlations.shape, f32)
    for row in range(len(out)):
        reset_tableau(tableau, diagonal)
        _follow_path(tableau, gram, correlations[row], energies[row], epsilon**2, out[row])
    return out


@kernel
def _follow_path(
    tableau: Tableau, gram: Floats, correlations: Floats, energy: float, max_residual: float, out: Floats
) -> None:
    """The squared residual is max_residual + excess + lambda^2 growth."""
    fits, slopes, signs, events = np.zeros((4, len(tableau.sides)), f32)
    fits[: len(out)] = correlations
    excess, growth, level = energy - max_residual, 0.0, 0.0
    for step in range(len(tableau.pivots) + 1):
        _find_events(fits, slopes, signs, tableau.diagonal, events)
        j = find_argmax(events)
        level = np.sqrt(max(-excess, 0.0) / max(growth, 1e-30)) if max_residual else 0.0
        if events[j] <= max(level, EXACT_LAMBDA * (excess < EXACT_EXCESS)):
            break
        if step == len(tableau.pivots):
            level = events[j]
            break
        leaving = signs[j]
        signs[j] = 0 if leaving else np.sign(fits[j])
        slopes[j] += signs[j]
        update = sweep_atom(tableau, gram, j, step)
        excess -= apply_sweep(update, tableau.pivots[step], j, fits)
        growth += apply_sweep(update, tableau.pivots[step], j, slopes)
        slopes[j] -= leaving
    for i in range(len(out)):
        out[i] = fits[i] - level * slopes[i] if signs[i] else 0


@kernel
def _find_events(fits: Floats, slopes: Floats, signs: Floats, diagonal: Floats, events: Floats) -> None:
    """Write the lambda at which each atom would enter or leave; 0 for never."""
    for i in range(len(events)):
        inside = signs[i] != 0
        rate = (f32(0) if inside else f32(1)) + (slopes[i] if fits[i] > 0 else -slopes[i])
        has_event = fits[i] * signs[i] < 0 if inside else diagonal[i] > f32(MIN_PIVOT)
        events[i] = abs(fits[i]) / max(rate, f32(1e-12)) if has_event else f32(0)
