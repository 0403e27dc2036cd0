"""The fitting methods that every model has. Each fits in place, and returns a report."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Generator, Tensor

from torchstein._support.checks import check_count
from torchstein._support.progress import progress
from torchstein.data import dependence
from torchstein.data.table import Data
from torchstein.discrepancy.glauber import GlauberSteinDiscrepancy
from torchstein.fitting import minibatches
from torchstein.fitting.flat import flatten
from torchstein.fitting.likelihood import climb
from torchstein.fitting.losses import (
    ExactLoss,
    Loss,
    Rows,
    effective_size,
    merged_rows,
    pseudolikelihood_loss,
)
from torchstein.fitting.penalties import FIELD_RIDGE, WEAK_RIDGE, Problem
from torchstein.model import Model
from torchstein.sampling.imputation import impute

Report = dict[str, Any]
Penalty = float | str | Tensor

MAX_ITER = 2000
# The likelihood needs only a rough start.
STARTING_ITER = 20
# Stochastic EM forgets its start at the rate of the share of information that is missing.
MIN_ROUNDS, MAX_ROUNDS, POOLED_ROUNDS = 4, 40, 8


def pseudolikelihood(
    model: Model,
    data: Data,
    *,
    generator: Generator,
    l1: float | str = 0.0,
    l2: float | None = None,
    gamma: float = 0.25,
    max_iter: int = MAX_ITER,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
) -> Report:
    """Minimise the mean over rows of −Σ_i log μ_i(x_i | rest), plus the penalties.

    A costly model, or any of ``epochs``, ``batch_size`` and ``lr``, calls for minibatches.
    """
    if model.costly or (epochs, batch_size, lr) != (None, None, None):
        loss = minibatches.pseudolikelihood_loss(model, generator)
        return minibatches.train(model, data, loss, generator, l1, l2, epochs, batch_size, lr)
    size = effective_size(len(data), data.weights)
    l2 = WEAK_RIDGE * _crowding(model) / size if l2 is None else l2
    problem = Problem(model, size, l2, max_iter=max_iter)
    return _minimise(problem, pseudolikelihood_loss, data, generator, l1, gamma)


def _crowding(model: Model) -> float:
    """How many times the weak ridge tables need, so that many of them do not add up to noise."""
    factors = [1.0]
    for tables in model.penalised():
        if tables.ndim >= 3 and len(tables):
            degree = (tables.ndim - 1) * len(tables) / model.n_sites
            factors.append(min(tables[0].numel() / 4, tables.shape[1] * degree / 12))
    return max(factors)


def exact(
    model: Model,
    data: Data,
    *,
    generator: Generator,
    l1: float | str = 0.0,
    l2: float | None = None,
    gamma: float = 0.25,
    max_iter: int = MAX_ITER,
) -> Report:
    """Minimise the mean over rows of −log μ(x), plus the penalties."""
    size = effective_size(len(data), data.weights)
    l2 = FIELD_RIDGE / size if l2 is None else l2
    problem = Problem(model, size, l2, max_iter=max_iter, precision=1e-7, terms_per_edge=1)
    report = _minimise(problem, ExactLoss, data, generator, l1, gamma)
    if not data.n_missing:
        report["log_likelihood"] = -size * report["loss"]
    return report


def likelihood(
    model: Model,
    data: Data,
    *,
    generator: Generator,
    l1: float | str = 0.0,
    l2: float | None = None,
    steps: int = 1500,
    batch_size: int = 512,
) -> Report:
    """Minimise the mean over rows of −log μ(x), plus the ridge, by Monte Carlo."""
    if l1:
        raise ValueError(
            "method='likelihood' has no lasso; choose the edges by the default method, "
            "and pass them as graph="
        )
    steps, batch_size = check_count(steps, "steps"), check_count(batch_size, "batch_size", 2)
    if pseudolikelihood_loss(model, merged_rows(data.codes[None, :1].clamp(min=0))).is_likelihood:
        # Chains would add only noise, and could not cross between islands.
        return pseudolikelihood(model, data, generator=generator, l2=l2)
    size = effective_size(len(data), data.weights)
    l2 = pseudolikelihood(model, data, generator=generator, l2=l2, max_iter=STARTING_ITER)["l2"]
    climb(Problem(model, size, l2, max_iter=steps), data, generator, steps, batch_size)
    return {"l1": 0.0, "l2": l2, "effective_rows": size, "iterations": steps}


def discrepancy(
    model: Model,
    data: Data,
    *,
    generator: Generator,
    l1: float | str = 0.0,
    l2: float | None = None,
    bandwidth: float = 4.0,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
) -> Report:
    """Minimise the Glauber-Stein discrepancy D of minibatches, plus the penalties."""
    if l2 is None:
        # D is about 4d² times flatter in a coupling than the pseudolikelihood is.
        l2 = WEAK_RIDGE / effective_size(len(data), data.weights) / (4 * model.n_sites**2)
    loss = GlauberSteinDiscrepancy(model, bandwidth=bandwidth).from_codes
    return minibatches.train(model, data, loss, generator, l1, l2, epochs, batch_size, lr)


GENERAL: dict[str, Callable[..., Report]] = {
    "pseudolikelihood": pseudolikelihood,
    "exact": exact,
    "likelihood": likelihood,
    "discrepancy": discrepancy,
}


def default_method(model: Model) -> str:
    """The family's first own method if it replaces a general one, or else the pseudolikelihood."""
    first = next(iter(model.estimators()), "")
    return first if first in GENERAL else "pseudolikelihood"


