"""From each cell's sums to how each sample stands against the others."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from torchstein.goodness.combination import Scored
from torchstein.goodness.difference.design import Design
from torchstein.probes.base import Probes
from torchstein.probes.samples import Contrasts


@dataclass(frozen=True)
class Sides:
    """Each sample against the rest, or only the first of two. A side is one such comparison."""

    design: Design
    samples: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.samples) if len(self.samples) > 2 else 1

    @cached_property
    def sizes(self) -> Tensor:
        """(cells,): the number of rows in each."""
        return self.design.sizes

    @cached_property
    def within(self) -> Tensor:
        """(sides, cells): 1 where the cell belongs to the side's sample."""
        members = self.design.members
        return (members == torch.arange(len(self), device=members.device)[:, None]).float()

    @cached_property
    def signs(self) -> Tensor:
        """(sides, cells): ``within`` less the sample's share of the rows."""
        return self.within - (self.within @ self.sizes / self.sizes.sum())[:, None]

    def of(self, probes: Probes, sums: Tensor) -> Contrasts:
        """The family of contrasts, for a family's (probes, cells) sums."""
        return Contrasts(probes, len(sums), self.samples[: len(self)])

    def centred(self, sums: Tensor) -> Tensor:
        """(probes, cells) sums, less what the mean of all rows would give."""
        return (sums - sums.sum(1, keepdim=True) * (self.sizes / self.sizes.sum())).float()

    def by_stratum(self, values: Tensor) -> Tensor:
        """(..., strata) sums of (..., cells) values."""
        strata = self.design.strata
        return values.new_zeros(*values.shape[:-1], int(strata.max()) + 1).index_add_(
            -1, strata, values
        )

    def described(self, scored: Scored, sums: Tensor) -> Scored:
        """``scored`` with each probe's mean in the side's sample, and in the other samples."""
        inside, outside = (
            (rows.to(sums) @ sums.T / (rows @ self.sizes)[:, None]).flatten()
            for rows in (self.within, 1 - self.within)
        )
        return replace(scored, observed=inside, expected=outside)
