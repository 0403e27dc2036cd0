"""The rows for 80% power, by an adaptive search.

Power is modelled as Φ(z_0.05 + (z_0.8 − z_0.05)(rows / needed)^γ). Each trial uses fresh data of
the size that the posterior now expects to give 80%, so the shape of the curve hardly matters.
"""

import zlib
from collections.abc import Callable
from itertools import count, cycle
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr, ndtri
from scipy.stats import binom
from torch import Generator

from experiments.power.contestants import CONTESTANTS
from experiments.power.problems import Instance, instance

GRID = np.geomspace(2, 51_200, 700)
EXPONENTS = np.linspace(0.4, 1.2, 5)[:, None]
SCREENING_TRIALS, FEWEST_TRIALS = 15, 10

Problem = Callable[[], Instance]


class Needed(NamedTuple):
    """The posterior median and 90% interval. A median beyond the search is only a bound."""

    rows: float
    low: float
    high: float
    trials: int


def quantiles(log_posterior: np.ndarray, levels: list[float]) -> np.ndarray:
    weights = np.exp(log_posterior - log_posterior.max()).sum(0)
    return GRID[np.searchsorted(weights.cumsum() / weights.sum(), levels)]


def trials(problem: Problem, contestant: str, n_instances: int) -> Callable[[int], np.ndarray]:
    """A function from a number of rows to whether each variant rejects fresh data of that size."""
    generator = Generator().manual_seed(zlib.crc32(f"{problem.__name__} {contestant}".encode()))
    cases = cycle([instance(problem, number) for number in range(n_instances)])

    def rejects(n_rows: int) -> np.ndarray:
        case = next(cases)
        pvalues = CONTESTANTS[contestant](case, case.draw(n_rows, generator), generator)
        return np.array(pvalues) <= 0.05

    return rejects


def rows_needed(
    rejects: Callable[[int], np.ndarray], n_trials: int, rows: int, most: int
) -> Needed:
    """Search from ``rows`` up to ``most``. Where a contestant has variants, the better counts."""
    posteriors = np.zeros((1, len(EXPONENTS), len(GRID)))
    for trial in count(1):
        score = ndtri(0.05) + (ndtri(0.8) - ndtri(0.05)) * (rows / GRID) ** EXPONENTS
        # A small lapse rate keeps one failure at many rows from deciding everything.
        failure = np.log(0.002 + 0.998 * np.exp(log_ndtr(-score)))
        posteriors = posteriors + [log_ndtr(score) if hit else failure for hit in rejects(rows)]
        median, low, high = min(tuple(quantiles(p, [0.5, 0.05, 0.95])) for p in posteriors)
        if trial == n_trials or (rows == most and low > most and trial >= FEWEST_TRIALS):
            break
        rows = int(np.clip(np.clip(median, rows / 1.5, 1.5 * rows), 2, most))
    return Needed(float(median), float(low), float(high), trial)


def is_behind(rejects: Callable[[int], np.ndarray], n_rows: int) -> bool:
    """Whether so few trials reject that the power at ``n_rows`` is clearly under 80%."""
    hits = 0
    for trial in range(1, SCREENING_TRIALS + 1):
        hits = hits + rejects(n_rows)
        if binom.cdf(np.max(hits), trial, 0.8) < 0.02:
            return True
        if np.max(hits) >= 0.6 * SCREENING_TRIALS:
            break
    return False
