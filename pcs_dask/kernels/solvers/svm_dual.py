"""Dual coordinate descent on a Gram matrix (Hsieh et al. 2008), certified by the duality gap.

It minimises (|w|^2 + b^2) / 2 + sum_i c_i loss(m_i - y_i (w x_i + b)). With `margins` None, m = 1, as in liblinear.
"""

import numpy as np

from pcs_dask.arrays import Array, Floats, Ints
from pcs_dask.kernels.jit import kernel


@kernel
def descend_coordinates(
    gram: Array,
    scale: float,
    signs: Ints,
    costs: Floats,
    margins: Floats | None,
    squared: bool,
    tol: float,
    max_epochs: int,
    alphas: Floats,
    scores: Floats,
) -> float:
    """Improve `alphas` in place until the relative gap is at most `tol`, and return the gap.

    With the bias, the kernel is K = scale * gram + 1. A row whose sign is 0 is excluded, but gets its score,
    so a fold needs no copy. `scores` must equal K @ (alphas * signs) on entry, and does on return.
    """
    order = np.flatnonzero(signs)
    state = np.uint64(0x9E3779B97F4A7C15)
    gap = _compute_relative_gap(signs, costs, margins, squared, alphas, scores)
    for _ in range(max_epochs):
        if gap <= tol:
            break
        for n in range(len(order)):
            state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
            swap_index = n + np.intp(state >> np.uint64(33)) % (len(order) - n)
            order[n], order[swap_index] = order[swap_index], order[n]
            i = order[n]
            ridge, upper_bound = (0.5 / costs[i], np.inf) if squared else (0.0, costs[i])
            slope = signs[i] * scores[i] - _get_margin(margins, i) + ridge * alphas[i]
            best = min(max(alphas[i] - slope / (scale * gram[i, i] + 1 + ridge), 0.0), upper_bound)
            if best != alphas[i]:
                change, row = (best - alphas[i]) * signs[i], gram[i]
                alphas[i] = best
                for j in range(len(scores)):
                    scores[j] += (change * scale) * row[j] + change
        gap = _compute_relative_gap(signs, costs, margins, squared, alphas, scores)
    return gap


@kernel
def _compute_relative_gap(
    signs: Ints, costs: Floats, margins: Floats | None, squared: bool, alphas: Floats, scores: Floats
) -> float:
    primal = dual = 0.0
    for i in range(len(signs)):
        if signs[i]:
            margin, signed_score = _get_margin(margins, i), signs[i] * scores[i]
            slack, half_norm = max(margin - signed_score, 0.0), 0.5 * alphas[i] * signed_score
            primal += half_norm + costs[i] * (slack * slack if squared else slack)
            dual += alphas[i] * margin - half_norm - (alphas[i] ** 2 / (4 * costs[i]) if squared else 0.0)
    return max(primal - dual, 0.0) / primal if primal > 0 else 0.0


@kernel
def _get_margin(margins: Floats | None, i: int) -> float:
    if margins is None:
        return 1.0
    margin: float = margins[i]
    return margin
