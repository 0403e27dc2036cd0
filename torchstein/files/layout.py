"""Telling a table's titles and header from its data, by its first rows."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from torchstein.data.states import State, fold, show, usual_pair
from torchstein.files.labels import WEAK_MARKS, from_text, is_plain, parse

Row = list[str]
Values = Sequence[State | None]

#: Qualtrics writes two rows under the names: the questions, and its own IDs for them.
MOST_DESCRIPTIONS = 2
#: With fewer rows under it, a row of data can be unlike all of them by chance.
FEWEST_TELLING = 8


class Layout(NamedTuple):
    """Where the data starts among a table's rows, its width, and its header if it has one.

    The last ``n_described`` rows before the data describe the columns, as units and questions do.
    """

    start: int
    width: int
    header: list[str] | None
    n_described: int = 0


def usual_width(rows: Sequence[Row]) -> tuple[int, float]:
    """The commonest number of cells, and the share of rows with it. Late rows win a tie."""
    width, count = Counter(map(len, reversed(rows))).most_common(1)[0]
    return width, count / len(rows)


def find_layout(rows: list[Row], header: bool | None) -> Layout:
    """The layout of a table that begins with these rows, none of them blank."""
    width = usual_width(rows)[0]
    if len(rows) == 2 and len(rows[0]) > width:
        width = len(rows[0])
    if header is not False and (layout := _with_descriptions(rows, width)):
        return layout
    start = 0
    while start < len(rows) - 1 and _is_title(rows[start:], width):
        start += 1
    first = _as_header(rows[start], width)
    if header is None:
        header = _is_header(first, rows[start + 1 :], strict=True)
    if header and len(first) != width:
        raise ValueError(f"the header has {len(first)} names, but the rows have {width} values")
    return Layout(start + header, width, list(map(from_text, first)) if header else None)


def columns_of(rows: Sequence[Row], width: int) -> list[Values]:
    """The values in each column, from the rows that have this width."""
    whole = [row for row in rows if len(row) == width]
    return [list(map(parse, cells)) for cells in zip(*whole, strict=True)] or [[]] * width


def distinct_values(values: Values) -> set[State]:
    """The values that a column shows."""
    return {value for value in set(values) if value is not None}


def identifies_rows(values: Values, *, first: bool) -> bool:
    """Whether a column's values, unlike a site's, tell its rows apart."""
    distinct = distinct_values(values)
    if any(isinstance(value, str) for value in distinct):
        if all(map(is_plain, distinct)):
            return False
        unique = len(distinct) == len(values) >= (5 if first else 10)
        return unique or len(distinct) > max(20, len(values) / 2)
    numbers = [value for value in values if isinstance(value, int)]
    if not len(distinct) == len(numbers) == len(values):
        return False
    if is_sorted(numbers):
        return len(numbers) >= (6 if first else 10)
    return first and len(numbers) >= 10


def is_sorted(values: Values) -> bool:
    """Whether the values are whole numbers that only rise or only fall."""
    numbers = [value for value in values if isinstance(value, int)]
    return list(values) in (sorted(numbers), sorted(numbers, reverse=True))


def _with_descriptions(rows: list[Row], width: int) -> Layout | None:
    """The layout of a table whose row of names has others under it, before the data."""
    # Row names need no name, nor does the column that a separator at each line's end makes.
    named = slice(1, width if any(row[-1].strip() for row in rows) else width - 1)

    def are_names(row: Row) -> bool:
        return len(set(row)) == len(row) == width and all(map(str.strip, row[named]))

    top = next(k for k, row in enumerate(rows) if len(row) == width)
    while top < len(rows) - 1 and not are_names(rows[top]):
        if not _is_title(rows[top:], width):
            return None
        top += 1
    columns = columns_of(rows[top + 1 + MOST_DESCRIPTIONS :], width)
    if width < 2 or len(columns[0]) < FEWEST_TELLING:
        return None
    start = top
    while start <= top + MOST_DESCRIPTIONS and _describes(rows[start], columns):
        start += 1
    if start < top + 2:
        return None
    # Some programs put the questions, or a title, above the names.
    headers = filter(are_names, rows[top:start])
    names = min(headers, key=lambda row: sum(len(re.findall(r"[^\w.]", c.strip())) for c in row))
    return Layout(start, width, list(map(from_text, names)), start - 1 - rows.index(names))


def _describes(row: Row, columns: Sequence[Values]) -> bool:
    """Whether a row has words that no answer has, above most columns of answers."""
    if len(row) != len(columns):
        return False
    sites, seen = _answers(columns)
    cells = {k: value for k in sites if (value := parse(row[k])) is not None}
    new = {k: v for k, v in cells.items() if not is_plain(v) and fold(v) not in seen}
    # One word all along a row, such as "refused", may be an answer, but a range is none.
    telling = len(set(new.values())) > 1 or any(not str(v)[0].isalpha() for v in new.values())
    return telling and len(new) == len(cells) and 2 * len(new) >= len(sites)


def _answers(columns: Sequence[Values]) -> tuple[list[int], set[State]]:
    """The columns that hold answers rather than IDs, and all the answers that they show."""
    sites = [k for k, column in enumerate(columns) if not identifies_rows(column, first=k == 0)]
    return sites, {fold(value) for k in sites for value in distinct_values(columns[k])}


def _as_header(row: Row, width: int) -> Row:
    """A row as names: NumPy starts them with '#', and R writes none above the row names."""
    if row[0].strip() == "#" and len(row) > width:
        row = row[1:]
    elif row[0].startswith("# "):
        row = [row[0][2:], *row[1:]]
    short = len(row) == width - 1 and not all(is_plain(parse(cell)) for cell in row)
    return ["", *row] if short else row


def _is_title(rows: list[Row], width: int) -> bool:
    row, *rest = rows
    words = [value for value in map(parse, row) if value is not None and not is_plain(value)]
    if not words:
        return False
    columns = columns_of(rest, width)
    known = set(map(fold, set().union(*map(distinct_values, columns))))
    if all(fold(word) in known for word in words) and row not in rest:
        return False
    filled = sum(bool(cell.strip()) for cell in row)
    names = _as_header(rest[0], width)
    if (
        len(rest) > 1
        and len(set(names)) == len(names)
        and _is_header(names, rest[1:], strict=False)
    ):
        as_wide = filled == len(row) == width
        return not as_wide or not any(is_plain(parse(name)) for name in names if name)
    row_names = identifies_rows(columns[0], first=True) or len(set(columns[0])) == len(rest)
    if len(row) == width:
        return filled == 1 < width and not row_names and row not in rest
    if len(_as_header(row, width)) == width:
        return len(row) < width and (not row_names or filled == 1 < width - 1)
    if "".join(row).isalpha() and len("".join(row)) == len(row):  # A word above undelimited bits.
        return not any(isinstance(value, str) for value in known)
    # A header of the wrong width is an error to report, but prose has spaces or is short.
    return filled <= 2 or row[0].startswith("#") or any(" " in cell.strip() for cell in row)


def _is_header(row: Row, body: Sequence[Row], *, strict: bool) -> bool:
    """Whether a row holds names. If that is unclear, ``strict`` asks and never guesses."""
    values = list(map(parse, row))
    if not body:
        return len(set(values)) == len(values) and not all(map(is_plain, values))
    columns = columns_of(body, len(row))
    if not columns[0]:
        return not any(map(is_plain, values[1:]))
    if len(row) > 2 and _names_nodes(values, columns[0], len(body)):
        return True
    sites, seen = _answers(columns)
    if not sites:
        return not all(map(is_plain, values))
    seen.update(*(usual_pair([value]) or () for value in seen if isinstance(value, str)))
    new = [k for k in sites if (value := values[k]) is not None and fold(value) not in seen]
    over_plain = [k for k in new if _is_name_over(values[k], columns[k])]
    named = [k for k in sites if values[k] is not None]
    plain = [k for k in named if all(map(is_plain, set(columns[k])))]
    if 2 * len(over_plain) > len(plain) and 2 * len(new) > len(named):
        return True
    if len({values[k] for k in named}) < len(named):
        return False
    # In a short table, or one with many labels, a row of data can be all new too.
    telling = len(body) >= FEWEST_TELLING and all(
        2 * len(set(columns[k])) <= len(body) for k in new
    )
    numbers = values if isinstance(values[0], int) else values[1:]
    if _counts_up(numbers):
        indexed = numbers is not values and (bool(new) or 0 not in sites)
        if indexed or len(new) >= 3 or (new and telling):
            return True
        if len(numbers) < 3 and (row in body or len(body) < FEWEST_TELLING or len(seen) <= 2):
            return False
    elif 2 * len(new) <= len(named):
        # Items keep their numbers when some are dropped, and answers seldom rise all the way.
        if len(row) < 4 or not _rises(row) or 20 * sum(map(_rises, body)) > len(body):
            return False
    elif all(map(is_plain, values)):
        return telling and len(new) == len(named) > 1 and not _has_fraction(values)
    elif telling:
        return True
    if strict:
        raise ValueError(
            f"the first row ({show(row)}) could be names or data; give header=True or header=False"
        )
    return False


def _has_fraction(values: Values) -> bool:
    return any(isinstance(value, float) for value in values)


def _is_name_over(value: State | None, column: Values) -> bool:
    """Text above numbers, a number above text, or an unusual word above yes and no."""
    present = distinct_values(column)
    if not isinstance(value, str):
        return bool(present - WEAK_MARKS) and all(isinstance(v, str) for v in present)
    if not all(map(is_plain, present)):
        return False
    return not is_plain(value) or (bool(present) and not any(isinstance(v, str) for v in present))


def _rises(row: Row) -> bool:
    numbers = [value for value in map(parse, row) if isinstance(value, int)]
    return len(numbers) == len(row) and all(first < second for first, second in pairwise(numbers))


def _counts_up(values: Values) -> bool:
    numbers = [value for value in values if isinstance(value, int)]
    steps = all(second == first + 1 for first, second in pairwise(numbers))
    return len(numbers) == len(values) > 1 and numbers[0] in (0, 1) and steps


def _names_nodes(values: Values, first_column: Values, n_rows: int) -> bool:
    """Whether the first row and the first column hold the same names, as around a matrix."""
    nodes = set(values[1:])
    distinct = len(nodes) == len(values) - 1 and len(set(first_column)) == n_rows
    return (
        distinct
        and n_rows >= min(len(nodes), FEWEST_TELLING)
        and set(first_column) <= nodes
        and (len(nodes) > 2 or not is_plain(values[1]))
    )
