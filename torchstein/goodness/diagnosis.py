"""What a result shows beside its p-value, from the conditionals on a bounded number of rows."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor

from torchstein._support.limits import MAX_STATES, rows_per_piece
from torchstein.data.units import as_repeats
from torchstein.discrepancy.glauber import block_discrepancy
from torchstein.goodness.gap import gap_bound
from torchstein.goodness.rows import Rows
from torchstein.model import Model
from torchstein.probes.indicators import Indicators

MOST_ROWS = 20_000
COSTLY_ROWS = 1000
COSTLY_SITES = 32
N_BINS = 10


class Diagnosis(NamedTuple):
    """The ``Result`` fields of the same names."""

    discrepancy: float | None
    gap: float | None
    calibration: np.ndarray


NO_DIAGNOSIS = Diagnosis(None, None, np.zeros((0, 3)))


def rows_needed(model: Model) -> int:
    """The most rows that ``diagnose`` looks at."""
    most = COSTLY_ROWS if model.costly else MOST_ROWS
    return min(most, max(64, rows_per_piece(model.n_sites * model.n_states) // 2))


@torch.no_grad()
def diagnose(model: Model, given: Rows, generator: Generator, *, rejected: bool) -> Diagnosis:
    """Describe the fit to complete rows. The gap is 0 unless the model was ``rejected``."""
    if given.tally and len(given.tally.conditionals):
        return _of_choices(given.tally.conditionals, rejected=rejected and given.units.plain)
    if model.costly and model.n_states > MAX_STATES:
        # Even a few conditionals of a large vocabulary would cost more than the whole test.
        return NO_DIAGNOSIS
    data, device = given.data, given.data.codes.device
    rows = torch.arange(len(data), device=device)
    if data.weights is not None:
        rows = as_repeats(data.weights, generator)[0]
    rows = rows[torch.randperm(len(rows), generator=generator, device=device)[: rows_needed(model)]]
    codes, sites = data.codes[rows], torch.arange(model.n_sites, device=device)
    model = model.given(data.covariates and data.covariates[rows])
    if model.costly:
        sites = torch.randperm(model.n_sites, generator=generator, device=device)[:COSTLY_SITES]
        chances = model.logits(codes.long(), sites).softmax(-1)[..., int(model.n_states == 2) :]
    elif model.n_states == 2:
        chances = model.log_odds(codes).sigmoid()[..., None]
    else:
        chances = model.all_logits(codes).softmax(-1)
    planes = torch.arange(int(model.n_states == 2), model.n_states, device=device)
    shown = (codes[:, sites, None] == planes.to(codes.dtype)).float()
    # An impossible row may leave a site without a conditional law.
    chances = chances.float().where(~chances.isnan(), shown)
    residuals = shown - chances
    everywhere = residuals
    if model.costly:
        everywhere = residuals.new_zeros(*codes.shape, len(planes)).index_copy_(1, sites, residuals)
    discrepancy, gap = None, 0.0
    if len(codes) > 1:
        flat = everywhere[..., 0] if model.n_states == 2 else everywhere
        discrepancy = float(block_discrepancy(codes, flat, model.n_states, 1.0))
        discrepancy *= model.n_sites / len(sites)
    if rejected and model.n_states > 1:
        labels = torch.arange(len(rows), device=device)
        labels = labels if given.units.plain else given.units.labels(data)[rows]
        gap = gap_bound(Indicators(model, codes), sites, chances, residuals, labels)
    return Diagnosis(discrepancy, gap, calibration_curve(chances, shown))


def _of_choices(conditionals: Tensor, *, rejected: bool) -> Diagnosis:
    """The same from ``Versions.conditionals``, for a model that is tested at one site a row."""
    chance, shown = conditionals[conditionals[:, 0] > 0].T
    residuals, n = shown - chance, len(chance)
    if n < 2:
        return NO_DIAGNOSIS
    discrepancy = float(residuals.sum().square() - residuals.square().sum()) / (n * (n - 1))
    gap = float(residuals.mean().abs() - 1.96 * residuals.std() / n**0.5) if rejected else 0.0
    return Diagnosis(discrepancy, max(0.0, gap), calibration_curve(chance, shown))


def calibration_curve(chances: Tensor, shown: Tensor) -> np.ndarray:
    """(bins, 3): mean chance, observed frequency and cases, in each bin that has any."""
    step = max(1, len(chances) * 2**15 // chances.numel())
    chances, shown = chances[: max(step, 1000)].flatten(), shown[: max(step, 1000)].flatten()
    bins = (chances * N_BINS).to(torch.uint8).clamp_(max=N_BINS - 1)
    sums = [bins.bincount(weights, N_BINS).double() for weights in (chances, shown, None)]
    table = torch.stack(sums, 1).cpu().numpy()
    table = table[table[:, 2] > 0]
    table[:, :2] /= table[:, 2:]
    return table
