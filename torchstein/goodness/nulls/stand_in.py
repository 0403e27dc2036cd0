"""The model that a family test draws its data sets from.

With few rows for its parameters, a fit is surer of itself than the truth is. Its data sets are
then easier to fit than the real one, which would stand out among them although the family is
right. So its ridge is raised until they are, on average, as hard to fit as the data.
"""

import copy

import torch
from torch import Generator, Tensor

from torchstein.data.table import Data
from torchstein.fitting.entry import estimate
from torchstein.fitting.family import refit_many
from torchstein.fitting.losses import row_losses
from torchstein.fitting.methods import default_method
from torchstein.fitting.penalties import WEAK_RIDGE
from torchstein.goodness.plan import PLENTY, SCARCE
from torchstein.model import Model
from torchstein.sampling.entry import Sampler

RIDGE_STEP, MOST_STEPS = 4, 6
N_SETS = 4


def stand_in(fitted: Model, data: Data, values: float, generator: Generator) -> Model:
    """``fitted``, or a fit with a stronger ridge, for so many ``values`` for each parameter.

    With plenty of them a stronger ridge would only cost power. The correction grows from there,
    and is whole once they are scarce.
    """
    if values >= PLENTY or not fitted.tabular() or fitted.costly or not fitted.penalised():
        return fitted
    n_rows, z = len(data), data.covariates

    def loss_of(model: Model, codes: Tensor) -> float:
        return float(row_losses(model.given(z), codes).mean())

    loss = loss_of(fitted, data.codes)

    @torch.enable_grad()
    def with_ridge(start: Model, steps: float) -> Model:
        model, ridge = copy.deepcopy(start), RIDGE_STEP**steps * WEAK_RIDGE / n_rows
        estimate(model, data, generator, default_method(model), l1=0.0, l2=ridge)
        return model

    def shortfall(model: Model) -> float:
        sets = Sampler(model.given(z), generator).draw(N_SETS * n_rows).view(N_SETS, n_rows, -1)
        return loss - sum(map(loss_of, refit_many(fitted, sets, generator, None, z), sets)) / N_SETS

    model, before = fitted, shortfall(fitted)
    if before <= 0:
        return fitted
    allowed = before * max(0, values - SCARCE) / (PLENTY - SCARCE)
    for steps in range(1, MOST_STEPS + 1):
        model = with_ridge(model, steps)
        if (after := shortfall(model)) <= allowed:
            return with_ridge(model, steps - (allowed - after) / (before - after))
        before = after
    return model
