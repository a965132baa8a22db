"""The per-row parts of Newton's method on an SVM's primal, for several concepts at once.

Both losses share one form. With slack z = m - y s, a row's multiplier is
alpha = clip(anchor + stiffness c z, 0, upper_bound): the squared hinge has anchor 0, stiffness 2 and no upper bound;
the hinge has the upper bound c, and an augmented Lagrangian moves the anchor. The gradient is w - X^T (alpha y).

Arrays have shape (concepts, rows). `costs` has (concepts, 2), for negatives and positives, and is multiplied by
`row_weights`, shape (rows,). None for `row_weights` or for the margins m stands for ones, and compiles to a constant.
"""

import numpy as np

from pcs_dask.arrays import Floats, Ints
from pcs_dask.kernels.jit import kernel


@kernel
def compute_multipliers(
    signs: Ints,
    costs: Floats,
    row_weights: Floats | None,
    margins: Floats | None,
    squared: bool,
    anchors: Floats,
    stiffness: Floats,
    scores: Floats,
) -> tuple[Floats, Floats]:
    """Return alpha y, and the second derivative of each row's loss."""
    signed, curvatures = np.empty(signs.shape, np.float32), np.empty(signs.shape, np.float32)
    for k in range(len(signs)):
        for i in range(signs.shape[1]):
            cost = _get_cost(signs, costs, row_weights, k, i)
            slack = _get_margin(margins, k, i) - signs[k, i] * scores[k, i]
            alpha, curvature = _compute_multiplier(slack, cost, squared, anchors[k, i], stiffness[k])
            signed[k, i], curvatures[k, i] = alpha * signs[k, i], curvature * abs(signs[k, i])
    return signed, curvatures


@kernel
def sum_row_terms(
    signs: Ints,
    costs: Floats,
    row_weights: Floats | None,
    margins: Floats | None,
    squared: bool,
    signed: Floats,
    scores: Floats,
) -> tuple[Floats, Floats]:
    """Return the primal without its |w|^2 / 2, and the dual without its -|X^T (alpha y)|^2 / 2."""
    losses, gains = np.empty(len(signs)), np.empty(len(signs))
    for k in range(len(signs)):
        loss = gain = 0.0
        for i in range(signs.shape[1]):
            cost, margin = _get_cost(signs, costs, row_weights, k, i), _get_margin(margins, k, i)
            slack = max(margin - signs[k, i] * scores[k, i], 0.0) * abs(signs[k, i])
            alpha = np.float64(abs(signed[k, i]))
            loss += cost * (slack * slack if squared else slack)
            gain += alpha * margin - (alpha * alpha / (4 * cost) if squared else 0.0)
        losses[k], gains[k] = loss, gain
    return losses, gains


@kernel
def search_line(
    signs: Ints,
    costs: Floats,
    row_weights: Floats | None,
    margins: Floats | None,
    squared: bool,
    anchors: Floats,
    stiffness: Floats,
    scores: Floats,
    moves: Floats,
    w_dot_d: Floats,
    d_dot_d: Floats,
) -> Floats:
    """Return the best step along each direction d, where `moves` is X d: Newton's method inside a bracket."""
    steps = np.empty(len(signs))
    for k in range(len(signs)):
        step, low, high = 1.0, 0.0, np.inf
        for _ in range(40):
            slope, second_derivative = w_dot_d[k] + step * d_dot_d[k], d_dot_d[k] + 1e-300
            for i in range(signs.shape[1]):
                cost = _get_cost(signs, costs, row_weights, k, i)
                move = signs[k, i] * moves[k, i]
                slack = _get_margin(margins, k, i) - signs[k, i] * scores[k, i] - step * move
                alpha, curvature = _compute_multiplier(slack, cost, squared, anchors[k, i], stiffness[k])
                slope -= alpha * move
                second_derivative += curvature * move * move
            low, high = (step, high) if slope < 0 else (low, step)
            next_step = step - slope / second_derivative
            if abs(next_step - step) <= 0.01 * step:
                step = next_step
                break
            step = next_step if low < next_step < high else 0.5 * (low + high)
        steps[k] = step
    return steps


@kernel
def _get_cost(signs: Ints, costs: Floats, row_weights: Floats | None, k: int, i: int) -> float:
    cost: float = costs[k, 1] if signs[k, i] > 0 else costs[k, 0]
    if row_weights is not None:
        cost *= row_weights[i]
    return cost


@kernel
def _get_margin(margins: Floats | None, k: int, i: int) -> float:
    if margins is None:
        return 1.0
    margin: float = margins[k, i]
    return margin


@kernel
def _compute_multiplier(
    slack: float, cost: float, squared: bool, anchor: float, stiffness: float
) -> tuple[float, float]:
    unclipped, upper_bound = anchor + stiffness * cost * slack, np.inf if squared else cost
    return min(max(unclipped, 0.0), upper_bound), stiffness * cost * ((unclipped > 0) & (unclipped < upper_bound))
