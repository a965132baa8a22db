"""Mapping samples of more than 8 bits, signed samples and floats to 8 bits without losing their contrast."""

import numpy as np

from pcs_dask.arrays import Array, Floats

MIN_RANGE_SHARE = 0.25
"""Samples that span less of their nominal range are stretched."""
OUTLIER_SHARE = 0.001
MIN_LEVEL_COUNT = 16
"""An image with fewer distinct values, such as a mask, has no outliers."""
SAMPLED_VALUES = 2**18
NO_DATA_MAGNITUDE = 1e30
"""GIS tools mark missing samples with the lowest float."""


def scale_to_uint8(samples: Array) -> Array:
    """Scale all channels alike. NaN and other missing samples become 0."""
    with np.errstate(all="ignore"):
        values = samples.astype(np.result_type(samples.dtype, np.float32))
        values[~(np.abs(values) < NO_DATA_MAGNITUDE)] = np.nan
        low, high = float(np.fmin.reduce(values, axis=None)), float(np.fmax.reduce(values, axis=None))
        if np.isnan(low):
            return np.zeros(samples.shape, np.uint8)
        is_float = samples.dtype.kind == "f"
        white = 1.0 if is_float and high <= 1 else 2.0 ** max(int(max(high, 0)).bit_length(), 8)
        black_point, white_point = _exclude_outliers(values, low, high)
        if low < high and (low < 0 or white_point - black_point < MIN_RANGE_SHARE * white):
            values -= black_point
            values /= (white_point - black_point) / 255
        else:
            values *= 255 if white == 1 else 256 / white
            values = values if is_float else np.floor(values, out=values)  # For integers, this is a bit shift.
        return np.asarray(np.rint(np.nan_to_num(values, copy=False).clip(0, 255)), np.uint8)


def _exclude_outliers(values: Floats, low: float, high: float) -> tuple[float, float]:
    """Return the range without hot pixels and no-data values, where those would leave the others little contrast."""
    sample = values.ravel()[:: values.size // SAMPLED_VALUES | 1]
    interior = sample[(sample > low) & (sample < high)]
    if len(np.unique(interior)) < MIN_LEVEL_COUNT:
        return low, high
    lower, upper = np.quantile(interior, [OUTLIER_SHARE, 1 - OUTLIER_SHARE]).tolist()
    return (lower, upper) if 0 < upper - lower < MIN_RANGE_SHARE * (high - low) else (low, high)
