"""Estimates of Δ_i h, the identity and the basic bound, from coupled Glauber chains."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Generator, Tensor

from torchstein._support.checks import check_count
from torchstein._support.limits import rows_per_piece
from torchstein._support.progress import progress
from torchstein._support.randomness import Rng, categorical, make_generator, uniform
from torchstein.bounds.distances import Pair
from torchstein.bounds.results import Estimate, Interval
from torchstein.bounds.statistics import named
from torchstein.exact.functions import on_codes, site_index
from torchstein.model import Model
from torchstein.sampling.entry import MixingError

_Z = 1.96
_SWEEPS_BETWEEN_LOOKS = 0.5


@torch.no_grad()
def estimate(
    reference: Model,
    candidate: Model,
    f: Callable[[Any], Any] | str,
    *,
    n_samples: int = 500,
    n_repeats: int = 16,
    max_sweeps: int = 2000,
    rng: Rng = None,
) -> Estimate:
    """E_ν f − E_μ f = E_ν (1/d) Σ_i Δ_i h · (ν_i − μ_i), and the basic bound, by Monte Carlo.

    It needs no weak dependence, only that coupled chains of the reference meet. The results are
    estimates with error bars, not certificates.

    Args:
        reference: μ, whose chains are coupled.
        candidate: ν, from which rows are drawn.
        f: A function from rows in the reference's states to one number each, a statistic such
            as ``pair_moment(model, i, j)``, "magnetisation" or "energy".
        n_samples: The number of rows.
        n_repeats: The pairs of chains from each row. More of them sharpen the basic bound.
        max_sweeps: When to give up on a pair, with a ``MixingError``.
        rng: A seed or generator.

    >>> import torchstein as ts
    >>> models = ts.Ising.lattice((3, 3), 0.25), ts.Ising.lattice((3, 3), 0.26)
    >>> estimate(*models, "energy", n_samples=100, n_repeats=4, rng=0).certified
    False
    """
    pair = Pair.of(reference, candidate)
    n_samples = check_count(n_samples, "n_samples", 2)
    n_repeats = check_count(n_repeats, "n_repeats", 2)
    generator = make_generator(rng, "coupled chains", reference.device)
    chains = _CoupledChains(reference, f, max_sweeps, generator)
    pieces = pair.draw(n_samples, generator).long().split(pair.rows_at_once)
    starts = [_disagreements(pair, piece, generator) for piece in pieces]
    first, second, weights = (torch.cat(part) for part in zip(*starts, strict=True))
    terms = weights[:, None] * chains.differences(first, second, n_repeats)

    # |mean| of noisy repeats is too high on average. Taking each repeat's sign from the others
    # is too low, so the two bracket the basic bound.
    upper = _interval(terms.mean(1).abs())
    lower = _interval(((terms.sum(1, keepdim=True) - terms).sign() * terms).mean(1))
    identity = _interval(terms.mean(1))
    least = max(lower.low, identity.low, -identity.high, 0.0)
    basic = Interval(upper.value, upper.error, least, upper.high)
    return Estimate(identity, basic, n_samples, n_repeats, chains.longest)


@torch.no_grad()
def estimate_site_difference(
    model: Model,
    f: Callable[[Any], Any] | str,
    row: Any,
    site: int | str,
    *,
    n_repeats: int = 2000,
    max_sweeps: int = 2000,
    rng: Rng = None,
) -> Interval:
    """Δ_i h(x) = Σ_t E [f(X_t) − f(Y_t)], for chains that start with x_i last and first in order.

    >>> import torchstein as ts
    >>> free = ts.Ising(torch.zeros(2, 2))
    >>> round(estimate_site_difference(free, lambda x: x[:, 0], [1, 1], 0, rng=0).value)
    4
    """
    n_repeats = check_count(n_repeats, "n_repeats", 2)
    index = site_index(site, model)
    first, second = model.complete_codes([row]).long().repeat(2, 1).split(1)
    first[0, index], second[0, index] = model.cardinalities[index] - 1, 0
    generator = make_generator(rng, "coupled chains", model.device)
    chains = _CoupledChains(model, f, max_sweeps, generator)
    return _interval(chains.differences(first, second, n_repeats)[0])


def _interval(values: Tensor) -> Interval:
    mean, error = float(values.mean()), float(values.std()) / math.sqrt(len(values))
    return Interval(mean, error, mean - _Z * error, mean + _Z * error)


def _disagreements(pair: Pair, codes: Tensor, generator: Generator) -> tuple[Tensor, ...]:
    """Rows X and Y and weights w, with E w (h(X) − h(Y)) equal to each row's term of the identity.

    A site is picked in proportion to TV(μ_i, ν_i). X takes a state there that ν_i favours, and Y
    one that μ_i favours.
    """
    excess = pair.excess(codes)
    if excess.isnan().any():
        raise ValueError("the candidate gives rows at which the reference has no conditional law")
    distances = excess.abs().sum(2) / 2
    tiny = torch.finfo(excess.dtype).tiny
    rows, sites = torch.arange(len(codes)), categorical((distances + tiny).log(), generator)
    own = torch.nn.functional.one_hot(codes[rows, sites], excess.shape[2])
    first, second = codes.clone(), codes.clone()
    for start, sign in ((first, 1), (second, -1)):
        favoured = (sign * excess[rows, sites]).relu() + tiny * own
        start[rows, sites] = categorical(favoured.log(), generator)
    return first, second, distances.mean(1)


class _CoupledChains:
    """Pairs of Glauber chains that redraw the same sites with the same noise, until they meet.

    Each site is redrawn when its own unit-rate clock rings, which makes h = d ∫ E f(X_t) dt, up
    to a constant. A site whose clock is ahead of all its neighbours' need not wait for the rest,
    so a sweep of a sparse model takes a few passes, not d.
    """

    def __init__(
        self, model: Model, f: Callable[[Any], Any] | str, max_sweeps: int, generator: Generator
    ) -> None:
        check_count(max_sweeps, "max_sweeps")
        if not (isinstance(f, str) or callable(f)):
            raise ValueError(f"f must be a function of rows or a name, not {type(f).__name__}")
        self.model, self.max_sweeps, self.generator = model, max_sweeps, generator
        self.f = on_codes(named(f, model) if isinstance(f, str) else f, model)
        self.neighbours = _neighbours(model)
        self.longest = 0.0

    def differences(self, first: Tensor, second: Tensor, n_repeats: int) -> Tensor:
        """(m, n_repeats) independent, unbiased estimates of h(first) − h(second)."""
        starts = torch.stack([first, second])
        rows = torch.arange(len(first), device=first.device).repeat_interleave(n_repeats)
        pieces = rows.split(rows_per_piece(2 * self.model.n_sites * self.model.n_states))
        sums = [self._run(starts[:, piece]) for piece in progress(pieces, "coupled chains")]
        return torch.cat(sums).view(-1, n_repeats)

    def _run(self, codes: Tensor) -> Tensor:
        total = codes.new_zeros(codes.shape[1], dtype=torch.float64)
        live = torch.arange(len(total), device=codes.device)
        # Looking at f on a grid with a random offset leaves its integral unbiased.
        spacing = _SWEEPS_BETWEEN_LOOKS
        clocks = self._waits(codes.shape[1:]) - spacing * uniform((len(live), 1), self.generator)
        for look in range(1, int(self.max_sweeps / spacing) + 1):
            self._catch_up(codes, clocks)
            apart = (codes[0] != codes[1]).any(1)
            codes, clocks, live = codes[:, apart], clocks[apart] - spacing, live[apart]
            if not len(live):
                self.longest = max(self.longest, look * spacing)
                return total * spacing * self.model.n_sites
            total[live] += self.f(codes[0]) - self.f(codes[1])
        raise MixingError(
            f"{len(live):,} of {len(total):,} pairs of coupled chains had not met after "
            f"{self.max_sweeps:,} sweeps, so the reference mixes too slowly for an estimate; "
            "raise max_sweeps, or swap the two models"
        )

    def _catch_up(self, codes: Tensor, clocks: Tensor) -> None:
        """Redraw, in place and in order, all sites whose clocks ring before time 0."""
        while len(rows := (clocks.amin(1) < 0).nonzero()[:, 0]):
            row, site = self._next_sites(clocks[rows])
            logits = self.model.all_logits(codes[:, rows].flatten(0, 1)).unflatten(0, (2, -1))
            logits = logits[:, row, site]
            if not logits.amax(2).isfinite().all():
                raise ValueError("a chain reached a row where the reference has no conditional law")
            # Shared Gumbel noise couples two laws on any number of states.
            codes[:, rows[row], site] = (logits - self._waits(logits.shape[1:]).log()).argmax(2)
            clocks[rows[row], site] += self._waits(site.shape)

    def _next_sites(self, clocks: Tensor) -> tuple[Tensor, ...]:
        if self.neighbours is None:
            return torch.arange(len(clocks), device=clocks.device), clocks.argmin(1)
        by_site = clocks.T.contiguous()
        soonest = by_site.clamp(max=0)
        for sites in self.neighbours:
            torch.minimum(soonest, by_site[sites], out=soonest)
        return ((by_site == soonest) & (by_site < 0)).nonzero(as_tuple=True)[::-1]

    def _waits(self, shape: torch.Size) -> Tensor:
        waits = torch.empty(shape, dtype=torch.float64, device=self.generator.device)
        return waits.exponential_(generator=self.generator)


def _neighbours(model: Model) -> Tensor | None:
    """(degree, d) each site's neighbours, padded with itself. None where that would not pay."""
    graph = model.interactions()
    if graph is None:
        return None
    arcs = torch.cat([graph[0], graph[0].flip(1)])
    sites, others = arcs[arcs[:, 0].argsort()].T
    degrees = sites.bincount(minlength=model.n_sites)
    if int(degrees.max()) ** 2 > 4 * model.n_sites:
        return None
    table = torch.arange(model.n_sites, device=sites.device).repeat(int(degrees.max()), 1)
    rank = torch.arange(len(sites), device=sites.device) - (degrees.cumsum(0) - degrees)[sites]
    table[rank, sites] = others
    return table