def _minimise(
    problem: Problem,
    make_loss: Callable[[Model, Rows], Loss],
    data: Data,
    generator: Generator,
    l1: float | str,
    gamma: float,
) -> Report:
    model = problem.model

    def solve(codes: Tensor, weights: Tensor | None, l1: Penalty, rough: bool) -> Report:
        loss = make_loss(model, merged_rows(codes[None], weights))
        if isinstance(l1, str):
            return problem.choose_graph(loss, gamma, max(problem.size / _design_effect(data), 2))
        return problem.solve(loss, l1, rough=rough)

    if not data.n_missing:
        return solve(data.codes, data.weights, l1, False)

    # Stochastic EM: draw the missing values from the current fit, and fit again.
    gaps = data.missing.any(1)
    weights = torch.ones_like(gaps, dtype=torch.float64) if data.weights is None else data.weights
    holed, filled = data.codes[gaps], None

    def solve_with(draws: list[Tensor], l1: Penalty, rough: bool) -> Report:
        shares = torch.cat([weights[~gaps], (weights[gaps] / len(draws)).repeat(len(draws))])
        return solve(torch.cat([data.codes[~gaps], *draws]), shares, l1, rough)

    draws: list[Tensor] = []
    burn_in = _burn_in(data)
    for round_ in progress(range(burn_in + POOLED_ROUNDS), "Imputing"):
        filled = impute(model, holed, generator, start=filled)
        draws = [*draws[1 - POOLED_ROUNDS :], filled]
        # Choosing a graph takes a whole path of fits, so most rounds keep the last choice.
        keep = isinstance(l1, str) and round_ not in (0, burn_in // 2)
        solve_with([filled], problem.barring_zeros(flatten(model)) if keep else l1, True)
    return solve_with(draws, l1, False)


def _burn_in(data: Data) -> int:
    """Rounds after which the start has shrunk a hundredfold, judged by the worst column."""
    seen = 1 - float(data.missing.float().mean(0).max())
    lost = min(max(1 - seen**3, 0.01), 0.99)
    return min(max(math.ceil(math.log(0.01) / math.log(lost)), MIN_ROUNDS), MAX_ROUNDS)


def _design_effect(data: Data) -> float:
    """How many of these rows are worth one independent row."""
    if data.groups is not None:
        return max(1.0, dependence.group_effect(data.codes, data.groups)[0])
    found = None if data.independent else dependence.serial_dependence(data.codes)
    return found.tau if found else 1.0
