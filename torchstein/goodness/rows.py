"""The rows of one test, as it knows them once they have been read."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Generator, Tensor

from torchstein._support.wording import count
from torchstein.data.lags import FURTHER_LAGS, with_known_history
from torchstein.data.table import Data
from torchstein.data.units import Units
from torchstein.goodness.tally import Tally
from torchstein.goodness.trends import detrended
from torchstein.model import Model
from torchstein.sampling.imputation import complete

#: A p-value for more evidence would be too small for a float.
MOST_EVIDENCE = 690.0


class Evidence(NamedTuple):
    """The log of the most that bets on a stream have won, and why more is held back, if it is."""

    log: float
    obstacle: str | None = None

    @property
    def pvalue(self) -> float:
        """It holds however often it is read, and is 0 only for an impossible row."""
        return 0.0 if self.log == math.inf else math.exp(-min(self.log, MOST_EVIDENCE))


@dataclass(frozen=True)
class Rows:
    """A table in memory, or what is left of a stream.

    Attributes:
        data: The rows that say something. Of a stream, only a uniform sample of them.
        positions: The number by which the user knows each of those.
        units: What is independent among the rows.
        n_given: How many rows the user gave.
        n_missing: How many of their values were missing.
        tally: The sums of a stream's rows, which are gone.
        notes: What was done to the rows, in sentences.
        given: The table as the user gave it, by which training rows are recognised.
        evidence: What bets on the rows won, where the test may be read at any time.
        description: What a verdict calls the rows, if they are more than one table.
        mixed: False if the chains that drew the missing values were seen not to mix.
    """

    data: Data
    positions: Tensor
    units: Units
    n_given: int
    n_missing: int
    tally: Tally | None = None
    notes: tuple[str, ...] = ()
    given: Data | None = None
    evidence: Evidence | None = None
    description: str = ""
    mixed: bool = True

    @classmethod
    def of(
        cls, model: Model, table: Data, independent: bool | None, positions: Tensor | None = None
    ) -> Self:
        """A whole table. ``positions`` are the user's numbers for its rows."""
        table = model.with_inputs(table, FURTHER_LAGS)
        kept = informative(table)
        if not len(kept):
            with_known_history(table)
            counted = "" if table.weights is None else ", or in a row of weight zero"
            raise ValueError(f"every value in the data is missing{counted}")
        data = table if len(kept) == len(table) else table.take(kept)
        if data.weights is not None and data.weights.min() == data.weights.max():
            data = replace(data, weights=None)
        units = units_for(model, data, independent)
        if data.groups is not None:
            groups = None if units.kind == "rows" else data.groups.unique(return_inverse=True)[1]
            data = replace(data, groups=groups)
        positions = kept if positions is None else positions[kept]
        notes = left_out(len(table) - len(kept), model.lags)
        return cls(data, positions, units, len(table), table.n_missing, notes=notes, given=table)

    def completed(self, model: Model, generator: Generator) -> Self:
        """The same rows, with their missing values drawn from ``model``."""
        if not self.data.n_missing:
            return self
        codes, mixed = complete(model.given(self.data.covariates), self.data.codes, generator)
        return replace(self, data=replace(self.data, codes=codes), mixed=mixed)

    def thinned(self, generator: Generator) -> Self:
        """A choice of independent rows of equal weight, for code of the user's that needs them."""
        if self.units.plain:
            return self
        kept = self.units.independent_rows(self.data, generator)
        note = f"Your own statistic or fit needs independent rows, so it got {len(kept):,} of them."
        return replace(
            self,
            data=replace(self.data.take(kept), weights=None, groups=None),
            positions=self.positions[kept],
            units=Units("rows", min(self.units.worth, len(kept))),
            notes=(*self.notes, *filter(None, [self.units.note]), note),
        )


def independent_given(model: Model, independent: bool | None) -> bool | None:
    """A model with lags says how rows depend on each other, so by default none is discounted."""
    return True if model.lags and independent is None else independent


def units_for(model: Model, data: Data, independent: bool | None, *, whole: bool = True) -> Units:
    """``Units.of``. Sentences have no columns in which their order could show a dependence.

    What is left of a row, given its covariates and the model's lags, is what must be independent.
    """
    independent = independent_given(model, independent)
    units = Units.of(
        data if model.has_columns() else replace(data, independent=True), independent, whole=whole
    )
    if units.serial and data.covariates:
        return Units.of(replace(data, codes=detrended(model, data)), independent, whole=whole)
    return units


def informative(data: Data) -> Tensor:
    """The positions of the rows that have some value, some weight, and the history they need."""
    kept = torch.arange(len(data), device=data.codes.device)
    if data.weights is not None:
        kept = kept[data.weights > 0]
    if data.covariates:
        kept = kept[data.covariates.known[kept]]
    return kept[(data.codes.amax(1) >= 0)[kept]] if data.n_missing else kept


def left_out(n_rows: int, lags: int = 0) -> tuple[str, ...]:
    """The note on rows that were not ``informative``, if there were any."""
    history = f"did not follow {count(lags, 'complete row')}, " * bool(lags)
    note = f"Left out {count(n_rows, 'row')} that {history}had no value at all, or had no weight."
    return (note,) * bool(n_rows)
