"""How much the shares of blocks of rows still depend on each other, judged by the probes.

Short memory makes neighbours alike in all probes, which then widen together. A slow signal, such
as a drift, moves a few combinations of probes, and only those are charged for it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Generator, Tensor

from torchstein.data.dependence import lag_correlation

#: Neighbouring blocks are joined while their correlation is above this, and this many are left.
ALIKE, FEWEST_BLOCKS = 0.15, 12
#: Slow signals lie among this many of the slowest cosines, and stand out by this many errors.
N_SLOW, STANDING_OUT = 8, 3.0
MOST_SIGNALS = 3
#: The direction of a signal is known where this share of what shows along it is not chance.
KNOWN = 0.8
#: A slow signal has more of its power in the mean, where it cannot be seen, than in those cosines.
UNSEEN = 3.0
#: The size of a slow signal is known only as well as a variance from this many values.
FREEDOM = 4


@dataclass(frozen=True)
class Memory:
    """What the draws must allow for.

    Attributes:
        labels: (buckets,) the longer block that each bucket is part of.
        alike: The correlation of neighbouring longer blocks, over all probes.
        signals: (signals, longer blocks) orthonormal slow signals.
        gains: (signals,) the variance that each gives a total, for each unit of its own square.
    """

    labels: Tensor
    alike: float
    signals: Tensor
    gains: Tensor

    @classmethod
    def none(cls, fractions: Tensor) -> Self:
        """For independent buckets, with these shares of the rows."""
        labels = torch.arange(len(fractions), device=fractions.device)
        return cls(labels, 0.0, fractions.new_zeros(0, len(fractions)), fractions.new_zeros(0))

    @classmethod
    def of(cls, spreads: Sequence[Tensor], levels: Tensor, fractions: Tensor) -> Self:
        """From each family's centred, scaled (probes, buckets) shares, and the rows' own sums."""
        series = [levels - levels.sum(1, keepdim=True) * fractions, *spreads]
        grams = torch.stack([values.T @ values for values in series]).double()
        labels = torch.arange(len(fractions), device=fractions.device)
        while True:
            pooled = grams[1:].sum(0)
            alike = lag_correlation(
                float(pooled.diagonal(1).sum()), float(pooled.trace()), len(pooled)
            )
            if alike <= ALIKE or len(pooled) < 2 * FEWEST_BLOCKS:
                break
            labels = labels // 2
            pairs = (
                torch.eye((len(pooled) + 1) // 2).to(grams).repeat_interleave(2, 0)[: len(pooled)]
            )
            grams = pairs.T @ grams @ pairs
        signals, gains = _slow_signals(grams.cpu(), (1 + alike) / (1 - alike))
        return cls(labels, alike, signals.to(fractions), gains.to(fractions))

    @property
    def obstacle(self) -> str | None:
        """Why the draws may be too narrow, if that is so."""
        if self.alike < 0.5:
            return None
        return (
            "the rows' memory is so long that there is too little independent data. If they were "
            "only sorted, pass independent=True; if they come from trials or subjects, pass groups="
        )

    def merged(self, values: Tensor) -> Tensor:
        """(..., buckets) values, added up over each longer block."""
        if (n_blocks := self.signals.shape[1]) == values.shape[-1]:
            return values
        return values.new_zeros(*values.shape[:-1], n_blocks).index_add_(-1, self.labels, values)

    def widened(self, spread: Tensor) -> Tensor:
        """Centred shares of the longer blocks, as widely spread as if those were independent."""
        return self.merged(spread) * math.sqrt((1 + self.alike) / (1 - self.alike))

    def slow_part(self, spread: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
        """(probes, signals): how far each signal moves each total, beyond chance.

        The second tensor is the same, but for the signals whose direction is not known.
        """
        along = spread @ self.signals.T
        shown, usual = (1 / variances) @ along.square(), (spread.square().sum(1) / variances).sum()
        # Less their own part, the shares give the level of chance.
        chance = (usual - shown.sum()) / max(1, spread.shape[1] - 1 - len(shown))
        beyond = (1 - chance / shown.clamp(min=1e-20)).relu()
        slow = along * (beyond * self.gains * (1 - self.alike) / (1 + self.alike)).sqrt()
        return slow, slow * (beyond > KNOWN)

    def discounted(self, columns: Tensor, totals: Tensor, slow: Tensor) -> tuple[Tensor, Tensor]:
        """The draws' columns and the data's totals, shrunk along the slow signals' directions.

        The rest of the totals then shows an error as clearly as if there were no signal, but for
        the doubt about those directions, which counts as far as the totals lie along them.
        """
        if not slow.any():
            return columns, totals
        directions, sizes, turn = torch.linalg.svd(slow, full_matrices=False)
        kept, along = (1 + sizes.square()).rsqrt(), directions.T @ totals
        amounts = turn.T @ (along * sizes * kept.square())
        doubt = (1 + amounts.square() @ self.gains / self.signals.shape[1]).sqrt()
        return (
            columns - directions @ ((1 - kept)[:, None] * (directions.T @ columns)),
            (totals - directions @ along) / doubt + directions @ (along * kept),
        )

    def multipliers(self, n_draws: int, generator: Generator) -> Tensor:
        """(draws, signals): how much of each signal a draw gets, by Student's law."""
        shape = (n_draws, len(self.gains) + FREEDOM)
        normal = torch.randn(shape, generator=generator, device=generator.device)
        return normal[:, FREEDOM:] / normal[:, :FREEDOM].square().mean(1, keepdim=True).sqrt()


