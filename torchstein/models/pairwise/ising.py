"""The Ising model."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Generator, Tensor
from torch.nn.functional import embedding_bag

from torchstein._support.checks import check_shape, float_tensor
from torchstein._support.graphs import all_pairs
from torchstein._support.limits import check_size
from torchstein._support.randomness import draw_seed, uniform
from torchstein.data.states import show
from torchstein.data.table import Data
from torchstein.fitting.field_losses import SpinLoss
from torchstein.fitting.losses import Loss, Rows
from torchstein.models.pairwise.base import (
    Pairwise,
    allowed_pairs,
    check_symmetry,
    checked_edges,
    mask_of,
    refuse_self_couplings,
)
from torchstein.models.views import derived

MAX_DENSE_SITES = 4096
# A cluster update costs about as much as this many sweeps.
_SWEEPS_PER_CLUSTER_UPDATE = 32


class Ising(Pairwise):
    """log p(x) = ½ xᵀJx + hᵀx, on spins of -1 for each site's lower state and +1 for its upper.

    Args:
        couplings: J, symmetric with a zero diagonal. A dense matrix lets training couple any
            pair, and a sparse one (torch or SciPy) only the pairs that it stores.
        fields: h. By default, zero.
        edges: (edges, 2) pairs of sites. ``couplings`` then holds one number for each.
        names: The names of the sites.
        states: The two values of the sites, lower first.

    Attributes:
        edges: The pairs i < j that may interact.
        weights: The parameter that holds J at ``edges``.
        fields: The parameter h.

    >>> Ising([[0, 0.5], [0.5, 0]]).prob_one([[1, -1]]).detach()
    tensor([[0.2689, 0.7311]])
    """

    _layout = ""

    def __init__(
        self,
        couplings: Any,
        fields: Any = None,
        *,
        edges: Any = None,
        names: Iterable[str] | None = None,
        states: Any = (-1, 1),
    ) -> None:
        if edges is None:
            names = getattr(couplings, "columns", None) if names is None else names
            n_sites, edges, weights = _from_matrix(couplings)
        elif fields is None:
            raise ValueError("edges needs fields too, which say how many sites there are")
        else:
            n_sites, weights = len(fields), float_tensor(couplings, "couplings")
            edges, _ = checked_edges(edges, n_sites, weights.device)
            check_shape(weights, "couplings", (len(edges),))
        fields = weights.new_zeros(n_sites) if fields is None else fields
        if hasattr(couplings, "columns") and hasattr(fields, "reindex"):
            matched = set(fields.index) == set(couplings.columns)
            fields = fields.reindex(couplings.columns) if matched else fields
        fields = check_shape(float_tensor(fields, "fields", like=weights), "fields", (n_sites,))
        super().__init__(edges, weights, fields, states=states, names=names)
        for name, values in zip(self.names, self.states, strict=True):
            if len(values) != 2:
                raise ValueError(
                    f"an Ising model needs two states at each site, but column {name!r} has "
                    f"{len(values)}: {show(values)}; "
                    + ("use Potts, or Ordinal" if len(values) > 2 else "name both with states=")
                )

    @classmethod
    def lattice(
        cls,
        shape: Sequence[int],
        coupling: float = 0.2,
        *,
        periodic: bool = True,
        field: float = 0.0,
        names: Iterable[str] | None = None,
        states: Any = (-1, 1),
    ) -> Self:
        """J = ``coupling`` between nearest neighbours, with sites in row-major order.

        By default each side wraps around, as on a torus; ``periodic=False`` leaves the edges free.

        >>> Ising.lattice((2, 2), coupling=0.2, periodic=False).edges.tolist()
        [[0, 1], [0, 2], [1, 3], [2, 3]]
        """
        sides = torch.atleast_1d(torch.as_tensor(shape)).tolist()
        if not sides or not all(isinstance(side, int) and side > 0 for side in sides):
            raise ValueError(f"shape must list positive whole numbers, not {shape!r}")
        n_sites = math.prod(sides)
        check_size(1, n_sites)
        grid, pairs = torch.arange(n_sites).view(sides), []
        for axis, side in enumerate(sides):
            ends = torch.stack([grid, grid.roll(-1, axis)], -1)
            # Around a side of one or two sites, wrapping would join no new pair.
            pairs.append(ends.narrow(axis, 0, side if periodic and side > 2 else side - 1))
        low, high = torch.cat([ends.reshape(-1, 2) for ends in pairs]).aminmax(dim=1)
        edges = torch.stack([low, high], 1)[(low * n_sites + high).argsort()]
        weights, fields = (
            torch.full((len(edges),), float(coupling)),
            torch.full((n_sites,), float(field)),
        )
        model = cls(weights, fields, edges=edges, names=names, states=states)
        model._layout = f", lattice={'×'.join(map(str, sides))}, periodic={periodic}"
        return model

    def extra_repr(self) -> str:
        return super().extra_repr() + self._layout

    @classmethod
    def from_binary(
        cls,
        weights: Any,
        thresholds: Any = None,
        *,
        names: Iterable[str] | None = None,
        states: Any = (0, 1),
    ) -> Self:
        """log p(y) = ½ yᵀWy + tᵀy on 0/1 data, which is J = W/4 and h = t/2 + W1/4.

        >>> Ising.from_binary([[0, 2], [2, 0]], [-1, -1]).prob_one([[0, 1]]).detach()
        tensor([[0.7311, 0.2689]])
        """
        if thresholds is not None:
            float_tensor(thresholds, "thresholds")
        model = cls(weights, thresholds, names=names, states=states)
        with torch.no_grad():
            model.weights.div_(4)
            model.fields.div_(2)
            model.fields.index_add_(0, model.edges.T.flatten(), model.weights.repeat(2))
        return model

    @classmethod
    def blank(cls, data: Data, edges: Tensor | None = None) -> Self:  # type: ignore[override]
        edges = allowed_pairs(data, edges, 2)
        weights = torch.zeros(len(edges), device=data.codes.device)
        fields = weights.new_zeros(data.n_sites)
        return cls(weights, fields, edges=edges, names=data.names, states=data.states)

    @property
    def couplings(self) -> Tensor:
        """The symmetric (d, d) matrix J: dense up to 4,096 sites, and sparse beyond."""
        if self.n_sites <= MAX_DENSE_SITES:
            return derived(self._matrix(), "couplings", "weights")
        both_ways = torch.cat([self.edges, self.edges.flip(1)]).T
        size = (self.n_sites, self.n_sites)
        values = self.weights.repeat(2)
        matrix = torch.sparse_coo_tensor(both_ways, values, size, check_invariants=False)
        return derived(matrix.coalesce(), "couplings", "weights")

    def logits(self, codes: Tensor, sites: Tensor) -> Tensor:
        field = self._local_fields(self._spins(codes), sites)
        return torch.stack([-field, field], -1)

    def all_logits(self, codes: Tensor) -> Tensor:
        field = self._local_fields(self._spins(codes))
        return torch.stack([-field, field], -1)

    def log_odds(self, codes: Tensor) -> Tensor:
        return self._local_fields(self._spins(codes)).mul_(2)

    def log_density(self, codes: Tensor) -> Tensor:
        if self._compiles_density():
            from torchstein._compiled.ising import log_density, precise_density

            arrays = self._arrays(codes, self.fields)
            if self.dtype == torch.float32:
                return log_density(codes, *arrays)
            return precise_density(codes, arrays[0], self.weights.detach(), self.fields.detach())
        spins = self._spins(codes)
        return (spins * (self._local_fields(spins) + self.fields)).sum(1) / 2

    def log_factors(self) -> list[tuple[Tensor, Tensor]] | None:
        sites = torch.arange(self.n_sites, device=self.device)[:, None]
        spins = torch.tensor([-1, 1], dtype=torch.float64, device=self.device)
        return [
            (sites, self.fields[:, None] * spins),
            (self.edges, self.weights[:, None, None] * spins.outer(spins)),
        ]

    def advance(self, codes: Tensor, sweeps: int, generator: Generator) -> Tensor:
        """Sweeps, and in long runs on the CPU cluster updates too, which melt frozen domains."""
        if sweeps >= _SWEEPS_PER_CLUSTER_UPDATE:
            codes = self._redraw_clusters(codes, generator)
        return super().advance(codes, sweeps, generator)

    def sweep_work(self) -> float:
        if not self._runs_compiled():
            return super().sweep_work()
        return 300 + 2 * self.n_sites + len(self.edges) / 8

    def leap(self, codes: Tensor, generator: Generator) -> Tensor:
        return self.move(self._redraw_clusters(self.move(codes, generator), generator), generator)

    def anneal(
        self,
        codes: Tensor,
        betas: Sequence[float],
        generator: Generator,
        free: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        if not self._runs_compiled():
            return super().anneal(codes, betas, generator, free)
        from torchstein._compiled.ising import anneal

        order = np.arange(self.n_sites)[:: 1 if betas[0] <= betas[-1] else -1].copy()
        rungs, seed, loose = np.array(betas, float), draw_seed(generator), mask_of(free, codes)
        return anneal(codes, *self._arrays(codes, self.fields), order, rungs, seed, loose)

    def _redraw_clusters(self, codes: Tensor, generator: Generator) -> Tensor:
        if not self._runs_compiled():
            return codes
        from torchstein._compiled.clusters import redraw_clusters

        return redraw_clusters(codes, *self._arrays(codes, self.fields), draw_seed(generator))

    def jump(self, codes: Tensor, generator: Generator) -> Tensor:
        """Flip all spins, by Barker's rule. Only the fields feel it."""
        if self._runs_compiled():
            from torchstein._compiled.ising import flip

            return flip(codes, self._arrays(codes, self.fields)[2], draw_seed(generator))
        gain = -2 * (self._spins(codes) @ self.fields.detach())
        return codes ^ (uniform(gain.shape, generator) < gain.sigmoid())[:, None]

    def _kernel(self) -> tuple[Callable[..., Tensor], Tensor]:
        from torchstein._compiled.ising import sweep

        return sweep, self.fields

    def fast_loss(self, rows: Rows) -> Loss | None:
        return SpinLoss(self, rows, self.edges) if self._is_dense() else None

    def _spins(self, codes: Tensor) -> Tensor:
        return codes.to(self.dtype, copy=True).mul_(2).sub_(1)

    def _local_fields(self, spins: Tensor, sites: Tensor | None = None) -> Tensor:
        """Jx + h at ``sites``, or at all sites."""
        index = slice(None) if sites is None else sites
        if self._is_dense():
            return torch.addmm(self.fields[index], spins, self._matrix()[:, index])
        starts, sources, arcs = self._neighbours(
            torch.arange(self.n_sites, device=spins.device)[index]
        )
        # Unlike a sparse product, this has a backward pass that makes no (d, d) matrix.
        pull = embedding_bag(
            sources,
            spins.T.contiguous(),
            starts[:-1],
            mode="sum",
            per_sample_weights=self.weights.repeat(2)[arcs],
        )
        return pull.T.contiguous() + self.fields[index]


