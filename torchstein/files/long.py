"""Long tables, which have a line for each answer, as a row for each unit that answers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from torchstein._support import limits
from torchstein.data.recoding import relabel, without_unseen
from torchstein.data.states import State, fold, plain, show
from torchstein.data.table import MISSING, Data
from torchstein.files.labels import from_text, parse
from torchstein.files.options import Options
from torchstein.files.roles import Roles, assign_roles

Extras = dict[str, Sequence[Any]]


def widen(
    answers: Data, roles: Roles, extras: Extras, options: Options
) -> tuple[Data, Roles, Extras]:
    """The wide table's cells, roles and other columns, from those of the long one."""
    import pandas as pd

    def numbered(role: str) -> tuple[np.ndarray, list[State]]:
        return _numbered(extras[role], roles.names[roles.extras[role]])

    sites, names = numbered("site")
    keys = [role for role in extras if role.startswith("key ")]
    rows = np.zeros(len(answers), np.int64)
    for role in keys:
        numbers, distinct = numbered(role)
        _, firsts, rows = np.unique(
            rows * len(distinct) + numbers, return_index=True, return_inverse=True
        )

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
    for role in ("groups", "weights", "counts"):
        if role in extras:
            values = pd.factorize(np.array(extras[role], object))[0]
            if len(odd := np.flatnonzero(values != values[firsts][rows])):
                raise ValueError(f"{role}= has more than one value for {row_of(odd[0])}")
            described[role] = [extras[role][line] for line in firsts]

    choice = replace(options, long=None, groups=None, weights=None, counts=None)
    wide = assign_roles(list(map(str, names)), len(names), None, choice)
    n_sites = len(wide.sites)
    cells = Data(
        torch.from_numpy(np.ascontiguousarray(table[:, wide.sites])),
        tuple(wide.names[site] for site in wide.sites),
        answers.states * n_sites,
        answers.ordered * n_sites,
    )
    return cells if answers.ordered[0] else without_unseen(cells), roles, described


def _folded(cell: State) -> State | None:
    value = parse(cell) if isinstance(cell, str) else cell
    return value if value is None else fold(value)


def _numbered(cells: Sequence[Any], name: str) -> tuple[np.ndarray, list[State]]:
    """Each cell's place among the distinct values: numbers rising, and text as it first comes."""
    import pandas as pd

    codes, texts = pd.factorize(np.array(cells, object))
    values = [_key(plain(text)) for text in texts]
    blank = np.isin(codes, [MISSING, *(k for k, value in enumerate(values) if value == "")])
    if blank.any():
        raise ValueError(f"column {name!r} has no value for answer {blank.argmax() + 1:,}")
    distinct = list(dict.fromkeys(values))
    if not any(isinstance(value, str) for value in distinct):
        distinct.sort()
    places = {value: k for k, value in enumerate(distinct)}
    return np.array([places[value] for value in values])[codes], distinct


def _key(cell: State) -> State:
    """A name is never a mark for a missing value, and 1.10 is another item than 1.1."""
    if not isinstance(cell, str):
        return cell
    value = parse(cell)
    return value if isinstance(value, int) and "e" not in cell.lower() else from_text(cell)
