"""How often ``compare`` calls a lead significant when the leaders are tied, and when it is real.

python -m experiments.comparison_level [--trials N]
"""

import argparse
from collections.abc import Callable

import numpy as np
import torch

import torchstein as ts
from torchstein._support.progress import progress

N_SITES = 6
COINS = ts.Independent(torch.zeros(N_SITES))
# By symmetry, these are equally wrong about fair coins.
TIED = {str(site): ts.Independent(0.3 * torch.eye(N_SITES)[site]) for site in range(N_SITES)}
TWO = dict(list(TIED.items())[:2])


def coins(seed: int, n_rows: int = 300) -> torch.Tensor:
    return ts.exact.sample(COINS, n_rows, rng=seed)


def sticky(seed: int) -> torch.Tensor:
    """2,000 rows of a chain that keeps its row nine times in ten."""
    moves = torch.rand(2000, generator=torch.Generator().manual_seed(seed)) < 0.1
    return coins(seed, 2001)[moves.cumsum(0)]


def tied_recipes(seed: int) -> ts.Comparison:
    """Two graphs of three edges each, none of which the data has."""
    rows, triangle = coins(seed), torch.block_diag(torch.ones(3, 3), torch.zeros(3, 3))
    graphs = {"first": triangle, "last": triangle.flip(0, 1)}
    fits = {name: ts.fit(ts.Ising, rows, graph=graph) for name, graph in graphs.items()}
    return ts.compare(fits, rows, rng=seed)


def real_lead(seed: int) -> ts.Comparison:
    rows = ts.exact.sample(ts.Ising.lattice((N_SITES,), 0.25), 300, rng=seed)
    return ts.compare(["independent", "ising"], rows, rng=seed)


STUDIES: dict[str, Callable[[int], ts.Comparison]] = {
    "2 tied models, 300 rows": lambda seed: ts.compare(TWO, coins(seed), rng=seed),
    "6 tied models, 300 rows": lambda seed: ts.compare(TIED, coins(seed), rng=seed),
    "2 tied models, 2,000 rows of a sticky chain": lambda seed: ts.compare(
        TWO, sticky(seed), rng=seed
    ),
    "2 tied recipes, cross-validated, 300 rows": tied_recipes,
    "Ising against independence, on a ring with couplings 0.25, 300 rows": real_lead,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=1000)
    trials = parser.parse_args().trials
    print(f"| Candidates | Significant, of {trials:,} trials |\n|---|---|")
    for name, study in STUDIES.items():
        share = np.mean([study(seed).significant for seed in progress(range(trials), name)])
        print(f"| {name} | {share:.1%} |", flush=True)


if __name__ == "__main__":
    main()
