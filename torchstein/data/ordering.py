"""Rows that look dependent only because they were sorted, or written out from a table of counts."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchstein.data.fingerprints import row_hashes

#: A short, slow chain is also in order under some ranking of the columns, but needs nearly a key
#: for each change of row.
CHANGES_PER_KEY = 4
#: A chain over so few patterns would have come back to one about this often.
MISSED_RETURNS = 5
MOST_PARTIAL_KEYS = 3
#: Rows within strata must change this often to show whether they depend on each other.
FEWEST_CHANGES = 20


def is_sorted(codes: Tensor) -> bool:
    """Whether the rows are in lexicographic order, or list each pattern in a single run."""
    starts = torch.cat([codes.new_ones(1, dtype=torch.bool), (codes[1:] != codes[:-1]).any(1)])
    runs = codes[starts]
    if len(runs) < 2 or len(row_hashes(runs).unique()) < len(runs):
        return False
    steps = (runs[1:] - runs[:-1]).sign()
    return _in_column_order(steps) or _is_table(codes, len(runs)) or _in_any_order(steps)


def strata(codes: Tensor) -> Iterator[Tensor]:
    """For rows sorted by a few columns or by their total: each row's stratum, by 1, 2, … keys."""
    totals = codes.clamp(min=0).sum(1, keepdim=True)
    steps = torch.cat([(codes[1:] - codes[:-1]).sign(), totals.diff(dim=0).sign().to(codes)], 1)
    changed = steps.any(1)
    for _, tied in zip(range(MOST_PARTIAL_KEYS), _ties(steps), strict=False):
        if (tied & changed).sum() >= max(FEWEST_CHANGES, int(changed.sum()) // 4):
            yield torch.cat([tied.new_zeros(1), ~tied]).cumsum(0)


def _in_column_order(steps: Tensor) -> bool:
    """Whether the first column to change always moves one way, read from the left or the right."""
    for ordered in (steps, steps.flip(1)):
        first = ordered.gather(1, ordered.abs().argmax(1, keepdim=True))
        # With few changes, wide rows fall into order by chance.
        if (first == first[0]).all() and len(steps) >= min(10, steps.shape[1]):
            return True
    return False


def _in_any_order(steps: Tensor) -> bool:
    keys = zip(range(len(steps) // CHANGES_PER_KEY), _ties(steps), strict=False)
    return any(not tied.any() for _, tied in keys)


def _is_table(codes: Tensor, n_runs: int) -> bool:
    states = codes.unique()
    shares = torch.stack([(codes == state).sum(0) for state in states]) / len(codes)
    if math.log(n_runs) > float(shares.count_nonzero(0).log().sum()) - 1e-3 and n_runs > 2:
        return True
    return float(shares.square().sum(0).prod()) * n_runs * (n_runs - 1) / 2 >= MISSED_RETURNS


def _ties(steps: Tensor) -> Iterator[Tensor]:
    """The neighbours still tied after each key: the column in order that breaks most ties."""
    tied = steps.new_ones(len(steps), dtype=torch.bool)
    while len(left := steps[tied]):
        in_order = (left.amin(0) >= 0) | (left.amax(0) <= 0)
        broken, key = (left.count_nonzero(0) * in_order).max(0)
        if not broken:
            return
        tied = tied & (steps[:, key] == 0)
        yield tied
