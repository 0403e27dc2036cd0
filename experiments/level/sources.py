"""True models, and the ways in which their rows reach a test."""

from functools import cache, lru_cache
from typing import Any

import torch
from torch import Generator, Tensor

import torchstein as ts
from torchstein._support.randomness import make_generator
from torchstein.sampling.entry import Sampler

#: Glauber chains are run this many side by side.
CHAINS = 100


def seeded(seed: int, purpose: str = "study") -> Generator:
    """A generator that shares nothing with the test's."""
    return make_generator(seed, purpose)


def random_ising(
    n_sites: int, coupling: float, spread: float, field: float, degree: float
) -> ts.Ising:
    """Couplings of ``coupling + spread · N`` on a random graph of this mean degree."""
    generator = seeded(n_sites, "model")
    edges = torch.rand(n_sites, n_sites, generator=generator) < degree / (n_sites - 1)
    upper = (edges * (coupling + spread * torch.randn(n_sites, n_sites, generator=generator))).triu(
        1
    )
    return ts.Ising(upper + upper.T, field + 0.1 * torch.randn(n_sites, generator=generator))


def random_potts(n_sites: int, n_states: int) -> ts.Potts:
    """Dense normal couplings of moderate strength."""
    generator = seeded(n_sites, "model")
    blocks = torch.randn(n_sites, n_sites, n_states, n_states, generator=generator) / n_sites**0.5
    upper = torch.ones(n_sites, n_sites).triu(1)[..., None, None]
    return ts.Potts(0.7 * blocks * upper, 0.3 * torch.randn(n_sites, n_states, generator=generator))


def random_ordinal(n_sites: int, n_states: int) -> ts.Ordinal:
    """Items that all go together, with their higher levels rarer."""
    levels = torch.arange(1.0, n_states)
    thresholds = (
        -0.3 * levels
        - 0.25 * levels**2
        + 0.2 * torch.randn(n_sites, 1, generator=seeded(n_sites, "model"))
    )
    return ts.Ordinal(0.6 / n_sites * (1 - torch.eye(n_sites)), thresholds)


@cache
def _law(model: ts.Model) -> tuple[Tensor, Tensor] | Sampler:
    if ts.exact.can_enumerate(model):
        return ts.exact.states(model), ts.exact.probabilities(model).cumsum(0)
    return Sampler(model, seeded(0))


def independent(model: ts.Model, n_rows: int, seed: int) -> Tensor:
    """Rows by enumeration where that is possible, and else from checked chains."""
    law, generator = _law(model), seeded(seed, "rows")
    if isinstance(law, Sampler):
        law.generator = generator
        codes = law.draw(n_rows)
    else:
        chance = torch.rand(n_rows, dtype=torch.float64, generator=generator) * law[1][-1]
        codes = law[0][torch.searchsorted(law[1], chance)]
    return torch.as_tensor(model.decode(codes))


def sticky(model: ts.Model, n_rows: int, tau: float, seed: int) -> Tensor:
    """A chain that keeps its row or draws a new one, so that every statistic has this τ."""
    fresh = torch.rand(n_rows, generator=seeded(seed)) < 2 / (tau + 1)
    runs = fresh.cumsum(0)
    return independent(model, int(runs[-1]) + 1, seed)[runs]


