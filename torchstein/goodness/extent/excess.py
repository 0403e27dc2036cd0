"""What a corrected model gains in log-likelihood, which is at most the KL divergence from the data.

The correction is μ(x) exp f(x) / E_μ exp f. Half of the units choose and fit f, and the other half
score it. Then the halves change places.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchstein._support.limits import rows_per_piece
from torchstein._support.pieces import in_pieces
from torchstein.data.units import FEWEST_UNITS
from torchstein.goodness.extent.evidence import Evidence
from torchstein.goodness.extent.moments import Moments, products
from torchstein.goodness.extent.newton import minimise
from torchstein.likelihood.entry import row_likelihoods
from torchstein.model import Model
from torchstein.results.types import LEVEL

MOST_FEATURES = 192
#: No drawn row may carry more than one part in so many of E_μ exp f, which it could not measure.
FEWEST_CARRIERS = 32
#: Annealing for log Z stops here, since a share needs only two digits.
ROUGH_SWEEPS = 128


def excess_loss(moments: Moments, evidence: Evidence) -> tuple[float, float] | None:
    """Nats a row, and a 95% lower bound. None if there are too few units to hold some out."""
    by_bucket, law = evidence.by_bucket, moments.law
    if len(by_bucket) < FEWEST_UNITS:
        return None
    place = torch.arange(len(by_bucket), device=by_bucket.device)
    # Neighbouring blocks are a little alike, so halves take long turns.
    first = place * 4 // len(place) % 2 == 0
    own = torch.cat(list(moments.whole_rows(evidence.codes).values()), 1).nan_to_num(0, 0, 0)
    listed = torch.cat(list(moments.whole_law.values()), 1).nan_to_num(0, 0, 0)
    centre = law.shares.double() @ listed
    spread = (law.shares.double() @ (listed - centre).square()).sqrt() + 1e-6
    own, listed = ((own - centre) / spread).float(), ((listed - centre) / spread).float()
    gains, margins = list[float](), list[float]()
    noise = 2 / evidence.units.worth + 1 / law.size
    for half in (first, ~first):
        train, test = by_bucket[half].sum(0), by_bucket[~half].sum(0)
        train, test = train / train.sum(), test / test.sum()
        features, charges, dense = _candidates(moments, evidence, train, noise)
        seen = torch.cat([features(evidence.codes), own], 1)
        drawn = torch.cat([features(law.codes), listed], 1)
        charges = pad(charges, (0, own.shape[1]), value=2 * math.log(2 * own.shape[1]))
        ridge = noise * _ridges(train @ seen, drawn, law.shares, noise, charges, dense)
        if not (kept := ridge.isfinite()).any():
            gains, margins = [*gains, 0.0], [*margins, 0.0]
            continue
        values, variance = _corrected(seen[:, kept], drawn[:, kept], train, ridge[kept], moments)
        gains.append(float(test @ values))
        # Half of the units vary twice as much as all.
        variance += 2 * float(evidence.variance(values[:, None]))
        margins.append(evidence.point(LEVEL) * math.sqrt(variance))
    return max(0.0, sum(gains) / 2), max(0.0, (sum(gains) - sum(margins)) / 2)


def _candidates(
    moments: Moments, evidence: Evidence, shares: Tensor, noise: float
) -> tuple[Callable[[Tensor], Tensor], Tensor, int]:
    """Standardised products, and the square of the score that each needs to be believed alone.

    The first so many are all the sites and pairs, if those are few. The others stand out most.
    """
    most = min(MOST_FEATURES, 4 * rows_per_piece(max(len(moments.law.codes), len(shares))))
    low = sum(len(terms.members) for terms in moments.terms[:2])
    dense = low if low <= 2 * most else 0
    picks, spreads, charges = list[Tensor](), list[Tensor](), list[Tensor]()
    sums = moments.sums(evidence.codes, shares)
    for order, (expected, variance) in enumerate(moments.expected):
        spread = (variance + noise * moments.reaches[order].square()).sqrt()
        squares = ((sums[order] - expected) / spread).square() / noise
        charge = 2 * math.log(2 * len(squares)) + order
        n_picked = min(int((squares > charge / 2).sum()), most // 2)
        pick = squares.topk(len(squares) if dense and order < 2 else n_picked).indices
        picks, spreads = [*picks, moments.terms[order].members[pick]], [*spreads, spread[pick]]
        charges.append(torch.full_like(spread[pick], charge))

    def features(codes: Tensor) -> Tensor:
        factors = moments.factors(codes)
        return torch.cat([products(factors, pick) for pick in picks]).T / torch.cat(spreads)

    return lambda codes: in_pieces(features, codes, len(moments.centres)), torch.cat(charges), dense


def _ridges(
    means: Tensor, drawn: Tensor, chances: Tensor, noise: float, charges: Tensor, dense: int
) -> Tensor:
    """Each feature's noise ÷ signal, which is infinite for one that is not wanted.

    Forward selection takes the few large errors without their echoes. If what it leaves at the
    ``dense`` features is still more than chance, they all get a share.
    """
    centre = chances @ drawn
    scaled = (drawn - centre) * chances.sqrt()[:, None]
    gram, scores = (scaled.T @ scaled).fill_diagonal_(1), (means - centre) / math.sqrt(noise)
    ridges = torch.full_like(scores, torch.inf)
    for _ in range(MOST_FEATURES):
        squares = scores.square() / gram.diagonal().clamp(min=0.05)
        best = (merits := (squares - charges).masked_fill(ridges.isfinite(), 0)).argmax()
        if merits[best] <= 0:
            break
        ridges[best], slopes = 0.25, gram[best] / gram[best, best].clamp(min=0.05)
        scores, gram = scores - slopes * scores[best], gram - slopes.outer(gram[best])
    left = squares[:dense][ridges[:dense].isinf()]
    if len(left) and (signal := float(left.mean()) - 1 - 2 / math.sqrt(len(left))) > 0:
        ridges[:dense] = ridges[:dense].clamp(max=max(0.25, 1 / signal))
    return ridges


def _corrected(
    seen: Tensor, drawn: Tensor, shares: Tensor, ridge: Tensor, moments: Moments
) -> tuple[Tensor, float]:
    """log of corrected ÷ model at each row, and the variance that the model's draws add to it."""
    logs, n_draws = moments.law.shares.log(), moments.law.size / 2
    # Draws that fitted f would understate E_μ exp f.
    halved = n_draws < math.inf
    fit, score = (
        (slice(len(logs) // 2), slice(len(logs) // 2, None)) if halved else [slice(None)] * 2
    )
    target, rows = shares @ seen, drawn[fit]

    def loss(theta: Tensor) -> Tensor:
        return (rows @ theta + logs[fit]).logsumexp(0) - target @ theta

    def slopes(theta: Tensor) -> tuple[Tensor, Tensor]:
        chances = (rows @ theta + logs[fit]).softmax(0)
        mean = chances @ rows
        scaled = (rows - mean) * chances.sqrt()[:, None]
        return mean - target, scaled.T @ scaled

    # No coefficient may grow far beyond what the draws can weigh.
    theta = minimise(loss, slopes, ridge + FEWEST_CARRIERS / n_draws)[0]
    own, tilts, chances = seen @ theta, drawn[score] @ theta, logs[score].log_softmax(0)
    if halved:
        # Few draws reach either tail, so f is not known there.
        ranked, few = (rows @ theta).sort().values, min(FEWEST_CARRIERS, len(rows) // 2)
        own, tilts = (values.clamp(ranked[few], ranked[-few]) for values in (own, tilts))
        # Where the data lies beyond the draws, the fit runs far past what is left of it here.
        damping = 0.5 ** torch.arange(8, device=own.device)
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
    return gain if gain > 5 * max(found.below, found.above) + 1 / evidence.units.worth else None
