"""The one way that hot loops are compiled, and the vector operations that numba lacks."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

f32: Any = np.float32
"""Keeps a scalar, and so the loop around it, in single precision."""

LANES = 64
"""Values that `lanes_max` and `lanes_above` take at once. LLVM splits them to suit the processor."""


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile `function`. Sums may be reordered, but NaN and infinity keep their meaning."""
    flags = {"reassoc", "contract", "arcp", "nsz"}
    # Without inlining, a kernel from the cache may call another copy of a helper than a fresh one, and round otherwise.
    compile_lazily = partial(numba.njit, nogil=True, fastmath=flags, error_model="numpy", forceinline=True)
    try:
        return cast(F, compile_lazily(cache=True)(function))
    except RuntimeError:  # Neither NUMBA_CACHE_DIR, the package nor the home directory is writable.
        return cast(F, compile_lazily()(function))


def define_intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """numba supplies the first argument, so callers see another signature than the definition's."""
    return cast(Callable[..., Any], intrinsic(definition))


def _load_lanes(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    vector = ir.VectorType(ir.FloatType(), LANES)
    return builder.load(builder.gep(data, [arguments[1]]), typ=vector, align=4)


@define_intrinsic
def lanes_max(_typing: Any, values: Any, _start: Any) -> Any:
    """Return max(values[start : start + LANES]) for a contiguous float32 array without NaN."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes = _load_lanes(context, builder, signature, arguments)
        kind = ir.FunctionType(ir.FloatType(), [lanes.type])
        reduce = builder.module.declare_intrinsic(f"llvm.vector.reduce.fmax.v{LANES}f32", fnty=kind)
        return builder.call(reduce, [lanes], fastmath=("nnan",))

    return types.float32(values, types.intp), generate


@define_intrinsic
def lanes_above(_typing: Any, values: Any, _start: Any, _limit: Any) -> Any:
    """Return a word whose bit i says whether values[start + i] > limit."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes = _load_lanes(context, builder, signature, arguments)
        first = builder.insert_element(lanes, arguments[2], ir.IntType(32)(0))
        limits = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))
        return builder.bitcast(builder.fcmp_ordered(">", lanes, limits), ir.IntType(LANES))

    return types.uint64(values, types.intp, types.float32), generate


@define_intrinsic
def lowest_bit(_typing: Any, _word: Any) -> Any:
    """Return the position of the lowest set bit of a word that is not zero."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(1))

    return types.intp(types.uint64), generate


@define_intrinsic
def copy8(_typing: Any, source: Any, _i: Any, target: Any, _j: Any) -> Any:
    """Copy the i-th group of eight values in one contiguous float32 array to the j-th group of another."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def group(position: int) -> Any:
            data = context.make_array(signature.args[position])(context, builder, arguments[position]).data
            start = builder.mul(arguments[position + 1], context.get_constant(types.intp, 8))
            return builder.bitcast(builder.gep(data, [start]), ir.VectorType(ir.FloatType(), 8).as_pointer())

        builder.store(builder.load(group(0), align=4), group(2), align=4)

    return types.void(source, types.intp, target, types.intp), generate
