"""Keeping a model current with its labels: train a candidate, validate it, and only then make it the current one."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from pcs_dask.columns import strings
from pcs_dask.digests import digest
from pcs_dask.engine.cache import get_cached, get_or_compute
from pcs_dask.engine.memory_plan import MemoryPlan
from pcs_dask.engine.session import Session
from pcs_dask.engine.writing import acquire_output
from pcs_dask.errors import ConflictError, InputError
from pcs_dask.fitted import FittedPipeline
from pcs_dask.labels.matrix import NEGATIVE
from pcs_dask.labels.model import Labels
from pcs_dask.options.base import Settings
from pcs_dask.options.job import Job
from pcs_dask.options.training import Training
from pcs_dask.stages.inputs import choose_training_split, validate_split
from pcs_dask.stages.labelled_rows import LabelledRows, find_by_any_id
from pcs_dask.stages.models.fitting import FitRequest, resolve_classifier_settings
from pcs_dask.stages.models.label_changes import LabelChanges, compare_labels, find_concepts
from pcs_dask.stages.models.names import Descriptions, add_names_to_digest, describe_concept_changes, get_descriptions
from pcs_dask.stages.models.stored_labels import StoredLabels
from pcs_dask.stages.models.validation import Verdict, compare_models
from pcs_dask.stages.settings import Overwrite, get_requested_settings, merge_settings, validate_same_settings
from pcs_dask.steps.base import ClassifierStep
from pcs_dask.steps.pipeline import load_step
from pcs_dask.storage import models
from pcs_dask.storage.location import Location
from pcs_dask.storage.lock import Lease
from pcs_dask.storage.models import (
    SavedModel,
    find_model,
    get_rejection_key,
    read_model_root,
    save_model,
    switch_generation,
)
from pcs_dask.storage.records import CorruptionError, Record, format_current_time, to_record
from pcs_dask.text import format_truncated_list

ANY_LABELS = "any"
"""What a rollback holds the model for, where the abandoned generation did not store its labels."""


@dataclass(frozen=True)
class TrainResult:
    location: Location
    model: SavedModel | None = field(repr=False)
    """The current one afterwards; None only in a dry run."""
    retrained: bool = False
    verdict: Verdict = field(default_factory=Verdict)
    is_rejected: bool = False
    plan: MemoryPlan | None = None
    is_held: bool = False
    """Whether the model stays as it is on purpose: after a rollback, or without labels."""

    @property
    def follows_labels(self) -> bool:
        return not (self.is_rejected or self.is_held)

    def get_rejection_message(self) -> str:
        generation = self.model.generation if self.model else None
        return (
            f"the candidate model was rejected, and generation {generation} of {self.location} stays: "
            f"{'; '.join(self.verdict.problems)}. Correct the labels or, if the change is intended, repeat the command "
            "with --accept-model."
        )

    def to_record(self) -> Record:
        record: Record = {"model": self.location.url}
        if model := self.model:
            step = model.classifier
            record |= {"generation": model.generation, "retrained": self.retrained, "rows": model.header.rows}
            record |= {"concepts": model.concepts, "classifier": step.kind}
            record |= cast(ClassifierStep, load_step(step)).summarise()
            record["rare_concepts"] = [model.concepts[column] for column in np.flatnonzero(step.arrays["fallback"])]
        if self.is_rejected:
            record["rejected"] = to_record(self.verdict) | {"problems": self.verdict.problems}
        return record | ({"plan": self.plan.summary()} if self.plan else {})


@dataclass(frozen=True)
class CurrentModel:
    model: SavedModel
    labels: StoredLabels | None

    @classmethod
    def find(cls, location: Location, overwrite: Overwrite) -> CurrentModel | None:
        with suppress(*[CorruptionError] * (overwrite is not Overwrite.NEVER)):
            return cls(model, StoredLabels.read(model)) if (model := find_model(location)) else None
        return None

    def get_label_files(self) -> list[Labels]:
        return [self.labels.to_file()] if self.labels else []


@dataclass(frozen=True)
class Trainer:
    location: Location
    current: CurrentModel | None
    job: Job
    overwrite: Overwrite
    session: Session
    follows_inputs: bool = False
    """Whether vectors of another lineage lead to a new generation instead of an error, as within `run`."""
    requested_descriptions: Descriptions | None = None
    """None keeps the current model's named concepts."""
    reviewed_ids: Sequence[str] = ()
    """The rows that have review answers, or had one withdrawn."""

    @property
    def descriptions(self) -> Descriptions:
        return self._current_descriptions if self.requested_descriptions is None else self.requested_descriptions

    def update(self, labelled: LabelledRows) -> TrainResult:
        """`labelled` must include the rows that the current model has labels for."""
        with acquire_output(self.location, models.KIND, self.session) as lease:
            if self._is_held(labelled, lease):
                return TrainResult(self.location, self.current.model if self.current else None, is_held=True)
            result = self._update(labelled, lease)
            if lease and not result.is_rejected:
                get_rejection_key(self.location).delete()
            return result

    def keep_without_labels(self) -> TrainResult:
        """Labels that have all vanished are a fault, unless the user says so."""
        if not self.current or self._current_descriptions:
            raise InputError("with --concepts none and no labels there is nothing to tag. Pass --labels or --concepts.")
        if self.job.labels == ["none"] or self._accepts_any:
            return TrainResult(self.location, self.current.model, is_held=True)
        problem = "the source has no labels any more (--labels none keeps tagging without them)"
        return TrainResult(
            self.location,
            self.current.model,
            verdict=Verdict(format_current_time(), LabelChanges(problems=[problem])),
            is_rejected=True,
        )

    def make_request(self, labelled: LabelledRows) -> tuple[FitRequest, Settings, bool]:
        """Return what to fit, the options to store, and whether the current model was made with the same ones."""
        source, job = labelled.selection.source, self.job
        requested, stored, is_same = get_requested_settings(job, Training, train=job.train), {}, False
        if self.current:
            header = self.current.model.header
            is_same, stored = self._has_same_settings(self.current.model, labelled, requested), header.settings
            requested = merge_settings(header.requested, requested)
        split = choose_training_split(source, requested.get("train") or (stored["train"] if is_same else None))
        validate_split(source, split)
        exclusive = stored.get("exclusive", False) if job.exclusive is None else job.exclusive
        settings = resolve_classifier_settings(requested) | {"train": split, "exclusive": exclusive}
        request = FitRequest.from_rows(labelled, settings, self.session)
        previous = self.current.model.classifier if self.current else None
        return replace(request, descriptions=self.descriptions, previous=previous), requested, is_same

    def _update(self, labelled: LabelledRows, lease: Lease | None) -> TrainResult:
        request, requested, is_same = self.make_request(labelled)
        current, labels = self.current, StoredLabels.from_rows(labelled, request.digest)
        verdict = Verdict(format_current_time(), self._compare_labels(labelled, labels))
        inputs_digest = digest(
            current and current.model.pipeline.lineage, labels.digest, request.digest, request.settings
        )
        if current and not self._accepts_any:
            earlier = get_cached(get_rejection_key(self.location), inputs_digest, Verdict)
            if earlier and earlier.predictions.problems:
                verdict = earlier
            if verdict.problems:
                return self._reject(verdict, inputs_digest, lease)
        if current and is_same and self._is_up_to_date(current, request):
            if lease and not (current.labels and current.labels.equals(labels)):
                labels.write(current.model)
            self.session.reporter.note(f"{self.location} is up to date")
            return TrainResult(self.location, current.model, verdict=verdict)
        _warn_of_unsplit_rows(labelled, request)
        request.validate()
        if not (plan := request.plan()).announce(self.session) or not lease:
            return TrainResult(self.location, None, plan=plan)
        source = request.source
        step = request.fit(self.session.executor(10 * len(request.rows) * source.template.row_work, source.location))
        verdict = self._compare_candidate(candidate := source.pipeline.then(step), request, labelled, verdict, is_same)
        if verdict.problems and not self._accepts_any:
            return replace(self._reject(verdict, inputs_digest, lease), plan=plan)
        settings = request.settings | load_step(step).get_settings()
        details = {
            "requested": requested,
            "settings": settings,
            "rows": len(step.fitted_on),
            "made_from": request.digest,
        }
        model = save_model(self.location, candidate, labels.to_bytes(), lease, **details)
        return TrainResult(self.location, model, True, verdict, plan=plan)

    def _compare_candidate(
        self, candidate: FittedPipeline, request: FitRequest, labelled: LabelledRows, verdict: Verdict, is_same: bool
    ) -> Verdict:
        """Add how the candidate's predictions differ from the current model's."""
        if self.descriptions or self._current_descriptions:
            concepts = self.current.model.concepts if self.current else [], request.concepts
            verdict = replace(verdict, labels=describe_concept_changes(verdict.labels, *concepts))
        if not (self.current and is_same):
            return verdict
        model = self.current.model
        is_held_out = ~labelled.catalog.in_split(request.settings["train"]) & ~labelled.answer_mask
        held_out = labelled[labelled.labels.matrix.labelled_mask & is_held_out]
        changes = compare_models(model.pipeline, candidate, verdict.labels, held_out, request.unlabelled, self.session)
        was = self._current_descriptions, model.header.settings.get("exclusive", False)
        is_requested = was != (self.descriptions, request.settings["exclusive"])  # The user asked for other tags.
        return replace(verdict, predictions=replace(changes, problems=[]) if is_requested else changes)

    def _reject(self, verdict: Verdict, inputs_digest: str, lease: Lease | None) -> TrainResult:
        """The verdict is kept for `status`, and so that the same candidate is not trained every night."""
        assert self.current
        if lease:
            get_or_compute(get_rejection_key(self.location), inputs_digest, Verdict, lambda: verdict)
        return TrainResult(self.location, self.current.model, verdict=verdict, is_rejected=True)

    @property
    def _current_descriptions(self) -> Descriptions:
        return get_descriptions(self.current.model if self.current else None)

    @property
    def _accepts_any(self) -> bool:
        return self.job.accept_model or self.overwrite is Overwrite.ALWAYS

    def _is_held(self, labelled: LabelledRows, lease: Lease | None) -> bool:
        """After a rollback, the labels and settings that led to the abandoned generation must not lead to it again."""
        root = read_model_root(self.location) if self.current else None
        if not root or root.held_for is None or self._accepts_any:
            return False
        abandoned = find_model(self.location, root.latest) if self.job.overwrite else None
        if abandoned and not self._has_same_settings(abandoned, labelled, get_requested_settings(self.job, Training)):
            return False
        labels_digest = add_names_to_digest(StoredLabels.from_rows(labelled).digest, self.descriptions)
        if root.held_for == ANY_LABELS and lease:
            switch_generation(self.location, replace(root, held_for=labels_digest), lease)
        if is_held := root.held_for in (ANY_LABELS, labels_digest):
            self.session.reporter.note(
                f"{self.location} was rolled back to generation {root.current}, and stays there until the labels change"
            )
        return is_held

    def _has_same_settings(self, model: SavedModel, labelled: LabelledRows, requested: Settings) -> bool:
        source = labelled.selection.source
        is_same_lineage = model.inputs.lineage == source.pipeline.lineage
        with suppress(*[ConflictError] * (self.overwrite is not Overwrite.NEVER)):
            if not (is_same_lineage or self.follows_inputs):
                raise ConflictError(
                    f"{self.location} was trained on vectors of another lineage or width than {source}."
                )
            validate_same_settings(self.location, requested, model.header.requested, model.header.settings)
            return is_same_lineage and self.overwrite is not Overwrite.ALWAYS
        return False

    def _compare_labels(self, labelled: LabelledRows, labels: StoredLabels) -> LabelChanges:
        if not (self.current and (stored := self.current.labels)):
            return LabelChanges() if self.current else LabelChanges(len(labels.ids), added_concepts=labels.concepts)
        if stored.digest == labels.digest and stored.concepts == labels.concepts:
            return LabelChanges()
        old, new = stored.align(labelled.catalog), labelled.labels
        reviewed_mask = find_by_any_id(labelled.catalog, strings(self.reviewed_ids)) >= 0
        changes = compare_labels(old, stored.concepts, new.matrix, new.concepts, self.job.allow_removals, reviewed_mask)
        added = new.matrix[old.labelled_mask].take_concepts(find_concepts(changes.added_concepts, new.concepts))
        if count := int((added.count_by_row(NEGATIVE) > 0).sum()):
            names = format_truncated_list(changes.added_concepts, len(changes.added_concepts))
            self.session.reporter.note(
                f"{count:,} rows that were labelled before count as negative for the new {names}"
            )
        return changes

    def _is_up_to_date(self, current: CurrentModel, request: FitRequest) -> bool:
        if current.labels:
            return current.labels.training_digest == request.digest
        return not request.settings["exclusive"] and current.model.header.made_from == request.version_1_digest


def _warn_of_unsplit_rows(labelled: LabelledRows, request: FitRequest) -> None:
    unsplit = labelled.catalog.in_split("") & labelled.labels.matrix.labelled_mask & ~labelled.answer_mask
    if request.settings["train"] != "all" and unsplit.any():
        request.session.reporter.warn(f"{unsplit.sum():,} labelled rows are in no split, so they are not trained on")
