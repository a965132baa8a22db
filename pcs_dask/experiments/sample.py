"""The training and test rows that `compare` works on."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from pcs_dask.columns import index_in
from pcs_dask.digests import digest
from pcs_dask.engine.selection import Selection, has_id, select_rows, with_split_counts
from pcs_dask.engine.session import Session
from pcs_dask.errors import InputError
from pcs_dask.experiments.grid import ZEROS
from pcs_dask.experiments.trials import FOLD_COUNT, TrialContext
from pcs_dask.labels.matrix import POSITIVE
from pcs_dask.options.base import Settings
from pcs_dask.options.job import Job
from pcs_dask.options.training import Training
from pcs_dask.rows import Rows
from pcs_dask.sources.catalog import Catalog
from pcs_dask.sources.source import Source
from pcs_dask.stages.inputs import (
    choose_test_split,
    choose_training_split,
    get_split_names,
    get_vectors,
    validate_disjoint_splits,
    validate_split,
)
from pcs_dask.stages.labelled_rows import LabelledRows, open_labelled
from pcs_dask.stages.models.fitting import find_learnable_concepts, resolve_classifier_settings
from pcs_dask.stages.models.scoring import mark_fitted_rows
from pcs_dask.stages.settings import get_requested_settings
from pcs_dask.stages.splits import apply_split_table, assign_splits
from pcs_dask.steps.statistics import Statistics, compute_statistics
from pcs_dask.storage.location import Location
from pcs_dask.storage.run_directory import NO_SPLITS

THRESHOLD_ROWS = 16


@dataclass(frozen=True)
class Sample:
    labelled: LabelledRows
    splits: tuple[str, str]
    """To train on, and to test on. The lists below have the same order."""
    max_rows: int
    settings: Settings
    session: Session

    @classmethod
    def from_location(cls, location: Location, job: Job, max_rows: int, session: Session) -> Sample:
        if (settings := resolve_classifier_settings(get_requested_settings(job, Training)))["classifier"] != "svm":
            raise InputError("`compare` trains SVMs, as the paper does. Leave out --classifier.")
        labelled = open_labelled(location, job, session, "comparing")
        if not get_split_names(source := labelled.selection.source):
            labelled, table = assign_splits(labelled, [], NO_SPLITS, session, holds_out=True)
            source = with_split_counts(apply_split_table(source, table), session)
        validate_split(source, train := choose_training_split(source, job.train))
        if not (test := job.test or choose_test_split(source, train)):
            raise InputError(f"{source} has no test split beside {train!r}. Name one with --test.")
        validate_disjoint_splits(source, train, test)
        return cls(
            replace(labelled, selection=Selection(source, labelled.catalog)), (train, test), max_rows, settings, session
        )

    @property
    def source(self) -> Source:
        return self.labelled.selection.source

    def with_store(self, store: Source) -> Sample:
        """Return the same rows, as `store` holds them."""
        selection = select_rows(store, self.session, partial(has_id, self.labelled.catalog.ids))
        selection = selection[selection.catalog.valid_mask]
        labelled = self.labelled[index_in(selection.catalog.ids, self.labelled.catalog.ids)]
        return replace(self, labelled=replace(labelled, selection=selection))

    @cached_property
    def rows(self) -> list[LabelledRows]:
        return [self._draw(split) for split in self.splits]

    @cached_property
    def statistics(self) -> list[Statistics]:
        executor = self.session.executor(0, self.source.location)
        train, test = (self._get_vectors(rows.selection) for rows in self.rows)
        return [
            compute_statistics(train, executor, "sparsity", sort=True),
            compute_statistics(test, executor, "survey"),
        ]

    @cached_property
    def context(self) -> TrialContext:
        train, test = self.rows[0][self.statistics[0].valid_mask], self._get_unseen_test_rows()
        columns = find_learnable_concepts(train, self.splits[0], self.session.reporter)
        train_labels, test_labels = (rows.labels.matrix.take_concepts(columns).to_dense() for rows in (train, test))
        if POSITIVE not in test_labels:
            raise InputError(f"no row of {self.splits[1]!r} that the steps were not fitted on has a positive.")
        concepts = [train.labels.concepts[column] for column in columns]
        magnitudes = np.abs(self._get_vectors(train.selection[:: -(-len(train) // THRESHOLD_ROWS)]).load())
        thresholds = dict(zip(ZEROS[1:], np.quantile(magnitudes, ZEROS[1:]).tolist(), strict=True))
        rows = self._get_vectors(Selection(self.source, Catalog.concatenate([train.catalog, test.catalog])))
        return TrialContext(
            rows, self.settings, concepts, train_labels, test_labels, thresholds, self.session.memory_bytes
        )

    @cached_property
    def digest(self) -> str:
        """Of all that a trial's result depends on, beside the trial."""
        content_hashes, context = [total.content_hashes for total in self.statistics], self.context
        return digest(
            self.source.pipeline.lineage,
            *content_hashes,
            context.train_labels,
            context.test_labels,
            self.settings,
            FOLD_COUNT,
        )

    def _draw(self, split: str) -> LabelledRows:
        if not len(rows := self.labelled.get_test_rows(split)):
            raise InputError(f"{self.labelled.labels.origin} labels no row of split {split!r}.")
        if len(rows) > self.max_rows:
            self.session.reporter.note(f"taking {self.max_rows:,} of {len(rows):,} rows of {split!r}; see --rows")
        return rows[np.sort(np.random.default_rng(0).permutation(len(rows))[: self.max_rows])]

    def _get_vectors(self, selection: Selection) -> Rows:
        return get_vectors(selection, self.session, often=True)

    def _get_unseen_test_rows(self) -> LabelledRows:
        valid_mask = self.statistics[1].valid_mask
        rows, content_hashes = self.rows[1][valid_mask], self.statistics[1].content_hashes[valid_mask]
        if (fitted := mark_fitted_rows(self.source.pipeline, rows.catalog, content_hashes)).any():
            self.session.reporter.warn(f"{fitted.sum():,} test rows are left out, since a step was fitted on them")
        return rows[~fitted]
