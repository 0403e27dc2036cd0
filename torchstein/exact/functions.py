"""Functions f of a row, and the constants a_i that bound their change at each site."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchstein._support.checks import check_shape, float_tensor
from torchstein._support.pieces import in_pieces
from torchstein.data.states import show
from torchstein.exact.enumeration import probabilities, states
from torchstein.exact.matching import match
from torchstein.model import Model

#: A function from m rows in a model's own states to (m,), or its values at ``states(model)``.
Function = Callable[[Any], Any] | Tensor | np.ndarray


@dataclass(frozen=True, eq=False)
class Statistic:
    """A function of rows that knows its Lipschitz constants.

    Attributes:
        name: What it measures, in words.
        lipschitz: (d,) the most that it changes when one site does.
        model: The model whose sites and states it reads.
        of_codes: The function itself, from that model's (m, d) codes to (m,).
    """

    name: str
    lipschitz: Tensor
    model: Model = field(repr=False)
    of_codes: Callable[[Tensor], Tensor] = field(repr=False)

    def __call__(self, x: Any) -> Tensor:
        """(m,) its value for each row."""
        return self.of_codes(self.model.complete_codes(x).long())


def on_codes(f: Callable[[Any], Any], model: Model) -> Callable[[Tensor], Tensor]:
    """f as a checked function from the model's codes to (m,) float64 values."""
    like = torch.empty(0, dtype=torch.float64, device=model.device)
    if isinstance(f, Statistic):
        matching = match(model, f.model)
        return lambda codes: f.of_codes(matching.translate(codes)).to(like)

    @torch.no_grad()
    def values(codes: Tensor) -> Tensor:
        rows = model.decode(codes)
        result = float_tensor(
            f(rows.double() if isinstance(rows, Tensor) else rows), "f", like=like
        )
        return check_shape(result, "the result of f", (len(codes),))

    return values


def tabulate(f: Function, model: Model) -> Tensor:
    """(N,) float64 values of f at ``states(model)``."""
    codes = states(model)
    if callable(f):
        return in_pieces(on_codes(f, model), codes, model.n_sites * model.n_states)
    like = codes.new_empty(0, dtype=torch.float64)
    return check_shape(float_tensor(f, "f", like=like), "f", (len(codes),))


def expectation(model: Model, f: Function) -> float:
    """E_μ f, where f maps (m, d) float64 rows to (m,), or lists its values at all states.

    >>> import torchstein as ts
    >>> round(expectation(ts.Ising([[0, 0.5], [0.5, 0]]), lambda x: x[:, 0] * x[:, 1]), 6)
    0.462117
    """
    return float(probabilities(model) @ tabulate(f, model))


def site_index(site: int | str, model: Model) -> int:
    """The position of a site, given by name or by index."""
    if isinstance(site, str) and site in model.names:
        return model.names.index(site)
    if isinstance(site, int | np.integer) and 0 <= site < model.n_sites:
        return int(site)
    raise ValueError(f"there is no site {site!r}; the model has {show(model.names)}")


def lipschitz_constants(lipschitz: Any, model: Model) -> Tensor:
    """(d,) checked a_i, from one number, one for each site, a dict by site, or a statistic."""
    like = torch.empty(0, dtype=torch.float64, device=model.device)
    if isinstance(lipschitz, Statistic):
        lipschitz = lipschitz.lipschitz[match(model, lipschitz.model).sites]
    elif hasattr(lipschitz, "items"):
        given = {site_index(site, model): value for site, value in lipschitz.items()}
        lipschitz = [given.get(site, 0) for site in range(model.n_sites)]
    values = float_tensor(lipschitz, "lipschitz", like=like)
    if values.shape not in ((), (model.n_sites,)):
        raise ValueError(
            f"lipschitz must be one number, or one for each of the {model.n_sites} sites, "
            f"not shape {tuple(values.shape)}"
        )
    if values.min() < 0:
        raise ValueError(f"lipschitz must not be negative, but holds {float(values.min()):g}")
    return values.expand(model.n_sites)
