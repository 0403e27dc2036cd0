"""Rows of discrete values, held as integer codes."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchstein._support.limits import check_size
from torchstein._support.wording import count
from torchstein.data.covariates import Covariates, as_covariates
from torchstein.data.states import States, show, show_ends

MISSING = -1


def code_dtype(n_states: int) -> torch.dtype:
    """The smallest type that holds the codes of ``n_states`` states, and ``MISSING``."""
    return torch.int8 if n_states < 2**7 else torch.int16 if n_states < 2**15 else torch.int32


def site_names(names: Iterable[Any] | None, n_sites: int) -> tuple[str, ...]:
    """Checked names for the sites. Sites without names are called by their index."""
    result = tuple(map(str, range(n_sites) if names is None else names))
    if len(result) != n_sites:
        raise ValueError(f"names has {len(result)} entries, but there are {n_sites} sites")
    if len(set(result)) < n_sites:
        name = Counter(result).most_common(1)[0][0]
        raise ValueError(f"the name {name!r} is given to more than one column")
    return result


def are_named(names: Sequence[str]) -> bool:
    """Whether the names say more than the sites' positions."""
    return any(name != str(site) for site, name in enumerate(names))


@dataclass(frozen=True, eq=False, repr=False)
class Data:
    """A table of discrete values, in its original row order.

    Build one with ``ts.read`` or ``ts.as_data``.

    Attributes:
        codes: (rows, sites) positions in ``states``, in a small integer type; -1 is missing.
        names: The name of each site.
        states: The values of each site.
        ordered: For each site, whether its states are in a meaningful order.
        weights: The share of each row in the population. They never raise the sample size.
        groups: For each row, the number of the independent unit that it belongs to.
        independent: True where the rows are known to be independent, as tabulated rows are.
        notes: What ``ts.read`` decided by itself, such as a column that it left out.
        marks: The text, such as NA, that a file had where values are missing. A model with a
            state of that name takes it as that state.
        tabulated: The table and the counts that these rows stand for, if it brought its own.
        covariates: What is held fixed beside each row.
    """

    codes: Tensor
    names: tuple[str, ...]
    states: tuple[States, ...]
    ordered: tuple[bool, ...]
    weights: Tensor | None = None
    groups: Tensor | None = None
    independent: bool = False
    notes: tuple[str, ...] = ()
    marks: "Data | None" = None
    tabulated: "tuple[Data, Any] | None" = None
    covariates: Covariates | None = None

    def __len__(self) -> int:
        return len(self.codes)

    def __repr__(self) -> str:
        rows = count(len(self), "row")
        if self.groups is not None:
            rows += f" in {count(len(self.groups.unique()), 'group')}"
        parts = [f"{rows}, {count(self.n_sites, 'site')}: {show_ends(self.names)}"]
        if missing := self.n_missing:
            parts.append(count(missing, "missing value"))
        if self.covariates:
            parts.append(f"covariates: {show_ends([c.title for c in self.covariates.columns])}")
        return f"Data({'; '.join([*parts, *self.notes])})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(decode(self.codes.cpu(), self.states, torch.float64), dtype=dtype)

    @property
    def n_sites(self) -> int:
        """The number of columns."""
        return len(self.names)

    @property
    def shape(self) -> tuple[int, int]:
        """(rows, sites)."""
        return len(self), self.n_sites

    @property
    def missing(self) -> Tensor:
        """(rows, sites): True where a value is missing."""
        return self.codes == MISSING

    @property
    def n_missing(self) -> int:
        """The number of missing values."""
        return int(self.missing.count_nonzero()) if len(self) and self.codes.min() < 0 else 0

    def positions(self, sites: Iterable[int | str] | slice) -> list[int]:
        """The indices of the columns that ``select`` would pick."""
        wanted = range(self.n_sites)[sites] if isinstance(sites, slice) else sites
        wanted = wanted.tolist() if hasattr(wanted, "tolist") else wanted
        wanted = [wanted] if isinstance(wanted, str | int) else list(wanted)
        if len(wanted) == self.n_sites and all(isinstance(site, bool) for site in wanted):
            wanted = [site for site, kept in enumerate(wanted) if kept]
        if not wanted:
            raise ValueError("no column is selected")
        by_name = {name: site for site, name in enumerate(self.names)}
        index = []
        for site in wanted:
            if site not in by_name and (isinstance(site, str) or not 0 <= site < self.n_sites):
                raise ValueError(f"there is no column {site!r}; the data has {show(self.names)}")
            index.append(by_name[site] if isinstance(site, str) else int(site))
        return index

    def select(self, sites: Iterable[int | str] | slice) -> "Data":
        """The columns with these names or indices, in the order given, or those of a mask."""
        index = self.positions(sites)
        names = [self.names[site] for site in index] if are_named(self.names) else None
        return replace(
            self,
            codes=self.codes[:, index],
            names=site_names(names, len(index)),
            states=tuple(self.states[site] for site in index),
            ordered=tuple(self.ordered[site] for site in index),
            marks=self._marks(lambda marks: marks.select(index)),
            tabulated=None,
        )

    def take(self, rows: Any) -> "Data":
        """The rows picked by a slice, indices or a mask, with all that they carry."""
        return replace(
            self,
            codes=self.codes[rows],
            weights=None if self.weights is None else self.weights[rows],
            groups=None if self.groups is None else self.groups[rows],
            covariates=self.covariates and self.covariates[rows],
            marks=self._marks(lambda marks: marks.take(rows)),
            tabulated=None,
        )

    def _marks(self, change: Callable[["Data"], "Data"]) -> "Data | None":
        """The marks after the same change, unless other rows have taken their rows' place."""
        return change(self.marks) if self.marks and self.marks.shape == self.shape else None

    def to(self, device: torch.device | str) -> "Data":
        """The same rows on another device."""
        return replace(
            self,
            codes=self.codes.to(device),
            weights=None if self.weights is None else self.weights.to(device),
            groups=None if self.groups is None else self.groups.to(device),
            covariates=self.covariates and self.covariates.to(device),
            marks=self._marks(lambda marks: marks.to(device)),
            tabulated=self.tabulated and (self.tabulated[0].to(device), self.tabulated[1]),
        )

    def repeated(self, counts: Any) -> "Data":
        """Each row as often as the table's own ``counts`` say. A caller's counts replace them."""
        if counts is None:
            return self
        return replace(self.annotate(counts=counts), tabulated=(self, counts))

    def is_for_table(self, values: Any) -> bool:
        """Whether there is one of ``values`` for each row of the table that brought counts."""
        return self.tabulated is not None and np.shape(values) == (len(self.tabulated[0]),)

    def annotate(
        self, *, weights: Any = None, groups: Any = None, counts: Any = None, covariates: Any = None
    ) -> "Data":
        """The same rows with these marks, each repeated as often as ``counts`` says."""
        data, covariates = self, None if covariates is None else as_covariates(covariates)
        marks = (weights, groups, counts, covariates and covariates.values[:, 0].cpu())
        if self.tabulated and any(map(self.is_for_table, marks)):
            data, own = self.tabulated
            counts = own if counts is None and weights is None else counts
            return data.annotate(
                weights=weights, groups=groups, counts=counts, covariates=covariates
            )
        if covariates:
            data = replace(
                data, covariates=as_covariates(covariates, len(self)).to(self.codes.device)
            )
        if weights is not None:
            data = replace(data, weights=self.amounts(weights, "weights"))
        if groups is not None:
            data = replace(data, groups=self._units(groups))
        if counts is not None:
            repeats = self.amounts(counts, "counts")
            if (fraction := (repeats % 1).nonzero()).numel():
                raise ValueError(
                    f"counts must be whole numbers, and row {int(fraction[0])} has "
                    f"{float(repeats[fraction[0]]):g}; use weights for shares"
                )
            check_size(int(repeats.sum().clamp(max=2**62)), self.n_sites)
            rows = torch.repeat_interleave(repeats.long())
            data = replace(data.take(rows), independent=data.groups is None)
        return data

    def _per_row(self, values: Any, argument: str) -> np.ndarray:
        array = np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)
        if array.shape != (len(self),):
            raise ValueError(
                f"{argument} must have one entry for each of the {len(self):,} rows, "
                f"not shape {array.shape}"
            )
        return array

    def amounts(self, values: Any, argument: str, *, may_be_zero: bool = False) -> Tensor:
        """``values`` as one finite number from zero up for each row."""
        if self.tabulated and self.is_for_table(values):
            return self.tabulated[0].amounts(values, argument)
        array = self._per_row(values, argument)
        try:
            amounts = array.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{argument} must be numbers: {error}") from None
        if len(bad := np.flatnonzero(~np.isfinite(amounts) | (amounts < 0))):
            raise ValueError(
                f"{argument} must be finite and not negative; row {bad[0]} has {amounts[bad[0]]}"
            )
        if not (may_be_zero or amounts.any()):
            raise ValueError(f"{argument} are all zero")
        return torch.from_numpy(amounts).to(self.codes.device)

    def _units(self, groups: Any) -> Tensor:
        import pandas as pd

        units = pd.factorize(self._per_row(groups, "groups"))[0]
        if units.min() < 0:
            raise ValueError(f"groups has no value for row {units.argmin()}")
        return torch.from_numpy(units).to(self.codes.device)


