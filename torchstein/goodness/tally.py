"""Bucket sums of every probe on every version of the rows. They can be updated and merged."""

import math
from typing import Self

import torch
from torch import Generator, Tensor

from torchstein._support.progress import progress
from torchstein.goodness.tails.outliers import Outliers
from torchstein.goodness.tails.parities import Parities
from torchstein.model import Model, Versions
from torchstein.probes.base import Batch, Probes
from torchstein.probes.portfolio import portfolio

N_BUCKETS = 16
N_VERSIONS = 16
#: Models whose copies are dear get fewer, in more buckets.
FEWER_VERSIONS = 8
#: Data of up to this many values gets twice the versions, which is worth 5% more rows.
SMALL_DATA = 2**16
#: Rows are taken in pieces of about this many codes, over all versions.
PIECE_CELLS = 2**25
MOST_CONDITIONALS = 100_000
#: Beyond this many rows, rounding in float32 would begin to blur the sums.
SINGLE_PRECISION_ROWS = 2**24


def shape_for(model: Model, n_rows: int | None, n_resamples: int) -> tuple[int, int]:
    """The numbers of buckets and of versions. Few rows get more versions, for distinct draws."""
    if n_rows == 1:
        return 1, n_resamples + 1
    dear = model.costly or (model.tabular() and model.n_sites * model.n_states > 2**10)
    n_slots = N_BUCKETS * N_VERSIONS
    n_buckets = n_slots // FEWER_VERSIONS if dear else N_BUCKETS
    if not dear and n_rows and n_rows * model.n_sites <= SMALL_DATA:
        n_slots *= 2
    n_buckets = min(n_buckets, n_rows or n_buckets)
    return n_buckets, n_slots // n_buckets


class Accumulator:
    """For each probe, bucket and version, the sum over the bucket's rows.

    Its memory does not grow with the rows.

    Args:
        model: The model that makes the copies.
        n_buckets: The number of buckets.
        n_versions: The number of versions of each row, itself included.
        pilot: The rows that centre and choose the probes. By default, the first to arrive.
            Accumulators that will be merged need the same pilot.
    """

    def __init__(
        self, model: Model, n_buckets: int, n_versions: int, pilot: Versions | None = None
    ) -> None:
        self.model, self.n_buckets, self.n_versions = model, n_buckets, n_versions
        self.probes: list[Probes] = portfolio(model, pilot) if pilot else []
        #: By family, (probes, buckets, versions).
        self.sums: dict[str, Tensor] = {}
        #: The number of rows in each bucket.
        self.sizes = torch.zeros(n_buckets, dtype=torch.long, device=model.device)
        self.outliers = Outliers()
        self.parities = Parities()
        #: The first few ``Versions.conditionals``, from a model that gives them.
        self.conditionals = torch.zeros(0, 2, device=model.device)

    @property
    def n_rows(self) -> int:
        """The number of rows so far."""
        return int(self.sizes.sum())

    @torch.no_grad()
    def update(
        self, codes: Tensor, generator: Generator, buckets: Tensor | None = None, part: bool = False
    ) -> None:
        """Add complete rows. Without ``buckets`` they are independent, and dealt at random.

        ``part`` says that other rows will be added to these, or merged with them.
        """
        order = torch.randperm(len(codes), generator=generator, device=codes.device)
        first_row = self.n_rows
        if buckets is not None:
            dealt = buckets[order]
        elif part or first_row:
            # Dealing every batch of a sorted stream evenly would make the buckets too alike.
            dealt = torch.empty_like(order).random_(self.n_buckets, generator=generator)
        else:
            dealt = torch.arange(len(codes), device=codes.device) % self.n_buckets
        step = max(1, min(2**13, PIECE_CELLS // (self.n_versions * codes.shape[1])))
        step = math.ceil(len(codes) / math.ceil(len(codes) / step))
        starts = range(0, len(codes), step)
        for start in progress(starts, "testing") if len(starts) > 1 else starts:
            rows = order[start : start + step]
            versions = self.model.versions(codes[rows], self.n_versions - 1, generator)
            batch = Batch(self.model, versions, dealt[start : start + step], self.n_buckets)
            self.probes = self.probes or portfolio(self.model, versions)
            self._add({probes.name: probes.measure(batch) for probes in self.probes})
            self.sizes += batch.buckets.bincount(minlength=self.n_buckets)
            self.outliers.update(batch, rows + first_row, generator)
            if buckets is None and self.model.tabular() and self.model.n_states == 2:
                self.parities.update(versions.codes)
            self._keep(versions.conditionals)

    def merge(self, other: Self) -> None:
        """Add the rows of another accumulator, as if they had come after these."""
        self.outliers.merge(other.outliers, self.n_rows)
        self.parities.merge(other.parities)
        self.probes = self.probes or other.probes
        self._add({name: sums.clone() for name, sums in other.sums.items()})
        self.sizes += other.sizes
        self._keep(other.conditionals)

    def regroup(self, labels: Tensor, n_buckets: int, n_versions: int) -> None:
        """Add up the buckets that share a label, and keep only the first versions."""
        self.n_buckets, self.n_versions = n_buckets, n_versions
        self.sizes = self.sizes.new_zeros(n_buckets).index_add_(0, labels, self.sizes)
        for name, sums in self.sums.items():
            empty = sums.new_zeros(len(sums), n_buckets, n_versions)
            self.sums[name] = empty.index_add_(1, labels, sums[..., :n_versions])

    def _add(self, sums: dict[str, Tensor]) -> None:
        if self.sums and self.n_rows > SINGLE_PRECISION_ROWS:
            self.sums = {name: values.double() for name, values in self.sums.items()}
        for name, values in sums.items():
            self.sums[name] = self.sums[name].add_(values) if name in self.sums else values

    def _keep(self, conditionals: Tensor | None) -> None:
        if conditionals is not None and len(self.conditionals) < MOST_CONDITIONALS:
            self.conditionals = torch.cat([self.conditionals, conditionals.float()])
