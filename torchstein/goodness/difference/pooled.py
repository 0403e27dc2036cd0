"""The probes for samples with no model, from a rough one that is fitted to all of them at once.

Nothing here knows which sample a row is from, so no choice can favour the real labels among their
permutations. Where rows are dependent or weighted, though, the fit follows the noise of one sample
more than another's, and probes that were learnt from it would find that sample different.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Generator, Tensor
from torch.nn.functional import normalize

from torchstein._support.limits import rows_per_piece
from torchstein._support.pieces import pieces_of
from torchstein.data.table import Data
from torchstein.fitting.family import family_fit
from torchstein.goodness.combination import Scored
from torchstein.goodness.findings import TWINS
from torchstein.model import Model, Versions
from torchstein.models.pairwise.independent import Independent
from torchstein.models.pairwise.ising import Ising
from torchstein.models.pairwise.potts import Potts
from torchstein.probes import terms
from torchstein.probes.base import Batch, Probes
from torchstein.probes.indicators import Indicators
from torchstein.probes.portfolio import portfolio
from torchstein.probes.samples import Contrasts, for_samples

#: The most rows to which the pooled model is fitted.
PILOT_ROWS = 2**13


def pooled_model(data: Data, generator: Generator) -> tuple[Model, list[Probes]]:
    """A pairwise model on the strongest correlations, and the probes that it suggests."""
    order = torch.randperm(len(data), generator=generator, device=generator.device)
    codes = _filled(data.codes, order[:PILOT_ROWS], generator)
    pilot, blank = replace(data, codes=codes), Independent.blank(data)
    edges = terms.correlated(Indicators(blank, codes), terms.EDGES_PER_SITE)
    edges = edges[: rows_per_piece(16 * blank.n_states**2)]
    family = Ising if set(blank.cardinalities) == {2} else Potts
    model = family_fit(family.blank(pilot, edges), pilot, generator)
    guide = family.blank(pilot, _direct(model)) if data.independent and len(edges) else blank
    probes = portfolio(guide, Versions(codes[None], {}), n_rows=len(data))
    probes = for_samples(probes, model, pilot)
    if not data.independent or _follows_one_term(Indicators(model, codes), edges):
        probes = [family for family in probes if family.name not in ("scale", "row")]
    return model, probes


def _direct(model: Model) -> Tensor:
    """The fit's edges, less the weak ones whose sites were correlated only through others."""
    graph = model.interactions()
    assert graph
    edges, strengths = graph
    return edges[strengths >= strengths.topk(min(model.n_sites, len(edges))).values.median() / 3]


def _follows_one_term(indicators: Indicators, edges: Tensor) -> bool:
    """Whether the log-density only repeats one site or pair, whose finding it would displace."""
    centred = indicators.centred_pilot
    pairs = terms.on_sites(indicators, edges, rows_per_piece(centred.shape[1]))
    values = torch.cat([centred, centred[pairs].prod(1)])
    density = indicators.model.log_density(indicators.pilot[: centred.shape[1]]).float()
    units = (normalize(v - v.mean(-1, keepdim=True), dim=-1) for v in (values, density))
    return bool(torch.mv(*units).abs().max() > TWINS)


def _filled(codes: Tensor, rows: Tensor, generator: Generator) -> Tensor:
    """Some rows, with each gap filled by a random one of its column's values."""
    chosen = codes[rows]
    for site in (chosen < 0).any(0).nonzero()[:, 0].tolist():
        known, gaps = codes[:, site][codes[:, site] >= 0], chosen[:, site] < 0
        picks = torch.randint(
            max(1, len(known)), gaps.shape, generator=generator, device=gaps.device
        )
        chosen[:, site] = chosen[:, site].where(~gaps, known[picks] if len(known) else 0)
    return chosen


def cell_sums(
    model: Model, probes: list[Probes], codes: Tensor, cells: Tensor, n_cells: int
) -> list[Tensor]:
    """For each family, (probes, cells) sums over complete rows."""
    # A batch pads every cell to the size of its largest, so cells of like size go together.
    classes = cells.bincount(minlength=n_cells).clamp(min=32).log2().ceil()
    order = torch.argsort(classes[cells] * n_cells + cells.double(), stable=True)
    sums: list[Tensor] = []
    for alike in order.split(classes[cells].unique(return_counts=True)[1].tolist()):
        for rows in pieces_of(alike, model):
            present, buckets = cells[rows].unique(return_inverse=True)
            batch = Batch(model, Versions(codes[rows][None], {}), buckets, len(present))
            parts = [family.measure(batch)[..., 0] for family in probes]
            sums = sums or [part.new_zeros(len(part), n_cells) for part in parts]
            for total, part in zip(sums, parts, strict=True):
                total.index_add_(1, present, part)
    return sums


def with_known_means(scored: Scored, model: Model, tables: Sequence[Data]) -> Scored:
    """For probes of one site, the means of the values that were given, as users would count them.

    Filled-in values draw every sample's mean towards the others'.
    """
    contrasts = scored.probes
    if not (isinstance(contrasts, Contrasts) and contrasts.name in ("site", "rank")):
        return scored
    states = torch.arange(model.n_states, device=model.device)
    codes = states[:, None].minimum(states.new_tensor(model.cardinalities) - 1)
    values = cell_sums(model, [contrasts.probes], codes, states, len(states))[0]
    sites = [contrasts.label(probe).sites[0] for probe in range(len(values))]
    counts = torch.stack([_counts(table, model.n_states)[sites] for table in tables])
    own = counts[: len(contrasts.samples)]
    inside, outside = (
        ((n * values).sum(2) / n.sum(2)).flatten() for n in (own, counts.sum(0) - own)
    )
    return replace(scored, observed=inside, expected=outside)


def _counts(table: Data, n_states: int) -> Tensor:
    """(sites, states): the weight of the rows that show each state."""
    weights = None if table.weights is None else table.weights / table.weights.mean()
    counts = [(column.long() + 1).bincount(weights, n_states + 1) for column in table.codes.T]
    return torch.stack(counts)[:, 1:].double()
