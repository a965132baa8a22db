"""Detecting outliers: unlabelled rows that have none of the concepts."""

from dataclasses import dataclass

import numpy as np

from pcs_dask.arrays import Floats, Ints

OPEN_SET_NOTE = (
    "many unlabelled rows are unlike the labelled rows, so a row may get no tag. "
    "If every row has one of the concepts, pass --exclusive."
)

MIN_OUTLIER_SHARE = 0.1
TAIL_SIGNIFICANCE = 0.005


@dataclass(frozen=True)
class BestScores:
    """Each row's highest score, and the concept that has it."""

    concepts: Ints
    scores: Floats

    @classmethod
    def from_scores(cls, scores: Floats, concepts: Ints | None = None) -> BestScores:
        """`scores` has shape (rows, concepts), and NaN for a row without scores."""
        columns = scores.argmax(axis=1)
        return cls(columns if concepts is None else concepts[columns], scores.max(axis=1))

    def merge(self, other: BestScores) -> BestScores:
        """Combine two groups of concepts over the same rows."""
        concepts = np.where(other.scores > self.scores, other.concepts, self.concepts)
        return BestScores(concepts, np.maximum(self.scores, other.scores))

    def get_scores(self, concept: int) -> Floats:
        return self.scores[(self.concepts == concept) & ~np.isnan(self.scores)]

    def select_tagged(self, thresholds: Floats) -> BestScores:
        mask = self.scores >= thresholds[self.concepts]
        return BestScores(self.concepts[mask], self.scores[mask])

    def clip_untagged(self, thresholds: Floats) -> BestScores:
        """Make the untagged rows tie, since how far below a threshold they lie depends on the size of the fit."""
        return BestScores(self.concepts, np.maximum(self.scores - thresholds[self.concepts], 0))


def has_outliers(labelled: BestScores, unlabelled: BestScores, standard_errors: float) -> bool:
    """`labelled` are held-out scores. One test finds many mild outliers, and the other fewer blatant ones."""
    reference = np.sort(labelled.scores[~np.isnan(labelled.scores)])
    if not (len(reference) and len(unlabelled.scores)):
        return False
    return _has_low_ranks(labelled, unlabelled, standard_errors) or any(
        _has_heavy_lower_tail(reference, unlabelled.scores, rank) for rank in (0, len(reference) // 10)
    )


def _has_heavy_lower_tail(reference: Floats, scores: Floats, rank: int) -> bool:
    """Test whether too many `scores` lie below `reference[rank]`, where `reference` is sorted.

    If a share s of their common distribution lay there, at most `rank` of the n references would do so with a
    probability below exp(-n KL(rank / n, s)), by Chernoff's bound.
    """
    expected, share = rank / len(reference), float(np.mean(scores < reference[rank]))
    share = min(share - np.sqrt(share * (1 - share) / len(scores)), len(scores) / (len(scores) + 1))
    if share - expected <= MIN_OUTLIER_SHARE * (1 - expected):
        return False
    divergence = (1 - expected) * np.log((1 - expected) / (1 - share))
    divergence += expected * np.log(expected / share) if rank else 0
    return bool(len(reference) * divergence > -np.log(TAIL_SIGNIFICANCE))


def _has_low_ranks(labelled: BestScores, unlabelled: BestScores, standard_errors: float) -> bool:
    """Test whether the unlabelled rows score lower than the held-out labelled rows that have the same best concept.

    If a share s of a concept's unlabelled rows lies below all its labelled rows, their mean rank among those is
    (1 - s) / 2. Comparing within concepts makes the test insensitive to class frequencies. The shares are averaged by
    inverse variance (van Elteren's test), and also by row count, for outliers that all have the same best concept.
    The first must exceed MIN_OUTLIER_SHARE by `standard_errors`, or the noisier second by one more.
    """
    pairs = (
        (labelled.get_scores(concept), unlabelled.get_scores(concept)) for concept in np.unique(unlabelled.concepts)
    )
    if not (strata := [_estimate_outlier_share(*pair) for pair in pairs if len(pair[0])]):
        return False
    shares, variances, row_counts = np.transpose(strata)
    for unnormalised, required_errors in ((1 / variances, standard_errors), (row_counts, standard_errors + 1)):
        weights = unnormalised / unnormalised.sum()
        if weights @ shares > MIN_OUTLIER_SHARE + required_errors * np.sqrt(weights**2 @ variances):
            return True
    return False


def _estimate_outlier_share(reference: Floats, scores: Floats) -> tuple[float, float, int]:
    """Return the share, its variance if there are no outliers, and the number of `scores`."""
    reference = np.sort(reference)
    doubled_ranks = np.searchsorted(reference, scores, "left") + np.searchsorted(reference, scores, "right")
    variance = (len(scores) + len(reference) + 1) / (3 * len(scores) * len(reference))
    return 1 - doubled_ranks.mean() / len(reference), variance, len(scores)


def maximise_estimated_f1(positives: Floats, unlabelled: Floats) -> float:
    """Return the threshold that maximises recall^2 / (share of rows tagged), from held-out scores.

    That ratio is proportional to precision times recall, whatever the share of positives (Lee and Liu 2003).
    Both estimates are moved one standard error towards the worse, or the maximum would follow the noise of few rows.
    """
    positives, unlabelled = np.sort(positives), np.sort(unlabelled)
    recalls = 1 - np.searchsorted(positives, positives) / len(positives)
    recalls -= np.sqrt(recalls * (1 - recalls) / len(positives))
    tagged_counts = len(unlabelled) - np.searchsorted(unlabelled, positives)
    lowest_accepted = positives[np.argmax(recalls**2 / (tagged_counts + np.sqrt(tagged_counts) + 1))]
    rejected = unlabelled[unlabelled < lowest_accepted]
    return float((lowest_accepted + rejected[-1]) / 2 if len(rejected) else lowest_accepted)
