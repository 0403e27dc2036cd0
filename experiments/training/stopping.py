"""How far below the best checkpoint is the one that ``StoppingRule`` keeps?

python -m experiments.training.stopping [--runs N] [--only NAME]
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Generator, Tensor

import torchstein as ts
from experiments.training import digits

Run = tuple[Tensor, Iterator[ts.RBM]]


def bars_and_stripes(generator: Generator) -> Run:
    """Held-out 4×4 images, and an RBM after every 50 of 900 steps of CD-1."""

    def images(n_rows: int) -> Tensor:
        bars = torch.randint(2, (n_rows, 4, 1), generator=generator).float().expand(-1, 4, 4)
        turned = torch.rand(n_rows, 1, 1, generator=generator) < 0.5
        return bars.where(turned, bars.mT).flatten(1)

    def checkpoints() -> Iterator[ts.RBM]:
        model = ts.RBM(0.01 * torch.randn(16, 16, generator=generator), *torch.zeros(2, 16))
        optimiser = torch.optim.Adam(model.parameters(), 0.02)
        for step in range(1, 901):
            rows = images(100)
            optimiser.zero_grad()
            moved = model.advance(rows, 1, generator)
            (model.log_density(moved).mean() - model.log_density(rows).mean()).backward()
            optimiser.step()
            if step % 50 == 0:
                yield model

    return images(500), checkpoints()


def handwriting(generator: Generator) -> Run:
    """Held-out digits, and an RBM after every fourth of 48 epochs of CD-1 at a high rate."""
    rows = torch.tensor(load_digits().data >= 8).float()
    rows = rows[torch.randperm(len(rows), generator=generator)]
    epochs = digits.train(rows[: digits.N_TRAINING], "CD-1", 0.5, generator)
    return rows[digits.N_TRAINING :], islice(epochs, 3, 48, 4)


def shortfalls(held: Tensor, checkpoints: Iterator[ts.RBM], seed: int) -> np.ndarray:
    """Nats below the best, on the held-out rows: by the rule, and by the effect size alone."""
    rules, stopped = [ts.StoppingRule(), ts.StoppingRule()], [False, False]
    kept, best = np.zeros(2), -np.inf
    for model in checkpoints:
        monitor = ts.Monitor(model, rng=seed, n_resamples=1)
        monitor.update(held)
        result = monitor.compute()
        with torch.no_grad():
            best = max(best, exact := digits.log_likelihood(model, held))
        for k, shown in enumerate([result, replace(result, log_likelihood=None)]):
            if not stopped[k]:
                stopped[k] = rules[k].should_stop(shown)
                kept[k] = exact if rules[k].improved else kept[k]
    return best - kept


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--runs", type=int, default=10)
    tasks = {task.__name__: task for task in (bars_and_stripes, handwriting)}
    parser.add_argument("--only", choices=tasks)
    options = parser.parse_args()
    seeds = range(options.runs)
    print("| Data | Signal | Runs within 0.3 nats | Worst |\n|---|---|--:|--:|")
    for task in [tasks[options.only]] if options.only else tasks.values():
        nats = np.array([shortfalls(*task(Generator().manual_seed(k)), k) for k in seeds])
        for signal, short in zip(("log-likelihood", "effect size"), nats.T, strict=True):
            cells = f"{(short <= 0.3).sum()} of {len(short)} | {short.max():.2f}"
            print(f"| {task.__name__.replace('_', ' ')} | {signal} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
