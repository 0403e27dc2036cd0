"""The fits behind a family test: the same weak ridge for the data and for every simulated set."""

import copy

import torch
from torch import Generator, Tensor

from torchstein._support.progress import progress
from torchstein.data.table import Data
from torchstein.fitting.entry import estimate, forget
from torchstein.fitting.flat import assign, flatten
from torchstein.fitting.losses import Rows, effective_size, merged_rows, pseudolikelihood_loss
from torchstein.fitting.methods import MAX_ITER, default_method
from torchstein.fitting.penalties import WEAK_RIDGE, Problem
from torchstein.model import Model

# About a hundredth of a standard error, which no probe can tell from the minimum.
PRECISION = 5e-5
# Sets are fitted side by side in batches of about this many values, which stay in the cache.
BATCH_CELLS = 2**19


@torch.inference_mode(False)
def family_fit(model: Model, data: Data, generator: Generator, *, cold: bool = False) -> Model:
    """The model's family on its allowed graph, fitted with the weak ridge whatever its own was.

    The search begins at the model's parameters, or if ``cold``, knows nothing of them.
    """
    if not (cold or data.n_missing or has_own_way(model)):
        return refit_many(model, data.codes[None], generator, weights=data.weights)[0]
    fitted = _copy(model)
    if cold:
        forget(fitted, generator)
    l2 = None if has_own_way(model) else WEAK_RIDGE / effective_size(len(data), data.weights)
    estimate(fitted, data, generator, _method(model), l1=0.0, l2=l2)
    return fitted


@torch.inference_mode(False)
def refit_many(
    start: Model, codes: Tensor, generator: Generator, weights: Tensor | None = None
) -> list[Model]:
    """``family_fit`` on each of (sets, rows, sites) codes, whose rows share ``weights``."""
    if has_own_way(start) or (codes.min() < 0 and not start.sums_out_missing()):
        ordered = (True,) * start.n_sites
        return [
            family_fit(start, Data(table, start.names, start.states, ordered, weights), generator)
            for table in progress(codes, "Refitting")
        ]
    scratch, size = _copy(start), effective_size(codes.shape[1], weights)
    problem = Problem(scratch, size, WEAK_RIDGE / size, MAX_ITER, PRECISION)
    (codes, shares), origin = merged_rows(codes, weights), flatten(start)
    batched = pseudolikelihood_loss(scratch, Rows(codes[:1, :1], shares[:1, :1])).batched
    step = max(1, BATCH_CELLS // codes[0].numel()) if batched else 1
    fits = []
    for at in progress(range(0, len(codes), step), "Refitting"):
        rows = Rows(codes[at : at + step], shares[at : at + step])
        loss = pseudolikelihood_loss(scratch, rows)
        for point in loss.settle(problem.search(loss, origin.repeat(len(rows.codes), 1)).point):
            fits.append(_copy(start))
            assign(fits[-1], point)
    return fits


def _method(model: Model) -> str:
    """A family may offer a quicker form of its default estimator, under the name "family"."""
    return "family" if "family" in model.estimators() else default_method(model)


def has_own_way(model: Model) -> bool:
    """Whether the family's default fit is anything but one search on its ``fast_loss``."""
    return model.costly or (_method(model) in model.estimators() and not model.sums_out_missing())


def _copy(model: Model) -> Model:
    """A copy with its own parameters and no recipe. Names and states are shared, for speed."""
    shared = (model.names, model.states, model.cardinalities)
    memo: dict[int, object] = {id(value): value for value in shared}
    result = copy.deepcopy(model, memo | ({id(model.recipe): None} if model.recipe else {}))
    result.recipe = None
    return result
