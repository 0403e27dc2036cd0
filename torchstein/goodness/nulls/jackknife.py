"""Could some model of the family have produced these rows? All of them count, however they depend.

The family is fitted to all rows, and again without each bucket of whole units. How much a probe's
sum changes is that bucket's share of it, with what the fit absorbs already taken out.
"""

import torch
from torch import Generator, Tensor
from torch.nn.utils.rnn import pad_sequence

from torchstein.data.covariates import Covariates
from torchstein.data.table import Data
from torchstein.data.units import Units
from torchstein.fitting.family import refit_weighted
from torchstein.fitting.losses import distinct_rows
from torchstein.goodness.draws import Draws
from torchstein.goodness.nulls.flips import Shares, flip_signs
from torchstein.goodness.nulls.refitted import completed, free_probes
from torchstein.goodness.plan import Plan
from torchstein.goodness.trends import detrended
from torchstein.model import Model
from torchstein.probes.base import LEAST_VARIANCE, Probes
from torchstein.probes.indicators import Indicators
from torchstein.probes.residuals import Sets, residual_sums


def draw(plan: Plan, generator: Generator) -> Draws:
    """The family test by jackknife. The ranks share out the refits."""
    start, rows = completed(plan, generator)
    data, units, ranks = rows.data, rows.units, plan.options.ranks
    buckets = units.buckets(data, generator, block=-(-len(data) // units.n_blocks(len(data))))
    buckets = buckets.unique(return_inverse=True)[1]
    weights = _weights(data, units, buckets)
    z = data.covariates
    codes, by_bucket = _by_bucket(data.codes, buckets, weights, merge=not z)
    size = float(weights.sum())
    fitted = refit_weighted(start, codes, by_bucket.sum(0, keepdim=True), size, z)[0]
    probes = free_probes(plan, fitted, data.codes, generator)
    own = torch.arange(ranks.rank, len(by_bucket), ranks.size, device=buckets.device)
    fits = refit_weighted(fitted, codes, by_bucket.sum(0) - by_bucket[own], size, z)
    if any(family.needs_copies for family in probes):
        # Equal rows must not share their copies.
        codes, by_bucket = _by_bucket(data.codes, buckets, weights, merge=False)
    counts = by_bucket.sum(0, keepdim=True)
    centring = (codes[None], counts)
    sets = Sets(
        [fitted, *fits],
        codes[None],
        torch.cat([counts, counts - by_bucket[own]]),
        centring,
        z and z[None],
    )
    sums = residual_sums(sets, probes, generator)
    unfitted = residual_sums(_apart(fitted, codes, by_bucket, centring, z), probes, generator)
    alone = _if_independent(fitted, data, weights, probes, centring, generator)
    families = []
    for family, refitted, raw, variance in zip(probes, sums, unfitted, alone, strict=True):
        without = raw.new_zeros(len(raw), raw.shape[2]).index_copy_(0, own, refitted[1:, 0])
        families.append(
            _shares(
                family, refitted[0, 0], ranks.total(without), raw[:, 0], variance, by_bucket.sum(1)
            )
        )
    means = _site_means(fitted, codes, by_bucket) if units.serial else None
    if z and units.serial:
        means = (by_bucket @ detrended(fitted, data).float()).T
    statistics, scored, obstacle = flip_signs(
        families, by_bucket.sum(1), means, plan.n_draws, generator
    )
    return Draws(fitted, rows, statistics, scored, obstacle)


def _weights(data: Data, units: Units, buckets: Tensor) -> Tensor:
    """(rows,): scaled so that they add up to as much as their squares do."""
    weights = units.evening(buckets.bincount().double())[buckets]
    if data.weights is not None:
        weights = data.weights / data.weights.max()
    return (weights * weights.sum() / weights.square().sum()).float()


def _by_bucket(
    codes: Tensor, buckets: Tensor, weights: Tensor, merge: bool
) -> tuple[Tensor, Tensor]:
    """The distinct rows, and (buckets, those rows): their weight in each bucket."""
    kinds = torch.arange(len(codes), device=codes.device)
    if merge:
        codes, kinds = distinct_rows(codes)
    table = weights.new_zeros(int(buckets.max()) + 1, len(codes))
    return codes, table.index_put_((buckets, kinds), weights, accumulate=True)


def _apart(
    fitted: Model,
    codes: Tensor,
    by_bucket: Tensor,
    centring: tuple[Tensor, Tensor],
    z: Covariates | None,
) -> Sets:
    """Each bucket as a set of its own."""
    rows = pad_sequence([weights.nonzero()[:, 0] for weights in by_bucket], True, -1)
    counts = by_bucket.gather(1, rows.relu()) * (rows >= 0)
    return Sets([fitted], codes[rows], counts, centring, z and z[rows])


def _if_independent(
    fitted: Model,
    data: Data,
    weights: Tensor,
    probes: list[Probes],
    centring: tuple[Tensor, Tensor],
    generator: Generator,
) -> list[Tensor]:
    """The variance of each sum for independent rows of the fit, from copies of the rows.

    The rows' own squares would make a rare event that never came look like a certain error.
    """
    # Four copies of each row, or a large sample of those.
    rows = torch.randperm(4 * len(data), generator=generator, device=weights.device)[: 2**14] % len(
        data
    )
    z = data.covariates and data.covariates[rows]
    copies = fitted.given(z).advance(data.codes[rows], 8, generator)
    squares = weights[rows].square() * (weights.square().sum() / weights[rows].square().sum())
    merge = not (z or any(family.needs_copies for family in probes))
    codes, counts = _by_bucket(copies, torch.zeros_like(rows), squares, merge)
    sums = residual_sums(
        Sets([fitted], codes[None], counts, centring, z and z[None]), probes, generator
    )
    return [family[0, 1] for family in sums]


def _shares(
    probes: Probes, total: Tensor, without: Tensor, raw: Tensor, alone: Tensor, sizes: Tensor
) -> Shares:
    """From a probe's sum, and (buckets, probes) its sums ``without`` each bucket and within it."""
    parts = (sizes / sizes.sum())[:, None]
    # The jackknife gives only the spread. Its correction of the total would reject too often.
    changes = total - without
    spread, unfitted = changes - parts * changes.sum(0), raw - parts * total
    free = (spread.square().sum(0) / (unfitted.square().sum(0) + 1e-12)).clamp(max=1)
    kept = free > LEAST_VARIANCE
    return Shares(
        probes, ((spread + parts * total) * kept).T, alone * free * kept, probes.residual_floor
    )


def _site_means(fitted: Model, codes: Tensor, by_bucket: Tensor) -> Tensor:
    """(features, buckets): the sum of each indicator over each bucket's rows."""
    indicators, step = Indicators(fitted, codes[:1]), 2**12
    pieces = zip(codes.split(step), by_bucket.split(step, 1), strict=True)
    return torch.stack([weights @ indicators.of(rows) for rows, weights in pieces]).sum(0).T
