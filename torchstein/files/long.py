"""Long tables, which have a line for each answer, as a row for each unit that answers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from torchstein._support import limits
from torchstein.data.recoding import relabel, without_unseen
from torchstein.data.states import State, fold, plain, show
from torchstein.data.table import MISSING, Data
from torchstein.files.labels import from_text, parse
from torchstein.files.options import Options
from torchstein.files.roles import HELD_FIXED, Roles, assign_roles

Extras = dict[str, Sequence[Any]]


class _Places(NamedTuple):
    """Each line's row, each row's first line, each line's site, and the sites' names."""

    rows: np.ndarray
    firsts: np.ndarray
    sites: np.ndarray
    names: list[State]

    def n_filled(self) -> int:
        return len(np.unique(self.rows * len(self.names) + self.sites))


def widen(
    answers: Data, roles: Roles, extras: Extras, options: Options
) -> tuple[Data, Roles, Extras]:
    """The wide table's cells, roles and other columns, from those of the long one."""
    import pandas as pd

    keys = [role for role in extras if role.startswith("key ")]

    def places(spelling: Callable[[State], State]) -> _Places:
        def numbered(role: str) -> tuple[np.ndarray, list[State]]:
            return _numbered(extras[role], roles.names[roles.extras[role]], spelling)

        rows = np.zeros(len(answers), np.int64)
        for numbers, distinct in map(numbered, keys):
            _, firsts, rows = np.unique(
                rows * len(distinct) + numbers, return_index=True, return_inverse=True
            )
        return _Places(rows, firsts, *numbered("site"))

    # Names that differ only in case are one, unless both answer at the same place.
    rows, firsts, sites, names = max(places(fold), places(lambda name: name), key=_Places.n_filled)

    def row_of(line: int) -> str:
        return show([extras[role][line] for role in keys])

    limits.check_size(len(firsts), len(names))
    answers = relabel(answers, [[None if fold(v) == "" else v for v in answers.states[0]]])
    codes = answers.codes[:, 0].numpy()
    lines = np.flatnonzero(codes != MISSING)
    table = np.full((len(firsts), len(names)), MISSING, codes.dtype)
    table[rows[lines], sites[lines]] = codes[lines]
    meaning = pd.factorize(np.array([_folded(v) for v in answers.states[0]], object))[0]
    kept = table[rows[lines], sites[lines]]
    if len(clash := np.flatnonzero(meaning[kept] != meaning[codes[lines]])):
        line = lines[clash[0]]
        both = [answers.states[0][code] for code in (codes[line], kept[clash[0]])]
        raise ValueError(
            f"{row_of(line)} has the answers {show(both)} at {names[sites[line]]!r}. If a column "
            "such as the wave tells them apart, put it first in long="
        )

    described: Extras = {}
    for role in (*(r for r in extras if r.startswith(HELD_FIXED)), "groups", "weights", "counts"):
        if role in extras:
            values = pd.factorize(np.array(extras[role], object))[0]
            if len(odd := np.flatnonzero(values != values[firsts][rows])):
                raise ValueError(
                    f"{_title(role, roles)} has more than one value for {row_of(odd[0])}"
                )
            described[role] = [extras[role][line] for line in firsts]

    choice = replace(
        options, long=None, groups=None, weights=None, counts=None, covariates=None, factors=None
    )
    wide = assign_roles(list(map(str, names)), len(names), None, choice)
    n_sites = len(wide.sites)
    cells = Data(
        torch.from_numpy(np.ascontiguousarray(table[:, wide.sites])),
        tuple(wide.names[site] for site in wide.sites),
        answers.states * n_sites,
        answers.ordered * n_sites,
    )
    return cells if answers.ordered[0] else without_unseen(cells), roles, described


def _title(role: str, roles: Roles) -> str:
    return repr(roles.names[roles.extras[role]]) if role.startswith(HELD_FIXED) else f"{role}="


def _folded(cell: State) -> State | None:
    value = parse(cell) if isinstance(cell, str) else cell
    return value if value is None else fold(value)


def _numbered(
    cells: Sequence[Any], name: str, spelling: Callable[[State], State]
) -> tuple[np.ndarray, list[State]]:
    """Each cell's place among the distinct values: numbers rising, and text as it first comes."""
    import pandas as pd

    codes, texts = pd.factorize(np.array(cells, object))
    values = [_key(plain(text)) for text in texts]
    words = [value for value in values if isinstance(value, str)]
    # NA may be a name, but not among numbers.
    marks = words if len(words) < len(values) and all(parse(w) is None for w in words) else [""]
    blank = np.isin(codes, [MISSING, *(k for k, value in enumerate(values) if value in marks)])
    if blank.any():
        raise ValueError(f"column {name!r} has no value for answer {blank.argmax() + 1:,}")
    first: dict[State, State] = {}
    values = [first.setdefault(spelling(value), value) for value in values]
    distinct = list(first.values()) if words else sorted(first.values())
    places = {value: k for k, value in enumerate(distinct)}
    return np.array([places[value] for value in values])[codes], distinct


def _key(cell: State) -> State:
    """Only whole numbers are read as numbers, since 1.10 is another item than 1.1."""
    if not isinstance(cell, str):
        return cell
    value = parse(cell)
    return value if isinstance(value, int) and "e" not in cell.lower() else from_text(cell)
