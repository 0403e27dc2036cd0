"""Single rows that a model cannot have produced.

One row lies in one bucket, where the bootstrap can give it no p-value below 1 / versions. So a
suspicious row gets an e-value: a likelihood ratio whose mean under the model is at most 1.
"""

import math
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Generator, Tensor

from torchstein._support.randomness import categorical
from torchstein.model import Model
from torchstein.probes.base import Batch
from torchstein.results.types import LEVEL, Finding

#: The share of the level that single rows may use, on top of the bootstrap's.
LEVEL_SHARE = 1e-3
MOST_ROWS = 20
#: A row that lies less far below its copies' log-density cannot earn a useful e-value.
LEAST_DEFICIT = 8.0
#: The alternatives: the model's own conditionals at these inverse temperatures.
TEMPERINGS = (0.6, 0.3, 0.0, -1.0)


class Outlier(NamedTuple):
    """A row's log e-value, its index, and its log-density less that of its copies."""

    evidence: float
    row: int
    deficit: float


class Outliers:
    """The most surprising rows so far. An impossible row has infinite evidence."""

    def __init__(self) -> None:
        self.rows: list[Outlier] = []
        self.n_impossible = 0

    def update(self, batch: Batch, indices: Tensor, generator: Generator) -> None:
        """Look among a batch, whose rows have these ``indices`` in the data."""
        impossible, codes = batch.versions.impossible, batch.codes[0]
        if batch.model.tabular():
            impossible = impossible_rows(batch.model, codes, batch.log_density[0])
        if impossible is not None and impossible.any():
            self.n_impossible += int(impossible.sum())
            self._keep([Outlier(math.inf, row, 0.0) for row in indices[impossible].tolist()])
        if not batch.model.tabular():
            return
        density = batch.log_density
        deficits = (density[1:].mean(0) - density[0]).nan_to_num(0, 0, 0)
        usual = 5 * (density[1] - density[-1]).nan_to_num(0, 0, 0).abs().median()
        suspects = (deficits > usual.clamp(min=LEAST_DEFICIT)).nonzero()[:, 0]
        if len(suspects):
            suspects = suspects[deficits[suspects].argsort(descending=True)[:MOST_ROWS]]
            evidence = _log_evalues(batch.model.at(suspects), codes[suspects].long(), generator)
            found = (evidence.tolist(), indices[suspects].tolist(), deficits[suspects].tolist())
            self._keep(list(map(Outlier, *found)))

    def merge(self, other: Self, offset: int) -> None:
        """Add the rows of ``other``, whose indices start at ``offset``."""
        self.n_impossible += other.n_impossible
        self._keep([outlier._replace(row=outlier.row + offset) for outlier in other.rows])

    def findings(self, n_rows: int) -> list[Finding]:
        """One on all rows that Markov's bound rejects, allowing for ``n_rows`` and its share."""
        evidence = np.array([outlier.evidence for outlier in self.rows])
        bounds = np.exp(np.minimum(0, math.log(n_rows / LEVEL_SHARE) - evidence))
        rows = [outlier for outlier, p in zip(self.rows, bounds, strict=True) if p <= LEVEL]
        if not rows:
            return []
        if self.n_impossible:
            rows = [outlier for outlier in rows if outlier.evidence == math.inf]
            kind, score = "impossible", 0.0
            description = "share of rows that the model gives probability zero"
        else:
            kind, score = "row", math.sqrt(2 * rows[0].evidence)
            description = "share of rows that are each too unlikely to come from the model"
        share = (self.n_impossible or len(rows)) / n_rows
        indices = tuple(dict.fromkeys(outlier.row for outlier in rows))
        return [
            Finding(kind, (), (), float(bounds[0]), 1, score, description, share, 0.0, rows=indices)
        ]

    def _keep(self, found: list[Outlier]) -> None:
        self.rows = sorted(self.rows + found, key=lambda o: (-o.evidence, o.row))[:MOST_ROWS]


def impossible_rows(model: Model, codes: Tensor, density: Tensor) -> Tensor:
    """(rows,): which have probability zero. Conditionals decide where ``density`` is NaN."""
    impossible = density == -torch.inf
    if (unknown := density.isnan()).any():
        own = model.typical().all_logits(codes[unknown]).gather(2, codes[unknown, :, None].long())
        impossible[unknown] = (own == -torch.inf).flatten(1).any(1)
    return impossible


def _log_evalues(model: Model, codes: Tensor, generator: Generator) -> Tensor:
    """Sweep from x to y. Given y, x was drawn by the reverse sweep, whose chance is known."""
    chain, betas = codes.clone(), torch.tensor(TEMPERINGS, device=codes.device)
    ratios = torch.zeros(len(betas), len(codes), dtype=torch.float64, device=codes.device)
    for sites in model.colour_classes():
        logits = model.logits(chain, sites).double().log_softmax(-1)
        tempered = (betas[:, None, None, None] * logits).where(logits.isfinite(), -torch.inf)
        own = codes[:, sites, None].expand(len(betas), -1, -1, -1)
        ratios += (tempered.log_softmax(-1) - logits).gather(3, own).sum((2, 3))
        chain[:, sites] = categorical(logits, generator)
    if set(model.cardinalities) == {2}:
        # A whole row in the wrong mode looks right to every conditional, but not beside its flip.
        gain = model.log_density(1 - codes) - model.log_density(codes)
        ratios = torch.cat([ratios, (torch.nn.functional.softplus(gain) - math.log(2))[None]])
    return ratios.nan_to_num(-torch.inf).logsumexp(0) - math.log(len(ratios))
