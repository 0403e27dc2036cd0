"""Draws that each pick one version of every bucket, and the norms of their totals."""

import math

import torch
from torch import Generator, Tensor
from torch.nn.functional import pad

from torchstein import _compiled
from torchstein._support.limits import rows_per_piece
from torchstein.goodness.combination import join_norms, norms


def pick_versions(
    n_buckets: int, n_versions: int, n_resamples: int, generator: Generator
) -> Tensor:
    """(1 + draws, buckets): the version that each draw picks. Draw 0 picks the data."""
    if n_buckets == 1 and n_versions == n_resamples + 1:
        return torch.arange(n_versions, device=generator.device)[:, None]
    shape = (n_resamples + 1, n_buckets)
    picks = torch.randint(n_versions, shape, generator=generator, device=generator.device)
    picks[0] = 0
    return picks


def picked_norms(
    sums: Tensor, floor: Tensor, slots: Tensor, beyond: float
) -> tuple[Tensor, Tensor]:
    """``general_draws``, by the fastest way on the device of ``sums``."""
    return (compiled_draws if _compiled.serves(sums) else general_draws)(sums, floor, slots, beyond)


def signed_norms(parts: Tensor, signs: Tensor, beyond: float) -> Tensor:
    """The norms of ``signs @ parts.T``. The signs of four parts are a bucket's versions."""
    bits, spare = 2 ** torch.arange(4, device=parts.device), -parts.shape[1] % 4
    patterns = 1 - 2 * (torch.arange(16, device=parts.device) & bits[:, None]).bool().to(parts)
    sums = pad(parts, (0, spare)).view(len(parts), -1, 4) @ patterns
    picks = (pad(signs < 0, (0, spare)).view(len(signs), -1, 4) * bits).sum(2)
    slots = picks + 16 * torch.arange(picks.shape[1], device=parts.device)
    # The draws are divided by the root of the parts' squares plus a floor, which makes that 1.
    return picked_norms(sums, 1 - parts.square().sum(1), slots, beyond)[0]


def general_draws(
    sums: Tensor, floor: Tensor, slots: Tensor, beyond: float
) -> tuple[Tensor, Tensor]:
    """Centre each bucket on its versions, scale each probe by their spread, and add up the draws.

    Returns:
        The (1 + draws, 3) norms, and (4, probes): the data's sum, its deviation from the centre,
        the squares of its buckets' deviations, and the variance of a draw.
    """
    picked = sums.new_zeros(len(slots), math.prod(sums.shape[1:])).scatter_(1, slots, 1)
    tiles, moments = [], []
    step = 4 * rows_per_piece(len(slots))
    for tile, lowest in zip(sums.split(step), floor.split(step), strict=True):
        centred = tile - tile.mean(2, keepdim=True)
        variance = centred.square().mean(2).sum(1)
        parts = centred.flatten(1) / (variance + lowest).sqrt()[:, None]
        tiles.append(norms(picked @ parts.T, beyond))
        own = centred[..., 0]
        moments.append(
            torch.stack([tile[..., 0].sum(1), own.sum(1), own.square().sum(1), variance])
        )
    return join_norms(tiles), torch.cat(moments, 1)


def compiled_draws(
    sums: Tensor, floor: Tensor, slots: Tensor, beyond: float
) -> tuple[Tensor, Tensor]:
    """``general_draws`` on the CPU, adding up only the picked versions."""
    from torchstein._compiled.draws import draw_norms

    tiles, moments = draw_norms(sums, floor, slots, beyond)
    return join_norms(tiles), moments
