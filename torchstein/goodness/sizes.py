"""What findings show: each raw statistic in the data, and under the model."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Generator, Tensor

from torchstein._support.limits import rows_per_piece
from torchstein.data.covariates import Covariates
from torchstein.data.table import code_dtype
from torchstein.data.units import N_BUCKETS, as_repeats
from torchstein.goodness.combination import Scored
from torchstein.goodness.rows import Rows
from torchstein.goodness.tally import Tally
from torchstein.model import Model
from torchstein.probes.base import Batch
from torchstein.probes.whole_row import ENDS
from torchstein.results.types import Finding
from torchstein.sampling.survey import rough_rows, survey

#: The model's rows measure a finding's difference to about one part in this many.
PRECISION = 8
#: Short rows cost little, so they are drawn until they hold this many values.
FEWEST_ROWS, FEWEST_CELLS = 1024, 2**16


def described(
    fitted: Model, scored: Sequence[Scored], rows: Rows, generator: Generator
) -> list[Scored]:
    """``scored`` with the means of its raw statistics in the rows, and in their copies.

    A fit by pseudolikelihood does not match the data's moments, so the copies' mean can lie on the
    wrong side. There, the mean that the probe's own score implies takes its place.
    """
    n_buckets = min(N_BUCKETS, len(rows.data)) if rows.units.plain else N_BUCKETS
    shape = (n_buckets, max(3, N_BUCKETS // len(rows.data)))
    tally = Tally(fitted, rows.units, shape, [family.probes for family in scored])
    tally.update(rows.data, rows.positions, generator)
    families = []
    for family in scored:
        means = tally.sums[family.probes.name] / tally.sizes.sum()
        observed, expected = means[..., 0].sum(1), means[..., 1:].mean(2).sum(1)
        implied = observed - family.scores * means.var(2).sum(1).sqrt()
        expected = expected.where((observed - expected) * family.scores > 0, implied)
        families.append(replace(family, observed=observed, expected=expected))
    return families


def model_rows(
    model: Model, found: Sequence[Finding], worth: float, generator: Generator, z: Covariates | None
) -> Tensor | None:
    """Enough rows of the model for the weakest finding, in data of so many independent rows.

    They go through the covariates ``z`` in turn.
    """
    weakest = min((abs(finding.score) for finding in found), default=PRECISION)
    wanted = int(worth * (PRECISION / max(weakest, PRECISION / 2)) ** 2)
    n_rows = max(wanted, FEWEST_ROWS, min(int(worth), FEWEST_CELLS // model.n_sites))
    n_rows = min(n_rows, 16 * rows_per_piece(model.n_sites))
    return rough_rows(model.given(z), n_rows + -n_rows % (len(z.values) if z else 1), generator)


def population(rows: Rows, generator: Generator) -> Covariates | None:
    """The rows' covariates, repeated in proportion to their weights."""
    z, weights = rows.data.covariates, rows.data.weights
    return z if not z or weights is None else z[as_repeats(weights, generator)[0]]


def with_own_means(
    model: Model,
    scored: Sequence[Scored],
    codes: Tensor,
    n_versions: int,
    generator: Generator,
    z: Covariates | None,
) -> list[Scored]:
    """``scored`` with each probe's mean over the model's rows, and over their copies too."""
    moves, totals = survey(model), [codes.new_zeros((), dtype=torch.float64)] * len(scored)
    codes = codes.to(code_dtype(model.n_states))
    places = torch.arange(len(codes), device=codes.device)
    for rows in places.split(8 * rows_per_piece(n_versions * model.n_sites)):
        law = model.given(own := z and z[rows % len(z.values)])
        versions = moves.versions(law, codes[rows], n_versions - 1, generator)
        # The compiled sums run across buckets, and are far slower with only one.
        n_buckets = min(N_BUCKETS, -(-len(rows) // 256))
        batch = Batch(law, versions, (rows - rows[0]) * n_buckets // len(rows), n_buckets, own)
        means = (family.probes.measure(batch).sum(1).double().mean(1) for family in scored)
        totals = [total + mean / len(codes) for total, mean in zip(totals, means, strict=True)]
    return [replace(family, expected=mean) for family, mean in zip(scored, totals, strict=True)]


def at_its_clearer_end(finding: Finding, model: Model, rows: Rows, own: Tensor) -> Finding:
    """A family test weighs the rows at an end of the count against those one step from it.

    A fit may match the end's own share. The finding then tells of the step, whose share it misses.
    """
    if finding.description not in ENDS:
        return finding
    place, data = ENDS.index(finding.description), rows.data
    step = sum(model.cardinalities) - model.n_sites - 1 if place else 1
    weights = torch.ones_like(data.codes[:, 0]) if data.weights is None else data.weights
    observed = float(weights[data.codes.sum(1) == step].sum() / weights.sum())
    expected = float((own.sum(1) == step).float().mean())
    # Square roots give shares the same spread.
    at_end = finding.direction * (finding.observed**0.5 - finding.expected**0.5)
    if at_end >= finding.direction * (expected**0.5 - observed**0.5):
        return finding
    return replace(
        finding,
        description=f"share of rows one step from the {('lowest', 'highest')[place]} total",
        direction=-finding.direction,
        score=-finding.score,
        observed=observed,
        expected=expected,
    )
