"""What is held fixed beside each row: numbers, labels, and the rows before it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from torchstein._support.limits import check_size
from torchstein.data.states import show


class Column(NamedTuple):
    """One covariate: a number, or a label with these ``levels``, or a site ``lag`` rows before."""

    name: str
    levels: tuple[Any, ...] = ()
    lag: int = 0

    @property
    def title(self) -> str:
        """What a finding calls it."""
        return f"{self.name} at lag {self.lag}" if self.lag else self.name


@dataclass(frozen=True, eq=False, repr=False)
class Covariates:
    """A row of covariates for each row of some data. Indexing picks rows.

    Attributes:
        values: (rows, columns) in float64: numbers, or positions among a column's levels. An
            earlier row that is not known is NaN.
        columns: What they are.
        n_used: The model depends on so many of the first columns. The others are only probed.
    """

    values: Tensor
    columns: tuple[Column, ...]
    n_used: int = 0

    def __repr__(self) -> str:
        return f"Covariates({len(self.values):,} rows: {show([c.title for c in self.columns])})"

    def __getitem__(self, rows: Any) -> Self:
        return replace(self, values=self.values[rows])

    def __setitem__(self, rows: Any, other: Self) -> None:
        self.values[rows] = self.like(other).values

    def like(self, other: Self | None) -> Self:
        """Another batch's covariates, in the columns and levels of these."""
        if other is None:
            raise ValueError("some batches have covariates, and others have none")
        return replace(self, values=other.matched(self.columns, whole=True).values)

    def to(self, device: torch.device | str) -> Self:
        """The same covariates on another device."""
        return replace(self, values=self.values.to(device))

    @property
    def lags(self) -> int:
        """The furthest row back."""
        return max(column.lag for column in self.columns)

    @property
    def known(self) -> Tensor:
        """(rows,): whether the model has all the earlier rows that it needs."""
        return ~self.values[:, : self.n_used].isnan().any(1)

    def select(self, columns: Sequence[int]) -> Self:
        """The columns at these positions."""
        return type(self)(self.values[:, list(columns)], tuple(self.columns[k] for k in columns))

    def indicators(self) -> Tensor:
        """(rows, k): the numbers as they are, and an indicator for each level of a label."""
        parts = [
            values == torch.arange(len(column.levels), device=values.device)
            if column.levels
            else values
            for column, values in zip(self.columns, self.values.split(1, 1), strict=True)
        ]
        return torch.cat(parts, 1).double()

    def matched(self, wanted: Sequence[Column], *, whole: bool = False) -> Self:
        """These covariates with the ``wanted`` columns first, in their order and levels.

        Named columns are matched by name. With ``whole``, there must be no others.
        """
        if self.columns[: len(wanted)] == tuple(wanted) and not whole:
            return replace(self, n_used=len(wanted))
        if self.columns == tuple(wanted):
            return self
        order = _order(self.columns, wanted)
        others = [k for k in range(len(self.columns)) if k not in order]
        if whole and others:
            raise ValueError(
                f"only some batches have the covariate {self.columns[others[0]].title!r}"
            )
        ordered = self.select(order + others)
        for values, own, target in zip(ordered.values.T, ordered.columns, wanted, strict=False):
            if own.levels != target.levels:
                values.copy_(_relevelled(values, own, target))
        return type(self)(ordered.values, (*wanted, *ordered.columns[len(wanted) :]), len(wanted))

    def widened(self, other: Self) -> Self:
        """The same rows, with the labels that only ``other`` has listed after their own."""
        theirs = (other.columns[k] for k in _order(other.columns, self.columns))
        columns = (
            own._replace(levels=tuple(dict.fromkeys(own.levels + new.levels)))
            if own.levels
            else own
            for own, new in zip(self.columns, theirs, strict=True)
        )
        return replace(self, columns=tuple(columns))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Batches as one, with every label that any of them has."""
        columns = reduce(cls.widened, {part.columns: part for part in parts}.values()).columns
        values = torch.cat([part.matched(columns, whole=True).values for part in parts])
        return cls(values, columns, parts[0].n_used)


def as_covariates(table: Any, n_rows: int | None = None) -> Covariates:
    """Checked covariates from a table or one column. Text and pandas' categories are labels.

    >>> z = as_covariates({"age": [31, 45], "sex": ["m", "f"]})
    >>> z.columns[1].levels, z.values.tolist()
    (('f', 'm'), [[31.0, 1.0], [45.0, 0.0]])
    """
    result = table if isinstance(table, Covariates) else _parsed(table)
    if n_rows is not None and len(result.values) != n_rows:
        raise ValueError(
            f"covariates must have one row for each of the {n_rows:,} rows, "
            f"not {len(result.values):,}"
        )
    return result


def _parsed(table: Any) -> Covariates:
    import pandas as pd

    if isinstance(table, str) or (isinstance(table, list) and not table):
        raise ValueError(f"covariates must hold a value for each row, not {table!r}")
    if isinstance(table, Tensor):
        table = table.detach().cpu().double().numpy()
    if isinstance(table, np.ndarray) and table.ndim > 2:
        raise ValueError(f"covariates must have shape (rows, covariates), not {table.shape}")
    if isinstance(table, Mapping):
        table = {k: v.tolist() if isinstance(v, Tensor) else v for k, v in table.items()}
    frame = pd.DataFrame(table.to_pandas() if hasattr(table, "to_pandas") else table)
    names = list(map(str, frame.columns))
    if not frame.size or len(set(names)) < len(names):
        raise ValueError(f"covariates needs rows, and columns with distinct names: {show(names)}")
    check_size(*frame.shape)
    values, columns = np.empty(frame.shape), []
    for k, (name, (_, column)) in enumerate(zip(names, frame.infer_objects().items(), strict=True)):
        values[:, k], levels = _column(column)
        if len(bad := np.flatnonzero(~np.isfinite(values[:, k]))):
            raise ValueError(
                f"the covariate {name!r} is missing or infinite in row {bad[0]} "
                f"({len(bad):,} in all); fill those values in, or leave out their rows"
            )
        columns.append(Column(name, levels))
    return Covariates(torch.from_numpy(values), tuple(columns))


def _column(column: Any) -> tuple[np.ndarray, tuple[Any, ...]]:
    """A pandas column's numbers, with NaN for missing ones, and its levels if it has labels."""
    import pandas as pd

    if column.dtype.kind in "mM":
        origin = column.min() * 0 if column.dtype.kind == "m" else pd.Timestamp(0, tz=column.dt.tz)
        column = (column - origin) / pd.Timedelta(days=1)
    if column.dtype.kind in "biuf":
        return column.to_numpy(float, na_value=np.nan), ()
    labels = pd.Categorical(column)
    levels = [v if isinstance(v, int | float | str) else str(v) for v in labels.categories.tolist()]
    return np.where(labels.codes < 0, np.nan, labels.codes), tuple(levels)


