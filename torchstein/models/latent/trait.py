"""Item response models with one standard normal trait: 2PL, graded and Rasch."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Generator, Tensor, nn
from torch.nn.functional import logsigmoid, pad

from torchstein._support.checks import check_count, check_shape, float_tensor
from torchstein._support.limits import check_size, rows_per_piece
from torchstein.data.states import per_site, show
from torchstein.data.table import Data
from torchstein.fitting.losses import Rows
from torchstein.fitting.optimisation import Metric
from torchstein.models.latent.likelihood import BlockMetric, MarginalLoss, Parts, frequencies
from torchstein.models.latent.mixture import Mixture, refuse_graph
from torchstein.results.parameters import Estimates, by_state

#: The trait's grid reaches this many standard deviations to each side.
REACH = 6


class Scores(NamedTuple):
    """Each row's trait: the (m,) mean of its posterior, and the (m,) standard deviation."""

    estimate: Tensor
    error: Tensor


class LatentTrait(Mixture):
    """P(x_i ≥ c | θ) = σ(a_i θ + d_ic), with items independent given a standard normal θ.

    This is the 2PL model for binary items and Samejima's graded model for ordered ones. With one
    slope for all items, it is the Rasch model. The parameters are those that R's mirt prints.

    Args:
        slopes: a, one for each item, or a single number that stays common to all in a fit.
        intercepts: d, of shape (items,) or (items, q − 1), falling along each row. An item with
            fewer than q states is padded with NaN.
        difficulties: b = −d / a, in place of ``intercepts``.
        n_nodes: The number of evenly spaced values of θ from −6 to 6. By default 61, or about
            12 √items if that is more, since more items pin θ down more finely.
        names: The names of the items.
        states: The values of the items, lowest first. By default, 0 … q-1.

    Attributes:
        slopes: The parameter a, of shape (items,), or (1,) if it is common.
        levels: The parameter that holds each item's first intercept, and then the inverse
            softplus of each fall to the next, so that no optimiser can put them out of order.

    >>> model = LatentTrait([1.0, 2.0, 1.5], difficulties=[-1.0, 0.0, 1.0])
    >>> model.scores([[1, 1, 0], [0, None, 0]]).estimate
    tensor([ 0.4204, -0.7288])
    """

    part_names = ("slopes", "levels")

    def __init__(
        self,
        slopes: Any,
        intercepts: Any = None,
        *,
        difficulties: Any = None,
        n_nodes: int | None = None,
        names: Iterable[str] | None = None,
        states: Any = None,
    ) -> None:
        if (intercepts is None) == (difficulties is None):
            raise ValueError("give either intercepts or difficulties")
        argument = "intercepts" if difficulties is None else "difficulties"
        slopes = float_tensor(slopes, "slopes")
        table = _by_item(intercepts if difficulties is None else difficulties, argument, slopes)
        if slopes.ndim:
            check_shape(slopes, f"slopes, for {len(table)} items,", (len(table),))
        if difficulties is not None:
            table = (-slopes.view(-1, 1) * table).masked_fill(table.isinf(), -torch.inf)
        states = _item_states(table, states, argument)
        if n_nodes is None:
            n_nodes = 1 + 2 * REACH * max(5, math.ceil(len(table) ** 0.5))
        check_size(check_count(n_nodes, "n_nodes", 3), table.numel())
        super().__init__(len(table), n_nodes, states=states, names=names)
        lacking = self.padding.T[:, 1:].to(table.device)
        falls = -table.diff(dim=1).masked_fill(lacking[:, 1:], -1)
        if len(bad := (falls <= 0).nonzero()):
            raise ValueError(
                f"the {argument} of item {self.names[bad[0, 0]]!r} are out of order: intercepts "
                "fall from each state to the next, and difficulties rise if the slope is positive"
            )
        levels = torch.cat([table[:, :1], falls + (-falls).expm1().neg().log()], 1)
        self.slopes = nn.Parameter(slopes.view(-1))
        self.levels = nn.Parameter(levels.masked_fill(lacking, 0))
        self.to(slopes.device, slopes.dtype)

    def extra_repr(self) -> str:
        return super().extra_repr() + ", equal_slopes=True" * self.equal_slopes

    @property
    def equal_slopes(self) -> bool:
        """Whether all items share one slope."""
        return len(self.slopes) == 1

    @property
    def nodes(self) -> Tensor:
        """(K,): the values of θ that the likelihood adds up."""
        like: dict[str, Any] = {"dtype": self.dtype, "device": self.device}
        return torch.linspace(-REACH, REACH, self.n_components, **like)

    @property
    def intercepts(self) -> Tensor:
        """(d, q − 1), with NaN for the states that an item lacks."""
        return _intercepts(self.levels).masked_fill(self.padding.T[:, 1:], torch.nan)

    @property
    def difficulties(self) -> Tensor:
        """(d, q − 1): the θ at which each state or a higher one has a chance of one half."""
        return -self.intercepts / self.slopes[:, None]

    @torch.no_grad()
    def scores(self, x: Any) -> Scores:
        """Each row's expected trait (EAP) and its standard error, given the values that it has."""
        nodes = self.nodes

        def moments(_: Tensor, joint: Tensor) -> Tensor:
            posterior = joint.softmax(1)
            mean = posterior @ nodes
            return torch.stack([mean, (posterior * (nodes - mean[:, None]) ** 2).sum(1).sqrt()], 1)

        return Scores(*self._per_row(moments, self.encode(x).codes).unbind(1))

    def drives(self, parts: Parts) -> Tensor:
        """(sets, K, q − 1, d): the log odds of each state or a higher one."""
        slopes, intercepts = parts["slopes"][:, None, None], _intercepts(parts["levels"]).mT
        return intercepts.contiguous()[:, None] + self.nodes[:, None, None] * slopes

    def components(self, parts: Parts) -> tuple[Tensor, Tensor]:
        # σ(u) − σ(v) = σ(u) σ(−v) (1 − exp(v − u)), and the last factor is σ(level).
        drives, lacking = self.drives(parts), self.padding[1:]
        above = logsigmoid(drives).masked_fill(lacking, 0)
        widths = logsigmoid(parts["levels"].mT[:, None, 1:])
        below = (above - drives + pad(widths, (0, 0, 1, 0))).masked_fill(lacking, 0)
        prior = (-self.nodes.square() / 2).log_softmax(0).expand(len(drives), -1)
        return prior, pad(above, (0, 0, 1, 0)) + pad(below, (0, 0, 0, 1))

    # Fitting and saving

    @classmethod
    def blank(  # type: ignore[override]
        cls,
        data: Data,
        edges: Tensor | None = None,
        *,
        equal_slopes: bool = False,
        n_nodes: int | None = None,
    ) -> Self:
        """Slopes of one, and intercepts that about match the items' frequencies."""
        refuse_graph(edges)
        if max(map(len, data.states)) < 2:
            raise ValueError("every column has a single value; list the others with states=")
        for name, states, ordered in zip(data.names, data.states, data.ordered, strict=True):
            if not ordered and len(states) > 2:
                raise ValueError(
                    f"column {name!r} holds the labels {show(states)}, whose order is not known; "
                    "list them from lowest to highest with states=, or fit LatentClass"
                )
        at_least = frequencies(data).flip(0).cumsum(0).flip(0)[1:].T
        slopes = torch.ones(() if equal_slopes else (data.n_sites,), device=data.codes.device)
        return cls(slopes, at_least.logit(), n_nodes=n_nodes, names=data.names, states=data.states)

    def starts(self, data: Data, n_starts: int, generator: Generator) -> Parts:
        """One start, whose slopes have the signs of the first principal component."""
        some = data.codes[:: 1 + len(data) // rows_per_piece(self.n_sites)]
        values = some.to(self.dtype).masked_fill(some < 0, torch.nan)
        centred = (values - values.nanmean(0)).nan_to_num()
        scaled = nn.functional.normalize(centred, dim=0)
        loadings = torch.linalg.svd(scaled, full_matrices=False).Vh[:1]
        slopes = loadings / loadings.square().mean().sqrt()
        plain = LatentTrait.blank(replace(data, ordered=(True,) * self.n_sites)).levels.data[None]
        return {"slopes": slopes.new_ones(1, 1) if self.equal_slopes else slopes, "levels": plain}

    def relabel(self) -> None:
        """Let the trait rise with most items."""
        if self.slopes.tanh().sum() < 0:
            self.slopes.data.neg_()

    def estimates(self) -> list[Estimates]:
        steps = by_state(self.names, self.states, range(1, self.n_states), "≥")
        return [
            Estimates("slope", self.slopes, [""] if self.equal_slopes else self.names),
            Estimates("intercept", self.intercepts, self.names if self.n_states == 2 else steps),
        ]

    def fast_loss(self, rows: Rows) -> MarginalLoss:
        return _TraitLoss(self, rows)

    def config(self) -> dict[str, Any]:
        return super().config() | {"n_nodes": self.n_components}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        levels, options = config["levels"], {k: config[k] for k in ("n_nodes", "names", "states")}
        falling = _intercepts(torch.zeros_like(levels))
        return cls(config["slopes"].squeeze(0), falling, **options)._restore(config)


class _TraitLoss(MarginalLoss):
    model: LatentTrait
    shrunk = "slopes"

    def gradient(self, parts: Parts, members: Tensor, counts: Tensor) -> Parts:
        chances, trials, inner = self._trials(parts, counts)
        excess = trials * chances - counts[:, :, 1:]
        by_level = (excess.sum(1).mT[..., None] * self._jacobian(parts)).sum(2)
        by_slope = self.model.nodes @ excess.sum(2)
        return {
            "slopes": by_slope.sum_to_size(parts["slopes"].shape),
            "levels": by_level - inner * parts["levels"].neg().sigmoid(),
        }

    @torch.no_grad()
    def metric(self, point: Tensor, ridge: Tensor) -> Metric:
        """One block for each item's slope and levels. A common slope is shared among them."""
        parts, nodes, d = self.parts(point), self.model.nodes, self.model.n_sites
        chances, trials, inner = self._trials(parts, self.expect(parts)[2])
        bends, jacobian = (trials * chances * (1 - chances)).movedim(1, 3), self._jacobian(parts)
        flat, tilted, curved = ((bends @ nodes**power).mT for power in range(3))
        blocks = pad(jacobian.mT @ (flat[..., None] * jacobian), (1, 0, 1, 0))
        blocks[..., 0, 1:] = blocks[..., 1:, 0] = (tilted[..., None] * jacobian).sum(2)
        share = 1 / d if self.model.equal_slopes else 1

        def by_item(parts: Parts) -> Tensor:
            slopes = share * parts["slopes"].expand(-1, d)
            return torch.cat([slopes[..., None], parts["levels"]], 2)

        def joined(items: Tensor, share: float) -> Tensor:
            slopes = (share * items[..., 0]).sum_to_size(parts["slopes"].shape)
            return self.join({"slopes": slopes, "levels": items[..., 1:]})

        widths = inner * parts["levels"].sigmoid() * parts["levels"].neg().sigmoid()
        own = torch.cat([curved.sum(2, keepdim=True), widths], 2)
        diagonal = blocks.diagonal(dim1=2, dim2=3)
        diagonal += own + 2 * by_item(self.parts(ridge.expand_as(point), frozen=1.0))
        diagonal *= 1 + 100 * torch.finfo(point.dtype).eps
        inverse = blocks.double().inverse().to(point.dtype)

        def step(gradient: Tensor) -> Tensor:
            pull = by_item(self.parts(gradient, frozen=0.0))
            return joined((inverse * pull[:, :, None]).sum(3), share)

        return BlockMetric(joined(diagonal, 1), step)

    def _trials(self, parts: Parts, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each cut's chance, the counts on its two sides, and those between it and the last cut."""
        present = ~self.model.padding[1:]
        trials = (counts[:, :, 1:] + counts[:, :, :-1]) * present
        inner = pad(counts[:, :, 1:-1].sum(1), (0, 0, 1, 0)) * present
        return self.model.drives(parts).sigmoid_(), trials, inner.mT

    @staticmethod
    def _jacobian(parts: Parts) -> Tensor:
        """(sets, d, q − 1, q − 1): the derivative of each intercept in each level."""
        rates = pad(-parts["levels"][..., 1:].sigmoid(), (1, 0), value=1)
        return rates[..., None, :].expand(-1, -1, rates.shape[2], -1).tril()


def _intercepts(levels: Tensor) -> Tensor:
    return torch.cat([levels[..., :1], logsigmoid(-levels[..., 1:])], -1).cumsum(-1)


def _by_item(values: Any, argument: str, like: Tensor) -> Tensor:
    """An (items, q − 1) table, with -inf where it was padded."""
    values = values.detach().cpu() if isinstance(values, Tensor) else values
    try:
        array = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{argument} must be numbers, padded with NaN: {error}") from None
    if array.ndim not in (1, 2) or not array.size:
        raise ValueError(
            f"{argument} must have shape (items,) or (items, states - 1), with at least two "
            f"states at some item, not {array.shape}"
        )
    array = np.where(np.isnan(array), -np.inf, array).reshape(len(array), -1)
    return float_tensor(array, argument, like=like, allow_zeros=True)


def _item_states(table: Tensor, states: Any, argument: str) -> Any:
    """The items' states, if the table has a number for each one above the lowest."""
    given = table.isfinite()
    states = [range(1 + n) for n in given.sum(1).tolist()] if states is None else states
    sizes = [len(kind) - 1 for kind in per_site(states, len(table))]
    needed = torch.arange(table.shape[1]) < torch.tensor(sizes)[:, None]
    if max(sizes) != table.shape[1] or (needed & ~given.cpu()).any():
        raise ValueError(
            f"{argument} must have one number for each state above an item's lowest, and NaN only "
            f"after those; it has {table.shape[1]} columns, for at most {max(sizes) + 1} states"
        )
    return states
