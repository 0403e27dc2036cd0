"""Maximum likelihood for models too large to enumerate, by persistent chains.

The gradient is the difference between the means of ∇ log μ over the data and over the chains. For
a pairwise family it vanishes where their moments agree, which gives the maximum-entropy model.
"""

import torch
from torch import Generator, Tensor

from torchstein._support.progress import progress
from torchstein.data.table import Data
from torchstein.fitting.flat import assign, flat_gradient, flatten
from torchstein.fitting.losses import merged_rows, pseudolikelihood_loss
from torchstein.fitting.minibatches import random_rows
from torchstein.fitting.missing import Completions
from torchstein.fitting.penalties import Problem
from torchstein.model import Model

SWEEPS = 2
#: The first steps change the chains' log-densities by this standard deviation, and the last by 0.
STRIDE = 0.1
#: The shares of a Newton step that are the most to take, and that measure its length.
LARGEST_RATE, TRIAL_RATE = 0.5, 0.01
#: The least curvature, in rows of a batch, so that one row cannot throw a rare pair's coupling far.
DAMPING = 0.05


@torch.no_grad()
def climb(problem: Problem, data: Data, generator: Generator, steps: int, n_chains: int) -> None:
    """Fit in place, from near the pseudolikelihood's minimum, whose curvature shapes the steps."""
    model, ridge = problem.model, problem.ridge
    completions = Completions(model, data, generator)
    point = flatten(model)
    curvature = pseudolikelihood_loss(model, merged_rows(completions.codes[None], data.weights))
    metric = curvature.metric(point, ridge + DAMPING / n_chains)
    batches = random_rows(data, n_chains, generator)
    chains, usual = completions.codes[next(batches)], None
    for step, rows in zip(progress(range(steps), "Fitting"), batches, strict=False):
        chains = model.advance(chains, SWEEPS, generator)
        gradient, densities = _gradient(model, completions.draw(rows), chains)
        direction = metric.inverse(gradient - 2 * ridge * point.nan_to_num(neginf=0))
        assign(model, point + TRIAL_RATE * direction)
        length = (model.log_density(chains) - densities).std() / TRIAL_RATE
        # A rate that followed each batch's own noise would bias the fit.
        usual = length if usual is None else usual
        rate = (STRIDE / usual.maximum(length / 2)).clamp(max=LARGEST_RATE) * (1 - step / steps)
        usual = usual.lerp(length, 0.1)
        point = point + rate * direction
        assign(model, point)


@torch.enable_grad()
def _gradient(model: Model, rows: Tensor, chains: Tensor) -> tuple[Tensor, Tensor]:
    """The (1, size) gradient of the log-likelihood per row, and the chains' log-densities."""
    seen, drawn = model.log_density(torch.cat([rows, chains])).chunk(2)
    return flat_gradient((seen - drawn).mean(), model), drawn.detach()
