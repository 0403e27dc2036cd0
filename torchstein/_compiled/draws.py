"""The norms of every bootstrap draw, without ever holding a (draws, probes) array."""

import numpy as np
import torch
from torch import Tensor

from torchstein._compiled.compiler import compiled
from torchstein._compiled.threads import in_threads
from torchstein._compiled.vectors import PARTS, WIDTH, add_draw

#: Tiles are dealt to this many tasks at most, so that the result does not depend on the threads.
TASKS = 8


def draw_norms(sums: Tensor, floor: Tensor, slots: Tensor, beyond: float) -> tuple[Tensor, Tensor]:
    """(tasks, draws, 3) norms and (4, probes) moments, as in ``general_draws``."""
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
                add_draw(running, draw * 3 * PARTS, tile, flat_offsets, first, n_buckets, beyond)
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
