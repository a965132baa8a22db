"""SVMs against scikit-learn's LinearSVC, with its faster solver and the concepts spread over every core."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from os import cpu_count

import numpy as np
from sklearn.model_selection import KFold
from sklearn.svm import SVC, LinearSVC

from pcs_dask import OneVsAllSVM, average_precision
from pcs_dask.steps.classifiers.linear.training import C_GRID
from synthetic import labelled_rows
from timing import race


def objectives(rows: np.ndarray, labels: np.ndarray, coef: np.ndarray, intercept: np.ndarray) -> np.ndarray:
    slack = np.maximum(1 - (2 * labels - 1) * (rows @ coef.T + intercept), 0)
    return 0.5 * (np.vecdot(coef, coef) + intercept**2) + (slack**2).sum(axis=0)


def compare(count: int, width: int, concepts: int = 20, repeats: int = 3) -> None:
    rows, labels = labelled_rows(count, width, concepts, seed=1)
    doubles = rows.astype(float)  # liblinear's own type, so that the peer converts nothing while it is timed.

    def one(column: np.ndarray, dual: bool) -> LinearSVC:
        return LinearSVC(dual=dual).fit(doubles, column)

    def seconds(dual: bool) -> float:
        start = time.perf_counter()
        one(labels[:, 10], dual)
        return time.perf_counter() - start

    def peer() -> list[LinearSVC]:
        with ThreadPoolExecutor(cpu_count()) as pool:
            return list(pool.map(lambda column: one(column, dual), labels.T))

    dual = min((True, False), key=seconds)
    name = f"{concepts:,} SVMs, {count:,} x {width:,}, dual={dual}"
    ours, theirs = race(name, lambda: OneVsAllSVM().fit(rows, labels), peer, repeats)
    best = objectives(doubles, labels, np.vstack([m.coef_ for m in theirs]), np.hstack([m.intercept_ for m in theirs]))
    excess = (objectives(doubles, labels, ours.coef_, ours.intercept_) / best).max() - 1
    print(f"  objective at most {excess:.4%} above the peer's")


def search(count: int, width: int) -> None:
    """Choose C among five values in three folds, then fit. The peer tries all five; ours stops once the mAP falls."""
    rows, labels = labelled_rows(count, width, 20, seed=1)

    def peer() -> float:
        gram, folds = (rows @ rows.T).astype(float), list(KFold(3, shuffle=True, random_state=0).split(rows))
        parts = [(gram[np.ix_(kept, kept)], gram[np.ix_(held, kept)], kept, held) for kept, held in folds]

        def held_out_ap(C: float, column: np.ndarray) -> float:
            scores = np.empty(count)
            for inner, outer, kept, held in parts:
                scores[held] = SVC(C=C, kernel="precomputed").fit(inner, column[kept]).decision_function(outer)
            return average_precision(column, scores)

        with ThreadPoolExecutor(cpu_count()) as pool:
            best = max(C_GRID, key=lambda C: np.mean(list(pool.map(partial(held_out_ap, C), labels.T))))
            list(pool.map(lambda column: SVC(C=best, kernel="precomputed").fit(gram, column), labels.T))
        return best

    name = f"20 SVMs, {count:,} x {width:,}, searching C"
    ours, theirs = race(name, lambda: OneVsAllSVM(C="auto", loss="hinge").fit(rows, labels).C_, peer)
    print(f"  chose C = {ours}; the peer {theirs}")


if __name__ == "__main__":
    compare(2_500, 20_480)
    search(2_500, 20_480)
    compare(60_000, 1_024)
    compare(20_000, 512, 1000, repeats=1)
