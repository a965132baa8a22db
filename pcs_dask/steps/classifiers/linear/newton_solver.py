"""SVMs for many rows: Newton-CG on the primal, out of core, with all concepts advancing together."""

from dataclasses import dataclass

import numpy as np

from pcs_dask.arrays import Array, Floats, Ints
from pcs_dask.kernels.solvers import svm_primal
from pcs_dask.rows import Rows
from pcs_dask.steps.classifiers.linear.problem import Problem, Solution
from pcs_dask.steps.classifiers.linear.training_matrix import TrainingMatrix
from pcs_dask.text import MIB

MAX_NEWTON_STEPS = 300
MAX_CG_STEPS = 40
CG_TOLERANCE = 0.2
MAX_STIFFNESS = 300.0
FULL_COVARIANCE_WIDTH = 2048
BYTES_PER_SCORE, BYTES_PER_WEIGHT = 96, 320
"""What each concept in a pass costs the driver, with the copies on their way to the workers."""
SKETCH_ROWS = 1024
SKETCH_BYTES = 128 * MIB


@dataclass(frozen=True)
class Spectrum:
    """The rows' second moments, from a sample: eigenvalues along `axes`, and `residual_value` elsewhere."""

    axes: Floats
    values: Floats
    residual_value: float

    def solve(self, vectors: Floats, masses: Floats) -> Floats:
        """Apply (I + mass * moments)^-1, which approximates each concept's inverse Hessian."""
        along, across = 1 / (1 + masses[:, None] * self.values), 1 / (1 + masses[:, None] * self.residual_value)
        return across * vectors + ((vectors @ self.axes) * (along - across)) @ self.axes.T


