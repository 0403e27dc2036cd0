"""A model and a bounded number of rows, as they were at a test, from which sizes are found."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Generator, Tensor

from torchstein._support.limits import WORKING_CELLS
from torchstein._support.randomness import make_generator
from torchstein.data.dependence import widening
from torchstein.data.table import Data
from torchstein.data.units import N_BUCKETS, Units
from torchstein.fitting.family import bare_copy
from torchstein.fitting.losses import distinct_rows
from torchstein.fitting.scoring import deal_folds
from torchstein.goodness.rows import Rows
from torchstein.goodness.snapshot import Snapshot
from torchstein.model import Model

#: The most rows that a result keeps. It keeps fewer where they are long.
MOST_ROWS = 2**17


def set_aside(model: Model) -> Snapshot:
    """A copy of a model and of the tensors that it reads, which later training does not reach."""
    # A network that holds a lock or a graph cannot be copied, but its values can.
    with suppress(RuntimeError, TypeError):
        model = bare_copy(model)
    return Snapshot(model)


@dataclass(frozen=True)
class Evidence:
    """Complete rows, and what is independent among them.

    Attributes:
        data: The rows, with missing values drawn from the model.
        seen: (rows, sites): which values were there, or for a stream their share. None if all.
        units: What is independent.
        seed: For every random choice that the sizes make.
        whole: Whether the sizes are wanted as precise as all the rows allow.
    """

    data: Data
    seen: Tensor | None
    units: Units
    seed: int
    whole: bool

    @classmethod
    def of(cls, given: Rows, completed: Rows, seed: int, *, whole: bool) -> Self:
        """A copy of the rows, or of a random part of them unless the ``whole`` is wanted."""
        data, holes, device = completed.data, given.data, completed.data.codes.device
        most = len(data) if whole else min(MOST_ROWS, max(64, WORKING_CELLS // data.n_sites))
        kept = torch.arange(len(data), device=device)
        if len(data) > most:
            generator = make_generator(seed, "evidence", device)
            kept = torch.randperm(len(data), generator=generator, device=device)[:most].sort()[0]
        seen = None
        if holes.n_missing:
            seen = holes.codes[kept] >= 0
        elif given.n_missing:
            share = 1 - given.n_missing / (given.n_given * data.n_sites)
            seen = torch.tensor(share, device=device).expand(len(kept), data.n_sites)
        units = replace(completed.units, worth=min(completed.units.worth, len(kept)))
        return cls(replace(data, marks=None, covariates=None).take(kept), seen, units, seed, whole)

    def generator(self, purpose: str) -> Generator:
        """Random numbers that do not depend on which size was asked for first."""
        return make_generator(self.seed, purpose, self.data.codes.device)

    @cached_property
    def buckets(self) -> Tensor:
        """(rows,): each row's bucket of whole units, counted from 0."""
        labels = self.units.labels(self.data)
        if self.units.serial:
            return labels
        return deal_folds(labels, N_BUCKETS, self.generator("buckets"))

    @cached_property
    def _merged(self) -> tuple[Tensor, Tensor]:
        codes, weights = self.data.codes, self.data.weights
        kinds = torch.arange(len(codes), device=codes.device)
        if self.seen is None:
            codes, kinds = distinct_rows(codes)
        weights = torch.ones_like(kinds) if weights is None else weights
        table = kinds.new_zeros(int(self.buckets.max()) + 1, len(codes), dtype=torch.float32)
        return codes, table.index_put_(
            (self.buckets, kinds), (weights / weights.double().sum()).float(), accumulate=True
        )

    @property
    def codes(self) -> Tensor:
        """(m, sites): the rows, with equal ones merged unless values were missing."""
        return self._merged[0]

    @property
    def by_bucket(self) -> Tensor:
        """(buckets, m): their shares within each bucket, which add up to one over all."""
        return self._merged[1]

    @cached_property
    def shares(self) -> Tensor:
        """(m,): their shares."""
        return self.by_bucket.sum(0)

    def point(self, tail: float) -> float:
        """The multiple of a standard error that is exceeded with this chance, by Student's law."""
        from scipy.special import stdtrit

        n_units = 1 / float(self.by_bucket.sum(1).square().sum())
        n_units = len(self.data) if self.units.plain else n_units
        return -float(stdtrit(max(1.0, n_units - 1), tail))

    def between_buckets(self, sums: Tensor) -> Tensor:
        """(k,): the variances of totals, from their (buckets, k) parts."""
        sizes = self.by_bucket.sum(1, keepdim=True).to(sums)
        parts = (sums - sizes * sums.sum(0)) / (1 - sizes).clamp(min=1e-6).sqrt()
        variances = parts.square().sum(0)
        if self.units.serial:
            variances = variances * widening((parts / (variances.sqrt() + 1e-30)).T)
        return variances

    def variance(self, values: Tensor) -> Tensor:
        """(k,): the variances of the means of (m, k) values."""
        if not self.units.plain:
            return self.between_buckets(self.by_bucket.to(values) @ values)
        shares = self.shares.to(values)
        return shares @ (values - shares @ values).square() / max(1, len(self.data) - 1)
