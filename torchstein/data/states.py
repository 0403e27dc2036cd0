"""The values that sites take: finding them in a table, and matching them to a model's."""

import re
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any
from unicodedata import normalize

from torchstein._support.limits import MAX_STATES, check_states

State = bool | int | float | str
States = tuple[State, ...]

LABEL_PAIRS: tuple[States, ...] = (
    ("no", "yes"),
    ("n", "y"),
    ("false", "true"),
    ("f", "t"),
    ("off", "on"),
    ("absent", "present"),
    ("nay", "yea"),
)
GAP = "-"
_NUMBER_PAIRS: tuple[States, ...] = ((0, 1), (-1, 1))
_INITIALS = ((("no", "yes"), "ny"), (("false", "true"), "ft"))
_NUMERAL = re.compile(r"[+-]?(0|[1-9][0-9]{0,14})(\.0|\.[0-9]*[1-9])?")
# What str() and the csv module make of a missing number.
_NO_NUMERAL = ("", "nan", "<NA>")


def plain(value: Any) -> State:
    """A value as a built-in type, with whole floats as ints."""
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, bool | int | float) else str(value)


def fold(value: State) -> State:
    """A label without its padding and letter case, and with one spelling of each accent."""
    return normalize("NFKC", value).strip().casefold() if isinstance(value, str) else value


def as_numbers(values: States) -> Sequence[State | None]:
    """A column's values as numbers, if they all spell one. A code such as "007" does not.

    >>> as_numbers(("-1", "1.0", "nan")), as_numbers(("1", "a"))
    ([-1, 1, None], ('1', 'a'))
    """
    texts = [value.strip() for value in values if isinstance(value, str)]
    numerals = [text for text in texts if text not in _NO_NUMERAL]
    if not numerals or not all(map(_NUMERAL.fullmatch, numerals)):
        return values
    return [None if str(v).strip() in _NO_NUMERAL else plain(float(v)) for v in values]


def usual_pair(values: Iterable[State]) -> States | None:
    """The usual pair of opposites, low then high, that holds all of ``values``.

    >>> usual_pair(["Yes", "no "]), usual_pair([-1]), usual_pair([1, 2])
    (('no', 'yes'), (-1, 1), None)
    """
    folded = {fold(value) for value in values}
    exact = (pair for pair in _NUMBER_PAIRS + LABEL_PAIRS if folded <= set(pair))
    # A column may mix the words with their initials.
    mixed = (pair for pair, initials in _INITIALS if folded <= {*pair, *initials})
    return next(chain(exact, mixed), None)


def _side(value: State, pair: States) -> int:
    """0 for the low value of a usual pair and 1 for the high, however it is spelled."""
    return int(fold(value) in (pair[1], str(pair[1])[0]) and fold(value) != pair[0])


def is_ordered(states: States) -> bool:
    """Whether the values themselves say which is the higher. The alphabet is not an order."""
    return usual_pair(states) is not None or not any(isinstance(s, str) for s in states)


def per_site(states: Any, n_sites: int) -> tuple[States, ...]:
    """Each site's states, from a count, one list for all sites, or one of either for each site.

    >>> per_site(2, 2), per_site("ab", 1), per_site([range(3), "xy"], 2)
    (((0, 1), (0, 1)), (('a', 'b'),), ((0, 1, 2), ('x', 'y')))
    """
    states = states.tolist() if hasattr(states, "tolist") else states
    if isinstance(states, int):
        check_states(states)
        states = range(states)
    given = list(states)
    if not given or isinstance(given[0], str) or not isinstance(given[0], Iterable):
        return (_checked(given),) * n_sites
    if len(given) != n_sites:
        raise ValueError(f"states lists {len(given)} sites, but there are {n_sites}")
    checked = {key: _checked(key) for key in set(map(tuple, given))}
    return tuple(checked[tuple(site)] for site in given)


def _checked(values: Iterable[Any]) -> States:
    states = tuple(map(plain, values))
    if not states or len(set(states)) < len(states):
        raise ValueError(f"states must list distinct values, at least one, not {show(states)}")
    return states


