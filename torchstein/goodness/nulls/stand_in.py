"""The model that a family test draws its data sets from.

With few rows for its parameters, a fit is surer of itself than the truth is. Its data sets are
then easier to fit than the real one, which would stand out among them although the family is
right. So its ridge is raised until they are, on average, as hard to fit as the data.
"""

import copy
import math
from collections.abc import Callable

import torch
from torch import Generator, Tensor

from torchstein.data.table import Data
from torchstein.fitting.entry import estimate
from torchstein.fitting.family import refit_many
from torchstein.fitting.flat import n_parameters
from torchstein.fitting.losses import row_losses
from torchstein.fitting.methods import default_method
from torchstein.fitting.penalties import WEAK_RIDGE
from torchstein.goodness.nulls.refitted import SCARCE
from torchstein.model import Model
from torchstein.sampling.entry import Sampler

#: With this many values for each parameter the plain fit holds the level, and a stronger ridge
#: would only cost power. The correction grows from there, and is whole once they are scarce.
PLENTY = 36
#: With fewer free indicators than this for each parameter, a fit can reproduce almost any rows.
FEWEST = 4
RIDGE_STEP, MOST_STEPS = 4, 6
N_SETS = 4


def stand_in(fitted: Model, data: Data, generator: Generator) -> Model:
    """``fitted``, or a fit to the same complete rows with a stronger ridge."""
    if not overfits(fitted, len(data)):
        return fitted

    def fit(start: Model, ridge: float) -> Model:
        model = copy.deepcopy(start)
        with torch.enable_grad():
            estimate(model, data, generator, default_method(model), l1=0.0, l2=ridge)
        return model

    return ridged(fitted, len(data), _loss(fitted, data.codes), fit, generator)


def rows_needed(model: Model) -> int:
    """The fewest independent rows on which a stand-in holds the family test's level."""
    free = sum(model.cardinalities) - model.n_sites
    return math.ceil(FEWEST * n_parameters(model) / max(1, free)) if model.tabular() else 1


def overfits(fitted: Model, n_rows: int) -> bool:
    """Whether a fit to so many rows needs a stand-in, and can have one."""
    few = n_rows * fitted.n_sites < PLENTY * n_parameters(fitted)
    return few and fitted.tabular() and not fitted.costly and bool(fitted.penalised())


def ridged(
    fitted: Model,
    n_rows: int,
    loss: float,
    fit: Callable[[Model, float], Model],
    generator: Generator,
) -> Model:
    """The stand-in, from the data's ``loss`` and their ``fit`` from a start with a given ridge."""

    def with_ridge(start: Model, steps: float) -> Model:
        return fit(start, RIDGE_STEP**steps * WEAK_RIDGE / n_rows)

    def shortfall(model: Model) -> float:
        sets = Sampler(model, generator).draw(N_SETS * n_rows).view(N_SETS, n_rows, -1)
        losses = map(_loss, refit_many(fitted, sets, generator), sets)
        return loss - sum(losses) / N_SETS

    model, before = fitted, shortfall(fitted)
    if before <= 0:
        return fitted
    values = n_rows * fitted.n_sites / n_parameters(fitted)
    allowed = before * max(0, values - SCARCE) / (PLENTY - SCARCE)
    for steps in range(1, MOST_STEPS + 1):
        model = with_ridge(model, steps)
        if (after := shortfall(model)) <= allowed:
            return with_ridge(model, steps - (allowed - after) / (before - after))
        before = after
    return model


def _loss(model: Model, codes: Tensor) -> float:
    return float(row_losses(model, codes).mean())
