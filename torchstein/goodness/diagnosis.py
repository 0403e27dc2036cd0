"""What a result shows beside its p-value, from the conditionals on a bounded number of rows."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor

from torchstein._support.limits import rows_per_piece
from torchstein.discrepancy.glauber import block_discrepancy
from torchstein.goodness.gap import gap_bound
from torchstein.model import Model
from torchstein.probes.indicators import Indicators

MOST_ROWS = 20_000
COSTLY_ROWS = 1000
COSTLY_SITES = 32
N_BINS = 10


class Diagnosis(NamedTuple):
    """The ``Result`` fields of the same names."""

    discrepancy: float
    gap: float
    calibration: np.ndarray


def rows_needed(model: Model) -> int:
    """The most rows that ``diagnose`` looks at."""
    most = COSTLY_ROWS if model.costly else MOST_ROWS
    return min(most, max(64, rows_per_piece(model.n_sites * model.n_states) // 2))


@torch.no_grad()
def diagnose(
    model: Model,
    codes: Tensor,
    generator: Generator,
    *,
    rejected: bool,
    units: Tensor | None = None,
) -> Diagnosis:
    """Describe the fit to complete rows. The gap is 0 unless the model was ``rejected``.

    ``units`` gives the independent unit of each row, where the rows themselves are not.
    """
    device = codes.device
    rows = torch.randperm(len(codes), generator=generator, device=device)[: rows_needed(model)]
    codes, sites = codes[rows], torch.arange(model.n_sites, device=device)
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
    discrepancy, gap = 0.0, 0.0
    if len(codes) > 1:
        flat = everywhere[..., 0] if model.n_states == 2 else everywhere
        discrepancy = float(block_discrepancy(codes, flat, model.n_states, 1.0))
    if rejected and model.n_states > 1:
        labels = torch.arange(len(rows), device=device) if units is None else units[rows]
        gap = gap_bound(Indicators(model, codes), sites, chances, residuals, labels)
    return Diagnosis(
        discrepancy * model.n_sites / len(sites), gap, calibration_curve(chances, shown)
    )


def diagnose_choices(conditionals: Tensor, *, rejected: bool) -> Diagnosis:
    """The same from ``Versions.conditionals``, for a model that is tested at one site a row."""
    chance, shown = conditionals[conditionals[:, 0] > 0].T
    residuals, n = shown - chance, len(chance)
    if n < 2:
        return Diagnosis(0.0, 0.0, np.zeros((0, 3)))
    discrepancy = float(residuals.sum().square() - residuals.square().sum()) / (n * (n - 1))
    gap = float(residuals.mean().abs() - 1.96 * residuals.std() / n**0.5) if rejected else 0.0
    return Diagnosis(discrepancy, max(0.0, gap), calibration_curve(chance, shown))


def calibration_curve(chances: Tensor, shown: Tensor) -> np.ndarray:
    """(bins, 3): mean chance, observed frequency and cases, in each bin that has any."""
    step = max(1, len(chances) * 2**15 // chances.numel())
    chances, shown = chances[: max(step, 1000)].flatten(), shown[: max(step, 1000)].flatten()
    bins = (chances * N_BINS).to(torch.uint8).clamp_(max=N_BINS - 1)
    sums = [bins.bincount(weights, N_BINS).double() for weights in (chances, shown, None)]
    return as_curve(torch.stack(sums, 1).cpu().numpy())


def as_curve(table: np.ndarray) -> np.ndarray:
    """The calibration curve from each bin's summed chances, outcomes and cases."""
    table = table[table[:, 2] > 0]
    table[:, :2] /= table[:, 2:]
    return table
