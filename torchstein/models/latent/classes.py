"""Latent class models: a mixture of independent sites with nothing tied."""

from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Generator, Tensor, nn
from torch.nn.functional import pad

from torchstein._support.checks import check_count, check_shape, float_tensor
from torchstein._support.limits import check_size
from torchstein._support.randomness import make_generator
from torchstein.data.table import Data
from torchstein.fitting.losses import Rows
from torchstein.fitting.optimisation import Metric
from torchstein.models.latent.likelihood import (
    BlockMetric,
    MarginalLoss,
    Parts,
    frequencies,
    one_hot,
)
from torchstein.models.latent.mixture import Mixture, refuse_graph
from torchstein.results.parameters import Estimates, by_state

#: A chance of zero becomes this, since printed zeros are rounded and a fit must be able to leave.
LEAST_CHANCE = 1e-12
#: Each printed chance may have been rounded to two decimals.
ROUNDING = 0.005


class LatentClass(Mixture):
    """p(x) = Σ_k shares[k] Π_i probabilities[k, i, x_i], for any categorical items.

    Args:
        shares: The size of each class. They add up to one.
        probabilities: Of shape (classes, items, q), where an item with fewer than q states is
            padded with zeros, or (classes, items) for the upper state of binary items. Any other
            chance of zero is taken as 10⁻¹².
        names: The names of the items.
        states: The values of the items. By default, 0 … q-1.

    Attributes:
        class_odds: The parameter that holds the log odds of each later class against the first.
        fields: The (classes, items, q − 1) log odds of each later state against the first.

    >>> model = LatentClass([0.75, 0.25], [[0.1, 0.2], [0.9, 0.6]])
    >>> model.posterior([[1, 1], [1, None]])
    tensor([[0.1000, 0.9000],
            [0.2500, 0.7500]])
    """

    part_names = ("class_odds", "fields")

    def __init__(
        self,
        shares: Any,
        probabilities: Any,
        *,
        names: Iterable[str] | None = None,
        states: Any = None,
    ) -> None:
        table = float_tensor(probabilities, "probabilities")
        if table.ndim not in (2, 3) or not table.numel():
            raise ValueError(
                "probabilities must have shape (classes, items) or (classes, items, states), "
                f"not {tuple(table.shape)}"
            )
        if table.ndim == 2:
            table, states = torch.stack([1 - table, table], 2), 2 if states is None else states
        shares = float_tensor(shares, "shares", like=table)
        check_shape(shares, f"shares, for {len(table)} classes,", (len(table),))
        if states is None:
            last = (table.any(0) * torch.arange(table.shape[2], device=table.device)).amax(1)
            states = [range(1 + state) for state in last.tolist()]
        super().__init__(table.shape[1], len(table), states=states, names=names)
        self.to(table.device, table.dtype)
        if table.shape[2] < self.n_states:
            raise ValueError(
                f"probabilities has {table.shape[2]} states, but an item has {self.n_states}"
            )
        table = table[..., : self.n_states].masked_fill(self.padding.T, 0)
        self.class_odds = nn.Parameter(_log_odds(_checked(shares, "shares")))
        fields = _log_odds(_checked(table, "probabilities"))
        self.fields = nn.Parameter(fields.masked_fill(self.padding.T[:, 1:], 0))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, classes={self.n_classes}"

    @property
    def n_classes(self) -> int:
        """The number of classes."""
        return self.n_components

    @property
    def shares(self) -> Tensor:
        """(classes,): the size of each class. A fit puts the largest first."""
        return self._own_components()[0].exp()

    @property
    def probabilities(self) -> Tensor:
        """(classes, d, q): each state's chance in each class, padded with zeros."""
        return self._own_components()[1].exp().masked_fill(self.padding, 0).mT

    def estimates(self) -> list[Estimates]:
        classes, first = [f"class {k}" for k in range(self.n_classes)], int(self.n_states == 2)
        cells = list(by_state(self.names, self.states, range(first, self.n_states)))
        chances = self.probabilities.masked_fill(self.padding.T, torch.nan)[..., first:]
        labels = (f"{cell} | {k}" for k in classes for cell in cells)
        free = self.n_classes * (sum(self.cardinalities) - self.n_sites)
        return [
            Estimates("share", self.shares, classes, self.n_classes - 1),
            Estimates("probability", chances, labels, free),
        ]

    def components(self, parts: Parts) -> tuple[Tensor, Tensor]:
        logits = pad(parts["fields"].mT, (0, 0, 1, 0)).masked_fill(self.padding, -torch.inf)
        prior = pad(parts["class_odds"], (1, 0)).log_softmax(1)
        return prior, logits.log_softmax(2).masked_fill(self.padding, 0)

    # Fitting and saving

    @classmethod
    def blank(  # type: ignore[override]
        cls,
        data: Data,
        edges: Tensor | None = None,
        *,
        n_classes: int = 2,
        generator: Generator | None = None,
    ) -> Self:
        """One random start: between classes that were alike, no gradient would choose."""
        refuse_graph(edges)
        if check_count(n_classes, "n_classes") > len(data):
            raise ValueError(f"n_classes={n_classes} is more than the {len(data):,} rows")
        table = frequencies(data).T.to(torch.get_default_dtype())
        check_size(n_classes, table.numel())
        shares = table.new_full((n_classes,), 1 / n_classes)
        model = cls(shares, table.expand(n_classes, -1, -1), names=data.names, states=data.states)
        generator = generator or make_generator(0, "start", model.device)
        model.fields.data.copy_(model.starts(data, 1, generator)["fields"][0])
        return model

    def starts(self, data: Data, n_starts: int, generator: Generator) -> Parts:
        """Each class lies between the frequencies and a random row, or wholly at random."""
        shape, overall = (n_starts, self.n_classes), frequencies(data)
        rows = torch.randint(len(data), shape, generator=generator, device=self.device)
        seeds = one_hot(data.codes[rows], self.n_states).unflatten(2, overall.shape)
        noise = torch.rand(seeds.shape, generator=generator, device=self.device)
        table = overall * (0.5 + noise) + seeds / 2
        table[1::2] = noise[1::2]
        fields = _log_odds(table.mT).masked_fill(self.padding.T[:, 1:], 0)
        return {"class_odds": fields.new_zeros(n_starts, self.n_classes - 1), "fields": fields}

    def relabel(self) -> None:
        """Put the classes in falling order of size."""
        odds, order = pad(self.class_odds.data, (1, 0)).sort(descending=True, stable=True)
        self.class_odds.data.copy_(odds[1:] - odds[0])
        self.fields.data.copy_(self.fields.data[order])

    def fast_loss(self, rows: Rows) -> MarginalLoss:
        return _ClassLoss(self, rows)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        first = pad(torch.zeros_like(config["fields"]), (1, 0), value=1)
        shares = first.new_full((len(first),), 1 / len(first))
        return cls(shares, first, names=config["names"], states=config["states"])._restore(config)


