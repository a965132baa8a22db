"""The order of a run's stages, and what each hands to the next."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from pcs_dask.commands.run.inputs import RunInputs
from pcs_dask.commands.run.models import evaluate_model, make_assessment, tag_rows, train_model
from pcs_dask.commands.run.rows import StoreStage, update_rows
from pcs_dask.engine.selection import Selection, with_split_counts
from pcs_dask.progress import SilentReporter
from pcs_dask.sources.source import Source
from pcs_dask.stages.labelled_rows import LabelledRows, join_rows
from pcs_dask.stages.models.assessment import Assessment
from pcs_dask.stages.models.training import CurrentModel, TrainResult
from pcs_dask.stages.settings import Overwrite
from pcs_dask.stages.splits import apply_split_table, assign_splits
from pcs_dask.storage.records import Record
from pcs_dask.storage.run_directory import SplitTable


class StageCaller(Protocol):
    def __call__[T](self, name: str, function: Callable[..., T], /, *arguments: Any) -> T:
        """Return `function(*arguments)`. A flow makes the call a task."""


def call_directly[T](_name: str, function: Callable[..., T], /, *arguments: Any) -> T:
    return function(*arguments)


@dataclass(frozen=True)
class RunResult:
    inputs: RunInputs
    sources: list[Source]
    """The input and each store after it; the last holds the vectors that the model takes."""
    splits: SplitTable
    records: dict[str, Record]
    """By stage."""
    trained: TrainResult | None = None
    assessment: Assessment | None = None

    @property
    def vectors(self) -> Source:
        return self.sources[-1]


@dataclass
class _Timer:
    call: StageCaller
    inputs: RunInputs
    records: dict[str, Record] = field(default_factory=dict)

    def run_stage[T](
        self, name: str, to_record: Callable[[T], Record], function: Callable[..., T], *arguments: Any
    ) -> T:
        start = time.perf_counter()
        result, seconds = self.call(name, function, self.inputs, *arguments), time.perf_counter() - start
        costs = {"seconds": round(seconds, 3), "peak_bytes": self.inputs.session.get_peak_bytes(seconds)}
        self.records[name] = to_record(result) | costs
        return result


def execute_run(inputs: RunInputs, call: StageCaller = call_directly) -> RunResult:
    timer, stages, splits = _Timer(call, inputs), list[StoreStage](), inputs.splits
    source = apply_split_table(inputs.source, splits)
    for name in inputs.route or ["index"]:
        stages.append(
            timer.run_stage(
                name, lambda stage: stage.record, update_rows, name, stages[-1].vectors if stages else source
            )
        )
    current = CurrentModel.find(inputs.directory.get_output("train"), Overwrite.for_pipeline(inputs.job))
    if not (inputs.files or inputs.descriptions or inputs.like or current):
        return RunResult(inputs, _list_sources(inputs, splits, stages), splits, timer.records)
    labelled, latest_splits = _label_rows(inputs, stages[-1], current, splits)
    if latest_splits is not splits:
        stages, splits = _store_splits(inputs, stages, latest_splits), latest_splits
        counts = (stages[-1].index or with_split_counts(stages[-1].vectors, inputs.session)).split_counts
        labelled = replace(
            labelled, selection=Selection(replace(stages[-1].vectors, split_counts=counts), labelled.catalog)
        )
    sources = _list_sources(inputs, splits, stages)
    trained, assessment = timer.run_stage("train", TrainResult.to_record, train_model, current, labelled), None
    if inputs.is_writable:
        assessment = make_assessment(inputs, trained, labelled)
        timer.run_stage("evaluate", lambda evaluation: evaluation.to_record(), evaluate_model, trained, assessment)
        timer.run_stage(
            "tag",
            lambda tags: tags.get_counts() | {"plan": tags.plan.summary()},
            tag_rows,
            trained,
            sources[::-1],
            labelled,
        )
    return RunResult(inputs, sources, splits, timer.records, trained, assessment)


def _label_rows(
    inputs: RunInputs, last: StoreStage, current: CurrentModel | None, splits: SplitTable
) -> tuple[LabelledRows, SplitTable]:
    """Join the labels to the rows as they are after renames, and give newly labelled rows their split."""
    candidates = last.select_candidates(
        [*inputs.files, *(current.get_label_files() if current else ())], inputs.session
    )
    if not inputs.files:
        return LabelledRows.without_labels(candidates), splits
    reporter = SilentReporter() if inputs.is_first and not inputs.like else inputs.session.reporter
    labelled = join_rows(candidates, inputs.files, reporter, inputs.answer_files)
    return assign_splits(labelled, inputs.files, splits, inputs.session, inputs.holds_out)


def _store_splits(inputs: RunInputs, stages: list[StoreStage], splits: SplitTable) -> list[StoreStage]:
    """Pass new splits through the stores, which computes no row."""
    source = apply_split_table(inputs.source, splits)
    if not inputs.is_writable:
        return [replace(stage, vectors=apply_split_table(stage.vectors, splits)) for stage in stages]
    inputs.directory.write_splits(splits)
    quiet, updated = replace(inputs, session=inputs.session.without_reports()), list[StoreStage]()
    for name in inputs.route or ["index"]:
        updated.append(update_rows(quiet, name, updated[-1].vectors if updated else source, may_refit=False))
    return updated


def _list_sources(inputs: RunInputs, splits: SplitTable, stages: list[StoreStage]) -> list[Source]:
    return [apply_split_table(inputs.source, splits), *(stage.vectors for stage in stages if inputs.route)]
