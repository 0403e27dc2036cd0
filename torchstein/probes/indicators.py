"""Indicators 1[x_i = a], of which site, pair and higher probes are products."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchstein._support.limits import MAX_STATES, rows_per_piece
from torchstein.model import Model


def watched_states(model: Model, pilot: Tensor) -> Tensor:
    """The codes that get probes. Of a costly model's vocabulary, only the pilot's commonest do."""
    if model.costly and model.n_states > MAX_STATES:
        counts = pilot.flatten().long().bincount(minlength=model.n_states)
        return counts.topk(MAX_STATES).indices.sort().values.to(pilot)
    return torch.arange(1 if model.n_states <= 2 else 0, max(2, model.n_states)).to(pilot)


class Indicators:
    """One indicator for a binary site, and one for each state of a larger site.

    Indicator ``plane * d + site`` belongs to the state ``planes[plane]``.

    Args:
        model: The model under test.
        pilot: (rows, sites) codes that give the indicators' centres.
        n_versions: How many rows in a run are versions of one row, and must be used alike.
    """

    def __init__(self, model: Model, pilot: Tensor, n_versions: int = 1) -> None:
        self.model, self.pilot, self.n_versions = model, pilot, n_versions
        device = pilot.device
        self.planes = watched_states(model, pilot)
        sizes = torch.tensor(model.cardinalities, device=device)
        planes = self.planes[:, None]
        exists = (planes < sizes) & ((sizes > 2) | (planes == 1))
        site, plane = exists.T.nonzero().T
        #: The indicators in use, ordered by site.
        self.used = plane * model.n_sites + site
        pieces = pilot.split(rows_per_piece(exists.numel()))
        #: Each indicator's mean.
        self.centres = sum(self.of(piece).sum(0) for piece in pieces) / torch.tensor(len(pilot))

    def of(self, codes: Tensor) -> Tensor:
        """(..., planes * d) zeros and ones, from (..., d) codes."""
        if len(self.planes) == 1:
            return codes.float()
        return (codes[..., None, :] == self.planes[:, None]).flatten(-2).float()

    def sites(self, indicators: Tensor) -> Tensor:
        """The site of each indicator."""
        return indicators % self.model.n_sites

    def state(self, indicator: int) -> Any:
        """The value that an indicator asks for."""
        plane, site = divmod(indicator, self.model.n_sites)
        return self.model.states[site][int(self.planes[plane])]

    def commonest(self, limit: int) -> Tensor:
        """The ``limit`` indicators that vary most, ordered by site."""
        if len(self.used) <= limit:
            return self.used
        centres = self.centres[self.used]
        return self.used[(centres * (1 - centres)).topk(limit).indices.sort().values]

    @cached_property
    def centred_pilot(self) -> Tensor:
        """(indicators, rows): a bounded number of the pilot's rows, centred."""
        rows = self.pilot[: self.n_versions * rows_per_piece(len(self.centres) * self.n_versions)]
        return (self.of(rows) - self.centres).T.contiguous()
