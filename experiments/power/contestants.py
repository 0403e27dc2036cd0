"""The tests that are compared. Each gives one p-value for each of its variants."""

from functools import cache

import numpy as np
import torch
from scipy.optimize import brentq
from torch import Generator, Tensor

import torchstein as ts
from experiments.power.problems import Instance
from torchstein.discrepancy.kdsd import kdsd_test
from torchstein.goodness.combination import pvalue, share_at_least

BANDWIDTHS = (1.0, 4.0, 16.0)
PEER_DRAWS = 199
POOL = 20_000


def default(problem: Instance, codes: Tensor, generator: Generator) -> list[float]:
    rows = problem.model.decode(codes)
    return [ts.gof_test(problem.model, rows, refit=False, rng=generator).pvalue]


def kdsd(problem: Instance, codes: Tensor, generator: Generator) -> list[float]:
    statistic, draws = kdsd_test(problem.model, codes, PEER_DRAWS, generator, BANDWIDTHS)
    return published_and_combined(torch.cat([statistic[None], draws]))


def mmd(problem: Instance, codes: Tensor, generator: Generator) -> list[float]:
    """A permutation test against as many rows from the model, with the same kernels."""
    m, d = codes.shape
    both = torch.cat([codes, problem.rows_of(problem.model, m, generator)])
    if problem.model.n_states == 2:
        features, offset = (2.0 * both - 1) / 2**0.5, d / 2
    else:
        features, offset = torch.nn.functional.one_hot(both.long()).flatten(1).float(), d
    sides = torch.rand(PEER_DRAWS + 1, 2 * m, generator=generator).argsort(1) < m
    sides[0] = torch.arange(2 * m) < m
    sides, totals = 2.0 * sides - 1, torch.zeros(PEER_DRAWS + 1, len(BANDWIDTHS))
    for start in range(0, 2 * m, 256):
        rows = slice(start, start + 256)
        closeness = (features[rows] @ features[start:].T - offset) / d
        for k, bandwidth in enumerate(BANDWIDTHS):
            kernel = (bandwidth * closeness).exp_().triu_(1)
            totals[:, k] += ((sides[:, start:] @ kernel.T) * sides[:, rows]).sum(1)
    return published_and_combined(totals.double() - totals.double().mean(0))


def oracle(problem: Instance, codes: Tensor, generator: Generator) -> list[float]:
    """The likelihood-ratio test that is told the truth."""
    offsets, pool = null_pool(problem)
    picks = torch.randint(POOL, (PEER_DRAWS, len(codes)), generator=generator)
    draws = torch.cat([log_ratio(problem, offsets, codes).sum()[None], pool[picks].sum(1)])
    return [pvalue(draws.numpy())]


def published_and_combined(draws: Tensor) -> list[float]:
    """p for the first bandwidth alone, and for the harmonic mean over all of them."""
    columns = draws.numpy().T
    return [pvalue(columns[0]), pvalue(sum(1 / share_at_least(c, c) for c in columns))]


@torch.no_grad()
def excess(source: ts.Model, model: ts.Model, codes: Tensor) -> Tensor:
    return (source.log_density(codes) - model.log_density(codes)).double()


def log_ratio(problem: Instance, offsets: list[float], codes: Tensor) -> Tensor:
    parts = [
        excess(source, problem.model, codes) + np.log(share) - offset
        for (share, source), offset in zip(problem.truth, offsets, strict=True)
    ]
    return torch.stack(parts).logsumexp(0)


@cache
def null_pool(problem: Instance) -> tuple[list[float], Tensor]:
    """Each part's log normalising constant, relative to the model's, and null log-ratios."""
    generator = Generator().manual_seed(1)
    rows, offsets = problem.rows_of(problem.model, POOL, generator), []
    for _, source in problem.truth:
        if len(problem.truth) == 1:
            offsets.append(0.0)
            continue
        both = torch.cat([rows, problem.rows_of(source, POOL, generator)])
        ratios = excess(source, problem.model, both)
        # Bennett's acceptance ratio.
        offsets.append(brentq(lambda c, r=ratios: float((r - c).sigmoid().mean()) - 0.5, -1e3, 1e3))
    return offsets, log_ratio(problem, offsets, rows)


CONTESTANTS = {"torchstein": default, "KDSD": kdsd, "MMD": mmd, "oracle": oracle}
