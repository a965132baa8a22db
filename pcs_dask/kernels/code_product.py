"""The product of packed codes with a matrix, without decoding them to float32.

A row of `codes` stands for centre + step * levels, with levels = code - (2^bits - 1) / 2. Twice the levels are small
integers, so they are the left operand of the int16 product as they are.
"""

import numpy as np

from pcs_dask.arrays import Array, Floats
from pcs_dask.kernels import codes
from pcs_dask.kernels.features import int16_product
from pcs_dask.kernels.jit import kernel

LEVEL_GAINS = {1: 1.571, 2: 1.135, 4: 1.012, 8: 1.0}
"""1 / (1 - the quantiser's squared error), for a Gaussian. Without it, products are biased towards the centre's."""


class CodeProduct:
    """Gives unbiased estimates of x W^T, for the rows x that were encoded."""

    def __init__(self, weights: Floats, centre: Floats, bits: int) -> None:
        self._bits, self._dims, self._bias = bits, len(centre), weights @ centre
        self._weights = (weights * LEVEL_GAINS[bits]).astype(np.float32)
        self._packed = None
        if int16_product.IS_SUPPORTED and bits in (2, 4) and self._dims % 4 == 0:
            panels, scales, bias = int16_product.pack_matrix(self._weights, self._bias)
            count = (
                len(weights) + -len(weights) % int16_product.TILE_COLUMNS
            )  # Without the padding for other processors.
            self._packed = int16_product.PackedMatrix(
                panels[: count // int16_product.PANEL_COLUMNS], scales[:count], bias[:count]
            )
            byte_codes = (np.arange(256)[:, None] >> np.arange(0, 8, bits)) & (2**bits - 1)
            # One machine word for each byte value, holding its doubled levels as int16.
            self._table = (2 * byte_codes - (2**bits - 1)).astype(np.int16).view(f"u{16 // bits}").ravel()

    def multiply(self, records: Array) -> Floats:
        """`records` is contiguous, shape (rows, `codes.row_bytes`)."""
        if self._packed is None:
            return codes.decode(records, np.zeros(self._dims, np.float32), self._bits) @ self._weights.T + self._bias
        rows = int16_product.allocate_rows(len(records), self._dims)
        rows.scales[: len(records)] = records[:, : codes.SCALE_BYTES].copy().view("<f4")[:, 0] / 2
        _unpack_levels(records, self._table, rows.values.view(self._table.dtype))
        int16_product.multiply_rows(rows, self._packed, out := int16_product.allocate_product(rows, self._packed))
        return out[: len(records), : len(self._weights)]


@kernel
def _unpack_levels(records: Array, table: Array, out: Array) -> None:
    for i in range(len(records)):
        packed, target = records[i, codes.SCALE_BYTES :], out[i]
        for j in range(len(packed)):
            target[j] = table[packed[j]]
