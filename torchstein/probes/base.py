"""What a family of probes is, and the rows that it is measured on."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from torchstein.data.covariates import Covariates
from torchstein.model import Model, Versions
from torchstein.probes.residuals import Residuals

#: A probe of which a fit leaves less than this share of the variance counts as absorbed.
LEAST_VARIANCE = 0.02


class Weights(NamedTuple):
    """A family's weight in the combined statistic, by the kind of error that it looks for.

    Attributes:
        many: Many small errors, by the sum of squares.
        some: A few errors, by the sum of squares beyond a threshold.
        one: One large error, by the largest probe.
        shared: A cause that many sites share, by the top eigenvalue of the probes as a matrix.
        own: What the family's ``own_norm`` finds. Only the exact test takes it.
    """

    many: float = 0.0
    some: float = 0.0
    one: float = 0.0
    shared: float = 0.0
    own: float = 0.0


class Label(NamedTuple):
    """What a finding says about its probe."""

    kind: str
    description: str
    sites: tuple[int, ...] = ()
    states: tuple[Any, ...] = ()
    covariates: tuple[str, ...] = ()
    sample: str | None = None


@dataclass(frozen=True)
class Batch:
    """Versions of some rows, and the bucket that each row is dealt to."""

    model: Model
    versions: Versions
    buckets: Tensor
    n_buckets: int
    covariates: Covariates | None = None

    @classmethod
    def of(cls, model: Model, codes: Tensor) -> Self:
        """(versions, rows, sites) codes in no buckets, for values that are not added up."""
        return cls(model, Versions(codes, {}), torch.empty(0), 1)

    @property
    def codes(self) -> Tensor:
        """(versions, rows, sites)."""
        return self.versions.codes

    @cached_property
    def layout(self) -> Tensor:
        """(buckets, depth): the rows in each bucket, padded with -1."""
        buckets, rows = self.buckets.sort(stable=True)
        sizes = buckets.bincount(minlength=self.n_buckets)
        depth = torch.arange(len(rows), device=rows.device) - (sizes.cumsum(0) - sizes)[buckets]
        layout = rows.new_full((self.n_buckets, int(sizes.max())), -1)
        return layout.index_put_((buckets, depth), rows)

    @cached_property
    def log_density(self) -> Tensor:
        """(versions, rows): log μ up to a constant."""
        return self.model.log_density(self.codes.flatten(0, 1)).view(self.codes.shape[:2])

    @cached_property
    def memo(self) -> dict[Any, Any]:
        """Work that several families share."""
        return {}

    def totals(self, values: Tensor) -> Tensor:
        """(probes, buckets, versions) sums of (versions, rows, probes) values."""
        sums = values.new_zeros(self.n_buckets, len(values), values.shape[2], dtype=torch.float64)
        sums.index_add_(0, self.buckets, values.transpose(0, 1).double())
        return sums.permute(2, 0, 1).contiguous()


class Probes(ABC):
    """A family of statistics T of one row.

    T(row) less its mean over the row's copies is a Stein operator, I − Pᵗ, applied to T. Any
    constant in T may depend on the model or on all versions alike, but never on the data alone.

    Attributes:
        name: The family's name, as ``Model.absorbed_probes`` knows it.
        weights: Its weight in the combined statistic.
        floor: Added to each probe's variance, so that one rare event does not look large.
        residual_floor: The same for its residual form.
        made_of: The family whose probes add up to these, so that a fit absorbs both together.
        high_order: Whether it follows a fit's own errors where rows are scarce.
        needs_copies: Whether its residual form is taken from copies of the rows.
        needs_rows: Whether each probe sees so few sites that a handful of rows shows nothing.
        skewed: Whether its sums are too lopsided for sign flips.
    """

    name: str
    weights: Weights
    floor: Tensor | float = 0.0
    residual_floor: Tensor | float = 0.25
    made_of: str | None = None
    high_order = needs_copies = needs_rows = skewed = False

    @abstractmethod
    def measure(self, batch: Batch) -> Tensor:
        """(probes, buckets, versions): each probe, summed over each bucket's rows."""

    @abstractmethod
    def label(self, index: int) -> Label:
        """What one probe measures."""

    @abstractmethod
    def residual(self, at: Residuals) -> Tensor:
        """(sets, 2, probes): the weighted sums of each probe's residual form, and of its square."""

    def left_by_fit(self, model: Model) -> "Probes | None":
        """Those of the probes that a fit of ``model`` does not set to about zero."""
        return None if model.absorbed_probes() & {self.name, self.made_of} else self

    def mapped_sites(self) -> Tensor | None:
        """(probes, order) sites, for the one family that maps the sites and the one for pairs."""
        return None

    def matrix_places(self) -> Tensor | None:
        """(probes, 2) rows and columns, for a family whose top eigenvalue is to be taken."""
        return None

    def own_norm(self, sums: Tensor, slots: Tensor) -> Tensor:
        """(draws,): a norm that suits this family alone, in draws that add up the ``slots``."""
        raise NotImplementedError

    def across_sets(self, totals: Tensor, squares: Tensor) -> tuple[Tensor, Tensor, Tensor | float]:
        """(sets, probes) residual sums, centred and then standardised, and their variance floor."""
        centred = totals / (squares + self.residual_floor).sqrt()
        centred = centred - centred.mean(0)
        # A fit leaves some probes far less room than others, which their squares do not show.
        return centred, centred / (centred.square().mean(0) + LEAST_VARIANCE).sqrt(), LEAST_VARIANCE


class RowProbes(Probes):
    """A family small enough to be evaluated row by row."""

    @abstractmethod
    def values(self, batch: Batch) -> Tensor:
        """(versions, rows, probes)."""

    def measure(self, batch: Batch) -> Tensor:
        return batch.totals(self.values(batch))