def _from_matrix(matrix: Any) -> tuple[int, Tensor, Tensor]:
    """The number of sites, the edges and their weights, from a dense or sparse matrix."""
    if hasattr(matrix, "tocoo"):
        entries = matrix.tocoo()
        where = torch.stack([torch.tensor(entries.row), torch.tensor(entries.col)]).long()
        return _from_entries(_side(entries.shape), where, entries.data)
    if isinstance(matrix, Tensor) and matrix.layout != torch.strided:
        entries = matrix.detach().to_sparse_coo().coalesce()
        return _from_entries(_side(entries.shape), entries.indices(), entries.values())
    matrix = float_tensor(matrix, "couplings")
    edges = all_pairs(_side(matrix.shape), matrix.device)
    first, second = edges.T
    refuse_self_couplings(matrix.diagonal().nonzero())
    check_symmetry(edges, matrix[first, second], matrix[second, first])
    return len(matrix), edges, matrix[first, second]


def _from_entries(n_sites: int, where: Tensor, values: Any) -> tuple[int, Tensor, Tensor]:
    values = float_tensor(values, "couplings")
    diagonal = where[0] == where[1]
    refuse_self_couplings(where[0, diagonal & (values != 0)])
    (rows, columns), values = where[:, ~diagonal], values[~diagonal]
    keys = rows.minimum(columns) * n_sites + rows.maximum(columns)
    keys, edge = keys.unique(return_inverse=True)
    edges = torch.stack([keys // n_sites, keys % n_sites], 1)
    halves = values.new_zeros(2, len(keys))
    upper, lower = halves.index_put(((rows > columns).long(), edge), values, accumulate=True)
    check_symmetry(edges, upper, lower)
    return n_sites, edges, upper.clone()


def _side(shape: Sequence[int]) -> int:
    if len(shape) != 2 or shape[0] != shape[1]:
        raise ValueError(f"couplings must be a square matrix, not of shape {tuple(shape)}")
    check_size(1, shape[0])
    return int(shape[0])
