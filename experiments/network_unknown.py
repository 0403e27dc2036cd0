"""Coverage of an ERGM's 95% intervals, and the level of its tests, when some ties are unknown.

python -m experiments.network_unknown
"""

import argparse
import warnings

import numpy as np

import torchstein as ts
from experiments.network_level import report
from torchstein._support.progress import progress

CLUBS = {"club": list("ab") * 15}
TRUTH = ts.ERGM(
    30,
    {"edges": -3.0, "gwesp(0.5)": 0.5, "nodematch(club)": 0.8},
    attributes=CLUBS,
)


def graphs(n_graphs: int, share: float) -> np.ndarray:
    """Graphs of the true model, in which each dyad is unknown with this chance."""
    whole = ts.sample(TRUTH, n_graphs, rng=0).numpy()
    unknown = np.triu(np.random.default_rng(0).random(whole.shape) < share, 1)
    return np.where(unknown | unknown.swapaxes(1, 2), np.nan, whole)


def coverage(trials: int, share: float) -> None:
    covered = []
    for k, graph in enumerate(progress(graphs(trials, share), "Fitting")):
        with warnings.catch_warnings(action="ignore"):
            model = ts.fit(ts.ERGM, graph, terms=TRUTH.terms.names, attributes=CLUBS, rng=k)
        if errors := model.recipe.report.get("standard_errors"):
            misses = (model.theta - TRUTH.theta).abs().tolist()
            covered.append(np.array(misses) < 1.96 * np.array(list(errors.values())))
    rates = ", ".join(f"{rate:.1%}" for rate in np.mean(covered, 0))
    print(f"{share:.0%} unknown: {trials - len(covered)} of {trials} degenerate, cover {rates}")


def level(trials: int, share: float, *, refit: bool) -> None:
    pvalues = [
        ts.gof_test(TRUTH, graph, refit=refit, n_resamples=39, rng=k).pvalue
        for k, graph in enumerate(progress(graphs(trials, share), "Testing"))
    ]
    report(f"{share:.0%} unknown, {'fitted' if refit else 'given'}", pvalues)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--unknown", type=float, nargs="+", default=[0.5])
    parser.add_argument("--fits", type=int, default=200, help="trials of the intervals")
    parser.add_argument("--given", type=int, default=1000, help="trials of a given model")
    parser.add_argument("--fitted", type=int, default=200, help="trials of a fitted model")
    trials = parser.parse_args()
    for share in trials.unknown:
        if trials.fits:
            coverage(trials.fits, share)
        for count, refit in ((trials.given, False), (trials.fitted, True)):
            if count:
                level(count, share, refit=refit)


if __name__ == "__main__":
    main()
