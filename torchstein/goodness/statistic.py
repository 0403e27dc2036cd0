"""A user's own statistic in place of the portfolio, and its exact bootstrap."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor, nn

from torchstein._support.limits import rows_per_piece
from torchstein._support.progress import progress
from torchstein.discrepancy.glauber import GlauberSteinDiscrepancy
from torchstein.discrepancy.kdsd import kdsd_test
from torchstein.goodness import given
from torchstein.goodness.conclusion import THIS_MODEL, conclude
from torchstein.goodness.diagnosis import diagnose
from torchstein.goodness.nulls.versions import pick_versions
from torchstein.model import Model
from torchstein.results.types import Result

N_RESAMPLES = 199
FEWEST_VERSIONS = 8
#: Few rows get more versions, up to about this many in all.
N_SLOTS = 512
#: Beyond this many rows, KDSD takes its own bootstrap, which forms its kernel matrix only once.
EXACT_KDSD_ROWS = 200


class Statistic(NamedTuple):
    """A function of a model and complete codes; larger is worse."""

    name: str
    function: Callable[[Model, Tensor], Any]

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
        return Statistic("KDSD", _kdsd)
    if isinstance(statistic, nn.Module) and isinstance(getattr(statistic, "model", None), Model):
        return Statistic(type(statistic).__name__, partial(_discrepancy, statistic))
    if callable(statistic) and not isinstance(statistic, type | Model):
        return Statistic("your statistic", lambda fit, codes: statistic(fit, fit.decode(codes)))
    raise ValueError(
        "statistic must be 'kdsd', a discrepancy module such as GlauberSteinDiscrepancy(model), "
        f"or a function of (model, x), not {statistic!r}"
    )


def statistic_test(
    model: Model, codes: Tensor, statistic: Statistic, n_resamples: int | None, generator: Generator
) -> Result:
    """The test of a given model on complete, independent rows."""
    if statistic.function is _kdsd and len(codes) > EXACT_KDSD_ROWS:
        value, others = kdsd_test(model, codes, n_resamples or given.N_RESAMPLES, generator)
        draws, route = [float(value), *others.tolist()], "the published, asymptotic bootstrap"
    else:
        draws = _exact_draws(model, codes, statistic, n_resamples or N_RESAMPLES, generator)
        route = "exact bootstrap"
    return conclude(
        model,
        [],
        partial(diagnose, model, codes, generator),
        n_rows=len(codes),
        draws=np.array(draws),
        hypothesis=f"{THIS_MODEL} ({route} of {statistic.name}).",
        question="model",
    )


def _exact_draws(
    model: Model, codes: Tensor, statistic: Statistic, n_resamples: int, generator: Generator
) -> list[float]:
    """The statistic of the data, and of draws that each pick one version of every row."""
    n_rows = len(codes)
    n_versions = n_resamples + 1 if n_rows == 1 else max(FEWEST_VERSIONS, N_SLOTS // n_rows)
    pieces = codes.split(rows_per_piece(model.n_sites))
    versions = torch.cat([model.versions(p, n_versions - 1, generator).codes for p in pieces], 1)
    if len(versions) < n_versions:
        raise ValueError(
            f"the copies of these rows are too large for {type(model).__name__} to keep; "
            "lower n_resamples, or use the default statistic"
        )
    picks = pick_versions(n_rows, n_versions, n_resamples, generator)
    rows = torch.arange(n_rows, device=codes.device)
    return [statistic.of(model, versions[pick, rows]) for pick in progress(picks, "Resampling")]


def _kdsd(model: Model, codes: Tensor) -> Tensor:
    return kdsd_test(model, codes, 0, Generator(codes.device))[0]


def _discrepancy(module: nn.Module, model: Model, codes: Tensor) -> Tensor:
    if module.model is not model:
        module = copy.copy(module)
        module._modules = module._modules | {"model": model}
    if type(module) is GlauberSteinDiscrepancy:
        return module.from_codes(codes)
    return module(model.decode(codes))
