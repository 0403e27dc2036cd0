"""One series of rows, each drawn given those before it."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchstein._support.progress import progress
from torchstein.data.covariates import Covariates
from torchstein.data.lags import history_columns
from torchstein.data.table import code_dtype
from torchstein.model import Model

#: The series starts from lowest states, and so many rows for each lag are dropped.
BURN_IN = 100


def series(
    model: Model, m: int, covariates: Covariates | None, draw: Callable[[Model], Tensor]
) -> Tensor:
    """(m, d) codes. ``draw`` gives one row of the model at its covariates and history."""
    own = covariates.to(model.device) if covariates else None
    columns = (own.columns if own else ()) + history_columns(model.names, model.states, model.lags)
    first = model.lags * (1 + BURN_IN)
    codes = torch.zeros(
        first + m, model.n_sites, dtype=code_dtype(model.n_states), device=model.device
    )
    for row in progress(range(model.lags, first + m), "sampling"):
        values = codes[row - model.lags : row].flip(0).flatten().double()
        if own:
            values = torch.cat([own.values[max(0, row - first) % len(own.values)], values])
        codes[row] = draw(model.given(Covariates(values[None], columns)))[0]
    return codes[first:]
