"""The default portfolio: which families of probes a model gets, and their weights."""

import torch
from torch.nn.functional import pad

from torchstein.data.covariates import Covariates
from torchstein.model import Model, Versions
from torchstein.probes import terms
from torchstein.probes.base import Batch, Probes, Weights
from torchstein.probes.covariates import covariate_probes
from torchstein.probes.indicators import Indicators
from torchstein.probes.products import Products, Slopes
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
    "scale": Weights(one=1.5),
    "population": Weights(one=0.9),
    "synchrony": Weights(one=0.5),
    "shape": Weights(one=0.3),
    "row": Weights(one=0.6),
    "site": Weights(many=2, one=0.8),
    "slope": Weights(one=0.2),
    "edge": Weights(many=2, some=0.4, one=0.2),
    "pair": Weights(many=1.5, one=1),
    "path": Weights(many=0.8, one=0.2),
    "triple": Weights(many=0.3, some=0.6, one=0.2),
    "quadruple": Weights(many=0.3, one=0.25),
    "interaction": Weights(one=0.1),
    "summary": Weights(many=0.25, one=0.25),
}

#: The families that hold some of another's probes, those near in the model's graph.
PARTS = {"edge": "pair", "path": "triple"}

PILOT_VERSIONS = 2048


@torch.no_grad()
def portfolio(model: Model, pilot: Versions, covariates: Covariates | None = None) -> list[Probes]:
    """The probes for ``model``, with centres and choices taken from ``pilot``.

    The pilot's rows must be in random order. All of a row's versions are used alike.
    """
    n_rows = max(1, PILOT_VERSIONS // len(pilot.codes))
    probes: list[Probes] = [
        Summaries(WEIGHTS["summary"], model, kind, values[:, :n_rows].flatten(0, 1))
        for kind, values in pilot.summaries.items()
    ]
    if not model.tabular():
        return probes
    model, codes = model.typical(), pilot.codes[:, :n_rows]
    rows = codes.transpose(0, 1).flatten(0, 1)
    density = finite_density(Batch.of(model, codes))
    spread = float(density.var(0, correction=0).mean().sqrt().clamp(min=0.1))
    probes += [Scale(WEIGHTS["scale"]), UnusualRows(WEIGHTS["row"], spread)]
    counts = Counts(model, rows)
    if counts.names:
        families = [Population, Synchrony] + [CountShape] * counts.summed
        probes += [family(WEIGHTS[family.name], counts) for family in families]
    indicators = Indicators(model, rows, len(codes))
    probes += covariate_probes(indicators, covariates) if covariates else []
    return probes + _products(indicators)


def _products(indicators: Indicators) -> list[Probes]:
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
    families = {
        name: Products(name, WEIGHTS[name], indicators, members, PARTS.get(name))
        for name, members in chosen.items()
        if len(members)
    }
    probes: dict[str, Probes] = dict(families)
    if "edge" in families:
        probes["slope"] = Slopes(WEIGHTS["slope"], families["edge"])
    # A part that is most of the whole would only repeat it.
    for part, whole in PARTS.items():
        if whole in chosen and 2 * len(chosen[part]) > len(chosen[whole]):
            probes.pop(part, None)
    return list(probes.values())
