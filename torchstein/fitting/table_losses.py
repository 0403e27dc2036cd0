"""The pseudolikelihood of categorical sites, with a (q, q) table for each edge or with none."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from torchstein._support.limits import rows_per_piece
from torchstein.fitting.field_losses import FLOOR
from torchstein.fitting.losses import Loss, Rows
from torchstein.fitting.optimisation import Metric
from torchstein.model import Model

# Up to this many states, a product with one-hot rows is faster than adding up rows of a table.
FEW_STATES = 6


class FrequencyLoss(Loss):
    """Independent sites, whose loss depends on the rows only through each state's frequency.

    ``fields`` has shape (d, q), or (d,) for spins.
    """

    batched = True

    def __init__(self, model: Model, rows: Rows, padding: Tensor) -> None:
        super().__init__(model, rows)
        self.padding, self.spins = padding, len(self.shapes["fields"]) == 1
        totals = rows.shares.new_zeros(len(rows.codes), model.n_states, model.n_sites)
        step = rows_per_piece(len(rows.codes) * model.n_sites)
        for codes, shares in zip(
            rows.codes.split(step, 1), rows.shares.split(step, 1), strict=True
        ):
            totals.scatter_add_(1, codes.long(), shares[..., None].expand_as(codes))
        self.frequencies = totals.mT

    def __call__(self, point: Tensor) -> tuple[Tensor, Tensor]:
        logs = self._log_chances(point)
        value = -(self.frequencies * logs.masked_fill(self.padding, 0)).sum((1, 2))
        excess = logs.exp() - self.frequencies
        gradient = 2 * excess[..., 1] if self.spins else excess.flatten(1)
        return value, gradient.to(point.dtype)

    def metric(self, point: Tensor, ridge: Tensor) -> Metric:
        # The curvature at the minimum, which the frequencies give in advance.
        rates = self.frequencies
        bend = 4 * rates.prod(2) if self.spins else rates.flatten(1)
        return Metric(bend.to(point.dtype) + 20 * ridge + FLOOR)

    def _log_chances(self, point: Tensor) -> Tensor:
        fields = self.split(point.double())["fields"]
        table = torch.stack([-fields, fields], 2) if self.spins else fields
        return table.masked_fill(self.padding, -torch.inf).log_softmax(2)


class OneHot:
    """The (m, d·q) matrix that has a one for each site's state, for products with it."""

    def __init__(self, codes: Tensor, n_states: int, dtype: torch.dtype) -> None:
        n_rows, d = codes.shape
        self.active = codes + n_states * torch.arange(d, device=codes.device)
        self.dense = None
        if n_states <= FEW_STATES:
            self.dense = codes.new_zeros(n_rows, d * n_states, dtype=dtype).scatter_(
                1, self.active, 1
            )
        else:
            states, order = self.active.flatten().sort(stable=True)
            self.rows = order // d
            self.starts = torch.searchsorted(
                states, torch.arange(d * n_states, device=codes.device)
            )

    def times(self, table: Tensor) -> Tensor:
        """This matrix times ``table``."""
        if self.dense is not None:
            return self.dense @ table
        return embedding_bag(self.active, table, mode="sum")

    def totals(self, values: Tensor) -> Tensor:
        """Its transpose times ``values``."""
        if self.dense is not None:
            return self.dense.T @ values
        return embedding_bag(self.rows, values, self.starts, mode="sum")


