"""Level, power and speed with covariates, lags, tied parameters and a temperature.

python -m experiments.covariates {level,power,speed,temperature} [--trials N] [--only NAME]
"""

import argparse
import time
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from scipy.stats import norm

import torchstein as ts
from experiments.gallery.common import p_text, print_table

D, SIDE = 8, 30
_random = np.random.default_rng(0)
_upper = np.triu(_random.normal(0, 0.25, (D, D)) * (_random.random((D, D)) < 0.4), 1)
BASE = ts.Ising(_upper + _upper.T, _random.normal(-0.2, 0.2, D)).float()
SLOPES = torch.tensor(_random.normal(0, 0.3, (3, D))).float()
PAST = torch.tensor(np.eye(D) + _random.normal(0, 0.3, (D, D))).float()
STATES = ts.exact.states(BASE).float()
DENSITY = BASE.log_density(STATES.long()).detach()
GRID = ts.Ising.lattice((SIDE, SIDE), 0.25, periodic=False, field=-0.1)
GRAPH = GRID.couplings.detach() != 0


def covariates(n: int, random: np.random.Generator) -> pd.DataFrame:
    """A skewed number, a rare state and a normal number, whose causes correlate by 0.5."""
    a, b, c = (random.normal(size=(3, n)) + random.normal(size=n)) / 2**0.5
    return pd.DataFrame({"dose": np.exp(0.7 * a) - 1.28, "ill": (b > 1) - 0.16, "age": c})


def picked(logits: torch.Tensor, random: np.random.Generator) -> np.ndarray:
    """A row for each of (rows, states) logits, by enumeration."""
    below = logits.softmax(-1).cumsum(-1).numpy() < random.random((len(logits), 1))
    return STATES.numpy()[below.sum(1).clip(max=len(STATES) - 1)]


def with_covariates(n: int, random: np.random.Generator, term: str = "", size: float = 0):
    z = covariates(n, random)
    values = torch.tensor(z.to_numpy()).float()
    logits = DENSITY + values @ SLOPES @ STATES.T
    if term == "site":
        logits += size * values[:, :1] * STATES[:, 2]
    if term == "pair":
        logits += size * values[:, 2:] * (STATES[:, 1] - 0.5) * (STATES[:, 4] - 0.5)
    return picked(logits, random), z


def with_history(n: int, random: np.random.Generator, size: float = 0) -> np.ndarray:
    """``size`` is the log odds that site 5 adds to site 2, two rows later."""
    logits = DENSITY + (STATES - 0.5) @ PAST @ STATES.T
    tables = [
        (logits + size * (k - 0.5) * STATES[:, 2]).softmax(1).cumsum(1).numpy() for k in (0, 1)
    ]
    states, path = STATES.numpy(), [0, 0]
    for chance in random.random(n + 50):
        table = tables[int(states[path[-2], 5])][path[-1]]
        path.append(min(int(table.searchsorted(chance)), len(states) - 1))
    return states[path[-n:]]


GIVEN = ts.Conditional(BASE, lambda z: z @ SLOPES)
KINETIC = ts.Conditional(BASE, lambda past: (past - 0.5) @ PAST, lags=1)


def one_map(random: np.random.Generator, slope: float = 0.3) -> tuple[torch.Tensor, np.ndarray]:
    height = random.gamma(4, size=SIDE**2) / 2 - 2
    truth = ts.Ising(GRID.weights, GRID.fields + slope * torch.tensor(height), edges=GRID.edges)
    return ts.sample(truth, 1, sweeps=100, rng=int(random.integers(2**31))), height


def _test(setting: str, seed: int) -> ts.Result:
    random, words = np.random.default_rng(seed), setting.replace(",", "").split()
    options: dict = {"rng": seed, "n_resamples": 199}
    if "map" in words:
        x, height = one_map(random)
        model = ts.fit(ts.Ising, x, graph=GRAPH, tied=True, covariates=height)
        return ts.gof_test(model, x, rng=seed, n_resamples=19)
    n = int(words[words.index("rows") - 1])
    if "lag" in words:
        x, z, model, fitting = with_history(n, random), None, KINETIC, {"lags": 1}
    else:
        x, z = with_covariates(n, random)
        model, fitting = GIVEN, {"covariates": z}
    if "missing" in words:
        x[random.random(x.shape) < 0.1] = np.nan
    if "weighted" in words:
        options["weights"] = random.gamma(3, size=n)
    if "twins" in words:
        twice = np.arange(n).repeat(2)
        x, z, options["groups"] = x[twice], z.iloc[twice], twice // 5 // 2
        fitting = {"covariates": z}
    if "family" in words:
        model = ts.fit(ts.Ising, x, rng=seed, **fitting)
        options["n_resamples"] = 19 if n < 500 and "twins" not in words else 199
    return ts.gof_test(model, x, covariates=z, **options)


