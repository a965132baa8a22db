"""Principal axes, a random rotation, and the product with a large matrix that is stored as int8."""

import numpy as np
import scipy.linalg

from pcs_dask.arrays import Array, Floats
from pcs_dask.kernels.jit import f32, kernel

MIN_EIGENVALUE_RATIO = 1e-6
"""Relative to the largest eigenvalue. Below it, an eigenvector of a float32 matrix is rounding noise."""
TILE_ROWS, TILE_OUTPUTS, TILE_COLUMNS = 3, 4, 2048


def find_leading_eigenpairs(matrix: Floats, max_count: int) -> tuple[Floats, Floats]:
    """Return a symmetric matrix's largest eigenvalues, descending, and the eigenvectors as rows. It is overwritten."""
    values, vectors = scipy.linalg.eigh(matrix.T, overwrite_a=True, check_finite=False, driver="evd")
    values, vectors = values[: -max_count - 1 : -1], vectors.T[: -max_count - 1 : -1]
    largest = np.take_along_axis(vectors, np.abs(vectors).argmax(axis=1, keepdims=True), axis=1)
    return values, vectors * np.sign(largest)  # LAPACK builds differ in the signs.


def rotate_randomly(axes: Floats, dims: int, rng: np.random.Generator) -> Floats:
    """Return Q axes, shape (dims, width), for a random Q with orthonormal columns, which equalises the variances."""
    gaussian = rng.standard_normal((len(axes), dims), np.float32).T
    return scipy.linalg.qr(gaussian, overwrite_a=True, mode="economic", check_finite=False)[0] @ axes


def quantise_columns(matrix: Floats) -> tuple[Array, Floats]:
    """Return int8 values and a scale for each column. A rotated column is Gaussian, so the error is under 1%."""
    scales = np.maximum(np.abs(matrix).max(axis=0), f32(1e-30)) / f32(127)
    return np.rint(matrix / scales).astype(np.int8), scales


def multiply_transposed(rows: Floats, matrix: Array) -> Floats:
    """Return rows matrix^T, for a float32 or an int8 matrix."""
    if matrix.dtype != np.int8:
        return rows @ matrix.T
    out = np.zeros((len(rows), len(matrix)), np.float32)
    _add_int8_product(np.ascontiguousarray(rows), matrix, out)
    return out


@kernel
def _add_int8_product(rows: Floats, matrix: Array, out: Floats) -> None:
    """Wide rows come a few at a time, so a float32 copy of the matrix for BLAS would cost more than the product."""
    last_row, last_output = len(rows) - 1, len(matrix) - 1
    for start in range(0, rows.shape[1], TILE_COLUMNS):
        stop = start + TILE_COLUMNS
        for k in range(0, len(matrix), TILE_OUTPUTS):
            a, b = matrix[k, start:stop], matrix[min(k + 1, last_output), start:stop]
            c, d = matrix[min(k + 2, last_output), start:stop], matrix[min(k + 3, last_output), start:stop]
            for i in range(0, len(rows), TILE_ROWS):
                x, y = rows[i, start:stop], rows[min(i + 1, last_row), start:stop]
                sums = _multiply_tile(x, y, rows[min(i + 2, last_row), start:stop], a, b, c, d)
                for row in range(min(TILE_ROWS, len(rows) - i)):
                    for output in range(min(TILE_OUTPUTS, len(matrix) - k)):
                        out[i + row, k + output] += sums[TILE_OUTPUTS * row + output]


@kernel
def _multiply_tile(x: Floats, y: Floats, z: Floats, a: Array, b: Array, c: Array, d: Array) -> tuple[float, ...]:
    xa = xb = xc = xd = ya = yb = yc = yd = za = zb = zc = zd = f32(0)
    for j in range(len(x)):
        aj, bj, cj, dj = f32(a[j]), f32(b[j]), f32(c[j]), f32(d[j])
        xa, xb, xc, xd = xa + x[j] * aj, xb + x[j] * bj, xc + x[j] * cj, xd + x[j] * dj
        ya, yb, yc, yd = ya + y[j] * aj, yb + y[j] * bj, yc + y[j] * cj, yd + y[j] * dj
        za, zb, zc, zd = za + z[j] * aj, zb + z[j] * bj, zc + z[j] * cj, zd + z[j] * dj
    return xa, xb, xc, xd, ya, yb, yc, yd, za, zb, zc, zd
