"""Matrix products in 16-bit fixed point, which x86-64 multiplies at up to twice the rate of float32.

Each row of either operand is scaled to a norm of at most MAX_NORM and rounded. By the Cauchy-Schwarz inequality no
inner product then overflows int32, whatever the data. The relative error of a row of n values is about
sqrt(n / 12) / MAX_NORM, which for n = 768 is float16's 2e-4. The sums are exact on every instruction set.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.cgutils import alloca_once_value, for_range
from numba.core.registry import cpu_target

from pcs_dask.arrays import Array, Floats
from pcs_dask.kernels.jit import define_intrinsic, f32, kernel

MAX_NORM = 46_000
"""sqrt(2^31), less room for the rounding of rows of up to 400,000 values."""
MAX_VALUE = 32_000
PANEL_COLUMNS = 16
ROW_BLOCK_BYTES = 320 * 1024
"""Rows of the left operand that stay in the L2 cache while every panel passes them."""

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
IS_SUPPORTED = "+avx2" in _FEATURES
_LANES = 16 if "+avx512bw" in _FEATURES else 8
_WORDS = ir.VectorType(ir.IntType(32), _LANES)
_PAIRS = ir.VectorType(ir.IntType(16), 2 * _LANES)
_FLOATS = ir.VectorType(ir.FloatType(), _LANES)
TILE_ROWS = 6
TILE_COLUMNS = 64 if _LANES == 16 else 16
"""A tile's sums fill three quarters of the vector registers."""
_VECTOR_OFFSETS = range(0, TILE_COLUMNS, _LANES)
PREFETCH_COLUMNS = 4 if _LANES == 16 else 2
"""Each tile prefetches this many columns of the following tiles, so that memory is read during the arithmetic."""
MAX_TILE_COLUMNS = 64
"""Weights are padded to a whole tile of any instruction set, so that their cached form is portable."""


class PackedMatrix(NamedTuple):
    """The right operand W, shape (columns, depth), of the product X W^T + bias."""

    panels: Array
    """int32, shape (padded columns / 16, depth / 2, 16). A word holds two consecutive int16 values of a column."""
    scales: Floats
    bias: Floats


class QuantisedRows(NamedTuple):
    """The left operand X. Rows are padded to whole tiles, and their values to whole pairs, with zeros."""

    values: Array
    scales: Floats


