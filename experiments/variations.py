"""The ways in which users vary a plain model and its rows, for the benchmarks of speed."""

import copy
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import torchstein as ts

#: A model, and the arguments that give a call its rows.
Case = tuple[ts.Model, dict[str, Any]]
Variation = Callable[[Any, Tensor], Case]


class Thin(ts.Model):
    """Only the ``logits`` of another model. Its copies add to the same list of their times."""

    def __init__(self, base: ts.Model) -> None:
        super().__init__(base.n_sites, states=base.states)
        self.base, self.times = base, []
        self.record = self.times.append

    def logits(self, codes: Tensor, sites: Tensor) -> Tensor:
        start = time.process_time()
        logits = self.base.logits(codes, sites)
        self.record(time.process_time() - start)
        return logits


def holed(share: float) -> Variation:
    return lambda model, x: (model, {"data": x.masked_fill(torch.rand(x.shape) < share, torch.nan)})


def marked(name: str, values: Callable[[int], Tensor]) -> Variation:
    return lambda model, x: (model, {"data": x, name: values(len(x))})


def rebuilt(build: Callable[[Any], ts.Model]) -> Variation:
    return lambda model, x: (build(model), {"data": x})


def labelled(model: ts.Model, x: Tensor) -> Case:
    words = np.array([f"level {k}" for k in range(model.n_states)], dtype=object)
    twin = copy.deepcopy(model)
    twin.states = tuple(tuple(words[:size]) for size in model.cardinalities)
    return twin, {"data": pd.DataFrame(words[model.encode(x).codes.numpy()])}


def driven(model: ts.Model, x: Tensor) -> Case:
    """A drive of zero, so that the rows still follow the model."""
    shape = (model.n_sites, model.n_states)
    tilt = ts.Conditional(model, lambda z: z.new_zeros(len(z), *shape))
    return tilt, {"data": x, "covariates": torch.randn(len(x), 3)}


#: These change the form of the model, and not its law. The first two need an Ising model.
FORMS: dict[str, Variation] = {
    "NumPy array": rebuilt(lambda model: ts.Ising(model.couplings.detach().double().numpy())),
    "sparse matrix": rebuilt(lambda model: ts.Ising(model.couplings.detach().to_sparse())),
    "float64": lambda model, x: (copy.deepcopy(model).double(), {"data": x.double()}),
    "Tempered": rebuilt(ts.Tempered),
    "with a further term": rebuilt(lambda model: ts.Tilted(model, [(0, 1, 2)], [1e-3])),
    "Conditional": driven,
    "subclass": rebuilt(Thin),
}
VARIATIONS: dict[str, Variation] = FORMS | {
    "2% missing": holed(0.02),
    "30% missing": holed(0.3),
    "groups": marked("groups", lambda n: torch.arange(n) // 5),
    "weights": marked("weights", lambda n: (0.5 * torch.randn(n)).exp()),
    "serial rows": lambda model, x: (model, {"data": x[torch.arange(len(x)) // 2]}),
    "3 covariates": marked("covariates", lambda n: torch.randn(n, 3)),
    "labels in a DataFrame": labelled,
}
