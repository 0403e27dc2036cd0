"""A search among the sets of binary sites that are too many for the bootstrap to hold.

The first rows nominate a few sets whose parity differs from their copies'. Those are counted on
all rows, and Chernoff's bound, times the number of sets searched, gives each a p-value.
"""

import copy
import math
from dataclasses import replace
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from torchstein import _compiled
from torchstein._support.limits import rows_per_piece
from torchstein.goodness.tails.outliers import LEVEL_SHARE
from torchstein.probes import terms
from torchstein.probes.products import kind_of
from torchstein.results.types import LEVEL, Finding

MOST_NOMINEES = 16
#: Fewer rows than this cannot give a significant parity.
FEWEST_ROWS = 40
#: A set is nominated this many standard deviations from this many copies.
NOMINATED, N_COPIES = 4.5, 7
MOST_PAIRS = 2**26


class Parity(NamedTuple):
    """A set of sites, and how often an odd number of them are in the upper state."""

    pvalue: float
    sites: tuple[int, ...]
    score: float
    observed: float
    expected: float


def searched_orders(n_sites: int) -> range:
    """The sizes of set that the portfolio does not cover in full, as far as cost allows.

    >>> searched_orders(10), searched_orders(20), searched_orders(100), searched_orders(5000)
    (range(11, 11), range(6, 9), range(3, 4), range(2, 3))
    """
    first = terms.widest_order(n_sites) + 1
    if first == 2:
        return range(2, 3 if math.comb(n_sites, 2) <= MOST_PAIRS else 2)
    stop, left = first, max(2**18, 100 * math.comb(n_sites, 2))
    while stop <= n_sites and (left := left - math.comb(n_sites, stop)) >= 0:
        stop += 1
    return range(first, stop)


class Parities:
    """For each nominated set: the rows in which k versions are odd, and the data's odd rows."""

    def __init__(self) -> None:
        self.n_searched: int | None = None
        #: (versions + 1, 2): rows by their number of odd versions, and by the data's own parity.
        self.counts: dict[tuple[int, ...], Tensor] = {}

    def update(self, codes: Tensor) -> None:
        """Count (versions, rows, sites) binary codes. The first to arrive nominate the sets."""
        n_versions, n_rows, n_sites = codes.shape
        if self.n_searched is None:
            orders = searched_orders(n_sites) if n_rows >= FEWEST_ROWS else range(0)
            self.n_searched = sum(math.comb(n_sites, order) for order in orders)
            empty = torch.zeros(n_versions + 1, 2, dtype=torch.long, device=codes.device)
            self.counts = dict.fromkeys(_nominate(codes[: 1 + N_COPIES], orders), empty)
        for sites, counts in self.counts.items():
            odd = codes[:, :, sites].sum(2, dtype=torch.int8) % 2
            cells = 2 * odd.sum(0) + odd[0]
            self.counts[sites] = counts + cells.bincount(minlength=counts.numel()).view(-1, 2)

    def merge(self, other: Self) -> None:
        """Add the rows of ``other``. Only sets that both have counted in full are kept."""
        if self.n_searched is None:
            self.n_searched, self.counts = other.n_searched, dict(other.counts)
        elif other.n_searched is not None:
            both = self.counts.keys() & other.counts.keys()
            self.counts = {sites: self.counts[sites] + other.counts[sites] for sites in both}

    def found(self) -> list[Parity]:
        """The sets with their p-values, allowing for ``LEVEL_SHARE``, strongest first."""
        found = [self._judge(sites, counts.cpu().numpy()) for sites, counts in self.counts.items()]
        return sorted(found, key=lambda parity: (-abs(parity.score), parity.sites))

    def findings(self) -> list[Finding]:
        """The significant sets. One that is a site away from a stronger one is its echo."""
        found: list[Finding] = []
        for parity in self.found():
            sites, sign = parity.sites, (-1) ** len(parity.sites)
            if parity.pvalue > LEVEL or any(len({*sites} ^ {*f.sites}) <= 2 for f in found):
                continue
            observed, expected = (
                sign * (1 - 2 * float(odd)) for odd in (parity.observed, parity.expected)
            )
            finding = Finding(
                kind=kind_of(sites),
                sites=sites,
                names=(),
                pvalue=parity.pvalue,
                direction=1 if observed > expected else -1,
                score=-sign * parity.score,
                description="mean product of the sites as spins of ±1",
                observed=observed,
                expected=expected,
            )
            found.append(finding)
        return found

    def on_host(self) -> Self:
        """The same counts on the CPU, for sending to another rank."""
        twin = copy.copy(self)
        twin.counts = {sites: counts.cpu() for sites, counts in self.counts.items()}
        return twin

    def _judge(self, sites: tuple[int, ...], counts: np.ndarray) -> Parity:
        """Given a row's versions, the data is odd with chance k / versions, row by row."""
        rows, odd = counts.sum(1), counts[:, 1].sum()
        chances = np.linspace(0, 1, len(rows))
        tilts = np.geomspace(0.01, 20, 100) * (1 if odd >= rows @ chances else -1)
        generating = np.log1p(np.expm1(tilts)[:, None] * chances) @ rows
        evidence = max(0.0, float((tilts * odd - generating).max()))
        pvalue = math.exp(min(0, math.log(2 * (self.n_searched or 1) / LEVEL_SHARE) - evidence))
        n_versions = len(rows) - 1
        copies = (n_versions * (rows @ chances) - odd) / (n_versions - 1)
        score = math.copysign(math.sqrt(2 * evidence), tilts[0])
        return Parity(pvalue, sites, score, odd / rows.sum(), copies / rows.sum())


