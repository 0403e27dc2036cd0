"""What a family test's findings show: each raw statistic in the data, and under the fit."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Generator

from torchstein.data.units import N_BUCKETS
from torchstein.goodness.combination import Scored
from torchstein.goodness.rows import Rows
from torchstein.goodness.tally import Tally
from torchstein.model import Model


def described(
    fitted: Model, scored: Sequence[Scored], rows: Rows, generator: Generator
) -> list[Scored]:
    """``scored`` with the means of its raw statistics in the rows, and in their copies.

    A fit by pseudolikelihood does not match the data's moments, so the copies' mean can lie on the
    wrong side. There, the mean that the probe's own score implies takes its place.
    """
    n_buckets = min(N_BUCKETS, len(rows.data)) if rows.units.plain else N_BUCKETS
    shape = (n_buckets, max(3, N_BUCKETS // len(rows.data)))
    tally = Tally(fitted, rows.units, shape, [family.probes for family in scored])
    tally.update(rows.data, rows.positions, generator)
    families = []
    for family in scored:
        means = tally.sums[family.probes.name] / tally.sizes.sum()
        observed, expected = means[..., 0].sum(1), means[..., 1:].mean(2).sum(1)
        implied = observed - family.scores * means.var(2).sum(1).sqrt()
        expected = expected.where((observed - expected) * family.scores > 0, implied)
        families.append(replace(family, observed=observed, expected=expected))
    return families
