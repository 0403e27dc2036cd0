"""The tables of a factor graph, laid end to end so that all of one order are read together."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Generator, Tensor, nn

from torchstein import _compiled
from torchstein._support.pieces import in_pieces
from torchstein._support.randomness import draw_seed
from torchstein.models.factor_graph.elimination import Factor

if TYPE_CHECKING:
    from torchstein._compiled.factors import Layout

# With fewer look-ups than this, loading the compiled loops costs more than they save.
COMPILED_LOOKUPS = 2**12
# A table with a hard zero counts as this strong.
HARD_STRENGTH = 10.0


class FactorTables(nn.Module):
    """Log tables laid end to end, each in row-major order.

    Hard zeros are a mask beside the entries, so that every parameter and gradient is finite.

    Args:
        scopes: (factors, order) sites.
        entries: The tables' entries, with -inf for hard zeros.
        cardinalities: The number of states of each site of the model.
    """

    scopes: Tensor
    shapes: Tensor
    strides: Tensor
    offsets: Tensor
    forbidden: Tensor
    by_site: Tensor
    site_starts: Tensor

    def __init__(self, scopes: Tensor, entries: Tensor, cardinalities: Sequence[int]) -> None:
        super().__init__()
        self.order = scopes.shape[1]
        self.register_buffer("scopes", scopes)
        self.register_buffer("forbidden", entries.isneginf())
        self.entries = nn.Parameter(entries.masked_fill(self.forbidden, 0))
        shapes = scopes.new_tensor(cardinalities)[scopes]
        spans = shapes.flip(1).cumprod(1).flip(1)
        degrees = scopes.flatten().bincount(minlength=len(cardinalities))
        layout = {
            "shapes": shapes,
            "strides": spans // shapes,
            "offsets": spans[:, 0].cumsum(0) - spans[:, 0],
            "by_site": scopes.flatten().argsort(stable=True),
            "site_starts": nn.functional.pad(degrees.cumsum(0), (1, 0)),
        }
        for name, value in layout.items():
            self.register_buffer(name, value, persistent=False)

    def values_of(self, entries: Tensor) -> Tensor:
        """The finite log values that (..., entries) parameters stand for."""
        return entries

    def values(self) -> Tensor:
        """The tables' log values, with any finite number for a hard zero."""
        return self.values_of(self.entries)

    def log_entries(self) -> Tensor:
        """The values, with -inf for hard zeros."""
        return self.values().masked_fill(self.forbidden, -torch.inf)

    def tables(self, values: Tensor) -> list[Tensor]:
        """(entries, ...) values cut into each factor's table, with any further axes last."""
        pieces = zip(values.split(self.shapes.prod(1).tolist()), self.shapes.tolist(), strict=True)
        return [part.unflatten(0, shape) for part, shape in pieces]

    def extremes(self) -> tuple[Tensor, Tensor]:
        """(factors,) twice: the least and the greatest entry of each table."""
        entries, sizes = self.log_entries().detach(), self.shapes.prod(1)
        return (
            torch.segment_reduce(entries, "min", lengths=sizes),
            torch.segment_reduce(entries, "max", lengths=sizes),
        )

    def strengths(self) -> Tensor:
        """(factors,): half the spread of each table's entries, as |J| is for a pair of spins."""
        low, high = self.extremes()
        return ((high - low) / 2).nan_to_num(posinf=HARD_STRENGTH)

    @torch.no_grad()
    def soften(self, penalty: float) -> None:
        """Replace each hard zero by an entry that lies ``penalty`` below its table's greatest."""
        greatest = self.extremes()[1].repeat_interleave(self.shapes.prod(1))
        self.entries.copy_(self.entries.where(~self.forbidden, greatest - penalty))
        self.forbidden.fill_(False)

    def locate(self, columns: Tensor, factors: Tensor | slice = slice(None)) -> Tensor:
        """(factors, m): the entries that (d, m) codes pick."""
        index = self.offsets[factors, None]
        for sites, strides in zip(self.scopes[factors].T, self.strides[factors].T, strict=True):
            index = index.addcmul(columns[sites], strides[:, None])
        return index

    def alternatives(self, columns: Tensor, sites: Tensor, n_states: int) -> tuple[Tensor, Tensor]:
        """The entries that the factors at ``sites`` pick as their site takes each state.

        Returns:
            For each meeting of a site and a factor, the site's position in ``sites``, and the
            (meetings, q, m) entries. States that a site lacks repeat its last one.
        """
        starts = self.site_starts[sites]
        degrees = self.site_starts[sites + 1] - starts
        slots = torch.repeat_interleave(degrees)
        shifts = (starts + degrees - degrees.cumsum(0))[slots]
        meetings = self.by_site[shifts + torch.arange(len(slots), device=slots.device)]
        strides, sizes = self.strides.flatten()[meetings], self.shapes.flatten()[meetings]
        lowest = self.locate(columns, meetings // self.order)
        lowest -= columns[sites[slots]] * strides[:, None]
        states = torch.arange(n_states, device=slots.device).minimum(sizes[:, None] - 1)
        return slots, lowest[:, None] + (states * strides[:, None])[..., None]


class FactorSet(nn.ModuleList):
    """The ``FactorTables`` of each order, as one sum. On the CPU, large jobs run compiled."""

    def __init__(
        self, factors: Sequence[Factor], cardinalities: tuple[int, ...], kind: type[FactorTables]
    ) -> None:
        super().__init__()
        self.cardinalities, self.n_states = cardinalities, max(cardinalities)
        self.orders = [len(scope) for scope, _ in factors]
        for order in sorted(set(self.orders)):
            scopes, tables = zip(*(pair for pair in factors if len(pair[0]) == order), strict=True)
            entries = torch.cat([table.flatten() for table in tables])
            sites = torch.tensor(scopes, device=entries.device)
            self.append(kind(sites, entries, cardinalities))

    @property
    def groups(self) -> list[FactorTables]:
        """The tables of each order, from the lowest up."""
        return cast(list[FactorTables], list(self))

    @property
    def has_hard_zeros(self) -> bool:
        """Whether any entry is -inf."""
        return any(group.forbidden.any() for group in self.groups)

    def factors(self, values: Sequence[Tensor] | None = None) -> list[Factor]:
        """Each factor's sites and log table, in the order given.

        ``values`` stand in for each group's entries.
        """
        values = [group.log_entries() for group in self.groups] if values is None else values
        queues = {
            group.order: zip(map(tuple, group.scopes.tolist()), group.tables(part), strict=True)
            for group, part in zip(self.groups, values, strict=True)
        }
        return [next(queues[order]) for order in self.orders]

    def runs_compiled(self, codes: Tensor, passes: float = 1) -> bool:
        """Whether this many passes over the factors, for each row, are for the compiled loops."""
        return (
            _compiled.serves(codes) and len(codes) * len(self.orders) * passes >= COMPILED_LOOKUPS
        )

    @cached_property
    def _layout(self) -> "Layout":
        from torchstein._compiled.factors import lay_out

        scopes, strides = zip(
            *((group.scopes, group.strides) for group in self.groups), strict=True
        )
        return lay_out(self.cardinalities, scopes, strides)

    def _log_entries(self) -> Tensor:
        return torch.cat([group.log_entries() for group in self.groups])

    def totals(self, codes: Tensor, dtype: torch.dtype) -> Tensor:
        """(m,): the sum of the entries that each row picks."""
        if self.runs_compiled(codes) and not (entries := self._log_entries()).requires_grad:
            from torchstein._compiled.factors import totals

            return totals(codes, self._layout, entries)

        def piece(rows: Tensor) -> Tensor:
            columns, total = rows.T.contiguous(), rows.new_zeros(len(rows), dtype=dtype)
            for group in self.groups:
                total = total + group.log_entries().take(group.locate(columns)).sum(0)
            return total

        return in_pieces(piece, codes, 4 * len(self.orders) + codes.shape[1])

    def site_sums(
        self, values: Sequence[Tensor], codes: Tensor, sites: Tensor, dtype: torch.dtype
    ) -> Tensor:
        """(m, len(sites), q): for each state of each site, the sum over that site's factors.

        ``values`` stand in for each group's entries. States that a site lacks get any value.
        """
        if self.runs_compiled(codes, len(sites) / codes.shape[1]):
            from torchstein._compiled.factors import SiteSums

            return SiteSums.apply(torch.cat(tuple(values)).to(dtype), codes, sites, self._layout)

        def piece(rows: Tensor) -> Tensor:
            columns = rows.T.contiguous()
            total = rows.new_zeros(len(sites), self.n_states, len(rows), dtype=dtype)
            for group, entries in zip(self.groups, values, strict=True):
                slots, index = group.alternatives(columns, sites, self.n_states)
                total = total.index_add(0, slots, entries.take(index).to(dtype))
            return total.permute(2, 0, 1)

        meetings = sum(int(group.site_starts.diff()[sites].sum()) for group in self.groups)
        cells = (meetings + len(sites)) * (self.n_states + 2) + codes.shape[1]
        return in_pieces(piece, codes, cells)

    @torch.no_grad()
    def sweep(
        self,
        codes: Tensor,
        sites: Tensor,
        repeats: int,
        generator: Generator,
        beta: Tensor | None,
        free: Tensor | None = None,
    ) -> Tensor:
        """Redraw ``sites`` in turn, ``repeats`` times over, in compiled loops, where ``free``."""
        from torchstein._compiled import factors, spin_products

        betas = (torch.ones(1) if beta is None else beta).float().expand(len(codes)).contiguous()
        order = np.arange(len(self.cardinalities))[sites.numpy()]
        schedule = (order, repeats, betas.numpy(), draw_seed(generator))
        # Expanding a huge entry, which stands in for a hard zero, would drown the others.
        entries = self._log_entries()
        if (
            free is None
            and set(self.cardinalities) == {2}
            and self.groups[-1].order <= spin_products.MAX_ORDER
            and entries.abs().max() < 100
            and codes.shape[1] == len(self.cardinalities)
        ):
            batches = [
                (group.scopes.numpy(), group.values().detach().double().numpy())
                for group in self.groups
            ]
            return spin_products.sweep(codes, batches, *schedule)
        return factors.sweep(codes, self._layout, entries, *schedule, free)
