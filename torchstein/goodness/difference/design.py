"""How the samples' rows are pooled, and dealt to the cells that a null exchanges or flips."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Self

import torch
from torch import Generator, Tensor

from torchstein.data.table import MISSING, Data
from torchstein.data.units import FEWEST_UNITS, N_BUCKETS, Units, as_repeats
from torchstein.goodness.difference.samples import Samples
from torchstein.results.types import LEVEL

#: A sample this many times the size of another gives it as sharp a comparison as an endless one.
AMPLE_RATIO = 8


@dataclass(frozen=True)
class Design:
    """The rows of all samples. A cell holds whole units of one sample, and a stratum some cells.

    Attributes:
        data: The rows, without weights: heavy ones are repeated, and so not ``independent``.
        cells: (rows,) the cell of each row.
        members: (cells,) the sample of each cell.
        strata: (cells,) the stratum of each cell.
        units: What is independent among the rows.
        exchangeable: Whether the cells of a stratum are, if the samples have one law. If not, the
            strata are at least independent of each other.
        notes: What was done to the rows, in sentences.
    """

    data: Data
    cells: Tensor
    members: Tensor
    strata: Tensor
    units: Units
    exchangeable: bool
    notes: tuple[str, ...]

    @classmethod
    def of(
        cls, samples: Samples, independent: bool | None, generator: Generator, *, permute: bool
    ) -> Self:
        """The design for a permutation test, if that is wanted and the units allow it."""
        tables, masking = _equally_missing(samples.tables, generator)
        each = [Units.of(table, independent) for table in tables]
        labels = _labels(tables, each, samples.paired)
        units, notes = _together(each, labels, samples.paired), samples.notes + masking
        n_units = int(torch.cat(labels).max()) + 1
        sizes = [own.bincount(minlength=n_units * samples.paired) for own in labels]
        if samples.paired:
            alike = all(own.equal(sizes[0]) for own in sizes)
        else:
            alike = not _differ([own.log()[:, None] for own in sizes])
        exchangeable = permute and alike and not (units.serial or units.weighted)
        if exchangeable and not samples.paired:
            cells, members, strata = _tiers(labels, generator)
        else:
            cells, members, strata = _side_by_side(labels, each, samples.paired, generator)
        rows = [_repeats(table, generator) for table in tables]
        codes = torch.cat([table.codes[own] for table, own in zip(tables, rows, strict=True)])
        dealt = torch.cat([cell[own] for cell, own in zip(cells, rows, strict=True)])
        if spare := int((dealt < 0).sum()):
            notes += (f"A random {spare:,} rows of the largest sample were not needed.",)
        first = tables[0]
        data = Data(
            codes[dealt >= 0], first.names, first.states, first.ordered, independent=units.plain
        )
        return cls(data, dealt[dealt >= 0], members, strata, units, exchangeable, notes)

    @property
    def table(self) -> Tensor:
        """(strata, samples): how many cells each has of each."""
        table = self.strata.new_zeros(int(self.strata.max()) + 1, int(self.members.max()) + 1)
        return table.index_put_((self.strata, self.members), table.new_ones(()), accumulate=True)

    @property
    def sizes(self) -> Tensor:
        """(cells,): the number of rows in each."""
        return self.cells.bincount(minlength=len(self.members)).float()

    @property
    def obstacle(self) -> str | None:
        """Why no test of these units could reject, if that is so."""
        table, kind = self.table.double(), "groups" if self.units.n_groups else "rows"
        if not self.exchangeable:
            few = len(table) < FEWEST_UNITS
            needs = f"there is too little independent data. Each sample needs {FEWEST_UNITS} {kind}"
            return needs if few else None
        ways = float((table.sum(1) + 1).lgamma().sum() - (table + 1).lgamma().sum())
        # Samples of one size give the same statistic when they change places.
        ways -= float((table.unique(dim=1, return_counts=True)[1] + 1.0).lgamma().sum())
        if ways < -math.log(LEVEL) - 1e-6:
            return (
                f"so few {kind} can be shared among the samples in too few ways to give p ≤ {LEVEL}"
            )
        return None


def _differ(features: Sequence[Tensor]) -> bool:
    """Whether the samples' (units, k) features differ in their means, by a rough test."""
    pooled = torch.cat(list(features)).float()
    mean, variance, n = pooled.mean(0), pooled.var(0, correction=0), len(pooled)
    scores = [
        (own.float().mean(0) - mean).abs() / ((variance + 1e-6) * (1 / len(own) - 1 / n)).sqrt()
        for own in features
    ]
    n_tests = max(1, int(variance.count_nonzero())) * (len(features) - (len(features) == 2))
    return float(torch.stack(scores).max()) > NormalDist().inv_cdf(1 - LEVEL / (2 * n_tests))


