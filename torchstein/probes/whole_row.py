"""Probes of a whole row: its log-density, its population count, and a family's own summaries."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchstein.data.states import is_ordered
from torchstein.model import Model
from torchstein.probes.base import Batch, Label, Probes, RowProbes, Weights
from torchstein.probes.indicators import watched_states
from torchstein.probes.residuals import Residuals

#: A row is unusual when its log-density is this many standard deviations from its copies'.
UNUSUAL = 2.5
ENDS = tuple(f"share of rows with every site in its {end} state" for end in ("lowest", "highest"))


def finite_density(batch: Batch) -> Tensor:
    """(versions, rows) log-densities, and zeros for a row that has a version without one."""
    if "finite" not in batch.memo:
        density = batch.log_density
        batch.memo["finite"] = density.where(density.sum(0).isfinite(), 0)
    return batch.memo["finite"]


class Scale(RowProbes):
    """T = log μ(x), which is the score for a wrong temperature."""

    name = "scale"

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.floor = 1e-4

    def values(self, batch: Batch) -> Tensor:
        return finite_density(batch)[..., None]

    def residual(self, at: Residuals) -> Tensor:
        binary = at.model.n_states == 2
        logits = at.chances.logit(1e-7) if binary else at.chances.clamp(min=1e-30).log()
        return at.totals((at.residuals * logits).sum((2, 3))[..., None])

    def label(self, index: int) -> Label:
        return Label("scale", "log-probability of the rows, up to a constant")


class UnusualRows(RowProbes):
    """How widely the rows' log-densities spread, and how far the most unusual ones lie."""

    name, skewed = "row", True

    def __init__(self, weights: Weights, spread: float) -> None:
        self.weights, self.spread = weights, spread
        self.floor = 0.01

    def values(self, batch: Batch) -> Tensor:
        density = finite_density(batch)
        score = (density - density.mean(0)) / self.spread
        tails = [(side - UNUSUAL).clamp_(0, 3) for side in (-score, score)]
        return torch.stack([score.square(), *tails], 2)

    def residual(self, at: Residuals) -> Tensor:
        raise ValueError("a row is unusual only beside its copies, so this has no residual form")

    def left_by_fit(self, model: Model) -> Probes | None:
        return None

    def label(self, index: int) -> Label:
        measures = (
            "spread of the rows' log-densities",
            "excess of very unlikely rows",
            "excess of very likely rows",
        )
        return Label("spread", measures[index])


class Moments(NamedTuple):
    """Of the population counts: mean, spread, and the slope of the squared count on the count."""

    centre: Tensor
    spread: Tensor
    lean: Tensor

    @classmethod
    def from_powers(cls, means: Tensor) -> "Moments":
        """From the means of the counts, their squares and their cubes, side by side."""
        first, second, third = means.chunk(3, -1)
        spread = (second - first.square()).clamp(min=0.25).sqrt()
        lean = (third - 3 * first * second + 2 * first**3) / spread.square()
        return cls(first.float(), spread.float(), lean.float())


class Counts:
    """Population counts: the sum of ordered states, and the number of sites in each state."""

    def __init__(self, model: Model, pilot: Tensor) -> None:
        kinds = set(model.states)
        binary = model.n_states <= 2
        self.summed = binary or all(map(is_ordered, kinds))
        self.codes = watched_states(model, pilot).tolist() if len(kinds) == 1 and not binary else []
        self.states = tuple(model.states[0][code] for code in self.codes)
        self.names = ["population count" if binary else "total score"] * self.summed
        self.names += [f"count of state {state}" for state in self.states]
        self.top = sum(model.cardinalities) - model.n_sites
        if self.names:
            self.moments = Moments.from_powers(self.powers(pilot).mean(0))

    def powers(self, codes: Tensor) -> Tensor:
        """The counts, their squares and their cubes, side by side."""
        counts = self.of(codes).double()
        return torch.cat([counts, counts.square(), counts**3], -1)

    def rates(self, at: Residuals) -> Tensor:
        """(shifts, sets, rows, counts): expected redraws that shift a count by 1 − q … q − 1."""
        if self not in at.memo:
            q, entering = at.model.n_states, at.residuals.clamp(max=0).sum(3).neg_()
            leaving = at.residuals.sum(3) + entering
            rates = at.memo[self] = entering.new_zeros(
                2 * q - 1, *entering.shape[:2], len(self.names)
            )
            if q == 2 or self.states:
                if 0 < len(self.codes) < q:
                    leaving, entering = leaving[..., self.codes], entering[..., self.codes]
                width = entering.shape[2]
                rates[q - 2, ..., -width:], rates[q, ..., -width:] = leaving, entering
            if q > 2 and self.summed:
                shifts = (
                    torch.arange(q - 1, 2 * q - 1, device=rates.device)[:, None]
                    - at.codes[:, :, None]
                )
                shifts = shifts.expand_as(at.chances).flatten(2)
                rates[..., 0].permute(1, 2, 0).scatter_add_(2, shifts, at.chances.flatten(2))
        return at.memo[self]

    def of(self, codes: Tensor) -> Tensor:
        """(..., counts) from (..., sites) codes."""
        # A narrow type makes the sum many times faster.
        narrow = torch.int16 if self.top < 2**15 else torch.int64
        parts = [codes] * self.summed + [codes == k for k in self.codes]
        return torch.stack([part.sum(-1, dtype=narrow) for part in parts], -1).float()

    def shared(self, batch: Batch) -> Tensor:
        """The counts of a batch, found once."""
        if self not in batch.memo:
            batch.memo[self] = self.of(batch.codes)
        return batch.memo[self]


