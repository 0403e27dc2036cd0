"""Every kind of rows, tested as a table, as a stream, or as one rank's share."""

import torch

import torchstein as ts
from experiments.level import given_rows, sources

DENSE = sources.random_ising(6, 0.1, 0.3, 0.0, degree=3)
SPARSE = sources.random_ising(6, 0.1, 0.1, -1.3, degree=3)
SOURCES = {
    "independent": (DENSE, given_rows.missing(2000, 0)),
    "grouped": (DENSE, given_rows.groups([20] * 100, 0.5)),
    "serial": (DENSE, given_rows.sticky(2000, 4)),
    "sparse": (SPARSE, given_rows.groups([10] * 200, 0.5)),
    "weighted": (DENSE, given_rows.weights(2000, 0.8)),
    "incomplete": (DENSE, given_rows.missing(2000, 0.2)),
}


def verdicts(name, rank=None, in_batches=False):
    """For the true model, for one with a wrong field, and for the family."""
    truth, source = SOURCES[name]
    arguments = source(truth, 0)
    if rank is not None:
        share = slice(800, None) if rank else slice(800)
        arguments = {key: value[share] for key, value in arguments.items()}
    rows = arguments.pop("data")
    wrong = ts.Ising(
        truth.weights.detach(), truth.fields.detach() - 0.6 * torch.eye(6)[2], edges=truth.edges
    )
    options = arguments | {"distributed": rank is not None, "rng": 0}
    return [
        ts.gof_test(
            model, iter(rows.split(150)) if in_batches else rows, refit=refit, **options
        ).to_dict()
        for model, refit in [(truth, False), (wrong, False), (truth, True)]
    ]
