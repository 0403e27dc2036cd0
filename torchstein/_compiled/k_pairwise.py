"""Glauber updates of K-pairwise chains.

Each chain keeps all of its log-odds, and changes them only when a spin flips, which is rare
among spikes.
"""

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from torchstein._compiled.compiler import compiled
from torchstein._compiled.lanes import LANES, bernoulli, next_uniform, seeded_streams
from torchstein._compiled.threads import in_threads


def sweep(
    codes: Tensor,
    edges: np.ndarray,
    weights: np.ndarray,
    fields: np.ndarray,
    order: np.ndarray,
    repeats: int,
    beta: np.ndarray,
    seed: int,
    free: np.ndarray,
    shifts: np.ndarray,
    *,
    steps: np.ndarray,
) -> Tensor:
    """Like the Ising model's ``sweep``. ``steps[k]`` is V(k + 1) − V(k)."""
    # The loop indexes ``steps`` by the sum of the codes, with no check of its own.
    result = (codes > 0).to(torch.int8).contiguous()
    slopes = np.zeros((len(fields), len(fields)), float32)
    slopes[edges[:, 0], edges[:, 1]] = slopes[edges[:, 1], edges[:, 0]] = 4 * weights
    intercepts = 2 * fields - slopes.sum(1) / 2
    work = len(codes) * len(order) * repeats * 100
    free = np.ascontiguousarray(free)
    arguments = (result.numpy(), slopes, intercepts, steps, order, repeats, beta, seed, free)
    in_threads(_sweep, -(-len(codes) // LANES), work, *arguments, shifts)
    return result.to(codes.dtype)


@compiled
def _sweep(
    first_block: int,
    last_block: int,
    codes: np.ndarray,
    slopes: np.ndarray,
    intercepts: np.ndarray,
    steps: np.ndarray,
    order: np.ndarray,
    repeats: int,
    beta: np.ndarray,
    seed: int,
    free: np.ndarray,
    shifts: np.ndarray,
) -> None:
    log_odds = np.empty_like(intercepts)
    for first_row in range(first_block * LANES, last_block * LANES, LANES):
        streams = seeded_streams(seed, first_row)
        for lane in range(min(LANES, len(codes) - first_row)):
            row, coldness, count = codes[first_row + lane], beta[first_row + lane], 0
            log_odds[:] = intercepts
            for site in range(shifts.shape[1]):
                log_odds[site] += shifts[(first_row + lane) % len(shifts), site, 0]
            for site in range(len(row)):
                if row[site]:
                    _add_row(log_odds, slopes, site, float32(1))
                    count += 1
            for _ in range(repeats):
                for site in order:
                    if len(free) and not free[first_row + lane, site]:
                        continue
                    tilt = (log_odds[site] + steps[count - row[site]]) * coldness
                    change = np.int64(bernoulli(tilt, next_uniform(streams, lane))) - row[site]
                    if change:
                        _add_row(log_odds, slopes, site, float32(change))
                        row[site] += change
                        count += change


@compiled
def _add_row(target: np.ndarray, matrix: np.ndarray, row: int, sign: float32) -> None:
    for column in range(len(target)):
        target[column] += sign * matrix[np.uint64(row), column]
