"""Do the intervals for sizes cover the truth, which enumeration gives?

python -m experiments.sizes [--trials N] [--only NAME ...]
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations

import numpy as np
import torch

import torchstein as ts
from experiments.gallery.common import print_table

KINDS = {"site": 1, "pair": 2, "triple": 3, "interaction": 4}


def base(n_sites: int) -> ts.Ising:
    """A ladder of sites with unequal fields."""
    ladder = ts.Ising.lattice((2, n_sites // 2), coupling=0.2, periodic=False)
    return ts.Ising(ladder.couplings.detach().clone(), torch.linspace(-0.3, 0.3, n_sites))


def planted(model: ts.Model, terms: dict[tuple[int, ...], float]) -> ts.Model:
    """The model plus products of spins, whose sizes are given as the findings give them."""
    centres = torch.full((model.n_sites, 2), 0.5)
    return ts.Tilted(model, list(terms), list(terms.values()), centres=centres)


def draw(truth: ts.Model, n_rows: int, seed: int, group: int = 1) -> tuple[np.ndarray, dict]:
    """Exact draws. Within a group, each row repeats the first with a chance of one half."""
    random = np.random.default_rng(seed)
    chances = ts.exact.probabilities(truth).numpy()
    picks = random.choice(len(chances), (n_rows // group, group), p=chances)
    picks = np.where(random.random(picks.shape) < 0.5, picks[:, :1], picks).ravel()
    marks = {"groups": np.arange(len(picks)) // group} if group > 1 else {"independent": True}
    return 2 * ts.exact.states(truth).numpy()[picks] - 1, marks


def largest_errors(model: ts.Model, truth: ts.Model) -> dict[str, float]:
    """Each kind's largest standardised error, and the KL divergence."""
    codes = ts.exact.states(model)
    own, true = (ts.exact.probabilities(one).numpy() for one in (model, truth))
    centred = (codes.numpy() - own @ codes.numpy()).T
    features = {
        kind: centred[list(combinations(range(model.n_sites), order)),].prod(1)
        for kind, order in KINDS.items()
    }
    features["scale"] = np.log(own)[None]
    levels = codes.sum(1).numpy() == np.arange(model.n_sites + 1)[:, None]
    common = levels[levels @ own > 0.02]
    features["population"] = np.vstack([centred.sum(0), centred.sum(0) ** 2, common])
    errors = {"KL": true @ np.log(true / own)}
    for kind, values in features.items():
        spread = np.sqrt(values**2 @ own - (values @ own) ** 2)
        errors[kind] = np.abs(values @ (true - own) / spread).max()
    return errors


def coverage(
    n_trials: int, *, fitted: bool, group: int, n_sites: int = 10, n_rows: int = 3000
) -> dict[str, list[float]]:
    """For each interval, whether it covered in each trial that gave it, and some measures."""
    model, last = base(n_sites), n_sites - 1
    # One term of each setting is found in only some trials, which is where selection matters.
    terms = {(0, 2, last): 1.2, (1, 3, 4): 0.7} if fitted else {(2,): 0.3, (0, last): 0.35}
    truth, found = planted(model, terms), defaultdict(list)
    errors = largest_errors(model, truth)
    # A fit's own rows cannot show its estimation error, but only what the whole family lacks.
    every, chances = 2 * ts.exact.states(truth) - 1, ts.exact.probabilities(truth)
    best = ts.fit(ts.Ising, every, weights=chances, method="exact", l2=0) if fitted else model
    lacking = largest_errors(best, truth)["KL"]
    for seed in range(n_trials):
        rows, marks = draw(truth, n_rows, seed, group)
        if fitted:
            model = ts.fit(ts.Ising, rows, **marks)
            errors = largest_errors(model, truth)
        result = ts.gof_test(model, rows, rng=seed, n_resamples=199, **marks)
        for kind, (low, high) in result.error_bounds.items():
            found[kind].append(low <= errors[kind] <= high)
        found["excess"].append(result.excess_loss[1] <= errors["KL"])
        found["excess ÷ KL"].append(result.excess_loss[0] / errors["KL"])
        found["excess ÷ least KL"].append(result.excess_loss[0] / lacking)
        found["pair width"].append(np.ptp(result.error_bounds["pair"]))
        for finding in result.findings:
            if finding.interval and finding.sites:
                low, high = finding.interval
                which = list(terms).index(finding.sites) + 1 if finding.sites in terms else "other"
                found[f"term {which}"].append(low <= terms.get(finding.sites, 0) <= high)
    return found


def closeness(n_trials: int, n_rows: int, size: float, tolerance: float | None = None) -> Iterator:
    """``close`` with one pair wrong. By default the tolerance lies just below the true error."""
    model = base(10)
    truth = planted(model, {(0, 9): size})
    tolerance = tolerance or 0.999 * largest_errors(model, truth)["pair"]
    for seed in range(n_trials):
        rows, marks = draw(truth, n_rows, seed)
        yield ts.gof_test(model, rows, tolerance=tolerance, n_resamples=19, rng=seed, **marks).close


def main() -> None:
    settings = {
        "given": {"fitted": False, "group": 1},
        "given-groups": {"fitted": False, "group": 10},
        "fitted": {"fitted": True, "group": 1},
        "fitted-groups": {"fitted": True, "group": 10},
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--only", nargs="+", default=[*settings, "close"])
    options = parser.parse_args()
    for name in (name for name in settings if name in options.only):
        found = coverage(options.trials, **settings[name])
        print_table(
            [
                {name: key, "mean": np.mean(own), "most": float(max(own)), "trials": len(own)}
                for key, own in found.items()
            ]
        )
    if "close" in options.only:
        print("Close, just beyond the tolerance:", sum(closeness(options.trials, 5000, 0.45)))
        print("Close, a true model:", sum(closeness(options.trials, 20_000, 0.0, 0.1)))


if __name__ == "__main__":
    main()