def infer(seen: Sequence[States], names: Sequence[str]) -> tuple[States, ...]:
    """Each column's states, from the values seen in it and in the rest of the table.

    Columns share the table's values when there are two, or when most columns show them all
    or skip some, as small samples of many numbered states do.
    """
    for values, name in zip(seen, names, strict=True):
        check_discrete(values, name)
    kinds = _one_spelling(set(seen))
    everywhere = set().union(*kinds.values())
    numbers = sorted(value for value in everywhere if not isinstance(value, str))
    ranks: dict[State, int] = {value: rank for rank, value in enumerate(numbers)}
    shares = {
        values: len(own) == len(everywhere) or _skips([ranks[v] for v in own if v in ranks])
        for values, own in kinds.items()
    }
    binary = len(everywhere) <= 2 or usual_pair(everywhere)
    if binary or 2 * sum(map(shares.__getitem__, seen)) > len(seen):
        return (_in_order(everywhere),) * len(seen)
    usual = Counter(filter(None, seen)).most_common(1)[0][0]
    filled = {values: _in_order(own or kinds[usual]) for values, own in kinds.items()}
    return tuple(filled[values] for values in seen)


def _skips(ranks: Sequence[int]) -> bool:
    """Whether there is a hole among them. Two values, such as -1 and 1, may be all there are."""
    return 2 < len(ranks) <= max(ranks, default=0) - min(ranks, default=0)


def _one_spelling(kinds: set[States]) -> dict[States, set[State]]:
    """Each column's values, with labels that differ only in case or padding made one.

    Case is kept where it is all that tells a column's short labels apart, as in AA, Aa and aa.
    """
    labels = {value.strip() for values in kinds for value in values if isinstance(value, str)}
    spelling: dict[State, State] = {fold(label): label for label in sorted(labels)}
    for values in kinds:
        short = all(isinstance(value, str) and len(value) <= 2 for value in values)
        if short and len(set(map(fold, values))) == 1 < len(values) and not usual_pair(values):
            return {values: set(values) for values in kinds}
    return {values: {spelling.get(fold(value), value) for value in values} for values in kinds}


def _in_order(values: set[State]) -> States:
    if values and all(isinstance(value, bool) for value in values):
        return (False, True)
    if pair := usual_pair(values):
        spelling = {fold(value): value for value in sorted(values, key=str)}
        return tuple(spelling.get(state, state) for state in pair)
    return tuple(sorted(values, key=lambda value: (isinstance(value, str), fold(value), value)))


def check_discrete(values: Sequence[State], name: str, *, most_numbers: float = MAX_STATES) -> None:
    """Refuse a column of measurements. A few fractions, such as half points, are states."""
    fractions = [value for value in values if isinstance(value, float)]
    if any(abs(value) == float("inf") for value in fractions):
        raise ValueError(f"column {name!r} holds an infinite value")
    numbers = sum(not isinstance(value, str) for value in values)
    many = len(fractions) > 10 or most_numbers < numbers <= MAX_STATES
    if many or any(not (4 * value).is_integer() for value in fractions):
        raise ValueError(
            f"column {name!r} looks continuous, with values {show(values)}; "
            "bin it, leave it out, or list its values with states="
        )
    if len(values) > MAX_STATES:
        raise ValueError(
            f"column {name!r} has {len(values):,} different values, "
            f"more than the limit of {MAX_STATES} states; bin it or leave it out"
        )


def positions(values: States, states: States) -> list[int | None]:
    """Where each of a column's values lies among ``states``, or None where it does not.

    Any usual pair stands for any other, so that 0/1, -1/+1 and no/yes are alike.

    >>> positions((0, 1), (-1, 1)), positions(("B", "z"), ("a", "b"))
    ([0, 1], [1, None])
    """
    index = _index(states)
    found = [index.get(value, index.get(fold(value))) for value in values]
    theirs, ours = usual_pair(values), usual_pair(states)
    if None in found and len(states) == 2 and theirs and ours:
        return [index[ours[_side(value, theirs)]] for value in values]
    return found


@lru_cache(maxsize=8)
def _index(states: States) -> dict[State, int]:
    """The position of each spelling of a state. All sites may share one large vocabulary."""
    # A float32 table holds a fraction such as 0.1 only as its nearest neighbour.
    index: dict[State, int] = {
        array("f", [state])[0] if isinstance(state, float) else fold(state): k
        for k, state in enumerate(states)
    }
    return index | {state: k for k, state in enumerate(states)}


def show(values: Sequence[Any], most: int = 6) -> str:
    """A short list of values, for a message."""
    return ", ".join(map(repr, values[:most])) + (", …" if len(values) > most else "")


def show_ends(values: Sequence[Any], each: int = 3) -> str:
    """The first and last values, which is where a table's stray columns lie."""
    if len(values) <= 2 * each:
        return show(values, 2 * each)
    return f"{show(values, each)}, {show(values[-each:], each)}"
