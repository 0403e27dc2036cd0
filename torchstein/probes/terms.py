"""Which sets of indicators are probed. All of them where that is cheap, else those near in the
model's graph.

A set of terms is a (terms, order) tensor of indicators at distinct sites, padded with -1.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from torchstein.model import Model
from torchstein.probes.indicators import Indicators

#: All pairs are probed among this many indicators.
MOST_PAIRED = 1024
#: A term of order k costs 2^k. Whole orders above 2 are probed while their total fits in this.
HIGHER_ORDER_BUDGET = 600_000
#: The most terms that are taken along a graph.
MOST_LOCAL = 2**17
#: The graph keeps the strongest couplings, up to this many for each site.
EDGES_PER_SITE = 4
#: Pairs are added up at each distance in the graph up to this one.
FARTHEST = 3


def strongest_edges(indicators: Indicators) -> Tensor:
    """(edges, 2) sites: the model's strongest couplings, or else the pilot's correlations."""
    model = indicators.model
    if (stated := sparse_graph(model)) is not None:
        return stated
    graph = model.interactions()
    if graph is None:
        return correlated(indicators, EDGES_PER_SITE // 2, margin=0.02)
    edges, strengths = graph
    return edges[strengths.topk(EDGES_PER_SITE * model.n_sites).indices.sort().values]


def correlated(indicators: Indicators, per_site: int, margin: float = 0.0) -> Tensor:
    """(edges, 2) sites: the pilot's strongest correlations, of those a ``margin`` beyond chance."""
    kept = indicators.commonest(2 * MOST_PAIRED)
    centred = indicators.centred_pilot[kept]
    unit = centred / (centred.norm(dim=1, keepdim=True) + 1)
    first, second = torch.triu_indices(len(kept), len(kept), 1, device=kept.device)
    sites = indicators.sites(kept)
    strengths = (unit @ unit.T)[first, second].abs() * (sites[first] != sites[second])
    chance = math.sqrt(2 * math.log(len(strengths) + 1) / centred.shape[1]) + margin
    n_edges = min(per_site * indicators.model.n_sites, int((strengths > chance).sum()))
    best = strengths.topk(n_edges).indices
    return torch.stack([sites[first[best]], sites[second[best]]], 1).unique(dim=0)


def sparse_graph(model: Model) -> Tensor | None:
    """(edges, 2) sites, if the model names only a few. An edge of strength 0 is still an edge."""
    most, allowed = EDGES_PER_SITE * model.n_sites, model.allowed_edges()
    if allowed and len(allowed[0]) <= min(most, math.comb(model.n_sites, 2) - 1):
        return allowed[0]
    graph = model.interactions()
    return graph[0] if graph and len(graph[0]) <= most else None


def rings(edges: Tensor, n_sites: int) -> list[Tensor]:
    """For 1 to ``FARTHEST`` edges apart, the sorted keys i d + j of those pairs i < j."""
    return [keys.to(edges.device) for keys in _rings(edges.long().cpu().numpy().tobytes(), n_sites)]


@lru_cache(maxsize=4)
def _rings(edges: bytes, n_sites: int) -> list[Tensor]:
    pairs = torch.tensor(np.frombuffer(edges, np.int64).reshape(-1, 2))
    start, end = torch.cat([pairs, pairs.flip(1)]).T
    degrees, first = start.bincount(minlength=n_sites), torch.arange(n_sites)
    last, seen, found = first, first * (n_sites + 1), list[Tensor]()
    while len(found) < FARTHEST and degrees[last].sum() <= 8 * MOST_LOCAL:
        walk, link = joined(last, start, n_sites)
        keys = (first[walk] * n_sites + end[link]).unique()
        keys = keys[~torch.isin(keys, seen)]
        seen, first, last = torch.cat([seen, keys]), keys // n_sites, keys % n_sites
        found.append(keys[first < last])
    return found