LEVELS = (
    "given, 300 rows",
    "given, 300 rows, 10% missing",
    "given, 600 rows, weighted",
    "given, 1 lag, 300 rows",
    "family, 300 rows",
    "family, 1 lag, 300 rows",
    "family, 400 rows as twins in groups",
    "family, 900 rows",
    "family, one map",
)


def level(trials: int, only: str) -> None:
    rows = []
    for setting in (name for name in LEVELS if only in name):
        results = [_test(setting, seed) for seed in range(trials)]
        rate = np.mean([result.pvalue <= 0.05 for result in results])
        routes = "/".join(sorted({result.route for result in results}))
        rows.append(
            {"Setting": setting, "Route": routes, "Trials": trials, "Rejected": f"{rate:.1%}"}
        )
        print(rows[-1], flush=True)
    print_table(rows)


def score_tests(
    x: np.ndarray, chances: np.ndarray | None, known: np.ndarray, tested: Callable
) -> np.ndarray:
    """Each site's logistic scores for the terms ``tested``. Without ``chances``, it is fitted."""
    scores = []
    for site in range(D):
        others = np.delete(x, site, 1)
        design, extra = np.c_[np.ones(len(x)), others, known], tested(others - others.mean(0))
        if chances is None:
            slopes = np.zeros(design.shape[1])
            for _ in range(7):
                p = 1 / (1 + np.exp(-design @ slopes))
                gram = design.T @ (design * (p * (1 - p))[:, None])
                slopes += np.linalg.solve(gram, design.T @ (x[:, site] - p))
            extra = extra - design @ np.linalg.solve(
                gram, design.T @ (extra * (p * (1 - p))[:, None])
            )
            p = 1 / (1 + np.exp(-design @ slopes))
        else:
            p = chances[:, site]
        scores += list((x[:, site] - p) @ extra / np.sqrt(p * (1 - p) @ extra**2))
    return np.array(scores)


def holm(*scores: np.ndarray) -> bool:
    """Whether Holm's procedure rejects any of these normal scores."""
    every = np.concatenate(scores)
    return 2 * norm.sf(np.abs(every).max()) * len(every) <= 0.05


#: For each planted term: its size, the rows, and the finding that names it.
PLANTED = {
    "site": (0.4, 600, (("dose",), (2,))),
    "pair": (0.9, 600, (("age",), (1, 4))),
    "lag": (0.8, 600, (("5 at lag 2",), (2,))),
}


def _planted(term: str, family: bool, seed: int) -> tuple[bool, bool, bool, bool]:
    """Whether we reject and name the term first, and whether the peer rejects, told or not."""
    random, (size, n, place) = np.random.default_rng(seed), PLANTED[term]
    if term == "lag":
        x, z = with_history(n, random, size), None
        model = ts.fit(ts.Ising, x, lags=1) if family else KINETIC
        lagged = np.hstack([x[4 - lag : -lag] for lag in range(1, 5)]) - 0.5
        own, known = x[4:], lagged[:, :D]
        chances = None if family else KINETIC.prob_one(x)[4:].detach().numpy()
        kinds = {"lag": lambda _: lagged[:, D * family :]}
    else:
        x, z = with_covariates(n, random, term, size)
        # A family absorbs the covariates that it is given, so it is not given the planted one.
        used = z.drop(columns="dose") if term == "site" else z
        if family and term == "site":
            values = torch.tensor(z.to_numpy()).float()
            logits = DENSITY + values[:, 1:] @ SLOPES[1:] @ STATES.T
            x = picked(logits + size * values[:, :1] * STATES[:, 2], random)
        model = ts.fit(ts.Ising, x, covariates=used) if family else GIVEN
        own, known, lines = x, used.to_numpy(), z.to_numpy()
        chances = None if family else GIVEN.prob_one(x, z).detach().numpy()
        kinds = {
            "site": lambda _: z.drop(columns=used.columns if family else []).to_numpy(),
            "curve": lambda _: z[["dose", "age"]].to_numpy() ** 2,
            "pair": lambda others: (lines[:, :, None] * others[:, None]).reshape(n, -1),
        }
    if not family:
        kinds["fields and couplings"] = lambda others: np.c_[np.ones(len(own)), others]
    scores = {kind: score_tests(own, chances, known, tested) for kind, tested in kinds.items()}
    result = ts.gof_test(model, x, covariates=z, rng=seed)
    first = result.findings and (result.findings[0].covariates, result.findings[0].sites)
    return result.pvalue <= 0.05, first == place, holm(scores[term]), holm(*scores.values())


