"""Tables with a line for each pattern, and a column that says how often it was seen."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchstein.data.states import plain, usual_pair

#: The column in which dimod counts equal reads, and the others that it writes beside the sites.
OCCURRENCES = "num_occurrences"
ABOUT_READS = ("energy", "chain_break_fraction")
#: What R, pandas and people call such a column.
COUNT_NAMES = re.compile(r"n|counts?|freq|frequency", re.I)


def is_item(column: Sequence[Any], others: Sequence[Sequence[Any]]) -> bool:
    """Whether a column is binary, or on the scale of the others, whatever it is called."""
    values = {value for value in column if value is not None}
    showing = Counter(value for other in others for value in values.intersection(other))
    binary = len(column) > 2 and len(values) == 2 and usual_pair(values)
    return bool(binary) or all(showing[value] >= max(1, len(others) // 10) for value in values)


def is_tabulated(column: Sequence[Any], others: Sequence[Sequence[Any]]) -> bool:
    """Whether a column can be the counts of the others, which then hold no row twice.

    A few cells that are no counts do not make it a site, so that they are reported.
    """
    n_whole = sum(isinstance(value, int) and value >= 0 for value in column)
    return 2 * n_whole > len(column) == len(set(zip(*others, strict=True)))


def may_be_cases(column: Sequence[Any], others: Sequence[Sequence[Any]]) -> bool:
    """Whether the rows may be distinct by chance. Patterns so long would mostly be seen once."""
    n_pairs = max(1, math.comb(len(column), 2))
    agreeing = (sum(math.comb(n, 2) for n in Counter(values).values()) for values in others)
    mostly_once = 0 not in column and 2 * column.count(1) >= len(column)
    return n_pairs * math.prod(n / n_pairs for n in agreeing) < 1 / 4 and not mostly_once


def without_counts(frame: Any, sites: Sequence[str]) -> tuple[Any, np.ndarray | None]:
    """A DataFrame less its column of counts, and that column, unless it is one of ``sites``."""
    if OCCURRENCES in frame.columns:
        others = frame.drop(columns=[OCCURRENCES, *ABOUT_READS], errors="ignore")
        return others, frame[OCCURRENCES].to_numpy()
    if len(sites) != frame.shape[1] and frame.columns.is_unique:
        for name in frame.columns:
            if COUNT_NAMES.fullmatch(str(name)) and name not in sites and _counts(frame, name):
                return frame.drop(columns=name), frame[name].to_numpy()
    return frame, None


def _counts(frame: Any, name: str) -> bool:
    columns = {key: list(map(plain, values)) for key, values in frame.head(1000).items()}
    column, n_rows = columns.pop(name), min(len(frame), 1000)
    # A column of the rows' names would make any rows distinct.
    others = [v for v in columns.values() if len(set(v)) < n_rows] or list(columns.values())
    if is_item(column, others):
        return False
    tabulated = is_tabulated(column, others)
    # Some of the columns of one of R's tables hold each row several times.
    if may_be_cases(column, others) if tabulated else name == "Freq":
        raise ValueError(
            f"column {name!r} may say how often each row was seen. If so, leave it out of the "
            "table and give it as counts=; if not, leave it out or give it another name"
        )
    return tabulated
