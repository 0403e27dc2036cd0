"""Users' samples, in whatever form, as tables with the same columns and states."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchstein._support.wording import count
from torchstein.data.containers import unwrap
from torchstein.data.encoding import as_data, conform
from torchstein.data.recoding import without_unseen
from torchstein.data.states import States, fold, infer, show, usual_pair
from torchstein.data.table import Data, are_named
from torchstein.goodness.rows import informative, left_out

MOST_SAMPLES = 64


@dataclass(frozen=True)
class Samples:
    """Tables that are ready to be compared.

    Attributes:
        names: What the user calls them.
        tables: The rows that say something. Equal group labels have equal numbers in all tables.
        paired: Whether the tables share their units: their groups, or else each of their rows.
        n_given: How many rows each had.
        n_missing: How many values were missing in all.
        notes: What was done to the rows, in sentences.
    """

    names: tuple[str, ...]
    tables: tuple[Data, ...]
    paired: bool
    n_given: tuple[int, ...]
    n_missing: int
    notes: tuple[str, ...]

    @property
    def description(self) -> str:
        """The samples' sizes, as a verdict gives them."""
        *first, last = (
            f"{n:,} in {name}" for n, name in zip(self.n_given, self.names, strict=True)
        )
        size = f"{count(sum(self.n_given), 'row')} of {count(self.tables[0].n_sites, 'site')}"
        return f"{size} ({', '.join(first)} and {last}{', paired' * self.paired})"


def read_samples(given: Any, by: Any, marks: dict[str, Any], paired: bool) -> Samples:
    """``marks`` holds the user's ``groups`` and ``weights``."""
    named, marks, notes = _separate(given, marks) if by is None else _split(given, by, marks)
    names = tuple(map(str, named))
    if not 2 <= len(set(names)) == len(names) <= MOST_SAMPLES:
        raise ValueError(
            f"there must be from 2 to {MOST_SAMPLES} samples, each with its own name, "
            f"but there are {len(names):,}: {show(names)}"
        )
    tables = []
    for k, (name, table) in enumerate(zip(names, named.values(), strict=True)):
        try:
            own = {key: values[k] for key, values in marks.items()}
            for key, value in own.items():
                if isinstance(value, str):
                    table, own[key] = _without_column(table, value, own.values())
            marks["groups"][k] = own["groups"]
            tables.append(as_data(table).annotate(**own))
            if tables[-1].covariates:
                raise ValueError("the rows have covariates, for which this test cannot adjust")
        except ValueError as error:
            raise ValueError(f"in the sample {name!r}, {error}") from None
    tables = _united(names, tables)
    if labelled := all(labels is not None for labels in marks["groups"]):
        tables = _with_shared_groups(tables, marks["groups"])
    kept = list(map(informative, tables))
    if paired and not labelled:
        tables = _row_by_row(names, tables, list(named.values()) if by is None else [])
        complete = torch.cat(list(map(informative, tables))).bincount() == len(tables)
        kept = [complete.nonzero()[:, 0]] * len(tables)
    if empty := [name for name, rows in zip(names, kept, strict=True) if not len(rows)]:
        raise ValueError(f"the sample {empty[0]!r} has no row with a value to compare")
    n_given, n_missing = tuple(map(len, tables)), sum(table.n_missing for table in tables)
    notes += left_out(sum(n_given) - sum(map(len, kept)))
    tables = [table.take(rows) for table, rows in zip(tables, kept, strict=True)]
    tables, unasked = _asked_of_all(tables)
    return Samples(names, tuple(tables), paired, n_given, n_missing, notes + unasked)


Parts = tuple[dict[Any, Any], dict[str, list[Any]], tuple[str, ...]]


