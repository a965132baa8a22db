"""The SVMs that correct text scores. The text score is a fixed offset, so no labels mean no change."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from pcs_dask.arrays import Floats, Ints, Mask
from pcs_dask.engine.executor import Executor
from pcs_dask.fitted import FittedStep
from pcs_dask.labels.matrix import NEGATIVE, POSITIVE
from pcs_dask.options.base import Settings
from pcs_dask.rows import TASK_WORK_BYTES, Rows, drop_embeddings
from pcs_dask.steps.base import MAX_UNLABELLED_ROWS, TrainingData
from pcs_dask.steps.classifiers.linear.training import (
    C_GRID,
    Svms,
    SvmTrainer,
    Targets,
    get_dense_signs,
    iterate_concept_groups,
    split_folds,
)
from pcs_dask.steps.classifiers.svm import SvmStep, get_solver_settings, get_weight_arrays
from pcs_dask.steps.classifiers.text.scoring import TextScorer
from pcs_dask.steps.classifiers.training_rows import estimate_collection_mean, normalise_rows

BIAS_PENALTY = 3.0
"""Relative to a plain SVM's. A label then moves the rows that resemble it more than it moves the threshold."""
FEW_LABELS_C, MIN_SEARCH_ROWS = 1.0, 1000
"""Fewer labelled rows may be answers near the thresholds, whose mAP says little about C."""
ONE_SIGN_WEIGHTS = np.array([0.2, 1.5])
"""n negatives, or n positives, weigh this times sqrt(n) in all, plus 2 for each label of the other sign."""
MIN_POSITIVES, MIN_MEAN_SCORE, MIN_QUANTILE = 5, -0.8, 0.75
"""A name is uninformative if its positives' mean text score is below both that score and that quantile of all rows."""


def find_uninformative_names(data: TrainingData, scorer: TextScorer, executor: Executor) -> Mask:
    """Mark the named concepts whose names do not describe their positives, and whose labels suffice for an SVM."""
    labels = data.labels.take_concepts(np.arange(scorer.concept_count))
    counts, mask = labels.count_by_concept(POSITIVE), labels.count_by_row(POSITIVE) > 0
    is_learnable = (counts >= MIN_POSITIVES) & ((labels.count_by_concept(NEGATIVE) > 0) | bool(len(data.unlabelled)))
    if not is_learnable.any():
        return is_learnable
    labels, sums, start = labels[mask], np.zeros(len(counts)), 0
    for scores in _iterate_text_scores(data.rows[mask], scorer, slice(None), executor):
        is_positive = labels.take_rows(np.arange(start, start := start + len(scores))).to_dense() == POSITIVE
        sums += (scores * is_positive).sum(axis=0)
    sample = data.unlabelled if len(data.unlabelled) else data.rows[:: -(-len(data.rows) // MAX_UNLABELLED_ROWS)]
    quantiles = np.quantile(
        np.vstack(list(_iterate_text_scores(sample, scorer, slice(None), executor))), MIN_QUANTILE, axis=0
    )
    return np.asarray(is_learnable & (sums < np.minimum(quantiles, MIN_MEAN_SCORE) * counts))


def fit_correction(
    data: TrainingData, scorer: TextScorer, columns: Ints, settings: Settings, executor: Executor
) -> FittedStep:
    """Return an uncalibrated SVM step. `columns` are the indices of `data.concepts` in `scorer`."""
    centre = estimate_collection_mean(data, executor)[0] if settings["centre"] else None
    row_scale = np.float32(np.sqrt(BIAS_PENALTY))
    rows = normalise_rows(data.rows.then(drop_embeddings, data.rows.width), centre, data.norm_scaling)
    solver_settings = get_solver_settings(settings)
    trainer = SvmTrainer(rows.then(partial(np.multiply, row_scale), rows.width), solver_settings, executor)
    C = FEW_LABELS_C if settings["C"] == "auto" and len(rows) < MIN_SEARCH_ROWS else settings["C"]
    weights, gaps = np.empty((len(columns), rows.width + 1), np.float32), np.empty(len(columns))
    for concepts in iterate_concept_groups(len(columns), executor):
        signs = get_dense_signs(data.labels, concepts)
        offsets = np.vstack(list(_iterate_text_scores(data.rows, scorer, columns[concepts], executor))).T.copy()
        targets = Targets(concepts, signs, _weigh_signs(signs, offsets) / BIAS_PENALTY, offsets=offsets)
        if C == "auto":
            C = trainer.cross_validate(targets, split_folds(data.labels.get_rarest_concepts()), C_GRID[1:]).C
        weights[concepts], gaps[concepts] = trainer.fit(targets, C)
    weights[:, :-1] *= row_scale
    parameters = {"C": C, "route": trainer.route, "norm_scaling": list(data.norm_scaling)}
    arrays = get_weight_arrays(Svms(weights, gaps, C, trainer.route, {}), centre)
    return FittedStep(SvmStep.kind, len(columns), parameters, arrays)


def _weigh_signs(signs: Ints, offsets: Floats) -> Floats:
    """Return each concept's weight for its negatives and its positives.

    A user who only removes wrong tags, or only lists examples, chooses rows by their label. At full weight such labels
    would move the threshold with nothing to oppose them. Labels that the text score already satisfies cost nothing.
    """
    masks = np.stack([signs == NEGATIVE, signs == POSITIVE], axis=1)
    counts, active_counts = masks.sum(axis=2), (masks & (signs * offsets < 1)[:, None]).sum(axis=2).clip(1)
    return np.asarray(np.minimum((ONE_SIGN_WEIGHTS * np.sqrt(active_counts) + 2 * counts[:, ::-1]) / active_counts, 1))


def _iterate_text_scores(rows: Rows, scorer: TextScorer, columns: Ints | slice, executor: Executor) -> Iterator[Floats]:
    parts = replace(rows, work_bytes=rows.row_work + scorer.estimate_row_work_bytes()).split_into_parts(TASK_WORK_BYTES)
    return executor.map("train-text-scores", _score_part, parts, executor.share("train-text", scorer), columns)


def _score_part(rows: Rows, scorer: TextScorer, columns: Ints | slice) -> Floats:
    return np.vstack([scorer.compute_scores(batch.values.embeddings)[:, columns] for batch in rows.iterate_batches()])
