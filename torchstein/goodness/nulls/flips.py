"""Draws that flip the signs of buckets' shares, for given models and for families alike.

Flips are exact where the shares are independent and symmetric. Blocks of rows are not quite
independent, and the shares of a rare event are far from symmetric, so both are allowed for.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor

from torchstein._support.limits import rows_per_piece
from torchstein.goodness.combination import Scored, combine, join_norms, norms, pvalue, threshold
from torchstein.goodness.draws import NOTHING_LEFT
from torchstein.goodness.nulls.memory import Memory
from torchstein.goodness.nulls.picks import signed_norms
from torchstein.goodness.patterns import top_eigenvalues
from torchstein.probes.base import Probes
from torchstein.results.types import LEVEL

#: An error beyond this many standard deviations is real, and must not widen the draws.
REAL = 4.0
#: A probe is left out if the model expects fewer independent events, unless many buckets show some.
FEWEST_EVENTS, MANY_CARRIERS = 0.5, 8
#: The draws have at least this share of the variance that the model expects.
LEAST_SPREAD = 0.4


class Shares(NamedTuple):
    """One family's sums, each split among the buckets.

    Attributes:
        parts: (probes, buckets) shares, which have mean zero under the hypothesis.
        alone: (probes,) the variance that the model gives their total, for independent rows.
        floor: A quarter of the square of what one rare event adds.
    """

    probes: Probes
    parts: Tensor
    alone: Tensor
    floor: Tensor | float


def flip_signs(
    families: Sequence[Shares],
    sizes: Tensor,
    levels: Tensor | None,
    n_draws: int,
    generator: Generator,
) -> tuple[np.ndarray, list[Scored], str | None]:
    """The statistic in the data and each draw, its families, and any obstacle to a verdict.

    Args:
        families: The shares.
        sizes: (buckets,) the weight of each bucket's rows.
        levels: For buckets that follow each other in time, (features, buckets) sums of features
            of the rows that would show a slow drift.
        n_draws: The number of draws.
        generator: For the signs.
    """
    families = [
        family._replace(floor=torch.as_tensor(family.floor).to(family.alone))
        for family in families
        if family.alone.any()
    ]
    if not families:
        return np.zeros(1), [], NOTHING_LEFT
    fractions = sizes / sizes.sum()
    totals = [family.parts.sum(1) for family in families]
    spreads = [
        f.parts - total[:, None] * fractions for f, total in zip(families, totals, strict=True)
    ]
    memory = Memory.none(fractions)
    if levels is not None:
        scaled = [
            s / (s.square().sum(1) + f.alone + f.floor + 1e-20).sqrt()[:, None]
            for f, s in zip(families, spreads, strict=True)
        ]
        memory = Memory.of(scaled, levels, fractions)
    spreads, fractions = [memory.widened(spread) for spread in spreads], memory.merged(fractions)
    signs = torch.randint(2, (n_draws, len(fractions)), generator=generator, device=sizes.device)
    multipliers = torch.cat([1 - 2 * signs, memory.multipliers(n_draws, generator)], 1).float()
    # Centring took each bucket's share of the rows from its variance.
    restored = 1 / (1 - fractions.square().sum()).clamp(min=0.05)
    squares = [spread.square().sum(1) * restored for spread in spreads]
    effects = _design_effects(families, squares)
    scored = [
        _score(*each, fractions, memory, multipliers, generator)
        for each in zip(families, totals, spreads, squares, effects, strict=True)
    ]
    statistics = combine(scored)
    if memory.obstacle and pvalue(statistics) > max(LEVEL / 10, 1 / len(statistics)):
        # So long a memory is measured only roughly, and only overwhelming evidence outweighs it.
        return np.zeros(1), [], memory.obstacle
    return statistics, scored, None


def _design_effects(families: Sequence[Shares], squares: Sequence[Tensor]) -> list[float]:
    """For each family, the factor by which dependence raises its variances.

    A family with few probes, or with rare ones, leans on the others.
    """
    pairs = list(zip(families, squares, strict=True))
    clump = max(1.0, *(float(own.sum() / (f.alone + f.floor).sum()) for f, own in pairs))
    sums = [
        torch.stack([own, f.alone]) @ (f.alone + clump * f.floor + 1e-20).reciprocal()
        for f, own in pairs
    ]
    shown, expected = torch.stack(sums).T
    return ((shown + 2 * shown.sum() / expected.sum()) / (expected + 2)).tolist()


def _score(
    family: Shares,
    total: Tensor,
    spread: Tensor,
    squares: Tensor,
    effect: float,
    fractions: Tensor,
    memory: Memory,
    multipliers: Tensor,
    generator: Generator,
) -> Scored:
    expected, floor = effect * family.alone, max(effect, 1) ** 2 * family.floor + 1e-20

    def variance(own: Tensor) -> Tensor:
        # A probe's own squares are noisy, and would turn the skew of thousands into a bias.
        return (expected + floor).maximum(own / (1 + 5 * (2 / len(fractions)) ** 0.5))

    slow, known = memory.slow_part(spread, variance(squares))
    error = (variance(squares) + slow.square().sum(1)).sqrt()
    parts = spread + total.clamp(-REAL * error, REAL * error)[:, None] * fractions
    own = parts.square().sum(1)
    carriers = own.square() / parts.square().square_().sum(1).clamp(min=1e-30)
    carried = (expected >= 4 * FEWEST_EVENTS * floor) | (
        (carriers >= MANY_CARRIERS) & (own > 2 * expected)
    )
    # Otherwise the probes that a signal moves would fill the draws' norms, and hide the others.
    unknown = (slow - known).square().sum(1)
    scale = carried * (variance(own) + unknown).rsqrt()
    columns, standardised = torch.cat([parts, slow], 1) * scale[:, None], total * scale
    columns, standardised = memory.discounted(columns, standardised, known * scale[:, None])
    # Where the expected events never came, the shares are too alike to show how the total varies.
    lacking = (LEAST_SPREAD * expected - own).relu().sqrt() * scale
    beyond, n_signs = threshold(len(total)), len(fractions)
    places, whole = family.probes.matrix_places(), []
    special = (lacking > 0) | columns[:, n_signs:].any(1) | (places is not None)
    tiles = []
    if len(usual := columns[~special, :n_signs]):
        tiles.append(signed_norms(usual, multipliers[:, :n_signs], beyond))
    for tile in filter(len, special.nonzero()[:, 0].split(rows_per_piece(16 * len(multipliers)))):
        draws = multipliers @ columns[tile].T
        if len(few := lacking[tile].nonzero()[:, 0]):
            noise = torch.randn(len(draws), len(few), generator=generator, device=draws.device)
            draws.index_add_(1, few, noise.float() * lacking[tile[few]])
        tiles.append(norms(draws, beyond))
        whole += [] if places is None else [draws]
    joint = None
    if places is not None:
        joint = top_eigenvalues(places, torch.cat([standardised[None], torch.cat(whole, 1)]))
    return Scored(
        joint=joint,
        probes=family.probes,
        norms=torch.cat([norms(standardised[None], beyond), join_norms(tiles)]),
        standardised=standardised,
        scores=standardised * ((variance(own) + unknown) / (variance(squares) + unknown)).sqrt(),
        noise=lambda indices: spread[indices],
    )
