"""A general Markov random field, given by tables."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import combinations, product
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Generator, Tensor, nn

from torchstein._support.graphs import all_pairs
from torchstein._support.pieces import in_pieces
from torchstein.data.table import Data
from torchstein.fitting.losses import Loss, Rows
from torchstein.model import Model
from torchstein.models.factor_graph.checks import (
    checked_cardinalities,
    checked_factors,
    unpacked_factors,
    zero_factors,
)
from torchstein.models.factor_graph.constraints import (
    FEWEST_SEARCHES,
    draw_by_softening,
    possible_rows,
    tied_sites,
)
from torchstein.models.factor_graph.elimination import (
    MOST_CELLS,
    Factor,
    Plan,
    as_chain,
    draw_along,
    plan_elimination,
)
from torchstein.models.factor_graph.losses import BlockLoss, RowLoss
from torchstein.models.factor_graph.tables import FactorSet, FactorTables
from torchstein.results.parameters import Estimates

# The table entries that elimination may take: in a move, and where hard zeros need it.
MOVE_CELLS, CONSTRAINED_CELLS = 2**18, 2**22
# Elimination visits the sites one by one, so past this many it serves only for hard zeros.
ELIMINATED_SITES = 2000
# The test probes this many of the strongest factors on three or more sites.
PROBED_FACTORS = 1024

# Each model's last elimination and the tables that it came from, where no copy or file takes it.
_CHAINS: WeakKeyDictionary[Model, tuple[Tensor, list[Factor]]] = WeakKeyDictionary()


class FactorGraph(Model):
    """log p(x) = Σ_f table_f[x_i for i in the sites of f].

    An entry of -inf is a hard zero, and training leaves it so. In a row that is itself
    impossible, a site's conditional falls on the states that break the fewest constraints.

    Args:
        cardinalities: The number of states of each site.
        factors: Pairs ``(sites, log_table)``. Axis k of the table belongs to ``sites[k]``.
        names: The names of the sites. A factor may list names in place of indices.
        states: The values of each site. By default, 0 … q−1.

    >>> never_both = [[0.0, 0.0], [0.0, -torch.inf]]
    >>> FactorGraph([2, 2], [((0, 1), never_both)]).prob_one([[1, 0]]).detach()
    tensor([[0.5000, 0.0000]])
    """

    _absent: Tensor
    _kind_of_tables = FactorTables

    def __init__(
        self,
        cardinalities: Iterable[int],
        factors: Iterable[tuple[Any, Any]],
        *,
        names: Iterable[str] | None = None,
        states: Any = None,
    ) -> None:
        sizes = checked_cardinalities(cardinalities)
        states = list(map(range, sizes)) if states is None else states
        super().__init__(len(sizes), states=states, names=names)
        for name, size, listed in zip(self.names, sizes, self.cardinalities, strict=True):
            if size != listed:
                raise ValueError(f"site {name!r} has cardinality {size}, but {listed} states")
        checked = checked_factors(factors, sizes, self.names)
        self.tables = FactorSet(checked, sizes, self._kind_of_tables)
        absent = torch.arange(self.n_states) >= torch.tensor(sizes)[:, None]
        self.register_buffer("_absent", absent.to(self.device), persistent=False)

    @property
    def factors(self) -> list[Factor]:
        """Each factor's sites and log table, in the order given."""
        return self.tables.factors()

    def _parameter_tables(self) -> list[Factor]:
        groups = self.tables.groups
        return self.tables.factors([g.entries.masked_fill(g.forbidden, -torch.inf) for g in groups])

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, factors={len(self.tables.orders)}"

    # Conditionals and structure

    def logits(self, codes: Tensor, sites: Tensor) -> Tensor:
        def sums(values: list[Tensor]) -> Tensor:
            return self.tables.site_sums(values, codes, sites, self.dtype)

        ruled_out = self._absent[sites]
        if self.tables.has_hard_zeros:
            broken = sums([group.forbidden for group in self.tables.groups])
            broken = broken.masked_fill(ruled_out, torch.inf)
            ruled_out = broken > broken.amin(2, keepdim=True)
        logits = sums([group.values() for group in self.tables.groups])
        return logits.masked_fill(ruled_out, -torch.inf)

    def log_density(self, codes: Tensor) -> Tensor:
        return self.tables.totals(codes, self.dtype)

    def log_factors(self) -> list[tuple[Tensor, Tensor]]:
        batches = defaultdict(list)
        for scope, table in self.factors:
            batches[table.shape].append((scope, table.double()))
        columns = (zip(*batch, strict=True) for batch in batches.values())
        return [
            (torch.tensor(scopes, device=self.device), torch.stack(tables))
            for scopes, tables in columns
        ]

    def interactions(self) -> tuple[Tensor, Tensor]:
        keys = [torch.zeros(0, dtype=torch.long, device=self.device)]
        strengths = [torch.zeros(0, dtype=self.dtype, device=self.device)]
        for group in self.tables.groups:
            pairs = group.scopes[:, all_pairs(group.order, self.device)]
            keys.append((pairs.amin(2) * self.n_sites + pairs.amax(2)).flatten())
            strengths.append(group.strengths().repeat_interleave(pairs.shape[1]))
        edges, slots = torch.cat(keys).unique(return_inverse=True)
        totals = strengths[0].new_zeros(len(edges)).index_add_(0, slots, torch.cat(strengths))
        edges, totals = edges[totals > 0], totals[totals > 0]
        return torch.stack([edges // self.n_sites, edges % self.n_sites], 1), totals

    # Draws and moves

    @cached_property
    def _plan(self) -> Plan | None:
        if self.n_sites > ELIMINATED_SITES and not self.tables.has_hard_zeros:
            return None
        scopes = (scope for group in self.tables.groups for scope in group.scopes.tolist())
        return plan_elimination(self.cardinalities, scopes, MOST_CELLS)

    def _is_narrow(self) -> bool:
        """Whether elimination is cheap enough for every move, and every step of a fit."""
        most = CONSTRAINED_CELLS if self.tables.has_hard_zeros else MOVE_CELLS
        return self._plan is not None and self._plan.cells <= most

    @torch.no_grad()
    def _chain(self) -> list[Factor] | None:
        """The law as one conditional for each site, if the graph is narrow."""
        if not self._plan:
            return None
        now = torch.cat([self._anchor, *(group.log_entries() for group in self.tables.groups)])
        then, chain = _CHAINS.get(self, (None, []))
        if then is None or then.device != now.device or not then.equal(now):
            chain = as_chain(self.cardinalities, self.factors, self._plan, self.device)
            _CHAINS[self] = now, chain
        return chain

    def _softened(self, penalty: float) -> Self:
        model = copy.deepcopy(self)
        for group in model.tables.groups:
            group.soften(penalty)
        return model

    def draw(self, n_rows: int, generator: Generator) -> Tensor | None:
        """Exact rows if the graph is narrow. If not, hard zeros are softened for the chains."""
        if chain := self._chain():
            return draw_along(chain, n_rows, generator)
        if not self.tables.has_hard_zeros:
            return None
        self.initial_codes(1, generator)  # Contradictory constraints get their own error.
        return draw_by_softening(self, self._softened, n_rows, generator)

    @torch.no_grad()
    def initial_codes(self, n_rows: int, generator: Generator) -> Tensor:
        """Possible rows: uniform if the constraints' own graph is narrow, else by annealing."""
        if not self.tables.has_hard_zeros:
            return super().initial_codes(n_rows, generator)
        rules = [
            (scope, table.isfinite().to(table.dtype).log())
            for scope, table in self.factors
            if table.isinf().any()
        ]
        if plan := plan_elimination(
            self.cardinalities, (scope for scope, _ in rules), CONSTRAINED_CELLS
        ):
            chain = as_chain(self.cardinalities, rules, plan, self.device)
            return draw_along(chain, n_rows, generator)
        violations = FactorGraph(self.cardinalities, rules)._softened(1.0)
        classes = violations.colour_classes()
        codes = super().initial_codes(max(n_rows, FEWEST_SEARCHES), generator)
        for sweeps in (1, 8, 64):
            left = self.log_density(codes).isinf().nonzero()[:, 0]
            rows = codes[left]
            for penalty in [*torch.linspace(1, 8, 15).tolist(), 30.0] if len(left) else []:
                beta = torch.full((len(rows),), penalty, dtype=self.dtype, device=self.device)
                rows = violations.resample(rows, classes * sweeps, generator, beta)
            codes[left] = rows
        return possible_rows(self, codes, generator)[:n_rows]

    def resample(
        self,
        codes: Tensor,
        classes: Sequence[Tensor],
        generator: Generator,
        beta: Tensor | None = None,
    ) -> Tensor:
        if self.tables.runs_compiled(codes, sum(map(len, classes))):
            return self.tables.sweep(codes, torch.cat(tuple(classes)), 1, generator, beta)
        return super().resample(codes, classes, generator, beta)

    def refill(
        self,
        codes: Tensor,
        free: Tensor,
        classes: Sequence[Tensor],
        generator: Generator,
        beta: Tensor | None = None,
    ) -> Tensor:
        if self.tables.runs_compiled(codes, sum(map(len, classes))):
            return self.tables.sweep(codes, torch.cat(tuple(classes)), 1, generator, beta, free)
        return super().refill(codes, free, classes, generator, beta)

    def sweep_work(self) -> float:
        return 3000 + 5 * self.n_states * sum(self.tables.orders)

    def advance(self, codes: Tensor, sweeps: int, generator: Generator) -> Tensor:
        if self.tables.runs_compiled(codes, sweeps * self.n_sites):
            return self.tables.sweep(codes, torch.arange(self.n_sites), sweeps, generator, None)
        return super().advance(codes, sweeps, generator)

    def move(self, codes: Tensor, generator: Generator) -> Tensor:
        """Where it is cheap, a fresh exact row, which no constraint or barrier holds back."""
        if self._is_narrow() and (chain := self._chain()):
            return draw_along(chain, len(codes), generator).to(codes.dtype)
        return super().move(codes, generator)

    # The test

    def _probed(self) -> list[tuple[FactorTables, Tensor]]:
        groups = [group for group in self.tables.groups if group.order > 2]
        share = PROBED_FACTORS // max(1, len(groups))
        return [
            (group, group.strengths().argsort(descending=True, stable=True)[:share].sort().values)
            for group in groups
        ]

    @torch.no_grad()
    def summaries(self, codes: Tensor) -> dict[str, Tensor]:
        """The values of factors on three or more sites, whose strength pairs cannot check."""
        probed = self._probed()

        def piece(rows: Tensor) -> Tensor:
            columns = rows.T.contiguous()
            values = [group.values().take(group.locate(columns, some)) for group, some in probed]
            return torch.cat(values).T

        cells = 4 * sum(len(some) for _, some in probed) + self.n_sites
        return {"factor": in_pieces(piece, codes, cells)} if probed else {}

    def summary_name(self, kind: str, index: int) -> str:
        scopes = [scope for group, some in self._probed() for scope in group.scopes[some].tolist()]
        return "the factor on " + ", ".join(self.names[site] for site in scopes[index])

    def absorbed_probes(self) -> frozenset[str]:
        kinds = {"scale", "slope", "edge", "factor"}
        for order, more in enumerate((["site"], ["pair", "population"], ["triple"]), 1):
            covered = [
                group.scopes.sort(1).values[
                    :, torch.combinations(torch.arange(group.order), order).view(-1, order)
                ]
                for group in self.tables.groups
                if group.order >= order
            ]
            subsets = torch.cat([part.flatten(0, 1) for part in covered]) if covered else None
            if subsets is not None and len(subsets.unique(dim=0)) == math.comb(self.n_sites, order):
                kinds.update(more)
        return frozenset(kinds)

    # Fitting and saving

    @classmethod
    def blank(  # type: ignore[override]
        cls,
        data: Data,
        edges: Tensor | None = None,
        *,
        scopes: Sequence[Sequence[int | str]] | None = None,
    ) -> Self:
        """A table of zeros on each site, on each of ``edges`` and on each of ``scopes``.

        With neither, every pair has one.
        """
        sizes = tuple(map(len, data.states))
        factors = zero_factors(sizes, data.names, edges, scopes)
        return cls(sizes, factors, names=data.names, states=data.states).to(data.codes.device)

    def fast_loss(self, rows: Rows) -> Loss | None:
        """No single site's conditional weighs islands, so sites that zeros tie count as one."""
        if not self.tables.has_hard_zeros or not (blocks := tied_sites(self.factors)):
            return None
        if self._plan and self._is_narrow():
            return RowLoss(self, rows, self.tables, self._plan)
        return BlockLoss(self, rows, self.tables, blocks, MOVE_CELLS)

    def estimates(self) -> list[Estimates]:
        def cells(scope: Sequence[int]) -> Iterable[str]:
            values = ([f"{self.names[i]}={state}" for state in self.states[i]] for i in scope)
            yield from map(", ".join, product(*values))

        counted: set[tuple[int, ...]] = set()

        def free(scope: Sequence[int]) -> int:
            """The interactions within this scope that no earlier factor holds."""
            new = {s for k in range(len(scope)) for s in combinations(sorted(scope), k + 1)}
            new -= counted
            counted.update(new)
            return sum(math.prod(self.cardinalities[i] - 1 for i in sites) for sites in new)

        return [Estimates("factor", t, cells(scope), free(scope)) for scope, t in self.factors]

    def penalised(self) -> list[nn.Parameter]:
        return [group.entries for group in self.tables.groups if group.order > 1]

    def config(self) -> dict[str, Any]:
        """The factors end to end, so that a file holds three tensors however many there are."""
        factors, none = self._parameter_tables(), self._anchor.to(self.device, self.dtype)
        return {
            "names": self.names,
            "states": self.states,
            "orders": torch.tensor(self.tables.orders, dtype=torch.long),
            "sites": torch.tensor([i for scope, _ in factors for i in scope], dtype=torch.long),
            "entries": torch.cat([none, *(table.flatten() for _, table in factors)]).detach(),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        sizes = [len(kind) for kind in config["states"]]
        factors = unpacked_factors(sizes, config["orders"], config["sites"], config["entries"])
        return cls(sizes, factors, names=config["names"], states=config["states"])
