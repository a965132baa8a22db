"""Bootstrap resamples of ranking scores. Each row gets a Poisson weight, so one sort serves every resample."""

import numpy as np

from pcs_dask.arrays import Array, Floats, Mask

RESAMPLES = 400


def draw_weights(row_count: int) -> Array:
    """Return shape (rows, RESAMPLES). Scores that share the weights are paired."""
    return np.random.default_rng(0).poisson(1, (row_count, RESAMPLES)).astype(np.float32)


def resample_average_precision(positive: Mask, scores: Floats, weights: Array) -> tuple[Floats, Floats]:
    """Return each resample's area under the precision envelope, and its 11-point mean. NaN where it has no positive."""
    order = np.lexsort((positive, -scores))
    ranks = np.flatnonzero(positive[order])
    if not len(ranks):
        return np.full(RESAMPLES, np.nan), np.full(RESAMPLES, np.nan)
    ranked = weights[order[: ranks[-1] + 1]]
    retrieved = np.add.reduceat(ranked, np.append(0, ranks[:-1] + 1)).cumsum(axis=0)
    hits = ranked[ranks].cumsum(axis=0)
    envelope = np.maximum.accumulate((hits / np.maximum(retrieved, 1))[::-1])[::-1]
    totals = np.where(hits[-1] > 0, hits[-1], np.nan)
    firsts = np.stack([(hits < level * hits[-1]).sum(axis=0) for level in np.linspace(0, 1, 11)])
    eleven_points = np.take_along_axis(envelope, firsts, axis=0).mean(axis=0) * (totals / totals)
    return (envelope * ranked[ranks]).sum(axis=0) / totals, eleven_points


def average_resamples(resamples: list[Floats]) -> Floats:
    """Average over concepts, leaving out of each resample those that are NaN in it."""
    stacked = np.array(resamples).reshape(-1, RESAMPLES)
    counts = np.isfinite(stacked).sum(axis=0)
    return np.nansum(stacked, axis=0) / np.where(counts > 0, counts, np.nan)


def get_interval(value: float, resamples: Floats, event_count: int, scale: float = 1.0) -> list[float]:
    """Return a 95% interval around a score in [0, 1]. `scale` shrinks it where the resamples are of a subsample.

    A perfect score resamples to itself, so each end is at least as far out as the exact binomial bound for
    `event_count` events without an exception.
    """
    finite = resamples[np.isfinite(resamples)]
    low, high = value + scale * (np.quantile(finite, [0.025, 0.975]) - finite.mean()) if len(finite) else (0.0, 1.0)
    bound = 0.025 ** (1 / max(event_count, 1))
    return [float(np.clip(min(low, value, bound), 0, 1)), float(np.clip(max(high, value, 1 - bound), 0, 1))]
