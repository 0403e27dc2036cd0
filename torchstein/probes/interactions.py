"""Probes of whether samples share a family's interactions, where each has its own fields."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Generator, Tensor

from torchstein._support.pieces import pieces_of
from torchstein.data.table import Data
from torchstein.model import Model, Versions
from torchstein.probes import terms
from torchstein.probes.base import Batch, Label, Probes
from torchstein.probes.indicators import Indicators
from torchstein.probes.portfolio import LARGEST_MATRIX, WEIGHTS
from torchstein.probes.products import Products
from torchstein.probes.residuals import Residuals, Sets, residual_sums
from torchstein.probes.samples import MOST_RANKED, Contrasts, Ranks
from torchstein.probes.whole_row import Scale

#: Families that a sample's own fields absorb, or that the pairs below replace.
_REPLACED = {"site", "population", "slope", "scale", "edge", "pair"}


class Strength(Scale):
    """The log-density. Once a sample has its own fields, only its interactions can be off."""

    def label(self, index: int) -> Label:
        return Label("scale", "overall strength of the interactions")


@dataclass
class _Within:
    """A family's residual form in one sample, about the means of that sample's ``codes``."""

    probes: Probes
    sample: int
    codes: Tensor
    means: dict[Any, Tensor] = field(default_factory=dict)

    def residual(self, at: Residuals) -> Tensor:
        assert at.covariates
        own, centring = copy.copy(at), (self.codes[None], at.counts.new_ones(1, len(self.codes)))
        own.sets = replace(at.sets, centring=centring, means=self.means)
        own.counts = at.counts * (at.covariates.values[..., 0] == self.sample)
        own.chances, own.residuals = at.chances, at.residuals
        if self.probes.needs_copies:
            own.versions = at.versions
        return self.probes.residual(own)


class FittedContrasts(Contrasts):
    """A sample's residual sum, less its share of all samples' sum. Its label is the covariate.

    A misfit that all samples have falls to each by its rows. What the fit absorbs falls to each by
    its information: any other share would leave the variance of a rare pair to its few events.
    """

    def __init__(
        self,
        probes: Probes,
        fitted: Model,
        data: Data,
        samples: Sequence[str],
        generator: Generator,
    ) -> None:
        assert data.covariates
        labels, sides = data.covariates.values[:, 0], samples if len(samples) > 2 else samples[:1]
        self.parts = [_Within(probes, k, data.codes[labels == k]) for k in range(len(samples))]
        counts = torch.ones(1, len(data), device=labels.device)
        sets = Sets([fitted], data.codes[None], counts, covariates=data.covariates[None])
        self.sums, squares = torch.cat(residual_sums(sets, self.parts, generator)).unbind(1)
        by_rows = counts.new_tensor([[len(part.codes) / len(data)] for part in self.parts])
        squares = squares + by_rows * probes.residual_floor
        misfit = self.sums.sum(0).square() / squares.sum(0)
        self.shares = by_rows + (squares / squares.sum(0) - by_rows) / (1 + misfit)
        super().__init__(probes, squares.shape[1], sides)

    def residual(self, at: Residuals) -> Tensor:
        sums = [part.residual(at) for part in self.parts]
        everyone, powers = torch.stack(sums).sum(0), sums[0].new_tensor([[1], [2]])
        contrasts = [
            (1 - share) ** powers * own + (-share) ** powers * (everyone - own)
            for share, own, _ in zip(self.shares, sums, self.samples, strict=False)
        ]
        return torch.cat(contrasts, 2)

    def raw_means(self, model: Model) -> tuple[Tensor, Tensor]:
        """Each probe's mean in its sample, and what it would be if the fit missed all alike."""
        parts = self.parts[: len(self.samples)]
        observed = torch.cat([_means(_about(self.probes, p.codes), model, p.codes) for p in parts])
        sizes = self.sums.new_tensor([[len(part.codes)] for part in self.parts])
        # A residual form counts a product's error once for each of its sites.
        order = max(2, len(self.label(0).sites))
        errors = (self.sums - self.shares * self.sums.sum(0)) / (order * sizes)
        return observed, observed - errors[: len(parts)].flatten()


def interaction_probes(
    portfolio: Sequence[Probes],
    fitted: Model,
    data: Data,
    samples: Sequence[str],
    generator: Generator,
) -> list[Probes]:
    """What the family's interactions fit, as contrasts between the samples.

    Whatever the family misses in all samples alike cancels in a contrast.
    """
    model, absorbed = fitted.typical(), fitted.absorbed_probes()
    indicators, graph = Indicators(model, data.codes), fitted.allowed_edges()
    every = not graph or len(graph[0]) == math.comb(model.n_sites, 2)
    kept = (absorbed - _REPLACED) | ({"synchrony"} if every else set())
    # Among dependent rows, the fit follows the noisier sample, whose interactions then look strong.
    probes: list[Probes] = [Strength(WEIGHTS["scale"])] if data.independent else []
    probes += [family for family in portfolio if family.name in kept]
    ranked = model.n_states > 2 and all(data.ordered) and model.n_sites <= MOST_RANKED
    if ranked:
        sites = torch.arange(model.n_sites, device=model.device)
        edges = graph[0] if graph else torch.combinations(sites)
        probes.append(Ranks(WEIGHTS["pair"], data.codes, edges, mapped="edge" not in absorbed))
    # One coupling for a pair of ordered sites says nothing of each pair of their states.
    if not ranked or "edge" in absorbed:
        if graph and not every:
            pairs = terms.on_sites(indicators, graph[0])
        else:
            pairs = terms.all_pairs(indicators, terms.MOST_PAIRED)
        weights = WEIGHTS["pair"]
        weights = weights if len(indicators.used) <= LARGEST_MATRIX else weights._replace(shared=0)
        probes.append(Products("pair", weights, indicators, pairs))
    return [FittedContrasts(family, fitted, data, samples, generator) for family in probes]


def _about(probes: Probes, codes: Tensor) -> Probes:
    """The same probes, with any products taken about the means of these rows."""
    if isinstance(probes, Ranks):
        return Ranks(probes.weights, codes, probes.sites)
    if isinstance(probes, Products):
        indicators = Indicators(probes.indicators.model, codes)
        return Products(probes.name, probes.weights, indicators, probes.terms)
    return probes


def _means(probes: Probes, model: Model, codes: Tensor) -> Tensor:
    """(probes,): each one's mean over the rows."""
    total = torch.zeros((), device=codes.device)
    for rows in pieces_of(codes, model):
        summaries = model.summaries(rows) if probes.needs_copies else {}
        versions = Versions(rows[None], {kind: value[None] for kind, value in summaries.items()})
        batch = Batch(model, versions, rows.new_zeros(len(rows), dtype=torch.long), 1)
        total = total + probes.measure(batch)[:, 0, 0]
    return total / len(codes)
