"""The M2 test of a 2PL model (Maydeu-Olivares and Joe, 2005), in NumPy and from R's mirt."""

import subprocess
from itertools import combinations

import numpy as np
from scipy import special, stats

import torchstein as ts

MIRT = """
rows <- read.table(file("stdin"))
fit <- mirt::mirt(rows, 1, verbose = FALSE, TOL = 1e-6, technical = list(NCYCLES = 5000))
cat(mirt::M2(fit, calcNull = FALSE)$M2)
"""


def m2(model: ts.LatentTrait, rows: np.ndarray) -> tuple[float, float]:
    """The statistic and its p-value, from the means of 0/1 items and of their pairs' products."""
    d, nodes = model.n_sites, model.nodes.double().numpy()
    slopes, intercepts = (v.detach().double().numpy() for v in (model.slopes, model.intercepts))
    weights = special.softmax(-(nodes**2) / 2)
    logs = special.log_expit(np.outer(slopes, nodes) + intercepts)
    sets = [*combinations(range(d), 1), *combinations(range(d), 2)]
    members = np.array([np.isin(range(d), sites) for sites in sets])
    given = np.exp(members @ logs) * weights
    expected = given.sum(1)
    covariance = np.exp((members[:, None] | members) @ logs) @ weights - np.outer(*[expected] * 2)
    misses = -np.expm1(logs).T
    jacobian = np.hstack([members * (given * nodes**power @ misses) for power in (0, 1)])
    observed = (rows @ members.T == members.sum(1)).mean(0)
    # Whitened, M2 is what is left of the errors after a regression on the parameters' effects.
    root = np.linalg.cholesky(covariance)
    errors, effects = (np.linalg.solve(root, part) for part in (observed - expected, jacobian))
    left = errors - effects @ np.linalg.lstsq(effects, errors, rcond=None)[0]
    statistic = len(rows) * left @ left
    return statistic, stats.chi2.sf(statistic, len(sets) - 2 * d)


def mirt_m2(rscript: str, rows: np.ndarray) -> float:
    """mirt's statistic, at its own fit."""
    table = "\n".join(" ".join(map(str, row)) for row in rows.astype(int)) + "\n"
    run = subprocess.run(
        [rscript, "-e", MIRT], input=table, text=True, capture_output=True, check=True
    )
    return float(run.stdout)
