"""Probes of a whole row: its log-density, its population count, and a family's own summaries."""

import torch
from torch import Tensor

from torchstein.data.states import is_ordered
from torchstein.model import Model
from torchstein.probes.base import Batch, Label, RowProbes, Shares

#: A row is unusual when its log-density is this many standard deviations from its copies'.
UNUSUAL = 2.5


def finite_density(batch: Batch) -> Tensor:
    """(versions, rows) log-densities, and zeros for a row that has a version without one."""
    if "finite" not in batch.memo:
        density = batch.log_density
        batch.memo["finite"] = density.where(density.sum(0).isfinite(), 0)
    return batch.memo["finite"]


class Scale(RowProbes):
    """T = log μ(x), which is the score for a wrong temperature."""

    name = "scale"

    def __init__(self, shares: Shares) -> None:
        self.shares = shares
        self.floor = 1e-4

    def values(self, batch: Batch) -> Tensor:
        return finite_density(batch)[..., None]

    def label(self, index: int) -> Label:
        return Label("scale", "log-density of the rows, up to a constant")


class UnusualRows(RowProbes):
    """How widely the rows' log-densities spread, and how far the most unusual ones lie."""

    name = "row"

    def __init__(self, shares: Shares, spread: float) -> None:
        self.shares, self.spread = shares, spread
        self.floor = 0.01

    def values(self, batch: Batch) -> Tensor:
        density = finite_density(batch)
        distance = (density - density.mean(0)).abs() / self.spread
        return torch.stack([distance.square(), (distance - UNUSUAL).relu().clamp(max=3)], 2)

    def label(self, index: int) -> Label:
        measures = ("spread of the rows' log-densities", "excess of unusual rows")
        return Label("row", measures[index])


class Counts:
    """Population counts: the sum of ordered states, and the number of sites in each state."""

    def __init__(self, model: Model, pilot: Tensor) -> None:
        kinds = set(model.states)
        binary = model.n_states <= 2
        self.summed = binary or all(map(is_ordered, kinds))
        self.states = model.states[0] if len(kinds) == 1 and not binary else ()
        self.names = ["population count" if binary else "sum of the states' ranks"] * self.summed
        self.names += [f"count of state {state}" for state in self.states]
        self.top = sum(model.cardinalities) - model.n_sites
        if self.names:
            counts = self.of(pilot)
            self.centre, self.spread = counts.mean(0), counts.std(0, correction=0).clamp(min=0.5)
            #: The slope of the squared count on the count, which is large where ones are rare.
            self.lean = (counts - self.centre).pow(3).mean(0) / self.spread.square()

    def of(self, codes: Tensor) -> Tensor:
        """(..., counts) from (..., sites) codes."""
        # A narrow type makes the sum many times faster.
        narrow = torch.int16 if self.top < 2**15 else torch.int64
        parts = [codes] * self.summed + [codes == k for k in range(len(self.states))]
        return torch.stack([part.sum(-1, dtype=narrow) for part in parts], -1).float()

    def shared(self, batch: Batch) -> Tensor:
        """The counts of a batch, found once."""
        if self not in batch.memo:
            batch.memo[self] = self.of(batch.codes)
        return batch.memo[self]


class Population(RowProbes):
    """T = the population count, which finds a shared drive or a mode that the data lack."""

    name = "population"

    def __init__(self, shares: Shares, counts: Counts) -> None:
        self.shares, self.counts = shares, counts
        self.floor = 0.25

    def values(self, batch: Batch) -> Tensor:
        return self.counts.shared(batch)

    def label(self, index: int) -> Label:
        return Label("population", self.counts.names[index])


class Synchrony(Population):
    """T = the square of the centred population count, less what the count itself predicts."""

    name = "synchrony"

    def values(self, batch: Batch) -> Tensor:
        centred = self.counts.shared(batch) - self.counts.centre
        return centred * (centred - self.counts.lean)

    def label(self, index: int) -> Label:
        name = self.counts.names[index]
        return Label("population", f"variance of the {name}, allowing for its mean")


class CountShape(Population):
    """The skewness and tails of the population count, and how often it is at either end."""

    name = "shape"

    def values(self, batch: Batch) -> Tensor:
        count = self.counts.shared(batch)[..., 0]
        score = ((count - self.counts.centre[0]) / self.counts.spread[0]).clamp(-5, 5)
        square = score.square()
        shapes = [score * (square - 3), square * (square - 6) + 3]
        return torch.stack([*shapes, count == 0, count == self.counts.top], 2)

    def label(self, index: int) -> Label:
        measures = (
            f"skew (third Hermite moment) of the {self.counts.names[0]}",
            f"tail weight (fourth Hermite moment) of the {self.counts.names[0]}",
            "share of rows with every site in its lowest state",
            "share of rows with every site in its highest state",
        )
        return Label("population", measures[index])


class Summaries(RowProbes):
    """One kind of a family's own ``Model.summaries``."""

    def __init__(self, shares: Shares, model: Model, kind: str, pilot: Tensor) -> None:
        self.shares, self.model, self.name = shares, model, kind
        whole = (pilot == pilot.round()).all(0)
        self.floor = whole.float() + 1e-10 * pilot.float().square().mean(0)

    def values(self, batch: Batch) -> Tensor:
        return batch.versions.summaries[self.name]

    def label(self, index: int) -> Label:
        return Label(self.name, self.model.summary_name(self.name, index))
