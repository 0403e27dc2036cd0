"""Glauber updates and log-densities of Potts chains."""

import numpy as np
import torch
from numpy import float32, uint64
from torch import Tensor

from torchstein._compiled.adjacency import adjacency
from torchstein._compiled.compiler import compiled
from torchstein._compiled.lanes import LANES, carry_in, carry_out, categorical, seeded_streams
from torchstein._compiled.threads import in_threads
from torchstein._compiled.vectors import CHUNK, add_chunk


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
) -> Tensor:
    """Like the Ising model's ``sweep``. ``fields`` is padded with -inf."""
    result = _checked_copy(codes, fields.shape[1])
    graph = _arc_table(edges, weights, len(fields))
    work = len(codes) * len(order) * repeats * (fields.shape[1] * 8 + len(graph[1]) / len(fields))
    arguments = (
        result.numpy(),
        *graph,
        fields,
        order,
        repeats,
        beta,
        seed,
        np.ascontiguousarray(free),
        shifts,
    )
    in_threads(_sweep, -(-len(codes) // LANES), work, *arguments)
    return result.to(codes.dtype)


def pair_terms(codes: Tensor, edges: np.ndarray, weights: np.ndarray) -> Tensor:
    """(m,) float64: Σ_e weights[e, x_i, x_j]."""
    totals = np.zeros(len(codes))
    arguments = (_checked_copy(codes, weights.shape[1]).numpy(), edges, weights, totals)
    in_threads(_pair_terms, -(-len(codes) // LANES), 4 * len(codes) * len(edges), *arguments)
    return torch.from_numpy(totals)


def _checked_copy(codes: Tensor, n_states: int) -> Tensor:
    """The loops index memory by code, with no checks of their own."""
    if len(codes) and not 0 <= int(codes.min()) <= int(codes.max()) < n_states:
        raise ValueError(f"codes must lie between 0 and {n_states - 1}")
    return codes.to(torch.int16, copy=True, memory_format=torch.contiguous_format)


@compiled
def _arc_table(
    edges: np.ndarray, weights: np.ndarray, n_sites: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Neighbours, and what each adds to a site's logits: (arcs, chunks, its state, chunk)."""
    q, used = weights.shape[1], np.zeros(len(edges), np.bool_)
    for edge in range(len(edges)):
        used[edge] = weights[edge].any()
    starts, sources, arcs = adjacency(edges, used, n_sites)
    table = np.zeros((len(arcs), -(-q // CHUNK), q, CHUNK), float32)
    for k, arc in enumerate(arcs):
        block = weights[arc] if arc < len(edges) else weights[arc - len(edges)].T
        for theirs in range(q):
            for ours in range(q):
                table[k, ours // CHUNK, theirs, ours % CHUNK] = block[theirs, ours]
    return starts, sources, table


@compiled
def _sweep(
    first_block: int,
    last_block: int,
    codes: np.ndarray,
    starts: np.ndarray,
    sources: np.ndarray,
    table: np.ndarray,
    fields: np.ndarray,
    order: np.ndarray,
    repeats: int,
    beta: np.ndarray,
    seed: int,
    free: np.ndarray,
    shifts: np.ndarray,
) -> None:
    (d, q), n_chunks = fields.shape, table.shape[1]
    block = np.empty((d, min(LANES, len(codes))), np.int16)
    pull = np.empty((n_chunks, block.shape[1], CHUNK), float32)
    logits, scratch = np.empty((q, LANES), float32), np.empty(LANES, float32)
    for first_row in range(first_block * LANES, last_block * LANES, LANES):
        n_lanes = min(LANES, len(codes) - first_row)
        streams, coldness = seeded_streams(seed, first_row), beta[first_row:]
        carry_in(codes, first_row, n_lanes, block)
        for _ in range(repeats):
            for site in order:
                pull.fill(0)
                for k in range(starts[site], starts[site + 1]):
                    source = sources[k]
                    for chunk in range(n_chunks):
                        to, start = chunk * block.shape[1], (k * n_chunks + chunk) * q
                        for lane in range(n_lanes):
                            row = start + block[source, lane]
                            add_chunk(pull, (to + lane) * CHUNK, table, row * CHUNK)
                for state in range(q):
                    field, chunk, place = fields[site, state], state // CHUNK, state % CHUNK
                    for lane in range(n_lanes):
                        logits[state, lane] = (pull[chunk, lane, place] + field) * coldness[lane]
                for lane in range(n_lanes if len(shifts) else 0):
                    own = shifts[(first_row + lane) % len(shifts), site]
                    for k in range(len(own)):
                        logits[q - len(own) + k, lane] += own[k] * coldness[lane]
                categorical(logits, streams, n_lanes, scratch, block[site])
                for lane in range(n_lanes if len(free) else 0):
                    if not free[first_row + lane, site]:
                        block[site, lane] = codes[first_row + lane, site]
        carry_out(block, first_row, n_lanes, codes)


@compiled
def _pair_terms(
    first_block: int,
    last_block: int,
    codes: np.ndarray,
    edges: np.ndarray,
    weights: np.ndarray,
    totals: np.ndarray,
) -> None:
    block = np.empty((codes.shape[1], min(LANES, len(codes))), np.uint16)
    for first_row in range(first_block * LANES, last_block * LANES, LANES):
        n_lanes, sums = min(LANES, len(codes) - first_row), totals[first_row:]
        carry_in(codes, first_row, n_lanes, block)
        for edge in range(len(edges)):
            first, second = uint64(edges[edge, 0]), uint64(edges[edge, 1])
            for lane in range(n_lanes):
                sums[lane] += weights[edge, block[first, lane], block[second, lane]]
