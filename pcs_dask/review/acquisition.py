"""Choosing informative rows with a Gaussian process on the model's errors. Arrays in, arrays out.

A row is positive if its margin, plus a correction f, plus unit noise, exceeds 0. The prior covariance of f is a
constant, which moves the threshold, plus the cosine between rows, which moves similar rows together.
"""

import numpy as np
from scipy.special import log_ndtr

from pcs_dask.arrays import Floats, Ints, Mask

LOGITS_PER_PROBIT = 1.7
THRESHOLD_VARIANCE, SIMILARITY_VARIANCE = 0.3, 2.0
SKETCH_WIDTH = 2048


def sketch_vectors(vectors: Floats) -> Floats:
    """Return at most SKETCH_WIDTH values a row that keep the inner products, by a CountSketch."""
    if (width := vectors.shape[1]) <= SKETCH_WIDTH:
        return vectors
    signed = vectors * np.random.default_rng(0).choice(np.array([-1, 1], np.float32), width)
    return np.pad(signed, ((0, 0), (0, -width % SKETCH_WIDTH))).reshape(len(vectors), -1, SKETCH_WIDTH).sum(axis=1)


def choose_rows(margins: Floats, vectors: Floats, signs: Ints, eligible_mask: Mask, count: int) -> list[int]:
    """Return up to `count` eligible rows, the most useful first. `signs` are the answers that `margins` predate.

    A row is useful if it is uncertain and its answer would tell much about the other uncertain rows. Each choice
    lowers the variance of the rows that resemble it, so the choices vary.
    """
    centred = vectors - vectors.mean(axis=0)
    unit = centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(1e-20)
    covariance = THRESHOLD_VARIANCE + SIMILARITY_VARIANCE * (unit @ unit.T).astype(np.float64)
    means, eligible_mask, chosen = margins / LOGITS_PER_PROBIT, eligible_mask.copy(), []
    for row in np.flatnonzero(signs).tolist():
        means, covariance = _condition(means, covariance, row, signs[row])
    for _ in range(min(count, int(eligible_mask.sum()))):
        variances = 1 + covariance.diagonal()
        uncertainty = np.exp(-0.5 * means**2 / variances) * eligible_mask
        utility = uncertainty * (covariance**2 @ uncertainty) / variances
        chosen.append(row := int(np.argmax(np.where(eligible_mask, utility, -1))))
        eligible_mask[row] = False
        covariance = _condition(np.zeros_like(means), covariance, row, 1)[1]
    return chosen


def _condition(means: Floats, covariance: Floats, row: int, sign: int) -> tuple[Floats, Floats]:
    """Match the moments after one probit observation, as in Rasmussen and Williams 2006, equation 3.58."""
    deviation = np.sqrt(1 + covariance[row, row])
    z, direction = sign * means[row] / deviation, covariance[row] / deviation
    hazard = np.exp(-0.5 * z**2 - 0.5 * np.log(2 * np.pi) - log_ndtr(z))
    return means + sign * hazard * direction, covariance - np.outer(hazard * (z + hazard) * direction, direction)
