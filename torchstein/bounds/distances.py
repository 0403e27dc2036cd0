"""b_i = E_ν TV(μ_i, ν_i): by enumeration, from a worst case, or from samples."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from torchstein._support.limits import rows_per_piece
from torchstein.bounds.factors import Factors
from torchstein.bounds.influence import largest_shift, least_log_odds
from torchstein.exact.enumeration import in_double, probabilities, states
from torchstein.exact.matching import Matching, match
from torchstein.model import Model
from torchstein.sampling.entry import sample_codes


@dataclass(frozen=True)
class Pair:
    """Two matched models, in float64. Rows and sites are the reference's throughout."""

    reference: Model
    candidate: Model
    matching: Matching

    @staticmethod
    def of(reference: Model, candidate: Model) -> "Pair":
        """The checked pair."""
        matching = match(reference, candidate)
        return Pair(in_double(reference), in_double(candidate), matching)

    @property
    def rounding(self) -> float:
        """An allowance for the rounding error in one conditional probability."""
        return 64 * max(torch.finfo(model.dtype).eps for model in (self.reference, self.candidate))

    def excess(self, codes: Tensor) -> Tensor:
        """(m, d, q): ν_i − μ_i, with NaN where hard zeros leave either undefined."""
        mu = self.reference.all_logits(codes)
        nu = self.matching.pull_back(self.candidate.all_logits(self.matching.translate(codes)))
        return nu.double().softmax(2) - mu.double().softmax(2)

    def distances(self, codes: Tensor) -> Iterator[Tensor]:
        """TV(μ_i, ν_i) as (rows, d), for a few rows at a time. It is 1 where undefined."""
        for piece in codes.split(self.rows_at_once):
            yield (self.excess(piece).abs().sum(2) / 2).nan_to_num(1)

    @property
    def rows_at_once(self) -> int:
        """How many rows' conditionals to hold."""
        return rows_per_piece(self.reference.n_sites * self.reference.n_states)

    def draw(self, n_rows: int, generator: torch.Generator) -> Tensor:
        """Independent rows from the candidate."""
        codes = sample_codes(self.candidate, n_rows, generator)
        return self.matching.inverse().translate(codes)


def enumerated_distances(pair: Pair) -> Tensor:
    """(d,) b_i itself."""
    codes = pair.matching.inverse().translate(states(pair.candidate))
    weights = probabilities(pair.candidate).split(pair.rows_at_once)
    parts = [weight @ part for weight, part in zip(weights, pair.distances(codes), strict=True)]
    return torch.stack(parts).sum(0) + pair.rounding


def worst_distances(reference: Factors, candidate: Factors) -> Tensor:
    """(d,) a bound on TV(μ_i, ν_i) at every row that ν allows."""
    difference = reference - candidate
    tilt = difference.advantages(undefined=-torch.inf).amax((1, 2)).relu()
    for scopes, tables in difference.batches:
        tilt[scopes[tables.isinf().flatten(1).any(1)]] = torch.inf
    floor = least_log_odds(reference).minimum(least_log_odds(candidate)).amax(1)
    return largest_shift(tilt, floor)


def upper_mean(values: Tensor, most: float, risk: float) -> float:
    """An upper confidence bound on the mean of independent values in [0, most].

    This is the empirical Bernstein inequality of Maurer and Pontil. It fails with chance at most
    ``risk``, at any sample size.
    """
    n, surprise = len(values), math.log(2 / risk)
    margin = math.sqrt(2 * float(values.var()) * surprise / n) + 7 * most * surprise / (3 * (n - 1))
    return min(float(values.mean()) + margin, most)
