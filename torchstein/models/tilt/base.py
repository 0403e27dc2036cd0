"""What all tilts share: a base model, whose logits they scale and shift."""

import copy
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Generator, Tensor, nn
from torch.nn.functional import pad

from torchstein.data.covariates import Covariates
from torchstein.data.recipe import Recipe
from torchstein.data.table import Data
from torchstein.fitting.losses import Loss, Rows
from torchstein.fitting.optimisation import Metric
from torchstein.fitting.tilt_loss import TiltLoss
from torchstein.model import Model
from torchstein.models import built_from, description
from torchstein.sampling.vetting import vet

if TYPE_CHECKING:
    from torchstein.probes.base import Probes
    from torchstein.probes.indicators import Indicators


class Tilt(Model):
    """log p(x) = β log base(x) + extra(x), on the sites and states of ``base``.

    A subclass supplies ``scaled``, or ``shifts`` with ``extra``, or all three.
    """

    #: Whether the tilt's own code is plain enough to run for many sets of parameters at once.
    vectorised = True

    def __init__(self, base: Model) -> None:
        vet(base)
        base.check_joint(type(self).__name__)
        if not base.tabular():
            raise ValueError(
                f"{type(self).__name__} needs a model of rows in a table, "
                f"which {type(base).__name__} is not"
            )
        if base.typical() is not base:
            raise ValueError("a model with covariates cannot be tilted again; tilt its .base")
        super().__init__(base.n_sites, states=base.states, names=base.names)
        self.base, self.costly = base, base.costly
        # The very same tuples, which copies of a model then share.
        self.names, self.states, self.cardinalities = base.names, base.states, base.cardinalities
        self._anchor = self._anchor.to(base.device, base.dtype)

    @property
    def device(self) -> torch.device:
        """Where the model's work runs."""
        return self.base.device

    @property
    def dtype(self) -> torch.dtype:
        """The floating-point type of its parameters."""
        return self.base.dtype

    def scaled(self, values: Tensor) -> Tensor:
        """The base's logits or log-densities, times β."""
        return values

    def inputs(self, covariates: Covariates | None) -> Sequence[Tensor]:
        """What ``shifts`` needs of the covariates, as tensors with a row for each row."""
        return ()

    def shifts(self, codes: Tensor, *inputs: Tensor) -> Tensor | None:
        """What the extra terms add: (m, d, 1) to the log odds, or (m, d, q) to the logits."""
        return None

    def extra(self, codes: Tensor) -> Tensor | float:
        """(m,): the sum of the extra terms."""
        return 0.0

    def untilted(self, codes: Tensor) -> Tensor:
        """The base's log odds or logits, in the shape of ``shifts``."""
        if self.n_states == 2:
            return self.base.log_odds(codes)[..., None]
        return self.base.all_logits(codes)

    def tilted(self, untilted: Tensor, codes: Tensor, *inputs: Tensor) -> Tensor:
        """This model's log odds or logits, from the base's."""
        shifts = self.shifts(codes, *inputs)
        return self.scaled(untilted) if shifts is None else self.scaled(untilted) + shifts

    def logits(self, codes: Tensor, sites: Tensor) -> Tensor:
        logits, shifts = self.scaled(self.base.logits(codes, sites)), self.shifts(codes)
        if shifts is None:
            return logits
        return logits + pad(shifts[:, sites], (self.n_states - shifts.shape[2], 0))

    def log_odds(self, codes: Tensor) -> Tensor:
        return self.tilted(self.untilted(codes), codes)[..., 0]

    def log_density(self, codes: Tensor) -> Tensor:
        return self.scaled(self.base.log_density(codes)) + self.extra(codes)

    def encode(self, x: Any) -> Data:
        return self.base.encode(x)

    def interactions(self) -> tuple[Tensor, Tensor] | None:
        return self.base.interactions()

    def initial_codes(self, n_rows: int, generator: Generator) -> Tensor:
        return self.base.initial_codes(n_rows, generator)

    def summaries(self, codes: Tensor) -> dict[str, Tensor]:
        return self.base.summaries(codes)

    def own_probes(self, indicators: "Indicators") -> "list[Probes]":
        return self.base.own_probes(indicators)

    def summary_name(self, kind: str, index: int) -> str:
        return self.base.summary_name(kind, index)

    @property
    def refits_base(self) -> bool:
        """Whether a fit changes every parameter of the base."""
        free = [value.requires_grad for value in self.base.parameters()]
        return bool(free) and all(free)

    def general_loss(self, rows: Rows) -> Loss:
        """The pseudolikelihood, whichever parameters are frozen."""
        return TiltLoss(self, rows)

    def own_metric(
        self, pieces: Iterable[tuple[Sequence[Tensor], Tensor]], ridge: Tensor
    ) -> Metric | None:
        """For the tilt's own parameters, from ``inputs`` and the curvature in the logits there."""
        return None

    def on_edges(self, data: Data, edges: Tensor) -> Self:
        model = copy.deepcopy(self)
        model.base, model.recipe = self.base.on_edges(data, edges), None
        return model

    def penalised(self) -> list[nn.Parameter]:
        return [value for value in self.base.penalised() if value.requires_grad]

    def allowed_edges(self) -> tuple[Tensor, Tensor] | None:
        return self.base.allowed_edges() if self.refits_base else None

    def absorbed_probes(self) -> frozenset[str]:
        return self.base.absorbed_probes() if self.refits_base else frozenset()

    def config(self) -> dict[str, Any]:
        frozen = [name for name, value in self.base.named_parameters() if not value.requires_grad]
        coding = self.base.recipe.coding if self.base.recipe else ""
        return {"base": description(self.base) | {"frozen": frozen, "coding": coding}}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config | {"base": cls.base_from(config["base"])})

    @staticmethod
    def base_from(entry: dict[str, Any]) -> Model:
        """The base, as ``config`` described it."""
        base = built_from(entry["family"], entry["config"])
        for name, value in base.named_parameters():
            value.requires_grad_(name not in entry["frozen"])
        base.recipe = Recipe("", coding=str(entry["coding"])) if entry["coding"] else None
        return base
