"""How large the misfit is: the gap between the model's conditionals and the data's.

For any witness w_i(x without i) in [-1, 1], gap ≥ E (1/d) Σ_i w_i · r_i, with a factor ½ for
categorical sites. The witness is learnt on one half of the rows and evaluated on the other.
"""

import math

import torch
from torch import Tensor

from torchstein.probes.indicators import Indicators

MOST_FEATURES = 1024
#: With at most this many indicators, their products are features too.
PRODUCTS_UP_TO = 40


def gap_bound(
    indicators: Indicators, sites: Tensor, chances: Tensor, residuals: Tensor, units: Tensor
) -> float:
    """A 95% lower confidence bound on the gap.

    Args:
        indicators: Those of the rows, which are their pilot.
        sites: The sites whose conditionals were evaluated.
        chances: (rows, sites, planes) conditional chances.
        residuals: The indicators less their chances, in the same shape.
        units: (rows,) the independent unit of each row, counted from 0 in random order.
    """
    features, owners = _features(indicators)
    hidden = (owners[:, None, :] == sites[None, :, None]).any(2)
    local = _local_features(indicators, sites, chances)
    estimates, errors = [], []
    for half in (units % 2 == 0, units % 2 == 1):
        train, test = half.nonzero()[:, 0], (~half).nonzero()[:, 0]
        tested, membership = units[test].unique(return_inverse=True)
        if len(tested) < 4:
            return 0.0
        guess = _local_guess(local[:, train], residuals[train], local[:, test])
        left = residuals[train] - _local_guess(local[:, train], residuals[train], local[:, train])
        guess += _linear_guess(features[train], left, features[test], hidden)
        witness = (guess / (0.3 * guess.square().mean().sqrt() + 1e-12)).clamp_(-1, 1)
        gains = (witness * residuals[test]).sum(2).mean(1) / min(2, chances.shape[2])
        spread = gains.new_zeros(len(tested)).index_add_(0, membership, gains - gains.mean())
        # Student's 95% point, by the first terms of its expansion.
        point = 1.645 + 2 / (len(tested) - 1)
        estimates.append(gains.mean())
        errors.append(point * (spread.var() * len(tested)).sqrt() / len(test))
    return max(0.0, float(sum(estimates) - sum(errors)) / 2)


def _features(indicators: Indicators) -> tuple[Tensor, Tensor]:
    """(rows, features) centred values, and the (features, 2) sites that each one looks at."""
    kept = indicators.commonest(MOST_FEATURES)
    values = (indicators.of(indicators.pilot) - indicators.centres)[:, kept]
    owners = indicators.sites(kept)[:, None].expand(-1, 2)
    if len(kept) <= PRODUCTS_UP_TO:
        first, second = torch.triu_indices(len(kept), len(kept), 1, device=kept.device)
        products = values[:, first] * values[:, second]
        values = torch.cat([values, products - products.mean(0)], 1)
        owners = torch.cat([owners, torch.stack([owners[first, 0], owners[second, 0]], 1)])
    return values, owners


def _local_features(indicators: Indicators, sites: Tensor, chances: Tensor) -> Tensor:
    """(features, rows, sites, planes): the log-odds, and how many other sites share the state."""
    shown = indicators.of(indicators.pilot).view(len(chances), chances.shape[2], -1).mT
    others = shown.sum(1, keepdim=True) - shown[:, sites]
    others = others - others.mean(0)
    local = torch.stack([chances.logit(1e-4), others, others.square()])
    return (local - local.mean(1, keepdim=True)) * chances * (1 - chances)


def _local_guess(features: Tensor, residuals: Tensor, fresh: Tensor) -> Tensor:
    """Residuals predicted by each site's mean, and by features pooled over all sites."""
    flat = features.flatten(1)
    gram = (flat @ flat.T).double()
    inverse = torch.linalg.pinv(gram, hermitian=True, rtol=1e-6)
    slopes = inverse @ (flat @ residuals.flatten()).double()
    slopes *= _shrinkage(slopes / (inverse.diagonal() * residuals.var() + 1e-30).sqrt())
    means = residuals.mean(0)
    means = means * _shrinkage(residuals.sum(0) / (residuals.square().sum(0) + 1).sqrt())
    return means + torch.tensordot(slopes.float(), fresh, 1)


def _linear_guess(features: Tensor, residuals: Tensor, fresh: Tensor, hidden: Tensor) -> Tensor:
    """Residuals predicted by each feature on its own. ``hidden`` ones look at the site itself."""
    flat = residuals.flatten(1)
    sums = (features.T @ flat).masked_fill_(hidden.repeat_interleave(residuals.shape[2], 1), 0)
    sizes = features.square().sum(0)[:, None] + 1
    scores = sums / (sizes * flat.square().mean(0) + 1).sqrt()
    return (fresh @ (sums / sizes * _shrinkage(scores))).view(len(fresh), *residuals.shape[1:])


def _shrinkage(scores: Tensor) -> Tensor:
    """The share of each estimate that is signal, whether the errors are few or many."""
    squares = scores.square() + 1e-12
    few = 1 - 2 * math.log(scores.numel() + 1) / squares
    many = 1 - (1 + 3 / math.sqrt(scores.numel())) / squares.clamp(max=9).mean()
    return few.maximum(many).relu()