def _equally_missing(
    tables: Sequence[Data], generator: Generator
) -> tuple[Sequence[Data], tuple[str, ...]]:
    """Where the samples differ in their gaps, each row also gets those of a row of each other one.

    Values that are filled in are never quite like real ones, so they must be as common everywhere.
    """
    if not any(table.n_missing for table in tables):
        return tables, ()
    gaps = [table.missing for table in tables]
    counts = [own.sum(1, keepdim=True) for own in gaps]
    if not _differ([torch.cat([g, n, n > 0], 1) for g, n in zip(gaps, counts, strict=True)]):
        return tables, ()
    masked = []
    for table, own in zip(tables, gaps, strict=True):
        codes = table.codes.clone()
        for other in (other for other in gaps if other is not own):
            order = torch.randperm(
                max(len(own), len(other)), generator=generator, device=own.device
            )
            codes.masked_fill_(other[order[: len(own)] % len(other)], MISSING)
        masked.append(replace(table, codes=codes))
    hidden = sum(table.n_missing for table in masked) - sum(table.n_missing for table in tables)
    note = (
        "The samples differ in which values are missing. So that this is not taken for a "
        f"difference in the values, each got the others' gaps too, which hid {hidden:,} values."
    )
    return masked, (note,)


def _labels(tables: Sequence[Data], each: Sequence[Units], paired: bool) -> list[Tensor]:
    """For each sample, (rows,) the unit of each row, from 0. Paired samples share the numbers."""
    labels = [units.labels(table) for units, table in zip(each, tables, strict=True)]
    if not paired:
        return labels
    groups = [table.groups for table in tables if table.groups is not None]
    if groups and not all(own.equal(groups[0]) for own in groups):
        return list(torch.cat(groups).unique(return_inverse=True)[1].split(list(map(len, groups))))
    return [min(labels, key=lambda own: int(own.max()))] * len(tables)


def _together(each: Sequence[Units], labels: Sequence[Tensor], paired: bool) -> Units:
    """What a verdict says of the units of all samples."""
    units = Units("rows", sum(own.worth for own in each), any(own.weighted for own in each))
    if serial := [own.serial for own in each if own.serial]:
        return replace(units, kind="blocks", serial=max(serial))
    if not any(own.n_groups for own in each):
        return units
    counts = [int(own.max()) + 1 for own in labels]
    return replace(units, kind="groups", n_groups=max(counts) if paired else sum(counts))


def _tiers(labels: Sequence[Tensor], generator: Generator) -> tuple[list[Tensor], Tensor, Tensor]:
    """Each sample's cell for each row, and the cells' samples and strata, for a permutation.

    Exchanging a few cells of as many random units is as exact and as powerful as exchanging single
    units, and far cheaper. What is left over makes a stratum of smaller cells, and so on.
    """
    device, fewest = generator.device, max(2 * FEWEST_UNITS, 2 * N_BUCKETS // len(labels))
    left = [int(own.max()) + 1 for own in labels]
    of_units = [torch.full((n,), -1, device=device) for n in left]
    members, strata = list[int](), list[int]()
    while len(live := [k for k, n in enumerate(left) if n]) > 1:
        size, stratum = max(1, min(left[k] for k in live) // fewest), len(set(strata))
        for k in live:
            # One cell's worth stays behind, to be exchanged with the other samples' leftovers.
            n_cells = min(left[k] // size - (size > 1), AMPLE_RATIO * fewest)
            own = torch.arange(n_cells * size, device=device) // size + len(members)
            of_units[k][left[k] - len(own) : left[k]] = own
            left[k] -= len(own)
            members += [k] * n_cells
            strata += [stratum] * n_cells
    cells = [
        cell[torch.randperm(len(cell), generator=generator, device=device)][own]
        for cell, own in zip(of_units, labels, strict=True)
    ]
    return cells, torch.tensor(members, device=device), torch.tensor(strata, device=device)


def _side_by_side(
    labels: Sequence[Tensor], each: Sequence[Units], paired: bool, generator: Generator
) -> tuple[list[Tensor], Tensor, Tensor]:
    """The same where each stratum has one cell of each sample. Blocks stay in their order."""
    device, n_samples = generator.device, len(labels)
    counts = [int(own.max()) + 1 for own in labels]
    n_strata = min(N_BUCKETS, *(len(own.unique()) for own in labels))
    serial = [bool(units.serial) for units in each]
    if paired:
        counts, serial = [max(counts)], [any(serial)]
    orders = [
        torch.arange(n, device=device)
        if kept
        else torch.randperm(n, generator=generator, device=device)
        for n, kept in zip(counts, serial, strict=True)
    ] * (n_samples if paired else 1)
    cells = [
        order[own] * n_strata // len(order) * n_samples + k
        for k, (order, own) in enumerate(zip(orders, labels, strict=True))
    ]
    every = torch.arange(n_strata * n_samples, device=device)
    return cells, every % n_samples, every // n_samples


def _repeats(table: Data, generator: Generator) -> Tensor:
    if table.weights is None:
        return torch.arange(len(table), device=generator.device)
    return as_repeats(table.weights, generator)[0]
