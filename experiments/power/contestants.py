"""The tests that are compared. Each gives one p-value for each of its variants."""

import torch
from torch import Generator, Tensor

from experiments.power import peers
from experiments.power.problems import Instance
from torchstein.discrepancy.kdsd import kdsd_test
from torchstein.goodness.combination import pvalue, share_at_least
from torchstein.goodness.entry import NULLS
from torchstein.goodness.options import Options
from torchstein.goodness.plan import make_plan
from torchstein.goodness.question import Question
from torchstein.goodness.rows import Rows

BANDWIDTHS = (1.0, 4.0, 16.0)


def default(problem: Instance, codes: Tensor, generator: Generator) -> list[float]:
    """The p-value of ``gof_test``, without its far moves or the work of explaining a rejection."""
    model = problem.model
    rows = Rows.of(model, model.encode(model.decode(codes)), None)
    plan = make_plan(Question(model, family=False), rows, Options(False, None), generator)
    with torch.no_grad():
        draws = NULLS[plan.route](plan, generator)
    tally = draws.rows.tally
    tails = tally.outliers.findings(tally.n_rows) + tally.parities.findings()
    return [min([pvalue(draws.statistics), *(f.pvalue for f in tails if plan.route == "exact")])]


def kdsd(problem: Instance, codes: Tensor, generator: Generator) -> list[float]:
    """p for the published bandwidth alone, and for the harmonic mean over all of them."""
    statistic, draws = kdsd_test(problem.model, codes, 499, generator, BANDWIDTHS)
    columns = torch.cat([statistic[None], draws]).numpy().T
    return [pvalue(columns[0]), pvalue(sum(1 / share_at_least(c, c) for c in columns))]


PEERS = {"moments": peers.moments, "KDSD": kdsd, "MMD": peers.mmd, "classifier": peers.classifier}
CONTESTANTS = {"torchstein": default, **PEERS}
