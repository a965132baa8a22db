"""Dense SIFT with a flat window, as in VLFeat's PHOW (Bosch et al. 2007; Vedaldi and Fulkerson 2010).

A descriptor is 4 x 4 spatial bins of 8 orientations, at index t + 8x + 32y.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from pcs_dask.arrays import Floats, Ints
from pcs_dask.kernels.jit import copy8, f32, kernel

ORIENTATIONS = 8
BINS = 4
SIFT_DIMS = BINS * BINS * ORIENTATIONS


@dataclass(frozen=True)
class Grid:
    """The frames of one scale, in row-major order, with the pooled gradients that they sample."""

    bin_size: int
    tops: Ints
    lefts: Ints
    pooled: Floats
    """Shape (sampled rows, sampled columns * ORIENTATIONS)."""
    bin_rows: Ints
    """Shape (len(tops), BINS): where in `pooled` each frame row finds its bins."""
    bin_columns: Ints

    @property
    def frames(self) -> int:
        return len(self.tops) * len(self.lefts)


def pool_gradients(smooth: Floats, bin_size: int, step: int, start: int) -> Grid:
    """Pool an image's oriented gradients, only at the pixels where some frame has a bin."""
    tops, lefts = (np.arange(start, side - (BINS - 1) * bin_size, step) for side in smooth.shape)
    rows, bin_rows = _get_sampled_pixels(tops, bin_size)
    columns, bin_columns = _get_sampled_pixels(lefts, bin_size)
    pooled = np.empty((len(rows), len(columns) * ORIENTATIONS), f32)
    if pooled.size:
        _pool(smooth, bin_size, rows, columns, pooled)
    return Grid(bin_size, tops, lefts, pooled, bin_rows, bin_columns)


def describe(
    grid: Grid, frames: Ints, window: float, min_contrast: float, root: bool, keep_flat: bool, out: Floats
) -> Ints:
    """Write the descriptors of `frames` to the top left of `out`, and return the frames written.

    A flat frame gives zeros if `keep_flat`, and is left out otherwise.
    """
    min_mass = min_contrast * ((BINS - 1) * grid.bin_size + 1) ** 2
    kept = np.empty_like(frames)
    weights = _get_window_weights(grid.bin_size, window)
    bins = grid.pooled, grid.bin_rows, grid.bin_columns
    return kept[: _describe(*bins, weights, frames, min_mass, root, keep_flat, out, kept)]


def smooth(grey: Floats, sigma: float) -> Floats:
    """Blur with a Gaussian cut at three deviations, edges replicated."""
    radius = int(np.ceil(3 * sigma))
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return _convolve(np.ascontiguousarray(grey, f32), (taps / taps.sum()).astype(f32))


def _get_sampled_pixels(starts: Ints, bin_size: int) -> tuple[Ints, Ints]:
    pixels, where = np.unique(starts[:, None] + bin_size * np.arange(BINS), return_inverse=True)
    return pixels, where.reshape(-1, BINS)


@cache
def _get_window_weights(bin_size: int, window: float) -> Floats:
    """Weigh each value by its bin's mean of a Gaussian `window` bins wide, shape (SIFT_DIMS,)."""
    offsets = np.arange(1 - bin_size, bin_size) / bin_size - (np.arange(BINS)[:, None] - (BINS - 1) / 2)
    means = np.exp(-0.5 * (offsets / window) ** 2).mean(axis=1)
    return np.repeat(np.outer(means, means).ravel(), ORIENTATIONS).astype(f32)


@kernel
def _convolve(image: Floats, taps: Floats) -> Floats:
    height, width = image.shape
    radius = len(taps) // 2
    out = np.zeros((height, width), f32)
    padded = np.empty(width + 2 * radius, f32)
    inner = padded[radius : radius + width]
    for y in range(height):
        inner[:] = 0
        for t in range(len(taps)):
            _add_scaled(inner, taps[t], image[min(max(y + t - radius, 0), height - 1)])
        padded[:radius] = inner[0]
        padded[radius + width :] = inner[-1]
        for t in range(len(taps)):
            _add_scaled(out[y], taps[t], padded[t:])
    return out


@kernel
def _add_scaled(total: Floats, weight: float, values: Floats) -> None:
    for i in range(len(total)):
        total[i] += weight * values[i]


