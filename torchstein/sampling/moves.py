"""Reversible moves. Each is a value, apart from the model and from the loop that runs it.

A move K is reversible if μ(x) K(x, y) = μ(y) K(y, x). Powers of such moves are reversible, and so
are sequences that read the same in both directions.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Generator, Tensor

from torchstein._support.randomness import uniform
from torchstein.model import Model

#: The exchanges in one short move of a wide row.
MOST_EXCHANGES = 32


class Move(Protocol):
    """From codes to new codes. With the (m, d) mask ``free``, the other cells stay as they are."""

    def __call__(
        self, model: Model, codes: Tensor, generator: Generator, free: Tensor | None = None
    ) -> Tensor: ...


@dataclass(frozen=True)
class Short:
    """The family's own ``move``, or its ``leap``. Under a mask, a sweep there and back."""

    leaps: bool = False

    def __call__(
        self, model: Model, codes: Tensor, generator: Generator, free: Tensor | None = None
    ) -> Tensor:
        if free is None:
            return (model.leap if self.leaps else model.move)(codes, generator)
        classes = model.colour_classes()
        return model.refill(codes, free, classes + classes[-2::-1], generator)


@dataclass(frozen=True)
class Jump:
    """The family's ``jump``, which changes all sites at once. Under a mask it does nothing."""

    def __call__(
        self, model: Model, codes: Tensor, generator: Generator, free: Tensor | None = None
    ) -> Tensor:
        return model.jump(codes, generator) if free is None else codes


@dataclass(frozen=True)
class Repeated:
    """One move, several times over."""

    move: Move
    times: int

    def __call__(
        self, model: Model, codes: Tensor, generator: Generator, free: Tensor | None = None
    ) -> Tensor:
        for _ in range(self.times):
            codes = self.move(model, codes, generator, free)
        return codes


@dataclass(frozen=True)
class Around:
    """``outer``, then ``inner``, then ``outer`` again."""

    outer: Move
    inner: Move

    def __call__(
        self, model: Model, codes: Tensor, generator: Generator, free: Tensor | None = None
    ) -> Tensor:
        for move in (self.outer, self.inner, self.outer):
            codes = move(model, codes, generator, free)
        return codes


@dataclass(frozen=True)
class Exchange:
    """Swap the values of two sites, by Barker's rule, ``steps`` times.

    It crosses conserved sums and one-hot groups, where no single site can change. With ``beta``,
    it is reversible for μ to that power.

    >>> import torchstein as ts
    >>> one_hot = ts.EnergyModel(lambda x: 1e3 * (x.sum(1) - 1) ** 2, 3, states=(0, 1))
    >>> rows = Exchange(8)(one_hot, torch.tensor([[1, 0, 0]] * 50), Generator().manual_seed(0))
    >>> rows.unique(dim=0).tolist()
    [[0, 0, 1], [0, 1, 0], [1, 0, 0]]
    """

    steps: int
    beta: float = 1.0

    @torch.no_grad()
    def __call__(
        self, model: Model, codes: Tensor, generator: Generator, free: Tensor | None = None
    ) -> Tensor:
        sizes = torch.tensor(model.cardinalities, device=codes.device)
        graph, density = model.interactions(), model.log_density(codes)
        for _ in range(self.steps):
            pairs = _unequal_pairs(codes, generator, free)
            if graph and len(graph[0]):
                # Half of the rows try an edge, a strong one by preference.
                picks = torch.multinomial(graph[1].double(), len(codes), True, generator=generator)
                pairs = pairs.where(uniform((len(codes), 1), generator) < 0.5, graph[0][picks])
            old = codes.gather(1, pairs)
            allowed = (old.flip(1) < sizes[pairs]).all(1)
            if free is not None:
                allowed &= free.gather(1, pairs).all(1)
            new = old.flip(1).where(allowed[:, None], old)
            codes = codes.scatter(1, pairs, new)
            offered = model.log_density(codes)
            gain = self.beta * (offered - density)
            accept = gain.isfinite() & (uniform(gain.shape, generator) < gain.sigmoid())
            codes.scatter_(1, pairs, new.where(accept[:, None], old))
            density = offered.where(accept, density)
        return codes


def needs_exchanges(model: Model, rows: Tensor, generator: Generator) -> bool:
    """Whether exchanges change some site in clearly more of these chains than sweeps do."""
    swept = (model.advance(rows, 2, generator) != rows).sum(0)
    exchanged = (Exchange(MOST_EXCHANGES)(model, rows, generator) != rows).sum(0)
    return bool((exchanged > 4 * swept + 5).any())


def _unequal_pairs(codes: Tensor, generator: Generator, free: Tensor | None) -> Tensor:
    """(m, 2): any site, and one with another value. The swap back is then just as likely."""
    lots = uniform(codes.shape, generator).add_(1)
    lots = lots if free is None else lots.mul_(free)
    first = lots.max(1, keepdim=True).indices
    second = lots.mul_(codes != codes.gather(1, first)).max(1, keepdim=True).indices
    return torch.cat([first, second], 1)


@dataclass(frozen=True)
class TemperedTransition:
    """Heat a row, cool it again, and keep the outcome by Metropolis's rule (Neal, 1996).

    Attributes:
        betas: Inverse temperatures that rise to 1.
    """

    betas: tuple[float, ...]

    def __call__(
        self, model: Model, codes: Tensor, generator: Generator, free: Tensor | None = None
    ) -> Tensor:
        hot, heating = model.anneal(codes, self.betas[::-1], generator, free)
        cold, cooling = model.anneal(hot, self.betas, generator, free)
        gain = heating + cooling
        accept = gain.isfinite() & (uniform(gain.shape, generator) < gain.exp())
        return torch.where(accept[:, None], cold, codes)
