"""Dependent, incomplete, counted and weighted rows, for given and fitted models."""

import copy

import numpy as np
import pytest
import torch

import torchstein as ts
from experiments.level import given_rows, sources
from tests.calibration import assert_level

MODEL = sources.random_ising(6, 0.1, 0.3, 0.0, degree=3)
WRONG = ts.Ising(MODEL.couplings.detach(), MODEL.fields.detach() + torch.eye(6)[2] * 0.6)
TRIPLE = ts.FactorGraph(
    [2] * 6,
    [((0, 2, 5), 0.8 * torch.tensor([[[-1, 1], [1, -1]], [[1, -1], [-1, 1]]]))],
    states=(-1, 1),
)
WEAK_TRIPLE = ts.FactorGraph(
    [2] * 6, [((0, 2, 5), 0.25 * TRIPLE.factors[0][1].detach())], states=(-1, 1)
)
MEAN = float(ts.exact.expectation(MODEL, lambda x: x[:, 2]))
SOURCES = {
    "chain": (given_rows.sticky(1500, 6), "signs"),
    "groups": (given_rows.groups([20] * 60, 0.5), "signs"),
    "twins": (given_rows.groups([2] * 200, 0.95), "signs"),
    "missing": (given_rows.missing(400, 0.3), "exact"),
    "counts": (given_rows.counts(400), "exact"),
    "weights": (given_rows.weights(1000, 0.8), "signs"),
    "importance": (given_rows.importance(1000, ts.Independent(torch.zeros(6))), "signs"),
}


@pytest.mark.parametrize("name", SOURCES)
def test_power_for_a_given_model(name):
    source, route = SOURCES[name]
    result = ts.gof_test(MODEL, **source(WRONG, 0), rng=0)
    assert result.route == route
    assert result.pvalue <= 0.01
    assert (2,) in [finding.sites for finding in result.findings]


@pytest.mark.parametrize("name", SOURCES)
def test_a_family_test_has_power_from_every_row(name, device):
    arguments = SOURCES[name][0](TRIPLE, 0)
    result = ts.gof_test(copy.deepcopy(MODEL).to(device), **arguments, refit=True, rng=0)
    assert result.pvalue <= 0.01
    assert result.findings[0].sites == (0, 2, 5)
    assert result.rows_used >= result.n_rows - 2  # A row may have no value at all.


def test_a_chain_is_rejected_only_if_it_is_declared_independent(device):
    model, rows = copy.deepcopy(MODEL).to(device), sources.sticky(MODEL, 3000, 10, 0)
    assert ts.gof_test(model, rows, independent=True, rng=0).pvalue == 0.001
    result = ts.gof_test(model, rows, rng=0)
    assert result.pvalue > 0.01
    assert 220 < result.effective_rows < 380
    assert "autocorrelation time" in result.notes[0]


def test_rows_declared_dependent_are_tested_in_blocks():
    result = ts.gof_test(MODEL, sources.independent(MODEL, 500, 0), independent=False, rng=0)
    assert (result.route, result.rows_used) == ("signs", 500)


def test_a_chain_that_dwells_in_one_mode_is_not_rejected_for_it():
    cold = ts.Ising.lattice((6, 6), coupling=0.7)
    rows = torch.stack([sources.glauber(cold, 1500, 0.5, seed) for seed in range(10)])
    assert rows.mean((1, 2)).abs().min() > 0.9
    assert sum(ts.gof_test(cold, x, n_resamples=99, rng=0).pvalue <= 0.05 for x in rows) <= 3


def test_one_slow_column_costs_the_other_probes_nothing():
    def rejected(seed):
        slow = sources.sticky(MODEL, 600, 40, seed)[:, :1]
        rows = torch.cat([sources.independent(WEAK_TRIPLE, 600, seed), slow], 1)
        result = ts.gof_test(ts.fit(ts.Ising, rows), rows, n_resamples=99, rng=seed)
        assert (result.route, result.rows_used) == ("jackknife", 600)
        return result.pvalue <= 0.05

    assert sum(map(rejected, range(20))) >= 16


def test_rows_sorted_by_an_absent_column_get_a_verdict():
    rows = sources.sorted_by_absent(sources.independent(WRONG, 1000, 0), 0)
    result = ts.gof_test(MODEL, rows, rng=0)
    assert (result.route, result.rows_used) == ("signs", 1000)
    assert result.pvalue <= 0.05


