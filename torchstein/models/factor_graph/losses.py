"""Pseudolikelihoods whose terms are blocks of sites, which can weigh one island against another."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torchstein._support.limits import rows_per_piece
from torchstein.data.states import show
from torchstein.fitting.losses import Loss, Rows, row_losses
from torchstein.fitting.optimisation import Metric
from torchstein.model import Model
from torchstein.models.factor_graph.elimination import Factor, Plan, log_sums, plan_elimination
from torchstein.models.factor_graph.tables import FactorSet


class RowLoss(Loss):
    """The whole row as one block: the likelihood, log Z − Σ (an entry's share of rows) × entry.

    Args:
        plan: The elimination that gives log Z, or None if the tables are normalised already.
    """

    batched = is_likelihood = True

    def __init__(self, model: Model, rows: Rows, tables: FactorSet, plan: Plan | None) -> None:
        super().__init__(model, rows)
        self.tables, self.plan = tables, plan
        step = rows_per_piece(len(tables.orders))
        seen = [rows.shares.new_zeros(len(rows.codes), len(g.entries)) for g in tables.groups]
        for group, totals in zip(tables.groups, seen, strict=True):
            for total, codes, shares in zip(totals, rows.codes, rows.shares, strict=True):
                for piece, share in zip(codes.split(step), shares.split(step), strict=True):
                    index = group.locate(piece.T)
                    total.index_add_(0, index.flatten(), share.repeat(len(index)))
        self.seen = torch.cat(seen, 1)

    @torch.enable_grad()
    def __call__(self, point: Tensor) -> tuple[Tensor, Tensor]:
        values, gradients = [], []
        step = rows_per_piece(self.plan.cells if self.plan else point.shape[1])
        for piece, seen in zip(point.split(step), self.seen.split(step), strict=True):
            entries = piece.detach().double().requires_grad_()
            value = self._value(entries, seen)
            gradients.append(torch.autograd.grad(value.sum(), entries)[0])
            values.append(value.detach())
        return torch.cat(values), torch.cat(gradients).to(point.dtype)

    def _value(self, entries: Tensor, seen: Tensor) -> Tensor:
        parts = list(zip(self.tables.groups, self.split(entries).values(), strict=True))
        value = -(seen * torch.cat([group.values_of(part) for group, part in parts], 1)).sum(1)
        if self.plan is None:
            return value
        logs = [part.masked_fill(group.forbidden, -torch.inf).T for group, part in parts]
        factors = self.tables.factors(logs)
        return value + log_sums(self.tables.cardinalities, factors, self.plan.order, seen.device)

    def shares_between(self, point: Tensor) -> Tensor:
        """Each entry's share, midway between the rows' and the model's: about its curvature."""
        return (self.seen + self(point)[1] / 2).clamp(min=0)

    def metric(self, point: Tensor, ridge: Tensor) -> Metric:
        return Metric(self.shares_between(point).to(point.dtype) + 2 * ridge)


class BlockLoss(Loss):
    """−Σ log μ(x_B | rest), over the ``blocks`` and over each site outside them.

    Args:
        most_cells: The table entries that the elimination of one block may take.
    """

    def __init__(
        self,
        model: Model,
        rows: Rows,
        tables: FactorSet,
        blocks: Sequence[Sequence[int]],
        most_cells: int,
    ) -> None:
        super().__init__(model, rows)
        self.tables = tables
        scopes, factors_at = [scope for scope, _ in tables.factors()], defaultdict(list)
        for k, scope in enumerate(scopes):
            for site in scope:
                factors_at[site].append(k)
        #: For each block: its sites in their order of elimination, and its factors.
        self.blocks: list[tuple[list[int], list[int]]] = []
        self.cells = model.n_sites * model.n_states
        for block in blocks:
            place = {site: k for k, site in enumerate(block)}
            own = sorted({k for site in block for k in factors_at[site]})
            inner = [[place[site] for site in scopes[k] if site in place] for k in own]
            sizes = [model.cardinalities[site] for site in block]
            if plan := plan_elimination(sizes, inner, most_cells):
                self.blocks.append(([block[k] for k in plan.order], own))
                self.cells = max(self.cells, plan.cells)
            else:
                warnings.warn(
                    f"hard zeros tie the sites {show([model.names[site] for site in block])} too "
                    "densely to sum over. If they cut the rows into islands that no change of one "
                    "site joins, the fit does not learn the weights of those islands",
                    RuntimeWarning,
                    stacklevel=1,
                )
        alone = set(range(model.n_sites)).difference(*(order for order, _ in self.blocks))
        self.alone = torch.tensor(sorted(alone), dtype=torch.long, device=model.device)

    def terms(self, codes: Tensor, shares: Tensor) -> Iterator[Tensor]:
        codes, shares, step = codes[shares > 0], shares[shares > 0], rows_per_piece(self.cells)
        for piece, share in zip(codes.split(step), shares.split(step), strict=True):
            if len(self.alone):
                yield (share * row_losses(self.model, piece, self.alone)).sum()
            if self.blocks:
                factors, columns = self.tables.factors(), piece.T.long()
                losses = (
                    self._block_losses(order, [factors[k] for k in own], columns)
                    for order, own in self.blocks
                )
                yield (share * sum(losses)).sum()

    def _block_losses(self, order: list[int], factors: list[Factor], columns: Tensor) -> Tensor:
        """(rows,): −log μ(x_B | rest), from the block's factors at each row's other sites."""
        block, given = set(order), []
        for scope, table in factors:
            outside = [axis for axis, site in enumerate(scope) if site not in block]
            table = table.movedim(outside, list(range(len(outside))))
            table = table[tuple(columns[scope[a]] for a in outside)] if outside else table[None]
            given.append((tuple(site for site in scope if site in block), table.movedim(0, -1)))
        picked = sum(table[tuple(columns[s] for s in scope)].double() for scope, table in factors)
        return log_sums(self.model.cardinalities, given, order, columns.device) - picked
