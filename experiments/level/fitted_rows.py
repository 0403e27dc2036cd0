"""The level of the family test on dependent, incomplete, counted and weighted rows.

python -m experiments.level.fitted_rows
"""

from functools import partial

import torchstein as ts
from experiments.level import given_rows as rows
from experiments.level import sources, study
from experiments.level.family import DRAWS, LATTICE
from experiments.level.given_rows import SMALL, Source
from torchstein.results.types import Result

SPARSE = sources.random_ising(14, 0.1, 0.1, -1.45, degree=4)


def fitted(truth: ts.Model, source: Source, seed: int) -> Result:
    """Fit the true family, and test the fit on its training rows."""
    arguments = source(truth, seed)
    model = ts.fit(type(truth), **arguments, states=truth.states, rng=seed)
    return ts.gof_test(model, **arguments, n_resamples=DRAWS, rng=seed)


CASES: dict[str, tuple[ts.Model, Source]] = {
    **{
        f"sticky chain, τ = {tau}": (SMALL, rows.sticky(n, tau))
        for tau, n in [(2, 2000), (10, 5000), (50, 10_000)]
    },
    "Glauber chain, a sweep a row": (LATTICE, rows.glauber(1000, 1.0)),
    "Glauber chain, 1/2 sweep a row": (LATTICE, rows.glauber(3000, 0.5)),
    "Glauber chain, 1/8 sweep a row": (LATTICE, rows.glauber(5000, 0.125)),
    "40 groups of 25": (SMALL, rows.groups([25] * 40, 0.5)),
    "300 groups of 2": (SMALL, rows.groups([2] * 300, 0.5)),
    "5% missing": (SMALL, rows.missing(500, 0.05)),
    "30% missing": (SMALL, rows.missing(500, 0.3)),
    "counts": (SMALL, rows.counts(1000)),
    "log-normal weights, σ = 1": (SMALL, rows.weights(2000, 1.0)),
    "importance weights": (SMALL, rows.importance(1000, rows.warmer(SMALL))),
    "100 groups of 2 to 2,000": (SMALL, rows.groups(rows.UNEVEN, 0.5)),
    "40 groups of 25, 14 sparse sites": (SPARSE, rows.groups([25] * 40, 0.5)),
    "sticky chain, τ = 10, Potts": (sources.random_potts(5, 3), rows.sticky(2000, 10)),
    "40 groups of 25, Ordinal": (rows.ORDINAL, rows.groups([25] * 40, 0.5)),
    **{
        f"groups of 4 equal rows, {values} values a parameter": (SMALL, rows.groups([4] * n, 1.0))
        for values, n in [(4, 22), (10, 55), (30, 165), (100, 550)]
    },
    **rows.LONG_MEMORY,
}


def chosen_graph(seed: int) -> Result:
    """The graph that EBIC chose, on the rows that chose it. It seldom lacks a true edge."""
    truth = ts.Ising.lattice((3, 3), coupling=0.25, periodic=False)
    table = sources.independent(truth, 1000, seed)
    return ts.gof_test(
        ts.fit(ts.Ising, table, l1="ebic"), table, refit="graph", n_resamples=DRAWS, rng=seed
    )


if __name__ == "__main__":
    settings = {name: partial(fitted, *case) for name, case in CASES.items()}
    settings["the graph that EBIC chose"] = partial(chosen_graph)
    study.run("fitted-rows", __doc__, settings, trials=400)
