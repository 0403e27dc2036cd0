"""Rows at the conditionals of some fits, on which probes take their residual form.

A statistic T becomes φ = Σ_i (T − E_μ[T | all sites but i]). A fit moves the mean of T itself
by as much as chance does, but φ is a function of the conditionals that were fitted.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Generator, Tensor

from torchstein._support.limits import rows_per_piece
from torchstein.data.covariates import Covariates
from torchstein.model import Model, Versions
from torchstein.probes.indicators import Indicators

#: Probes that need copies get about this many in all, and at least three of each row.
N_COPIES = 32


@dataclass(frozen=True)
class Sets:
    """Weighted sets of rows, each with a fit. A fit or codes that all sets share is given once.

    Attributes:
        fits: The models whose conditionals are taken.
        codes: (sets, rows, sites).
        counts: (sets, rows): how much each row weighs.
        centring: The codes and counts whose means centre the probes. By default, each set's own.
        covariates: With (sets, rows, k) values.
    """

    fits: Sequence[Model]
    codes: Tensor
    counts: Tensor
    centring: tuple[Tensor, Tensor] | None = None
    covariates: Covariates | None = None
    means: dict[Any, Tensor] = field(default_factory=dict)


class HasResidualForm(Protocol):
    """What ``residual_sums`` needs of a family of probes."""

    def residual(self, at: "Residuals") -> Tensor: ...


def residual_sums(
    sets: Sets, probes: Sequence[HasResidualForm], generator: Generator
) -> list[Tensor]:
    """For each family, (sets, 2, probes): the weighted sums of φ and of φ²."""
    model, (n_sets, n_rows) = sets.fits[0], sets.counts.shape
    width = model.n_sites * model.n_states
    step, totals = rows_per_piece(4 * width), [torch.zeros((), dtype=torch.float64)] * len(probes)
    for first in range(0, n_rows, step):
        rows, together, shared = (
            slice(first, first + step),
            max(1, step // n_rows),
            dict[Any, Any](),
        )
        pieces = (
            Residuals(sets, slice(at, at + together), rows, generator, shared)
            for at in range(0, n_sets, together)
        )
        parts = zip(*([family.residual(at) for family in probes] for at in pieces), strict=True)
        totals = [
            total + torch.cat(part).double() for total, part in zip(totals, parts, strict=True)
        ]
    return [total.float() for total in totals]


def conditional_chances(model: Model, codes: Tensor) -> Tensor:
    """(rows, planes, sites): the chance of each indicator, given the rest of its row."""
    if model.n_states == 2:
        return model.log_odds(codes).float().sigmoid()[:, None]
    return model.all_logits(codes).float().softmax(2).mT


class Residuals:
    """Some rows of some sets. Along the first axis, a size of 1 stands for all those sets."""

    def __init__(
        self, sets: Sets, which: slice, rows: slice, generator: Generator, shared: dict[Any, Any]
    ) -> None:
        self.sets, self.which, self.generator, self.shared = sets, which, generator, shared
        self.model, self.fits = sets.fits[0], self._own(sets.fits)
        self.codes, self.counts = self._own(sets.codes)[:, rows], sets.counts[which, rows]
        own = sets.covariates
        self.covariates = own and replace(own, values=self._own(own.values)[:, rows])
        self.memo: dict[Any, Any] = {}

    def totals(self, values: Tensor) -> Tensor:
        """(sets, 2, probes): weighted sums of (sets, rows, probes) values, and of squares."""
        weights = self.counts[:, None]
        return torch.cat([weights @ values, weights @ values.square()], 1)

    def mean(self, key: Any, function: Callable[[Tensor], Tensor]) -> Tensor:
        """(sets, 1, k): the mean of a function of codes, over all the rows that centre each set."""
        if key not in self.sets.means:
            codes, counts = self.sets.centring or (self.sets.codes, self.sets.counts)
            step = rows_per_piece(len(codes) * self.model.n_sites * self.model.n_states)
            shares = (counts / counts.sum(1, keepdim=True))[:, None].split(step, 2)
            values = map(function, codes.split(step, 1))
            parts = [share.to(value) @ value for share, value in zip(shares, values, strict=True)]
            self.sets.means[key] = torch.stack(parts).sum(0)
        return self._own(self.sets.means[key])

    @cached_property
    def indicators(self) -> Indicators:
        """The indicators, whose ``centres`` mean nothing here."""
        return Indicators(self.model, self.codes[0, :1])

    @cached_property
    def chances(self) -> Tensor:
        """(sets, rows, planes, sites): the conditional chance of each indicator."""
        # The rows that pad a set may be impossible.
        return self._at_each_fit(conditional_chances, self.codes).nan_to_num_()

    @cached_property
    def shown(self) -> Tensor:
        """(sets, rows, planes, sites): the indicators."""
        planes = torch.arange(max(2, self.model.n_states))[-self.chances.shape[2] :]
        return (self.codes[:, :, None] == planes.to(self.codes)[:, None]).float()

    @cached_property
    def residuals(self) -> Tensor:
        """(sets, rows, planes, sites)."""
        return self.shown - self.chances

    @cached_property
    def by_indicator(self) -> tuple[Tensor, Tensor]:
        """The centred indicators and their residuals, each (sets, indicators, rows)."""
        planes = self.indicators.planes.long()
        kept = planes if len(planes) < self.shown.shape[2] else slice(None)
        centred = self.shown[:, :, kept].flatten(2) - self.mean("indicators", self.indicators.of)
        residuals = self.residuals[:, :, kept].flatten(2).mT.contiguous()
        return centred.mT.contiguous().expand_as(residuals), residuals

    @cached_property
    def versions(self) -> tuple[dict[str, Tensor], Tensor]:
        """Each kind of summary as (sets, versions, rows, probes), and each version's chance.

        Where sets share their rows they share the copies, which the first fit draws. Given a row's
        versions, another fit makes each the original with a chance in proportion to its tilt.
        """
        n_copies = max(3, N_COPIES // self.sets.counts.shape[1])
        if len(self.sets.codes) > 1 or len(self.sets.fits) == 1:
            fits = list(self.fits) * (len(self.codes) // len(self.fits))
            own = [
                self._given(fit, k).versions(rows, n_copies, self.generator).summaries
                for k, (fit, rows) in enumerate(zip(fits, self.codes, strict=True))
            ]
            summaries = {kind: torch.stack([one[kind] for one in own]) for kind in own[0]}
            return summaries, self.counts.new_full((1, 1 + n_copies, 1), 1 / (1 + n_copies))
        model = self._given(self.model, 0)
        if "versions" not in self.shared:
            self.shared["versions"] = model.versions(self.codes[0], n_copies, self.generator)
        drawn: Versions = self.shared["versions"]
        if len(drawn.codes) <= n_copies:
            raise ValueError(
                f"the copies of these rows are too large for {type(self.model).__name__} to keep; "
                "test fewer of them, or pass independent=True"
            )
        rows = drawn.codes.flatten(0, 1)
        tilts = self._at_each_fit(lambda fit, codes: fit.log_density(codes), rows[None])
        tilts = (tilts - model.log_density(rows)).unflatten(1, drawn.codes.shape[:2])
        return {
            kind: value[None] for kind, value in drawn.summaries.items()
        }, tilts.float().softmax(1)

    def _own(self, values: Any) -> Any:
        return values if len(values) == 1 else values[self.which]

    def _given(self, fit: Model, index: int | None = None) -> Model:
        """The fit at the covariates of one set, or of all in turn."""
        if not (own := self.covariates):
            return fit
        values = own.values.flatten(0, 1) if index is None else own.values[index % len(own.values)]
        return fit.given(replace(own, values=values))

    def _at_each_fit(self, function: Callable[[Model, Tensor], Tensor], codes: Tensor) -> Tensor:
        if len(self.fits) == 1:
            return (
                function(self._given(self.fits[0]), codes.flatten(0, 1))
                .unflatten(0, codes.shape[:2])
                .contiguous()
            )
        each = codes.expand(len(self.fits), -1, -1)
        fits = map(self._given, self.fits, range(len(self.fits)))
        return torch.stack(list(map(function, fits, each)))
