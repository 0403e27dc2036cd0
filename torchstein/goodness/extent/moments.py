"""The probes that sizes are found for, and their means and spreads under the model."""

import math
from functools import cached_property, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from torchstein._support.limits import rows_per_piece
from torchstein._support.pieces import in_pieces
from torchstein.exact.enumeration import log_probabilities, states
from torchstein.goodness.extent.evidence import Evidence
from torchstein.model import Model, Versions
from torchstein.probes.indicators import Indicators
from torchstein.probes.portfolio import PILOT_VERSIONS, portfolio
from torchstein.probes.products import Products, kind_of
from torchstein.probes.whole_row import Counts
from torchstein.results.types import Finding
from torchstein.sampling.survey import rough_rows, survey

#: A model with up to so many states is listed. Otherwise it is drawn, so many times for each row.
MOST_LISTED, DRAWS_PER_ROW, FEWEST_DRAWS = 2**16, 8, 2**13
#: Unless a tolerance needs more, each move of the draws gets this ``Model.sweep_work`` in all.
WORK, FEWEST_DEAR = 2e8, 2**11
#: Products of more sites are mostly rare events, so only those that findings name are bounded.
WIDEST = 4
#: A value of the row's total is a probe of its own if the model gives it this chance.
COMMON = 0.02


class Law(NamedTuple):
    """Rows with their shares under the model, and the number of draws that they are worth."""

    codes: Tensor
    shares: Tensor
    size: float


def law_of(model: Model, evidence: Evidence) -> Law | None:
    """All the model's states, or else rows drawn from it. None if none can be drawn."""
    if math.prod(model.cardinalities[:64]) <= MOST_LISTED and model.n_sites <= 64:
        shares = log_probabilities(model).exp()
        return Law(states(model)[shares > 0], shares[shares > 0].float(), math.inf)
    n_rows = max(FEWEST_DRAWS, int(DRAWS_PER_ROW * evidence.units.worth))
    most = min(2 * FEWEST_DRAWS, 4 * rows_per_piece(model.n_sites))
    n_rows = min(n_rows, max(most, len(evidence.data) * evidence.whole))
    affordable = max(FEWEST_DEAR, int(WORK / survey(model).sweeps / model.sweep_work()))
    n_chains = None if evidence.whole else affordable
    codes = rough_rows(model, n_rows, evidence.generator("law"), n_chains)
    if codes is None:
        return None
    return Law(codes, torch.full((len(codes),), 1 / len(codes), device=codes.device), len(codes))


def indicators_of(finding: Finding, indicators: Indicators) -> list[int] | None:
    """Those whose product a finding is about, if it is about one."""
    model = indicators.model
    if not finding.sites or finding.kind != kind_of(finding.sites):
        return None
    if model.n_states == 2:
        return list(finding.sites)
    named = zip(finding.sites, finding.states, strict=False)
    return [model.states[i].index(state) * model.n_sites + i for i, state in named] or None


