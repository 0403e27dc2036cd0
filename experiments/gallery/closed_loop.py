"""Test a model, add the terms that the findings name, and refit: does it do better on fresh rows?

python -m experiments.gallery.closed_loop
"""

from itertools import combinations

import numpy as np
import torch
from torch import Tensor, nn

import torchstein as ts
from experiments.gallery.common import (
    COLOURS,
    figure,
    options,
    p_text,
    print_table,
    ranking,
)
from experiments.gallery.sources import data_file

N_SITES = 16
PAIRWISE = [*combinations(range(N_SITES), 1), *combinations(range(N_SITES), 2)]
MOST_ROUNDS = 4


class Energy(nn.Module):
    """An Ising model, with a product of spins on each scope, and a term for each count if asked."""

    def __init__(self, scopes: list[tuple[int, ...]], count: bool) -> None:
        super().__init__()
        members = [[site in scope for scope in PAIRWISE + scopes] for site in range(N_SITES)]
        self.register_buffer("members", torch.tensor(members).float())
        self.weights = nn.Parameter(torch.zeros(self.members.shape[1]))
        self.potential = nn.Parameter(torch.zeros(N_SITES + 1), requires_grad=count)

    def forward(self, x: Tensor) -> Tensor:
        return (1 - 2 * (x @ self.members % 2)) @ self.weights + self.potential[x.sum(1).long()]


def fitted(train: ts.Data, scopes: list[tuple[int, ...]], count: bool) -> ts.Model:
    return ts.fit(ts.EnergyModel(Energy(scopes, count), N_SITES, states=(0, 1)), train)


def main() -> None:
    folder = options(__doc__).data
    train, *others = (
        ts.read(data_file(folder, f"nltcs/nltcs.{part}.data"))
        for part in ("train", "valid", "test")
    )
    fresh = np.concatenate(others)

    scopes: list[tuple[int, ...]] = []
    count, models, added = False, {"Ising": fitted(train, [], False)}, {"Ising": 0}
    for number in range(1, MOST_ROUNDS + 1):
        # The training rows only suggest terms, so one fit will do in place of a family test.
        result = ts.gof_test([*models.values()][-1], train, refit=False, rng=number)
        print(f"\nRound {number}\n{result}")
        named = {finding.sites for finding in result.findings if len(finding.sites) > 2}
        counted = count or any(finding.kind == "population" for finding in result.findings)
        if named <= set(scopes) and counted == count:
            break
        scopes, count = sorted(named.union(scopes)), counted
        print(f"The model now has {'the count and ' * count}{scopes}.")
        models[f"round {number}"] = fitted(train, scopes, count)
        added[f"round {number}"] = len(scopes)
    loop = list(models)

    shuffle = np.random.default_rng(0).permutation
    guessed = [tuple(shuffle(N_SITES)[: len(scope)]) for scope in scopes]
    for name, terms in {"count alone": [], "count and random terms": guessed}.items():
        models[name], added[name] = fitted(train, terms, True), len(terms)

    comparison = ts.compare(models, fresh, rng=0)
    results = {name: ts.gof_test(m, fresh, refit=False, rng=0) for name, m in models.items()}
    print_table(
        [
            {"model": name, "products": added[name], "p": p_text(result), "gap": result.gap}
            | ranking(comparison, name)
            for name, result in results.items()
        ]
    )

    with figure("closed_loop") as canvas:
        losses, counts = canvas.subplots(1, 2)
        colours = [COLOURS[1] if name in loop else COLOURS[0] for name in models]
        shown = comparison.table.loc[list(models)]
        losses.barh(shown.index, shown.behind, xerr=1.96 * shown.error, color=colours)
        losses.annotate(" best", (0, comparison.best), va="center")
        losses.invert_yaxis()
        losses.set(title="Loss on fresh rows", xlabel="nats behind the best, with 95% limits")
        shares = np.bincount(fresh.sum(1).astype(int)) / len(fresh)
        counts.bar(range(N_SITES + 1), shares, color="#dddddd", label="fresh rows")
        for name, colour in [(loop[0], COLOURS[2]), (loop[-1], COLOURS[1])]:
            totals = ts.exact.states(models[name]).sum(1)
            law = np.bincount(totals, ts.exact.probabilities(models[name]))
            counts.plot(law, "o-", color=colour, markersize=4, label=name)
        counts.set(title="Number of disabilities", xlabel="indicators that are 1", ylabel="share")
        counts.set_xticks(range(0, N_SITES + 1, 2))
        counts.legend(frameon=False)


if __name__ == "__main__":
    main()
