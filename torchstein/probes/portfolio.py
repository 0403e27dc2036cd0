"""The default portfolio: which families of probes a model gets, and their weights."""

import torch
from torch.nn.functional import pad

from torchstein.data.covariates import Covariates
from torchstein.data.states import is_ordered
from torchstein.model import Model, Versions
from torchstein.probes import pooled, terms
from torchstein.probes.base import Batch, Probes, Weights
from torchstein.probes.covariates import covariate_probes
from torchstein.probes.indicators import Indicators
from torchstein.probes.pooled import Distances, Pooled, Strength
from torchstein.probes.products import Products
from torchstein.probes.ratios import RATIO, Ratios
from torchstein.probes.whole_row import (
    Counts,
    CountShape,
    Population,
    Scale,
    Summaries,
    Synchrony,
    UnusualRows,
    finite_density,
)

# A sum of squares loses more power to a small weight than a single probe does, so it gets more.
WEIGHTS = {
    "scale": Weights(one=2.5),
    "strength": Weights(one=0.8),
    "population": Weights(one=0.9),
    "synchrony": Weights(one=0.7),
    "shape": Weights(one=0.3),
    "row": Weights(one=1),
    "site": Weights(many=2, some=0.5, one=0.7, own=1.5),
    "slope": Weights(one=0.2),
    "edge": Weights(many=1.8, some=0.4, one=0.6),
    "pair": Weights(many=2, one=1, shared=1, own=1),
    "ranks": Weights(many=0.5, one=0.8),
    "distance": Weights(one=1.4),
    "region": Weights(one=0.3),
    "regional slope": Weights(one=0.6),
    "path": Weights(many=0.8, one=0.2),
    "triple": Weights(many=0.3, some=0.9, one=0.2),
    "quadruple": Weights(many=0.2, one=0.7),
    "interaction": Weights(one=0.1),
    "summary": Weights(many=0.25, one=0.25),
    # As much as all the other summaries of a language model.
    RATIO: Weights(own=4),
}

#: The families that hold some of another's probes, those near in the model's graph.
PARTS = {"edge": "pair", "path": "triple"}

PILOT_VERSIONS = 2048
#: The top eigenvalue is taken among up to this many indicators. Beyond a small matrix, it would be
#: much of the test's time unless there are this many rows for each indicator.
LARGEST_MATRIX, SMALL_MATRIX, ROWS_PER_SIDE = 160, 80, 40
#: Each pair's table of states is judged as a whole among up to this many indicators.
MOST_TABLED = 256


