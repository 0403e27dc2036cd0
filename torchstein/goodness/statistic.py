"""A user's own statistic in place of the portfolio."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Generator, Tensor, nn

from torchstein.discrepancy.glauber import GlauberSteinDiscrepancy
from torchstein.discrepancy.kdsd import kdsd_test
from torchstein.model import Model


class Statistic(NamedTuple):
    """A function of a model and complete codes; larger is worse."""

    name: str
    function: Callable[[Model, Tensor], Any]
    own_bootstrap: Callable[[Model, Tensor, int, Generator], list[float]] | None = None

    def of(self, model: Model, codes: Tensor) -> float:
        """Its checked value."""
        value = self.function(model, codes)
        try:
            number = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError):
            shape = getattr(value, "shape", None)
            got = type(value).__name__ + ("" if shape is None else f" of shape {tuple(shape)}")
            raise ValueError(f"statistic must return one number, not a {got}") from None
        if not math.isfinite(number):
            raise ValueError(f"statistic must return a finite number, but it returned {number}")
        return number


def as_statistic(statistic: Any, model: Model) -> Statistic | None:
    """What ``statistic=`` names. A discrepancy module is applied to the model under test."""
    if statistic is None:
        return None
    model.check_joint("statistic=")
    if isinstance(statistic, str) and statistic == "kdsd":
        return Statistic("KDSD", _kdsd, _kdsd_draws)
    if isinstance(statistic, nn.Module) and isinstance(getattr(statistic, "model", None), Model):
        return Statistic(type(statistic).__name__, partial(_discrepancy, statistic))
    if callable(statistic) and not isinstance(statistic, type | Model):
        return Statistic("your statistic", lambda fit, codes: statistic(fit, fit.decode(codes)))
    raise ValueError(
        "statistic must be 'kdsd', a discrepancy module such as GlauberSteinDiscrepancy(model), "
        f"or a function of (model, x), not {statistic!r}"
    )


def _kdsd_draws(model: Model, codes: Tensor, n_draws: int, generator: Generator) -> list[float]:
    value, others = kdsd_test(model, codes, n_draws, generator)
    return [float(value), *others.tolist()]


def _kdsd(model: Model, codes: Tensor) -> Tensor:
    return kdsd_test(model, codes, 0, Generator(codes.device))[0]


def _discrepancy(module: nn.Module, model: Model, codes: Tensor) -> Tensor:
    if module.model is not model:
        module = copy.deepcopy(module, {id(module.model): model})
    if type(module) is GlauberSteinDiscrepancy:
        return module.from_codes(codes)
    return module(model.decode(codes))
