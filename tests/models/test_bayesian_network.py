import numpy as np
import pytest
import torch

import torchstein as ts
from tests.calibration import assert_level
from tests.models.contract import ModelContract

LAWS = [
    ((2, 0, 1), [[[0.9, 0.1, 0.0], [0.2, 0.3, 0.5]], [[0.4, 0.4, 0.2], [0.1, 0.2, 0.7]]]),
    ((0,), [0.3, 0.7]),
    ((1, 3), [[0.8, 0.2], [0.5, 0.5], [0.25, 0.75]]),
    ((2,), [0.6, 0.4]),
]
SIZES = (2, 3, 2, 2)


def network(laws=LAWS, sizes=SIZES, **options):
    return ts.BayesianNetwork(sizes, [(s, torch.tensor(t).log()) for s, t in laws], **options)


class TestBayesianNetwork(ModelContract):
    def build(self):
        model = network(names="abcd")
        # The parameters are logits, so a shift of them all changes nothing.
        for value in model.parameters():
            value.data += 0.5
        return model

    def log_weight(self, row):
        return sum(torch.tensor(t)[tuple(row[i] for i in s)].log() for s, t in LAWS)


def test_any_parameters_keep_the_independences(device):
    model = network(names="abcd").to(device)
    assert model.parents == {"a": (), "b": ("c", "a"), "c": (), "d": ("b",)}
    for value in model.parameters():
        value.data += 2 * torch.arange(len(value), device=device).sin()
    law = model.log_density(ts.exact.states(model)).exp().view(SIZES).detach()
    roots = law.sum((1, 3))
    torch.testing.assert_close(roots, roots.sum(1).outer(roots.sum(0)))


def test_the_fit_is_the_conditional_frequencies(device):
    rows = ts.sample(network().to(device), 2000, rng=0).long()
    fitted = ts.fit(ts.BayesianNetwork, rows, scopes=[(2, 0, 1), (1, 3)], l2=0)
    for scope, table in fitted.factors:
        counts = np.zeros(table.shape)
        np.add.at(counts, tuple(rows[:, scope].T.cpu().numpy()), 1)
        expected = counts / counts.sum(-1, keepdims=True)
        np.testing.assert_allclose(table.exp().detach().cpu(), expected, atol=2e-3)


def test_a_rare_state_stays_rare_under_many_parents():
    rare = torch.tensor([0.999, 0.001]).expand(8, 8, 2).tolist()
    truth = network([((0,), [1 / 8] * 8), ((1,), [1 / 8] * 8), ((0, 1, 2), rare)], (8, 8, 2))
    assert (
        ts.sample(ts.fit(truth, ts.sample(truth, 3000, rng=0)), 20_000, rng=1)[:, 2].mean() < 0.004
    )


def test_the_family_test_finds_parents_that_are_not_independent():
    logs = [(scope, torch.tensor(table).log()) for scope, table in LAWS]
    rows = ts.sample(ts.FactorGraph(SIZES, [*logs, ((0, 2), torch.eye(2))]), 600, rng=0)
    result = ts.gof_test(network(), rows, refit=True, n_resamples=99, rng=0)
    assert result.pvalue == 0.01
    assert (0, 2) in [finding.sites for finding in result.findings]


def test_the_family_test_keeps_the_level():
    sets = ts.exact.sample(network(), 60 * 300, rng=0).split(300)
    pvalues = [
        ts.gof_test(network(), rows, refit=True, n_resamples=9, rng=k).pvalue
        for k, rows in enumerate(sets)
    ]
    assert_level(pvalues, levels=(0.1, 0.2, 0.5))


@pytest.mark.parametrize(
    ("laws", "message"),
    [
        ([((0,), [0.5, 0.5])], "no table for '1'"),
        ([((0,), [0.5, 0.5])] * 2, "last in two tables"),
        ([((0,), [0.5, 0.5]), ((0, 1), [[0.9, 0.3], [0.1, 0.7]])], "sum to (1.2|0.8)"),
        ([((0,), [0.5, 0.5]), ((0, 1), [[0.0, 0.0], [0.3, 0.7]])], "sum to 0,"),
        ([(scope, [[0.5, 0.5]] * 2) for scope in [(0, 1), (1, 0)]], "no cycle"),
    ],
)
def test_bad_networks_are_named(laws, message):
    with pytest.raises(ValueError, match=message):
        network(laws, (2, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "scopes="), ({"graph": np.eye(2)}, "scopes="), ({"scopes": [(0, 1), (1, 0)]}, "cycle")],
)
def test_a_fit_needs_arrows(options, message):
    with pytest.raises(ValueError, match=message):
        ts.fit(ts.BayesianNetwork, [[0, 1], [1, 0]], **options)
