"""Centring and L2 normalisation."""

import numpy as np

from pcs_dask.arrays import Floats
from pcs_dask.fitted import UNIT_LENGTH, NormScaling
from pcs_dask.kernels.jit import kernel


def centre_and_normalise(rows: Floats, centre: Floats, scaling: NormScaling = UNIT_LENGTH) -> Floats:
    """Return x - centre for each row, scaled by its norm; zeros where the row is the centre."""
    out = np.empty(rows.shape, np.float32)
    _centre_and_normalise(rows, centre, float(scaling.exponent), float(scaling.reference), out)
    return out


@kernel
def _centre_and_normalise(rows: Floats, centre: Floats, exponent: float, reference: float, out: Floats) -> None:
    for i in range(len(rows)):
        row, target, squares = rows[i], out[i], 0.0
        for j in range(len(centre)):
            target[j] = row[j] - centre[j]
            squares += np.float64(target[j]) ** 2
        norm = np.sqrt(squares)
        divisor = norm if exponent == 1 else reference * (norm / reference) ** exponent
        scale = np.float32(1 / divisor if squares > 1e-70 else 0)
        for j in range(len(centre)):
            target[j] *= scale