class Population(RowProbes):
    """T = the population count, which finds a shared drive or a mode that the data lack."""

    name, made_of = "population", "site"

    def __init__(self, weights: Weights, counts: Counts) -> None:
        self.weights, self.counts = weights, counts
        self.floor = 0.25

    def of_counts(self, counts: Tensor, moments: Moments) -> Tensor:
        """(..., probes) from (..., counts)."""
        return counts

    def values(self, batch: Batch) -> Tensor:
        return self.of_counts(self.counts.shared(batch), self.counts.moments)

    def residual(self, at: Residuals) -> Tensor:
        rates, moments = self.counts.rates(at), at.mean(self.counts, self.counts.powers)
        middle = len(rates) // 2
        shifts = torch.arange(-middle, middle + 1, device=rates.device)[:, None, None, None]
        values = self.of_counts(self.counts.of(at.codes) + shifts, Moments.from_powers(moments))
        return at.totals((self.own_rates(rates) * (values[middle] - values)).sum(0))

    def own_rates(self, rates: Tensor) -> Tensor:
        """Of the rates of all counts, those that each probe follows."""
        return rates

    def label(self, index: int) -> Label:
        return Label("population", self.counts.names[index])


class Synchrony(Population):
    """T = the square of the centred population count, less what the count itself predicts."""

    name, made_of = "synchrony", "pair"

    def of_counts(self, counts: Tensor, moments: Moments) -> Tensor:
        centred = counts - moments.centre
        return centred * (centred - moments.lean)

    def label(self, index: int) -> Label:
        name = self.counts.names[index]
        return Label("population", f"variance of the {name}, allowing for its mean")


class CountShape(Population):
    """The skewness and tails of the population count, and how often it is at either end."""

    name, made_of, high_order = "shape", "shape", True

    def of_counts(self, counts: Tensor, moments: Moments) -> Tensor:
        count = counts[..., 0]
        score = ((count - moments.centre[..., 0]) / moments.spread[..., 0]).clamp(-5, 5)
        square = score.square()
        shapes = [score * (square - 3), square * (square - 6) + 3]
        return torch.stack(
            torch.broadcast_tensors(*shapes, count == 0, count == self.counts.top), -1
        )

    def own_rates(self, rates: Tensor) -> Tensor:
        return rates[..., :1]

    def label(self, index: int) -> Label:
        measures = (
            f"lean of the {self.counts.names[0]} towards very high values",
            f"weight of very high and very low values of the {self.counts.names[0]}",
            *ENDS,
        )
        return Label("population", measures[index])


class Summaries(RowProbes):
    """One kind of a family's own ``Model.summaries``."""

    needs_copies = True

    def __init__(self, weights: Weights, model: Model, kind: str, pilot: Tensor) -> None:
        self.weights, self.model, self.name = weights, model, kind
        whole = (pilot == pilot.round()).all(0)
        self.floor = self.residual_floor = whole.float() + 1e-10 * pilot.float().square().mean(0)

    def values(self, batch: Batch) -> Tensor:
        return batch.versions.summaries[self.name]

    def residual(self, at: Residuals) -> Tensor:
        summaries, chances = at.versions
        values = summaries[self.name].float()
        inflation = values.shape[1] / (values.shape[1] - 1)
        return at.totals(inflation * ((values[:, :1] - values) * chances[..., None]).sum(1))

    def across_sets(self, totals: Tensor, squares: Tensor) -> tuple[Tensor, Tensor, Tensor | float]:
        # The squares of a single row, such as one network, say nothing of its spread.
        centred, floor = totals - totals.mean(0), self.floor + 1e-12
        return centred, centred / (centred.square().mean(0) + floor).sqrt(), floor

    def label(self, index: int) -> Label:
        return Label(self.name, self.model.summary_name(self.name, index))
