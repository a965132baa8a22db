"""One class's spike-and-slab problem, for many signals:

    minimise |y - x A|^2 + sum_i ridge_i x_i^2 + sum of penalty_i over the support + tie * sum_g (sum of x in g)^2,

where g runs over the other classes. The search starts from the class's own atoms, and at each step moves the atom, in
or out, that lowers the cost most. Where none does, it goes on uphill for a few steps and holds those atoms still for
a while (Glover's tabu search), which finds the exchanges that single moves cannot.
"""

import numpy as np

from pcs_dask.arrays import Floats, Ints, Mask
from pcs_dask.kernels.jit import f32, kernel
from pcs_dask.kernels.solvers.tableau import (
    Tableau,
    allocate_tableau,
    apply_sweep,
    find_argmax,
    reset_tableau,
    sweep_atom,
    write_row,
)

MAX_MOVES = 256
MAX_STALLED_MOVES = 9
"""Moves without a new best support, after which the search ends."""
TENURE = 3
"""Moves for which an atom is tabu after an uphill move. It grows each time, which breaks cycles."""
MIN_GAIN = 3e-7
EXCLUDED_PENALTY = f32(1e30)
"""A penalty that excludes an atom."""


@kernel
def search_supports(
    gram: Floats,
    classes: Ints,
    own: int,
    ridges: Floats,
    penalties: Floats,
    tie: float,
    correlations: Floats,
    rows: Floats,
) -> tuple[Floats, Floats, int]:
    """Return each signal's least cost minus |y|^2, its x, and the moves made. `rows` is scratch of the Gram's size."""
    count, own_atoms = len(gram), np.flatnonzero(classes == own)
    # All the signals share the start, so each row of the Gram matrix is swept by the own atoms at most once.
    start, tableau, is_cached = (
        allocate_tableau(count, len(own_atoms)),
        allocate_tableau(count, MAX_MOVES),
        np.zeros(count, np.bool_),
    )
    reset_tableau(start, np.diag(gram) + ridges + f32(tie) * (classes != own))
    first_updates = np.empty_like(start.updates)
    for number, atom in enumerate(own_atoms):
        first_updates[number] = sweep_atom(start, gram, int(atom), number)
    costs, codes, moves = np.empty(len(correlations)), np.zeros(correlations.shape, f32), 0
    values, padded_penalties = np.zeros(len(start.sides), f32), np.full(len(start.sides), EXCLUDED_PENALTY)
    for i in range(count):
        padded_penalties[i] = penalties[i] if penalties[i] > 0 or classes[i] != own else -EXCLUDED_PENALTY
    for signal in range(len(correlations)):
        values[:count], cost = correlations[signal], 0.0
        for number, atom in enumerate(own_atoms):
            cost += penalties[atom] - apply_sweep(first_updates[number], start.pivots[number], int(atom), values)
        reset_tableau(tableau, start.diagonal)
        tableau.sides[:] = start.sides
        gain, move_count = _search_signal(
            tableau, start, gram, classes, own, tie, rows, is_cached, values, padded_penalties, codes[signal]
        )
        costs[signal], moves = cost - gain, moves + move_count
    return costs, codes, moves


@kernel
def _search_signal(
    tableau: Tableau,
    start: Tableau,
    gram: Floats,
    classes: Ints,
    own: int,
    tie: float,
    rows: Floats,
    is_cached: Mask,
    values: Floats,
    padded_penalties: Floats,
    out: Floats,
) -> tuple[float, int]:
    """Return how far the best support's cost lies below the start's, and the moves made."""
    sides, diagonal = tableau.sides, tableau.diagonal
    signed_penalties, gains = sides * padded_penalties, np.empty_like(values)
    releases, tenures = np.zeros((2, len(values)), f32)
    stalled, total, best = 0, 0.0, 0.0
    for move in range(MAX_MOVES + 1):
        min_improving_gain = f32(best - total + MIN_GAIN)
        for i in range(len(gains)):
            gain = values[i] * values[i] / (diagonal[i] + f32(1e-20)) - signed_penalties[i]
            gains[i] = gain if releases[i] <= f32(move) or gain > min_improving_gain else -EXCLUDED_PENALTY
        j = find_argmax(gains)
        improves = gains[j] > min_improving_gain and move < MAX_MOVES
        if not stalled and not improves:
            for i in range(len(out)):
                out[i] = values[i] if sides[i] < 0 else f32(0)
        if not improves and (stalled == MAX_STALLED_MOVES or move == MAX_MOVES or gains[j] < -EXCLUDED_PENALTY / 2):
            break
        if not is_cached[j]:
            row, is_cached[j] = write_row(start, gram, j, len(start.pivots)), True
            for i in range(len(out)):
                rows[j, i] = row[i] + (f32(tie) if classes[i] == classes[j] != own else f32(0))
        update = sweep_atom(tableau, rows, j, move)
        total += apply_sweep(update, tableau.pivots[move], j, values) - signed_penalties[j]
        signed_penalties[j] = -signed_penalties[j]
        if improves:
            best, stalled = total, 0
        else:
            tenures[j] += TENURE
            releases[j], stalled = move + tenures[j] + 1, stalled + 1
    return best, move
