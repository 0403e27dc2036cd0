"""Losses on held-out rows, folds that keep dependent rows together, and the paired test."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Generator, Tensor

from torchstein._support.pieces import pieces_of
from torchstein.data.dependence import widening
from torchstein.data.table import MISSING, Data
from torchstein.data.units import Units
from torchstein.fitting.losses import row_losses, site_losses
from torchstein.model import Model
from torchstein.sampling.imputation import impute

N_COMPLETIONS = 32
# Losses that agree to this share are equal but for rounding.
ROUNDING = 1e-6


def deal_folds(units: Tensor, n_folds: int, generator: Generator) -> Tensor:
    """(rows,): a fold for each row, by dealing whole units at random.

    >>> deal_folds(torch.tensor([0, 0, 1, 2, 2, 3]), 2, torch.Generator().manual_seed(0))
    tensor([0, 0, 1, 1, 1, 0])
    """
    order = torch.randperm(int(units.max()) + 1, generator=generator, device=generator.device)
    return order[units] % n_folds


def hold_out(data: Data, fraction: float, generator: Generator) -> Tensor:
    """(rows,): True for about this share of the rows, in whole groups or blocks."""
    if not 0 < fraction < 1:
        raise ValueError(f"the share to hold out must lie between 0 and 1, not {fraction!r}")
    units = Units.of(data).labels(data)
    n_units = int(units.max()) + 1
    if n_units < 2:
        raise ValueError("holding rows out needs at least two independent rows or groups, not one")
    n_held = min(max(round(fraction * n_units), 1), n_units - 1)
    return deal_folds(units, n_units, generator) < n_held


@torch.no_grad()
def held_out_losses(
    model: Model, codes: Tensor, generator: Generator, sites: Tensor | None = None
) -> Tensor:
    """(rows,) in float64: −Σ log μ(x_i | the other observed sites), over the observed ``sites``."""
    results = []
    for rows in pieces_of(torch.arange(len(codes), device=codes.device), model):
        piece = codes[rows]
        holed = (piece == MISSING).any(1)
        losses = torch.zeros_like(holed, dtype=torch.float64)
        if not holed.all():
            losses[~holed] = row_losses(model.at(rows[~holed]), piece[~holed], sites).double()
        if holed.any():
            by_site = _summed_out(model.at(rows[holed]), piece[holed], generator)
            losses[holed] = (by_site if sites is None else by_site[:, sites]).sum(1).double()
        results.append(losses)
    return torch.cat(results).nan_to_num(nan=math.inf, posinf=math.inf)


def _summed_out(model: Model, codes: Tensor, generator: Generator) -> Tensor:
    """1 / μ(x_i | observed) is the mean of 1 / μ(x_i | rest), over completions of the row.

    Scoring completed rows instead would reward a model for agreeing with its own guesses.
    """
    filled, halves = None, torch.full((2, *codes.shape), -math.inf, device=codes.device)
    for half in torch.arange(2).repeat_interleave(N_COMPLETIONS // 2).tolist():
        filled = impute(model, codes, generator, start=filled)
        halves[half] = halves[half].logaddexp(site_losses(model, filled))
    halves -= math.log(N_COMPLETIONS // 2)
    # The log of a mean is too low, and twice as much so for half as many completions.
    corrected = 2 * (halves.logsumexp(0) - math.log(2)) - halves.mean(0)
    return corrected.masked_fill(codes == MISSING, 0)


class PairedLosses(NamedTuple):
    """For each candidate: its mean loss, its excess over the best, and the error and p of that.

    The p-values are two-sided, which allows for the best having been picked from the same rows:
    their largest is a test of whether it really is the best.
    """

    loss: np.ndarray
    behind: np.ndarray
    error: np.ndarray
    pvalue: np.ndarray

    @classmethod
    def of(
        cls,
        losses: Tensor,
        units: Tensor,
        weights: Tensor | None,
        crossed: Sequence[bool],
        in_order: bool = False,
        noise: Tensor | None = None,
    ) -> Self:
        """From (candidates, rows) losses, some of which were ``crossed`` by cross-validation.

        Units that are ``in_order`` are blocks, and the errors widen where neighbours are alike.
        ``noise`` is a further standard error in each candidate's mean.
        """
        from scipy.special import stdtr

        shares = torch.ones_like(losses[0]) if weights is None else weights
        shares = shares / shares.sum()
        losses = losses.masked_fill(shares == 0, 0)
        mean = losses @ shares
        best = int(mean.argmin())
        behind = (mean - mean[best]).nan_to_num(nan=0, posinf=math.inf)
        deviations = (shares * (losses - losses[best] - behind[:, None])).nan_to_num(0, 0, 0)
        sizes = shares.new_zeros(int(units.max()) + 1).index_add_(0, units, shares)
        sums = losses.new_zeros(len(losses), len(sizes)).index_add_(1, units, deviations)
        n = 1 / float(sizes.square().sum())
        # Cross-validated losses are correlated: each of two rows helps to predict the other.
        # For candidates that differ only by noise in their fits, that doubles the variance.
        doubled = torch.tensor(
            [1 + (flag or crossed[best]) for flag in crossed], device=sums.device
        )
        wider = sums.new_tensor([widening(row) if in_order else 1 for row in sums])
        error = (wider * doubled * sums.square().sum(1) * n / max(n - 1, 1)).sqrt()
        if noise is not None:
            error = error.hypot(noise.hypot(noise[best])).index_fill(0, mean.argmin(), 0)
        score = torch.where(behind > ROUNDING * mean[best], behind / error, 0).cpu().numpy()
        pvalue = (
            2 * stdtr(np.maximum((n - 1) / wider.cpu().numpy() ** 2, 1), -score)
            if n > 1.5
            else np.ones_like(score)
        )
        return cls(mean.cpu().numpy(), behind.cpu().numpy(), error.cpu().numpy(), pvalue)