def allocate_matrix(column_count: int, depth: int, column_multiple: int = TILE_COLUMNS) -> PackedMatrix:
    padded = _round_up(column_count, column_multiple)
    panels = _allocate_aligned((padded // PANEL_COLUMNS, (depth + 1) // 2, PANEL_COLUMNS), np.int32)
    panels.fill(0)
    return PackedMatrix(panels, np.zeros(padded, f32), np.zeros(padded, f32))


def allocate_rows(row_count: int, depth: int) -> QuantisedRows:
    values = np.empty((_round_up(row_count, TILE_ROWS), _round_up(depth, 2)), np.int16)
    values[row_count:] = values[:, depth:] = 0
    return QuantisedRows(values, np.zeros(len(values), f32))


def allocate_product(rows: QuantisedRows, matrix: PackedMatrix) -> Floats:
    return _allocate_aligned((len(rows.scales), len(matrix.scales)), f32)


def pack_matrix(weights: Floats, bias: Floats) -> PackedMatrix:
    column_count, depth = weights.shape
    rows, matrix = allocate_rows(column_count, depth), allocate_matrix(column_count, depth, MAX_TILE_COLUMNS)
    quantise_rows(np.ascontiguousarray(weights, f32), 0, depth, rows)
    interleave_rows(rows, column_count, matrix)
    matrix.bias[: len(bias)] = bias
    return matrix


def multiply(values: Floats, matrix: PackedMatrix) -> Floats:
    """Return values W^T + bias, with the padded columns of `matrix`."""
    rows = allocate_rows(*values.shape)
    quantise_rows(values, 0, values.shape[1], rows)
    multiply_rows(rows, matrix, out := allocate_product(rows, matrix))
    return out[: len(values)]


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _allocate_aligned(shape: tuple[int, ...], dtype: Any) -> Array:
    """Return an array of 4-byte values that starts on a cache line, so that no vector straddles two."""
    words = np.empty((size := math.prod(shape)) + 16, dtype)
    return words[-words.ctypes.data // 4 % 16 :][:size].reshape(shape)


@kernel
def quantise_rows(values: Floats, start: int, depth: int, out: QuantisedRows) -> None:
    """Write round(values[i, start : start + depth] / scale_i) and scale_i to `out`."""
    for i in range(len(values)):
        row, target, squares, bits = values[i, start:], out.values[i], f32(0), np.int32(0)
        for j in range(depth):
            squares += row[j] * row[j]
            bits = max(bits, np.int32(f32(row[j]).view(np.int32) & 0x7FFFFFFF))  # Integer maxima vectorise.
        out.scales[i] = scale = compute_scale(squares, np.int32(bits).view(f32))
        inverse = f32(1) / scale
        for j in range(depth):
            target[j] = np.int32(np.rint(row[j] * inverse))


@kernel
def compute_scale(squared_norm: float, max_magnitude: float) -> float:
    """NaN in `squared_norm` gives NaN, which then reaches the product."""
    return np.maximum(np.sqrt(squared_norm) / f32(MAX_NORM), max_magnitude / f32(MAX_VALUE)) + f32(1e-20)


@kernel
def interleave_rows(rows: QuantisedRows, count: int, out: PackedMatrix) -> None:
    """Make the first `count` rows the columns of `out`."""
    for i in range(count):
        out.scales[i] = rows.scales[i]
        row, panel, column = rows.values[i], out.panels[i // PANEL_COLUMNS], i % PANEL_COLUMNS
        for k in range(len(panel)):
            panel[k, column] = (row[2 * k] & 0xFFFF) | (row[2 * k + 1] << 16)


@kernel
def pack_columns(values: Floats, start: int, count: int, out: PackedMatrix) -> None:
    """Make values[:, start + j] column j of `out`, for each j below `count`."""
    scales, last = out.scales, len(values) - 1
    for j in range(count):
        scales[j] = 0
    for i in range(len(values)):
        row = values[i, start:]
        for j in range(count):
            scales[j] += row[j] * row[j]
    for j in range(count):
        scales[j] = compute_scale(scales[j], np.sqrt(scales[j]))
    for first in range(0, count, PANEL_COLUMNS):
        panel, panel_scales = out.panels[first // PANEL_COLUMNS], scales[first:]
        for k in range(len(panel)):  # A last odd value is repeated, and meets a zero in the left operand.
            low, high = values[2 * k, start + first :], values[min(2 * k + 1, last), start + first :]
            target = panel[k]
            for j in range(min(PANEL_COLUMNS, count - first)):
                inverse = f32(1) / panel_scales[j]
                target[j] = (np.int32(np.rint(low[j] * inverse)) & 0xFFFF) | (
                    np.int32(np.rint(high[j] * inverse)) << 16
                )


@kernel
def multiply_rows(rows: QuantisedRows, matrix: PackedMatrix, out: Floats) -> None:
    """Write X W^T + bias to `out`, which comes from `allocate_product`."""
    (values, row_scales), (panels, scales, bias) = rows, matrix
    block_count = -(-2 * values.size // ROW_BLOCK_BYTES)
    block_rows = -(-len(out) // (block_count * TILE_ROWS)) * TILE_ROWS
    for first in range(0, len(out), block_rows):
        for column in range(0, out.shape[1], TILE_COLUMNS):
            for row in range(first, min(first + block_rows, len(out)), TILE_ROWS):
                upcoming = column + TILE_COLUMNS + min((row - first) // TILE_ROWS * PREFETCH_COLUMNS, TILE_COLUMNS)
                _multiply_tile(values, row_scales, panels, scales, bias, out, row, column, upcoming)


@define_intrinsic
def _multiply_tile(
    _typing: Any,
    rows: Any,
    row_scales: Any,
    panels: Any,
    scales: Any,
    bias: Any,
    out: Any,
    _row: Any,
    _column: Any,
    _upcoming: Any,
) -> Any:
    """Compute out[row : row + TILE_ROWS, column : column + TILE_COLUMNS], with the sums in registers."""

    def generate(*arguments: Any) -> None:
        _TileBuilder(*arguments).emit_tile()

    return types.void(rows, row_scales, panels, scales, bias, out, types.intp, types.intp, types.intp), generate


class _TileBuilder:
    """Emits the LLVM IR of one tile. Every array is addressed in 32-bit words."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self._builder = builder
        self._rows, self._row_scales, self._panels, self._scales, self._bias, self._out = (
            context.make_array(array_type)(context, builder, value)
            for array_type, value in zip(signature.args[:6], arguments, strict=False)
        )
        first_row, self._first_column, self._upcoming_column = arguments[6:]
        # The bound never binds. It hides the rows' fixed distance, so that each address stays in its own register.
        row_count, rows = (
            builder.extract_value(self._out.shape, 0),
            [builder.add(first_row, first_row.type(i)) for i in range(TILE_ROWS)],
        )
        self._row_indices = [builder.select(builder.icmp_signed("<", row, row_count), row, row_count) for row in rows]
        self._pair_count = builder.extract_value(self._panels.shape, 1)
        self._sums = [[alloca_once_value(builder, _WORDS(None)) for _ in _VECTOR_OFFSETS] for _ in range(TILE_ROWS)]

    def emit_tile(self) -> None:
        with for_range(self._builder, self._pair_count) as loop:
            self._emit_prefetch(loop.index)
            self._emit_products(loop.index)
            last_block = self._builder.block
        _disable_unrolling(last_block.terminator)
        self._emit_results()

    def _emit_prefetch(self, pair: Any) -> None:
        int32 = ir.IntType(32)
        address = self._get_address(self._panels, (self._upcoming_column, self._pair_count), (pair, PREFETCH_COLUMNS))
        function_type = ir.FunctionType(ir.VoidType(), [address.type, int32, int32, int32])
        prefetch = self._builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=function_type)
        self._builder.call(prefetch, [address, int32(0), int32(2), int32(1)])  # For reading, into the L2 data cache.

    def _emit_products(self, pair: Any) -> None:
        """Add a0 b0 + a1 b1 of one pair of values to every sum. With VNNI, LLVM makes that one instruction."""
        builder, name = self._builder, "llvm.x86.avx512.pmaddw.d.512" if _LANES == 16 else "llvm.x86.avx2.pmadd.wd"
        multiply_pairs = builder.module.declare_intrinsic(name, fnty=ir.FunctionType(_WORDS, [_PAIRS, _PAIRS]))
        vectors = []
        for offset in _VECTOR_OFFSETS:
            lane = offset % PANEL_COLUMNS
            panel = (self._first_column, self._pair_count), (offset - lane, self._pair_count)
            vectors.append(self._load(_PAIRS, self._panels, *panel, (pair, PANEL_COLUMNS), (lane, 1)))
        for row, sums in zip(self._row_indices, self._sums, strict=True):
            pairs = builder.bitcast(self._broadcast(self._rows, (row, self._pair_count), (pair, 1)), _PAIRS)
            for vector, total in zip(vectors, sums, strict=True):
                builder.store(builder.add(builder.load(total), builder.call(multiply_pairs, [pairs, vector])), total)

    def _emit_results(self) -> None:
        builder, out_width = self._builder, self._builder.extract_value(self._out.shape, 1)
        for row, sums in zip(self._row_indices, self._sums, strict=True):
            row_scale = self._broadcast(self._row_scales, (row, 1))
            for offset, total in zip(_VECTOR_OFFSETS, sums, strict=True):
                column = (self._first_column, 1), (offset, 1)
                scale = builder.fmul(row_scale, self._load(_FLOATS, self._scales, *column))
                values = builder.fmul(builder.sitofp(builder.load(total), _FLOATS), scale)
                values = builder.fadd(values, self._load(_FLOATS, self._bias, *column))
                address = self._get_address(self._out, (row, out_width), *column)
                builder.store(values, builder.bitcast(address, _FLOATS.as_pointer()), align=4)

    def _get_address(self, array: Any, *terms: tuple[Any, Any]) -> Any:
        """Return the address of the word whose index is the sum of the products of `terms`."""
        address = self._builder.bitcast(array.data, ir.FloatType().as_pointer())
        for term in terms:
            factors = (self._pair_count.type(x) if isinstance(x, int) else x for x in term)
            address = self._builder.gep(address, [self._builder.mul(*factors)])
        return address

    def _load(self, value_type: Any, array: Any, *terms: tuple[Any, Any]) -> Any:
        address = self._builder.bitcast(self._get_address(array, *terms), value_type.as_pointer())
        return self._builder.load(address, align=4)

    def _broadcast(self, array: Any, *terms: tuple[Any, Any]) -> Any:
        word = self._load(ir.FloatType(), array, *terms)
        vector = self._builder.insert_element(_FLOATS(ir.Undefined), word, ir.IntType(32)(0))
        return self._builder.shuffle_vector(vector, vector, _WORDS(None))


def _disable_unrolling(back_edge: Any) -> None:
    """An unrolled loop spills the sums to memory, and is a third slower."""
    module = back_edge.module
    option = module.add_metadata(["llvm.loop.unroll.disable"])
    loop = ir.MDValue(module, [], str(len(module.metadata)))
    loop.operands = (loop, option)  # LLVM requires a loop's metadata to start with itself.
    back_edge.set_metadata("llvm.loop", loop)
