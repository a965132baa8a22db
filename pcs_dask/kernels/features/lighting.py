"""Lighting normalisation (Tan and Triggs 2010)."""

import numpy as np

from pcs_dask.arrays import Floats
from pcs_dask.kernels.features.sift import smooth


def apply_tan_triggs(grey: Floats, gamma: float, inner: float, outer: float, alpha: float, tau: float) -> Floats:
    """Gamma, a difference of Gaussians, two robust scalings of the contrast, and a soft clip at `tau`."""
    powered = grey**gamma
    powered -= powered.min()  # A blank image then gives exact zeros, not rounding for the scalings to amplify.
    values = smooth(powered, inner) - smooth(powered, outer)
    for ceiling in (np.inf, tau):
        values /= max(float(np.mean(np.minimum(np.abs(values), ceiling) ** alpha)) ** (1 / alpha), 1e-6)
    return tau * np.tanh(values / tau)