def _order(given: Sequence[Column], wanted: Sequence[Column]) -> list[int]:
    """Where each wanted column is among those given. Columns without names go by position."""
    places = {(column.name, column.lag): k for k, column in enumerate(given)}
    own, needed = ([c.name for c in side if not c.lag] for side in (given, wanted))
    if len(own) == len(needed) and list(map(str, range(len(own)))) in (own, needed):
        places |= {(name, 0): places[old, 0] for name, old in zip(needed, own, strict=True)}
    if absent := [c.title for c in wanted if (c.name, c.lag) not in places]:
        raise ValueError(
            f"covariates has no column {show(absent)}, which the model needs; it has {show(own)}"
        )
    return [places[column.name, column.lag] for column in wanted]


def _relevelled(values: Tensor, own: Column, target: Column) -> Tensor:
    """A column in the levels of another. Labels are alike if they are the same text or number."""
    seen, index = values.unique(return_inverse=True)
    labels = [own.levels[int(v)] if own.levels else v for v in seen.tolist()]
    places = {_key(level): k for k, level in enumerate(target.levels)}
    found = [places.get(_key(label)) if places else _key(label) for label in labels]
    for label, place in zip(labels, found, strict=True):
        if place is None:
            raise ValueError(
                f"the covariate {target.name!r} has the label {label!r}, which is not among those "
                f"known: {show(target.levels)}. A pandas Categorical can list all labels in advance"
            )
        if isinstance(place, str):
            raise ValueError(f"the covariate {target.name!r} must be a number, not {label!r}")
    return values.new_tensor(found)[index]


def _key(label: Any) -> float | str:
    try:
        return float(label) if np.isfinite(float(label)) else str(label)
    except ValueError:
        return str(label)
