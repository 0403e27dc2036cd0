"""The marginal likelihood of a mixture, and the search for its maximum."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Generator, Tensor

from torchstein._support.checks import check_count
from torchstein._support.limits import rows_per_piece
from torchstein.data.table import Data
from torchstein.data.units import effective_size
from torchstein.fitting.flat import assign, flatten
from torchstein.fitting.losses import Loss, Rows, merged_rows
from torchstein.fitting.methods import MAX_ITER
from torchstein.fitting.optimisation import Metric
from torchstein.fitting.penalties import FIELD_RIDGE, Problem

if TYPE_CHECKING:
    from torchstein.models.latent.mixture import Mixture

#: Parameters by name, each with a leading axis of sets.
Parts = dict[str, Tensor]

# Smaller posterior chances change no sum, and would slow float32 down as subnormal numbers.
LEAST_LOG_CHANCE = -40.0


def one_hot(codes: Tensor, n_states: int) -> Tensor:
    """(..., q·d) indicators of (..., d) codes, state by state. A missing value has none."""
    return torch.cat([codes == state for state in range(n_states)], -1)


def frequencies(data: Data) -> Tensor:
    """(q, d): each state's share at each site, with half a row added to those that it has."""
    sizes = torch.tensor(list(map(len, data.states)), device=data.codes.device)
    weights = torch.ones_like(data.codes[:, 0]) if data.weights is None else data.weights
    weights = weights / weights.double().mean()
    counts = [weights @ (data.codes == k).double() + 0.5 * (k < sizes) for k in range(sizes.max())]
    return torch.stack(counts) / sum(counts)


class MarginalLoss(Loss, ABC):
    """−log Σ_k π_k Π_i P_k[i, x_i] per row, where the product skips missing values.

    By Fisher's identity, its gradient is that of the complete-data loss at the counts that the
    posterior expects. The metric is that loss's curvature, so a first step is about one of EM.
    One set of rows may be given many points.
    """

    batched = True
    is_likelihood = True
    model: "Mixture"
    #: The parameter that ``l2`` acts on.
    shrunk: str

    def __init__(self, model: "Mixture", rows: Rows) -> None:
        super().__init__(model, rows)
        self.shown = one_hot(rows.codes, model.n_states).view(torch.uint8)

    @abstractmethod
    def gradient(self, parts: Parts, members: Tensor, counts: Tensor) -> Parts:
        """The gradient, from (sets, K) expected shares of rows and (sets, K, q, d) of values."""

    @torch.no_grad()
    def __call__(self, point: Tensor) -> tuple[Tensor, Tensor]:
        parts = self.parts(point)
        value, members, counts = self.expect(parts)
        return value, self.join(self.gradient(parts, members, counts))

    def parts(self, point: Tensor, frozen: float | None = None) -> Parts:
        """``split``, along with the frozen parameters, or with this number in their place."""
        return {
            name: (value.detach() if frozen is None else torch.full_like(value, frozen)).expand(
                len(point), *value.shape
            )
            for name, value in self.model.named_parameters()
        } | self.split(point)

    def expect(self, parts: Parts) -> tuple[Tensor, Tensor, Tensor]:
        """Each set's loss, and the expected shares that ``gradient`` takes."""
        prior, tables = self.model.components(parts)
        value = prior.new_zeros(len(tables), dtype=torch.float64)
        members, counts = torch.zeros_like(prior), torch.zeros_like(tables.flatten(2))
        step = rows_per_piece(len(tables) * (prior.shape[1] + self.shown.shape[2]))
        pieces = zip(self.shown.split(step, 1), self.rows.shares.split(step, 1), strict=True)
        for piece, shares in pieces:
            shown = piece.to(tables.dtype).expand(len(tables), -1, -1)
            joint = torch.baddbmm(prior[..., None], tables.flatten(2), shown.mT)
            top = joint.amax(1, keepdim=True)
            posterior = joint.sub_(top).clamp_(min=LEAST_LOG_CHANCE).exp_()
            total = posterior.sum(1, keepdim=True)
            value -= ((top + total.log())[:, 0] * shares).sum(1)
            posterior *= shares[:, None].to(total.dtype) / total
            members += posterior.sum(2)
            counts.baddbmm_(posterior, shown)
        return value, members, counts.view(tables.shape)


class BlockMetric(Metric):
    """A metric that is given by its Newton step, since it is not diagonal."""

    def __init__(self, diagonal: Tensor, step: Callable[[Tensor], Tensor]) -> None:
        super().__init__(diagonal)
        self.step = step

    def solve(self, gradient: Tensor) -> Tensor:
        return self.step(gradient)


@torch.no_grad()
def maximise(
    model: "Mixture",
    data: Data,
    *,
    generator: Generator,
    l1: float | str = 0.0,
    l2: float | None = None,
    n_starts: int = 40,
    max_iter: int = MAX_ITER,
) -> dict[str, Any]:
    """Fit in place by marginal likelihood, from the model's parameters and the family's starts."""
    if l1:
        raise ValueError(f"{type(model).__name__} has no edges for a lasso to remove; leave out l1")
    size = effective_size(len(data), data.weights)
    l2 = FIELD_RIDGE / size if l2 is None else l2
    problem = Problem(model, size, l2, max_iter=max_iter, precision=1e-7)
    loss = model.fast_loss(merged_rows(data.codes[None], data.weights))
    if loss.shrunk in loss.shapes:
        loss.split(problem.ridge[None])[loss.shrunk].fill_(l2)
    own = flatten(model)
    starts = loss.join(model.starts(data, check_count(n_starts, "n_starts"), generator))
    found = problem.search(loss, torch.cat([starts.to(own.dtype), own]), rough=True)
    assign(model, found.point[found.value.nan_to_num(torch.inf).argmin()])
    if all(value.requires_grad for value in model.parameters()):
        model.relabel()
    report = problem.solve(loss, 0.0)
    return report | {"log_likelihood": -size * report["loss"]}