def power(trials: int, only: str) -> None:
    rows = []
    for family in (False, True):
        for term in PLANTED:
            if only in (name := f"{'family' if family else 'given'}, {term}"):
                # Lower seeds were at hand while the probes' weights were chosen.
                outcomes = [_planted(term, family, 10_000 + k) for k in range(trials)]
                ours, named, told, searching = np.mean(outcomes, 0)
                shares = {
                    "Power": ours,
                    "Holm, told": told,
                    "Holm, searching": searching,
                    "Named first": named / ours,
                }
                rows.append({"Planted": name} | {k: f"{v:.0%}" for k, v in shares.items()})
                print(rows[-1], flush=True)
    print_table(rows)


def speed(trials: int, only: str) -> None:
    """Seconds of processor time, added up over the cores."""

    def timed(name: str, work: Callable[[], ts.Result]) -> None:
        start = time.process_time()
        result = work()
        print(f"{name}: {time.process_time() - start:.2f} s, p {p_text(result)}", flush=True)

    generator, lattice = torch.Generator().manual_seed(0), ts.Ising.lattice((10, 10), 0.2)
    z, slopes = (
        torch.randn(100_000, 20, generator=generator),
        torch.randn(20, 100, generator=generator),
    )
    model = ts.Conditional(lattice, lambda z: 0.1 * z @ slopes)
    x, plain = ts.sample(model, covariates=z, rng=0), ts.sample(lattice, 20_000, rng=0)
    ts.gof_test(model, x[:500], covariates=z[:500], rng=0)
    timed("100,000 rows, 20 covariates", lambda: ts.gof_test(model, x, covariates=z, rng=0))
    tilts = {
        "base": lattice,
        "Tempered": ts.Tempered(lattice),
        "Tilted": ts.Tilted(lattice, [(0, 5)], [1e-3]),
    }
    for name, tilt in tilts.items():
        timed(f"20,000 rows, {name}", lambda tilt=tilt: ts.gof_test(tilt, plain, rng=0))
    for slope in (0.0, 0.0, 0.3):
        rows, height = one_map(np.random.default_rng(0), slope)
        fitted = ts.fit(ts.Ising, rows, graph=GRAPH, tied=True)
        timed("one map", lambda f=fitted, x=rows, z=height: ts.gof_test(f, x, covariates=z, rng=0))


def temperature(trials: int, only: str) -> None:
    import dimod
    from dwave.samplers import SimulatedAnnealingSampler

    covered = 0
    for seed in range(trials):
        x = picked(1.5 * DENSITY.expand(500, -1), np.random.default_rng(seed))
        beta = ts.fit(ts.Tempered(BASE), x).summary().loc["beta"]
        covered += beta.low <= 1.5 <= beta.high
    print(f"The 95% interval covers β in {covered / trials:.1%} of {trials} trials of 500 rows.")
    random, edges = np.random.default_rng(0), ts.Ising.lattice((8, 8)).edges.tolist()
    glass = dimod.BQM({}, {(i, j): random.choice([-1, 1]) for i, j in edges}, 0, "SPIN")
    runs = {
        "to β = 0.5 in 1,000 sweeps": {"beta_range": (0.1, 0.5)},
        "to β = 1 in 1,000 sweeps": {"beta_range": (0.1, 1.0)},
        "to β = 1 in 10 sweeps": {"beta_range": (0.1, 1.0), "num_sweeps": 10},
        "its default schedule": {},
    }
    rows = []
    for name, options in runs.items():
        reads = SimulatedAnnealingSampler().sample(glass, num_reads=1000, seed=0, **options)
        model = ts.fit(ts.Tempered(ts.convert.from_dimod(glass)), reads)
        beta, result = model.summary().loc["beta"], ts.gof_test(model, reads, rng=0)
        interval = f"{beta.estimate:.3f} ({beta.low:.3f} to {beta.high:.3f})"
        first = result.findings[0].kind if result.findings else None
        rows.append({"Annealed": name, "β": interval, "p": p_text(result), "First finding": first})
        print(rows[-1], flush=True)
    print_table(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["level", "power", "speed", "temperature"])
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--only", default="", help="only the settings whose names hold this text")
    arguments = parser.parse_args()
    globals()[arguments.study](arguments.trials, arguments.only)
