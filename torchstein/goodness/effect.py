"""The size of a misfit per row, on a scale that is the same for every model."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchstein.goodness.tally import Tally


def effect_size(sums: Tally) -> tuple[float, float] | tuple[None, None]:
    """|δ|² / (1 + v) and its standard error, for δ = data − copies in the sites and pairs as spins.

    v is the variance of one row's copies along δ, so that probes that move together count less.
    No probe is divided by its own spread, which would give each model another yardstick. Only
    products of different buckets enter |δ|², which therefore has mean zero under the model.
    """
    filled = sums.sizes.nonzero()[:, 0]
    if len(filled) < 3:
        return None, None
    contrast = torch.full((sums.n_versions,), 1 / (1 - sums.n_versions), device=filled.device)
    contrast[0] = 1
    products = filled.new_zeros(sums.n_buckets, sums.n_buckets, dtype=torch.float64)
    along = products.new_zeros(sums.n_buckets, sums.n_versions)
    for values, weights in _spins(sums):
        errors = (values.flatten(0, 1) @ contrast.to(values.dtype)).view(len(values), -1)
        weighted = errors * weights
        products += errors.T @ weighted
        along += (weighted.sum(1) @ values.flatten(1)).view_as(along)
    variance = float(along[:, 1:].var(1).sum() / (products.sum() * float(sums.sizes.sum()) + 1e-30))
    sizes = sums.sizes[filled].double()
    products = products[filled][:, filled].fill_diagonal_(0) / (1 + variance)
    pairs = sizes.outer(sizes).fill_diagonal_(0)
    size = float(products.sum() / pairs.sum())
    without = (products.sum() - 2 * products.sum(1)) / (pairs.sum() - 2 * pairs.sum(1))
    jackknife = float(without.std(correction=0)) * math.sqrt(len(sizes) - 1)
    of_variance = math.sqrt(2 / (len(sizes) * (sums.n_versions - 2))) * variance / (1 + variance)
    return size, math.hypot(jackknife, size * of_variance)


def _spins(sums: Tally) -> Iterator[tuple[Tensor, Tensor | float]]:
    """The sums behind an effect size, and the weights of their squares.

    A family without sites and pairs has its own probes, in standard deviations of one row.
    """
    mapped = {probes.name: probes.mapped_sites() for probes in sums.probes}
    for probes in sums.probes:
        values = sums.sums[probes.name]
        if (sites := mapped[probes.name]) is not None:
            # A spin varies twice as widely as its indicator.
            yield values, 4 ** sites.shape[1]
        elif all(other is None for other in mapped.values()):
            variance = values[..., 1:].var(2).sum(1) + probes.floor + 1e-30
            yield values, float(sums.sizes.sum()) / variance[:, None]