def glauber(model: ts.Ising, n_rows: int, share: float, seed: int) -> Tensor:
    """A stationary chain that redraws this share of the sites from one row to the next."""
    return _glauber_chains(model, n_rows, share, seed // CHAINS)[:, seed % CHAINS].float()


@lru_cache(maxsize=1)
@torch.no_grad()
def _glauber_chains(model: ts.Ising, n_rows: int, share: float, seed: int) -> Tensor:
    generator, spins = seeded(seed), independent(model, CHAINS, seed)
    classes = [(s, model.couplings[:, s], model.fields[s]) for s in model.colour_classes()]
    rows = torch.empty(n_rows, *spins.shape, dtype=torch.int8)
    for row in rows:
        for sites, couplings, fields in classes:
            # One number picks the site, and rescaled it draws the spin.
            chance = torch.rand(CHAINS, len(sites), generator=generator) / share
            drawn = torch.where(chance < (2 * (spins @ couplings + fields)).sigmoid(), 1.0, -1.0)
            spins[:, sites] = drawn.where(chance < 1, spins[:, sites])
        row.copy_(spins)
    return rows


def grouped(model: ts.Model, sizes: Tensor, shared: float, seed: int) -> dict[str, Any]:
    """Groups in shuffled order, in which a row is its group's own row with chance ``shared``."""
    generator, groups = seeded(seed), torch.repeat_interleave(sizes)
    groups = groups[torch.randperm(len(groups), generator=generator)]
    rows = independent(model, len(sizes) + len(groups), seed)
    copies = torch.rand(len(groups), 1, generator=generator) < shared
    return {"data": rows[groups].where(copies, rows[len(sizes) :]), "groups": groups}


def driven(model: ts.Model, state: Tensor, seed: int, *, by_pairs: bool = False) -> Tensor:
    """Rows whose total follows a hidden state in [0, 1), or whose agreement of neighbours does.

    Of four independent rows, the state picks one by its noisy rank. So where the state is uniform,
    each row follows the model exactly.
    """
    rows = independent(model, 4 * len(state), seed).view(len(state), 4, -1)
    keys = ((rows == rows.roll(1, 2)) if by_pairs else rows).float().sum(2)
    keys += keys.std() * torch.randn(keys.shape, generator=seeded(seed, "keys"))
    times = torch.arange(len(state))
    return rows[times, keys.argsort(1)[times, (4 * state).long().clamp(max=3)]]


def drifting(n_rows: int, tau: float, seed: int) -> Tensor:
    """A uniform state that drifts, as an autoregression with this autocorrelation time."""
    from scipy.signal import lfilter

    kept, noise = (tau - 1) / (tau + 1), torch.randn(n_rows, generator=seeded(seed, "drift"))
    noise[1:] *= (1 - kept**2) ** 0.5
    return torch.special.ndtr(torch.from_numpy(lfilter([1], [1, -kept], noise.numpy())))


def waves(n_rows: int, n_waves: int, seed: int) -> Tensor:
    """A uniform state that is drawn anew for each wave of a survey."""
    states = torch.rand(n_waves, generator=seeded(seed, "waves"))
    return states[torch.arange(n_rows) * n_waves // n_rows]


def switching(model: ts.Model, n_rows: int, n_switches: float, seed: int) -> Tensor:
    """Rows that stay in the mode of positive or of negative totals, and change it now and then."""
    modes = sticky(model, n_rows, n_rows / n_switches, seed + 1).sum(1) > 0
    pool, rows = independent(model, 6 * n_rows, seed), torch.empty(n_rows, model.n_sites)
    for mode in (False, True):
        rows[modes == mode] = pool[(pool.sum(1) > 0) == mode][: int((modes == mode).sum())]
    return rows


def sorted_by_absent(rows: Tensor, seed: int) -> Tensor:
    """The rows in the order of a column that goes with their total, and is not among them."""
    totals = rows.sum(1)
    return rows[
        (totals + 2 * totals.std() * torch.randn(len(rows), generator=seeded(seed))).argsort()
    ]


def holed(rows: Tensor, share: float, seed: int, *, at_random: bool = False) -> Tensor:
    """Rows with values missing: by pure chance, or ``at_random``, by the first site's value."""
    chance = torch.full_like(rows, share)
    if at_random:
        chance *= torch.where(rows[:, :1] > 0, 1.6, 0.4)
        chance[:, 0] = 0
    return rows.where(torch.rand(rows.shape, generator=seeded(seed, "holes")) >= chance, torch.nan)


def tabulated(rows: Tensor) -> dict[str, Any]:
    """The distinct rows and their counts."""
    patterns, counts = rows.unique(dim=0, return_counts=True)
    return {"data": patterns, "counts": counts}


def surveyed(rows: Tensor, spread: float, seed: int) -> dict[str, Any]:
    """Log-normal weights that have nothing to do with the rows."""
    noise = torch.randn(len(rows), generator=seeded(seed, "weights"))
    return {"data": rows, "weights": (spread * noise).exp()}


@torch.no_grad()
def reweighted(target: ts.Model, proposal: ts.Model, n_rows: int, seed: int) -> dict[str, Any]:
    """Rows of ``proposal``, with the importance weights that make them stand for ``target``."""
    rows = independent(proposal, n_rows, seed)
    codes = target.encode(rows).codes
    return {
        "data": rows,
        "weights": (target.log_density(codes) - proposal.log_density(codes)).exp(),
    }
