"""From many probes to one p-value.

Each family gives up to five norms in each draw. Each norm becomes a tail probability among the
draws, their weighted harmonic mean is the statistic, and it is ranked among the same draws.
Every step treats the data, which is draw 0, like any other draw.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchstein._support.limits import rows_per_piece
from torchstein.probes.base import Probes

#: Statistics this close, relative to their size, differ only by rounding.
TIE = 1e-5
#: Beyond this share of the draws, a norm's tail is taken to be exponential.
TAIL = 0.02


@dataclass(frozen=True)
class Scored:
    """One family of probes after a bootstrap.

    Attributes:
        probes: The family.
        norms: (1 + draws, 3): the ``norms`` of its standardised sums. Row 0 is the data.
        standardised: (probes,) the data's sums, on the scale of ``norms``.
        scores: (probes,) the same in standard deviations that the data has not inflated.
        noise: From probes' indices to (indices, n) centred fluctuations under the model, which
            tell how the probes are correlated.
        observed: (probes,) each raw statistic's mean over the rows, once that is known.
        expected: (probes,) the mean that the model expects.
        joint: (1 + draws,) its top eigenvalue.
        own: (1 + draws,) its ``own_norm``.
    """

    probes: Probes
    norms: Tensor
    standardised: Tensor
    scores: Tensor
    noise: Callable[[Tensor], Tensor]
    observed: Tensor | None = None
    expected: Tensor | None = None
    joint: Tensor | None = None
    own: Tensor | None = None


def threshold(n_probes: int) -> float:
    """The size beyond which a probe counts towards the norm for a few errors."""
    return 0.6 * math.sqrt(2 * math.log(n_probes))


def norms(totals: Tensor, beyond: float) -> Tensor:
    """(draws, 3) from (draws, probes): Σ z², Σ (|z| − beyond)₊², and the largest z²."""
    size = totals.abs()
    parts = [size.square().sum(1), (size - beyond).relu_().square_().sum(1), size.amax(1).square()]
    return torch.stack(parts, 1)


def join_norms(tiles: Sequence[Tensor] | Tensor) -> Tensor:
    """The norms of a family, from those of its tiles."""
    stacked = tiles if isinstance(tiles, Tensor) else torch.stack(list(tiles))
    return torch.cat([stacked[..., :2].sum(0), stacked[..., 2:].amax(0)], 1)


def tiled_norms(totals: Tensor) -> Tensor:
    """The ``norms`` of a whole family, in bounded memory."""
    tiles = totals.split(rows_per_piece(len(totals)), 1)
    return join_norms([norms(tile, threshold(totals.shape[1])) for tile in tiles])


def share_at_least(draws: np.ndarray, values: np.ndarray | float) -> np.ndarray:
    """The share of ``draws`` that reach each value, ties included.

    >>> float(share_at_least(np.array([3.0, 1.0, 3.0, 2.0]), 3.0))
    0.5
    """
    below = np.searchsorted(np.sort(draws), values - TIE * np.abs(values))
    return 1 - below / len(draws)


def pvalue(draws: np.ndarray) -> float:
    """(1 + draws at least as extreme as the data) / (1 + draws). The data is ``draws[0]``."""
    return round(float(share_at_least(draws, draws[0])) * len(draws)) / len(draws)


def surprise(draws: np.ndarray, values: np.ndarray) -> np.ndarray:
    """−log of the tail probability of each value among ``draws``.

    Ranks alone stop at log(1 + draws), so that a family of small weight could never decide the
    test, however clear its evidence. The far tail is therefore extended by a fitted exponential.
    """
    ordered = np.sort(draws)
    n = len(ordered)
    far = min(n, max(4, round(TAIL * n)))
    near = min(n, max(round(n * 0.25), 2 * far))
    pivot = ordered[-far]
    scale = (pivot - ordered[-near]) / math.log(max(2, near / far))
    scale = max(scale, 0.25 * ordered[: n - far + 1].std(), 0.02 * abs(pivot), 1e-3)
    capped = np.minimum(values, pivot)
    # A search for sorted keys is several times faster.
    order, ranked = capped.argsort(), np.empty(len(capped))
    ranked[order] = 1 - np.searchsorted(ordered, (capped - TIE * np.abs(capped))[order]) / n
    return (values - capped) / scale - np.log(ranked)


def combine(scored: Sequence[Scored]) -> np.ndarray:
    """(1 + draws,): −log of the weighted harmonic mean of the tail probabilities."""
    terms, total = [], 0.0
    for family in scored:
        columns = [*family.norms.T, family.joint, family.own]
        for share, column in zip(family.probes.weights, columns, strict=True):
            if share and column is not None:
                draws = column.double().cpu().numpy()
                terms.append(math.log(share) + surprise(draws, draws))
                total += share
    stacked = np.stack(terms)
    largest = stacked.max(0)
    return largest + np.log(np.exp(stacked - largest).sum(0) / total)
