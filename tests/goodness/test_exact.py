"""The test of a given model on independent rows: its level, power, findings and gap."""

import numpy as np
import pytest
import torch
from scipy.stats import binom

import torchstein as ts
from experiments.level.sources import independent, random_ising, random_potts
from experiments.power import problems
from tests.calibration import FALSE_ALARM, assert_level
from torchstein.goodness.tails.outliers import _log_evalues

MODELS = {
    "hot": lambda: random_ising(6, 0.1, 0.3, -0.1, degree=3),
    "cold": lambda: ts.Ising.lattice((2, 3), coupling=0.8, periodic=False),
    "sparse": lambda: ts.Ising.from_binary(0.3 * (1 - torch.eye(7)), torch.full((7,), -3.7)),
    "potts": lambda: random_potts(3, 3),
}


def pvalues(model, truth, n_rows, n_trials, device):
    sets = independent(truth, n_trials * n_rows, 0).view(n_trials, n_rows, -1)
    model = model.to(device)
    return [ts.gof_test(model, x, n_resamples=199, rng=k).pvalue for k, x in enumerate(sets)]


@pytest.mark.parametrize("n_rows", [1, 5, 100])
@pytest.mark.parametrize("name", MODELS)
def test_level(name, n_rows, device):
    found = pvalues(MODELS[name](), MODELS[name](), n_rows, 100, device)
    assert_level(found, uniform=n_rows == 100)


def test_the_seed_that_drew_the_rows_may_also_test_them(device):
    model = MODELS["hot"]().to(device)
    rows = [ts.sample(model, 30, rng=k, sweeps=20) for k in range(200)]
    assert_level([ts.gof_test(model, x, n_resamples=99, rng=k).pvalue for k, x in enumerate(rows)])


@pytest.mark.parametrize(
    ("name", "n_rows"),
    [("temperature", 350), ("edge_noise", 320), ("dense_noise", 540), ("local_triples", 430)],
)
def test_power(name, n_rows, device):
    generator, rejected = torch.Generator().manual_seed(0), 0
    for k in range(24):
        case = problems.instance(getattr(problems, name), k % 2)
        model = ts.Ising(case.model.couplings).to(device)
        rejected += ts.gof_test(model, case.draw(n_rows, generator), rng=k).pvalue <= 0.05
    assert rejected >= binom.ppf(FALSE_ALARM, 24, 0.8)


@pytest.mark.parametrize(
    ("name", "kind", "sites"), [("one_edge", "pair", (0, 55)), ("one_field", "site", (7,))]
)
@pytest.mark.parametrize("n_rows", [2000, 20_000])
def test_one_error_gives_one_leading_finding(name, kind, sites, n_rows):
    case = problems.instance(getattr(problems, name), 0)
    result = ts.gof_test(case.model, case.draw(n_rows, torch.Generator().manual_seed(0)), rng=0)
    first, *others = result.findings
    assert (first.kind, first.sites, first.direction) == (kind, sites, 1)
    assert first.observed > first.expected
    assert all(abs(other.score) < 5.5 for other in others)
    scores = result.pair_scores if kind == "pair" else result.site_scores
    assert scores[sites] == scores.max()


def test_two_errors_give_two_findings():
    model = problems.lattice()
    truth = problems.changed(model, -0.3 * problems.link(100, 20, 77), 0.3 * torch.eye(100)[7])
    found = ts.gof_test(model, ts.sample(truth, 3000, rng=0), rng=0).findings
    assert {(f.sites, f.direction) for f in found[:2]} == {((20, 77), -1), ((7,), 1)}


def test_a_categorical_finding_names_its_states(device):
    model = random_potts(6, 4)
    couplings = model.couplings.detach().clone()
    couplings[1, 4, 2, 0] += 1.5
    couplings[4, 1, 0, 2] += 1.5
    rows = ts.exact.sample(ts.Potts(couplings, model.fields), 3000, rng=0)
    result = ts.gof_test(model.to(device), rows, rng=0)
    assert any((f.sites, f.states) == ((1, 4), (2, 0)) for f in result.findings[:3])
    assert result.pair_scores[1, 4] == result.pair_scores.max()


