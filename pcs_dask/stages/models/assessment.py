"""Choosing how a run's model is scored: on its test rows or, where those are few, by cross-validation."""

from dataclasses import dataclass, replace
from functools import cached_property

from pcs_dask.arrays import Floats, Mask
from pcs_dask.digests import digest
from pcs_dask.engine.session import Session
from pcs_dask.kernels.calibration import TagRule
from pcs_dask.stages.inputs import choose_test_split
from pcs_dask.stages.labelled_rows import LabelledRows
from pcs_dask.stages.models.cross_validation import FEW_TEST_ROWS, MAX_LABELLED_ROWS, cross_validate
from pcs_dask.stages.models.evaluation import Evaluation, measure
from pcs_dask.stages.models.scoring import Scorer
from pcs_dask.stages.models.stored_labels import hash_labelled_rows
from pcs_dask.storage.models import SavedModel


@dataclass(frozen=True)
class Predictions:
    rows: LabelledRows
    scores: Floats
    tagged: Mask
    method: str = "held-out"


@dataclass(frozen=True)
class Assessment:
    model: SavedModel
    labelled: LabelledRows
    requested_split: str | None
    min_probability: float | None
    is_foreign: bool
    """Whether the model was trained on another collection, so that every labelled row can test it."""
    session: Session

    @cached_property
    def digest(self) -> str:
        rows = self.labelled[self._random_mask] if self._has_few_test_rows else self._test_rows
        return digest(
            self.model.pipeline.lineage,
            self.model.generation,
            self._split,
            self.min_probability,
            hash_labelled_rows(rows),
        )

    @cached_property
    def predictions(self) -> Predictions:
        arguments = self.model, self.labelled, self._random_mask, self.min_probability, self.session
        if self._has_few_test_rows and (folds := cross_validate(*arguments)):
            return Predictions(self.labelled[self._random_mask], *folds, "cross-validation")
        selection = self._test_rows.selection
        scores = Scorer.from_model(self.model, selection.source, self.session).score("evaluate", selection)
        if (fitted := scores.mark_fitted(self.model.pipeline)).any():
            self.session.reporter.warn(f"{fitted.sum():,} test rows are left out, since a step was fitted on them")
        tagged = TagRule.from_step(self.model.classifier, self.min_probability).apply(values := scores.values[~fitted])
        return Predictions(self._test_rows[scores.indices[~fitted]], values, tagged)

    def measure(self) -> Evaluation:
        predictions, evaluation = self.predictions, Evaluation()
        if len(predictions.rows):
            evaluation = measure(self.model.concepts, predictions.rows.labels, predictions.scores, predictions.tagged)
        test_rows = len(predictions.rows if predictions.method == "held-out" else self._test_rows)
        return replace(
            evaluation,
            generation=self.model.generation,
            split=self._split,
            method=predictions.method,
            test_rows=test_rows,
        )

    @cached_property
    def _split(self) -> str | None:
        source, train = self.labelled.selection.source, self.model.header.settings["train"]
        return self.requested_split or ("all" if self.is_foreign else choose_test_split(source, train))

    @cached_property
    def _test_rows(self) -> LabelledRows:
        return self.labelled.get_test_rows(self._split)

    @cached_property
    def _random_mask(self) -> Mask:
        """The labelled rows that were not chosen for being hard."""
        return self.labelled.labels.matrix.labelled_mask & ~self.labelled.answer_mask

    @property
    def _has_few_test_rows(self) -> bool:
        may_refit = not (self.requested_split or self.is_foreign) and 0 < self._random_mask.sum() <= MAX_LABELLED_ROWS
        return bool(may_refit and len(self._test_rows) < FEW_TEST_ROWS)
