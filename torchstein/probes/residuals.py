"""The portfolio's probes in their residual form, which a family test takes at each set's own fit.

A statistic T becomes φ = Σ_i (T − E_μ[T | all sites but i]). A fit moves the mean of T itself
by as much as chance does, but φ is a function of the conditionals that were fitted.
"""

import copy
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torchstein import _compiled
from torchstein._support.limits import rows_per_piece
from torchstein._support.ranks import ALONE, Ranks
from torchstein.model import Model
from torchstein.probes.base import Batch, Probes
from torchstein.probes.indicators import Indicators
from torchstein.probes.products import Products
from torchstein.probes.whole_row import Population, Scale

#: Added to the squares of probes that are sums over sites.
FLOOR = 0.25
#: The families that a fit absorbs along with another, because they are sums of its probes.
_SUMS_OF = {"population": "site", "synchrony": "pair", "edge": "pair", "path": "triple"}


def unabsorbed(model: Model, probes: list[Probes]) -> list[Probes]:
    """The families that a fit of ``model`` does not set to about zero."""
    absorbed = model.absorbed_probes()
    return [family for family in probes if not absorbed & {family.name, _SUMS_OF.get(family.name)}]


def has_residual_form(probes: Probes) -> bool:
    """Whether ``residual_sums`` can take this family."""
    return isinstance(probes, Products | Population | Scale)


def residual_sums(
    model: Model, codes: Tensor, counts: Tensor, probes: list[Probes], ranks: Ranks = ALONE
) -> list[tuple[Tensor, Tensor]]:
    """For each family, Σ φ and √(Σ φ² + floor) over distinct rows that occur ``counts`` times."""
    indicators, counts = Indicators(model, codes[:1]), counts.float()
    step = rows_per_piece(model.n_sites * model.n_states) // 4 + 1
    pieces = list(zip(codes.split(step), counts.split(step), strict=True))
    n_rows = ranks.total(counts.sum())
    indicators.centres = ranks.total(sum(n @ indicators.of(rows) for rows, n in pieces) / n_rows)
    probes = [_recentred(family, codes, counts / n_rows, ranks) for family in probes]
    moments = [torch.zeros((), dtype=torch.float64)] * len(probes)
    for rows, count in pieces:
        piece = _Piece(model, indicators, rows, count)
        moments = [total + piece.moments(f) for total, f in zip(moments, probes, strict=True)]
    floors = [family.floor if isinstance(family, Products) else FLOOR for family in probes]
    return [
        (total.float(), (squares + floor).sqrt().float())
        for (total, squares), floor in zip(map(ranks.total, moments), floors, strict=True)
    ]


def _recentred(probes: Probes, codes: Tensor, shares: Tensor, ranks: Ranks) -> Probes:
    """The family with this set's own moments of the counts, as the data had its own."""
    if not isinstance(probes, Population):
        return probes
    own, values = copy.copy(probes), probes.counts.of(codes)
    own.counts = copy.copy(probes.counts)
    own.counts.centre = ranks.total(shares @ values)
    variance, third = (ranks.total(shares @ (values - own.counts.centre) ** k) for k in (2, 3))
    own.counts.spread = variance.sqrt().clamp(min=0.5)
    own.counts.lean = third / own.counts.spread.square()
    return own


def conditional_chances(model: Model, codes: Tensor) -> Tensor:
    """(rows, planes, sites): the chance of each indicator, given the rest of its row."""
    if model.n_states == 2:
        return model.log_odds(codes).float().sigmoid()[:, None]
    return model.all_logits(codes).float().softmax(2).mT.contiguous()


def product_probes(centred: Tensor, residuals: Tensor, terms: Tensor) -> Tensor:
    """(terms, rows): φ = Σ_k r_k Π_{l≠k} c_l over each term's members, from (indicators, rows)."""
    product, probe = centred[terms[:, 0]], residuals[terms[:, 0]]
    for members in terms.T[1:]:
        probe = probe * centred[members] + product * residuals[members]
        product = product * centred[members]
    return probe


