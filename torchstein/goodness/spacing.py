"""How far apart dependent rows must be for a family test to take them as independent.

What must be uncorrelated is the residual probes. A site's residual is forgotten as soon as the
site is redrawn, which is often long before the row as a whole forgets its past.
"""

import torch
from torch import Generator, Tensor

from torchstein._support.pieces import pieces_of
from torchstein.data.dependence import autocorrelations, design_effect, group_effect
from torchstein.model import Model
from torchstein.probes.indicators import Indicators
from torchstein.probes.residuals import conditional_chances, product_probes
from torchstein.sampling.imputation import impute

MOST_ROWS = 2**14
N_TERMS = 192
#: The share by which dependence may raise the variance of a sum of many squares, and of one probe.
MANY_TOLERANCE, ONE_TOLERANCE = 0.01, 0.08
#: The first stride that passes has often been helped by noise.
MARGIN = 1.45


def residual_stride(model: Model, codes: Tensor, longest: int, generator: Generator) -> int:
    """The shortest stride, up to ``longest``, that leaves the residual probes uncorrelated."""
    strides = [1]
    for values, tolerance in _features(model, codes[: max(MOST_ROWS, 20 * longest)], generator):
        correlations = autocorrelations(values)
        # At lags beyond the rows' memory there is only noise.
        noise = float(correlations[longest : 2 * longest + 32].square().mean().sqrt())
        for stride in range(1, longest + 1):
            kept = correlations[stride:longest:stride].cummin(0).values.relu()
            if 2 * kept.sum() <= tolerance + 2 * noise:
                break
        strides.append(stride)
    return min(longest, int(MARGIN * max(strides)))


def groups_matter(model: Model | None, codes: Tensor, groups: Tensor, generator: Generator) -> bool:
    """Whether the residual probes, or without a model the sites, are correlated within groups."""
    if model is None:
        effects = [(group_effect(codes, groups), MANY_TOLERANCE)]
    else:
        features = _features(model, codes[:MOST_ROWS], generator)
        effects = [(design_effect([values], groups[:MOST_ROWS]), most) for values, most in features]
    # An effect that is known too roughly may be there.
    return any(effect > 1 + most + error or error > 10 * most for (effect, error), most in effects)


def _features(model: Model, codes: Tensor, generator: Generator) -> list[tuple[Tensor, float]]:
    """Centred (rows, probes) values of random pairs, random triples and the count, by kind."""
    codes = impute(model, codes, generator)
    indicators = Indicators(model, codes)
    kept = indicators.commonest(N_TERMS)
    pieces = pieces_of(codes, model)
    shown = torch.cat([indicators.of(piece)[:, kept] for piece in pieces]).T
    chances = torch.cat([conditional_chances(model, p).flatten(1)[:, kept] for p in pieces]).T
    centred, residuals = shown - shown.mean(1, keepdim=True), (shown - chances).nan_to_num()
    drawn = torch.randint(len(kept), (4 * N_TERMS, 3), generator=generator, device=codes.device)
    features = []
    for order in (2, 3):
        sites = indicators.sites(kept[drawn[:, :order]]).sort(1).values
        terms = drawn[(sites.diff(dim=1) > 0).all(1), :order][:N_TERMS]
        features.append((product_probes(centred, residuals, terms).T, MANY_TOLERANCE))
    others = centred.sum(0) - centred
    powers = torch.stack([(residuals * others**power).sum(0) for power in range(4)], 1)
    features.append((powers / (powers.std(0) + 1e-6), ONE_TOLERANCE))
    centred_features = [(values - values.mean(0), tolerance) for values, tolerance in features]
    return [(values, tolerance) for values, tolerance in centred_features if values.any()]
