"""The level of the family test on dependent, incomplete, counted and weighted rows.

python -m experiments.level.fitted_rows
"""

from functools import partial

import torchstein as ts
from experiments.level import given_rows as rows
from experiments.level import study
from experiments.level.family import DRAWS, LATTICE
from experiments.level.given_rows import SMALL, Source
from torchstein.results.types import Result


def fitted(truth: ts.Model, source: Source, seed: int) -> Result:
    """Fit the true family, and test the fit on its training rows."""
    arguments = source(truth, seed)
    model = ts.fit(ts.Ising, **arguments, rng=seed)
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
}

if __name__ == "__main__":
    settings = {name: partial(fitted, *case) for name, case in CASES.items()}
    study.run("fitted-rows", __doc__, settings, trials=300)