def general_moments(centred: Tensor, residuals: Tensor, counts: Tensor, terms: Tensor) -> Tensor:
    """(2, terms): Σ φ and Σ φ² of ``product_probes``, on any device."""
    # The extra rows are the ones that padding picks.
    centred = torch.cat([centred, torch.ones_like(centred[:1])])
    residuals = torch.cat([residuals, torch.zeros_like(residuals[:1])])
    moments = []
    for tile in terms.split(rows_per_piece(len(counts))):
        probe = product_probes(centred, residuals, tile)
        moments.append(torch.stack([probe @ counts, probe.square() @ counts]))
    return torch.cat(moments, 1).double()


@dataclass(frozen=True)
class _Piece:
    """Some distinct rows, how often each occurs, and the model's conditionals on them."""

    model: Model
    indicators: Indicators
    codes: Tensor
    counts: Tensor

    def moments(self, probes: Probes) -> Tensor:
        """(2, probes): Σ φ and Σ φ²."""
        if isinstance(probes, Products):
            if not _compiled.serves(self.codes):
                return general_moments(*self.by_indicator, self.counts, probes.terms)
            from torchstein._compiled.residual_products import product_moments

            return product_moments(*self.by_indicator, self.counts, probes.terms)
        values = self.of_counts(probes) if isinstance(probes, Population) else self.confidence
        return torch.stack([self.counts @ values, self.counts @ values.square()]).double()

    @cached_property
    def chances(self) -> Tensor:
        """(rows, planes, sites): the conditional chance of each indicator."""
        return conditional_chances(self.model, self.codes)

    @cached_property
    def shown(self) -> Tensor:
        """(rows, planes, sites): the indicators."""
        return self.indicators.of(self.codes).view_as(self.chances)

    @cached_property
    def residuals(self) -> Tensor:
        """(rows, planes, sites)."""
        return self.shown - self.chances

    @cached_property
    def by_indicator(self) -> tuple[Tensor, Tensor]:
        """The centred indicators and their residuals, each (indicators, rows)."""
        centred = self.shown.flatten(1) - self.indicators.centres
        return centred.T.contiguous(), self.residuals.flatten(1).T.contiguous()

    @cached_property
    def confidence(self) -> Tensor:
        """(rows, 1): φ for T = log μ."""
        binary = self.model.n_states == 2
        logits = self.chances.logit(1e-7) if binary else self.chances.clamp(min=1e-30).log()
        return (self.residuals * logits).sum((1, 2))[:, None]

    @cached_property
    def steps(self) -> tuple[Tensor, Tensor]:
        """(rows, planes) each: how many sites a redraw would bring into a state, and take out."""
        entering = self.residuals.clamp(max=0).sum(2).neg_()
        return entering, self.residuals.sum(2) + entering

    def rates(self, probes: Population) -> Tensor:
        """(shifts, rows, counts): the expected redraws that shift a count by 1 − q … q − 1."""
        q, (entering, leaving) = self.model.n_states, self.steps
        if q == 2:
            return torch.stack([leaving, torch.zeros_like(leaving), entering])
        rates = entering.new_zeros(2 * q - 1, len(entering), len(probes.counts.names))
        if probes.counts.summed:
            shifts = (
                torch.arange(q - 1, 2 * q - 1, device=rates.device)[:, None] - self.codes[:, None]
            )
            rates[..., 0].T.scatter_add_(1, shifts.flatten(1), self.chances.flatten(1))
        if probes.counts.states:
            rates[q - 2, :, -q:], rates[q, :, -q:] = leaving, entering
        return rates

    def of_counts(self, probes: Population) -> Tensor:
        """(rows, probes): φ for functions of the population counts."""
        rates = self.rates(probes)
        middle = len(rates) // 2
        shifts = torch.arange(-middle, middle + 1, device=rates.device)[:, None, None]
        batch = Batch.of(self.model, self.codes[None])
        # The shifted counts stand where the counts of a row's versions would.
        batch.memo[probes.counts] = probes.counts.of(self.codes) + shifts
        values = probes.values(batch)
        if probes.name == "shape":
            rates = rates[..., :1]
        return (rates * (values[middle] - values)).sum(0)
