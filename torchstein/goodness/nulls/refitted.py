"""The probes of a family test, in the data and in each simulated set, each at its own fit."""

import copy
from dataclasses import replace

import torch
from torch import Generator, Tensor

from torchstein._support.limits import rows_per_piece
from torchstein._support.ranks import ALONE, Ranks
from torchstein.fitting.flat import n_parameters
from torchstein.fitting.losses import merged_rows
from torchstein.goodness.combination import Scored, join_norms, norms, threshold
from torchstein.model import Model, Versions
from torchstein.probes.base import Batch, Label, Probes, RowProbes
from torchstein.probes.portfolio import PILOT_VERSIONS, portfolio
from torchstein.probes.products import Products
from torchstein.probes.residuals import has_residual_form, residual_sums, unabsorbed
from torchstein.probes.whole_row import Summaries

#: A family's own summaries have no residual form. They are compared with about this many copies
#: in all, and at least three of each row.
N_COPIES = 32
#: Simulated sets are kept for the findings' expected values, up to this many values or 8 sets.
KEPT_CELLS = 2**23
#: The least variance by which a probe that the fit all but absorbs is scaled up again.
LEAST_VARIANCE = 0.02
#: With fewer values than this for each parameter, the highest orders follow the fit's own errors.
SCARCE, HIGHEST_ORDERS = 10, ("quadruple", "interaction", "shape")