@kernel
def _pool(image: Floats, size: int, rows: Ints, columns: Ints, pooled: Floats) -> None:
    """Filter the orientation planes with a triangle of half-width `size` and peak 1.

    The planes live in a ring of 2 * size rows, which stays in cache.
    """
    height, width = image.shape
    span = width * ORIENTATIONS
    margin = size * ORIENTATIONS
    ring = np.empty((2 * size, span), f32)
    scratch = np.empty((2, width), f32)
    padded = np.empty(span + 2 * margin, f32)
    filtered = np.empty(span, f32)
    line = padded[margin : margin + span]
    ready = max(rows[0] - size + 1, 0)
    for r, y in enumerate(rows):
        while ready < min(y + size, height):
            _write_orientation_row(image, ready, scratch[0], scratch[1], ring[ready % len(ring)])
            ready += 1
        middle = ring[y % len(ring)]
        for i in range(span):
            line[i] = middle[i]
        for t in range(1, size):
            above, below = ring[max(y - t, 0) % len(ring)], ring[min(y + t, height - 1) % len(ring)]
            _add_pair(line, f32(1 - t / size), above, below)
        for i in range(margin):
            padded[i] = line[i % ORIENTATIONS]
            padded[margin + span + i] = line[span - ORIENTATIONS + i % ORIENTATIONS]
        _pool_columns(padded, size, columns, filtered, pooled[r])


@kernel
def _pool_columns(padded: Floats, size: int, columns: Ints, scratch: Floats, out: Floats) -> None:
    """Filter along a line that is padded by `size` pixels, and keep the sampled columns."""
    centre = padded[size * ORIENTATIONS :]
    for i in range(len(scratch)):
        scratch[i] = centre[i]
    for t in range(1, size):
        _add_pair(scratch, f32(1 - t / size), padded[(size - t) * ORIENTATIONS :], padded[(size + t) * ORIENTATIONS :])
    for c, x in enumerate(columns):
        copy8(scratch, x, out, c)


@kernel
def _add_pair(total: Floats, weight: float, first: Floats, second: Floats) -> None:
    for i in range(len(total)):
        total[i] += weight * (first[i] + second[i])


@kernel
def _write_orientation_row(image: Floats, y: int, magnitude: Floats, angle: Floats, out: Floats) -> None:
    """Split each gradient of row y linearly between its two nearest orientations."""
    height, width = image.shape
    row, above, below = image[y], image[max(y - 1, 0)], image[min(y + 1, height - 1)]
    y_scale = f32(0.5) if 0 < y < height - 1 else f32(1)
    right, inner = row[2:], angle[1:]
    for x in range(width - 2):
        inner[x] = f32(0.5) * (right[x] - row[x])
    angle[0], angle[-1] = row[1] - row[0], row[-1] - row[-2]
    for x in range(width):
        gx, gy = angle[x], y_scale * (below[x] - above[x])
        magnitude[x] = np.sqrt(gx * gx + gy * gy)
        angle[x] = _compute_angle_eighths(gx, gy)
    for x in range(width):
        for t in range(ORIENTATIONS):
            distance = abs(angle[x] - f32(t))
            share = f32(1) - min(distance, f32(ORIENTATIONS) - distance)
            out[x * ORIENTATIONS + t] = magnitude[x] * max(share, f32(0))


@kernel
def _compute_angle_eighths(gx: float, gy: float) -> float:
    """Return atan2(gy, gx) in [0, 8], within 0.007 rad.

    This is the cubic that VLFeat's descriptors are defined by. An exact angle would move their Fisher vectors to a
    cosine of 0.997.
    """
    ax, ay = abs(gx), abs(gy) + f32(2**-23)
    ratio = (ax - ay) / (ax + ay)
    angle = f32(1) + f32(4 / np.pi) * ratio * (f32(0.1821) * ratio * ratio - f32(0.9675))
    angle = f32(4) - angle if gx < 0 else angle
    return f32(8) - angle if gy < 0 else angle


@kernel
def _describe(
    pooled: Floats,
    bin_rows: Ints,
    bin_columns: Ints,
    weights: Floats,
    frames: Ints,
    min_mass: float,
    root: bool,
    keep_flat: bool,
    out: Floats,
    kept: Ints,
) -> int:
    count = 0
    for frame in frames:
        row, column = divmod(frame, len(bin_columns))
        values = out[count]
        for y in range(BINS):
            source = pooled[bin_rows[row, y]]
            for x in range(BINS):
                copy8(source, bin_columns[column, x], values, y * BINS + x)
        kept[count] = frame
        count += _normalise(values, weights, min_mass, root) or keep_flat
    return count


@kernel
def _normalise(values: Floats, weights: Floats, min_mass: float, root: bool) -> bool:
    """Window, normalise, clamp at 0.2 and normalise again (L1 and square root for RootSIFT). False if flat."""
    mass = energy = f32(0)
    for i in range(SIFT_DIMS):
        values[i] *= weights[i]
        mass += values[i]
        energy += values[i] * values[i]
    if mass <= min_mass:
        values[:SIFT_DIMS] = 0
        return False
    ceiling = f32(0.2) * np.sqrt(energy)
    mass = energy = f32(0)
    for i in range(SIFT_DIMS):
        values[i] = min(values[i], ceiling)
        mass += values[i]
        energy += values[i] * values[i]
    if root:
        scale = f32(1) / mass
        for i in range(SIFT_DIMS):
            values[i] = np.sqrt(values[i] * scale)
    else:
        scale = f32(1) / np.sqrt(energy)
        for i in range(SIFT_DIMS):
            values[i] *= scale
    return True
