"""A Bayesian network: a factor graph whose tables stay conditional laws however it is trained."""

from collections.abc import Iterable, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import accumulate
from typing import Any, Self, cast

import torch
from torch import Generator, Tensor, nn

from torchstein.data.states import show
from torchstein.data.table import Data
from torchstein.fitting.losses import Loss, Rows
from torchstein.fitting.optimisation import Metric
from torchstein.models.factor_graph.checks import unpacked_factors, zero_factors
from torchstein.models.factor_graph.elimination import Factor, draw_along
from torchstein.models.factor_graph.losses import RowLoss
from torchstein.models.factor_graph.model import FactorGraph
from torchstein.models.factor_graph.tables import FactorTables

# Files round their probabilities, some to two places.
ROUNDING = 0.025


def worst_total(log_table: Tensor) -> float:
    """Of a table's sums over its last site, the one that lies farthest from 1."""
    totals = log_table.detach().logsumexp(-1).exp().flatten()
    return float(totals[(totals - 1).abs().argmax()])


class ConditionalTables(FactorTables):
    """Tables whose values are the log softmax of their entries, over each table's last site."""

    laws: Tensor

    def __init__(self, scopes: Tensor, entries: Tensor, cardinalities: Sequence[int]) -> None:
        super().__init__(scopes, entries, cardinalities)
        lengths = self.shapes[:, -1].repeat_interleave(self.shapes[:, :-1].prod(1))
        self.n_laws = len(lengths)
        self.register_buffer("laws", torch.repeat_interleave(lengths), persistent=False)

    def values_of(self, entries: Tensor) -> Tensor:
        logs, laws = entries.masked_fill(self.forbidden, -torch.inf), self.laws.expand_as(entries)
        zeros = entries.new_zeros(*entries.shape[:-1], self.n_laws)
        largest = zeros.scatter_reduce(-1, laws, logs.detach(), "amax", include_self=False)
        logs = logs - largest.gather(-1, laws)
        totals = zeros.scatter_add(-1, laws, logs.exp())
        return (logs - totals.log().gather(-1, laws)).masked_fill(self.forbidden, 0)


class _LawMetric(Metric):
    """The Hessian diag(e) − eeᵀ/Σe + 2·ridge of each law, whose entries expect the shares e."""

    def __init__(self, expected: Tensor, ridge: Tensor, laws: Tensor) -> None:
        super().__init__((expected + 2 * ridge).to(ridge.dtype))
        self.laws, self.pull = laws.expand_as(expected), expected / self.diagonal
        self.slack = self._totals(2 * ridge * self.pull).clamp(min=1e-30)

    def _totals(self, values: Tensor) -> Tensor:
        return torch.zeros_like(values).scatter_add_(1, self.laws, values).gather(1, self.laws)

    def solve(self, gradient: Tensor) -> Tensor:
        shift = self.pull * self._totals(self.pull * gradient) / self.slack
        return gradient / self.diagonal + shift.to(gradient.dtype)


class _NetworkLoss(RowLoss):
    """The likelihood, with its exact curvature: a shift of one law's logits costs only ridge."""

    def metric(self, point: Tensor, ridge: Tensor) -> Metric:
        groups = cast(list[ConditionalTables], self.tables.groups)
        starts = accumulate((group.n_laws for group in groups), initial=0)
        laws = torch.cat([group.laws + start for group, start in zip(groups, starts, strict=False)])
        return _LawMetric(self.shares_between(point), ridge, laws)


