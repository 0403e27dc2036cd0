"""The family test: its level, its power and its findings."""

import copy

import numpy as np
import pytest
import torch

import torchstein as ts
from experiments.level import sources
from tests.calibration import assert_level

ISING = sources.random_ising(6, 0.1, 0.3, 0.0, degree=3)
TRIPLE = ts.FactorGraph(
    [2] * 6,
    [
        ((0, 2, 5), 0.4 * torch.tensor([[[-1, 1], [1, -1]], [[1, -1], [-1, 1]]])),
        ((0, 1), 0.5 * torch.eye(2)),
    ],
)


@pytest.mark.parametrize(
    ("truth", "n_rows", "trials"),
    [
        (ISING, 200, 60),
        (sources.random_ising(10, 0.1, 0.3, 0.0, degree=4), 30, 40),
        (sources.random_potts(4, 3), 700, 25),
    ],
    ids=["Ising", "few rows", "Potts"],
)
def test_level(truth, n_rows, trials, device):
    truth = copy.deepcopy(truth).to(device)
    pvalues = [
        ts.gof_test(
            truth, ts.exact.sample(truth, n_rows, rng=s), refit=True, n_resamples=19, rng=s
        ).pvalue
        for s in range(trials)
    ]
    assert_level(pvalues, slack=1.3)


def test_stopping_early_keeps_the_level_and_saves_draws():
    results = [
        ts.gof_test(ISING, sources.independent(ISING, 250, s), refit=True, rng=s) for s in range(60)
    ]
    assert_level([result.pvalue for result in results], slack=1.2)
    assert np.median([len(result.null_distribution) for result in results]) <= 39
    assert all(len(r.null_distribution) == 199 for r in results if r.pvalue <= 0.05)


def test_the_users_penalty_does_not_enter():
    rows = sources.independent(ISING, 300, 0)
    plain, lasso = (ts.gof_test(ts.fit(ts.Ising, rows, l1=l1), rows, rng=0) for l1 in (0, 0.2))
    assert plain.pvalue == pytest.approx(lasso.pvalue, abs=0.1)


def test_a_triple_is_found_with_its_raw_moments(device):
    rows = ts.exact.sample(TRIPLE, 1000, rng=0).to(device)
    result = ts.gof_test(ts.fit(ts.Ising, rows), rows, rng=0)
    finding = result.findings[0]
    assert (result.pvalue, finding.kind, finding.sites, finding.direction) == (
        0.001,
        "triple",
        (0, 2, 5),
        1,
    )
    moment = (rows - rows.mean(0))[:, [0, 2, 5]].prod(1).mean()
    assert finding.observed == pytest.approx(float(moment), rel=1e-3)
    assert abs(finding.expected) < 0.1 * finding.observed


def test_an_edge_outside_the_allowed_graph_is_found():
    graph = ts.Ising.lattice((3, 3)).couplings.detach()
    couplings = graph.clone()
    couplings[0, 4] = couplings[4, 0] = 0.3
    rows = ts.exact.sample(ts.Ising(couplings), 1000, rng=0)
    result = ts.gof_test(ts.fit(ts.Ising, rows, graph=graph != 0), rows, rng=0)
    assert result.findings[0].sites == (0, 4)
    assert not result.pair_scores[(graph != 0).numpy()].any()


def test_categorical_sites_that_interact_are_not_independent():
    rows = sources.independent(sources.random_potts(4, 3), 1000, 0)
    result = ts.gof_test(ts.fit(ts.Independent, rows), rows, n_resamples=39, rng=0)
    assert (result.pvalue, result.findings[0].kind) == (0.025, "pair")


def test_a_users_fit_has_level_and_power():
    def pvalue(truth, seed):
        rows, refit = sources.independent(truth, 300, seed), lambda x: ts.fit(ts.Ising, x)
        return ts.gof_test(ISING, rows, refit=refit, n_resamples=9, rng=seed).pvalue

    assert_level([pvalue(ISING, seed) for seed in range(30)], levels=(0.1, 0.5), slack=1.2)
    assert [pvalue(TRIPLE, seed) for seed in range(3)] == [0.1] * 3


def test_one_network_with_cliques_is_not_a_random_graph():
    cliques = torch.block_diag(*[1 - torch.eye(4)] * 4)
    result = ts.gof_test(
        ts.fit(ts.ERGM, cliques, terms=["edges"], rng=0), cliques, n_resamples=39, rng=0
    )
    assert (result.question, result.pvalue) == ("family", 0.025)


def test_level_on_one_network():
    truth = ts.ERGM(12, {"edges": -1.0})
    graphs = ts.sample(truth, 25, rng=0)
    pvalues = [
        ts.gof_test(truth, g, refit=True, n_resamples=9, rng=s).pvalue for s, g in enumerate(graphs)
    ]
    assert_level(pvalues, levels=(0.1, 0.5), slack=1.3)


