"""Does the effect size follow the held-out log-likelihood while an RBM learns the digits?"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Generator, Tensor
from torch.nn.functional import softplus

import torchstein as ts
from torchstein.fitting.losses import row_losses
from torchstein.results.plots import INK, LESS, MORE

FIGURE = Path(__file__).parents[2] / "docs" / "figures" / "training-digits.png"
N_HIDDEN, N_TRAINING, BATCH, EPOCHS, CHECK_EVERY = 16, 1200, 50, 200, 5
METHODS = {"CD-1": MORE, "persistent chains": LESS}
MEASURES = ["effect size", "reconstruction error", "log pseudolikelihood"]


def log_likelihood(model: ts.RBM, rows: Tensor) -> float:
    """The mean per row, with Z summed over all states of the hidden units."""
    hidden = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * model.n_hidden)
    inputs = hidden @ model.weights.T + model.visible_bias
    log_z = (hidden @ model.hidden_bias + softplus(inputs).sum(1)).logsumexp(0)
    return float(model.log_density(rows).mean() - log_z)


def reconstruction_error(model: ts.RBM, rows: Tensor) -> float:
    """The mean squared error of a pixel, after a mean-field pass there and back."""
    inputs = model.hidden_inputs(rows).sigmoid() @ model.weights.T + model.visible_bias
    return float((inputs.sigmoid() - rows).square().mean())


def train(rows: Tensor, method: str, rate: float, generator: Generator) -> Iterator[ts.RBM]:
    """The model after each epoch of plain gradient ascent."""
    weights = 0.01 * torch.randn(64, N_HIDDEN, generator=generator)
    model = ts.RBM(weights, torch.zeros(64), torch.zeros(N_HIDDEN))
    optimiser, chains = torch.optim.SGD(model.parameters(), rate), rows[:BATCH]
    for _ in range(EPOCHS):
        for batch in rows[torch.randperm(len(rows), generator=generator)].split(BATCH):
            chains = model.advance(batch if method == "CD-1" else chains, 1, generator)
            optimiser.zero_grad()
            (model.log_density(chains).mean() - model.log_density(batch).mean()).backward()
            optimiser.step()
        yield model


def run(method: str, rate: float, seed: int) -> pd.DataFrame:
    """Each measure on the held-out digits, by epoch."""
    generator = Generator().manual_seed(seed)
    digits = torch.tensor(load_digits().data >= 8).float()
    digits = digits[torch.randperm(len(digits), generator=generator)]
    held, checks, rule = digits[N_TRAINING:], {}, ts.StoppingRule()
    for epoch, model in enumerate(train(digits[:N_TRAINING], method, rate, generator), 1):
        if epoch % CHECK_EVERY == 1:
            monitor = ts.Monitor(model, rng=seed, n_resamples=199)
            monitor.update(held)
            result = monitor.compute()
            with torch.no_grad():
                checks[epoch] = {
                    "log-likelihood": log_likelihood(model, held),
                    "effect size": result.effect_size,
                    "error": result.effect_error,
                    "p": result.pvalue,
                    "stop": rule.should_stop(result),
                    "reconstruction error": reconstruction_error(model, held),
                    "log pseudolikelihood": -float(row_losses(model, held).mean()),
                }
    return pd.DataFrame.from_dict(checks, orient="index")


def draw(runs: dict[str, pd.DataFrame]) -> None:
    """The likelihood and each measure by epoch, and below, each measure against the likelihood."""
    figure = Figure(figsize=(12, 5.6), layout="constrained")
    grid = figure.subplots(2, 4)
    for method, table in runs.items():
        colour, size, error = METHODS[method], table["effect size"], table["error"]
        grid[0, 1].fill_between(table.index, size - error, size + error, color=colour, alpha=0.25)
        for axes, name in zip(grid[0], ["log-likelihood", *MEASURES], strict=True):
            axes.plot(table[name], color=colour, label=method)
            axes.set(title=f"held-out {name}", xlabel="epoch")
        grid[1, 0].plot(table["p"], color=colour)
        for axes, name in zip(grid[1, 1:], MEASURES, strict=True):
            rho = table[name].corr(table["log-likelihood"], method="spearman")
            label = f"rank correlation {rho:+.2f}"
            axes.plot(table["log-likelihood"], table[name], ".", color=colour, label=label)
            axes.set(xlabel="held-out log-likelihood", ylabel=name)
            axes.legend(frameon=False, fontsize=8)
    grid[1, 0].axhline(0.05, color=INK, linewidth=0.8, linestyle=":")
    grid[1, 0].set(xlabel="epoch", ylabel="p-value", yscale="log", ylim=(0.003, 1))
    grid[0, 0].legend(frameon=False)
    figure.savefig(FIGURE, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="runs of each method")
    parser.add_argument("--rate", type=float, help="the learning rate; 0.05 for the figure")
    options = parser.parse_args()
    print(f"| Method | Seed | {' | '.join(MEASURES)} | Largest p | Stops at | Nats to the best |")
    print("|---" + "|--:" * 7 + "|")
    for seed in range(options.seeds):
        runs = {method: run(method, options.rate or 0.05, seed) for method in METHODS}
        for method, table in runs.items():
            likelihood = table["log-likelihood"]
            ranks = [f"{table[name].corr(likelihood, method='spearman'):+.3f}" for name in MEASURES]
            stop = table["stop"].idxmax() if table["stop"].any() else table.index[-1]
            short = likelihood.max() - likelihood[stop]
            cells = [method, seed, *ranks, table["p"].max(), stop, f"{short:.2f}"]
            print("|", " | ".join(map(str, cells)), "|", flush=True)
        if seed == 0 and options.rate is None:
            draw(runs)


if __name__ == "__main__":
    main()