class RefittedProbes:
    """The portfolio, less what a fit absorbs. The data is the first set.

    Args:
        fitted: The fit to the data, which chooses the probes.
        codes: The data's complete rows.
        generator: For copies of the rows.
        ranks: The processes among which the data's rows, and the simulated sets, are divided.
        pilot: The rows that choose the probes, the same on all ranks. By default, the data's.
    """

    def __init__(
        self,
        fitted: Model,
        codes: Tensor,
        generator: Generator,
        ranks: Ranks = ALONE,
        pilot: Tensor | None = None,
    ) -> None:
        self.model, self.generator, self.ranks = fitted, generator, ranks
        if pilot is None:
            order = torch.randperm(len(codes), generator=generator, device=codes.device)
            pilot = codes[order[:PILOT_VERSIONS]]
        probes = unabsorbed(fitted, portfolio(fitted, self._alone(pilot[None])))
        if sum(ranks.gather(codes.numel())) < SCARCE * n_parameters(fitted):
            probes = [family for family in probes if family.name not in HIGHEST_ORDERS]
        self.residual = [family for family in probes if has_residual_form(family)]
        self.summaries: list[Probes] = [
            family for family in probes if isinstance(family, Summaries)
        ]
        #: For each set, the sums of each family.
        self.sums: list[list[Tensor]] = []
        self.kept: list[Tensor] = []
        #: What the data's own residual sums were divided by.
        self.scales: list[Tensor] = []
        # A rank without rows measures one, which counts for nothing.
        self.spare = pilot[:1]
        self.add(fitted, codes, ranks)

    def add(self, fit: Model, codes: Tensor, ranks: Ranks = ALONE) -> None:
        """Measure one more set, at the model that was fitted to it."""
        sums, present = [], codes if len(codes) else self.spare
        if self.residual:
            rows = merged_rows(present[None])
            counts = rows.shares[0] * len(codes)
            sums = residual_sums(fit, rows.codes[0], counts, self.residual, ranks)
        own = [ranks.total(part * bool(len(codes))) for part in self._less_copies(fit, present)]
        self.scales = self.scales or [scale for _, scale in sums]
        self.sums.append([total / scale for total, scale in sums] + own)
        if len(self.kept) <= max(8, KEPT_CELLS // present.numel()):
            self.kept.append(codes)

    def exchange(self, own: list[int], draws: range) -> None:
        """Give every rank the sums of all these simulated sets, of which it added its ``own``."""
        before, added = self.sums[: 1 + draws.start], self.sums[1 + draws.start :]
        tables = [part.new_zeros(len(draws), len(part)) for part in before[0]]
        for draw, sums in zip(own, added, strict=True):
            for table, part in zip(tables, sums, strict=True):
                table[draw - draws.start] = part
        tables = [self.ranks.total(table) for table in tables]
        self.sums = before + [[table[k] for table in tables] for k in range(len(draws))]

    def scored(self) -> list[Scored]:
        """Each family over the sets so far. Only ``described`` fills in the raw means."""
        families = zip(self.residual + self.summaries, zip(*self.sums, strict=True), strict=True)
        return [self._score(probes, torch.stack(sums)) for probes, sums in families]

    def described(self, scored: list[Scored]) -> list[Scored]:
        """``scored`` with each raw statistic's mean in the data, and in the simulated sets.

        A fit by pseudolikelihood does not match the data's moments, so the simulated mean can lie
        on the wrong side. There, the mean that the probe itself expects takes its place.
        """
        n_rows, described = sum(self.ranks.gather(len(self.kept[0]))), []
        in_data = self._raw_means(self.kept[0], scored)
        in_sets = self._raw_means(torch.cat([self.spare[:0], *self.kept[1:]]), scored)
        for k, family in enumerate(scored):
            observed, expected = in_data[k], in_sets[k]
            misleading = (observed - expected) * family.scores <= 0
            implied = observed - self._raw_error(k, family.probes) / n_rows
            probes, expected = (
                _marked(family.probes, misleading),
                implied.where(misleading, expected),
            )
            described.append(replace(family, probes=probes, observed=observed, expected=expected))
        return described

    def _raw_error(self, k: int, probes: Probes) -> Tensor:
        """The error in the data's sum of T that the error of its probe implies."""
        error = self.sums[0][k] - sum(sums[k] for sums in self.sums[1:]) / (len(self.sums) - 1)
        if isinstance(probes, Summaries):
            return error
        if isinstance(probes, Products):
            return error * self.scales[k] / (probes.terms >= 0).sum(1)
        # As many standard deviations of T, but no less than one redrawn site would change.
        assert isinstance(probes, RowProbes)
        sample = self.kept[0][:: 1 + len(self.kept[0]) // PILOT_VERSIONS]
        values = probes.values(Batch.of(self.model, sample[None]))
        spread = values[0].std(0, correction=0) * len(self.kept[0]) ** 0.5
        return error * spread.maximum(self.scales[k] / self.model.n_sites)

    def _alone(self, codes: Tensor) -> Versions:
        """(sets, rows, sites) codes as versions, with the summaries that a fit leaves free."""
        absorbed, summaries = (
            self.model.absorbed_probes(),
            self.model.summaries(codes.flatten(0, 1)),
        )
        free = {
            k: v.unflatten(0, codes.shape[:2]) for k, v in summaries.items() if k not in absorbed
        }
        return Versions(codes, free)

    def _less_copies(self, fit: Model, codes: Tensor) -> list[Tensor]:
        if not self.summaries:
            return []
        n_copies = max(3, N_COPIES // len(codes))
        pieces = [
            fit.versions(piece, n_copies, self.generator).summaries
            for piece in codes.split(rows_per_piece(fit.n_sites))
        ]
        totals = [
            torch.cat([p[family.name] for p in pieces], 1).double().sum(1)
            for family in self.summaries
        ]
        return [(total[0] - total[1:].mean(0)).float() for total in totals]

    def _score(self, probes: Probes, sums: Tensor) -> Scored:
        centred = sums - sums.mean(0)
        floor: Tensor | float = LEAST_VARIANCE
        if isinstance(probes, Summaries):
            floor = probes.floor + 1e-12
        if isinstance(probes, Products):
            standardised = centred = centred * self._free(probes)
        else:
            # A fit leaves some of these far less room than others, which their squares do not show.
            standardised = centred / (centred.square().mean(0) + floor).sqrt()
        simulated = centred[1:] - centred[1:].mean(0)
        scores = (centred[0] - centred[1:].mean(0)) / (simulated.square().mean(0) + floor).sqrt()
        tiles = standardised.split(rows_per_piece(len(sums)), 1)
        return Scored(
            probes=probes,
            norms=join_norms([norms(tile, threshold(sums.shape[1])) for tile in tiles]),
            standardised=standardised[0],
            scores=scores,
            observed=torch.empty(0),
            expected=torch.empty(0),
            noise=lambda indices: simulated[:, indices].T,
        )

    def _free(self, probes: Products) -> Tensor | float:
        """0 for the pairs on the model's own graph, where a fit absorbs those, and else 1."""
        graph, d = self.model.interactions(), self.model.n_sites
        if probes.name != "pair" or graph is None or "edge" not in self.model.absorbed_probes():
            return 1.0
        low, high = probes.indicators.sites(probes.terms).aminmax(dim=1)
        return ~torch.isin(low * d + high, graph[0][:, 0] * d + graph[0][:, 1])

    def _raw_means(self, codes: Tensor, scored: list[Scored]) -> list[Tensor]:
        sums = [torch.zeros_like(family.scores, dtype=torch.float64) for family in scored]
        for piece in filter(len, codes.split(rows_per_piece(self.model.n_sites))):
            # Buckets serve here only to fill the lanes of the compiled sums.
            lanes = max(1, min(64, 2**22 // max(len(family.scores) for family in scored)))
            buckets = torch.arange(len(piece), device=piece.device) % lanes
            batch = Batch(self.model, self._alone(piece[None]), buckets, lanes)
            parts = [family.probes.measure(batch).sum((1, 2)) for family in scored]
            sums = [total + part for total, part in zip(sums, parts, strict=True)]
        n_rows = sum(self.ranks.gather(len(codes)))
        return [self.ranks.total(total) / n_rows for total in sums]


def _marked(probes: Probes, conditional: Tensor) -> Probes:
    """The same family, whose labels say where the expected value comes from the residuals."""

    def label(index: int) -> Label:
        plain = probes.label(index)
        mark = " (expected value from its residuals)" * bool(conditional[index])
        return plain._replace(description=plain.description + mark)

    marked = copy.copy(probes)
    marked.label = label  # type: ignore[method-assign]
    return marked
