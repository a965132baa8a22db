"""Products with an SVM's Hessian that skip the rows outside each concept's margin, whose curvature is zero."""

import numpy as np

from pcs_dask.arrays import Floats, Ints
from pcs_dask.kernels.jit import f32, kernel

BLOCK_BYTES = 256 * 1024
"""The rows that stay in the L2 cache while every concept passes them."""
GROUP_ROWS = 4


@kernel
def add_hessian_products(rows: Floats, curvatures: Floats, directions: Floats, totals: Floats) -> None:
    """Add sum_i curvatures[k, i] (v_k . [x_i, 1]) [x_i, 1] to totals[k], where v is `directions`."""
    block_rows = max(BLOCK_BYTES // (4 * rows.shape[1]), GROUP_ROWS)
    active = np.empty(block_rows + GROUP_ROWS, np.intp)
    weights = np.empty(block_rows + GROUP_ROWS, f32)
    for first in range(0, len(rows), block_rows):
        for k in range(len(directions)):
            count = 0
            for i in range(first, min(first + block_rows, len(rows))):
                active[count], weights[count] = i, curvatures[k, i]
                count += curvatures[k, i] != 0
            for padding in range(count, count + GROUP_ROWS):
                active[padding], weights[padding] = first, 0
            for n in range(0, count, GROUP_ROWS):
                _add_group(rows, active, weights, n, directions[k], totals[k])


@kernel
def _add_group(rows: Floats, active: Ints, weights: Floats, n: int, direction: Floats, total: Floats) -> None:
    """Four rows share each load of `direction` and each store to `total`."""
    a, b, c, d = rows[active[n]], rows[active[n + 1]], rows[active[n + 2]], rows[active[n + 3]]
    p = q = r = s = f32(0)
    for j in range(len(a)):
        value = direction[j]
        p, q, r, s = p + value * a[j], q + value * b[j], r + value * c[j], s + value * d[j]
    bias = direction[len(a)]
    p, q, r, s = (
        (p + bias) * weights[n],
        (q + bias) * weights[n + 1],
        (r + bias) * weights[n + 2],
        (s + bias) * weights[n + 3],
    )
    for j in range(len(a)):
        total[j] += p * a[j] + q * b[j] + r * c[j] + s * d[j]
    total[len(a)] += p + q + r + s
