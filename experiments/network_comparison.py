"""One changed edge among 20 items: python -m experiments.network_comparison.

The peer is the Network Comparison Test's statistic for the structure: the largest difference
between the edges of two lasso networks. Each is fitted as by IsingFit, with a logistic lasso for
each item, EBIC with γ = 0.25, and the AND rule. All trials of a setting have the same laws and
sizes, so their permutations are pooled into one null distribution.
"""

import argparse
import math
import time

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

import torchstein as ts
from experiments.level import sources

N_ITEMS, N_ROWS, CHANGE = 20, 500, 0.3
GAMMA, N_PENALTIES, N_STEPS = 0.25, 15, 12
PERMUTATIONS_A_TRIAL = 3

BASE = sources.random_ising(N_ITEMS, 0.25, 0.1, -0.2, degree=3)


def lasso_networks(sets: Tensor) -> Tensor:
    """(sets, d, d) weights from (sets, rows, d) zeros and ones, by accelerated proximal steps."""
    n_rows, d = sets.shape[1:]
    spread, others = sets.std(1, correction=0, keepdim=True), 1 - torch.eye(d)
    scores = (sets - sets.mean(1, keepdim=True)) / spread
    design = torch.cat([scores, torch.ones_like(sets[..., :1])], 2)
    step = 4 / torch.linalg.eigvalsh(design.mT @ design / n_rows)[:, -1, None, None]
    largest = (others * (scores.mT @ sets).abs() / n_rows).amax(1, keepdim=True)
    point = torch.cat([torch.zeros(len(sets), d, d), sets.mean(1, keepdim=True).logit()], 1)
    least, best = torch.full_like(largest, math.inf), point[:, :d]
    for share in np.geomspace(1, 0.08, N_PENALTIES):
        ahead = point
        for k in range(N_STEPS):
            moved = ahead - step * design.mT @ ((design @ ahead).sigmoid_() - sets) / n_rows
            slopes = moved[:, :d]
            moved[:, :d] = others * slopes.sign() * (slopes.abs() - step * share * largest).relu()
            point, ahead = moved, moved + k / (k + 3) * (moved - point)
        deviance = 2 * softplus((1 - 2 * sets) * (design @ point)).sum(1, keepdim=True)
        size = (point[:, :d] != 0).sum(1, keepdim=True)
        ebic = deviance + size * (math.log(n_rows) + 2 * GAMMA * math.log(d - 1))
        best, least = point[:, :d].where(ebic < least, best), ebic.minimum(least)
    best = best / spread.mT
    return (best + best.mT) / 2 * (best * best.mT != 0)


def largest_differences(first: Tensor, second: Tensor, seed: int) -> Tensor:
    """The peer's statistic for the samples, and then for some permutations of their rows."""
    both, generator = (torch.cat([first, second]) > 0).float(), sources.seeded(seed, "peer")
    orders = torch.rand(PERMUTATIONS_A_TRIAL, len(both), generator=generator).argsort(1)
    sets = torch.cat([both[None], both[orders]]).view(-1, len(first), N_ITEMS)
    networks = lasso_networks(sets)
    return (networks[::2] - networks[1::2]).abs().amax((1, 2))


def changed(present: bool) -> ts.Ising:
    """The first pair that has an edge loses ``CHANGE``, or the first that has none gains it."""
    couplings = BASE.couplings.detach().clone()
    i, j = ((couplings != 0) == present).triu(1).nonzero()[0]
    couplings[i, j] = couplings[j, i] = couplings[i, j] + (-CHANGE if present else CHANGE)
    return ts.Ising(couplings, BASE.fields.detach())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=50)
    n_trials = parser.parse_args().trials
    print("| One edge | No family | family=ts.Ising | Lasso networks |\n|---|--:|--:|--:|")
    for name, other in {"appears": changed(False), "weakens": changed(True)}.items():
        ours, peer = [], []
        for seed in range(n_trials):
            samples = [
                sources.independent(model, N_ROWS, 2 * seed + k)
                for k, model in enumerate((BASE, other))
            ]
            ours.append(
                [
                    ts.difference_test(samples, family=family, n_resamples=199, rng=seed).pvalue
                    for family in (None, ts.Ising)
                ]
            )
            peer.append(largest_differences(*samples, seed))
        statistics = torch.stack(peer)
        pvalues = (statistics[:, 1:].flatten() >= statistics[:, :1]).float().mean(1)
        powers = np.column_stack([ours, pvalues]) <= 0.05
        print(f"| {name} | " + " | ".join(f"{power:.0%}" for power in powers.mean(0)) + " |")
    for model in (BASE, ts.Ising.lattice((10, 10), coupling=0.2)):
        samples = [sources.independent(model, 1000, seed) for seed in range(2)]
        for family in (None, ts.Ising):
            start = time.process_time()
            ts.difference_test(samples, family=family, rng=0)
            seconds = time.process_time() - start
            print(f"2 × 1,000 rows of {model.n_sites} items, family={family}: {seconds:.1f} CPU s")


if __name__ == "__main__":
    main()
