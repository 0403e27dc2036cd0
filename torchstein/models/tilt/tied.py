"""One coupling and one field for all sites, so that a single map or image can be fitted."""

import copy
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torchstein.data.covariates import Column, Covariates
from torchstein.data.maps import as_rows, by_site
from torchstein.data.table import Data
from torchstein.model import Model
from torchstein.models.pairwise.base import Pairwise
from torchstein.models.tilt.linear import LinearDrive
from torchstein.models.tilt.static import Factors, StaticTilt, Tempered
from torchstein.models.views import Readable, derived
from torchstein.probes.base import Probes
from torchstein.probes.indicators import Indicators
from torchstein.probes.maps import map_probes
from torchstein.results.parameters import Estimates


class Tied(Tempered):
    """log p(x) = coupling · Σ_edges agreement(x_i, x_j) + Σ_i (field + effects · w_i)[x_i].

    ``fit`` with ``tied=True`` returns one. The agreement is the product of the spins for ``Ising``,
    that of the scores for ``Ordinal``, and 1 for equal states for ``Potts``. With covariates w_i
    of the sites, this is autologistic regression.

    Args:
        base: The family's model with couplings of one, and no fields.
        covariates: Those of the sites.

    Attributes:
        field: For each state but the lowest, at the mean of the covariates. For two states it is
            half of the log odds, as in ``Ising``.
    """

    places: Tensor

    def __init__(self, base: Model, covariates: Covariates | None = None) -> None:
        super().__init__(base, 0.0)
        self.field = Readable(self._anchor.new_zeros(self.n_states - 1))
        self.drive = covariates and LinearDrive.centred_on(covariates, 1, self.n_states)
        self._place(covariates)
        self.to(self.device, self.dtype)

    @classmethod
    def of_family(cls, blank: Model, covariates: Covariates | None) -> Self:
        """The tied form of a ``blank`` model, whose couplings become one."""
        if not isinstance(blank, Pairwise) or len(blank.penalised()) > 1:
            raise ValueError(f"tied=True needs Ising, Potts or Ordinal, not {type(blank).__name__}")
        unit = torch.eye(blank.n_states) if blank.weights.ndim == 3 else torch.ones(())
        blank.weights.data.copy_(unit)
        return cls(blank, covariates)

    # With fields of its own, it cannot sweep as its base does at another temperature.
    resample, refill = StaticTilt.resample, StaticTilt.refill

    def _place(self, covariates: Covariates | None) -> None:
        if covariates:
            covariates = covariates.matched(self.drive.layout.columns if self.drive else ())
        self.columns = covariates.columns if covariates else ()
        values = covariates.values if covariates else torch.zeros(self.n_sites, 0).double()
        # As bits, which .float() leaves alone.
        self.register_buffer("places", values.contiguous().view(torch.long).to(self.device))

    def placed(self, covariates: Any) -> tuple[Self, Any]:
        if (own := by_site(covariates, self.n_sites)) is None:
            return self, covariates
        model = copy.deepcopy(self)
        model._place(own)
        return model, None

    def encode(self, x: Any) -> Data:
        return super().encode(as_rows(x, self.n_sites))

    def extra_repr(self) -> str:
        return f"coupling={self.beta.item():.4g}, field={np.round(self.field.tolist(), 4).tolist()}"

    # What users read

    @property
    def coupling(self) -> nn.Parameter:
        """The one coupling."""
        return self.beta

    @property
    def couplings(self) -> Tensor:
        """The couplings of all pairs, in the family's own form."""
        return derived(self.beta * self.base.couplings, "couplings", "coupling")  # type: ignore[operator]

    @property
    def fields(self) -> Tensor:
        """Each site's field, with its covariates: (d,) for spins, or else (d, q)."""
        shifts = self._shifts()
        return derived(shifts[:, 0] / 2 if self.n_states == 2 else shifts, "fields", "field")

    # The law

    def _covariates(self) -> Covariates | None:
        n_used = len(self.drive.layout.columns) if self.drive else 0
        return (
            Covariates(self.places.view(torch.float64), self.columns, n_used)
            if self.columns
            else None
        )

    def _shifts(self) -> Tensor:
        shifts = 2 * self.field if self.n_states == 2 else pad(self.field, (1, 0))
        if self.drive and (own := self._covariates()):
            return shifts + self.drive(*self.drive.design(own))[:, 0]
        return shifts.expand(self.n_sites, -1)

    def shifts(self, codes: Tensor, *inputs: Tensor) -> Tensor:
        return self._shifts().expand(len(codes), -1, -1)

    def _table(self) -> Tensor:
        return pad(self._shifts(), (int(self.n_states == 2), 0))

    def extra(self, codes: Tensor) -> Tensor:
        return self._table().T.gather(0, codes.long()).sum(1)

    def log_factors(self) -> Factors | None:
        if (factors := super().log_factors()) is None:
            return None
        sites = torch.arange(self.n_sites, device=self.device)[:, None]
        return [*factors, (sites, self._table().double())]

    # Testing, fitting and saving

    def own_probes(self, indicators: Indicators) -> list[Probes]:
        graph = self.base.interactions()
        return map_probes(indicators, graph[0], self._covariates()) if graph else []

    def estimates(self) -> list[Estimates]:
        states = [""] if self.n_states == 2 else list(self.states[0][1:])
        found = [Estimates("coupling", self.beta, [""]), Estimates("field", self.field, states)]
        if self.drive:
            names = (f"{n}, {s}".rstrip(", ") for n in self.drive.layout.names for s in states)
            found.append(Estimates("effect", self.drive.per_unit(), names))
        return found

    def absorbed_probes(self) -> frozenset[str]:
        return frozenset({"scale", "population", "site drive"})

    def config(self) -> dict[str, Any]:
        used = len(self.drive.layout.columns) if self.drive else 0
        own = {k: v for k, v in self.state_dict().items() if not k.startswith("base.")}
        own["places"] = self.places[:, :used]
        return {"base": super().config()["base"], "columns": self.columns[:used], "own": own}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        base, own = cls.base_from(config["base"]), config["own"]
        columns = tuple(Column(str(name), tuple(levels)) for name, levels, _ in config["columns"])
        values = own["places"].view(torch.float64) if columns else None
        if values is not None and values.shape != (base.n_sites, len(columns)):
            raise ValueError("its covariates do not have a row for each site")
        model = cls(base, None if values is None else Covariates(values, columns))
        model.load_state_dict(model.state_dict() | own)
        return model