def _separate(given: Any, marks: dict[str, Any]) -> Parts:
    """Tables that come one by one, and each one's marks."""
    if isinstance(given, list | tuple) and all(map(_is_table, given)):
        given = {f"sample {k}": table for k, table in enumerate(given, 1)}
    if not isinstance(given, Mapping):
        raise ValueError(
            "give the samples as a dict such as {'men': x, 'women': y} or as a list of tables, "
            "or give one table and say with by= which sample each row belongs to"
        )

    def each(values: Any, argument: str) -> list[Any]:
        if isinstance(values, Mapping):
            if stray := [name for name in values if name not in given]:
                raise ValueError(f"{argument} has {show(stray)}, which is not among the samples")
            return [values.get(name) for name in given]
        nested = isinstance(values, list | tuple) and all(v is None or np.ndim(v) for v in values)
        return list(values) if nested and len(values) == len(given) else [values] * len(given)

    return dict(given), {key: each(values, key) for key, values in marks.items()}, ()


def _is_table(table: Any) -> bool:
    """Whether it has rows of its own, unlike a row of a table that is given as a list."""
    if hasattr(table, "shape"):
        return len(table.shape) != 1
    parts = table.values() if isinstance(table, Mapping) else table
    if isinstance(table, str) or not isinstance(table, Mapping | Sequence):
        return not np.isscalar(table)
    return all(hasattr(part, "__len__") for part in parts)


def _split(table: Any, by: Any, marks: dict[str, Any]) -> Parts:
    """The samples within one table, which is read as a whole, and each one's marks."""
    import pandas as pd

    columns = {"by": by, **marks}
    for key, value in columns.items():
        if isinstance(value, str):
            table, columns[key] = _without_column(table, value, columns.values())
    data = as_data(table).annotate(groups=columns["groups"], weights=columns["weights"])
    labels = _plain(columns["by"])
    if np.shape(labels) != (len(data),):
        raise ValueError(
            f"by must be a column's name, or a label for each of the {len(data):,} rows"
        )
    member, names = pd.factorize(pd.Series(labels), sort=True)
    if len(names) > MOST_SAMPLES:
        raise ValueError(f"by has {len(names):,} labels, more than the limit of {MOST_SAMPLES}")
    title = by if isinstance(by, str) else getattr(by, "name", None) or "sample"
    prefix = f"{title} " * (names.dtype.kind in "biuf")
    parts = {
        f"{prefix}{name:g}" if isinstance(name, float) else f"{prefix}{name}": data.take(
            torch.from_numpy(member == k).to(data.codes.device)
        )
        for k, name in enumerate(names)
    }
    unlabelled = int((member < 0).sum())
    notes = (f"Left out {count(unlabelled, 'row')} of no known sample.",) * bool(unlabelled)
    groups = [part.groups for part in parts.values()]
    return parts, {"groups": groups, "weights": [None] * len(parts)}, notes


def _plain(labels: Any) -> Any:
    return labels.cpu().numpy() if isinstance(labels, Tensor) else labels


def _without_column(table: Any, name: str, marks: Iterable[Any]) -> tuple[Any, Any]:
    """The table less a named column, and that column. None that ``marks`` name holds counts."""
    frame, counts = unwrap(table, [mark for mark in marks if isinstance(mark, str)])
    if counts is None and name in getattr(frame, "columns", ()):
        return frame.drop(columns=name), frame[name]
    data = as_data(table)
    column = np.asarray(data.select([name]))[:, 0]
    return data.select([other for other in data.names if other != name]), column


