"""What the text of a cell means: a number, a label, or a missing value."""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache

from torchstein.data.states import State, States, fold, plain, usual_pair

MISSING_MARKS = frozenset({"", "?", "na", "n/a", "n.a.", "nan", "null", "#n/a", "#null!", "<na>"})
# These are also labels, as in none/mild/severe or -/+, so they are missing only beside plain ones.
WEAK_MARKS = frozenset({".", "-", "--", "–", "—", "*", "none", "missing"})

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+|\d+,(\d\d?|\d{4,}))(e[+-]?\d+)?|[+-]?inf", re.I)
_FORMULA = re.compile(r"'*\s*([=+@\t\r]|-.)", re.S)


def as_text(label: str) -> str:
    """A label that a spreadsheet will not run as a formula. ``from_text`` undoes it.

    >>> as_text("=A1"), from_text(as_text("=A1"))
    ("'=A1", '=A1')
    """
    return f"'{label}" if _FORMULA.match(label) else label


def from_text(cell: str) -> str:
    """A cell without its padding, or the apostrophe that kept it from being a formula."""
    cell = cell.strip()
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


@lru_cache(maxsize=2**12)
def parse(cell: str) -> State | None:
    """The value of a cell, or None if it is marked as missing.

    >>> parse(" 1.0"), parse("0,5"), parse("Yes "), parse("NA")
    (1, 0.5, 'Yes', None)
    """
    text = from_text(cell)
    number = text.replace("−", "-")
    if len(text) < 40 and _NUMBER.fullmatch(number):
        whole = number.lstrip("+-").isdigit()
        return int(number) if whole else plain(float(number.replace(",", ".")))
    return None if text.casefold() in MISSING_MARKS else " ".join(text.split())


def is_plain(value: State | None) -> bool:
    """Whether a value is a number, a missing mark, or a word such as yes."""
    return not isinstance(value, str) or fold(value) in WEAK_MARKS or bool(usual_pair([value]))


def meanings(
    columns: Sequence[States], missing: Collection[State], declared: Collection[State]
) -> list[tuple[State | None, ...]]:
    """For the distinct cells of each column, their values, with None for the missing ones.

    Args:
        columns: The distinct cells of each column.
        missing: More marks for missing values.
        declared: Labels that the user lists as states, which are never taken for marks.
    """
    marks = {fold(value) for mark in missing if (value := parse(str(mark))) is not None}
    kept = {fold(state) for state in declared if isinstance(state, str)}

    def value_of(cell: State) -> State | None:
        if isinstance(cell, str) and fold(cell) in kept:
            return cell.strip()
        value = parse(cell) if isinstance(cell, str) else cell
        return None if value is None or fold(value) in marks else value

    parsed = {cells: tuple(map(value_of, cells)) for cells in set(columns)}
    weak = beside_words = WEAK_MARKS - kept
    for values in parsed.values():
        # Where "-" is a gap beside A and C, it is one beside N and Y too.
        if not all(map(is_plain, values)) and all(len(str(v or "")) <= 1 for v in values):
            beside_words -= set(values)
    for cells, values in parsed.items():
        if all(map(is_plain, values)):
            absent = weak if any(isinstance(v, int | float) for v in values) else beside_words
            parsed[cells] = tuple(None if v is None or fold(v) in absent else v for v in values)
    return [parsed[cells] for cells in columns]
