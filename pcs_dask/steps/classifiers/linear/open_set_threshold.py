"""One concept's threshold and sigmoid from its labelled rows and the scores of the unlabelled rows.

docs/methods.md gives the rule. Its constants were chosen on VOC 2007's training images, with DINOv2 features.
"""

from dataclasses import dataclass

import numpy as np

from pcs_dask.arrays import Floats, Ints, Mask
from pcs_dask.kernels.calibration import find_best_f1_threshold
from pcs_dask.labels.matrix import NEGATIVE, POSITIVE
from pcs_dask.steps.classifiers.linear.calibrator import is_rare
from pcs_dask.steps.classifiers.open_set import maximise_estimated_f1

FEW_POSITIVES, MANY_POSITIVES = 5, 40
"""Below the first, the positives' mean is mostly noise. From the second on, their recall curve is reliable."""
THRESHOLD_FRACTION, PROBABLE_POSITIVE_FRACTION, MAX_THRESHOLD_FRACTION = 0.65, 0.75, 1.6
"""Of the distance from the background's median to the mean of the held-out positives."""
DEVIATIONS_AT_8_POSITIVES, DEVIATIONS_EXPONENT = 2.3, 0.3
MIN_MODE_SEPARATION, MIN_LABEL_SEPARATION = 2.8, 1.5
"""The difference of two groups' means over the sum of their standard deviations."""
MAD_TO_DEVIATION = 1.4826
MIN_DEVIATION = 1e-3
MAX_LOGIT_DISTANCE = 12.0
"""The largest difference between the logits of a typical positive and of a typical negative."""


@dataclass(frozen=True)
class Background:
    """One concept's scores over the unlabelled rows that do not have it."""

    median: float
    deviation: float
    upper_bound: float
    """Where a separate group of positives begins. Infinite if there is none."""


@dataclass(frozen=True)
class HeldOutScores:
    """One concept's cross-validated scores."""

    positives: Floats
    negatives: Floats
    unlabelled: Floats

    @classmethod
    def from_rows(cls, labelled_signs: Ints, scores: Floats) -> HeldOutScores:
        """`scores` has the labelled rows first, and NaN for a row that was never held out."""
        labelled, unlabelled = np.split(scores, [len(labelled_signs)])
        groups = labelled[labelled_signs == POSITIVE], labelled[labelled_signs == NEGATIVE], unlabelled
        return cls(*(group[~np.isnan(group)] for group in groups))

    def find_probable_positives(self, scores: Floats) -> Mask:
        if len(self.positives) < FEW_POSITIVES:
            return scores >= self.fit_threshold(self.unlabelled)[0]
        background = self._estimate_background(self.unlabelled)
        threshold = background.median + PROBABLE_POSITIVE_FRACTION * (self.positives.mean() - background.median)
        return scores >= min(float(threshold), background.upper_bound)

    def fit_threshold(self, fitted_scores: Floats) -> tuple[float, float]:
        """Return the threshold and the sigmoid's slope for the model that gave the unlabelled rows `fitted_scores`."""
        background, positive_count = self._estimate_background(fitted_scores), len(self.positives)
        held_out_median = self._estimate_background(self.unlabelled).median
        distance = max(float(self.positives.mean()) - held_out_median, 0.0) if positive_count else 0.0
        if positive_count >= MANY_POSITIVES:
            threshold = maximise_estimated_f1(self.positives, self.unlabelled)
        else:
            threshold = background.median + _compute_margin(distance, background.deviation, positive_count)
        threshold = min(threshold, background.upper_bound)
        labelled = np.append(self.positives, self.negatives)
        if not is_rare(is_positive := np.arange(len(labelled)) < positive_count):
            threshold = max(threshold, find_best_f1_threshold(is_positive, labelled))
        return threshold, min(1 / background.deviation, MAX_LOGIT_DISTANCE / max(distance, MIN_DEVIATION))

    def _estimate_background(self, scores: Floats) -> Background:
        """The median and the MAD ignore a minority of positives. A separate group of them is removed first."""
        lower, upper = _split_modes(scores)
        if len(upper) >= FEW_POSITIVES and _are_separated(lower, upper, MIN_MODE_SEPARATION):
            upper_bound = (lower[-1] + upper[0]) / 2
        elif self._has_positive_majority():
            upper_bound = max((self.positives.mean() + self.negatives.mean()) / 2, lower[0])
        else:
            upper_bound = np.inf
        scores = scores[scores <= upper_bound]
        median = float(np.median(scores))
        deviation = max(MAD_TO_DEVIATION * float(np.median(np.abs(scores - median))), MIN_DEVIATION)
        return Background(median, deviation, float(upper_bound))

    def _has_positive_majority(self) -> bool:
        """Whether the median unlabelled row scores like the positives, and clearly unlike the labelled negatives."""
        if min(len(self.positives), len(self.negatives)) < FEW_POSITIVES:
            return False
        positive_mean, negative_mean = self.positives.mean(), self.negatives.mean()
        is_high = np.median(self.unlabelled) > negative_mean + PROBABLE_POSITIVE_FRACTION * (
            positive_mean - negative_mean
        )
        return bool(is_high and _are_separated(self.negatives, self.positives, MIN_LABEL_SEPARATION))


def _compute_margin(distance: float, deviation: float, positive_count: int) -> float:
    """Return the threshold's distance from the background's median."""
    deviation_count = DEVIATIONS_AT_8_POSITIVES * (8 / max(positive_count, 1)) ** DEVIATIONS_EXPONENT
    margin: float = THRESHOLD_FRACTION * distance + deviation_count * deviation
    if positive_count < FEW_POSITIVES:
        return margin
    # A common and varied concept is close to the background, and the full margin would reject most of its rows.
    return max(min(margin, MAX_THRESHOLD_FRACTION * distance), deviation)


def _are_separated(lower: Floats, upper: Floats, min_separation: float) -> bool:
    return bool(upper.mean() - lower.mean() > min_separation * (lower.std() + upper.std()))


def _split_modes(scores: Floats) -> tuple[Floats, Floats]:
    """Split the sorted scores where the variance between the two parts is largest (Otsu 1979)."""
    scores = np.sort(scores).astype(float)
    counts, sums = np.arange(1, len(scores)), np.cumsum(scores - scores.mean())[:-1]
    cut = 1 + int(np.argmax(sums**2 / (counts * (len(scores) - counts)))) if len(counts) else 1
    return scores[:cut], scores[cut:]
