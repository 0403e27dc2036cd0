"""The two losses by which ``compare`` ranks models, on the rows of one fold."""

import math
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Generator, Tensor

from torchstein._support.randomness import make_generator
from torchstein.data.table import MISSING, Data
from torchstein.fitting.scoring import held_out_losses
from torchstein.likelihood.brackets import ROUGH
from torchstein.likelihood.entry import TOLERANCE, row_likelihoods
from torchstein.model import Model, has_joint

LossName = Literal["pseudolikelihood", "likelihood"]
LOSSES: tuple[LossName, ...] = get_args(LossName)

#: A likelihood that was not asked for gets this share of the usual work.
GLANCE = 1 / 128


class Scores(NamedTuple):
    """(2, rows) losses in the order of ``LOSSES``, and the error that annealing adds to the mean.

    The likelihood is NaN if it was not asked for and would have been dear.
    """

    losses: Tensor
    error: float


def checked_loss(loss: Any) -> LossName:
    """The argument ``loss=``."""
    if loss not in LOSSES:
        raise ValueError(f'loss must be "pseudolikelihood" or "likelihood", not {loss!r}')
    return loss


@torch.no_grad()
def scores(
    model: Model, data: Data, sites: Tensor | None, loss: LossName, generator: Generator
) -> Scores:
    """Both losses of each row, for its ``sites`` given the others."""
    codes, model = data.codes, model.given(data.covariates)
    conditional = held_out_losses(model, codes, generator, sites)
    shares = torch.ones_like(conditional) if data.weights is None else data.weights.double()
    shares = shares / shares.sum().clamp(min=1e-300)
    if loss == "likelihood":
        whole, error = _likelihood(model, codes, shares, sites, generator)
    elif sites is None and model.tabular() and not model.costly:
        whole, error = _glance(model, codes, shares)
    else:
        whole, error = torch.full_like(conditional, torch.nan), 0.0
    return Scores(torch.stack([conditional, whole]), error)


@torch.no_grad()
def quick_likelihood(model: Model, data: Data) -> tuple[float, float] | None:
    """The rows' mean log-likelihood and the error of annealing, or None if they would be dear."""
    if not model.tabular() or model.costly or not has_joint(model):
        return None
    shares = torch.ones(len(data), dtype=torch.float64, device=model.device)
    shares = shares if data.weights is None else data.weights.double()
    shares, generator = shares / shares.sum(), make_generator(0, "glance", model.device)
    try:
        losses, error = _likelihood(
            model.given(data.covariates), data.codes, shares, None, generator, GLANCE
        )
    except ValueError:
        return None
    value = -float(losses @ shares)
    return (value, error) if math.isfinite(value + error) else None


def _likelihood(
    model: Model,
    codes: Tensor,
    shares: Tensor,
    sites: Tensor | None,
    generator: Generator,
    effort: float = 1.0,
    tolerance: float = TOLERANCE,
) -> tuple[Tensor, float]:
    """The error is a quarter of the bracket, so that two errors reach either end."""
    if sites is None:
        found = row_likelihoods(model, codes, shares, generator, tolerance, effort=effort)
        return -found.values, (found.below + found.above) / 4
    both = torch.cat([codes, codes.index_fill(1, sites, MISSING)])
    found = row_likelihoods(model, both, shares.repeat(2) / 2, generator, tolerance, effort=effort)
    whole, given = found.values.chunk(2)
    return (given - whole).nan_to_num(torch.inf, torch.inf), (found.below + found.above) / 2


def _glance(model: Model, codes: Tensor, shares: Tensor) -> tuple[Tensor, float]:
    """A quick likelihood of the complete rows, with its own random numbers."""
    losses, complete = torch.zeros_like(shares), (codes != MISSING).all(1)
    generator = make_generator(0, "glance", model.device)
    try:
        found, error = _likelihood(
            model.at(complete.nonzero()[:, 0]),
            codes[complete],
            shares[complete],
            None,
            generator,
            GLANCE,
            ROUGH,
        )
    except ValueError:
        return losses + torch.nan, 0.0
    return losses.masked_scatter(complete, found), error
