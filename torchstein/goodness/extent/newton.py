"""Newton's method, for the few coefficients of a correction."""

from collections.abc import Callable

import torch
from torch import Tensor

#: A gain in nats a row that is not worth another step.
SMALL_GAIN = 1e-6


def minimise(
    loss: Callable[[Tensor], Tensor],
    slopes: Callable[[Tensor], tuple[Tensor, Tensor]],
    ridge: Tensor,
    most_steps: int = 30,
) -> tuple[Tensor, Tensor]:
    """The minimum of a convex loss plus ½ Σ ridge·θ², and their Hessian there.

    ``slopes`` gives the loss's gradient and Hessian.
    """

    def total(theta: Tensor) -> float:
        return float(loss(theta) + ridge @ theta.square() / 2)

    theta = torch.zeros_like(ridge)
    value = total(theta)
    for _ in range(most_steps):
        gradient, hessian = slopes(theta)
        gradient = (gradient + ridge * theta).double()
        # Rounding must not make a flat direction concave.
        hessian = hessian.double() + (ridge + 1e-6 * hessian.diagonal()).diag()
        step = torch.linalg.solve(hessian, gradient).to(theta.dtype)
        while (gain := float(step.double() @ gradient)) > SMALL_GAIN:
            if (lower := total(theta - step)) < value:
                break
            step = step / 4
        if not gain > SMALL_GAIN:
            return theta - step.nan_to_num(), hessian
        theta, value = theta - step, lower
    return theta, hessian
