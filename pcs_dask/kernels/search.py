"""The cosine between a query and packed codes, without decoding them.

A row of codes stands for x = centre + step * levels (see `codes`). For a unit query q,

    cosine = (q.centre + step q.levels) / sqrt(|centre|^2 + 2 step centre.levels + step^2 |levels|^2).

The three sums over the levels are computed in integers, with q and the centre rounded to 16 bits. By the Cauchy-Schwarz
inequality, rounding moves a sum by at most |rounding error| |levels|, which gives an upper bound on each row's cosine.
A search decodes only the rows whose bound reaches its K-th best cosine, so its result is exact.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from pcs_dask.arrays import Array, Floats
from pcs_dask.kernels.codes import SCALE_BYTES, row_bytes
from pcs_dask.kernels.jit import define_intrinsic, kernel

BLOCK_BYTES = 32
BLOCK_WORDS = BLOCK_BYTES // 2
MAX_SUM = 2**31 - 1
RELATIVE_SLACK = 2e-6
"""Covers the float32 rounding of the bound, and of a decoded row."""
TILE_ROWS = 512


class RoundedVector(NamedTuple):
    """vector.levels is within `error` |levels| of `scale` (words.codes - `offset`)."""

    words: Array
    """int16, shape (blocks, codes in a 16-bit word, BLOCK_WORDS): each value lies where its code does."""
    scale: float
    offset: float
    error: float


class PackedQuery(NamedTuple):
    query: RoundedVector
    centre: RoundedVector
    masks: Array
    """2^bits - 1 for each code, and 0 for the step, for padding, and for bytes that an earlier block holds."""
    max_squares: float
    """|levels|^2 if every code is 0."""
    query_dot_centre: float
    centre_squares: float


def compute_cosines(rows: Floats, unit_query: Floats) -> Floats:
    """Return each row's cosine to the query, in float64; 0 for a row of zeros."""
    cosines = np.empty(len(rows))
    _compute_cosines(rows, unit_query, cosines)
    return cosines


def pack_query(unit_query: Floats, centre: Floats, bits: int) -> PackedQuery | None:
    """Return None for rows that are shorter than a block, or so long that a sum would overflow."""
    dims, max_code = len(centre), 2**bits - 1
    if row_bytes(dims, bits) < BLOCK_BYTES or dims * max_code**2 // 4 > MAX_SUM:
        return None
    columns, centre = _get_code_columns(dims, bits), centre.astype(np.float64)
    return PackedQuery(
        _round_vector(unit_query.astype(np.float64), columns, max_code),
        _round_vector(centre, columns, max_code),
        np.where(columns >= 0, max_code, 0).astype(np.int16),
        dims * max_code**2 / 4,
        float(unit_query @ centre),
        float(centre @ centre),
    )


def bound_cosines(codes: Array, query: PackedQuery) -> Floats:
    """Return an upper bound on the cosine of each row of codes; typically within 1e-4 of it."""
    bounds = np.empty(len(codes), np.float32)
    # The length of a tuple is a compile-time constant, so each combination is unrolled separately.
    slots, vector_count = (0,) * query.masks.shape[1], 2 if query.centre_squares else 1
    _bound_cosines(
        np.ascontiguousarray(codes), query, (query.query.words, query.centre.words)[:vector_count], slots, bounds
    )
    return bounds


def _get_code_columns(dims: int, bits: int) -> Array:
    """Return the column of the code at each (block, slot, word), or -1. The last block ends where the row does."""
    size = row_bytes(dims, bits)
    starts = np.arange(0, size, BLOCK_BYTES)[:, None, None]
    bit_offsets = (
        8 * starts.clip(max=size - BLOCK_BYTES) + np.arange(0, 16, bits)[:, None] + 16 * np.arange(BLOCK_WORDS)
    )
    columns = (bit_offsets - 8 * SCALE_BYTES) // bits
    return np.where((bit_offsets >= 8 * starts) & (columns >= 0) & (columns < dims), columns, -1)


def _round_vector(vector: Floats, columns: Array, max_code: int) -> RoundedVector:
    magnitudes = np.abs(vector)
    scale = max(magnitudes.max() / 32_767, magnitudes.sum() / (MAX_SUM / max_code - len(vector)), 1e-300)
    rounded = np.rint(vector / scale)
    words = np.append(rounded, 0)[columns].astype(np.int16)
    return RoundedVector(
        words, float(scale), float(rounded.sum() * max_code / 2), float(np.linalg.norm(vector - scale * rounded))
    )


@kernel
def _compute_cosines(rows: Floats, unit_query: Floats, out: Floats) -> None:
    for i in range(len(rows)):
        row, product, squares = rows[i], 0.0, 0.0
        for j in range(len(unit_query)):
            product += np.float64(row[j]) * unit_query[j]
            squares += np.float64(row[j]) ** 2
        out[i] = product / np.sqrt(squares) if squares else 0.0


