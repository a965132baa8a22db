"""Fitting one classifier: its settings, its rows and its memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import cast

import numpy as np

from pcs_dask.arrays import Ints, Mask
from pcs_dask.columns import Strings, digest_strings, is_in, strings
from pcs_dask.digests import digest
from pcs_dask.engine.executor import Executor
from pcs_dask.engine.memory_plan import MemoryPlan
from pcs_dask.engine.reading import estimate_reading_bytes
from pcs_dask.engine.selection import Selection, sample_rows
from pcs_dask.engine.session import Session
from pcs_dask.errors import InputError
from pcs_dask.fitted import FittedStep
from pcs_dask.labels.matrix import NEGATIVE, POSITIVE
from pcs_dask.options.base import Settings, validate_no_stray_options
from pcs_dask.progress import Reporter
from pcs_dask.rows import Rows
from pcs_dask.sources.catalog import Catalog, expand_split
from pcs_dask.sources.directory_names import HELD_OUT_SPLITS
from pcs_dask.sources.source import Source
from pcs_dask.stages.inputs import count_split_rows, get_vectors
from pcs_dask.stages.labelled_rows import LabelledRows
from pcs_dask.stages.models.label_changes import find_concepts
from pcs_dask.stages.models.names import Descriptions, add_names_to_digest, make_unaligned_error
from pcs_dask.stages.models.stored_labels import hash_labelled_rows
from pcs_dask.stages.settings import REPLACES
from pcs_dask.steps.base import (
    MAX_UNLABELLED_ROWS,
    MIN_UNLABELLED_ROWS,
    NO_ROWS,
    ClassifierStep,
    NamedConcepts,
    TrainingData,
    get_norm_scaling,
)
from pcs_dask.steps.features.networks.embeddings import find_embedding_step
from pcs_dask.steps.registry import get_selected_step_class, get_stored_step_class
from pcs_dask.steps.statistics import Statistics, compute_statistics
from pcs_dask.text import MIB, format_truncated_list

MIN_LONE_POSITIVES = 5
"""What a concept without negatives needs."""
PLANNED_TASK_BYTES = 64 * MIB


@dataclass(frozen=True)
class FitRequest:
    """All that a classifier's fit depends on."""

    source: Source
    """With its split counts."""
    rows: LabelledRows
    """The training rows."""
    labelled_ids: Strings
    """Of all labelled rows, in any split."""
    settings: Settings
    session: Session
    descriptions: Descriptions = field(default_factory=dict)
    previous: FittedStep | None = None
    """The current classifier. It saves embedding the same names again, and does not change the result."""

    @classmethod
    def from_rows(cls, labelled: LabelledRows, settings: Settings, session: Session) -> FitRequest:
        labelled_ids = labelled.catalog[labelled.labels.matrix.labelled_mask].ids
        return cls(
            labelled.selection.source, labelled.get_training_rows(settings["train"]), labelled_ids, settings, session
        )

    @property
    def classifier(self) -> type[ClassifierStep]:
        if self.descriptions:
            return cast(type[ClassifierStep], get_stored_step_class("names"))
        return get_classifier_class(self.settings)

    @cached_property
    def columns(self) -> Ints:
        """Each concept's column in the labels, the named concepts first. A name without labels has -1."""
        named = find_concepts(list(self.descriptions), self.rows.labels.concepts)
        split, reporter = self.settings["train"], self.session.reporter
        return np.append(
            named, find_learnable_concepts(self.rows, split, reporter, named.tolist(), self._has_weak_negatives)
        )

    @property
    def concepts(self) -> list[str]:
        unnamed = self.columns[len(self.descriptions) :]
        return [*self.descriptions, *(self.rows.labels.concepts[column] for column in unnamed)]

    @property
    def digest(self) -> str:
        """The unlabelled rows count by their order of magnitude, so that growth leads to few new generations."""
        magnitude = self._unlabelled_count.bit_length() // 2 if len(self.rows) else 0
        inputs = hash_labelled_rows(self.rows), self.settings["exclusive"], self._is_single_label, magnitude
        return add_names_to_digest(digest(*inputs), self.descriptions)

    @property
    def version_1_digest(self) -> str:
        """What a model of format version 1 recorded of the same training rows."""
        catalog, labels = self.rows.catalog, self.rows.labels
        values, concepts = (
            labels.matrix.take_concepts(self.columns).to_dense(),
            [labels.concepts[c] for c in self.columns],
        )
        return digest(digest_strings(catalog.ids), catalog.versions, values, concepts)

    @cached_property
    def unlabelled(self) -> Selection:
        """A sample of the unlabelled rows outside the test splits."""
        if count_split_rows(self.source, "all") == len(self.labelled_ids):
            return self.rows.selection[:0]
        predicate = partial(_is_unlabelled, self.labelled_ids, strings(self._test_splits))
        return sample_rows(self.source, self.session, predicate, MAX_UNLABELLED_ROWS)

    def validate(self) -> None:
        matrix = self.rows.labels.matrix
        if self.settings["exclusive"] and (count := int((matrix.count_by_row(POSITIVE) > 1).sum())):
            raise InputError(
                f"--exclusive says that each row has one concept, but {count:,} training rows have several."
            )
        if self.descriptions and self.settings["classifier"] != "svm":
            raise InputError(
                f"--concepts does not go with --classifier {self.settings['classifier']}: labels correct the names "
                "through SVMs. Pass --classifier svm."
            )
        if self.descriptions and not (self.source.holds_images or self.source.pipeline.embedding_bytes):
            raise make_unaligned_error(self.source)
        self.classifier.validate_labels(matrix.take_concepts(self.columns))

    def plan(self) -> MemoryPlan:
        inputs, count, session = self.source.pipeline, len(self.rows), self.session
        shape = count, len(self.columns)
        working, written = self.classifier.estimate_training_bytes(shape, inputs, self.settings, session.memory_bytes)
        tasks = len(self.rows.selection.rows.split_into_parts(PLANNED_TASK_BYTES))
        return MemoryPlan(
            "train",
            count,
            tasks,
            count * inputs.row_bytes,
            written,
            max(working, estimate_reading_bytes(self.source, session)),
        )

    def fit(self, executor: Executor) -> FittedStep:
        rows, statistics = self._read(self.rows.selection, "train-mean", executor)
        if skipped_count := len(self.rows) - len(rows):
            self.session.reporter.warn(f"left out {skipped_count:,} rows with NaN or infinite values")
        labels, unlabelled = self.rows.labels, NO_ROWS
        if len(rows) and self._unlabelled_count and len(self.unlabelled) >= MIN_UNLABELLED_ROWS:
            unlabelled = (
                self._get_vectors(self.unlabelled)
                if self.source.is_own_output
                else self._read(self.unlabelled, "train-check", executor)[0]
            )
        data = TrainingData(
            rows=rows,
            labels=labels.matrix[statistics.valid_mask].take_concepts(self.columns),
            concepts=self.concepts,
            mean=statistics.mean if len(rows) else statistics.sums,
            single_label=self._is_single_label,
            unlabelled=unlabelled,
            unlabelled_count=self._unlabelled_count if len(unlabelled) else 0,
            norm_scaling=get_norm_scaling(self.source.pipeline.steps),
            named=self._get_named_concepts(),
        )
        step = self.classifier.fit(data, self.settings, executor)
        return replace(step, fitted_on=statistics.content_hashes[statistics.valid_mask])

    def _get_named_concepts(self) -> NamedConcepts | None:
        features = find_embedding_step(self.source.pipeline.steps)
        return NamedConcepts(self.descriptions, features, self.previous) if self.descriptions and features else None

    def _has_weak_negatives(self) -> bool:
        """Whether the SVMs can take their negatives from the unlabelled rows."""
        is_svm = self.settings["classifier"] == "svm"
        return is_svm and self._unlabelled_count > 0 and len(self.unlabelled) >= MIN_UNLABELLED_ROWS

    def _get_vectors(self, selection: Selection) -> Rows:
        source = self.source.with_embeddings() if self.classifier.uses_embeddings else self.source
        return get_vectors(Selection(source, selection.catalog), self.session, often=True)

    def _read(self, selection: Selection, name: str, executor: Executor) -> tuple[Rows, Statistics]:
        """Return the rows that turn out to be valid, and their statistics."""
        if not len(rows := self._get_vectors(selection)):
            return rows, Statistics(np.zeros(rows.width), None, 0.0, 0, np.empty(0, bool), np.empty(0, np.uint64))
        statistics = compute_statistics(rows, executor, name)
        return rows[statistics.valid_mask], statistics

    @cached_property
    def _is_single_label(self) -> bool:
        return bool(self.settings["exclusive"]) or self.rows.labels.is_single_label

    @property
    def _test_splits(self) -> list[str]:
        train = self.settings["train"]
        return [] if train == "all" else [name for name in HELD_OUT_SPLITS if name not in expand_split(train)]

    @property
    def _unlabelled_count(self) -> int:
        """Of those that training takes into account."""
        count = count_split_rows(self.source, "all") - len(self.labelled_ids)
        return count if count >= MIN_UNLABELLED_ROWS and not self.settings["exclusive"] else 0


