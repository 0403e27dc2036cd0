"""Which terms a model lacks: those whose probes stand out, once the other terms are allowed for."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Generator, Tensor

from torchstein.data.table import Data
from torchstein.data.units import N_BUCKETS, Units, effective_size
from torchstein.fitting.local import logit_slopes, plane_logits, site_moments
from torchstein.fitting.losses import distinct_rows
from torchstein.fitting.penalties import FIELD_RIDGE
from torchstein.model import Model, Versions
from torchstein.probes.base import Weights
from torchstein.probes.indicators import Indicators
from torchstein.probes.portfolio import PILOT_VERSIONS, portfolio
from torchstein.probes.products import Products
from torchstein.probes.residuals import Sets, residual_sums
from torchstein.probes.terms import MOST_LOCAL

if TYPE_CHECKING:
    from torchstein.models.tilt.static import Tilted

#: A term's indicators, in the order of their sites.
Term = tuple[int, ...]

#: A round weighs this many terms of each order against each other, and makes at most so many moves.
N_CANDIDATES, MOST_MOVES = 128, 64
#: The search starts with the test's products of up to so many sites, and widens those that it has.
WIDEST = 4
#: The chance that a strict round adds a term to a model that lacks none.
FALSE_ALARM = 0.02


class Search:
    """Stepwise selection on complete rows, by the scores of the pseudolikelihood.

    Args:
        base: The model to which terms are added. Its free parameters move with them.
        data: The rows that choose.
        units: What is independent among them.
        generator: For the pilot and the buckets.
    """

    def __init__(self, base: Model, data: Data, units: Units, generator: Generator) -> None:
        self.generator, self.units = generator, units
        self.codes, kinds = distinct_rows(data.codes)
        weights = torch.ones_like(kinds) if data.weights is None else data.weights
        weights, self.size = (
            (weights / weights.sum()).float(),
            effective_size(len(data), data.weights),
        )
        buckets = units.buckets(data, generator) % N_BUCKETS
        self.by_bucket = weights.new_zeros(N_BUCKETS, len(self.codes))
        self.shares = self.by_bucket.index_put_((buckets, kinds), weights, accumulate=True).sum(0)
        self.indicators = Indicators(base, data.codes)
        self.free = logit_slopes(base, self.codes)
        order = torch.randperm(len(data), generator=generator, device=kinds.device)
        families = portfolio(base, Versions(data.codes[order[:PILOT_VERSIONS]][None], {}))
        refitted = all(value.requires_grad for value in base.parameters())
        # Where the base's slopes are known, they tell exactly what it absorbs.
        left = (f.left_by_fit(base) if refitted and self.free is None else f for f in families)
        self.families = [f for f in left if isinstance(f, Products) and f.terms.shape[1] <= WIDEST]

    def step(
        self, model: "Tilted", terms: list[Term], threshold: float | None, shrinkage: float
    ) -> dict[Term, float]:
        """The next terms, with rough sizes under a ridge of ``shrinkage`` on the summed loss.

        With no ``threshold``, a score must survive the whole search.
        """
        candidates, n_searched = self._candidates(model, terms)
        every = list(dict.fromkeys([*terms, *candidates]))
        if not every:
            return {}
        if threshold is None:
            tail = torch.tensor(FALSE_ALARM / 2 / n_searched, dtype=torch.float64)
            threshold = -float(torch.special.ndtri(tail))
        rows, hessian = self._moments(model, every)
        k, diagonal = len(every), hessian.diagonal().clone()
        sizes = torch.nn.functional.pad(model.sizes.double(), (0, len(diagonal) - len(terms)))
        target = hessian @ sizes - self.shares.double() @ rows.double()
        ridge = torch.full_like(diagonal, FIELD_RIDGE)
        ridge[:k] = shrinkage
        hessian += (2 * ridge / self.size + 1e-5 * diagonal).diag()
        absorbed = torch.linalg.solve(hessian[k:, k:], hessian[k:, :k]).T
        target = target[:k] - absorbed @ target[k:]
        hessian = hessian[:k, :k] - absorbed @ hessian[k:, :k]
        # A product of n sites is seen by n conditionals, whose errors are not independent.
        orders = diagonal.new_tensor([len(term) for term in every])
        alone = (self.shares @ rows[:, :k].square()).double() / (diagonal[:k] + 1e-30)
        noise = orders.maximum(alone) * self._design_effect(rows[:, :k]) / self.size
        # A narrower term is the likelier cause, since there are fewer of them.
        inside = _stepwise(hessian, target, noise, len(terms), threshold, orders)
        return {every[place]: size for place, size in inside.items()}

    def _candidates(self, model: Model, terms: list[Term]) -> tuple[list[Term], int]:
        families, indicators, d = list(self.families), self.indicators, model.n_sites
        for order in {len(term) for term in terms}:
            stems = indicators.used.new_tensor([term for term in terms if len(term) == order])
            extra = indicators.commonest(max(1, MOST_LOCAL // 8 // len(stems)))
            wider = torch.cat(
                [stems.repeat_interleave(len(extra), 0), extra.repeat(len(stems))[:, None]], 1
            )
            sites, places = (wider % d).sort(1)
            wider = wider.gather(1, places)[(sites.diff(dim=1) > 0).all(1)].unique(dim=0)
            if len(wider):
                families.append(Products("wider", Weights(), indicators, wider))
        sets = Sets([model], self.codes[None], self.size * self.shares[None])
        found: list[Term] = []
        for family, sums in zip(
            families, residual_sums(sets, families, self.generator), strict=True
        ):
            scores = sums[0, 0].square() / (sums[0, 1] + family.residual_floor)
            best = family.terms[scores.topk(min(N_CANDIDATES, len(scores))).indices]
            found += map(tuple, best.gather(1, (best % d).argsort(1)).tolist())
        return found, max(1, sum(len(family.terms) for family in families))

    def _moments(self, model: Model, terms: list[Term]) -> tuple[Tensor, Tensor]:
        """(rows, k) gradients and the Hessian, in the terms and then the base's parameters."""
        d, logits = model.n_sites, plane_logits(model, self.codes).float()
        factors = (self.indicators.of(self.codes) - self.indicators.centres).T.contiguous()
        free = logits.new_zeros(*logits.shape, 0) if self.free is None else self.free
        width = len(terms) + free.shape[3]
        rows, hessian = logits.new_zeros(len(logits), width), logits.new_zeros(width, width)
        reaching: dict[int, list[tuple[int, int]]] = {
            site: [] for site in range(d * (width > len(terms)))
        }
        for place, term in enumerate(terms):
            for member in term:
                reaching.setdefault(member % d, []).append((place, member))
        for site, own in reaching.items():
            design = logits.new_zeros(logits.shape[2], len(own), len(logits))
            for column, (place, member) in enumerate(own):
                others = [other for other in terms[place] if other != member]
                design[member // d, column] = factors[others].prod(0)
            moving = free[:, site].flatten(0, 1).any(0).nonzero()[:, 0]
            design = torch.cat([design.permute(2, 0, 1), free[:, site, :, moving]], 2)
            columns = torch.cat(
                [moving.new_tensor([place for place, _ in own]), moving + len(terms)]
            )
            gradients, block = site_moments(
                logits[:, site], self.codes[:, site], design, self.shares
            )
            rows.index_add_(1, columns, gradients)
            hessian[columns[:, None], columns] += block
        return rows, hessian.double()

    def _design_effect(self, rows: Tensor) -> float:
        """How much groups or neighbours raise the variance of a typical score."""
        if self.units.kind == "rows":
            return 1.0
        centred, sizes = rows - self.shares @ rows, self.by_bucket.sum(1)
        between = (self.by_bucket @ centred).square().sum(0) / (1 - sizes.square().sum() + 1e-6)
        ratios = between * self.size / (self.shares @ centred.square() + 1e-30)
        return max(1.0, float(ratios.mean()))


def _stepwise(
    hessian: Tensor, target: Tensor, noise: Tensor, n_inside: int, threshold: float, orders: Tensor
) -> dict[int, float]:
    """Terms enter and leave a quadratic loss by the sweep operator. The first so many start in."""
    inside = torch.zeros_like(target, dtype=torch.bool)

    def sweep(place: int) -> None:
        pivot, column, value = (
            hessian[place, place].item(),
            hessian[place].clone(),
            target[place].item(),
        )
        sign = -1 if inside[place] else 1
        hessian.addr_(column, column, alpha=-1 / pivot)
        target.add_(column, alpha=-value / pivot)
        hessian[place] = hessian[:, place] = sign * column / pivot
        hessian[place, place], target[place] = -1 / pivot, sign * value / pivot
        inside[place] = sign > 0

    for place in range(n_inside):
        sweep(place)
    for _ in range(MOST_MOVES):
        squares = target.square() / (hessian.diagonal().abs() * noise)
        # A term leaves a little below the threshold, so that the search does not go round.
        weak = squares.masked_fill(~inside, math.inf).min(0)
        strong = (squares - orders).masked_fill(inside | (squares < threshold**2), -math.inf).max(0)
        if weak.values < 0.9 * threshold**2:
            sweep(int(weak.indices))
        elif strong.values.isfinite():
            sweep(int(strong.indices))
        else:
            break
    return {place: float(target[place]) for place in inside.nonzero()[:, 0].tolist()}
