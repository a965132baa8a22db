"""One-vs-all linear SVMs: the choice of solver, the search for C, and held-out scores."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pcs_dask.arrays import Floats, Ints, Mask
from pcs_dask.engine.executor import Executor
from pcs_dask.engine.memory_plan import get_spare_bytes
from pcs_dask.kernels.ranking import average_precision
from pcs_dask.labels.matrix import LabelMatrix
from pcs_dask.rows import BATCH_BYTES, Rows
from pcs_dask.steps.classifiers.linear.gram import PANEL_BYTES, estimate_gram_bytes
from pcs_dask.steps.classifiers.linear.gram_solver import GramSolver
from pcs_dask.steps.classifiers.linear.newton_solver import NewtonSolver
from pcs_dask.steps.classifiers.linear.problem import Problem, Solution
from pcs_dask.steps.classifiers.linear.training_matrix import TrainingMatrix

C_GRID = (0.25, 1.0, 4.0, 16.0, 64.0)
DEFAULT_C = 4.0
FOLD_COUNT = 3
SINGLE_FOLD_ROWS = 30_000
"""From this many rows on, one held-out fold replaces cross-validation."""
VALIDATION_TOL = 1e-2
GROUP_SIZE = 64
"""The number of concepts whose labels and scores are dense at one time."""

type Route = Literal["gram", "newton"]


@dataclass(frozen=True)
class SvmSettings:
    C: float | Literal["auto"] = "auto"
    squared: bool = True
    balanced: bool = False
    tol: float = 1e-3
    weights: Floats | None = None
    """Factors on C for each concept's negatives and positives, shape (concepts, 2)."""
    route: Route | None = None


@dataclass(frozen=True)
class Svms:
    weights: Floats
    """Shape (concepts, width + 1); the bias is last."""
    gaps: Floats
    C: float
    route: Route
    validation: dict[float, float]
    """The held-out mAP of each C that was tried."""


@dataclass(frozen=True)
class Targets:
    """What one group of concepts is trained on."""

    concepts: Ints
    signs: Ints
    """int8, shape (concepts, rows): 1, -1, or 0 for unknown."""
    sign_weights: Floats | None = None
    """Factors on C for each concept's negatives and positives, shape (concepts, 2)."""
    row_weights: Floats | None = None
    """A positive factor on each row's C."""
    offsets: Floats | None = None
    """A fixed term of each score, shape (concepts, rows). The SVM then learns a correction."""


@dataclass(frozen=True)
class CrossValidation:
    C: float
    scores: Floats
    """Shape (concepts, rows), with the offsets. NaN for a row that was never held out."""
    solution: Solution
    """The last fold's."""
    maps: dict[float, float]


def choose_route(row_count: int, width: int, memory_bytes: int) -> Route:
    """A Gram matrix is faster while it fits in memory and there are at most twice as many rows as columns."""
    fits = estimate_gram_bytes(row_count, compact=True) <= get_spare_bytes(memory_bytes)
    return "gram" if fits and row_count <= 2 * width else "newton"


def estimate_working_bytes(row_count: int, width: int, memory_bytes: int) -> int:
    """Return a worker's peak memory during training."""
    data_bytes, stream_bytes = 4 * row_count * width, 4 * BATCH_BYTES + 24 * width
    if choose_route(row_count, width, memory_bytes) == "gram":
        held_bytes = min(2 * PANEL_BYTES, data_bytes) + estimate_gram_bytes(row_count, compact=False)
    else:
        held_bytes = data_bytes + 2 * PANEL_BYTES
    return min(held_bytes + stream_bytes, get_spare_bytes(memory_bytes))


def fit_svms(
    rows: Rows,
    labels: LabelMatrix,
    settings: SvmSettings,
    executor: Executor,
    on_held_out: Callable[[Targets, Floats], None] | None = None,
) -> Svms:
    """Fit one SVM for each concept. `on_held_out` gets each group's targets and its `CrossValidation.scores`."""
    trainer, concept_count = SvmTrainer(rows, settings, executor), labels.shape[1]
    folds = split_folds(labels.get_rarest_concepts())
    weights, gaps = np.empty((concept_count, rows.width + 1), np.float32), np.empty(concept_count)
    C = settings.C
    validation: dict[float, float] = {}
    for concepts in iterate_concept_groups(concept_count, executor):
        sign_weights = None if settings.weights is None else settings.weights[concepts]
        targets, start = Targets(concepts, get_dense_signs(labels, concepts), sign_weights), None
        if C == "auto" or on_held_out:
            held_out = trainer.cross_validate(targets, folds, C_GRID if C == "auto" else (C,))
            C, validation = held_out.C, validation or held_out.maps
            start = held_out.solution if len(folds) == 1 else None
            if on_held_out:
                on_held_out(targets, held_out.scores)
        weights[concepts], gaps[concepts] = trainer.fit(targets, C, start)
    return Svms(weights, gaps, float(C), trainer.route, validation)