def get_classifier_class(settings: Settings) -> type[ClassifierStep]:
    return get_selected_step_class("--classifier", settings.get("classifier", "svm"), ClassifierStep)


def resolve_classifier_settings(requested: Settings) -> Settings:
    classifier = get_classifier_class(requested)
    stray = [name for name in REPLACES["classifier"] if name not in classifier.default_settings]
    validate_no_stray_options(requested, stray, f"--classifier {classifier.kind}")
    return {"classifier": classifier.kind, "exclusive": False} | classifier.default_settings | requested


def find_learnable_concepts(
    rows: LabelledRows,
    split: str,
    reporter: Reporter,
    named: Sequence[int] = (),
    has_weak_negatives: Callable[[], bool] = bool,
) -> Ints:
    """Return the columns, other than `named`, that have both positives and negatives to train on."""
    labels = rows.labels
    is_unnamed = ~np.isin(np.arange(len(labels.concepts)), named)
    positive_counts = is_unnamed * labels.matrix.count_by_concept(POSITIVE)
    is_learnable = (positive_counts > 0) & (labels.matrix.count_by_concept(NEGATIVE) > 0)
    if not is_learnable.any() and (positive_counts >= MIN_LONE_POSITIVES).any() and has_weak_negatives():
        is_learnable = positive_counts >= MIN_LONE_POSITIVES
    if not (is_learnable.any() or named):
        raise InputError(
            f"no concept in {labels.origin} has both a positive and a negative among the {len(rows):,} "
            f"labelled rows of split {split!r}."
        )
    if names := [labels.concepts[column] for column in np.flatnonzero(is_unnamed & ~is_learnable)]:
        listed = format_truncated_list(names, len(names), 20)
        reporter.warn(f"left out, since there is no positive or no negative to train on: {listed}")
    return np.flatnonzero(is_learnable)


def _is_unlabelled(labelled_ids: Strings, test_splits: Strings, catalog: Catalog) -> Mask:
    return catalog.valid_mask & ~is_in(catalog.splits, test_splits) & ~is_in(catalog.ids, labelled_ids)
