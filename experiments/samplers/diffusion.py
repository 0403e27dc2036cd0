"""A masked-diffusion sampler that knows a Markov chain's exact conditionals, at few steps.

Each step fills some masked sites, independently of each other given those that are filled.
"""

import argparse

import numpy as np
import torch

import torchstein as ts
from experiments.gallery.common import print_table

N_SITES, N_ROWS, N_STATES, STAY = 128, 500, 4, 0.8
STEP = np.where(np.eye(N_STATES), STAY, (1 - STAY) / (N_STATES - 1))
POWERS = np.stack([np.linalg.matrix_power(STEP, k) for k in range(N_SITES)])


def chain() -> ts.Potts:
    """The chain starts from its stationary law, which is uniform."""
    couplings = torch.tensor(np.log(STEP), dtype=torch.float32).repeat(N_SITES - 1, 1, 1)
    edges = [(site, site + 1) for site in range(N_SITES - 1)]
    return ts.Potts(couplings, torch.zeros(N_SITES, N_STATES), edges=edges)


def unmask(n_rows: int, n_steps: int, rng: np.random.Generator) -> np.ndarray:
    rows, places = np.full((n_rows, N_SITES), -1), np.arange(N_SITES)
    each, order = np.arange(n_rows)[:, None], rng.random(rows.shape).argsort(1)
    for sites in np.split(order, n_steps, 1):
        chances = np.ones((*sites.shape, N_STATES))
        # The chain is reversible, so the nearest filled site on either side acts alike.
        for seen, at in ((rows, sites), (rows[:, ::-1], N_SITES - 1 - sites)):
            last = np.maximum.accumulate(np.where(seen >= 0, places, -1), 1)[each, at]
            known = last >= 0
            chances[known] *= POWERS[(at - last)[known], seen[each, last][known]]
        rows[each, sites] = (chances / rng.exponential(size=chances.shape)).argmax(2)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2)
    model, trials, table = chain(), parser.parse_args().trials, []
    for n_steps in (8, 16, 32, 64, 128):
        fixed, anytime = [], []
        for seed in range(trials):
            rows = unmask(N_ROWS, n_steps, np.random.default_rng([n_steps, seed]))
            monitor = ts.Monitor(model, anytime=True, rng=seed)
            monitor.update(rows)
            fixed.append(ts.gof_test(model, rows, rng=seed))
            anytime.append(monitor.compute())
        found = fixed[0].findings
        table.append(
            {
                "Steps": n_steps,
                "p of gof_test": ", ".join(f"{result.pvalue:.2g}" for result in fixed),
                "Anytime p": ", ".join(f"{result.pvalue:.1g}" for result in anytime),
                "First finding": f"{found[0].kind}, {found[0].score:+.0f} sd" if found else "",
            }
        )
    print_table(table)


if __name__ == "__main__":
    main()
