"""Reversible updates for an energy that is costly to evaluate, on each row's own sites."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor

from torchstein._support.randomness import uniform
from torchstein.models.black_box import Energy

# A gradient costs about as much as this many energies.
GRADIENT_COST = 2.5
TRIAL_STEPS = 16
# While annealing, each block holds one of these shares of the sites, picked at random.
BLOCK_SHARES = (1, 1 / 4, 1 / 16)


class Schedule(NamedTuple):
    """A move is ``steps`` updates of ``width`` sites each. Only a width of 1 needs no gradient."""

    steps: int
    width: int


@dataclass
class Walk:
    """Rows on their way, which every update changes in place.

    Attributes:
        energy: From (m, d) values to (m,) energies.
        values: (d, q): the value of each state.
        sizes: (d,): the number of states of each site.
        codes: (m, d), in int64.
    """

    energy: Energy
    values: Tensor
    sizes: Tensor
    codes: Tensor

    def __post_init__(self) -> None:
        self.x = self.values.T.gather(0, self.codes)

    def run(self, sites: Tensor, generator: Generator) -> Tensor:
        """Update (m, steps, width) sites, step by step, and return the codes."""
        return (self.single_sites if sites.shape[2] == 1 else self._blocks)(sites, generator)

    def _set(self, sites: Tensor, states: Tensor) -> None:
        self.codes.scatter_(1, sites, states)
        self.x.scatter_(1, sites, self.values.take(sites * self.values.shape[1] + states))

    @torch.no_grad()
    def single_sites(self, sites: Tensor, generator: Generator, beta: Tensor | float = 1) -> Tensor:
        """Offer each site one other state, by Barker's rule. On two states that is Gibbs's."""
        energies = self.energy(self.x)[:, None]
        for site in sites.unbind(1):
            pick, chance = uniform((2, *site.shape), generator)
            old, size = self.codes.gather(1, site), self.sizes[site]
            new = (old + 1 + (pick * (size - 1)).long()) % size
            self._set(site, new)
            offered = self.energy(self.x)[:, None]
            # From one impossible row to another is an even chance, so rows wander until possible.
            accept = chance < (beta * (energies - offered)).sigmoid().nan_to_num(0.5)
            self._set(site, new.where(accept, old))
            energies = offered.where(accept, energies)
        return self.codes

    @torch.no_grad()
    def _blocks(self, sites: Tensor, generator: Generator) -> Tensor:
        tangent = self._with_slopes()
        for block in sites.unbind(1):
            tangent = self._redraw(block, tangent, generator)
        return self.codes

    @torch.no_grad()
    def anneal(self, betas: Sequence[float], generator: Generator, free: Tensor | None) -> Tensor:
        """``Model.anneal``, with one block for each β. Returns the log weights."""
        (n_rows, n_sites), tangent = self.codes.shape, self._with_slopes()
        weights = self.x.new_zeros(n_rows, dtype=torch.float64)
        for step, (before, after) in enumerate(pairwise(betas)):
            if step:
                # The block follows from the rung alone, so that the way back meets the same ones.
                rung = np.random.default_rng([hash(before), min(step, len(betas) - 1 - step)])
                width = math.ceil(n_sites * rung.choice(BLOCK_SHARES))
                sites = torch.from_numpy(rung.permutation(n_sites)[:width])
                block = sites.to(self.x.device).expand(n_rows, -1)
                tangent = self._redraw(block, tangent, generator, before, free)
            weights.sub_(tangent[0], alpha=after - before)
        return weights

    def _redraw(
        self,
        block: Tensor,
        tangent: tuple[Tensor, Tensor],
        generator: Generator,
        beta: float = 1.0,
        free: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Redraw a block as if the energy were linear, and correct by Metropolis's rule.

        ``tangent`` holds the rows' energies and slopes, and so does the result.
        """
        (energies, slopes), old = tangent, self.codes.gather(1, block)
        loose = None if free is None else free.gather(1, block)
        out = self._proposal(slopes, block, beta)
        new = (out.exp().cumsum(0)[:-1] <= uniform(old.shape, generator)).sum(0)
        new = new if loose is None else new.where(loose, old)
        before = self.codes.clone(), self.x.clone()
        self._set(block, new)
        offered, new_slopes = self._with_slopes()
        back = self._proposal(new_slopes, block, beta)
        hastings = (back.gather(0, old[None]) - out.gather(0, new[None]))[0]
        hastings = hastings if loose is None else hastings.where(loose, 0)
        gain = beta * (energies - offered) + hastings.sum(1)
        # Rounding can propose a state that a site lacks, which makes the gain infinite.
        refused = ~(uniform(energies.shape, generator) < gain.exp()) | hastings.sum(1).isinf()
        rows = refused.nonzero()[:, 0]
        self.codes[rows], self.x[rows] = before[0][rows], before[1][rows]
        return offered.where(~refused, energies), new_slopes.index_copy(0, rows, slopes[rows])

    def _proposal(self, slopes: Tensor, block: Tensor, beta: float) -> Tensor:
        """(q, m, width) log chances. With the states first, the softmax fills vector lanes."""
        shared = block[:1] if block.stride(0) == 0 else block
        states = torch.arange(self.values.shape[1], device=block.device)[:, None, None]
        absent = torch.where(states >= self.sizes[shared], -torch.inf, 0).to(slopes.dtype)
        values = self.values.T[:, shared]
        return torch.addcmul(absent, slopes.gather(1, block), values, value=-beta).log_softmax(0)

    def has_slopes(self) -> bool:
        """Whether the energy has a gradient in its input."""
        try:
            return bool(self._with_slopes()[1].any())
        except RuntimeError:
            return False

    def _with_slopes(self) -> tuple[Tensor, Tensor]:
        with torch.inference_mode(False), torch.enable_grad():
            x = (self.x.clone() if self.x.is_inference() else self.x.detach()).requires_grad_()
            energies = self.energy(x)
            (slopes,) = torch.autograd.grad(energies.sum(), x)
        return energies.detach(), slopes.nan_to_num(0, 0, 0)


