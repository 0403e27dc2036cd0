"""The tests that are compared. Each gives one p-value for each of its variants."""

import torch
from torch import Generator, Tensor

import torchstein as ts
from experiments.power import peers
from experiments.power.problems import Instance
from torchstein.discrepancy.kdsd import kdsd_test
from torchstein.goodness.combination import pvalue, share_at_least

BANDWIDTHS = (1.0, 4.0, 16.0)


def default(problem: Instance, codes: Tensor, generator: Generator) -> list[float]:
    rows = problem.model.decode(codes)
    return [ts.gof_test(problem.model, rows, refit=False, rng=generator).pvalue]


def kdsd(problem: Instance, codes: Tensor, generator: Generator) -> list[float]:
    """p for the published bandwidth alone, and for the harmonic mean over all of them."""
    statistic, draws = kdsd_test(problem.model, codes, peers.N_DRAWS, generator, BANDWIDTHS)
    columns = torch.cat([statistic[None], draws]).numpy().T
    return [pvalue(columns[0]), pvalue(sum(1 / share_at_least(c, c) for c in columns))]


PEERS = {"moments": peers.moments, "KDSD": kdsd, "MMD": peers.mmd, "classifier": peers.classifier}
CONTESTANTS = {"torchstein": default, **PEERS}
