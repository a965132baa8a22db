"""SVMs for a collection with rows of no concept: the unlabelled rows are negatives of low weight."""

import numpy as np

from pcs_dask.arrays import Array
from pcs_dask.engine.executor import Executor
from pcs_dask.labels.matrix import NEGATIVE, POSITIVE, UNKNOWN, LabelMatrix
from pcs_dask.rows import Rows
from pcs_dask.steps.classifiers.linear.calibrator import MIN_CLASS_ROWS
from pcs_dask.steps.classifiers.linear.open_set_threshold import HeldOutScores
from pcs_dask.steps.classifiers.linear.training import (
    DEFAULT_C,
    Svms,
    SvmSettings,
    SvmTrainer,
    Targets,
    get_dense_signs,
    iterate_concept_groups,
    split_folds,
)

UNLABELLED_WEIGHT = 0.01
"""At C up to DEFAULT_C. It falls above that, so that a sampled row hardly lowers its own score."""


def fit_with_weak_negatives(
    rows: Rows, labels: LabelMatrix, settings: SvmSettings, executor: Executor
) -> tuple[Svms, dict[str, Array]]:
    """Return the SVMs and their calibration arrays. The rows from `len(labels)` on are unlabelled."""
    C, (labelled_count, concept_count) = float(settings.C), labels.shape
    trainer = SvmTrainer(rows, settings, executor)
    row_weights, strata = np.ones(len(rows)), np.full(len(rows), concept_count)
    row_weights[labelled_count:] = UNLABELLED_WEIGHT * min(DEFAULT_C / C, 1)
    strata[:labelled_count] = labels.get_rarest_concepts()
    folds = split_folds(strata)
    weights, gaps = np.empty((concept_count, rows.width + 1), np.float32), np.empty(concept_count)
    thresholds, slopes = np.empty(concept_count), np.empty(concept_count)
    for concepts in iterate_concept_groups(concept_count, executor):
        targets = Targets(concepts, get_dense_signs(labels, concepts, len(rows)), row_weights=row_weights)
        labelled_signs, unlabelled_signs = np.hsplit(targets.signs, [labelled_count])
        unlabelled_signs[:] = NEGATIVE
        for index, scores in enumerate(trainer.cross_validate(targets, folds, (C,)).scores):
            held_out = HeldOutScores.from_rows(labelled_signs[index], scores)
            unlabelled_signs[index, held_out.find_probable_positives(scores[labelled_count:])] = UNKNOWN
        weights[concepts], gaps[concepts] = trainer.fit(targets, C)
        fitted_scores = trainer.compute_scores(weights[concepts])[:, labelled_count:]
        for index, scores in enumerate(trainer.cross_validate(targets, folds, (C,)).scores):
            held_out = HeldOutScores.from_rows(labelled_signs[index], scores)
            thresholds[concepts[index]], slopes[concepts[index]] = held_out.fit_threshold(fitted_scores[index])
    arrays = {
        "sigmoids": np.stack([slopes, -slopes * thresholds], axis=1),
        "thresholds": thresholds,
        "fallback": labels.count_by_concept(POSITIVE) < MIN_CLASS_ROWS,
    }
    return Svms(weights, gaps, C, trainer.route, {}), arrays
