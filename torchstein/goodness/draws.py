"""What every null returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from torchstein.goodness.combination import Scored
from torchstein.goodness.rows import Rows
from torchstein.model import Model

NOTHING_LEFT = "a fit of the family absorbs every probe, so none of them can fail"


@dataclass(frozen=True)
class Draws:
    """The statistic of the data, and of data sets for which the hypothesis holds.

    Attributes:
        model: The model at which the data was measured: the given one, or the family's fit.
        rows: The rows that were measured, complete, and with their tally if one was made.
        statistics: (1 + draws,), with the data's first. A test that was not run has no draws.
        scored: The families of probes behind the statistic, if it is the portfolio's.
        obstacle: Why the draws cannot show that the rows fit, if that is so.
    """

    model: Model
    rows: Rows
    statistics: np.ndarray = field(default_factory=lambda: np.zeros(1))
    scored: Sequence[Scored] = ()
    obstacle: str | None = None
