"""Rows that are sorted by a covariate drift with it, and may yet be independent given it."""

import torch
from torch import Tensor

from torchstein._support.limits import rows_per_piece
from torchstein.data.table import MISSING, Data
from torchstein.model import Model
from torchstein.probes.features import Features

#: What is left of a code is rounded to one part in so many.
STEPS = 16


@torch.no_grad()
def detrended(model: Model, data: Data) -> Tensor:
    """(rows, sites): the codes less what the covariates predict, again as whole numbers from 0."""
    assert data.covariates
    missing = data.missing
    codes = data.codes.float().masked_fill(missing, torch.nan)
    codes = (codes - codes.nanmean(0)).nan_to_num_()
    features = Features(data.covariates).of(data.covariates.values)
    features -= features.mean(0)
    inverse = torch.linalg.pinv((features.T @ features).double(), rtol=1e-6, hermitian=True).float()

    def left(values: Tensor) -> Tensor:
        return values - features @ (inverse @ (features.T @ values))

    codes = left(codes)
    if model.typical() is not model:
        driven = _predicted(model, data)
        driven = left(driven - driven.mean(0))
        codes -= driven * ((driven * codes).sum(0) / (driven.square().sum(0) + 1e-9))
    return codes.sub_(codes.min()).mul_(STEPS).round_().short().masked_fill_(missing, MISSING)


def _predicted(model: Model, data: Data) -> Tensor:
    """Each site's mean at each row's covariates, given the rest of one typical row."""
    assert data.covariates
    typical = data.codes.relu().median(0, keepdim=True).values
    levels, means = torch.arange(model.n_states, device=model.device).float(), []
    step = rows_per_piece(model.n_sites * model.n_states)
    for first in range(0, len(data), step):
        own = data.covariates[first : first + step]
        logits = model.given(own).all_logits(typical.expand(len(own.values), -1))
        means.append(logits.float().softmax(2).nan_to_num() @ levels)
    return torch.cat(means)
