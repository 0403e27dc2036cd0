"""Sums and bit counts in explicit instructions, which LLVM lowers for any processor.

Numba vectorises only long innermost loops, and keeps their totals in memory.
"""

from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from torchstein._compiled.lanes import LANES

# States whose logits are added in one instruction.
CHUNK = 8

# Numba's annotations ask callers for the first argument, which it supplies itself.
intrinsic: Any = extending.intrinsic


def _pointer(context: Any, builder: Any, kind: Any, array: Any, index: Any, width: int) -> Any:
    """The address of ``width`` floats, from a flat index into a contiguous array."""
    first = builder.gep(context.make_array(kind)(context, builder, array).data, [index])
    return builder.bitcast(first, ir.VectorType(ir.FloatType(), width).as_pointer())


@intrinsic
def add_chunk(_: Any, target: Any, to: Any, source: Any, start: Any) -> Any:
    """``target.flat[to : to + CHUNK] += source.flat[start : start + CHUNK]``, in float32."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        ours = _pointer(context, builder, target, values[0], values[1], CHUNK)
        theirs = _pointer(context, builder, source, values[2], values[3], CHUNK)
        total = builder.fadd(builder.load(ours, align=4), builder.load(theirs, align=4))
        builder.store(total, ours, align=4)

    return types.void(target, types.intp, source, types.intp), generate


@intrinsic
def mix_rows(_: Any, out: Any, block: Any, rows: Any, slopes: Any, begin: Any, end: Any) -> Any:
    """``out[:] = slopes[begin:end] @ block[rows[begin:end]]``, for float32 rows of ``LANES``."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        vector, index = ir.VectorType(ir.FloatType(), LANES), context.get_value_type(types.intp)
        row_data = context.make_array(rows)(context, builder, values[2]).data
        everywhere = ir.Constant(ir.VectorType(ir.IntType(32), LANES), None)
        total = cgutils.alloca_once_value(builder, ir.Constant(vector, None))
        with cgutils.for_range(builder, values[5], start=values[4]) as loop:
            row = builder.zext(builder.load(builder.gep(row_data, [loop.index])), index)
            start = builder.mul(row, index(LANES))
            lanes = builder.load(
                _pointer(context, builder, block, values[1], start, LANES), align=4
            )
            slope = builder.load(_pointer(context, builder, slopes, values[3], loop.index, 1))
            slope = builder.shuffle_vector(slope, slope, everywhere)
            term = builder.fmul(slope, lanes, flags=["contract"])
            builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
        target = _pointer(context, builder, out, values[0], index(0), LANES)
        builder.store(builder.load(total), target, align=4)

    return types.void(out, block, rows, slopes, types.intp, types.intp), generate


@intrinsic
def count_bits(_: Any, word: Any) -> Any:
    """The number of ones in a word."""
    return word(word), lambda context, builder, signature, values: builder.ctpop(values[0])
