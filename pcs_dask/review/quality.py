"""Precision and recall from the random questions alone. The others are chosen for being hard.

Each answer is compared with the tag that its row had when it was drawn, so no answer scores a model that it trained.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pcs_dask.arrays import Floats, Ints
from pcs_dask.labels.model import fold
from pcs_dask.review.answers import ReviewState, get_labels
from pcs_dask.stages.models.stored_labels import StoredLabels

STRATUM_COUNT = 3
"""Tagged rows, untagged rows near the threshold, and the other untagged rows."""
MAX_ANSWERS = 100
"""Only a concept's latest answers count, so that its estimate follows the model."""
POSTERIOR_SAMPLES, QUANTILES = 4000, (0.025, 0.975)


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.2f} ({self.low:.2f} to {self.high:.2f})"


@dataclass(frozen=True)
class Quality:
    answer_count: int = 0
    precision: Estimate | None = None
    recall: Estimate | None = None
    """None until every stratum that has rows has an answer."""


@dataclass(frozen=True)
class Sample:
    """One concept's random answers."""

    strata: Ints
    is_positive: Floats
    stratum_sizes: Floats


def estimate_quality(
    state: ReviewState, stored: StoredLabels | None, concepts: Sequence[str]
) -> tuple[Quality, dict[str, Quality]]:
    """Return the estimate over the concepts that have random answers, and each one's own."""
    pairs = [(draw.id, fold(draw.concept)) for draw in state.log.draws]
    labels, answered = get_labels(stored, pairs), defaultdict(list)  # A queue's answers may come back as --labels.
    for pair, draw in zip(pairs, state.log.draws, strict=True):
        if (value := state.values.get(pair) or labels.get(pair)) in ("yes", "no"):
            answered[pair[1]].append([draw.stratum, value == "yes", *draw.stratum_sizes])
    tables = {name: np.array(answered[fold(name)][-MAX_ANSWERS:]) for name in concepts if fold(name) in answered}
    samples = {name: Sample(table[:, 0], table[:, 1], table[:, 2:].mean(axis=0)) for name, table in tables.items()}
    return pool_samples(list(samples.values())), {name: pool_samples([sample]) for name, sample in samples.items()}


def pool_samples(samples: Sequence[Sample]) -> Quality:
    """With N_h rows and a share p_h of positives in stratum h, precision is p_0 and recall N_0 p_0 / sum N_h p_h.

    An answer is weighted by the rows that it stands for. Each p_h gets Jeffreys' posterior at Kish's effective size.
    """
    if not samples:
        return Quality()
    strata = np.concatenate([sample.strata for sample in samples])
    is_positive = np.concatenate([sample.is_positive for sample in samples])
    weights = np.concatenate([s.stratum_sizes[s.strata] / np.bincount(s.strata)[s.strata] for s in samples])
    total, squares, positive = (
        np.bincount(strata, w, STRATUM_COUNT) for w in (weights, weights**2, weights * is_positive)
    )
    shares, counts = positive / total.clip(1e-9), total**2 / squares.clip(1e-9)
    posterior = np.random.default_rng(0).beta(
        counts * shares + 0.5, counts * (1 - shares) + 0.5, (POSTERIOR_SAMPLES, STRATUM_COUNT)
    )
    sizes, precision, recall = np.sum([sample.stratum_sizes for sample in samples], axis=0), None, None
    if total[0]:
        precision = _make_estimate(shares[0], posterior[:, 0])
    if total[sizes > 0].all() and shares @ sizes > 0:
        recall = _make_estimate(
            shares[0] * sizes[0] / (shares @ sizes), posterior[:, 0] * sizes[0] / (posterior @ sizes)
        )
    return Quality(len(strata), precision, recall)


def _make_estimate(value: float, posterior: Floats) -> Estimate:
    low, high = np.quantile(posterior, QUANTILES)
    return Estimate(float(value), float(min(low, value)), float(max(high, value)))
