"""Intervals for the largest standardised error of each kind of probe.

The lower end must allow for the search among all probes. The upper end need only hold for the one
probe whose error is in truth the largest, unless the rows made the model and so chose that probe.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchstein.fitting.flat import n_parameters
from torchstein.goodness.extent.evidence import Evidence
from torchstein.goodness.extent.moments import COMMON, Moments, Terms
from torchstein.results.types import LEVEL

#: A probe that varies less under the model is a constant, but for rounding.
CONSTANT = 1e-12


class Errors(NamedTuple):
    """Each is (probes,).

    Attributes:
        error: The data's mean less the model's.
        noise: The variance of the data's mean.
        variance: The model's, for one row.
        reach: About the most that one row can add.
        seen: The share of rows in which none of the probe's values was missing.
    """

    error: Tensor
    noise: Tensor
    variance: Tensor
    reach: Tensor
    seen: Tensor


def error_bounds(
    moments: Moments, evidence: Evidence, *, fitted: bool
) -> dict[str, tuple[float, float]]:
    """By kind, a 95% interval for the largest |data's mean − model's mean| ÷ model's sd."""
    kinds: dict[str, list[Errors]] = {}
    for kind, errors in (*_of_products(moments, evidence), *_of_whole_rows(moments, evidence)):
        kinds.setdefault(kind, []).append(errors)
    bounds, n_draws = {}, moments.law.size
    for kind, parts in kinds.items():
        errors = Errors(*(torch.cat(each).double() for each in zip(*parts, strict=True)))
        # Where the law is listed, only an impossible row could move a constant.
        varying = (errors.variance > CONSTANT) | (n_draws < torch.inf and kind != "scale")
        if varying.any():
            errors = Errors(*(each[varying] for each in errors))
            # A fit flatters the log-density of its own rows, by about what AIC charges it.
            flattery = 2 * n_parameters(moments.model) / evidence.units.worth
            bias = flattery if fitted and kind == "scale" else 0.0
            bounds[kind] = _interval(errors, evidence, n_draws, fitted, bias)
    return bounds


def _interval(
    errors: Errors, evidence: Evidence, n_draws: float, fitted: bool, bias: float
) -> tuple[float, float]:
    error, noise, variance, reach, seen = errors
    searched = evidence.point(LEVEL / 2 / len(error))

    def margin(point: float) -> Tensor:
        # As in Wilson's interval, a few events that did not come count towards the variance.
        unseen = (point * reach).square() * (evidence.units.worth**-2 + n_draws**-2)
        return bias + point * (noise + variance / n_draws + unseen).sqrt()

    spread, doubt = variance.sqrt(), reach / (2 * n_draws**0.5)
    low = (error.abs() - margin(searched)) / (spread + doubt * (1 + searched * doubt / spread))
    # Values that were drawn from the model agree with it, which hides their share of an error.
    high = error.abs() + margin(searched if fitted else evidence.point(LEVEL / 2))
    high = high / (seen * (spread - doubt).relu())
    return max(0.0, float(low.nan_to_num().max())), float(high.max())


def _of_products(moments: Moments, evidence: Evidence) -> Iterator[tuple[str, Errors]]:
    codes, shares = evidence.codes, evidence.shares
    if evidence.units.plain:
        means, squares = (moments.sums(codes, shares, power) for power in (1, 2))
        freedom = max(1, len(evidence.data) - 1)
        noises = [(s - m.square()).relu() / freedom for m, s in zip(means, squares, strict=True)]
    else:
        each = (moments.sums(codes, own) for own in evidence.by_bucket)
        parts = list(map(torch.stack, zip(*each, strict=True)))
        means, noises = [part.sum(0) for part in parts], list(map(evidence.between_buckets, parts))
    for terms, mean, noise, (expected, variance), reach in zip(
        moments.terms, means, noises, moments.expected, moments.reaches, strict=True
    ):
        seen = torch.ones_like(mean)
        if evidence.seen is not None:
            sites = Terms(moments.indicators.sites(terms.members), codes.shape[1])
            seen = sites.sums(evidence.seen.T.float(), shares)
        yield terms.kind, Errors(mean - expected, noise, variance, reach, seen)


def _of_whole_rows(moments: Moments, evidence: Evidence) -> Iterator[tuple[str, Errors]]:
    chances = moments.law.shares.double() / moments.law.shares.double().sum()
    shares = evidence.shares.double() / evidence.shares.double().sum()
    # Like pairs, they are sums of products of two values.
    seen = 1.0 if evidence.seen is None else float(evidence.seen.float().mean()) ** 2
    for kind, values in moments.whole_rows(evidence.codes).items():
        own = moments.whole_law[kind]
        if not (values.isfinite().all() and own.isfinite().all()):
            continue
        mean = chances @ own
        variance = chances @ (own - mean).square()
        error, noise = shares @ (values - mean), evidence.variance(values - mean)
        reach = (own - mean).abs().amax(0).minimum(variance.sqrt() / COMMON**0.5)
        yield kind, Errors(error, noise, variance, reach, torch.full_like(mean, seen))
