"""The size of each finding: the coefficient that its term gets when the terms are added together.

They are fitted by pseudolikelihood. Each brings the products of its subsets, so that a pair's size
is a log odds ratio however the sites are coded. A family's own parameters move too, to first order.
A term that the conditionals do not call for is fitted by itself, by likelihood.
"""

import math
from collections.abc import Callable, Sequence
from itertools import combinations

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchstein.fitting.local import logit_slopes, plane_logits, site_moments
from torchstein.fitting.penalties import FIELD_RIDGE, WEAK_RIDGE
from torchstein.goodness.extent.evidence import Evidence
from torchstein.goodness.extent.moments import WIDEST, Law, indicators_of
from torchstein.goodness.extent.newton import minimise
from torchstein.model import Model
from torchstein.probes.indicators import Indicators
from torchstein.results.types import LEVEL, Finding, Size

#: The temperature is fitted to the conditionals of at most this many sites.
MOST_SITES = 256
#: The test spends at least about this share of its level on each kind of probe.
SHARE_OF_LEVEL = 0.1
#: The level of the bound on all sizes at once. A finding with a smaller p excludes no effect.
CLEAR = 0.01
#: The term that scales the logits. Any other is a tuple of indicators.
SCALE: tuple[int, ...] = ()


def finding_sizes(
    model: Model,
    evidence: Evidence,
    found: Sequence[Finding],
    law: Callable[[], Law | None],
    *,
    family: bool,
) -> list[Size | None]:
    """A size for each finding about a product of sites or about the scale, and None for others."""
    indicators = Indicators(model, evidence.data.codes)
    terms = [
        SCALE if f.kind == "scale" else tuple(indicators_of(f, indicators) or ()) or None
        for f in found
    ]
    wanted = [term for term in dict.fromkeys(terms) if term is not None]
    if not wanted:
        return [None] * len(found)
    together, sizes = _Regression(indicators, evidence, family).fit(wanted), list[Size | None]()
    for finding, term in zip(found, terms, strict=True):
        estimate, error = (0.0, 0.0) if term is None else together[term]
        unclear = estimate * finding.direction < evidence.point(LEVEL / 3) * error
        if unclear and term and len(term) <= WIDEST and (own := law()):
            estimate, error = _by_itself(term, indicators, own, evidence)
        # A clear finding whose term stays unclear, as with empty cells, has no size to show.
        least = evidence.point(LEVEL / 3) * error if finding.pvalue < CLEAR else 0
        sound = estimate * finding.direction > least and math.isfinite(error)
        order, per_site = len(finding.sites), len(indicators.used) / model.n_sites
        n_probes = math.comb(model.n_sites, order) * per_site**order
        sizes.append(_selected(estimate, error, finding, n_probes, evidence) if sound else None)
    return sizes


