"""A model's accuracy on labelled rows that it has not seen, with how far each score can be trusted."""

from dataclasses import dataclass, field, replace

import numpy as np

from pcs_dask.arrays import Array, Floats, Mask
from pcs_dask.kernels import bootstrap
from pcs_dask.kernels.calibration import mark_best
from pcs_dask.kernels.ranking import average_precision
from pcs_dask.labels.matrix import POSITIVE, UNKNOWN
from pcs_dask.labels.model import Labels
from pcs_dask.progress import Reporter
from pcs_dask.stages.models.label_changes import find_concepts
from pcs_dask.storage.records import Record, to_record
from pcs_dask.text import format_truncated_list

MAX_RESAMPLED_ROWS = 10_000
MIN_ROWS, MAX_INTERVAL_WIDTH = 20, 0.4
"""With fewer rows, or a wider interval, there are too few labels to tell how good a model is."""
MEAN_NAMES = {"map": "ap", "map_11point": "ap_11point", "precision": "precision", "recall": "recall", "f1": "f1"}


@dataclass(frozen=True)
class ConceptScores:
    ap: float
    ap_11point: float
    precision: float
    recall: float
    f1: float
    positives: int
    rows: int
    """Those whose label for the concept is known."""
    intervals: dict[str, list[float]]


@dataclass(frozen=True)
class Evaluation:
    generation: int = 0
    split: str | None = None
    method: str = "held-out"
    """Or "cross-validation"."""
    test_rows: int = 0
    scored_rows: int = 0
    """The test rows or, with cross-validation, all labelled rows."""
    means: dict[str, float] = field(default_factory=dict)
    intervals: dict[str, list[float]] = field(default_factory=dict)
    """95% bootstrap intervals of `means`."""
    by_concept: dict[str, ConceptScores] = field(default_factory=dict)
    unscored: list[str] = field(default_factory=list)

    @property
    def too_few_labels(self) -> bool:
        low, high = self.intervals.get("map", (0, 0))
        return bool(self.means) and (self.scored_rows < MIN_ROWS or high - low > MAX_INTERVAL_WIDTH)

    def to_record(self) -> Record:
        record = to_record(self)
        means, ap = dict.fromkeys(MEAN_NAMES) | record.pop("means"), {name: s.ap for name, s in self.by_concept.items()}
        return (
            means
            | record
            | {"ap": ap, "map_interval": self.intervals.get("map"), "too_few_labels": self.too_few_labels}
        )

    def report(self, reporter: Reporter) -> None:
        if self.unscored:
            names = format_truncated_list(self.unscored, len(self.unscored), 20)
            reporter.warn(f"left out of the mAP, since no positive is available to test on: {names}")
        if self.too_few_labels:
            reporter.warn(f"{self.scored_rows:,} labelled rows are too few to tell how good the model is")


def measure(concepts: list[str], labels: Labels, scores: Floats, tagged: Mask) -> Evaluation:
    """Every row has some label. Unknown ones, such as VOC's difficult images, are left out concept by concept."""
    matrix, count = labels.matrix.take_concepts(find_concepts(concepts, labels.concepts)), len(scores)
    sample = np.sort(np.random.default_rng(0).permutation(count)[:MAX_RESAMPLED_ROWS])
    weights, scale, best = bootstrap.draw_weights(len(sample)), np.sqrt(len(sample) / max(count, 1)), mark_best(scores)
    table, resamples, is_right = {}, [], np.zeros(count, bool)
    for column in np.flatnonzero(matrix.count_by_concept(POSITIVE)).tolist():
        signs = matrix.take_concepts([column]).to_dense()[:, 0]
        resamples.append(_resample(signs[sample], scores[sample, column], tagged[sample, column], weights))
        table[concepts[column]] = _measure_concept(signs, scores[:, column], tagged[:, column], resamples[-1], scale)
        is_right |= (signs == POSITIVE) & best[:, column]
    result = Evaluation(
        test_rows=count, scored_rows=count, by_concept=table, unscored=[c for c in concepts if c not in table]
    )
    if not table:
        return result
    means = {name: float(np.mean([getattr(row, key) for row in table.values()])) for name, key in MEAN_NAMES.items()}
    averaged = {name: bootstrap.average_resamples([r[key] for r in resamples]) for name, key in MEAN_NAMES.items()}
    if labels.is_single_label:
        means["accuracy"], averaged["accuracy"] = (
            float(is_right.mean()),
            _divide(is_right[sample] @ weights, weights.sum(axis=0)),
        )
    events = min(sum(row.positives for row in table.values()), count)
    intervals = {name: bootstrap.get_interval(value, averaged[name], events, scale) for name, value in means.items()}
    return replace(result, means=means, intervals=intervals)


def _measure_concept(
    signs: Array, scores: Floats, tagged: Mask, resamples: dict[str, Floats], scale: float
) -> ConceptScores:
    positive, known = signs == POSITIVE, signs != UNKNOWN
    hits, tag_count, positives = int((tagged & positive).sum()), int((tagged & known).sum()), int(positive.sum())
    values = {
        "ap": average_precision(positive[known], scores[known]),
        "ap_11point": average_precision(positive[known], scores[known], eleven_points=True),
        "precision": hits / max(tag_count, 1),
        "recall": hits / positives,
        "f1": 2 * hits / (tag_count + positives),
    }
    intervals = {
        name: bootstrap.get_interval(value, resamples[name], positives, scale) for name, value in values.items()
    }
    return ConceptScores(**values, positives=positives, rows=int(known.sum()), intervals=intervals)


def _resample(signs: Array, scores: Floats, tagged: Mask, weights: Array) -> dict[str, Floats]:
    positive, known = signs == POSITIVE, signs != UNKNOWN
    ap, eleven_points = bootstrap.resample_average_precision(
        positive[known], scores[known], weights if known.all() else weights[known]
    )
    hits, tag_count, positives = (weights[mask].sum(axis=0) for mask in (tagged & positive, tagged & known, positive))
    ratios = {"precision": hits / np.maximum(tag_count, 1), "recall": _divide(hits, positives)}
    return {
        "ap": ap,
        "ap_11point": eleven_points,
        "f1": _divide(2 * hits, (tag_count + positives) * (positives > 0)),
        **ratios,
    }


def _divide(numerators: Floats, denominators: Floats) -> Floats:
    return numerators / np.where(denominators > 0, denominators, np.nan)
