"""A model's scores for images, raw vectors or reduced vectors alike."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from pcs_dask.arrays import Digests, Floats, Ints, Mask
from pcs_dask.digests import digest_each, mix
from pcs_dask.engine.memory_plan import MemoryPlan
from pcs_dask.engine.reading import estimate_reading_bytes, make_readable
from pcs_dask.engine.selection import Selection
from pcs_dask.engine.session import Session
from pcs_dask.errors import InputError
from pcs_dask.fitted import FittedPipeline
from pcs_dask.rows import TASK_WORK_BYTES, Rows, drop_embeddings
from pcs_dask.sources.catalog import Catalog
from pcs_dask.sources.source import Source
from pcs_dask.steps.pipeline import Pipeline
from pcs_dask.storage.models import SavedModel
from pcs_dask.text import format_truncated_list

LISTED_SKIPPED_ROWS = 10


@dataclass(frozen=True)
class Scores:
    selection: Selection
    indices: Ints
    """The rows of `selection` that could be read."""
    values: Floats
    """Shape (indices, concepts)."""
    content_hashes: Digests

    def mark_fitted(self, pipeline: FittedPipeline) -> Mask:
        return mark_fitted_rows(pipeline, self.selection.catalog[self.indices], self.content_hashes)


@dataclass(frozen=True)
class Scorer:
    source: Source
    steps: Pipeline
    concept_count: int
    session: Session

    @classmethod
    def from_model(cls, model: SavedModel, source: Source, session: Session) -> Scorer:
        return cls.from_pipeline(model.pipeline, source, session, f"the model {model.location}")

    @classmethod
    def from_pipeline(
        cls, pipeline: FittedPipeline, source: Source, session: Session, name: str = "the model"
    ) -> Scorer:
        steps = Pipeline.between(source.pipeline, pipeline, source, name, session.options.device or "auto")
        steps = replace(steps, decodes_output=True)
        source = source.with_embeddings() if steps.uses_embeddings else source
        return cls(replace(source, template=steps.add_work_to(source.template)), steps, pipeline.width, session)

    def plan(self, stage: str, row_count: int) -> MemoryPlan:
        working = estimate_reading_bytes(self.source, self.session) + self.steps.estimate_cost().memory_bytes
        tasks = max(-(-row_count * self.source.template.row_work // self._task_work_bytes), min(row_count, 1))
        plan = MemoryPlan(stage, row_count, tasks, row_count * self.source.pipeline.row_bytes, 0, working)
        plan.check(self.session.memory_bytes)
        return plan

    def score(self, stage: str, selection: Selection) -> Scores:
        parts = list(self.iterate_scores(stage, [selection], len(selection)))
        empty = np.empty(0, np.intp), np.empty((0, self.concept_count), np.float32), np.empty(0, np.uint64)
        columns = zip(empty, *((part.indices, part.values, part.content_hashes) for part in parts), strict=True)
        return Scores(selection, *map(np.concatenate, columns))

    def iterate_scores(self, stage: str, selections: Iterable[Selection], row_count: int) -> Iterator[Scores]:
        """Yield the readable rows' scores in order, and name the others. `row_count` is of all the selections."""
        session, skipped_count, examples = self.session, 0, list[str]()
        work_bytes, uses_gpu = row_count * self.source.template.row_work, self.steps.estimate_cost().uses_gpu
        executor = session.executor(work_bytes, self.source.location, uses_gpu=uses_gpu)
        shared = executor.share(f"{stage}-model", self.steps)
        with session.reporter.bar(stage, row_count) as advance:
            for selection in selections:
                rows, start = (
                    make_readable(self.source, selection.catalog.positions, session).get_rows(selection.catalog),
                    0,
                )
                for values, content_hashes, problems in executor.map(
                    f"{stage}-scores", _score, rows.split_into_parts(self._task_work_bytes), shared
                ):
                    indices = np.arange(start, start := start + len(content_hashes) + len(problems))
                    names = selection.catalog.get_ids(indices[list(problems)][:LISTED_SKIPPED_ROWS])
                    examples = [*examples, *map("{} ({})".format, names, problems.values())][:LISTED_SKIPPED_ROWS]
                    skipped_count += len(problems)
                    advance(len(indices))
                    if len(content_hashes):
                        yield Scores(selection, np.delete(indices, list(problems)), values, content_hashes)
        listed = format_truncated_list(examples, skipped_count, LISTED_SKIPPED_ROWS)
        if skipped_count == row_count > 0:
            raise InputError(f"nothing in {self.source} can be scored: {listed}.")
        if skipped_count:
            session.reporter.warn(f"skipped {skipped_count:,} unreadable: {listed}")

    @property
    def _task_work_bytes(self) -> int:
        max_rows = TASK_WORK_BYTES // (128 * self.concept_count)  # Keeps a task's result small beside its input.
        return min(TASK_WORK_BYTES, max_rows * self.source.template.row_work)


def mark_fitted_rows(pipeline: FittedPipeline, catalog: Catalog, content_hashes: Digests) -> Mask:
    """Mark the rows whose content some step was fitted on. Format version 1 recorded it together with the id."""
    fitted_on = np.concatenate([np.empty(0, np.uint64), *(step.fitted_on for step in pipeline.steps)])
    ids = digest_each(name.encode() for name in catalog.ids.to_pylist())
    return np.isin(content_hashes, fitted_on) | np.isin(mix(ids, content_hashes), fitted_on)


def _score(rows: Rows, steps: Pipeline) -> tuple[Floats, Digests, dict[int, str]]:
    scores, content_hashes, done = [], [], 0
    problems: dict[int, str] = {}
    for batch in rows.iterate_batches():
        if len(batch.values):
            scores.append(drop_embeddings(steps(batch.values)))
        content_hashes.append(batch.content_hashes[batch.valid_mask])
        problems |= {done + index: reason for index, reason in batch.problems.items()}
        done += len(batch)
    return np.vstack(scores) if scores else np.empty((0, 0)), np.concatenate(content_hashes), problems
