"""Sparsity of a set of vectors (Maronidis et al. 2015, section III-B1)."""

import math

import numpy as np

from pcs_dask.arrays import Floats
from pcs_dask.kernels.jit import kernel

ENERGY_FRACTION = 0.8


def add_rows(rows: Floats, sums: Floats, sorted_sums: Floats | None) -> float:
    """Add each row to `sums` and its sorted magnitudes to `sorted_sums`, both float64. Return the sum of squares."""
    if sorted_sums is None:
        return _add(rows, sums)
    magnitudes, step = np.empty_like(rows), max(2**16 // rows.shape[1], 1)
    for first in range(0, len(rows), step):  # Sorted while they are still in cache.
        group = np.abs(rows[first : first + step], out=magnitudes[first : first + step])
        group.view(np.int32).sort(axis=1)  # Floats without a sign order as their bits do, and those sort faster.
    _add(magnitudes, sorted_sums)
    return _add(rows, sums)


def estimate_paper_k(curve: Floats) -> int:
    """Count the values above the ascending curve's largest first difference (eqs. 4 and 5)."""
    return len(curve) - 1 - int(np.argmax(np.diff(curve))) if len(curve) > 1 else 1


def estimate_energy_k(curve: Floats) -> int:
    """Count the largest values that together hold ENERGY_FRACTION of the curve's energy."""
    energy = np.cumsum(curve[::-1] ** 2)
    return int(np.searchsorted(energy, ENERGY_FRACTION * energy[-1])) + 1


def estimate_cliff_k(curve: Floats) -> int | None:
    """Count the values above the curve's cliff; None if it has none.

    A cliff is a fall by a third or more from one value to the next, three times steeper in ratio than the fall
    after it, with a tenth of the energy above it. A smooth tail has none, however heavy it is.
    """
    top = curve[::-1]
    if len(top) < 3 or top[0] == 0:
        return None
    # Without this floor, the step from the smallest noise to exact zeros would be the steepest fall.
    floor = 1e-3 * np.cumsum(top[:-1]) / np.arange(1, len(top))
    falls = np.log((top[:-1] + floor) / (top[1:] + floor))
    energy = np.cumsum(top**2)
    real = (falls >= np.log(1.5)) & (falls >= 3 * np.append(falls[1:], 0)) & (energy[:-1] >= 0.1 * energy[-1])
    return int(np.argmax(falls * real)) + 1 if real.any() else None


def count_measurements(k: int, n: int) -> int:
    """m = k log10(n / k). Base 10 is the one that reproduces the paper's figure."""
    return max(math.ceil(k * math.log10(n / k)), 1)


@kernel
def _add(rows: Floats, sums: Floats) -> float:
    squares = 0.0
    for left in range(0, len(sums), 2048):  # A tile of the sums stays in cache for all the rows.
        total = sums[left : left + 2048]
        for i in range(len(rows)):
            row = rows[i, left:]
            for j in range(len(total)):
                total[j] += row[j]
                squares += np.float64(row[j]) ** 2
    return squares
