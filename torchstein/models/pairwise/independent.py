"""Sites that do not interact."""

from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Generator, Tensor, nn

from torchstein._support.checks import float_tensor
from torchstein._support.limits import rows_per_piece
from torchstein._support.randomness import categorical
from torchstein.data.table import Data, code_dtype
from torchstein.fitting.losses import Loss, Rows
from torchstein.fitting.table_losses import FrequencyLoss
from torchstein.model import Model
from torchstein.models.padding import padded_fields
from torchstein.models.views import Readable
from torchstein.results.parameters import Estimates, by_state


class Independent(Model):
    """log p(x) = Σ_i h[i, x_i], or hᵀx on spins of ±1.

    Args:
        fields: h. Of shape (d,) for binary sites, as in ``Ising``, or (d, q) for categorical
            sites, as in ``Potts``, where a site with fewer than q states is padded with -inf.
        names: The names of the sites.
        states: The values of the sites. By default ±1 for fields of shape (d,), else 0 … q-1.

    >>> Independent([0.0, 0.5]).prob_one([[1, -1]]).detach()
    tensor([[0.5000, 0.7311]])
    """

    padding: Tensor

    def __init__(
        self, fields: Any, *, names: Iterable[str] | None = None, states: Any = None
    ) -> None:
        given = float_tensor(fields, "fields", allow_zeros=True)
        if spins := given.ndim == 1:
            given = torch.stack([-given, float_tensor(given, "fields")], 1)
            states = (-1, 1) if states is None else states
        table, states, padding = padded_fields(given, states)
        super().__init__(len(table), states=states, names=names)
        self.fields = Readable(given[:, 1].clone() if spins else table)
        self.register_buffer("padding", padding, persistent=False)
        self.to(table.device, table.dtype)

    @classmethod
    def blank(cls, data: Data, edges: Tensor | None = None) -> Self:  # type: ignore[override]
        if edges is not None and len(edges):
            raise ValueError("an Independent model has no couplings, so it takes no graph")
        sizes = set(map(len, data.states))
        shape = (data.n_sites,) if sizes == {2} else (data.n_sites, max(sizes))
        fields = torch.zeros(shape, device=data.codes.device)
        return cls(fields, names=data.names, states=data.states)

    def logits(self, codes: Tensor, sites: Tensor) -> Tensor:
        return self._table()[sites].repeat(len(codes), 1, 1)

    def log_density(self, codes: Tensor) -> Tensor:
        return self._table().T.gather(0, codes.long()).sum(1)

    def interactions(self) -> tuple[Tensor, Tensor]:
        return torch.empty(0, 2, dtype=torch.long, device=self.device), self.fields.new_empty(0)

    def log_factors(self) -> list[tuple[Tensor, Tensor]] | None:
        return [(torch.arange(self.n_sites, device=self.device)[:, None], self._table().double())]

    @torch.no_grad()
    def draw(self, n_rows: int, generator: Generator) -> Tensor:
        table = self._table()
        pieces = table.expand(n_rows, -1, -1).split(rows_per_piece(table.numel()))
        dtype = code_dtype(self.n_states)
        return torch.cat([categorical(logits, generator).to(dtype) for logits in pieces])

    def jump(self, codes: Tensor, generator: Generator) -> Tensor:
        """Fresh rows have no mode to leave."""
        return codes

    def move(self, codes: Tensor, generator: Generator) -> Tensor:
        return self.draw(len(codes), generator).to(codes.dtype)

    def estimates(self) -> list[Estimates]:
        if self.fields.ndim == 1:
            return [Estimates("field", self.fields, self.names)]
        labels = by_state(self.names, self.states, range(self.n_states))
        return [Estimates("field", self._table(), labels, sum(self.cardinalities) - self.n_sites)]

    def penalised(self) -> list[nn.Parameter]:
        return []

    def fast_loss(self, rows: Rows) -> Loss | None:
        return FrequencyLoss(self, rows, self.padding)

    def absorbed_probes(self) -> frozenset[str]:
        return frozenset({"site", "slope", "scale", "edge"})

    def config(self) -> dict[str, Any]:
        return {
            "fields": self.fields.detach(),
            "names": list(self.names),
            "states": [list(states) for states in self.states],
        }

    def _table(self) -> Tensor:
        spins = self.fields.ndim == 1
        table = torch.stack([-self.fields, self.fields], 1) if spins else self.fields
        return table.masked_fill(self.padding, -torch.inf)