def random_sites(n_rows: int, n_sites: int, schedule: Schedule, generator: Generator) -> Tensor:
    """(m, steps, width): each row's sites in a random order, which is as likely as its reverse."""
    order = uniform((n_rows, n_sites), generator).argsort(1)
    visits = torch.arange(schedule.steps * schedule.width, device=order.device) % n_sites
    return order[:, visits].view(n_rows, *schedule)


def choose_schedule(trial: Walk, evaluations: int, generator: Generator) -> Schedule:
    """The move that changes most sites of the trial rows, for at most this many evaluations."""
    n_rows, n_sites = trial.codes.shape

    def changes(schedule: Schedule, steps: int) -> float:
        """How many sites of a row the whole move would change, judged by its first steps."""
        tried, before = Schedule(min(steps, schedule.steps), schedule.width), trial.codes.clone()
        after = trial.run(random_sites(n_rows, n_sites, tried, generator), generator)
        return float((before != after).sum()) / n_rows * schedule.steps / tried.steps

    singles = Schedule(min(evaluations, n_sites * min(2, trial.values.shape[1] - 1)), 1)
    if evaluations >= n_sites or n_sites == 1:
        return singles
    steps = max(1, int(evaluations / GRADIENT_COST))
    # Blocks of this width just cover the row. Wider ones cover it in fewer steps.
    covering = n_sites / steps
    widths = sorted({min(n_sites, max(2, math.ceil(covering * 2**k))) for k in range(-4, 3)})
    blocks = [Schedule(min(steps, math.ceil(n_sites / width)), width) for width in widths]
    try:
        # Uniform rows are not typical ones, so they first settle.
        for schedule in blocks[::-1]:
            changes(schedule, steps // 2 + 1)
        scores = [changes(schedule, TRIAL_STEPS) for schedule in blocks]
    except RuntimeError:  # The energy has no gradient in its input.
        return singles
    # Gradients can mislead in ways that a trial misses, so blocks must promise a clear gain.
    if max(scores) <= 1.25 * changes(singles, 4 * TRIAL_STEPS):
        return singles
    good = [each for each, score in zip(blocks, scores, strict=True) if score >= 0.9 * max(scores)]
    return good[-1]
