"""What the rows are worth: how they depend on each other, and what their weights leave of them."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Generator, Tensor

from torchstein._support.randomness import uniform
from torchstein._support.wording import count
from torchstein.data import dependence
from torchstein.data.dependence import FEWEST_UNITS, Dependence
from torchstein.data.table import Data
from torchstein.fitting.losses import effective_size
from torchstein.goodness import spacing
from torchstein.model import Model, has_joint

#: An exact test on a choice of rows is preferred while it keeps this share of what all are worth.
WORTH_KEEPING = 0.7
#: Weighted sums are too skewed for sign flips where they are worth fewer rows than this.
FEWEST_WEIGHTED = 100
#: So are sparse rows, until the effective rows show a typical site's rarer states this often.
FEWEST_EVENTS, FEWEST_EVENTS_IN_GROUPS = 4, 15
#: Where this many rows of a group are worth one, rare events come in clumps, and a few groups hold
#: most of them. Their absence then looks like a certain error, unless every group has its share.
CLUMPED = 10


@dataclass(frozen=True)
class Rows:
    """The rows that carry information, and how they hang together.

    Attributes:
        data: Those rows. Weights, if any, are unequal and positive. Groups, if any, are runs.
        index: Their positions among the user's rows.
        worth: How many independent, equally weighted rows they are worth.
        serial: Their dependence on neighbours, where that and not the groups makes the units.
        n_units: The number of independent groups or blocks, unless the rows are independent.
        notes: What was found, in sentences.
    """

    data: Data
    index: Tensor
    worth: float
    serial: Dependence | None = None
    n_units: int | None = None
    notes: tuple[str, ...] = ()

    @property
    def enough(self) -> bool:
        """Whether there is enough independent data to decide."""
        return self.n_units is None or self.n_units >= FEWEST_UNITS

    def take(self, rows: Tensor) -> Self:
        """Some of the rows, by position or by a mask."""
        return replace(self, data=self.data.take(rows), index=self.index[rows])

    def noting(self, note: str) -> Self:
        """The same rows with one more note."""
        return replace(self, notes=(*self.notes, note))


def examine(model: Model, data: Data, independent: bool | None) -> Rows:
    """Leave out rows that say nothing, and find the independent units among the rest."""
    rows = _informative(data)
    data, n_rows = rows.data, len(rows.data)
    if data.groups is not None:
        if len(data.groups.unique()) < n_rows and not independent:
            return _grouped(rows)
        return replace(rows, data=replace(data, groups=None))
    if independent or (independent is None and (data.independent or not has_joint(model))):
        return rows
    found = dependence.serial_dependence(data.codes)
    if found is None and independent is None:
        return rows
    return _serial(rows, found or Dependence(1.0, 1.0))


def thinned(rows: Rows, generator: Generator, fit: Model | None = None) -> Rows:
    """A choice of rows that are independent, and follow the weighted law with equal weights.

    With ``fit``, they need only be so far apart that its residual probes are uncorrelated.
    """
    if fit is not None and (fit.costly or not fit.tabular()):
        fit = None
    if rows.serial:
        stride = rows.serial.stride()
        if fit is not None:
            stride = spacing.residual_stride(fit, rows.data.codes, stride, generator)
        rows = _spaced(rows, stride)
    elif rows.data.groups is not None:
        rows = _within_groups(rows, generator, fit)
    if (weights := rows.data.weights) is not None:
        rows = rows.take(uniform(weights.shape, generator) * weights.max() <= weights)
        kept = count(len(rows.data), "row")
        rows = rows.noting(f"Keeping rows with chances in proportion to their weights left {kept}.")
    plain = replace(rows.data, weights=None, groups=None)
    worth = min(rows.worth, len(plain))
    return replace(rows, data=plain, worth=worth, serial=None, n_units=None)


def prefers_thinning(model: Model, rows: Rows) -> bool:
    """Whether an exact test on ``thinned`` rows loses little, or flips would lose the level."""
    if rows.n_units is None and rows.data.weights is None:
        return True
    fewest = FEWEST_EVENTS if rows.data.groups is None else FEWEST_EVENTS_IN_GROUPS
    if rows.data.groups is not None and len(rows.data) > CLUMPED * rows.worth:
        fewest = max(fewest, rows.n_units or 0)
    if model.tabular() and _rare_share(rows.data.codes) < min(0.25, fewest / rows.worth):
        return True
    if rows.serial:
        return False
    if rows.n_units is None and rows.worth < FEWEST_WEIGHTED:
        return True
    kept, groups, weights = float(rows.n_units or 0), rows.data.groups, rows.data.weights
    if weights is not None:
        totals = weights if groups is None else groups.bincount(weights)
        kept = float(totals.sum() / totals.max())
    return kept >= WORTH_KEEPING * rows.worth


def some_of_each(data: Data, most: int, generator: Generator) -> Tensor:
    """A mask of at most ``most`` rows of each group, drawn in proportion to their weights."""
    groups = data.groups
    assert groups is not None
    # An exponential race, in which a heavier row runs faster.
    times = -(1 - uniform(groups.shape, generator)).log()
    order = (times if data.weights is None else times / data.weights).argsort()
    order, sizes = order[groups[order].argsort(stable=True)], groups.bincount()
    ranks = torch.arange(len(groups), device=groups.device) - (sizes.cumsum(0) - sizes)[groups]
    return torch.empty_like(groups, dtype=torch.bool).index_put_((order,), ranks < most)


def _rare_share(codes: Tensor) -> float:
    """The share of values that are not their column's commonest."""
    sample = codes[:: 1 + len(codes) // 1024]
    return float((sample != sample.mode(0).values).float().mean())


def _informative(data: Data) -> Rows:
    rows = Rows(data, torch.arange(len(data), device=data.codes.device), len(data))
    if data.n_missing:
        empty = data.codes.amax(1) < 0
        if n_empty := int(empty.sum()):
            rows = rows.take(~empty).noting(
                f"Left out {count(n_empty, 'row')} with no value at all."
            )
    weights = rows.data.weights
    if weights is not None and (n_zero := int((weights == 0).sum())):
        rows = rows.take(weights > 0).noting(f"Left out {count(n_zero, 'row')} of weight zero.")
    if not len(rows.data):
        counted = "" if weights is None else ", or in a row of weight zero"
        raise ValueError(f"every value in the data is missing{counted}")
    if (weights := rows.data.weights) is not None:
        weights = None if weights.min() == weights.max() else weights / weights.max()
    data = replace(rows.data, weights=weights)
    return replace(rows, data=data, worth=effective_size(len(data), weights))


def _serial(rows: Rows, found: Dependence) -> Rows:
    n_blocks = found.n_blocks(len(rows.data))
    note = f"The rows depend on their neighbours: the autocorrelation time is {found.tau:,.1f}."
    if n_blocks < FEWEST_UNITS:
        needed = math.ceil(FEWEST_UNITS * dependence.BLOCK_MEMORIES * found.memory)
        note += (
            f" A test needs {FEWEST_UNITS} blocks that outlast their memory, which would take at "
            f"least {needed:,} rows. If they were only sorted, pass independent=True; if they "
            "come from independent trials or subjects, pass groups=."
        )
    worth = max(1.0, rows.worth / found.tau)
    return replace(rows, worth=worth, serial=found, n_units=n_blocks).noting(note)


def _grouped(rows: Rows) -> Rows:
    assert rows.data.groups is not None
    groups, order = rows.data.groups.unique(return_inverse=True)[1].sort(stable=True)
    rows = rows.take(order)
    rows = replace(rows, data=replace(rows.data, groups=groups))
    n_groups = int(groups[-1]) + 1
    if n_groups < FEWEST_UNITS:
        # A few long chains can still be cut into blocks, if each is seen to forget its past.
        found = dependence.serial_dependence(rows.data.codes)
        if found and found.n_blocks(len(groups)) >= FEWEST_UNITS:
            return _serial(replace(rows, data=replace(rows.data, groups=None)), found)
        note = f"The rows form {count(n_groups, 'group')}, and a test needs {FEWEST_UNITS}."
        return replace(rows, worth=min(rows.worth, n_groups), n_units=n_groups).noting(note)
    effect = max(1.0, dependence.group_effect(rows.data.codes, groups)[0])
    totals = None if rows.data.weights is None else groups.bincount(rows.data.weights)
    worth = max(rows.worth / effect, effective_size(n_groups, totals))
    note = f"The rows form {n_groups:,} independent groups."
    return replace(rows, worth=worth, n_units=n_groups).noting(note)


def _spaced(rows: Rows, stride: int) -> Rows:
    if stride == 1:
        return rows.noting("Their probes are uncorrelated, so all rows were kept.")
    kept = torch.arange(0, len(rows.data), stride, device=rows.index.device)
    return rows.take(kept).noting(f"One row in {stride} was kept, to make them independent.")


def _within_groups(rows: Rows, generator: Generator, fit: Model | None) -> Rows:
    """Rows far enough apart within each group, if any are, and else one row from each."""
    groups, codes = rows.data.groups, rows.data.codes
    assert groups is not None
    longest = int(len(groups) / (1.5 * (rows.n_units or 1)))
    if fit is not None:
        stride = spacing.residual_stride(fit, codes, longest + 1, generator)
    else:
        stride = found.stride() if (found := dependence.serial_dependence(codes)) else 1
    while stride <= longest:
        if not spacing.groups_matter(fit, codes[::stride], groups[::stride], generator):
            return _spaced(rows, stride)
        stride *= 4
    chosen = rows.take(some_of_each(rows.data, 1, generator))
    if rows.data.weights is not None:
        # The row that is kept stands for its whole group.
        totals = groups.bincount(rows.data.weights)
        chosen = replace(chosen, data=replace(chosen.data, weights=totals))
    return chosen.noting("One row of each group was kept.")
