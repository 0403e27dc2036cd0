"""Standard errors of a fit, by the sandwich H⁻¹ V H⁻¹.

H is the curvature of the loss that was minimised, and V the spread of its gradient among the
independent units. That holds for a pseudolikelihood too, and for a family that is wrong.
"""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Generator, Tensor
from torch.nn.utils.rnn import pad_sequence

from torchstein._support.limits import rows_per_piece
from torchstein._support.modes import plain_modes, thawed
from torchstein._support.randomness import make_generator
from torchstein.data.dependence import widening
from torchstein.data.fingerprints import row_fingerprint
from torchstein.data.table import MISSING, Data
from torchstein.data.units import FEWEST_UNITS, Units, effective_size
from torchstein.exact.enumeration import in_double, states
from torchstein.fitting.flat import assign, flatten, n_parameters, slopes
from torchstein.fitting.losses import Loss, Rows, merged_rows, pseudolikelihood_loss
from torchstein.fitting.penalties import FIELD_RIDGE, Problem
from torchstein.fitting.scoring import deal_folds
from torchstein.model import Model
from torchstein.results.parameters import values_of
from torchstein.sampling.entry import Sampler
from torchstein.sampling.imputation import impute

MOST_PARAMETERS = 6000
#: A fit of up to so many parameters × values has its errors found when it is saved.
QUICK_WORK = 2**26
#: Beyond this many units, several share a bucket.
MOST_BUCKETS = 2048
N_COMPLETIONS, N_SIMULATED = 32, 256
#: The rows over which a likelihood's curvature is taken.
N_REFERENCE = 2**14

MakeLoss = Callable[[Rows], Loss]


class Training:
    """The rows of a fit, held until its errors are asked for. Files and pickles never get them."""

    def __init__(self, data: Data | None = None) -> None:
        self.data = data

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    @classmethod
    def of(cls, model: Model, data: Data) -> Self:
        """It holds no rows where errors could not be found from them."""
        small = not model.costly and n_parameters(model) <= MOST_PARAMETERS
        return cls(replace(data, marks=None, tabulated=None) if small else None)

    def is_quick(self, model: Model) -> bool:
        """Whether the errors would take about a second at most."""
        return self.data is not None and n_parameters(model) * self.data.codes.numel() <= QUICK_WORK

    def errors(self, model: Model) -> dict[str, Any]:
        """The ``errors`` of the finite ``model.estimates()``, and their degrees of ``freedom``."""
        assert model.recipe is not None
        if model.costly or n_parameters(model) > MOST_PARAMETERS:
            raise ValueError(
                f"standard errors need a model that is not costly, with at most "
                f"{MOST_PARAMETERS:,} parameters, and this has {n_parameters(model):,}"
            )
        if not model.tabular():
            raise ValueError(f"this fit of {type(model).__name__} gave no standard errors")
        if self.data is None or row_fingerprint(self.data.codes) != model.recipe.rows:
            raise ValueError(
                "standard errors need the training rows, which have changed or were not pickled; "
                "call summary() just after the fit"
            )
        with plain_modes(), torch.no_grad():
            few = len(self.data) < FEWEST_UNITS and not self.data.covariates
            return (_simulated if few else _sandwich)(model, self.data.to(model.device))


def _simulated(model: Model, data: Data) -> dict[str, Any]:
    """One map cannot show how maps vary, so rows of the fit itself, with its holes, stand in."""
    codes = Sampler(model, make_generator(0, "errors", model.device)).draw(N_SIMULATED * len(data))
    codes = codes.masked_fill(data.missing.repeat(N_SIMULATED, 1), MISSING)
    found = _sandwich(model, Data(codes, data.names, data.states, data.ordered, independent=True))
    return found | {"errors": [error and error * N_SIMULATED**0.5 for error in found["errors"]]}


