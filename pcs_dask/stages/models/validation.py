"""Comparing a candidate's predictions with the current model's, on rows that neither was fitted on."""

from dataclasses import dataclass, field

import numpy as np

from pcs_dask.arrays import Floats, Ints, Mask
from pcs_dask.engine.selection import Selection
from pcs_dask.engine.session import Session
from pcs_dask.fitted import FittedPipeline
from pcs_dask.kernels import bootstrap
from pcs_dask.kernels.calibration import TagRule
from pcs_dask.kernels.ranking import average_precision
from pcs_dask.labels.matrix import POSITIVE, UNKNOWN
from pcs_dask.stages.labelled_rows import LabelledRows
from pcs_dask.stages.models.label_changes import LabelChanges, find_concepts
from pcs_dask.stages.models.scoring import Scorer

MAX_ROWS, MAX_CELLS = 5000, 20_000_000
MIN_ROWS = 20
"""Fewer held-out rows say nothing about either model."""
MAP_TOLERANCE, CONFIDENCE = 0.02, 0.995
TAG_TOLERANCE = 0.25
"""The share of tags that may change beyond what the current model gets wrong."""


@dataclass(frozen=True)
class ModelChanges:
    held_out_rows: int = 0
    current_map: float | None = None
    candidate_map: float | None = None
    changed_tag_share: float | None = None
    """On a sample of the held-out and unlabelled rows."""
    problems: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Verdict:
    time: str = ""
    labels: LabelChanges = field(default_factory=LabelChanges)
    predictions: ModelChanges = field(default_factory=ModelChanges)

    @property
    def problems(self) -> list[str]:
        return self.labels.problems + self.predictions.problems


def compare_models(
    current: FittedPipeline,
    candidate: FittedPipeline,
    label_changes: LabelChanges,
    held_out: LabelledRows,
    unlabelled: Selection,
    session: Session,
) -> ModelChanges:
    """Both pipelines take the same rows. Only the concepts that both have count."""
    names = [label_changes.renamed_concepts.get(name, name) for name in current.steps[-1].parameters["concepts"]]
    columns = find_concepts(names, candidate.steps[-1].parameters["concepts"])
    shared = np.flatnonzero(columns >= 0), columns[columns >= 0]
    limit = min(MAX_ROWS, MAX_CELLS // max(current.width, candidate.width))
    held_out = held_out[np.arange(0, len(held_out), -(-len(held_out) // limit) or 1)]
    (old, new), rows = _predict((current, candidate), shared, held_out.selection, session)
    (old_rest, new_rest), _ = _predict((current, candidate), shared, unlabelled[:limit], session)
    share = _get_disagreement(np.vstack([old.tagged, old_rest.tagged]), np.vstack([new.tagged, new_rest.tagged]))
    label_columns = find_concepts([names[column] for column in shared[0]], held_out.labels.concepts)
    signs = held_out.labels.matrix[rows].take_concepts(label_columns).to_dense()
    if len(rows) < MIN_ROWS or POSITIVE not in signs:
        return ModelChanges(len(rows), changed_tag_share=share)
    (old_map, old_resamples), (new_map, new_resamples) = (_resample_map(signs, side.scores) for side in (old, new))
    problems, gains = [], new_resamples - old_resamples
    if np.nanquantile(gains, CONFIDENCE) < -MAP_TOLERANCE:
        problems.append(
            f"its mAP on {len(rows):,} held-out rows is {new_map:.3f}, and the current model's is {old_map:.3f}"
        )
    error = _get_disagreement(old.tagged & (signs != UNKNOWN), signs == POSITIVE)
    noise = 2 / np.sqrt(max(int((signs == POSITIVE).sum()), 1))
    # Answers correct rows unlike the labelled ones, whose errors the held-out rows do not show.
    if share > TAG_TOLERANCE + error + noise and not label_changes.reviewed_rows:
        problems.append(f"{share:.0%} of the tags would change, though the current model gets only {error:.0%} wrong")
    return ModelChanges(len(rows), old_map, new_map, share, problems)


@dataclass(frozen=True)
class _Predictions:
    scores: Floats
    tagged: Mask


def _predict(
    pipelines: tuple[FittedPipeline, ...], columns: tuple[Ints, ...], selection: Selection, session: Session
) -> tuple[list[_Predictions], Ints]:
    """Return each pipeline's predictions for its `columns`, and the rows of `selection` that they are for."""
    results = [
        Scorer.from_pipeline(pipeline, selection.source, session).score("validate", selection) for pipeline in pipelines
    ]
    is_unseen = ~np.logical_or.reduce(
        [results[0].mark_fitted(pipeline.head(0).then(pipeline.steps[-1])) for pipeline in pipelines]
    )
    predictions = []
    for pipeline, result, own in zip(pipelines, results, columns, strict=True):
        scores = result.values[is_unseen]
        predictions.append(_Predictions(scores[:, own], TagRule.from_step(pipeline.steps[-1]).apply(scores)[:, own]))
    return predictions, results[0].indices[is_unseen]


def _resample_map(signs: Ints, scores: Floats) -> tuple[float, Floats]:
    weights, values, resamples = bootstrap.draw_weights(len(signs)), [], []
    for column in np.flatnonzero((signs == POSITIVE).any(axis=0)):
        known = signs[:, column] != UNKNOWN
        positive, own = signs[known, column] == POSITIVE, scores[known, column]
        values.append(average_precision(positive, own))
        resamples.append(bootstrap.resample_average_precision(positive, own, weights[known])[0])
    return float(np.mean(values)), bootstrap.average_resamples(resamples)


def _get_disagreement(first: Mask, second: Mask) -> float:
    """Return the share of the tags in either that the other lacks: 1 - F1."""
    return float((first != second).sum() / max(first.sum() + second.sum(), 1))
