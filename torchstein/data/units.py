"""What is independent among some rows. Tests, streams, fits and comparisons all ask here."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Generator, Tensor

from torchstein._support.randomness import uniform
from torchstein._support.wording import count
from torchstein.data import dependence
from torchstein.data.dependence import Dependence
from torchstein.data.fingerprints import scramble
from torchstein.data.table import Data

#: Dependent rows are added up in this many buckets, each made of whole units.
N_BUCKETS = 64
#: Fewer units than this cannot show how much their total varies.
FEWEST_UNITS = 8


def checked_independent(independent: Any) -> bool | None:
    """The argument ``independent=``, as a plain value."""
    if not (independent is None or isinstance(independent, bool | np.bool_)):
        raise ValueError(f"independent must be True, False or None, not {independent!r}")
    return None if independent is None else bool(independent)


@dataclass(frozen=True)
class Units:
    """The independent units of some rows: the rows themselves, their groups, or blocks of them.

    Attributes:
        kind: Which of those.
        worth: How many independent, equally weighted rows they are all worth.
        weighted: Whether the rows have weights.
        n_groups: The number of groups, where they are the units.
        serial: How rows depend on their neighbours, where blocks are the units.
    """

    kind: Literal["rows", "groups", "blocks"]
    worth: float
    weighted: bool = False
    n_groups: int = 0
    serial: Dependence | None = None

    @classmethod
    def of(cls, data: Data, independent: bool | None = None, *, whole: bool = True) -> Self:
        """``independent=True`` has the last word, then the groups, and then the rows' order.

        Unless the rows are the ``whole`` of the data, any group may yet get more of them.

        >>> from torchstein import as_data
        >>> twins = as_data([[0, 1], [0, 1], [1, 0], [1, 0]]).annotate(groups=list("aabb"))
        >>> Units.of(twins).kind, Units.of(twins).worth, Units.of(twins, True).kind
        ('groups', 2.0, 'rows')
        """
        rows = cls("rows", effective_size(len(data), data.weights), data.weights is not None)
        if independent:
            return rows
        if data.groups is not None:
            groups = data.groups.unique(return_inverse=True)[1]
            if (n_groups := int(groups.max()) + 1) == len(data) and whole:
                return rows
            if n_groups < FEWEST_UNITS and whole:
                # A few long chains can still be cut into blocks, if each forgets its past.
                found = dependence.serial_dependence(data.codes[groups.argsort(stable=True)])
                if found and found.n_blocks(len(data)) >= FEWEST_UNITS:
                    return replace(rows, kind="blocks", serial=found)._valued(data)
            return replace(rows, kind="groups", n_groups=n_groups)._valued(data)
        known = data.independent and independent is None
        found = None if known else dependence.serial_dependence(data.codes)
        if found is None and independent is None:
            return rows
        return replace(rows, kind="blocks", serial=found or Dependence(1.0, 1.0))._valued(data)

    @property
    def plain(self) -> bool:
        """Whether the rows are independent and count alike."""
        return self.kind == "rows" and not self.weighted

    @property
    def note(self) -> str | None:
        """What was found, in a sentence."""
        if self.serial:
            tau = self.serial.tau
            return f"The rows depend on their neighbours: the autocorrelation time is {tau:,.1f}."
        return f"The rows form {count(self.n_groups, 'group')}." if self.n_groups else None

    def labels(self, data: Data) -> Tensor:
        """(rows,): the number of each row's unit, from 0 and without gaps."""
        order = self._order(data)
        if self.kind == "groups":
            assert data.groups is not None
            return data.groups.unique(return_inverse=True)[1]
        return order * self.n_blocks(len(data)) // len(data) if self.serial else order

    def n_blocks(self, n_rows: int) -> int:
        """Blocks outlast the rows' memory where enough are left, and else stay a little alike."""
        outlasting = self.serial.n_blocks(n_rows) if self.serial else n_rows
        return min(n_rows, N_BUCKETS if outlasting >= 2 * N_BUCKETS else N_BUCKETS // 2)

    def buckets(self, data: Data, generator: Generator, first: int = 0, block: int = 0) -> Tensor:
        """(rows,): one of ``N_BUCKETS`` for each row. No bucket splits a group.

        In a stream, ``first`` rows have gone before, and a bucket of blocks has ``block`` rows.
        """
        if self.kind == "groups":
            assert data.groups is not None
            # Neighbouring labels never meet, and no stride between labels makes them meet.
            return (data.groups + scramble(data.groups // N_BUCKETS)) % N_BUCKETS
        if self.kind == "blocks":
            return (first + self._order(data)) // (block or -(-len(data) // N_BUCKETS))
        return torch.randperm(len(data), generator=generator, device=generator.device) % N_BUCKETS

    def evening(self, sizes: Tensor) -> Tensor:
        """A weight for each bucket of these sizes, so that a few large groups drown no others."""
        if self.kind != "groups" or self.weighted:
            return torch.ones_like(sizes)
        most, n_shares = float(sizes.max()), int(sizes.count_nonzero()) / 2
        while (fair := float(sizes.clamp(max=most).sum()) / n_shares) < 0.99 * most:
            most = fair
        return (most / sizes).clamp(max=1)

    def independent_rows(self, data: Data, generator: Generator) -> Tensor:
        """The positions of rows that are independent, and follow the weighted law unweighted."""
        kept, weights = self._order(data).argsort(), data.weights
        if self.serial:
            kept = kept[:: self.serial.stride()]
            weights = None if weights is None else weights[kept]
        elif self.kind == "groups":
            # An exponential race in each group, in which a heavier row runs faster.
            groups, times = self.labels(data), -(1 - uniform(kept.shape, generator)).log()
            order = (times if weights is None else times / weights).argsort()
            sizes = groups.bincount()
            kept = order[groups[order].argsort(stable=True)][sizes.cumsum(0) - sizes]
            weights = None if weights is None else groups.bincount(weights)
        if weights is None:
            return kept
        return kept[uniform(weights.shape, generator) * weights.max() <= weights]

    def for_all(self, sample: Data, n_rows: int, size: float) -> Self:
        """These units for ``n_rows`` rows of this effective size, valued by a uniform sample."""
        own = replace(self, worth=effective_size(len(sample), sample.weights))
        if self.kind == "rows":
            return replace(self, worth=size)
        if sample.groups is not None:
            own = replace(own, n_groups=len(sample.groups.unique()))
        # A sample keeps only its share of the pairs of rows that depend on each other.
        effect = 1 + (own.worth / own._valued(sample).worth - 1) * n_rows / len(sample)
        return replace(own, worth=max(size / effect, 1.0))

    def _order(self, data: Data) -> Tensor:
        """Each row's place in time. Where groups are cut into blocks, they follow each other."""
        if self.kind == "blocks" and data.groups is not None:
            return data.groups.argsort(stable=True).argsort()
        return torch.arange(len(data), device=data.codes.device)

    def _valued(self, data: Data) -> Self:
        labels = self.labels(data)
        totals = labels.bincount(data.weights).double()
        least = min(self.worth, effective_size(len(totals), totals)) if self.n_groups else 1.0
        if 0 < self.n_groups < FEWEST_UNITS:
            return replace(self, worth=least)
        effect = dependence.design_effect(data.codes, labels, in_order=bool(self.serial))
        return replace(self, worth=max(self.worth / effect, least))


def effective_size(n_rows: int, weights: Tensor | None) -> float:
    """How many equally weighted rows these are worth: (Σw)² / Σw²."""
    if weights is None:
        return float(n_rows)
    weights = weights / weights.max()
    return float(weights.sum().square() / weights.square().sum())


def as_repeats(weights: Tensor, generator: Generator) -> tuple[Tensor, float]:
    """Rows' positions, repeated on average in proportion to their weights, and one's weight."""
    largest = weights.max()
    weights = weights / largest
    # Rounding then adds at most about a sixth to the variance that the weights cause.
    unit = max(weights.mean(), weights.square().sum() / weights.sum() / 6)
    repeats = (weights / unit + uniform(weights.shape, generator)).long()
    return torch.repeat_interleave(repeats), float(unit * largest)