class BayesianNetwork(FactorGraph):
    """log p(x) = Σ_i log p(x_i | its parents), on a graph without cycles.

    The parameters are the logits of these laws, so every fit keeps the graph's independences.

    Args:
        cardinalities: The number of states of each site.
        factors: For each site, ``((*parents, site), log_table)``, whose probabilities sum to 1
            over the last axis.
        names: The names of the sites. A factor may list names in place of indices.
        states: The values of each site. By default, 0 … q−1.

    >>> rain, wet = torch.tensor([0.8, 0.2]), torch.tensor([[0.75, 0.25], [0.0, 1.0]])
    >>> network = BayesianNetwork([2, 2], [((0,), rain.log()), ((0, 1), wet.log())])
    >>> network.prob_one([[0, 1]]).detach()
    tensor([[0.5000, 0.2500]])
    """

    _kind_of_tables = ConditionalTables

    def __init__(
        self,
        cardinalities: Iterable[int],
        factors: Iterable[tuple[Any, Any]],
        *,
        names: Iterable[str] | None = None,
        states: Any = None,
    ) -> None:
        super().__init__(cardinalities, factors, names=names, states=states)
        self._parents: dict[int, tuple[int, ...]] = {}
        for scope, table in self._parameter_tables():
            name = self.names[scope[-1]]
            if scope[-1] in self._parents:
                raise ValueError(f"site {name!r} comes last in two tables; list parents first")
            if abs((total := worst_total(table)) - 1) > ROUNDING:
                raise ValueError(
                    f"the probabilities of site {name!r} given its parents sum to {total:.3g}, "
                    "not 1; a table holds logarithms, and its last axis is the site's own"
                )
            self._parents[scope[-1]] = scope[:-1]
        if bare := [name for site, name in enumerate(self.names) if site not in self._parents]:
            raise ValueError(f"the network has no table for {show(bare)}")
        try:
            self._order = list(TopologicalSorter(self._parents).static_order())
        except CycleError as error:
            cycle = " → ".join(self.names[site] for site in error.args[1])
            raise ValueError(f"a Bayesian network has no cycle, unlike {cycle}") from None

    @property
    def parents(self) -> dict[str, tuple[str, ...]]:
        """The names of each site's parents."""
        return {
            name: tuple(self.names[parent] for parent in self._parents[site])
            for site, name in enumerate(self.names)
        }

    def _is_narrow(self) -> bool:
        return True

    @torch.no_grad()
    def _chain(self) -> list[Factor]:
        by_site = {scope[-1]: (scope, table) for scope, table in self.factors}
        return [by_site[site] for site in self._order]

    def initial_codes(self, n_rows: int, generator: Generator) -> Tensor:
        """Possible rows, in which each site is uniform on the states that its parents allow."""
        even = [(scope, table.isfinite().float().log()) for scope, table in self._chain()]
        return draw_along(even, n_rows, generator)

    def absorbed_probes(self) -> frozenset[str]:
        """A fit need not match the joint law of parents that the graph does not join."""
        scopes = {site: {site, *parents} for site, parents in self._parents.items()}
        joined = all(
            any(scopes[parent].issuperset(parents) for parent in parents)
            for parents in self._parents.values()
            if parents
        )
        return super().absorbed_probes() if joined else frozenset({"scale", "factor"})

    def penalised(self) -> list[nn.Parameter]:
        """None: a law's logits are fields, and a ridge would make its rare states common."""
        return []

    def fast_loss(self, rows: Rows) -> Loss:
        """The likelihood, which needs no log Z."""
        return _NetworkLoss(self, rows, self.tables, None)

    @classmethod
    def blank(  # type: ignore[override]
        cls,
        data: Data,
        edges: Tensor | None = None,
        *,
        scopes: Sequence[Sequence[int | str]] | None = None,
    ) -> Self:
        """Uniform laws. Each of ``scopes`` lists parents and then their child; others have none."""
        if edges is not None or scopes is None:
            raise ValueError(
                "a Bayesian network takes its arrows from scopes=, not graph=: "
                "for each site with parents, list them and then the site"
            )
        sizes = tuple(map(len, data.states))
        factors = zero_factors(sizes, data.names, None, scopes, ordered=True)
        children = {scope[-1] for scope, _ in factors if len(scope) > 1}
        laws = [(s, t.log_softmax(-1)) for s, t in factors if len(s) > 1 or s[0] not in children]
        return cls(sizes, laws, names=data.names, states=data.states).to(data.codes.device)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        sizes = [len(kind) for kind in config["states"]]
        logits = unpacked_factors(sizes, config["orders"], config["sites"], config["entries"])
        laws = [(scope, table.log_softmax(-1)) for scope, table in logits]
        model = cls(sizes, laws, names=config["names"], states=config["states"])
        # The parameters themselves come back, so that the recipe still knows them.
        for group in model.tables.groups:
            own = torch.cat([t.flatten() for scope, t in logits if len(scope) == group.order])
            group.entries.data.copy_(own.masked_fill(group.forbidden, 0))
        return model
