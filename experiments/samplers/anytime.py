"""The anytime test's false alarms, and its power beside one look and beside spending α."""

import argparse
import math
from itertools import count

import numpy as np
import torch
from scipy.stats import norm

import torchstein as ts
from experiments.gallery.common import print_table

ALPHA = 0.05


class Law:
    """Rows by enumeration, from a lattice with an extra term in its log-density."""

    def __init__(self, shape, term=lambda spins, density: 0):
        self.model = ts.Ising.lattice(shape, coupling=0.2)
        self.spins = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * math.prod(shape))
        density = self.model.log_density((self.spins > 0).long()).detach()
        self.chances = (density + term(self.spins, density)).softmax(0)

    def rows(self, n_rows, seed):
        generator = torch.Generator().manual_seed(seed)
        return self.spins[torch.multinomial(self.chances, n_rows, True, generator=generator)]


def watch(model, batches, seed):
    """The p-value after each batch. No finding is read, so few draws will do."""
    monitor, pvalues = ts.Monitor(model, anytime=True, rng=seed, n_resamples=9), []
    for batch in batches:
        monitor.update(batch)
        pvalues.append(monitor.compute().pvalue)
    return np.array(pvalues)


def looks(trials):
    """p only falls, and looks do not move the buckets, so the last look tells of all 1,000."""
    law = Law((2, 3))
    for seed in range(1):
        pvalues = watch(law.model, law.rows(1000, -1 - seed).split(1), seed)
        print(f"1,000 looks: the last p is {pvalues[-1]:.4f}, and the least {pvalues.min():.4f}.")
    last = np.array([watch(law.model, [law.rows(1000, k)], k)[0] for k in range(trials)])
    print_table(
        [{"α": a, "Runs with an alarm": int((last <= a).sum())} for a in (0.001, 0.01, ALPHA)]
    )


def rare(trials):
    law, seeds, failures = Law((2, 3)), count(), 0
    for seed in range(trials):
        try:
            ts.assert_follows(
                law.model,
                lambda n: law.rows(n, next(seeds)),
                false_alarm=1e-3,
                max_rows=256,
                rng=seed,
            )
        except (AssertionError, ValueError):
            failures += 1
    print(f"At a false-alarm rate of 0.001, {failures} of {trials:,} runs failed.")


def spending(model, rows, seed):
    """Look k comes at 32 × 2^k rows, and may use 1 / (k (k + 1)) of α."""
    for k in range(int(math.log2(len(rows) / 32)), 0, -1):
        level = ALPHA / (k * (k + 1))
        part, n_draws = rows[: 32 * 2**k], 2 * round(1 / level) - 1
        if ts.gof_test(model, part, n_resamples=n_draws, rng=seed).pvalue <= level * (1 + 1e-9):
            return True
    return False


def rows_for_power(law, trials):
    """The rows at which one look has 80% power. Its probit is taken to grow as √rows."""
    n_rows, seeds = 400, count(10**6)
    for n_trials in (trials // 2, trials):
        tests = (
            ts.gof_test(law.model, law.rows(n_rows, seed), n_resamples=199, rng=seed)
            for _, seed in zip(range(n_trials), seeds, strict=False)
        )
        found = (sum(test.pvalue <= ALPHA for test in tests) + 0.5) / (n_trials + 1)
        n_rows = round(n_rows * ((2.8 + norm.ppf(0.8)) / (2.8 + norm.ppf(found))) ** 2)
    return n_rows


def power(trials):
    signs = torch.randn(9, 9, generator=torch.Generator().manual_seed(0)).sign().triu(1)
    faults = {
        "temperature": lambda x, density: 0.14 * density,
        "one edge": lambda x, density: 0.22 * x[:, 0] * x[:, 1],
        "every field": lambda x, density: 0.075 * x @ signs[:, -1],
        "many pairs": lambda x, density: 0.045 * ((x @ signs) * x).sum(1),
        "one triple": lambda x, density: 0.25 * x[:, [0, 4, 8]].prod(1),
    }
    table = []
    for name, term in faults.items():
        law = Law((3, 3), term)
        n_rows, found = rows_for_power(law, trials), []
        for seed in range(trials):
            rows = law.rows(2 * n_rows, seed)
            once = ts.gof_test(law.model, rows[:n_rows], n_resamples=199, rng=seed).pvalue
            bets = watch(law.model, [rows], seed)[0]
            found.append((once <= ALPHA, bets <= ALPHA, spending(law.model, rows, seed)))
        shares = [f"{share:.0%}" for share in np.mean(found, 0)]
        columns = ("One look, n rows", "Anytime, 2n", "Spending α, 2n")
        table.append({"Fault": name, "n": n_rows} | dict(zip(columns, shares, strict=True)))
    print_table(table)


def main() -> None:
    studies = {"looks": (looks, 1000), "rare": (rare, 1000), "power": (power, 100)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("--trials", type=int)
    options = parser.parse_args()
    study, trials = studies[options.study]
    study(options.trials or trials)


if __name__ == "__main__":
    main()
