"""Probes of a covariate with a site, with a pair, or with the whole row."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchstein._support.limits import rows_per_piece
from torchstein.data.covariates import Covariates
from torchstein.model import Model
from torchstein.probes import terms
from torchstein.probes.base import Batch, Label, Probes, Weights
from torchstein.probes.features import Features
from torchstein.probes.indicators import Indicators
from torchstein.probes.products import RARE_EVENT
from torchstein.probes.residuals import Residuals

# Whoever passes covariates asks about them, so they outweigh all other probes together.
WEIGHTS = {
    "covariate": Weights(many=2, one=32),
    "history": Weights(many=2, one=40),
    # Memory fades, so lags beyond the first that the model lacks are less likely to matter.
    "far history": Weights(many=0.5, one=8),
    "curve": Weights(many=0.5, one=2),
    "covariate pair": Weights(many=1, one=20),
    "covariate total": Weights(one=1.5),
}
#: The most pairs that are probed with covariates, and the most probes in any one family.
MOST_PAIRS, MOST_PROBES = 1024, 2**16


@dataclass(eq=False)
class Crossed(Probes):
    """T = f(z) · Π (1[x_i = a] − c_ia), for each chosen feature f and each term.

    Attributes:
        chosen: The positions of the features.
        terms: (terms, 1 or 2) indicators.
        pooled: Whether the terms are added up, each times its state's rank.
    """

    name: str
    features: Features
    chosen: Tensor
    indicators: Indicators
    terms: Tensor
    pooled: bool = False

    def __post_init__(self) -> None:
        self.weights = WEIGHTS[self.name]
        self.width = 1 if self.pooled else len(self.terms)
        centres = self.indicators.centres
        reach = centres.maximum(1 - centres)[self.terms].prod(1).square()[: self.width]
        floor = RARE_EVENT * self.features.reach[self.chosen].outer(reach).flatten()
        self.floor = self.residual_floor = floor
        self.ranks = self.indicators.planes[self.terms[:, 0] // self.indicators.model.n_sites]

    def measure(self, batch: Batch) -> Tensor:
        if self.features not in batch.memo:
            assert batch.covariates
            values = self.features.of(batch.covariates.values)
            batch.memo[self.features] = values[batch.layout] * (batch.layout >= 0)[..., None]
        sums = []
        for rows, features in zip(batch.layout, batch.memo[self.features], strict=True):
            features = features[:, self.chosen]
            centred = self._centred(batch, rows)
            tiles = self.terms.split(rows_per_piece(16 * centred[0].numel()))
            if self.pooled:
                totals = torch.tensordot(self.ranks.float(), centred[self.terms[:, 0]], 1)
                sums.append(totals[None] @ features)
            else:
                sums.append(torch.cat([_product(centred, tile) @ features for tile in tiles]))
        return torch.stack(sums).permute(3, 1, 0, 2).flatten(0, 1).contiguous()

    def _centred(self, batch: Batch, rows: Tensor) -> Tensor:
        """(indicators, versions, rows)."""
        shown = batch.codes[:, rows].permute(2, 0, 1).contiguous()
        planes = self.indicators.planes[:, None, None, None]
        shown = shown if len(planes) == 1 else (shown == planes).flatten(0, 1)
        return shown.float().sub_(self.indicators.centres[:, None, None])

    def residual(self, at: Residuals) -> Tensor:
        if self.features not in at.memo:
            assert at.covariates
            values = at.covariates.values
            at.memo[self.features] = self.features.of(values.flatten(0, 1)).view(
                *values.shape[:2], -1
            )
        features = at.memo[self.features][..., self.chosen]
        first = at.counts[..., None] * features
        second, (centred, residuals), sums = first * features, at.by_indicator, []
        step = len(self.terms) if self.pooled else rows_per_piece(4 * at.counts.numel())
        for tile in self.terms.split(step):
            values = residuals[:, tile[:, 0]]
            if self.pooled:
                values = self.ranks.float()[None] @ values
            elif tile.shape[1] == 2:
                values = values.mul_(centred[:, tile[:, 1]])
                values = values.addcmul_(centred[:, tile[:, 0]], residuals[:, tile[:, 1]])
            sums.append(torch.stack([values @ first, values.square() @ second], 1))
        return torch.cat(sums, 2).mT.flatten(2)

    def left_by_fit(self, model: Model) -> Probes | None:
        if "drive" not in model.absorbed_probes() or self.terms.shape[1] == 2:
            return self
        every, n_used = self.features.features, self.features.n_used
        left = [k for k in self.chosen.tolist() if every[k].power > 1 or every[k].column >= n_used]
        return replace(self, chosen=self.chosen.new_tensor(left)) if left else None

    def label(self, index: int) -> Label:
        which, term = divmod(index, self.width)
        feature = self.features.features[int(self.chosen[which])]
        column, model = self.features.columns[feature.column], self.indicators.model
        members = sorted(self.terms[term].tolist(), key=lambda member: member % model.n_sites)
        members = [] if self.pooled else members
        states = tuple(map(self.indicators.state, members))
        listed = ", ".join(map(str, dict.fromkeys(states) if model.n_states == 2 else states))
        measure = (
            "total of the row",
            f"frequency of state {listed}",
            f"covariance of state {listed}",
        )
        return Label(
            "covariate",
            f"how the {measure[len(members)]} varies with {feature.text}",
            tuple(member % model.n_sites for member in members),
            states if model.n_states > 2 else (),
            (column.title,),
        )


def _product(centred: Tensor, terms: Tensor) -> Tensor:
    values = centred.index_select(0, terms[:, 0])
    return values if terms.shape[1] == 1 else values.mul_(centred.index_select(0, terms[:, 1]))


def covariate_probes(indicators: Indicators, covariates: Covariates) -> list[Probes]:
    """The probes for these covariates, which their first rows scale."""
    features = Features(covariates)
    next_lag = 1 + max((c.lag for c in covariates.columns[: covariates.n_used]), default=0)
    kinds: dict[str, list[int]] = {}
    for k, feature in enumerate(features.features):
        kind = "curve" if feature.power > 1 else "covariate"
        if lag := covariates.columns[feature.column].lag:
            kind = "history" if lag <= next_lag else "far history"
        kinds.setdefault(kind, []).append(k)
    chosen = {name: indicators.used.new_tensor(found) for name, found in kinds.items()}
    probes: list[Probes] = []
    for name, own in chosen.items():
        sites = indicators.commonest(max(1, MOST_PROBES // len(own)))[:, None]
        probes.append(Crossed(name, features, own, indicators, sites))
    if (lines := chosen.get("covariate")) is not None and indicators.model.n_sites > 1:
        every = indicators.used[:, None]
        probes.append(Crossed("covariate total", features, lines, indicators, every, pooled=True))
        pairs = _pairs(indicators, min(MOST_PAIRS, max(1, MOST_PROBES // 4 // len(lines))))
        probes += [Crossed("covariate pair", features, lines, indicators, pairs)] * bool(len(pairs))
    return probes


def _pairs(indicators: Indicators, limit: int) -> Tensor:
    """All pairs if they are few enough, or else those of the strongest edges."""
    n_kept = int((1 + (1 + 8 * limit) ** 0.5) / 2)
    if len(indicators.used) > n_kept and len(edges := terms.strongest_edges(indicators)):
        return terms.on_sites(indicators, edges, limit)
    return terms.all_pairs(indicators, n_kept)
