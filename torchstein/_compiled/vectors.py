"""All the hand-written IR: sums and bit counts, which LLVM lowers for any processor.

Numba vectorises only long innermost loops, and keeps their totals in memory.
"""

from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from torchstein._compiled.lanes import LANES

# States whose logits are added in one instruction.
CHUNK = 8
# Probes in one tile, whose 256 slots then fit in the first-level cache.
WIDTH = 32
# Running norms for each draw, which are added up at the end.
PARTS = 16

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
def add_draw(
    _: Any, running: Any, at: Any, tile: Any, offsets: Any, first: Any, count: Any, beyond: Any
) -> Any:
    """Add up the tile's rows at ``count`` offsets, and fold their norms into ``running[at:]``."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        vector = ir.VectorType(ir.FloatType(), PARTS)
        zero, index = ir.Constant(vector, None), context.get_value_type(types.intp)

        def address(position: int, offset: Any) -> Any:
            array = context.make_array(signature.args[position])(context, builder, values[position])
            return builder.gep(array.data, [offset])

        def floats(position: int, offset: Any, part: int) -> Any:
            start = address(position, builder.add(offset, index(part * PARTS)))
            return builder.bitcast(start, vector.as_pointer())

        def larger(left: Any, right: Any) -> Any:
            return builder.select(builder.fcmp_ordered(">", left, right), left, right)

        totals = [cgutils.alloca_once_value(builder, zero) for _ in range(WIDTH // PARTS)]
        with cgutils.for_range(builder, values[5]) as loop:
            offset = builder.load(address(3, builder.add(values[4], loop.index)))
            for part, total in enumerate(totals):
                row = builder.load(floats(2, builder.zext(offset, index), part), align=4)
                builder.store(builder.fadd(builder.load(total), row), total)
        limit = builder.insert_element(zero, values[6], ir.IntType(32)(0))
        limit = builder.shuffle_vector(limit, limit, ir.VectorType(ir.IntType(32), PARTS)(None))
        targets = [floats(0, values[1], norm) for norm in range(3)]
        many, some, one = (builder.load(target, align=4) for target in targets)
        for total in map(builder.load, totals):
            excess = larger(builder.fsub(larger(total, builder.fneg(total)), limit), zero)
            square = builder.fmul(total, total)
            many, one = builder.fadd(many, square), larger(one, square)
            some = builder.fadd(some, builder.fmul(excess, excess))
        for target, norm in zip(targets, (many, some, one), strict=True):
            builder.store(norm, target, align=4)

    arguments = (running, types.intp, tile, offsets, types.intp, types.intp, types.float32)
    return types.void(*arguments), generate


@intrinsic
def count_bits(_: Any, word: Any) -> Any:
    """The number of ones in a word."""
    return word(word), lambda context, builder, signature, values: builder.ctpop(values[0])
