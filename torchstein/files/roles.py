"""Which columns are sites, which describe the rows, and which are left out."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, product
from typing import Any

import numpy as np

from torchstein.data.counts import (
    ABOUT_READS,
    COUNT_NAMES,
    OCCURRENCES,
    is_item,
    is_tabulated,
    may_be_cases,
)
from torchstein.data.states import fold, show, show_ends, usual_pair
from torchstein.data.table import Data, are_named, site_names
from torchstein.files.labels import parse
from torchstein.files.layout import Values, distinct_values, identifies_rows, is_sorted
from torchstein.files.options import Column, Options

#: The roles of covariates begin with one of these words.
HELD_FIXED = ("covariate", "factor")
_ROW_NAMES = re.compile(r"|#|row[._ ]?names?|unnamed: ?\d+|__index_level_\d+__", re.I)
_UNITS = re.compile(
    r"(?i:(.*[._ -])?id|id[._ -].*|(subj|subject|participant|respondent|trial|chain)(id)?)"
    r"|.*[a-z]I[dD]"
)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([, ']\d{3})+")
_ITEMS = re.compile(r"(item|question|variable|roll[._ ]?(call|number))([._ ]?(id|name))?", re.I)


@dataclass
class Roles:
    """The part that each column plays.

    Attributes:
        names: The name of every column.
        sites: The columns that are sites.
        extras: The columns that describe the rows, by their role.
        notes: What was decided without being asked.
        marks: The user's own marks for a missing value, which covariates must not hold.
    """

    names: list[str]
    sites: list[int] = field(default_factory=list)
    extras: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    marks: dict[str, Sequence[Any]] = field(default_factory=dict)

    @property
    def site_names(self) -> tuple[str, ...]:
        """The names of the sites. Those of a table without names are counted afresh."""
        chosen = [self.names[site] for site in self.sites] if are_named(self.names) else None
        return site_names(chosen, len(self.sites))

    def find(self, column: Column, argument: str) -> list[int]:
        """The positions of a name, a position, a slice such as "3:10", or a run such as "A1..A5".

        A run includes both ends. It may have a colon too, where that does not make it a slice.
        """
        text, width = str(column).strip(), len(self.names)
        if isinstance(column, str) and (found := self._called(column)):
            return found
        if re.fullmatch(r"-?\d+", text) and -width <= int(text) < width:
            return [int(text) % width]
        if ends := re.fullmatch(r"(-?\d+)?:(-?\d+)?", text):
            start, stop = (int(end) if end else None for end in ends.groups())
            return list(range(width)[start:stop])
        if ends := re.fullmatch(r"(.+?)(?:\.\.|:)(.+)", text):
            first, last = map(self._called, ends.groups())
            if first and last and first[0] > last[-1]:
                raise ValueError(f"{argument}={column!r} runs backwards: {ends[2]!r} comes first")
            if first and last:
                return list(range(first[0], last[-1] + 1))
        raise ValueError(
            f"{argument}= names the column {column!r}, but the {width} columns are "
            f"{show(self.names, 12)}"
        )

    def _called(self, name: str) -> list[int]:
        """The columns with this very name, or else with it in any case or padding."""
        found = [k for k, own in enumerate(self.names) if own == name]
        return found or [k for k, own in enumerate(self.names) if fold(own) == fold(name.strip())]

    def find_one(self, column: Column, argument: str) -> int:
        """The position of a column that must be the only one of its name."""
        if len(found := self.find(column, argument)) != 1:
            raise ValueError(f"{argument}={column!r} must name one column, not {len(found)}")
        return found[0]

    def annotate(self, data: Data, extras: dict[str, Sequence[Any]]) -> Data:
        """``data`` with the groups, counts and weights that the columns of ``extras`` hold."""
        notes = list(self.notes)
        held = {role: cells for role, cells in extras.items() if role.startswith(HELD_FIXED)}
        if held:
            data = data.annotate(covariates=dict(map(self._covariate, held, held.values())))
        for role, cells in extras.items():
            name = self.names[self.extras[role]]
            values = np.array([parse(c) if isinstance(c, str) else c for c in cells], dtype=object)
            if role == "nodes":
                data = _in_column_order(data, values)
            elif role == "units":
                if None not in set(values) and 1 < len(set(values)) <= len(values) / 2:
                    data = data.annotate(groups=values)
                    notes.append(f"rows with the same {name!r} form a group")
            elif role not in held:
                try:
                    data = data.annotate(
                        **{role: _as_counts(values) if role == "counts" else values}
                    )
                except ValueError as error:
                    raise ValueError(f"column {name!r}: {error}") from None
        return replace(data, notes=data.notes + tuple(notes))

    def _covariate(self, role: str, cells: Sequence[Any]) -> tuple[str, Any]:
        """A covariate's name, and its values as numbers or as labels."""
        import pandas as pd

        name = self.names[self.extras[role]]
        marks = {parse(str(mark)) for mark in self.marks.get(name, ())}
        parsed = (parse(cell) if isinstance(cell, str) else cell for cell in cells)
        values = pd.Series([None if value in marks else value for value in parsed])
        words = {value for value in values if isinstance(value, str)}
        if role.startswith("factor"):
            return name, pd.Categorical(values)
        if 0 < len(words) < values.nunique():
            raise ValueError(
                f"the covariate {name!r} holds {show(sorted(words))} among numbers; if all of "
                "them are labels, list it in factors="
            )
        return name, values