class TableLoss(Loss):
    """One set of rows, for ``weights`` of shape (edges, q, q) and ``fields`` of shape (d, q)."""

    def __init__(self, model: Model, rows: Rows, edges: Tensor) -> None:
        super().__init__(model, rows)
        d, q = self.d, self.q = model.n_sites, model.n_states
        self.first, self.second = edges.T
        sizes = torch.tensor(model.cardinalities, device=edges.device)
        self.padding = torch.arange(q, device=edges.device) >= sizes[:, None]
        step = rows_per_piece(d * q)
        self.pieces = [
            (OneHot(codes, q, model.dtype), shares[:, None])
            for codes, shares in zip(
                self.codes[0].split(step), self.shares[0].split(step), strict=True
            )
        ]

    def __call__(self, point: Tensor) -> tuple[Tensor, Tensor]:
        value = point.new_zeros(1, dtype=torch.float64)
        totals = point.new_zeros(self.d * self.q, self.d * self.q)
        for logs, rows, shares in self._log_conditionals(point):
            value -= (logs.gather(1, rows.active) * shares).sum()
            residual = logs.exp_().scatter_add_(
                1, rows.active, -torch.ones_like(shares).expand_as(rows.active)
            )
            totals += rows.totals(residual.mul_(shares))
        # Every row has one state at the first site.
        return value, self.join(
            {"weights": self.at_edges(totals), "fields": totals[None, : self.q].sum(1)}
        )

    def metric(self, point: Tensor, ridge: Tensor) -> Metric:
        size = self.d * self.q
        totals, mean = point.new_zeros(size, size), point.new_zeros(size, 1)
        for logs, rows, shares in self._log_conditionals(point):
            chance = logs.exp_()
            totals += rows.totals(chance.addcmul_(chance, chance, value=-1).mul_(shares))
            mean += rows.totals(shares)
        variance = totals[: self.q].sum(0)
        spread = (1 - 2 * mean) * totals + mean.square() * variance
        parts = {"weights": self.at_edges(spread).clamp(min=0), "fields": variance[None]}
        return TableMetric(self, self.join(parts) + 2 * ridge + FLOOR, mean[:, 0], ridge)

    def matrix(self, weights: Tensor) -> Tensor:
        """The symmetric (d·q, d·q) matrix of (1, edges, q, q) tables."""
        table = weights.new_zeros(self.d, self.q, self.d, self.q)
        table[self.first, :, self.second] = weights[0]
        table[self.second, :, self.first] = weights[0].mT
        return table.view(self.d * self.q, -1)

    def at_edges(self, matrix: Tensor) -> Tensor:
        """The transpose of ``matrix``: each edge's two blocks, added."""
        table = matrix.view(self.d, self.q, self.d, self.q)
        return (table[self.first, :, self.second] + table[self.second, :, self.first].mT)[None]

    def _log_conditionals(self, point: Tensor) -> Iterator[tuple[Tensor, OneHot, Tensor]]:
        parts = self.split(point)
        table, fields = (
            self.matrix(parts["weights"]),
            parts["fields"].masked_fill(self.padding, -torch.inf),
        )
        for rows, shares in self.pieces:
            logits = rows.times(table).view(-1, self.d, self.q).add_(fields)
            yield logits.log_softmax(-1).flatten(1), rows, shares


class TableMetric(Metric):
    """The Hessian's diagonal, with the one-hot states centred on their frequencies."""

    def __init__(self, loss: TableLoss, diagonal: Tensor, mean: Tensor, ridge: Tensor) -> None:
        super().__init__(diagonal)
        self.ridge, self.valid = ridge, (~loss.padding).to(diagonal.dtype)
        self.loss, mean = loss, mean.view(loss.d, loss.q)
        self.at_first, self.at_second = mean[loss.first, :, None], mean[loss.second, None, :]

    def centre(self, gradient: Tensor) -> Tensor:
        gradient = gradient.clone()
        parts = self.loss.split(gradient)
        weights, fields = parts["weights"][0], parts["fields"][0]
        weights.addcmul_(self.at_first, fields[self.loss.second, None, :], value=-1)
        weights.addcmul_(self.at_second, fields[self.loss.first, :, None], value=-1)
        return gradient

    def uncentre(self, step: Tensor) -> Tensor:
        step = step.clone()
        parts = self.loss.split(step)
        weights, fields = parts["weights"][0], parts["fields"][0]
        fields.index_add_(0, self.loss.second, (weights * self.at_first).sum(1), alpha=-1)
        fields.index_add_(0, self.loss.first, (weights * self.at_second).sum(2), alpha=-1)
        return step

    def solve(self, gradient: Tensor) -> Tensor:
        """A constant added to a row or column of a table changes only the ridge."""
        felt = self._contrasts(gradient)
        return self._contrasts(felt / self.diagonal).addcdiv_(
            gradient - felt, self.ridge, value=0.5
        )

    def _contrasts(self, values: Tensor) -> Tensor:
        """The values less their means over each site's states, and zero in the padding."""
        values, share = values.clone(), self.valid / self.valid.sum(1, keepdim=True)
        parts, first, second = self.loss.split(values), self.loss.first, self.loss.second
        weights, fields = parts["weights"][0], parts["fields"][0]
        weights.mul_(self.valid[first, :, None]).mul_(self.valid[second, None, :])
        fields.mul_(self.valid)
        weights.addcmul_(share[first, :, None], weights.sum(1, keepdim=True), value=-1)
        weights.addcmul_(share[second, None, :], weights.sum(2, keepdim=True), value=-1)
        fields.addcmul_(share, fields.sum(1, keepdim=True), value=-1)
        return values
