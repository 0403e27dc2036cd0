"""Sums over all rows of any model with a narrow graph, under many sets of further fields."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchstein._support.limits import rows_per_piece
from torchstein._support.progress import progress
from torchstein._support.randomness import make_generator
from torchstein.model import Model
from torchstein.models.factor_graph.elimination import Plan, log_sums, plan_elimination

#: The most table entries that elimination may take, for all rows together.
ELIMINATED_CELLS = 2**29


class Summation(NamedTuple):
    """A model, those of its ``log_factors`` that are not zero, and the order of elimination."""

    model: Model
    batches: list[tuple[Tensor, Tensor]]
    plan: Plan

    @classmethod
    def of(cls, model: Model, most_cells: int) -> Self | None:
        """None if the model has no tables, or if one sum would take over ``most_cells``."""
        if (batches := model.log_factors()) is None:
            return None
        # A table of zeros would only make the graph wider.
        masks = [tables.flatten(1).any(1) for _, tables in batches]
        batches = [(s[used], t[used]) for (s, t), used in zip(batches, masks, strict=True)]
        scopes = (scope for sites, _ in batches for scope in sites.tolist())
        plan = plan_elimination(model.cardinalities, scopes, most_cells)
        return plan and cls(model, batches, plan)

    def affords(self, n_rows: int, effort: float = 1.0) -> bool:
        """Whether so many sums are within this share of the limit on work."""
        return n_rows * self.plan.cells <= effort * ELIMINATED_CELLS

    def __call__(self, fields: Tensor) -> Tensor:
        """(rows,): log Σ_x exp(log_density(x) + Σ_i fields[row, i, x_i])."""
        model, batches, sizes = self.model, self.batches, self.model.cardinalities
        factors = [
            (tuple(scope), table[tuple(slice(sizes[site]) for site in scope)][..., None])
            for scopes, tables in batches
            for scope, table in zip(scopes.tolist(), tables, strict=True)
        ]

        def piece(rows: Tensor) -> Tensor:
            by_site = rows.permute(1, 2, 0).contiguous()
            added = [((site,), by_site[site, :size]) for site, size in enumerate(sizes)]
            return log_sums(sizes, factors + added, self.plan.order, rows.device)

        pieces = fields.split(rows_per_piece(self.plan.cells // 4))
        sums = torch.cat([piece(rows) for rows in progress(pieces, "summing")])
        # The tables may differ from the density by a constant.
        row = model.initial_codes(1, make_generator(0, "anchor", model.device)).long()
        own = sum(t[torch.arange(len(s), device=s.device), *row[0, s].T].sum() for s, t in batches)
        return sums + model.log_density(row).double() - own


def allowed_states(holed: Tensor, n_states: int) -> Tensor:
    """(rows, d, q): the states that agree with what a row shows."""
    return (holed[..., None] == torch.arange(n_states, device=holed.device)) | (holed < 0)[
        ..., None
    ]
