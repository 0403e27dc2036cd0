"""Did this very model produce these dependent or unequally weighted rows?"""

import copy

import torch
from torch import Generator, Tensor

from torchstein._support.randomness import uniform
from torchstein.data import dependence
from torchstein.goodness.conclusion import THIS_MODEL, conclude
from torchstein.goodness.diagnosis import Diagnosis, diagnose, diagnose_choices
from torchstein.goodness.effect import effect_size
from torchstein.goodness.given import N_RESAMPLES
from torchstein.goodness.nulls.signs import sign_bootstrap
from torchstein.goodness.rows import Rows, some_of_each
from torchstein.goodness.tally import Accumulator, shape_for
from torchstein.model import Model, Versions
from torchstein.results.types import Result

#: A gap between blocks lasts this many memories, but at most a tenth of a block.
GAP_MEMORIES = 2
#: Rounding weights to repeats adds at most about this share to their variance.
ROUNDING = 1 / 6
PILOT_ROWS, PILOT_COPIES, PILOT_SWEEPS = 512, 3, 16


def dependent_test(
    model: Model, rows: Rows, n_resamples: int | None, generator: Generator
) -> Result:
    """The default portfolio on complete rows, by flipping the signs of blocks, groups or rows."""
    n_resamples = n_resamples or N_RESAMPLES
    n_buckets = min(dependence.MOST_BLOCKS, rows.n_units or len(rows.data))
    # Where many rows are worth one, so many rows' copies are averaged too.
    dear = shape_for(model, None, n_resamples)[1] < 16
    n_versions = 4 if dear or len(rows.data) > 4 * rows.worth else 8
    kept, buckets = _buckets(rows, n_buckets, generator)
    if (weights := rows.data.weights) is not None:
        repeats = torch.repeat_interleave(_repeats(weights[kept], generator))
        kept, buckets = kept[repeats], buckets[repeats]
    codes = rows.data.codes[kept]
    sums = Accumulator(model, n_buckets, n_versions, _pilot(model, codes, generator))
    sums.update(codes, generator, buckets)

    def diagnosis(*, rejected: bool) -> Diagnosis:
        if not len(sums.conditionals):
            return diagnose(model, codes, generator, rejected=rejected, units=buckets)
        return diagnose_choices(sums.conditionals, rejected=False)

    units = "blocks of rows" if rows.serial else "groups" if rows.n_units else "weighted rows"
    route = f"sign-flip bootstrap over {rows.n_units or len(rows.data):,} {units}"
    size, error = effect_size(sums)
    return conclude(
        model,
        sign_bootstrap(sums, n_resamples, generator, adjacent=bool(rows.serial)),
        diagnosis,
        n_rows=len(rows.data),
        hypothesis=f"{THIS_MODEL} ({route}).",
        question="model",
        effect_size=size,
        effect_error=error,
    )


def _buckets(rows: Rows, n_buckets: int, generator: Generator) -> tuple[Tensor, Tensor]:
    """The positions of the rows to test, and the bucket of each."""
    n_rows, groups = len(rows.data), rows.data.groups
    positions = torch.arange(n_rows, device=generator.device)
    if rows.serial:
        buckets = dependence.blocks(n_rows, n_buckets, generator.device)
        gap = min(int(GAP_MEMORIES * (rows.serial.memory - 1)), n_rows // (10 * n_buckets))
        kept = buckets == buckets[(positions + gap).clamp(max=n_rows - 1)]
        return positions[kept], buckets[kept]
    if groups is None:
        groups = positions
    elif rows.data.weights is None:
        positions = positions[some_of_each(rows.data, _largest_share(groups.bincount()), generator)]
        groups = groups[positions]
    sizes = groups.bincount()
    # Dealt there and back in order of size. Evening out the weights too would hide their noise.
    shuffled = torch.randperm(len(sizes), generator=generator, device=generator.device)
    turns = torch.empty_like(shuffled)
    turns[shuffled[sizes[shuffled].argsort(descending=True, stable=True)]] = torch.arange(
        len(sizes), device=generator.device
    ) % (2 * n_buckets)
    return positions, turns.minimum(2 * n_buckets - 1 - turns)[groups]


def _largest_share(sizes: Tensor) -> int:
    """The most rows to take from one group, so that a few large groups do not drown the rest."""
    most, n_shares = int(sizes.max()), min(len(sizes), dependence.MOST_BLOCKS) / 3
    while (fair := int(sizes.clamp(max=most).sum() / n_shares)) < most:
        most = max(1, fair)
    return most


def _repeats(weights: Tensor, generator: Generator) -> Tensor:
    """Whole numbers whose means are in proportion to the weights."""
    unit = max(weights.mean(), ROUNDING * weights.square().sum() / weights.sum())
    return (weights / unit + uniform(weights.shape, generator)).long()


def _pilot(model: Model, codes: Tensor, generator: Generator) -> Versions | None:
    """Rows that have forgotten the data. Centres from the data would tie its buckets together."""
    if model.costly or not model.tabular():
        return None
    starts = torch.randint(len(codes), (PILOT_ROWS,), generator=generator, device=codes.device)
    moved = model.advance(codes[starts], PILOT_SWEEPS, generator)
    return model.versions(moved, PILOT_COPIES, generator)


def without_jumps(model: Model) -> Model:
    """The model with local moves only. A chain that dwells in one mode cannot weigh the others."""
    local = copy.copy(model)
    local.jump = lambda codes, generator: codes  # type: ignore[method-assign]
    return local
