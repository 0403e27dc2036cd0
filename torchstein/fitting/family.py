"""The fits behind a family test: the same weak ridge for the data and for every simulated set."""

import copy
import math
from dataclasses import replace

import torch
from torch import Generator, Tensor

from torchstein._support.limits import rows_per_piece
from torchstein._support.progress import progress
from torchstein._support.randomness import make_generator
from torchstein.data.covariates import Covariates
from torchstein.data.table import Data
from torchstein.data.units import effective_size
from torchstein.fitting.entry import estimate, forget
from torchstein.fitting.flat import assign, flat_gradient, flatten, n_parameters
from torchstein.fitting.losses import Rows, merged_rows, pseudolikelihood_loss
from torchstein.fitting.methods import MAX_ITER, default_method
from torchstein.fitting.penalties import FIELD_RIDGE, WEAK_RIDGE, Problem
from torchstein.model import Model

# About a hundredth of a standard error, which no probe can tell from the minimum.
PRECISION = 5e-5
# A family of more possible rows than this is too large to be saturated and still be testable.
MOST_SATURATED = 2**12


@torch.inference_mode(False)
def family_fit(model: Model, data: Data, generator: Generator, *, cold: bool = False) -> Model:
    """The model's family on its allowed graph, fitted with the weak ridge whatever its own was.

    The search begins at the model's parameters, or if ``cold``, knows nothing of them.
    """
    if not (cold or data.n_missing or has_own_way(model)):
        return refit_many(model, data.codes[None], generator, data.weights, data.covariates)[0]
    fitted = bare_copy(model)
    if cold:
        forget(fitted, generator)
    l2 = None if has_own_way(model) else WEAK_RIDGE / effective_size(len(data), data.weights)
    estimate(fitted, data, generator, _method(model), l1=0.0, l2=l2)
    return fitted


@torch.inference_mode(False)
def refit_many(
    start: Model,
    codes: Tensor,
    generator: Generator,
    weights: Tensor | None = None,
    covariates: Covariates | None = None,
) -> list[Model]:
    """``family_fit`` on each of (sets, rows, sites) codes, whose rows share the rest."""
    if has_own_way(start) or (codes.min() < 0 and not start.sums_out_missing()):
        ordered = (True,) * start.n_sites
        return [
            family_fit(
                start,
                Data(table, start.names, start.states, ordered, weights, covariates=covariates),
                generator,
            )
            for table in progress(codes, "Refitting")
        ]
    return _refits(
        start, merged_rows(codes, weights, covariates), effective_size(codes.shape[1], weights)
    )


@torch.inference_mode(False)
def refit_weighted(
    start: Model, codes: Tensor, weights: Tensor, size: float, covariates: Covariates | None = None
) -> list[Model]:
    """Fits to the same complete rows under each of (sets, rows) weights, with one ridge.

    They are exact minima even for a family with its own way, since their differences count.
    """
    shares = weights.double() / weights.sum(1, keepdim=True)
    # Tables on many sites have rare cells. No simulated set repeats the ridge's pull on them here,
    # so it would pass for a misfit.
    ridge = FIELD_RIDGE if "factor" in start.absorbed_probes() else WEAK_RIDGE
    return _refits(start, Rows(codes.expand(len(weights), -1, -1), shares, covariates), size, ridge)


def _refits(start: Model, sets: Rows, size: float, ridge: float = WEAK_RIDGE) -> list[Model]:
    if start.dtype in (torch.float16, torch.bfloat16):
        start = bare_copy(start).float()
    scratch, origin, (codes, shares, z) = bare_copy(start), flatten(start), sets
    problem = Problem(scratch, size, ridge / size, MAX_ITER, PRECISION)
    batched = pseudolikelihood_loss(
        scratch, Rows(codes[:1, :1], shares[:1, :1], z and z[:1])
    ).batched
    step = rows_per_piece(8 * codes.shape[1:].numel()) if batched else 1
    fits = []
    for at in progress(range(0, len(codes), step), "Refitting"):
        rows = Rows(codes[at : at + step], shares[at : at + step], z)
        loss = pseudolikelihood_loss(scratch, rows)
        for point in loss.settle(problem.search(loss, origin.repeat(len(rows.codes), 1)).point):
            fits.append(bare_copy(start))
            assign(fits[-1], point)
    return fits


@torch.inference_mode(False)
def on_own_graph(model: Model, data: Data) -> Model:
    """The family that may couple only those pairs that ``model`` does, ready to be fitted."""
    graph = model.allowed_edges() if model.tabular() else None
    if graph is None:
        raise ValueError(f"refit='graph' needs a graph, and this {type(model).__name__} has none")
    if graph[1].all():
        return model
    # Only its fit knows which of a family's states are ordered, and it has been made.
    data = replace(data, ordered=(True,) * model.n_sites)
    return model.on_edges(data, graph[0][graph[1]])


@torch.inference_mode(False)
@torch.enable_grad()
def is_saturated(model: Model) -> bool:
    """Whether the parameters can move the law in every direction, among the rows that it allows."""
    n_rows = math.prod(model.cardinalities[:64])
    if n_rows > min(MOST_SATURATED, 4 * n_parameters(model)):
        return False
    generic = bare_copy(model).double()
    forget(generic, make_generator(0, "saturation", model.device))
    assign(generic, 50 * flatten(generic))
    every = [torch.arange(size, device=model.device) for size in model.cardinalities]
    densities = generic.log_density(torch.cartesian_prod(*every).view(n_rows, -1))
    possible = densities[densities.isfinite()]
    if len(possible) > n_parameters(model) + 1:
        return False
    slopes = torch.cat([flat_gradient(value, generic, again=True) for value in possible])
    return (
        int(torch.linalg.matrix_rank(slopes.nan_to_num() - slopes[0], rtol=1e-9))
        >= len(possible) - 1
    )


def _method(model: Model) -> str:
    """A family may offer a quicker form of its default estimator, under the name "family"."""
    return "family" if "family" in model.estimators() else default_method(model)


def has_own_way(model: Model) -> bool:
    """Whether the family's default fit is anything but one search on its ``fast_loss``."""
    return model.costly or (_method(model) in model.estimators() and not model.sums_out_missing())


def bare_copy(model: Model) -> Model:
    """A copy with its own parameters and no recipe. Names and states are shared, for speed."""
    shared = (model.names, model.states, model.cardinalities)
    memo: dict[int, object] = {id(value): value for value in shared}
    result = copy.deepcopy(model, memo | ({id(model.recipe): None} if model.recipe else {}))
    result.recipe = None
    return result
