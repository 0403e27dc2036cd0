"""Where a model fails: the probes that stand out after adjusting for the whole search."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch.nn.functional import softplus
from torch.special import ndtri

from torchstein.goodness.combination import Scored, share_at_least, surprise
from torchstein.model import Model
from torchstein.probes.base import Label
from torchstein.results.types import LEVEL, Finding

MOST_FINDINGS = 20
MOST_CANDIDATES = 256
#: A prediction of one probe from another is trusted to this many standard deviations.
DISTINCT = 3.0
#: Probes with a correlation above this measure nearly the same.
TWINS = 0.8
WHOLE_ROW = ("scale", "spread", "population", "distance", "strength")
DENSE_SCORES = 2048


def findings(scored: Sequence[Scored], n_rows: float) -> list[Finding]:
    """The significant probes, strongest first, without the echoes of stronger ones."""
    scored = [family for family in scored if any(family.probes.weights[:3])]
    largest = [family.norms[:, 2].double().cpu().numpy() for family in scored]
    weights = [math.log(sum(family.probes.weights[:3])) for family in scored]
    search = np.max([w + surprise(top, top) for w, top in zip(weights, largest, strict=True)], 0)
    candidates: list[tuple[Scored, int, float]] = []
    noise, scores, shares = [], [], []
    for family, weight, top in zip(scored, weights, largest, strict=True):
        if share_at_least(search, weight + surprise(top, top[:1]))[0] > LEVEL:
            continue
        size = len(family.standardised)
        best = family.standardised.square().topk(min(size, MOST_CANDIDATES))
        evidence = weight + surprise(top, best.values.double().cpu().numpy())
        adjusted = np.maximum(share_at_least(search, evidence), 1 / len(search)).round(12)
        chosen = best.indices[: int((adjusted <= LEVEL).sum())]
        candidates += [(family, k, p) for k, p in zip(chosen.tolist(), adjusted, strict=False)]
        noise.append(family.noise(chosen).double().cpu().numpy())
        scores.append(family.scores[chosen].double().cpu().numpy())
        shares.append(np.full(len(chosen), math.exp(weight) / size / np.exp(weights).sum()))
    if not candidates:
        return []
    arrays = [np.concatenate(parts) for parts in (noise, scores, shares)]
    labels = [family.probes.label(k) for family, k, _ in candidates]
    kept = _not_from_lower_orders(labels, arrays[1], n_rows)
    whole = np.array([one.kind in WHOLE_ROW for one in labels])
    leaders = _leaders(arrays[0][kept], arrays[1][kept], arrays[2][kept], whole[kept], n_rows)
    found = [_finding(*candidates[kept[k]]) for k in leaders]
    return sorted(found, key=lambda finding: (finding.pvalue, -abs(finding.score)))


def _not_from_lower_orders(labels: list[Label], scores: np.ndarray, n_rows: float) -> list[int]:
    """Wrong means and covariances multiply into wrong higher moments, which show nothing more."""
    squares: dict[tuple[int, ...] | str, float] = {}
    for label, square in zip(labels, scores**2, strict=True):
        key = label.sites if len(label.sites) == 2 else label.kind
        squares[key] = max(square, squares.get(key, 0))
    strongest_pair = max((v for key, v in squares.items() if isinstance(key, tuple)), default=0)

    def is_own(label: Label, score: float) -> bool:
        if label.kind == "spread":
            return abs(score) * math.sqrt(n_rows) >= squares.get("scale", 0)
        if label.kind == "distance":
            # A sum that a few wrong pairs account for would only hide their names.
            return score**2 > 4 * strongest_pair
        if len(label.sites) < 3 or label.kind == "region":
            return True
        within = max(squares.get(pair, 0) for pair in combinations(label.sites, 2))
        return score**2 / (len(label.sites) - 1) >= within

    return [k for k, label in enumerate(labels) if is_own(label, scores[k])]


def _leaders(
    noise: np.ndarray, scores: np.ndarray, shares: np.ndarray, whole: np.ndarray, n_rows: float
) -> list[int]:
    """Forward selection. An error in one probe moves the others by their correlation with it.

    That is only the first order. An error of b standard deviations of one row has a second order
    of about b times the first, which reaches the ``whole`` row's probes even where uncorrelated.
    What is left of a probe must still be significant at its share of the level.
    """
    handicaps, bars = -2 * np.log(shares), ndtri(torch.tensor(LEVEL / 2 * shares)).numpy() ** 2
    n = noise.shape[1]
    # Correlations are estimated. Their error can pass off only these candidates as findings.
    misjudged = float(ndtri(torch.tensor(LEVEL / 2 / len(scores)))) ** 2 / n
    noise = noise / (np.linalg.norm(noise, axis=1, keepdims=True) + 1e-30)
    left, second, explained = np.ones(len(scores)), np.zeros(len(scores)), 0.0
    leaders: list[int] = []

    def second_order(size: Any, reach: Any) -> Any:
        return (size * reach / DISTINCT) ** 2 * np.minimum(size**2 / n_rows, 1)

    while len(leaders) < min(MOST_FINDINGS, max(1, n // 2)):
        left = np.maximum(left, 0.05)
        distinct = scores**2 / (bars * (left + second) + misjudged * explained * left)
        distinct[leaders] = 0
        if leaders and distinct.max() < 1:
            break
        eligible = distinct >= 1 if leaders else np.full(len(scores), True)
        best = int(np.where(eligible, scores**2 - handicaps, -np.inf).argmax())
        # Of probes that measure nearly the same, the simplest that accounts for the best one leads.
        alike = noise @ noise[best] / np.sqrt(left * left[best])
        doubt = 1 - alike**2 + second_order(scores, alike)
        twins = (abs(alike) > TWINS) & ((scores[best] - alike * scores) ** 2 < DISTINCT**2 * doubt)
        # A probe of the whole row never displaces one that names its sites.
        simpler = eligible & twins & (handicaps < handicaps[best]) & (whole[best] | ~whole)
        leader = int(np.where(simpler, handicaps, np.inf).argmin()) if simpler.any() else best
        leaders.append(leader)
        length = math.sqrt(left[leader])
        direction, size = noise[leader] / length, scores[leader] / length
        overlap = noise @ direction
        scores, noise = scores - overlap * size, noise - np.outer(overlap, direction)
        second += second_order(size, np.where(whole & whole[leader], 1, overlap))
        left, explained = left - overlap**2, explained + size**2
    return leaders


def _finding(family: Scored, index: int, pvalue: float) -> Finding:
    assert family.observed is not None
    assert family.expected is not None
    label = family.probes.label(index)
    return Finding(
        kind=label.kind,
        sites=label.sites,
        names=(),
        pvalue=float(pvalue),
        direction=1 if family.scores[index] > 0 else -1,
        score=float(family.scores[index]),
        description=label.description,
        observed=float(family.observed[index]),
        expected=float(family.expected[index]),
        states=label.states,
        covariates=label.covariates,
        sample=label.sample,
    )


def score_maps(model: Model, scored: Sequence[Scored]) -> tuple[np.ndarray, Any]:
    """The scores of the sites, (d,), and of the pairs, (d, d). What was not probed scores 0."""
    if not model.tabular():
        return np.zeros(0), np.zeros((0, 0))
    d = model.n_sites
    maps = dict.fromkeys((1, 2), (np.zeros(0, int), np.zeros(0)))
    for family in scored:
        if (sites := family.probes.mapped_sites()) is not None:
            cells, scores = sites[:, -1] + d * sites[:, :-1].sum(1), family.scores
            if model.n_states > 2 or len(cells.unique()) < len(cells):
                cells, scores = _pooled(cells, scores)
            maps[sites.shape[1]] = cells.cpu().numpy(), scores.cpu().numpy()
    site_scores = np.zeros(d)
    site_scores[maps[1][0]] = maps[1][1]
    places, values = maps[2]
    if d > DENSE_SCORES:
        from scipy.sparse import csr_array

        upper = csr_array((values, np.divmod(places, d)), shape=(d, d))
    else:
        upper = np.zeros((d, d))
        upper.flat[places] = values
    return site_scores, upper + upper.T


def _pooled(cells: torch.Tensor, scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """One normal score for all states of a site or pair, by Wilson and Hilferty's cube root."""
    distinct, index, counts = cells.unique(return_inverse=True, return_counts=True)
    mean_square = index.bincount(scores.double().square()) / counts
    variance = 2 / (9 * counts)
    # Rare states, whose scores are damped, pull it below zero, where only its order has a meaning.
    return distinct, softplus((mean_square ** (1 / 3) - 1 + variance) / variance.sqrt()).float()
