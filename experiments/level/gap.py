"""How often the gap's lower bound exceeds the true gap, and whether findings name a planted error.

python -m experiments.level.gap
"""

import numpy as np
import torch

import torchstein as ts
from experiments.level import sources, study
from experiments.power import problems

ISING = sources.random_ising(8, 0.1, 0.2, -0.1, degree=4)
POTTS = sources.random_potts(4, 3)
RARE = ts.Independent(torch.full((8,), -1.8))
PAIRS = {
    "Ising, one field": (ISING, problems.changed(ISING, fields=0.4 * torch.eye(8)[3])),
    "Ising, every field": (ISING, problems.changed(ISING, fields=0.15)),
    "Ising, one coupling": (ISING, problems.changed(ISING, 0.3 * problems.link(8, 0, 5))),
    "Ising, a triple": (ISING, problems.with_products(ISING, [[1, 2, 6]], torch.tensor([0.3]))),
    "rare ones, twice as common": (RARE, ts.Independent(torch.full((8,), -1.45))),
    "Potts, colder": (POTTS, ts.Potts(1.5 * POTTS.couplings, POTTS.fields)),
}


def main() -> None:
    trials = range(study.options(__doc__, 300).trials)
    print("| Error | Rows | True gap | Median bound | Bound too high |\n|---|--:|--:|--:|--:|")
    for name, (model, truth) in PAIRS.items():
        true_gap = ts.exact.gap(model, truth)
        for n_rows in (200, 3000):
            draws = (sources.independent(truth, n_rows, seed) for seed in trials)
            gaps = np.array([ts.gof_test(model, x, rng=k).gap for k, x in enumerate(draws)])
            figures = f"{true_gap:.4f} | {np.median(gaps):.4f} | {np.mean(gaps > true_gap):.1%}"
            print(f"| {name} | {n_rows:,} | {figures} |", flush=True)
    print("\n| Problem, 2,000 rows | Named first | And nothing else |\n|---|--:|--:|")
    for name, sites in {"one_edge": (0, 55), "one_field": (7,)}.items():
        case = problems.instance(getattr(problems, name), 0)
        draws = (case.draw(2000, sources.seeded(seed)) for seed in trials)
        found = [ts.gof_test(case.model, x, rng=k).findings for k, x in enumerate(draws)]
        first = np.array([bool(f) and f[0].sites == sites for f in found])
        alone = first & np.array([len(f) == 1 for f in found])
        print(f"| `{name}` | {first.mean():.1%} | {alone.mean():.1%} |")


if __name__ == "__main__":
    main()
