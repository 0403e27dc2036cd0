"""The exact bootstrap, after Besag and Clifford (1989): a draw picks one version of each bucket."""

import math

import torch
from torch import Generator, Tensor

from torchstein import _compiled
from torchstein.goodness.combination import Scored, join_norms, norms, threshold
from torchstein.goodness.tally import Accumulator
from torchstein.probes.base import Probes

TILE = 2**14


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


def exact_bootstrap(sums: Accumulator, n_resamples: int, generator: Generator) -> list[Scored]:
    """Every family's norms in the data and in each draw."""
    picks = pick_versions(sums.n_buckets, sums.n_versions, n_resamples, generator)
    slots = picks + sums.n_versions * torch.arange(sums.n_buckets, device=picks.device)
    return [_score(probes, sums.sums[probes.name], slots, sums.n_rows) for probes in sums.probes]


def _score(probes: Probes, sums: Tensor, slots: Tensor, n_rows: int) -> Scored:
    n_probes, n_buckets, n_versions = sums.shape
    floor = torch.as_tensor(probes.floor, dtype=sums.dtype, device=sums.device).expand(n_probes)
    draw = compiled_draws if _compiled.serves(sums) else general_draws
    family_norms, moments = draw(sums, floor + 1e-30, slots, threshold(n_probes))
    total, deviation, own, variance = moments
    inflation = n_versions / (n_versions - 1)
    copies = (n_versions * variance - inflation * own).relu() / max(1, n_versions - 2)
    # Under a gross misfit, rare products vary far more in the data than in the copies.
    scatter = inflation * (own - deviation.square() / n_buckets)
    spread = (inflation * copies.maximum(scatter / 2) + floor + 1e-30).sqrt()

    def noise(indices: Tensor) -> Tensor:
        chosen = sums[indices, :, 1:]
        return (chosen - chosen.mean(2, keepdim=True)).flatten(1)

    return Scored(
        probes=probes,
        norms=family_norms,
        standardised=deviation / (variance + floor + 1e-30).sqrt(),
        scores=inflation * deviation / spread,
        observed=total / n_rows,
        expected=(total - inflation * deviation) / n_rows,
        noise=noise,
    )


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
    for tile, lowest in zip(sums.split(TILE), floor.split(TILE), strict=True):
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
