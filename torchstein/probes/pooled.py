"""Sums of site or pair probes, which add up small errors that lean the same way."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from torchstein._support.limits import rows_per_piece
from torchstein.model import Model
from torchstein.probes import terms
from torchstein.probes.base import Batch, Label, Probes, Weights
from torchstein.probes.products import Products
from torchstein.probes.residuals import Residuals
from torchstein.probes.whole_row import finite_density

#: The sites' mean logits are taken over about this many of the pilot's versions.
FIELD_ROWS = 256


class Pools(NamedTuple):
    """A sparse matrix: each entry's pool, probe and coefficient. And what each pool is called."""

    owners: Tensor
    members: Tensor
    coefficients: Tensor
    size: int
    label: Callable[[int], Label]


class Pooled(Probes):
    """T = Σ_k w_k T_k over the probes of a ``source``, whose bucket sums it reuses."""

    def __init__(self, name: str, weights: Weights, source: Products, pools: Pools) -> None:
        self.name, self.weights, self.source, self.pools = name, weights, source, pools
        owners, order = pools.owners.sort(stable=True)
        self.members, self.coefficients = pools.members[order], pools.coefficients[order]
        self.starts = torch.searchsorted(owners, torch.arange(pools.size, device=owners.device))
        events = self.coefficients.square() * torch.as_tensor(source.floor)[self.members]
        largest = events.new_zeros(pools.size).scatter_reduce_(0, owners, events, "amax")
        self.floor = self.residual_floor = largest

    def measure(self, batch: Batch) -> Tensor:
        sums = self.source.measure(batch)
        shares = self.coefficients.to(sums.dtype)
        pooled = embedding_bag(
            self.members, sums.flatten(1), self.starts, mode="sum", per_sample_weights=shares
        )
        return pooled.unflatten(1, sums.shape[1:])

    def residual(self, at: Residuals) -> Tensor:
        raise ValueError("in a family test, the rows that it measures would choose its terms too")

    def left_by_fit(self, model: Model) -> Probes | None:
        return None

    def label(self, index: int) -> Label:
        return self.pools.label(index)


