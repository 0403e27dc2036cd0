"""A finite mixture of independent sites, whose likelihood and conditionals have closed forms."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Self

import torch
from torch import Generator, Tensor
from torch.nn.utils.parametrize import is_parametrized

from torchstein._support.checks import check_shape, float_tensor
from torchstein._support.limits import rows_per_piece
from torchstein._support.pieces import in_pieces
from torchstein._support.randomness import uniform
from torchstein.data.table import Data, code_dtype
from torchstein.model import Model
from torchstein.models.latent.likelihood import MarginalLoss, Parts, maximise, one_hot

#: The conditionals divide by chances, which stay above exp(−this), well inside float64.
LOG_RANGE = 200.0
#: The share of moves that forget the row. Items that pin the latent down would never let it move.
FRESH = 0.25


class Mixture(Model):
    """p(x) = Σ_k π_k Π_i P_k[i, x_i]. A family says how its parameters give π and P."""

    #: The names of the parameters.
    part_names: tuple[str, ...]
    padding: Tensor

    def __init__(
        self, n_sites: int, n_components: int, *, states: Any, names: Iterable[str] | None
    ) -> None:
        super().__init__(n_sites, states=states, names=names)
        self.n_components = n_components
        padding = torch.arange(self.n_states)[:, None] >= torch.tensor(self.cardinalities)
        self.register_buffer("padding", padding, persistent=False)

    @abstractmethod
    def components(self, parts: Parts) -> tuple[Tensor, Tensor]:
        """log π as (sets, K) and log P as (sets, K, q, d), from parameters with an axis of sets.

        log P is zero at the states that a site lacks.
        """

    @abstractmethod
    def fast_loss(self, rows: Any) -> MarginalLoss:
        """The exact negative log-likelihood."""

    @abstractmethod
    def starts(self, data: Data, n_starts: int, generator: Generator) -> Parts:
        """Up to so many sets of parameters from which to search for the likelihood's maximum."""

    @abstractmethod
    def relabel(self) -> None:
        """Choose the usual one of the labellings of the latent that give the same law."""

    def _own_components(self) -> tuple[Tensor, Tensor]:
        prior, tables = self.components({k: getattr(self, k)[None] for k in self.part_names})
        return prior[0], tables[0]

    def _per_row(
        self, function: Callable[[Tensor, Tensor], Tensor], codes: Tensor, cells: int = 0
    ) -> Tensor:
        """``function(rows, log p(row, k))``, a piece at a time. Missing values are summed out."""
        prior, tables = self._own_components()

        def piece(rows: Tensor) -> Tensor:
            shown = one_hot(rows, self.n_states).to(self.dtype)
            return function(rows, torch.addmm(prior, shown, tables.flatten(1).T))

        return in_pieces(piece, codes, 8 * (self.n_components + self.padding.numel()) + cells)

    @torch.no_grad()
    def posterior(self, x: Any) -> Tensor:
        """(m, K): the chance of each component, given the values that each row has."""
        return self._per_row(lambda _, joint: joint.softmax(1), self.encode(x).codes)

    # The law

    def log_density(self, codes: Tensor) -> Tensor:
        """(m,): the log-probability of the values that each row has."""
        return self._per_row(lambda _, joint: joint.logsumexp(1), codes)

    def log_z(self) -> float:
        """Zero, because ``log_density`` is normalised."""
        return 0.0

    def logits(self, codes: Tensor, sites: Tensor) -> Tensor:
        chances = self._chances()[..., sites].permute(2, 1, 0).contiguous()
        inverses, each = chances.reciprocal(), torch.arange(len(sites), device=codes.device)

        def piece(rows: Tensor, joint: Tensor) -> Tensor:
            # Dividing by a site's own chance leaves the posterior given the rest of the row.
            rest = inverses[each[:, None], rows[:, sites].T.long()] * _scaled(joint)
            return (rest @ chances.mT).log().transpose(0, 1).to(self.dtype)

        logits = self._per_row(piece, codes, 8 * len(sites) * self.n_components)
        return logits.masked_fill(self.padding.T[sites], -torch.inf)

    def log_odds(self, codes: Tensor) -> Tensor:
        low, high = self._chances().unbind(1)
        odds = torch.cat([high / low, low / high], 1)

        def piece(rows: Tensor, joint: Tensor) -> Tensor:
            weights = _scaled(joint)
            up, down = (weights @ odds / weights.sum(1, keepdim=True)).chunk(2, 1)
            return torch.where(rows > 0, down.reciprocal(), up).log().to(self.dtype)

        return self._per_row(piece, codes).masked_fill(self.padding[1], -torch.inf)

    def _chances(self) -> Tensor:
        return self._own_components()[1].double().clamp(min=-LOG_RANGE).exp()

    # Draws and moves

    @torch.no_grad()
    def draw(self, n_rows: int, generator: Generator) -> Tensor:
        blank = torch.tensor(-1, dtype=code_dtype(self.n_states), device=self.device)
        return self._redraw(blank.expand(n_rows, self.n_sites), generator)

    def advance(self, codes: Tensor, sweeps: int, generator: Generator) -> Tensor:
        return self.draw(len(codes), generator).to(codes.dtype)

    def move(self, codes: Tensor, generator: Generator) -> Tensor:
        """Draw the latent given the row, or now and then afresh, and a row given the latent."""
        fresh = uniform((len(codes), 1), generator) < FRESH
        return self._redraw(codes.masked_fill(fresh, -1), generator)

    def fast_impute(self, codes: Tensor, generator: Generator) -> Tensor:
        """The rows with their missing values drawn exactly, through the latent."""
        return torch.where(codes < 0, self._redraw(codes, generator), codes)

    @torch.no_grad()
    def _redraw(self, codes: Tensor, generator: Generator) -> Tensor:
        """New rows, each with a latent drawn given the values that the old row has."""

        def latent(rows: Tensor, joint: Tensor) -> Tensor:
            below = joint.softmax(1).cumsum(1)
            chance = uniform((len(rows), 1), generator) * below[:, -1:]
            return torch.searchsorted(below, chance)[:, 0]

        chances = self._own_components()[1].exp().masked_fill(self.padding, 0)
        at_least = chances.flip(1).cumsum(1).flip(1)[:, 1:].float().unbind(1)
        result = torch.zeros(codes.shape, dtype=codes.dtype, device=codes.device)
        step = rows_per_piece(16 * self.n_sites)
        pieces = zip(result.split(step), self._per_row(latent, codes).split(step), strict=True)
        for rows, latents in pieces:
            chance = uniform(rows.shape, generator)
            for tail in at_least:
                rows += chance < tail.index_select(0, latents)
        return result

    # Fitting and saving

    def sums_out_missing(self) -> bool:
        """The hand-written gradients know nothing of a user's reparametrisation."""
        return not is_parametrized(self)

    def penalised(self) -> list[torch.nn.Parameter]:
        """None. Slopes lie far from zero, so even the family test's weak ridge would bias them."""
        return []

    def estimators(self) -> Mapping[str, Callable[..., Any]]:
        def family(data: Data, *, generator: Generator, l1: float, l2: float | None) -> Any:
            return maximise(self, data, generator=generator)

        fit = partial(maximise, self)
        own: dict[str, Any] = {"likelihood": fit, "exact": fit, "family": family}
        return own if self.sums_out_missing() else {}

    def absorbed_probes(self) -> frozenset[str]:
        return frozenset({"site", "scale"})

    def _restore(self, config: dict[str, Any]) -> Self:
        """This model with the parameters of a ``config``, which a constructor would round."""
        for name, value in self.named_parameters():
            value.data = check_shape(float_tensor(config[name], name), name, tuple(value.shape))
        return self.to(self.device, self.dtype)

    def config(self) -> dict[str, Any]:
        return {**self.state_dict(), "names": self.names, "states": self.states}


def refuse_graph(edges: Tensor | None) -> None:
    """Raise ``ValueError`` if a fit was given a graph."""
    if edges is not None:
        raise ValueError("a latent model takes no graph: its latent joins every pair of sites")


def _scaled(joint: Tensor) -> Tensor:
    """The posterior up to a factor, in float64 and never so small that arithmetic slows down."""
    return (joint - joint.detach().amax(1, keepdim=True)).double().clamp(min=-2 * LOG_RANGE).exp()
