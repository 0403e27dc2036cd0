"""The test that may be read at any time. Its p-value needs no draws, but its findings do."""

from dataclasses import replace

import numpy as np
from torch import Generator

from torchstein.goodness.draws import Draws
from torchstein.goodness.nulls import versions
from torchstein.goodness.plan import Plan
from torchstein.goodness.rows import MOST_EVIDENCE


def draw(plan: Plan, generator: Generator) -> Draws:
    """The evidence of the bets, and the exact bootstrap's scores for the same rows."""
    assert plan.rows.evidence
    statistics = np.array([min(plan.rows.evidence.log, MOST_EVIDENCE)])
    return replace(versions.draw(plan, generator), statistics=statistics)
