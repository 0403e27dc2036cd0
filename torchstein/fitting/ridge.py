"""The default ridge: a weak one, unless the rows are few for the parameters."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchstein._support.pieces import pieces_of
from torchstein._support.progress import progress
from torchstein.data.fingerprints import row_hashes
from torchstein.data.table import Data
from torchstein.fitting.flat import assign, flatten
from torchstein.fitting.losses import merged_rows, pseudolikelihood_loss, row_losses
from torchstein.fitting.missing import information
from torchstein.fitting.penalties import WEAK_RIDGE, Problem
from torchstein.model import Model

#: With fewer rows than this for each coefficient of a site's regression, the ridge is validated.
ROWS_PER_COEFFICIENT = 10
#: So it is if the weak one would predict worse than independence, by more than this share.
HARMLESS = 0.005
#: Folds are held out in turn, until they hold this many values.
N_FOLDS, HELD_CELLS = 5, 3000
#: The first ridge leaves sites all but independent, and each next one is a step weaker.
STRONGEST, STEP = 2048.0, 4
#: A rise of the held-out loss by this share ends the path. Hidden units stay off along a plateau.
RISE = 0.01
TRIAL_ITER = 20


def weak_ridge(model: Model, size: float) -> float:
    """For ``size`` rows. Tables need more, so that many of them do not add up to noise."""
    factors = [1.0]
    for tables in model.penalised():
        if tables.ndim >= 3 and len(tables):
            degree = (tables.ndim - 1) * len(tables) / model.n_sites
            factors.append(min(tables[0].numel() / 4, tables.shape[1] * degree / 12))
    return WEAK_RIDGE * max(factors) / size


def is_crowded(problem: Problem, data: Data) -> bool:
    """Whether a weak ridge might learn more noise than structure."""
    outcomes = sum(problem.model.cardinalities) - problem.model.n_sites
    coefficients = problem.terms_per_edge * int(problem.lasso.sizes[1:].sum()) / max(outcomes, 1)
    return problem.size >= N_FOLDS and _worth(problem, data) < ROWS_PER_COEFFICIENT * coefficients


def learnt_noise(problem: Problem, data: Data, loss: float) -> bool:
    """Whether a fit with this loss would predict other rows worse than independence does.

    As in Akaike's criterion, noise lowers the loss on these rows, and raises it as much on others.
    """
    freedom = sum(
        len(value) * math.prod(side - 1 for side in value.shape[1:])
        if value.ndim >= 3
        else value.numel()
        for value in problem.model.penalised()
    )
    optimism = problem.terms_per_edge * freedom / _worth(problem, data)
    if problem.size < N_FOLDS or optimism <= HARMLESS * loss:
        return False
    weights = data.codes.new_ones(len(data)) if data.weights is None else data.weights
    counts = torch.stack(
        [weights.float() @ (data.codes == code).float() for code in range(problem.model.n_states)]
    )
    independent = float(torch.special.entr(counts / counts.sum(0)).nansum())
    return loss + optimism > (1 + HARMLESS) * independent


def _worth(problem: Problem, data: Data) -> float:
    return problem.size * information(data.n_missing / data.codes.numel())


@torch.no_grad()
def validated_ridge(problem: Problem, start: Tensor, data: Data) -> float:
    """The ridge, no weaker than the problem's, whose fit from ``start`` predicts other rows best.

    Each is charged one standard error of its gain over the strongest, so noise seldom wins.
    """
    model, before = problem.model, flatten(problem.model)
    codes, groups, z = data.codes, data.groups, data.covariates
    weights = torch.ones_like(codes[:, 0]).double() if data.weights is None else data.weights
    # Folds follow the rows' contents, so that their order changes nothing.
    units = row_hashes(codes).argsort(stable=True).argsort()
    if groups is not None and len(groups.unique()) > 1:
        units = groups.unique(return_inverse=True)[1]
    n_folds = min(N_FOLDS, math.ceil(N_FOLDS * HELD_CELLS / codes.numel()))
    folds = [
        (
            pseudolikelihood_loss(
                model, merged_rows(codes[None, ~held], weights[~held], z and z[~held])
            ),
            held,
        )
        for held in (units % N_FOLDS == fold for fold in range(n_folds))
        if weights[held].any() and weights[~held].any()
    ]
    if not folds:
        return problem.l2
    shares = torch.cat([weights[held] for _, held in folds])
    shares, least, chosen, first = shares / shares.sum(), math.inf, problem.l2, None
    points = [start] * len(folds)
    n_steps = math.floor(math.log(STRONGEST / problem.l2, STEP))
    for power in progress(range(n_steps, -1, -1), "Choosing the ridge"):
        # The first search settles the fields, whose drift would pass for overfitting.
        max_iter = problem.max_iter if first is None else TRIAL_ITER
        trial, parts = replace(problem, l2=problem.l2 * STEP**power, max_iter=max_iter), []
        for k, (loss, held) in enumerate(folds):
            # Each search goes on from the last, but hidden units cannot leave zero by themselves.
            revived = (problem.lasso.groups > 0) & (points[k].abs() < start.abs())
            points[k] = trial.search(loss, start.where(revived, points[k])).point
            assign(model, loss.settle(points[k]))
            for rows in pieces_of(held.nonzero()[:, 0], model):
                parts.append(row_losses(model.given(z and z[rows]), codes[rows]))
        losses = torch.cat(parts).double()
        first = losses if first is None else first
        gains = first - losses
        score = float(shares @ losses + (shares * (gains - shares @ gains)).norm())
        if score > least * (1 + RISE):
            break
        if score < least:
            least, chosen = score, trial.l2
    assign(model, before)
    return chosen