@torch.no_grad()
def portfolio(
    model: Model, pilot: Versions, covariates: Covariates | None = None, n_rows: int | None = None
) -> list[Probes]:
    """The probes for ``model``, with centres and choices taken from ``pilot``.

    The pilot's rows must be in random order. All of a row's versions are used alike. ``n_rows`` is
    the size of the data, if that is known.
    """
    depth = max(1, PILOT_VERSIONS // len(pilot.codes))
    probes: list[Probes] = [
        family(WEIGHTS[name], model, kind, values[:, :depth].flatten(0, 1))
        for kind, values in pilot.summaries.items()
        for family, name in [(Ratios, RATIO) if kind == RATIO else (Summaries, "summary")]
    ]
    if not model.tabular():
        return probes
    model, codes = model.typical(), pilot.codes[:, :depth]
    rows = codes.transpose(0, 1).flatten(0, 1)
    density = finite_density(Batch.of(model, codes))
    spread = float(density.var(0, correction=0).mean().sqrt().clamp(min=0.1))
    probes += [Scale(WEIGHTS["scale"]), UnusualRows(WEIGHTS["row"], spread)]
    counts = Counts(model, rows)
    if counts.names:
        families = [Population, Synchrony] + [CountShape] * counts.summed
        probes += [family(WEIGHTS[family.name], counts) for family in families]
    indicators = Indicators(model, rows, len(codes))
    probes += model.own_probes(indicators)
    probes += covariate_probes(indicators, covariates) if covariates else []
    side = len(indicators.used)
    enough = side <= SMALL_MATRIX or n_rows is None or n_rows >= ROWS_PER_SIDE * side
    products = _products(indicators, matrix=enough and side <= LARGEST_MATRIX)
    sites = products.get("site")
    if isinstance(sites, Products) and not model.costly:
        fields = pooled.mean_fields(sites, density.T.flatten())
        probes += [] if fields is None else [Strength(WEIGHTS["strength"], sites, fields)]
    return probes + list(products.values())


def _products(indicators: Indicators, matrix: bool) -> dict[str, Probes]:
    n_sites = indicators.model.n_sites
    edges = terms.strongest_edges(indicators)
    higher = terms.all_higher(indicators)
    chosen = {"site": indicators.used[:, None], "edge": terms.on_sites(indicators, edges)}
    if n_sites <= terms.MOST_PAIRED:
        chosen["pair"] = terms.all_pairs(indicators, terms.MOST_PAIRED)
    else:
        chosen["pair"] = terms.on_sites(indicators, terms.near_pairs(edges, n_sites))
    chosen["path"] = terms.on_sites(indicators, terms.paths(edges, n_sites), terms.MOST_LOCAL // 2)
    chosen |= zip(("triple", "quadruple"), higher, strict=False)
    if higher[2:]:
        widest = higher[-1].shape[1]
        padded = [pad(order, (0, widest - order.shape[1]), value=-1) for order in higher[2:]]
        chosen["interaction"] = torch.cat(padded)
    site, pair = WEIGHTS["site"], WEIGHTS["pair"]
    if not matrix:
        site, pair = site._replace(own=0), pair._replace(shared=0)
    tabled = n_sites < len(indicators.used) <= MOST_TABLED
    weights = WEIGHTS | {"site": site, "pair": pair if tabled else pair._replace(own=0)}
    families = {
        name: Products(name, weights[name], indicators, members, PARTS.get(name))
        for name, members in chosen.items()
        if len(members)
    }
    probes: dict[str, Probes] = {**families, **{sums.name: sums for sums in _pooled(families)}}
    # A part that is most of the whole would only repeat it.
    for part, whole in PARTS.items():
        if whole in chosen and 2 * len(chosen[part]) > len(chosen[whole]):
            probes.pop(part, None)
    return probes


def _pooled(families: dict[str, Products]) -> list[Pooled]:
    if "pair" not in families:
        return []
    model = families["pair"].indicators.model
    d, graph = model.n_sites, terms.sparse_graph(model)
    rings = [] if graph is None else list(filter(len, terms.rings(graph, d)))
    named = {
        "neighbours in the model's graph" if k == 1 else f"sites {k} edges apart": ring
        for k, ring in enumerate(rings, 1)
    }
    if not rings:
        columns = torch.arange(d - 1, device=model.device)
        named["sites in adjacent columns"] = columns * (d + 1) + 1
    sums: list[Pooled] = [Distances(WEIGHTS["distance"], families["pair"], named)]
    whole = len(families["pair"].indicators.used) <= terms.MOST_PAIRED
    if model.n_states > 2 and whole and all(map(is_ordered, set(model.states))):
        pools = pooled.ranks(families["pair"])
        sums.append(Pooled("ranks", WEIGHTS["ranks"], families["pair"], pools))
    regions = terms.regions(rings[:2], d) if rings else torch.zeros(0)
    if "edge" in families:
        slopes = pooled.slopes(families["edge"])
        sums.append(Pooled("slope", WEIGHTS["slope"], families["edge"], slopes))
        if len(regions):
            pools = pooled.by_region(slopes, regions, "agreement with their neighbours")
            sums.append(
                Pooled("regional slope", WEIGHTS["regional slope"], families["edge"], pools)
            )
    if len(regions) and model.n_states == 2:
        sites = families["site"]
        pools = pooled.by_region(pooled.frequencies(sites), regions, "number in their upper state")
        sums.append(Pooled("region", WEIGHTS["region"], sites, pools))
    return [family for family in sums if family.pools.size]
