"""The drive that ``fit`` gives a family: fields that depend linearly on the covariates."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torchstein._support.limits import check_size
from torchstein.data.covariates import Column, Covariates
from torchstein.fitting.field_losses import FLOOR
from torchstein.fitting.optimisation import Metric
from torchstein.models.views import Readable

#: A label with more levels than this is looked up, and not multiplied out.
MANY_LEVELS = 32


class Design(NamedTuple):
    """(rows, k) scaled features, and (rows, labels) positions in the table of looked-up levels."""

    dense: Tensor
    places: Tensor


class Layout:
    """A feature for each number, and for each level of a label but the first.

    Features are in the order of the columns, except that labels with many levels come last.

    Attributes:
        features: Each feature's column, and its level or 0.
        n_dense: How many of them are multiplied out.
        many: The columns of the others.
    """

    def __init__(self, columns: tuple[Column, ...]) -> None:
        self.columns = columns
        self.many = [k for k, column in enumerate(columns) if len(column.levels) > MANY_LEVELS]
        few = self._of(k for k in range(len(columns)) if k not in self.many)
        self.features, self.n_dense = few + self._of(self.many), len(few)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _of(self, columns: Iterable[int]) -> list[tuple[int, int]]:
        return [
            (k, level)
            for k in columns
            for level in (range(1, len(self.columns[k].levels)) if self.columns[k].levels else [0])
        ]

    @property
    def names(self) -> list[str]:
        """What each feature is called."""
        return [
            self.columns[k].title + (f" = {self.columns[k].levels[level]}" if level else "")
            for k, level in self.features
        ]

    def raw(self, values: Tensor) -> Design:
        """The features before scaling. A first level has the place 0, and a feature one more."""
        columns, levels = values.new_tensor(self.features[: self.n_dense]).view(-1, 2).T
        dense = values[:, columns.long()]
        if levels.any():
            dense = dense.where(levels == 0, dense == levels)
        codes = values[:, self.many].long()
        sizes = codes.new_tensor([len(self.columns[k].levels) - 1 for k in self.many])
        return Design(dense, (codes + sizes.cumsum(0) - sizes) * (codes > 0))


class LinearDrive(nn.Module):
    """Log odds, against each site's lowest state, that are linear in the centred covariates.

    Attributes:
        slopes: (features, sites · (states − 1)), for one ``scales`` of each feature.
        history: The same for the features of earlier rows, which a fit penalises like couplings.
    """

    centres: Tensor
    scales: Tensor
    order: Tensor

    def __init__(self, columns: tuple[Column, ...], n_sites: int, n_states: int) -> None:
        super().__init__()
        self.layout, self.n_sites = Layout(columns), n_sites
        width = n_sites * (n_states - 1)
        check_size(len(self.layout.features), width)
        lagged = torch.tensor(
            [columns[k].lag > 0 for k, _ in self.layout.features], dtype=torch.bool
        )
        self.slopes = Readable(torch.zeros(int((~lagged).sum()), width))
        self.history = Readable(torch.zeros(int(lagged.sum()), width))
        # Bits of float64 as integers, so that .float() cannot round the centre of a date.
        self.register_buffer("centres", torch.zeros(len(lagged), dtype=torch.long))
        self.register_buffer("scales", torch.ones(len(lagged)).double().view(torch.long))
        self.register_buffer("order", lagged.argsort(stable=True).argsort(), persistent=False)

    @classmethod
    def centred_on(cls, covariates: Covariates, n_sites: int, n_states: int) -> Self:
        """A drive of zero, whose base is the law at the mean of these covariates."""
        drive = cls(covariates.columns, n_sites, n_states).to(covariates.values.device)
        layout, (centres, scales) = drive.layout, drive.moments()
        raw = layout.raw(covariates.values)
        counts = raw.places.flatten().bincount(minlength=len(centres) - layout.n_dense + 1)[1:]
        centres.copy_(torch.cat([raw.dense.mean(0), counts / len(raw.places)]))
        for k, (column, level) in enumerate(layout.features[: layout.n_dense]):
            if not (level or layout.columns[column].lag):
                scales[k] = raw.dense[:, k].std(correction=0)
                # A constant's mean may be off by rounding, which must not pass for a spread.
                scales[k] = scales[k] if scales[k] > 1e-12 * centres[k].abs() else 1
        return drive

    def moments(self) -> tuple[Tensor, Tensor]:
        """Each feature's centre and scale, in float64."""
        return self.centres.view(torch.float64), self.scales.view(torch.float64)

    def design(self, covariates: Covariates) -> Design:
        """What ``forward`` takes."""
        raw, (centres, scales) = self.layout.raw(covariates.values), self.moments()
        dense = (raw.dense - centres[: raw.dense.shape[1]]).div_(scales[: raw.dense.shape[1]])
        return Design(dense.to(self.slopes.dtype), raw.places)

    def table(self) -> Tensor:
        """(features, width): all coefficients, in the order of the layout."""
        return torch.cat([self.slopes, self.history])[self.order]

    def per_unit(self) -> Tensor:
        """The same for one unit of each covariate."""
        return self.table().double() / self.moments()[1][:, None]

    def forward(self, dense: Tensor, looked_up: Tensor) -> Tensor:
        """(rows, sites, 1) log odds, or (rows, sites, states) logits."""
        table, n_dense = self.table(), self.layout.n_dense
        shifts = dense @ table[:n_dense]
        if self.layout.many:
            mean = self.moments()[0][n_dense:].to(table.dtype) @ table[n_dense:]
            levels = pad(table[n_dense:], (0, 0, 1, 0)) - mean / len(self.layout.many)
            for places in looked_up.T:
                shifts = shifts + levels.index_select(0, places)
        shifts = shifts.unflatten(1, (self.n_sites, -1))
        return shifts if shifts.shape[2] == 1 else pad(shifts, (1, 0))

    def penalised(self) -> list[nn.Parameter]:
        """The effects of earlier rows."""
        return [self.history] if self.history.requires_grad and len(self.history) else []

    def metric(self, pieces: Iterable[tuple[Sequence[Tensor], Tensor]], ridge: Tensor) -> Metric:
        """From each piece's design, and the (sets, rows, sites, planes) curvature in its logits."""
        n_dense, width = self.layout.n_dense, self.slopes.shape[1]
        diagonal = gram = ridge.new_zeros(())
        for inputs, bends in pieces:
            design = Design(*inputs)
            bends = bends.sum_to_size(*bends.shape[:2], self.n_sites, bends.shape[3])
            bends = bends[..., -(width // self.n_sites) :].flatten(2)
            levels = bends.new_zeros(len(bends), len(self.order) - n_dense + 1, width)
            for places in design.places.T:
                levels.index_add_(1, places, bends)
            own = torch.cat([design.dense.square().T @ bends, levels[:, 1:], levels[:, :1]], 1)
            diagonal = diagonal + own
            gram = gram + design.dense.T @ (design.dense * bends.sum((0, 2))[:, None])
        ridge = ridge.view(-1, width)[self.order]
        return _DriveMetric(self.order, diagonal, gram, 2 * ridge + FLOOR)


class _DriveMetric(Metric):
    """The Hessian's diagonal, with one correlation of the features for all sites."""

    def __init__(self, order: Tensor, bends: Tensor, gram: Tensor, ridge: Tensor) -> None:
        self.order, self.back = order, order.argsort()
        self.own, self.first = bends[:, :-1] + ridge, bends[:, -1:] + ridge[len(gram) :].sum(0)
        super().__init__(self.own[:, self.back].flatten(1))
        gram = gram.double() + torch.diag(len(bends) * ridge[: len(gram)].sum(1))
        unit = gram.diagonal().rsqrt()
        correlation = gram * unit.outer(unit) + 1e-4 * torch.eye(len(gram), device=gram.device)
        self.decorrelation = correlation.inverse().to(bends.dtype)

    def solve(self, gradient: Tensor) -> Tensor:
        n_dense, table = len(self.decorrelation), gradient.view_as(self.own)[:, self.order]
        root, levels = self.own[:, :n_dense].sqrt(), table[:, n_dense:]
        dense = self.decorrelation @ (table[:, :n_dense] / root) / root
        if levels.shape[1]:
            # Moving all other levels together is felt only by the rows of the first.
            levels = levels / self.own[:, n_dense:] + levels.sum(1, keepdim=True) / self.first
        return torch.cat([dense, levels], 1)[:, self.back].flatten(1)
