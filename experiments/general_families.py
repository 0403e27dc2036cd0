"""The test's level on factor graphs, RBMs and energy networks, and what gradients add to power.

python -m experiments.general_families
"""

import argparse

import numpy as np
import torch
from torch import Tensor, nn

import torchstein as ts
from torchstein._support.progress import progress


class Opaque(nn.Module):
    """Hides the gradient, which leaves single-site updates."""

    def forward(self, x: Tensor) -> Tensor:
        return x.detach()


def network(*widths: int, scale: float = 1.0) -> nn.Sequential:
    net = nn.Sequential()
    for inputs, outputs in zip(widths, (*widths[1:], 1), strict=True):
        net.extend([nn.Linear(inputs, outputs), nn.SiLU()])
        net[-2].weight.data *= scale
    return net[:-1]


def true_models() -> dict[str, ts.Model]:
    sizes = [2, 3, 4] * 3
    scopes = [(k, (k + 1) % 9, (k + 3) % 9) for k in range(9)]
    factors = [(scope, 0.5 * torch.randn([sizes[site] for site in scope])) for scope in scopes]
    for _, table in factors:
        table[1, 0, 1] = -torch.inf
    return {
        "FactorGraph, 9 sites, hard zeros": ts.FactorGraph(sizes, factors),
        "RBM, 12 × 4": ts.RBM(torch.randn(12, 4), torch.randn(12), torch.randn(4)),
        "EnergyModel, 10 sites": ts.EnergyModel(network(10, 16, scale=4), 10, states=(0, 1)),
        "EnergyModel, 10 sites, costly=True": ts.EnergyModel(
            network(10, 16, scale=4), 10, states=(0, 1), costly=True
        ),
    }


def level(row_counts: list[int], trials: int) -> None:
    for name, model in true_models().items():
        for m in row_counts:
            sets = ts.exact.sample(model, trials * m, rng=m).split(m)
            pvalues = [
                ts.gof_test(model, rows, n_resamples=99, rng=k).pvalue
                for k, rows in enumerate(progress(sets, name))
            ]
            rates = (f"{np.mean(np.array(pvalues) <= a):.1%} at {a}" for a in (0.05, 0.5))
            print(f"{name}; {m:,} rows, {trials:,} trials: {', '.join(rates)}", flush=True)


def power(trials: int, m: int = 32) -> None:
    """A fresh network is nearly uniform, and the data has a small field at every site."""
    net = network(784, 256, 256)
    sets = [(torch.rand(m, 784) < 0.5 + 0.035 * torch.randn(784)).float() for _ in range(trials)]
    for name, energy in {
        "gradient blocks": net,
        "single sites": nn.Sequential(Opaque(), net),
    }.items():
        model = ts.EnergyModel(energy, 784, states=(0, 1))
        rejected = sum(
            ts.gof_test(model, rows, rng=k).pvalue <= 0.05
            for k, rows in enumerate(progress(sets, name))
        )
        print(f"784-256-256-1, {m} rows, {name}: {rejected} of {trials} rejected", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="*", default=[25])
    parser.add_argument("--level-trials", type=int, default=1000)
    parser.add_argument("--power-trials", type=int, default=30)
    options = parser.parse_args()
    torch.manual_seed(0)
    level(options.rows, options.level_trials)
    torch.manual_seed(0)
    if options.power_trials:
        power(options.power_trials)


if __name__ == "__main__":
    main()
