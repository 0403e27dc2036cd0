"""A statistic in place of the portfolio."""

import pytest
import torch

import torchstein as ts
from experiments.level import sources
from tests.calibration import assert_level
from tests.discrepancy.test_kdsd import kdsd_gram

MODEL = ts.Ising.lattice((3, 3), coupling=0.2)
COLDER = ts.Ising.lattice((3, 3), coupling=0.2, field=0.25)
STATISTICS = {
    "kdsd": "kdsd",
    "module": ts.GlauberSteinDiscrepancy(MODEL),
    "function": lambda model, x: (x - 2 * model.prob_one(x) + 1).mean().abs(),
}


@pytest.mark.parametrize("name", STATISTICS)
def test_level_and_power_for_a_given_model(name):
    def pvalue(truth, n_rows, seed):
        rows = sources.independent(truth, n_rows, seed)
        return ts.gof_test(MODEL, rows, statistic=STATISTICS[name], n_resamples=19, rng=seed).pvalue

    assert_level([pvalue(MODEL, 20, seed) for seed in range(100)])
    assert [pvalue(COLDER, 300, seed) for seed in range(3)] == [0.05] * 3


def test_level_and_power_for_a_family():
    def pvalue(truth, seed):
        rows, coins = sources.independent(truth, 150, seed), ts.Independent(torch.zeros(9))
        module = ts.GlauberSteinDiscrepancy(coins, bandwidth=4.0)
        return ts.gof_test(
            coins, rows, statistic=module, refit=True, n_resamples=19, rng=seed
        ).pvalue

    null = ts.Independent(torch.linspace(-0.5, 0.5, 9))
    assert_level([pvalue(null, seed) for seed in range(50)], slack=1.2)
    assert [pvalue(MODEL, seed) for seed in range(3)] == [0.05] * 3


def test_the_result_holds_the_statistic_itself():
    rows = sources.independent(MODEL, 50, 0)
    gram = kdsd_gram(MODEL, MODEL.encode(rows).codes)
    expected = {
        "kdsd": (gram.sum() - gram.trace()) / (50 * 49),
        "module": STATISTICS["module"](rows).detach(),
        "function": STATISTICS["function"](MODEL, rows).detach(),
    }
    for name, statistic in STATISTICS.items():
        result = ts.gof_test(MODEL, rows, statistic=statistic, rng=0)
        assert result.statistic == pytest.approx(float(expected[name]), abs=1e-5)
        assert len(result.null_distribution) == 199


def test_a_function_sees_the_models_own_states():
    model, seen = ts.Ising.lattice((2, 2), states=("no", "yes")), set()
    rows = ts.sample(model, 5, rng=0)
    ts.gof_test(model, rows, statistic=lambda _, x: seen.update(x.ravel()) or 0, rng=0)
    assert seen == {"no", "yes"}


def test_level_on_dependent_rows():
    pvalues = [
        ts.gof_test(
            MODEL, sources.sticky(MODEL, 600, 5, s), statistic="kdsd", n_resamples=9, rng=s
        ).pvalue
        for s in range(60)
    ]
    assert_level(pvalues, levels=(0.1, 0.5), slack=1.2)


def test_kdsd_takes_its_published_bootstrap_on_many_rows():
    results = [
        ts.gof_test(
            MODEL, sources.independent(MODEL, 250, s), statistic="kdsd", n_resamples=99, rng=s
        )
        for s in range(100)
    ]
    assert results[0].route == "kdsd"
    assert_level([result.pvalue for result in results], slack=1.2)
