"""The fitting methods that every model has. Each fits in place, and returns a report."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Generator, Tensor

from torchstein._support.checks import check_count
from torchstein.data.table import Data
from torchstein.data.units import Units, effective_size
from torchstein.discrepancy.glauber import GlauberSteinDiscrepancy
from torchstein.fitting import minibatches
from torchstein.fitting.flat import assign, flatten
from torchstein.fitting.likelihood import climb
from torchstein.fitting.losses import ExactLoss, Loss, Rows, merged_rows, pseudolikelihood_loss
from torchstein.fitting.missing import Completions
from torchstein.fitting.penalties import FIELD_RIDGE, WEAK_RIDGE, Problem
from torchstein.fitting.ridge import is_crowded, learnt_noise, validated_ridge, weak_ridge
from torchstein.model import Model

Report = dict[str, Any]

MAX_ITER = 2000
# The likelihood needs only a rough start.
STARTING_ITER = 20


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
        loss = minibatches.pseudolikelihood_loss(generator)
        return minibatches.train(model, data, loss, generator, l1, l2, epochs, batch_size, lr)
    size = effective_size(len(data), data.weights)
    problem = Problem(model, size, weak_ridge(model, size) if l2 is None else l2, max_iter)
    minimise = partial(_minimise, problem, pseudolikelihood_loss, data, generator, l1, gamma)
    if l2 is not None or l1:
        return minimise()
    if not is_crowded(problem, data):
        start, report = flatten(model), minimise()
        if not learnt_noise(problem, data, report["loss"]):
            return report
        assign(model, start)
    return minimise(validate=True)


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
    measure = GlauberSteinDiscrepancy(model, bandwidth=bandwidth)

    def loss(_: Model, codes: Tensor) -> Tensor:
        return measure.from_codes(codes)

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
    validate: bool = False,
) -> Report:
    model, weak, start, merge = problem.model, problem, flatten(problem.model), True

    def solve(rows: Data, afresh: bool, rough: bool) -> Report:
        nonlocal problem, merge
        if validate and afresh and (rough or not data.n_missing):
            problem = replace(weak, l2=validated_ridge(weak, start, rows))
        table = merged_rows(rows.codes[None], rows.weights, rows.covariates, merge=merge)
        # If one draw of the missing values leaves few equal rows, so will the others.
        loss, merge = make_loss(model, table), table.codes.shape[1] < len(rows)
        if not isinstance(l1, str):
            return problem.solve(loss, l1, rough=rough)
        if not afresh:
            return problem.solve(loss, problem.barring_zeros(flatten(model)), rough=rough)
        return problem.choose_graph(loss, gamma, _rows_for_ebic(data, warn=not rough))

    def improve(codes: Tensor, afresh: bool) -> None:
        solve(replace(data, codes=codes), afresh, True)

    return solve(Completions(model, data, generator).settle(improve), True, False)


def _rows_for_ebic(data: Data, warn: bool) -> float:
    units = Units.of(data)
    if warn and units.serial and units.worth < effective_size(len(data), data.weights):
        warnings.warn(
            f"the rows depend on their neighbours, so EBIC counts {units.worth:,.0f} of the "
            f"{len(data):,}, and keeps fewer edges. If only sorted, pass independent=True",
            RuntimeWarning,
            stacklevel=2,
        )
    return max(units.worth, 2)
