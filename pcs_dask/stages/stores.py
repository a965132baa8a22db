"""Making a store, or bringing one up to date: what `extract`, `reduce` and `run` share."""

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from pcs_dask.engine.memory_plan import MemoryPlan
from pcs_dask.engine.selection import with_split_counts
from pcs_dask.engine.session import Session
from pcs_dask.engine.update.operation import RowWork, Target, choose_layout, update_output
from pcs_dask.errors import ConflictError, InputError
from pcs_dask.fitted import FittedPipeline
from pcs_dask.labels.files import read_label_files
from pcs_dask.options.base import Settings
from pcs_dask.options.job import Job
from pcs_dask.sources.overlays import SplitFilter
from pcs_dask.sources.source import Source
from pcs_dask.sources.stores import open_store_source
from pcs_dask.stages.continuity import describe_source, validate_same_source
from pcs_dask.stages.inputs import apply_defaults, choose_training_split, count_split_rows, open_input, validate_split
from pcs_dask.stages.labelled_rows import add_label_splits
from pcs_dask.stages.settings import Overwrite, merge_settings, validate_same_settings
from pcs_dask.steps.pipeline import Pipeline, load_step
from pcs_dask.storage.headers import SourceState
from pcs_dask.storage.location import Location
from pcs_dask.storage.lock import Lease, validate_output_location
from pcs_dask.storage.outputs.output import PartitionedOutput
from pcs_dask.storage.outputs.row_index import Status
from pcs_dask.storage.outputs.store import Store
from pcs_dask.storage.records import CorruptionError, Record
from pcs_dask.text import format_truncated_list

MAX_SKIPPED_IDS = 1000
ENOUGH_FIT_ROWS = 256
"""`run` fits steps that saw fewer training rows again, once twice as many have arrived."""
MAX_REFIT_ROWS = 20_000
"""A store with more rows is never redone without --overwrite."""


@dataclass(frozen=True)
class StepFactory(ABC):
    """How one stage gets its steps. Its methods take a source `with_split_counts`."""

    requested: Settings
    like: FittedPipeline | None = None
    """Fitted steps to use as they are."""

    stage: ClassVar[str]

    @property
    def enough_fit_rows(self) -> int:
        return ENOUGH_FIT_ROWS

    @abstractmethod
    def plan(self, source: Source, session: Session) -> FittedPipeline:
        """Validate the settings, and return steps that have their widths but no fitted values."""

    @abstractmethod
    def fit(self, source: Source, session: Session) -> tuple[FittedPipeline, Settings]: ...


@dataclass(frozen=True)
class StoreResult:
    location: Location
    pipeline: FittedPipeline = field(repr=False)
    plan: MemoryPlan
    counts: dict[str, int] | None = None
    """None in a dry run."""
    skipped_ids: dict[str, str] = field(default_factory=dict)

    def to_record(self) -> Record:
        record: Record = {"store": self.location.url}
        if self.counts is not None:
            sizes = {name: get_pipeline_settings(self.pipeline)[name] for name in ("dims", "blocks", "bits")}
            record |= self.counts | {"skipped_ids": self.skipped_ids} | sizes | {"lineage": self.pipeline.lineage}
        return record | {"plan": self.plan.summary()}


@dataclass
class StoreTarget(Target[Store]):
    source: Source
    location: Location
    factory: StepFactory
    job: Job
    overwrite: Overwrite
    session: Session
    may_refit: bool = False
    """Whether `run` owns the store, so that it follows a source with new steps, and replaces a provisional fit."""

    output_class = Store

    def __post_init__(self) -> None:
        self.stage, self.may_be_redone = self.factory.stage, self.overwrite is not Overwrite.NEVER
        self.pipeline = self.source.pipeline
        """The store's steps, as far as they are known."""

    def find_continued(self) -> Store | None:
        if not (store := self._stored) or (self.overwrite is Overwrite.ALWAYS and store.is_published):
            return None  # An unpublished store is this same command's, interrupted.
        if self.may_refit and self.source.is_own_output and store.header.source.lineage != self.source.pipeline.lineage:
            return None
        if self.factory.like and self.factory.like.lineage != store.header.lineage:
            raise ConflictError(f"{store.location} was not made with the steps that --like names.")
        validate_same_settings(store.location, self.factory.requested, store.header.requested, store.header.settings)
        validate_same_source(store, self.source, self.job, self.session)
        self.pipeline = store.read_pipeline()
        return store

    def should_replace(self, output: Store) -> bool:
        if not (self.may_refit and output.header.rows <= MAX_REFIT_ROWS and output.is_provisional):
            return False
        count, fitted_count = (
            count_split_rows(self._counted_source, output.header.settings["train"]),
            output.header.provisional_rows,
        )
        if is_outgrown := count >= 2 * fitted_count:
            self.session.reporter.note(
                f"{output.location} was fitted on {fitted_count:,} rows; fitting it again on {count:,}"
            )
        return is_outgrown

    def get_work(self, output: Store | None) -> RowWork:
        if not output:
            self.pipeline = self.factory.like or self._merged_factory.plan(self._counted_source, self.session)
        device = self.job.device or "auto"
        steps = Pipeline.between(self.source.pipeline, self.pipeline, self.source, self.location, device)
        cost, row_bytes = steps.estimate_cost(), self.pipeline.row_bytes + self.pipeline.embedding_bytes
        return RowWork(
            steps, row_bytes, cost.memory_bytes, cost.row_work_bytes, needs_embeddings=True, uses_gpu=cost.uses_gpu
        )

    def create(self, lease: Lease) -> Store:
        factory, source, provisional_rows = self._merged_factory, self._counted_source, 0
        if factory.like:
            self.pipeline, settings = factory.like, {"train": None}
        else:
            self.pipeline, settings = factory.fit(source, self.session)
            count = count_split_rows(source, choose_training_split(source, factory.requested.get("train")))
            is_fitted = any(len(step.fitted_on) for step in self.pipeline.steps[len(source.pipeline.steps) :])
            provisional_rows = count if self.may_refit and is_fitted and count < factory.enough_fit_rows else 0
        lease.check()
        Store.erase(self.location)  # Only now: a fit that fails leaves the old store as it was.
        return Store.create(
            self.location,
            self.pipeline,
            requested=factory.requested,
            settings=get_pipeline_settings(self.pipeline) | settings,
            source=replace(self.describe_source(), rows=0),
            provisional_rows=provisional_rows,
            **choose_layout(source, max(self.pipeline.row_bytes, self.pipeline.embedding_bytes)),
        )

    def describe_source(self) -> SourceState:
        return describe_source(self.source, self.location, self.job)

    @cached_property
    def _stored(self) -> Store | None:
        return find_binding_store(self.location)

    @cached_property
    def _merged_factory(self) -> StepFactory:
        """Options that were left out take the values of the store that is being redone."""
        with suppress(CorruptionError):
            if self._stored and not self.factory.like:
                return replace(
                    self.factory, requested=merge_settings(self._stored.header.requested, self.factory.requested)
                )
        return self.factory

    @cached_property
    def _counted_source(self) -> Source:
        return with_split_counts(self.source, self.session)


