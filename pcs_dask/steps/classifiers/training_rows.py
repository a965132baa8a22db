"""Preparing the labelled and the unlabelled rows of `TrainingData` for a solver."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pcs_dask.arrays import Array, Floats, Ints
from pcs_dask.engine.executor import Executor
from pcs_dask.fitted import UNIT_LENGTH, NormScaling
from pcs_dask.kernels.scaling import centre_and_normalise
from pcs_dask.rows import TASK_WORK_BYTES, Batch, EmbeddedRows, Rows, drop_embeddings, iterate_runs
from pcs_dask.steps.base import Step, TrainingData
from pcs_dask.steps.statistics import compute_statistics


def normalise_rows(rows: Rows, centre: Floats | None, scaling: NormScaling = UNIT_LENGTH) -> Rows:
    return rows if centre is None else rows.then(partial(_normalise_values, centre, scaling), rows.width)


def estimate_collection_mean(data: TrainingData, executor: Executor) -> tuple[Floats, Rows]:
    """Return the estimated mean of all rows, labelled or not, and the valid rows of the unlabelled sample."""
    if not len(data.unlabelled):
        return data.mean.astype(np.float32), data.unlabelled
    statistics = compute_statistics(data.unlabelled, executor, "unlabelled-mean")
    counts = len(data.rows), max(data.unlabelled_count, len(data.unlabelled))
    mean = np.average([data.mean, statistics.mean], axis=0, weights=counts)
    return mean.astype(np.float32), data.unlabelled[statistics.valid_mask]


def concatenate_rows(first: Rows, second: Rows) -> Rows:
    """Both must come from one source. Their readers and transforms may differ."""
    is_second = np.repeat([False, True], [len(first), len(second)])
    details = (is_second, *map(np.concatenate, zip(first.details, second.details, strict=True)))
    reader, positions = _ConcatenatedReader((first[:0], second[:0])), np.append(first.positions, second.positions)
    return replace(second, reader=reader, positions=positions, details=details, transforms=())


def score_valid_rows(step: Step, rows: Rows, executor: Executor) -> Floats:
    """Return `step`'s output for the valid rows of `rows`."""
    parts = replace(rows, work_bytes=rows.row_work + step.estimate_cost().row_work_bytes).split_into_parts(
        TASK_WORK_BYTES
    )
    scores = executor.map("train-sample-scores", _score_part, parts, executor.share("train-sample-model", step))
    return np.vstack([np.empty((0, step.fitted.width), np.float32), *scores])


def _score_part(rows: Rows, step: Step) -> Floats:
    batches = (batch.values for batch in rows.iterate_batches() if len(batch.values))
    scores = [step.transform(values if step.uses_embeddings else drop_embeddings(values)) for values in batches]
    return np.vstack([np.empty((0, step.fitted.width), np.float32), *scores])


def _normalise_values(centre: Floats, scaling: NormScaling, values: Floats | EmbeddedRows) -> Floats:
    return centre_and_normalise(drop_embeddings(values), centre, scaling)


@dataclass(frozen=True)
class _ConcatenatedReader:
    templates: tuple[Rows, Rows]
    """The two sets of rows, emptied so that a task carries only its own positions."""

    def read(self, positions: Ints, *details: Array) -> Iterator[Batch]:
        is_second, *source_details = details
        for run in iterate_runs(is_second):
            template = self.templates[int(is_second[run.start])]
            rows = replace(template, positions=positions, details=tuple(source_details), remote=False)
            yield from rows[run].iterate_batches()
