"""Probes for comparing samples with each other, where rows have no copies."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchstein.data.table import Data
from torchstein.model import Model
from torchstein.probes.base import Batch, Label, Probes, Weights
from torchstein.probes.residuals import Residuals
from torchstein.probes.whole_row import UNUSUAL, Scale, UnusualRows, finite_density

#: The most ordered sites whose every pair is probed.
MOST_RANKED = 256


def for_samples(probes: Sequence[Probes], model: Model, pilot: Data) -> list[Probes]:
    """A portfolio for a model of the pooled rows, which only stands for what they share."""
    families = {family.name: family for family in probes}
    # These belong to the pooled fit, and not to the samples.
    families.pop("strength", None)
    families.pop("ranks", None)
    density = finite_density(Batch.of(model, pilot.codes[None]))
    families["scale"] = Typicality(families["scale"].weights)
    families["row"] = Outlying(families["row"].weights, density)
    ranked = [site for site, ordered in enumerate(pilot.ordered) if ordered]
    if any(model.cardinalities[site] > 2 for site in ranked):
        sites = torch.tensor(ranked, device=pilot.codes.device)
        families["rank"] = Ranks(families["site"].weights, pilot.codes, sites[:, None])
        if 1 < len(sites) <= MOST_RANKED:
            pairs = torch.combinations(sites)
            families["ranks"] = Ranks(families["pair"].weights, pilot.codes, pairs)
    return list(families.values())


class Typicality(Scale):
    """The log-density under the pooled model."""

    def label(self, index: int) -> Label:
        return Label("scale", "agreement with the pooled rows' frequencies and associations")


class Outlying(UnusualRows):
    """``UnusualRows``, beside the pooled rows in place of copies."""

    def __init__(self, weights: Weights, pilot_density: Tensor) -> None:
        super().__init__(weights, float(pilot_density.std(correction=0).clamp(min=0.1)))
        self.centre = float(pilot_density.mean())

    def values(self, batch: Batch) -> Tensor:
        score = (finite_density(batch) - self.centre) / self.spread
        return torch.stack([score.square(), (-score - UNUSUAL).clamp(0, 3)], 2)

    def label(self, index: int) -> Label:
        return Label("spread", ("spread in how typical rows are", "excess of unusual rows")[index])


class Ranks(Probes):
    """The mean ranks of ordered sites, or their covariances. A shift spreads over all states.

    Args:
        weights: The family's weight.
        pilot: (rows, sites) codes that centre the ranks.
        sites: (probes, 1) sites, or (probes, 2) pairs of them.
        mapped: Whether they stand for the pairs in a result's map.
    """

    def __init__(
        self, weights: Weights, pilot: Tensor, sites: Tensor, mapped: bool = False
    ) -> None:
        self.name = "rank" if sites.shape[1] == 1 else "ranks"
        self.weights, self.sites, self.centres = weights, sites, pilot.float().mean(0)
        self.floor = self.residual_floor = 1.0
        self.mapped = mapped

    def measure(self, batch: Batch) -> Tensor:
        if self.sites.shape[1] == 1:
            return batch.totals(batch.codes[..., self.sites[:, 0]] + 1.0)
        used, pairs = self.sites.unique(return_inverse=True)
        centred = (batch.codes - self.centres)[..., used][:, batch.layout]
        centred = centred * (batch.layout >= 0)[..., None]
        return (centred.mT @ centred)[..., pairs[:, 0], pairs[:, 1]].permute(2, 1, 0)

    def residual(self, at: Residuals) -> Tensor:
        if self.sites.shape[1] == 1:
            raise ValueError("a fit's fields absorb the mean ranks")
        ranks, weights = at.indicators.planes[:, None].float(), at.counts[..., None]
        centred = at.codes - at.mean("ranks", Tensor.float)
        residuals = (at.residuals * ranks).sum(2)
        both = centred * residuals
        first = (weights * residuals).mT @ centred
        second = (weights * residuals.square()).mT @ centred.square() + (weights * both).mT @ both
        sums = torch.stack([first + first.mT, second + second.mT], 1)
        return sums[..., self.sites[:, 0], self.sites[:, 1]]

    def mapped_sites(self) -> Tensor | None:
        return self.sites if self.mapped else None

    def label(self, index: int) -> Label:
        sites = tuple(self.sites[index].tolist())
        if len(sites) == 1:
            return Label("site", "mean rank of the state, from 1", sites)
        return Label("pair", "covariance of the states' ranks", sites)


class Contrasts(Probes):
    """Each probe of a family, in each sample against all the others. Of two, one is enough.

    Args:
        probes: The family.
        n_probes: Its size.
        samples: The names of the samples that are set against the rest.
    """

    def __init__(self, probes: Probes, n_probes: int, samples: Sequence[str]) -> None:
        self.probes, self.n_probes, self.samples = probes, n_probes, samples
        self.name, self.weights = probes.name, probes.weights
        self.needs_copies = probes.needs_copies
        self.floor, self.residual_floor = (
            floor.expand(n_probes).repeat(len(samples)) if isinstance(floor, Tensor) else floor
            for floor in (probes.floor, probes.residual_floor)
        )

    def measure(self, batch: Batch) -> Tensor:
        return self.probes.measure(batch).repeat(len(self.samples), 1, 1)

    def residual(self, at: Residuals) -> Tensor:
        raise ValueError("samples with no model have no conditionals")

    def mapped_sites(self) -> Tensor | None:
        sites = self.probes.mapped_sites()
        return None if sites is None else sites.repeat(len(self.samples), 1)

    def matrix_places(self) -> Tensor | None:
        return self.probes.matrix_places() if len(self.samples) == 1 else None

    def label(self, index: int) -> Label:
        sample, probe = divmod(index, self.n_probes)
        return self.probes.label(probe)._replace(sample=self.samples[sample])
