"""A uniform scalar quantiser with one scale a row, for centred values that are near Gaussian.

A row is its step as a little-endian float32, then its codes, packed from the low bits of each byte up.
Code c stands for centre + (c - (2^bits - 1) / 2) * step.
"""

import numpy as np

from pcs_dask.arrays import Array, Floats
from pcs_dask.kernels.jit import kernel

STEP_IN_DEVIATIONS = {1: 1.596, 2: 0.996, 4: 0.335, 8: 0.031}
"""The steps that give a Gaussian the least squared error (Max 1960)."""

SCALE_BYTES = 4


def row_bytes(dims: int, bits: int) -> int:
    return SCALE_BYTES + -(-dims * bits // 8)


def encode(rows: Floats, centre: Floats, bits: int, step_in_deviations: float) -> Array:
    out = np.empty((len(rows), row_bytes(len(centre), bits)), np.uint8)
    steps = np.empty((len(rows), 1), "<f4")
    _encode(rows, centre, bits, step_in_deviations, steps, out)
    out[:, :SCALE_BYTES] = steps.view(np.uint8)
    return out


def decode(codes: Array, centre: Floats, bits: int) -> Floats:
    shifts = np.arange(0, 8, bits)
    levels = (((np.arange(256)[:, None] >> shifts) & (2**bits - 1)) - (2**bits - 1) / 2).astype(np.float32)
    packed = levels.view(f"V{levels[0].nbytes}").ravel()  # One item for each byte, so that `take` unpacks it whole.
    unpacked = packed.take(codes[:, SCALE_BYTES:], mode="wrap").view(np.float32)
    out = unpacked if unpacked.shape[1] == len(centre) else np.empty((len(codes), len(centre)), np.float32)
    _rescale(unpacked, codes[:, :SCALE_BYTES].copy().view("<f4"), centre, out)
    return out


@kernel
def _encode(rows: Floats, centre: Floats, bits: int, step_in_deviations: float, steps: Floats, out: Array) -> None:
    dims, per_byte, half = len(centre), 8 // bits, np.float32(2 ** (bits - 1))
    codes = np.zeros((out.shape[1] - SCALE_BYTES) * per_byte, np.uint8)
    for i in range(len(rows)):
        row, packed, squares = rows[i], out[i, SCALE_BYTES:], 0.0
        for j in range(dims):
            squares += np.float64(row[j] - centre[j]) ** 2
        steps[i, 0] = step_in_deviations * np.sqrt(squares / dims)
        scale = np.float32(1 / max(steps[i, 0], 1e-30))
        for j in range(dims):
            codes[j] = min(max((row[j] - centre[j]) * scale + half, np.float32(0)), half + half - np.float32(1))
        for j in range(len(packed)):
            byte = 0
            for slot in range(per_byte):
                byte |= codes[j * per_byte + slot] << (slot * bits)
            packed[j] = byte


@kernel
def _rescale(levels: Floats, steps: Floats, centre: Floats, out: Floats) -> None:
    for i in range(len(out)):
        row, target, step = levels[i], out[i], steps[i, 0]
        for j in range(len(centre)):
            target[j] = centre[j] + step * row[j]