def with_mean(finding: Finding, codes: Tensor) -> Finding:
    """A finding of ``Parities``, with the mean that these rows of the model give."""
    return replace(finding, expected=float((2.0 * codes[:, finding.sites] - 1).prod(1).mean()))


def _nominate(codes: Tensor, orders: range) -> list[tuple[int, ...]]:
    from_codes = compiled_scores if _compiled.serves(codes) else general_scores
    nominees: list[tuple[float, tuple[int, ...]]] = []
    for order in orders:
        stems = _stems(codes.shape[2], order - 1).to(codes.device)
        scores, last = from_codes(codes, stems)
        if len(high := (scores > NOMINATED).nonzero()[:, 0]):
            best = high[scores[high].topk(min(MOST_NOMINEES, len(high))).indices]
            sets = torch.cat([stems[best], last[best, None]], 1)
            nominees += zip(scores[best].tolist(), map(tuple, sets.tolist()), strict=True)
    return [sites for _, sites in sorted(nominees, reverse=True)[:MOST_NOMINEES]]


@lru_cache(maxsize=12)
def _stems(n_sites: int, order: int) -> Tensor:
    """Every sorted set of ``order`` sites that a later site can extend."""
    return torch.from_numpy(np.array(list(combinations(range(n_sites - 1), order))))


def general_scores(codes: Tensor, stems: Tensor) -> tuple[Tensor, Tensor]:
    """For each stem, the best score of a later site that extends it, and that site.

    The score is a sign test on the rows where the data's parity and a copy's differ.
    """
    spins = (1 - 2 * codes.float()).mT
    agreements, n_copies = spins[0] * spins[1:], len(codes) - 1
    sites, best = torch.arange(codes.shape[2], device=codes.device), []
    for tile in stems.split(4 * rows_per_piece(len(codes) * codes.shape[1] * stems.shape[1])):
        sums = spins[:, tile].prod(2) @ spins.mT
        differing = (codes.shape[1] - agreements[:, tile].prod(2) @ agreements.mT).sum(0) / 2
        excess = (sums.sum(0) - len(codes) * sums[0]).abs() / 2
        scores = excess / (differing * (n_copies + 1) / 2 + 1).sqrt()
        best.append(scores.masked_fill(sites <= tile[:, -1:], 0).max(1))
    return torch.cat([b.values for b in best]), torch.cat([b.indices for b in best])


def compiled_scores(codes: Tensor, stems: Tensor) -> tuple[Tensor, Tensor]:
    """``general_scores`` on the CPU. It passes over sets that a first copy shows to be ordinary."""
    from torchstein._compiled.parities import best_extensions

    return best_extensions(codes, stems)