def _slow_signals(grams: Tensor, widening: float) -> tuple[Tensor, Tensor]:
    """The combinations of the slowest cosines that some family shows far more than faster ones."""
    n_blocks = grams.shape[1]
    width = min(N_SLOW, (n_blocks - 1) // 3)
    if width < 2:
        return grams.new_zeros(0, n_blocks), grams.new_zeros(0)
    orders = torch.arange(1, 1 + (n_blocks - 1) // width * width, dtype=torch.float64)
    cosines = (math.pi * orders[:, None] * (torch.arange(n_blocks) + 0.5) / n_blocks).cos()
    bands = cosines.view(-1, width, n_blocks) * math.sqrt(2 / n_blocks)
    # (families, bands, width, width). The faster bands show what chance gives the slowest.
    powers = bands @ grams[:, None] @ bands.mT
    values, vectors = torch.linalg.eigh(powers)
    level = powers[:, 1:].diagonal(dim1=2, dim2=3).mean((1, 2)) + 1e-30
    overlap = powers[:, 1:].triu(1).square().mean(1).sum((1, 2)) / (math.comb(width, 2) * level**2)
    error = level * (2 * overlap * (1 + width * overlap / (1 + overlap.sqrt()))).sqrt() + 1e-30
    scores = (values[:, 0, -2:] / widening - values[:, 1:, -1].mean(1, keepdim=True)) / error[
        :, None
    ]
    ranked = scores.flatten().argsort(descending=True)[: int((scores > STANDING_OUT).sum())]
    # The rows' own leading components show a signal whole, with its sudden changes.
    leading = torch.linalg.eigh(grams[0]).eigenvectors.flip(1).T[:2]
    candidates = [u for u in leading if (u[1:] * u[:-1]).sum() > 2 / math.sqrt(n_blocks)]
    candidates += [vectors[place // 2, 0, :, place % 2 - 2] @ bands[0] for place in ranked]
    signals = grams.new_zeros(0, n_blocks)
    for signal in candidates:
        signal = signal - signals.T @ (signals @ signal)
        if signal.square().sum() > 0.5 and len(signals) < MOST_SIGNALS:
            signals = torch.cat([signals, (signal / signal.norm())[None]])
    # A signal spread evenly over k cosines has 1 / k of its square in each, and so in the mean.
    slowest = (signals @ bands[0].T).square()
    share = slowest.sum(1).clamp(min=1e-9)
    n_cosines = (2 * slowest @ orders[:width] / share - 1).clamp(min=2)
    return signals, UNSEEN * n_blocks * share / n_cosines
