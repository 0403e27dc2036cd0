"""The ordinal Markov random field, for Likert items."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np
import torch
from torch import Generator, Tensor
from torch.nn.functional import pad

from torchstein._support.checks import float_tensor
from torchstein._support.limits import check_size
from torchstein._support.randomness import uniform
from torchstein.data.states import show
from torchstein.data.table import Data
from torchstein.fitting.field_losses import FieldLoss, Parts, Piece
from torchstein.fitting.losses import Loss, Rows
from torchstein.models.padding import padded_fields
from torchstein.models.pairwise.base import Pairwise, allowed_pairs
from torchstein.models.pairwise.ising import Ising
from torchstein.models.views import derived
from torchstein.results.parameters import Estimates, by_state


class Ordinal(Pairwise):
    """log p(x) = Σ_{i<j} J[i, j] x_i x_j + Σ_i t[i, x_i], where x_i counts 0, 1, … up the states.

    This is the ordinal MRF of the R package bgms: one coupling for each pair, however many states
    there are, and a threshold for each state above the lowest, whose own is zero.

    Args:
        couplings: J, symmetric with a zero diagonal, dense or sparse.
        thresholds: t, of shape (d, q − 1). A site with fewer than q states is padded with -inf.
        edges: (edges, 2) pairs of sites. ``couplings`` then holds one number for each.
        names: The names of the sites.
        states: The values of the sites, lowest first. By default, 0 … q-1.

    Attributes:
        edges: The pairs i < j that may interact.
        weights: The parameter that holds J at ``edges``.
        fields: The parameter t, which is zero in the padding.

    >>> model = Ordinal([[0, 0.5], [0.5, 0]], torch.zeros(2, 2), states=["low", "mid", "high"])
    >>> model.conditionals([["low", "high"]])[0, 0].detach()
    tensor([0.0900, 0.2447, 0.6652])
    """

    padding: Tensor

    def __init__(
        self,
        couplings: Any,
        thresholds: Any,
        *,
        edges: Any = None,
        names: Iterable[str] | None = None,
        states: Any = None,
    ) -> None:
        table = float_tensor(thresholds, "thresholds", allow_zeros=True)
        if table.ndim != 2 or not table.numel():
            raise ValueError(
                f"thresholds must have shape (sites, states - 1), not {tuple(table.shape)}"
            )
        # The couplings obey the same rules as an Ising model's.
        graph = Ising(
            couplings, None if edges is None else torch.zeros(len(table)), edges=edges, names=names
        )
        if graph.n_sites != len(table):
            raise ValueError(
                f"thresholds has {len(table)} rows, but couplings has {graph.n_sites} sites"
            )
        table, states, padding = padded_fields(pad(table, (1, 0)), states, graph.weights)
        weights, fields = graph.weights.detach(), table[:, 1:].contiguous()
        super().__init__(graph.edges, weights, fields, states=states, names=graph.names)
        self.register_buffer("padding", padding, persistent=False)

    @classmethod
    def blank(cls, data: Data, edges: Tensor | None = None) -> Self:  # type: ignore[override]
        for name, states, ordered in zip(data.names, data.states, data.ordered, strict=True):
            if not ordered:
                raise ValueError(
                    f"column {name!r} holds the labels {show(states)}, whose order is not known; "
                    "list them from lowest to highest with states=, or fit Potts"
                )
        edges = allowed_pairs(data, edges, 1)
        weights = torch.zeros(len(edges), device=data.codes.device)
        thresholds = weights.new_zeros(data.n_sites, max(map(len, data.states)) - 1)
        return cls(weights, thresholds, edges=edges, names=data.names, states=data.states)

    @property
    def couplings(self) -> Tensor:
        """The symmetric (d, d) matrix J."""
        check_size(self.n_sites, self.n_sites)
        return derived(self._matrix(), "couplings", "weights")

    @property
    def thresholds(self) -> Tensor:
        """(d, q − 1): t for the states above the lowest, and -inf for those that a site lacks."""
        return derived(self._table()[:, 1:], "thresholds", "fields")

    def logits(self, codes: Tensor, sites: Tensor) -> Tensor:
        return self._rest_scores(codes)[:, sites, None] * self._scores() + self._table()[sites]

    def log_density(self, codes: Tensor) -> Tensor:
        own = self._table().T.gather(0, codes.long())
        return (own + codes * self._rest_scores(codes) / 2).sum(1)

    def log_factors(self) -> list[tuple[Tensor, Tensor]]:
        sites, scores = torch.arange(self.n_sites, device=self.device), self._scores().double()
        return [
            (sites[:, None], pad(self.fields.double(), (1, 0))),
            (self.edges, self.weights.double()[:, None, None] * scores.outer(scores)),
        ]

    @torch.no_grad()
    def jump(self, codes: Tensor, generator: Generator) -> Tensor:
        """Turn every scale upside down, by Barker's rule."""
        turned = ((~self.padding).sum(1) - 1 - codes).to(codes.dtype)
        gain = self.log_density(turned) - self.log_density(codes)
        return torch.where(
            (uniform(gain.shape, generator) < gain.sigmoid())[:, None], turned, codes
        )

    def fast_loss(self, rows: Rows) -> Loss | None:
        return _OrdinalLoss(self, rows, self.edges) if self._is_dense() else None

    def estimates(self) -> list[Estimates]:
        labels = by_state(self.names, self.states, range(1, self.n_states))
        return [self._coupling_estimates(), Estimates("threshold", self._table()[:, 1:], labels)]

    def absorbed_probes(self) -> frozenset[str]:
        """One coupling cannot absorb the probes of every pair of states."""
        return frozenset({"site", "scale"})

    def config(self) -> dict[str, Any]:
        config = super().config()
        config["thresholds"] = config.pop("fields")
        return config

    def _kernel(self) -> tuple[Callable[..., Tensor], Tensor]:
        from torchstein._compiled.potts import sweep

        scores = np.arange(self.n_states, dtype=np.float32)

        def as_potts(codes: Tensor, edges: np.ndarray, weights: np.ndarray, *rest: Any) -> Tensor:
            return sweep(codes, edges, weights[:, None, None] * np.outer(scores, scores), *rest)

        return as_potts, self._table()

    def _scores(self) -> Tensor:
        return torch.arange(self.n_states, dtype=self.dtype, device=self.device)

    def _table(self) -> Tensor:
        return pad(self.fields, (1, 0)).masked_fill(self.padding, -torch.inf)

    def _rest_scores(self, codes: Tensor) -> Tensor:
        """(m, d): Σ_j J[i, j] x_j."""
        scores, (first, second) = codes.to(self.dtype), self.edges.T
        if self._is_dense():
            return scores @ self._matrix()
        total = torch.zeros_like(scores).index_add(1, first, scores[:, second] * self.weights)
        return total.index_add(1, second, scores[:, first] * self.weights)


