"""Sigmoids and thresholds from the held-out scores of labelled rows."""

import numpy as np

from pcs_dask.arrays import Array, Floats, Mask
from pcs_dask.kernels.calibration import find_best_f1_threshold, fit_sigmoid
from pcs_dask.steps.classifiers.linear.training import Targets
from pcs_dask.steps.classifiers.open_set import BestScores

MIN_CLASS_ROWS = 8
"""With fewer held-out positives or negatives, a concept's own F1 curve is mostly noise."""

FALLBACK_SLOPE = 4.0


class Calibrator:
    """Fits each concept's sigmoid and threshold to held-out scores, and a flagged fallback for rare concepts."""

    best_scores: BestScores

    def __init__(self, concept_count: int) -> None:
        self._sigmoids, self._thresholds = np.zeros((concept_count, 2)), np.zeros(concept_count)
        self._rare: dict[int, tuple[Mask, Floats]] = {}

    def add_group(self, targets: Targets, group_scores: Floats) -> None:
        best = BestScores.from_scores(group_scores.T, targets.concepts)
        self.best_scores = self.best_scores.merge(best) if targets.concepts[0] else best
        for concept, signs, scores in zip(targets.concepts, targets.signs, group_scores, strict=True):
            known = (signs != 0) & ~np.isnan(scores)
            self._add_concept(concept, signs[known] > 0, scores[known])

    def compute_arrays(self) -> dict[str, Array]:
        """A rare concept takes the others' median slope, and is tagged about as often as it occurs."""
        rare = np.isin(np.arange(len(self._thresholds)), list(self._rare))
        slope = float(np.median(self._sigmoids[~rare, 0])) if not rare.all() else FALLBACK_SLOPE
        for concept, (positive, scores) in self._rare.items():
            if len(scores):
                self._sigmoids[concept] = fit_sigmoid(positive, scores, max(slope, 1.0), stiffness=0.25)
                count = max(int(positive.sum()), 1)
                self._thresholds[concept] = np.sort(scores)[::-1][count - 1 : count + 1].mean()
        return {"sigmoids": self._sigmoids, "thresholds": self._thresholds, "fallback": rare}

    def _add_concept(self, concept: int, positive: Mask, scores: Floats) -> None:
        if is_rare(positive):
            self._rare[concept] = positive, scores
        else:
            self._sigmoids[concept] = fit_sigmoid(positive, scores)
            self._thresholds[concept] = find_best_f1_threshold(positive, scores)


def is_rare(positive: Mask) -> bool:
    return bool(min(positive.sum(), (~positive).sum()) < MIN_CLASS_ROWS)
