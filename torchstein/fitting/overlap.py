"""Whether rows are largely those that a model was fitted to, though the model keeps none.

A function's means over these m rows and over the n training rows differ by chance. Each row that
they share cancels, so with o such rows the expected square of the difference is 1 − 2o / (m + n)
of what chance gives. The recipe's sketch holds such means after any fit. A fit that reached a
minimum also has a mean gradient of zero, which still tells where cells were edited or filled in.
"""

import copy

import torch
from torch import Generator, Tensor

from torchstein.data.fingerprints import row_fingerprint, row_hashes, sign_sums
from torchstein.data.lags import with_known_history
from torchstein.data.recipe import Recipe
from torchstein.data.table import Data
from torchstein.data.units import effective_size
from torchstein.fitting.flat import flatten
from torchstein.fitting.losses import ExactLoss, merged_rows, pseudolikelihood_loss
from torchstein.fitting.penalties import Problem
from torchstein.model import Model
from torchstein.sampling.imputation import impute

N_BUCKETS = 32
MOST_PARAMETERS = 20_000
# Fresh rows are taken for training rows at most about this often.
FALSE_ALARM = 1e-3
# With many parameters a slight overlap is certain too, but does not make these the training rows.
LARGEST_RATIO = 0.7


@torch.inference_mode(False)
@torch.no_grad()
def overlaps_training(model: Model, data: Data, generator: Generator) -> bool:
    """Whether these are the training rows, or are far closer to them than chance allows."""
    recipe = model.recipe
    if recipe is None or recipe.tool:
        return False
    data = with_known_history(model.with_inputs(data))
    if recipe.rows == row_fingerprint(data.codes) or _shares_sketch(recipe, data.codes):
        return True
    at_minimum = recipe.report.get("converged") and "effective_rows" in recipe.report
    return bool(at_minimum) and len(data) >= N_BUCKETS and _is_flat(model, data, generator)


def _beyond_chance(ratio: float, freedom: float) -> bool:
    from scipy.special import chdtr

    return bool(ratio < LARGEST_RATIO and chdtr(freedom, freedom * ratio) < FALSE_ALARM)


def _shares_sketch(recipe: Recipe, codes: Tensor) -> bool:
    hashes, counts = row_hashes(codes).unique(return_counts=True)
    m, n, size = len(codes), recipe.n_rows, len(recipe.sketch)
    if not size or len(hashes) < 2:
        return False
    gaps = sign_sums(hashes, counts)[:size] / m - torch.tensor(recipe.sketch).double() / n
    # The traces of Σ = diag(p) − ppᵀ and of its square, for the rows' frequencies p.
    second, third = (float((counts.double() / m).pow(k).sum()) for k in (2, 3))
    trace, squares = 1 - second, second - 2 * third + second**2
    # Sums are whole numbers, and can tie by chance, so a gap counts as at least one row.
    square = max(float(gaps.square().mean()), 1 / (m * n))
    return _beyond_chance(square / (trace * (1 / m + 1 / n)), 1 / (1 / size + squares / trace**2))


def _is_flat(model: Model, data: Data, generator: Generator) -> bool:
    assert model.recipe
    gradients = _bucket_gradients(model, data, generator)
    mean, n = gradients.mean(0), N_BUCKETS
    spread = gradients - mean
    # The mean square, unlike the variance, keeps a parameter that few rows touch from towering.
    scale = gradients.square().mean(0).sqrt()
    varied = spread.square().mean(0).sqrt() > 1e-3 * scale
    if not varied.any():
        return False
    mean, spread = mean[varied] / scale[varied], spread[:, varied] / scale[varied]
    gram = spread @ spread.T / (n - 1)
    trace = gram.trace()
    # Satterthwaite's degrees of freedom, from Bai and Saranadasa's estimate of tr Σ².
    squares = (gram.square().sum() - trace**2 / (n - 1)) * (n - 1) ** 2 / ((n - 2) * (n + 1))
    freedom = float(trace**2 / squares.clamp(min=trace**2 / len(mean)))
    sizes = effective_size(len(data), data.weights) / model.recipe.report["effective_rows"]
    ratio = float(n * mean.square().sum() / (trace * (1 + sizes)))
    return _beyond_chance(ratio, freedom)


def _bucket_gradients(model: Model, data: Data, generator: Generator) -> Tensor:
    """(buckets, parameters): random buckets' shares of the gradient, in well-scaled coordinates."""
    assert model.recipe
    report, scratch = model.recipe.report, copy.deepcopy(model)
    make_loss = ExactLoss if model.recipe.options["method"] == "exact" else pseudolikelihood_loss
    problem = Problem(scratch, report["effective_rows"], report["l2"], max_iter=0)
    point, lasso = flatten(model), problem.lasso
    norms = lasso.norms(point)[lasso.groups]
    pull = torch.where(norms > 0, report["l1"] * point / norms, 0)
    # The lasso holds the other parameters at zero whatever their gradient is.
    free = ((lasso.groups == 0) | (norms > 0) | (not model.recipe.options["l1"])).nonzero()[:, 0]
    chosen = torch.randperm(len(free), generator=generator, device=free.device)[:MOST_PARAMETERS]
    z = data.covariates
    codes = impute(model.given(z), data.codes, generator) if data.n_missing else data.codes
    weights = (
        torch.ones_like(codes[:, 0], dtype=torch.float64) if data.weights is None else data.weights
    )
    order = torch.randperm(len(data), generator=generator, device=codes.device)
    metric = make_loss(scratch, merged_rows(codes[None], weights, z)).metric(point, problem.ridge)
    pull += 2 * problem.ridge * point.nan_to_num(neginf=0)
    gradients = []
    for rows in order[weights[order] > 0].tensor_split(N_BUCKETS):
        gradient = pull / N_BUCKETS
        if len(rows):
            loss = make_loss(scratch, merged_rows(codes[None, rows], weights[rows], z and z[rows]))
            gradient += loss(point)[1] * (weights[rows].sum() / weights.sum())
        gradients.append(metric.centre(gradient)[0, free[chosen]])
    return torch.stack(gradients).double()
