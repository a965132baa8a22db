"""Local colour, to go beside each SIFT descriptor."""

import numpy as np

from pcs_dask.arrays import Floats, Ints
from pcs_dask.kernels.features.sift import Grid
from pcs_dask.kernels.jit import kernel

COLOUR_DIMS = 12

OPPONENTS = np.array([[1 / 3, 1 / 3, 1 / 3], [1, -1, 0], [0.5, 0.5, -1]], np.float32)
"""From RGB to brightness, red against green, and yellow against blue."""


@kernel
def compute_integral_image(rgb: Floats) -> Floats:
    """Return the sums over every top-left rectangle, shape (height + 1, width + 1, 3)."""
    height, width, _ = rgb.shape
    sums = np.zeros((height + 1, width + 1, 3))
    for y in range(height):
        red = green = blue = 0.0
        for x in range(width):
            red, green, blue = red + rgb[y, x, 0], green + rgb[y, x, 1], blue + rgb[y, x, 2]
            sums[y + 1, x + 1, 0] = sums[y, x + 1, 0] + red
            sums[y + 1, x + 1, 1] = sums[y, x + 1, 1] + green
            sums[y + 1, x + 1, 2] = sums[y, x + 1, 2] + blue
    return sums


def compute_quadrant_colours(integral: Floats, grid: Grid, weights: Floats) -> Floats:
    """Return each frame's mean opponent colours in its four quadrants, shape (frames, COLOUR_DIMS)."""
    side = 3 * grid.bin_size // 2
    out = np.empty((grid.frames, COLOUR_DIMS), np.float32)
    _compute_quadrant_colours(integral, grid.tops, grid.lefts, side, OPPONENTS * weights[:, None] / side**2, out)
    return out


@kernel
def _compute_quadrant_colours(sums: Floats, tops: Ints, lefts: Ints, side: int, matrix: Floats, out: Floats) -> None:
    rgb = np.empty(3, np.float32)
    for i, top in enumerate(tops):
        for j, left in enumerate(lefts):
            for quadrant in range(4):
                y, x = top + side * (quadrant // 2), left + side * (quadrant % 2)
                for c in range(3):
                    rgb[c] = sums[y + side, x + side, c] - sums[y, x + side, c] - sums[y + side, x, c] + sums[y, x, c]
                for c in range(3):
                    value = matrix[c, 0] * rgb[0] + matrix[c, 1] * rgb[1] + matrix[c, 2] * rgb[2]
                    out[i * len(lefts) + j, 3 * quadrant + c] = value
