"""What dependence costs in power, and what looking for it costs independent rows.

python -m experiments.level.kept_power
"""

from collections.abc import Iterable
from typing import Any

import torch

import torchstein as ts
from experiments.level import given_rows, sources, study
from experiments.level.family import DRAWS
from experiments.level.given_rows import SMALL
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


def family_power(seeds: range) -> None:
    """Print the family test's power on two planted triples, for sources that are worth alike."""
    odd = 0.2 * torch.tensor([[[-1.0, 1], [1, -1]], [[1, -1], [-1, 1]]])
    tables = [
        (tuple(scope), table.float())
        for scopes, batch in SMALL.log_factors()
        for scope, table in zip(scopes.tolist(), batch.detach(), strict=True)
    ]
    truth = ts.FactorGraph([2] * 10, [*tables, ((0, 3, 7), odd), ((1, 4, 8), odd)], states=(-1, 1))

    def beside_slow(model: ts.Model, seed: int) -> dict[str, Any]:
        slow = sources.sticky(SMALL, 500, 40, seed + 1)[:, :1]
        return {"data": torch.cat([sources.independent(model, 500, seed), slow], 1)}

    def beside_coin(model: ts.Model, seed: int) -> dict[str, Any]:
        coin = sources.independent(SMALL, 500, seed + 1)[:, :1]
        return {"data": torch.cat([sources.independent(model, 500, seed), coin], 1)}

    settings = {
        "385 independent rows": given_rows.missing(385, 0),
        "500 independent rows": given_rows.missing(500, 0),
        "a chain worth 500, τ = 2": given_rows.sticky(1000, 2),
        "a chain worth 500, τ = 10": given_rows.sticky(5000, 10),
        "groups worth 500, 74 of 50 rows": given_rows.groups([50] * 74, 0.36),
        "500 independent rows, and an unrelated column": beside_coin,
        "the same, with that column slow (τ = 40)": beside_slow,
    }
    print("| Rows | Power | Route |\n|---|--:|---|")
    for name, source in settings.items():
        tables = [source(truth, seed) for seed in seeds]
        results = [
            ts.gof_test(ts.fit(ts.Ising, **rows), **rows, n_resamples=DRAWS, rng=seed)
            for seed, rows in enumerate(tables)
        ]
        print(f"| {name} | {power(results):.0%} | {results[0].route} |", flush=True)


def main() -> None:
    """Print the power on independent rows, and on sticky chains that are worth as many."""
    seeds = range(study.options(__doc__, trials=200).trials)
    family_power(seeds)
    print("\n| The data differ by | Declared independent | Default | τ = 2 | τ = 10 | τ = 50 |")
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
