"""Exact sums of a model's density over the completions of rows. The blank row's sum is Z."""

import math
from functools import cached_property, partial

import torch
from torch import Tensor

from torchstein._support.limits import rows_per_piece
from torchstein._support.pieces import in_pieces
from torchstein._support.progress import progress
from torchstein.data.table import MISSING
from torchstein.exact.enumeration import MAX_ENUMERATED, can_enumerate, in_double, log_probabilities
from torchstein.model import Model
from torchstein.models.factor_graph.elimination import MOST_CELLS
from torchstein.models.factor_graph.summation import Summation, allowed_states
from torchstein.sampling.imputation import completions

#: So few completions are listed at once. So many cost about as much as annealing a row.
FEW_COMPLETIONS, MOST_COMPLETIONS = 2**6, 2**12


class ExactSums:
    """log Σ exp ``log_density`` over each row's completions, by the first route that can."""

    def __init__(self, model: Model, effort: float = 1.0) -> None:
        self.model, self.effort = model, effort

    @cached_property
    def _precise(self) -> Model:
        return self.model if self.model.costly else in_double(self.model)

    def __call__(self, codes: Tensor) -> Tensor:
        """(m,) in float64, with NaN where no route is within reach."""
        sums = codes.new_full((len(codes),), torch.nan, dtype=torch.float64)
        few = partial(self._listed, most=min(FEW_COMPLETIONS, MOST_COMPLETIONS))
        for route in (self._own, few, self._many, self._eliminated, self._enumerated):
            left = sums.isnan()
            if left.any() and (found := route(codes[left])) is not None:
                sums[left] = found.double()
        return sums

    def _density(self, codes: Tensor) -> Tensor:
        cells = self.model.n_sites * self.model.n_states
        return in_pieces(self._precise.log_density, codes, cells).double()

    def _own(self, codes: Tensor) -> Tensor | None:
        if self.model.sums_out_missing():
            return self._density(codes)
        holes = (codes == MISSING).sum(1)
        sums = torch.full_like(holes, torch.nan, dtype=torch.float64)
        if (complete := holes == 0).any():
            sums[complete] = self._density(codes[complete])
        blank, affordable = holes == codes.shape[1], self.model.log_z_share() <= self.effort
        if blank.any() and affordable and (log_z := self.model.log_z()) is not None:
            sums[blank] = float(log_z)
        return sums

    def _listed(self, codes: Tensor, most: float) -> Tensor:
        sums = codes.new_full((len(codes),), torch.nan, dtype=torch.float64)
        for listing in completions(self._precise, codes, most):
            sums[listing.rows] = listing.densities.double().logsumexp(1)
        return sums

    def _many(self, codes: Tensor) -> Tensor:
        """Longer lists, where elimination would take longer still."""
        cells = self._summation.plan.cells if self._summation else math.inf
        return self._listed(codes, min(self.effort * MOST_COMPLETIONS, cells / codes.shape[1]))

    @cached_property
    def _summation(self) -> Summation | None:
        return Summation.of(self._precise, int(self.effort * MOST_CELLS))

    def _eliminated(self, codes: Tensor) -> Tensor | None:
        if not self._summation or not self._summation.affords(len(codes), self.effort):
            return None
        return self._summation(allowed_states(codes, self.model.n_states).float().log())

    @cached_property
    def _table(self) -> Tensor:
        """The density of every row, with an axis for each site."""
        table = log_probabilities(self.model).view(self.model.cardinalities)
        if (best := self._anchor(table)) is None:
            return table
        return table + self._density(best) - table[tuple(best[0])]

    def _anchor(self, table: Tensor) -> Tensor | None:
        """A possible row whose density is known. Hard zeros can hide it from the default's path."""
        possible = table.isfinite().nonzero()
        for rows in possible.split(rows_per_piece(self.model.n_sites)):
            if len(known := rows[self._density(rows).isfinite()]):
                return known[:1]
        return None

    def _enumerated(self, codes: Tensor) -> Tensor | None:
        most = self.effort * MAX_ENUMERATED
        if not can_enumerate(self.model) or math.prod(self.model.cardinalities) > most:
            return None
        picks = [
            tuple(slice(None) if code == MISSING else code for code in row)
            for row in codes.tolist()
        ]
        sums = [self._table[pick].flatten().logsumexp(0) for pick in progress(picks, "summing")]
        return torch.stack(sums)
