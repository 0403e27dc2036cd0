"""Findings as a reader counts them: one for each set of sites, with the row that it rests on."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from torchstein.goodness.extent.moments import indicators_of
from torchstein.goodness.rows import Rows
from torchstein.model import Model
from torchstein.probes.indicators import Indicators
from torchstein.probes.products import kind_of
from torchstein.results.types import Finding


def merged(found: Sequence[Finding]) -> list[Finding]:
    """The strongest finding on each set of sites, which lists the others' states in ``cells``."""
    leaders: dict[object, Finding] = {}
    for place, finding in enumerate(found):
        is_cell = finding.states and finding.kind == kind_of(finding.sites)
        key = (finding.sites, finding.sample) if is_cell else place
        leader = leaders.get(key, finding)
        cell = (finding.states, finding.direction)
        leaders[key] = replace(leader, cells=(*leader.cells, cell)) if is_cell else finding
    return list(leaders.values())


def with_lone_row(finding: Finding, model: Model, rows: Rows) -> Finding:
    """The finding, naming the row that makes up more than half of its excess, if one does."""
    codes, weights = rows.data.codes, rows.data.weights
    excess = finding.direction * (finding.observed - finding.expected)
    largest = 1 / len(codes) if weights is None else float(weights.max() / weights.sum())
    # No row adds more than one to a product. A stream's rows are gone.
    streamed = rows.tally and rows.tally.n_rows > len(codes)
    if finding.rows or streamed or not model.tabular() or not 0 < excess < 2 * largest:
        return finding
    indicators = Indicators(model, codes[:1])
    if (term := indicators_of(finding, indicators)) is None:
        return finding
    members = torch.tensor(term, device=codes.device)
    shown = (codes[:, list(finding.sites)] == indicators.planes[members // model.n_sites]).float()
    values = (shown - shown.mean(0)).prod(1) * finding.direction
    parts = values * (largest if weights is None else weights / weights.sum())
    first, second = torch.cat([parts, parts.new_zeros(1)]).topk(2).values.tolist()
    alone = first > excess / 2 and first > 2 * second
    return replace(finding, rows=(int(rows.positions[parts.argmax()]),)) if alone else finding
