"""Scores of a ranking: average precision as the PASCAL VOC devkit defines it, and the best F1."""

import numpy as np

from pcs_dask.arrays import Floats, Mask


def compute_precision_recall(positive: Mask, scores: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the precision, recall and lowest accepted score at each cut of the ranking.

    No cut separates equal scores, so the order of the rows cannot change the result.
    """
    order = np.argsort(-scores)
    ranked, hits = scores[order], np.cumsum(positive[order])
    cuts = np.flatnonzero(np.append(ranked[1:] != ranked[:-1], True))
    return hits[cuts] / (cuts + 1), hits[cuts] / hits[-1], ranked[cuts]


def average_precision(positive: Mask, scores: Floats, eleven_points: bool = False) -> float:
    """Return the area under the precision envelope (VOC 2010 on), or its mean at 11 recalls (VOC 2007)."""
    if not positive.any():
        return float("nan")
    if eleven_points:
        return float(interpolate_precision(positive, scores, np.arange(11) / 10).mean())
    envelope, recall = _compute_envelope(positive, scores)
    return min(float(envelope @ np.diff(recall, prepend=0)), 1.0)


def interpolate_precision(positive: Mask, scores: Floats, recalls: Floats) -> Floats:
    """Return the best precision with at least each of these recalls."""
    envelope, recall = _compute_envelope(positive, scores)
    return envelope[np.searchsorted(recall, recalls - 1e-12)]


def _compute_envelope(positive: Mask, scores: Floats) -> tuple[Floats, Floats]:
    precision, recall, _ = compute_precision_recall(positive, scores)
    return np.maximum.accumulate(precision[::-1])[::-1], recall