def _sandwich(model: Model, data: Data) -> dict[str, Any]:
    assert model.recipe is not None
    options, report = model.recipe.options, model.recipe.report
    model = thawed(copy.deepcopy(in_double(model)))
    generator, point = make_generator(0, "errors", model.device), flatten(model)
    units = Units.of(data, options.get("independent"))
    holed = data.n_missing and not model.sums_out_missing()
    z = data.covariates
    codes = impute(model.given(z), data.codes, generator) if holed else data.codes
    weights = codes.new_ones(len(codes)) if data.weights is None else data.weights
    shares, size = weights.double() / weights.sum(), effective_size(len(data), data.weights)

    make_loss, curved = _losses(
        model, report.get("method", options["method"]), Rows(codes, shares, z), generator
    )
    problem = Problem(model, size, report.get("l2") or 0.0, 0)
    ridge = 2 * problem.ridge.clamp(min=FIELD_RIDGE / size)
    # What a lasso removed stays at zero, as do hard zeros at -inf.
    removed = (problem.barring_zeros(point) > 0) & (problem.lasso.groups > 0)
    free = point[0].isfinite() & ~(removed & bool(options.get("l1")))
    curvature = slopes(lambda moved: curved(moved)[1], point, free)[:, free]
    inverse = torch.linalg.inv((curvature + curvature.T) / 2 + ridge[free].diag())

    def read(points: Tensor) -> Tensor:
        assign(model, points)
        return values_of(model.estimates())[None]

    finite = read(point)[0].isfinite()
    response = slopes(read, point, free)[:, finite].T @ inverse
    labels = units.labels(data)
    labels = labels if units.serial else deal_folds(labels, MOST_BUCKETS, generator)
    sizes = labels.bincount(shares)
    gradients = _by_bucket(make_loss, point, Rows(codes, shares, z), labels, curved.batched)[
        :, free
    ]
    moves = response @ (gradients - sizes[:, None] * gradients.sum(0)).T
    variance = moves.square() @ (1 / (1 - sizes))
    if units.serial:
        variance *= widening(moves / (variance[:, None].sqrt() + 1e-30))
    # A state that was never seen has no gradient, and only the ridge limits its parameter.
    variance += (response @ curvature @ inverse).square() @ ridge[free] / size
    if holed:
        draws = [impute(model.given(z), data.codes, generator) for _ in range(N_COMPLETIONS)]
        others = torch.cat([make_loss(Rows(c[None], shares[None], z))(point)[1] for c in draws])
        lost = (others[:, free] @ response.T).var(0) / (variance + 1e-30)
        variance /= 1 - lost.clamp(max=0.95)
    errors = [math.sqrt(value) if value > 0 else None for value in variance.tolist()]
    return {"errors": errors, "freedom": max(1.0, 1 / float(sizes.square().sum()) - 1)}


def _losses(model: Model, method: str, table: Rows, generator: Generator) -> tuple[MakeLoss, Loss]:
    """The loss whose gradient varies with the rows, and the one that has the curvature."""
    own = partial(pseudolikelihood_loss, model)
    if method == "discrepancy":
        raise ValueError("a fit by method='discrepancy' has no standard errors; use the default")
    rows = merged_rows(table.codes[None], table.shares, table.covariates)
    if (whole := own(rows)).is_likelihood or method == "pseudolikelihood":
        return own, whole
    if math.prod(model.cardinalities[:64]) <= 4 * N_REFERENCE:
        reference = states(model)
        offsets = torch.zeros_like(reference[:, 0]).double()
    else:
        reference = Sampler(model, generator).draw(N_REFERENCE)
        offsets = model.log_density(reference)
    return partial(_Density, model), _Curvature(model, rows, reference, offsets)


class _Density(Loss):
    """−log_density. The rest of the likelihood is log Z, which is the same for every row."""

    def terms(self, codes: Tensor, shares: Tensor) -> Iterator[Tensor]:
        yield -(shares * self.model.log_density(codes))[shares > 0].sum()


class _Curvature(_Density):
    """The likelihood, with log Z from rows that were drawn in proportion to exp ``offsets``."""

    def __init__(self, model: Model, rows: Rows, reference: Tensor, offsets: Tensor) -> None:
        super().__init__(model, rows)
        self.reference, self.offsets = reference, offsets

    def terms(self, codes: Tensor, shares: Tensor) -> Iterator[Tensor]:
        yield from super().terms(codes, shares)
        yield (self.model.log_density(self.reference) - self.offsets).logsumexp(0)


def _by_bucket(
    make_loss: MakeLoss, point: Tensor, table: Rows, labels: Tensor, batched: bool
) -> Tensor:
    """(buckets, parameters): each bucket's part of the loss's gradient."""
    codes, shares, z = table
    members, gradients = labels.argsort().split(labels.bincount().tolist()), []
    step = rows_per_piece(max(8 * point.numel(), max(map(len, members)) * codes.shape[1]))
    step = step if batched else 1
    for first in range(0, len(members), step):
        rows = pad_sequence(list(members[first : first + step]), True, -1)
        parts = shares[rows] * (rows >= 0)
        totals = parts.sum(1, keepdim=True)
        loss = make_loss(Rows(codes[rows], (parts / totals).nan_to_num(), z and z[rows]))
        gradients.append(loss(point.repeat(len(rows), 1))[1].nan_to_num() * totals)
    return torch.cat(gradients)
