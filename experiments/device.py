"""The same calls on the CPU and on another device, side by side.

python -m experiments.device [--device cuda] [--only PATTERN]
"""

import argparse
import re
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import torchstein as ts
from experiments.speed import FAMILIES, lattice, network, potts, seconds, shown, spin_glass

Call = Callable[[ts.Model, Tensor], object]

CALLS: dict[str, Call] = {
    "test": lambda model, rows: ts.gof_test(model, rows, rng=0),
    "fit": lambda model, rows: ts.fit(model, rows, rng=0),
    "family test": lambda model, rows: ts.gof_test(model, rows, refit=True, rng=0),
    "sample": lambda model, rows: ts.sample(model, len(rows), sweeps=30, rng=0),
}

#: A call, its model and the number of rows.
CASES: list[tuple[str, str, Callable[[], ts.Model], int]] = [
    ("test", "10×10 lattice", partial(lattice, 10, 10), 1000),
    ("test", "10×10 lattice", partial(lattice, 10, 10), 100_000),
    ("test", "dense, 1,000 sites", partial(spin_glass, 1000), 10_000),
    ("test", "Potts, 100 sites", partial(potts, 100), 10_000),
    ("test", "RBM, 784 sites", partial(FAMILIES["RBM"], 784), 10_000),
    ("test", "784-256-256-1 energy", partial(network, 784, 256, 256), 1000),
    ("fit", "dense, 1,000 sites", partial(spin_glass, 1000), 10_000),
    ("fit", "Potts, 100 sites", partial(potts, 100), 10_000),
    ("family test", "dense, 100 sites", partial(spin_glass, 100), 10_000),
    ("sample", "dense, 1,000 sites", partial(spin_glass, 1000), 10_000),
]


def timed(call: Call, model: ts.Model, rows: Tensor) -> float:
    def work() -> None:
        call(model, rows)
        if rows.device.type != "cpu":
            torch.accelerator.synchronize()

    work()
    return seconds(work, 0.5)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--only", default="", help="run the cases whose names match this pattern")
    options = parser.parse_args()
    print(f"| Call | Model | Rows | cpu | {options.device} | Ratio |\n|---|---|--:|--:|--:|--:|")
    for call, name, build, n_rows in CASES:
        if not re.search(options.only, title := f"{call} | {name} | {n_rows:,}"):
            continue
        torch.manual_seed(0)
        rows = ts.sample(build().to(options.device), n_rows, sweeps=10, rng=0)
        times = []
        for device in ("cpu", options.device):
            torch.manual_seed(0)
            times.append(timed(CALLS[call], build().to(device), rows.to(device)))
        cells = " | ".join(map(shown, times))
        print(f"| {title} | {cells} | {times[0] / times[1]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
