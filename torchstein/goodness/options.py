"""What the user asks of a test, checked once."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from torchstein._support.checks import check_count
from torchstein._support.ranks import ALONE, Ranks
from torchstein.data.units import checked_independent
from torchstein.goodness.statistic import Statistic, as_statistic
from torchstein.model import Model, has_joint

N_RESAMPLES = 999
MOST_RESAMPLES = 10**6


@dataclass(frozen=True)
class Options:
    """The options of ``gof_test`` of the same names, and the processes that take part."""

    refit: bool | Literal["graph"] | Callable[[Any], Model] | None = None
    n_resamples: int | None = None
    independent: bool | None = None
    statistic: Statistic | None = None
    ranks: Ranks = ALONE
    tolerance: float | None = None

    @classmethod
    def checked(
        cls,
        model: Model,
        *,
        refit: Any,
        n_resamples: Any,
        independent: Any,
        statistic: Any = None,
        ranks: Ranks = ALONE,
        tolerance: Any = None,
    ) -> Self:
        """The options, or a ``ValueError`` that names the wrong one."""
        refit = bool(refit) if isinstance(refit, np.bool_) else refit
        is_function = callable(refit) and not isinstance(refit, type | Model)
        is_graph = isinstance(refit, str) and refit == "graph"
        if not (refit is None or isinstance(refit, bool) or is_function or is_graph):
            raise ValueError(
                "refit must be True, False, 'graph' or a function from data to a model, "
                f"not {refit!r}"
            )
        if n_resamples is not None:
            n_resamples = check_count(n_resamples, "n_resamples")
            if n_resamples > MOST_RESAMPLES:
                raise ValueError(
                    f"n_resamples={n_resamples:,} is more than the limit of {MOST_RESAMPLES:,}"
                )
        independent = checked_independent(independent)
        if tolerance is not None:
            tolerance = _checked_tolerance(tolerance, model)
        statistic = as_statistic(statistic, model)
        return cls(refit, n_resamples, independent, statistic, ranks, tolerance)

    @property
    def n_draws(self) -> int:
        """The number of draws, where each costs next to nothing."""
        return self.n_resamples or N_RESAMPLES


def _checked_tolerance(tolerance: Any, model: Model) -> float:
    is_number = isinstance(tolerance, numbers.Real) and not isinstance(tolerance, bool)
    if not (is_number and 0 < tolerance < math.inf):
        raise ValueError(
            f"tolerance must be a positive number of standard deviations, not {tolerance!r}"
        )
    if not (model.tabular() and has_joint(model) and model.typical() is model):
        raise ValueError(
            f"tolerance= needs one joint law for all rows of a table, which {type(model).__name__} "
            "does not have"
        )
    return float(tolerance)