def assign_roles(
    header: Sequence[str] | None, width: int, sample: Sequence[Values] | None, options: Options
) -> Roles:
    """The roles of a table's columns. ``sample`` holds each one's first values, to find IDs by."""
    roles = Roles(list(map(str, range(width))) if header is None else list(header))
    for role in ("groups", "weights", "counts"):
        if (column := getattr(options, role)) is not None:
            roles.extras[role] = roles.find_one(column, role)
    for kind in HELD_FIXED:
        for column in getattr(options, f"{kind}s") or ():
            for k in roles.find(column, f"{kind}s"):
                name, roles.extras[f"{kind} {k}"] = roles.names[k], k
                roles.marks[name] = options.missing_by_column.get(name, options.missing)
    if options.long is not None:
        found = [roles.find_one(column, "long") for column in options.long]
        if not 3 <= len(found) == len(set(found)):
            raise ValueError(
                "long= takes three different columns: the row's, the site's and the answer's"
            )
        *keys, site, answer = found
        roles.sites = [answer]
        roles.extras |= {"site": site} | {f"key {k}": k for k in keys}
        return roles
    taken = {k for column in options.exclude for k in roles.find(column, "exclude")}
    taken.update(roles.extras.values())
    wanted = [k for column in options.columns or () for k in roles.find(column, "columns")]
    if sample is not None and "counts" not in roles.extras:
        free = set(range(width)).difference(taken, wanted)
        if (at := _counts_column(roles.names, sample, free, chosen=bool(wanted))) is not None:
            roles.extras["counts"], taken = at, taken | {at}
            roles.notes.append(f"column {roles.names[at]!r} gives how many times each row was seen")
    if options.columns is not None:
        roles.sites = [k for k in dict.fromkeys(wanted) if k not in taken]
    else:
        roles.sites = [k for k in range(width) if k not in taken]
        if sample is not None:
            _refuse_long(roles, sample)
            _set_aside(roles, sample)
    if not roles.sites:
        raise ValueError("; ".join(["no column is left to be a site", *roles.notes]))
    renumbered = not are_named(roles.names) and roles.sites != list(range(len(roles.sites)))
    if renumbered and (wanted or options.exclude):
        roles.notes.append(f"the columns {show_ends(roles.sites)} are numbered afresh from 0")
    if header is not None and "" in roles.names[1:]:
        roles.names = [name or f"column {k}" for k, name in enumerate(roles.names)]
    if header is not None and roles.names[1:] == list(map(str, range(width - 1))):
        roles.names[0] = roles.names[0] or "index"
    # Counts repeat rows, so they come after all that describes a row.
    roles.extras = dict(sorted(roles.extras.items(), key=lambda item: item[0] == "counts"))
    return roles


