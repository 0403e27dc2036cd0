"""Minimisers for smooth losses, with or without a lasso, that know nothing of models."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot

from torchstein._support.progress import progress

#: From (problems, size) points to their (problems,) values and (problems, size) gradients.
Objective = Callable[[Tensor], tuple[Tensor, Tensor]]

MEMORY = 12
MAX_BACKTRACKS = 30
# Curvature moves most in the first steps, so it is measured again at ever longer intervals.
MEASURE_AT = frozenset({0, 6, 20, 60, 200})


class Metric:
    """An approximate Hessian, in coordinates where fields no longer trade off with couplings.

    The change of coordinates leaves the penalised parameters as they are.
    """

    def __init__(self, diagonal: Tensor) -> None:
        self.diagonal = diagonal

    def centre(self, gradient: Tensor) -> Tensor:
        """A gradient in the metric's coordinates."""
        return gradient

    def uncentre(self, step: Tensor) -> Tensor:
        """A step in the parameters' own coordinates: the transpose of ``centre``."""
        return step

    def solve(self, gradient: Tensor) -> Tensor:
        """The Newton step for a centred gradient."""
        return gradient / self.diagonal

    def inverse(self, gradient: Tensor) -> Tensor:
        """The Newton step, all in the parameters' own coordinates."""
        return self.uncentre(self.solve(self.centre(gradient)))


class Solution(NamedTuple):
    """The last points of a search, the objective there, and whether all of them are minima."""

    point: Tensor
    value: Tensor
    iterations: int
    converged: bool


def lbfgs(
    objective: Objective,
    start: Tensor,
    measure: Callable[[Tensor], Metric],
    *,
    tolerance: float,
    max_iter: int,
) -> Solution:
    """Solve a batch of problems by preconditioned L-BFGS, until each can gain under ``tolerance``.

    >>> bowl = lambda x: ((x - 3).square().sum(1), 2 * (x - 3))
    >>> flat = lambda x: Metric(torch.ones_like(x))
    >>> lbfgs(bowl, torch.zeros(1, 2), flat, tolerance=1e-9, max_iter=50).point.round()
    tensor([[3., 3.]])
    """
    point = start
    value, gradient = objective(point)
    history: list[tuple[Tensor, Tensor, Tensor]] = []
    active = torch.ones(len(point), dtype=torch.bool, device=point.device)
    stuck = torch.zeros_like(active)
    for iteration in progress(range(max_iter), "Fitting"):
        if iteration in MEASURE_AT:
            metric = measure(point)
        direction = -_inverse_hessian(gradient, history, metric)
        slope = vecdot(direction, gradient)
        # The slower a search has been, the more such steps are still to come.
        steps_left = max(1, iteration / 3) if history else 100
        active &= ~(-slope / 2 * steps_left <= tolerance)
        if not active.any():
            return Solution(point, value, iteration, not stuck.any())
        # Until it has met some curvature, the search moves no parameter by more than one.
        reach = 5.0 if history else 1.0
        length = (reach / direction.abs().amax(1)).clamp(max=1) * active
        step, new_value, new_gradient, failed = _backtrack(
            objective, point, value, direction, slope, length
        )
        stuck |= failed
        active &= ~failed
        change = new_gradient - gradient
        curvature = vecdot(step, change)[:, None]
        history.append((step, change, torch.where(curvature > 1e-30, 1 / curvature, 0)))
        del history[:-MEMORY]
        point, value, gradient = point + step, new_value, new_gradient
    return Solution(point, value, max_iter, False)


def _inverse_hessian(
    gradient: Tensor, history: list[tuple[Tensor, Tensor, Tensor]], metric: Metric
) -> Tensor:
    """The two-loop recursion, about the metric scaled to the curvature of the last step."""
    shares = []
    for step, change, inverse in reversed(history):
        shares.append(inverse * vecdot(step, gradient)[:, None])
        gradient = gradient.addcmul(shares[-1], change, value=-1)
    result = metric.inverse(gradient)
    if history:
        _, change, inverse = history[-1]
        ratio = inverse * vecdot(change, metric.inverse(change))[:, None]
        result = result / torch.where(ratio > 0, ratio, 1)
    for (step, change, inverse), share in zip(history, reversed(shares), strict=True):
        result.addcmul_(share - inverse * vecdot(change, result)[:, None], step)
    return result


