"""What a corrected model gains in log-likelihood, which is at most the KL divergence from the data.

The correction is μ(x) exp f(x) / E_μ exp f. Each fold of the units scores an f that the other
folds chose and fitted.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchstein._support.limits import rows_per_piece
from torchstein._support.pieces import in_pieces
from torchstein.data.units import FEWEST_UNITS
from torchstein.goodness.extent.evidence import Evidence
from torchstein.goodness.extent.moments import Law, Moments, products
from torchstein.goodness.extent.newton import minimise
from torchstein.likelihood.entry import row_likelihoods
from torchstein.model import Model
from torchstein.results.types import LEVEL

N_FOLDS, MOST_FEATURES = 8, 192
#: A feature that would keep less of its size is left out.
LEAST_SHARE = 0.4
#: No drawn row may carry more than one part in so many of E_μ exp f, which it could not measure.
FEWEST_CARRIERS = 32
#: The correction need not be the best one, so its fit is rough.
CURVATURE_ROWS, MOST_STEPS = 2048, 6
#: Annealing for log Z stops here, since a share needs only two digits.
ROUGH_SWEEPS = 128


def excess_loss(moments: Moments, evidence: Evidence) -> tuple[float, float] | None:
    """Nats a row, and a 95% lower bound. None if there are too few units to hold some out."""
    by_bucket, law = evidence.by_bucket, moments.law
    if len(by_bucket) < FEWEST_UNITS:
        return None
    # Neighbouring blocks are a little alike, so they share a fold.
    tests = torch.stack([part.sum(0) for part in by_bucket.tensor_split(N_FOLDS)])
    others = 1 - torch.eye(N_FOLDS, device=tests.device)
    others /= (others @ tests.sum(1))[:, None]
    noise = N_FOLDS / (N_FOLDS - 1) / evidence.units.worth + 1 / law.size
    sums = zip(*(moments.sums(evidence.codes, test) for test in tests), strict=True)
    seen, drawn, charges, dense = _candidates(
        moments, evidence, [others @ torch.stack(each) for each in sums], noise
    )
    centre = law.shares @ drawn
    scaled = (drawn - centre) * law.shares.sqrt()[:, None]
    gram, trains = (scaled.T @ scaled).fill_diagonal_(1), others @ tests
    gain, variance = 0.0, 0.0
    for train, test, own in zip(trains, tests, charges, strict=True):
        ridge = _ridges((train @ seen - centre) / math.sqrt(noise), gram, own, dense)
        if (kept := ridge.isfinite()).any():
            values, doubt = _corrected(seen[:, kept], drawn[:, kept], train, ridge[kept], law)
            gain += float(test @ values)
            # Each row also trains the other folds, which at most doubles the variance.
            variance += float(test.sum()) * (doubt + 2 * float(evidence.variance(values[:, None])))
    return max(0.0, gain), max(0.0, gain - evidence.point(LEVEL) * math.sqrt(variance))


def _candidates(
    moments: Moments, evidence: Evidence, means: list[Tensor], noise: float
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Standardised features of the data's rows and of the model's, from the folds' training means.

    The first so many are all the sites and pairs, if those are few. Other products stand out most
    in some fold. A (folds, features) charge is the squared score at which a feature is as likely
    real as not. It is infinite in a fold that did not choose the feature.
    """
    most = min(MOST_FEATURES, 4 * rows_per_piece(max(len(moments.law.codes), len(evidence.codes))))
    low = sum(len(terms.members) for terms in moments.terms[:2])
    dense = low if low <= 2 * most else 0
    picks, spreads, charges = list[Tensor](), list[Tensor](), list[Tensor]()
    for order, (expected, variance) in enumerate(moments.expected):
        spread = (variance + noise * moments.reaches[order].square()).sqrt()
        squares = ((means[order] - expected) / spread).square() / noise
        charge = 2 * math.log(len(expected)) + order
        bar = squares.topk(min(most // 2, len(expected))).values[:, -1:].clamp(min=charge / 2)
        chosen = squares >= (0 if dense and order < 2 else bar)
        pick = chosen.any(0)
        picks, spreads = [*picks, moments.terms[order].members[pick]], [*spreads, spread[pick]]
        charges.append(torch.where(chosen[:, pick], charge, torch.inf))
    listed = torch.cat(list(moments.whole_law.values()), 1).nan_to_num(0, 0, 0)
    centre = moments.law.shares.double() @ listed
    spread = (moments.law.shares.double() @ (listed - centre).square()).sqrt() + 1e-6

    def of_sites(codes: Tensor) -> Tensor:
        factors = moments.factors(codes)
        return torch.cat([products(factors, pick) for pick in picks]).T / torch.cat(spreads)

    def features(codes: Tensor, whole: Tensor) -> Tensor:
        own = in_pieces(of_sites, codes, len(moments.centres))
        return torch.cat([own, ((whole - centre) / spread).float()], 1)

    whole = torch.cat(list(moments.whole_rows(evidence.codes).values()), 1).nan_to_num(0, 0, 0)
    every = pad(torch.cat(charges, 1), (0, len(centre)), value=2 * math.log(2 * len(centre)))
    return features(evidence.codes, whole), features(moments.law.codes, listed), every, dense


def _ridges(scores: Tensor, gram: Tensor, charges: Tensor, dense: int) -> Tensor:
    """Each feature's noise ÷ signal, which is infinite for one that is not wanted.

    Forward selection takes the large errors without their echoes, and shrinks each by the chance
    that it is noise. If what it leaves at the ``dense`` features is still more than chance, they
    all get a share.
    """
    ridges, left = torch.full_like(scores, torch.inf), torch.ones_like(scores)
    steps = gram.new_zeros(0, len(gram))
    for rank in range(1, MOST_FEATURES):
        squares = scores.square() / left.clamp(min=0.05)
        # Each error that is found makes another likelier.
        log_odds = (squares - charges) / 2 + math.log(rank) / 2
        shares = (log_odds.sigmoid() * (1 - 1 / squares)).masked_fill(ridges.isfinite(), 0)
        best = log_odds.masked_fill(ridges.isfinite(), -torch.inf).argmax()
        if not shares[best] > LEAST_SHARE:
            break
        ridges[best], length = 1 / shares[best] - 1, left[best].clamp(min=0.05).sqrt()
        step = (gram[best] - steps[:, best] @ steps) / length
        scores, left = scores - step * scores[best] / length, left - step.square()
        steps = torch.cat([steps, step[None]])
    rest = ridges[:dense].isinf().nonzero()[:, 0]
    own = steps[:, rest]
    if len(rest) and (signal := _common_signal(scores[rest], gram[rest][:, rest] - own.T @ own)):
        ridges[rest] = 1 / signal
    return ridges


def _common_signal(scores: Tensor, gram: Tensor) -> float:
    """The likeliest variance of many coefficients, in units of noise, or 0 if it may be chance."""
    values, vectors = torch.linalg.eigh(gram)
    values, squares = values.clamp(min=0.05), (scores @ vectors).square()
    signals = torch.logspace(-2, 2, 17, device=scores.device)
    widening = 1 + signals[:, None] * values
    evidence = (squares / values * (1 - 1 / widening) - widening.log()).sum(1) / 2
    return float(signals[evidence.argmax()]) if evidence.max() > 1 else 0.0


def _corrected(
    seen: Tensor, drawn: Tensor, shares: Tensor, ridge: Tensor, law: Law
) -> tuple[Tensor, float]:
    """log of corrected ÷ model at each row, and the variance that the model's draws add to it."""
    logs, n_draws = law.shares.log(), law.size / 2
    # Draws that fitted f would understate E_μ exp f.
    halved = n_draws < math.inf
    fit, score = (
        (slice(len(logs) // 2), slice(len(logs) // 2, None)) if halved else [slice(None)] * 2
    )
    target, rows = shares @ seen, drawn[fit]
    quantiles = (torch.arange(CURVATURE_ROWS, device=rows.device) + 0.5) / CURVATURE_ROWS

    def loss(theta: Tensor) -> Tensor:
        return (rows @ theta + logs[fit]).logsumexp(0) - target @ theta

    def slopes(theta: Tensor) -> tuple[Tensor, Tensor]:
        chances = (rows @ theta + logs[fit]).softmax(0)
        mean = chances @ rows
        # A step needs only a rough curvature, so rows stand for others in proportion to weight.
        picks = torch.searchsorted(chances.cumsum(0), quantiles).clamp(max=len(rows) - 1)
        picks, repeats = picks.unique_consecutive(return_counts=True)
        scaled = (rows[picks] - mean) * (repeats / len(quantiles)).sqrt()[:, None]
        return mean - target, scaled.T @ scaled

    # No coefficient may grow far beyond what the draws can weigh.
    theta = minimise(loss, slopes, ridge + FEWEST_CARRIERS / n_draws, MOST_STEPS)[0]
    own, tilts, chances = seen @ theta, drawn[score] @ theta, logs[score].log_softmax(0)
    if halved:
        # Few draws reach either tail, so f is not known there.
        ranked, few = (rows @ theta).sort().values, min(FEWEST_CARRIERS, len(rows) // 2)
        own, tilts = (values.clamp(ranked[few], ranked[-few]) for values in (own, tilts))
        # Where the data lies beyond the draws, the fit runs far past what is left of it here.
        damping = 0.5 ** torch.arange(24, device=own.device)
        gains = damping * (shares @ own) - (damping.outer(tilts) + chances).logsumexp(1)
        own, tilts = own * damping[gains.argmax()], tilts * damping[gains.argmax()]
    log_z = (tilts + chances).logsumexp(0)
    variance = float(((tilts - log_z).exp() - 1).square().mean()) / n_draws if halved else 0.0
    return own - log_z, variance


def gain_over_independence(model: Model, evidence: Evidence) -> float | None:
    """Nats a row by which the model beats independent sites, if log Z is known well enough."""
    codes, shares = evidence.codes, evidence.shares.double()
    generator = evidence.generator("gain")
    found = row_likelihoods(model, codes, shares, generator, max_sweeps=ROUGH_SWEEPS)
    frequencies = torch.stack([shares @ (codes == k).double() for k in range(model.n_states)])
    gain = float(found.values @ shares - frequencies.xlogy(frequencies).sum())
    return gain if gain > 4 * max(found.below, found.above) + 1 / evidence.units.worth else None