def _united(names: Sequence[str], tables: list[Data]) -> list[Data]:
    """The tables in one order of columns, and with every state that any of them shows."""
    lead = next((k for k, table in enumerate(tables) if are_named(table.names)), 0)
    columns, device = tables[lead].names, tables[0].codes.device
    for k, (name, table) in enumerate(zip(names, tables, strict=True)):
        own = {fold(column): column for column in table.names}
        wanted = {fold(column): column for column in columns}
        if are_named(table.names) and set(table.names) != set(columns):
            if stray := [(own | wanted)[key] for key in own | wanted if key in own.keys() ^ wanted]:
                raise ValueError(
                    f"only one of the samples {names[lead]!r} and {name!r} has the column "
                    f"{show(stray)}; give them the same columns"
                )
            table = table.select([own[fold(column)] for column in columns])
        elif table.n_sites != len(columns):
            raise ValueError(
                f"the sample {names[lead]!r} has {len(columns)} columns, "
                f"but {name!r} has {table.n_sites}"
            )
        elif are_named(table.names):
            table = table.select(columns)
        tables[k] = replace(table, names=columns).to(device)
    if len({table.states for table in tables}) == 1:
        return tables
    shown = zip(*(without_unseen(table).states for table in tables), strict=True)
    kinds = list(zip(*(table.states for table in tables), strict=True))
    seen = [_seen(*site) for site in zip(columns, kinds, shown, strict=True)]
    states, ordered = list(infer(seen, columns)), []
    for site, values in enumerate(seen):
        # An order that some table knows, such as that of a Categorical, beats the alphabet.
        known = [
            t.states[site] for t in tables if t.ordered[site] and {*values} <= {*t.states[site]}
        ]
        numbers = not any(isinstance(state, str) for state in states[site])
        states[site] = known[0] if known and not numbers else states[site]
        ordered.append(numbers or bool(known))
    return [
        replace(conform(table, columns, tuple(states)), ordered=tuple(ordered)) for table in tables
    ]


def _seen(column: str, kinds: Sequence[States], shown: Sequence[States]) -> States:
    """A column's values in all samples. One usual pair, such as no and yes, stands for another."""
    if all(len(kind) == 2 and usual_pair(kind) for kind in kinds):
        return kinds[0]
    if len({frozenset(isinstance(v, str) for v in own) for own in shown if own}) > 1 and all(
        len({isinstance(v, str) for v in own}) < 2 for own in shown
    ):
        listed = " in one sample, and ".join(map(show, filter(None, shown)))
        raise ValueError(
            f"column {column!r} holds {listed} in another; "
            "say what the numbers stand for with labels= in ts.as_data"
        )
    return tuple(dict.fromkeys(value for own in shown for value in own))


def _with_shared_groups(tables: list[Data], labels: list[Any]) -> list[Data]:
    """Equal labels get equal numbers, whichever table they are in."""
    import pandas as pd

    numbers = pd.factorize(np.concatenate([np.asarray(_plain(own), object) for own in labels]))[0]
    parts = torch.from_numpy(numbers).split([len(own) for own in labels])
    # A table that brought counts has more rows than labels, and its groups count them in order.
    return [
        replace(table, groups=torch.from_numpy(pd.unique(part.numpy())).to(own)[own])
        for table, part in zip(tables, parts, strict=True)
        if (own := table.groups) is not None
    ]


def _row_by_row(names: Sequence[str], tables: list[Data], given: list[Any]) -> list[Data]:
    """Tables whose rows pair off by position, or by their index if it has the same labels."""
    if len(set(map(len, tables))) > 1:
        sizes = ", ".join(f"{name!r} has {len(t):,}" for name, t in zip(names, tables, strict=True))
        raise ValueError(
            f"paired samples need as many rows as each other, but {sizes}; "
            "say whose each row is with groups=, or leave out paired"
        )
    indices = [table.index for table in given if hasattr(table, "iloc")]
    if len(indices) == len(tables) and all(
        own.is_unique and len(own) == len(tables[0]) and own.isin(indices[0]).all()
        for own in indices
    ):
        tables = [
            t.take(own.get_indexer(indices[0])) for t, own in zip(tables, indices, strict=True)
        ]
    groups = next((table.groups for table in tables if table.groups is not None), None)
    return [replace(table, groups=groups) for table in tables]


def _asked_of_all(tables: list[Data]) -> tuple[list[Data], tuple[str, ...]]:
    """The tables without the columns in which one of them has no value, and a note on those."""
    asked = torch.stack([table.codes.amax(0) >= 0 for table in tables]).all(0).tolist()
    if all(asked):
        return tables, ()
    if not any(asked):
        raise ValueError("no column has values in every sample")
    names = tables[0].names
    kept = tuple(name for name, flag in zip(names, asked, strict=True) if flag)
    lost = show([name for name in names if name not in kept])
    note = f"Left out the column {lost}, in which some sample has no value."
    return [replace(table.select(asked), names=kept) for table in tables], (note,)