def _backtrack(
    objective: Objective,
    point: Tensor,
    value: Tensor,
    direction: Tensor,
    slope: Tensor,
    length: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Steps that lower the value, the values and gradients there, and where none was found."""
    noise = 16 * torch.finfo(point.dtype).eps * (1 + value.abs())
    failed = torch.zeros_like(length, dtype=torch.bool)
    for attempt in itertools.count():
        step = torch.where(length[:, None] > 0, length[:, None] * direction, 0)
        new_value, gradient = objective(point + step)
        gain = (value - new_value).to(point.dtype)
        # Where the gain is lost in rounding, the slope at the far end still tells.
        level = (gain >= -noise) & (vecdot(gradient, direction) <= -0.9 * slope)
        good = (gain >= noise - 1e-4 * length * slope) | level | (length == 0)
        if good.all():
            break
        parabola = (length * slope / (2 * (gain + length * slope))).nan_to_num(0.1)
        length = torch.where(good, length, length * parabola.clamp(0.1, 0.5))
        if attempt == MAX_BACKTRACKS:
            failed, length = ~good, length * good
    return step, new_value, gradient, failed


class Lasso:
    """Σ over groups of the Euclidean norm, which is Σ|θ| where each group is one parameter.

    Args:
        groups: For each parameter the number of its group, counted from 1; 0 is left free.
    """

    def __init__(self, groups: Tensor) -> None:
        self.groups = groups
        self.sizes = groups.bincount()

    def norms(self, point: Tensor) -> Tensor:
        """The norm of each group of a (1, size) point, and 0 for the free parameters."""
        squares = point.new_zeros(len(self.sizes)).index_add_(0, self.groups, point[0].square())
        squares[0] = 0
        return squares.sqrt_()

    def level(self, curvature: Tensor) -> Tensor:
        """A curvature that is constant within each group, as ``shrink`` needs."""
        largest = curvature.new_zeros(len(self.sizes))
        largest.scatter_reduce_(0, self.groups, curvature[0], "amax")
        return torch.where(self.groups > 0, largest[self.groups], curvature)

    def shrink(self, point: Tensor, amount: Tensor) -> Tensor:
        """Each group moved towards zero by ``amount``, and no further."""
        kept = (1 - amount / self.norms(point)[self.groups].clamp(min=1e-30)).clamp(min=0)
        return torch.where(self.groups > 0, point * kept, point)


def proximal_gradient(
    objective: Objective,
    start: Tensor,
    metric: Metric,
    lasso: Lasso,
    strength: float | Tensor,
    *,
    tolerance: float,
    max_iter: int,
) -> Solution:
    """Minimise one objective plus ``strength`` times the lasso, by FISTA with restarts."""

    def parameters(centred: Tensor) -> Tensor:
        moved = centred - start
        return centred + (metric.uncentre(moved) - moved)

    curvature = lasso.level(metric.diagonal)
    point = ahead = start
    stiffness, run = 1.0, 0
    value, gradient = objective(start)
    for iteration in progress(range(max_iter), "Fitting"):
        centred = metric.centre(gradient)
        for _ in range(MAX_BACKTRACKS):
            rate = 1 / (stiffness * curvature)
            new = lasso.shrink(ahead - rate * centred, rate * strength)
            step = new - ahead
            size = float(vecdot(step, step / rate))
            new_value, new_gradient = objective(parameters(new))
            bend = float(vecdot(step, metric.centre(new_gradient) - centred))
            if bend <= size and new_value.isfinite().all():
                break
            stiffness *= 2
        else:
            return Solution(parameters(point), value, iteration, False)
        # One gradient step gains only a small share of what is left along flat directions.
        if size * stiffness <= tolerance / 30:
            return Solution(parameters(new), new_value, iteration + 1, True)
        run = 0 if vecdot(step / rate, new - point) < 0 else run + 1
        point, value, ahead = new, new_value, new + run / (run + 3) * (new - point)
        gradient = objective(parameters(ahead))[1] if run else new_gradient
        stiffness *= 0.9
    return Solution(parameters(point), value, max_iter, False)
