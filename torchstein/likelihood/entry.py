"""``log_likelihood``: how probable a model finds some rows."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from torchstein._support.checks import check_count
from torchstein._support.jsonable import jsonable
from torchstein._support.modes import plain_modes
from torchstein._support.randomness import Rng, make_generator
from torchstein._support.wording import count
from torchstein.data.lags import with_known_history
from torchstein.data.table import MISSING
from torchstein.fitting.losses import distinct_rows
from torchstein.likelihood.brackets import MOST_PARTICLES, bracket
from torchstein.likelihood.sums import ExactSums
from torchstein.model import Model
from torchstein.sampling.annealing import blank_row
from torchstein.sampling.vetting import vet

TOLERANCE = 0.1


@dataclass(frozen=True, repr=False)
class Likelihood:
    """The mean log-probability of some rows under a model, in nats a row.

    Attributes:
        value: The mean of log μ(x), with missing values summed out. It is -inf if a row is
            impossible.
        low: A lower bound on ``value``. The two bounds hold together with 99% confidence, and
            allow for the error of annealing, not for the choice of rows.
        high: The upper bound.
        log_z: The log of the sum of exp ``model.log_density`` over all rows. With covariates,
            its mean over the data.
        exact: Whether no annealing was needed. The bounds then equal ``value``.
        n_rows: The number of rows.
        n_missing: The number of missing values.
    """

    value: float
    low: float
    high: float
    log_z: float
    exact: bool
    n_rows: int
    n_missing: int = 0

    def __repr__(self) -> str:
        rows = count(self.n_rows, "row")
        if self.n_missing:
            rows += f", with {count(self.n_missing, 'missing value')} summed out"
        if self.value == -torch.inf:
            how = "The model gives some row probability zero."
        elif self.exact:
            how = f"It is exact, and log Z is {self.log_z:.4f}."
        else:
            how = (
                f"Annealing puts it between {self.low:.4f} and {self.high:.4f} with 99% "
                f"confidence, and log Z at {self.log_z:.4f}."
            )
        return f"The log-likelihood is {self.value:.4f} nats a row, over {rows}.\n{how}"

    def to_dict(self) -> dict[str, Any]:
        """The attributes by name, as values that strict JSON can hold; infinities become None."""
        return jsonable(self)


class RowLikelihoods(NamedTuple):
    """(rows,) log μ(x), and how far the truth of their weighted mean may lie below and above."""

    values: Tensor
    below: float
    above: float
    log_z: float
    exact: bool


@plain_modes()
def log_likelihood(
    model: Model,
    data: Any,
    *,
    covariates: Any = None,
    groups: Any = None,
    weights: Any = None,
    counts: Any = None,
    prompts: Any = None,
    tolerance: float = TOLERANCE,
    max_sweeps: int | None = None,
    rng: Rng = None,
) -> Likelihood:
    """mean_rows log μ(x) = mean_rows log_density(x) − log Z.

    It is exact where the family knows its log Z, its graph is narrow, or its states can be listed.
    Otherwise annealing estimates it, and brackets it.

    Args:
        model: The law μ.
        data: (rows, sites). Missing values are summed out.
        covariates: For a ``Conditional`` model, those of each row.
        groups: For a model with lags, the series that each row belongs to. Rows that lack the
            earlier ones are left out.
        weights: The share of each row in the population.
        counts: How many times each row was seen.
        prompts: For sequences, what was given rather than drawn, and so is not counted.
        tolerance: Annealing stops once its bracket is this many nats wide.
        max_sweeps: The longest run of annealing. By default, about half a minute's work.
        rng: A seed or a generator.

    >>> import torchstein as ts
    >>> log_likelihood(ts.Ising.lattice((3, 3), coupling=0.3), [[1] * 9])
    The log-likelihood is -1.9469 nats a row, over 1 row.
    It is exact, and log Z is 7.3469.
    """
    vet(model)
    if not (isinstance(tolerance, int | float) and tolerance > 0):
        raise ValueError(f"tolerance must be a positive number of nats, not {tolerance!r}")
    max_sweeps = None if max_sweeps is None else check_count(max_sweeps, "max_sweeps", 2)
    model.check_joint("the likelihood")
    model, covariates = model.placed(covariates)
    data = data if prompts is None else model.prompted(data, prompts)
    table = model.encode(data).annotate(
        weights=weights, groups=groups, counts=counts, covariates=covariates
    )
    table = with_known_history(model.with_inputs(table))
    generator = make_generator(rng, "likelihood", model.device)
    ones = torch.ones(len(table), dtype=torch.float64, device=model.device)
    shares = ones if table.weights is None else table.weights.double()
    with torch.no_grad():
        model = model.given(table.covariates and table.covariates[shares > 0])
    codes, shares = table.codes[shares > 0], shares[shares > 0] / shares.sum()
    found = row_likelihoods(model, codes, shares, generator, tolerance, max_sweeps)
    value = float(found.values @ shares)
    low, high = value - found.below, value + found.above
    return Likelihood(value, low, high, found.log_z, found.exact, len(table), table.n_missing)


@torch.no_grad()
def row_likelihoods(
    model: Model,
    codes: Tensor,
    shares: Tensor,
    generator: Generator,
    tolerance: float = TOLERANCE,
    max_sweeps: int | None = None,
    effort: float = 1.0,
) -> RowLikelihoods:
    """log μ of each row's observed values.

    ``shares`` weigh the rows, and add up to 1. A smaller ``effort`` lowers every limit on work.
    """
    options: dict[str, Any] = {"tolerance": tolerance, "max_sweeps": max_sweeps, "effort": effort}
    if model.typical() is not model:
        return _each_by_its_law(model, codes, shares, generator, options)
    exact, blank = ExactSums(model, effort), blank_row(model)
    missing = codes == MISSING
    complete, partial = ~missing.any(1), missing.any(1) & ~missing.all(1)
    sums, below, above = shares.new_zeros(len(codes)), 0.0, 0.0
    sums[complete] = exact(codes[complete])
    if sums.isnan().any():
        raise ValueError(
            "hard zeros block the path on which the conditionals give a row's density; "
            "give the model a log_density method"
        )

    log_z = exact(blank)
    if annealed := bool(log_z.isnan()):
        seen = codes[complete & sums.isfinite()]
        order = torch.randperm(len(seen), generator=generator, device=seen.device)
        seen = seen[order[: 4 * MOST_PARTICLES]]
        log_z, low, high = bracket(
            model, blank, shares.new_ones(1), generator, seen=seen, **options
        )
        # Z is at least the sum over the distinct rows that were seen.
        least = float(exact(seen.unique(dim=0)).logsumexp(0)) if len(seen) else low
        log_z, low, high = log_z.clamp(min=least), max(low, least), max(high, least)
        below, above = high - float(log_z), float(log_z) - low
    if not log_z.isfinite():
        raise ValueError("the model has no law: every state is impossible, or one is infinite")

    if partial.any():
        holed, kinds = distinct_rows(codes[partial])
        found = exact(holed)
        if (left := found.isnan()).any():
            parts = found.new_zeros(len(holed)).index_add_(0, kinds, shares[partial])[left]
            found[left], low, high = bracket(model, holed[left], parts, generator, **options)
            middle, annealed = float(found[left] @ parts), True
            below, above = below + middle - low, above + high - middle
        sums[partial] = found[kinds]
    values = (sums - log_z).where(complete | partial, 0)
    return RowLikelihoods(values, below, above, float(log_z), not annealed)


def _each_by_its_law(
    model: Model, codes: Tensor, shares: Tensor, generator: Generator, options: dict[str, Any]
) -> RowLikelihoods:
    """With covariates, every row has a Z of its own."""
    places, errors, exact = torch.arange(len(codes), device=codes.device), [], True

    def summed(holed: Tensor) -> Tensor:
        nonlocal exact
        sums, left = model.at(places).log_density(holed.relu()).double(), places[holed.amin(1) < 0]
        found = model.at(left).log_sums(holed[left], options["effort"]) if len(left) else sums[left]
        errors.append((0.0, 0.0))
        if found is None:
            found, low, high = bracket(
                model.at(left), holed[left], shares[left], generator, **options
            )
            middle, exact = float(found @ shares[left]), False
            errors[-1] = (middle - low, high - middle)
        return sums.index_put_((left,), found)

    sums, log_z = summed(codes), summed(torch.full_like(codes, MISSING))
    if sums.isnan().any() or not log_z.isfinite().all():
        raise ValueError("hard zeros hide the density of some rows; give the base a log_density")
    below, above = errors[0][0] + errors[1][1], errors[0][1] + errors[1][0]
    return RowLikelihoods(sums - log_z, below, above, float(log_z @ shares), exact)
