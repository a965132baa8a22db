"""Fitting the mixture of a Fisher encoder, on descriptors sampled from the training images."""

from __future__ import annotations

import numpy as np

from pcs_dask.arrays import Floats
from pcs_dask.engine.executor import Executor, Handle
from pcs_dask.kernels.features.mixture import TILE, Mixture, Moments, maximise, seed_mixture
from pcs_dask.rows import Rows

DESCRIPTORS_PER_GAUSSIAN = 1000
SHARDS = 8
MAX_EM_STEPS = 40
EM_TOLERANCE = 0.01
"""EM stops when a step gains less than this many nats a descriptor."""


def split_sample(images: Rows, image_count: int, rng: np.random.Generator) -> list[Rows]:
    """Return a random sample of at most `image_count` images, in at most SHARDS groups."""
    images = images[np.sort(rng.permutation(len(images))[:image_count])]
    return [images[first::SHARDS] for first in range(min(SHARDS, len(images)))]


def count_descriptors_per_image(gaussians: int, groups: list[Rows]) -> int:
    return -(-DESCRIPTORS_PER_GAUSSIAN * gaussians // sum(map(len, groups)))


def fit_mixture(
    shards: list[Handle], gaussians: int, variances: Floats, rng: np.random.Generator, executor: Executor
) -> Mixture:
    """EM from k-means++, over descriptors held by the workers. `variances` is their variance along each axis."""
    min_variance = 1e-4 * float(variances.max())
    points = np.vstack(list(executor.map("extract-thin", _subsample_points, shards, -(-40 * gaussians // len(shards)))))
    mixture = seed_mixture(points, gaussians, float(variances.mean()) / 16, rng)
    previous = -np.inf
    with executor.reporter.bar("fit mixture", MAX_EM_STEPS) as advance:
        for _ in range(MAX_EM_STEPS):
            parts = executor.map("extract-mixture", _compute_moments, shards, mixture)
            mass, sums, log_likelihood = (np.sum(values, axis=0) for values in zip(*parts, strict=True))
            mixture = maximise(mass, sums, min_variance)
            advance(1)
            if log_likelihood / mass.sum() - previous < EM_TOLERANCE:
                break
            previous = log_likelihood / mass.sum()
    return mixture


def _subsample_points(points: Floats, count: int) -> Floats:
    return points[:: max(len(points) // count, 1)].copy()


def _compute_moments(points: Floats, mixture: Mixture) -> tuple[Floats, Floats, float]:
    moments, cells = Moments(mixture, 1, 1e-4), np.zeros(TILE, np.intp)
    for first in range(0, len(points), TILE):
        moments.add(points[first : first + TILE], cells)
    return moments.mass[0], moments.sums[0].astype(float), moments.log_likelihood
