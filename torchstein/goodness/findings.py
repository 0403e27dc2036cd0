"""Where a model fails: the probes that stand out after adjusting for the whole search."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch.nn.functional import softplus

from torchstein.goodness.combination import Scored, share_at_least, surprise
from torchstein.model import Model
from torchstein.results.types import LEVEL, Finding

MOST_FINDINGS = 20
MOST_CANDIDATES = 256
#: A probe is an echo unless it is this many standard deviations from what leaders predict.
DISTINCT = 3.0
DENSE_SCORES = 2048


def findings(scored: Sequence[Scored]) -> list[Finding]:
    """The significant probes, strongest first, without the echoes of stronger ones."""
    largest = [family.norms[:, 2].double().cpu().numpy() for family in scored]
    weights = [math.log(sum(family.probes.weights)) for family in scored]
    search = np.max([w + surprise(top, top) for w, top in zip(weights, largest, strict=True)], 0)
    candidates: list[tuple[Scored, int, float]] = []
    noise, scores, handicaps = [], [], []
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
        handicaps.append(np.full(len(chosen), 2 * (math.log(size) - weight)))
    if not candidates:
        return []
    arrays = [np.concatenate(parts) for parts in (noise, scores, handicaps)]
    kept = _not_from_pairs([family.probes.label(k).sites for family, k, _ in candidates], arrays[1])
    leaders = _leaders(*(array[kept] for array in arrays))
    found = [_finding(*candidates[kept[k]]) for k in leaders]
    return sorted(found, key=lambda finding: (finding.pvalue, -abs(finding.score)))


def _not_from_pairs(sites: list[tuple[int, ...]], scores: np.ndarray) -> list[int]:
    """Wrong covariances multiply into wrong higher moments, which are no evidence of more."""
    pairs: dict[tuple[int, ...], float] = {}
    for members, square in zip(sites, scores**2, strict=True):
        if len(members) == 2:
            pairs[members] = max(square, pairs.get(members, 0))
    return [
        k
        for k, members in enumerate(sites)
        if len(members) < 3
        or scores[k] ** 2 / (len(members) - 1)
        >= max(pairs.get(pair, 0) for pair in combinations(members, 2))
    ]


def _leaders(noise: np.ndarray, scores: np.ndarray, handicaps: np.ndarray) -> list[int]:
    """Forward selection. An error in one probe moves the others by their correlation with it."""
    n = noise.shape[1]
    noise = noise / (np.linalg.norm(noise, axis=1, keepdims=True) + 1e-30)
    left, explained, leaders = np.ones(len(scores)), 0.0, list[int]()
    while len(leaders) < min(MOST_FINDINGS, max(1, n // 2)):
        # Correlations are estimated, and their error grows with what has been explained.
        distinct = scores**2 / (np.maximum(left, 0.05) * (1 + explained / n))
        distinct[leaders] = 0
        if leaders and distinct.max() < DISTINCT**2:
            break
        eligible = distinct >= min(DISTINCT**2, distinct.max())
        leader = int(np.where(eligible, scores**2 - handicaps, -np.inf).argmax())
        leaders.append(leader)
        length = math.sqrt(max(left[leader], 0.05))
        direction, size = noise[leader] / length, scores[leader] / length
        overlap = noise @ direction
        scores, noise = scores - overlap * size, noise - np.outer(overlap, direction)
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