class NewtonSolver:
    def __init__(self, matrix: TrainingMatrix) -> None:
        self._matrix, rows = matrix, matrix.rows
        matrix.cache()
        full = rows.width <= FULL_COVARIANCE_WIDTH
        count = 4 * rows.width + 512 if full else min(SKETCH_ROWS, max(SKETCH_BYTES // (16 * rows.width), 8))
        sample = rows[np.unique(np.linspace(0, len(rows) - 1, count).astype(int))]
        self._spectrum = matrix.executor.fetch(matrix.executor.submit("train-precondition", _estimate_spectrum, sample))

    def solve(self, problem: Problem, start: Solution | None) -> Solution:
        rows = self._matrix.rows
        weights = np.zeros((len(problem), rows.width + 1)) if start is None else start.state.copy()
        scores, gaps = np.empty(problem.signs.shape, np.float32), np.empty(len(problem))
        size = max(
            self._matrix.executor.memory_bytes // (BYTES_PER_SCORE * len(rows) + BYTES_PER_WEIGHT * rows.width), 1
        )
        for first in range(0, len(problem), size):
            group = slice(first, first + size)
            start_scores = np.zeros(problem.signs[group].shape) if start is None else start.scores[group].astype(float)
            if start is not None and problem.tol < 1e-3:  # Rounded scores would blur a fine certificate.
                start_scores = self._matrix.forward(weights[group]).astype(float)
            self._minimise(problem[group], weights[group], start_scores, scores[group], gaps[group])
        return Solution(scores, gaps, weights)

    def compute_weights(self, problem: Problem, solution: Solution) -> tuple[Floats, Floats]:  # noqa: ARG002
        return solution.state, solution.gaps

    def _minimise(
        self, problem: Problem, all_weights: Floats, scores: Floats, all_scores: Floats, gaps: Floats
    ) -> None:
        """Fill `all_weights`, `all_scores` and `gaps`. A concept leaves the passes once its gap is small enough."""
        active: Ints = np.arange(len(problem))
        weights = all_weights.copy()
        anchors = np.zeros(problem.signs.shape, np.float32)
        stiffness = np.full(len(problem), 2.0 if problem.squared else 1.0)
        for _ in range(MAX_NEWTON_STEPS):
            signed, curvatures = svm_primal.compute_multipliers(*problem.loss_arguments, anchors, stiffness, scores)
            dual_weights = self._matrix.backward(signed)
            primal, gap = problem.compute_duality_gap(weights, scores, signed, dual_weights)
            all_weights[active], all_scores[active], gaps[active] = weights, scores, gap / primal
            if not (unconverged := gap > problem.tol * primal).any():
                return
            gradients = weights - dual_weights
            # For the hinge, the part of the gap that the gradient does not explain is due to the anchor.
            stationary = unconverged & (np.vecdot(gradients, gradients) < 0.5 * gap)
            if moved := not problem.squared and stationary.any():
                anchors[stationary] = np.abs(signed[stationary])
                stiffness[stationary] = np.minimum(2 * stiffness[stationary], MAX_STIFFNESS)
            if not unconverged.all():
                state: tuple[Array, ...] = (
                    active,
                    weights,
                    scores,
                    anchors,
                    stiffness,
                    gradients,
                    curvatures,
                    stationary,
                )
                active, weights, scores, anchors, stiffness, gradients, curvatures, stationary = (
                    a[unconverged] for a in state
                )
                problem = problem[unconverged]
            if moved:
                gradients[stationary] = 0  # Stale, so those concepts skip this step.
                if stationary.all():
                    continue
            directions = self._compute_newton_directions(gradients, curvatures).astype(np.float32).astype(float)
            moves = self._matrix.forward(directions)
            products = np.vecdot(weights, directions), np.vecdot(directions, directions)
            steps = svm_primal.search_line(*problem.loss_arguments, anchors, stiffness, scores, moves, *products)[
                :, None
            ]
            weights += steps * directions
            moves *= steps
            scores += moves
            del signed, curvatures, moves  # Otherwise the next step would hold two of each.

    def _compute_newton_directions(self, gradients: Floats, curvatures: Floats) -> Floats:
        """Solve (I + X^T curvatures X) d = -gradient roughly, by preconditioned conjugate gradients."""
        masses, shared_curvatures = curvatures.sum(axis=1, dtype=float), self._matrix.share_row_values(curvatures)
        solutions, residuals = np.zeros_like(gradients), -gradients
        searches = self._spectrum.solve(residuals, masses)
        errors = np.vecdot(residuals, searches)
        error_limits = CG_TOLERANCE**2 * errors
        for _ in range(MAX_CG_STEPS):
            if not len(k := np.flatnonzero(errors > error_limits)):
                break
            products = searches[k] + self._matrix.multiply_hessian(searches[k], shared_curvatures, k)
            lengths = (errors[k] / np.vecdot(searches[k], products))[:, None]
            solutions[k] += lengths * searches[k]
            residuals[k] -= lengths * products
            preconditioned = self._spectrum.solve(residuals[k], masses[k])
            new_errors = np.vecdot(residuals[k], preconditioned)
            searches[k] = preconditioned + (new_errors / errors[k])[:, None] * searches[k]
            errors[k] = new_errors
        return solutions


def _estimate_spectrum(sample: Rows) -> Spectrum:
    rows = np.ones((len(sample), sample.width + 1))
    rows[:, :-1] = sample.load()
    rows /= np.sqrt(len(rows))
    if len(rows) >= 2 * rows.shape[1]:
        values, axes = np.linalg.eigh(rows.T @ rows)
        return Spectrum(axes, np.maximum(values, 0), 0.0)
    values, vectors = np.linalg.eigh(rows @ rows.T)
    # In a sample this small, only the leading directions are more than noise.
    kept = (np.arange(len(values)) >= 3 * len(values) // 4) & (values > 1e-9 * values[-1])
    residual_value = max(values[~kept].sum(), 0) / max(rows.shape[1] - kept.sum(), 1)
    return Spectrum(rows.T @ (vectors[:, kept] / np.sqrt(values[kept])), values[kept], float(residual_value))
