"""Glauber updates and global flips of Ising chains."""

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from torchstein._compiled.adjacency import adjacency
from torchstein._compiled.compiler import compiled
from torchstein._compiled.lanes import (
    LANES,
    bernoulli,
    carry_in,
    carry_out,
    decay,
    next_uniform,
    seeded_streams,
)
from torchstein._compiled.threads import in_threads
from torchstein._compiled.vectors import mix_rows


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
    """Redraw the sites in ``order``, ``repeats`` times over, where ``free`` if it has rows.

    If the (rows, sites, 1) ``shifts`` have rows, those are added to the log odds in turn.
    """
    result = codes.to(torch.int8, copy=True, memory_format=torch.contiguous_format)
    graph = _binary_form(edges, weights, fields)
    work = len(codes) * len(order) * repeats * (8 + len(graph[1]) / len(fields) / 4)
    arguments = (result.numpy(), *graph, order, repeats, beta, seed, np.ascontiguousarray(free.T))
    in_threads(_sweep, -(-len(codes) // LANES), work, *arguments, shifts)
    return result.to(codes.dtype)


def anneal(
    codes: Tensor,
    edges: np.ndarray,
    weights: np.ndarray,
    fields: np.ndarray,
    order: np.ndarray,
    betas: np.ndarray,
    seed: int,
    free: np.ndarray,
) -> tuple[Tensor, Tensor]:
    """``Model.anneal`` in one call, which follows each row's density from flip to flip."""
    result = codes.to(torch.int8, copy=True, memory_format=torch.contiguous_format)
    graph, totals = _binary_form(edges, weights, fields), np.zeros(len(codes))
    work = len(codes) * len(order) * len(betas) * (8 + len(graph[1]) / len(fields) / 4)
    arguments = (result.numpy(), *graph, order, betas, seed, np.ascontiguousarray(free.T), totals)
    in_threads(_anneal, -(-len(codes) // LANES), work, *arguments)
    start = log_density(codes, edges, weights, fields).double()
    return result.to(codes.dtype), torch.from_numpy(totals) + start * (betas[-1] - betas[0])


def log_density(
    codes: Tensor, edges: np.ndarray, weights: np.ndarray, fields: np.ndarray
) -> Tensor:
    """(m,) float32: ½ xᵀJx + hᵀx."""
    totals = np.full(len(codes), weights.sum(dtype=np.float64) - fields.sum(dtype=np.float64))
    rows, graph = codes.to(torch.int8).contiguous().numpy(), _binary_form(edges, weights, fields)
    work = len(codes) * (4 * len(fields) + len(graph[1]) / 4)
    in_threads(_log_density, -(-len(codes) // LANES), work, rows, *graph, totals)
    return torch.from_numpy(totals).float()


def precise_density(codes: Tensor, edges: np.ndarray, weights: Tensor, fields: Tensor) -> Tensor:
    """``log_density`` in float64."""
    totals, rows = np.zeros(len(codes)), codes.to(torch.int8).contiguous().numpy()
    used = weights.numpy() != 0
    graph = (edges[used].astype(np.uint32), weights.numpy()[used], fields.contiguous().numpy())
    work = len(codes) * (4 * len(fields) + len(graph[0]) / 2)
    in_threads(_precise_density, -(-len(codes) // LANES), work, rows, *graph, totals)
    return torch.from_numpy(totals)


def flip(codes: Tensor, fields: np.ndarray, seed: int) -> Tensor:
    """Flip all spins of each row, by Barker's rule."""
    result = codes.to(torch.int8, copy=True, memory_format=torch.contiguous_format)
    in_threads(_flip, -(-len(codes) // LANES), codes.numel(), result.numpy(), fields, seed)
    return result.to(codes.dtype)


@compiled
def _binary_form(
    edges: np.ndarray, weights: np.ndarray, fields: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Neighbours, with the slopes and intercepts of the log-odds in 0/1 codes."""
    starts, sources, arcs = adjacency(edges, weights != 0, len(fields))
    slopes, intercepts = np.zeros(len(arcs), float32), np.empty(len(fields), float32)
    for site in range(len(fields)):
        intercept = 2.0 * fields[site]
        for k in range(starts[site], starts[site + 1]):
            slopes[k] = 4 * weights[arcs[k] - len(weights)]
            intercept -= slopes[k] / 2
        intercepts[site] = intercept
    return starts, sources, slopes, intercepts


@compiled
def _workspace(n_sites: int) -> tuple[np.ndarray, np.ndarray]:
    """One row of lanes, and a block. Rows that start on a cache line load twice as fast."""
    spare = np.zeros((n_sites + 2) * LANES, float32)
    aligned = spare[(64 - np.int64(spare.ctypes.data) % 64) // 4 :]
    return aligned[:LANES], aligned[LANES : (n_sites + 1) * LANES].reshape(-1, LANES)


@compiled
def _log_density(
    first_block: int,
    last_block: int,
    codes: np.ndarray,
    starts: np.ndarray,
    sources: np.ndarray,
    slopes: np.ndarray,
    intercepts: np.ndarray,
    totals: np.ndarray,
) -> None:
    pull, block = _workspace(codes.shape[1])
    for first_row in range(first_block * LANES, last_block * LANES, LANES):
        n_lanes, sums = min(LANES, len(codes) - first_row), totals[first_row:]
        carry_in(codes, first_row, n_lanes, block)
        for site, intercept in enumerate(intercepts):
            mix_rows(pull, block, sources, slopes, starts[site], starts[site + 1])
            for lane in range(n_lanes):
                sums[lane] += block[site, lane] * (intercept + float32(0.5) * pull[lane])


@compiled
def _precise_density(
    first_block: int,
    last_block: int,
    codes: np.ndarray,
    edges: np.ndarray,
    weights: np.ndarray,
    fields: np.ndarray,
    totals: np.ndarray,
) -> None:
    spins, sums = np.zeros((len(fields), LANES)), np.empty(LANES)
    for first_row in range(first_block * LANES, last_block * LANES, LANES):
        n_lanes = min(LANES, len(codes) - first_row)
        carry_in(codes, first_row, n_lanes, spins)
        sums.fill(0)
        for site, field in enumerate(fields):
            for lane in range(n_lanes):
                spins[site, lane] = 2 * spins[site, lane] - 1
                sums[lane] += field * spins[site, lane]
        for edge, weight in enumerate(weights):
            first, second = edges[edge, 0], edges[edge, 1]
            for lane in range(n_lanes):
                sums[lane] += weight * spins[first, lane] * spins[second, lane]
        totals[first_row : first_row + n_lanes] = sums[:n_lanes]


@compiled
def _sweep(
    first_block: int,
    last_block: int,
    codes: np.ndarray,
    starts: np.ndarray,
    sources: np.ndarray,
    slopes: np.ndarray,
    intercepts: np.ndarray,
    order: np.ndarray,
    repeats: int,
    beta: np.ndarray,
    seed: int,
    free: np.ndarray,
    shifts: np.ndarray,
) -> None:
    pull, block = _workspace(codes.shape[1])
    added = np.zeros((shifts.shape[1], LANES), float32)
    for first_row in range(first_block * LANES, last_block * LANES, LANES):
        n_lanes = min(LANES, len(codes) - first_row)
        streams, coldness = seeded_streams(seed, first_row), beta[first_row:]
        carry_in(codes, first_row, n_lanes, block)
        for lane in range(n_lanes if len(shifts) else 0):
            own = shifts[(first_row + lane) % len(shifts)]
            for site in range(len(own)):
                added[site, lane] = own[site, 0]
        for _ in range(repeats):
            for site in order:
                mix_rows(pull, block, sources, slopes, starts[site], starts[site + 1])
                intercept = intercepts[site]
                if len(shifts):
                    extra = added[site]
                    for lane in range(n_lanes):
                        pull[lane] += extra[lane]
                if len(free):
                    loose = free[site, first_row:]
                    for lane in range(n_lanes):
                        # Monotone in the chance, so that chains with the same seed meet.
                        tilt = (pull[lane] + intercept) * coldness[lane]
                        odds = decay(abs(tilt))
                        chance = next_uniform(streams, lane) * (float32(1) + odds)
                        drawn = float32(chance < (float32(1) if tilt > 0 else odds))
                        block[site, lane] = drawn if loose[lane] else block[site, lane]
                    continue
                for lane in range(n_lanes):
                    tilt = (pull[lane] + intercept) * coldness[lane]
                    block[site, lane] = bernoulli(tilt, next_uniform(streams, lane))
        carry_out(block, first_row, n_lanes, codes)


@compiled
def _anneal(
    first_block: int,
    last_block: int,
    codes: np.ndarray,
    starts: np.ndarray,
    sources: np.ndarray,
    slopes: np.ndarray,
    intercepts: np.ndarray,
    order: np.ndarray,
    betas: np.ndarray,
    seed: int,
    free: np.ndarray,
    totals: np.ndarray,
) -> None:
    pull, block = _workspace(codes.shape[1])
    gains, every = np.empty(LANES, float32), np.ones(LANES, np.bool_)
    for first_row in range(first_block * LANES, last_block * LANES, LANES):
        n_lanes, streams = min(LANES, len(codes) - first_row), seeded_streams(seed, first_row)
        carry_in(codes, first_row, n_lanes, block)
        for beta in betas[1:-1]:
            gains.fill(0)
            for site in order:
                mix_rows(pull, block, sources, slopes, starts[site], starts[site + 1])
                intercept, spins = intercepts[site], block[site]
                loose = free[site, first_row:] if len(free) else every
                for lane in range(n_lanes):
                    odds = pull[lane] + intercept
                    drawn = float32(bernoulli(odds * float32(beta), next_uniform(streams, lane)))
                    change = (drawn - spins[lane]) * float32(loose[lane])
                    spins[lane] += change
                    gains[lane] += change * odds
            # A change of density counts in every later step of β.
            for lane in range(n_lanes):
                totals[first_row + lane] += gains[lane] * (betas[-1] - beta)
        carry_out(block, first_row, n_lanes, codes)


@compiled
def _flip(start: int, stop: int, codes: np.ndarray, fields: np.ndarray, seed: int) -> None:
    felt = np.flatnonzero(fields).astype(np.uint32)
    for first_row in range(start * LANES, stop * LANES, LANES):
        n_lanes, streams = min(LANES, len(codes) - first_row), seeded_streams(seed, first_row)
        rows, gain = codes[first_row:], np.zeros(LANES)
        for site in felt:
            for lane in range(n_lanes):
                gain[lane] += fields[site] * (2 - 4 * rows[lane, site])
        for lane in range(n_lanes):
            if bernoulli(float32(gain[lane]), next_uniform(streams, lane)):
                for column in range(codes.shape[1]):
                    rows[lane, column] ^= 1
