"""The K-pairwise model of Tkačik and others (2014): Ising plus a term for each count."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor, nn

from torchstein._support.checks import check_shape, float_tensor
from torchstein._support.graphs import all_pairs
from torchstein.fitting.field_losses import FLOOR, Parts, Piece, SpinLoss
from torchstein.fitting.losses import Loss, Rows
from torchstein.fitting.optimisation import Metric
from torchstein.model import Model
from torchstein.models.pairwise.base import Pairwise, single
from torchstein.models.pairwise.ising import MAX_DENSE_SITES, Ising
from torchstein.models.views import derived
from torchstein.results.parameters import Estimates


class KPairwise(Ising):
    """log p(x) = ½ xᵀJx + hᵀx + V(K), where K is the number of sites in their upper state.

    V is held as its second differences, which a fit penalises like couplings. So it stays smooth
    where counts are rare. Outside the counts that were seen, a fit sets them to -1.

    Args:
        couplings: J, as for ``Ising``.
        fields: h. By default, zero.
        potential: V(0) … V(d). By default, zero.
        edges: (edges, 2) pairs of sites. ``couplings`` then holds one number for each.
        names: The names of the sites.
        states: The two values of the sites, lower first.

    >>> KPairwise(torch.zeros(2, 2), potential=[0, 0, 1]).prob_one([[1, -1]]).detach()
    tensor([[0.5000, 0.7311]])
    """

    def __init__(
        self,
        couplings: Any,
        fields: Any = None,
        potential: Any = None,
        *,
        edges: Any = None,
        names: Iterable[str] | None = None,
        states: Any = (-1, 1),
    ) -> None:
        super().__init__(couplings, fields, edges=edges, names=names, states=states)
        if self.n_sites > MAX_DENSE_SITES:
            raise ValueError(
                f"the count joins all sites, so KPairwise takes at most {MAX_DENSE_SITES:,}, "
                f"not {self.n_sites:,}"
            )
        potential = torch.zeros(self.n_sites + 1) if potential is None else potential
        table = float_tensor(potential, "potential", like=self.fields)
        steps = check_shape(table, "potential", (self.n_sites + 1,)).diff()
        self.bends = nn.Parameter(steps.diff(prepend=steps.new_zeros(1)))

    @property
    def potential(self) -> Tensor:
        """V(0) … V(d), with V(0) = 0."""
        return derived(self._potential(), "potential", "bends")

    def _potential(self) -> Tensor:
        return nn.functional.pad(self.bends.cumsum(0).cumsum(0), (1, 0))

    def logits(self, codes: Tensor, sites: Tensor) -> Tensor:
        field = self._local_fields(self._spins(codes), sites)
        field = field + self.bends.cumsum(0)[_others(codes)[:, sites]] / 2
        return torch.stack([-field, field], -1)

    def log_odds(self, codes: Tensor) -> Tensor:
        return super().log_odds(codes) + self.bends.cumsum(0)[_others(codes)]

    def log_density(self, codes: Tensor) -> Tensor:
        return super().log_density(codes) + self._potential()[codes.sum(1)]

    def log_factors(self) -> None:
        return None

    def interactions(self) -> tuple[Tensor, Tensor]:
        pairs = all_pairs(self.n_sites, self.device)
        through_count = self.bends.detach()[1:].abs().sum() / (4 * self.n_sites)
        strengths = self._matrix().detach()[pairs[:, 0], pairs[:, 1]].abs() + through_count
        return pairs[strengths > 0], strengths[strengths > 0]

    resample = Ising.resample
    refill = Ising.refill
    shifted_sweep = Ising.shifted_sweep
    # Cluster updates know nothing of the count's potential.
    advance = Pairwise.advance
    sweep_work = Pairwise.sweep_work

    def jump(self, codes: Tensor, generator: Generator) -> Tensor:
        """Flip all spins, by Barker's rule."""
        return Model.jump(self, codes, generator)

    def estimates(self) -> list[Estimates]:
        # The fields can stand in for its slope, and all the couplings for its curve.
        counts, free = range(1, self.n_sites + 1), self.n_sites - 1
        free -= "pair" in super().absorbed_probes()
        return [*super().estimates(), Estimates("potential", self._potential()[1:], counts, free)]

    def penalised(self) -> list[nn.Parameter]:
        return [self.weights, self.bends]

    def fast_loss(self, rows: Rows) -> Loss:
        return _CountLoss(self, rows, self.edges)

    def absorbed_probes(self) -> frozenset[str]:
        return super().absorbed_probes() | {"population", "synchrony"}

    def config(self) -> dict[str, Any]:
        return super().config() | {"bends": self.bends.detach()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "KPairwise":
        # Differences of V would come back rounded, and the model would seem changed since its fit.
        model = cls(**{name: value for name, value in config.items() if name != "bends"})
        bends = float_tensor(config.get("bends"), "bends", like=model.fields)
        model.bends = nn.Parameter(check_shape(bends, "bends", (model.n_sites,)))
        return model

    def _kernel(self) -> tuple[Callable[..., Tensor], Tensor]:
        from torchstein._compiled.k_pairwise import sweep

        return partial(sweep, steps=single(self.bends.cumsum(0))), self.fields


def _others(codes: Tensor) -> Tensor:
    """For each site, how many of the others are in their upper state."""
    return codes.sum(-1, keepdim=True) - codes


class _CountLoss(SpinLoss):
    """A site that is down sees the step in V after its row's count, and one that is up, before."""

    def slopes(self, field: Tensor, piece: Piece, parts: Parts) -> tuple[Tensor, Tensor, Parts]:
        counts = self._add_steps(field, piece, parts)
        loss, residual, gradients = super().slopes(field, piece, parts)
        return loss, residual, gradients | {"bends": self._by_bend(residual, piece, counts) / 2}

    def bends(self, field: Tensor, piece: Piece, parts: Parts) -> tuple[Tensor, Parts]:
        counts = self._add_steps(field, piece, parts)
        bend, own = super().bends(field, piece, parts)
        return bend, own | {"bends": self._by_bend(bend, piece, counts) / 4}

    def metric(self, point: Tensor, ridge: Tensor) -> Metric:
        return _CountMetric(self, super().metric(point, ridge), ridge)

    def settle(self, point: Tensor) -> Tensor:
        """Bend V down outside the counts that were seen, where couplings could raise a mode."""
        d, parts = self.model.n_sites, self.split(point)
        counts, padding = self.codes.sum(2), self.shares == 0
        low = counts.masked_fill(padding, d).amin(1, keepdim=True) - 1
        high = counts.masked_fill(padding, 0).amax(1, keepdim=True)
        every = torch.arange(d, device=point.device)
        nearest = every.maximum(low).minimum(high)
        steps = parts["bends"].cumsum(1).gather(1, nearest) - (every - nearest)
        return self.join(parts | {"bends": steps.diff(prepend=steps.new_zeros(len(point), 1))})

    def _add_steps(self, field: Tensor, piece: Piece, parts: Parts) -> Tensor:
        counts = (piece.scores.sum(2).long() + self.model.n_sites) // 2
        steps = nn.functional.pad(parts["bends"].cumsum(1), (1, 1)) / 4
        up, down = steps.gather(1, counts)[..., None], steps.gather(1, counts + 1)[..., None]
        field.addcmul_(piece.scores, up - down).add_(up + down)
        return counts

    def _by_bend(self, values: Tensor, piece: Piece, counts: Tensor) -> Tensor:
        """(sets, d): the sum of the values at sites where at least k others are up."""
        both, signed = values.sum(2), torch.linalg.vecdot(values, piece.scores)
        totals = values.new_zeros(len(values), self.model.n_sites + 2)
        totals.scatter_add_(1, counts, both + signed).scatter_add_(1, counts + 1, both - signed)
        return totals[:, 1:-1].flip(1).cumsum(1).flip(1) / 2


class _CountMetric(Metric):
    """V can mimic a change to all fields or all couplings, so it is solved for along with those."""

    def __init__(self, loss: _CountLoss, pairwise: Metric, ridge: Tensor) -> None:
        super().__init__(pairwise.diagonal)
        self.loss, self.pairwise = loss, pairwise
        d, ridges = loss.model.n_sites, loss.split(ridge[None].double())
        tails = 4 * (loss.split(self.diagonal)["bends"] - 2 * ridges["bends"]).clamp(min=0)
        by_count = (tails - nn.functional.pad(tails[:, 1:], (0, 1))).clamp(min=0)
        counts = torch.arange(d, dtype=torch.float64, device=ridge.device)[:, None]
        # What each direction adds to a local field, by the count of the other sites.
        slope = (2 * counts - d + 1) * len(loss.upper) / max(d * (d - 1) / 2, 1)
        basis = torch.cat([slope, torch.ones_like(counts), (counts >= counts.T) / 2], 1)
        hessian = basis.T @ (by_count[..., None] * basis)
        self.block = (hessian + torch.diag(2 * self._gather(ridges)[0] + FLOOR)).inverse()

    def centre(self, gradient: Tensor) -> Tensor:
        return self.pairwise.centre(gradient)

    def uncentre(self, step: Tensor) -> Tensor:
        return self.pairwise.uncentre(step)

    def inverse(self, gradient: Tensor) -> Tensor:
        step, gathered = self.pairwise.inverse(gradient), self._gather(self.loss.split(gradient))
        solved = (self.block @ gathered[..., None].double())[..., 0].to(step.dtype)
        parts = self.loss.split(step)
        parts["weights"] += solved[:, :1]
        parts["fields"] += solved[:, 1:2]
        parts["bends"].copy_(solved[:, 2:])
        return step

    @staticmethod
    def _gather(parts: Parts) -> Tensor:
        totals = [parts[name].sum(1, keepdim=True) for name in ("weights", "fields")]
        return torch.cat([*totals, parts["bends"]], 1)