def test_a_missing_mode_is_noticed(device):
    model = ts.Ising.lattice((6, 6), coupling=0.8).to(device)
    rows = ts.sample(model, 100, rng=0)
    assert ts.gof_test(model, rows, rng=0).pvalue > 0.001
    assert (
        ts.gof_test(model, rows * rows.sum(1, keepdim=True).sign().clamp(-1, 1), rng=0).pvalue
        < 0.01
    )


@pytest.mark.parametrize(("n_sites", "sites"), [(100, (3, 47, 81)), (20, (0, 2, 5, 7, 11, 13, 19))])
def test_a_parity_beyond_the_portfolio_is_named(n_sites, sites, device):
    model = ts.Independent(torch.zeros(n_sites)).to(device)
    rows = ts.sample(model, 600, rng=0).sign().clamp(min=0) * 2 - 1
    rows[:300, sites[0]] = rows[:300, sites[1:]].prod(1)
    result = ts.gof_test(model, rows, rng=0)
    assert (result.pvalue, result.findings[0].sites) == (0.001, sites)
    assert result.findings[0].direction == 1
    assert result.findings[0].observed == pytest.approx(float(rows[:, sites].prod(1).mean()))


def test_the_level_holds_where_parities_are_searched(device):
    model = problems.lattice(0.35, 9)
    assert_level(pvalues(problems.lattice(0.35, 9), model, 60, 100, device))


def test_one_gross_outlier_is_named(device):
    model = ts.Ising.from_binary(0.05 * (1 - torch.eye(40)), torch.full((40,), -3.7)).to(device)
    rows = ts.sample(model, 2000, rng=0)
    rows[123, :25] = 1
    result = ts.gof_test(model, rows, rng=0)
    assert (result.pvalue, result.findings[0].rows) == (0.001, (123,))


def test_row_evalues_have_mean_one():
    model = random_ising(4, 0.1, 0.3, -0.1, degree=3)
    states, chances = ts.exact.states(model), ts.exact.probabilities(model)
    with torch.no_grad():
        evalues = _log_evalues(
            model, states.repeat(4000, 1), torch.Generator().manual_seed(0)
        ).exp()
    assert float(evalues.view(4000, -1).mean(0) @ chances) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("name", ["hot", "potts"])
def test_the_gap_is_a_useful_lower_bound(name, device):
    model = MODELS[name]()
    truth = type(model)(1.5 * model.couplings, 2 * model.fields)
    true_gap = ts.exact.gap(model, truth)
    sets = independent(truth, 40 * 1500, 0).view(40, 1500, -1)
    model = model.to(device)
    gaps = np.array([ts.gof_test(model, x, n_resamples=99, rng=k).gap for k, x in enumerate(sets)])
    assert (gaps > true_gap).sum() <= binom.isf(FALSE_ALARM, 40, 0.05)
    assert np.median(gaps) > 0.4 * true_gap


def test_the_calibration_curve_of_a_true_model_is_the_diagonal(device):
    model = MODELS["hot"]().to(device)
    chance, frequency, cases = ts.gof_test(
        model, ts.sample(model, 5000, rng=0), rng=0
    ).calibration.T
    assert (np.abs(chance - frequency) < 2.5 / np.sqrt(cases)).all()


@pytest.mark.parametrize("n_sites", [1, 2, 1100])
def test_constant_rows_of_any_width_give_a_finite_result(n_sites, device):
    model = ts.Independent(torch.zeros(n_sites)).to(device)
    result = ts.gof_test(model, torch.ones(50, n_sites), rng=0)
    assert result.pvalue == 0.001
    assert np.isfinite([result.statistic, result.gap, result.discrepancy, result.effect_size]).all()


def test_a_model_without_names_reports_those_of_the_columns():
    rows = ts.sample(ts.Independent([0.0, 1.0, 0.0]), 200, rng=0)
    result = ts.gof_test(ts.Independent([0.0] * 3), ts.as_data(rows, names="abc"), rng=0)
    assert (result.names, result.findings[0].names) == (("a", "b", "c"), ("b",))
