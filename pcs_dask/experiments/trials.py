"""One trial of `compare`, on one core: fit a reducer, reduce every row, train the SVMs and score the test rows."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import IO

import numpy as np

from pcs_dask.arrays import Array, Floats, Ints
from pcs_dask.engine.executor import Executor, threads
from pcs_dask.experiments.reducers import REDUCERS, UNREDUCED, Trial
from pcs_dask.fitted import UNIT_LENGTH, FittedStep, NormScaling
from pcs_dask.labels.matrix import LabelMatrix
from pcs_dask.options.base import Settings
from pcs_dask.progress import Reporter
from pcs_dask.rows import BATCH_BYTES, Batch, Rows
from pcs_dask.steps.base import TrainingData
from pcs_dask.steps.classifiers.linear.training import compute_mean_ap
from pcs_dask.steps.classifiers.svm import SvmStep
from pcs_dask.steps.statistics import compute_statistics
from pcs_dask.storage.records import Record

FOLD_COUNT = 3
PASSED_BYTES = 8 * BATCH_BYTES
"""What a reducer gets at once. Fewer rows would slow the ones that go through a large matrix for each call."""


@dataclass(frozen=True)
class TrialContext:
    """What all the trials share."""

    rows: Rows
    """The training rows, then the test rows."""
    settings: Settings
    concepts: list[str]
    train_labels: Ints
    test_labels: Ints
    thresholds: dict[float, float]
    """The magnitude below which each share of the training values lies."""
    memory_bytes: int

    @property
    def training(self) -> slice:
        return slice(len(self.train_labels))


@dataclass(frozen=True)
class _Reduced:
    rows: Rows
    seconds: float | None = None
    norm_scaling: NormScaling = UNIT_LENGTH


def run_trial(trial: Trial, context: TrialContext) -> Record:
    """`seconds` covers fitting and reducing all the rows, but not reading them.

    A trial that `reduce` can repeat also gets `validation_map`, from the training rows alone.
    """
    rows, training = context.rows, np.arange(len(context.train_labels))
    if trial.width < rows.width or trial.zeros:
        rows = rows.then(partial(_truncate_rows, trial.width, context.thresholds.get(trial.zeros, 0.0)), trial.width)
    with (
        threads(1, context.memory_bytes, Reporter()) as executor,
        _reduce(trial, rows, training, executor) as reduced,
    ):
        step = _fit_svms(reduced, training, context, executor)
        scores = _score_rows(step, reduced.rows[len(training) :])
        result = {
            "map": compute_mean_ap(context.test_labels.T, scores.T),
            "C": step.parameters["C"],
            "seconds": reduced.seconds,
        }
        if trial.options and trial.width == context.rows.width:
            context = replace(context, settings=context.settings | {"C": result["C"]})
            result["validation_map"] = _cross_validate(trial, reduced, context, executor)
        return result


def _cross_validate(trial: Trial, reduced: _Reduced, context: TrialContext, executor: Executor) -> float:
    """Return the mAP of the training rows, each scored by SVMs that did not see its fold."""
    labels, scores = context.train_labels, np.empty(context.train_labels.shape, np.float32)
    folds = np.empty(len(labels), int)
    rarest = LabelMatrix.from_dense(labels).get_rarest_concepts()
    folds[np.lexsort((np.random.default_rng(1).random(len(labels)), rarest))] = np.arange(len(labels)) % FOLD_COUNT
    for fold in np.unique(folds):
        training, held_out = np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
        with ExitStack() as stack:
            if trial.method == "pca-codes":  # PCA keeps more of the rows that it was fitted on. PCS does not.
                reduced = stack.enter_context(_reduce(trial, context.rows[: len(labels)], training, executor))
            scores[held_out] = _score_rows(_fit_svms(reduced, training, context, executor), reduced.rows[held_out])
    return compute_mean_ap(labels.T, scores.T)


def _truncate_rows(width: int, threshold: float, rows: Floats) -> Floats:
    rows = rows[:, :width]
    return rows * (np.abs(rows) >= threshold) if threshold else np.ascontiguousarray(rows)


@contextmanager
def _reduce(trial: Trial, rows: Rows, training: Ints, executor: Executor) -> Iterator[_Reduced]:
    """Fit the reducer on rows[training]. Yield all the rows, reduced."""
    if trial.method == UNREDUCED:
        yield _Reduced(rows)
        return
    (reducer := REDUCERS[trial.method]).import_libraries()
    reader = _TimedReader(rows)
    timed, start = Rows(reader, np.arange(len(rows)), rows.width), time.perf_counter()
    fitted = reducer.fit(trial, timed[training], executor)
    seconds = time.perf_counter() - start - reader.seconds
    with tempfile.TemporaryFile() as file:
        for part in timed.split_into_slices(max(PASSED_BYTES // (4 * rows.width), 1)):
            values, start = rows[part].load(), time.perf_counter()
            values = np.ascontiguousarray(fitted.encode(values))
            values = values.astype(np.float32, copy=False) if values.dtype.kind == "f" else values
            seconds += time.perf_counter() - start
            file.write(values.data)
        stored = Rows(_SpilledReader(file, values[:0], fitted.width), np.arange(len(rows)), fitted.width)
        yield _Reduced(stored.then(fitted.decode, fitted.width), seconds, fitted.norm_scaling)


def _fit_svms(reduced: _Reduced, training: Ints, context: TrialContext, executor: Executor) -> FittedStep:
    rows, labels = reduced.rows[training], LabelMatrix.from_dense(context.train_labels[training])
    mean = compute_statistics(rows, executor, "mean").mean
    data = TrainingData(rows, labels, context.concepts, mean, norm_scaling=reduced.norm_scaling)
    return SvmStep.fit(data, context.settings, executor)


def _score_rows(step: FittedStep, rows: Rows) -> Floats:
    return rows.then(SvmStep(step).transform, step.width).load()


@dataclass
class _TimedReader:
    rows: Rows
    seconds: float = 0.0

    def read(self, positions: Ints, *_details: Array) -> Iterator[Batch]:
        start = time.perf_counter()
        for batch in self.rows[positions].iterate_batches():
            self.seconds += time.perf_counter() - start
            yield batch
            start = time.perf_counter()


@dataclass(frozen=True)
class _SpilledReader:
    """Reduced rows in a temporary file, so that a trial's memory does not grow with the rows."""

    file: IO[bytes]
    empty: Array
    decoded_width: int

    def read(self, positions: Ints, *_details: Array) -> Iterator[Batch]:
        step = max(BATCH_BYTES // (4 * self.decoded_width), 1)
        for first in range(0, len(positions), step):
            requested = positions[first : first + step]
            values = np.empty((len(requested), self.empty.shape[1]), self.empty.dtype)
            for position, row in zip(requested.tolist(), values, strict=True):
                self.file.seek(position * row.nbytes)
                self.file.readinto(row.data)  # type: ignore[attr-defined]
            yield Batch(values, np.zeros(len(values), np.uint64))