def regions(near: list[Tensor], n_sites: int) -> Tensor:
    """(regions, width) sites, padded with -1: each site with those in its ``near`` rings.

    A region of more than a quarter of the sites is left to the probes of the whole row.
    """
    keys = torch.cat(near)
    low, high, own = keys // n_sites, keys % n_sites, torch.arange(n_sites, device=keys.device)
    centres, order = torch.cat([own, low, high]).sort(stable=True)
    sizes = centres.bincount()
    places = torch.arange(len(centres), device=keys.device) - (sizes.cumsum(0) - sizes)[centres]
    width = min(n_sites // 4, 2 * EDGES_PER_SITE**2)
    table = keys.new_full((n_sites, width + 1), -1)
    table[centres, places.clamp(max=width)] = torch.cat([own, high, low])[order]
    return table[(sizes > 2) & (sizes <= width), :width]


def joined(left: Tensor, right: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The positions of every pair of equal values, which lie in ``range(size)``."""
    counts = right.bincount(minlength=size)
    matches, starts = counts[left], (counts.cumsum(0) - counts)[left]
    own = torch.repeat_interleave(matches)
    offsets = (starts - matches.cumsum(0) + matches)[own]
    return own, right.argsort(stable=True)[offsets + torch.arange(len(own), device=own.device)]


def paths(edges: Tensor, n_sites: int) -> Tensor:
    """(paths, 3) sorted sites: two edges that meet. A hub pairs each edge with the next few."""
    links = edges.long().cpu().numpy().tobytes()
    return torch.from_numpy(_paths(links, n_sites)).to(edges.device)


@lru_cache(maxsize=4)
def _paths(edges: bytes, n_sites: int) -> np.ndarray:
    pairs = np.frombuffer(edges, np.int64).reshape(-1, 2)
    links = np.concatenate([pairs, pairs[:, ::-1]])
    middle, end = links[np.argsort(links[:, 0], kind="stable")].T
    found = [
        np.stack([middle[step:], end[step:], end[:-step]], 1)[middle[step:] == middle[:-step]]
        for step in range(1, 2 * EDGES_PER_SITE)
    ]
    return np.unique(np.sort(np.concatenate(found), axis=1), axis=0)


def near_pairs(edges: Tensor, n_sites: int) -> Tensor:
    """(pairs, 2) sites within two edges of each other, or close in their order."""
    sites = torch.arange(n_sites, device=edges.device)
    steps = range(1, max(2, min(n_sites, MOST_LOCAL // (2 * n_sites))))
    triples = paths(edges, n_sites)
    parts = [edges, *(triples[:, ends] for ends in ([0, 1], [0, 2], [1, 2]))]
    parts += [torch.stack([sites[:-step], sites[step:]], 1) for step in steps]
    keys = torch.cat([part[:, 0] * n_sites + part[:, 1] for part in parts]).unique()
    return torch.stack([keys // n_sites, keys % n_sites], 1)


def on_sites(indicators: Indicators, sites: Tensor, limit: int = MOST_LOCAL) -> Tensor:
    """Terms on each of the (sets, order) ``sites``, of as many common states as fit ``limit``."""
    n_sites, order = indicators.model.n_sites, sites.shape[1]
    sites = sites[:: max(1, -(-len(sites) // limit))]
    if len(indicators.used) == n_sites == len(indicators.centres):
        return sites
    spread = torch.full_like(indicators.centres, -1.0)
    spread[indicators.used] = (indicators.centres * (1 - indicators.centres))[indicators.used]
    width = min(len(indicators.planes), int((limit / max(1, len(sites))) ** (1 / order)))
    best = spread.view(-1, n_sites).topk(width, dim=0)
    own = best.indices * n_sites + torch.arange(n_sites, device=sites.device)
    own = own.masked_fill(best.values < 0, -1).T
    ranks = torch.cartesian_prod(*[torch.arange(width, device=sites.device)] * order)
    terms = own[sites[:, None, :], ranks].flatten(0, 1)
    return terms[(terms >= 0).all(1)]


def all_pairs(indicators: Indicators, limit: int) -> Tensor:
    """Every pair among the ``limit`` commonest indicators."""
    kept = indicators.commonest(limit)
    return kept[_orders(tuple(indicators.sites(kept).tolist()), 0)[0].to(kept.device)]


def all_higher(indicators: Indicators) -> list[Tensor]:
    """Every term of order 3, 4, … for as many orders as the budget allows."""
    used = indicators.used
    if len(used) > MOST_PAIRED:
        return []
    orders = _orders(tuple(indicators.sites(used).tolist()), HIGHER_ORDER_BUDGET)
    return [used[terms.to(used.device)] for terms in orders[1:]]


def widest_order(n_sites: int) -> int:
    """The largest size of which every set of so many binary sites is probed."""
    paired = n_sites <= MOST_PAIRED
    return 1 + len(_orders(tuple(range(n_sites)), HIGHER_ORDER_BUDGET)) if paired else 1


@lru_cache(maxsize=4)
def _orders(sites: tuple[int, ...], budget: int) -> list[Tensor]:
    """Positions at distinct sites: all pairs, then each higher order that fits the budget."""
    later = np.searchsorted(sites, sites, side="right")
    terms, orders = np.arange(len(sites))[:, None], list[Tensor]()
    while True:
        start = later[terms[:, -1]]
        counts = len(sites) - start
        if orders:
            budget -= int(counts.sum()) * 2 ** (terms.shape[1] + 1)
            if budget < 0 or not counts.any():
                return orders
        last = np.arange(counts.sum()) + np.repeat(start - counts.cumsum() + counts, counts)
        terms = np.column_stack([np.repeat(terms, counts, axis=0), last])
        orders.append(torch.from_numpy(terms))
