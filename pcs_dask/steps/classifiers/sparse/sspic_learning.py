"""Learning SSPIC's prior from the training rows alone, each fold classified by the others."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from pcs_dask.arrays import Floats, Ints, Mask
from pcs_dask.engine.executor import Executor
from pcs_dask.steps.classifiers.sparse.sspic_solver import EXCLUDED_CLASS, Hypotheses, Prior

FOLDS = 8
MAX_QUERIES = 800
COMPETITOR_COUNT = 4
"""While parameters are tried, a held-out row is compared with only this many wrong classes, the nearest."""
ROUNDS = 2
FACTOR = 3.0
RANGE = (1e-5, 30.0)
DIRECTIONS = (
    ("own_penalty", "other_penalty"),
    ("own_ridge", "other_ridge", "tie"),
    ("tie",),
    ("other_ridge",),
    ("own_ridge",),
)
MIN_GAIN = 5e-4
WORK_PER_POINT = 1e8
"""A point of accuracy is worth this many moves^2 x atoms x classes in a prediction, about two milliseconds."""


def split_atom_folds(classes: Ints, folds: int, max_queries: int) -> list[Ints]:
    """Return the atoms to hold out in turn. Each class of two or more atoms is spread over the folds."""
    rng = np.random.default_rng(0)
    order = np.lexsort((rng.random(len(classes)), classes))
    order = order[np.bincount(classes)[classes[order]] > 1]
    required_folds = -(-max_queries * folds // max(len(order), 1))
    fold_atoms = (order[first::folds] for first in range(min(folds, required_folds, len(order))))
    return [np.sort(rng.permutation(held_out)[:max_queries]) for held_out in fold_atoms]


def learn_prior(gram: Floats, classes: Ints, width: int, executor: Executor) -> Prior:
    """Search one direction at a time for the prior that best classifies the held-out rows."""
    prior = _get_initial_prior(classes)
    if not (folds := split_atom_folds(classes, FOLDS, MAX_QUERIES)):
        return prior
    validator = _CrossValidator(executor.share("train-gram", gram), classes, folds, executor)
    with executor.reporter.bar("learn the prior", ROUNDS * len(DIRECTIONS)) as advance:
        for _ in range(ROUNDS):
            typical_cost = validator.select_competitors(prior)
            prior = replace(prior, noise=float(f"{max(typical_cost, 1e-6) / width:.2g}"))
            for names in DIRECTIONS:
                prior = _search_direction(prior, names, validator)
                advance(1)
            prior = next((trial for trial in _list_toggled_priors(prior) if _is_better(trial, prior, validator)), prior)
    return prior


def _get_initial_prior(classes: Ints) -> Prior:
    """The fewer the examples, the wider their slab must be, and the more atoms of other classes must help."""
    count = int(classes.max()) + 1
    own_ridge, penalty = min(3e-6 * (len(classes) / count) ** 2, 3e-3), np.clip(8e-9 * len(classes) * count, 3e-5, 5e-4)
    return Prior(own_ridge=float(f"{own_ridge:.2g}"), other_penalty=float(f"{penalty:.2g}"))


def _search_direction(prior: Prior, names: tuple[str, ...], validator: _CrossValidator) -> Prior:
    for factor in (FACTOR, 1 / FACTOR):
        while True:
            values = {name: float(f"{getattr(prior, name) * factor:.3g}") for name in names}
            trial = replace(prior, **values)
            allowed = all(RANGE[0] <= value <= RANGE[1] for value in values.values() if value)
            if not allowed or trial.own_ridge > trial.other_ridge or not _is_better(trial, prior, validator):
                break
            prior = trial
    return prior


def _list_toggled_priors(prior: Prior) -> Iterator[Prior]:
    """A search by factors neither reaches 0 nor leaves it."""
    yield replace(prior, tie=0.0 if prior.tie else Prior.tie)
    yield replace(prior, own_penalty=0.0 if prior.own_penalty else prior.other_penalty / FACTOR)


def _is_better(trial: Prior, prior: Prior, validator: _CrossValidator) -> bool:
    """By more than a standard error, or the search would follow the noise of a few rows."""
    gains = validator.compute_objectives(trial) - validator.compute_objectives(prior)
    return bool(gains.mean() > gains.std() / np.sqrt(len(gains)) + MIN_GAIN)


class _CrossValidator:
    def __init__(self, gram: object, classes: Ints, folds: list[Ints], executor: Executor) -> None:
        self._gram, self._classes, self._folds, self._executor = gram, classes, folds, executor
        self._truth = classes[np.concatenate(folds), None] == np.arange(classes.max() + 1)
        self._candidate_mask = np.ones_like(self._truth)
        self._objectives: dict[Prior, Floats] = {}

    def select_competitors(self, prior: Prior) -> float:
        """Find the nearest wrong classes, by a quicker, sparser prior. Return the right classes' median cost."""
        self._candidate_mask[:], self._objectives = True, {}
        costs, _ = self._compute_costs(replace(prior, other_penalty=FACTOR**2 * prior.other_penalty))
        self._candidate_mask = np.where(self._truth, -np.inf, costs).argsort(axis=1).argsort(axis=1) <= COMPETITOR_COUNT
        return float(np.median(self._compute_costs(prior)[0][self._truth]))

    def compute_objectives(self, prior: Prior) -> Floats:
        """For each held-out row, 1 if right and 0 if wrong, near ties counting in part, minus a time penalty."""
        if prior not in self._objectives:
            costs, moves = self._compute_costs(prior)
            margins = np.where(self._truth, np.inf, costs).min(axis=1) / np.maximum(costs[self._truth], 1e-12)
            margins = np.log(np.maximum(margins, 1e-12))
            accuracy = 0.5 + 0.5 * np.tanh(margins / (0.1 * np.median(np.abs(margins)) + 1e-12))
            work = moves**2 * len(self._classes) * self._truth.shape[1]
            self._objectives[prior] = accuracy - 0.01 * work / WORK_PER_POINT
        return self._objectives[prior]

    def _compute_costs(self, prior: Prior) -> tuple[Floats, float]:
        candidate_mask = np.split(self._candidate_mask, np.cumsum([len(fold) for fold in self._folds])[:-1])
        items = [_Fold(*pair) for pair in zip(self._folds, candidate_mask, strict=True)]
        results = self._executor.map("train-prior", _solve_fold, items, self._gram, self._classes, prior)
        costs, moves = zip(*results, strict=True)
        return np.vstack(costs), sum(moves) / self._candidate_mask.sum()


@dataclass(frozen=True)
class _Fold:
    held_out: Ints
    candidate_mask: Mask
    """The classes whose problems to solve, for each held-out atom."""


def _solve_fold(fold: _Fold, gram: Floats, classes: Ints, prior: Prior) -> tuple[Floats, int]:
    classes = classes.copy()
    classes[fold.held_out] = EXCLUDED_CLASS
    hypotheses, costs, total = Hypotheses(gram, classes, prior), np.full(fold.candidate_mask.shape, np.inf), 0
    for own in np.flatnonzero(fold.candidate_mask.any(axis=0)).tolist():
        queries = fold.candidate_mask[:, own]
        costs[queries, own], _, moves = hypotheses.solve(own, gram[fold.held_out[queries]])
        total += moves
    return costs, total
