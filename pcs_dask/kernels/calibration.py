"""From scores to probabilities and tags."""

from dataclasses import dataclass

import numpy as np

from pcs_dask.arrays import Floats, Ints, Mask
from pcs_dask.fitted import FittedStep
from pcs_dask.kernels.ranking import compute_precision_recall


def sigmoid(values: Floats) -> Floats:
    return 0.5 + 0.5 * np.tanh(0.5 * values)


def fit_sigmoid(positive: Mask, scores: Floats, prior_slope: float = 0.0, stiffness: float = 1e-3) -> Floats:
    """Return (a, b) with P(positive) = sigmoid(a score + b), by Newton's method on Platt's (1999) soft targets.

    The slope is drawn towards `prior_slope`; a large `stiffness` leaves only the offset to be fitted.
    """
    positives = int(positive.sum())
    negatives = len(positive) - positives
    targets = np.where(positive, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    design = np.stack([scores.astype(float), np.ones(len(scores))], axis=1)
    prior = np.array([prior_slope, np.log((positives + 1) / (negatives + 1)) - prior_slope * scores.mean()])
    penalty = np.array([stiffness, 1e-9])

    def loss(point: Floats) -> float:
        logits = design @ point
        return float((np.logaddexp(0, logits) - targets * logits).sum() + 0.5 * penalty @ (point - prior) ** 2)

    point, current = prior, loss(prior)
    for _ in range(50):
        p = sigmoid(design @ point)
        gradient = (p - targets) @ design + penalty * (point - prior)
        step = np.linalg.solve((design.T * (p * (1 - p) + 1e-12)) @ design + np.diag(penalty), gradient)
        if gradient @ step < 1e-8 * max(current, 1):
            break
        while (trial := loss(point - step)) > current and np.abs(step).max() > 1e-12:
            step /= 2
        point, current = point - step, trial
    return point


def find_best_f1_threshold(positive: Mask, scores: Floats) -> float:
    """Return the score halfway across the cut with the highest F1."""
    precision, recall, lowest = compute_precision_recall(positive, scores)
    best = int(np.argmax(precision * recall / (precision + recall + 1e-30)))
    return float(lowest[best : best + 2].mean())


def mark_best(scores: Floats) -> Mask:
    return (scores.argmax(axis=1)[:, None] == np.arange(scores.shape[1])) & _has_best(scores)


@dataclass(frozen=True)
class TagRule:
    """Its methods take scores of shape (rows, concepts)."""

    sigmoids: Floats
    """A slope and an offset for each concept."""
    thresholds: Floats | None
    best_only: bool
    min_probability: float | None = None

    @classmethod
    def from_step(cls, classifier: FittedStep, min_probability: float | None = None) -> TagRule:
        best_only, arrays = classifier.parameters["single_label"], classifier.arrays
        has_thresholds = not best_only or classifier.parameters.get("open_set", False)
        return cls(arrays["sigmoids"], arrays["thresholds"] if has_thresholds else None, best_only, min_probability)

    def get_probabilities(self, scores: Floats) -> Floats:
        return sigmoid(self._get_logits(scores))

    def apply(self, scores: Floats) -> Mask:
        """Mark each row's tags."""
        tagged = mark_best(scores) if self.best_only else np.ones(scores.shape, bool)
        return self._drop_improbable(
            scores, tagged if self.thresholds is None else tagged & (scores >= self.thresholds)
        )

    def mark_top(self, scores: Floats, count: int) -> Mask:
        """Mark each row's `count` most probable concepts."""
        tagged = np.zeros(scores.shape, bool)
        np.put_along_axis(tagged, np.argsort(-self._get_logits(scores), axis=1, kind="stable")[:, :count], True, axis=1)
        return self._drop_improbable(scores, tagged & _has_best(scores))

    def rank(self, scores: Floats, tagged: Mask) -> tuple[Ints, Ints]:
        """Return the tags as CSR offsets and columns, the most probable first. Columns beyond `scores` come last."""
        rows, columns = np.nonzero(tagged)
        own = np.minimum(columns, scores.shape[1] - 1)
        logits = np.where(own == columns, scores[rows, own] * self.sigmoids[own, 0] + self.sigmoids[own, 1], -np.inf)
        return np.searchsorted(rows, np.arange(len(scores) + 1)), columns[np.lexsort((-logits, rows))]

    def _get_logits(self, scores: Floats) -> Floats:
        return scores * self.sigmoids[:, 0] + self.sigmoids[:, 1]

    def _drop_improbable(self, scores: Floats, tagged: Mask) -> Mask:
        return tagged & (self.get_probabilities(scores) >= self.min_probability) if self.min_probability else tagged


def _has_best(scores: Floats) -> Mask:
    """A row that scores every concept alike, as a rejected one does, has no best concept. Shape (rows, 1)."""
    return (scores != scores[:, :1]).any(axis=1, keepdims=True) | (scores.shape[1] == 1)
