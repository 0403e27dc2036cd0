"""Reversible updates for an energy that is costly to evaluate, on each row's own sites."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from torchstein._support.randomness import categorical, uniform
from torchstein.models.black_box import Energy

# A gradient costs about as much as this many energies.
GRADIENT_COST = 2.5
TRIAL_STEPS = 16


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
        self.x.scatter_(1, sites, self.values[sites, states])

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
        """Redraw each block as if the energy were linear, and correct by Metropolis's rule."""
        energies, slopes = self._with_slopes()
        for block in sites.unbind(1):
            old, out = self.codes.gather(1, block), self._proposal(slopes, block)
            new = categorical(out, generator)
            self._set(block, new)
            offered, new_slopes = self._with_slopes()
            back = self._proposal(new_slopes, block)
            hastings = back.gather(2, old[..., None]) - out.gather(2, new[..., None])
            gain = energies - offered + hastings.sum((1, 2))
            accept = uniform(energies.shape, generator) < gain.exp()
            self._set(block, new.where(accept[:, None], old))
            energies = offered.where(accept, energies)
            slopes = new_slopes.where(accept[:, None], slopes)
        return self.codes

    def _proposal(self, slopes: Tensor, block: Tensor) -> Tensor:
        logits = -slopes.gather(1, block)[..., None] * self.values[block]
        absent = torch.arange(logits.shape[2], device=block.device) >= self.sizes[block, None]
        return logits.masked_fill(absent, -torch.inf).log_softmax(2)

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
