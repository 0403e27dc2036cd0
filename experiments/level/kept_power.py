"""What dependence costs in power, and what looking for it costs independent rows.

python -m experiments.level.kept_power
"""

from collections.abc import Iterable

import torchstein as ts
from experiments.level import sources, study
from torchstein.results.types import LEVEL, Result

MODEL = ts.Ising.lattice((6, 6), coupling=0.2)
EFFECTIVE_ROWS = 200


def wrong(coupling: float = 0.2, field: float = 0.0, edge: float = 0.0) -> ts.Ising:
    """The lattice at another temperature, or with one more field or edge."""
    lattice = ts.Ising.lattice((6, 6), coupling=coupling).requires_grad_(False)
    couplings, fields = lattice.couplings.detach().clone(), lattice.fields
    couplings[0, 21] = couplings[21, 0] = edge
    fields[7] = field
    return ts.Ising(couplings, fields)


TRUTHS = {
    "coupling 0.222": wrong(coupling=0.222),
    "one field of 0.3": wrong(field=0.3),
    "one edge of 0.33": wrong(edge=0.33),
}


def power(results: Iterable[Result]) -> float:
    """The share that reject."""
    rejected = [result.pvalue <= LEVEL for result in results]
    return sum(rejected) / len(rejected)


def main() -> None:
    """Print the power on independent rows, and on sticky chains that are worth as many."""
    seeds = range(study.options(__doc__, trials=200).trials)
    print("| The data differ by | Declared independent | Default | τ = 2 | τ = 10 | τ = 50 |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, truth in TRUTHS.items():
        cells = []
        for tau, independent in [(1, True), (1, None), (2, None), (10, None), (50, None)]:
            chains = (sources.sticky(truth, EFFECTIVE_ROWS * tau, tau, seed) for seed in seeds)
            results = (
                ts.gof_test(MODEL, rows, independent=independent, n_resamples=199, rng=seed)
                for seed, rows in enumerate(chains)
            )
            cells.append(f"{power(results):.0%}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
