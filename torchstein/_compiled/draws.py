"""The norms of every bootstrap draw, without ever holding a (draws, probes) array."""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from torch import Tensor

from torchstein._compiled.lanes import compiled
from torchstein._compiled.threads import in_threads
from torchstein._compiled.vectors import intrinsic

#: Probes in one tile, whose 256 slots then fit in the first-level cache.
WIDTH = 32
#: Running norms for each draw, which are added up at the end.
PARTS = 16
#: Tiles are dealt to this many tasks at most, so that the result does not depend on the threads.
TASKS = 8


def draw_norms(sums: Tensor, floor: Tensor, slots: Tensor, beyond: float) -> tuple[Tensor, Tensor]:
    """(tasks, draws, 3) norms and (4, probes) moments, as in ``bootstrap.general_draws``."""
    n_tasks = min(TASKS, 2 ** (len(sums) // (64 * WIDTH)).bit_length())
    norms = np.empty((n_tasks, len(slots), 3), np.float32)
    moments = sums.new_empty(4, len(sums))
    offsets = (slots.numpy() * WIDTH).astype(np.uint32)
    arrays = (sums.contiguous().numpy(), floor.double().contiguous().numpy(), offsets)
    work = len(sums) * slots.numel() / 4
    in_threads(_draw_norms, n_tasks, work, *arrays, np.float32(beyond), norms, moments.numpy())
    return torch.from_numpy(norms), moments


@compiled
def _aligned(size: int) -> np.ndarray:
    """Zeros that start on a cache line."""
    spare = np.zeros(size + 16, np.float32)
    skip = np.intp(-np.intp(spare.ctypes.data) % 64 // 4)
    return spare[skip : skip + size]


@compiled
def _draw_norms(
    start: int,
    stop: int,
    sums: np.ndarray,
    floor: np.ndarray,
    offsets: np.ndarray,
    beyond: float,
    norms: np.ndarray,
    moments: np.ndarray,
) -> None:
    n_probes, n_buckets, n_versions = sums.shape
    n_tiles = -(-n_probes // WIDTH)
    flat_offsets = offsets.ravel()
    tile, running = _aligned(n_buckets * n_versions * WIDTH), _aligned(len(offsets) * 3 * PARTS)
    for task in range(start, stop):
        running[:] = 0
        for k in range(n_tiles * task // len(norms), n_tiles * (task + 1) // len(norms)):
            span = slice(k * WIDTH, (k + 1) * WIDTH)
            _standardise(sums[span], floor[span], tile, moments[:, span])
            for draw in range(len(offsets)):
                first = draw * n_buckets
                _add_draw(running, draw * 3 * PARTS, tile, flat_offsets, first, n_buckets, beyond)
        parts = running.reshape(len(offsets), 3, PARTS)
        for draw in range(len(offsets)):
            many = some = one = np.float32(0)
            for part in range(PARTS):
                many, some = many + parts[draw, 0, part], some + parts[draw, 1, part]
                one = max(one, parts[draw, 2, part])
            norms[task, draw, 0], norms[task, draw, 1], norms[task, draw, 2] = many, some, one


@compiled
def _standardise(
    sums: np.ndarray, floor: np.ndarray, flat: np.ndarray, moments: np.ndarray
) -> None:
    """Fill the (slots, WIDTH) tile with centred and scaled sums."""
    n_probes, n_buckets, n_versions = sums.shape
    tile = flat.reshape(n_buckets, n_versions, WIDTH)
    totals, mean = np.zeros((4, WIDTH), np.float32), np.empty(WIDTH, np.float32)
    if n_probes < WIDTH:
        flat[:] = 0
    for probe in range(n_probes):
        moments[0, probe] = 0
        for bucket in range(n_buckets):
            # Differences are taken in the sums' own precision.
            own = sums[probe, bucket, 0]
            moments[0, probe] += own
            for version in range(n_versions):
                tile[bucket, version, probe] = sums[probe, bucket, version] - own
    for bucket in range(n_buckets):
        mean[:] = 0
        for version in range(n_versions):
            for probe in range(WIDTH):
                mean[probe] += tile[bucket, version, probe]
        for probe in range(WIDTH):
            mean[probe] /= np.float32(n_versions)
            totals[0, probe] -= mean[probe]
            totals[1, probe] += mean[probe] * mean[probe]
        for version in range(n_versions):
            for probe in range(WIDTH):
                centred = tile[bucket, version, probe] - mean[probe]
                tile[bucket, version, probe] = centred
                totals[2, probe] += centred * centred
    for probe in range(n_probes):
        variance = totals[2, probe] / n_versions
        moments[1, probe], moments[2, probe] = totals[0, probe], totals[1, probe]
        moments[3, probe] = variance
        totals[3, probe] = 1 / np.sqrt(variance + floor[probe])
    rows = flat.reshape(n_buckets * n_versions, WIDTH)
    for slot in range(len(rows)):
        for probe in range(WIDTH):
            rows[slot, probe] *= totals[3, probe]


@intrinsic
def _add_draw(
    _: Any, running: Any, at: Any, tile: Any, offsets: Any, first: Any, count: Any, beyond: Any
) -> Any:
    """Add up the tile's rows at ``count`` offsets, and fold their norms into ``running[at:]``.

    It is written in vector instructions, since numba would keep the totals in memory.
    """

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
