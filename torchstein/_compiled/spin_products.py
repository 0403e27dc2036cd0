"""Glauber updates of binary factors as polynomials in ±1 spins, which need no look-ups."""

from itertools import combinations

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from torchstein._compiled.compiler import compiled
from torchstein._compiled.lanes import (
    LANES,
    bernoulli,
    carry_in,
    carry_out,
    next_uniform,
    seeded_streams,
)
from torchstein._compiled.threads import in_threads

# A term of a site's log-odds multiplies at most three other spins.
MAX_ORDER = 4


def sweep(
    codes: Tensor,
    batches: list[tuple[np.ndarray, np.ndarray]],
    order: np.ndarray,
    repeats: int,
    beta: np.ndarray,
    seed: int,
) -> Tensor:
    """Redraw the sites in ``order``. A batch is (n, k) sites with finite tables, end to end."""
    result = codes.to(torch.int8, copy=True, memory_format=torch.contiguous_format)
    terms = _terms(batches, codes.shape[1])
    work = len(codes) * len(order) * repeats * (8 + len(terms[1]) / codes.shape[1])
    arguments = (result.numpy(), *terms, order, repeats, beta, seed)
    in_threads(_sweep, -(-len(codes) // LANES), work, *arguments)
    return result.to(codes.dtype)


def _terms(batches: list[tuple[np.ndarray, np.ndarray]], n_sites: int) -> tuple[np.ndarray, ...]:
    """Each site's log-odds: the starts, spins and slopes of its terms, and its intercept.

    Terms with fewer than three spins are filled with spin ``n_sites``, which is always +1.
    """
    owners, spins, slopes = [np.zeros(0, int)], [np.zeros((0, 3), int)], [np.zeros(0)]
    intercepts = np.zeros(n_sites)
    for scopes, tables in batches:
        order = scopes.shape[1]
        corners = 2 * np.indices([2] * order).reshape(order, -1) - 1
        for size in range(1, order + 1):
            for axes in map(list, combinations(range(order), size)):
                slope = 2 * tables.reshape(len(scopes), -1) @ corners[axes].prod(0) / 2**order
                if size == 1:
                    np.add.at(intercepts, scopes[:, axes[0]], slope)
                    continue
                sites, slope = scopes[slope != 0][:, axes], slope[slope != 0]
                filler = np.full((len(sites), MAX_ORDER - size), n_sites)
                for axis in range(size):
                    owners.append(sites[:, axis])
                    spins.append(np.hstack([np.delete(sites, axis, 1), filler]))
                    slopes.append(slope)
    by_site = (owner := np.concatenate(owners)).argsort(kind="stable")
    return (
        np.append(0, np.bincount(owner, minlength=n_sites).cumsum()),
        np.concatenate(spins)[by_site].astype(np.uint32),
        np.concatenate(slopes)[by_site].astype(float32),
        intercepts.astype(float32),
    )


@compiled
def _sweep(
    first_block: int,
    last_block: int,
    codes: np.ndarray,
    starts: np.ndarray,
    spins: np.ndarray,
    slopes: np.ndarray,
    intercepts: np.ndarray,
    order: np.ndarray,
    repeats: int,
    beta: np.ndarray,
    seed: int,
) -> None:
    # The block holds 1 for a spin of -1, so that a product of spins is an exclusive or.
    block = np.zeros((codes.shape[1] + 1, min(LANES, len(codes))), np.int32)
    log_odds = np.empty(LANES, float32)
    for first_row in range(first_block * LANES, last_block * LANES, LANES):
        n_lanes = min(LANES, len(codes) - first_row)
        streams, coldness = seeded_streams(seed, first_row), beta[first_row:]
        carry_in(codes, first_row, n_lanes, block)
        _invert(block[:-1])
        for _ in range(repeats):
            for site in order:
                intercept = intercepts[site]
                for lane in range(n_lanes):
                    log_odds[lane] = intercept
                for k in range(starts[site], starts[site + 1]):
                    a, b, c, slope = spins[k, 0], spins[k, 1], spins[k, 2], slopes[k]
                    for lane in range(n_lanes):
                        negative = np.int32(block[a, lane] ^ block[b, lane] ^ block[c, lane])
                        log_odds[lane] += -slope if negative else slope
                for lane in range(n_lanes):
                    tilt = -log_odds[lane] * coldness[lane]
                    block[site, lane] = bernoulli(tilt, next_uniform(streams, lane))
        _invert(block[:-1])
        carry_out(block, first_row, n_lanes, codes)


@compiled
def _invert(block: np.ndarray) -> None:
    for site in range(block.shape[0]):
        for lane in range(block.shape[1]):
            block[site, lane] ^= 1
