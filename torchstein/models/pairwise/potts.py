"""The Potts model."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from torchstein._support.checks import check_shape, float_tensor
from torchstein._support.graphs import all_pairs
from torchstein._support.limits import check_size, rows_per_piece
from torchstein.data.table import Data
from torchstein.fitting.losses import Loss, Rows
from torchstein.fitting.table_losses import TableLoss
from torchstein.models.padding import padded_fields
from torchstein.models.pairwise.base import Pairwise, allowed_pairs, check_symmetry, checked_edges
from torchstein.models.views import derived
from torchstein.results.parameters import Estimates, by_state

# Up to this many states, a product with one-hot rows is faster than adding up table rows.
_FEW_STATES = 8


class Potts(Pairwise):
    """log p(x) = Σ_{i<j} J[i, j, x_i, x_j] + Σ_i h[i, x_i].

    Args:
        couplings: J, of shape (d, d, q, q). Its blocks below the diagonal are either all zero or
            the transposes of those above. Those on it are no part of the sum, and are not read.
        fields: h, of shape (d, q). A site with fewer than q states is padded with -inf.
        edges: (edges, 2) pairs of sites. ``couplings`` then holds one (q, q) block for each, and
            no other pair can interact.
        names: The names of the sites.
        states: The values of the sites. By default, 0 … q-1.

    Attributes:
        edges: The pairs i < j that may interact.
        weights: The parameter that holds the (q, q) block of J at each of ``edges``.
        fields: The parameter h, which is zero in the padding.

    >>> model = Potts(torch.eye(3)[None], torch.zeros(2, 3), edges=[(0, 1)], states="abc")
    >>> model.conditionals(["ac"])[0, 0].detach()
    tensor([0.2119, 0.2119, 0.5761])
    """

    padding: Tensor

    def __init__(
        self,
        couplings: Any,
        fields: Any = None,
        *,
        edges: Any = None,
        names: Iterable[str] | None = None,
        states: Any = None,
    ) -> None:
        blocks = float_tensor(couplings, "couplings")
        if edges is None and blocks.ndim != 4:
            raise ValueError(f"couplings must have shape (d, d, q, q), not {tuple(blocks.shape)}")
        if fields is None and edges is not None:
            raise ValueError("edges needs fields too, which say how many sites there are")
        fields = blocks.new_zeros(blocks.shape[1:3]) if fields is None else fields
        fields, states, padding = padded_fields(fields, states, blocks)
        d, q = fields.shape
        if edges is None:
            edges, blocks = _upper_blocks(check_shape(blocks, "couplings", (d, d, q, q)))
        else:
            edges, reversed_ = checked_edges(edges, d, blocks.device)
            check_shape(blocks, "couplings", (len(edges), q, q))
            blocks[reversed_] = blocks[reversed_].mT
        blocks.masked_fill_(padding[edges[:, 0], :, None] | padding[edges[:, 1], None, :], 0)
        super().__init__(edges, blocks, fields, states=states, names=names)
        self.register_buffer("padding", padding, persistent=False)

    @classmethod
    def blank(cls, data: Data, edges: Tensor | None = None) -> Self:  # type: ignore[override]
        q = max(map(len, data.states))
        edges = allowed_pairs(data, edges, q)
        blocks = torch.zeros(len(edges), q, q, device=data.codes.device)
        fields = blocks.new_zeros(data.n_sites, q)
        return cls(blocks, fields, edges=edges, names=data.names, states=data.states)

    @property
    def couplings(self) -> Tensor:
        """The (d, d, q, q) array J, with J[i, j, a, b] = J[j, i, b, a]."""
        check_size(self.n_sites * self.n_states**2, self.n_sites)
        return derived(self._table().permute(0, 2, 1, 3), "couplings", "weights")

    def logits(self, codes: Tensor, sites: Tensor) -> Tensor:
        # Building the dense table pays only when most of it is used.
        dense = 2 * len(sites) > self.n_sites and self._is_dense()
        pull = self._dense_pull(codes)[:, sites] if dense else self._sparse_pull(codes, sites)
        return pull + self._padded_fields()[sites]

    def all_logits(self, codes: Tensor) -> Tensor:
        if self._is_dense():
            return self._dense_pull(codes) + self._padded_fields()
        sites = torch.arange(self.n_sites, device=codes.device)
        return self._sparse_pull(codes, sites) + self._padded_fields()

    def log_density(self, codes: Tensor) -> Tensor:
        return self._pair_terms(codes) + self._padded_fields().T.gather(0, codes.long()).sum(1)

    def log_factors(self) -> list[tuple[Tensor, Tensor]] | None:
        sites = torch.arange(self.n_sites, device=self.device)[:, None]
        return [(sites, self._padded_fields().double()), (self.edges, self.weights.double())]

    def estimates(self) -> list[Estimates]:
        q, (first, second) = self.n_states, self.edges.T
        lacking = self.padding[first, :, None] | self.padding[second, None, :]
        cells = list(by_state(self.names, self.states, range(q)))
        pairs = (
            f"{one}, {other}"
            for i, j in map(Tensor.tolist, self.edges)
            for one in cells[i * q : i * q + q]
            for other in cells[j * q : j * q + q]
        )
        free = (~self.padding).sum(1) - 1
        couplings = self.weights.masked_fill(lacking, torch.nan)
        return [
            Estimates("coupling", couplings, pairs, int((free[first] * free[second]).sum())),
            Estimates("field", self._padded_fields(), cells, int(free.sum())),
        ]

    def _kernel(self) -> tuple[Callable[..., Tensor], Tensor]:
        from torchstein._compiled.potts import sweep

        return sweep, self._padded_fields()

    def _pair_terms(self, codes: Tensor) -> Tensor:
        if self._compiles_density():
            from torchstein._compiled.potts import pair_terms

            edges, weights = self._arrays(codes, self.fields)[0], self.weights.detach().contiguous()
            return pair_terms(codes, edges, weights.numpy()).to(self.dtype)
        q, (first, second) = self.n_states, self.edges.T
        blocks = torch.arange(len(first), device=codes.device)[:, None] * q * q
        pairs = []
        for piece in codes.split(rows_per_piece(4 * len(first))):
            by_site = piece.T.contiguous().long()
            pairs.append(self.weights.take(blocks + by_site[first] * q + by_site[second]).sum(0))
        return torch.cat(pairs)

    def fast_loss(self, rows: Rows) -> Loss | None:
        return TableLoss(self, rows, self.edges) if self._is_dense() else None

    def _padded_fields(self) -> Tensor:
        return self.fields.masked_fill(self.padding, -torch.inf)

    def _table(self) -> Tensor:
        """J with its axes in the order (site, state, site, state)."""
        d, q, (first, second) = self.n_sites, self.n_states, self.edges.T
        table = self.weights.new_zeros(d, q, d, q)
        table[first, :, second] = self.weights
        table[second, :, first] = self.weights.mT
        return table

    def _dense_pull(self, codes: Tensor) -> Tensor:
        """(m, d, q): what the other sites add to each logit."""
        d, q = self.n_sites, self.n_states
        table = self._table().view(d * q, d * q)
        active = codes + q * torch.arange(d, device=codes.device)
        if q <= _FEW_STATES:
            pull = table.new_zeros(len(codes), d * q).scatter_(1, active, 1) @ table
        else:
            pull = embedding_bag(active, table, mode="sum")
        return pull.view(-1, d, q)

    def _sparse_pull(self, codes: Tensor, sites: Tensor) -> Tensor:
        """(m, len(sites), q): what the neighbours add to each logit."""
        q, n_edges = self.n_states, len(self.edges)
        starts, sources, arcs = self._neighbours(sites)
        blocks = self.weights[arcs % max(n_edges, 1)]
        table = torch.where((arcs < n_edges)[:, None, None], blocks, blocks.mT).reshape(-1, q)
        block_starts = q * torch.arange(len(arcs), device=codes.device)
        pulls = []
        for piece in codes.split(rows_per_piece(len(arcs))):
            rows = torch.arange(len(piece), device=codes.device)
            active = (piece[:, sources] + block_starts).flatten()
            bags = (rows[:, None] * len(arcs) + starts[:-1]).flatten()
            pulls.append(embedding_bag(active, table, bags, mode="sum"))
        return torch.cat(pulls).view(len(codes), len(sites), q)


def _upper_blocks(couplings: Tensor) -> tuple[Tensor, Tensor]:
    edges = all_pairs(len(couplings), couplings.device)
    first, second = edges.T
    upper, lower = couplings[first, second], couplings[second, first].mT
    if lower.any():
        check_symmetry(edges, upper, lower)
    return edges, upper.contiguous()
