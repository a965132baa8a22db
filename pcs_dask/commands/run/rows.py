"""The stages that bring a run's stores up to date, and join the labels to their rows."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from pcs_dask.arrays import Array
from pcs_dask.columns import index_in
from pcs_dask.commands.run.inputs import RunInputs
from pcs_dask.engine.selection import Selection, has_id, select_rows, with_split_counts
from pcs_dask.engine.session import Session
from pcs_dask.engine.update.operation import PARTITION_ROWS, RowWork, Target, update_output
from pcs_dask.labels.model import Labels
from pcs_dask.options.job import Job
from pcs_dask.sources.source import Source
from pcs_dask.sources.stores import describe_output
from pcs_dask.stages.continuity import describe_source, validate_same_source
from pcs_dask.stages.factories import FeatureFactory, ProjectionFactory
from pcs_dask.stages.labelled_rows import select_candidates
from pcs_dask.stages.settings import Overwrite
from pcs_dask.stages.stores import StoreTarget, open_result, update_store
from pcs_dask.storage.headers import OutputHeader, SourceState
from pcs_dask.storage.location import Location
from pcs_dask.storage.lock import Lease
from pcs_dask.storage.outputs.index_only import IndexOnlyOutput
from pcs_dask.storage.records import Record

INDEX_CHUNK_ROWS = 2**13


@dataclass(frozen=True)
class StoreStage:
    """The result of one stage of the route."""

    record: Record
    vectors: Source
    """What the next stage reads."""
    index: Source | None = None
    """Where no store is written: what the run knows of the rows of `vectors`. It has no values to read."""

    def select_candidates(self, files: list[Labels], session: Session) -> Selection:
        """Return the rows of `vectors` that the files may refer to."""
        if not self.index:
            return select_candidates(with_split_counts(self.vectors, session), files, session)
        known = select_candidates(self.index, files, session).catalog
        source = replace(self.vectors, split_counts=self.index.split_counts)
        catalog = select_rows(source, session, partial(has_id, known.ids)).catalog
        known = known[index_in(catalog.ids, known.ids)]
        columns = {name: getattr(known, name) for name in ("former_ids", "splits", "status", "content_hashes")}
        return Selection(source, replace(catalog, **columns))


def update_rows(inputs: RunInputs, stage: str, source: Source, may_refit: bool = True) -> StoreStage:
    location, job, session = inputs.directory.get_output(stage), inputs.job, inputs.session
    if stage == "index":
        result = update_output(IndexTarget(source, location, job, session), source, job, session)
        if not result.output:
            return StoreStage({"plan": result.plan.summary()}, source)
        index = Source(template=source.template, pipeline=source.pipeline, **describe_output(result.output))
        return StoreStage(result.get_counts() | {"plan": result.plan.summary()}, source, index)
    factory = FeatureFactory.from_job(job) if stage == "extract" else ProjectionFactory.from_job(job, source)
    if inputs.like:
        factory = replace(factory, like=inputs.like.inputs.head(1) if stage == "extract" else inputs.like.inputs)
    stored = update_store(StoreTarget(source, location, factory, job, Overwrite.for_pipeline(job), session, may_refit))
    return StoreStage(stored.to_record(), open_result(stored, source))


@dataclass
class IndexTarget(Target[IndexOnlyOutput]):
    """Tracks the rows of vectors that are used in place, so that they get the guards and renames of a store."""

    source: Source
    location: Location
    job: Job
    session: Session

    stage = "index"
    output_class = IndexOnlyOutput

    def __post_init__(self) -> None:
        self.may_be_redone = self.job.overwrite

    def find_continued(self) -> IndexOnlyOutput | None:
        if (output := IndexOnlyOutput.find(self.location)) and output.is_published:
            validate_same_source(output, self.source, self.job, self.session)
        return output

    def get_work(self, output: IndexOnlyOutput | None) -> RowWork:  # noqa: ARG002
        return RowWork(_discard_values, 1)

    def create(self, lease: Lease) -> IndexOnlyOutput:  # noqa: ARG002
        IndexOnlyOutput.erase(self.location)
        output = IndexOnlyOutput(
            self.location, OutputHeader(chunk_rows=INDEX_CHUNK_ROWS, partition_rows=PARTITION_ROWS)
        )
        output.write_header()
        return output

    def describe_source(self) -> SourceState:
        return replace(describe_source(self.source, self.location, self.job), url=self.source.location.url)


def _discard_values(values: Any) -> Array:
    return np.zeros((len(values), 1), np.uint8)
