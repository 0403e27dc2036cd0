"""A fit to rows that lie on many ranks. One rank searches, and all add up their gradients."""

import copy
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from torchstein._support.ranks import Ranks
from torchstein.fitting.flat import flatten, with_parameters
from torchstein.fitting.losses import Loss, merged_rows, pseudolikelihood_loss
from torchstein.fitting.methods import MAX_ITER
from torchstein.fitting.optimisation import Metric
from torchstein.fitting.penalties import Problem
from torchstein.model import Model

Value = TypeVar("Value")


class SharedLoss(Loss):
    """The pseudolikelihood per row of all ranks' rows. Only the leader calls it, within ``lead``.

    Args:
        model: The family. It is not changed.
        codes: This rank's complete rows, of which there may be none.
        ranks: All ranks. The one with the most rows leads.
    """

    def __init__(self, model: Model, codes: Tensor, ranks: Ranks) -> None:
        self.model, self.ranks = copy.deepcopy(model), ranks
        sizes = ranks.gather(len(codes))
        self.n_rows, self.leader = sum(sizes), sizes.index(max(sizes))
        self.share = len(codes) / self.n_rows
        rows = codes if len(codes) else codes.new_zeros(1, model.n_sites)
        self.own = pseudolikelihood_loss(self.model, merged_rows(rows[None]))

    def lead(self, work: Callable[[], Value]) -> Value:
        """Run ``work`` on the leader while the others serve it. All get its outcome or error."""
        ranks, device = self.ranks, self.model.device
        if ranks.rank == self.leader:
            try:
                outcome: Value | Exception = work()
            except (ValueError, RuntimeError) as error:
                outcome = error
            ranks.share(None, self.leader)
            outcome = ranks.share(outcome, self.leader)
        else:
            while (point := ranks.share(None, self.leader)) is not None:
                self._summed(point.to(device))
            outcome = ranks.share(None, self.leader)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def fitted(self, start: Model, ridge: float) -> Model:
        """A new model that minimises this loss plus ``ridge`` Σθ²."""
        problem = Problem(self.model, self.n_rows, ridge, MAX_ITER)
        return with_parameters(start, problem.search(self, flatten(start)).point)

    def __call__(self, point: Tensor) -> tuple[Tensor, Tensor]:
        self.ranks.share(point.cpu(), self.leader)
        return self._summed(point)

    def metric(self, point: Tensor, ridge: Tensor) -> Metric:
        """The leader's own curvature, which only sets the pace of the search."""
        return self.own.metric(point, ridge)

    def _summed(self, point: Tensor) -> tuple[Tensor, Tensor]:
        both = point.new_zeros(1, 1 + point.shape[1])
        if self.share:
            value, gradient = self.own(point)
            both += self.share * torch.cat([value[:, None], gradient], 1)
        both = self.ranks.total(both)
        return both[:, 0], both[:, 1:]
