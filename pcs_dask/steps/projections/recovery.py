"""The other half of compressive sampling: rebuilding sparse vectors from their projections."""

from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np

from pcs_dask.arrays import Floats, Ints, Mask
from pcs_dask.errors import InputError
from pcs_dask.steps.classifiers.sparse.l1 import Dictionary

TOLERANCE = 5e-4
NEGLIGIBLE = 1e-4
"""Of a block's largest value."""
FAILED_FRACTION = 0.8
"""The l1 solution for a block that is not sparse enough has about as many non-zeros as there are measurements."""
SAFE_DEVIATIONS = 4.5


@dataclass(frozen=True)
class Recovery:
    """Each block becomes the x of least l1 norm with D x = y. The arguments are those of `kernels.pcs.project`."""

    order: Ints
    matrix: Floats
    blocks: int
    dims: int
    approximate: bool

    def __call__(self, rows: Floats) -> Floats:
        out, outcomes = np.empty((len(rows), len(self.order)), np.float32), []
        for dictionary, inputs, outputs in self._groups:
            values, non_zeros = _solve(dictionary, rows[:, outputs].reshape(-1, outputs.shape[1]))
            out[:, inputs] = values.reshape(len(rows), *inputs.shape)
            unique = outputs.shape[1] >= inputs.shape[1]
            outcomes.append((non_zeros, (non_zeros > FAILED_FRACTION * outputs.shape[1]) & (not unique)))
        non_zeros, failed = map(np.concatenate, zip(*outcomes, strict=True))
        if failed.any() and not self.approximate:
            raise self._make_error(non_zeros, failed)
        return out

    @cached_property
    def _groups(self) -> list[tuple[Dictionary, Ints, Ints]]:
        """For the blocks of each shape: their part of D, and the positions of their inputs and their outputs."""
        numbers, width = np.arange(self.blocks), len(self.order)
        heights, lengths = (-(-(total - numbers) // self.blocks) for total in (self.dims, width))
        starts, groups = np.cumsum(heights) - heights, []
        for height, length in np.unique([heights, lengths], axis=1).T:
            same_shape = numbers[(heights == height) & (lengths == length), None]
            inputs, outputs = (
                self.order[same_shape + self.blocks * np.arange(length)],
                starts[same_shape] + np.arange(height),
            )
            groups.append((Dictionary.from_rows(self.matrix[:height, :length].T), inputs, outputs))
        return groups

    def _make_error(self, non_zeros: Ints, failed: Mask) -> InputError:
        height, length = self.matrix.shape
        remedy = "The vectors are not sparse enough for any n_blocks at this size: fit with more n_components"
        if failed.mean() < 0.9:
            # A block that failed holds more than the fullest ones that did not.
            density = np.where(failed, np.quantile(non_zeros[~failed], 0.99) + 1, non_zeros).mean() / length
            if blocks := find_safe_block_count(density, len(self.order), self.dims, self.blocks - 1):
                remedy = f"With about {density:.1%} non-zeros, fit with n_blocks={blocks} or fewer"
        return InputError(
            f"about {failed.mean():.1%} of the blocks hold too many non-zeros to be recovered from "
            f"{height:,} values each. {remedy}, or pass approximate=True for the nearest fit."
        )


def find_safe_block_count(density: float, width: int, dims: int, max_count: int) -> int:
    """Return the most blocks for which a failure is a rare event; 0 if there is no such number.

    l1 needs about L psi(k / L) measurements for k non-zeros in L (Amelunxen, Lotz, McCoy and Tropp 2014), give or
    take the root of twice that, and k itself varies from block to block.
    """
    share, slope = _compute_psi(density), (_compute_psi(1.01 * density) - _compute_psi(density)) / (0.01 * density)
    margin = max(dims / width - share, 0)
    length = SAFE_DEVIATIONS**2 * (2 * share + slope**2 * density) / max(margin**2, 1e-30)
    return min(int(width / length), max_count)


def _compute_psi(density: float) -> float:
    normal = NormalDist()
    return min(
        density * (1 + t * t) + 2 * (1 - density) * ((1 + t * t) * normal.cdf(-t) - t * normal.pdf(t))
        for t in np.linspace(0, 6, 301).tolist()
    )


def _solve(dictionary: Dictionary, measured: Floats) -> tuple[Floats, Ints]:
    """Return each block's values, and how many of them count."""
    (length, rank), scales = dictionary.atoms.shape, np.linalg.norm(measured, axis=1, keepdims=True)
    coordinates = dictionary.compute_coordinates(measured / np.maximum(scales, np.float32(1e-30)))
    if rank == length:
        values = dictionary.analyse(coordinates / dictionary.eigenvalues)
    else:
        values = dictionary.compute_sparse_codes(coordinates, 0.0, TOLERANCE, path_steps=min(3 * rank, 1024))
    return values * scales, (np.abs(values) > NEGLIGIBLE * np.abs(values).max(axis=1, keepdims=True)).sum(axis=1)
