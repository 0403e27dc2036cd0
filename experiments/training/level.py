"""The monitor's level, and its power beside gof_test. Under torchrun, the ranks share the rows.

Rows that fit in one piece get gof_test's own computation, so pieces are cut down to 256 rows.
"""

import argparse
import os

import numpy as np
import torch
from torch import Tensor
from torch import distributed as dist

import torchstein as ts
from torchstein._support.ranks import Ranks
from torchstein.goodness import stream

N_ROWS, N_RESAMPLES, COUPLING, WRONG = 600, 199, 0.2, 0.22


def lattice(coupling: float) -> ts.Ising:
    return ts.Ising.lattice((4, 4), coupling=coupling)


def watch(rows: Tensor, seed: int, batch_size: int, **options: bool) -> float:
    """The p-value. Of several ranks, each has twice the rows of the one before."""
    ranks, monitor = Ranks(None), ts.Monitor(MODEL, rng=seed, n_resamples=N_RESAMPLES, **options)
    start, stop = (
        len(rows) * (2**k - 1) // (2**ranks.size - 1) for k in range(ranks.rank, ranks.rank + 2)
    )
    for batch in rows[start:stop].split(batch_size):
        monitor.update(batch)
    return monitor.compute().pvalue


def by_class(rows: Tensor) -> Tensor:
    """Sorted by the signs of the two halves' totals."""
    signs = rows.view(len(rows), 2, -1).sum(2).sign()
    return rows[(3 * signs[:, 0] + signs[:, 1]).argsort(stable=True)]


MODEL = lattice(COUPLING)
SETTINGS = {
    "5 rows, one at a time": lambda rows, seed: watch(rows[:5], seed, 1),
    "600 rows": lambda rows, seed: watch(rows, seed, 128),
    "600 rows sorted by class": lambda rows, seed: watch(
        by_class(rows), seed, 128, independent=True
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--only", default="", help="run the settings whose names hold this text")
    options = parser.parse_args()
    trials = options.trials
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    stream.MOST_WAITING = 256

    def report(name: str, test, coupling: float) -> None:
        if options.only not in name:
            return
        sets = torch.as_tensor(ts.sample(lattice(coupling), trials * N_ROWS, rng=0)).split(N_ROWS)
        rate = np.mean([test(rows, seed) <= 0.05 for seed, rows in enumerate(sets)])
        if Ranks(None).rank == 0:
            print(f"{name}: {rate:.1%} of {trials:,} rejected", flush=True)

    for name, test in SETTINGS.items():
        report(f"True model, {name}", test, COUPLING)
    report("Wrong model, 600 rows", SETTINGS["600 rows"], WRONG)
    if dist.is_initialized():
        dist.destroy_process_group()
    else:
        report(
            "Wrong model, gof_test",
            lambda rows, seed: ts.gof_test(MODEL, rows, rng=seed, n_resamples=N_RESAMPLES).pvalue,
            WRONG,
        )


if __name__ == "__main__":
    main()
