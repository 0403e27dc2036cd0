"""Level and power on models whose rows no short move carries far.

python -m experiments.whole_law [--trials N] [--power-trials N] [--only NAME]

Every model is small or symmetric enough for its rows to be drawn exactly.
"""

import argparse
import time
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Generator, Tensor
from torch.nn.functional import one_hot, softplus

import torchstein as ts

N_ROWS, MISSING_ROWS = 300, 0.3

Source = Callable[[int, Generator], Tensor]


class Problem(NamedTuple):
    """A model, its own rows, and rows that differ from them only where short moves cannot see."""

    model: ts.Model
    right: Source
    wrong: Source


def picks(log_weights: Tensor, n_rows: int, generator: Generator) -> Tensor:
    return torch.multinomial(log_weights.softmax(0), n_rows, True, generator=generator)


def shuffled_within(counts: Tensor, size: int, generator: Generator) -> Tensor:
    """From (rows, blocks, states) counts, blocks of ``size`` codes in random order."""
    codes = (torch.arange(size) >= counts.cumsum(2)[..., None]).sum(2)
    return codes.gather(2, torch.rand(codes.shape, generator=generator).argsort(2)).flatten(1)


def conserved_sum() -> Problem:
    """A ring of 16 spins that add up to zero. The wrong rows are uniform."""

    def energy(x: Tensor) -> Tensor:
        return (-0.3 * x * x.roll(1, 1)).sum(1).masked_fill(x.sum(1) != 0, torch.inf)

    model = ts.EnergyModel(energy, 16, states=(-1, 1))
    rows = model.decode(ts.exact.states(model))
    rows = rows[rows.sum(1) == 0]
    return Problem(
        model,
        lambda n, generator: rows[picks(-energy(rows), n, generator)],
        lambda n, generator: rows[picks(0 * energy(rows), n, generator)],
    )


def one_hot_groups() -> Problem:
    """Six groups of four bits, under a penalty of 30. The wrong rows ignore the fields."""
    fields = 0.5 * torch.randn(6, 4, generator=torch.Generator().manual_seed(0))
    within = torch.block_diag(*[1 - torch.eye(4)] * 6)

    def source(logits: Tensor) -> Source:
        def draw(n: int, generator: Generator) -> Tensor:
            chosen = torch.multinomial(logits.softmax(1), n, True, generator=generator)
            return one_hot(chosen.T, 4).flatten(1)

        return draw

    model = ts.Ising.from_binary(-60 * within, fields.flatten() + 30)
    return Problem(model, source(fields), source(0 * fields))


def hopfield() -> Problem:
    """Three orthogonal patterns on 32 spins at β = 2.5. The wrong rows lack one, in both signs."""
    patterns = torch.tensor([[1.0, 1, -1, -1], [1, -1, 1, -1], [1, -1, -1, 1]])
    spread = patterns.repeat_interleave(8, 1)
    model = ts.Ising((2.5 * spread.T @ spread / 32).fill_diagonal_(0))
    # The law depends only on the number of up spins in each of four blocks.
    ups = torch.cartesian_prod(*[torch.arange(9.0)] * 4)
    overlaps = (2 * ups - 8) @ patterns.T
    weights = 2.5 * overlaps.square().sum(1) / 64 - ((ups + 1).lgamma() + (9 - ups).lgamma()).sum(1)

    def source(log_weights: Tensor) -> Source:
        def draw(n: int, generator: Generator) -> Tensor:
            up = ups[picks(log_weights, n, generator)]
            return 2 * shuffled_within(torch.stack([8 - up, up], 2), 8, generator) - 1

        return draw

    lost = overlaps.abs().argmax(1) == 2
    return Problem(model, source(weights), source(weights.masked_fill(lost, -torch.inf)))


def cold_rbm() -> Problem:
    """32 visible units and two hidden ones, with four equal modes. The wrong rows lack one."""
    weights = 2.0 * torch.tensor([[1.0, 0], [0, 1]]).repeat_interleave(16, 0)
    weights *= 2.5 * (2 * torch.randint(2, (32, 1), generator=torch.Generator().manual_seed(0)) - 1)
    visible, hidden = -weights.sum(1) / 2, -weights.sum(0) / 2
    units = torch.cartesian_prod(*[torch.arange(2.0)] * 2)
    inputs = visible + units @ weights.T
    masses = units @ hidden + softplus(inputs).sum(1)

    def source(n_modes: int) -> Source:
        def draw(n: int, generator: Generator) -> Tensor:
            chances = inputs[picks(masses[:n_modes], n, generator)].sigmoid()
            return torch.bernoulli(chances, generator=generator)

        return draw

    return Problem(ts.RBM(weights, visible, hidden), source(4), source(3))


def cold_potts() -> Problem:
    """18 sites that all attract each other, in 3 states whose names differ from site to site.

    No swap of two states joins its three modes. The wrong rows lack one.
    """
    names = torch.rand(18, 3, generator=torch.Generator().manual_seed(0)).argsort(1)
    colours = one_hot(names.argsort(1), 3).float()
    model = ts.Potts(0.35 * torch.einsum("iac,jbc->ijab", colours, colours))
    counts = torch.cartesian_prod(*[torch.arange(19.0)] * 3)
    counts = counts[counts.sum(1) == 18]
    weights = (0.35 * counts * (counts - 1) / 2 - (counts + 1).lgamma()).sum(1)

    def source(log_weights: Tensor) -> Source:
        def draw(n: int, generator: Generator) -> Tensor:
            drawn = counts[picks(log_weights, n, generator), None]
            return names.T.gather(0, shuffled_within(drawn, 18, generator))

        return draw

    lost = counts.argmax(1) == 2
    return Problem(model, source(weights), source(weights.masked_fill(lost, -torch.inf)))


PROBLEMS = {
    "conserved sum": conserved_sum,
    "one-hot groups": one_hot_groups,
    "Hopfield": hopfield,
    "cold RBM": cold_rbm,
    "cold Potts": cold_potts,
}


@cache
def problem(name: str) -> Problem:
    return PROBLEMS[name]()


def trial(name: str, kind: str, seed: int, n_rows: int = N_ROWS) -> ts.Result:
    """One test of "wrong" rows, "right" rows, or right rows with a block "missing" from some."""
    model, right, wrong = problem(name)
    generator = torch.Generator().manual_seed(seed)
    rows = (wrong if kind == "wrong" else right)(n_rows, generator).float()
    if kind == "missing":
        rows[torch.rand(n_rows, generator=generator) < MISSING_ROWS, 2:] = torch.nan
    return ts.gof_test(model, rows, rng=seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--power-trials", type=int, default=200)
    parser.add_argument("--only", default="")
    arguments = parser.parse_args()
    sizes = {
        "wrong": arguments.power_trials,
        "right": arguments.trials,
        "missing": arguments.trials,
    }
    print(
        "| Model | Power | Level | Level, missing blocks | Decided, on every row | CPU ms a test |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for name in (name for name in PROBLEMS if arguments.only in name):
        cells, whole, times = [], 0, []
        for kind, n_trials in sizes.items():
            start, rejected = time.process_time(), 0
            for seed in range(n_trials):
                result = trial(name, kind, seed)
                rejected += result.pvalue <= 0.05
                whole += result.decided and result.rows_used == N_ROWS
            cells.append(f"{rejected / n_trials:.1%}")
            times.append(f"{1000 * (time.process_time() - start) / n_trials:.0f}")
        cells += [f"{whole:,} of {sum(sizes.values()):,}", " / ".join(times)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
