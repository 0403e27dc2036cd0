"""From the cells of any table in a file to the values that they mean."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import Any

from torchstein.data import conventions
from torchstein.data.conventions import Labels
from torchstein.data.encoding import settle
from torchstein.data.recoding import relabel
from torchstein.data.states import State, check_discrete, fold, per_site, plain, show
from torchstein.data.table import Data
from torchstein.files.labels import meanings, parse
from torchstein.files.long import widen
from torchstein.files.options import Options
from torchstein.files.roles import Roles


def finish(
    cells: Data,
    roles: Roles,
    extras: dict[str, Sequence[Any]],
    options: Options,
    labels: Sequence[Labels] | None = None,
) -> Data:
    """A table's data, from its sites' cells, its other columns, and the file's value labels."""
    if options.long is not None:
        if options.ticks is None and len(cells.states[0]) > 1:
            options = replace(options, ticks=False)  # An absent line is no empty box.
        cells, roles, extras = widen(cells, roles, extras, options)
        labels = labels and [labels[0]] * cells.n_sites
    return roles.annotate(interpret(cells, options, labels, measurements=True), extras)


def interpret(
    cells: Data,
    options: Options,
    labels: Sequence[Labels] | None = None,
    *,
    measurements: bool = False,
) -> Data:
    """``cells``, whose states are the text or numbers in a file, as the values that they mean.

    With ``measurements``, a column of whole numbers may be one, such as age, and is refused.
    """
    given = () if options.states is None else per_site(options.states, cells.n_sites)
    listed = set().union(*set(given))
    keep, missing = _values(options.keep), _values(options.missing)
    values = meanings(cells.states, missing, {*listed, *keep})
    data = replace(relabel(cells, values), marks=_marks(cells, values, missing))
    by_column = {name: _values(marks) for name, marks in options.missing_by_column.items()}
    if by_column or labels:
        data = conventions.without_values(data, by_column or missing, labels)
    if measurements and not given:
        _refuse_measurements(data, keep)
    if not given:
        conventions.refuse_unclear(data, keep, options.ticks)
    if options.ticks:
        data = conventions.with_ticks(data)
    numbered = listed and not any(isinstance(state, str) for state in listed)
    if labels and options.labels is None and not numbered:
        data = conventions.labelled(data, _in_use(data, labels))
    return settle(conventions.with_labels(data, options.labels), options.states)


def _values(marks: Sequence[State]) -> list[State]:
    """An option's marks as a file's cells would be read, so that "9" is 9."""
    return [plain(mark) if (value := parse(str(mark))) is None else value for mark in marks]


def _marks(
    cells: Data, values: Sequence[Sequence[State | None]], missing: Sequence[State]
) -> Data | None:
    """The text of the cells that were taken as missing without the user's word."""
    asked = {"", *map(fold, missing)}

    def mark(cell: State, value: State | None) -> str | None:
        taken = value is None and isinstance(cell, str) and fold(cell) not in asked
        return str(cell).strip() if taken else None

    columns = list(zip(cells.states, map(tuple, values), strict=True))
    marks = {column: tuple(map(mark, *column)) for column in set(columns)}
    return relabel(cells, [marks[c] for c in columns]) if any(map(any, marks.values())) else None


def _refuse_measurements(data: Data, keep: Sequence[State]) -> None:
    most = max(20, 3 * median(map(len, data.states)))
    kept = set(map(fold, keep))
    for name, values in zip(data.names, data.states, strict=True):
        check_discrete(values, name, most_numbers=most)
        words = [value for value in values if isinstance(value, str)]
        if set(map(fold, words)) - kept and len(words) < len(values) and len(values) > 2:
            raise ValueError(
                f"column {name!r} holds {show(words)} among numbers; give it as missing=, "
                "or list the column's values with states="
            )


def _in_use(data: Data, labels: Sequence[Labels]) -> list[Labels]:
    """For each site, the labels of the values that the sites with the same labels show.

    A scale with labels only at its ends, or with one label twice, keeps its numbers.
    """
    keys = [frozenset(table.items()) for table in labels]
    shown: dict[frozenset[Any], set[Any]] = {}
    for key, values in zip(keys, data.states, strict=True):
        shown.setdefault(key, set()).update(values)
    tables: dict[frozenset[Any], Labels] = {}
    for key, used in shown.items():
        table = {value: label for value, label in sorted(key) if value in used}
        tables[key] = table if len(set(table.values())) == len(used) else {}
    return [tables[key] for key in keys]