def iterate_concept_groups(concept_count: int, executor: Executor) -> Iterator[Ints]:
    """Yield strided groups, so that the first is a fair sample for choosing C, and report the progress."""
    group_count = -(-concept_count // GROUP_SIZE)
    with executor.reporter.bar("train concepts", concept_count) as advance:
        for first in range(group_count):
            yield (concepts := np.arange(first, concept_count, group_count))
            advance(len(concepts))


def get_dense_signs(labels: LabelMatrix, concepts: Ints, row_count: int | None = None) -> Ints:
    """Return shape (concepts, rows). Rows from `len(labels)` to `row_count` are unknown."""
    signs = np.zeros((len(concepts), row_count or len(labels)), np.int8)
    signs[:, : len(labels)] = labels.take_concepts(concepts).to_dense().T
    return signs


def split_folds(strata: Ints, fold_count: int = FOLD_COUNT) -> list[Mask]:
    """Return the rows to hold out in turn. Each stratum is spread evenly over the folds."""
    row_count = len(strata)
    folds = np.empty(row_count, int)
    folds[np.lexsort((np.random.default_rng(0).random(row_count), strata))] = np.arange(row_count) % fold_count
    return [folds == index for index in range(1 if row_count >= SINGLE_FOLD_ROWS else fold_count)]


class SvmTrainer:
    """Solves any number of problems over the same rows."""

    def __init__(self, rows: Rows, settings: SvmSettings, executor: Executor) -> None:
        self._matrix, self._settings = TrainingMatrix(rows, executor), settings
        self.route = settings.route or choose_route(len(rows), rows.width, executor.memory_bytes)
        compact = estimate_gram_bytes(len(rows), compact=False) > get_spare_bytes(executor.memory_bytes)
        self._solver = GramSolver(self._matrix, compact) if self.route == "gram" else NewtonSolver(self._matrix)

    def fit(self, targets: Targets, C: float, start: Solution | None = None) -> tuple[Floats, Floats]:
        """Return the weights, with the bias last, and their relative duality gaps."""
        problem = self._build_problem(targets, targets.signs, C, self._settings.tol)
        weights, gaps = self._solver.compute_weights(problem, self._solver.solve(problem, start))
        if self.route == "gram" and self._settings.route is None and gaps.max() > problem.tol:
            # Coordinate descent converges slowly on badly scaled rows; preconditioned Newton does not.
            self.route, self._solver = "newton", NewtonSolver(self._matrix)
            return self.fit(targets, C)
        return weights, gaps

    def compute_scores(self, weights: Floats) -> Floats:
        """Return shape (concepts, rows)."""
        return self._matrix.forward(weights)

    def cross_validate(self, targets: Targets, folds: list[Mask], grid: tuple[float, ...]) -> CrossValidation:
        """Try each C of the ascending `grid`, warm-started from the previous one, until the held-out mAP falls."""
        solutions: list[Solution | None] = [None] * len(folds)
        maps: dict[float, float] = {}
        best: CrossValidation | None = None
        tolerance = max(VALIDATION_TOL, self._settings.tol)
        for C in grid:
            scores = np.full(targets.signs.shape, np.nan, np.float32)
            for index, held_out in enumerate(folds):
                problem = self._build_problem(targets, targets.signs * ~held_out, C, tolerance)
                solutions[index] = solution = self._solver.solve(problem, solutions[index])
                scores[:, held_out] = solution.scores[:, held_out]
            if targets.offsets is not None:
                scores += targets.offsets
            labelled = slice(None) if targets.row_weights is None else targets.row_weights == 1
            maps[C] = compute_mean_ap(targets.signs[:, labelled], scores[:, labelled])
            gain = 0.0 if best is None else maps[C] - maps[best.C]
            if best is None or gain > (-1e-4 if C <= DEFAULT_C else 1e-4):  # A tie goes towards DEFAULT_C.
                best = CrossValidation(C, scores, solution, maps)
            elif gain < -1e-3 or C > DEFAULT_C:
                break
        assert best is not None
        return best

    def _build_problem(self, targets: Targets, signs: Ints, C: float, tol: float) -> Problem:
        costs = np.full((len(signs), 2), float(C))
        if targets.sign_weights is not None:
            costs *= targets.sign_weights
        if self._settings.balanced:
            row_weights = 1 if targets.row_weights is None else targets.row_weights
            counts = np.stack([((signs == sign) * row_weights).sum(axis=1) for sign in (-1, 1)], axis=1).clip(1)
            costs *= counts.sum(axis=1, keepdims=True) / (2 * counts)
        margins = None if targets.offsets is None else 1 - signs * targets.offsets
        return Problem(signs, costs, self._settings.squared, tol, targets.row_weights, margins)


def compute_mean_ap(signs: Ints, scores: Floats) -> float:
    known = (signs != 0) & ~np.isnan(scores)
    aps = [average_precision(y[mask] > 0, s[mask]) for y, s, mask in zip(signs, scores, known, strict=True)]
    return float(np.nanmean(aps)) if not np.isnan(aps).all() else 0.0
