"""Chains side by side: random numbers and exp, in forms that compile to vector instructions.

Numba widens integers to 64 bits and floats to float64 at every chance, which halves the lanes
of a vector. The casts here keep them narrow.
"""

import numpy as np
from numpy import float32, int32, uint32, uint64

from torchstein._compiled.compiler import compiled

# Chains in one block.
LANES = 64
# Sites copied together, few enough that their part of a block stays in the cache.
_TILE = 32


@compiled
def carry_in(codes: np.ndarray, first_row: int, n_lanes: int, block: np.ndarray) -> None:
    """Copy rows into a (sites, lanes) block."""
    for first in range(0, codes.shape[1], _TILE):
        for lane in range(n_lanes):
            for site in range(uint64(first), uint64(min(first + _TILE, codes.shape[1]))):
                block[site, lane] = codes[first_row + lane, site]


@compiled
def carry_out(block: np.ndarray, first_row: int, n_lanes: int, codes: np.ndarray) -> None:
    """Copy a (sites, lanes) block back into rows."""
    for first in range(0, codes.shape[1], _TILE):
        for lane in range(n_lanes):
            for site in range(uint64(first), uint64(min(first + _TILE, codes.shape[1]))):
                codes[first_row + lane, site] = block[site, lane]


@compiled
def _splitmix(counter: uint64) -> uint64:
    mixed = counter * uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> uint64(27))) * uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> uint64(31))


@compiled
def seeded_streams(seed: int, first_row: int) -> np.ndarray:
    """The xoshiro128++ states of one block. A row's stream depends on the seed and its index."""
    state = np.empty(4 * LANES, uint32)
    for lane in range(LANES):
        for half in range(2):
            bits = _splitmix(_splitmix(uint64(seed)) + uint64(2 * (first_row + lane) + half))
            state[2 * half * LANES + lane] = uint32(bits)
            state[(2 * half + 1) * LANES + lane] = uint32(bits >> uint64(32))
    return state


@compiled
def _rotate(word: uint32, places: int) -> uint32:
    return uint32(uint32(word << uint32(places)) | uint32(word >> uint32(32 - places)))


@compiled
def next_word(state: np.ndarray, lane: int) -> uint32:
    """The lane's next 32 bits, by xoshiro128++ (Blackman and Vigna)."""
    a, b = state[lane], state[lane + LANES]
    c, d = uint32(state[lane + 2 * LANES] ^ a), uint32(state[lane + 3 * LANES] ^ b)
    state[lane] = a ^ d
    state[lane + LANES] = b ^ c
    state[lane + 2 * LANES] = c ^ uint32(b << uint32(9))
    state[lane + 3 * LANES] = _rotate(d, 11)
    return uint32(_rotate(uint32(a + (d ^ b)), 7) + a)


@compiled
def next_uniform(state: np.ndarray, lane: int) -> float32:
    """The lane's next uniform number in (0, 1], which resolves chances down to 2⁻³¹."""
    return (float32(int32(next_word(state, lane) >> uint32(1))) + float32(0.5)) * float32(2.0**-31)


@compiled
def decay(x: float32) -> float32:
    """exp(-x) for x ≥ 0, to float32 accuracy, and zero beyond 80."""
    clamped = x if x < float32(80) else float32(80)
    halvings = int32(clamped * float32(1 / np.log(2)) + float32(0.5))
    rest = float32(halvings) * float32(np.log(2)) - clamped
    series = float32(1 / 120) + rest * float32(1 / 720)
    series = float32(1 / 24) + rest * series
    series = float32(1 / 6) + rest * series
    series = float32(1 / 2) + rest * series
    series = float32(1) + rest * series
    series = float32(1) + rest * series
    power = int32(int32(int32(127) - halvings) << int32(23)).view(np.float32)
    return series * power if x < float32(80) else float32(0)


@compiled
def bernoulli(log_odds: float32, chance: float32) -> np.bool_:
    """Drawing whether the rarer state comes up makes both tails equally accurate."""
    odds = decay(abs(log_odds))
    return (chance * (float32(1) + odds) < odds) ^ (log_odds > 0)


@compiled
def categorical(
    logits: np.ndarray, streams: np.ndarray, n_lanes: int, scratch: np.ndarray, drawn: np.ndarray
) -> None:
    """Draw from (states, lanes) logits, which are overwritten by cumulative weights."""
    q = len(logits)
    scratch.fill(-np.inf)
    for state in range(q):
        for lane in range(n_lanes):
            logit, top = logits[state, lane], scratch[lane]
            scratch[lane] = logit if logit > top else top
    for state in range(q):
        for lane in range(n_lanes):
            logits[state, lane] = decay(scratch[lane] - logits[state, lane])
    for state in range(1, q):
        for lane in range(n_lanes):
            scratch[lane] = logits[uint64(state - 1), lane]
        for lane in range(n_lanes):
            logits[state, lane] += scratch[lane]
    for lane in range(n_lanes):
        scratch[lane] = next_uniform(streams, lane) * logits[uint64(q - 1), lane]
    drawn.fill(0)
    for state in range(q - 1):
        for lane in range(n_lanes):
            drawn[lane] += logits[state, lane] < scratch[lane]
