"""Product Compressive Sampling (Maronidis et al. 2015, section III-B3).

With x sorted by `order`, block i is x[i::b] (eq. 7), y_i = D x_i (eq. 8), and y joins the y_i (eq. 9). Where b
does not divide n, x is padded with zeros. Where it does not divide m, only the first m mod b blocks use D's last row.
"""

import numpy as np

from pcs_dask.arrays import Floats, Ints
from pcs_dask.kernels.jit import kernel

CACHED_VALUES = 2**17


def get_matrix_shape(n: int, m: int, blocks: int) -> tuple[int, int]:
    return -(-m // blocks), -(-n // blocks)


def draw_orthonormal_matrix(shape: tuple[int, int], rng: np.random.Generator) -> Floats:
    """Return D with D D^T = I: a Gaussian matrix with its singular values set to 1."""
    left, _, right = np.linalg.svd(rng.standard_normal(shape), full_matrices=False)
    return np.asarray(left @ right, np.float32)


def project(rows: Floats, order: Ints, matrix: Floats, blocks: int, m: int) -> Floats:
    """Return y for each row, shape (len(rows), m)."""
    height, length = matrix.shape
    out = np.empty((len(rows), blocks, height), np.float32)
    few_blocks = blocks < 16 and matrix.size > CACHED_VALUES
    step = max(len(rows) if few_blocks else min(CACHED_VALUES // rows.shape[1], len(rows)), 1)
    buffer = np.zeros((step, length * blocks), np.float32)
    for first in range(0, len(rows), step):
        group, target = rows[first : first + step], out[first : first + step]
        _gather(group, order, buffer)
        by_block = buffer[: len(group)].reshape(len(group), length, blocks).transpose(0, 2, 1)
        if few_blocks:  # One product for all the rows, so that a large D is read once.
            np.matmul(by_block.reshape(-1, length), matrix.T, out=target.reshape(-1, height))
        else:
            np.matmul(by_block, matrix.T, out=target)
    if not (full := m % blocks):
        return out.reshape(len(rows), m)
    return np.hstack([out[:, :full].reshape(len(rows), -1), out[:, full:, :-1].reshape(len(rows), -1)])


@kernel
def _gather(rows: Floats, order: Ints, out: Floats) -> None:
    for i in range(len(rows)):
        row, target = rows[i], out[i]
        for j in range(len(order)):
            target[j] = row[order[j]]
