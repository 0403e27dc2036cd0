"""How often one graph from a true network model is rejected, as given and after a fit.

python -m experiments.network_level
"""

import argparse

import numpy as np

import torchstein as ts
from torchstein._support.progress import progress

CLUBS = {"club": list("ab") * 10}
MODELS = {
    "6 nodes, gwesp": ts.ERGM(6, {"edges": -1.0, "gwesp(0.5)": 0.5}),
    "20 nodes, triangles": ts.ERGM(20, {"edges": -2.0, "triangles": 0.01}),
    "20 nodes, gwesp and nodematch": ts.ERGM(
        20, {"edges": -3.0, "gwesp(0.5)": 0.6, "nodematch(club)": 0.8}, attributes=CLUBS
    ),
}


def report(name: str, pvalues: list[float]) -> None:
    rates = ", ".join(f"{np.mean(np.array(pvalues) <= a):.1%} at {a}" for a in (0.05, 0.2, 0.5))
    print(f"{name}, {len(pvalues):,} trials: {rates}", flush=True)


def study(name: str, trials: int, *, refit: bool, n_resamples: int) -> None:
    model = MODELS[name]
    draw = ts.exact.sample if ts.exact.can_enumerate(model) else ts.sample
    pvalues = [
        ts.gof_test(model, graph, refit=refit, n_resamples=n_resamples, rng=k).pvalue
        for k, graph in enumerate(progress(draw(model, trials, rng=0), name))
    ]
    report(f"{'fitted' if refit else 'given'}, {name}", pvalues)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--given", type=int, default=1000, help="trials of a given model")
    parser.add_argument("--fitted", type=int, default=300, help="trials of a fitted model")
    trials = parser.parse_args()
    for name in MODELS if trials.given else ():
        study(name, trials.given, refit=False, n_resamples=199)
    for name in list(MODELS)[1:] if trials.fitted else ():
        study(name, trials.fitted, refit=True, n_resamples=39)


if __name__ == "__main__":
    main()
