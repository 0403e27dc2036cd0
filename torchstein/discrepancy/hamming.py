"""Stein kernels built on the Hamming distance, in tiles of bounded size."""

import math
import numbers
from collections.abc import Iterable, Sequence
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from torchstein._support.limits import WORKING_CELLS, rows_per_piece
from torchstein._support.progress import progress

# Up to this many states, one matrix product over (site, state) beats comparing site by site.
_FEW_STATES = 8
_LARGEST_TILE = 512
# Beyond this decay per site the kernel changes by under 1e-8, and rounding would grow instead.
_STEEPEST = 18.0


def check_bandwidth(bandwidth: float) -> float:
    """``bandwidth``, if it is a positive number."""
    if not isinstance(bandwidth, numbers.Real) or not 0 < float(bandwidth) < math.inf:
        raise ValueError(f"bandwidth must be a positive number, not {bandwidth!r}")
    return float(bandwidth)


def stein_gram(
    x: Tensor, f: Tensor, y: Tensor, g: Tensor, n_states: int, bandwidth: float
) -> Tensor:
    """(..., s, t): Σ_i k_~i(x_s, y_t) f_si · g_ti, from (..., rows, d) codes and their vectors.

    k_~i is the whole kernel where the rows agree at i, and e^c times it where they differ.
    """
    decay = min(bandwidth / x.shape[-1], _STEEPEST)
    if decay > 2:
        f, g = f.double(), g.double()
    everywhere = f.flatten(-2) @ g.flatten(-2).mT
    if n_states == 2:
        # Two spins agree as (1 + their product) / 2, so no one-hot rows are needed.
        u, v = (codes.to(f.dtype).mul(2).sub_(1) for codes in (x, y))
        signed = (u[..., None] * f).flatten(-2) @ (v[..., None] * g).flatten(-2).mT
        distance, where_equal = (x.shape[-1] - u @ v.mT) / 2, (everywhere + signed) / 2
    else:
        distance, where_equal = _compare(x, f, y, g, n_states)
    return (-decay * distance).exp() * (everywhere + math.expm1(decay) * (everywhere - where_equal))


def _compare(x: Tensor, f: Tensor, y: Tensor, g: Tensor, n_states: int) -> tuple[Tensor, Tensor]:
    """The number of sites where two rows differ, and Σ f_i · g_i over those where they agree."""
    d = x.shape[-1]
    if n_states > _FEW_STATES:
        equal = (x.mT.contiguous()[..., None] == y.mT.contiguous()[..., None, :]).to(f.dtype)
        products = f.movedim(-2, -3) @ g.movedim(-3, -1)
        return d - equal.sum(-3), (products * equal).sum(-3)
    states = torch.arange(n_states, device=x.device)[:, None]
    hot_x, hot_y = ((codes[..., None, :] == states).to(f.dtype) for codes in (x, y))
    placed_f = (hot_x[..., None] * f[..., None, :, :]).flatten(-3)
    placed_g = (hot_y[..., None] * g[..., None, :, :]).flatten(-3)
    return d - hot_x.flatten(-2) @ hot_y.flatten(-2).mT, placed_f @ placed_g.mT


def tile_rows(n_sites: int, n_states: int, n_features: int) -> int:
    """The side of the largest tile that ``stein_gram`` should be asked for."""
    if n_states > _FEW_STATES:
        return max(1, min(_LARGEST_TILE, math.isqrt(WORKING_CELLS // n_sites)))
    return min(_LARGEST_TILE, rows_per_piece(n_sites * n_states * n_features))


def upper_tiles(
    shape: Sequence[int], n_states: int, description: str
) -> Iterable[tuple[slice, ...]]:
    """The rows and columns of the tiles on and above the diagonal, for vectors of this shape."""
    m, d, n_features = shape
    side = tile_rows(d, n_states, n_features)
    spans = [slice(start, start + side) for start in range(0, m, side)]
    total = len(spans) * (len(spans) + 1) // 2
    return progress(combinations_with_replacement(spans, 2), description, total)