def _refuse_long(roles: Roles, sample: Sequence[Values]) -> None:
    """A table with a row for each unit's answer to each item has none of its sites as a column."""
    items = [k for k in roles.sites if _ITEMS.fullmatch(roles.names[k])]
    units = [k for k in roles.sites if _UNITS.fullmatch(roles.names[k]) and k not in items]
    for unit, item in product(units, items):
        n_rows = len(sample[unit])
        repeat = all(1 < len(set(sample[k])) <= n_rows / 2 for k in (unit, item))
        if repeat and len(set(zip(sample[unit], sample[item], strict=True))) == n_rows:
            raise ValueError(
                f"the table has a row for each {roles.names[unit]!r} and {roles.names[item]!r}. "
                "Give long= those two columns and the answer's, or choose the sites by columns="
            )


def _set_aside(roles: Roles, sample: Sequence[Values]) -> None:
    """Take the columns of IDs, and those that describe a sampler's reads, out of the sites."""
    roles.sites = [k for k in roles.sites if roles.names[k] or distinct_values(sample[k])]
    labels, nodes = set(sample[0]), set(map(parse, roles.names[1:]))
    if are_named(roles.names) and labels <= nodes and len(labels) == len(sample[0]) > 2:
        roles.sites, roles.extras["nodes"] = [k for k in roles.sites if k], 0
        return
    if OCCURRENCES in roles.names:
        if (k := roles.names.index(OCCURRENCES)) in roles.sites and set(sample[k]) != {1}:
            roles.extras.setdefault("counts", k)
        roles.sites = [k for k in roles.sites if roles.names[k] not in (OCCURRENCES, *ABOUT_READS)]
        roles.notes.append(f"the rows are a sampler's reads, counted by {OCCURRENCES!r}")
    distinct = {k: distinct_values(sample[k]) for k in roles.sites}
    showing = Counter(value for values in distinct.values() for value in values)
    aside = set()
    for k, values in distinct.items():
        name, column = roles.names[k], sample[k]
        # An item may be called "n" or "self_id" too, but it is on the scale of the other items.
        own = sum(showing[value] <= max(1, len(distinct) // 10) for value in values)
        common = all(2 * showing[value] > max(2, len(distinct)) for value in values)
        in_runs = len(list(groupby(column))) == len(values)
        binary = len(column) > 2 and len(values) == 2 and usual_pair(values)
        if _UNITS.fullmatch(name) and not binary and (in_runs or not common):
            if "groups" not in roles.extras and len(values) < len(column):
                roles.extras.setdefault("units", k)
            roles.notes.append(f"column {name!r} is an ID, not a site")
        elif (_ROW_NAMES.fullmatch(name) and (name or k == 0)) or (
            identifies_rows(column, first=k == 0) and (2 * own > len(values) or is_sorted(column))
        ):
            roles.notes.append(f"column {name or k!r} names the rows, and is not a site")
        else:
            continue
        aside.add(k)
    roles.sites = [k for k in roles.sites if k not in aside]


def _counts_column(
    names: Sequence[str], sample: Sequence[Values], free: set[int], *, chosen: bool
) -> int | None:
    """Which of the ``free`` columns counts the rows, if one does.

    Where the sites were ``chosen``, or only other columns tell the rows apart, that must be clear.
    """
    for column in sorted(k for k in free if COUNT_NAMES.fullmatch(names[k])):
        counts = _as_counts(sample[column])
        others = {
            k: values
            for k, values in enumerate(sample)
            if k != column and not _ROW_NAMES.fullmatch(names[k])
            if not identifies_rows(values, first=k == 0)
        }
        every, sites = list(others.values()), [others[k] for k in others if k in free]
        by_sites = not chosen and is_tabulated(counts, sites)
        clearly = is_tabulated(counts, every) and not may_be_cases(counts, every)
        if (by_sites or clearly) and not is_item(counts, every if chosen else sites):
            return column
    return None


def _as_counts(values: Iterable[Any]) -> list[Any]:
    """A count has no fraction, so a comma or a space in it parts the thousands."""
    return [int(re.sub(r"\D", "", v)) if _THOUSANDS.fullmatch(str(v)) else v for v in values]


def _in_column_order(data: Data, labels: np.ndarray) -> Data:
    """A square matrix with its rows in the order of its columns."""
    rows = {label: row for row, label in enumerate(labels)}
    order = [rows.get(parse(name)) for name in data.names]
    return data if None in order or len(order) != len(data) else data.take(order)
