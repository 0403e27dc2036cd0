"""Did this very model produce these dependent or unequally weighted rows?

A bucket's share is its rows' probes less the mean of their copies, which has mean zero under the
model however the rows depend on each other.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Generator, Tensor

from torchstein.goodness.draws import Draws
from torchstein.goodness.nulls.flips import Shares, flip_signs
from torchstein.goodness.nulls.versions import among_copies, tallied
from torchstein.goodness.plan import Plan


def draw(plan: Plan, generator: Generator) -> Draws:
    """The default portfolio, by flipping the signs of blocks, groups or sets of weighted rows."""
    rows, tally = tallied(plan, generator)
    filled = tally.sizes.nonzero()[:, 0]
    evening = rows.units.evening(tally.sizes[filled])
    sizes, families, means = tally.sizes[filled] * evening, [], {}
    n_copies = tally.n_versions - 1
    contrasts = _contrasts(n_copies)
    for probes in (family for family in tally.probes if not family.skewed):
        sums = tally.sums[probes.name]
        sums = sums if len(filled) == tally.n_buckets else sums[:, filled]
        # One product is far faster than reductions along so short an axis.
        turned, weights = (
            (contrasts.to(sums) @ sums.flatten(0, 1).T).view(-1, *sums.shape[:2]),
            evening.to(sums.dtype),
        )
        own, centres = sums[..., 0], turned[0]
        alone = (
            turned[1:].square().sum(0)
            @ weights.square()
            * (n_copies + 1)
            / (n_copies * (n_copies - 1))
        )
        families.append(
            Shares(probes, ((own - centres) * weights).float(), alone.float(), probes.floor)
        )
        means[probes.name] = torch.stack([own, centres]) @ weights / float(sizes.sum())
    sites = tally.sums.get("site", tally.sums[tally.probes[0].name])[:, filled]
    # A drift that the covariates explain is in the copies too.
    levels = sites[..., 0] - (sites[..., 1:].mean(2) if rows.data.covariates else 0)
    statistics, scored, obstacle = flip_signs(
        families,
        sizes.float(),
        levels.float() if rows.units.serial else None,
        plan.n_draws,
        generator,
    )
    # The copies outnumber the buckets, so they show better how an error in one probe moves others.
    scored = [
        replace(family, observed=observed, expected=expected, noise=noise)
        for family in scored
        for observed, expected in [means[family.probes.name]]
        for noise in [partial(among_copies, tally.sums[family.probes.name])]
    ]
    return Draws(plan.model, rows, statistics, scored, obstacle)


def _contrasts(n_copies: int) -> Tensor:
    """(copies, versions): the copies' mean, and orthonormal differences among them."""
    basis = torch.linalg.qr(torch.ones(n_copies, n_copies, dtype=torch.float64).tril()).Q.T
    basis[0] = 1 / n_copies
    return torch.nn.functional.pad(basis, (1, 0))