def test_lsat_is_ising_but_not_independent(shared):
    data = ts.read(shared / "data/lsat6/lsat6.csv")
    ising, coins = (ts.gof_test(ts.fit(f, data), data, rng=0) for f in (ts.Ising, ts.Independent))
    assert ising.pvalue > 0.2
    assert coins.pvalue <= 0.005
    assert ising.effective_rows == 1000


@pytest.mark.parametrize("name", ["nltcs/nltcs.train.data", "scotus/SCOTUS_n9_N895_Data.dat"])
def test_real_data_shows_higher_orders(shared, name):
    data = ts.read(shared / "data" / name)
    result = ts.gof_test(ts.fit(ts.Ising, data), data, n_resamples=79, rng=0)
    assert result.pvalue == 1 / 80
    assert result.findings[0].kind in {"triple", "population"}
    assert all(np.sign(f.observed - f.expected) == f.direction for f in result.findings)


def test_fewer_values_than_a_fit_can_reproduce_cannot_decide():
    result = ts.gof_test(ISING, sources.independent(ISING, 6, 0), refit=True, rng=0)
    assert (result.decided, result.pvalue) == (False, 1)
    assert "needs 14 independent rows" in result.obstacle


def test_pairs_outside_the_graph_of_a_k_pairwise_family_are_probed():
    couplings = torch.zeros(8, 8)
    couplings[1, 6] = couplings[6, 1] = 0.5
    rows = ts.exact.sample(ts.Ising(couplings), 500, rng=0)
    result = ts.gof_test(ts.fit(ts.KPairwise, rows, graph=torch.zeros(8, 8)), rows, rng=0)
    assert result.findings[0].sites == (1, 6)


@pytest.mark.parametrize(
    ("family", "options", "saturated"),
    [
        (ts.Ising, {"n_sites": 2}, True),
        (ts.Ising, {}, False),
        (ts.FactorGraph, {"scopes": [(0, 1, 2)]}, True),
        (ts.BayesianNetwork, {"scopes": [(0, 1), (0, 1, 2)]}, True),
        (ts.BayesianNetwork, {"scopes": [(0, 1, 2)]}, False),
        (ts.LatentClass, {"n_classes": 2}, True),
    ],
)
def test_a_saturated_family_says_that_it_cannot_fail(family, options, saturated):
    options = dict(options)
    rows = sources.independent(ISING, 500, 0)[:, : options.pop("n_sites", 3)]
    result = ts.gof_test(ts.fit(family, rows, rng=0, **options), rows, n_resamples=19, rng=0)
    assert ("saturated" in str(result), result.decided) == (saturated, not saturated)


def test_what_a_family_test_does_not_compute_is_none():
    rows = sources.independent(ISING, 300, 0)
    values = ts.gof_test(ts.fit(ts.Independent, rows), rows, rng=0).to_dict()
    assert (values["effect_size"], values["effect_error"]) == (None, None)


def test_the_graph_that_a_lasso_chose_can_be_tested():
    truth = ts.Ising.lattice((3, 3), coupling=0.3, periodic=False)
    rows = ts.exact.sample(truth, 1500, rng=0)
    chosen, too_sparse = (ts.fit(ts.Ising, rows, l1=l1) for l1 in ("ebic", 0.63))
    assert "on all 36 edges, with 45 parameters" in ts.gof_test(chosen, rows, rng=0).hypothesis
    result = ts.gof_test(chosen, rows, refit="graph", rng=0)
    assert "on 12 of 36 edges, with 21 parameters" in result.hypothesis
    assert result.pvalue > 0.01
    missed = ts.gof_test(too_sparse, rows, refit="graph", rng=0)
    pair = next(finding.sites for finding in missed.findings if finding.kind == "pair")
    assert (too_sparse.couplings[pair] == 0, truth.couplings[pair] > 0) == (True, True)


def test_the_jackknife_takes_over_where_chains_do_not_mix(monkeypatch):
    def stuck(*_):
        raise ts.MixingError("stuck")

    rows = ts.exact.sample(TRIPLE, 250, rng=0)
    assert ts.gof_test(ISING, rows, refit=True, n_resamples=19, rng=0).route == "simulation"
    monkeypatch.setattr("torchstein.sampling.entry.Sampler.draw", stuck)
    result = ts.gof_test(ISING, rows, refit=True, rng=0)
    assert (result.route, result.findings[0].sites) == ("jackknife", (0, 2, 5))


def test_a_few_wrong_pairs_in_adjacent_columns_are_named():
    couplings = torch.diag(torch.tensor([0.2, 0, 0.2, 0, 0.2]), 1)
    rows = ts.exact.sample(ts.Ising(couplings + couplings.T), 2000, rng=0)
    result = ts.gof_test(ts.fit(ts.Independent, rows), rows, rng=0)
    assert {finding.sites for finding in result.findings[:3]} == {(0, 1), (2, 3), (4, 5)}