def decode(
    codes: Tensor, states: Sequence[States], dtype: torch.dtype = torch.float32
) -> Tensor | np.ndarray:
    """The values that ``codes`` stand for: a tensor for numbers, an array of objects for text."""
    kinds = {kind: k for k, kind in enumerate(dict.fromkeys(states))}
    # The spare last column makes MISSING index NaN.
    table = np.full((len(kinds), max(map(len, kinds)) + 1), np.nan, dtype=object)
    for kind, k in kinds.items():
        table[k, : len(kind)] = kind
    rows = [kinds[kind] for kind in states]
    if any(isinstance(state, str) for kind in kinds for state in kind):
        return table[rows, codes.cpu().numpy()]
    values = torch.from_numpy(table.astype(np.float64))
    if dtype == torch.float32 and (values.abs() > 2**23).any():
        dtype = torch.float64  # Large labels, such as dates, would round to other labels.
    two_whole = values.shape == (1, 3) and not values[0, :2].frac().any()
    if two_whole and codes.numel() and codes.min() >= 0:
        low, high = map(float if dtype.is_floating_point else int, states[0])
        return codes.to(dtype, copy=True).mul_(high - low).add_(low)
    return values.to(codes.device, dtype)[torch.tensor(rows, device=codes.device), codes.int()]


def joined(parts: Sequence[Data]) -> Data:
    """Batches as one table. They have weights or groups only if all of them do."""
    if not parts:
        raise ValueError("the data has no rows")
    check_size(sum(map(len, parts)), parts[0].n_sites)
    columns: dict[str, Any] = {}
    for name in ("codes", "weights", "groups"):
        values = [value for part in parts if (value := getattr(part, name)) is not None]
        if 0 < len(values) < len(parts):
            raise ValueError(f"some batches have {name}, and others have none")
        columns[name] = torch.cat(values) if values else None
    if covariates := [part.covariates for part in parts if part.covariates]:
        if len(covariates) < len(parts):
            raise ValueError("some batches have covariates, and others have none")
        columns["covariates"] = Covariates.joined(covariates)
    return replace(parts[0], **columns, independent=len(parts) == 1 and parts[0].independent)
