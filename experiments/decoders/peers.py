"""The usual tests of a decoder. Each comes in two forms, and rejects at 0.05."""

from functools import cache

import numpy as np
from scipy.stats import kstwo

from experiments.decoders.pools import PROMPTS
from experiments.decoders.remembered import N_COPIES, Remembered


def kolmogorov(data: Remembered, rows: np.ndarray, length: int, rng) -> list[bool]:
    """On the tokens' randomised transforms, in the order of probability and of the vocabulary."""
    places = data.places[rows, :length]
    places = places[places >= 0]
    known, jitter = data.known, rng.random(len(places))
    tokens = known.tokens[places].numpy()
    transforms = [
        known.tails[places, 0].numpy() - jitter * known.log_chances[places, 0].exp().numpy(),
        _rank(tokens[:, :1], tokens[:, 1:], jitter) / (N_COPIES + 1),
    ]
    middles, limit = _middles(len(places)), _kolmogorov_limit(len(places)) - 0.5 / len(places)
    return [np.abs(np.sort(u) - middles).max() > limit for u in transforms]


def ranks(data: Remembered, own: Remembered, rows: np.ndarray, length: int, rng) -> list[bool]:
    """Cramér-von Mises on each completion's rank among the model's own for the same prompt.

    Completions are scored by their tokens' mean log-rank, or mean log-probability.
    """
    rejected = []
    for scores, references in zip(_scores(data, length), _scores(own, length), strict=True):
        rivals = references.reshape(-1, len(PROMPTS)).T[rows % len(PROMPTS)]
        u = _rank(scores[rows, None], rivals, rng.random(len(rows))) / (rivals.shape[1] + 1)
        rejected.append(_cramer(u) > _cramer_limit(len(rows)))
    return rejected


@cache
def _scores(data: Remembered, length: int) -> list[np.ndarray]:
    places = data.places[:, :length]
    values = (data.known.ranks[:, 0].log1p(), data.known.log_chances[:, 0])
    return [((v[places] * (places >= 0)).sum(1) / (places >= 0).sum(1)).numpy() for v in values]


def _rank(own: np.ndarray, rivals: np.ndarray, jitter: np.ndarray) -> np.ndarray:
    return (rivals < own).sum(1) + jitter * (1 + (rivals == own).sum(1))


def _middles(n: int) -> np.ndarray:
    return (np.arange(n) + 0.5) / n


def _cramer(u: np.ndarray) -> np.ndarray:
    return ((np.sort(u) - _middles(u.shape[-1])) ** 2).sum(-1)


@cache
def _cramer_limit(n: int) -> float:
    return np.quantile(_cramer(np.random.default_rng(n).random((20_000, n))), 0.95)


@cache
def _kolmogorov_limit(n: int) -> float:
    # The exact law is slow for many tokens, where Stephens' form agrees with it.
    return kstwo.isf(0.05, n) if n < 100 else 1.358 / (n**0.5 + 0.12 + 0.11 / n**0.5)
