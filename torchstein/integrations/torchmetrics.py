"""``Monitor`` as a TorchMetrics metric."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from torchstein.integrations.watching import Watching
from torchstein.monitor import Monitor
from torchstein.results.types import Result

SCALARS = ("log_likelihood", "effect_size", "effect_error", "pvalue", "gap", "discrepancy")


def scalars(result: Result) -> dict[str, float]:
    """The numbers of a result that are worth a curve, with NaN for those that it lacks."""
    values = {name: getattr(result, name) for name in SCALARS}
    values["n_findings"] = len(result.findings)
    return {name: math.nan if value is None else float(value) for name, value in values.items()}


class GoodnessOfFit(Metric):
    """A metric whose value is a dict of scalar tensors, or the one that ``output`` names.

    The ranks' sums are added up by the monitor itself, so the metric has no state to gather. The
    model stays out of its ``state_dict``, and a copy of the metric watches the same model,
    unless the model is copied with it.

    Args:
        model: The model to test.
        output: "log_likelihood", "effect_size", "effect_error", "pvalue", "gap", "discrepancy" or
            "n_findings".
            One scalar lets Lightning's ``self.log`` take the metric itself.
        **options: For ``Monitor``.

    Attributes:
        result: The whole ``Result`` of the last ``compute``.

    >>> import torchstein as ts
    >>> metric = GoodnessOfFit(ts.Ising.lattice((4, 4), coupling=0.2), rng=0)
    >>> metric.update(ts.sample(ts.Ising.lattice((4, 4), coupling=0.3), 1000, rng=0))
    >>> metric.compute()["pvalue"]
    tensor(0.0010)
    """

    is_differentiable = False
    full_state_update = False

    def __init__(self, model: nn.Module, *, output: str | None = None, **options: Any) -> None:
        # A cached value on one rank would leave the others waiting.
        super().__init__(sync_on_compute=False, compute_with_cache=False)
        if output not in (None, *SCALARS, "n_findings"):
            raise ValueError(f"output must be one of {', '.join(SCALARS)} or n_findings")
        monitor = Monitor(model, **options)
        self._monitor, self.output = Watching(monitor, monitor.model), output
        self.result: Result | None = None

    @property
    def monitor(self) -> Monitor:
        """The monitor that holds the rows."""
        return self._monitor.value

    def update(self, batch: Any, groups: Any = None) -> None:
        """Add rows, as ``Monitor.update`` does."""
        self.monitor.update(batch, groups=groups)

    def forward(self, batch: Any, groups: Any = None) -> None:
        """The same as ``update``. A single batch gets no value, which would cost a whole test."""
        self.update(batch, groups)

    def compute(self) -> dict[str, Tensor] | Tensor:
        """The scalars of the rows so far, the same on all ranks."""
        self.result = self.monitor.compute()
        values = {
            name: torch.tensor(value, device=self.device)
            for name, value in scalars(self.result).items()
        }
        return values[self.output] if self.output else values

    def reset(self) -> None:
        """Forget the rows."""
        super().reset()
        self.monitor.reset()
