"""A loss plus its penalties, solved for a given lasso or for the one that EBIC chooses."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from torchstein._support.progress import progress
from torchstein.fitting.flat import assign, flatten, trainable
from torchstein.fitting.losses import Loss
from torchstein.fitting.optimisation import Lasso, Solution, lbfgs, proximal_gradient
from torchstein.model import Model

# Default multiples of Σθ² that are added to the loss summed over rows.
WEAK_RIDGE = 0.5
FIELD_RIDGE = 0.01

PATH_LENGTH, PATH_RANGE, PATH_PATIENCE = 100, 1e-3, 12
# A lasso so strong that it holds a parameter at zero.
FORBIDDING = 1e9


def lasso_of(model: Model) -> Lasso:
    """The model's lasso. A parameter with three or more axes holds one table for each edge."""
    penalised = {id(value) for value in _sources(model)}
    groups, count = [], 0
    for value in trainable(model).values():
        index = torch.arange(value.numel(), device=value.device)
        if id(value) in penalised and value.numel():
            width = value[0].numel() if value.ndim >= 3 else 1
            groups.append(index // width + count + 1)
            count += value.numel() // width
        else:
            groups.append(torch.zeros_like(index))
    return Lasso(torch.cat(groups))


@torch.enable_grad()
def _sources(model: Model) -> list[Tensor]:
    """The penalised parameters, or under a parametrization those that they are computed from."""
    named, every = model.penalised(), list(trainable(model).values())
    computed = [value.sum() for value in named if value.grad_fn]
    reach = torch.autograd.grad(computed, every, allow_unused=True) if computed else ()
    return [*named, *(value for value, part in zip(every, reach, strict=False) if part is not None)]


@dataclass
class Problem:
    """How to fit one model to rows that are worth ``size`` independent ones.

    Attributes:
        precision: The gain in summed loss, per parameter, that is not worth another step.
            1e-6 leaves parameters about a thousandth of a standard error from the minimum.
        terms_per_edge: How many terms of the loss see an edge.
    """

    model: Model
    size: float
    l2: float
    max_iter: int
    precision: float = 1e-6
    terms_per_edge: int = 2

    @cached_property
    def lasso(self) -> Lasso:
        return lasso_of(self.model)

    @cached_property
    def ridge(self) -> Tensor:
        """(size,): the multiple of each θ² in the loss per row."""
        ridge = torch.full_like(flatten(self.model)[0], FIELD_RIDGE / self.size if self.l2 else 0)
        return ridge.masked_fill_(self.lasso.groups > 0, self.l2)

    def objective(self, loss: Loss, point: Tensor) -> tuple[Tensor, Tensor]:
        """The loss with its ridge, and their gradient. Hard zeros, at -inf, stay as they are."""
        value, gradient = loss(point)
        finite = point.nan_to_num(neginf=0)
        pull = self.ridge * finite
        return value + (pull * finite).sum(1), gradient.add_(pull, alpha=2)

    @torch.no_grad()
    def search(
        self, loss: Loss, start: Tensor, l1: float | Tensor = 0.0, rough: bool = False
    ) -> Solution:
        """The minimum for each of the loss's sets of rows, from (sets, size) starts."""
        objective = partial(self.objective, loss)
        # Without some ridge in the metric, rounding errors would send flat directions far away.
        measure = partial(loss.metric, ridge=self.ridge.clamp(min=FIELD_RIDGE / self.size))
        tolerance = self.precision * (1000 if rough else 1) * start.shape[1] / self.size
        if not isinstance(l1, Tensor) and not l1:
            return lbfgs(objective, start, measure, tolerance=tolerance, max_iter=self.max_iter)
        return proximal_gradient(
            objective,
            start,
            measure(start),
            self.lasso,
            l1,
            tolerance=tolerance,
            max_iter=self.max_iter,
        )

    @torch.no_grad()
    def solve(self, loss: Loss, l1: float | Tensor, *, rough: bool = False) -> dict[str, Any]:
        """Fit the model in place to one set of rows."""
        solution = self.search(loss, flatten(self.model), l1, rough)
        value = float(solution.value - self.ridge @ solution.point[0].nan_to_num(neginf=0).square())
        assign(self.model, loss.settle(solution.point))
        if not math.isfinite(value):
            raise ValueError(
                f"the loss is {value}: the model to start from rules out some of the rows, "
                "or its logits are not numbers"
            )
        return {
            "loss": value,
            "l1": 0.0 if isinstance(l1, Tensor) else l1,
            "l2": self.l2,
            "effective_rows": self.size,
            "iterations": solution.iterations,
            "converged": solution.converged,
        }

    @torch.no_grad()
    def choose_graph(self, loss: Loss, gamma: float, n: float) -> dict[str, Any]:
        """Fit on the graph of least EBIC among those on the lasso's path, without shrinkage.

        EBIC = −2 log L + k (log n + 2γ log(d − 1)) is IsingFit's criterion, added up over the
        sites' regressions, in which each edge counts at both of its ends. With L taken at the
        lasso's own estimates, false edges would be let in just to ease the shrinkage.
        """
        lasso = self.lasso
        if len(lasso.sizes) == 1:
            return self.solve(loss, 0.0)
        point = unshrunk = self.search(loss, flatten(self.model), FORBIDDING).point
        gradient = loss(point)[1]
        largest = float(lasso.norms(gradient).max()) * 1.001
        # A table of q × q has (q − 1)² free numbers. Its padding has no gradient.
        freedom = (lasso.norms((gradient != 0).to(point.dtype)) - 1).square().clamp(min=1)
        choices = 2 * gamma * math.log(max(self.model.n_sites - 1, 1))
        charges = self.terms_per_edge * (freedom * math.log(n) + choices)
        best, graph = (math.inf, 0, largest, point), None
        for step in progress(range(PATH_LENGTH), "Choosing the penalty"):
            l1 = largest * PATH_RANGE ** (step / (PATH_LENGTH - 1))
            point = self.search(loss, point, l1, rough=True).point
            present = lasso.norms(point) > 0
            if graph is None or not present.equal(graph):
                graph = present
                unshrunk = self.search(loss, unshrunk, self.barring_zeros(point), rough=True).point
                ebic = 2 * n * float(loss(unshrunk)[0]) + float(charges[graph].sum())
            # Patience runs out only while the graph is changing for the worse.
            if ebic <= best[0]:
                best = (ebic, step, l1, unshrunk)
            elif step - best[1] >= PATH_PATIENCE:
                break
        assign(self.model, best[3])
        report = self.solve(loss, self.barring_zeros(best[3]))
        return report | {"ebic": best[0], "chosen_l1": best[2], "effective_rows": n}

    def barring_zeros(self, point: Tensor) -> Tensor:
        """A lasso that holds this point's absent edges at zero, and leaves the others free."""
        return FORBIDDING * (self.lasso.norms(point) == 0)[self.lasso.groups]
