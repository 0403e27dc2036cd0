"""Annealed importance sampling (Neal, 2001), from uniform rows down to the model.

Rows with missing values are annealed in those values alone. A row with nothing else gives log Z.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor

from torchstein._support.limits import rows_per_piece
from torchstein._support.progress import progress
from torchstein.data.table import MISSING, code_dtype
from torchstein.model import Model
from torchstein.sampling.moves import Exchange

# The trial run cools through these inverse temperatures, with a few sweeps between each two.
_KNOTS = np.linspace(0, 1, 25) ** 2.5
_TRIAL_SWEEPS, _TRIAL_CHAINS = 4, 64
# The sweeps between updates of the progress bar.
_STRETCH = 256


class Ladder(NamedTuple):
    """The thermodynamic length from β = 0 to each knot. Rungs are spread evenly along it."""

    lengths: np.ndarray

    def rungs(self, n_steps: int) -> tuple[float, ...]:
        """``n_steps + 1`` inverse temperatures from 0 to 1.

        >>> Ladder(_KNOTS).rungs(2)
        (0.0, 0.5, 1.0)
        """
        places = np.linspace(0, self.lengths[-1], n_steps + 1)
        return tuple(np.interp(places, self.lengths, _KNOTS).tolist())


EVEN = Ladder(_KNOTS)


class Particles(NamedTuple):
    """(particles, rows, sites) completions of rows, and their (particles, rows) log weights."""

    codes: Tensor
    log_weights: Tensor


def blank_row(model: Model) -> Tensor:
    """(1, d): the row in which every value is missing."""
    dtype = code_dtype(model.n_states)
    return torch.full((1, model.n_sites), MISSING, dtype=dtype, device=model.device)


def hot_particles(model: Model, holed: Tensor, n_particles: int, generator: Generator) -> Particles:
    """Uniform completions, each weighted by their number."""
    missing = holed == MISSING
    drawn = Model.initial_codes(model, n_particles * len(holed), generator).to(holed.dtype)
    counts = missing.double() @ missing.new_tensor(model.cardinalities, dtype=torch.float64).log()
    codes = drawn.view(n_particles, *holed.shape).where(missing, holed)
    return Particles(codes, counts.expand(n_particles, -1))


def measure_ladder(
    model: Model, holed: Tensor, starts: Tensor, generator: Generator, exchanges: int = 0
) -> Ladder:
    """Cool (particles, rows, sites) ``starts`` quickly, and see where their weights scatter."""
    starts = starts[:_TRIAL_CHAINS]
    n_rows = max(1, _TRIAL_CHAINS // len(starts))
    particles = Particles(starts[:, :n_rows], starts.new_zeros((), dtype=torch.float64))
    spreads = []
    for hot, cold in pairwise(_KNOTS):
        betas = np.linspace(hot, cold, _TRIAL_SWEEPS + 2).tolist()
        particles = carry(model, holed[:n_rows], particles.codes, betas, generator, exchanges)
        variances = particles.log_weights.var(0)
        spreads.append(float(variances.nan_to_num(0, 0, 0).mean().sqrt()))
    # A little is spread evenly, since the trial can miss a change that takes time.
    steps = np.array(spreads) + (0.1 * sum(spreads) + 1e-9) * np.diff(_KNOTS)
    return Ladder(np.concatenate([[0], steps.cumsum()]))


def carry(
    model: Model,
    holed: Tensor,
    starts: Tensor,
    betas: Sequence[float],
    generator: Generator,
    exchanges: int = 0,
) -> Particles:
    """``model.anneal`` on (particles, rows, sites) completions of ``holed``, in bounded memory.

    With ``exchanges``, so many of those replace every other sweep. Hard zeros may need them.
    """
    length = 2 if exchanges else _STRETCH
    missing, step = holed == MISSING, rows_per_piece(model.n_sites * model.n_states)
    codes = starts.flatten(0, 1).clone()
    weights = codes.new_zeros(len(codes), dtype=torch.float64)
    owners = torch.arange(len(codes), device=codes.device) % len(holed)
    stages = [
        (slice(first, first + step), betas[done : done + length + 1])
        for first in range(0, len(codes), step)
        for done in range(0, len(betas) - 1, length)
    ]
    for rows, stretch in progress(stages, "annealing") if len(stages) > 1 else stages:
        free = None if missing.all() else missing[owners[rows]]
        own = model.at(owners[rows])
        if exchanges:
            codes[rows] = Exchange(exchanges, stretch[0])(own, codes[rows], generator, free)
        codes[rows], gained = own.anneal(codes[rows], stretch, generator, free)
        weights[rows] += gained
    return Particles(codes.view_as(starts), weights.view(starts.shape[:2]))


def cool(
    model: Model,
    holed: Tensor,
    hot: Particles,
    betas: Sequence[float],
    generator: Generator,
    exchanges: int = 0,
) -> Particles:
    """Particles of the model. A row's mean weight is unbiased for the sum over its completions."""
    codes, gained = carry(model, holed, hot.codes, betas, generator, exchanges)
    return Particles(codes, (hot.log_weights + gained).nan_to_num(-torch.inf, neginf=-torch.inf))


def resampled(particles: Particles, n_particles: int, generator: Generator) -> Tensor:
    """(n_particles, rows, sites): each row's particles, picked by their weights."""
    chances = particles.log_weights.T.softmax(1).nan_to_num(1.0)
    picks = torch.multinomial(chances, n_particles, replacement=True, generator=generator).T
    return particles.codes[picks, torch.arange(len(chances), device=picks.device)]
