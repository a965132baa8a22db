"""Scores for every labelled row, each from a classifier that did not see it. It serves where test rows are few."""

from dataclasses import replace

import numpy as np

from pcs_dask.arrays import Floats, Ints, Mask
from pcs_dask.engine.executor import threads
from pcs_dask.engine.session import Session
from pcs_dask.errors import InputError
from pcs_dask.kernels.calibration import TagRule
from pcs_dask.stages.labelled_rows import LabelledRows
from pcs_dask.stages.models.fitting import FitRequest
from pcs_dask.stages.models.label_changes import find_concepts
from pcs_dask.stages.models.names import get_descriptions
from pcs_dask.stages.models.scoring import Scorer
from pcs_dask.storage.models import SavedModel

FOLDS = 5
FEW_TEST_ROWS, MAX_LABELLED_ROWS = 30, 500


def cross_validate(
    model: SavedModel, labelled: LabelledRows, rows: Mask, min_probability: float | None, session: Session
) -> tuple[Floats, Mask] | None:
    """Return the probabilities and tags of `rows`, with the model's settings; None if a fold cannot be fitted.

    Each fold's classifier has its own scale, so the folds' probabilities are pooled, and not their scores.
    """
    quiet, scored = session.without_reports(), labelled[rows]
    folds = _assign_folds(scored)
    whole = FitRequest.from_rows(labelled, {"exclusive": False} | model.header.settings, quiet)
    whole = replace(whole, descriptions=get_descriptions(model), previous=model.classifier)
    probabilities, tagged = (
        np.zeros((len(scored), len(model.concepts))),
        np.zeros((len(scored), len(model.concepts)), bool),
    )
    with threads(1, session.memory_bytes, quiet.reporter) as executor:
        for fold in np.unique(folds):
            is_training = labelled.labels.matrix.labelled_mask
            is_training[np.flatnonzero(rows)[folds == fold]] = False
            request = replace(whole, rows=labelled[is_training])
            vars(request)["unlabelled"] = whole.unlabelled  # One sample serves every fold.
            try:
                request.validate()
                step = request.fit(executor)
            except InputError:
                return None
            scorer = Scorer.from_pipeline(whole.source.pipeline.then(step), whole.source, quiet)
            scores, rule = (
                scorer.score("cross-validate", scored.selection[folds == fold]),
                TagRule.from_step(step, min_probability),
            )
            columns = find_concepts(step.parameters["concepts"], model.concepts)
            cells = np.ix_(np.flatnonzero(folds == fold)[scores.indices], columns[columns >= 0])
            probabilities[cells] = rule.get_probabilities(scores.values)[:, columns >= 0]
            tagged[cells] = rule.apply(scores.values)[:, columns >= 0]
    return probabilities, tagged


def _assign_folds(rows: LabelledRows) -> Ints:
    """Spread each concept over the folds, and keep rows of equal content in one."""
    _, firsts, groups = np.unique(rows.catalog.content_hashes, return_index=True, return_inverse=True)
    folds = np.empty(len(firsts), np.intp)
    folds[np.argsort(rows.labels.matrix.get_rarest_concepts()[firsts], kind="stable")] = np.arange(len(firsts)) % FOLDS
    return folds[groups]
