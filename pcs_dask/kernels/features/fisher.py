"""Fisher vectors over a spatial pyramid (Perronnin et al. 2010; Chatfield et al. 2011)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pcs_dask.arrays import Floats, Ints
from pcs_dask.kernels.features.mixture import Mixture
from pcs_dask.kernels.jit import f32, kernel


@dataclass(frozen=True)
class Pyramid:
    """Overlapping regions cut into disjoint cells, so that a descriptor is accumulated once."""

    y_edges: Floats
    x_edges: Floats
    membership: Floats
    """Shape (regions, cells): 1 where the cell lies in the region."""

    @classmethod
    def from_layouts(cls, layouts: Sequence[Sequence[int]]) -> Pyramid:
        """Build it from grids given as (rows, columns). Regions go grid by grid, row by row."""
        y_edges, x_edges = (np.unique([i / n for n in sides for i in range(n)]) for sides in zip(*layouts, strict=True))
        blocks = []
        for rows, columns in layouts:
            region = np.add.outer(np.floor(y_edges * rows + 1e-9) * columns, np.floor(x_edges * columns + 1e-9))
            blocks.append(np.arange(rows * columns)[:, None] == region.ravel())
        return cls(y_edges, x_edges, np.vstack(blocks).astype(f32))

    def cells(self, ys: Floats, xs: Floats) -> Ints:
        """Return the cell of each point of the grid ys x xs, whose coordinates lie in [0, 1)."""
        rows = np.searchsorted(self.y_edges, ys, side="right") - 1
        columns = np.searchsorted(self.x_edges, xs, side="right") - 1
        return np.add.outer(rows * len(self.x_edges), columns).ravel()


def compute_gradients(mass: Floats, sums: Floats, mixture: Mixture) -> Floats:
    """Return each region's Fisher vector, shape (regions, 2, gaussians, dims): all u, then all v.

    With z = (x - mu_k) / sigma_k and posteriors q over the region's N descriptors,
    u_k = sum q z / (N sqrt(w_k)) and v_k = sum q (z^2 - 1) / (N sqrt(2 w_k)).
    """
    out = np.empty((len(mass), 2, *mixture.means.shape), f32)
    _write_gradients(mass, sums, mixture.weights, mixture.means, mixture.variances, out)
    return out


def normalise(regions: Floats, power: float, gaussian_power: float) -> Floats:
    """L2 for each region, a signed `power`, each Gaussian's norm raised to `gaussian_power`, and a last L2."""
    flat = regions.reshape(len(regions), -1)
    flat *= _invert_nonzero(np.sqrt(np.einsum("ij,ij->i", flat, flat)))[:, None]
    np.copysign(np.abs(flat) ** power, flat, out=flat)
    if gaussian_power != 1:
        norms = np.sqrt(np.einsum("rukd,rukd->rk", regions, regions))
        regions *= (norms**gaussian_power * _invert_nonzero(norms))[:, None, :, None]
    vector = regions.ravel()
    vector *= _invert_nonzero(np.linalg.norm(vector))
    return vector


def _invert_nonzero(norms: Floats | np.floating) -> Floats:
    return np.divide(1, norms, out=np.zeros_like(norms), where=norms > 1e-30)


@kernel
def _write_gradients(
    mass: Floats, sums: Floats, weights: Floats, means: Floats, variances: Floats, out: Floats
) -> None:
    dims = means.shape[1]
    precisions = 1 / variances.astype(np.float64)
    scales = np.sqrt(precisions)
    for r in range(len(mass)):
        count = max(mass[r].sum(), 1.0)
        for k in range(len(weights)):
            s0, s1, s2 = mass[r, k], sums[r, k], sums[r, k, dims:]
            scale = 1 / (count * np.sqrt(weights[k]))
            for j in range(dims):
                mean = np.float64(means[k, j])
                centred = s1[j] - s0 * mean
                out[r, 0, k, j] = scale * centred * scales[k, j]
                out[r, 1, k, j] = scale * np.sqrt(0.5) * ((s2[j] - mean * (s1[j] + centred)) * precisions[k, j] - s0)
