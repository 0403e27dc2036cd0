"""The Swendsen-Wang update of Ising chains, which turns whole domains over at once."""

import numpy as np
import torch
from torch import Tensor

from torchstein._compiled.compiler import compiled
from torchstein._compiled.lanes import LANES, next_uniform, seeded_streams
from torchstein._compiled.threads import in_threads


def redraw_clusters(
    codes: Tensor, edges: np.ndarray, weights: np.ndarray, fields: np.ndarray, seed: int
) -> Tensor:
    """Bond each satisfied edge with chance 1 - exp(-2|J|), and redraw the sign of each cluster."""
    result = codes.to(torch.int8, copy=True, memory_format=torch.contiguous_format)
    used = weights != 0
    bonds = (edges[used], weights[used] < 0, -np.expm1(-2 * np.abs(weights[used])))
    work = 16 * len(codes) * (len(bonds[0]) + len(fields))
    in_threads(_redraw, -(-len(codes) // LANES), work, result.numpy(), *bonds, fields, seed)
    return result.to(codes.dtype)


@compiled
def _root(parents: np.ndarray, site: int) -> int:
    while parents[site] != site:
        parents[site] = parents[parents[site]]
        site = parents[site]
    return site


@compiled
def _redraw(
    first_block: int,
    last_block: int,
    codes: np.ndarray,
    edges: np.ndarray,
    opposed: np.ndarray,
    chances: np.ndarray,
    fields: np.ndarray,
    seed: int,
) -> None:
    d = len(fields)
    for first_row in range(first_block * LANES, last_block * LANES, LANES):
        streams = seeded_streams(seed, first_row)
        for lane, row in enumerate(codes[first_row : first_row + LANES]):
            parents, gains = np.arange(d), np.zeros(d)
            for edge in range(len(edges)):
                i, j = edges[edge, 0], edges[edge, 1]
                satisfied = (row[i] != row[j]) == opposed[edge]
                if satisfied & (next_uniform(streams, lane) < chances[edge]):
                    parents[_root(parents, j)] = _root(parents, i)
            for site in range(d):
                gains[_root(parents, site)] += fields[site] * (2 - 4 * row[site])
            flips = np.zeros(d, np.int8)
            for site in range(d):
                if parents[site] == site:
                    flips[site] = next_uniform(streams, lane) * (1 + np.exp(-gains[site])) < 1
            for site in range(d):
                row[site] ^= flips[_root(parents, site)]