class Terms:
    """(terms, order) products of one order, added up with a matrix product where most are there."""

    def __init__(self, members: Tensor, width: int) -> None:
        self.members, self.kind = members, kind_of(tuple(range(members.shape[1])))
        stems, self.stem = members.new_zeros(1, 0), members.new_zeros(len(members))
        for column in members.T[:-1]:
            keys, self.stem = (self.stem * width + column).unique(return_inverse=True)
            stems = torch.cat([stems[keys // width], keys[:, None] % width], 1)
        self.stems = stems if len(stems) * width < 50 * len(members) else None

    def sums(self, factors: Tensor, shares: Tensor) -> Tensor:
        """(terms,): the weighted sums of the products of (indicators, rows) factors."""
        step = rows_per_piece(4 * len(shares))
        if self.stems is None:
            # Small pieces stay in the processor's cache.
            pieces = self.members.split(max(1, step // 8) if shares.is_cpu else step)
            return torch.cat([products(factors, piece) @ shares for piece in pieces])
        tiles = [(products(factors, t) * shares) @ factors.T for t in self.stems.split(step)]
        return torch.cat(tiles)[self.stem, self.members[:, -1]]


def products(factors: Tensor, members: Tensor) -> Tensor:
    """(terms, rows) from (indicators, rows) factors."""
    if not members.shape[1]:
        return factors.new_ones(len(members), factors.shape[1])
    return reduce(Tensor.mul_, (factors.index_select(0, column) for column in members.T))


class Moments:
    """The test's products of indicators, centred on the model's means, and probes of whole rows.

    Attributes:
        terms: The products, by order.
        reaches: For each of them, the most that one row can add.
    """

    def __init__(self, model: Model, law: Law, evidence: Evidence, found: list[Finding]) -> None:
        self.model, self.law, generator = model, law, evidence.generator("pilot")
        pilot = torch.cat(
            [
                codes[shares.multinomial(PILOT_VERSIONS // 2, True, generator=generator)].long()
                for codes, shares in (law[:2], (evidence.codes, evidence.shares))
            ]
        )
        self.indicators, self.counts = Indicators(model, pilot), Counts(model, pilot)
        self.step = rows_per_piece(width := len(self.indicators.centres))
        pieces = zip(law.codes.split(self.step), law.shares.split(self.step), strict=True)
        self.centres = torch.stack([s @ self.indicators.of(c) for c, s in pieces]).sum(0)
        searched = portfolio(model, Versions(pilot[None], {}))
        sets = [
            family.terms
            for family in searched
            if isinstance(family, Products) and family.terms.shape[1] <= WIDEST
        ]
        named = (indicators_of(finding, self.indicators) for finding in found)
        sets += [pilot.new_tensor([members]) for members in named if members]
        self.terms = [
            Terms(torch.cat([part for part in sets if part.shape[1] == order]), width)
            for order in sorted({part.shape[1] for part in sets})
        ]
        reach = self.centres.maximum(1 - self.centres)
        self.reaches = [reach[terms.members].prod(1) for terms in self.terms]

    def factors(self, codes: Tensor) -> Tensor:
        """(indicators, rows): centred indicators."""
        return (self.indicators.of(codes) - self.centres).T.contiguous()

    def sums(self, codes: Tensor, shares: Tensor, power: int = 1) -> list[Tensor]:
        """For each order, the weighted sums of a power of its products."""
        totals = [torch.zeros((), device=codes.device)] * len(self.terms)
        for rows in shares.nonzero()[:, 0].split(self.step):
            factors = self.factors(codes[rows]) ** power
            parts = (terms.sums(factors, shares[rows]) for terms in self.terms)
            totals = [total + part for total, part in zip(totals, parts, strict=True)]
        return totals

    @cached_property
    def expected(self) -> list[tuple[Tensor, Tensor]]:
        """For each order, the model's means and variances."""
        means, squares = (self.sums(*self.law[:2], power) for power in (1, 2))
        return [(m, (s - m.square()).relu()) for m, s in zip(means, squares, strict=True)]

    def whole_rows(self, codes: Tensor) -> dict[str, Tensor]:
        """By kind, (rows, probes): the log-density, and the counts' means, spreads and law."""
        model = self.model
        density = in_pieces(model.log_density, codes, model.n_sites * model.n_states)
        values = {"scale": density[:, None].double()}
        if self.counts.names:
            counts, (centre, levels) = self.counts.of(codes).double(), self._usual_counts
            centred = counts - centre
            values["population"] = torch.cat([centred, centred**2, counts[:, :1] == levels], 1)
        return values

    @cached_property
    def _usual_counts(self) -> tuple[Tensor, Tensor]:
        """The model's mean counts, and the common values of the first."""
        counts, shares = self.counts.of(self.law.codes), self.law.shares
        return shares @ counts, (counts[:, 0].long().bincount(shares) > COMMON).nonzero()[:, 0]

    @cached_property
    def whole_law(self) -> dict[str, Tensor]:
        """``whole_rows`` of the model's rows."""
        return self.whole_rows(self.law.codes)
