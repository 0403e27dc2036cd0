"""Whether a population of chains has forgotten where it was.

Chains that have mixed within a lag show no correlation between their states at its two ends, and
no drift. Comparing starts alone would miss chains that all fall into modes in the wrong proportion.
"""

import math
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from torchstein.model import Model

# Evidence is a log likelihood ratio. Beyond the log of the number of features searched, this much
# arises by chance in a few checks in a hundred, and costs only a longer run.
_MARGIN = 3.0
_QUANTILES = (0.02, 0.15, 0.5, 0.85, 0.98)


class MixingError(ValueError):
    """The chains did not forget their starts, so their rows would not follow the model."""


class Snapshot(NamedTuple):
    """The rows of all chains at one time, with their log-densities."""

    codes: Tensor
    log_density: Tensor


def snapshot(model: Model, codes: Tensor) -> Snapshot:
    """The chains as ``unmixed`` compares them."""
    return Snapshot(codes, model.log_density(codes).nan_to_num())


def spread_starts(model: Model, n_chains: int, generator: Generator) -> Tensor:
    """The model's own starts, with a quarter replaced by constant rows where those are possible."""
    starts = model.initial_codes(n_chains, generator)
    states = torch.arange(min(model.n_states, n_chains // 4), device=model.device)
    constant = states[:, None].minimum(torch.tensor(model.cardinalities, device=model.device) - 1)
    constant = constant[model.log_density(constant).isfinite()].to(starts.dtype)
    constant = constant.repeat(n_chains // 4 // len(states), 1)
    return torch.cat([constant, starts[len(constant) :]])


def unmixed(model: Model, before: Snapshot, after: Snapshot, generator: Generator) -> str | None:
    """What the chains still remember or still drift in, in words. None if they have mixed."""
    n_chains, d = after.codes.shape
    codes = torch.stack([before.codes, after.codes])
    # A global jump scrambles every site, yet leaves frozen sites frozen against each other.
    now = indicators(after.codes, model.n_states)
    next_sweep = indicators(model.advance(after.codes, 1, generator), model.n_states)
    anchor = int(_memory(now, next_sweep).argmax()) % d
    level = codes.float().mean(2)
    energy = torch.stack([before.log_density, after.log_density])
    totals = torch.stack([energy, level.to(energy), (level - level.mean()).abs().to(energy)], 2)
    ranks = [int(quantile * n_chains) for quantile in _QUANTILES]
    cuts = totals[1].sort(0).values[ranks]
    groups = [
        indicators(codes, model.n_states),
        codes == codes[..., anchor, None],
        (totals[:, :, None] > cuts).flatten(2),
    ]
    first, second = torch.cat(groups, 2).float()

    evidence = _memory(first, second).maximum(_drift(first, second))
    worst = int(evidence.argmax())
    if evidence[worst] > math.log(2 * len(evidence)) + _MARGIN:
        if worst < len(evidence) - groups[2].shape[2]:
            return f"column {model.names[worst % d]!r} had not settled"
        return "the energy or the mean of the rows had not settled"
    # Memory too faint to see in any one feature can still show in their sum.
    overlap = ((first - first.mean(0)) * (second - second.mean(0))).sum(1)
    if overlap.mean() * math.sqrt(n_chains) > 3 * overlap.std():
        return "rows still resembled their earlier selves"
    return None


def indicators(codes: Tensor, n_states: int) -> Tensor:
    """One 0/1 feature for each state of each site, state by state. Binary sites need only one."""
    if n_states <= 2:
        return codes > 0
    states = torch.arange(n_states, device=codes.device)
    return (codes[..., None, :] == states[:, None]).flatten(-2)


def _memory(first: Tensor, second: Tensor) -> Tensor:
    both = (first * second).sum(0)
    return _association(both, first.sum(0), second.sum(0), len(first))


def _drift(first: Tensor, second: Tensor) -> Tensor:
    earlier, later = first.sum(0), second.sum(0)
    return _association(
        earlier, earlier + later, torch.full_like(later, len(first)), 2 * len(first)
    )


def _association(both: Tensor, rows: Tensor, columns: Tensor, total: int) -> Tensor:
    """Half the G statistic of 2x2 tables. Unlike a correlation, it is safe on rare features."""
    cells = [both, rows - both, columns - both, total - rows - columns + both]
    counts = torch.stack([*cells, rows, total - rows, columns, total - columns]).double()
    terms = counts * counts.clamp(min=1).log()
    return terms[:4].sum(0) - terms[4:].sum(0) + total * math.log(total)