class Distances(Pooled):
    """For each distance in the model's graph, the sum over its pairs of equal states.

    Each sum is taken less what the nearer ones predict. In a family test the fit does that.
    """

    def __init__(
        self, weights: Weights, pairs: Products, rings: dict[str, Tensor], fitted: bool = False
    ) -> None:
        self.rings, indicators = rings, pairs.indicators
        d, (first, second) = indicators.model.n_sites, pairs.terms.T
        alike = (first // d == second // d).nonzero()[:, 0]
        first, second = first[alike] % d, second[alike] % d
        keys = first.minimum(second) * d + first.maximum(second)
        found = {name: alike[_among(keys, ring)] for name, ring in rings.items()}
        # A sum over a few sites would only repeat their pairs.
        found = {name: members for name, members in found.items() if len(members) >= d / 2 > 2}
        self.ends = [pairs.terms[members] for members in found.values()]
        members = torch.cat([alike[:0], *found.values()])
        names = [
            f"total covariance of {name}" + ", allowing for nearer ones" * (k > 0 and not fitted)
            for k, name in enumerate(found)
        ]
        pools = Pools(
            torch.repeat_interleave(members.new_tensor(list(map(len, self.ends)))),
            members,
            torch.ones(len(members), device=members.device),
            len(names),
            [Label("distance", name) for name in names].__getitem__,
        )
        super().__init__("distance", weights, pairs, pools)
        self.contrasts = torch.eye(len(names), device=members.device)
        if len(names) > 1 and not fitted:
            pilot = indicators.centred_pilot
            spread = self._forms(pilot, pilot).T.double().cov(correction=0)
            root = torch.linalg.cholesky(spread + self.contrasts * (1 + 1e-6 * spread.trace()))
            self.contrasts = (root / root.diagonal()).inverse()

    def measure(self, batch: Batch) -> Tensor:
        sums = super().measure(batch)
        return torch.tensordot(self.contrasts.to(sums.dtype), sums, 1)

    def residual(self, at: Residuals) -> Tensor:
        centred, residuals = (values.transpose(0, 1).flatten(1) for values in at.by_indicator)
        values = self._forms(centred, residuals) @ self.contrasts.T.float()
        return at.totals(values.unflatten(0, at.by_indicator[1].shape[::2]))

    def left_by_fit(self, model: Model) -> Probes | None:
        if not isinstance(pairs := self.source.left_by_fit(model), Products):
            return None
        left = Distances(self.weights, pairs, self.rings, fitted=True)
        return left if left.pools.size else None

    def _forms(self, left: Tensor, right: Tensor) -> Tensor:
        """(rows, distances): Σ l_i r_j + l_j r_i over the pairs, from (indicators, rows) values."""
        sums, indicators = [], torch.arange(len(left), device=left.device)
        for ends in self.ends:
            own, order = ends.T.flatten().sort(stable=True)
            others, starts = ends.flip(1).T.flatten()[order], torch.searchsorted(own, indicators)
            sums.append(embedding_bag(others, left, starts, mode="sum").mul_(right).sum(0))
        return torch.stack(sums, 1)


class Strength(Pooled):
    """T = log μ less what the sites' mean ``fields`` add to it, which leaves its interactions.

    Where fields are strong they rule log μ, and hide couplings that a penalty has shrunk.
    """

    def __init__(self, weights: Weights, sites: Products, fields: Tensor) -> None:
        places = torch.arange(len(fields), device=fields.device)
        labels = [Label("strength", "log-probability that the rows owe to the interactions")]
        pools = Pools(torch.zeros_like(places), places, fields, 1, labels.__getitem__)
        super().__init__("strength", weights, sites, pools)

    def measure(self, batch: Batch) -> Tensor:
        return batch.totals(finite_density(batch)[..., None]) - super().measure(batch)


def mean_fields(sites: Products, density: Tensor) -> Tensor | None:
    """Each site probe's mean logit in the pilot, unless ``Strength`` would then add nothing."""
    indicators, model = sites.indicators, sites.indicators.model
    most = min(FIELD_ROWS, rows_per_piece(len(indicators.centres)))
    rows = indicators.pilot[: most + -most % indicators.n_versions]
    logits = model.all_logits(rows).float().mean(0)
    fields = (logits - logits[:, :1])[:, indicators.planes.long()].T.flatten()[indicators.used]
    whole = density[: len(rows)].float()
    left = whole - indicators.of(rows)[:, indicators.used] @ fields
    whole, left = whole - whole.mean(), left - left.mean()
    distinct = (whole @ left).square() < 0.8 * (whole @ whole) * (left @ left)
    return fields if distinct and left @ left > 1e-4 * whole @ whole else None


def _among(keys: Tensor, ordered: Tensor) -> Tensor:
    return ordered[torch.searchsorted(ordered, keys).clamp_(max=len(ordered) - 1)] == keys


def slopes(edges: Products) -> Pools:
    """For each site, its pair probes on the graph, each weighted by the model's covariance."""
    indicators, pilot = edges.indicators, edges.indicators.centred_pilot
    tiles = edges.terms.split(rows_per_piece(pilot.shape[1]))
    covariances = torch.cat([(pilot[t[:, 0]] * pilot[t[:, 1]]).mean(1) for t in tiles])
    return Pools(
        indicators.sites(edges.terms).T.flatten(),
        torch.arange(len(covariances), device=pilot.device).repeat(2),
        covariances.repeat(2),
        indicators.model.n_sites,
        _slope_label,
    )


def _slope_label(site: int) -> Label:
    return Label("slope", "agreement with its neighbours", (site,))


def ranks(pairs: Products) -> Pools:
    """For each pair of ordered sites, the covariance of their ranks, which spreads over states."""
    indicators, d = pairs.indicators, pairs.indicators.model.n_sites
    sites = indicators.sites(pairs.terms)
    keys, owners = (sites[:, 0] * d + sites[:, 1]).unique(return_inverse=True)
    sizes = sites.new_tensor(indicators.model.cardinalities)[sites]
    # A site with all its indicators can be centred freely, and that keeps the floor small.
    steps = indicators.planes[pairs.terms // d] - (sizes > 2) * (sizes - 1) / 2
    places = torch.arange(len(sites), device=sites.device)
    return Pools(owners, places, steps.prod(1).float(), len(keys), partial(_rank_label, keys, d))


def _rank_label(keys: Tensor, n_sites: int, index: int) -> Label:
    return Label("pair", "covariance of the states' ranks", divmod(int(keys[index]), n_sites))


def frequencies(sites: Products) -> Pools:
    """Each site's probe by itself, for a binary model."""
    places = torch.arange(len(sites.terms), device=sites.terms.device)
    ones = torch.ones(len(places), device=places.device)
    return Pools(sites.terms[:, 0], places, ones, sites.indicators.model.n_sites, sites.label)


def by_region(pools: Pools, regions: Tensor, measure: str) -> Pools:
    """From a pool for each site, one for each of the (regions, width) sites, padded with -1."""
    region, place = (regions >= 0).nonzero().T
    entry, members = terms.joined(regions[region, place], pools.owners, pools.size)
    label = partial(_region_label, regions, measure)
    return Pools(
        region[entry], pools.members[members], pools.coefficients[members], len(regions), label
    )


def _region_label(regions: Tensor, measure: str, index: int) -> Label:
    return Label("region", measure, tuple(sorted(s for s in regions[index].tolist() if s >= 0)))