def update_store(target: StoreTarget) -> StoreResult:
    source, session = target.source, target.session
    if target.location.holds(source.location):
        validate_output_location(target.location, Store.kind)
        raise InputError(f"the input {source} lies in the output {target.location}. Choose another output.")
    result = update_output(target, source, target.job, session)
    if not result.output:
        return StoreResult(target.location, target.pipeline, result.plan)
    skipped = list_skipped_rows(result.output) if result.skipped else {}
    if skipped and not source.is_own_output:
        listed = format_truncated_list((f"{name} ({reason})" for name, reason in skipped.items()), result.skipped, 10)
        session.reporter.warn(f"skipped {result.skipped:,} unreadable: {listed}")
    counts = result.get_counts() | {"waiting_rows": source.waiting_count}
    return StoreResult(target.location, target.pipeline, result.plan, counts, skipped)


def open_result(result: StoreResult, source: Source) -> Source:
    """Return the store as a source. After a dry run it is `source` as the store would show it, and cannot be read."""
    if result.counts is not None or (not result.plan.rows and Store.find(result.location)):
        store = Store.find(result.location)
        assert store
        return open_store_source(store)
    template = replace(source.template, reader=None, width=result.pipeline.width, row_group=1, work_bytes=0)  # type: ignore[arg-type]
    return replace(
        source,
        location=result.location,
        pipeline=result.pipeline,
        template=template,
        planned_rows=result.plan.rows,
        is_own_output=True,
        is_append_only=False,
    )


def open_for_store(
    location: Location, output: Location, job: Job, split: str | None, session: Session
) -> tuple[Source, Job]:
    """Open a stage command's input, with the reading options and the split that its output remembers."""
    store = None
    with suppress(CorruptionError):
        store = find_binding_store(output)
    if store:
        job = apply_defaults(job, store.header.source.reading)
        split = split or (store.header.requested.get("split") if store.is_published else None)
    source = open_input(location, job, session, store.header.source if store and not job.overwrite else None)
    if job.labels:
        source = add_label_splits(source, read_label_files(job, None, session.reporter), session)
    if split:
        validate_split(with_split_counts(source, session), split)
        source = source.with_overlay(SplitFilter(split))
    return source, job


def find_binding_store(location: Location) -> Store | None:
    """A store that never got a row holds nothing worth keeping, so it does not bind the next command."""
    store = Store.find(location)
    if store and not store.is_published and not store.journal.has_commits():
        partitions = store.journal.list_partitions()
        return store if partitions and store.journal.read_index(partitions[0])[0].valid_mask.any() else None
    return store


def get_pipeline_settings(pipeline: FittedPipeline) -> Settings:
    """Return the settings that can be read off fitted steps."""
    settings: Settings = {"dims": pipeline.width, "blocks": None, "bits": 32}
    for step in pipeline.steps:
        settings |= load_step(step).get_settings()
    return settings


def list_skipped_rows(output: PartitionedOutput[Any]) -> dict[str, str]:
    """Return why the first unreadable rows are so, by id."""
    reasons: dict[str, str] = {}
    for number, entry in enumerate(output.read_manifest().partitions):
        if entry.status_counts[Status.UNREADABLE] and len(reasons) < MAX_SKIPPED_IDS:
            index, _ = output.journal.read_index(number)
            skipped = index[np.flatnonzero(index.status == Status.UNREADABLE)[: MAX_SKIPPED_IDS - len(reasons)]]
            reasons |= zip(skipped.ids.to_pylist(), skipped.reasons.to_pylist(), strict=True)
    return reasons
