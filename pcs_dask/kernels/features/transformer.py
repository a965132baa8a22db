"""A transformer's operations other than its linear layers, on float32 rows of tokens."""

from __future__ import annotations

from typing import Any

import numpy as np

from pcs_dask.arrays import Floats
from pcs_dask.kernels.features.int16_product import (
    PackedMatrix,
    QuantisedRows,
    allocate_matrix,
    allocate_product,
    allocate_rows,
    compute_scale,
    interleave_rows,
    multiply_rows,
    pack_columns,
    quantise_rows,
)
from pcs_dask.kernels.jit import f32, kernel

SIGMOID_COEFFICIENTS = {
    "gelu": (1.59565838, 7.29314122e-2, -2.45939185e-4, -6.19076758e-5, 2.28184252e-6),
    "gelu_pytorch_tanh": (1.59576912, 7.13548163e-2, 0.0, 0.0, 0.0),
    "silu": (1.0, 0.0, 0.0, 0.0, 0.0),
}
"""Each activation is x sigmoid(x p(x^2)); these are p's coefficients. Those of "gelu" are a fit, within 4e-6."""


@kernel
def _compute_exp(x: float) -> float:
    """Return e^x to a relative error of 1e-5, as 2^n times a polynomial. Unlike libm's, it vectorises."""
    power = min(max(x * f32(1.44269504), f32(-100)), f32(100))
    whole = np.rint(power)
    t = power - whole
    tail = f32(0.0555074285) + t * (f32(0.00967549814) + t * f32(0.00132670091))
    fraction = f32(1.00000007) + t * (f32(0.693146949) + t * (f32(0.240221210) + t * tail))
    return fraction * np.int32((np.int32(whole) + 127) << 23).view(f32)


@kernel
def activate_rows(rows: Floats, coefficients: tuple[np.float32, ...]) -> None:
    """Apply an activation of SIGMOID_COEFFICIENTS, given as float32, in place."""
    c0, c1, c2, c3, c4 = coefficients
    for i in range(len(rows)):
        row = rows[i]
        for j in range(len(row)):
            x = row[j]
            s = min(x * x, f32(36))
            row[j] = x / (f32(1) + _compute_exp(-x * (c0 + s * (c1 + s * (c2 + s * (c3 + s * c4))))))


@kernel
def normalise_rows(rows: Floats, gain: Floats, offset: Floats, epsilon: float, out: Floats) -> None:
    """Layer normalisation: gain (x - mean) / sqrt(variance + epsilon) + offset."""
    width = rows.shape[1]
    for i in range(len(rows)):
        row, target, mean, squares = rows[i], out[i], f32(0), f32(0)
        for j in range(width):
            mean += row[j]
        mean /= f32(width)
        for j in range(width):
            squares += (row[j] - mean) * (row[j] - mean)
        scale = f32(1 / np.sqrt(squares / width + epsilon))
        for j in range(width):
            target[j] = (row[j] - mean) * scale * gain[j] + offset[j]


@kernel
def _exponentiate_logits(logits: Floats) -> tuple[float, float]:
    """Replace `logits` with exp(logits - max), the softmax's numerators. Return their sum and squared norm."""
    top = np.int32(-(2**31))
    for j in range(len(logits)):  # Integer maxima vectorise.
        top = max(top, _order_bits(f32(logits[j]).view(np.int32)))
    maximum, total, squares = np.int32(_order_bits(top)).view(f32), f32(0), f32(0)
    for j in range(len(logits)):
        logits[j] = value = _compute_exp(logits[j] - maximum)
        total += value
        squares += value * value
    return total, squares


@kernel
def _order_bits(bits: Any) -> Any:
    """Map a float's bits to an int32 of the same rank. The map is its own inverse."""
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@kernel
def apply_softmax(rows: Floats) -> None:
    for i in range(len(rows)):
        row = rows[i]
        inverse = f32(1) / _exponentiate_logits(row)[0]
        for j in range(len(row)):
            row[j] *= inverse


def attend_int16(tokens: Floats, head_count: int, out: Floats) -> None:
    """Write softmax(Q K^T) V for each head to `out`. A row of `tokens` is [Q, K, V], head by head."""
    count, depth = len(out), out.shape[1] // head_count
    queries, weights = allocate_rows(count, depth), allocate_rows(count, count)
    keys, values = allocate_matrix(count, depth), allocate_matrix(depth, count)
    keys.bias[count:] = -1e30  # The padding gets no weight.
    logits, mixed = allocate_product(queries, keys), allocate_product(weights, values)
    _attend_heads(tokens, depth, queries, keys, logits, weights, values, mixed, out)


@kernel
def _attend_heads(
    tokens: Floats,
    depth: int,
    queries: QuantisedRows,
    keys: PackedMatrix,
    logits: Floats,
    weights: QuantisedRows,
    values: PackedMatrix,
    mixed: Floats,
    out: Floats,
) -> None:
    count, width = out.shape
    for start in range(0, width, depth):
        quantise_rows(tokens, width + start, depth, queries)  # The keys, in the queries' buffer.
        interleave_rows(queries, count, keys)
        quantise_rows(tokens, start, depth, queries)
        multiply_rows(queries, keys, logits)
        for i in range(count):
            row, target = logits[i], weights.values[i]
            total, squares = _exponentiate_logits(row)
            scale = compute_scale(squares, f32(1))
            weights.scales[i], inverse = scale / total, f32(1) / scale
            for j in range(count):
                target[j] = np.int32(row[j] * inverse + f32(0.5))
        pack_columns(tokens, 2 * width + start, depth, values)
        multiply_rows(weights, values, mixed)
        for i in range(count):
            source, destination = mixed[i], out[i, start:]
            for j in range(depth):
                destination[j] = source[j]
