"""Dependence among rows: whether there is any, how long it lasts, and blocks that outlast it.

Three views of a row are watched: its sites, its population count, and products of neighbouring
columns, which a flip of the whole row leaves alone. Each is watched at several scales, as sums of
1, 8, 64, … rows, so that a weak and slow drift shows as well as a strong and short memory.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchstein._support.limits import rows_per_piece
from torchstein.data import ordering

#: A block lasts at least this many times the rows' memory.
BLOCK_MEMORIES = 5
#: Neighbours must agree by this many standard errors. Each series raises 1 false alarm in 10,000.
ALARM = 3.7
SCALE_STEP = 8
FEWEST_TERMS = 6
MOST_COLUMNS = 256
MOST_PRODUCTS = 16
#: Each scale is read in stretches that hold about this many values together.
MOST_CELLS = 2**21


class Dependence(NamedTuple):
    """How rows depend on their neighbours.

    Attributes:
        tau: The integrated autocorrelation time: so many rows are worth one independent row.
        memory: The rows over which the dependence fades. It is ``tau`` for a plain Markov chain,
            and longer where a weak dependence lasts long.
    """

    tau: float
    memory: float

    def n_blocks(self, n_rows: int) -> int:
        """How many nearly independent blocks the rows give."""
        return int(n_rows / (BLOCK_MEMORIES * self.memory))

    def stride(self) -> int:
        """The distance at which the correlation of rows has fallen below 0.2%."""
        excess = max(self.tau - 1, 1e-3)
        decay = max(excess / (self.tau + 1), (self.memory - 1) / (self.memory + 1))
        first = excess * (1 - decay) / 2
        return max(2, round(1 + math.log(0.002 / first) / math.log(decay)))


@torch.no_grad()
def serial_dependence(codes: Tensor) -> Dependence | None:
    """What the order of the rows shows, or None if it is random or the result of sorting."""
    series = _dependent_series(codes)
    if not series or ordering.is_sorted(codes):
        return None
    if any(not _dependent_series(codes, strata) for strata in ordering.strata(codes)):
        return None
    tau = memory = 1.0
    for scale, values, unit_variance in series:
        own = autocorrelation_time(values)
        if scale > 1:
            # A scale is looked at because it stood out, which overstates what it shows.
            own = max(1.0, own - 4 * _lag_error(values))
        if values.shape[1] == 1 and len(series) > 1:
            # The largest estimate wins, so that of a single series must give up its noise.
            own = max(1.0, own / (1 + (8 * (own - 1) / len(values)) ** 0.5))
        tau = max(tau, own * float(values.square().mean()) / (scale * unit_variance))
        memory = max(memory, scale * (own - 1 / own))
    return Dependence(tau, max(tau, memory))


def autocorrelations(values: Tensor) -> Tensor:
    """(rows,): the correlation at each lag of centred (rows, columns), pooled over the columns."""
    n = len(values)
    spectrum = torch.view_as_real(torch.fft.rfft(values.T, 2 * n)).square().sum(0).sum(1)
    covariances = torch.fft.irfft(spectrum.double())[:n]
    return covariances / covariances[0]


def autocorrelation_time(values: Tensor) -> float:
    """τ = 1 + 2 Σ ρ_k of centred (rows, columns), pooled, by Geyer's initial monotone sequence.

    >>> pairs = torch.randn(4000, 50, generator=torch.Generator().manual_seed(0))
    >>> round(autocorrelation_time(pairs.repeat_interleave(2, 0)))
    2
    """
    n = len(values)
    pairs = autocorrelations(values)[: n - n % 2].view(-1, 2).sum(1).cummin(0).values
    tau, width = max(1.0, 2 * float(pairs.relu().sum()) - 1), 4 * int((pairs > 0).sum())
    # Centring took τ / n from the correlation at every lag.
    return tau / max(0.25, 1 - width / n)


def design_effect(codes: Tensor, units: Tensor, *, in_order: bool) -> float:
    """The factor by which dependence within units raises the variance of a covariance.

    A drifting mean or one slow column hardly touches it. A factor that chance explains is 1.
    Units that are ``in_order`` are blocks, whose neighbours may be alike too.
    """
    views, sizes = Views(codes), units.bincount()
    n_units, step = len(sizes), rows_per_piece(MOST_COLUMNS)
    sums = squares = torch.zeros((), dtype=torch.float32)
    # An item that one wave did not ask must not look like a change in its covariances.
    counts = torch.zeros(()) if views.missing else sizes[:, None].float()
    for piece, labels in zip(codes.split(step), units.split(step), strict=True):
        values = views.products(views.centred(piece))
        if views.missing:
            seen = views.products((piece >= 0).float())
            counts = seen.new_zeros(n_units, seen.shape[1]).index_add_(0, labels, seen) + counts
        sums = values.new_zeros(n_units, values.shape[1]).index_add_(0, labels, values) + sums
        squares = values.square().sum(0) + squares
    shares = (sizes / len(units)).float()
    means = sums.sum(0) / counts.sum(0).clamp(min=1)
    variance = squares - means * sums.sum(0)
    # Rare products weigh less, and constant ones not at all.
    scale = (variance + variance.mean() + 1e-9).rsqrt()
    centred = (sums - counts * means) * scale
    # Centring took each unit's share of the rows from its variance.
    between = centred.square().sum(1) / (1 - shares.square().sum()).clamp(min=0.05)
    excess = between / (variance * scale.square()).sum().clamp(min=1e-9) - shares
    effect, error = 1 + float(excess.sum()), float(excess.std(correction=0)) * n_units**0.5
    if effect < 1 + 2 * min(error, 0.5):
        return 1.0
    return effect * (widening(centred.T) if in_order else 1)


def lag_correlation(products: float, squares: float, n_steps: int) -> float:
    """The correlation of neighbours, from 0 to 0.9, from the sums for series that were centred."""
    found = products / squares if squares else -1
    return min(max(found + (1 + 3 * max(found, 0)) / n_steps, 0), 0.9)


def widening(values: Tensor) -> float:
    """How much the likeness of neighbours raises the variance of the sums of centred series."""
    products, squares = (values[..., 1:] * values[..., :-1]).sum(), values.square().sum()
    alike = lag_correlation(float(products), float(squares), values.shape[-1])
    return (1 + alike) / (1 - alike)


class Views:
    """Roughly centred features of rows, side by side. A missing value lies at its column's mean."""

    def __init__(self, codes: Tensor) -> None:
        self.step = rows_per_piece(codes.shape[1])
        self.missing = bool(codes.min() < 0)
        sample = codes[:: -(-len(codes) // self.step)].float()
        if self.missing:
            self.centres = sample.where(sample >= 0, torch.nan).nanmean(0).nan_to_num()
        else:
            self.centres = sample.mean(0)
        self.every = -(-codes.shape[1] // MOST_COLUMNS)
        width, self.n_products = (
            len(self.centres[:: self.every]),
            min(MOST_PRODUCTS, len(self.centres) - 1),
        )
        self.parts = [slice(width), slice(width, width + 1), slice(width + 1, None)]
        self.width = width + 1 + self.n_products

    def centred(self, codes: Tensor) -> Tensor:
        """(rows, sites)."""
        centred = codes.to(torch.float32, copy=True).sub_(self.centres)
        return centred.mul_(codes >= 0) if self.missing else centred

    def products(self, values: Tensor) -> Tensor:
        """(rows, up to MOST_COLUMNS): products of columns at a few distances, or the one column."""
        values = values[:, :: self.every]
        d = values.shape[1]
        distances = range(1, d // 2 + 1, max(1, d * (d // 2) // (MOST_COLUMNS // 2)))
        return torch.cat([values * values.roll(k, 1) for k in distances] or [values], 1)

    def of(self, codes: Tensor) -> Tensor:
        """(rows, width)."""
        centred = self.centred(codes)
        products = centred[:, : self.n_products] * centred[:, 1 : self.n_products + 1]
        return torch.cat([centred[:, :: self.every], centred.sum(1, keepdim=True), products], 1)


def _scales(codes: Tensor, views: Views, strata: Tensor | None) -> Iterator[tuple[int, Tensor]]:
    """Each scale, and its centred sums. Fine scales of a long table cover only its middle."""
    most_rows, scale = MOST_CELLS // max(views.width, codes.shape[1] // SCALE_STEP), 1
    if strata is not None or len(codes) <= most_rows:
        values = torch.cat([views.of(piece) for piece in codes[:most_rows].split(views.step)])
        if strata is not None:
            labels = strata[:most_rows]
            means = values.new_zeros(int(labels[-1]) + 1, views.width).index_add_(0, labels, values)
            values -= (means / labels.bincount()[:, None])[labels]
    else:
        first = (len(codes) - most_rows) // 2
        middle = codes[first : first + most_rows]
        values = torch.cat([views.of(piece) for piece in middle.split(views.step)])
        while len(codes) // scale > most_rows // SCALE_STEP:
            yield scale, values - values.mean(0)
            values, scale = _coarser(values), scale * SCALE_STEP
        step = max(1, views.step // (4 * scale)) * scale
        values = torch.cat([_coarser(views.of(piece), scale) for piece in codes.split(step)])
    while len(values) >= FEWEST_TERMS:
        yield scale, values.sub_(values.mean(0))
        values, scale = _coarser(values), scale * SCALE_STEP


def _coarser(values: Tensor, factor: int = SCALE_STEP) -> Tensor:
    n = len(values) // factor
    return values[: n * factor].view(n, factor, values.shape[1]).sum(1)


def _dependent_series(
    codes: Tensor, strata: Tensor | None = None
) -> list[tuple[int, Tensor, float]]:
    """The views and scales at which neighbours agree: scale, values, and variance in one row."""
    if len(codes) < FEWEST_TERMS:
        return []
    views, found = Views(codes), []
    membership = views.centres.new_zeros(views.width, len(views.parts))
    for column, part in enumerate(views.parts):
        membership[part, column] = 1
    for scale, values in _scales(codes, views, strata):
        n, variances = len(values), values.square().mean(0)
        if scale == 1:
            unit_variances = variances
        if n < FEWEST_TERMS:
            continue
        agreement = (values[1:] * values[:-1]) @ membership
        sums = [
            agreement.mean(0),
            agreement.var(0),
            variances @ membership,
            variances.square() @ membership,
        ]
        for part, (mean, spread, trace, least) in zip(
            views.parts, torch.stack(sums, 1).tolist(), strict=True
        ):
            # Centring makes neighbours disagree by 1 / (n − 1) in a random order.
            excess = mean + trace / (n - 1)
            if excess * (n - 1) ** 0.5 > (ALARM + 6 / n) * max(spread, least, 1e-8) ** 0.5:
                found.append((scale, values[:, part], float(unit_variances[part].mean())))
    return found


def _lag_error(values: Tensor) -> float:
    """The standard error of the pooled correlation between neighbours."""
    agreement = (values[1:] * values[:-1]).sum(1)
    return float(agreement.std() / (values.square().sum(1).mean() * len(agreement) ** 0.5))
