"""Did this very model produce these dependent or unequally weighted rows?

A bucket's share is its rows' probes less the mean of their copies, which has mean zero under the
model however the rows depend on each other.
"""

from dataclasses import replace

import torch
from torch import Generator

from torchstein.goodness.draws import Draws
from torchstein.goodness.nulls.flips import Shares, flip_signs
from torchstein.goodness.nulls.versions import tallied
from torchstein.goodness.plan import Plan


def draw(plan: Plan, generator: Generator) -> Draws:
    """The default portfolio, by flipping the signs of blocks, groups or sets of weighted rows."""
    rows, tally = tallied(plan, generator)
    filled = tally.sizes.nonzero()[:, 0]
    evening = rows.units.evening(tally.sizes[filled])
    sizes, families, means = tally.sizes[filled] * evening, [], {}
    for probes in (family for family in tally.probes if not family.skewed):
        sums = tally.sums[probes.name]
        sums = sums if len(filled) == tally.n_buckets else sums[:, filled]
        own, copies, n_copies = sums[..., 0], sums[..., 1:], tally.n_versions - 1
        centres, weights = copies.mean(2), evening.to(sums.dtype)
        scatter = (copies - centres[..., None]).square_().sum(2) @ weights.square()
        alone = scatter * (n_copies + 1) / (n_copies * (n_copies - 1))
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
    scored = [
        replace(family, observed=observed, expected=expected)
        for family in scored
        for observed, expected in [means[family.probes.name]]
    ]
    return Draws(plan.model, rows, statistics, scored, obstacle)