class _OrdinalLoss(FieldLoss):
    """States lie along axis 1 of (sets, q, rows, d) arrays, where short sums are fast."""

    def __init__(self, model: Ordinal, rows: Rows, edges: Tensor) -> None:
        super().__init__(model, rows, edges)
        self.levels, self.padding = model._scores(), model.padding

    def scores(self, codes: Tensor) -> Tensor:
        return codes.to(self.model.dtype)

    def slopes(self, field: Tensor, piece: Piece, parts: Parts) -> tuple[Tensor, Tensor, Parts]:
        logs, seen = self._log_conditionals(field, parts), piece.codes.long()[:, None]
        loss = -(logs.gather(1, seen)[:, 0] * piece.shares).sum((1, 2))
        excess = logs.exp_().scatter_add_(1, seen, field.new_full((), -1).expand_as(seen))
        excess *= piece.shares[:, None]
        return loss, self._mean(excess, self.levels), {"fields": excess[:, 1:].sum(2).mT}

    def bends(self, field: Tensor, piece: Piece, parts: Parts) -> tuple[Tensor, Parts]:
        chance = self._log_conditionals(field, parts).exp_()
        variance = self._mean(chance, self.levels**2) - self._mean(chance, self.levels) ** 2
        own = (chance * (1 - chance) * piece.shares[:, None])[:, 1:].sum(2).mT
        return variance.clamp(min=0) * piece.shares, {"fields": own}

    def shift(self, change: Tensor) -> Tensor:
        return change[..., None] * (self.levels * ~self.padding)[:, 1:]

    def unshift(self, gradient: Tensor) -> Tensor:
        return (gradient * (self.levels * ~self.padding)[:, 1:]).sum(2)

    def _log_conditionals(self, field: Tensor, parts: Parts) -> Tensor:
        table = pad(parts["fields"], (1, 0)).masked_fill(self.padding, -torch.inf).mT.contiguous()
        return torch.addcmul(
            table[:, :, None], field[:, None], self.levels[:, None, None]
        ).log_softmax(1)

    @staticmethod
    def _mean(chance: Tensor, values: Tensor) -> Tensor:
        return (values[None] @ chance.flatten(2)).view_as(chance[:, 0])
