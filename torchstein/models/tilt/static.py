"""Tilts that are the same for every row: another temperature, or extra products of sites."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any

import torch
from torch import Generator, Tensor, nn

from torchstein._support.checks import check_shape, float_tensor
from torchstein._support.graphs import all_pairs
from torchstein._support.limits import WORKING_CELLS
from torchstein._support.pieces import in_pieces
from torchstein.model import Model
from torchstein.models.tilt.base import Tilt
from torchstein.models.tilt.folding import equivalent
from torchstein.models.tilt.stages import select
from torchstein.models.views import Readable
from torchstein.results.parameters import Estimates

if TYPE_CHECKING:
    import pandas as pd

Factors = list[tuple[Tensor, Tensor]]


class StaticTilt(Tilt):
    """Where its law is a sum of small tables, it moves as the built-in family that holds them."""

    def _mover(self) -> Any:
        return equivalent(self) or super()

    def draw(self, n_rows: int, generator: Generator) -> Tensor | None:
        return self._mover().draw(n_rows, generator)

    def resample(
        self,
        codes: Tensor,
        classes: Sequence[Tensor],
        generator: Generator,
        beta: Tensor | None = None,
    ) -> Tensor:
        return self._mover().resample(codes, classes, generator, beta)

    def refill(
        self,
        codes: Tensor,
        free: Tensor,
        classes: Sequence[Tensor],
        generator: Generator,
        beta: Tensor | None = None,
    ) -> Tensor:
        return self._mover().refill(codes, free, classes, generator, beta)

    @torch.no_grad()
    def anneal(
        self,
        codes: Tensor,
        betas: Sequence[float],
        generator: Generator,
        free: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        mover = self._mover()
        codes, weights = mover.anneal(codes, betas, generator, free)
        # The two densities differ by a constant, which any possible row shows.
        offset = (self.log_density(codes) - mover.log_density(codes)).double().nanmean()
        return codes, weights + offset.nan_to_num() * (betas[-1] - betas[0])

    def sweep_work(self) -> float:
        return self._mover().sweep_work()

    def advance(self, codes: Tensor, sweeps: int, generator: Generator) -> Tensor:
        return self._mover().advance(codes, sweeps, generator)

    def jump(self, codes: Tensor, generator: Generator) -> Tensor:
        return self._mover().jump(codes, generator)

    def move(self, codes: Tensor, generator: Generator) -> Tensor:
        return self._mover().move(codes, generator)

    def leap(self, codes: Tensor, generator: Generator) -> Tensor:
        return self._mover().leap(codes, generator)


class Tempered(StaticTilt):
    """log p(x) = β log base(x). A fit learns β alone, and the base's hard zeros stay.

    Args:
        base: The model at β = 1, which is copied.
        beta: The inverse temperature.

    >>> import torchstein as ts
    >>> base = ts.Ising.lattice((4, 4), coupling=0.1)
    >>> rows = ts.sample(Tempered(base, beta=2.0), 4000, rng=0)
    >>> round(ts.fit(Tempered(base), rows).beta.item(), 1)
    2.0
    """

    def __init__(self, base: Model, beta: Any = 1.0) -> None:
        super().__init__(base)
        self.base = copy.deepcopy(base).requires_grad_(False)
        self.beta = Readable(check_shape(float_tensor(beta, "beta", like=self._anchor), "beta", ()))

    def extra_repr(self) -> str:
        return f"beta={self.beta.item():.4g}"

    def scaled(self, values: Tensor) -> Tensor:
        return torch.where(values.isinf(), values, self.beta * values.nan_to_num(math.nan, 0, 0))

    def log_factors(self) -> Factors | None:
        factors = self.base.log_factors()
        return factors and [(scopes, self.scaled(tables)) for scopes, tables in factors]

    def resample(
        self,
        codes: Tensor,
        classes: Sequence[Tensor],
        generator: Generator,
        beta: Tensor | None = None,
    ) -> Tensor:
        if self.beta <= 0:
            return super().resample(codes, classes, generator, beta)
        return self.base.resample(codes, classes, generator, self._betas(codes, beta))

    def refill(
        self,
        codes: Tensor,
        free: Tensor,
        classes: Sequence[Tensor],
        generator: Generator,
        beta: Tensor | None = None,
    ) -> Tensor:
        if self.beta <= 0:
            return super().refill(codes, free, classes, generator, beta)
        return self.base.refill(codes, free, classes, generator, self._betas(codes, beta))

    def _betas(self, codes: Tensor, beta: Tensor | None) -> Tensor:
        return (self.beta.detach() * (1 if beta is None else beta)).expand(len(codes))

    def estimates(self) -> list[Estimates]:
        return [Estimates("beta", self.beta, [""])]

    def absorbed_probes(self) -> frozenset[str]:
        return frozenset({"scale"})

    def config(self) -> dict[str, Any]:
        return super().config() | {"beta": self.beta.detach()}


class Tilted(StaticTilt):
    """log p(x) = log base(x) + Σ_t sizes[t] Π_{i in term t} (1[x_i = a_ti] − centres[i, a_ti]).

    A fit learns the sizes, and those parameters of the base that are not frozen.

    Args:
        base: The model without the terms.
        sites: For each term, its distinct sites, by index or by name.
        sizes: The terms' coefficients. By default, zero.
        codes: For each term, the position of each of its states a_ti. By default, the last.
        centres: (d, q). By default zero, so that a pair's size is a log odds ratio.

    >>> import torchstein as ts
    >>> model = Tilted(ts.Independent([0.0] * 3), [(0, 1, 2)], [1.0])
    >>> model.prob_one([[1, 1, -1]]).detach()
    tensor([[0.5000, 0.5000, 0.7311]])
    """

    members: Tensor
    centres: Tensor

    def __init__(
        self,
        base: Model,
        sites: Iterable[Sequence[int | str]],
        sizes: Any = None,
        *,
        codes: Iterable[Sequence[int]] | None = None,
        centres: Any = None,
    ) -> None:
        super().__init__(base)
        d, q = self.n_sites, self.n_states
        self.sites = [self._checked(term) for term in sites]
        last = ([self.cardinalities[site] - 1 for site in term] for term in self.sites)
        self.codes = [tuple(map(int, term)) for term in (last if codes is None else codes)]
        width = max(map(len, self.sites), default=1)
        # Indicator d·q, which pads the terms, is always one.
        members = torch.full((len(self.sites), width), d * q)
        for row, term, states in zip(members, self.sites, self.codes, strict=True):
            pairs = list(zip(term, states, strict=True))
            if not all(0 <= code < self.cardinalities[site] for site, code in pairs):
                raise ValueError(f"the sites {term} have no states at the positions {states}")
            row[: len(term)] = torch.tensor([site * q + code for site, code in pairs])
        sizes = torch.zeros(len(members)) if sizes is None else sizes
        sizes = float_tensor(sizes, "sizes", like=self._anchor)
        centres = torch.zeros(d, q) if centres is None else centres
        centres = float_tensor(centres, "centres", like=self._anchor)
        self.sizes = Readable(check_shape(sizes, "sizes", (len(members),)))
        self.register_buffer("members", members.to(self.device))
        self.register_buffer("centres", check_shape(centres, "centres", (d, q)))

    def _checked(self, term: Sequence[int | str]) -> tuple[int, ...]:
        index = {name: site for site, name in enumerate(self.names)}
        sites = tuple(index.get(site, -1) if isinstance(site, str) else int(site) for site in term)
        if not sites or len(set(sites)) < len(sites) or not all(s in index.values() for s in sites):
            raise ValueError(f"a term needs distinct sites of the model, not {tuple(term)}")
        return sites

    def extra_repr(self) -> str:
        return f"terms={len(self.sites)}"

    @property
    def terms(self) -> "pd.DataFrame":
        """A row for each term: its ``sites``, their ``names`` and ``states``, and its ``size``."""
        import pandas as pd

        states = [
            tuple(self.states[site][code] for site, code in zip(*term, strict=True))
            for term in zip(self.sites, self.codes, strict=True)
        ]
        names = [tuple(self.names[site] for site in term) for term in self.sites]
        return pd.DataFrame(
            {"sites": self.sites, "names": names, "states": states, "size": self.sizes.tolist()}
        )

    def _factors(self, codes: Tensor) -> Tensor:
        """(m, terms, order): each term's centred indicators."""
        padding = self.members == self.centres.numel()
        members = self.members.masked_fill(padding, 0)
        shown = codes[:, members // self.n_states] == members % self.n_states
        return (shown.to(self.dtype) - self.centres.flatten()[members]).masked_fill(padding, 1)

    def extra(self, codes: Tensor) -> Tensor:
        def piece(rows: Tensor) -> Tensor:
            return self._factors(rows).prod(2) @ self.sizes

        return in_pieces(piece, codes, 4 * self.members.numel())

    def shifts(self, codes: Tensor, *inputs: Tensor) -> Tensor:
        factors, d = self._factors(codes), self.n_sites
        ones = torch.ones_like(factors[..., :1])
        before = torch.cat([ones, factors[..., :-1]], 2).cumprod(2)
        after = torch.cat([factors[..., 1:], ones], 2).flip(2).cumprod(2).flip(2)
        gains = (before * after * self.sizes[:, None]).flatten(1)
        table = gains.new_zeros(len(codes), self.centres.numel() + 1)
        table = table.index_add(1, self.members.flatten(), gains)[:, :-1].unflatten(1, (d, -1))
        return table[..., 1:] - table[..., :1] if self.n_states == 2 else table

    def resample(
        self,
        codes: Tensor,
        classes: Sequence[Tensor],
        generator: Generator,
        beta: Tensor | None = None,
    ) -> Tensor:
        """At sites that are in no term, the base's own sweep is this model's."""
        if same := equivalent(self):
            return same.resample(codes, classes, generator, beta)
        termed = {site for term in self.sites for site in term}
        for plain, run in groupby(classes, lambda sites: termed.isdisjoint(sites.tolist())):
            sweep = self.base.resample if plain else partial(Model.resample, self)
            codes = sweep(codes, tuple(run), generator, beta)
        return codes

    def interactions(self) -> tuple[Tensor, Tensor] | None:
        if (graph := self.base.interactions()) is None:
            return None
        d, order = self.n_sites, self.members.shape[1]
        pairs = (self.members // self.n_states)[:, all_pairs(order, self.device)]
        strengths = (self.sizes.detach().abs() / 4)[:, None].expand(pairs.shape[:2])
        kept = (pairs < d).all(2) & (strengths > 0)
        pairs, strengths = (
            torch.cat([graph[0], pairs[kept]]),
            torch.cat([graph[1], strengths[kept]]),
        )
        keys, slots = (pairs.amin(1) * d + pairs.amax(1)).unique(return_inverse=True)
        totals = strengths.new_zeros(len(keys)).index_add_(0, slots, strengths)
        return torch.stack([keys // d, keys % d], 1), totals

    def log_factors(self) -> Factors | None:
        factors, q = self.base.log_factors(), self.n_states
        if factors is None or len(self.sites) * q ** self.members.shape[1] > WORKING_CELLS:
            return None
        orders = (self.members < self.centres.numel()).sum(1)
        for order in orders.unique().tolist():
            members, tables = self.members[orders == order, :order], self.sizes[orders == order]
            shown = nn.functional.one_hot(members % q, q).double()
            for axis, factor in enumerate(
                (shown - self.centres.take(members)[..., None]).unbind(1)
            ):
                tables = tables[..., None] * factor.view(-1, *[1] * axis, q)
            factors = [*factors, (members // q, tables)]
        return factors

    def estimates(self) -> list[Estimates]:
        terms = (
            ", ".join(f"{self.names[i]}={self.states[i][k]}" for i, k in zip(*term, strict=True))
            for term in zip(self.sites, self.codes, strict=True)
        )
        return [*self.base.estimates(), Estimates("term", self.sizes, terms)]

    def estimators(self) -> Mapping[str, Callable[..., Any]]:
        return {"refine": partial(select, self)}

    def take_terms(self, other: "Tilted") -> None:
        """Replace this model's terms by those of another on the same sites."""
        for name in ("sites", "codes", "sizes", "members", "centres"):
            setattr(self, name, getattr(other, name))

    def penalised(self) -> list[nn.Parameter]:
        return [*super().penalised(), self.sizes]

    def config(self) -> dict[str, Any]:
        own = {"sites": self.sites, "codes": self.codes, "centres": self.centres}
        return super().config() | own | {"sizes": self.sizes.detach()}
