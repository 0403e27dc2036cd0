"""The level for a given model on dependent, incomplete, counted and weighted rows.

python -m experiments.level.given_rows
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import torchstein as ts
from experiments.level import sources, study
from experiments.level.family import POTTS, SPARSE
from torchstein.results.types import Result

#: From a true model and a seed to the arguments of ``gof_test``.
Source = Callable[[Any, int], dict[str, Any]]

LATTICE = ts.Ising.lattice((6, 6), coupling=0.2)
SMALL = sources.random_ising(10, 0.1, 0.2, -0.1, degree=4)
COLD = ts.Ising(0.22 * (1 - torch.eye(9)), torch.full((9,), 0.02))
RARE = ts.Independent(torch.full((6,), -1.6))
ORDINAL = sources.random_ordinal(5, 4)
UNEVEN = (2000 / torch.arange(1, 101) ** 1.5).ceil().long()


def warmer(model: ts.Ising) -> ts.Ising:
    """A proposal for importance sampling."""
    return ts.Ising(0.6 * model.couplings.detach(), 0.6 * model.fields.detach())


def sticky(n_rows: int, tau: float, missing: float = 0) -> Source:
    """Rows of a sticky chain."""
    return lambda model, seed: {
        "data": sources.holed(sources.sticky(model, n_rows, tau, seed), missing, seed)
    }


def glauber(n_rows: int, share: float) -> Source:
    """Rows of a Glauber chain."""
    return lambda model, seed: {"data": sources.glauber(model, n_rows, share, seed)}


def drift(n_rows: int, tau: float, *, by_pairs: bool = False) -> Source:
    """Rows that follow a hidden state, which drifts."""
    return lambda model, seed: {
        "data": sources.driven(model, sources.drifting(n_rows, tau, seed), seed, by_pairs=by_pairs)
    }


def waves(n_rows: int, n_waves: int) -> Source:
    """Rows that follow a hidden state, which is new in each wave of a survey."""
    return lambda model, seed: {
        "data": sources.driven(model, sources.waves(n_rows, n_waves, seed), seed)
    }


def switching(model: ts.Model, seed: int) -> dict[str, Any]:
    """Rows that change their mode about nine times."""
    return {"data": sources.switching(model, 3000, 9, seed)}


def in_order(model: ts.Model, seed: int) -> dict[str, Any]:
    """Independent rows, sorted by a column that is not among them."""
    return {"data": sources.sorted_by_absent(sources.independent(model, 1000, seed), seed)}


def groups(sizes: Any, shared: float) -> Source:
    """Rows in groups."""
    return lambda model, seed: sources.grouped(model, torch.as_tensor(sizes), shared, seed)


def missing(n_rows: int, share: float, *, at_random: bool = False) -> Source:
    """Independent rows with holes."""

    def source(model: ts.Model, seed: int) -> dict[str, Any]:
        rows = sources.independent(model, n_rows, seed)
        return {"data": sources.holed(rows, share, seed, at_random=at_random)}

    return source


def counts(n_rows: int) -> Source:
    """Independent rows as a table of counts."""
    return lambda model, seed: sources.tabulated(sources.independent(model, n_rows, seed))


def weights(n_rows: int, spread: float) -> Source:
    """Independent rows with survey weights."""
    return lambda model, seed: sources.surveyed(
        sources.independent(model, n_rows, seed), spread, seed
    )


def importance(n_rows: int, proposal: ts.Model) -> Source:
    """Rows of another model with importance weights."""
    return lambda model, seed: sources.reweighted(model, proposal, n_rows, seed)


def given(model: ts.Model, source: Source, seed: int) -> Result:
    """One default test of the true model."""
    return ts.gof_test(model, **source(model, seed), n_resamples=199, rng=seed)


#: Only the upper limit of the level applies to these.
LONG_MEMORY: dict[str, tuple[ts.Model, Source]] = {
    "a hidden state that drifts, τ = 300": (SMALL, drift(3000, 300)),
    "the same, moving only the pairs": (SMALL, drift(3000, 300, by_pairs=True)),
    "two modes, about 9 switches": (COLD, switching),
    "6 survey waves": (SMALL, waves(3000, 6)),
    "sorted by an absent column": (SMALL, in_order),
}

CASES: dict[str, tuple[ts.Model, Source]] = {
    "sticky chain, τ = 2, 300 rows": (LATTICE, sticky(300, 2)),
    **{f"sticky chain, τ = {tau}, 5,000 rows": (LATTICE, sticky(5000, tau)) for tau in (2, 10, 50)},
    "Glauber chain, a sweep a row": (LATTICE, glauber(1000, 1.0)),
    "Glauber chain, 1/2 sweep a row": (LATTICE, glauber(3000, 0.5)),
    "Glauber chain, 1/8 sweep a row": (LATTICE, glauber(5000, 0.125)),
    "sticky chain, τ = 10, 2.8% ones": (SPARSE, sticky(2000, 10)),
    "sticky chain, τ = 10, Potts": (POTTS, sticky(2000, 10)),
    "sticky chain, τ = 10, 30% missing": (SMALL, sticky(2000, 10, 0.3)),
    "12 groups of 50": (LATTICE, groups([50] * 12, 0.5)),
    "40 groups of 25": (LATTICE, groups([25] * 40, 0.5)),
    "300 groups of 2": (LATTICE, groups([2] * 300, 0.5)),
    "100 groups of 2 to 2,000": (SMALL, groups(UNEVEN, 0.5)),
    "15 groups of 4, 2.8% ones": (SPARSE, groups([4] * 15, 0.5)),
    "40 groups of 25, 2.8% ones": (SPARSE, groups([25] * 40, 0.5)),
    "5% missing": (SMALL, missing(500, 0.05)),
    "30% missing": (SMALL, missing(500, 0.3)),
    "30% missing, by the first site's value": (SMALL, missing(500, 0.3, at_random=True)),
    "counts": (SMALL, counts(1000)),
    "log-normal weights, σ = 1": (LATTICE, weights(1000, 1.0)),
    "log-normal weights, σ = 1, 2.8% ones": (SPARSE, weights(500, 1.0)),
    "importance weights": (LATTICE, importance(1000, warmer(LATTICE))),
    "20 groups that each repeat a sparse row": (RARE, groups([50] * 20, 1.0)),
    "40 groups of 25, Ordinal": (ORDINAL, groups([25] * 40, 0.5)),
    **LONG_MEMORY,
}

if __name__ == "__main__":
    settings = {name: partial(given, *case) for name, case in CASES.items()}
    study.run("given-rows", __doc__, settings, trials=1000)
