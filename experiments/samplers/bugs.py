"""Four samplers for 64 spins, each written right and with a classic bug, under assert_follows."""

import argparse
import re
import time
from functools import partial

import numpy as np

import torchstein as ts
from experiments.gallery.common import print_table

SIDE, COUPLING, SWEEPS = 8, 0.3, 30
BLACK = np.add.outer(range(SIDE), range(SIDE)) % 2 == 0


def field(spins: np.ndarray) -> np.ndarray:
    return COUPLING * sum(np.roll(spins, k, axis) for k in (1, -1) for axis in (-1, -2))


def start(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    return 2 * rng.integers(2, size=(*shape, SIDE, SIDE)).astype(np.float32) - 1


def sweep(spins, rng, beta=1.0, masks=(BLACK, ~BLACK)):
    noise = 2 * rng.random(spins.shape, np.float32) - 1
    for mask in masks:
        spins = np.where(
            mask, np.copysign(np.float32(1), np.tanh(beta * field(spins)) - noise), spins
        )
    return spins


def gibbs(n, rng, **options):
    spins = start((n,), rng)
    for _ in range(SWEEPS):
        spins = sweep(spins, rng, **options)
    return spins


def metropolis(n, rng, hastings=True, up=0.52):
    """Each site is offered +1 with chance ``up``, and else −1."""
    spins = start((n,), rng)
    for _ in range(2 * SWEEPS):
        offer = np.copysign(np.float32(1), up - rng.random(spins.shape, np.float32))
        correction = hastings * float(np.log(up / (1 - up))) * (spins - offer) / 2
        chance = rng.random(spins.shape, np.float32)
        for mask in (BLACK, ~BLACK):
            accepted = chance < np.exp(field(spins) * (offer - spins) + correction)
            spins = np.where(mask & accepted, offer, spins)
    return spins


def tempering(n, rng, sign=1):
    betas, spins = np.float32([1.0, 0.9, 0.8]), start((3, n), rng)
    for step in range(SWEEPS):
        spins = sweep(spins, rng, betas[:, None, None, None])
        k = step % 2
        density = (field(spins[k : k + 2]) * spins[k : k + 2]).sum((2, 3)) / 2
        swap = rng.random(n) < np.exp(sign * (betas[k] - betas[k + 1]) * (density[1] - density[0]))
        spins[k : k + 2, swap] = spins[k : k + 2, swap][::-1]
    return spins[0]


SAMPLERS = {
    "Gibbs": gibbs,
    "Metropolis–Hastings": metropolis,
    "Parallel tempering": tempering,
    "Neighbours updated together": partial(gibbs, masks=[True]),
    "No Hastings ratio, offering +1 52% of the time": partial(metropolis, hastings=False),
    "The swap rule's sign reversed": partial(tempering, sign=-1),
    "5% too hot": partial(gibbs, beta=1 / 1.05),
    "5% too cold": partial(gibbs, beta=1 / 0.95),
}


def trial(model: ts.Model, sampler, seed: int) -> tuple[int, float, str]:
    """The rows drawn, the seconds with the sampler's own, and the first finding."""
    rng, sizes, began = np.random.default_rng(seed), [], time.process_time()

    def draw(n: int) -> np.ndarray:
        sizes.append(n)
        return sampler(n, rng).reshape(n, -1)

    try:
        ts.assert_follows(model, draw, rng=seed)
        verdict = "passed"
    except AssertionError as error:
        first = re.search(r" 1\. (.*)", str(error))
        verdict = first[1] if first else "failed with no finding"
    return sum(sizes), time.process_time() - began, verdict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2, help="of each bug")
    trials = parser.parse_args().trials
    model, table = ts.Ising.lattice((SIDE, SIDE), coupling=COUPLING), []
    for number, (name, sampler) in enumerate(SAMPLERS.items()):
        runs = [trial(model, sampler, seed) for seed in range(trials if number >= 3 else 1)]
        rows, seconds, verdicts = zip(*runs, strict=True)
        table.append(
            {
                "Sampler": name,
                "Failed": f"{sum(verdict != 'passed' for verdict in verdicts)} of {len(runs)}",
                "Most rows": max(rows),
                "Most CPU seconds": round(max(seconds), 1),
                "First finding": verdicts[0],
            }
        )
    print_table(table)


if __name__ == "__main__":
    main()
