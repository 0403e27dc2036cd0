"""A model's trainable parameters as one flat row, which is the form that minimisers take."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from torchstein._support.progress import progress
from torchstein.model import Model


def trainable(model: Model) -> dict[str, nn.Parameter]:
    """The parameters that a fit may change, by name."""
    return {name: value for name, value in model.named_parameters() if value.requires_grad}


def flatten(model: Model) -> Tensor:
    """(1, size): the trainable parameters in one row."""
    return torch.cat([value.detach().flatten() for value in trainable(model).values()])[None]


@torch.no_grad()
def assign(model: Model, point: Tensor) -> None:
    """Set the trainable parameters from one flat row."""
    parameters = trainable(model).values()
    pieces = point.flatten().split([value.numel() for value in parameters])
    for value, piece in zip(parameters, pieces, strict=True):
        value.copy_(piece.view_as(value))


def n_parameters(model: Model) -> int:
    """How many numbers a fit may change."""
    return sum(value.numel() for value in trainable(model).values())


def flat_gradient(value: Tensor, model: Model, *, again: bool = False) -> Tensor:
    """(1, size): the gradient of a scalar in the trainable parameters, as ``flatten`` lays them."""
    parts = torch.autograd.grad(
        value, list(trainable(model).values()), materialize_grads=True, retain_graph=again
    )
    return torch.cat([part.flatten() for part in parts])[None]


def slopes(function: Callable[[Tensor], Tensor], point: Tensor, free: Tensor) -> Tensor:
    """(free, ...) derivatives of a (1, ...) function of flat parameters, by differences.

    Unlike automatic differentiation, they serve hand-written gradients and compiled code too.
    """
    small, origin, found = torch.finfo(point.dtype).eps ** 0.5, function(point), []
    for place in progress(free.nonzero()[:, 0].tolist(), "Differentiating"):
        moved = point.clone()
        moved[0, place] += small
        found.append((function(moved) - origin) / small)
    return torch.cat(found)
