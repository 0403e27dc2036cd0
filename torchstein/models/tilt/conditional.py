"""The tilt that differs from row to row, with its covariates and the rows before it."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Generator, Tensor, nn

from torchstein._support.checks import check_count
from torchstein._support.randomness import uniform
from torchstein.data.covariates import Column, Covariates, as_covariates
from torchstein.data.lags import history_columns, with_history
from torchstein.data.states import show
from torchstein.data.table import Data
from torchstein.fitting.optimisation import Metric
from torchstein.model import Model
from torchstein.models.tilt import draws
from torchstein.models.tilt.base import Tilt
from torchstein.models.tilt.drives import OwnDrive
from torchstein.models.tilt.folding import equivalent
from torchstein.models.tilt.linear import LinearDrive
from torchstein.models.tilt.tied import Tied
from torchstein.results.parameters import Estimates

if TYPE_CHECKING:
    import pandas as pd


class Conditional(Tilt):
    """log p(x | z) = log base(x) + Σ_i drive(z)[i, x_i] − log Z(z).

    ``fit`` with ``covariates=`` or ``lags=`` returns one whose drive is linear. A fit of this
    model learns the parameters of the base and of the drive that are not frozen.

    Args:
        base: The model within a row.
        drive: A module or function from (m, k) floats to (m, d, q) logits, or to (m, d) log odds.
            Its input holds the covariates in their order, with an indicator for each level of a
            label, and then the row at lag 1, at lag 2 and so on, with 0 or 1 for a binary site.
        covariates: An example table, which fixes the names and labels that the drive expects.
            Without one, the drive gets all the covariates of each call.
        lags: How many earlier rows the drive gets.

    >>> import torchstein as ts
    >>> model = Conditional(ts.Independent([0.0, 0.0]), lambda z: z * torch.tensor([1.0, -1.0]))
    >>> model.prob_one([[1, 1]], covariates=[2.0]).detach()
    tensor([[0.8808, 0.1192]])
    """

    drive: LinearDrive | OwnDrive
    # The drive at the rows' covariates, in a model from ``given``.
    _shifts: Tensor | None

    def __init__(
        self,
        base: Model,
        drive: Callable[[Tensor], Tensor],
        *,
        covariates: Any = None,
        lags: int = 0,
    ) -> None:
        super().__init__(base)
        if not callable(drive):
            raise ValueError(f"drive must be a module or a function, not {type(drive).__name__}")
        self.lags = check_count(lags, "lags", 0)
        self.register_buffer("_shifts", None, persistent=False)
        self.drive = drive if isinstance(drive, LinearDrive) else OwnDrive(drive, base)
        self.vectorised = isinstance(drive, LinearDrive)
        self.columns = None if covariates is None else as_covariates(covariates).columns
        if isinstance(drive, LinearDrive):
            self.columns = tuple(column for column in drive.layout.columns if not column.lag)

    @classmethod
    def linear(cls, base: Model, data: Data, lags: int) -> Self:
        """``base`` with a linear drive of zero, on the covariates and history of ``data``."""
        own = with_history(data, check_count(lags, "lags", 0)).covariates
        assert own
        own = own.select([k for k, column in enumerate(own.columns) if column.lag <= lags])
        # A row with an unknown past is not fitted, so its values are as good as any.
        own = replace(own, values=own.values.nan_to_num())
        drive = LinearDrive.centred_on(own, _n_fields(base), base.n_states)
        return cls(base, drive.to(base.device, base.dtype), lags=lags)

    def extra_repr(self) -> str:
        names = [column.name for column in self.columns or ()]
        return ", ".join([f"covariates={show(names)}"] * bool(names) + [f"lags={self.lags}"])

    # What users call

    def forward(self, x: Any, covariates: Any = None) -> Tensor:
        return self.conditionals(x, covariates)

    def conditionals(self, x: Any, covariates: Any = None) -> Tensor:
        """(m, d, q): μ_i(a | rest, z). A row whose earlier rows are not known gets NaN."""
        if self._shifts is not None:
            return super().conditionals(x)
        data = self.with_inputs(self.encode(x).annotate(covariates=covariates))
        assert data.covariates
        known = data.covariates.known
        chances = self.given(data.covariates[known]).conditionals(data.take(known))
        return chances.new_full((len(data), *chances.shape[1:]), math.nan).index_put(
            (known,), chances
        )

    def prob_one(self, x: Any, covariates: Any = None) -> Tensor:
        """(m, d): μ_i(upper state | rest, z), for binary models."""
        return (
            self.conditionals(x, covariates)[..., 1] if self.n_states == 2 else super().prob_one(x)
        )

    @property
    def effects(self) -> "pd.DataFrame":
        """For a linear drive, the log odds that one unit of each covariate adds at each site.

        A label is compared with its first level, and a state with its site's lowest.
        """
        import pandas as pd

        if not isinstance(self.drive, LinearDrive):
            raise ValueError("only a linear drive has effects; this one is your own")
        table = self.drive.per_unit().detach()
        used, names = self._outcomes()
        return pd.DataFrame(table[:, used].cpu().numpy(), self.drive.layout.names, names)

    def _outcomes(self) -> tuple[list[int], list[str]]:
        """The columns of a linear drive that belong to a state, and their names."""
        width = self.n_states - 1
        names = ["all sites"] if isinstance(self.base, Tied) else self.names
        found = {
            site * width + k: name + (f" = {state}" if width > 1 else "")
            for site, name in enumerate(names)
            for k, state in enumerate(self.states[site][1:])
        }
        return list(found), list(found.values())

    # Covariates

    def with_inputs(self, data: Data, further: int = 0) -> Data:
        if self._shifts is not None:
            if len(self._shifts) > 1:
                raise ValueError("pass the model itself with covariates=, not model.given(...)")
            return replace(data, covariates=data.covariates and data.covariates.matched(()))
        own = with_history(data, self.lags and self.lags + further).covariates
        return replace(data, covariates=self._matched(own))

    def _matched(self, covariates: Covariates | None) -> Covariates:
        if not covariates or (self.columns and all(column.lag for column in covariates.columns)):
            needed = show([column.name for column in self.columns or ()]) or "covariates"
            raise ValueError(
                f"this model depends on {needed if self.columns or not self.lags else 'lags'}, "
                "so it needs covariates= here, or model.given(covariates) to fix them"
            )
        columns = self.columns
        if columns is None:
            columns = tuple(column for column in covariates.columns if not column.lag)
        return covariates.matched(columns + history_columns(self.names, self.states, self.lags))

    def inputs(self, covariates: Covariates | None) -> Sequence[Tensor]:
        if self._shifts is not None:
            return ()
        covariates = self._matched(covariates)
        used = covariates.n_used
        own = Covariates(covariates.values[:, :used].to(self.device), covariates.columns[:used])
        return self.drive.design(own)

    def given(self, covariates: Any) -> Self:
        """The law at these covariates. With one row of them, it is a model like any other."""
        if self._shifts is not None:
            return self
        covariates = None if covariates is None else as_covariates(covariates)
        return self._with(self.drive(*self.inputs(covariates)).expand(-1, self.n_sites, -1))

    def at(self, rows: Tensor) -> Self:
        shifts = self._fixed()
        if len(shifts) == 1:
            return self
        return self._with(shifts[rows % len(shifts)])

    def typical(self) -> Model:
        return self if self._shifts is not None and len(self._shifts) == 1 else self.base

    def _with(self, shifts: Tensor) -> Self:
        fixed = copy.copy(self)
        fixed._buffers["_shifts"] = shifts
        vars(fixed).update(recipe=None, lags=0)
        return fixed

    def __getstate__(self) -> dict[str, Any]:
        """A copy gets buffers of its own, and no gradient through a drive that was fixed."""
        shifts = None if self._shifts is None else self._shifts.detach()
        return super().__getstate__() | {"_buffers": self._buffers | {"_shifts": shifts}}

    def _fixed(self, codes: Tensor | None = None) -> Tensor:
        """The drive at each row, of which ``codes`` may hold several versions in turn."""
        if self._shifts is None:
            self._matched(None)
        assert self._shifts is not None
        if codes is not None and len(codes) % max(1, len(self._shifts)):
            raise ValueError(
                f"the model was given {len(self._shifts):,} rows of covariates, "
                f"which do not line up with {len(codes):,} rows"
            )
        return self._shifts

    # The law

    def shifts(self, codes: Tensor, *inputs: Tensor) -> Tensor:
        if inputs:
            return self.drive(*inputs).expand(-1, self.n_sites, -1)
        shifts = self._fixed(codes)
        return shifts.expand(len(codes) // max(1, len(shifts)), -1, -1, -1).flatten(0, 1)

    def extra(self, codes: Tensor) -> Tensor:
        shifts = self._fixed(codes)
        stacked = codes.reshape(-1, *shifts.shape[:2]) if len(codes) else codes[None]
        if shifts.shape[2] == 1:
            return torch.einsum("vmd,md->vm", stacked.to(shifts.dtype), shifts[..., 0]).flatten()
        picked = shifts.expand(len(stacked), -1, -1, -1).gather(3, stacked.long()[..., None])
        return picked.sum((2, 3)).flatten()

    def log_factors(self) -> list[tuple[Tensor, Tensor]] | None:
        if len(self._fixed()) > 1 or not (factors := self.base.log_factors()):
            return None
        sites = torch.arange(self.n_sites, device=self.device)[:, None]
        return [*factors, (sites, self._fields()[0].double())]

    def _fields(self) -> Tensor:
        return nn.functional.pad(self._fixed(), (self.n_states - self._fixed().shape[2], 0))

    def log_sums(self, holed: Tensor, effort: float = 1.0) -> Tensor | None:
        return draws.log_sums(self.base, self._fields().expand(len(holed), -1, -1), holed, effort)

    # Moves

    @torch.no_grad()
    def draw(self, n_rows: int, generator: Generator) -> Tensor | None:
        n_laws = len(self._fixed(torch.empty(n_rows, 0)))
        codes = draws.exact_rows(self.base, self._fields(), n_rows // n_laws, generator)
        if codes is None and n_laws > 1:
            return draws.rows_by_chains(self, self._fields(), n_rows, generator)
        return codes

    def resample(
        self,
        codes: Tensor,
        classes: Sequence[Tensor],
        generator: Generator,
        beta: Tensor | None = None,
    ) -> Tensor:
        swept = self._swept(codes, classes, generator, beta, None)
        return super().resample(codes, classes, generator, beta) if swept is None else swept

    def refill(
        self,
        codes: Tensor,
        free: Tensor,
        classes: Sequence[Tensor],
        generator: Generator,
        beta: Tensor | None = None,
    ) -> Tensor:
        swept = self._swept(codes, classes, generator, beta, free)
        return super().refill(codes, free, classes, generator, beta) if swept is None else swept

    def _swept(self, codes: Tensor, *options: Any) -> Tensor | None:
        """The compiled sweep of the base, or of a built-in family with the same law."""
        swept = self.base.shifted_sweep(codes, self._fixed(codes), *options)
        if swept is None and (same := equivalent(self.base)):
            return same.shifted_sweep(codes, self._fixed(codes), *options)
        return swept

    def sweep_work(self) -> float:
        return self.base.sweep_work()

    @torch.no_grad()
    def _corrected(self, codes: Tensor, offered: Tensor, generator: Generator) -> Tensor:
        """A reversible move of the base is one of this model, if the drive accepts it."""
        moved = (offered != codes).any(1).nonzero()[:, 0]
        if not len(moved):
            return codes
        model = self.at(moved)
        gain = model.extra(offered[moved]) - model.extra(codes[moved])
        refused = moved[uniform(gain.shape, generator) >= gain.exp()]
        return offered.index_put_((refused,), codes[refused])

    def jump(self, codes: Tensor, generator: Generator) -> Tensor:
        return self._corrected(codes, self.base.jump(codes, generator), generator)

    def leap(self, codes: Tensor, generator: Generator) -> Tensor:
        codes = self.move(codes, generator)
        return self.move(
            self._corrected(codes, self.base.leap(codes, generator), generator), generator
        )

    # Fitting and saving

    def own_metric(
        self, pieces: Iterable[tuple[Sequence[Tensor], Tensor]], ridge: Tensor
    ) -> Metric | None:
        if isinstance(self.drive, LinearDrive) and self._refits_lines:
            return self.drive.metric(pieces, ridge)
        return None

    @property
    def _refits_lines(self) -> bool:
        linear = self.vectorised and self._shifts is None
        return linear and all(value.requires_grad for value in self.drive.parameters())

    def estimates(self) -> list[Estimates]:
        if not isinstance(self.drive, LinearDrive):
            return Model.estimates(self)
        used, names = self._outcomes()
        labels = (f"{feature}, {name}" for feature in self.drive.layout.names for name in names)
        return [*self.base.estimates(), Estimates("effect", self.drive.per_unit()[:, used], labels)]

    def penalised(self) -> list[nn.Parameter]:
        return super().penalised() + self.drive.penalised()

    def absorbed_probes(self) -> frozenset[str]:
        return super().absorbed_probes() | (
            {"drive"} if self._refits_lines and not isinstance(self.base, Tied) else set()
        )

    def config(self) -> dict[str, Any]:
        if not isinstance(self.drive, LinearDrive) or self._shifts is not None:
            return Model.config(self)
        own = {"columns": self.columns, "lags": self.lags, "drive": self.drive.state_dict()}
        return super().config() | own

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        base, lags = cls.base_from(config["base"]), check_count(config["lags"], "lags", 0)
        if lags > len(config["drive"]["history"]):
            raise ValueError(f"it has too few coefficients for {lags:,} lags")
        columns = tuple(Column(str(name), tuple(levels)) for name, levels, _ in config["columns"])
        columns += history_columns(base.names, base.states, lags)
        drive = LinearDrive(columns, _n_fields(base), base.n_states).to(base.dtype)
        drive.load_state_dict(config["drive"])
        return cls(base, drive, lags=lags)


def _n_fields(base: Model) -> int:
    """Tied sites have one field, so that a covariate of the rows has one effect on all."""
    return 1 if isinstance(base, Tied) else base.n_sites