@pytest.mark.parametrize("refit", [False, True])
def test_too_little_independent_data_cannot_decide(refit):
    few_groups = sources.grouped(MODEL, torch.full((5,), 100), 0.5, 0)
    few_changes = sources.independent(MODEL, 3, 1)[[0, 1, 2, 1]].repeat_interleave(200, 0)
    for arguments in ({"data": few_changes}, few_groups):
        result = ts.gof_test(MODEL, **arguments, refit=refit, rng=0)
        assert (result.decided, result.pvalue, result.findings) == (False, 1, ())
        assert (result.gap, result.discrepancy) == (None, None)
        assert "cannot decide" in str(result)


def test_a_few_long_chains_are_cut_into_blocks():
    rows = torch.stack([sources.sticky(WRONG, 600, 4, seed) for seed in range(3)], 1).flatten(0, 1)
    result = ts.gof_test(MODEL, rows, groups=torch.arange(1800) % 3, rng=0)
    assert (result.route, result.decided) == ("signs", True)
    assert result.pvalue <= 0.01


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"groups": np.arange(300)[::-1] // 100},
        {"weights": np.arange(300)},
        {"counts": np.arange(300) % 3},
        {"refit": True},
    ],
    ids=lambda options: next(iter(options), "chain"),
)
def test_an_impossible_row_is_reported_by_the_users_index(options):
    model = ts.FactorGraph([2] * 4, [((0, 1), torch.tensor([[0, 0], [0, -torch.inf]]))])
    rows = sources.sticky(model, 300, 20, 0)
    rows[10], rows[200] = torch.nan, 1
    result = ts.gof_test(model, rows, **options, rng=0)
    assert (result.pvalue, result.findings[0].kind, result.findings[0].rows) == (
        0.001,
        "impossible",
        (200,),
    )


def test_missing_values_are_counted_and_empty_rows_add_nothing():
    rows = sources.independent(MODEL, 100, 0)
    rows[:10], rows[50, 3] = torch.nan, torch.nan
    result = ts.gof_test(MODEL, rows, rng=0)
    assert (result.n_rows, result.effective_rows, result.n_missing) == (100, 90, 61)
    with pytest.raises(ValueError, match="every value"):
        ts.gof_test(MODEL, rows[:10])


def test_counts_raise_the_sample_size_and_weights_never_do():
    rows = sources.independent(MODEL, 100, 0)
    plain = ts.gof_test(MODEL, rows, rng=0)
    assert ts.gof_test(MODEL, rows, weights=np.full(100, 50.0), rng=0).pvalue == plain.pvalue
    assert ts.gof_test(MODEL, rows, weights=1 + 50 * np.arange(100), rng=0).effective_rows < 100
    assert ts.gof_test(MODEL, rows, counts=np.full(100, 50), rng=0).effective_rows == 5000


def test_the_weighted_law_is_what_is_tested():
    arguments = sources.reweighted(MODEL, WRONG, 2000, 0)
    assert ts.gof_test(MODEL, **arguments, rng=0).pvalue > 0.01
    assert ts.gof_test(WRONG, **arguments, rng=0).pvalue <= 0.01


@pytest.mark.parametrize("statistic", [None, lambda model, x: (x[:, 2].mean() - MEAN).abs()])
def test_a_group_counts_by_its_total_weight(statistic):
    """Rows with one state come ten times over, each at a tenth of the weight."""
    rows = sources.independent(MODEL, 400, 0)
    sizes = torch.where(rows[:, 2] > 0, 10, 1)
    groups = torch.repeat_interleave(sizes)
    options = {"groups": groups, "weights": 1 / sizes[groups], "statistic": statistic}
    result = ts.gof_test(MODEL, rows[groups], **options, rng=0)
    assert result.pvalue > 0.01
    assert result.effective_rows == pytest.approx(400, rel=0.01)


def test_rare_events_that_come_in_clumps_keep_the_level():
    model = ts.Independent(torch.full((6,), -1.6))
    groups = torch.arange(400).repeat_interleave(15)
    sets = ts.exact.sample(model, 60 * 400, rng=0).view(60, 400, 6)
    results = [ts.gof_test(model, x[groups], groups=groups, n_resamples=99, rng=0) for x in sets]
    assert_level([result.pvalue for result in results], uniform=False)
    assert (results[0].rows_used, results[0].effective_rows) == (6000, pytest.approx(400, rel=0.3))


def test_tick_boxes_are_not_taken_for_rows_of_ones():
    ticked = (sources.independent(MODEL, 300, 0) > 0).float()
    table = ticked.where(ticked > 0, torch.nan)
    with pytest.raises(ValueError, match="ticks=True"):
        ts.gof_test(MODEL, table)
    assert ts.gof_test(MODEL, ts.as_data(table, ticks=True), rng=0).pvalue > 0.01