def _by_itself(
    term: tuple[int, ...], indicators: Indicators, law: Law, evidence: Evidence
) -> tuple[float, float]:
    """The highest difference of log(data ÷ model) in the term's own table, and its error."""
    members, d = torch.tensor(term, device=law.codes.device), indicators.model.n_sites
    bits = 2 ** torch.arange(len(term), device=members.device)
    every = torch.arange(2 ** len(term), device=members.device)
    signs = torch.where((every[:, None] & bits) > 0, 1.0, -1.0).prod(1)

    def cells(codes: Tensor) -> Tensor:
        return ((codes[:, members % d] == indicators.planes[members // d]) * bits).sum(1)

    own, worth = cells(evidence.codes), evidence.units.worth
    # Half a row keeps an empty cell's logarithm finite.
    observed = own.bincount(evidence.shares, len(every)) + 0.5 / worth
    expected = cells(law.codes).bincount(law.shares, len(every)) + 0.5 / min(law.size, 1e30)
    spread = float(evidence.variance((signs / observed)[own, None]))
    variance = spread + float((1 / expected).sum()) / law.size + float(observed.min() * worth) ** -2
    return float(signs @ (observed / expected).log()), math.sqrt(variance)


def _selected(
    estimate: float, error: float, finding: Finding, n_probes: float, evidence: Evidence
) -> Size:
    """A finding is reported only beyond a threshold, so its estimate has a truncated normal law.

    That moves the end of the interval that is nearer to zero. It stops at a bound that holds for
    all probes at once, so it reaches zero only for a finding that barely survived the search.
    """
    from scipy.optimize import brentq
    from scipy.special import log_ndtr, ndtr, ndtri

    threshold, joint = (-float(ndtri(SHARE_OF_LEVEL * p / 2 / n_probes)) for p in (LEVEL, CLEAR))
    # Where the bootstrap shows the search to be narrower than that, the bound is nearer.
    own = ndtri(min(0.5, ndtr(-abs(finding.score)) * CLEAR / max(finding.pvalue, 1e-300)))
    joint = min(joint, -float(own))
    # The threshold and a family's refit are approximate, so each end keeps some level in hand.
    slack, point = max(abs(finding.score) - threshold, 0.0), evidence.point(LEVEL / 3)

    def excess(below: float) -> float:
        return float(log_ndtr(-below) - log_ndtr(slack - below) - log_ndtr(-point))

    furthest = max(point, min(joint, abs(estimate) / error * min(1, joint / abs(finding.score))))
    below = brentq(excess, 0, furthest) if excess(furthest) < 0 else furthest
    sign = finding.direction
    near, far = round(estimate - sign * below * error, 12), estimate + sign * point * error
    return Size(estimate, (min(near, far) + 0.0, max(near, far) + 0.0))


class _Regression:
    """Each site's value on the terms that reach it, with the model's logits as offsets."""

    def __init__(self, indicators: Indicators, evidence: Evidence, family: bool) -> None:
        self.indicators, self.evidence, self.model = indicators, evidence, indicators.model
        self.logits = plane_logits(self.model, evidence.codes).float()
        free = logit_slopes(self.model, evidence.codes) if family else None
        self.free = self.logits.new_zeros(*self.logits.shape, 0) if free is None else free

    def fit(self, wanted: list[tuple[int, ...]]) -> dict[tuple[int, ...], tuple[float, float]]:
        """Each term's coefficient, and its standard error."""
        subsets = (
            subset
            for term in wanted
            for order in range(1, len(term) if len(term) <= WIDEST else 0)
            for subset in combinations(term, order)
        )
        terms, shares = list(dict.fromkeys([*wanted, *subsets])), self.evidence.shares
        designs = [self._design(site, terms) for site in self._sites(terms)]
        ridge = shares.new_full((len(terms) + self.free.shape[3],), WEAK_RIDGE)
        ridge[: len(terms)] = FIELD_RIDGE
        ridge *= 2 / self.evidence.units.worth

        def logs(site: int, columns: Tensor, design: Tensor, theta: Tensor) -> Tensor:
            logits = self.logits[:, site] + design @ theta[columns]
            return pad(logits, (self.model.n_states - logits.shape[1], 0)).log_softmax(1)

        def loss(theta: Tensor) -> Tensor:
            codes = self.evidence.codes.long()
            own = [logs(*each, theta).gather(1, codes[:, each[0], None]) for each in designs]
            return -shares.double() @ torch.cat(own, 1).nan_to_num(0, 0, 0).sum(1).double()

        def by_row(theta: Tensor) -> tuple[Tensor, Tensor]:
            gradients, hessian = ridge.new_zeros(len(shares), len(ridge)), 0 * ridge.diag()
            for site, columns, design in designs:
                logits = self.logits[:, site] + design @ theta[columns]
                own, block = site_moments(logits, self.evidence.codes[:, site], design, shares)
                gradients.index_add_(1, columns, own)
                hessian[columns[:, None], columns] += block
            return gradients, hessian

        def totals(theta: Tensor) -> tuple[Tensor, Tensor]:
            gradients, hessian = by_row(theta)
            return shares @ gradients, hessian

        theta, hessian = minimise(loss, totals, ridge)
        response = hessian.inverse()[:, : len(wanted)]
        variances = self.evidence.variance(by_row(theta)[0].double() @ response)
        # A cell that is empty in the data has no gradient, and only the curvature limits its size.
        variances = variances.maximum(response.diagonal() / (4 * self.evidence.units.worth))
        pairs = zip(theta.tolist(), variances.sqrt().tolist(), strict=False)
        return dict(zip(wanted, pairs, strict=True))

    def _sites(self, terms: list[tuple[int, ...]]) -> list[int]:
        d = self.model.n_sites
        spread = range(0, d, -(-d // MOST_SITES)) if SCALE in terms or self.free.numel() else ()
        return sorted({indicator % d for term in terms for indicator in term}.union(spread))

    def _design(self, site: int, terms: list[tuple[int, ...]]) -> tuple[int, Tensor, Tensor]:
        """The site, the coefficients that reach it, and their (rows, planes, those) slopes."""
        d, codes, seen = self.model.n_sites, self.evidence.codes, self.evidence.seen
        own = [k for k, term in enumerate(terms) if not term or site in {m % d for m in term}]
        design = self.logits.new_zeros(len(codes), self.logits.shape[2], len(own))
        for column, term in enumerate(terms[k] for k in own):
            if term == SCALE:
                design[..., column] = self.logits[:, site].nan_to_num(0, 0, 0)
                continue
            members = torch.tensor(term, device=codes.device)
            shown = codes[:, members % d] == self.indicators.planes[members // d]
            factors = (shown.float() - self.indicators.centres[members]).masked_fill(
                members % d == site, 1
            )
            # Values that were drawn from the model would pull the size towards zero.
            known = 1 if seen is None else seen[:, members % d].prod(1)
            plane = next(m // d for m in term if m % d == site)
            design[:, plane, column] = factors.prod(1) * known
        columns = [*own, *range(len(terms), len(terms) + self.free.shape[3])]
        design = torch.cat([design, self.free[:, site]], 2)
        return site, torch.tensor(columns, dtype=torch.long, device=codes.device), design
