"""Training by Adam on minibatches, for costly models and for the discrepancy."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Generator, Tensor

from torchstein._support.progress import progress
from torchstein.data.table import Data
from torchstein.data.units import effective_size
from torchstein.fitting.flat import assign, flat_gradient, flatten
from torchstein.fitting.losses import row_losses
from torchstein.fitting.missing import Completions
from torchstein.fitting.penalties import WEAK_RIDGE, lasso_of
from torchstein.model import Model

BatchLoss = Callable[[Model, Tensor], Tensor]

DEFAULT_STEPS = 1000
SITES_PER_STEP = 16


def pseudolikelihood_loss(generator: Generator) -> BatchLoss:
    """An unbiased estimate of the loss per row, from a few random sites if the model is costly."""

    def loss(model: Model, codes: Tensor) -> Tensor:
        if not model.costly:
            return row_losses(model, codes).mean()
        sites = torch.randperm(model.n_sites, generator=generator, device=codes.device)
        sites = sites[:SITES_PER_STEP]
        return row_losses(model, codes, sites).mean() * model.n_sites / len(sites)

    return loss


@torch.enable_grad()
def train(
    model: Model,
    data: Data,
    loss: BatchLoss,
    generator: Generator,
    l1: float | str,
    l2: float | None,
    epochs: int | None,
    batch_size: int | None,
    lr: float | None,
) -> dict[str, Any]:
    """Adam, at a rate that falls to zero, with the lasso as a proximal step in Adam's metric."""
    if isinstance(l1, str):
        raise ValueError("l1='ebic' needs a fit to all rows at once; give l1 a number")
    batch_size = min(batch_size or (64 if model.costly else 256), len(data))
    per_epoch = len(data) // batch_size
    steps = epochs * per_epoch if epochs else max(DEFAULT_STEPS, per_epoch)
    lr = lr or (0.003 if model.costly else 0.02)
    l2 = WEAK_RIDGE / effective_size(len(data), data.weights) if l2 is None else l2
    point, lasso = flatten(model), lasso_of(model)
    momentum, power = torch.zeros_like(point), torch.zeros_like(point)
    completions, losses = Completions(model, data, generator), []
    for step in progress(range(steps), "Fitting"):
        if step % per_epoch == 0:
            order = _shuffled(data, generator)
        rows = order[step % per_epoch * batch_size :][:batch_size]
        value = loss(completions.law(rows), completions.draw(rows))
        gradient = flat_gradient(value, model)
        gradient += 2 * l2 * (lasso.groups > 0) * point.nan_to_num(neginf=0)
        momentum.lerp_(gradient, 0.1)
        power.lerp_(gradient.square(), 0.01)
        scale = (power / (1 - 0.99 ** (step + 1))).sqrt() + 1e-10
        rate = (
            lr * math.cos(math.pi / 2 * step / steps) ** 2 / (lasso.level(scale) if l1 else scale)
        )
        point = point - rate * momentum / (1 - 0.9 ** (step + 1))
        point = lasso.shrink(point, rate * l1) if l1 else point
        assign(model, point)
        losses.append(value.detach())
    final = float(torch.stack(losses[-max(1, steps // 10) :]).mean())
    if not math.isfinite(final):
        raise ValueError(f"the loss became {final}; try a smaller lr than {lr}")
    return {"loss": final, "l1": l1, "l2": l2, "iterations": steps}


def random_rows(data: Data, batch_size: int, generator: Generator) -> Iterator[Tensor]:
    """Endless batches of row numbers, drawn with replacement in proportion to the weights."""
    device = generator.device
    shares = torch.ones(len(data), device=device) if data.weights is None else data.weights
    cumulative = shares.double().cumsum(0)
    while True:
        chance = torch.rand(batch_size, generator=generator, device=device, dtype=torch.float64)
        yield torch.searchsorted(cumulative[:-1], chance * cumulative[-1], right=True)


def _shuffled(data: Data, generator: Generator) -> Tensor:
    """One epoch's rows. Weighted rows are drawn in proportion, so that batches need no weights."""
    if data.weights is None:
        return torch.randperm(len(data), generator=generator, device=generator.device)
    return torch.multinomial(data.weights, len(data), replacement=True, generator=generator)
