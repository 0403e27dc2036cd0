"""The latent models' level, their power beside the M2 test, and their speed.

python -m experiments.latent level|power|speed
python -m experiments.latent mirt --rscript PATH    # checks the NumPy M2 against R's mirt
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np
from scipy import special

import torchstein as ts
from experiments.gallery.common import print_table
from experiments.m2 import m2, mirt_m2
from experiments.power.search import EXPONENTS, GRID, quantiles

N_ITEMS = 10
SLOPES = np.linspace(1, 2, N_ITEMS)
INTERCEPTS = np.linspace(-1.5, 1.5, N_ITEMS)[[3, 8, 0, 5, 9, 2, 6, 1, 7, 4]]
PATTERNS = np.array(list(product((0, 1), repeat=N_ITEMS)))

#: Each true model, the options of its fit, its rows, and the share of values that are missing.
NULLS = {
    "2PL, 8 items, 500 rows": (ts.LatentTrait(SLOPES[:8], INTERCEPTS[:8]), {}, 500, 0),
    "graded, 5 items of 5 states, 300 rows, 10% missing": (
        ts.LatentTrait(1.5 * SLOPES[::2], INTERCEPTS[::2, None] / 2 + [3, 0.5, -1, -3]),
        {},
        300,
        0.1,
    ),
    "2 classes, 6 items, 300 rows": (
        ts.LatentClass([0.65, 0.35], special.expit(INTERCEPTS[:6] / 2 + [[-1.2], [1.2]])),
        {"n_classes": 2},
        300,
        0,
    ),
}


def law(drive: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
    """The chance of each pattern, given the items' drives by two independent normal traits."""
    nodes = np.linspace(-5, 5, 41)
    first, second = (grid.reshape(-1, 1) for grid in np.meshgrid(nodes, nodes))
    logits = drive(first, second) + INTERCEPTS
    joint = logits @ PATTERNS.T + special.log_expit(-logits).sum(1, keepdims=True)
    return special.softmax(joint - (first**2 + second**2) / 2).sum(0)


def alternatives() -> dict[str, np.ndarray]:
    items, spins = np.arange(N_ITEMS), 2 * PATTERNS - 1
    triple = law(lambda a, _: SLOPES * a) * np.exp(0.25 * spins[:, [0, 3, 6]].prod(1))
    return {
        "local dependence": law(lambda a, b: SLOPES * a + 1.2 * np.isin(items, (2, 7)) * b),
        "second trait": law(lambda a, b: SLOPES * np.where(items % 2, a, 0.7 * a + 0.51**0.5 * b)),
        "three-way term": triple / triple.sum(),
    }


def draw(chances: np.ndarray, n_rows: int, seed: int) -> np.ndarray:
    return PATTERNS[np.random.default_rng(seed).choice(len(PATTERNS), n_rows, p=chances)]


def by_m2(rows: np.ndarray, _: int) -> float:
    return m2(ts.fit(ts.LatentTrait, rows), rows)[1]


def by_family_test(rows: np.ndarray, seed: int, n_resamples: int) -> float:
    model = ts.fit(ts.LatentTrait, rows)
    return ts.gof_test(model, rows, n_resamples=n_resamples, independent=True, rng=seed).pvalue


def rows_needed(chances: np.ndarray, test: Callable[..., float], trials: int) -> np.ndarray:
    """The rows for 80% power and their 90% interval, under the power study's curves."""
    posterior, n_rows, rise = np.zeros((len(EXPONENTS), len(GRID))), 500, special.ndtri([0.05, 0.8])
    for seed in range(trials):
        rejected = test(draw(chances, n_rows, seed), seed) <= 0.05
        power = 0.998 * special.ndtr(rise[0] + np.ptp(rise) * (n_rows / GRID) ** EXPONENTS)
        posterior += np.log(power if rejected else 1 - power)
        needed = quantiles(posterior, [0.5, 0.05, 0.95])
        n_rows = int(np.clip(needed[0], n_rows / 1.5, n_rows * 1.5))
    return needed


def power(options: argparse.Namespace) -> None:
    table = []
    for name, chances in alternatives().items():
        ours = partial(by_family_test, n_resamples=options.n_resamples or 99)
        needed = {
            "M2": rows_needed(chances, by_m2, 300),
            "gof_test": rows_needed(chances, ours, options.trials or 100),
        }
        cells = {key: "{:,.0f} ({:,.0f} to {:,.0f})".format(*n) for key, n in needed.items()}
        table.append({"error": name, **cells, "ratio": needed["gof_test"][0] / needed["M2"][0]})
    print_table(table)


def level(options: argparse.Namespace) -> None:
    table = []
    for name, (truth, how, n_rows, missing) in NULLS.items():
        pvalues = []
        for seed in range(options.trials or 400):
            rows = ts.exact.sample(truth, n_rows, rng=seed).numpy()
            rows[np.random.default_rng(seed).random(rows.shape) < missing] = np.nan
            fitted = ts.fit(type(truth), rows, states=truth.states, rng=seed, **how)
            test = partial(ts.gof_test, n_resamples=options.n_resamples or 39, rng=seed)
            pvalues.append([test(model, rows).pvalue for model in (truth, fitted)])
        given, family = (f"{rate:.1%}" for rate in (np.array(pvalues) <= 0.05).mean(0))
        table.append({"true model": name, "given": given, "fitted": family})
    print_table(table)


def speed(_: argparse.Namespace) -> None:
    rows = ts.sample(ts.LatentTrait(np.tile(SLOPES, 3), np.repeat(INTERCEPTS, 3)), 1000, rng=0)
    copied = rows.clone()
    copied[::3, 0] = copied[::3, 1]
    by_family_test(copied[:200], 0, 19)  # Loads the compiled loops.
    for name, table in {"true": rows, "false": copied}.items():
        start = time.process_time()
        pvalue = ts.gof_test(ts.fit(ts.LatentTrait, table), table, rng=0).pvalue
        print(f"{name} family: p = {pvalue:.3g} in {time.process_time() - start:.1f} CPU seconds")


def mirt(options: argparse.Namespace) -> None:
    table = []
    for name, chances in alternatives().items():
        rows = draw(chances, 1000, 0)
        here, there = m2(ts.fit(ts.LatentTrait, rows), rows)[0], mirt_m2(options.rscript, rows)
        table.append({"error": name, "NumPy": f"{here:.2f}", "mirt": f"{there:.2f}"})
    print_table(table)


def main() -> None:
    studies = {study.__name__: study for study in (level, power, speed, mirt)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("--trials", type=int, help="trials of each setting")
    parser.add_argument("--n-resamples", type=int, help="bootstrap draws in each test")
    parser.add_argument("--rscript", default="Rscript", help="an R that has mirt")
    options = parser.parse_args()
    studies[options.study](options)


if __name__ == "__main__":
    main()
