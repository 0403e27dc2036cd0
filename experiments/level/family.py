"""The level of the family test on independent rows: python -m experiments.level.family."""

from functools import partial
from typing import Any

import torchstein as ts
from experiments.level import sources, study
from torchstein.results.types import Result

DRAWS = 39

SYMPTOMS = sources.random_ising(18, 0.13, 0.1, -0.1, degree=8)
WIDE = sources.random_ising(40, 0.0, 0.25, 0.0, degree=6)
SPARSE = sources.random_ising(40, 0.1, 0.1, -1.45, degree=4)
POTTS = sources.random_potts(8, 3)
LATTICE = ts.Ising.lattice((4, 4), coupling=0.25)


def fitted(truth: ts.Model, n_rows: int, seed: int, **options: Any) -> Result:
    """Fit the true family, and test the fit on its training rows."""
    rows = sources.independent(truth, n_rows, seed)
    model = ts.fit(type(truth), rows, states=truth.states, rng=seed, **options)
    return ts.gof_test(model, rows, n_resamples=DRAWS, rng=seed)


def imported(seed: int) -> Result:
    """A lasso fit that arrives as IsingFit's matrices."""
    rows = sources.independent(SYMPTOMS, 355, seed)
    lasso = ts.fit(ts.Ising, rows, l1=0.11, rng=seed).requires_grad_(False)
    couplings, thresholds = 4 * lasso.couplings, 2 * (lasso.fields - lasso.couplings.sum(1))
    model = ts.convert.from_isingfit(couplings, thresholds)
    return ts.gof_test(model, rows, refit=True, n_resamples=DRAWS, rng=seed)


def discrepancy(refit: bool, seed: int) -> Result:
    """``statistic=`` a discrepancy module."""
    rows, module = sources.independent(LATTICE, 100, seed), ts.GlauberSteinDiscrepancy(LATTICE)
    return ts.gof_test(LATTICE, rows, statistic=module, refit=refit, n_resamples=DRAWS, rng=seed)


SETTINGS = {
    "Ising, 18 sites, 355 rows": partial(fitted, SYMPTOMS, 355),
    "the same, after a lasso": partial(fitted, SYMPTOMS, 355, l1=0.11),
    "the same, an imported lasso fit": imported,
    "Ising, 40 sites, 500 rows": partial(fitted, WIDE, 500),
    "Ising, 40 sites, 500 rows, 2.8% ones": partial(fitted, SPARSE, 500),
    "Ising on a given graph, 16 sites, 300 rows": partial(
        fitted, LATTICE, 300, graph=LATTICE.couplings != 0
    ),
    "Ising, 16 sites, 35 rows": partial(fitted, LATTICE, 35),
    "Potts, 8 sites of 3 states, 500 rows": partial(fitted, POTTS, 500),
    "discrepancy module, given model, 100 rows": partial(discrepancy, False),
    "discrepancy module, family, 100 rows": partial(discrepancy, True),
}

if __name__ == "__main__":
    study.run("family", __doc__, SETTINGS, trials=300)
