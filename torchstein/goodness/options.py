"""What the user asks of a test, checked once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from torchstein._support.checks import check_count
from torchstein._support.ranks import ALONE, Ranks
from torchstein.data.units import checked_independent
from torchstein.goodness.statistic import Statistic, as_statistic
from torchstein.model import Model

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
        return cls(refit, n_resamples, independent, as_statistic(statistic, model), ranks)

    @property
    def n_draws(self) -> int:
        """The number of draws, where each costs next to nothing."""
        return self.n_resamples or N_RESAMPLES
