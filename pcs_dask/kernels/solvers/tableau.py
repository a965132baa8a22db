"""Least squares on a changing set S of atoms, by the sweep operator (Goodnight 1979) on a Gram matrix K.

After sweeping S, a right-hand side c holds the coefficients K_SS^-1 c_S on S and the residual's correlations off it.
The diagonal holds -(K_SS^-1)_jj on S, and off it what is left of an atom's squared length. So moving atom j in or out
changes the squared residual by -c_j^2 / diagonal_j, whichever way it goes.

A sweep is a rank-one update. The updates are kept instead of applied, so the t-th costs t n and not n^2.
"""

from typing import NamedTuple

import numpy as np

from pcs_dask.arrays import Floats
from pcs_dask.kernels.jit import LANES, f32, kernel, lanes_above, lanes_max, lowest_bit


class Tableau(NamedTuple):
    """Its arrays are padded to whole LANES with atoms that have a diagonal of 0."""

    diagonal: Floats
    sides: Floats
    """1 for an atom outside S, -1 inside."""
    unswept: Floats
    """1 until an atom is first swept. From then on the updates alone hold its row."""
    updates: Floats
    pivots: Floats
    weights: Floats


@kernel
def allocate_tableau(atoms: int, max_sweeps: int) -> Tableau:
    n = -(-atoms // LANES) * LANES
    updates, pivots, weights = (
        np.zeros((max_sweeps + 1, n), f32),
        np.ones(max_sweeps, f32),
        np.zeros(max_sweeps + 1, f32),
    )
    return Tableau(np.zeros(n, f32), np.ones(n, f32), np.ones(n, f32), updates, pivots, weights)


@kernel
def reset_tableau(tableau: Tableau, diagonal: Floats) -> None:
    tableau.diagonal[: len(diagonal)] = diagonal
    tableau.sides[:] = 1
    tableau.unswept[:] = 1


@kernel
def write_row(tableau: Tableau, gram: Floats, j: int, sweeps: int) -> Floats:
    """Return atom j's row after that many sweeps, right everywhere but at j. It lies where the next update goes."""
    updates, weights, unswept = tableau.updates, tableau.weights, tableau.unswept
    row, original, first = updates[sweeps], gram[j], sweeps
    scale = unswept[j]
    for i in range(len(original)):
        row[i] = scale * unswept[i] * original[i]
    for t in range(sweeps - 1, -1, -1):
        weights[t] = updates[t, j] / tableau.pivots[t]
        first = t if weights[t] else first
    while (sweeps - first) % 4:
        weight, update = weights[first], updates[first]
        for i in range(len(row)):
            row[i] -= weight * update[i]
        first += 1
    for t in range(first, sweeps, 4):  # Four at a time, or storing the row would take longer than the sums.
        a, b, c, d = updates[t], updates[t + 1], updates[t + 2], updates[t + 3]
        wa, wb, wc, wd = weights[t], weights[t + 1], weights[t + 2], weights[t + 3]
        for i in range(len(row)):
            row[i] -= wa * a[i] + wb * b[i] + wc * c[i] + wd * d[i]
    return row


@kernel
def sweep_atom(tableau: Tableau, gram: Floats, j: int, sweeps: int) -> Floats:
    """Move atom j into S or out of it, after that many sweeps. Return the update, which later sweeps will alter."""
    row, diagonal = write_row(tableau, gram, j, sweeps), tableau.diagonal
    tableau.updates[:sweeps, j] = 0
    pivot = tableau.pivots[sweeps] = diagonal[j]
    row[j], diagonal[j], tableau.unswept[j] = -tableau.sides[j], 0, 0
    tableau.sides[j] = row[j]
    inverse = f32(1) / pivot
    for i in range(len(row)):
        diagonal[i] -= row[i] * row[i] * inverse
    return row


@kernel
def apply_sweep(update: Floats, pivot: float, j: int, values: Floats) -> float:
    """Apply the sweep of atom j to a right-hand side. Return how much its squared residual falls."""
    value = values[j]
    weight, values[j] = value / pivot, 0
    for i in range(len(values)):
        values[i] -= weight * update[i]
    return np.float64(value) * weight


@kernel
def find_argmax(values: Floats) -> int:
    """Return the index of the largest of whole LANES of values."""
    best, maximum = 0, lanes_max(values, 0)
    for start in range(LANES, len(values), LANES):
        block_max = lanes_max(values, start)
        if block_max > maximum:
            best, maximum = start, block_max
    bits = lanes_above(values, best, maximum - abs(maximum) * f32(2**-23))
    return best + lowest_bit(bits) if bits else best
