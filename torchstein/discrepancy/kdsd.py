"""The kernelized discrete Stein discrepancy of Yang, Liu, Rao and Neville (ICML 2018).

Its score is s_i(x) = 1 - p(x with site i moved on to its next state) / p(x), and its kernel is
exp(-bandwidth · Hamming distance / d).
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Generator, Tensor

from torchstein._support.limits import rows_per_piece
from torchstein._support.pieces import pieces_of
from torchstein.discrepancy.hamming import check_bandwidth, stein_gram, upper_tiles
from torchstein.model import Model

Tile = Callable[[slice, slice], Tensor]

# Larger scores could overflow float32 once they are multiplied and summed.
_LARGEST_SINGLE = 1e12


@torch.no_grad()
def kdsd_test(
    model: Model,
    codes: Tensor,
    n_resamples: int,
    generator: Generator,
    bandwidth: float | Sequence[float] = 1.0,
) -> tuple[Tensor, Tensor]:
    """The mean of U off its diagonal, and (n_resamples,) draws of the multinomial bootstrap.

    Several bandwidths share their bootstrap weights, and add a last axis to both results.
    """
    m, scores = len(codes), _scores(model, codes)
    if m < 2:
        raise ValueError("KDSD compares rows, so it needs at least two")
    bandwidths = list(bandwidth) if isinstance(bandwidth, Sequence) else [bandwidth]
    kernels = [_tiles(model, codes, scores, width) for width in bandwidths]
    # A first row of ones gives the statistic itself.
    weights = torch.ones(n_resamples + 1, m, dtype=torch.int8, device=codes.device)
    for counts in weights[1:].split(rows_per_piece(m)):
        picks = torch.randint(m, counts.shape, generator=generator, device=codes.device)
        counts.fill_(-1).scatter_add_(1, picks, torch.ones_like(counts))
    totals = torch.zeros(len(weights), len(kernels), dtype=torch.float64, device=codes.device)
    n_features = 1 if model.n_states == 2 else model.n_states + 1
    for rows, columns in upper_tiles((*codes.shape, n_features), model.n_states, "KDSD"):
        left, right = weights[:, rows].to(scores.dtype), weights[:, columns].to(scores.dtype)
        for k, kernel in enumerate(kernels):
            gram = kernel(rows, columns).to(scores.dtype)
            totals[:, k] += ((left @ (gram.triu(1) if rows == columns else gram)) * right).sum(1)
    totals = totals if isinstance(bandwidth, Sequence) else totals[:, 0]
    return 2 * totals[0] / (m * (m - 1)), 2 * totals[1:] / m**2


def _scores(model: Model, codes: Tensor) -> Tensor:
    sizes = torch.tensor(model.cardinalities, device=codes.device)
    pieces = []
    for piece in pieces_of(codes, model):
        if model.cardinalities == (2,) * model.n_sites:
            pieces.append(model.log_odds(piece) * (1 - 2 * piece))
        else:
            ends = model.all_logits(piece).gather(2, torch.stack([piece, (piece + 1) % sizes], 2))
            pieces.append(ends[..., 1] - ends[..., 0])
    log_ratios = torch.cat(pieces)
    if len(bad := (~(log_ratios.isfinite() & (log_ratios < 300))).nonzero()):
        row, site = bad[0].tolist()
        raise ValueError(
            f"KDSD needs a model under which every row is possible, and row {row} meets a hard "
            f"zero in column {model.names[site]!r}; use the default statistic"
        )
    large = log_ratios.max() > math.log(_LARGEST_SINGLE)
    return -(log_ratios.double() if large else log_ratios).expm1()


def _tiles(model: Model, codes: Tensor, scores: Tensor, bandwidth: float) -> Tile:
    d, decay = model.n_sites, check_bandwidth(bandwidth) / model.n_sites
    if model.cardinalities == (2,) * d:
        return _binary_tiles(2 * codes.to(scores.dtype) - 1, scores, decay)
    # At one site the kernel is e^-c + (1 - e^-c)[a = b], and the operator acts on both parts.
    sizes = torch.tensor(model.cardinalities, device=codes.device)
    states = torch.arange(model.n_states, device=codes.device)

    def vectors(rows: slice) -> Tensor:
        x, s = codes[rows, :, None], scores[rows, :, None]
        shifted = (s - 1) * (x == states) + ((x - 1) % sizes[:, None] == states)
        return torch.cat([math.exp(-decay / 2) * s, math.sqrt(-math.expm1(-decay)) * shifted], 2)

    def tile(rows: slice, columns: slice) -> Tensor:
        sides = (codes[rows], vectors(rows), codes[columns], vectors(columns))
        return stein_gram(*sides, model.n_states, bandwidth)

    return tile


def _binary_tiles(spins: Tensor, scores: Tensor, decay: float) -> Tile:
    """U = K ∘ (s sᵀ - t - tᵀ + 2 (a d + b x xᵀ)), with t = a rowsum(s) 1ᵀ + b (s∘x) xᵀ."""
    d, a, b = spins.shape[1], 1 - math.cosh(decay), math.sinh(decay)
    offsets, tilts = a * (d - scores.sum(1)), b * spins * (1 - scores)
    left, right = torch.cat([scores, tilts, spins], 1), torch.cat([scores, spins, tilts], 1)

    def tile(rows: slice, columns: slice) -> Tensor:
        kernel = (spins[rows] @ spins[columns].T).sub_(d).mul_(decay / 2).exp_()
        sums = offsets[rows, None] + offsets[columns]
        return sums.addmm_(left[rows], right[columns].T).mul_(kernel)

    return tile