class _ClassLoss(MarginalLoss):
    model: LatentClass
    shrunk = "fields"

    def gradient(self, parts: Parts, members: Tensor, counts: Tensor) -> Parts:
        seen, expected = self._tallies(parts, members, counts)
        return {name: (expected[name] - seen[name])[..., 1:] for name in seen}

    @torch.no_grad()
    def metric(self, point: Tensor, ridge: Tensor) -> Metric:
        """Each multinomial's curvature diag(m) − m mᵀ / Σm, inverted by Sherman and Morrison."""
        parts = self.parts(point)
        seen, expected = self._tallies(parts, *self.expect(parts)[1:])
        ridges = self.split(2 * ridge.expand_as(point))
        # A chance far below what the rows show would otherwise get a huge step.
        masses = {name: seen[name].maximum(expected[name]) for name in ridges}
        diagonals = {name: masses[name][..., 1:] + ridges[name] for name in ridges}

        def step(gradient: Tensor) -> Tensor:
            steps = {}
            for name, pull in self.split(gradient).items():
                kept = masses[name][..., 1:] / diagonals[name]
                rest = masses[name][..., :1] + (kept * ridges[name]).sum(-1, keepdim=True)
                common = (kept * pull).sum(-1, keepdim=True) / rest.clamp(min=1e-30)
                steps[name] = pull / diagonals[name] + kept * common
            return self.join(steps)

        return BlockMetric(self.join(diagonals), step)

    def _tallies(self, parts: Parts, members: Tensor, counts: Tensor) -> tuple[Parts, Parts]:
        """The posterior's shares of each multinomial, and those that the parameters expect."""
        prior, tables = self.model.components(parts)
        values = (tables.exp() * counts.sum(2, keepdim=True)).masked_fill(self.model.padding, 0)
        classes = prior.exp() * members.sum(1, keepdim=True)
        return (
            {"class_odds": members, "fields": counts.mT},
            {"class_odds": classes, "fields": values.mT},
        )


def _checked(chances: Tensor, argument: str) -> Tensor:
    """``chances``, if they are laws along the last axis."""
    wrong = ((chances.sum(-1) - 1).abs() > ROUNDING * chances.shape[-1]) | (chances < 0).any(-1)
    if wrong.any():
        where = wrong.nonzero()[0].tolist()
        raise ValueError(
            f"{argument} must lie from 0 to 1 and add up to one, but {argument}{where or ''} is "
            f"{[round(chance, 4) for chance in chances[tuple(where)].tolist()]}"
        )
    return chances


def _log_odds(chances: Tensor) -> Tensor:
    logs = chances.clamp(min=LEAST_CHANCE).log()
    return logs[..., 1:] - logs[..., :1]