@kernel
def _bound_cosines(codes: Array, packed: PackedQuery, vectors: tuple[Array, ...], slots: Any, out: Floats) -> None:
    steps, sums = np.empty(TILE_ROWS, np.float32), np.zeros((3, TILE_ROWS), np.int32)
    query, centre, masks = packed.query, packed.centre, packed.masks
    for first in range(0, len(codes), TILE_ROWS):
        bounds = out[first : first + TILE_ROWS]
        for i in range(len(bounds)):
            steps[i], totals = _sum_row(codes, first + i, masks, vectors, slots)
            for k in range(len(totals)):
                sums[k, i] = totals[k]
        for i in range(len(bounds)):  # A separate loop, so that it is vectorised.
            step = np.float64(steps[i])
            residual_squares = step * step * (packed.max_squares - sums[0, i])
            residual_norm = np.sqrt(residual_squares)
            product = packed.query_dot_centre + step * query.scale * (sums[1, i] - query.offset)
            product += residual_norm * query.error
            squares = packed.centre_squares + residual_squares
            error = 2 * residual_norm * centre.error + RELATIVE_SLACK * squares
            squares += 2 * step * centre.scale * (sums[2, i] - centre.offset)
            squares += -error if product > 0 else error
            bounds[i] = product / np.sqrt(squares) + RELATIVE_SLACK if squares > error else 2.0


@define_intrinsic
def _sum_row(_typing: Any, codes: Any, _row: Any, masks: Any, vectors: Any, slots: Any) -> Any:
    """Return a row's step, and (sum c (max_code - c), then sum c v for each of `vectors`) over its codes c."""
    int32, words_type = ir.IntType(32), ir.VectorType(ir.IntType(16), BLOCK_WORDS)
    sums_type, totals_type = ir.VectorType(int32, BLOCK_WORDS // 2), types.UniTuple(types.int32, 1 + len(vectors))

    def multiply_pairs(builder: Any, left: Any, right: Any) -> Any:
        """LLVM selects one pmaddwd for this on x86, and widening multiplications elsewhere."""
        wide = ir.VectorType(int32, BLOCK_WORDS)
        products = builder.mul(builder.sext(left, wide), builder.sext(right, wide), flags=["nsw"])
        halves = (sums_type(list(range(start, BLOCK_WORDS, 2))) for start in (0, 1))
        return builder.add(*(builder.shuffle_vector(products, products, half) for half in halves))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def constant(value: int) -> Any:
            return context.get_constant(types.intp, value)

        matrix = context.make_array(codes)(context, builder, arguments[0])
        tables = [
            context.make_array(masks)(context, builder, table)
            for table in (arguments[2], *cgutils.unpack_tuple(builder, arguments[3]))
        ]
        size = builder.extract_value(matrix.shape, 1)
        row = builder.gep(matrix.data, [builder.mul(arguments[1], size)])
        last_start = builder.sub(size, constant(BLOCK_BYTES))
        accumulators = [cgutils.alloca_once_value(builder, sums_type(None)) for _ in tables]
        with cgutils.for_range(builder, builder.extract_value(tables[0].shape, 0)) as loop:
            start = builder.mul(loop.index, constant(BLOCK_BYTES))
            start = builder.select(builder.icmp_signed("<", start, last_start), start, last_start)
            words = builder.load(builder.gep(row, [start]), typ=words_type, align=1)
            for slot in range(len(slots)):
                index = builder.add(
                    builder.mul(loop.index, constant(len(slots) * BLOCK_WORDS)), constant(slot * BLOCK_WORDS)
                )
                mask, *weights = (builder.load(builder.gep(t.data, [index]), typ=words_type, align=2) for t in tables)
                values = builder.and_(builder.lshr(words, words_type([slot * 16 // len(slots)] * BLOCK_WORDS)), mask)
                for total, factor in zip(accumulators, (builder.xor(values, mask), *weights), strict=True):
                    builder.store(builder.add(builder.load(total), multiply_pairs(builder, values, factor)), total)
        add_lanes = builder.module.declare_intrinsic(
            f"llvm.vector.reduce.add.v{sums_type.count}i32", fnty=ir.FunctionType(int32, [sums_type])
        )
        totals = context.make_tuple(
            builder, totals_type, [builder.call(add_lanes, [builder.load(a)]) for a in accumulators]
        )
        step = builder.load(row, typ=ir.FloatType(), align=1)
        return context.make_tuple(builder, signature.return_type, [step, totals])

    return types.Tuple((types.float32, totals_type))(codes, types.intp, masks, vectors, slots), generate
