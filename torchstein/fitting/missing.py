"""The one way in which fits treat missing values: they draw them from the fit as it proceeds."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Generator, Tensor

from torchstein._support.progress import progress
from torchstein.data.table import Data
from torchstein.fitting.flat import assign, flatten
from torchstein.model import Model
from torchstein.sampling.imputation import impute

# Stochastic EM forgets its start at the rate of the share of information that is missing.
MIN_ROUNDS, MAX_ROUNDS, MOST_POOLED = 3, 40, 8
#: Draws are pooled until their noise is about this share of the estimate's own variance.
NOISE = 1 / 16


def information(missing: float) -> float:
    """About the share that is left for an interaction, if this share of the values is missing."""
    return (1 - missing) ** 3


class Completions:
    """The data's rows, with missing values that follow a model while it is fitted in place."""

    def __init__(self, model: Model, data: Data, generator: Generator) -> None:
        self.model, self.data, self.generator = model, data, generator
        self.holed = bool(data.n_missing)
        self.codes = impute(self.law(), data.codes, generator) if self.holed else data.codes

    def law(self, rows: Tensor | slice = slice(None)) -> Model:
        """The model as it is now, at the covariates of these rows."""
        return self.model.given(self.data.covariates and self.data.covariates[rows])

    def draw(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """These rows, with their missing values drawn again from the model as it is now."""
        if self.holed:
            gaps, last = self.data.codes[rows], self.codes[rows]
            self.codes[rows] = impute(self.law(rows), gaps, self.generator, start=last)
        return self.codes[rows]

    def settle(self, improve: Callable[[Tensor, bool], Any]) -> Data:
        """Stochastic EM, and then the weighted rows of its last draws, for a final fit.

        ``improve(codes, afresh)`` fits roughly. It need make slow choices only when ``afresh``.
        """
        data = self.data
        if not self.holed:
            return data
        # The worst column sets the pace.
        lost = min(max(1 - information(float(data.missing.float().mean(0).max())), 0.01), 0.99)
        burn_in = min(max(math.ceil(math.log(0.01) / math.log(lost)), MIN_ROUNDS), MAX_ROUNDS)
        gaps, pooled = data.missing.any(1), min(math.ceil(lost / NOISE), MOST_POOLED)
        draws: list[Tensor] = []
        fits: list[Tensor] = []
        for round_ in progress(range(burn_in + pooled - 1), "Imputing"):
            improve(self.codes, round_ in (0, burn_in // 2))
            draws = [*draws, self.draw()[gaps]][-pooled:]
            fits = [*fits, flatten(self.model)][-pooled:]
        # The mean of the fits to single draws is nearly the fit to all of them.
        assign(self.model, torch.cat(fits).mean(0))
        weights = torch.ones_like(gaps).double() if data.weights is None else data.weights
        shares = torch.cat([weights[~gaps], (weights[gaps] / pooled).repeat(pooled)])
        rows = torch.cat([(~gaps).nonzero()[:, 0], gaps.nonzero()[:, 0].repeat(pooled)])
        return replace(
            data.take(rows), codes=torch.cat([data.codes[~gaps], *draws]), weights=shares
        )
