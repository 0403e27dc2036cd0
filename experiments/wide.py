"""Public calls crossed with the ways in which users vary, each against its plain neighbour.

    python -m experiments.wide [--only PATTERN] [--seed N] [--times 1 10]

Sizes and graphs are drawn at random, so that nothing can be tuned to them. The table is sorted by
the slow-down against the same call on plain rows.
"""

import argparse
import copy
import itertools
import re
import secrets
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

import torchstein as ts
from experiments.speed import FAMILIES, seconds, shown

#: From a model and its rows to another model, and the arguments of a call.
Variation = Callable[[ts.Model, torch.Tensor], tuple[ts.Model, dict[str, Any]]]


def sparse_ising(n_sites: int) -> ts.Ising:
    pairs = torch.combinations(torch.arange(n_sites))
    edges = pairs[torch.randperm(len(pairs))[: 2 * n_sites]]
    return ts.Ising(0.2 * torch.randn(len(edges)), torch.zeros(n_sites), edges=edges)


def holed(share: float) -> Variation:
    return lambda model, x: (model, {"data": x.masked_fill(torch.rand(x.shape) < share, torch.nan)})


def marked(name: str, values: Callable[[int], torch.Tensor]) -> Variation:
    return lambda model, x: (model, {"data": x, name: values(len(x))})


def labelled(model: ts.Model, x: torch.Tensor) -> tuple[ts.Model, dict[str, Any]]:
    words = np.array([f"level {k}" for k in range(model.n_states)], dtype=object)
    twin = copy.deepcopy(model)
    twin.states = tuple(tuple(words[:size]) for size in model.cardinalities)
    return twin, {"data": pd.DataFrame(words[model.encode(x).codes.numpy()])}


VARIATIONS: dict[str, Variation] = {
    "float64": lambda model, x: (copy.deepcopy(model).double(), {"data": x.double()}),
    "2% missing": holed(0.02),
    "30% missing": holed(0.3),
    "groups": marked("groups", lambda n: torch.arange(n) // 5),
    "weights": marked("weights", lambda n: (0.5 * torch.randn(n)).exp()),
    "serial rows": lambda model, x: (model, {"data": x[torch.arange(len(x)) // 2]}),
    "3 covariates": marked("covariates", lambda n: torch.randn(n, 3)),
    "labels in a DataFrame": labelled,
}

CALLS: dict[str, Callable[..., object]] = {
    "gof_test": lambda model, **rows: ts.gof_test(model, **rows, refit=False, rng=0),
    "fit": lambda model, **rows: ts.fit(model, **rows, rng=0),
    "family test": lambda model, **rows: ts.gof_test(model, **rows, refit=True, rng=0),
    "compare": lambda model, **rows: ts.compare({"a": model, "b": model}, **rows, rng=0),
    "log_likelihood": lambda model, **rows: ts.log_likelihood(model, **rows, rng=0),
}


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose names match this pattern")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument(
        "--times", type=int, nargs="+", default=[1, 10], help="multiples of the rows"
    )
    options = parser.parse_args()
    families, lines = FAMILIES | {"sparse Ising": sparse_ising}, []
    for (family, build), times in itertools.product(families.items(), options.times):
        torch.manual_seed(options.seed)
        n_sites, n_rows = int(torch.randint(12, 31, ())), times * int(torch.randint(800, 2001, ()))
        model = build(n_sites)
        for name, call in CALLS.items():
            title = f"{name} | {family} | {n_sites} × {n_rows:,}"
            if not (chosen := [v for v in VARIATIONS if re.search(options.only, f"{title} | {v}")]):
                continue
            rows = ts.sample(model, n_rows, rng=options.seed)
            plain = timed(partial(call, model, data=rows))
            for variation in chosen:
                other, arguments = VARIATIONS[variation](model, rows)
                try:
                    own = timed(partial(call, other, **arguments))
                except (TypeError, ValueError) as error:
                    print(f"refused: {title} | {variation}: {error}")
                    continue
                lines.append(
                    (own / plain, f"| {title} | {variation} | {shown(own)} | {own / plain:.1f} |")
                )
    print(f"Seed {options.seed}\n\n| Call | Family | Sites × rows | Variation | Time | Slow-down |")
    print("|---|---|--:|---|--:|--:|", *(line for _, line in sorted(lines, reverse=True)), sep="\n")


def timed(work: Callable[[], object]) -> float:
    """After a first call has loaded the compiled loops."""
    work()
    return seconds(work, 0.1)


if __name__ == "__main__":
    main()
