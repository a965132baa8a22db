"""SVMs for few rows: one Gram matrix, and the concepts in parallel on it."""

from dataclasses import replace

import numpy as np

from pcs_dask.arrays import Floats
from pcs_dask.kernels.solvers.svm_dual import descend_coordinates
from pcs_dask.steps.classifiers.linear.gram import Gram, compute_gram_matrix
from pcs_dask.steps.classifiers.linear.problem import Problem, Solution
from pcs_dask.steps.classifiers.linear.training_matrix import TrainingMatrix

MAX_EPOCHS = 400
MAX_REFINEMENTS = 2


class GramSolver:
    def __init__(self, matrix: TrainingMatrix, compact: bool) -> None:
        self._matrix = matrix
        self._gram = compute_gram_matrix(matrix.rows, compact, matrix.executor)

    def solve(self, problem: Problem, start: Solution | None) -> Solution:
        executor = self._matrix.executor
        groups = np.array_split(np.arange(len(problem)), min(len(problem), 2 * executor.workers))
        items = ((problem[group], start and (start.state[group], start.scores[group])) for group in groups)
        results = executor.map("train-concepts", _solve_concepts, items, self._gram)
        return Solution(*map(np.concatenate, zip(*results, strict=True)))

    def compute_weights(self, problem: Problem, solution: Solution) -> tuple[Floats, Floats]:
        """Return the weights and their gaps. The gaps come from the rows, since a rounded Gram matrix can mislead."""
        for refinements_left in reversed(range(MAX_REFINEMENTS + 1)):
            signed = (solution.state * problem.signs).astype(np.float32)
            weights = self._matrix.backward(signed)
            scores = self._matrix.forward(weights).astype(float)
            primal, gap = problem.compute_duality_gap(weights, scores, signed, weights)
            if (gap <= problem.tol * primal).all() or solution.gaps.max() > problem.tol or not refinements_left:
                break
            # Restarting from the exact scores limits the Gram matrix's rounding error to the remaining update.
            solution = self.solve(problem, replace(solution, scores=scores))
        return weights, gap / primal


def _solve_concepts(problem: Problem, start: tuple[Floats, Floats] | None, gram: Gram) -> tuple[Floats, Floats, Floats]:
    alphas, scores = (np.zeros(problem.signs.shape) for _ in range(2)) if start is None else map(np.array, start)
    gaps = np.empty(len(problem))
    for k, signs in enumerate(problem.signs):
        costs = problem.costs[k][(signs > 0).astype(int)] * (1 if problem.row_weights is None else problem.row_weights)
        margins = None if problem.margins is None else problem.margins[k]
        # Below the tolerance, to leave room for the Gram matrix's rounding.
        gaps[k] = descend_coordinates(
            *gram, signs, costs, margins, problem.squared, 0.8 * problem.tol, MAX_EPOCHS, alphas[k], scores[k]
        )
    return scores, gaps, alphas
